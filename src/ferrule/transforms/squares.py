"""Differentiating the square of a length, which is smooth where the length has a kink.

The chain rule cannot find its curvature at the origin: all that reaches the square is the length's
tangent, one number, which is 0. So a JVP trace remembers how a value came from a length, and
differentiates its square as the sum of the squares of the components. Only primitives are
inspected, so this works alike on a Python function and on a staged or batched program.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Shape
from ferrule.core.primitive import Operands, Params, Primitive
from ferrule.core.trace import under
from ferrule.primitives.lengths import norm_p
from ferrule.primitives.linalg.stacks import real_part
from ferrule.primitives.logic import with_derivative_of
from ferrule.transforms.batch import run_batched
from ferrule.transforms.higher_order import Batch
from ferrule.transforms.tangents import Derivation, TangentTrace

_Result = tuple[Array, Array] | None  # a value and its tangent, or None where no rule here applies

_LENGTHS = (prims.absolute, prims.hypot, norm_p)
_SCALINGS = (prims.mul, prims.div, prims.neg, prims.convert_element_type_p)
_MOVES = (
    *(prims.broadcast_in_dim_p, prims.reshape_p, prims.transpose_p, prims.rev_p),
    *(prims.slice_p, prims.gather_p),
)
_CHOICES = (prims.select, prims.concatenate_p)
_EXTREMES = (prims.maximum, prims.minimum)
_POWERS = (prims.integer_pow, prims.power)
_SUMS = (prims.add, prims.reduce_sum_p, prims.real, with_derivative_of)
# These can make a length or a square of values that have no derivation.
_SOURCES = frozenset((*_LENGTHS, *_POWERS, prims.conj, prims.dot_general_p))
# These only pass on what their operands have.
_WATCHED = frozenset((*_SCALINGS, *_MOVES, *_CHOICES, *_EXTREMES, *_SUMS))
# A derivation keeps its operands alive, so a long one is forgotten.
_MOST_STEPS = 32
# Of a sum of squares, which is never negative and so is its own `abs`.
_NONNEGATIVE = Derivation(prims.add, (), {}, False, 0)


def concerns_squares(primitive: Primitive, operands: Operands) -> bool:
    """A quick test, which most operations fail."""
    if primitive in _SOURCES or (primitive is prims.mul and operands[0] is operands[1]):
        return True
    return primitive in _WATCHED and any(getattr(x, "derivation", None) for x in operands)


class Squares:
    """What one JVP trace knows of lengths and their squares."""

    def __init__(self, trace: TangentTrace) -> None:
        self.trace = trace

    def derivation(
        self, primitive: Primitive, operands: Operands, params: Params, is_square: bool
    ) -> Derivation | None:
        """What the result of a watched operation should remember; `is_square` if `jvp` took it."""
        if is_square:
            lengths = operands[:1] if primitive in _POWERS else operands
            is_positive = primitive is prims.absolute or all(map(self._is_positive_length, lengths))
            return _NONNEGATIVE if is_positive else None
        earlier = [each for each in map(self.trace.derivation_of, operands) if each]
        if primitive in _LENGTHS:
            is_length = True
        elif primitive is prims.conj or self._as_power(primitive, operands, params):
            is_length = False
        elif self._adds_squares(primitive, operands, params):
            return _NONNEGATIVE
        elif earlier and self._keeps_length(primitive, operands, params):
            is_length = True
        else:
            return None
        steps = len(operands) + sum(each.steps for each in earlier)
        if steps <= _MOST_STEPS:
            return Derivation(primitive, operands, params, is_length, steps)
        if primitive not in _LENGTHS:
            return None
        return Derivation(primitive, self.trace.pack(*self.trace.unpack(operands)), params, True, 1)

    def jvp(self, primitive: Primitive, operands: Operands, params: Params) -> _Result:
        """The result and its tangent, if the operation squares a length."""
        if primitive is prims.absolute:
            return self._abs_of_squares(operands[0])
        if primitive is prims.dot_general_p and all(map(self._length, operands)):
            return self._inner_product(*operands, **params)
        if primitive is prims.mul and all(map(self._length, operands)):
            return self._product(*operands)
        if primitive is prims.integer_pow and params["y"] >= 2 and self._length(operands[0]):
            (x,), y = self.trace.unpack(operands)[0], params["y"]
            factor = y if y == 2 else prims.mul(y, prims.integer_pow(x, y=y - 2))
            return prims.integer_pow(x, y=y), prims.mul(self._half_square(operands[0]), factor)
        if primitive is prims.power and self._length(operands[0]):
            return self._power(*operands)
        return None

    # --- Recognising

    def _length(self, x: Array) -> Derivation | None:
        derivation = self.trace.derivation_of(x)
        return derivation if derivation and derivation.is_length else None

    def _keeps_length(self, primitive: Primitive, operands: Operands, params: Params) -> bool:
        if primitive in (*_SUMS, prims.dot_general_p):
            return False
        if primitive is prims.convert_element_type_p and params["new_dtype"].kind != "f":
            return False
        if primitive in _EXTREMES:
            return any(map(self._is_positive_length, operands))
        if primitive is prims.mul or primitive in _CHOICES:
            return any(map(self._length, operands))
        return primitive not in _POWERS and self._length(operands[0]) is not None

    def _is_positive_length(self, x: Array) -> bool:
        derivation = self._length(x)
        return derivation is not None and derivation.primitive in (*_LENGTHS, *_EXTREMES)

    def _is_nonnegative(self, x: Array) -> bool:
        if isinstance(x, HostArray):
            return not x.shape and bool(x.values.imag == 0 and x.values.real >= 0)
        made = self.trace.derivation_of(x)
        if made is None or made.is_length:
            return False
        if made.primitive is prims.integer_pow:
            return x.dtype.kind == "f" and made.params["y"] % 2 == 0
        return made is _NONNEGATIVE or (
            made.primitive is prims.mul and self._are_conjugate(*made.operands)
        )

    def _are_conjugate(self, a: Array, b: Array) -> bool:
        if a.dtype.kind != "c":
            return a is b
        return a is not b and (self._unconjugated(a) is b or a is self._unconjugated(b))

    def _adds_squares(self, primitive: Primitive, operands: Operands, params: Params) -> bool:
        if primitive is prims.dot_general_p:
            return _is_inner(*operands, **params) and self._are_conjugate(*operands)
        if primitive is prims.power:
            (base, y) = operands
            return base.dtype.kind == "f" and isinstance(y, HostArray) and not (y.values % 2).any()
        if primitive is with_derivative_of:
            operands = operands[1:]
        elif primitive in _MOVES:
            operands = operands[:1]
        elif primitive not in (*_SUMS, prims.mul, prims.div, prims.convert_element_type_p):
            return False
        return all(map(self._is_nonnegative, operands))

    def _as_power(
        self, primitive: Primitive, operands: Operands, params: Params
    ) -> tuple[Array, int] | None:
        """`x` and `y`, if the result has the modulus of `x ** y`, for `y` of 2 or more."""
        if primitive is prims.integer_pow:
            return (operands[0], params["y"]) if params["y"] >= 2 else None
        if primitive is not prims.mul:
            return None
        a, b = operands
        if a.dtype.kind == "c":
            a, b = map(self._unconjugated, operands)
        return (a, 2) if a is b else None

    def _unconjugated(self, x: Array) -> Array:
        made = self.trace.derivation_of(x)
        return made.operands[0] if made and made.primitive is prims.conj else x

    def _unscaled(self, x: Array) -> Array:
        while (made := self._length(x)) and made.primitive in _SCALINGS:
            x = next(filter(self._length, made.operands))
        return x

    def _are_equal(self, a: Array, b: Array) -> bool:
        ours, theirs = self._length(a), self._length(b)
        if a is b or not (ours and theirs):
            (x, y), (dx, dy) = self.trace.unpack([a, b])
            return a is b or (x is y and dx is dy)
        return (
            (ours.primitive, ours.params) == (theirs.primitive, theirs.params)
            and len(ours.operands) == len(theirs.operands)
            and ours.steps == theirs.steps
            and all(map(self._are_equal, ours.operands, theirs.operands))
        )

    # --- Differentiating

    def _abs_of_squares(self, x: Array) -> _Result:
        if self._is_nonnegative(x):
            (value,), (tangent,) = self.trace.unpack([x])
            assert tangent is not None
            return prims.absolute(value), real_part(tangent)
        made = self.trace.derivation_of(x)
        if not made or not (power := self._as_power(*made[:3])):
            return None
        base, y = power
        _, (tangent,) = self.trace.differentiate(
            lambda: [prims.integer_pow(prims.absolute(base), y=y)], [], []
        )
        assert tangent is not None
        return prims.absolute(*self.trace.unpack([x])[0]), tangent

    def _product(self, a: Array, b: Array) -> _Result:
        if not self._are_equal(self._unscaled(a), self._unscaled(b)):
            return None
        out = prims.mul(*self.trace.unpack([a, b])[0])
        if a is b:
            return out, prims.mul(self._half_square(a), 2)
        (xs, dxs), (ys, dys) = (self._unpacked(each, out.shape) for each in (a, b))
        return out, _inner([*xs, *ys], [*dys, *dxs], out.ndim)

    def _inner_product(self, a: Array, b: Array, **params: Any) -> _Result:
        if not _is_inner(a, b, **params) or (product := self._product(a, b)) is None:
            return None
        (summed, _), (batch, _) = params["dimension_numbers"]
        tangent = prims.transpose(product[1], [*batch, *summed])
        out = prims.dot_general_p(*self.trace.unpack([a, b])[0], **params)
        return out, prims.reduce_sum(tangent, range(len(batch), a.ndim))

    def _power(self, base: Array, exponent: Array) -> _Result:
        (x, y), (dx, dy) = self.trace.unpack([base, exponent])
        smooth = y.values >= 2 if isinstance(y, HostArray) else None
        if smooth is not None and not smooth.any():
            return None
        out, by_exponent = prims.power.rules["jvp"]([x, y], [None, dy])
        half_square = prims.broadcast_to(self._half_square(base), out.shape)
        factor = prims.mul(y, prims.power(x, prims.sub(y, 2)))
        # The factor's derivative is infinite here, but the half square vanishes faster.
        steep = prims.bitwise_and(prims.eq(x, 0), prims.lt(y, 3))
        tangent = prims.mul(half_square, prims.select(steep, prims.stop_gradient(factor), factor))
        if smooth is None or not smooth.all():
            _, by_base = prims.power.rules["jvp"]([x, y], [dx, None])
            tangent = prims.select(prims.ge(y, 2), tangent, by_base)
        return out, tangent if by_exponent is None else prims.add_any(tangent, by_exponent)

    def _half_square(self, x: Array) -> Array:
        """The tangent of `x * x / 2`."""
        return _inner(*self._unpacked(x, x.shape), x.ndim)

    def _unpacked(self, x: Array, shape: Shape) -> tuple[list[Array], list[Array | None]]:
        with under(self.trace):
            return self.trace.unpack(self._components(x, shape))

    def _components(self, x: Array, shape: Shape) -> list[Array]:
        """Arrays of this `shape`, after any leading axes, whose squares sum to that of `x`."""
        made = self._length(x)
        parts = [x] if made is None else self._components_of(*made[:3], x.shape)
        if x.shape == shape:
            return parts
        return [_for_each(lambda w: prims.broadcast_to(w, shape), part, x.ndim) for part in parts]

    def _components_of(
        self, primitive: Primitive, operands: Operands, params: Params, shape: Shape
    ) -> list[Array]:
        def through(x: Array, step: Callable[[Array], Array]) -> list[Array]:
            return [_for_each(step, part, x.ndim) for part in self._components(x, x.shape)]

        def in_place_of(position: int, others: Operands) -> list[Array]:
            before, after = others[:position], others[position + 1 :]
            return through(operands[position], lambda w: primitive(*before, w, *after, **params))

        first = operands[0]
        if primitive is prims.absolute and first.dtype.kind == "c":
            return [prims.real(first), prims.imag(first)]
        if primitive in (prims.absolute, prims.hypot):
            return [part for x in operands for part in self._components(x, shape)]
        if primitive is norm_p:
            order = [*params["axes"], *(a for a in range(first.ndim) if a not in params["axes"])]
            return through(first, lambda w: prims.transpose(w, order))
        if primitive in _CHOICES:
            values = [n for n, x in enumerate(operands) if x.dtype.kind == "f"]
            zeros = [prims.zeros_like(x) if n in values else x for n, x in enumerate(operands)]
            return [part for position in values for part in in_place_of(position, zeros)]
        if primitive in _EXTREMES:
            a, b = operands if self._is_positive_length(first) else operands[::-1]
            ours, theirs = _weights_of_extreme(primitive, *map(prims.stop_gradient, (a, b)))
            return [*through(a, partial(_weighted, ours)), *through(b, partial(_weighted, theirs))]
        return in_place_of(next(n for n, x in enumerate(operands) if self._length(x)), operands)


def _is_inner(a: Array, b: Array, *, dimension_numbers: Any, precision: str | None = None) -> bool:
    """Whether a product pairs each element with the one in the same place, and with no other."""
    (summed, their_summed), (batch, their_batch) = dimension_numbers
    alike = (summed, batch) == (their_summed, their_batch)
    return alike and a.ndim == b.ndim == len(summed) + len(batch)


def _weights_of_extreme(primitive: Primitive, length: Array, other: Array) -> list[Array]:
    """The roots of the operands' parts in the derivative. A length is above 0 but at one point."""
    tie = prims.bitwise_and(prims.eq(length, other), prims.ne(other, 0))
    larger = prims.bitwise_not(prims.lt(length, other))
    wins = larger if primitive is prims.maximum else prims.bitwise_not(larger)
    return [
        prims.select(tie, math.sqrt(0.5), prims.convert(each, length.dtype))
        for each in (wins, prims.bitwise_not(wins))
    ]


def _weighted(weight: Array, x: Array) -> Array:
    return prims.select(prims.eq(weight, 0), 0, prims.mul(x, weight))


def _for_each(step: Callable[[Array], Array], components: Array, rank: int) -> Array:
    """`step` applied to each array of this `rank` along the leading axes."""
    if components.ndim == rank:
        return step(components)
    size = components.shape[0]
    (result,), (axis,) = run_batched(
        lambda w: [_for_each(step, w, rank)], [components], [0], Batch(size)
    )
    return prims.batch_at(result, axis, size)


def _inner(values: Operands, tangents: Sequence[Array | None], rank: int) -> Array:
    """The sum of each value times its tangent, and over the leading axes."""
    products = [prims.mul(t, x) for x, t in zip(values, tangents, strict=True) if t is not None]
    return reduce(prims.add_any, (prims.reduce_sum(x, range(x.ndim - rank)) for x in products))
