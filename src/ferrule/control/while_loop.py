"""The primitive `while(*consts, *carry; cond, body, num_consts)`.

Both programs take the constants and the carry. `cond` gives a boolean, and `body` the next carry.
Its gradient is a `remat_loop` that runs the steps again, unless their residuals are better stacked:
in arrays if it is `nested` with a small bound on its steps, and otherwise on stacks that grow.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from itertools import chain

from ferrule import primitives as prims
from ferrule.control import loop_rules as rules
from ferrule.control.eager import compile_and_run, python_budget, work
from ferrule.control.loop_rules import Loop
from ferrule.control.nests import Nested, partial_eval_nest
from ferrule.control.remat_loop import Remat, RematLoop
from ferrule.control.revolve import read_row, write_row
from ferrule.core.array import Array, strong
from ferrule.core.dims import Dim, Size, nominal
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, merge, spread
from ferrule.core.primitive import Axes, Batched, LinearOperands, Operands, Paired, Params, Tangents
from ferrule.core.program import Program, Var
from ferrule.core.trace import under
from ferrule.core.types import BOOL, INDEX, ShapedArray
from ferrule.primitives.cotangents import Cotangents
from ferrule.primitives.opaque import has_opaque
from ferrule.primitives.stacks import STACK, arena_p, pop, push_p
from ferrule.transforms.batch import batch_program, batched_type, replay_batched, select_examples
from ferrule.transforms.carries import count_of
from ferrule.transforms.dead_code import dce, keep_inputs
from ferrule.transforms.higher_order import Batch, HigherOrder, Kept, Wiring, require_types
from ferrule.transforms.messages import communicates
from ferrule.transforms.partial_eval import partial_eval
from ferrule.transforms.residuals import makes_masks
from ferrule.transforms.stage import StagingTrace, stage_closed
from ferrule.transforms.tangents import TangentTrace

_MOST_STACKED = 8  # times the bytes of the shared arrays; checkpoints take up to 33
_LEAST_FROM_DATA = 2**30  # such a bound on the steps comes from a dtype, and most loops are short
_COST_OF_A_PUSH = 64  # in copies of as many bytes


class _While(HigherOrder):
    operand_groups = ("num_consts",)

    def most_runs(self, params: Params) -> float:
        return math.inf

    def run(self, cond: Program, body: Program, consts: Operands, carry: Operands) -> list[Array]:
        return self.bind(*consts, *carry, cond=cond, body=body, num_consts=len(consts))

    def wiring(self, params: Params) -> Wiring:
        return Wiring([params["body"]], carry=_as_loop(params).carry, test=params["cond"])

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
        if communicates(cond.effects):  # its messages have tangents, though its result has none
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
        if params["cond"].effects:
            with under(trace):
                return _run_testing_last(operands, params)
        rule = functools.partial(_partial_eval, trace)
        return partial_eval_nest(rule, self, operands, unknown, params)

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        # Or `partial_eval` would have left no `while`.
        raise prims.not_linear("the test of while_loop")

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        return rules.zero_step(_as_loop(params), zero)

    def dce(self, num_operands: int, used: Flags, params: Params) -> Kept:
        cond, tested = dce(params["cond"])
        loop, needed, carry = rules.dce_step(_as_loop(params), used, tested)
        programs = {"cond": keep_inputs(cond, needed), "body": loop.body}
        return Kept({**programs, "num_consts": loop.num_consts}, needed, carry)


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


def _partial_eval(
    trace: StagingTrace, operands: Operands, unknown: Flags, params: Params
) -> list[Array]:
    """Run the known half and count its steps, and record the other as a `remat_loop`."""
    halves, known, linear = rules.partial_eval_step(_as_loop(params), operands, unknown)
    given = [*unknown[: params["num_consts"]], *halves.unknown_outputs]
    tested = partial_eval(params["cond"], given)
    if tested.unknown_outputs[0]:
        return trace.record(while_p, operands, params)
    (consts, carry, _), test = known, tested.saving(())
    if not any(halves.unknown_outputs) and not halves.unknown.effects:
        return while_p.run(test, halves.saving(()), consts, carry)

    nested: Nested | None = params.get("nested")
    saved = rules.residuals_of(halves, consts, carry, None)
    source, unrepeatable = rules.repeatable_step(halves.known, saved.rows, len(consts), len(carry))
    # A pullback that is a Python object is expensive to make, and calls Python at each step anyway.
    must_stack = bool(unrepeatable) or has_opaque(var.type for var in saved.rows)
    to_stack = saved
    if (must_stack or nested) and saved.stacked and makes_masks(halves.unknown):
        to_stack = rules.residuals_of(halves, consts, carry, None, keeps_masks=True)
    capacity = _capacity(to_stack.stacked, nested, must_stack)
    saved, rows = (saved, []) if capacity is None else (to_stack, to_stack.stacked)
    arena, step = [arena_p()] if capacity == math.inf else [], saved.halves.saving(rows)

    def going(arena: Operands, consts: Operands, carry: Operands, state: Operands) -> Array:
        return replay(test, [*consts, *carry])[0]

    def counted(arena: Operands, consts: Operands, carry: Operands, state: Operands) -> Operands:
        results = replay(step, [*consts, *carry])
        pairs = zip(state[1:], results[len(carry) :], strict=True)
        stacks = [push_p(*arena, *pair) if arena else write_row(*pair, state[0]) for pair in pairs]
        return [*results[: len(carry)], prims.add(state[0], 1), *stacks]

    def unstacking(arena: Operands, arrays: Operands, stacks: Operands, ends: Operands) -> Operands:
        """Takes a step back. The `ends` are the number of steps, and then the counters."""
        popped = [pop(arena[0], x, var.type) for x, var in zip(stacks, rows, strict=False)]
        ends = list(map(prims.sub, ends, [1, *(c.stride for c in saved.counters.values())]))
        values = [value for _, value in popped] or [read_row(x, ends[0]) for x in arrays]
        return [*(rest for rest, _ in popped), *ends, *values, *ends[1:]]

    size = capacity if isinstance(capacity, (int, Dim)) else 0
    types = [STACK if arena else batched_type(var.type, 0, size) for var in rows]
    state = [prims.scalar(0, INDEX), *map(prims.zeros_like, types)]
    results = _while(going, counted, [arena, consts], [carry, state])
    count, *stacks = results[len(carry) :]
    if nested and nested.is_counted:  # this tells the compiler more than a count that was counted
        count = steps_between_ends(operands, params)
    fixed, for_source, order = saved.hoisted(count), [*consts, *carry], saved.rows
    if capacity is not None:
        ends = [count, *(counter.after(count) for counter in saved.counters.values())]
        groups = [arena, [], stacks, ends] if arena else [[], stacks, [], ends]
        source, for_source = stage_closed(unstacking, groups, "a loop"), list(chain(*groups))
        order = [*rows, *saved.counters]
    body = saved.halves.unknown.with_inputs([*fixed, *halves.unknown_inputs, *order])
    remat = Remat(source, body, len(order), reverse=capacity is not None, length=math.inf)
    operands = [count, *for_source, *fixed.values(), *chain(*linear)]
    later = trace.record(remat_loop_p, operands, remat._asdict())
    return merge(halves.unknown_outputs, later, results)


def _capacity(rows: Sequence[Var], nested: Nested | None, must_stack: bool) -> Size | float | None:
    """Of the stacks for `rows`, which is infinite if they grow; None to run the steps again.

    Running them again starts from a copy of the arrays that the loop shares with those around it.
    """
    row_bytes = nominal(sum(var.type.size * var.type.dtype.itemsize for var in rows))
    if not rows:
        return 0
    if nested:
        steps, shared = nominal(nested.most_steps), nominal(nested.shared_bytes)
        if steps * max(row_bytes, 1) <= _MOST_STACKED * shared:
            return nested.most_steps
        must_stack |= steps >= _LEAST_FROM_DATA and _COST_OF_A_PUSH * (row_bytes + 64) <= shared
    return math.inf if must_stack else None


def steps_between_ends(operands: Operands, params: Params) -> Array:
    count = count_of(while_p.wiring(params))
    assert count is not None
    steps = prims.scalar(count.offset, INDEX)
    for position, sign in count.signs.items():
        steps = (prims.add if sign > 0 else prims.sub)(steps, operands[position])
    return steps if count.rate == 1 else prims.floor_div(steps, count.rate)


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
