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
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule.core.types import INDEX
from ferrule.transforms.kept_objects import Keeper

_MARK = re.compile(r"\[ferrule failure (\d+)\]")
_SECONDS_TO_STOP = 1.0
_tickets = itertools.count()
# The outputs of runs whose callers were interrupted, each with what its calls need until it ends.
_abandoned: dict[int, tuple[Sequence[Any], object]] = {}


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
        self._stopping: Sequence[Any] = ()

    @property
    def must_stop(self) -> bool:
        """Whether the only caller has left, after Ctrl-C. XLA stops only at a call that fails."""
        return bool(self._stopping)

    def context(self) -> contextvars.Context:
        """For a callback to run in: a copy of the latest caller's."""
        latest = self._active[-1:]
        return latest[0].context.copy() if latest else contextvars.Context()

    def keep(self, error: BaseException) -> str:
        """A mark by which the text of XLA's error leads back to `error`."""
        ticket = next(_tickets)
        self._errors[ticket] = error
        return f"[ferrule failure {ticket}] "

    def wait_for(self, execute: Callable[[], Sequence[Any]], owner: object) -> Sequence[Any]:
        """The arrays that `execute` gives, once they are ready; raises what a call raised."""
        if self._stopping or _abandoned:
            self._tidy_up()
        outputs: Sequence[Any] = ()
        run = _Run({*self.keeper.held, *self._errors})
        with self._lock:
            self._active.append(run)
        try:
            try:
                outputs = execute()
                for output in outputs:
                    output.block_until_ready()
            except BaseException as error:
                mark = _MARK.search(str(error))
                if mark is None and not _have_ended(outputs):
                    self._abandon(outputs, owner)
                if mark is None or (ticket := int(mark[1])) not in self._errors:
                    raise
            else:
                self._hand_over(outputs)
                return outputs
            raise self._errors.pop(ticket)  # out here, XLA's error does not become its context
        finally:
            self._end(run)

    def _abandon(self, outputs: Sequence[Any], owner: object) -> None:
        key = next(_tickets)
        _abandoned[key] = outputs, owner
        if len(self._active) == 1:
            self._stopping = outputs
        # The interpreter may be about to end, which a thread of XLA's must not meet in a callback.
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while not _have_ended(outputs) and time.monotonic() < deadline:
            time.sleep(0.001)
        if _have_ended(outputs):
            self._tidy_up()

    def _tidy_up(self) -> None:
        while not _have_ended(self._stopping):
            time.sleep(0.001)
        self._stopping = ()
        for key, (outputs, _) in list(_abandoned.items()):
            if _have_ended(outputs):
                _abandoned.pop(key, None)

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


def _have_ended(outputs: Sequence[Any]) -> bool:
    return all(output.is_ready() for output in outputs)
