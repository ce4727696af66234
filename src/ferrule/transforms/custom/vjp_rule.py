"""A `def_vjp` rule as the two halves of a `custom_vjp`: residuals, and a backward function of them.

The rule returns a closure, whose contents must become residuals if they are traced. So the closure
is staged, or else it stays a Python object, which is an opaque residual that the host applies.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray, strong
from ferrule.core.errors import MissingShapeRuleError
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, inexact, marked, present, spread, without_none
from ferrule.core.primitive import Operands, Params, Primitive, Tangents
from ferrule.core.source import located
from ferrule.core.trace import Tracer
from ferrule.core.types import OPAQUE, ShapedArray
from ferrule.primitives.opaque import Opaque, as_opaque, finish_with, free_finished
from ferrule.transforms.custom.host_rules import host_pass, traced_or_on_host
from ferrule.transforms.custom.pullback import pull_back_later
from ferrule.transforms.partial_eval import is_staging
from ferrule.transforms.rule_results import checked_cotangents, results_and_rest
from ferrule.transforms.stage import stage

Types: TypeAlias = Sequence[ShapedArray]
# From the cotangents of the floating results, to a cotangent or None for each operand.
Pullback: TypeAlias = Callable[..., Tangents]


class _Forward(NamedTuple):
    """`backward` takes the residuals, and then what a `Pullback` takes."""

    results: list[Array]
    residuals: Operands
    backward: Pullback


def jvp_by_vjp_rule(
    primitive: Primitive, primals: Operands, tangents: Tangents, params: Params, types: Types | None
) -> tuple[Operands, Tangents]:
    results, residuals, backward = _Rule(primitive, present(tangents)).forward(
        primals, params, types
    )
    result_types = [x.type for x in results]

    def pull_back(residuals: Operands, cotangents: Tangents) -> Tangents:
        pairs = marked(zip(cotangents, result_types, strict=True), inexact(result_types))
        return backward(*residuals, *(prims.instantiate(*pair) for pair in pairs))

    remedy = "give it a rule with def_jvp"
    return results, pull_back_later(pull_back, residuals, tangents, results, primitive.name, remedy)


class _Rule:
    """One use of the rule. Only the cotangents of the `wanted` operands are looked at."""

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

        return _Forward(results, [], backward)

    def _run(
        self, primals: Operands, params: Params, types: Types | None
    ) -> tuple[list[Array], Pullback]:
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
        given: list[bool] = []
        programs = []

        def forward() -> list[Array]:
            results, pullback = self._run(primals, params, types)

            def flat_pullback(*cotangents: Array) -> list[Array]:
                given[:] = present(returned := pullback(*cotangents))
                return without_none(returned)

            program, residuals = stage(flat_pullback, marked(types, inexact(types)), name)
            programs.append(program)
            return [*results, *residuals]

        def backward(*inputs: Array) -> Tangents:
            return spread(replay(programs[0], inputs), given)

        program, captures = stage(forward, [], name)
        outputs = replay(program, strong(captures))
        return _Forward(outputs[: len(types)], outputs[len(types) :], backward)

    def _on_host(self, primals: Operands, params: Params, types: Types, reason: str) -> _Forward:
        def run(*values: np.ndarray, types: Types, params: Params) -> list[Array]:
            free_finished(self)
            results, pullback = self._run(list(map(HostArray, values)), params, types[:-1])
            return [*results, as_opaque(Opaque(pullback))]

        forward = host_pass(self.primitive, "forward", run, reason)
        forward.effect = bool(self.primitive.effect)
        *results, kept = forward(*primals, types=[*types, ShapedArray((), OPAQUE)], params=params)
        backward = self._host_backward([x.type for x in primals], len(primals), params, reason)
        return _Forward(results, [kept, *primals], backward)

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

        apply = host_pass(self.primitive, "backward", run, reason)
        wanted = marked(types, self.wanted)
        return lambda *inputs: spread(apply(*inputs, types=wanted, params=params), self.wanted)
