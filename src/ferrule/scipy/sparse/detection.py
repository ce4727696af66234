"""An interpreter that finds which inputs each element of a linear program's results may depend on.

The program is a JVP, and its inputs the tangents, so custom derivatives count as they are written.
`propagation` has the values and the rules of single operations. A loop is taken in one of three
ways, each of which may find more dependence than the one before:

- step by step;
- with its steps as one batch, if it counts over the elements of arrays;
- as a fixed point of its body, which holds after any number of steps.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import ferrule.numpy as xp
from ferrule import Array, ShapedArray, eval_program, lax, vmap
from ferrule.extend import Equation, Program, at_source, stage, staging
from ferrule.scipy.sparse import propagation
from ferrule.scipy.sparse.constants import evaluated, is_exact
from ferrule.scipy.sparse.dependence import MOST_LINKS, Graph, compact
from ferrule.scipy.sparse.propagation import (
    Nodes,
    Shape,
    Value,
    Values,
    ids_of,
    is_shared,
    merged,
    shape_of,
    spread,
)

# Work is counted in operations. Touching `_ELEMENTS_IN_AN_OPERATION` elements counts as one more.
_LITTLE_WORK, _MOST_WORK, _ELEMENTS_IN_AN_OPERATION = 40_000, 3_000_000, 4000
_SHORT_LOOP, _DEEPEST_BATCH, _MOST_COUNTED = 16, 3, 10_000_000
# In a batch of steps: the elements of a carry that has nodes for each step, and of any array.
_MOST_UNSHARED, _MOST_ELEMENTS = 2_000_000, 20_000_000
_VIEWS, _UPDATES = ("broadcast_in_dim", "transpose"), ("scatter", "update_slice")
_CHEAP = (*_VIEWS, "slice", "gather", "check_bounds")


class _TooLargeError(Exception):
    """A batch of steps would hold a whole large array for each step."""


class _Scan(NamedTuple):
    """A scan, with its `xs` in the order of the steps."""

    body: Program
    length: int
    consts: Values
    start: Values
    xs: Values


class Detector:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._work = graph, 0.0
        self._batches = 0  # how many batches of steps enclose the current operation
        self._lowered: dict[Equation, Program] = {}
        self._constants: dict[object, np.ndarray] = {}

    def run(self, program: Program, operands: Values) -> list[Value]:
        values: dict[object, Value] = dict(zip(program.inputs, operands, strict=True))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [values[x] if x in values else self._constant(x) for x in atoms]

        for equation in program.equations:
            results = self._apply(equation, read(equation.inputs))
            values.update(zip(equation.outputs, results, strict=True))
        self._work += len(program.equations) + 1
        return read(program.outputs)

    def _constant(self, atom: Any) -> np.ndarray:
        if atom not in self._constants:
            self._constants[atom] = np.asarray(atom.array)
        return self._constants[atom]

    # --- Single operations

    def _apply(self, equation: Equation, operands: list[Value]) -> Values:
        primitive, params, graph = equation.primitive, equation.params, self.graph
        name = primitive.name if primitive.builtin else None
        if name in _HIGHER_ORDER:
            return _HIGHER_ORDER[name](self, operands, **params)
        if not any(isinstance(x, Nodes) for x in operands):
            return self._independent(equation, operands)
        if all(var.type.dtype.kind == "b" for var in equation.outputs):
            return [None] * len(equation.outputs)  # a comparison has no derivative
        shape = shape_of(equation)
        if self._is_too_large(equation) and name not in _VIEWS:
            if primitive.elementwise:
                return [self._merged_views(operands, shape)] * len(equation.outputs)
            if name in _UPDATES and not isinstance(operands[0], Nodes):  # as a cotangent starts
                operands[0] = Nodes(spread(self._new(shape[self._batches :]), shape), True)
            reads_little = name in ("slice", "gather") and math.prod(shape) <= _MOST_ELEMENTS
            if not reads_little and not (name in _UPDATES and is_shared(operands[0])):
                raise _TooLargeError
        elif not any(map(is_shared, operands)):
            self._work += math.prod(shape) / _ELEMENTS_IN_AN_OPERATION
        if primitive.elementwise:
            return [propagation.elementwise(graph, equation, operands)] * len(equation.outputs)
        if name in propagation.RULES:
            ids = propagation.RULES[name](graph, equation, operands, **params)
            return [Nodes(spread(ids, shape), is_shared(operands[0]) and name in _VIEWS + _UPDATES)]
        # An iteration that stops early may reach fewer elements than the exact solution does.
        is_solve = primitive is lax.linear_solve_p or name in propagation.ON_MATRICES
        if None in primitive.lowerings and not is_solve:
            return self.run(self._lowering(equation), operands)
        return propagation.opaque(graph, equation, operands)

    def _is_too_large(self, equation: Equation) -> bool:
        atoms = (*equation.inputs, *equation.outputs) if self._batches else ()
        return any(int(atom.type.size) > _MOST_ELEMENTS for atom in atoms)

    def _merged_views(self, operands: Values, shape: Shape) -> Nodes:
        """`merged`, for arrays that fit only as long as they repeat along the steps."""
        if any(map(is_shared, operands)):
            return merged(self.graph, operands, shape)
        views = [spread(x.ids, shape) for x in operands if isinstance(x, Nodes)]
        small = [compact(x, *views) for x in views]
        if small[0].size > _MOST_ELEMENTS:
            raise _TooLargeError
        return Nodes(spread(functools.reduce(self.graph.union, small), shape))

    def _new(self, shape: Shape) -> np.ndarray:
        if self._batches and math.prod(shape) > _MOST_ELEMENTS:
            raise _TooLargeError
        return self.graph.new(shape)

    def _independent(self, equation: Equation, operands: Values) -> Values:
        primitive, unknown = equation.primitive, [None] * len(equation.outputs)
        if "impl" in primitive.rules and primitive.builtin:
            is_cheap = primitive.name in _CHEAP or not self._is_too_large(equation)
            return (is_cheap and is_exact(equation) and evaluated(equation, operands)) or unknown
        is_known = all(isinstance(x, np.ndarray) for x in operands)
        if is_known and not equation.effects and list(primitive.lowerings) == [None]:
            return self.run(self._lowering(equation), operands)
        return unknown

    def _lowering(self, equation: Equation) -> Program:
        def lowered(*operands: Array) -> Sequence[Array]:
            with at_source(equation.source):
                results = equation.primitive.lowerings[None](*operands, **equation.params)
            return results if isinstance(results, (list, tuple)) else [results]

        if equation not in self._lowered:
            types = [atom.type for atom in equation.inputs]
            self._lowered[equation], _ = stage(lowered, types, equation.primitive.name)
        return self._lowered[equation]

    # --- Calls and branches

    def _call(self, operands: Values, *, program: Program, **others: object) -> Values:
        return self.run(program, operands)

    def _cond(self, operands: Values, *, branches: Sequence[Program]) -> Values:
        index, *rest = operands
        if isinstance(index, np.ndarray):
            return self.run(branches[max(0, min(int(index), len(branches) - 1))], rest)
        outcomes = zip(*(self.run(branch, rest) for branch in branches), strict=True)
        return [functools.reduce(self._either, each) for each in outcomes]

    def _either(self, x: Value, y: Value) -> Value:
        if _same(x, y):
            return x
        if (nodes := next((each for each in (x, y) if isinstance(each, Nodes)), None)) is None:
            return None
        if self._batches and nodes.ids.size > _MOST_ELEMENTS:
            return self._merged_views([x, y], nodes.ids.shape)
        self._work += nodes.ids.size / _ELEMENTS_IN_AN_OPERATION
        return merged(self.graph, [x, y], nodes.ids.shape)

    # --- Loops

    def _cost(self) -> Callable[[float], float]:
        """A function of `times`: the work since now, repeated. Infinite if too many links."""
        work, links = self._work, self.graph.links
        return lambda times: (
            (self._work - work) * times
            if (self.graph.links - links) * times <= MOST_LINKS
            else math.inf
        )

    def _while(self, operands: Values, *, cond: Program, body: Program, num_consts: int) -> Values:
        consts, carry, cost = operands[:num_consts], operands[num_consts:], self._cost()
        while isinstance(going := self.run(cond, [*consts, *carry])[0], np.ndarray):
            if not going:
                return carry
            if cost(1) > (_MOST_WORK if self._batches else _LITTLE_WORK):
                if (length := _steps_left(cond, body, consts, carry)) is None:
                    break
                scan = _Scan(body, length, consts, carry, [])
                return self._saturated(scan) or self._stepped(scan)
            carry = self.run(body, [*consts, *carry])
        return self._fixpoint(body, consts, carry)[: len(carry)]

    def _fixpoint(self, body: Program, consts: Values, carry: Values, rows: Values = ()) -> Values:
        """A carry that holds after any number of steps, and then the other results of any step."""
        types, current = body.input_types[len(consts) :], list(carry)
        is_cyclic = list(map(is_shared, carry))
        while True:
            results, settled = self.run(body, [*consts, *current, *rows]), True
            for n, (before, after) in enumerate(zip(current, results, strict=False)):
                if is_cyclic[n]:
                    self.graph.link(ids_of(before), ids_of(after))
                elif _same(before, after):
                    continue
                elif isinstance(before, Nodes) or isinstance(after, Nodes):
                    current[n] = Nodes(nodes := self._new(types[n].shape))
                    self.graph.link(nodes, ids_of(before))
                    is_cyclic[n], settled = True, False
                elif before is not None:
                    current[n], settled = None, False
            if settled:
                return [*current, *results[len(carry) :]]

    def _scan(
        self,
        operands: Values,
        *,
        body: Program,
        length: int,
        reverse: bool,
        num_consts: int,
        num_carry: int,
        checkpoint: bool = False,
    ) -> Values:
        order, first_x = slice(None, None, -1 if reverse else 1), num_consts + num_carry
        xs = [_part(x, order) for x in operands[first_x:]]
        scan = _Scan(body, length, operands[:num_consts], operands[num_consts:first_x], xs)
        if self._batches and any(
            length * t.size > _MOST_ELEMENTS for t in body.output_types[num_carry:]
        ):
            raise _TooLargeError
        results = self._saturated(scan) or self._stepped(scan)
        return [*results[:num_carry], *(_part(y, order) for y in results[num_carry:])]

    def _any_steps(self, scan: _Scan) -> Values:
        rows = [
            Nodes(self.graph.union_over(x.ids, [0])[0, ...]) if isinstance(x, Nodes) else None
            for x in scan.xs
        ]
        results, count = self._fixpoint(scan.body, scan.consts, scan.start, rows), len(scan.start)
        ys = (
            Nodes(spread(y.ids, (scan.length, *y.ids.shape))) if isinstance(y, Nodes) else None
            for y in results[count:]
        )
        return [*results[:count], *ys]

    def _saturated(self, scan: _Scan) -> Values | None:
        """The fixed point, if the loop is long and uniform enough to reach it step by step."""
        types, count = scan.body.output_types, len(scan.start)
        is_long = scan.length > max(_SHORT_LOOP, 2 * sum(int(x.size) for x in types[:count]))
        gives_indices = any(x.dtype.kind in "biu" for x in types[count:])
        if not is_long or gives_indices or any(isinstance(x, Nodes) for x in scan.xs):
            return None
        guesses, results = self.graph.guesses, self._any_steps(scan)
        if self.graph.guesses == guesses:
            return results
        self.graph.guesses = guesses
        return None

    def _stepped(self, scan: _Scan) -> Values:
        body, length, consts, carry, xs = scan
        steps, cost, guesses = [], self._cost(), self.graph.guesses
        for step in range(length):
            if step == 1 and length > _SHORT_LOOP and cost(length) > _LITTLE_WORK:
                # If stepping is affordable and knows every index, a batch must know them too.
                is_sharp = self.graph.guesses == guesses and cost(length) <= _MOST_WORK
                results = self._batched(scan, carry)
                if results is not None and not (is_sharp and self.graph.guesses > guesses):
                    return results
                self.graph.guesses, cost = guesses, self._cost()
            elif step and cost(length / step) > _MOST_WORK:
                return self._any_steps(scan)
            results = self.run(body, [*consts, *carry, *(_part(x, step) for x in xs)])
            carry = results[: len(carry)]
            steps.append(results[len(carry) :])
        types = enumerate(body.output_types[len(carry) :])
        return [*carry, *(_stacked([y[n] for y in steps], type.shape) for n, type in types)]

    def _batched(self, scan: _Scan, second: Values) -> Values | None:
        """The results of the steps as one batch, if that fits. `second` is the second carry."""
        if self._batches == _DEEPEST_BATCH or scan.body.effects:
            return None
        self._batches += 1
        try:
            depends = [Nodes in map(type, pair) for pair in zip(scan.start, second, strict=True)]
            while True:
                results = self._batch_of_steps(scan, depends)
                found = [isinstance(x, Nodes) for x in results[: len(depends)]]
                if not any(new and not old for new, old in zip(found, depends, strict=True)):
                    return results
                depends = [new or old for new, old in zip(found, depends, strict=True)]
        except (_TooLargeError, NotImplementedError):  # the second is for a missing batching rule
            return None
        finally:
            self._batches -= 1

    def _batch_of_steps(self, scan: _Scan, depends: Sequence[bool]) -> Values:
        """A small carry gets nodes for each step, in a chain. A large one is shared by all."""
        body, length, consts, start, xs = scan
        graph, carried = self.graph, body.inputs[len(consts) :]
        given: list[Value] = []
        axes: list[int | None] = []
        for x, var, result, flag in zip(start, carried, body.outputs, depends, strict=False):
            shape, increment = var.type.shape, _increment(body, var, result)
            is_large = length * math.prod(shape) > _MOST_UNSHARED and bool(shape)
            if result is var or is_shared(x):
                given.append(x)
            elif flag:
                nodes = self._new(shape if is_large else (length, *shape))
                graph.link(nodes if is_large else nodes[0, ...], ids_of(x))
                given.append(Nodes(nodes, is_large))
            elif increment is not None and isinstance(x, np.ndarray):
                given.append(x + increment * np.arange(length, dtype=x.dtype))
            else:
                given.append(None)
            axes.append(None if result is var or is_shared(x) or is_large else 0)
        axes = [*[None] * len(consts), *axes, *[0] * len(xs)]
        types = [
            type if axis is None else ShapedArray((length, *type.shape), type.dtype)
            for type, axis in zip(body.input_types, axes, strict=True)
        ]
        steps = vmap(functools.partial(eval_program, body), tuple(axes), axis_size=length)
        results = self.run(stage(steps, types, "a loop")[0], [*consts, *given, *xs])
        for n, (before, after) in enumerate(zip(given, results, strict=False)):
            if body.outputs[n] is carried[n]:
                results[n] = before
            elif isinstance(before, Nodes) and before.is_shared:
                if not is_shared(after):  # each step replaces it whole
                    raise _TooLargeError
                graph.link(before.ids, ids_of(after))
                results[n] = Nodes(before.ids, is_shared(start[n]))
            else:
                if isinstance(before, Nodes) and isinstance(after, Nodes):
                    graph.link(before.ids[1:], after.ids[:-1])
                results[n] = _part(after, -1)
        return results


def _steps_left(cond: Program, body: Program, consts: Values, carry: Values) -> int | None:
    """Those of a while loop, if known values decide them. Only what its test needs is run."""

    def count() -> Array:
        given: list[Any] = [
            x if isinstance(x, np.ndarray) else staging.placeholder(type)
            for x, type in zip([*consts, *carry], body.input_types, strict=True)
        ]
        fixed = given[: len(consts)]
        return lax.while_loop(
            lambda s: eval_program(cond, *fixed, *s[1])[0] & (s[0] < _MOST_COUNTED),
            lambda s: (s[0] + 1, eval_program(body, *fixed, *s[1])),
            (xp.asarray(0), given[len(consts) :]),
        )[0]

    with contextlib.suppress(IndexError):  # The program may never get here.
        if (steps := staging.constant(count)) is not None and steps < _MOST_COUNTED:
            return int(steps)
    return None


def _increment(body: Program, var: object, result: object) -> np.ndarray | None:
    """The constant that each step adds to a carry, if that is a counter."""
    made = next((e for e in body.equations if result in e.outputs), None)
    if made is None or made.primitive is not lax.add_p or var not in made.inputs:
        return None
    step = getattr(made.inputs[made.inputs[0] is var], "array", None)
    is_counter = step is not None and step.dtype.kind in "iu" and not shape_of(made)
    return np.asarray(step) if is_counter else None


def _same(x: Value, y: Value) -> bool:
    if isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and x.size <= _MOST_ELEMENTS:
        return np.array_equal(x, y)
    return x is y


def _part(x: Value, index: int | slice) -> Value:
    return x if x is None else Nodes(x.ids[index, ...]) if isinstance(x, Nodes) else x[index, ...]


def _stacked(rows: Values, shape: Shape) -> Value:
    if any(isinstance(row, Nodes) for row in rows):
        return Nodes(np.array([ids_of(row, shape) for row in rows]))
    return np.array(rows) if rows and all(isinstance(row, np.ndarray) for row in rows) else None


_HIGHER_ORDER: dict[str | None, Callable[..., Values]] = {
    **dict.fromkeys(["call", "checkpoint", "custom_jvp"], Detector._call),
    "cond": Detector._cond,
    "scan": Detector._scan,
    "while": Detector._while,
}
