"""A backward rule as an opaque linear operation on tangents, whose transpose runs the rule.

Reverse mode takes the rule at its word, linear or not. Forward mode must compute the operation
itself, and does so by transposing the rule, which works only where that is linear.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, inexact, marked, present, spread, without_none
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
from ferrule.core.program import DeferredProgram, Program
from ferrule.core.source import at_source, located
from ferrule.core.trace import Trace, under
from ferrule.core.types import Linear, ShapedArray
from ferrule.primitives.cotangents import Cotangents, plain, unmasked
from ferrule.transforms.batch import batch_program, batched_type, example_type
from ferrule.transforms.higher_order import Batch, HigherOrder
from ferrule.transforms.open_call import ArrayFunction, OpenCall
from ferrule.transforms.stage import StagingTrace, stage, stage_closed
from ferrule.transforms.tangents import TangentTrace
from ferrule.transforms.transpose import known_operands, linear_flags, transpose_linear_part
from ferrule.transforms.zeros import zero_outputs


def pull_back_later(
    backward: Callable[[Operands, Tangents], Tangents],
    residuals: Operands,
    tangents: Tangents,
    results: Operands,
    name: str,
    remedy: str,
) -> list[Array | None]:
    """The tangents of `results`, defined by the rule that takes their cotangents to the operands'.

    `backward(residuals, cotangents)` gets None for a cotangent that is known to be zero. `remedy`
    says how the user can give the operation called `name` a forward rule.
    """
    floating = inexact(results)
    if not any(floating):
        return [None] * len(results)
    count, nonzero = len(residuals), present(tangents)

    def flat_backward(*inputs: Array) -> list[Array | None]:
        with at_source(None):
            return marked(backward(inputs[:count], spread(inputs[count:], floating)), nonzero)

    types = tuple(result.type for result in marked(results, floating))
    call = _OpenPullback(flat_backward, count, types, name, remedy)
    return spread(call.bind([*residuals, *without_none(tangents)]), floating)


@dataclass(frozen=True)
class _OpenPullback(OpenCall):
    backward: ArrayFunction
    num_residuals: int
    types: tuple[ShapedArray, ...]
    name: str
    remedy: str

    def wrapped(self, wrap: Callable[[ArrayFunction], ArrayFunction]) -> OpenCall:
        return replace(self, backward=wrap(self.backward))

    def partial_eval(self, trace: StagingTrace, operands: Operands) -> list[Array]:
        return trace.record(pullback_p, operands, dict(vars(self)))

    def stage(self, operands: Operands) -> list[Array]:
        residuals, tangents = operands[: self.num_residuals], operands[self.num_residuals :]
        program, captures = stage(
            lambda *cotangents: _filled(self.backward(*residuals, *cotangents), tangents),
            self.types,
            f"the backward rule of {self.name}",
            describe_input=lambda _: f"a cotangent in the backward rule of {self.name}",
        )
        staged = {"backward": DeferredProgram(lambda: program), "num_residuals": len(captures)}
        return bind_all(pullback_p, [*captures, *tangents], vars(self) | staged)


def replay_linear(program: Program, operands: Operands) -> list[Array]:
    """Run what a split trace recorded, whose backward rules may still close over tracers."""
    if not any(equation.primitive is pullback_p for equation in program.equations):
        return replay(program, operands)
    with _ReopeningTrace("a linear function"):
        return replay(program, operands)


class _ReopeningTrace(Trace):
    """Binds a rule that is still Python as an open call, so that its captures become operands."""

    passes_calls_on = True

    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        with under(self.parent):
            if primitive is pullback_p and not isinstance(params["backward"], DeferredProgram):
                return _OpenPullback(**params).bind(operands)
            return bind_all(primitive, operands, params)


def _filled(shares: Tangents, tangents: Sequence[Array | ShapedArray]) -> list[Array]:
    return list(map(prims.instantiate, shares, tangents))


def _backward_program(operands: Sequence[ShapedArray], params: Params) -> Program:
    backward, count = params["backward"], params["num_residuals"]
    if isinstance(backward, DeferredProgram):
        return backward.get()
    return stage_closed(
        lambda *inputs: _filled(backward(*inputs), operands[count:]),
        [*operands[:count], *params["types"]],
        f"the backward rule of {params['name']}",
    )


class _Pullback(HigherOrder):
    """`pullback(*residuals, *tangents)`, with results of the given `types`.

    `backward` maps the residuals and the results' cotangents to those of `tangents`. It is a
    program, or in a linear program that was recorded eagerly, a Python function.
    """

    def types(self, operands: Sequence[ShapedArray], params: Params) -> list[ShapedArray]:
        return list(params["types"])

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        backward, count = params["backward"], params["num_residuals"]
        if any(linear_flags(operands[:count])):
            raise prims.not_linear(params["name"])
        residuals, received = known_operands(operands[:count]), list(map(plain, cotangents))
        if isinstance(backward, DeferredProgram):
            shares = replay(backward.get(), [*residuals, *_filled(received, params["types"])])
        else:
            shares = backward(*residuals, *received)
        return [None] * count + list(map(unmasked, shares))

    def jvp(
        self, trace: TangentTrace, primals: Operands, tangents: Tangents, params: Params
    ) -> Paired:
        return trace.differentiate(lambda *xs: _push_forward(*xs, **params), primals, tangents)

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        count, types = params["num_residuals"], params["types"]
        example_types = list(map(example_type, operands, axes))
        tangents = [
            batch.guard(prims.batch_at(x, axis, batch.size), 0)
            for x, axis in zip(operands[count:], axes[count:], strict=True)
        ]

        def batched() -> Program:
            program = _backward_program(example_types, params)
            every_axis = [*axes[:count], *[0] * len(types)]
            return batch_program(program, every_axis, batch, [True] * len(tangents))[0]

        changes = {
            "backward": DeferredProgram(batched),
            "num_residuals": len(batch.operands) + count,
            "types": tuple(batched_type(type, 0, batch.size) for type in types),
        }
        inputs = [*batch.operands, *operands[:count], *tangents]
        return bind_all(self, inputs, params | changes), [0] * len(types)

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        return [all(zero[params["num_residuals"] :])] * len(params["types"])


pullback_p = _Pullback("pullback")


@pullback_p.def_lowering
def _push_forward(*operands: Array, **params: Any) -> list[Array]:
    count, types = params["num_residuals"], params["types"]
    program = _backward_program([operand.type for operand in operands], params)
    not_linear = NotImplementedError(
        located(
            f"forward mode (jvp, jacfwd or hessian) works by transposing the backward rule of "
            f"{params['name']}, but that is not linear in its cotangent, or has no transpose. "
            f"Use reverse mode, or {params['remedy']}."
        )
    )
    if not all(zero_outputs(program, [False] * count + [True] * len(types))):
        raise not_linear
    inputs: LinearOperands = [
        *operands[:count],
        *(Linear(type.shape, type.dtype) for type in types),
    ]
    try:
        results = transpose_linear_part(program, inputs, list(map(unmasked, operands[count:])))
    except (TypeError, NotImplementedError) as error:
        raise not_linear from error
    return _filled(list(map(plain, results[count:])), types)
