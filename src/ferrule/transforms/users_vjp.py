"""Running a `def_vjp` rule, which may be made of Ferrule operations or be any Python at all.

On concrete values the rule just runs. On traced ones it is staged, pullback and all. If that
needs values, as SciPy does, the rule becomes two calls to the host: the first keeps the pullback,
with whatever it closes over, and the second applies it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ferrule.core.array import Array, HostArray
from ferrule.core.errors import ConcretizationError
from ferrule.core.evaluate import replay
from ferrule.core.primitive import (
    Operands,
    Params,
    Primitive,
    Tangents,
    as_list,
    check_results,
)
from ferrule.core.source import located
from ferrule.core.trace import Tracer
from ferrule.core.types import INDEX, ShapedArray
from ferrule.transforms import kept_objects
from ferrule.transforms.arguments import as_arrays, strong
from ferrule.transforms.flags import Flags, inexact, marked, present, spread, without_none
from ferrule.transforms.split import is_staging
from ferrule.transforms.stage import stage
from ferrule.transforms.transpose import checked_cotangents
from ferrule.transforms.weak import adopt

Pullback = Callable[[Tangents], Tangents]


class ForwardPass(NamedTuple):
    """`backward(residuals, cotangents)` gives a cotangent or None for each operand."""

    results: list[Array]
    residuals: Operands
    backward: Callable[[Operands, Tangents], Tangents]


def results_and_rest(
    primitive: Primitive, kind: str, returned: Any, rest: str, types: Sequence[ShapedArray] | None
) -> tuple[list[Array], Any]:
    """The two halves of what a derivative rule returned, the first of them checked."""
    if not isinstance(returned, (tuple, list)) or len(returned) != 2:
        raise TypeError(
            located(
                f"the def_{kind} rule of {primitive.name} did not return a pair. "
                f"Return (out, {rest})."
            )
        )
    what = f"a result of the def_{kind} rule of {primitive.name}"
    results = as_arrays(as_list(primitive, returned[0], kind), lambda _: what, "Return an array.")
    if types is not None:
        if len(types) == len(results):
            results = [adopt(x, type.dtype) for x, type in zip(results, types, strict=True)]
        check_results(primitive, kind, [result.type for result in results], types)
    return strong(results), returned[1]


def forward_pass(
    primitive: Primitive,
    primals: Operands,
    wanted: Flags,
    params: Params,
    types: Sequence[ShapedArray] | None,
) -> ForwardPass:
    """Run the rule. Only the cotangents of the `wanted` operands are looked at."""
    rule = _Rule(primitive, wanted)
    if types is not None and (is_staging() or any(isinstance(x, Tracer) for x in primals)):
        try:
            # A primitive with no shape rule cannot be staged, but may yet run.
            with contextlib.suppress(NotImplementedError):
                return _staged(rule, primals, params, types)
        except Exception as error:
            if not needs_values(error):
                raise
            return _on_host(rule, primals, params, types, error)
    return _directly(rule, primals, params, types)


@dataclass(frozen=True, eq=False)
class _Rule:
    primitive: Primitive
    wanted: Flags

    def __call__(
        self, primals: Operands, params: Params, types: Sequence[ShapedArray] | None
    ) -> tuple[list[Array], Pullback]:
        primitive = self.primitive
        returned = primitive.rules["vjp"](*primals, **params)
        results, pullback = results_and_rest(primitive, "vjp", returned, "pullback", types)
        what = f"the pullback from the def_vjp rule of {primitive.name}"
        if not callable(pullback):
            raise TypeError(located(f"{what} is not a function. Return (out, pullback)."))
        operand_types = [x.type for x in primals]

        def checked(cotangents: Tangents) -> Tangents:
            shares = pullback(cotangents if primitive.multiple_results else cotangents[0])
            return checked_cotangents(what, shares, operand_types, self.wanted)

        return results, checked


def needs_values(error: BaseException | None) -> bool:
    """Libraries wrap our error in their own, and Numba refuses a tracer before it asks anything."""
    while error is not None:
        if isinstance(error, ConcretizationError) or type(error).__name__ == "TypingError":
            return True
        error = error.__cause__ or error.__context__
    return False


def _directly(
    rule: _Rule, primals: Operands, params: Params, types: Sequence[ShapedArray] | None
) -> ForwardPass:
    results, pullback = rule(primals, params, types)
    floating, wanted = inexact(results), marked([x.type for x in primals], rule.wanted)

    def backward(residuals: Operands, cotangents: Tangents) -> Tangents:
        try:
            return pullback(cotangents)
        except Exception as error:
            if not needs_values(error) or not any(isinstance(g, Tracer) for g in cotangents):
                raise

            def apply(*given: np.ndarray, types: Sequence[ShapedArray]) -> list[Any]:
                return _apply(rule, pullback, spread(given, floating), types)

            # The forward pass saw values, but the cotangents are traced, as in jacrev.
            call = HostPass(rule.primitive, "backward", apply, error)
        return spread(call(*without_none(cotangents), types=wanted), rule.wanted)

    return ForwardPass(results, [], backward)


def _staged(
    rule: _Rule, primals: Operands, params: Params, types: Sequence[ShapedArray]
) -> ForwardPass:
    name, floating = f"the def_vjp rule of {rule.primitive.name}", inexact(types)
    given: list[bool] = []
    programs = []

    def forward() -> list[Array]:
        results, pullback = rule(primals, params, types)

        def flat_pullback(*cotangents: Array) -> list[Array]:
            shares = pullback(spread(cotangents, floating))
            given[:] = present(shares)
            return without_none(shares)

        program, residuals = stage(flat_pullback, marked(types, floating), name)
        programs.append(program)
        return [*results, *residuals]

    def backward(residuals: Operands, cotangents: Tangents) -> Tangents:
        return spread(replay(programs[0], [*residuals, *without_none(cotangents)]), given)

    program, captures = stage(forward, [], name)
    outputs = replay(program, strong(captures))
    return ForwardPass(outputs[: len(types)], outputs[len(types) :], backward)


def _on_host(
    rule: _Rule, primals: Operands, params: Params, types: Sequence[ShapedArray], cause: Exception
) -> ForwardPass:
    primitive, count, floating = rule.primitive, len(primals), inexact(types)
    wanted = marked([x.type for x in primals], rule.wanted)

    def keep(*values: np.ndarray, types: Sequence[ShapedArray], params: Params) -> list[Array]:
        kept_objects.begin_forward_pass(rule)
        results, pullback = rule(list(map(HostArray, values)), params, types[:-1])
        return [*results, kept_objects.keep(pullback)]

    def apply(ticket: Any, *values: Any, types: Sequence[ShapedArray], params: Params) -> list[Any]:
        pullback = kept_objects.fetch(int(ticket), rule)
        if pullback is None:
            # A copy of a ticket does not hold its object, so the operands are saved with it.
            if primitive.effect:
                raise RuntimeError(
                    located(
                        f"the pullback of {primitive.name} is gone, and an effect cannot be run "
                        "again to make another. Put jit around the whole derivative."
                    )
                )
            _, pullback = rule(list(map(HostArray, values[:count])), params, None)
        return _apply(rule, pullback, spread(values[count:], floating), types)

    first = HostPass(primitive, "forward", keep, cause)
    second = HostPass(primitive, "backward", apply, cause)
    first.effect = bool(primitive.effect)
    *results, ticket = first(*primals, types=[*types, ShapedArray((), INDEX)], params=params)

    def backward(residuals: Operands, cotangents: Tangents) -> Tangents:
        shares = second(*residuals, *without_none(cotangents), types=wanted, params=params)
        return spread(shares, rule.wanted)

    return ForwardPass(results, [ticket, *primals], backward)


def _apply(
    rule: _Rule, pullback: Pullback, cotangents: Sequence[Any], types: Sequence[Any]
) -> list[Any]:
    shares = pullback([None if g is None else HostArray(g) for g in cotangents])
    return [
        np.zeros(type.shape, type.dtype) if share is None else share
        for share, type in zip(marked(shares, rule.wanted), types, strict=True)
    ]


class HostPass(Primitive):
    """Part of a rule that could not be traced, for the reason `cause`; it has these `types`."""

    def __init__(
        self, primitive: Primitive, half: str, impl: Callable[..., Any], cause: Exception
    ) -> None:
        super().__init__(f"{primitive.name}_{half}", multiple_results=True)
        self.def_impl(impl)
        self.def_abstract_eval(lambda *operands, types, **others: types)
        # Not a bound method: that would be a cycle, and `impl` may hold a large object.
        self.def_jvp(functools.partial(_refuse, primitive.name, str(cause)), symbolic_zeros=True)


def keeps_objects(primitive: Primitive) -> bool:
    """Whether it may give or take the ticket of a Python object."""
    return isinstance(primitive, HostPass) or getattr(primitive, "keeps_objects", False)


def _refuse(name: str, cause: str, /, *arguments: Any, **params: Any) -> NoReturn:
    raise NotImplementedError(
        located(
            f"a second derivative (hessian, or grad or jvp of grad) needs a rule that the "
            f"primitive {name} does not have: its derivative rule is not made of differentiable "
            f"operations. Write it with ferrule.numpy, or with primitives that have def_jvp or "
            f"def_vjp. It could not be traced because of {cause}"
        )
    )
