"""Letting Ctrl-C through: a function counts down the work that it does, and polls at zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ferrule.backends.llvm.builder import I64, Function, Value, constant
from ferrule.backends.llvm.cpython import LEAST_ALLOWANCE, has_raised
from ferrule.backends.llvm.target import target
from ferrule.core.dims import Dim, Size

_ZERO = constant(0, I64)


class Poller:
    """For one function. Once Python has raised, that returns `result`."""

    def __init__(self, function: Function, header: Value, result: Value | None) -> None:
        self._f, self._header, self._result = function, header, result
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
                f.ret(self._result)

    def leave_if_raised(self) -> None:
        with self._f.when(has_raised(self._f, self._header), rare=True):
            self._f.ret(self._result)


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
