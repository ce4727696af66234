"""The JVP of a user's primitive, from whichever of its rules can give one. Results are checked."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ferrule import ops
from ferrule.core.array import Array, as_array
from ferrule.core.primitive import (
    Operands,
    Params,
    Primitive,
    Tangents,
    as_list,
    bind_all,
    check_results,
    missing_rule,
    result_types,
    run_lowering,
)
from ferrule.core.source import located
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.transforms.arguments import adopt, conform, strong
from ferrule.transforms.flags import marked, present
from ferrule.transforms.higher_order import Paired
from ferrule.transforms.pullback import pull_back_later
from ferrule.transforms.transpose import checked_cotangents

if TYPE_CHECKING:
    from ferrule.transforms.jvp import JVPTrace


def real_zeros(tangents: Tangents, primals: Operands) -> list[Array | None]:
    """The tangents, with None only for integers."""
    pairs = zip(tangents, primals, strict=True)
    return [ops.instantiate(t, x) if is_inexact(x.dtype) else None for t, x in pairs]


def users_jvp(
    trace: JVPTrace, primitive: Primitive, primals: Operands, tangents: Tangents, params: Params
) -> Paired:
    rules = primitive.rules
    types = None
    if "abstract_eval" in rules:
        types = result_types(primitive, [x.type for x in primals], params)
    if "vjp" in rules and (trace.reverse_mode or "jvp" not in rules):
        return _by_pullback(primitive, primals, tangents, params, types)
    if "jvp" in rules:
        return _by_rule(primitive, primals, tangents, params, types)
    linear = _linear_operands(primitive, primals)
    perturbed = marked(range(len(primals)), present(tangents))
    if set(perturbed) <= set(linear):
        filled = real_zeros(tangents, primals)
        operands: Any = [filled[i] if i in linear else x for i, x in enumerate(primals)]
        results = bind_all(primitive, primals, params)
        slopes = bind_all(primitive, operands, params)
        return results, [t if is_inexact(t.dtype) else None for t in slopes]
    if None in primitive.lowerings:
        lowering = primitive.lowerings[None]
        return trace.differentiate(
            lambda *xs: run_lowering(primitive, lowering, xs, params, types), primals, tangents
        )
    if types is not None and not any(is_inexact(type.dtype) for type in types):
        return bind_all(primitive, primals, params), [None] * len(types)
    if "transpose" in rules:
        raise missing_rule(
            primitive,
            "jvp, or list the operands in which it is jointly linear with def_transpose(linear=)",
            f"differentiating by operand {min(set(perturbed) - set(linear))} in {trace.name}",
        )
    raise missing_rule(primitive, "jvp or def_vjp", trace.name)


def _linear_operands(primitive: Primitive, operands: Operands) -> list[int]:
    if "transpose" not in primitive.rules:
        return []
    floating = [i for i, operand in enumerate(operands) if is_inexact(operand.dtype)]
    if primitive.linear_operands is not None:
        return [i for i in floating if i in primitive.linear_operands]
    return floating if len(floating) == 1 else []


def _results_and_rest(
    primitive: Primitive, kind: str, returned: Any, rest: str, types: list[ShapedArray] | None
) -> tuple[list[Array], Any]:
    if not isinstance(returned, (tuple, list)) or len(returned) != 2:
        raise TypeError(
            located(
                f"the def_{kind} rule of {primitive.name} did not return a pair. "
                f"Return (out, {rest})."
            )
        )
    results = list(map(as_array, as_list(primitive, returned[0])))
    if types is not None:
        if len(types) == len(results):
            results = [adopt(x, type.dtype) for x, type in zip(results, types, strict=True)]
        check_results(primitive, kind, [result.type for result in results], types)
    return strong(results), returned[1]


def _by_rule(
    primitive: Primitive,
    primals: Operands,
    tangents: Tangents,
    params: Params,
    types: list[ShapedArray] | None,
) -> Paired:
    given = tangents if primitive.symbolic_zeros else real_zeros(tangents, primals)
    returned = primitive.rules["jvp"](tuple(primals), tuple(given), **params)
    results, slopes = _results_and_rest(primitive, "jvp", returned, "tangent_out", types)
    slopes = as_list(primitive, slopes)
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


def _by_pullback(
    primitive: Primitive,
    primals: Operands,
    tangents: Tangents,
    params: Params,
    types: list[ShapedArray] | None,
) -> Paired:
    returned = primitive.rules["vjp"](*primals, **params)
    results, pullback = _results_and_rest(primitive, "vjp", returned, "pullback", types)
    rule = f"the pullback from the def_vjp rule of {primitive.name}"
    if not callable(pullback):
        raise TypeError(located(f"{rule} is not a function. Return (out, pullback)."))
    operand_types, wanted = [x.type for x in primals], present(tangents)

    def backward(residuals: Operands, cotangents: Tangents) -> Tangents:
        shares = pullback(cotangents if primitive.multiple_results else cotangents[0])
        return checked_cotangents(rule, shares, operand_types, wanted)

    remedy = "give it a rule with def_jvp"
    return results, pull_back_later(backward, [], tangents, results, primitive.name, remedy)
