"""The primitive `while(*consts, *carry; cond, body, num_consts)`.

Both programs take the constants and the carry. `cond` gives a boolean, and `body` the next carry.
Having no length, it cannot stack residuals in an array. Its gradient is a `remat_loop` that runs
the steps again; or, if they need the results of effects, that pops them from growing stacks.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from itertools import chain

from ferrule import primitives as prims
from ferrule.control import loop_rules as rules
from ferrule.control.eager import compile_and_run, python_budget, work
from ferrule.control.loop_rules import Groups, Loop
from ferrule.control.remat_loop import Remat, RematLoop
from ferrule.core.array import Array, strong
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, either, fixpoint, merge, spread
from ferrule.core.primitive import Axes, Batched, LinearOperands, Operands, Paired, Params, Tangents
from ferrule.core.program import Program, Var
from ferrule.core.trace import under
from ferrule.core.types import BOOL, INDEX, ShapedArray
from ferrule.primitives.cotangents import Cotangents
from ferrule.primitives.opaque import has_opaque
from ferrule.primitives.stacks import STACK, arena_p, pop, push_p
from ferrule.transforms.batch import batch_program, replay_batched, select_examples
from ferrule.transforms.dead_code import dce, keep_inputs
from ferrule.transforms.higher_order import Batch, HigherOrder, Kept, require_types
from ferrule.transforms.partial_eval import Halves, partial_eval
from ferrule.transforms.residuals import makes_masks, origins, recomputing
from ferrule.transforms.stage import StagingTrace, stage_closed
from ferrule.transforms.tangents import TangentTrace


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
        if trace.follows(cond):
            return trace.differentiate(lambda *xs: _run_testing_last(xs, params), primals, tangents)
        derived, operands, nonzero = rules.jvp_loop(trace, loop, primals, tangents)
        pairs = zip(loop.inputs(cond.inputs), derived.inputs(derived.body.input_types), strict=True)
        inputs = [var for own, types in pairs for var in (*own, *map(Var, types[len(own) :]))]
        results = self.run(cond.with_inputs(inputs), derived.body, *derived.inputs(operands)[:2])
        return results[: len(nonzero)], spread(results[len(nonzero) :], nonzero)

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        count, operands = params["num_consts"], list(map(batch.guard, operands, axes))
        step, inputs, carry_axes = rules.batch_loop(batch, _as_loop(params), operands, axes)
        test, (test_axis,) = batch_program(params["cond"], [*axes[:count], *carry_axes], batch)
        if test_axis is not None:
            return _run_until_all_stop(batch, operands, axes, params), [0] * len(carry_axes)
        if batch.mask is not None:
            test, step = _only_if_any_is_on(test), rules.guarding_outputs(step, carry_axes, batch)
        return self.run(test, step, [*batch.operands, *inputs[:count]], inputs[count:]), carry_axes

    def partial_eval(
        self, trace: StagingTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        cond, count = params["cond"], params["num_consts"]
        if cond.effects:
            with under(trace):
                return _run_testing_last(operands, params)
        halves, known, linear = rules.partial_eval_step(_as_loop(params), operands, unknown)
        test = partial_eval(cond, [*unknown[:count], *halves.unknown_outputs])
        if test.unknown_outputs[0]:
            return trace.record(self, operands, params)
        if not any(halves.unknown_outputs) and not halves.unknown.effects:
            return self.run(test.saving(()), halves.saving(()), *known[:2])
        return _run_counting(trace, test.saving(()), halves, known, linear)

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        # Or `partial_eval` would have left no `while`.
        raise prims.not_linear("the test of while_loop")

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        return rules.zero_step(_as_loop(params), zero)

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
    return rules.as_loop(params["body"], params["num_consts"], len(params["body"].outputs))


def _while(
    test: Callable[..., Array],
    step: Callable[..., Operands],
    consts: Sequence[Operands],
    carry: Sequence[Operands],
) -> list[Array]:
    """A loop of functions that take each of the lists in `consts` and in `carry` as an argument."""
    cond = stage_closed(lambda *groups: [test(*groups)], [*consts, *carry], "a loop")
    body = stage_closed(step, [*consts, *carry], "a loop")
    return while_p.run(cond, body, list(chain(*consts)), list(chain(*carry)))


def _run_counting(
    trace: StagingTrace, test: Program, halves: Halves, known: Groups, linear: Groups
) -> list[Array]:
    """Run the known half and count its steps, and record the other as a `remat_loop`."""
    consts, carry, _ = known
    halves, fixed, rows = rules.hoist_residuals(halves, consts, carry, set(), length=None)
    source, unrepeatable = rules.repeatable_step(halves.known, rows, len(consts), len(carry))
    # A pullback that is a Python object is expensive to make, and calls Python at each step anyway.
    pushes = bool(unrepeatable) or has_opaque(var.type for var in rows)
    if pushes and makes_masks(halves.unknown):
        halves = recomputing(halves, lambda step: origins(step, len(consts), fixed))
        at_hand = dict(zip(halves.known.inputs, consts, strict=False)) | fixed
        fixed = {var: at_hand[var] for var in halves.residuals if var in at_hand}
        rows = [var for var in halves.residuals if var not in fixed]
    arena, pushed = ([arena_p()], rows) if pushes else ([], [])
    step = halves.saving(pushed)

    def going(arena: Operands, consts: Operands, carry: Operands, state: Operands) -> Array:
        return replay(test, [*consts, *carry])[0]

    def counted(arena: Operands, consts: Operands, carry: Operands, state: Operands) -> Operands:
        results = replay(step, [*consts, *carry])
        pairs = zip(state[1:], results[len(carry) :], strict=True)
        stacks = [push_p(*arena, *pair) for pair in pairs]
        return [*results[: len(carry)], prims.add(state[0], 1), *stacks]

    def popping(arena: Array, stacks: Operands) -> list[Array]:
        popped = [pop(arena, stack, var.type) for stack, var in zip(stacks, rows, strict=True)]
        return [*(rest for rest, _ in popped), *(value for _, value in popped)]

    state = [prims.scalar(0, INDEX), *(prims.zeros_like(STACK) for _ in pushed)]
    results = _while(going, counted, [arena, consts], [carry, state])
    count, *stacks = results[len(carry) :]
    fixed = rules.zeroed_if_no_step(halves, fixed, count)
    for_source = [*arena, *stacks] if pushes else [*consts, *carry]
    if pushes:
        source = stage_closed(popping, [*arena, stacks], "a loop")
    body = halves.unknown.with_inputs([*fixed, *halves.unknown_inputs, *rows])
    remat = Remat(source, body, len(rows), reverse=pushes, length=math.inf)
    operands = [count, *for_source, *fixed.values(), *chain(*linear)]
    later = trace.record(remat_loop_p, operands, remat._asdict())
    return merge(halves.unknown_outputs, later, results)


def _run_testing_last(operands: Operands, params: Params) -> list[Array]:
    """The same loop with a test that has no effects: the body runs it, and carries the answer."""

    def step(consts: Operands, carry: Operands, answer: Operands) -> list[Array]:
        after = replay(params["body"], [*consts, *carry])
        return [*after, *replay(params["cond"], [*consts, *after])]

    consts, carry, _ = _as_loop(params).inputs(operands)
    answer = replay(params["cond"], operands)
    return _while(lambda consts, carry, answer: answer[0], step, [consts], [carry, answer])[:-1]


def _only_if_any_is_on(test: Program) -> Program:
    def guarded(mask: Array, *inputs: Array) -> list[Array]:
        return [prims.bitwise_and(replay(test, [mask, *inputs])[0], prims.reduce_max(mask, [0]))]

    return stage_closed(guarded, test.input_types, "vmap")


def _run_until_all_stop(batch: Batch, operands: Operands, axes: Axes, params: Params) -> Operands:
    """Loop while any example runs. The carry gains the mask of those; the others hold still."""
    count = params["num_consts"]
    consts, carry = operands[:count], batch.at_front(operands[count:], axes[count:])
    axes = [*axes[:count], *[0] * len(carry)]

    def still_running(inputs: Operands, on: Batch) -> Array:
        (answer,) = on.at_front(*replay_batched(params["cond"], inputs, axes, on))
        return functools.reduce(prims.bitwise_and, on.operands, answer)

    def step(consts: Operands, carry: Operands, running: Operands) -> list[Array]:
        on = batch._replace(mask=running[0])
        after = on.at_front(*replay_batched(params["body"], [*consts, *carry], axes, on))
        after = select_examples(running[0], after, carry)
        return [*after, still_running([*consts, *after], on)]

    state = [carry, [still_running([*consts, *carry], batch)]]
    return _while(lambda *groups: prims.reduce_max(groups[-1][0], [0]), step, [consts], state)[:-1]
