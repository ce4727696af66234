"""The JVP of a user's primitive, from whichever of its rules can give one. Results are checked."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray
from ferrule.core.flags import inexact, marked, present, spread, without_none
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
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.transforms.custom.host_rules import host_pass, traced_or_on_host
from ferrule.transforms.custom.vjp_rule import jvp_by_vjp_rule
from ferrule.transforms.rule_results import conform, results_and_rest
from ferrule.transforms.tangents import TangentTrace, real_zeros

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
        return jvp_by_vjp_rule(primitive, primals, tangents, params, types)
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
        slopes = bind_all(primitive, operands, params)
        return results, [t if is_inexact(t.dtype) else None for t in slopes]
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
    primitive: Primitive,
    primals: Operands,
    tangents: Tangents,
    params: Params,
    types: list[ShapedArray] | None,
) -> Paired:
    given = tangents if primitive.symbolic_zeros else real_zeros(tangents, primals)
    returned = primitive.rules["jvp"](tuple(primals), tuple(given), **params)
    results, slopes = results_and_rest(primitive, "jvp", returned, "tangent_out", types)
    slopes = as_list(primitive, slopes, "jvp")
    rule = f"the def_jvp rule of {primitive.name}"
    if len(slopes) != len(results):
        raise TypeError(
            located(
                f"{rule} returned {len(slopes)} tangents for {len(results)} results. "
                "Give a tangent or None for each."
            )
        )
    return results, [
        conform(slope, result, lambda: f"the tangent that {rule} gave")
        if slope is not None and is_inexact(result.dtype)
        else None
        for slope, result in zip(slopes, results, strict=True)
    ]


def _by_rule_on_host(
    primitive: Primitive,
    primals: Operands,
    tangents: Tangents,
    params: Params,
    types: list[ShapedArray],
    reason: str,
) -> Paired:
    """For a rule that needs values, as SciPy does. The program calls it when it has them."""
    count, given = len(primals), present(tangents)
    floating = inexact(types)

    def push(*values: Any, types: list[ShapedArray], params: Params) -> list[Array]:
        arrays = list(map(HostArray, values))
        _, slopes = _by_rule(primitive, arrays[:count], spread(arrays[count:], given), params, None)
        return list(map(prims.instantiate, marked(slopes, floating), types))

    call = host_pass(primitive, "jvp", push, reason)
    call.def_transpose(functools.partial(_refuse_transpose, primitive.name, reason))
    slopes = call(*primals, *without_none(tangents), types=marked(types, floating), params=params)
    return bind_all(primitive, primals, params), spread(slopes, floating)


def _refuse_transpose(name: str, cause: str, /, *arguments: Any, **params: Any) -> NoReturn:
    raise NotImplementedError(
        located(
            f"{_REVERSE_MODE} transposes the def_jvp rule of {name}, but that cannot be traced. "
            f"Write it with ferrule.numpy, or give {name} a rule with def_vjp. The cause: {cause}"
        )
    )
