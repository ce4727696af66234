"""The JVP of a user's primitive, from whichever of its rules can give one. Results are checked.

A rule that cannot be traced, such as one that calls SciPy, is called on the host instead, when the
program has the values that the rule asks for.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray
from ferrule.core.errors import ConcretizationError, MissingShapeRuleError
from ferrule.core.flags import Flags, inexact, marked, present, spread, without_none
from ferrule.core.primitive import (
    Operands,
    Paired,
    Params,
    Primitive,
    Tangents,
    as_list,
    bind_all,
    in_jvp_rule,
    missing_rule,
    result_types,
    run_lowering,
)
from ferrule.core.source import located
from ferrule.core.trace import Tracer
from ferrule.core.types import OPAQUE, ShapedArray, is_inexact
from ferrule.primitives.opaque import Opaque, as_opaque, finish_with, free_finished
from ferrule.transforms.custom.pullback import pull_back_later, stage_closure
from ferrule.transforms.messages import is_message
from ferrule.transforms.partial_eval import is_staging
from ferrule.transforms.rule_results import checked_cotangents, conform_each, results_and_rest
from ferrule.transforms.tangents import TangentTrace, real_zeros
from ferrule.tree_util import Partial

T = TypeVar("T")
Types: TypeAlias = Sequence[ShapedArray]
# From the cotangents of the floating results, to a cotangent or None for each operand.
Pullback: TypeAlias = Callable[..., Tangents]
_Forward: TypeAlias = tuple[list[Array], Pullback]

_FORWARD_MODE = "forward mode (jvp, jacfwd or linearize)"
_REVERSE_MODE = "reverse mode (grad, vjp or jacrev)"


def users_jvp(
    trace: TangentTrace, primitive: Primitive, primals: Operands, tangents: Tangents, params: Params
) -> Paired:
    rules = primitive.rules
    types = None
    if "abstract_eval" in rules:
        types = result_types(primitive, [x.type for x in primals], params)
    if "vjp" in rules and (trace.reverse_mode or "jvp" not in rules):
        results, derived = _by_vjp_rule(primitive, primals, tangents, params, types)
        if is_message(primitive):
            trace.keep(derived)
        return results, derived
    if "jvp" in rules:
        with in_jvp_rule(primitive) if trace.reverse_mode else contextlib.nullcontext():
            use = primitive, primals, tangents, params
            if types is None or primitive.effect:  # which would happen again on the host
                return _by_rule(*use, types)
            return traced_or_on_host(
                functools.partial(_by_rule, *use, types),
                functools.partial(_by_rule_on_host, *use, types),
            )
    linear = _linear_operands(primitive, primals)
    perturbed = marked(range(len(primals)), present(tangents))
    if set(perturbed) <= set(linear):
        filled = real_zeros(tangents, primals)
        operands: Any = [filled[i] if i in linear else x for i, x in enumerate(primals)]
        results = bind_all(primitive, primals, params)
        images = bind_all(primitive, operands, params)
        return results, [t if is_inexact(t.dtype) else None for t in images]
    if (lowering := _differentiable_lowering(primitive)) is not None:
        results, derived = trace.differentiate(
            lambda *xs: run_lowering(primitive, lowering, xs, params, types), primals, tangents
        )
        if len(primitive.lowerings) > 1 and not primitive.effect:
            results = bind_all(primitive, primals, params)  # a platform's own lowering comes first
        return results, derived
    if types is not None and not any(is_inexact(type.dtype) for type in types):
        return bind_all(primitive, primals, params), [None] * len(types)
    # A loop or a call is differentiated once, by a trace that does not know the user's name for it.
    needed_by = trace.name
    if needed_by == "jvp":
        needed_by = _REVERSE_MODE if trace.reverse_mode else _FORWARD_MODE
    if "transpose" in rules:
        raise missing_rule(
            primitive,
            "jvp, or list the operands in which it is jointly linear with def_transpose(linear=)",
            f"differentiating by operand {min(set(perturbed) - set(linear))} in {needed_by}",
        )
    raise missing_rule(primitive, "jvp or def_vjp", needed_by)


def _differentiable_lowering(primitive: Primitive) -> Callable[..., Any] | None:
    """The general lowering, unless it is a kernel that has no derivative either."""
    lowering = primitive.lowerings.get(None)
    if isinstance(lowering, Primitive) and not lowering.rules.keys() & {"jvp", "vjp", "transpose"}:
        return _differentiable_lowering(lowering) and lowering
    return lowering


def _linear_operands(primitive: Primitive, operands: Operands) -> list[int]:
    if "transpose" not in primitive.rules:
        return []
    floating = [i for i, operand in enumerate(operands) if is_inexact(operand.dtype)]
    if primitive.linear_operands is not None:
        if max(primitive.linear_operands, default=-1) >= len(operands):
            raise ValueError(
                located(
                    f"def_transpose of {primitive.name} says linear={primitive.linear_operands}, "
                    f"but it has {len(operands)} operands. Count them from 0."
                )
            )
        return [i for i in floating if i in primitive.linear_operands]
    return floating if len(floating) == 1 else []


def _by_rule(
    primitive: Primitive, primals: Operands, tangents: Tangents, params: Params, types: Types | None
) -> Paired:
    given = tangents if primitive.symbolic_zeros else real_zeros(tangents, primals)
    returned = primitive.rules["jvp"](tuple(primals), tuple(given), **params)
    results, derived = results_and_rest(primitive, "jvp", returned, "tangent_out", types)
    derived = as_list(primitive, derived, "jvp")
    rule = f"the def_jvp rule of {primitive.name}"
    if len(derived) != len(results):
        raise TypeError(
            located(
                f"{rule} returned {len(derived)} tangents for {len(results)} results. "
                "Give a tangent or None for each."
            )
        )
    return results, conform_each(derived, results, lambda _: f"the tangent that {rule} gave")


def _by_rule_on_host(
    primitive: Primitive,
    primals: Operands,
    tangents: Tangents,
    params: Params,
    types: Types,
    reason: str,
) -> Paired:
    """For a rule that needs values, as SciPy does. The program calls it when it has them."""
    count, given = len(primals), present(tangents)
    floating = inexact(types)

    def push(*values: np.ndarray, types: Types, params: Params) -> list[Array]:
        arrays = list(map(HostArray, values))
        arguments = arrays[:count], spread(arrays[count:], given)
        _, derived = _by_rule(primitive, *arguments, params, None)
        return list(map(prims.instantiate, marked(derived, floating), types))

    call = _host_pass(primitive, "jvp", push, reason)
    call.def_transpose(functools.partial(_refuse_transpose, primitive.name, reason))
    derived = call(*primals, *without_none(tangents), types=marked(types, floating), params=params)
    return bind_all(primitive, primals, params), spread(derived, floating)


def _refuse_transpose(name: str, cause: str, /, *arguments: object, **params: object) -> NoReturn:
    raise NotImplementedError(
        located(
            f"{_REVERSE_MODE} transposes the def_jvp rule of {name}, but that cannot be traced. "
            f"Write it with ferrule.numpy, or give {name} a rule with def_vjp. The cause: {cause}"
        )
    )


def _by_vjp_rule(
    primitive: Primitive, primals: Operands, tangents: Tangents, params: Params, types: Types | None
) -> Paired:
    results, pullback = _VJPRule(primitive, present(tangents)).forward(primals, params, types)
    result_types = [x.type for x in results]

    def backward(pullback: Pullback, cotangents: Tangents) -> Tangents:
        return pullback(*without_none(real_zeros(cotangents, result_types)))

    remedy = "give it a rule with def_jvp"
    return results, pull_back_later(backward, pullback, tangents, results, primitive.name, remedy)


class _VJPRule:
    """One use of a `def_vjp` rule, which looks only at the cotangents of the `wanted` operands.

    What the rule's pullback closes over must become residuals if it is traced. So the pullback is
    staged, or else it stays a Python object, which is an opaque residual that the host applies.
    """

    def __init__(self, primitive: Primitive, wanted: Flags) -> None:
        self.primitive, self.wanted = primitive, wanted

    def forward(self, primals: Operands, params: Params, types: Types | None) -> _Forward:
        if types is not None and (is_staging() or any(isinstance(x, Tracer) for x in primals)):
            with contextlib.suppress(MissingShapeRuleError):  # it may still run on these tracers
                return traced_or_on_host(
                    lambda: self._staged(primals, params, types),
                    lambda reason: self._on_host(primals, params, types, reason),
                )
        results, pullback = self._run(primals, params, types)
        operand_types = [x.type for x in primals]

        def backward(*cotangents: Array) -> Tangents:
            """The forward pass saw values, but the cotangents may be traced, as in `jacrev`."""
            return traced_or_on_host(
                lambda: pullback(*cotangents),
                lambda reason: self._host_backward(operand_types, 0, {}, reason)(
                    as_opaque(Opaque(pullback)), *cotangents
                ),
            )

        return results, backward

    def _run(self, primals: Operands, params: Params, types: Types | None) -> _Forward:
        primitive = self.primitive
        returned = primitive.rules["vjp"](*primals, **params)
        results, pullback = results_and_rest(primitive, "vjp", returned, "pullback", types)
        what = f"the pullback from the def_vjp rule of {primitive.name}"
        if not callable(pullback):
            raise TypeError(located(f"{what} is not a function. Return (out, pullback)."))
        operand_types, floating = [x.type for x in primals], inexact(results)

        def checked(*given: Array) -> Tangents:
            returned = pullback(spread(given, floating) if primitive.multiple_results else given[0])
            return checked_cotangents(what, returned, operand_types, self.wanted)

        return results, checked

    def _staged(self, primals: Operands, params: Params, types: Types) -> _Forward:
        """Staged apart, an attempt that fails leaves none of its operations behind."""
        name = f"the def_vjp rule of {self.primitive.name}"

        def forward() -> _Forward:
            results, pullback = self._run(primals, params, types)
            return results, stage_closure(pullback, marked(types, inexact(types)), name)

        return stage_closure(forward, [], name)()

    def _on_host(self, primals: Operands, params: Params, types: Types, reason: str) -> _Forward:
        def run(*values: np.ndarray, types: Types, params: Params) -> list[Array]:
            free_finished(self)
            results, pullback = self._run(list(map(HostArray, values)), params, types[:-1])
            return [*results, as_opaque(Opaque(pullback))]

        forward = _host_pass(self.primitive, "forward", run, reason)
        forward.effect = bool(self.primitive.effect)
        *results, kept = forward(*primals, types=[*types, ShapedArray((), OPAQUE)], params=params)
        backward = self._host_backward([x.type for x in primals], len(primals), params, reason)
        return results, Partial(backward, kept, *primals)

    def _host_backward(self, types: Types, num_saved: int, params: Params, reason: str) -> Pullback:
        """It takes a pullback, and `num_saved` operands to make that again if it has been freed."""

        def run(kept: np.ndarray, *values: np.ndarray, types: Types, params: Params) -> list[Array]:
            arrays = list(map(HostArray, values))
            if element := kept.item():
                pullback = element.value
                finish_with(element, self)
            elif self.primitive.effect:
                raise RuntimeError(
                    located(
                        f"the pullback of {self.primitive.name} is gone, and an effect cannot be "
                        "run again to make another. Put jit around the whole derivative."
                    )
                )
            else:
                _, pullback = self._run(arrays[:num_saved], params, None)
            returned = marked(pullback(*arrays[num_saved:]), self.wanted)
            return list(map(prims.instantiate, returned, types))

        apply = _host_pass(self.primitive, "backward", run, reason)
        wanted = marked(types, self.wanted)
        return lambda *inputs: spread(apply(*inputs, types=wanted, params=params), self.wanted)


def traced_or_on_host(traced: Callable[[], T], on_host: Callable[[str], T]) -> T:
    """`traced()`; or, if that asks for the value of a tracer, `on_host` of the reason."""
    try:
        return traced()
    except Exception as error:
        if not _asked_for_a_value(error):
            raise
        reason = str(error)
    return on_host(reason)


def _asked_for_a_value(error: BaseException | None) -> bool:
    """Libraries wrap a `ConcretizationError` in errors of their own."""
    while error is not None and not isinstance(error, ConcretizationError):
        error = error.__cause__ or error.__context__
    return error is not None


def _host_pass(of: Primitive, part: str, impl: Callable[..., object], reason: str) -> Primitive:
    """A primitive that runs `impl`, a part of a rule. Its parameter `types` gives its results'."""
    primitive = Primitive(f"{of.name}_{part}", multiple_results=True)
    primitive.def_impl(impl)
    primitive.def_abstract_eval(lambda *operands, types, **others: types)
    primitive.def_jvp(functools.partial(_refuse, of.name, reason), symbolic_zeros=True)
    return primitive


def _refuse(name: str, reason: str, /, *arguments: object, **params: object) -> NoReturn:
    raise NotImplementedError(
        located(
            f"a second derivative (hessian, or grad or jvp of grad) needs a rule that the "
            f"primitive {name} does not have: its derivative rule is not made of differentiable "
            f"operations. Write it with ferrule.numpy, or with primitives that have def_jvp or "
            f"def_vjp. It could not be traced because of {reason}"
        )
    )
