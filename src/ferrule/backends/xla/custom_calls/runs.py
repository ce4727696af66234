"""What the custom calls of one module share with the Python callers that wait for it.

XLA makes the calls on threads of its own, and does not say for which caller. So each run has a
number, which the module takes as an operand and passes on to its calls to Python.
"""

from __future__ import annotations

import contextvars
import itertools
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

_MARK = re.compile(r"\[ferrule failure (\d+)\]")
_SECONDS_TO_STOP = 1.0
_tickets = itertools.count()
# The outputs of runs whose callers were interrupted, each with what its calls need until it ends.
_abandoned: dict[int, tuple[Sequence[Any], object]] = {}


class Runs:
    """`active` has the contexts of the callers that wait. A call for any other run must fail."""

    def __init__(self) -> None:
        self.active: dict[int, contextvars.Context] = {}
        self._spare_numbers: list[int] = []
        self._errors: dict[int, BaseException] = {}
        self._lock = threading.Lock()

    def keep(self, error: BaseException) -> str:
        """A mark by which the text of XLA's error leads back to `error`."""
        ticket = next(_tickets)
        self._errors[ticket] = error
        return f"[ferrule failure {ticket}] "

    def wait_for(self, execute: Callable[[int], Sequence[Any]], owner: object) -> Sequence[Any]:
        """The arrays that `execute(number)` gives, once they are ready.

        Raises what a call raised. `owner` is kept alive for as long as XLA may make the calls.
        """
        _forget_ended()
        with self._lock:
            number = self._spare_numbers.pop() if self._spare_numbers else next(_tickets)
            self.active[number] = contextvars.copy_context()
        outputs: Sequence[Any] = ()
        has_ended = False
        try:
            try:
                outputs = execute(number)
                for output in outputs:
                    output.block_until_ready()
            except BaseException as error:
                mark = _MARK.search(str(error))
                if mark is None or (ticket := int(mark[1])) not in self._errors:
                    raise
            else:
                has_ended = True
                return outputs
            has_ended = True
            raise self._errors.pop(ticket)  # out here, XLA's error does not become its context
        finally:
            self._end(number, has_ended)
            if not has_ended:
                _abandon(outputs, owner)

    def _end(self, number: int, has_ended: bool) -> None:
        unclaimed: dict[int, BaseException] = {}
        with self._lock:
            del self.active[number]
            if has_ended:
                self._spare_numbers.append(number)
            if not self.active:  # XLA reports one failure, though calls may fail side by side
                unclaimed, self._errors = self._errors, unclaimed
        unclaimed.clear()  # only now, since a finalizer may call the function again


def _abandon(outputs: Sequence[Any], owner: object) -> None:
    _abandoned[next(_tickets)] = outputs, owner
    # The interpreter may be about to end, which a thread of XLA's must not meet in a callback.
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while not _have_ended(outputs) and time.monotonic() < deadline:
        time.sleep(0.001)
    _forget_ended()


def _forget_ended() -> None:
    for key, (outputs, _) in list(_abandoned.items()):
        if _have_ended(outputs):
            _abandoned.pop(key, None)


def _have_ended(outputs: Sequence[Any]) -> bool:
    return all(output.is_ready() for output in outputs)
