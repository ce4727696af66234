"""Nodes that compiled code hands back to Python, and the shapes of their results."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence

import numpy as np
from pytensor.graph.basic import Apply
from pytensor.graph.traversal import ancestors
from pytensor.tensor import as_tensor_variable
from pytensor.tensor.exceptions import ShapeError

import ferrule
from ferrule.bridges.pytensor.generators import is_generator, pack
from ferrule.bridges.pytensor.graph import Graph
from ferrule.bridges.pytensor.performing import is_numeric, performer
from ferrule.bridges.pytensor.rules import Translation, builder
from ferrule.bridges.pytensor.values import Unknown, Value, enclosed, known, known_shape, measured

Shape = tuple[int, ...]


@builder(
    *("Schur", "QZ", "TRSYL", "LUFactorTridiagonal", "SolveLUFactorTridiagonal", "Lstsq"),
    *("Eig", "EighGrad", "EigvalshGrad", "Fourier", "Convolve2d", "Unique", "ScipyWrapperOp"),
    *("SplineWrapper", "DifferentialEquation", "_PolyaGammaLogDistFunc"),
)
def on_host(node: Apply, infer: bool = True) -> Translation:
    """Without `infer`, or where PyTensor cannot infer shapes, the node first runs to show them."""
    prepared = functools.cache(lambda: performer(node))

    def perform(*operands: np.ndarray) -> list[np.ndarray]:
        return [
            pack(result) if is_generator(variable) else np.asarray(result, variable.dtype)
            for variable, result in zip(node.outputs, prepared()(*operands), strict=True)
        ]

    def translation(*operands: Value) -> list[Value]:
        shapes = inferred_shapes(node, operands) if infer else None
        shapes = shapes or _observed_shapes(node, perform, operands)
        dtypes = [np.uint8 if is_generator(v) else v.dtype for v in node.outputs]
        types = list(map(ferrule.ShapeDtypeStruct, shapes, dtypes))
        return ferrule.pure_callback(perform, types, *operands)

    return translation


def inferred_shapes(node: Apply, operands: Sequence[Value]) -> list[Shape] | None:
    """The shapes of the node's numeric results, if PyTensor can tell them without running it."""
    outputs = list(filter(is_numeric, node.outputs))
    if all(None not in variable.type.shape for variable in outputs):
        return [variable.type.shape for variable in outputs]
    if not hasattr(node.op, "infer_shape"):
        return None
    given = [
        tuple(as_tensor_variable(np.int64(n)) for n in x.shape) if is_numeric(variable) else None
        for variable, x in zip(node.inputs, operands, strict=True)
    ]
    takes_graph = len(inspect.signature(node.op.infer_shape).parameters) == 3  # Before PyTensor 3.
    try:
        formulas = node.op.infer_shape(*[None] * takes_graph, node, given)
    except (NotImplementedError, ShapeError):
        return None
    formulas = [f for f, v in zip(formulas, node.outputs, strict=True) if is_numeric(v)]
    sizes = [as_tensor_variable(size) for formula in formulas for size in formula]
    if not set(node.outputs).isdisjoint(ancestors(sizes, blockers=node.inputs)):
        return None
    flat = known_shape(tuple(Graph(node.inputs, sizes)(*operands)))
    return _split(flat, [variable.ndim for variable in outputs])


def _observed_shapes(
    node: Apply, perform: Callable[..., list[np.ndarray]], operands: Sequence[Value]
) -> list[Shape]:
    ranks = [1 if is_generator(variable) else variable.ndim for variable in node.outputs]

    def sizes(*operands: np.ndarray) -> np.ndarray:
        return np.array([size for result in perform(*operands) for size in result.shape], np.int64)

    flat = ferrule.pure_callback(sizes, ferrule.ShapeDtypeStruct((sum(ranks),), int), *operands)
    return _split(known_shape(measured(flat)), ranks)


def _split(sizes: Shape, ranks: Sequence[int]) -> list[Shape]:
    ends = np.cumsum(ranks)
    return [sizes[end - rank : end] for rank, end in zip(ranks, ends, strict=True)]


def repeated(
    trace: Translation, otherwise: Translation, operands: Sequence[Value], fixed: Sequence[bool]
) -> list[Value]:
    """`trace(*operands)`, for a loop or a batch, whose body is traced once for all its repeats.

    Shapes in the body may depend on the `fixed` operands. If they change from one repeat to the
    next, no program can hold them, and `otherwise` takes over.
    """
    operands = list(operands)
    while True:
        try:
            with enclosed():
                return trace(*operands)
        except Unknown as unknown:
            sizes = unknown.sizes_among(
                x if f else None for x, f in zip(operands, fixed, strict=True)
            )
        if not sizes:
            return otherwise(*operands)
        for position in sorted(sizes):
            operands[position] = known(operands[position])
