"""The lengths that one trace has computed, and how it stores the arrays that have them."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Dim, Factor, Shape, Size
from ferrule.core.errors import ShapeError
from ferrule.core.padded import PaddedTracer
from ferrule.core.source import current_source
from ferrule.core.trace import Trace, Tracer, under
from ferrule.core.types import INDEX, ShapedArray, is_inexact
from ferrule.primitives.elementwise import Constant
from ferrule.primitives.logic import length_p
from ferrule.primitives.value_checks import check_code
from ferrule.transforms.batch import BatchTracer
from ferrule.transforms.origins import operands_of, origin_of
from ferrule.transforms.stage import StagedTracer

# How far back two lengths are compared, to find that they are one.
_MOST_DEPTH = 12
_COMPARED = (prims.reduce_sum_p, prims.reshape_p, prims.broadcast_in_dim_p)


class Layout:
    """A size is "ragged" here if it has one of these lengths in it. Those of outer traces are not.

    Every operation that a method binds is on fixed shapes, as far as this trace is concerned.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.counts: dict[Factor, Array] = {}
        self.capacities: dict[Factor, Size] = {}
        self._made: dict[Hashable, Dim] = {}
        self._numbers: dict[Hashable, int] = {}
        self._seen: dict[Hashable, tuple[Array, int]] = {}  # the array keeps its id in use

    def new_length(self, count: Array, capacity: Size) -> Dim:
        """Counts that are computed alike give one length, so `x[m] * y[m]` needs no check."""
        key = self._number(count, _MOST_DEPTH)
        if key not in self._made:
            length = self._made[key] = dims.new_length(str(current_source()))
            (factor,) = dims.lengths_in(length)
            with under(self.trace):
                self.counts[factor] = length_p(count)
            self.capacities[factor] = self.capacity(capacity)
        return self._made[key]

    def _number(self, x: Array, depth: int) -> int:
        """A number that two arrays share only if they are equal."""
        x, equation = origin_of(x)
        own: Hashable = x.variable if isinstance(x, StagedTracer) else id(x)
        if own in self._seen:
            return self._seen[own][1]
        key = own
        if isinstance(x, BatchTracer):
            key = x.owner, x.axis, self._number(x.value, depth)
        elif isinstance(x, HostArray) and not x.shape:
            key = x.dtype, x.values.tobytes()
        elif (
            equation
            and depth
            and (equation.primitive.elementwise or equation.primitive in _COMPARED)
        ):
            operands = [self._number(each, depth - 1) for each in operands_of(x, equation)]
            key = equation.primitive, repr(equation.params), *operands
        self._seen[own] = x, self._numbers.setdefault(key, len(self._numbers))
        return self._seen[own][1]

    # --- Sizes

    def is_ragged(self, *sizes: Size) -> bool:
        return any(factor in self.counts for factor in dims.lengths_in(*sizes))

    def capacity(self, size: Size) -> Size:
        """A size that is not ragged, and that `size` never exceeds."""
        if not self.is_ragged(size):
            return size
        most, ceiling = dims.maximum(self._most(size), 0), dims.upper_bound(size)
        return int(max(ceiling, 0)) if ceiling < dims.upper_bound(most) else most

    def _most(self, size: Size) -> Size:
        if not isinstance(size, Dim):
            return size
        total: Size = 0
        for monomial, coefficient in size.terms:
            factors = [dims.of_factor(factor) for factor in monomial]
            if not self.is_ragged(*factors):
                total += coefficient * dims.product(factors)
            elif coefficient > 0 or any(dims.lower_bound(factor) < 0 for factor in factors):
                total += abs(coefficient) * dims.product(map(self._magnitude, monomial))
        return total

    def _magnitude(self, factor: Factor) -> Size:
        """A bound on the absolute value of `factor`."""
        if factor in self.capacities:
            return self.capacities[factor]
        if not self.is_ragged(size := dims.of_factor(factor)):
            return abs(size)
        if factor.kind == "condition":
            return 0
        operand = factor.operands[0]
        most = dims.maximum(self._most(operand), 0)
        if factor.kind == "positive":
            return most
        if dims.lower_bound(operand) < 0:
            return dims.maximum(most, self._most(-operand))
        return most // divisor if isinstance(divisor := factor.operands[1], int) else most

    def value(self, size: Size) -> Array:
        """`size` as an int64 scalar. Using that checks any conditions in it."""
        if not isinstance(size, Dim) or not self.is_ragged(size):
            return prims.scalar(size, INDEX)
        terms = []
        for monomial, coefficient in size.terms:
            factors = list(map(self._value_of_factor, monomial))
            if coefficient != 1 or not factors:
                factors.append(prims.scalar(coefficient, INDEX))
            terms.append(functools.reduce(prims.mul, factors))
        return functools.reduce(prims.add, terms)

    def _value_of_factor(self, factor: Factor) -> Array:
        if factor in self.counts:
            return self.counts[factor]
        if not self.is_ragged(size := dims.of_factor(factor)):
            return prims.scalar(size, INDEX)
        operands = list(map(self.value, factor.operands))
        if factor.kind == "quotient":
            return prims.floor_div(*operands)
        if factor.kind == "positive":
            return prims.maximum(operands[0], 0)
        complaint = f"{factor.complaint} {dims.describe_lengths(size)}".rstrip()
        fails = prims.convert(prims.lt(operands[0], 0), INDEX)
        return check_code(fails, _Unmet(complaint))

    # --- Arrays

    def padded_shape(self, shape: Sequence[Size]) -> Shape:
        return tuple(map(self.capacity, shape))

    def padded_type(self, type: ShapedArray) -> ShapedArray:
        return ShapedArray(self.padded_shape(type.shape), type.dtype)

    def owns(self, x: Array) -> bool:
        return type(x) is PaddedTracer and x.owner is self.trace

    def padded(self, x: Array) -> Array:
        return x.padded if type(x) is PaddedTracer and x.owner is self.trace else x

    def wrapped(self, padded: Array, type: ShapedArray) -> Array:
        """The array of this `type` that `padded` starts with."""
        for axis, size in enumerate(self.padded_shape(type.shape)):
            padded = window(padded, axis, 0, size)
        return PaddedTracer(self.trace, padded, type) if self.is_ragged(*type.shape) else padded

    def filled(
        self, padded: Array, shape: Shape, fill: Constant, axes: Iterable[int] | None = None
    ) -> Array:
        """`padded`, with `fill` beyond `shape` along `axes`, by default all of them."""
        for axis in range(len(shape)) if axes is None else axes:
            if self.is_ragged(shape[axis]):
                # The CPU compiler makes a loop's bound of a mask in this form.
                inside = prims.lt(prims.iota(padded.shape, axis), self.value(shape[axis]))
                padded = prims.select(inside, padded, prims.scalar(fill, padded.dtype))
        return padded

    def sealed(self, padded: Array, shape: Shape, axes: Iterable[int] | None = None) -> Array:
        """For padding that was computed from real elements, to which its cotangent would flow.

        That cotangent may be NaN. Masking the value masks the cotangent too.
        """
        if isinstance(padded, Tracer) and is_inexact(padded.dtype):
            return self.filled(padded, shape, 0, axes)
        return padded


def take(x: Array, axis: int, positions: Array) -> Array:
    """The slices of `x` at a vector of `positions`, with zeros for those that are outside."""
    return prims.moveaxis(prims.gather(prims.moveaxis(x, axis, 0), [positions]), 0, axis)


def window(x: Array, axis: int, start: Size | Array, size: Size, stride: int = 1) -> Array:
    """`size` slices of `x` along `axis`, with zeros for those that are outside."""
    if not isinstance(start, Array):
        room = x.shape[axis] - 1 - (size - 1) * stride - start
        if dims.lower_bound(start) >= 0 and dims.lower_bound(room) >= 0:
            starts = [start if each == axis else 0 for each in range(x.ndim)]
            sizes = [size if each == axis else n for each, n in enumerate(x.shape)]
            strides = [stride if each == axis else 1 for each in range(x.ndim)]
            return prims.slice(x, starts, sizes, strides)
    steps = prims.iota((size,))
    return take(x, axis, prims.add(steps if stride == 1 else prims.mul(steps, stride), start))


@dataclass(frozen=True)
class _Unmet:
    complaint: str

    def __call__(self, _: int) -> Exception:
        return ShapeError(self.complaint)
