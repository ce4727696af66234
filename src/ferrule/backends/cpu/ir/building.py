"""Nests over every element of a shape.

Short axes get no loop: the body is written out for each of their positions. Their indices are
then constants, so that choices between the parts of a small vector fold away, the parts share
what they have in common, and a long axis is left to vectorise along.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.ir.statements import Nest, Store
from ferrule.core.dims import Shape, product
from ferrule.core.source import Source

_SHORT_AXIS = 4
_TINY_ARRAY = 8
_MOST_COPIES = 16


def _is_narrow_table(shape: Shape, size: int) -> bool:
    """Such as the stages of a small ODE. Vectors would wait for the scalar stores that fill it."""
    lengths = sorted(int(length) for length in shape if length != 1) if size else []
    return len(lengths) == 2 and lengths[0] < _SHORT_AXIS and lengths[1] <= _TINY_ARRAY


def unrolled_axes(shape: Shape) -> set[int]:
    size = product(shape)
    if isinstance(size, int) and (0 < size <= _TINY_ARRAY or _is_narrow_table(shape, size)):
        return set(range(len(shape)))
    if isinstance(size, int) and size > _MOST_COPIES**2 and max(shape) <= _SHORT_AXIS:
        return {len(shape) - 1}  # there is no long axis to gain, only code to compile
    axes, copies = set(), 1
    for axis, length in reversed(list(enumerate(shape))):
        if (
            isinstance(length, int)
            and 0 < length <= _SHORT_AXIS
            and copies * length <= _MOST_COPIES
        ):
            axes.add(axis)
            copies *= length
    return axes


class Space(NamedTuple):
    """The counters of a nest, and the indices that each of its iterations covers."""

    counters: tuple[Expr, ...]
    points: list[Indices]


def space_of(shape: Shape, unrolled: Collection[int] | None = None) -> Space:
    if unrolled is None:
        unrolled = unrolled_axes(shape)
    counters: list[Expr] = []
    choices = []
    for axis, length in enumerate(shape):
        if axis in unrolled:
            choices.append([ex.size(position) for position in range(int(length))])
        else:
            counters.append(ex.counter(length, len(counters)))
            choices.append([counters[-1]])
    return Space(tuple(counters), list(itertools.product(*choices)))


def store(
    buffer: Buffer,
    indices: Indices,
    value: Expr,
    combine: str | None = None,
    initialises: bool = False,
) -> Store:
    return Store(buffer, indices, value, ex.in_range(buffer, indices), combine, initialises)


def is_undisturbed(read: Indices, written: Collection[Indices], counters: Sequence[Expr]) -> bool:
    """Whether no other iteration of a nest writes this element: its own, or one of another row."""

    def in_another_row(at: Indices) -> bool:
        return any(
            (i.counters | j.counters).isdisjoint(counters) and ex.never_equal((i,), (j,))
            for i, j in zip(read, at, strict=True)
        )

    return read in written or all(map(in_another_row, written))


def fill(buffer: Buffer, element: Callable[[Indices], Expr], *sources: Source) -> Nest:
    counters, points = space_of(buffer.shape)
    return Nest(counters, tuple(store(buffer, at, element(at)) for at in points), sources)


def copy(target: Buffer, source: Buffer) -> Nest:
    nest = fill(target, lambda at: ex.load(source, at))
    return Nest(nest.counters, nest.stores, copies=(target, source))
