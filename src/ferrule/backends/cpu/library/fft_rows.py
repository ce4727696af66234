"""Fourier transforms of short rows, which are copied side by side and transformed as columns."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ferrule.backends.cpu.library.fft_steps import compiled_driver
from ferrule.backends.cpu.library.small.writing import Routine
from ferrule.backends.cpu.math.lanes import where
from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import I32, Type
from ferrule.primitives.native import LibraryFunction

COPIES = 8  # of a row's length in the scratch, at most, before the plan's own part


@functools.cache
def function(type: Type, form: str, packs: bool, work: int) -> LibraryFunction:
    """For rows whose `form` is "real", "parts" or "packed". It gives parts, unless it `packs`.

    Its values are a plan, the length, whether packed parts are exchanged, and a factor's bits.
    """
    code = _compiled(type, form, packs)
    return LibraryFunction("fft", lambda: code().address("run"), work, type.lanes)


@functools.cache
def _compiled(type: Type, form: str, packs: bool) -> Callable[[], link.Library]:
    operands = 1 + (form == "parts")
    r = Routine(type, 1, type.lanes, operands + 2 - packs, 4)
    f, (plan, n, exchanged, bits) = r.f, r.sizes
    re, im = where(exchanged.differs(0), r.index(1), 0), where(exchanged.equals(0), r.index(1), 0)
    if form == "packed":
        pairs, source = r.read(r.stacks[0], n, 2), [r.matrix(1, n) for _ in range(2)]
        for k in r.range(0, n):
            for line, part in zip(source, (re, im), strict=True):
                line.top.set(k, pairs.row(k).get(part))
    else:
        source = [r.read(stack, 1, n) for stack in r.stacks[:operands]]
    if form == "real":
        source.append(r.matrix(1, n))
        for k in r.range(0, n):
            source[1].top.set(k, r.real(0))
    target, pairs, rest = [r.matrix(1, n) for _ in range(2)], r.matrix(n, 2), r.matrix(0, 0)
    blocks = (block.top.start for block in (*source, *target, rest))
    f.call("driver", I32, *blocks, plan.cast("inttoptr", "ptr").value)
    if packs:
        for k in r.range(0, n):
            for line, part in zip(target, (re, im), strict=True):
                pairs.row(k).set(part, line.top.get(k))
        factor = bits.as_float().cast("fptrunc", type.scalar)
        r.write(r.stacks[-1], pairs, factor.wrap(f.splat(factor.value, type.lanes)))
    else:
        for stack, line in zip(r.stacks[operands:], target, strict=True):
            r.write(stack, line._replace(width=(n >> 1) + 1) if form == "real" else line)
    return r.loaded(driver=compiled_driver(2, 2)().address("run"))
