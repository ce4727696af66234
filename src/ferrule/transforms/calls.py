"""What the primitives that run one `program` once share: each rule transforms that program."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.core.array import Array
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Axes, Operands, Params, Tangents, bind_all
from ferrule.core.program import Program
from ferrule.core.types import ShapedArray
from ferrule.transforms.batch import Lanes, batch_program
from ferrule.transforms.cotangents import Cotangents, pack, unpack
from ferrule.transforms.flags import Flags, present, spread, without_none
from ferrule.transforms.higher_order import (
    Batched,
    HigherOrder,
    LinearOperands,
    Paired,
    Pruned,
    require_types,
)
from ferrule.transforms.jvp import JVPTrace, jvp_program
from ferrule.transforms.prune import keep_inputs, prune
from ferrule.transforms.transpose import known_operands, linear_flags, transposed
from ferrule.transforms.zeros import zero_outputs


def replay_program(*operands: Array, program: Program, **other_params: object) -> list[Array]:
    """The lowering of a call that matters only to transformations."""
    return replay(program, operands)


class Call(HigherOrder):
    """`primitive(*operands; program)`, whose other parameters pass to the calls derived from it."""

    def run(self, program: Program, operands: Operands, params: Params) -> list[Array]:
        """Bind a call like this one, of another program."""
        if not program.outputs and not program.effects:
            return []
        return bind_all(self, operands, params | {"program": program})

    def types(self, operands: Sequence[ShapedArray], params: Params) -> list[ShapedArray]:
        require_types(f"the operands of this {self.name}", operands, params["program"].input_types)
        return params["program"].output_types

    def jvp(self, trace: JVPTrace, primals: Operands, tangents: Tangents, params: Params) -> Paired:
        anchors = trace.anchors(params["program"])
        program, nonzero = jvp_program(
            params["program"], present(tangents), trace.reverse_mode, None, bool(anchors)
        )
        results = self.run(program, [*anchors, *primals, *without_none(tangents)], params)
        return results[: len(nonzero)], spread(results[len(nonzero) :], nonzero)

    def batch(self, lanes: Lanes, operands: Operands, axes: Axes, params: Params) -> Batched:
        program, result_axes = batch_program(params["program"], axes, lanes)
        return self.run(program, [*lanes.operands, *operands], params), result_axes

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        arrays, forms = pack(cotangents)
        linear = linear_flags(operands)
        program, result_forms = transposed(params["program"], linear, forms)
        results = self.run(program, [*known_operands(operands), *arrays], params)
        return spread(unpack(results, result_forms), linear)

    def prune(self, num_operands: int, used: Flags, params: Params) -> Pruned:
        program, needed = prune(params["program"], used)
        return Pruned(params | {"program": keep_inputs(program, needed)}, needed, used)

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        return zero_outputs(params["program"], zero)
