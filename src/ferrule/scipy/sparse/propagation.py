"""How dependence on the inputs passes through one operation. A value is one of three things:

- a NumPy array, for what is known whatever the arguments are, such as an index or a mask;
- `Nodes`, for what depends on the inputs: a node of a `Graph` for each element;
- None, for what is not known and does not depend on them.

Where an index is not known, a rule assumes more dependence, and never less.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule.extend import Equation, Kernel
from ferrule.scipy.sparse.dependence import MOST_LINKS, Graph, compact

_NOTHING = np.zeros((), np.int64)
# These take stacks of matrices. Their lowerings would take long to follow, and tell little more.
ON_MATRICES = frozenset(["solve", "triangular_solve", "sparse_solve"])


class Nodes(NamedTuple):
    """An array that `is_shared` stands for all its versions in a loop: updates add to its sets."""

    ids: np.ndarray
    is_shared: bool = False


Value: TypeAlias = Nodes | np.ndarray | None
Values: TypeAlias = Sequence[Value]
Shape: TypeAlias = tuple[Any, ...]


def spread(x: np.ndarray, shape: Shape) -> np.ndarray:
    return x if x.shape == shape else np.broadcast_to(x, shape)


def ids_of(x: Value, shape: Shape = ()) -> np.ndarray:
    return x.ids if isinstance(x, Nodes) else spread(_NOTHING, shape)


def is_shared(x: Value) -> bool:
    return isinstance(x, Nodes) and x.is_shared


def shape_of(equation: Equation) -> Shape:
    return equation.outputs[0].type.shape


def _all_ids(equation: Equation, operands: Values) -> list[np.ndarray]:
    return [ids_of(x, atom.type.shape) for x, atom in zip(operands, equation.inputs, strict=True)]


def merged(graph: Graph, operands: Values, shape: Shape) -> Nodes:
    """What depends on all `operands`, element by element."""
    nodes = [x for x in operands if isinstance(x, Nodes)]
    if shared := next((x for x in nodes if x.is_shared and x.ids.shape == shape), None):
        for x in nodes:
            graph.link(shared.ids, x.ids)
        return shared
    return Nodes(spread(functools.reduce(graph.union, [x.ids for x in nodes]), shape))


def elementwise(graph: Graph, equation: Equation, operands: Values) -> Nodes:
    name, first, last = equation.primitive.name, operands[0], operands[-1]
    if any(map(is_shared, operands)):
        return merged(graph, operands, shape_of(equation))
    if name == "select" and isinstance(first, np.ndarray):
        ids = np.where(first, ids_of(operands[1]), ids_of(last))
        return Nodes(spread(ids, shape_of(equation)))
    for factor, x in ((first, last), (last, first)) if name == "mul" else ():
        # An array with zeros is a mask. One number is a coefficient that happens to be zero.
        if isinstance(factor, np.ndarray) and factor.ndim and not factor.all():
            return Nodes(np.where(factor != 0, ids_of(x), 0))
    return merged(graph, operands, shape_of(equation))


def opaque(graph: Graph, equation: Equation, operands: Values) -> Values:
    """Every result depends on every operand, within each item of a batch."""
    primitive, shapes = equation.primitive, [atom.type.shape for atom in equation.inputs]
    rank = len(equation.params.get("batch", ())) if primitive.builtin else 0
    if primitive.builtin and primitive.name in ON_MATRICES:
        rank = len(shapes[-1]) - 2
    if isinstance(primitive, Kernel) and primitive.signature:
        rank = len(shapes[0]) - len(primitive.signature.operands[0])
    items = [
        graph.union_over(x.ids, range(rank, x.ids.ndim)).reshape(x.ids.shape[:rank])
        for x in operands
        if isinstance(x, Nodes)
    ]
    each = functools.reduce(graph.union, items)
    results = [var.type.shape for var in equation.outputs]
    return [Nodes(spread(each[(..., *[None] * (len(s) - rank))], s)) for s in results]


# --- Each of the other rules gives nodes that broadcast to the result.


def _moved(graph: Graph, equation: Equation, operands: Values, **params: object) -> np.ndarray:
    return np.asarray(equation.primitive.rules["impl"](*_all_ids(equation, operands), **params))


def _reduced(graph: Graph, equation: Equation, operands: Values, *, axes: Shape) -> np.ndarray:
    return graph.union_over(ids_of(operands[0]), axes).reshape(shape_of(equation))


def _fourier(graph: Graph, equation: Equation, operands: Values, **params: Any) -> np.ndarray:
    return graph.union_over(ids_of(operands[0]), params["axes"])


def _running(
    graph: Graph, equation: Equation, operands: Values, *, axis: int, reverse: bool
) -> np.ndarray:
    nodes = graph.new(shape_of(equation))
    for ids in _all_ids(equation, operands):
        graph.link(nodes, ids)
    line = np.moveaxis(nodes, axis, 0)[:: -1 if reverse else 1]
    graph.link(line[1:], line[:-1])
    return nodes


def _window(
    graph: Graph, shape: Shape, traced: Values, starts: Shape, sizes: Shape, strides: Shape
) -> tuple[tuple[Any, ...], list[int]]:
    """An index for the window, which takes whole the axes on which its start is not known."""
    window, unknown, remaining = [], [], iter(traced)
    for axis, (fixed, size, stride) in enumerate(zip(starts, sizes, strides, strict=True)):
        start = next(remaining) if fixed is None else fixed
        last = shape[axis] - 1 - (size - 1) * stride
        if last and (start is None or isinstance(start, Nodes)):
            window.append(slice(None))
            unknown.append(axis)
        else:
            first = last and max(0, min(int(start), last))  # type: ignore[arg-type]
            window.append(slice(first, first + size * stride, stride))
    graph.guesses += len(unknown)
    return (*window, ...), unknown


def _slice(graph: Graph, equation: Equation, operands: Values, **params: Any) -> np.ndarray:
    x = ids_of(operands[0], equation.inputs[0].type.shape)
    window, unknown = _window(graph, x.shape, operands[1:], **params)
    return graph.union_over(x[window], unknown)


def _update_slice(
    graph: Graph, equation: Equation, operands: Values, *, combine: str, **params: Any
) -> np.ndarray:
    x, update = (ids_of(operands[n], equation.inputs[n].type.shape) for n in (0, 1))
    window, unknown = _window(graph, x.shape, operands[2:], sizes=update.shape, **params)
    update = graph.union_over(update, unknown)
    if is_shared(operands[0]):
        graph.link(x[window], update)
        return x
    result, replaces = x.copy(), combine == "set" and not unknown
    result[window] = update if replaces else graph.union(x[window], update)
    return result


def _indices(graph: Graph, indices: Values, shape: Shape) -> tuple[list[np.ndarray], list[int]]:
    """The indices with 0 for those that are not known, and the axes of those."""
    unknown = [axis for axis, index in enumerate(indices) if not isinstance(index, np.ndarray)]
    graph.guesses += len(unknown)
    return [x if isinstance(x, np.ndarray) else ids_of(None, shape) for x in indices], unknown


def _gather(graph: Graph, equation: Equation, operands: Values) -> np.ndarray:
    indices, unknown = _indices(graph, operands[1:], equation.inputs[1].type.shape)
    x = graph.union_over(ids_of(operands[0], equation.inputs[0].type.shape), unknown)
    return np.asarray(equation.primitive.rules["impl"](x, *indices))  # 0 if out of range


def _scatter(
    graph: Graph, equation: Equation, operands: Values, *, combine: str, unique: bool
) -> np.ndarray:
    x, update, *_ = _all_ids(equation, operands)
    indices, unknown = _indices(graph, operands[2:], equation.inputs[2].type.shape)
    pairs = zip(indices, x.shape, strict=False)
    inside = functools.reduce(np.logical_and, [(i >= 0) & (i < size) for i, size in pairs])
    places, update = tuple(index[inside] for index in indices), update[inside]
    if unknown:  # Along such an axis the updates are collected, and then reach every element.
        hollow = compact(x) if is_shared(operands[0]) else x
        nodes = graph.new([1 if n in unknown else size for n, size in enumerate(hollow.shape)])
        collected = spread(nodes, x.shape)
        graph.link(collected[places], update)
        return merged(graph, [operands[0], Nodes(collected)], x.shape).ids
    if is_shared(operands[0]):
        graph.link(x[places], update)
        return x
    result = x.copy()
    result[places] = update if combine == "set" else graph.new(update.shape)
    if combine != "set":
        graph.link(result[places], np.array([x[places], update]))
    return result


def _contraction(
    graph: Graph, operands: Values, shapes: Sequence[Shape], summed: Shape, batch: Shape
) -> np.ndarray:
    """A stack of matrices: the batch, and the free axes of the left and of the right."""

    def as_stack(x: np.ndarray, side: int) -> np.ndarray:
        free = [axis for axis in range(x.ndim) if axis not in (*batch[side], *summed[side])]
        groups = batch[side], free, summed[side]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(sizes)

    parts = []
    for side, x in enumerate(operands):
        if not isinstance(x, Nodes):
            continue
        ids, other = as_stack(x.ids, side), operands[1 - side]
        # If the other is a constant with zeros, those say which terms there are.
        factors = as_stack(other, 1 - side) if isinstance(other, np.ndarray) else np.ones(1)
        if not factors.all() and np.count_nonzero(factors) * ids.shape[1] <= MOST_LINKS:
            nodes = graph.new([*ids.shape[:2], factors.shape[1]])
            item, free, term = np.nonzero(factors)
            graph.link(nodes[item, :, free], ids[item, :, term])
        else:
            nodes = graph.union_over(ids, [2])
        parts.append(nodes.swapaxes(1, 2) if side else nodes)
    left, right = (as_stack(ids_of(None, shape), side) for side, shape in enumerate(shapes))
    return spread(functools.reduce(graph.union, parts), (*left.shape[:2], right.shape[1]))


def _dot(
    graph: Graph, equation: Equation, operands: Values, *, dimension_numbers: Shape, **others: str
) -> np.ndarray:
    shapes = [atom.type.shape for atom in equation.inputs]
    return _contraction(graph, operands, shapes, *dimension_numbers).reshape(shape_of(equation))


def _convolution(
    graph: Graph,
    equation: Equation,
    operands: Values,
    *,
    places: Shape,
    strides: Shape,
    dilations: Shape,
    spreads: Shape,
    before: Shape,
    **precision: str,
) -> np.ndarray:
    """The product of the kernel with the input's windows, which have axes for places and taps."""
    (x, kernel), (size, taps), rank = operands, (a.type.shape for a in equation.inputs), len(places)
    windows = x if isinstance(x, np.ndarray) else ids_of(x, size)
    windows = np.pad(windows, [(0, 0), *[(0, 1)] * rank, (0, 0), (0, 0)])
    for n in reversed(range(rank)):
        met = np.add.outer(
            strides[n] * np.arange(places[n]), dilations[n] * np.arange(int(taps[n]))
        )
        index, between = np.divmod(met - before[n], spreads[n])
        is_element = (between == 0) & (index >= 0) & (index < size[n + 1])
        windows = windows.take(np.where(is_element, index, -1), n + 1)
    left = Nodes(windows) if isinstance(x, Nodes) else None if x is None else windows
    summed = (*range(2, 2 * rank + 1, 2), 2 * rank + 2), range(rank + 1)
    by_group = _contraction(
        graph, [left, kernel], [windows.shape, taps], summed, ([2 * rank + 1], [rank + 1])
    )
    return by_group.swapaxes(0, 1).reshape(shape_of(equation))


RULES: dict[str | None, Callable[..., np.ndarray]] = {
    **dict.fromkeys(["broadcast_in_dim", "concatenate", "reshape", "rev", "transpose"], _moved),
    **{f"reduce_{how}": _reduced for how in ("sum", "prod", "max", "min")},
    **dict.fromkeys(["cumsum", "cumprod", "recurrence"], _running),
    "slice": _slice,
    "update_slice": _update_slice,
    "gather": _gather,
    "scatter": _scatter,
    "dot_general": _dot,
    "conv": _convolution,
    "fft": _fourier,
}
