"""Operations that become index arithmetic or part of an expression, and so need no memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.ir.masks import as_masked_index
from ferrule.backends.cpu.ir.statements import Nest
from ferrule.backends.cpu.lowering.tensors import CHEAP, Tensor, Writer, in_memory, of_scalar
from ferrule.backends.cpu.math.operations import COST
from ferrule.core.dims import Shape, Size, nominal, product
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.broadcasting import repeated_axes
from ferrule.primitives.shapes import inverse_permutation
from ferrule.primitives.windows import Starts, Strides, last_start

_GATHER_COST = 8
_MOST_FUSED_PIECES = 3


def elementwise(name: str, result: ShapedArray, *operands: Tensor) -> Tensor:
    def element(at: Indices) -> Expr:
        return ex.apply(name, tuple([x.at(at) for x in operands]), result.dtype)

    return Tensor(result.shape, result.dtype, element, operands, COST.get(name, 1))


def integer_pow(out: Writer, result: ShapedArray, x: Tensor, *, y: int) -> Tensor:
    dtype = result.dtype
    if y == 0:
        return Tensor(result.shape, dtype, lambda at: ex.constant(1, dtype))

    def element(at: Indices) -> Expr:
        one, square = ex.constant(1, dtype), x.at(at)
        # Repeated squaring loses a little at each step, and 1 / x**n may overflow on the way.
        if (dtype.kind == "f" and not -2 <= y <= 8) or (dtype.kind != "f" and y < 0):
            return ex.apply("pow", (square, ex.constant(y, dtype)), dtype)
        if y < 0:
            square = ex.apply("div", (one, square), dtype)
        power = one
        for bit in reversed(f"{abs(y):b}"):
            if bit == "1":
                power = ex.apply("mul", (power, square), dtype)
            square = ex.apply("mul", (square, square), dtype)
        return power

    cost = abs(y).bit_length() - 1 if 0 < y <= 8 else COST["div"] if y >= -2 else COST["pow"]
    return Tensor(result.shape, dtype, element, [x], cost)


def iota(out: Writer, result: ShapedArray, *, size: Size) -> Tensor:
    return Tensor(result.shape, INDEX, lambda at: at[0])


def dimension(out: Writer, result: ShapedArray, *, size: Size) -> Tensor:
    return of_scalar(ex.size(size))


def broadcast(
    out: Writer, result: ShapedArray, x: Tensor, *, shape: Shape, broadcast_dimensions: Any
) -> Tensor:
    repeated = repeated_axes(x.shape, shape, broadcast_dimensions)
    if not building.unrolled_axes(shape).issuperset(repeated):
        x = out.reusable(x)
    zero = ex.size(0)

    def element(at: Indices) -> Expr:
        return x.at(tuple(zero if axis in repeated else at[axis] for axis in broadcast_dimensions))

    return Tensor(shape, x.dtype, element, [x])


def transpose(out: Writer, result: ShapedArray, x: Tensor, *, permutation: Any) -> Tensor:
    inverse = inverse_permutation(permutation)
    return Tensor(result.shape, x.dtype, lambda at: x.at(tuple(at[a] for a in inverse)), [x])


def rev(out: Writer, result: ShapedArray, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    def element(at: Indices) -> Expr:
        flipped = (ex.scaled(i, -1, x.shape[a] - 1) if a in axes else i for a, i in enumerate(at))
        return x.at(tuple(flipped))

    return Tensor(x.shape, x.dtype, element, [x])


def reshape(out: Writer, result: ShapedArray, x: Tensor, *, shape: Shape) -> Tensor:
    if result.size == 0:
        return Tensor(shape, x.dtype, lambda at: ex.constant(0, x.dtype))
    groups = _matching_axes(x.shape, shape)
    unrolled = building.unrolled_axes(shape)
    if any(len(old) > 1 and not unrolled.issuperset(new) for old, new in groups):
        # Joining axes takes a division for each element, which cancels only in a row-major buffer.
        x = out.stored(x)
        assert x.buffer is not None
        x.buffer.keep_row_major()

    def element(at: Indices) -> Expr:
        indices = [ex.size(0)] * len(x.shape)
        for old, new in groups:
            flat = ex.affine((at[a], product(shape[a + 1 : new[-1] + 1])) for a in new)
            for axis in old[:0:-1]:
                flat, indices[axis] = ex.divide(flat, x.shape[axis])
            indices[old[0]] = flat
        return x.at(tuple(indices))

    return Tensor(shape, x.dtype, element, [x])


def _matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in both shapes, leaving out 1s."""
    ours, theirs = ([a for a, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups = []
    while ours and theirs:
        lengths = itertools.product(range(1, len(ours) + 1), range(1, len(theirs) + 1))
        m, n = next(
            (m, n)
            for m, n in lengths
            if product(old[a] for a in ours[:m]) == product(new[a] for a in theirs[:n])
        )
        groups.append((ours[:m], theirs[:n]))
        ours, theirs = ours[m:], theirs[n:]
    return groups


def concatenate(out: Writer, result: ShapedArray, *pieces: Tensor, axis: int) -> Tensor:
    ends: list[Size] = list(itertools.accumulate(piece.shape[axis] for piece in pieces))
    starts = [0, *ends[:-1]]

    def moved(at: Indices, distance: Size) -> Indices:
        return (*at[:axis], ex.scaled(at[axis], 1, distance), *at[axis + 1 :])

    def element(at: Indices) -> Expr:
        choices = []
        for piece, start, end in zip(pieces, starts, ends, strict=True):
            before_end = ex.nonnegative(ex.scaled(at[axis], -1, end - 1))
            if (piece is pieces[-1] and end == ends[-1]) or before_end is ex.true():
                value = piece.at(moved(at, -start))
                break
            if not before_end.is_constant:
                choices.append((before_end, piece.at(moved(at, -start))))
        for before_end, earlier in reversed(choices):
            value = ex.select(before_end, earlier, value)
        return value

    fused = Tensor(result.shape, result.dtype, element, pieces)
    fused.cost = max(piece.cost for piece in pieces)
    if axis in building.unrolled_axes(result.shape):
        return fused
    if len(pieces) <= _MOST_FUSED_PIECES and fused.cost <= CHEAP:
        fused.cost += 1
        return fused
    buffer = Buffer(result.shape, result.dtype)
    for piece, start in zip(pieces, starts, strict=True):
        counters, points = building.space_of(piece.shape)
        stores = tuple(building.store(buffer, moved(at, start), piece.at(at)) for at in points)
        out.add(Nest(counters, stores, piece.sources))
    return in_memory(buffer)


def window_origin(
    shape: Shape, traced: Sequence[Tensor], starts: Starts, sizes: Shape, strides: Strides
) -> list[Expr]:
    remaining = iter(traced)
    return [
        ex.clamp(next(remaining).at(()), last_start(length, size, stride))
        if start is None
        else ex.size(start)
        for length, start, size, stride in zip(shape, starts, sizes, strides, strict=True)
    ]


def in_window(at: Indices, origin: Sequence[Expr], strides: Strides) -> Indices:
    """The indices, in the whole array, of a window's element."""
    return tuple(
        ex.affine([(index, stride), (start, 1)])
        for index, start, stride in zip(at, origin, strides, strict=True)
    )


def slice(
    out: Writer,
    result: ShapedArray,
    x: Tensor,
    *traced: Tensor,
    starts: Starts,
    sizes: Shape,
    strides: Strides,
) -> Tensor:
    origin = window_origin(x.shape, traced, starts, sizes, strides)
    return Tensor(sizes, x.dtype, lambda at: x.at(in_window(at, origin, strides)), [x, *traced])


def gather(out: Writer, result: ShapedArray, x: Tensor, *indices: Tensor) -> Tensor:
    mask, indices = unmasked_run(indices) or (None, indices)
    is_a_run = run_step(indices) in (1, -1)
    if not is_a_run and nominal(result.size) > nominal(product(x.shape)) // 4:
        x = out.reusable(x, limit=1)
    if not is_a_run and x.buffer is not None:
        x.buffer.keep_row_major()  # so that one index finds its elements side by side
    rank = len(indices[0].shape)
    if not building.unrolled_axes(result.shape).issuperset(range(rank, result.ndim)):
        indices = tuple(map(out.reusable, indices))

    def element(at: Indices) -> Expr:
        chosen = tuple(index.at(at[:rank]) for index in indices)
        inside = ex.all_of(map(ex.within, chosen, x.shape))
        inside = ex.all_of([mask.at(at[:1]), inside]) if mask else inside
        return ex.select(inside, x.at(chosen + at[rank:]), ex.constant(0, x.dtype))

    return Tensor(result.shape, x.dtype, element, [x, *indices], 0 if is_a_run else _GATHER_COST)


def unmasked_run(indices: Sequence[Tensor]) -> tuple[Tensor, tuple[Tensor, ...]] | None:
    """The mask and the indices of a rising run whose padding is out of range."""
    if len(indices) != 1 or len((index := indices[0]).shape) != 1:
        return None
    counter = ex.counter(index.shape[0], 0)
    if (parts := as_masked_index(index.at((counter,)))) is None:
        return None
    if not isinstance(step := ex.step_along(parts[1], counter), int) or step < 1:
        return None

    def tensor(part: Expr) -> Tensor:
        nodes = ex.walk([part])
        return Tensor(
            index.shape, part.dtype, lambda at: ex.rewrite(nodes, {counter: at[0]})[part], cost=1
        )

    return tensor(parts[0]), (tensor(parts[1]),)


def run_step(indices: Sequence[Tensor]) -> Size | None:
    """The distance between the indices, if they are one even run, as a traced slice's are."""
    if len(indices) != 1 or len(indices[0].shape) != 1:
        return None
    counter = ex.counter(indices[0].shape[0], 0)
    return ex.step_along(indices[0].at((counter,)), counter)
