"""The primitive `while(*consts, *carry; cond, body, num_consts)`.

Both programs take the constants and the carry. `cond` gives a boolean, and `body` the next carry.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from ferrule import primitives as prims
from ferrule.control.eager import compile_and_run, python_budget, work
from ferrule.control.loop_rules import (
    Loop,
    as_loop,
    guarding_outputs,
    jvp_step,
    partial_eval_step,
    with_grouped_inputs,
    with_tangents,
    zero_step,
)
from ferrule.control.remat_loop import RematLoop
from ferrule.control.remat_partial_eval import partial_eval_while
from ferrule.core.array import Array, strong
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, either, fixpoint, marked, present, spread, unmarked
from ferrule.core.primitive import Axes, Batched, LinearOperands, Operands, Paired, Params, Tangents
from ferrule.core.program import Program, Var
from ferrule.core.trace import under
from ferrule.core.types import BOOL, ShapedArray
from ferrule.primitives.cotangents import Cotangents
from ferrule.transforms.batch import batch_program, leading_axes, replay_batched, select_examples
from ferrule.transforms.dead_code import dce, keep_inputs
from ferrule.transforms.higher_order import Batch, HigherOrder, Kept, require_types
from ferrule.transforms.partial_eval import partial_eval
from ferrule.transforms.stage import StagingTrace, share_captures, stage_closed
from ferrule.transforms.tangents import Derivative, TangentTrace


class _While(HigherOrder):
    operand_groups = ("num_consts",)

    def most_runs(self, params: Params) -> float:
        return math.inf

    def run(self, cond: Program, body: Program, consts: Operands, carry: Operands) -> list[Array]:
        return self.bind(*consts, *carry, cond=cond, body=body, num_consts=len(consts))

    def types(self, operands: Sequence[ShapedArray], params: Params) -> list[ShapedArray]:
        cond, body, carry = params["cond"], params["body"], list(operands[params["num_consts"] :])
        for program in (cond, body):
            require_types("the operands of this while loop", operands, program.input_types)
        require_types("the test of a while loop", cond.output_types, [ShapedArray((), BOOL)])
        require_types("the carry that the body of this loop returns", body.output_types, carry)
        return carry

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        self.types([operand.type for operand in operands], params)
        cond, body, count = params["cond"], params["body"], params["num_consts"]
        consts, carry = strong(operands[:count]), strong(operands[count:])
        budget, spent = python_budget(), 0.0
        while (spent := spent + work(cond) + work(body)) <= budget:
            if not replay(cond, [*consts, *carry])[0]:
                return carry
            carry = replay(body, [*consts, *carry])
        return compile_and_run(self, [*consts, *carry], params)

    def jvp(
        self, trace: TangentTrace, primals: Operands, tangents: Tangents, params: Params
    ) -> Paired:
        loop, cond = _as_loop(params), params["cond"]
        body, captures, nonzero = jvp_step(trace, loop, present(tangents))
        consts, carry, _ = with_tangents(loop, primals, tangents, nonzero)
        given = [*present(tangents[: loop.num_consts]), *nonzero]
        if trace.follows(cond):
            test = trace.derive(cond, given)
        else:
            inputs = [*cond.inputs, *map(Var, marked(cond.input_types, given))]
            test = Derivative(Program(inputs, cond.equations, cond.outputs), [], [False])
        (cond, body), captures = share_captures(
            [(with_grouped_inputs(loop, test, given), test.captures), (body, captures)]
        )
        results = self.run(cond, body, [*captures, *consts], carry)
        return results[: len(nonzero)], spread(results[len(nonzero) :], nonzero)

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        cond, body, count = params["cond"], params["body"], params["num_consts"]

        def derive(program: Program, batched: Flags, force: Flags = ()) -> tuple[Program, Axes]:
            return batch_program(program, [*axes[:count], *leading_axes(batched)], batch, force)

        operands = list(map(batch.guard, operands, axes))
        batched = fixpoint(lambda f: present(derive(body, f, f)[1]), present(axes[count:]))
        test, (test_axis,) = derive(cond, batched)
        if test_axis is not None:
            batched = [True] * len(batched)
        carry = [
            prims.batch_at(x, axis, batch.size) if flag else x
            for x, axis, flag in zip(operands[count:], axes[count:], batched, strict=True)
        ]
        if test_axis is not None:
            results = _run_until_all_stop(batch, cond, body, operands[:count], axes[:count], carry)
        else:
            step, carry_axes = derive(body, batched, batched)
            if batch.mask is not None:
                test = _only_if_any_is_on(test)
                step = guarding_outputs(step, carry_axes, batch)
            results = self.run(test, step, [*batch.operands, *operands[:count]], carry)
        return results, leading_axes(batched)

    def partial_eval(
        self, trace: StagingTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        cond, body, count = params["cond"], params["body"], params["num_consts"]
        if cond.effects:
            with under(trace):
                return _run_testing_last(cond, body, operands[:count], operands[count:])
        halves, unknown = partial_eval_step(_as_loop(params), unknown)
        test = partial_eval(cond, unknown)
        if test.unknown_outputs[0]:
            return trace.record(self, operands, params)
        groups = (operands[:count], unknown[:count]), (operands[count:], unknown[count:])
        known = unmarked(*groups[0]), unmarked(*groups[1])
        if not any(halves.unknown_outputs) and not halves.unknown.effects:
            return self.run(test.saving(()), halves.saving(()), *known)
        linear = marked(*groups[0]), marked(*groups[1])
        return partial_eval_while(trace, remat_loop_p, test.saving(()), halves, known, linear)

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        raise prims.not_linear(
            "the test of while_loop"
        )  # or `partial_eval` would have left no `while`

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        return zero_step(_as_loop(params), zero)

    def dce(self, num_operands: int, used: Flags, params: Params) -> Kept:
        count = params["num_consts"]
        cond, tested = dce(params["cond"])
        carry = fixpoint(
            lambda flags: dce(params["body"], flags)[1][count:], either(used, tested[count:])
        )
        body, read = dce(params["body"], carry)
        consts = either(tested[:count], read[:count])
        needed = [*consts, *carry]
        programs = {"cond": keep_inputs(cond, needed), "body": keep_inputs(body, needed)}
        return Kept({**programs, "num_consts": sum(consts)}, needed, carry)


while_p = _While("while")
remat_loop_p = RematLoop(while_p.run)


def _as_loop(params: Params) -> Loop:
    return as_loop(params["body"], params["num_consts"], len(params["body"].outputs))


def _run_testing_last(
    cond: Program, body: Program, consts: Operands, carry: Operands
) -> list[Array]:
    """The same loop with a test that has no effects: the body runs it, and carries the answer."""

    def step(*inputs: Array) -> list[Array]:
        after = replay(body, inputs[:-1])
        return [*after, *replay(cond, [*inputs[: len(consts)], *after])]

    state = [*carry, *replay(cond, [*consts, *carry])]
    types = [x.type for x in (*consts, *state)]
    test = stage_closed(lambda *inputs: inputs[-1:], types, "a loop")
    return while_p.run(test, stage_closed(step, types, "a loop"), consts, state)[:-1]


def _only_if_any_is_on(test: Program) -> Program:
    def guarded(mask: Array, *inputs: Array) -> list[Array]:
        return [prims.bitwise_and(replay(test, [mask, *inputs])[0], prims.reduce_max(mask, [0]))]

    return stage_closed(guarded, test.input_types, "vmap")


def _run_until_all_stop(
    batch: Batch, cond: Program, body: Program, consts: Operands, const_axes: Axes, carry: Operands
) -> list[Array]:
    """Loop while any lane runs. The carry gains the mask of those that do; the rest hold still."""
    axes = [*const_axes, *[0] * len(carry)]

    def in_lanes(program: Program, inputs: Operands, on: Batch) -> list[Array]:
        results, result_axes = replay_batched(program, inputs, axes, on)
        return [prims.batch_at(x, a, batch.size) for x, a in zip(results, result_axes, strict=True)]

    def still_running(inputs: Operands, on: Batch) -> Array:
        return functools.reduce(prims.bitwise_and, on.operands, in_lanes(cond, inputs, on)[0])

    def step(*state: Array) -> list[Array]:
        *inputs, running = state
        on = batch._replace(mask=running)
        advanced = select_examples(running, in_lanes(body, inputs, on), inputs[len(consts) :])
        return [*advanced, still_running([*inputs[: len(consts)], *advanced], on)]

    state = [*carry, still_running([*consts, *carry], batch)]
    types = [x.type for x in (*consts, *state)]
    test = stage_closed(lambda *inputs: [prims.reduce_max(inputs[-1], [0])], types, "vmap")
    return while_p.run(test, stage_closed(step, types, "vmap"), consts, state)[:-1]
