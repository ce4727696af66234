"""What the custom calls of one module share with the Python callers that wait for it.

XLA makes the calls on threads of its own, and does not say for which caller. So what a call
leaves behind, an exception or an object kept for a backward pass, stays until every run that was
under way at the time has ended.
"""

from __future__ import annotations

import contextvars
import itertools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule.core.types import INDEX
from ferrule.transforms.kept_objects import Keeper

_MARK = re.compile(r"\[ferrule failure (\d+)\]")
_tickets = itertools.count()


class _Run:
    """One caller's context variables, and the tickets that were there before it began."""

    def __init__(self, earlier: set[int]) -> None:
        self.context, self.earlier = contextvars.copy_context(), earlier


class Runs:
    def __init__(self) -> None:
        self.keeper = Keeper()
        self._errors: dict[int, BaseException] = {}
        self._active: list[_Run] = []
        self._lock = threading.Lock()

    def context(self) -> contextvars.Context:
        """For a callback to run in: a copy of the latest caller's."""
        latest = self._active[-1:]
        return latest[0].context.copy() if latest else contextvars.Context()

    def keep(self, error: BaseException) -> str:
        """A mark by which the text of XLA's error leads back to `error`."""
        ticket = next(_tickets)
        self._errors[ticket] = error
        return f"[ferrule failure {ticket}] "

    def wait_for(self, execute: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """The arrays that `execute` gives, once they are ready; raises what a call raised."""
        run = _Run({*self.keeper.held, *self._errors})
        with self._lock:
            self._active.append(run)
        try:
            try:
                outputs = execute()
                for output in outputs:
                    output.block_until_ready()
            except Exception as error:
                mark = _MARK.search(str(error))
                if mark is None or (ticket := int(mark[1])) not in self._errors:
                    raise
            else:
                self._hand_over(outputs)
                return outputs
            raise self._errors.pop(ticket)  # out here, XLA's error does not become its context
        finally:
            self._end(run)

    def _hand_over(self, outputs: Sequence[Any]) -> None:
        if self.keeper.held:
            for output in outputs:
                if output.dtype == INDEX:
                    self.keeper.share_with(output, np.asarray(output))

    def _end(self, run: _Run) -> None:
        with self._lock:
            self._active.remove(run)
            others = [other.earlier for other in self._active]
            if not others:
                self.keeper.used.clear()
            tables: tuple[dict[int, Any], ...] = self.keeper.held, self._errors
            # These are released when this returns, since a finalizer may call the function again.
            finished = [
                table.pop(ticket, None)
                for table in tables
                for ticket in list(table)
                if all(ticket in earlier for earlier in others)
            ]
        finished.clear()
