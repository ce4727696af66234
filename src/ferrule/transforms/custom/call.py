"""A function with its own JVP rule, on flat arrays, under every trace.

Body and rule may close over tracers. Eagerly the body just runs, and a JVP trace runs the rule.
Any other trace stages both at once, while what they capture is alive, and makes that operands.

A rule usually calls its own function, whose rule would be staged in turn, for ever. So a rule
whose code is already being staged waits until a higher derivative needs it. By then the tracers
that it captures are dead. A probe finds them now, its equation carries them as operands, and when
it is staged at last they are matched to those operands by identity.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ferrule.core.array import Array, HostArray, strong, with_weak
from ferrule.core.errors import MissingShapeRuleError
from ferrule.core.evaluate import replay
from ferrule.core.flags import (
    Flags,
    either,
    halve,
    inexact,
    marked,
    merge,
    present,
    spread,
    unmarked,
    without_none,
)
from ferrule.core.primitive import (
    Axes,
    Batched,
    LinearOperands,
    Operands,
    Paired,
    Params,
    Primitive,
    Tangents,
    bind_all,
)
from ferrule.core.program import DeferredProgram, Program, effects_of
from ferrule.core.source import located
from ferrule.core.trace import PythonCall, Trace, Tracer, escaped, under
from ferrule.core.types import ShapedArray
from ferrule.primitives.cotangents import Cotangents
from ferrule.transforms.batch import batch_program
from ferrule.transforms.calls import Call, replay_program
from ferrule.transforms.custom.primitive_rules import traced_or_on_host
from ferrule.transforms.dead_code import dce
from ferrule.transforms.higher_order import ArrayFunction, Batch, HigherOrder, OpenCall
from ferrule.transforms.messages import communicates
from ferrule.transforms.partial_eval import PartialEvalTrace, partial_eval
from ferrule.transforms.stage import StagingTrace, stage, taking
from ferrule.transforms.tangents import JVPTracer, TangentTrace, real_zeros
from ferrule.transforms.transpose import transpose_linear_part
from ferrule.transforms.zeros import zero_outputs


class _Nesting(NamedTuple):
    """The origins of the rules that are being staged, and whether only to find their captures."""

    origins: frozenset[object] = frozenset()
    probing: bool = False


_nesting: ContextVar[_Nesting] = ContextVar("nesting")


@dataclass(frozen=True)
class CustomCall(OpenCall):
    """`body(*primals)` gives results; `rule(*primals, *tangents)`, results and then tangents.

    `origin` is the same for all calls whose rules come from one piece of source code.
    """

    body: ArrayFunction
    rule: ArrayFunction
    name: str
    origin: object
    symbolic_zeros: bool = False  # whether the rule must be told which tangents are zero
    closed: bool = False  # whether the rule is known to capture no tracer, and so needs no probe

    def wrapped(self, wrap: Callable[[ArrayFunction], ArrayFunction]) -> CustomCall:
        return replace(self, body=wrap(self.body), rule=wrap(self.rule))

    def run(self, operands: Operands) -> list[Array]:
        return strong(self.body(*operands))

    def jvp(self, trace: TangentTrace, operands: Operands) -> list[Array]:
        primals, tangents = trace.unpack(operands)
        primals = [with_weak(x, like.weak) for x, like in zip(primals, operands, strict=True)]
        captures = _Captures(trace)
        call = self.wrapped(captures.as_constants)
        with under(trace.parent):
            if self._communicates_on_constants(primals, present(tangents)):
                tangents = trace.anchored(primals, tangents)
            if any(present(tangents)):
                returned = call.rule(*primals, *tangents)
                results, tangents = halve(returned)
                if captures.communicated:
                    trace.keep(tangents)
            else:
                results = call.bind(primals)
                tangents = [None] * len(results)
            if captures.seen:
                self._forbid_captured_variables(trace, primals)
        if isinstance(trace.parent, PartialEvalTrace):  # a tangent that is known there is zero
            tangents = [t if trace.parent.owns(t) else None for t in tangents]
        return trace.pack(strong(results), tangents)

    def _communicates_on_constants(self, primals: Operands, varying: Flags) -> bool:
        """Whether the body holds a message, and some floating operand is not `varying`."""
        floating = inexact(primals)
        if not Primitive._linear_effects_exist or all(marked(varying, floating)):
            return False
        with StagingTrace(self.name) as probe, contextlib.suppress(MissingShapeRuleError):
            inputs = [probe.new_input(x.type, x.weak) for x in primals]
            traced_or_on_host(lambda: self.body(*inputs), lambda reason: [])
        return any(communicates(equation.effects) for equation in probe.equations)

    def _forbid_captured_variables(self, trace: TangentTrace, primals: Operands) -> None:
        program, captures = stage(lambda: self.body(*primals), [], self.name)
        if any(present(trace.unpack(marked(captures, dce(program)[1]))[1])):
            raise _differentiated_capture(self.name)

    def stage(self, operands: Operands) -> list[Array]:
        traced = [not isinstance(operand, HostArray) for operand in operands]
        if self._communicates_on_constants(operands, traced):  # they will need tangents
            traced = either(traced, inexact(operands))
        call = self._given(traced, unmarked(operands, traced))
        operands = marked(operands, traced)
        types, weak = [x.type for x in operands], [x.weak for x in operands]
        body, body_captures = stage(call.body, types, self.name, weak, call._describe_input)
        stage_rule = functools.partial(call._stage_rule, types, weak, body.output_types)

        captures, rule = call._close_rule(stage_rule, _distinct(body_captures))
        body, inputs = _taking(captures, body, body_captures), strong([*captures, *operands])
        count = len(captures)
        return custom_jvp_p(*inputs, program=body, rule=rule, num_captures=count, name=self.name)

    def _describe_input(self, index: int) -> str:
        return f"an argument of {self.name}() that nondiff_argnums does not list"

    def _given(self, traced: Flags, constants: Operands) -> CustomCall:
        """The call on its `traced` operands alone, so that Python may still read the others."""

        def rule(*inputs: Array) -> list[Any]:
            primals, tangents = halve(inputs)
            return self.rule(*merge(traced, primals, constants), *spread(tangents, traced))

        return replace(self, body=lambda *xs: self.body(*merge(traced, xs, constants)), rule=rule)

    def _stage_rule(
        self,
        types: Sequence[ShapedArray],
        weak: Flags,
        result_types: Sequence[ShapedArray],
        nesting: _Nesting,
        nonzero: Flags | None = None,
    ) -> tuple[Program, list[Array]]:
        """The rule, on primals and the tangents of the floating ones, and what it captures."""
        floating = inexact(types)

        def rule(*inputs: Array) -> list[Array]:
            primals, tangents = inputs[: len(types)], spread(inputs[len(types) :], floating)
            if nonzero is not None and self.symbolic_zeros:
                tangents = [t if flag else None for t, flag in zip(tangents, nonzero, strict=True)]
            results, tangents = halve(self.rule(*primals, *tangents))
            if [result.type for result in results] != list(result_types):
                raise TypeError(
                    located(
                        f"{self.name}() returns ({', '.join(map(str, result_types))}), but its "
                        f"rule computes ({', '.join(str(x.type) for x in results)}) for the same "
                        "arguments. Make the two agree."
                    )
                )
            return [*results, *without_none(real_zeros(tangents, results))]

        every_type = [*types, *marked(types, floating)]
        every_weak = [*weak, *[False] * sum(floating)]
        name = f"the derivative rule of {self.name}"
        token = _nesting.set(nesting)
        try:
            return stage(rule, every_type, name, every_weak, self._describe_input)
        finally:
            _nesting.reset(token)

    def _close_rule(
        self, stage_rule: Callable[..., tuple[Program, list[Array]]], captures: Operands
    ) -> tuple[Operands, DeferredProgram]:
        """The body's `captures` and the rule's, and the rule as a program that takes them."""
        nesting, alone = _nesting.get(_Nesting()), frozenset([self.origin])
        is_recursive = self.origin in nesting.origins
        attempt = nesting._replace(origins=nesting.origins | alone)
        staged: tuple[Program, list[Array]] | Exception | None = None
        if not (self.closed or (is_recursive and nesting.probing)):
            try:
                staged = stage_rule(_Nesting(alone, probing=True) if is_recursive else attempt)
                captures = _distinct([*captures, *staged[1]])
            except Exception as error:  # a faulty rule matters only if it is ever needed
                staged = error
        if is_recursive or self.symbolic_zeros or self.closed:
            return captures, DeferredProgram(
                lambda nonzero: _taking(captures, *stage_rule(_Nesting(alone), nonzero))
            )
        if isinstance(staged, tuple):
            rule = _taking(captures, *staged)
            return captures, DeferredProgram(lambda nonzero: rule)
        assert staged is not None
        return captures, DeferredProgram(functools.partial(_raise, staged))


def _raise(error: Exception, nonzero: Flags) -> Program:
    raise error


def _identity(tracer: Any) -> Hashable:
    """Equal for a tracer and its weak or strong twin."""
    return id(tracer.owner), *(id(getattr(tracer, slot)) for slot in type(tracer).__slots__)


def _distinct(tracers: Operands) -> list[Array]:
    return list({_identity(tracer): tracer for tracer in tracers}.values())


def _taking(captures: Operands, program: Program, own_captures: Operands) -> Program:
    """`program`, which starts with inputs for `own_captures`, starting with all `captures`."""
    places = {_identity(tracer): place for place, tracer in enumerate(captures)}
    for tracer in own_captures:
        if _identity(tracer) not in places:
            assert isinstance(tracer, Tracer)
            raise escaped(tracer)
    return taking(captures, program, [places[_identity(tracer)] for tracer in own_captures])


def _differentiated_capture(name: str) -> TypeError:
    return TypeError(
        located(
            f"{name}() has a custom derivative, but closes over a value that is being "
            "differentiated, about which its rule says nothing. Pass that value as an argument, "
            "or close over lax.stop_gradient of it."
        )
    )


class _Captures:
    """Lets functions that run below a JVP trace read its tracers, as the primals that they hold."""

    def __init__(self, trace: TangentTrace) -> None:
        self.trace = trace
        self.seen = False
        self.communicated = False

    def primal(self, x: Array | None) -> Any:
        if type(x) is not JVPTracer or x.owner is not self.trace:
            return x
        self.seen = True
        return with_weak(x.primal, x.weak)

    def as_constants(self, function: ArrayFunction) -> ArrayFunction:
        def stripped(*inputs: Array | None) -> list[Any]:
            with _StripTrace(self):
                return list(map(self.primal, function(*inputs)))

        return stripped


class _StripTrace(Trace):
    passes_calls_on = True

    def __init__(self, captures: _Captures) -> None:
        super().__init__("a custom derivative")
        self._captures = captures

    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        self._captures.communicated |= communicates(effects_of(primitive, params))
        with under(self.parent):
            return bind_all(primitive, list(map(self._captures.primal, operands)), params)

    def process_call(self, call: PythonCall, operands: Operands) -> list[Array]:
        assert isinstance(call, OpenCall)
        with under(self.parent):
            primals = list(map(self._captures.primal, operands))
            return call.wrapped(self._captures.as_constants).bind(primals)


class _CustomJVP(Call):
    """`custom_jvp(*captures, *arguments; program, rule, num_captures, name)`.

    `rule` takes the operands and then the tangents of the floating arguments, and gives the
    results and then the tangents of the floating ones.
    """

    has_own_derivative = True

    def jvp(
        self, trace: TangentTrace, primals: Operands, tangents: Tangents, params: Params
    ) -> Paired:
        program, count = params["program"], params["num_captures"]
        if any(marked(present(tangents[:count]), dce(program)[1][:count])):
            raise _differentiated_capture(params["name"])
        if communicates(program.effects):
            tangents = [*tangents[:count], *trace.anchored(primals[count:], tangents[count:])]
        if not any(present(tangents[count:])):
            return bind_all(self, primals, params), [None] * len(program.outputs)
        given = marked(tangents[count:], inexact(program.input_types[count:]))
        filled = without_none(real_zeros(tangents[count:], primals[count:]))
        rule = params["rule"].get(tuple(present(tangents[count:])))
        returned = replay(rule, [*primals, *filled])
        zero = zero_outputs(rule, [False] * len(primals) + [t is None for t in given], True)
        num_results = len(program.outputs)
        if communicates(rule.effects):
            zero = [False] * len(zero)
            trace.keep(returned[num_results:])
        derived = [None if z else t for t, z in zip(returned, zero, strict=True)][num_results:]
        return returned[:num_results], spread(derived, inexact(program.output_types))

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        program, count = params["program"], params["num_captures"]
        if communicates(program.effects) and not batch.shares_messages:
            # The messages of a backward rule are out of sight, and must be batched all the same.
            operands = [*operands[:count], *batch.at_front(operands[count:], axes[count:])]
            axes = [*axes[:count], *[0] * (len(axes) - count)]
        rule_axes = [*axes, *marked(axes[count:], inexact(program.input_types[count:]))]

        def fully_batched(program: Program, axes: Axes) -> Program:
            # The body cannot tell which tangents its rule will batch, so everything is.
            return batch_program(program, axes, batch, [True] * len(program.outputs))[0]

        changes = {
            "program": fully_batched(program, axes),
            "rule": params["rule"].map(lambda rule: fully_batched(rule, rule_axes)),
            "num_captures": len(batch.operands) + count,
        }
        results = bind_all(self, [*batch.operands, *operands], params | changes)
        return results, [0] * len(results)

    def partial_eval(
        self, trace: StagingTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        # The call stays whole where it can, so that higher derivatives still find its rule.
        if all(partial_eval(params["program"], unknown).unknown_outputs):
            return trace.record(self, operands, params)
        with under(trace):
            return replay(params["program"], operands)

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        return transpose_linear_part(params["program"], operands, cotangents)

    dce = HigherOrder.dce  # its rule takes every operand, and gives every result


custom_jvp_p = _CustomJVP("custom_jvp")
custom_jvp_p.def_lowering(replay_program)
