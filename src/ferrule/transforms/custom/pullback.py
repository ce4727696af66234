"""A backward rule as an opaque linear operation on tangents, whose transpose runs the rule.

Reverse mode takes the rule at its word, linear or not. Forward mode must compute the operation
itself, and does so by transposing the rule, which works only where that is linear.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.arguments import FlatFunction
from ferrule.core.array import Array, strong, with_weak
from ferrule.core.evaluate import replay
from ferrule.core.flags import (
    Flags,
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
from ferrule.core.program import DeferredProgram, Program
from ferrule.core.source import at_source, located
from ferrule.core.trace import Trace, under
from ferrule.core.types import ShapedArray
from ferrule.primitives.cotangents import Cotangents, plain, unmasked
from ferrule.transforms.batch import batch_program, batched_type, example_type
from ferrule.transforms.higher_order import ArrayFunction, Batch, HigherOrder, OpenCall
from ferrule.transforms.inspection import abstract_inputs
from ferrule.transforms.stage import StagingTrace, stage, stage_closed
from ferrule.transforms.tangents import TangentTrace
from ferrule.transforms.transpose import known_operands, linear_flags, transpose_function
from ferrule.transforms.zeros import is_linear
from ferrule.tree_util import Partial, PyTreeDef, tree_flatten, tree_leaves


def pull_back_later(
    backward: Callable[[Any, Tangents], Tangents],
    residuals: object,
    tangents: Tangents,
    results: Operands,
    name: str,
    remedy: str,
) -> list[Array | None]:
    """The tangents of `results`, defined by the rule that takes their cotangents to the operands'.

    `backward(residuals, cotangents)` gets that tree again, and None for a cotangent that is known
    to be zero. `remedy` says how the user can give the operation called `name` a forward rule.
    """
    floating = inexact(results)
    if not any(floating):
        return [None] * len(results)
    leaves, tree = tree_flatten(residuals)
    is_array = [isinstance(leaf, Array) for leaf in leaves]
    arrays, others = marked(leaves, is_array), list(map(_snapshot, unmarked(leaves, is_array)))
    weak, nonzero = [x.weak for x in arrays], present(tangents)

    def flat_backward(*inputs: Array) -> list[Array | None]:
        saved = tree.unflatten(merge(is_array, map(with_weak, inputs, weak), others))
        with at_source(None):
            return marked(backward(saved, spread(inputs[len(weak) :], floating)), nonzero)

    types = tuple(result.type for result in marked(results, floating))
    call = _OpenPullback(flat_backward, len(arrays), types, name, remedy)
    return spread(call.bind([*arrays, *without_none(tangents)]), floating)


def _snapshot(residual: object) -> object:
    """A solver may reuse its NumPy buffer before the backward rule reads it."""
    if type(residual) is np.ndarray and residual.flags.writeable:
        return residual.copy("K")
    return residual


def stage_closure(function: Callable[..., object], args: Sequence[object], name: str) -> Partial:
    """Record a function of trees like `args` now, so that what it closes over can be residuals."""
    flat = FlatFunction(function, args, {})
    flat.name = name
    program, captures = stage(flat, abstract_inputs(flat)[0], name)
    return as_closure(program, strong(captures), flat.out_tree)


def as_closure(program: Program, captures: Operands, out_tree: PyTreeDef) -> Partial:
    """`program` as a function of trees. The leaves of that function are the `captures`."""

    def call(captures: Operands, *args: object) -> object:
        return out_tree.unflatten(replay(program, [*captures, *tree_leaves(args)]))

    return Partial(call, captures)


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
        return pullback_p.bind(*captures, *tangents, **vars(self) | staged)


def replay_linear(program: Program, operands: Operands) -> list[Array]:
    """Run what partial evaluation recorded, whose backward rules may still close over tracers."""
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


def _filled(cotangents: Tangents, tangents: Sequence[Array | ShapedArray]) -> list[Array]:
    return list(map(prims.instantiate, cotangents, tangents))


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
            results = replay(backward.get(), [*residuals, *_filled(received, params["types"])])
        else:
            results = backward(*residuals, *received)
        return [None] * count + list(map(unmasked, results))

    def jvp(
        self, trace: TangentTrace, primals: Operands, tangents: Tangents, params: Params
    ) -> Paired:
        return trace.differentiate(lambda *xs: _push_forward(*xs, **params), primals, tangents)

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        count, types = params["num_residuals"], params["types"]
        example_types = list(map(example_type, operands, axes))
        tangents = [batch.guard(x, 0) for x in batch.at_front(operands[count:], axes[count:])]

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
        return self.bind(*inputs, **params | changes), [0] * len(types)

    def zero_results(self, zero: Flags, params: Params) -> Flags:
        return [all(zero[params["num_residuals"] :])] * len(params["types"])


pullback_p = _Pullback("pullback")


@pullback_p.def_lowering
def _push_forward(*operands: Array, **params: Any) -> list[Array]:
    count = params["num_residuals"]
    program = _backward_program([operand.type for operand in operands], params)
    not_linear = NotImplementedError(
        located(
            f"forward mode (jvp, jacfwd or hessian) works by transposing the backward rule of "
            f"{params['name']}, but that is not linear in its cotangent, or has no transpose. "
            f"Use reverse mode, or {params['remedy']}."
        )
    )
    if not is_linear(program, count):
        raise not_linear
    try:
        return transpose_function(program, operands[:count], operands[count:])
    except (TypeError, NotImplementedError) as error:
        raise not_linear from error
