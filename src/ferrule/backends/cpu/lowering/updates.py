"""Updates of part of an array: a copy and then a loop over that part.

The copy is removed later, wherever the old value turns out not to be needed again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.ir.statements import Nest
from ferrule.backends.cpu.lowering.tensors import CHEAP, Tensor, Writer, in_memory
from ferrule.backends.cpu.lowering.views import (
    in_window,
    rev,
    run_step,
    unmasked_run,
    window_origin,
)
from ferrule.core.dims import Dim, Shape, nominal, product, when_large
from ferrule.core.types import ShapedArray
from ferrule.primitives.windows import Starts, Strides


def covers_most(shape: Shape, window: Shape, strides: Strides, moves: bool) -> bool:
    """Whether an update is better fused into one pass over the whole array than done in place.

    In a tiny array that pass is scalar code, which for a window that `moves` chooses everywhere.
    """
    unrolled = building.unrolled_axes(shape)
    if moves and len(unrolled) == len(shape):
        unrolled = set()
    looped = [axis for axis in range(len(shape)) if axis not in unrolled]
    if any(stride != 1 and size != 1 for stride, size in zip(strides, window, strict=True)):
        return False
    if any(isinstance(when_large(shape[axis] - window[axis]), Dim) for axis in looped):
        return False  # the window may be any fraction of the array
    whole, part = (nominal(product(sizes[a] for a in looped)) for sizes in (shape, window))
    return 2 * part > whole


def update_slice(
    out: Writer,
    result: ShapedArray,
    x: Tensor,
    update: Tensor,
    *traced: Tensor,
    starts: Starts,
    strides: Strides,
    combine: str,
) -> Tensor:
    if 0 in update.shape:
        return x
    origin = window_origin(x.shape, traced, starts, update.shape, strides)
    if covers_most(x.shape, update.shape, strides, bool(traced)):
        return _chosen_by_position(x, update, origin, combine)
    return _in_place(out, x, update, lambda at: in_window(at, origin, strides), combine)


def _in_place(
    out: Writer,
    x: Tensor,
    update: Tensor,
    place_of: Callable[[Indices], Indices],
    combine: str,
    mask: Tensor | None = None,
) -> Tensor:
    """For places that all differ. A `mask` is along the first axis."""
    counters, points = building.space_of(update.shape)
    places = {place_of(at): at for at in points}
    nodes = ex.walk(map(update.at, points))
    reads = (expr.args[1:] for expr in nodes if expr.op == "load" and expr.payload is x.buffer)
    if not all(building.is_undisturbed(at, places, counters) for at in reads):
        update = out.stored(update)  # or the old array would have to outlive the update
    buffer, how = out.copy_of(x), None if combine == "set" else combine
    stores = [building.store(buffer, place, update.at(at), how) for place, at in places.items()]
    if mask:
        pairs = zip(stores, places.values(), strict=True)
        stores = [s._replace(guard=ex.all_of([s.guard, mask.at(at[:1])])) for s, at in pairs]
    out.add(Nest(counters, tuple(stores), update.sources))
    return in_memory(buffer)


def _chosen_by_position(x: Tensor, update: Tensor, origin: Sequence[Expr], combine: str) -> Tensor:
    def element(at: Indices) -> Expr:
        relative = tuple(
            ex.affine([(i, 1), (start, -1)]) for i, start in zip(at, origin, strict=True)
        )
        inside = ex.all_of(map(ex.within, relative, update.shape))
        if inside.is_constant and not inside.payload:
            return x.at(at)
        new = update.at(relative)
        if combine == "add":
            new = ex.apply("add", (x.at(at), new), x.dtype)
        return new if inside.is_constant else ex.select(inside, new, x.at(at))

    return Tensor(x.shape, x.dtype, element, [x, update], cost=1)


def scatter(
    out: Writer,
    result: ShapedArray,
    x: Tensor,
    update: Tensor,
    *indices: Tensor,
    combine: str,
    unique: bool,
) -> Tensor:
    is_a_window = (step := run_step(indices)) in (1, -1) and combine in ("set", "add")
    if is_a_window and covers_most(x.shape, update.shape, (1,) * len(x.shape), True):
        first = ex.size(0 if step == 1 else update.shape[0] - 1)
        update = update if step == 1 else rev(out, result, update, axes=[0])
        origin = [indices[0].at((first,)), *[ex.size(0)] * (len(x.shape) - 1)]
        return _chosen_by_position(x, update, origin, combine)
    if combine in ("set", "add") and (parts := unmasked_run(indices)):
        mask, (run,) = parts
        return _in_place(out, x, update, lambda at: (run.at(at[:1]), *at[1:]), combine, mask)
    # The loop below cannot be vectorised, so real work is done before it. A gather gains nothing
    # from vectors either, so that and a little arithmetic stay in it.
    update, indices = out.reusable(update, 4 * CHEAP), tuple(map(out.reusable, indices))
    buffer = out.copy_of(x)
    buffer.keep_row_major()
    # Only trailing axes are unrolled, which keeps the updates in row-major order.
    short, trailing = building.unrolled_axes(update.shape), len(update.shape)
    while trailing - 1 in short:
        trailing -= 1
    counters, points = building.space_of(update.shape, range(trailing, len(update.shape)))
    rank, how = len(indices[0].shape), None if combine == "set" else combine
    stores = (
        building.store(
            buffer, (*(i.at(at[:rank]) for i in indices), *at[rank:]), update.at(at), how
        )
        for at in points
    )
    out.add(Nest(counters, tuple(stores), update.sources, scatters=True))
    return in_memory(buffer)
