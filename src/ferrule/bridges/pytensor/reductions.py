"""Operations along an axis: reductions, running totals, softmax, sorting and searching."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply

from ferrule import numpy as xp
from ferrule.bridges.pytensor.rules import Translation, builder, class_names, rule, unsupported
from ferrule.bridges.pytensor.shapes import axis_and_rest
from ferrule.bridges.pytensor.values import Value, cast
from ferrule.scipy import special


def _product_without_zeros(x: Value, axis: tuple[int, ...] | None) -> Value:
    return xp.where(xp.any(x, axis), xp.prod(xp.where(x == 0, 1, x), axis), 0)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Add": xp.sum,
    "Mul": xp.prod,
    "Maximum": xp.max,
    "Minimum": xp.min,
    "AND": lambda x, axis: (xp.all if x.dtype == bool else np.bitwise_and.reduce)(x, axis),
    "OR": lambda x, axis: (xp.any if x.dtype == bool else np.bitwise_or.reduce)(x, axis),
    "XOR": np.bitwise_xor.reduce,
    "MulWithoutZeros": _product_without_zeros,
}


@builder("CAReduce")
def _reduction(node: Apply) -> Translation:
    op, dtype = node.op, node.outputs[0].dtype
    names = [name for name in class_names(op.scalar_op) if name in _REDUCTIONS]
    if not names:
        raise unsupported(op, node)
    reduce = _REDUCTIONS[names[0]]
    if getattr(op, "initial", False):
        reduce = functools.partial(reduce, initial=op.initial_value(dtype))
    return lambda x: reduce(cast(x, op.acc_dtype or dtype), op.axis)


@rule("Argmax")
def _argmax(node: Apply, x: Value) -> Value:
    axes = range(x.ndim) if node.op.axis is None else node.op.axis
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes)]
    return xp.argmax(xp.transpose(x, [*kept, *axes]).reshape(shape), -1)


@rule("CumOp")
def _running(node: Apply, x: Value) -> Value:
    return (xp.cumsum if node.op.mode == "add" else xp.cumprod)(x, node.op.axis)


@rule("Softmax")
def _softmax(node: Apply, x: Value) -> Value:
    return special.softmax(x, node.op.axis)


@rule("LogSoftmax")
def _log_softmax(node: Apply, x: Value) -> Value:
    return special.log_softmax(x, node.op.axis)


@rule("SoftmaxGrad")
def _softmax_gradient(node: Apply, cotangent: Value, probabilities: Value) -> Value:
    weighted = xp.multiply(cotangent, probabilities)
    return weighted - xp.sum(weighted, node.op.axis, keepdims=True) * probabilities


@rule("SortOp")
def _sort(node: Apply, *operands: Value) -> Value:
    axis, (x,) = axis_and_rest(node, operands, 1)
    return xp.sort(x, axis)


@rule("ArgSortOp")
def _argsort(node: Apply, *operands: Value) -> Value:
    axis, (x,) = axis_and_rest(node, operands, 1)
    return xp.argsort(x, axis)


@rule("SearchsortedOp")
def _search(node: Apply, x: Value, values: Value, sorter: Value | None = None) -> Value:
    return xp.searchsorted(x, values, node.op.side, sorter)
