"""What PyTensor sees: a linker, and a mode with the rewrites that suit it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.basic import Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.basic import Container, PerformLinker
from pytensor.link.utils import map_storage
from pytensor.scalar import ScalarType

from ferrule.bridges.pytensor.generators import is_generator, pack, unpack
from ferrule.bridges.pytensor.graph import Graph
from ferrule.bridges.pytensor.performing import is_numeric
from ferrule.bridges.pytensor.specialising import Specialiser
from ferrule.extend.embedding import treat_as_library

treat_as_library(pytensor)

# Where PyTensor keeps a value between calls: a list of one.
Cell = list[Any]


def pytensor_mode() -> Mode:
    return Mode(FerruleLinker(), RewriteDatabaseQuery(include=["fast_run"]))


class FerruleLinker(PerformLinker):
    # The last two make a `Scan` store only the steps that are read, without an extra row.
    required_rewrites = (
        "minimum_compile",
        "scan_reduce_trace_no_prealloc",
        "scan_save_mem_no_prealloc",
    )
    # Ferrule fuses, calls BLAS and works in place by itself, and does so best on a plain graph.
    incompatible_rewrites = (
        "cxx_only",
        "BlasOpt",
        "fusion",
        "inplace",
        "local_careduce_fusion",
        "scan_reduce_trace_prealloc",
        "scan_save_mem_prealloc",
    )

    def __repr__(self) -> str:
        return "FerruleLinker()"

    def make_all(
        self,
        input_storage: list[Cell] | None = None,
        output_storage: list[Cell] | None = None,
        storage_map: dict[Variable, Cell] | None = None,
    ) -> Any:
        fgraph: FunctionGraph = self.fgraph
        nodes = self.schedule(fgraph)
        inputs, outputs, storage_map = map_storage(
            fgraph, nodes, input_storage, output_storage, storage_map
        )
        thunk: Any = _thunk(fgraph, inputs, outputs)
        thunk.allow_gc, thunk.storage_map = self.allow_gc, storage_map
        return (
            thunk,
            [Container(*pair) for pair in zip(fgraph.inputs, inputs, strict=True)],
            [Container(*pair, readonly=True) for pair in zip(fgraph.outputs, outputs, strict=True)],
            [thunk],
            nodes,
        )


def _thunk(
    fgraph: FunctionGraph, inputs: Sequence[Cell], outputs: Sequence[Cell]
) -> Callable[[], Any]:
    """Runs the graph on what is in the cells of its inputs, and fills those of its outputs."""
    used = {v: cell for v, cell in zip(fgraph.inputs, inputs, strict=True) if fgraph.clients[v]}
    run = Specialiser(Graph(list(used), fgraph.outputs))
    for variable in (*used, *fgraph.outputs):
        if not (is_numeric(variable) or is_generator(variable)):
            raise NotImplementedError(
                f"Ferrule cannot pass {variable}, of type {variable.type}, into or out of a "
                "function. Pass tensors instead, or compile this function in another mode."
            )
    cells = list(used.values())
    generators = [position for position, variable in enumerate(used) if is_generator(variable)]
    updated = {output: inputs[input] for output, input in (fgraph.update_mapping or {}).items()}
    converters = [_converter(v, updated.get(i, [None])) for i, v in enumerate(fgraph.outputs)]
    destinations = list(enumerate(zip(outputs, converters, strict=True)))

    def thunk() -> list[Any]:
        operands = [cell[0] for cell in cells]
        for position in generators:
            operands[position] = pack(operands[position])
        results: list[Any] = run(operands)
        for position, (cell, convert) in destinations:
            cell[0] = results[position] = convert(results[position])
        return results

    return thunk


def _converter(variable: Variable, updated: Cell) -> Callable[[np.ndarray], object]:
    """Makes a result the caller's own, to keep or to write to. A generator advances in place."""
    if is_generator(variable):
        return lambda packed: unpack(packed, updated[0])
    if isinstance(variable.type, ScalarType):
        return lambda result: result[()]
    return lambda result: result if result.flags.writeable else result.copy()
