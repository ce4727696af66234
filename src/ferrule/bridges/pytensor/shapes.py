"""Operations that read shapes, make arrays of a shape, or rearrange them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import numpy as xp
from ferrule.bridges.pytensor.rules import rule
from ferrule.bridges.pytensor.values import cast, is_known, known, known_shape, measured, require


def broadcast_shape(node: Any, operands: Sequence[Any], rank: int) -> tuple[int, ...]:
    """That of the first `rank` axes."""
    shape = np.broadcast_shapes(*(x.shape[:rank] for x in operands))
    for variable, x in zip(node.inputs, operands, strict=True):
        refuse_undeclared_broadcast(variable.type.shape[:rank], x.shape[:rank], shape)
    return shape


def refuse_undeclared_broadcast(
    declared: Sequence[int | None], actual: Sequence[int], target: Sequence[int]
) -> None:
    """PyTensor's gradients do not sum over such an axis, so they would be silently wrong."""
    for static, size, wanted in zip(declared[::-1], actual[::-1], target[::-1], strict=False):
        if size == 1 and wanted != 1 and static != 1:
            raise ValueError(
                f"Runtime broadcasting not allowed: shape {tuple(actual)} meets {tuple(target)} "
                "along an axis that is not declared to be 1. Use specify_broadcastable on it."
            )


def axis_and_rest(node: Any, operands: Sequence[Any], position: int) -> tuple[int, list[Any]]:
    """The axis is a property of the operation, but in older PyTensors was an operand."""
    rest = list(operands)
    return node.op.axis if hasattr(node.op, "axis") else int(known(rest.pop(position))), rest


@rule("Shape")
def _shape(node: Any, x: Any) -> Any:
    return np.array(x.shape, np.int64)


@rule("Shape_i")
def _size(node: Any, x: Any) -> Any:
    return np.int64(x.shape[node.op.i])


@rule("SpecifyShape")
def _specify_shape(node: Any, x: Any, *sizes: Any) -> Any:
    def error() -> AssertionError:
        expected = ", ".join(str(size) if is_known(size) else "?" for size in sizes)
        return AssertionError(f"SpecifyShape: Got shape {x.shape}, expected ({expected}).")

    for actual, size in zip(x.shape, sizes, strict=True):
        require(size is None or size == actual, error)
    return x


@rule("Reshape")
def _reshape(node: Any, x: Any, shape: Any) -> Any:
    return xp.reshape(x, known_shape(shape))


@rule("DimShuffle")
def _shuffle(node: Any, x: Any) -> Any:
    order = node.op.new_order
    kept = [axis for axis in order if axis != "x"]
    dropped = [axis for axis in range(x.ndim) if axis not in kept]
    return x.transpose(kept + dropped).reshape([1 if a == "x" else x.shape[a] for a in order])


@rule("JoinDims")
def _join_axes(node: Any, x: Any) -> Any:
    start, stop = node.op.start_axis, node.op.start_axis + node.op.n_axes
    return xp.reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


@rule("SplitDims")
def _split_axis(node: Any, x: Any, shape: Any) -> Any:
    axis = node.op.axis
    return xp.reshape(x, (*x.shape[:axis], *known_shape(shape), *x.shape[axis + 1 :]))


@rule("Alloc")
def _alloc(node: Any, x: Any, *sizes: Any) -> Any:
    shape = known_shape(sizes)
    refuse_undeclared_broadcast(node.inputs[0].type.shape, x.shape, shape)
    return xp.broadcast_to(x, shape)


@rule("AllocEmpty")
def _empty(node: Any, *sizes: Any) -> Any:
    return xp.zeros(known_shape(sizes), node.outputs[0].dtype)


@rule("MakeVector")
def _vector(node: Any, *items: Any) -> Any:
    return xp.stack([cast(item, node.op.dtype) for item in items])


@rule("ARange")
def _range(node: Any, start: Any, stop: Any, step: Any) -> Any:
    bounds = start, stop, step
    whole = all(bound.dtype.kind in "iu" for bound in bounds)
    if all(map(is_known, bounds)) or (whole and is_known(start)):
        start, stop, step = (known(bound).item() for bound in bounds)
        return xp.arange(start, stop, step, node.op.dtype)
    # Only the length is a shape, and many bounds give the same one.
    start, stop, step = (cast(bound, np.int64 if whole else np.float64) for bound in bounds)
    require(step != 0, lambda: ZeroDivisionError("the step of arange is 0."))
    length = -((start - stop) // step) if whole else xp.ceil((stop - start) / step)
    return start + ((start + step) - start) * xp.arange(int(measured(xp.maximum(length, 0))))


@rule("Eye")
def _eye(node: Any, rows: Any, columns: Any, offset: Any) -> Any:
    height, width = known_shape((rows, columns))
    return xp.arange(height)[:, None] + offset == xp.arange(width)


@rule("Bartlett")
def _bartlett(node: Any, length: Any) -> Any:
    return xp.bartlett(int(known(length)))


@rule("Join")
def _join(node: Any, *operands: Any) -> Any:
    axis, parts = axis_and_rest(node, operands, 0)
    return xp.concatenate([cast(part, node.outputs[0].dtype) for part in parts], axis)


@rule("Split")
def _split(node: Any, *operands: Any) -> Any:
    axis, (x, lengths) = axis_and_rest(node, operands, 1)
    lengths = known_shape(lengths)
    if len(lengths) != len(node.outputs) or sum(lengths) != x.shape[axis] or min(lengths) < 0:
        raise ValueError(
            f"Split sizes {lengths} do not cut {x.shape[axis]} into {len(node.outputs)} parts."
        )
    return list(xp.split(x, np.cumsum(lengths[:-1], dtype=int).tolist(), axis))


@rule("Repeat")
def _repeat(node: Any, x: Any, counts: Any) -> Any:
    axis = node.op.axis
    if is_known(counts) or not counts.shape:
        return xp.repeat(x, known(counts), axis)
    require(counts >= 0, lambda: ValueError("repeats may not contain negative values."))
    counts = xp.broadcast_to(counts, (x.size if axis is None else x.shape[axis],))
    return xp.repeat(x, counts, axis, total_repeat_length=int(measured(xp.sum(counts))))


@rule("ExtractDiag")
def _diagonal(node: Any, x: Any) -> Any:
    return xp.diagonal(x, node.op.offset, node.op.axis1, node.op.axis2)


@rule("FillDiagonal")
def _fill_diagonal(node: Any, x: Any, value: Any) -> Any:
    return xp.fill_diagonal(x, cast(value, x.dtype), inplace=False)


@rule("FillDiagonalOffset")
def _fill_any_diagonal(node: Any, x: Any, value: Any, offset: Any) -> Any:
    return xp.where(_eye(node, *x.shape, offset), cast(value, x.dtype), x)


@rule("BatchedDiag")
def _diagonal_matrices(node: Any, x: Any) -> Any:
    return xp.where(xp.eye(x.shape[-1], dtype=bool), x[..., None], 0)
