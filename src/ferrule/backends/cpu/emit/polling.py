"""Stopping early, on every thread, for Ctrl-C or a statement that fails.

A function counts down the work that it does, and polls at zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ferrule.backends.llvm.builder import I64, Function, Type, Value, constant
from ferrule.backends.llvm.cpython import LEAST_ALLOWANCE, STATUS, has_stopped, status_in
from ferrule.backends.llvm.target import target
from ferrule.core.dims import Dim, Size

_ZERO = constant(0, I64)


class Poller:
    """For one function, which returns once the header holds a status."""

    def __init__(self, function: Function, header: Value, gives_status: bool) -> None:
        self._f, self._header, self._gives_status = function, header, gives_status
        if gives_status:
            function.store(_ZERO, function.offset(header, "i64", STATUS))
        self._budget, self._pace = function.alloca(I64), function.alloca(I64, 2)
        function.store(constant(LEAST_ALLOWANCE, I64), self._budget)
        for word in range(2):
            function.store(_ZERO, function.offset(self._pace, "i64", word))

    def spend(self, work: Value) -> None:
        f = self._f
        left = f.binary("sub", f.load(self._budget, I64), work)
        f.store(left, self._budget)
        with f.when(f.compare("icmp sle", left, _ZERO), rare=True):
            allowance = f.call("ferrule_poll", I64, self._header, self._pace)
            f.store(allowance, self._budget)
            with f.when(f.compare("icmp slt", allowance, _ZERO), rare=True):
                self._leave()

    def check_after(self, work: int) -> None:
        """After so much work on any threads, one of which may have stopped."""
        if work < LEAST_ALLOWANCE:
            self.leave_if_stopped()
            self.spend(constant(work, I64))
            return
        allowance = self._f.call("ferrule_poll", I64, self._header, self._pace)
        with self._f.when(self._f.compare("icmp slt", allowance, _ZERO), rare=True):
            self._leave()

    def leave_if_stopped(self) -> None:
        with self._f.when(has_stopped(self._f, self._header), rare=True):
            self._leave()

    def fail(self, status: int, *details: Value) -> None:
        """Of several threads that fail, the first is the one that is reported."""
        f = self._f
        word = f.offset(self._header, "i64", STATUS)
        exchange = f"cmpxchg {word}, i64 0, i64 {status} monotonic monotonic"
        with f.when(f.emit(f"extractvalue {f.emit(exchange, Type('{i64, i1}'))}, 1", Type("i1"))):
            for number, detail in enumerate(details):
                f.store(detail, f.offset(self._header, "i64", number))
        self._leave()

    def _leave(self) -> None:
        f = self._f
        f.ret(f.cast("trunc", status_in(f, self._header), "i32") if self._gives_status else None)


class Strips(NamedTuple):
    """The loop at `depth` runs `steps` steps between polls, and a step is so much `work`."""

    depth: int
    steps: Size
    work: Size


def strips_of(trips: Sequence[Size], work: Size) -> Strips | None:
    """For loops with these trip counts, outermost first, around a body that is so much `work`.

    One loop is enough, since those outside it pass through it. An innermost loop of symbolic
    length walks along an array, so it is short enough to be left alone if there is another.
    """
    most = target().poll_work
    for depth, count in reversed(list(enumerate(trips))):
        if isinstance(work, Dim) or (depth == 0 if isinstance(count, Dim) else work * count > most):
            return Strips(depth, most // (work + 1) + 1, work)
        work = work * count
    return None
