"""What all elementwise operations have in common, so that each differs only by a row of data.

Operands have one dtype, and either one shape or none: a scalar stands for an array full of it.
In a row, `t` is a tangent, `g` a cotangent and `z` the result.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from ferrule.core import hooks
from ferrule.core.array import Array, HostArray, as_array, is_python_scalar, with_weak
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
from ferrule.core.types import INDEX, Linear, ShapedArray, is_inexact, real_dtype
from ferrule.primitives.broadcasting import batch_at, broadcast_in_dim, broadcast_to, reduce_sum
from ferrule.primitives.checks import ANY, require_kind, require_same_dtype, shape_error

# (tangent, result, *operands, **params) -> what that operand's tangent adds to the result's.
# None, in place of the rule or from it, is zero.
TangentRule: TypeAlias = Callable[..., Array | None] | None
# One number, known while tracing.
Constant: TypeAlias = complex | Dim | np.generic | np.ndarray


class Elementwise(Builtin):
    """An operation on operands of the dtype `kinds`, with one of `tangent_rules` for each.

    `result` maps the operands' dtype, and any parameters, to the result's. The first `predicates`
    operands are boolean instead. A Python number takes the dtype of the other operands.
    """

    def __init__(
        self,
        name: str,
        impl: Callable[..., Any],
        kinds: str,
        *tangent_rules: TangentRule,
        result: Callable[..., np.dtype[Any]] | None = None,
        predicates: int = 0,
    ) -> None:
        super().__init__(name, flow="elementwise")
        self.kinds, self.result, self.predicates = kinds, result, predicates
        self.tangent_rules, self.arity = tangent_rules, len(tangent_rules)
        self.def_impl(impl)
        self.def_abstract_eval(self._type)
        self.def_jvp(self._jvp, symbolic_zeros=True)
        def_elementwise_batching(self)

    def bind(self, *operands: Any, **params: object) -> Array:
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
            x if isinstance(x, Array) or _outranks(x, dtype) else scalar(x, dtype) for x in values
        ]
        return list(map(as_array, arrays[: self.predicates] + converted))

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        """As for any primitive, in fewer steps: eager code spends most of its time here."""
        type = self._type(*[x.type for x in operands], **params)
        require_room_for(type)
        values = _quietly(self.rules["impl"], [x._concrete(self.name) for x in operands], params)
        return [HostArray(np.asarray(values, type.dtype), type)]

    def _type(self, *operands: ShapedArray, **params: object) -> ShapedArray:
        if len(operands) != self.arity:
            raise TypeError(
                located(f"{self.name} takes {self.arity} operands, not {len(operands)}.")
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
        self, primals: Operands, tangents: Tangents, **params: object
    ) -> tuple[Array, Array | None]:
        out = self.bind(*primals, **params)
        terms = [
            rule(broadcast_to(tangent, out.shape), out, *primals, **params)
            for rule, tangent in zip(self.tangent_rules, tangents, strict=True)
            if rule is not None and tangent is not None
        ]
        nonzero = [term for term in terms if term is not None]
        return out, reduce(add_any, nonzero) if nonzero else None

    def linear(self, *transposes: Callable[..., Array] | None, jointly: bool = True) -> Elementwise:
        """Give the transpose `(cotangent, *operands) -> cotangent` for each linear operand.

        Unless `jointly`, the operation is linear in only one of them at a time.
        """

        def transpose(
            cotangent: Array, *operands: Array | Linear, **params: object
        ) -> list[Array | None]:
            results: list[Array | None] = []
            for operand, rule in zip(operands, transposes, strict=True):
                if not isinstance(operand, Linear):
                    results.append(None)
                    continue
                if rule is None or (not jointly and all(isinstance(x, Linear) for x in operands)):
                    raise not_linear(self.name)
                whole = rule(cotangent, *operands)
                results.append(whole if operand.shape else reduce_sum(whole, range(whole.ndim)))
            return results

        self.def_transpose(transpose)
        return self


class Composite(Elementwise):
    """A `formula` of other operations, which has more accurate derivatives of its own."""

    def __init__(
        self,
        name: str,
        formula: Callable[..., Array],
        kinds: str,
        *tangent_rules: TangentRule,
        **options: Any,
    ) -> None:
        super().__init__(name, formula, kinds, *tangent_rules, **options)
        self.def_lowering(self.rules.pop("impl"))

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        return [self.lowerings[None](*operands, **params)]


@np.errstate(all="ignore")
def _quietly(impl: Callable[..., Any], values: list[np.ndarray], params: Params) -> Any:
    return impl(*values, **params)


def _outranks(number: object, dtype: np.dtype[Any]) -> bool:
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
    def batch(operands: Operands, axes: Axes, **params: object) -> tuple[Array, int]:
        pairs = list(zip(operands, axes, strict=True))
        # The widest batched operand keeps its batch axis where it is, which saves a transpose.
        batched = [(x, axis) for x, axis in pairs if axis is not None]
        widest, target = max(batched, key=lambda pair: pair[0].ndim)
        size = widest.shape[target]
        unbatched = [(size, *x.shape) for x, axis in pairs if axis is None]
        shape = max([widest.shape, *unbatched], key=len)

        def aligned(x: Array, axis: int | None) -> Array:
            if x.ndim == (axis is not None):  # a scalar in each example
                return x if axis is None else broadcast_in_dim(x, shape, (target,))
            return batch_at(x, axis, size, target)

        arrays = [aligned(x, axis) for x, axis in pairs]
        return primitive.bind(*arrays, **params), target

    primitive.def_batching(batch)


# --- The operations that `Elementwise` itself binds: to sum tangents, and to make a scalar operand


def unchanged(t: Array, *others: object) -> Array:
    return t


# The sum of two derivatives. The sign of a zero means nothing there, so a compiler may skip zeros.
add_any = Elementwise("add_any", np.add, ANY, unchanged, unchanged).linear(unchanged, unchanged)


def scalar(value: Constant, dtype: np.dtype[Any]) -> Array:
    """A Python number or a symbolic size as a strong scalar."""
    if isinstance(value, Dim):
        return _converted(dimension_p.bind(size=value), dtype)
    with np.errstate(over="ignore"):
        return HostArray(np.array(value, dtype))


# The value of a symbolic size.
dimension_p = Builtin("dimension")
dimension_p.def_impl(lambda *, size: np.array(size, INDEX))
dimension_p.def_abstract_eval(lambda *, size: ShapedArray((), INDEX))
hooks.dimension_as_array = lambda size: with_weak(dimension_p.bind(size=size), True)


def _converted(x: Array, dtype: np.dtype[Any]) -> Array:
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = real(x)
    return x if x.dtype == dtype else convert_element_type_p(x, new_dtype=dtype)


def _converted_dtype(dtype: np.dtype[Any], *, new_dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "c" and new_dtype.kind != "c":
        raise TypeError(located(f"{dtype} does not convert to {new_dtype}. Take real() first."))
    return new_dtype


convert_element_type_p = Elementwise(
    "convert",
    lambda x, *, new_dtype: x.astype(new_dtype),
    ANY,
    lambda t, z, x, *, new_dtype: _converted(t, new_dtype) if is_inexact(new_dtype) else None,
    result=_converted_dtype,
).linear(lambda g, x: _converted(g, x.dtype))

# The transpose of a conversion from real to complex.
real: Elementwise = Elementwise(
    "real", np.real, "c", lambda t, z, x: real(t), result=real_dtype
).linear(lambda g, x: _converted(g, x.dtype))
