"""What all elementwise operations share, so that each differs only by a row of data.

Operands have one dtype, and either one shape or none: a scalar stands for an array full of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray, as_array, is_python_scalar
from ferrule.core.dims import Dim, Shape
from ferrule.core.memory import require_room_for
from ferrule.core.primitive import (
    Axes,
    Builtin,
    Operands,
    Params,
    Tangents,
    bind_all,
    untransposable_rule,
)
from ferrule.core.source import located
from ferrule.core.types import Linear, ShapedArray
from ferrule.primitives.checks import require_kind, require_same_dtype, shape_error

# (tangent, result, *operands, **params) -> that tangent's share of the result's; None if none.
Slope: TypeAlias = Callable[..., Array | None] | None

# Sets of dtype kinds, in NumPy's letters.
ANY = "biufcO"
NUMBER = "iufc"
ORDERED = "biuf"
REAL = "iuf"
INEXACT = "fc"
FLOAT = "f"
INTEGER = "iu"
BITS = "biu"


class Elementwise(Builtin):
    """An operation on operands of the dtype `kinds`, with one of `slopes` for each of them.

    `result` maps the operands' dtype, and any parameters, to the result's. The first `predicates`
    operands are boolean instead. A Python number takes the dtype of the other operands.
    """

    def __init__(
        self,
        name: str,
        impl: Callable[..., Any],
        kinds: str,
        *slopes: Slope,
        result: Callable[..., np.dtype[Any]] | None = None,
        predicates: int = 0,
    ) -> None:
        super().__init__(name, flow="elementwise")
        self.kinds, self.slopes, self.result, self.predicates = kinds, slopes, result, predicates
        self.def_impl(impl)
        self.def_abstract_eval(self._type)
        self.def_jvp(self._jvp, symbolic_zeros=True)
        def_elementwise_batching(self)

    def bind(self, *operands: Any, **params: Any) -> Array:
        for operand in operands:
            if not isinstance(operand, Array):
                return bind_all(self, self._as_arrays(operands), params)[0]
        return bind_all(self, operands, params)[0]

    __call__ = bind

    def _as_arrays(self, operands: Sequence[Any]) -> list[Array]:
        arrays = [x if is_python_scalar(x) or isinstance(x, Dim) else as_array(x) for x in operands]
        values = arrays[self.predicates :]
        like = next((x for x in values if isinstance(x, Array)), None)
        dtype = (as_array(values[0]) if like is None else like).dtype
        converted = [
            x if isinstance(x, Array) or _outranks(x, dtype) else prims.scalar(x, dtype)
            for x in values
        ]
        return list(map(as_array, arrays[: self.predicates] + converted))

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        """As for any primitive, in fewer steps: eager code spends most of its time here."""
        type = self._type(*[x.type for x in operands], **params)
        require_room_for(type)
        values = _quietly(self.rules["impl"], [x._concrete(self.name) for x in operands], params)
        return [HostArray(np.asarray(values, type.dtype), type)]

    def _type(self, *operands: ShapedArray, **params: Any) -> ShapedArray:
        if len(operands) != len(self.slopes):
            raise TypeError(
                located(f"{self.name} takes {len(self.slopes)} operands, not {len(operands)}.")
            )
        like = operands[-1]
        if self.result is None and like.dtype.kind in self.kinds and len(operands) <= 2:
            first = operands[0]  # the usual cases, with the fewest checks
            if first is like or (first.dtype == like.dtype and first.shape == like.shape):
                return like
        if len(operands) > 1:
            for predicate in operands[: self.predicates]:
                require_kind(self.name, predicate, "b")
            require_same_dtype(self.name, operands[self.predicates :])
        require_kind(self.name, like, self.kinds)
        shape = common_shape(self.name, operands)
        if self.result is None:
            return like if shape == like.shape else ShapedArray(shape, like.dtype)
        return ShapedArray(shape, self.result(like.dtype, **params))

    def _jvp(
        self, primals: Operands, tangents: Tangents, **params: Any
    ) -> tuple[Array, Array | None]:
        out = self.bind(*primals, **params)
        shares = [
            slope(prims.broadcast_to(tangent, out.shape), out, *primals, **params)
            for slope, tangent in zip(self.slopes, tangents, strict=True)
            if slope is not None and tangent is not None
        ]
        nonzero = [share for share in shares if share is not None]
        return out, reduce(prims.add_any, nonzero) if nonzero else None

    def linear(self, *transposes: Callable[..., Array] | None, jointly: bool = True) -> Elementwise:
        """Give the transpose `(cotangent, *operands) -> cotangent` for each linear operand.

        Unless `jointly`, the operation is linear in only one of them at a time.
        """

        def transpose(cotangent: Array, *operands: Any, **params: Any) -> list[Array | None]:
            results: list[Array | None] = []
            for operand, rule in zip(operands, transposes, strict=True):
                if not isinstance(operand, Linear):
                    results.append(None)
                    continue
                if rule is None or (not jointly and all(isinstance(x, Linear) for x in operands)):
                    raise not_linear(self.name)
                share = rule(cotangent, *operands)
                results.append(
                    share if operand.shape else prims.reduce_sum(share, range(share.ndim))
                )
            return results

        self.def_transpose(transpose)
        return self


class Composite(Elementwise):
    """A `formula` of other operations, which has more accurate derivatives of its own."""

    def __init__(
        self, name: str, formula: Callable[..., Array], kinds: str, *slopes: Slope, **options: Any
    ) -> None:
        super().__init__(name, formula, kinds, *slopes, **options)
        self.def_lowering(self.rules.pop("impl"))

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        return [self.lowerings[None](*operands, **params)]


@np.errstate(all="ignore")
def _quietly(impl: Callable[..., Any], values: list[np.ndarray], params: Params) -> Any:
    return impl(*values, **params)


def _outranks(number: Any, dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is of too narrow a kind to hold a Python number."""
    if isinstance(number, complex):
        return dtype.kind != "c"
    return isinstance(number, float) and dtype.kind not in "fc"


def not_linear(name: str) -> Exception:
    return untransposable_rule(f"{name}, in a way that is not linear") or TypeError(
        located(
            f"{name} is applied in a way that is not linear, so it has no transpose. "
            "In place of linear_transpose, use vjp. In place of a JVP rule that is not linear in "
            "its tangents, use custom_vjp."
        )
    )


def common_shape(name: str, operands: Sequence[ShapedArray]) -> Shape:
    shape: Shape = ()
    for operand in operands:
        if shape and operand.shape and operand.shape != shape:
            raise shape_error(
                f"{name} needs operands of one shape, not {shape} and {operand.shape}. "
                "Broadcast them first, as the functions of ferrule.numpy do."
            )
        shape = operand.shape or shape
    return shape


def def_elementwise_batching(primitive: Builtin) -> None:
    def batch(operands: Operands, axes: Axes, **params: Any) -> tuple[Array, int]:
        pairs = list(zip(operands, axes, strict=True))
        # The widest batched operand keeps its batch axis where it is, which saves a transpose.
        batched = [(x, axis) for x, axis in pairs if axis is not None]
        widest, target = max(batched, key=lambda pair: pair[0].ndim)
        size = widest.shape[target]
        unbatched = [(size, *x.shape) for x, axis in pairs if axis is None]
        shape = max([widest.shape, *unbatched], key=len)

        def aligned(x: Array, axis: int | None) -> Array:
            if x.ndim == (axis is not None):  # a scalar in each lane
                return x if axis is None else prims.broadcast_in_dim(x, shape, (target,))
            return prims.batch_at(x, axis, size, target)

        arrays = [aligned(x, axis) for x, axis in pairs]
        return primitive.bind(*arrays, **params), target

    primitive.def_batching(batch)
