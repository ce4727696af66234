"""Taking an interpreter into calls, loops, branches and functions with custom derivatives.

Each inner program is replayed under the interpreter and recorded, and the equation is bound with
the new program. What that reads from outside is captured. What the interpreter adds (notes,
changed state, collected values) becomes extra results, and in a loop extra carry.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ferrule import primitives as prims
from ferrule.arguments import flatten_arrays
from ferrule.control import call_p, cond_p, loop_rules, scan_p, while_p
from ferrule.control.revolve import TO_INTERPRET
from ferrule.control.while_loop import remat_loop_p
from ferrule.core.array import Array, strong
from ferrule.core.dims import Size, lower_bound
from ferrule.core.evaluate import replay
from ferrule.core.flags import inexact, marked, merge, present, spread, without_none
from ferrule.core.primitive import Params, Primitive, Tangents
from ferrule.core.program import Program, all_equations, regions
from ferrule.core.source import located
from ferrule.core.types import INDEX, ShapedArray, is_inexact
from ferrule.interpreting.markers import listening_for
from ferrule.interpreting.notes import Noted, Outline, Value, note_arrays, plain
from ferrule.interpreting.tracing import Loop, Scope
from ferrule.transforms.batch import example_type
from ferrule.transforms.calls import Call
from ferrule.transforms.custom.call import CustomCall, custom_jvp_p
from ferrule.transforms.dead_code import dce, keep_inputs, without_unread_effects
from ferrule.transforms.higher_order import Solver
from ferrule.transforms.inspection import ShapeDtypeStruct
from ferrule.transforms.jvp import JVPTrace
from ferrule.transforms.partial_eval import partial_eval
from ferrule.transforms.stage import StagingTrace, share_captures, stage, stage_closed
from ferrule.transforms.tangents import real_zeros
from ferrule.tree_util import tree_flatten, tree_leaves, tree_map, tree_structure

# If a carry's note still changes after this many rounds, it is joined with the note of an unknown
# array. After twice as many, entering the loop raises an error.
_PATIENCE = 100

Function = Callable[..., Sequence[Array]]


def enter(
    scope: Scope, primitive: Primitive, operands: list[Value], params: Params
) -> list[Value] | None:
    """The results of an operation that holds programs; None if it is for `apply`."""
    entrance = _ENTRANCES.get(primitive)
    if entrance is None and isinstance(primitive, Call):
        entrance = functools.partial(_enter_call, primitive)
    if entrance is not None:
        return entrance(scope, operands, params) if scope.interpreter.enters(primitive) else None
    for program in regions(params):
        for marker in program.effects.intersection(scope.interpreter.markers):
            raise NotImplementedError(
                located(
                    f"{scope.name} cannot reach the {marker.name} inside {primitive.name}, which "
                    "may be run again for a derivative, or not at all. Move it outside."
                )
            )
    if isinstance(primitive, Solver) and scope.interpreter.enters(primitive):
        return _enter_solve(primitive, scope, operands, params)
    return None


class _Body(NamedTuple):
    """A program recorded under an interpreter, which returns `values`, `state` and `collected`.

    Their tracers belong to a trace that has ended, so only their types and notes may be read.
    """

    program: Program
    captures: list[Array]
    values: list[Value]
    state: dict[Hashable, Any]
    collected: list[tuple[Hashable, Any]]

    @property
    def outputs(self) -> Any:
        return self.values, list(self.state.values()), [tree for _, tree in self.collected]

    def finish(self, scope: Scope, results: Sequence[Array]) -> list[Value]:
        """Give `scope` the state and the collected values among `results`, and return the rest."""
        outputs: Any = tree_structure(self.outputs).unflatten(results)
        values, state, collected = outputs
        scope.state.update(zip(self.state, state, strict=True))
        scope.collected += zip([label for label, _ in self.collected], collected, strict=True)
        return values


def _record(
    scope: Scope,
    function: Function,
    fixed: Sequence[Value],
    carry: Sequence[Value] = (),
    state: dict[Hashable, Any] | None = None,
    rows: Sequence[Value] = (),
    loop: Loop | None = None,
    shows_step: bool = True,
) -> _Body:
    """Record `function(*fixed, *carry, *rows)`. Its inputs are like `carry`, `state` and `rows`.

    In a loop there is a last input, the step.
    """
    state = state or {}
    leaves, tree = tree_flatten((list(carry), list(state.values()), list(rows)))
    types = [x.type for x in leaves]
    first_row = len(leaves) - len(tree_leaves(rows))
    types[first_row:] = [example_type(type, 0) for type in types[first_row:]]
    inner = scope.fork()
    made: list[Any] = []

    def run(*inputs: Array) -> list[Array]:
        own_carry, own_state, own_rows = tree.unflatten(inputs[: len(leaves)])
        inner.state.update(zip(state, own_state, strict=True))
        if loop is not None:
            inner.loops += (replace(loop, step=inputs[-1] if shows_step else None),)
        values = inner.interpret(function, [*fixed, *own_carry, *own_rows])
        changed = [k for k, x in inner.state.items() if scope.state.get(k, inner) is not x]
        after = {key: _as_arrays(inner.state[key], key) for key in (*state, *changed)}
        new = [(key, _as_arrays(x, key)) for key, x in inner.collected[len(scope.collected) :]]
        made.extend([values, after, new])
        return tree_leaves((values, list(after.values()), [x for _, x in new]))

    step = [ShapedArray((), INDEX)] if loop else []
    program, captures = stage(run, [*types, *step], scope.name)
    return _Body(program, strong(captures), *made)


def _replaying(program: Program) -> Function:
    return lambda *inputs: replay(program, inputs)


def _as_arrays(value: object, key: Hashable) -> Any:
    arrays, tree = flatten_arrays(value, f"the interpreter's entry {key!r}")
    return tree.unflatten(strong(arrays))


def _types(tree: object) -> Any:
    return tree_map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), tree)


def _entry(scope: Scope, key: Hashable, like: object, construct: str) -> Any:
    """An entry of the state as it is before a loop or a branch that makes it `like`."""
    known = key in scope.state
    entry = scope.state[key] if known else scope.interpreter.unset(key, _types(like), construct)
    return _as_arrays(entry, key)


def _require_alike(
    scope: Scope, key: Hashable, first: object, second: object, construct: str
) -> None:
    if tree_flatten(_types(first)) != tree_flatten(_types(second)):
        one, other = (tree_map(lambda x: str(x.type), tree) for tree in (first, second))
        raise TypeError(
            located(
                f"in {scope.name}, {key!r} is {one} on one path through this {construct} and "
                f"{other} on another. Give it one structure, shape and dtype."
            )
        )


def _joined(scope: Scope, first: Value, second: Value) -> Value:
    """`first`, with a note that holds for both."""
    if not isinstance(first, Noted) or not isinstance(second, Noted):
        return first
    one, other = Outline(first.note), Outline(second.note)
    if one == other:
        return first
    both = Outline(scope.interpreter.join(one.note, other.note))
    if not one.num_arrays == other.num_arrays == both.num_arrays:
        raise TypeError(
            located(
                f"{scope.name} must join the notes {one.note!r} and {other.note!r} here, but they "
                "and their join differ in how many arrays they hold. Give all notes one form."
            )
        )
    return Noted(first.array, both.filled(note_arrays(first)))


def _widened(scope: Scope, before: Value, after: Value) -> Value:
    """`after`; if its note has changed, with one that also holds for an unknown array."""
    if tree_structure(before) == tree_structure(after):
        return after
    with StagingTrace(scope.name) as trace:
        unknown = trace.new_input(plain(after).type)
        note = scope.interpreter.note(unknown)
    return _joined(scope, after, Noted(unknown, note))


def _enter_call(call: Call, scope: Scope, operands: list[Value], params: Params) -> list[Value]:
    if call is call_p and params["backend"] == "cpu":  # any jit further out would inline it too
        return scope.interpret(_replaying(params["program"]), operands)
    body = _record(scope, _replaying(params["program"]), operands)
    return body.finish(scope, call.run(body.program, body.captures, params))


def _enter_cond(scope: Scope, operands: list[Value], params: Params) -> list[Value]:
    bodies = [_record(scope, _replaying(branch), operands[1:]) for branch in params["branches"]]
    first = bodies[0]
    state = {key: x for body in bodies for key, x in body.state.items()}

    def complete(body: _Body) -> list[Array]:
        """The branch, also returning the state that only others change."""
        results = replay(body.program, body.captures)
        values, entries, collected = tree_structure(body.outputs).unflatten(results)
        own = dict(zip(body.state, entries, strict=True))
        for key, like in state.items():
            own[key] = own[key] if key in own else _entry(scope, key, like, "branch")
            _require_alike(scope, key, own[key], like, "branch")
        return tree_leaves((values, [own[key] for key in state], collected))

    for body in bodies:
        for mine, theirs in itertools.zip_longest(body.collected, first.collected):
            if mine is None or theirs is None or mine[0] != theirs[0]:
                raise ValueError(
                    located(
                        f"in {scope.name}, the branches here do not all add {(mine or theirs)[0]!r}"
                        " at the same point. Add the same things in each, in the same order."
                    )
                )
            _require_alike(scope, mine[0], mine[1], theirs[1], "branch")
    staged = [stage(functools.partial(complete, body), [], scope.name) for body in bodies]
    programs, captures = share_captures(staged)
    join = functools.partial(_joined, scope)
    columns = zip(*(body.values for body in bodies), strict=True)
    joint = first._replace(values=[functools.reduce(join, xs) for xs in columns], state=state)
    return joint.finish(scope, cond_p.run(plain(operands[0]), captures, programs))


def _settle(
    scope: Scope,
    step: Function,
    fixed: list[Value],
    carry: list[Value],
    rows: list[Value],
    length: Size | None,
    shows_step: bool = True,
) -> tuple[_Body, list[Value], dict[Hashable, Any]]:
    """A loop's body, and the carry and state to start it with, once its notes hold at each step."""
    state: dict[Hashable, Any] = {}
    rounds = 0
    while True:
        body = _record(scope, step, fixed, carry, state, rows, Loop(length), shows_step)
        if len(body.state) > len(state):
            state = {key: _entry(scope, key, x, "loop") for key, x in body.state.items()}
            continue
        for key, start in state.items():
            _require_alike(scope, key, start, body.state[key], "loop")
        joined = [_joined(scope, *pair) for pair in zip(carry, body.values, strict=False)]
        rounds += 1
        every_step_seen = isinstance(length, int) and rounds >= length
        if every_step_seen or tree_structure(joined) == tree_structure(carry):
            if length is None or lower_bound(length) < 1:  # the loop may take no step
                body = body._replace(values=joined + body.values[len(carry) :])
            return body, carry, state
        if rounds == 2 * _PATIENCE:
            raise ValueError(
                located(
                    f"in {scope.name}, the notes of this loop's carry still change after {rounds} "
                    "steps. Make join() give up detail, such as by moving a bound to infinity."
                )
            )
        if rounds >= _PATIENCE and not (isinstance(length, int) and length <= 2 * _PATIENCE):
            joined = [_widened(scope, *pair) for pair in zip(carry, joined, strict=True)]
        carry = joined


def _enter_scan(scope: Scope, operands: list[Value], params: Params) -> list[Value]:
    loop = loop_rules.Loop(**params)
    fixed, carry, rows = loop.inputs(operands)
    body, carry, state = _settle(scope, _replaying(loop.body), fixed, carry, rows, loop.length)
    start, xs, program = tree_leaves((carry, list(state.values()))), tree_leaves(rows), body.program
    if dce(program)[1][-1]:
        xs.append(prims.iota((loop.length,)))
    else:
        program = keep_inputs(dce(program)[0], [True] * (len(program.inputs) - 1) + [False])

    # The state is carried, so it must come before the ys, which it follows in `body`.
    first_y, first_state = len(tree_leaves(carry)), len(tree_leaves(body.values))
    carried = [*range(first_y), *range(first_state, first_state + len(start) - first_y)]
    order = carried + sorted(set(range(len(program.outputs))) - set(carried))
    program = Program(program.inputs, program.equations, [program.outputs[i] for i in order])
    final, ys = scan_p.run(loop, program, body.captures, start, xs)
    results = dict(zip(order, [*final, *ys], strict=True))
    return body.finish(scope, [results[position] for position in sorted(results)])


def _enter_while(scope: Scope, operands: list[Value], params: Params) -> list[Value]:
    test, step, count = params["cond"], params["body"], params["num_consts"]
    fixed, carry = operands[:count], operands[count:]
    is_users = scope.users_tests is None or test in scope.users_tests
    probe = _record(scope, _replaying(test), fixed, carry, loop=Loop(None), shows_step=is_users)
    if not probe.state and not probe.collected:
        return _run_while(scope, _replaying(test), _replaying(step), fixed, carry, probe, is_users)

    # A test cannot return state, so it moves to the end of the body and its answer is carried.
    def step_and_test(*inputs: Array) -> list[Array]:
        after = replay(step, inputs[:-1])
        return [*after, *replay(test, [*inputs[:count], *after])]

    carry += scope.interpret(_replaying(test), operands)
    return _run_while(scope, lambda *xs: xs[-1:], step_and_test, fixed, carry, None, is_users)[:-1]


def _run_while(
    scope: Scope,
    test: Function,
    step: Function,
    fixed: list[Value],
    first: list[Value],
    tested: _Body | None,
    shows_step: bool,
) -> list[Value]:
    body, carry, state = _settle(scope, step, fixed, first, [], None, shows_step)
    if body.collected:
        raise ValueError(
            located(
                f"{scope.name} cannot stack {body.collected[0][0]!r} over a loop of unknown "
                "length. Use scan, or fori_loop with fixed bounds."
            )
        )
    if tested is None or state or carry is not first:
        tested = _record(scope, test, fixed, carry, state, loop=Loop(None), shows_step=shows_step)
    answer = Program(tested.program.inputs, tested.program.equations, tested.program.outputs[:1])
    programs, captures = share_captures([(answer, tested.captures), (body.program, body.captures)])
    start = tree_leaves((carry, list(state.values())))
    if not any(dce(program)[1][-1] for program in programs):
        kept = [True] * (len(captures) + len(start)) + [False]
        cond, last = (keep_inputs(dce(program)[0], kept) for program in programs)
        return body.finish(scope, while_p.run(cond, last, captures, start))

    def counting(*inputs: Array) -> list[Array]:
        return [*replay(programs[1], inputs), prims.add(inputs[-1], 1)]

    counted = stage_closed(counting, programs[1].input_types, scope.name)
    results = while_p.run(programs[0], counted, captures, [*start, prims.scalar(0, INDEX)])
    return body.finish(scope, results[:-1])


def _enter_remat(scope: Scope, operands: list[Value], params: Params) -> list[Value]:
    equations = (equation for program in regions(params) for equation in all_equations(program))
    outside = scope.users_tests
    scope.users_tests = {e.params["cond"] for e in equations if e.primitive is while_p}
    results = scope.interpret(
        lambda *inputs: remat_loop_p.as_while_loops(inputs, params, TO_INTERPRET), operands
    )
    scope.users_tests = outside
    return results


def _enter_custom(scope: Scope, operands: list[Value], params: Params) -> list[Value]:
    """A new custom call. Of its rule, what does not involve the tangents is interpreted too."""
    captured, arguments = operands[: params["num_captures"]], operands[params["num_captures"] :]
    before = scope.fork()
    body = _record(scope, _replaying(params["program"]), captured, arguments)
    leaves, tree = tree_flatten(arguments)
    own_inputs = _own_arrays(arguments, len(leaves))
    own_outputs = _own_arrays(body.values, len(body.program.outputs))

    def rule(*inputs: Any) -> list[Any]:
        primals, tangents = strong(inputs[: len(leaves)]), inputs[len(leaves) :]
        given = real_zeros(marked(tangents, own_inputs), marked(primals, own_inputs))
        with listening_for(before.markers):
            program = params["rule"].get(tuple(inexact(marked(primals, own_inputs))))
        values = [*captured, *tree.unflatten(primals)]
        returned = _run_rule(before.fork(), program, values, strong(without_none(given)))
        results = returned[: sum(own_outputs)]
        derivatives = spread(returned[len(results) :], [is_inexact(x.dtype) for x in results])
        added, added_tangents = _additions(body, own_outputs, primals, tangents)
        return [
            *merge(own_outputs, results, added),
            *merge(own_outputs, derivatives, added_tangents),
        ]

    def run(*inputs: Array) -> list[Array]:
        return replay(body.program, [*body.captures, *strong(inputs)])

    call = CustomCall(run, rule, params["name"], (type(scope.interpreter), params["name"]))
    return body.finish(scope, call.bind(leaves))


def _enter_solve(
    primitive: Solver, scope: Scope, operands: list[Value], params: Params
) -> list[Value]:
    """A new linear solve. What the interpreter adds follows its results, with no derivative."""
    count = len(operands) - len(params[primitive.product].outputs)
    captured, b = operands[:count], operands[count:]
    held = [name for name, value in params.items() if isinstance(value, Program)]
    names = list(dict.fromkeys([primitive.solution, *held]))
    bodies = [_record(scope, _replaying(params[name]), captured, b) for name in names]
    own_inputs = _own_arrays(b, len(tree_leaves(b)))
    notes = [array for x in b for array in note_arrays(x)]

    def run(name: str, body: _Body, *sides: Array) -> list[Array]:
        outputs = body.program.outputs
        own = _own_arrays(body.values, len(outputs))
        added = marked(outputs, [not flag for flag in own]) if name == names[0] else []
        program = Program(body.program.inputs, body.program.equations, marked(outputs, own) + added)
        if name == primitive.product:  # which must stay linear, to be transposed
            program = without_unread_effects(program)
        return replay(program, [*body.captures, *merge(own_inputs, sides, notes)])

    types = [plain(x).type for x in b]
    runs = [functools.partial(run, *pair) for pair in zip(names, bodies, strict=True)]
    programs, captures = share_captures([stage(run, types, scope.name) for run in runs])
    new_params = params | dict(zip(names, programs, strict=True))
    results = primitive.bind(*strong(captures), *map(plain, b), **new_params)
    own = _own_arrays(bodies[0].values, len(results))
    return bodies[0].finish(scope, merge(own, results[: sum(own)], results[sum(own) :]))


def _own_arrays(values: Sequence[Value], total: int) -> list[bool]:
    """Among `total` leaves that start with those of `values`, the ones that are not additions."""
    flags = [flag for x in values for flag in (True, *[False] * len(note_arrays(x)))]
    return flags + [False] * (total - len(flags))


def _run_rule(
    scope: Scope, rule: Program, primals: list[Value], tangents: list[Array]
) -> list[Array]:
    halves = partial_eval(rule, [False] * len(primals) + [True] * len(tangents))
    known = list(map(plain, scope.interpret(_replaying(halves.saving(halves.residuals)), primals)))
    linear = replay(halves.unknown, [*known[len(halves.known.outputs) :], *tangents])
    return merge(halves.unknown_outputs, linear, known)


def _additions(
    body: _Body, own_outputs: Sequence[bool], primals: list[Array], tangents: Tangents
) -> tuple[list[Array], list[Any]]:
    """The results that the interpreter added, and their tangents: the rule knows of neither."""
    if all(own_outputs):
        return [], []
    outputs = marked(body.program.outputs, [not own for own in own_outputs])
    program = without_unread_effects(Program(body.program.inputs, body.program.equations, outputs))
    given = spread(strong(without_none(tangents)), present(tangents))
    with JVPTrace("jvp", False, without_none(given)) as trace:
        return trace.unpack(replay(program, [*body.captures, *trace.pack(primals, given)]))


_ENTRANCES: dict[Primitive, Callable[[Scope, list[Value], Params], list[Value]]] = {
    cond_p: _enter_cond,
    custom_jvp_p: _enter_custom,
    remat_loop_p: _enter_remat,
    scan_p: _enter_scan,
    while_p: _enter_while,
}
