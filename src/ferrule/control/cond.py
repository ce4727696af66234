"""The primitive `cond(index, *operands; branches)`, which runs the branch at the clamped index."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ferrule import primitives as prims
from ferrule.core.array import Array, strong
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, either, marked, merge, present, spread, unmarked, without_none
from ferrule.core.primitive import Axes, Batched, LinearOperands, Operands, Paired, Params, Tangents
from ferrule.core.program import Program
from ferrule.core.types import BOOL, INDEX, Linear, ShapedArray, is_inexact
from ferrule.primitives.cotangents import Cotangent, Cotangents, Form, pack, unpack
from ferrule.transforms.batch import batch_program, replay_batched, select_examples
from ferrule.transforms.dead_code import dce, keep_inputs
from ferrule.transforms.higher_order import Batch, HigherOrder, Kept, Wiring, require_types
from ferrule.transforms.partial_eval import partial_eval
from ferrule.transforms.residuals import CallHalves, partial_eval_call
from ferrule.transforms.stage import StagingTrace, share_captures, stage_closed
from ferrule.transforms.tangents import TangentTrace
from ferrule.transforms.transpose import known_operands, linear_flags, transposed
from ferrule.transforms.zeros import zero_outputs

Slot = tuple[ShapedArray, int]


def followed_by(program: Program, finish: Callable[[list[Array]], Operands]) -> Program:
    """`program` with `finish` applied to its outputs."""
    return stage_closed(lambda *xs: finish(replay(program, xs)), program.input_types, "a branch")


class _Cond(HigherOrder):
    def run(self, index: Array, operands: Operands, branches: Sequence[Program]) -> list[Array]:
        return self.bind(index, *operands, branches=tuple(branches))

    def wiring(self, params: Params) -> Wiring:
        return Wiring(params["branches"], first=1)

    def types(self, operands: Sequence[ShapedArray], params: Params) -> list[ShapedArray]:
        results = params["branches"][0].output_types
        for branch in params["branches"]:
            expected = [ShapedArray((), INDEX), *branch.input_types]
            require_types("the operands of this cond", operands, expected)
            require_types("the results of every branch", branch.output_types, results)
        return results

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        self.types([operand.type for operand in operands], params)
        branches = params["branches"]
        chosen = branches[max(0, min(int(operands[0]), len(branches) - 1))]
        return replay(chosen, strong(operands[1:]))

    def jvp(
        self, trace: TangentTrace, primals: Operands, tangents: Tangents, params: Params
    ) -> Paired:
        given, branches = present(tangents[1:]), params["branches"]
        nonzero = either(*(trace.derive(branch, given).nonzero for branch in branches))
        derived, captures = share_captures([trace.derive(b, given, nonzero)[:2] for b in branches])
        results = self.run(primals[0], [*captures, *primals[1:], *without_none(tangents)], derived)
        return results[: len(nonzero)], spread(results[len(nonzero) :], nonzero)

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        branches = params["branches"]
        if axes[0] is not None:
            return _run_every_branch(batch, operands[0], operands[1:], axes[1:], branches)
        batched = either(*(present(batch_program(b, axes[1:], batch)[1]) for b in branches))
        derived = [batch_program(branch, axes[1:], batch, batched) for branch in branches]
        inputs = [*batch.operands, *operands[1:]]
        return self.run(operands[0], inputs, [program for program, _ in derived]), derived[0][1]

    def partial_eval(
        self, trace: StagingTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        if unknown[0]:
            return trace.record(self, operands, params)
        (index, *operands), unknown, branches = operands, unknown[1:], params["branches"]
        unknown_results = either(
            *(partial_eval(branch, unknown).unknown_outputs for branch in branches)
        )
        parts = [partial_eval_call(branch, unknown, unknown_results) for branch in branches]
        count = unknown_results.count(False)
        slots = [_slots(part.known.output_types[count:]) for part in parts]
        shared = list(dict.fromkeys(slot for own in slots for slot in own))

        def filling_slots(part: CallHalves, own: Sequence[Slot]) -> Program:
            def fill(results: list[Array]) -> list[Array]:
                saved = dict(zip(own, results[count:], strict=True))
                return [*results[:count], *(prims.instantiate(saved.get(s), s[0]) for s in shared)]

            return followed_by(part.known, fill)

        known = unmarked(operands, unknown)
        results = self.run(index, known, list(map(filling_slots, parts, slots)))
        saved = dict(zip(shared, results[count:], strict=True))

        def with_residuals(part: CallHalves, own: Sequence[Slot]) -> tuple[Program, Operands]:
            at_hand = [*known, *results[:count], *(saved[slot] for slot in own)]
            return part.unknown, [at_hand[source] for source in part.sources]

        rests, residuals = share_captures(list(map(with_residuals, parts, slots)))
        inputs = [index, *residuals, *marked(operands, unknown)]
        later = trace.record(self, inputs, {"branches": tuple(rests)})
        return merge(unknown_results, later, results)

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        if isinstance(operands[0], Linear):
            raise prims.not_linear("the predicate of cond")
        linear = linear_flags(operands[1:])
        types = [ShapedArray(x.shape, x.dtype) for x in marked(operands[1:], linear)]
        arrays, forms = pack(cotangents)
        parts = [transposed(branch, linear, forms) for branch in params["branches"]]
        joint = [_joint_form(each) for each in zip(*(own for _, own in parts), strict=True)]

        def in_joint_forms(program: Program, own: Sequence[Form | None]) -> Program:
            def reform(results: list[Array]) -> list[Array]:
                return [x for xs in map(_in_form, unpack(results, own), joint, types) for x in xs]

            return followed_by(program, reform)

        branches = [in_joint_forms(*part) for part in parts]
        results = self.run(operands[0], [*known_operands(operands[1:]), *arrays], branches)
        return [None, *spread(unpack(results, joint), linear)]

    def dce(self, num_operands: int, used: Flags, params: Params) -> Kept:
        smaller = [dce(branch, used) for branch in params["branches"]]
        needed = either(*(inputs for _, inputs in smaller))
        branches = tuple(keep_inputs(branch, needed) for branch, _ in smaller)
        return Kept({"branches": branches}, [True, *needed], used)

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        by_branch = (zero_outputs(branch, zero[1:]) for branch in params["branches"])
        return [all(flags) for flags in zip(*by_branch, strict=True)]


cond_p = _Cond("cond")


def _run_every_branch(
    batch: Batch, index: Array, operands: Operands, axes: Axes, branches: Sequence[Program]
) -> Batched:
    """Run each branch on the whole batch, with only the examples that chose it on."""
    index = prims.maximum(prims.minimum(index, len(branches) - 1), 0)
    masks = [prims.eq(index, number) for number in range(len(branches))]
    if len(masks) > 1:  # so written, the compiler can see that the first takes what the rest leave
        masks[0] = functools.reduce(prims.bitwise_and, map(prims.bitwise_not, masks[1:]))
    results: list[Array] = []
    for number, (branch, chosen) in enumerate(zip(branches, masks, strict=True)):
        on = batch._replace(mask=functools.reduce(prims.bitwise_and, batch.operands, chosen))
        inputs = [_guard_operand(on, x, axis) for x, axis in zip(operands, axes, strict=True)]
        values = on.at_front(*replay_batched(branch, inputs, axes, on))
        results = select_examples(chosen, values, results) if number else values
    return results, [0] * len(results)


def _guard_operand(on: Batch, x: Array, axis: int | None) -> Array:
    """Keeps a branch that no example takes out of the gradient of an operand that all share."""
    return prims.select(on.any_on(), x, 0) if axis is None and is_inexact(x.dtype) else x


def _slots(residuals: Sequence[ShapedArray]) -> list[Slot]:
    """Only one branch runs, so all put their n-th residual of one type in the same result."""
    return [(type, residuals[:n].count(type)) for n, type in enumerate(residuals)]


def _joint_form(forms: Sequence[Form | None]) -> Form | None:
    """A form for each branch's cotangent. One that ignores the operand masks all of it."""
    if all(form == forms[0] for form in forms):
        return forms[0]
    masks = [form.mask for form in without_none(forms) if form.mask is not None]
    return Form(max([ShapedArray((), BOOL), *masks], key=lambda mask: mask.ndim))


def _in_form(cotangent: Cotangent | None, form: Form | None, type: ShapedArray) -> list[Array]:
    if form is None:
        return []
    value = prims.zeros_like(type) if cotangent is None else cotangent.value
    if form.mask is None:
        return [value]
    if cotangent is None or cotangent.mask is None:
        return [value, prims.full(form.mask.shape, cotangent is not None, BOOL)]
    return [value, prims.broadcast_to(cotangent.mask.array, form.mask.shape)]
