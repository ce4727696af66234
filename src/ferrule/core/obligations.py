"""What a function must do before it returns, such as waiting for a message that it started."""

from __future__ import annotations

import ctypes
from typing import Self

from ferrule.core import early_exits
from ferrule.core.trace import EAGER, active_trace


class Obligation:
    """It belongs to the function being traced, which raises `unmet()` if it returns too soon.

    Outside any transformation there is no such function, and nothing is checked.
    """

    def __init__(self) -> None:
        self._trace = active_trace.get()
        self.is_traced = self._trace is not EAGER
        if self.is_traced:
            self._trace.obligations.append(self)

    def unmet(self) -> BaseException:
        raise NotImplementedError

    def is_local(self) -> bool:
        """Whether its own function is running, and not a transformed one inside or outside it."""
        return active_trace.get() is self._trace

    def meet(self) -> None:
        if self.is_traced:
            self._trace.obligations.remove(self)

    @staticmethod
    def early_exits() -> ctypes.c_int64:
        """A count that rises whenever a function may have left something unfinished."""
        return early_exits.count

    @classmethod
    def pending(cls) -> list[Self]:
        """Those of this class that the function being traced has yet to meet, oldest first."""
        trace = active_trace.get()
        return [] if trace is EAGER else [x for x in trace.obligations if isinstance(x, cls)]
