"""Operations that hold a graph or another operation, and those that only pass a value on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.compile.mode import optdb
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import Op
from pytensor.tensor import tensor

import ferrule
from ferrule.bridges.pytensor.graph import Graph
from ferrule.bridges.pytensor.host import on_host, repeated
from ferrule.bridges.pytensor.linker import FerruleLinker, pytensor_mode
from ferrule.bridges.pytensor.rules import Translation, builder, rule
from ferrule.bridges.pytensor.shapes import broadcast_shape
from ferrule.bridges.pytensor.values import Value, current_trace, require

# From 3.1, PyTensor rewrites inner graphs along with the outer one, as each linker chooses.
_REWRITES_INNER_GRAPHS = "scan_inner_graph" in optdb

if _REWRITES_INNER_GRAPHS:
    from pytensor.compile.rewriting import rewrite_ofg_inner_graph
    from pytensor.link.jax.linker import JAXLinker
    from pytensor.scan.rewriting.inner_graph import rewrite_scan_inner_graph

    # JAX's linker has the rewrites that we need, with no operation in place.
    for _rewrite in (rewrite_ofg_inner_graph, rewrite_scan_inner_graph):
        _rewrite.register(FerruleLinker, _rewrite.dispatch(JAXLinker))


def inner_graph(op: Op) -> Graph:
    fgraph = op.fgraph
    if not _REWRITES_INNER_GRAPHS:
        fgraph = FunctionGraph(fgraph.inputs, fgraph.outputs, clone=True)
        pytensor_mode().excluding("symbolic_op_recognition").optimizer.rewrite(fgraph)
    return Graph(fgraph.inputs, fgraph.outputs)


@builder("OpFromGraph")
def _inlined(node: Apply) -> Translation:
    return inner_graph(node.op)


@builder("Blockwise")
def _blockwise(node: Apply) -> Translation:
    rank = node.op.batch_ndim(node)
    core_node = node.op.core_op.make_node(
        *(tensor(dtype=v.dtype, shape=v.type.shape[rank:]) for v in node.inputs)
    )
    core = Graph(core_node.inputs, core_node.outputs)
    by_pytensor = on_host(node, infer=False)

    def translation(*operands: Value) -> list[Value]:
        batch = broadcast_shape(node, operands, rank)
        own_batches = [x.shape[:rank] for x in operands]
        axes = [axis for axis, size in enumerate(batch) if size != 1]
        function: Translation = core
        for axis in reversed(axes):
            function = _mapped(function, [own[axis] != 1 for own in own_batches])

        def trace(*operands: Value) -> list[Value]:
            return [y.reshape(batch + y.shape[len(axes) :]) for y in function(*operands)]

        def unsqueezed(*operands: Value) -> list[Value]:
            return by_pytensor(*(x.reshape(s) for x, s in zip(operands, shapes, strict=True)))

        # Each operand keeps only the axes that it varies along, so shared work is done once.
        shapes = [x.shape for x in operands]
        squeezed = [x.squeeze(tuple(a for a in range(rank) if x.shape[a] == 1)) for x in operands]
        if not axes:
            return trace(*squeezed)
        return repeated(trace, unsqueezed, squeezed, [set(own) == {1} for own in own_batches])

    return translation


def _mapped(function: Translation, varies: Sequence[bool]) -> Translation:
    """`vmap`, but the operands that do not vary stay as they are, and so may stay known."""

    def mapped(*operands: Value) -> list[Value]:
        def one(items: dict[int, Any]) -> list[Value]:
            return function(*(items.get(position, x) for position, x in enumerate(operands)))

        return ferrule.vmap(one)({p: x for p, x in enumerate(operands) if varies[p]})

    return mapped


@rule("TypeCastingOp", "DeepCopyOp", "ScalarFromTensor", "TensorFromScalar", "CpuContiguous")
@rule("MinibatchRandomVariable", "DiracDelta")
def _same(node: Apply, x: Value, *others: Value) -> Value:
    return x


@rule("CheckAndRaise")
def _check(node: Apply, x: Value, *conditions: Value) -> Value:
    for condition in conditions:
        require(condition, lambda: node.op.exc_type(node.op.msg))
    return x


@rule("Print")
def _print(node: Apply, x: Value) -> Value:
    trace = current_trace.get()

    def show(value: np.ndarray) -> None:
        if not trace.is_probe:  # The program after a probe runs this again.
            node.op.global_fn(node.op, value)

    ferrule.io_callback(show, None, x)
    return x
