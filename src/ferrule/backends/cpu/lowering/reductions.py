"""Reductions, fused with whatever produces their terms, and the bounds checks built on them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from ferrule import primitives as prims
from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.ir.statements import Check, Nest
from ferrule.backends.cpu.lowering.tensors import Tensor, Writer, in_memory, of_scalar
from ferrule.core.dims import Size, lower_bound
from ferrule.core.source import current_source
from ferrule.core.types import BOOL, INDEX, ShapedArray

_LONGEST_CHAIN = 5


def reduce(
    out: Writer, combine: str, x: Tensor, axes: Sequence[int], short: bool = False
) -> Tensor:
    """`x` combined over `axes`. Over short axes alone, that is only a longer expression."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    if not short and not building.unrolled_axes(x.shape).issuperset(axes):
        buffer = Buffer(shape, x.dtype)
        if any(x.shape[axis] == 0 for axis in axes):
            nothing = ex.constant(prims.identity(combine, x.dtype), x.dtype)
            return Tensor(shape, x.dtype, lambda at: nothing)
        accumulate(out, buffer, combine, x, axes, initialises=True)
        return in_memory(buffer)
    positions = list(itertools.product(*(range(int(x.shape[axis])) for axis in axes)))

    def element(at: Indices) -> Expr:
        indices = dict(zip(kept, at, strict=True))
        terms = []
        for position in positions:
            indices.update(zip(axes, map(ex.size, position), strict=True))
            terms.append(x.at(tuple(indices[axis] for axis in range(len(x.shape)))))
        if combine == "add" and x.dtype.kind == "f":
            terms.insert(0, ex.constant(0, x.dtype))  # as NumPy starts, which makes -0 into 0
        return _fold(combine, terms)

    return Tensor(shape, x.dtype, element, [x], (len(positions) - 1) * (x.cost + 1))


def accumulate(
    out: Writer,
    target: Buffer,
    combine: str,
    x: Tensor,
    axes: Sequence[int],
    initialises: bool,
    place: Callable[[Indices], Indices] | None = None,
) -> None:
    """Combine `x` over `axes` into `target`, or into the part of it that `place` maps to."""
    counters, points = building.space_of(x.shape)
    terms: dict[Indices, list[Expr]] = {}
    for at in points:
        kept = tuple(index for axis, index in enumerate(at) if axis not in axes)
        terms.setdefault(place(kept) if place else kept, []).append(x.at(at))
    stores = (
        building.store(target, at, _fold(combine, terms[at]), combine, initialises) for at in terms
    )
    out.add(Nest(counters, tuple(stores), (*x.sources, current_source())))


def _fold(combine: str, terms: Sequence[Expr]) -> Expr:
    if len(terms) > _LONGEST_CHAIN and terms[-1].op == "term":  # two chains halve the wait
        terms = _fold(combine, terms[::2]), _fold(combine, terms[1::2])
    return functools.reduce(lambda a, b: ex.apply(combine, (a, b), a.dtype), terms)


def check_bounds(
    out: Writer, result: ShapedArray, index: Tensor, active: Tensor, *, size: Size, axis: int
) -> Tensor:
    def proved(at: Indices) -> bool:
        value = index.at(at)
        return bool(value.bounds) and ex.within(ex.scaled(value, 1, size), 2 * size) is ex.true()

    def extreme(combine: str) -> Buffer:
        ignored = ex.constant(prims.identity(combine, INDEX), INDEX)

        def element(at: Indices) -> Expr:
            return ex.select(active.at(at), index.at(at), ignored)

        checked = Tensor(result.shape, INDEX, element, [index, active])
        return out.buffer_of(reduce(out, combine, checked, range(result.ndim)))

    if not all(map(proved, building.space_of(result.shape).points)):
        if not result.shape and active.at(()) is ex.true() and size != 1:
            given, position = out.copy_of(index), Buffer((), INDEX, bounds=(0, size - 1))
            out.add(Check((given, given), size, axis, current_source(), position))
            # Not as a buffer, which a copy of it might come to share.
            return of_scalar(ex.load(position, ()))
        index = out.reusable(index)
        out.add(Check((extreme("min"), extreme("max")), size, axis, current_source()))
    if isinstance(size, int) and size == 1:
        # Only one index passes, so what is computed from it need not wait for the check.
        return Tensor(result.shape, INDEX, lambda at: ex.constant(0, INDEX))

    def from_start(at: Indices) -> Expr:
        value = index.at(at)
        place = ex.select(ex.apply("nonnegative", (value,), BOOL), value, ex.scaled(value, 1, size))
        # Clamping changes no index that passes, and spares each access its own guard.
        is_data = bool(result.shape) and value.op == "load" and not value.bounds
        is_checked = active.at(at) is ex.true() and lower_bound(size) > 0
        return ex.clamp(place, size - 1) if is_data and is_checked else place

    return Tensor(result.shape, INDEX, from_start, [index], cost=1)
