"""From the status of a failed call to an error that XLA carries to whoever waits for the results.

XLA carries only text. A site that wants its caller to see the exception itself keeps it, and
marks the text so that the caller can find it again.
"""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from ferrule.backends.xla.custom_calls import driver, frames
from ferrule.core.source import at_source, current_source

_numbers = itertools.count(1)
_sites: weakref.WeakValueDictionary[int, Site] = weakref.WeakValueDictionary()


class Site:
    """One custom call of a program, which names it by `number`.

    `describe(status)` gives the exception for a status of its body. `keep(exception)`, if given,
    returns a mark to add to the text.
    """

    def __init__(
        self,
        describe: Callable[[int], BaseException],
        keep: Callable[[BaseException], str] | None = None,
    ) -> None:
        self.number, self.source = next(_numbers), current_source()
        self._describe, self._keep = describe, keep
        _sites[self.number] = self

    def message(self, status: int, from_driver: bool) -> str:
        with at_source(self.source):
            if from_driver:
                error: BaseException = driver.current().error(status, "a call on XLA's stream")
            else:
                error = self._describe(status)
        mark = self._keep(error) if self._keep else ""
        try:
            return f"{mark}{type(error).__name__}: {error}"
        except Exception:  # its own `__str__` failed
            return f"{mark}{type(error).__name__}"


@ctypes.CFUNCTYPE(
    None,
    ctypes.c_void_p,
    ctypes.c_int64,
    ctypes.c_int32,
    ctypes.c_int32,
    ctypes.POINTER(ctypes.c_void_p),
)
def _report(frame: int, number: int, status: int, from_driver: int, error: Any) -> None:
    if (site := _sites.get(number)) is not None:
        error[0] = frames.create_error(frame, site.message(status, bool(from_driver)))


IMPORTS = {"ferrule_report": ctypes.cast(_report, ctypes.c_void_p).value or 0}
