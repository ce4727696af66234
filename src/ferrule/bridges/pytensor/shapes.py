"""Operations that read shapes, make arrays of a shape, or rearrange them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from pytensor.graph.basic import Apply

from ferrule import numpy as xp
from ferrule.bridges.pytensor.rules import rule
from ferrule.bridges.pytensor.values import (
    Value,
    cast,
    is_known,
    known,
    known_shape,
    length,
    measured,
    pads,
    require,
    value_of_size,
)
from ferrule.extend import Size


def broadcast_shape(node: Apply, operands: Sequence[Value], rank: int) -> tuple[Size, ...]:
    """That of the first `rank` axes."""
    shape = xp.broadcast_shapes(*(x.shape[:rank] for x in operands))
    for variable, x in zip(node.inputs, operands, strict=True):
        refuse_undeclared_broadcast(variable.type.shape[:rank], x.shape[:rank], shape)
    return shape


def refuse_undeclared_broadcast(
    declared: Sequence[int | None], actual: Sequence[Size], target: Sequence[Size]
) -> None:
    """PyTensor's gradients do not sum over such an axis, so they would be silently wrong."""
    for static, size, wanted in zip(declared[::-1], actual[::-1], target[::-1], strict=False):
        if size == 1 and wanted != 1 and static != 1:
            raise ValueError(
                f"Runtime broadcasting not allowed: shape {tuple(actual)} meets {tuple(target)} "
                "along an axis that is not declared to be 1. Use specify_broadcastable on it."
            )


def axis_and_rest(node: Apply, operands: Sequence[Value], position: int) -> tuple[int, list[Value]]:
    """The axis is a property of the operation, but in older PyTensors was an operand."""
    rest = list(operands)
    return node.op.axis if hasattr(node.op, "axis") else int(known(rest.pop(position))), rest


@rule("Shape")
def _shape(node: Apply, x: Value) -> Value:
    sizes = list(map(value_of_size, x.shape))
    return np.array(sizes, np.int64) if all(map(is_known, sizes)) else xp.stack(sizes)


@rule("Shape_i")
def _size(node: Apply, x: Value) -> Value:
    return value_of_size(x.shape[node.op.i])


@rule("SpecifyShape")
def _specify_shape(node: Apply, x: Value, *sizes: Value) -> Value:
    def error() -> AssertionError:
        expected = ", ".join(str(size) if is_known(size) else "?" for size in sizes)
        return AssertionError(f"SpecifyShape: Got shape {x.shape}, expected ({expected}).")

    for actual, size in zip(x.shape, sizes, strict=True):
        require(size is None or size == actual, error)
    return x


@rule("Reshape")
def _reshape(node: Apply, x: Value, shape: Value) -> Value:
    return xp.reshape(x, known_shape(shape))


@rule("DimShuffle")
def _shuffle(node: Apply, x: Value) -> Value:
    order = node.op.new_order
    kept = [axis for axis in order if axis != "x"]
    dropped = [axis for axis in range(x.ndim) if axis not in kept]
    return x.transpose(kept + dropped).reshape([1 if a == "x" else x.shape[a] for a in order])


@rule("JoinDims")
def _join_axes(node: Apply, x: Value) -> Value:
    start, stop = node.op.start_axis, node.op.start_axis + node.op.n_axes
    return xp.reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


@rule("SplitDims")
def _split_axis(node: Apply, x: Value, shape: Value) -> Value:
    axis = node.op.axis
    return xp.reshape(x, (*x.shape[:axis], *known_shape(shape), *x.shape[axis + 1 :]))


@rule("Alloc")
def _alloc(node: Apply, x: Value, *sizes: Value) -> Value:
    shape = tuple(map(length, sizes))
    refuse_undeclared_broadcast(node.inputs[0].type.shape, x.shape, shape)
    return xp.broadcast_to(x, shape)


@rule("AllocEmpty")
def _empty(node: Apply, *sizes: Value) -> Value:
    return xp.zeros(tuple(map(length, sizes)), node.outputs[0].dtype)


@rule("MakeVector")
def _vector(node: Apply, *items: Value) -> Value:
    return xp.stack([cast(item, node.op.dtype) for item in items])


@rule("ARange")
def _range(node: Apply, start: Value, stop: Value, step: Value) -> Value:
    bounds = start, stop, step
    whole = all(bound.dtype.kind in "iu" for bound in bounds)
    if all(map(is_known, bounds)) or (whole and is_known(start) and not pads()):
        start, stop, step = (known(bound).item() for bound in bounds)
        return xp.arange(start, stop, step, node.op.dtype)
    # Only the length is a shape, and many bounds give the same one.
    start, stop, step = (cast(bound, np.int64 if whole else np.float64) for bound in bounds)
    require(step != 0, lambda: ZeroDivisionError("the step of arange is 0."))
    count = -((start - stop) // step) if whole else xp.ceil((stop - start) / step)
    size = length(xp.maximum(count, 0), by_sources=False)
    return start + ((start + step) - start) * xp.arange(size)


@rule("Eye")
def _eye(node: Apply, rows: Value, columns: Value, offset: Value) -> Value:
    height, width = known_shape((rows, columns))
    return xp.arange(height)[:, None] + offset == xp.arange(width)


@rule("Bartlett")
def _bartlett(node: Apply, size: Value) -> Value:
    return xp.bartlett(int(known(size)))


@rule("Join")
def _join(node: Apply, *operands: Value) -> Value:
    axis, parts = axis_and_rest(node, operands, 0)
    return xp.concatenate([cast(part, node.outputs[0].dtype) for part in parts], axis)


@rule("Split")
def _split(node: Apply, *operands: Value) -> list[Value]:
    axis, (x, given) = axis_and_rest(node, operands, 1)
    lengths = known_shape(given)
    if len(lengths) != len(node.outputs) or sum(lengths) != x.shape[axis] or min(lengths) < 0:
        raise ValueError(
            f"Split sizes {lengths} do not cut {x.shape[axis]} into {len(node.outputs)} parts."
        )
    return list(xp.split(x, np.cumsum(lengths[:-1], dtype=int).tolist(), axis))


@rule("Repeat")
def _repeat(node: Apply, x: Value, counts: Value) -> Value:
    axis = node.op.axis
    if is_known(counts) or not counts.shape:
        return xp.repeat(x, known(counts), axis)
    require(counts >= 0, lambda: ValueError("repeats may not contain negative values."))
    counts = xp.broadcast_to(counts, (x.size if axis is None else x.shape[axis],))
    return xp.repeat(x, counts, axis, total_repeat_length=int(measured(xp.sum(counts))))


@rule("ExtractDiag")
def _diagonal(node: Apply, x: Value) -> Value:
    return xp.diagonal(x, node.op.offset, node.op.axis1, node.op.axis2)


@rule("FillDiagonal")
def _fill_diagonal(node: Apply, x: Value, value: Value) -> Value:
    return xp.fill_diagonal(x, cast(value, x.dtype), inplace=False)


@rule("FillDiagonalOffset")
def _fill_any_diagonal(node: Apply, x: Value, value: Value, offset: Value) -> Value:
    return xp.where(_eye(node, *x.shape, offset), cast(value, x.dtype), x)


@rule("BatchedDiag")
def _diagonal_matrices(node: Apply, x: Value) -> Value:
    return xp.where(xp.eye(x.shape[-1], dtype=bool), x[..., None], 0)
