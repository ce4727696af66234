"""`Message`: a linear effect with the rules that an exchange between two processes needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike, as_array, strong
from ferrule.core.flags import Flags
from ferrule.core.primitive import (
    Axes,
    Batched,
    LinearOperands,
    Operands,
    Paired,
    Params,
    Primitive,
    Rule,
    Tangents,
    as_list,
    check_results,
    impl_results,
    missing_rule,
    result_types,
)
from ferrule.core.trace import EAGER, active_trace
from ferrule.core.types import Linear, ShapedArray, is_inexact
from ferrule.primitives.cotangents import Cotangents, plain, unmasked
from ferrule.transforms.batch import run_batching_rule
from ferrule.transforms.custom.primitive_rules import users_jvp
from ferrule.transforms.higher_order import Batch, HigherOrder
from ferrule.transforms.messages import tie_p
from ferrule.transforms.rule_results import checked_cotangents
from ferrule.transforms.stage import StagingTrace
from ferrule.transforms.tangents import TangentTrace


def tie(x: ArrayLike, *others: ArrayLike) -> Array:
    """`x`, made to depend on `others`: it is batched if they are, and unknown if they are.

    A receive ties its zeros to what was sent, so that both stay in the same pass.
    """
    arrays = strong(map(as_array, (x, *others)))
    return arrays[0] if active_trace.get() is EAGER else tie_p.bind(*arrays)


class Message(HigherOrder):
    """A `Primitive` with `effect="linear"` and three more rules. It needs a batching rule.

    Its first `headers` operands are integers that address the message, such as a rank and a tag.
    They are the same for all examples, and reach the rules with no batch axis. The other operands
    have the batch on axis 0, except for the primals under `jacfwd`, which have none.
    """

    def __init__(self, name: str, multiple_results: bool = False, *, headers: int = 0) -> None:
        super().__init__(name)
        # Unlike a built-in, it starts with no rules, and the results of its rules are checked.
        Primitive.__init__(self, name, multiple_results, effect="linear")
        self.builtin, self._headers = False, headers

    def def_partial_eval(self, rule: Rule) -> Rule:
        """`rule(defer, operands, unknown, **params) -> out`, where `unknown` marks the tangents.

        For a JVP rule that sends primals and tangents together. It binds the message for the
        primals, and `defer(*operands, **params)` leaves that for the tangents to be transposed.
        """
        return self._define("partial_eval", rule)

    def def_mask_check(self, rule: Rule) -> Rule:
        """`rule(mask, *operands, **params)` gives a list of the headers with which to go on.

        It runs first when only the examples in `mask` take part, to compare masks with the peer.
        It may send messages of its own. Of the operands, it should read only the headers.
        """

        def agree(mask: Array, operands: Operands, axes: Axes, **params: object) -> Batched:
            count = self._headers
            headers = rule(mask, *self._shared_headers(operands, axes), *operands[count:], **params)
            return [*headers, *operands[count:]], [*[None] * count, *axes[count:]]

        self._require_function("mask_check", rule)
        self.rules["agree_on_mask"] = agree
        return rule

    def def_zero_results(self, rule: Rule) -> Rule:
        """`rule(zero, **params)` marks the results that are zero if the marked operands are.

        `linear_transpose` needs it of a message with multiple results, to prove it linear.
        """
        return self._define("zero_results", rule)

    def def_impl(self, rule: Rule) -> Rule:
        def checked(*operands: np.ndarray, **params: object) -> object:
            types = result_types(self, [ShapedArray(x.shape, x.dtype) for x in operands], params)
            results = impl_results(self, rule(*(x.copy() for x in operands), **params), types)
            return results if self.multiple_results else results[0]

        self._require_function("impl", rule)
        self.rules["impl"] = checked
        return rule

    def bind(self, /, *operands: object, **params: object) -> Any:
        return super().bind(*operands, **self._static(params))

    __call__ = bind

    # What the transformations call. Each hides their own types from the rule.

    def jvp(
        self, trace: TangentTrace, primals: Operands, tangents: Tangents, params: Params
    ) -> Paired:
        return users_jvp(trace, self, primals, tangents, params)

    def partial_eval(
        self, trace: StagingTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        if "partial_eval" not in self.rules:
            return trace.record(self, operands, params)

        def defer(*operands: ArrayLike, **params: object) -> Array | list[Array]:
            results = trace.record(self, strong(map(as_array, operands)), params)
            return results if self.multiple_results else results[0]

        returned = self.rules["partial_eval"](defer, tuple(operands), tuple(unknown), **params)
        results = strong(map(as_array, as_list(self, returned, "partial_eval")))
        expected = result_types(self, [x.type for x in operands], params)
        check_results(self, "partial_eval", [x.type for x in results], expected)
        return results

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        if "transpose" not in self.rules:
            raise missing_rule(self, "transpose", "reverse mode (grad, vjp or jacrev)")
        types = [ShapedArray(x.shape, x.dtype) for x in operands]
        arrays = [
            prims.instantiate(plain(cotangent), type) if is_inexact(type.dtype) else None
            for cotangent, type in zip(cotangents, result_types(self, types, params), strict=True)
        ]
        given = arrays if self.multiple_results else arrays[0]
        returned = self.rules["transpose"](given, *operands, **params)
        linear = [isinstance(x, Linear) for x in operands]
        checked = checked_cotangents(self._describe("transpose"), returned, types, linear)
        return list(map(unmasked, checked))

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        if "batching" not in self.rules:
            raise missing_rule(self, "batching", "vmap or a Jacobian")
        arrays = self._shared_headers(operands, axes)
        new_axes: list[int | None] = [None] * len(arrays)
        for x, axis in zip(operands[self._headers :], axes[self._headers :], strict=True):
            is_shared = axis is None and batch.shares_messages
            arrays.append(x if is_shared else prims.batch_at(x, axis, batch.size))
            new_axes.append(None if is_shared else 0)
        return run_batching_rule(batch.size, self, arrays, new_axes, params)

    def zero_results(self, zero: Flags, params: Params) -> Sequence[bool] | None:
        if "zero_results" in self.rules:
            return as_list(self, self.rules["zero_results"](zero, **params), "zero_results")
        return None if self.multiple_results else [any(zero[self._headers :])]

    def _shared_headers(self, operands: Operands, axes: Axes) -> list[Array]:
        """A batched branch saves a header once for each example, and zeros for those it skips."""
        headers = list(operands[: self._headers])
        for n, axis in enumerate(axes[: self._headers]):
            if axis is not None:
                highest = prims.reduce_max(operands[n], [axis])
                lowest = prims.reduce_min(operands[n], [axis])
                headers[n] = prims.select(prims.gt(highest, 0), highest, lowest)
        return headers
