"""What the primitives that run one `program` once share: each rule transforms that program.

If that is a `sized` one, the rule transforms the symbolic program behind it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.core.array import Array
from ferrule.core.dims import symbol
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, marked, merge, present, spread, unmarked, without_none
from ferrule.core.primitive import Axes, Batched, LinearOperands, Operands, Paired, Params, Tangents
from ferrule.core.program import Program
from ferrule.core.types import ShapedArray
from ferrule.primitives.cotangents import Cotangents, Form, Forms, pack, unpack
from ferrule.transforms.batch import batch_program
from ferrule.transforms.dead_code import dce, keep_inputs
from ferrule.transforms.higher_order import Batch, HigherOrder, Kept, require_types
from ferrule.transforms.residuals import CallHalves, partial_eval_call
from ferrule.transforms.sized import Sizes, for_every_size, sized
from ferrule.transforms.stage import StagingTrace
from ferrule.transforms.tangents import Derivative, TangentTrace
from ferrule.transforms.transpose import known_operands, linear_flags, transposed
from ferrule.transforms.zeros import zero_outputs


def replay_program(*operands: Array, program: Program, **other_params: object) -> list[Array]:
    """The lowering of a call that matters only to transformations."""
    return replay(program, operands)


class Call(HigherOrder):
    """`primitive(*operands; program)`, whose other parameters pass to the calls derived from it.

    If it `recomputes`, it saves only its operands, and its backward pass is marked `recomputed`.
    """

    recomputes = False

    def run(self, program: Program, operands: Operands, params: Params) -> list[Array]:
        """Bind a call like this one, of another program."""
        if not program.output_types and not program.effects:
            return []
        return self.bind(*operands, **params | {"program": program})

    def types(self, operands: Sequence[ShapedArray], params: Params) -> list[ShapedArray]:
        require_types(f"the operands of this {self.name}", operands, params["program"].input_types)
        return params["program"].output_types

    def jvp(
        self, trace: TangentTrace, primals: Operands, tangents: Tangents, params: Params
    ) -> Paired:
        def derive(program: Program, sizes: Sizes) -> Derivative:
            derived = trace.derive(program, present(tangents))
            return derived._replace(program=sized(derived.program, sizes))

        program, captures, nonzero = for_every_size(derive, params["program"])
        results = self.run(program, [*captures, *primals, *without_none(tangents)], params)
        return results[: len(nonzero)], spread(results[len(nonzero) :], nonzero)

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        def derive(program: Program, sizes: Sizes) -> tuple[Program, Axes]:
            size = batch.size
            if sizes:  # the batch becomes one more, under a name that no user can write
                name = f"batch#{len(sizes)}"
                size, sizes = symbol(name), (*sizes, (name, size))
            program, result_axes = batch_program(program, axes, batch._replace(size=size))
            return sized(program, sizes), result_axes

        program, result_axes = for_every_size(derive, params["program"])
        return self.run(program, [*batch.operands, *operands], params), result_axes

    def partial_eval(
        self, trace: StagingTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        def derive(program: Program, sizes: Sizes) -> CallHalves:
            own = partial_eval_call(program, unknown, None, self.recomputes)
            return own._replace(known=sized(own.known, sizes), unknown=sized(own.unknown, sizes))

        halves = for_every_size(derive, params["program"])
        known = unmarked(operands, unknown)
        results = self.run(halves.known, known, params)
        at_hand = [*known, *results]
        inputs = [*(at_hand[source] for source in halves.sources), *marked(operands, unknown)]
        marks = {"recomputed": True} if self.recomputes else {}
        later = trace.record(self, inputs, params | marks | {"program": halves.unknown})
        return merge(halves.unknown_outputs, later, results)

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        arrays, forms = pack(cotangents)
        linear = linear_flags(operands)

        def derive(program: Program, sizes: Sizes) -> tuple[Program, Forms]:
            own = list(map(_in_terms_of, program.output_types, forms)) if sizes else forms
            program, result_forms = transposed(program, linear, own)
            return sized(program, sizes), result_forms

        program, result_forms = for_every_size(derive, params["program"])
        results = self.run(program, [*known_operands(operands), *arrays], params)
        return spread(unpack(results, result_forms), linear)

    def dce(self, num_operands: int, used: Flags, params: Params) -> Kept:
        program, needed = dce(params["program"], used)
        return Kept(params | {"program": keep_inputs(program, needed)}, needed, used)

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        return zero_outputs(params["program"], zero)


def _in_terms_of(type: ShapedArray, form: Form | None) -> Form | None:
    """`form`, with the shape of its mask written as that of its symbolic `type` is."""
    if form is None or form.mask is None or not form.mask.shape:
        return form
    return form._replace(mask=ShapedArray(type.shape, form.mask.dtype))
