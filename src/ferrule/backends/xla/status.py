"""XLA cannot raise, so a program that makes checks also computes a status: its first failure.

The status is an int64[2]: the number of the check, or 0 if all is well, and the offending value.
After a failure the program goes on with values that mean nothing. So each `while` loop stops, and
no effect, kernel or callback runs. A `scan` keeps its count of steps, which XLA can use.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ferrule import control
from ferrule import primitives as prims
from ferrule.backends.xla.custom_calls import takes_token
from ferrule.backends.xla.lowerings.reducing import extremes_p
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Size
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Operands, Params, Primitive, bind_all, result_types
from ferrule.core.program import Equation, Program, all_equations, regions
from ferrule.core.source import Source, at_source, current_source
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.cuda import cuda_call_p
from ferrule.primitives.value_checks import Subject, failed_check
from ferrule.transforms.stage import StagingTrace, stage_closed

T = TypeVar("T")

STATUS = ShapedArray((2,), INDEX)


class Check(NamedTuple):
    source: Source
    size: Size
    subject: Subject

    def error(self, offender: int, size: int) -> Exception:
        with at_source(self.source):
            return failed_check(offender, offender, size, self.subject)


def checks_in(program: Program) -> list[Check]:
    found = (e for e in all_equations(program) if e.primitive is prims.check_bounds_p)
    return list(dict.fromkeys(Check(e.source, e.params["size"], e.params["axis"]) for e in found))


def must_stop(program: Program) -> bool:
    """Whether running it on the results of a failed call could hang, crash or be seen."""
    return any(map(_must_stop, all_equations(program)))


def _must_stop(equation: Equation) -> bool:
    return equation.primitive is control.while_p or _is_foreign(equation.primitive, equation.params)


def _is_foreign(primitive: Primitive, params: Params) -> bool:
    return primitive is cuda_call_p or takes_token(primitive, params)


def with_status(program: Program, numbers: dict[Check, int], takes_status: bool) -> Program:
    """A simplified `program`, which gives the status after its results.

    With `takes_status`, that of earlier calls follows its operands.
    """
    with _StatusTrace(numbers) as trace:
        operands = list(map(trace.new_input, program.input_types))
        if takes_status:
            given = trace.new_input(STATUS)
            trace.status = [_element(given, 0), _element(given, 1)]
        results = replay(program, operands)
        status = prims.concatenate([prims.reshape(x, (1,)) for x in trace.status], 0)
        return trace.finish([*results, status])[0]


def is_fine(status: Array) -> Array:
    return prims.eq(_element(status, 0), 0)


def first_failure(earlier: Array, later: Array) -> Array:
    return prims.select(is_fine(earlier), later, earlier)


def _element(vector: Array, position: int) -> Array:
    return prims.reshape(prims.slice(vector, [position], (1,)), ())


class _StatusTrace(StagingTrace):
    """Holds the status as two scalars, which cost a loop less than a vector does."""

    def __init__(self, numbers: dict[Check, int]) -> None:
        super().__init__("the XLA back end")
        self._numbers = numbers
        self.status: list[Array] = [prims.scalar(0, INDEX)] * 2

    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        may_have_failed = not isinstance(self.status[0], HostArray)
        if primitive is prims.check_bounds_p:
            self._note(*operands, **params)
        elif primitive in _HOLDERS:
            inner = list(regions(params))
            stops = primitive is control.while_p or any(map(must_stop, inner))
            if any(map(checks_in, inner)) or (stops and may_have_failed):
                results = _HOLDERS[primitive](self, operands, **params)
                self.status = results[-2:]
                return results[:-2]
        elif may_have_failed and _is_foreign(primitive, params):
            return self._unless_failed(primitive, operands, params)
        return super().process(primitive, operands, params)

    def _record(self, primitive: Primitive, operands: Operands, **params: Any) -> list[Array]:
        return super().process(primitive, operands, params)

    def _note(self, index: Array, active: Array, *, size: Size, axis: Subject) -> None:
        lowest, highest = (
            prims.select(active, index, prims.scalar(prims.identity(combine, INDEX), INDEX))
            for combine in ("min", "max")
        )
        if lowest.shape:
            lowest, highest = extremes_p(lowest, highest)
        too_high = prims.ge(highest, size)
        number = prims.scalar(self._numbers[Check(current_source(), size, axis)], INDEX)
        own = [
            prims.select(too_high | prims.lt(lowest, -size), number, 0),
            prims.select(too_high, highest, lowest) if index.shape else index,
        ]
        fine = prims.eq(self.status[0], 0)
        self.status = [prims.select(fine, *pair) for pair in zip(own, self.status, strict=True)]

    def _unless_failed(
        self, primitive: Primitive, operands: Operands, params: Params
    ) -> list[Array]:
        types = [x.type for x in operands]
        blanks = result_types(primitive, types, params)
        branches = (
            stage_closed(lambda *_: list(map(prims.zeros_like, blanks)), types, self.name),
            stage_closed(lambda *xs: bind_all(primitive, xs, params), types, self.name),
        )
        index = prims.convert(prims.eq(self.status[0], 0), INDEX)
        return self._record(control.cond_p, [index, *operands], branches=branches)

    def _threaded(self, program: Program) -> Program:
        """`program` with the status after its operands, and after its results."""
        with _StatusTrace(self._numbers) as trace:
            operands = list(map(trace.new_input, program.input_types))
            trace.status = [trace.new_input(x.type) for x in self.status]
            results = replay(program, operands)
            return trace.finish([*results, *trace.status])[0]

    def scan(self, operands: Operands, *, body: Program, **params: Any) -> list[Array]:
        count, body = params["num_carry"], self._threaded(body)
        place = params["num_consts"] + count
        body = Program(_moved(body.inputs, place), body.equations, _moved(body.outputs, count))
        params |= {"body": body, "num_carry": count + 2}
        results = self._record(control.scan_p, _moved([*operands, *self.status], place), **params)
        return [*results[:count], *results[count + 2 :], *results[count : count + 2]]

    def cond(self, operands: Operands, *, branches: Sequence[Program]) -> list[Array]:
        threaded = tuple(map(self._threaded, branches))
        return self._record(control.cond_p, [*operands, *self.status], branches=threaded)

    def while_loop(
        self, operands: Operands, *, cond: Program, body: Program, num_consts: int
    ) -> list[Array]:
        test, step = self._threaded(cond), self._threaded(body)

        def loop(
            going: Callable[[Operands], Array],
            advance: Callable[[Operands], Operands],
            start: Operands,
        ) -> list[Array]:
            types = [x.type for x in start]
            cond = stage_closed(lambda *xs: [going(xs) & prims.eq(xs[-2], 0)], types, self.name)
            body = stage_closed(lambda *xs: advance(xs), types, self.name)
            return self._record(control.while_p, start, cond=cond, body=body, num_consts=num_consts)

        if not checks_in(cond):
            start = [*operands, *self.status]
            return loop(lambda xs: replay(test, xs)[0], lambda xs: replay(step, xs), start)

        # A test cannot give a status back, so this one runs before the loop and after each step.
        def step_and_test(inputs: Operands) -> list[Array]:
            state = replay(step, [*inputs[:-3], *inputs[-2:]])
            return [*state[:-2], *replay(test, [*inputs[:num_consts], *state])]

        (going,) = replay(cond, operands)
        results = loop(lambda xs: xs[-3], step_and_test, [*operands, going, *self.status])
        return [*results[:-3], *results[-2:]]


def _moved(items: Sequence[T], place: int) -> list[T]:
    """`items` with the last two, which are the status, at `place`."""
    return [*items[:place], *items[-2:], *items[place:-2]]


_HOLDERS: dict[Primitive, Callable[..., list[Array]]] = {
    control.scan_p: _StatusTrace.scan,
    control.while_p: _StatusTrace.while_loop,
    control.cond_p: _StatusTrace.cond,
}
