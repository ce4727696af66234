"""Each operation on padded arrays, as operations on fixed shapes.

A rule gets the operands as the user sees them and the shape of the result, and gives the padded
result. Padding may hold anything, NaN included, and so may its cotangent. So a rule masks it going
in wherever it would reach a real element, and coming out wherever a real element reaches it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size
from ferrule.core.primitive import Operands, Params, Primitive, bind_all
from ferrule.core.source import located
from ferrule.core.trace import Tracer
from ferrule.core.types import INDEX, is_inexact
from ferrule.primitives.broadcasting import kept_axes, repeated_axes
from ferrule.primitives.elementwise import Constant
from ferrule.primitives.logic import with_derivative_of
from ferrule.primitives.value_checks import Subject
from ferrule.primitives.windows import last_start
from ferrule.ragged.layout import Layout, take, window
from ferrule.transforms.origins import set_range

T = TypeVar("T")


@dataclass(frozen=True)
class Operation:
    """One use of a primitive that has one result, of this `shape`."""

    layout: Layout
    primitive: Primitive
    operands: Operands
    params: Params
    shape: Shape

    @property
    def padded(self) -> list[Array]:
        return list(map(self.layout.padded, self.operands))

    def on(self, *operands: Array, **changes: object) -> Array:
        """The same primitive, on other operands."""
        return bind_all(self.primitive, operands, self.params | changes)[0]

    def first_filled(self, fill: Constant, axes: Sequence[int]) -> Array:
        return self.layout.filled(self.padded[0], self.operands[0].shape, fill, axes)


Rule: TypeAlias = Callable[[Operation], Array]

# By the names of built-in primitives, since some of those are defined in higher layers.
_RULES: dict[str, Rule] = {}


def rule_for(primitive: Primitive) -> Rule | None:
    if not primitive.builtin:
        return None
    return _elementwise if primitive.elementwise else _RULES.get(primitive.name)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_rule("ldexp")
def _elementwise(op: Operation) -> Array:
    def spread(x: Array) -> Array:
        if x.shape or not isinstance(x, Tracer) or not is_inexact(x.dtype):
            return x
        return op.layout.sealed(prims.broadcast_to(x, op.layout.padded_shape(op.shape)), op.shape)

    return op.on(*map(spread, op.padded))


# --- Making arrays, and changing their shapes


@_rule("dimension")
def _dimension(op: Operation) -> Array:
    size = op.params["size"]
    value = op.layout.value(size)
    if dims.lower_bound(size) >= 0 and isinstance(capacity := op.layout.capacity(size), int):
        set_range(value, 0, capacity)
    return value


@_rule("iota")
def _iota(op: Operation) -> Array:
    return prims.iota(op.layout.padded_shape(op.shape))


@_rule("broadcast_in_dim")
def _broadcast(op: Operation) -> Array:
    result = op.on(*op.padded, shape=op.layout.padded_shape(op.shape))
    if not isinstance(op.operands[0], Tracer):
        return result
    return op.layout.sealed(result, op.shape, repeated_axes(op.operands[0].shape, **op.params))


@_rule("transpose")
def _transpose(op: Operation) -> Array:
    return op.on(*op.padded)


@_rule("reshape")
def _reshape(op: Operation) -> Array:
    layout, (x,), old = op.layout, op.padded, op.operands[0].shape
    shape = layout.padded_shape(op.shape)
    before, after = ([size for size in sizes if size != 1] for sizes in (old, op.shape))
    only_leading = not layout.is_ragged(*before[1:], *after[1:])
    if before == after or (only_leading and x.size == dims.product(shape)):
        return prims.reshape(x, shape)
    if not old or not shape:
        return prims.full(shape, 0, x.dtype)  # the sizes agree in form, so there are no elements
    # Padding lies between the rows, so each element is found by its position in row-major order.
    position = prims.iota(shape, 0)
    for axis in range(1, len(shape)):
        position = prims.mul(position, layout.value(op.shape[axis]))
        position = prims.add(position, prims.iota(shape, axis))
    indices = []
    for size in map(layout.value, old[:0:-1]):
        indices.append(prims.mod(position, size))
        position = prims.floor_div(position, size)
    return layout.sealed(prims.gather(x, [position, *indices[::-1]]), op.shape)


@_rule("rev")
def _reverse(op: Operation) -> Array:
    (x,) = op.padded
    for axis in op.params["axes"]:
        if op.layout.is_ragged(size := op.shape[axis]):
            x = take(x, axis, prims.sub(op.layout.value(size - 1), prims.iota((x.shape[axis],))))
        else:
            x = prims.rev(x, [axis])
    return x


@_rule("concatenate")
def _concatenate(op: Operation) -> Array:
    layout, axis = op.layout, op.params["axis"]
    joined, sizes = op.on(*op.padded), [x.shape[axis] for x in op.operands]
    if not layout.is_ragged(*sizes[:-1]):
        return joined
    positions = sources = prims.iota((layout.capacity(op.shape[axis]),))
    end: Size = 0
    for size in sizes[:-1]:
        end += size
        if layout.is_ragged(size):  # what comes after this piece lies beyond its padding
            gap = layout.value(layout.capacity(size) - size)
            is_later = prims.ge(positions, layout.value(end))
            sources = prims.add(sources, prims.select(is_later, gap, 0))
    return take(joined, axis, sources)


# --- Along axes


_IDENTITY_OF = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "norm": "add",
    "cumsum": "add",
    "cumprod": "mul",
    **{f"{kind}{end}": end for kind in ("reduce_", "arg", "cum") for end in ("min", "max")},
}


def _with_identity(op: Operation) -> Array:
    axes = op.params["axes"] if "axes" in op.params else [op.params["axis"]]
    identity = prims.identity(_IDENTITY_OF[op.primitive.name], op.operands[0].dtype)
    return op.first_filled(identity, axes)


@_rule("reduce_sum", "reduce_prod", "norm", "argmin", "argmax")
def _reduction(op: Operation) -> Array:
    return op.on(_with_identity(op))


@_rule("reduce_min", "reduce_max")
def _extreme(op: Operation) -> Array:
    x, axes = _with_identity(op), op.params["axes"]
    if not is_inexact(x.dtype):
        return op.on(x)
    # Equal elements share the derivative, and padding must not be one of them if they are infinite.
    extreme = op.on(prims.stop_gradient(x))
    spread = prims.broadcast_in_dim(extreme, x.shape, kept_axes(x.ndim, axes))
    wins = prims.bitwise_or(prims.eq(x, spread), prims.ne(x, x))
    wins = op.layout.filled(wins, op.operands[0].shape, False, axes)
    ties = prims.convert(prims.reduce_sum(prims.convert(wins, INDEX), axes), x.dtype)
    mean = prims.div(prims.reduce_sum(prims.select(wins, x, 0), axes), prims.maximum(ties, 1))
    return with_derivative_of(extreme, mean)


@_rule("cumsum", "cumprod", "cummin", "cummax")
def _running(op: Operation) -> Array:
    return op.layout.sealed(op.on(_with_identity(op)), op.shape, [op.params["axis"]])


@_rule("recurrence")
def _recurrence(op: Operation) -> Array:
    layout, (a, b), axis = op.layout, op.padded, op.params["axis"]
    # Going backwards, the last factor is unused, but would now multiply a zero from the padding.
    factors = tuple(size - op.params["reverse"] for size in op.shape)
    result = op.on(layout.filled(a, factors, 0, [axis]), layout.filled(b, op.shape, 0, [axis]))
    return layout.sealed(result, op.shape, [axis])


@_rule("argsort")
def _argsort(op: Operation) -> Array:
    # The sort is stable, so padding that equals the last possible value stays at the end.
    dtype = op.operands[0].dtype
    nan = complex(math.nan, math.nan) if dtype.kind == "c" else math.nan
    last = nan if is_inexact(dtype) else prims.identity("min", dtype)
    return op.on(op.first_filled(last, [op.params["axis"]]))


@_rule("dot_general")
def _dot(op: Operation) -> Array:
    # The transposes sum over the free axes, so those are masked too.
    layout, (_, batch) = op.layout, op.params["dimension_numbers"]
    sides = [
        layout.filled(layout.padded(x), x.shape, 0, kept_axes(x.ndim, own))
        for x, own in zip(op.operands, batch, strict=True)
    ]
    return layout.sealed(op.on(*sides), op.shape, range(len(batch[0]), len(op.shape)))


# --- Windows


def _starts(op: Operation, traced: Operands, sizes: Shape) -> list[Size | Array]:
    """Where the window starts along each axis. A traced start is clamped to the true length."""
    layout, remaining = op.layout, iter(traced)
    starts: list[Size | Array] = []
    for length, start, size, stride in zip(
        op.operands[0].shape, op.params["starts"], sizes, op.params["strides"], strict=True
    ):
        if start is None:
            start = next(remaining)
            if layout.is_ragged(length, size):
                last = layout.value(last_start(length, size, stride))
                start = prims.maximum(prims.minimum(start, last), 0)
        elif layout.is_ragged(start):
            start = layout.value(start)
        starts.append(start)
    return starts


def _irregular_axes(op: Operation, sizes: Shape) -> list[int]:
    """Those along which the padded window may not fit the padded operand."""
    layout, room = op.layout, op.padded[0].shape
    irregular = []
    for axis, (start, stride) in enumerate(
        zip(op.params["starts"], op.params["strides"], strict=True)
    ):
        length, size = op.operands[0].shape[axis], sizes[axis]
        first = 0 if start is None or layout.is_ragged(start) else start
        fits = dims.lower_bound(last_start(room[axis], size, stride) - first) >= 0
        if layout.is_ragged(size) or (layout.is_ragged(length) and not fits):
            irregular.append(axis)
    return irregular


def _but_for(axes: Sequence[int], items: Sequence[T], others: Sequence[T]) -> list[T]:
    return [(others if axis in axes else items)[axis] for axis in range(len(items))]


@_rule("slice")
def _slice(op: Operation) -> Array:
    x, *traced = op.padded
    starts, strides = _starts(op, traced, op.shape), op.params["strides"]
    axes = _irregular_axes(op, op.shape)
    x = prims.slice(
        x,
        _but_for(axes, starts, [0] * x.ndim),
        _but_for(axes, op.shape, x.shape),
        _but_for(axes, strides, [1] * x.ndim),
    )
    for axis in axes:
        x = window(x, axis, starts[axis], op.layout.capacity(op.shape[axis]), strides[axis])
    cut = [axis for axis in axes if op.shape[axis] != op.operands[0].shape[axis]]
    return op.layout.sealed(x, op.shape, cut)


@_rule("update_slice")
def _update_slice(op: Operation) -> Array:
    layout, (x, update, *traced), sizes = op.layout, op.padded, op.operands[1].shape
    starts, strides = _starts(op, traced, sizes), op.params["strides"]
    if not (axes := _irregular_axes(op, sizes)):
        return prims.update_slice(x, update, starts, strides, op.params["combine"])
    if axes == [0] and isinstance(starts[0], Array) and sizes[1:] == x.shape[1:]:
        # A scatter and its transpose touch only the window, however long the array is.
        steps = prims.iota(update.shape[:1])
        places = prims.add(steps if strides[0] == 1 else prims.mul(steps, strides[0]), starts[0])
        return prims.scatter(
            x, update, [layout.filled(places, sizes[:1], -1)], op.params["combine"], unique=True
        )
    # Along those axes the whole of `x` is written, with its old values outside the window.
    shape, tests = tuple(_but_for(axes, sizes, x.shape)), []
    for axis in axes:
        start, stride = starts[axis], strides[axis]
        offsets = prims.iota((shape[axis],))
        if isinstance(start, Array) or start != 0 or stride != 1:
            offsets = prims.sub(offsets, start)
            inside = [prims.ge(offsets, 0)]
            if stride != 1:
                inside.append(prims.eq(prims.mod(offsets, stride), 0))
                offsets = prims.floor_div(offsets, stride)
            update = take(update, axis, offsets)
        else:
            inside, update = [], window(update, axis, 0, shape[axis])
        inside.append(prims.lt(offsets, layout.value(sizes[axis])))
        tests += [prims.broadcast_in_dim(test, shape, [axis]) for test in inside]
    starts, strides = _but_for(axes, starts, [0] * x.ndim), _but_for(axes, strides, [1] * x.ndim)
    old = prims.slice(x, starts, shape, strides)
    new = update if op.params["combine"] == "set" else prims.add(old, update)
    chosen = prims.select(functools.reduce(prims.bitwise_and, tests), new, old)
    return chosen if shape == x.shape else prims.update_slice(x, chosen, starts, strides)


# --- Indices


def _indices(op: Operation, given: Operands) -> list[Array]:
    """Indices that are padding, or point into it, are moved to -1, where they have no effect."""
    layout, indices = op.layout, []
    for index, size in zip(map(op.layout.padded, given), op.operands[0].shape, strict=False):
        if layout.is_ragged(size):
            index = prims.select(prims.lt(index, layout.value(size)), index, -1)
        indices.append(index)
    return [layout.filled(indices[0], given[0].shape, -1), *indices[1:]]


@_rule("gather")
def _gather(op: Operation) -> Array:
    return op.on(op.padded[0], *_indices(op, op.operands[1:]))


@_rule("scatter")
def _scatter(op: Operation) -> Array:
    return op.on(*op.padded[:2], *_indices(op, op.operands[2:]), unique=False)


@_rule("check_bounds")
def _check_bounds(op: Operation) -> Array:
    layout, (index, active), size = op.layout, op.padded, op.params["size"]
    active = prims.broadcast_to(active, layout.padded_shape(op.shape))
    active = layout.filled(active, op.shape, False)
    if not layout.is_ragged(size):
        return op.on(index, active)
    length = layout.value(size)
    position = prims.select(prims.lt(index, 0), prims.add(index, length), index)
    outside = prims.bitwise_or(prims.lt(position, 0), prims.ge(position, length))
    # The check is against a size of 1, so an offender is moved one step away from 0 and -1.
    step = prims.select(prims.lt(index, 0), prims.scalar(-1, INDEX), 1)
    offender = prims.add(prims.maximum(prims.minimum(index, _FAR), -_FAR), step)
    complaint = _PastLength(op.params["axis"], dims.describe_lengths(size), str(size))
    return prims.add(
        position, op.on(prims.select(outside, offender, 0), active, size=1, axis=complaint)
    )


_FAR = 2**63 - 2


@dataclass(frozen=True)
class _PastLength:
    axis: Subject
    origin: str
    size: str

    def __call__(self, offender: int) -> Exception:
        index = offender - 1 if offender > 0 else offender + 1
        if callable(self.axis):
            return self.axis(index)
        return IndexError(
            located(
                f"index {index} is out of range for axis {self.axis}, which has size {self.size}. "
                f'{self.origin}To allow it, use .at[] with mode="clip", "fill" or "drop".'
            )
        )
