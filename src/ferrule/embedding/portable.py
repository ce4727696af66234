"""A program as StableHLO that runs anywhere, for any values of its symbolic sizes.

Whoever loads the module fixes the shapes of its inputs. XLA then folds the arithmetic on sizes
that is written here, and turns each dynamic operation into the usual one.

XLA cannot raise, so the module also gives the status of the program's checks.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.xla import syntax
from ferrule.backends.xla.builder import current_builder, operation
from ferrule.backends.xla.emit import Emitter, NeedsHostError
from ferrule.backends.xla.status import STATUS, Check, is_fine
from ferrule.control import loops
from ferrule.core.array import Array
from ferrule.core.dims import Dim, Factor, Shape, Size, maximum
from ferrule.core.errors import UndecidedDimensionError
from ferrule.core.trace import under
from ferrule.core.types import INDEX, ShapedArray, is_inexact
from ferrule.embedding.pieces import Piece
from ferrule.embedding.unknown_sizes import places_of_names
from ferrule.primitives.windows import Starts, Strides, last_start

_INT32 = np.dtype(np.int32)
_STATIC = Emitter.table
# Only with this attribute does XLA work out the shapes. JAX introduced it, hence the name.
_HAS_SYMBOLIC_SIZES = "jax.uses_shape_polymorphism"
# A check's message is written before its index and size are known. These stand in for them, and a
# number within `_NEAR` of one was computed from it.
_SOME_INDEX, _SOME_SIZE = 2**56, 2**52
_NEAR = 2**48

# From the number of an operand and an axis, to that size as an int64 tensor of the framework.
SizeOf: TypeAlias = Callable[[int, int], Any]


class NotPortableError(NotImplementedError):
    """A piece has no form in plain StableHLO. The message says why."""


class Assertion(NamedTuple):
    """A boolean tensor that must be true, and the strings and tensors that report it if not."""

    holds: Any
    message: list[object]


class StableHloModule:
    """A piece as the `text` of a module that runs without Ferrule. May raise `NotPortableError`.

    The module's `output_types` are the piece's, and then a status if it makes checks. The framework
    should assert the `preconditions` before it calls the module, and the `postconditions` after.
    Both are computed with Python's operators on its tensors, from `size_of(operand, axis)`.
    """

    def __init__(self, piece: Piece) -> None:
        program, emitter = piece.program, _AnySizes()
        try:
            results = emitter.write(program)
        except NeedsHostError as error:
            raise NotPortableError(
                f"{piece.name} needs {error.primitive.name}, a kernel or callback that runs on the "
                "host. Give that a lowering into Ferrule's operations, with def_lowering."
            ) from None
        except UndecidedDimensionError as error:
            raise NotPortableError(
                f"{piece.name} has an operation whose size XLA must know, but it is None: {error}"
            ) from None
        if emitter.checks:
            # Whoever compiles the module may drop the assertions, as `jit_compile=True` does.
            with under(emitter):
                fine = is_fine(results[-1])
                results[:-1] = [prims.select(fine, x, _no_value(x.dtype)) for x in results[:-1]]
        self._places = places_of_names(piece.input_types)
        self._checks, self._conditions = emitter.checks, list(emitter.conditions)
        header, body = emitter.module_text(piece.name, results).split(" {\n", 1)
        if self._places:
            header += f" attributes {{{_HAS_SYMBOLIC_SIZES} = true}}"
        self.text = f"{header} {{\n{body}"
        self.output_types = [*piece.output_types, *[STATUS] * bool(self._checks)]

    def preconditions(self, size_of: SizeOf) -> list[Assertion]:
        """What the unknown sizes must meet, besides the piece's `equal_sizes`."""
        return [
            Assertion(self._size(condition.operands[0], size_of) >= 0, [condition.complaint])
            for condition in self._conditions
        ]

    def postconditions(self, results: Sequence[Any], size_of: SizeOf) -> list[Assertion]:
        """That no check, such as of an index, failed in the call that gave `results`."""
        return [
            Assertion(
                results[-1][0] != number,
                _message(check, results[-1][1], self._size(check.size, size_of)),
            )
            for check, number in self._checks.items()
        ]

    def _size(self, size: Size, size_of: SizeOf) -> Any:
        def value_of(factor: Factor) -> Any:
            if factor.kind == "name":
                return size_of(*self._places[factor.text][0])
            if factor.kind == "condition":
                return 0
            a = _evaluate(factor.operands[0], value_of)
            if factor.kind == "positive":
                return (a + abs(a)) // 2
            b = _evaluate(factor.operands[1], value_of)
            at_least_one = (b + 1 + abs(b - 1)) // 2
            return a // at_least_one * (b // at_least_one)  # 0 if `b` is

        return _evaluate(size, value_of)


def _message(check: Check, index: Any, size: Any) -> list[object]:
    """XLA compiles no operation on strings, so the numbers follow the text."""
    error = check.error(_SOME_INDEX, size if isinstance(size, int) else _SOME_SIZE)
    text = f"{type(error).__name__}: {error}"
    numbers: list[object] = []
    for stand_in, name, value in ((_SOME_INDEX, "i", index), (_SOME_SIZE, "n", size)):
        for digits in re.findall(r"\d+", text):
            if abs(offset := int(digits) - stand_in) < _NEAR and digits in text:
                label = name + str(len(numbers) // 2 or "")
                text = text.replace(digits, label)
                numbers += [f"{label} is", value + offset]
    return [text, *numbers]


def _no_value(dtype: np.dtype[Any]) -> Array:
    """NaN, or the integer that is least likely to pass for data."""
    extreme = "max" if dtype.kind == "i" else "min"
    return prims.scalar(np.nan if is_inexact(dtype) else prims.identity(extreme, dtype), dtype)


# --- Sizes as values


def _is_symbolic(*sizes: Size | None) -> bool:
    return any(isinstance(size, Dim) for size in sizes)


def _evaluate(size: Size, value_of: Callable[[Factor], Any]) -> Any:
    """`size`, in whichever kind of integer `value_of` gives."""
    if not isinstance(size, Dim):
        return size
    total: Any = 0
    for monomial, term in size.terms:
        for factor in monomial:
            term = value_of(factor) * term
        total = term + total
    return total


def _value(size: Size) -> Array:
    """Written only with operations that XLA folds before it knows the shapes."""
    return _evaluate(size, _factor) if isinstance(size, Dim) else prims.scalar(size, INDEX)


def _factor(factor: Factor) -> Array:
    emitter = current_builder()
    assert isinstance(emitter, _AnySizes)
    if factor.kind == "name":
        number, axis = places_of_names([x.type for x in emitter.parameters])[factor.text][0]
        operand, type = emitter.parameters[number], ShapedArray((), _INT32)
        size = operation("get_dimension_size", [operand], type, dimension=syntax.integer(axis))
        return prims.convert(size, INDEX)
    if factor.kind == "condition":
        emitter.conditions[factor] = None
        return _value(0)
    if factor.kind == "positive":
        return prims.maximum(_value(factor.operands[0]), 0)
    a, b = map(_value, factor.operands)
    safe = prims.maximum(b, 1)
    below = prims.select(a < 0, a - safe + 1, a)
    return prims.select(b == 0, 0, operation("divide", [below, safe], a.type))


def _vector(sizes: Sequence[Size | Array]) -> Array:
    values = [size if isinstance(size, Array) else _value(size) for size in sizes]
    return prims.concatenate([prims.reshape(value, (1,)) for value in values], 0)


# --- The operations that name sizes


def _iota(*, size: Size) -> Array:
    if not _is_symbolic(size):
        return _STATIC["iota"](size=size)
    result = ShapedArray((size,), INDEX)
    return operation("dynamic_iota", [_vector([size])], result, iota_dimension=syntax.integer(0))


def _broadcast(x: Array, *, shape: Shape, broadcast_dimensions: Sequence[int]) -> Array:
    if not _is_symbolic(*shape):
        return _STATIC["broadcast_in_dim"](
            x, shape=shape, broadcast_dimensions=broadcast_dimensions
        )
    result, axes = ShapedArray(shape, x.dtype), syntax.integers(broadcast_dimensions)
    operands = [x, _vector(shape)]
    return operation("dynamic_broadcast_in_dim", operands, result, broadcast_dimensions=axes)


def _reshape(x: Array, *, shape: Shape) -> Array:
    if not _is_symbolic(*shape, *x.shape):
        return _STATIC["reshape"](x, shape=shape)
    result = ShapedArray(shape, x.dtype)
    if not _is_symbolic(*shape):
        return operation("reshape", [x], result)
    return operation("dynamic_reshape", [x, _vector(shape)], result)


def _spans(sizes: Shape, strides: Strides) -> list[Size]:
    return [(size - 1) * stride + 1 for size, stride in zip(sizes, strides, strict=True)]


def _with_room(x: Array, spans: Sequence[Size]) -> Array:
    """XLA refuses a window that does not fit, even in an empty loop, or if a check fails."""
    for axis, span in enumerate(spans):
        if (lacking := maximum(span - x.shape[axis], 0)) != 0:
            shape = (*x.shape[:axis], lacking, *x.shape[axis + 1 :])
            x = prims.concatenate([x, prims.full(shape, 0, x.dtype)], axis)
    return x


def _update_slice(
    x: Array, update: Array, *traced: Array, strides: Strides, **params: object
) -> Array:
    roomy = _with_room(x, _spans(update.shape, strides))
    updated = _STATIC["update_slice"](roomy, update, *traced, strides=strides, **params)
    return prims.slice(updated, [0] * x.ndim, x.shape)


def _slice(x: Array, *traced: Array, starts: Starts, sizes: Shape, strides: Strides) -> Array:
    if not _is_symbolic(*x.shape, *starts, *sizes):
        return _STATIC["slice"](x, *traced, starts=starts, sizes=sizes, strides=strides)
    spans = _spans(sizes, strides)
    x = _with_room(x, spans)
    remaining, zeros = iter(traced), _vector([0] * x.ndim)
    wanted = _vector([next(remaining) if start is None else start for start in starts])
    limits = _vector(list(map(last_start, x.shape, sizes, strides)))
    corner = prims.maximum(prims.minimum(wanted, limits), zeros)
    # A start that is not known until the module runs is allowed only with strides of 1.
    steps = (1,) * x.ndim if traced else strides
    operands = [x, corner, corner + prims.maximum(_vector(spans), zeros), _vector(steps)]
    if steps == strides:
        return operation("real_dynamic_slice", operands, ShapedArray(sizes, x.dtype))
    block = operation("real_dynamic_slice", operands, ShapedArray(spans, x.dtype))
    return _slice(block, starts=(0,) * x.ndim, sizes=sizes, strides=strides)


def _gather(x: Array, *indices: Array) -> Array:
    """Rows of a symbolic size are read element by element, since their size is an attribute."""
    rest = x.shape[len(indices) :]
    if not _is_symbolic(*rest):
        return _STATIC["gather"](_with_room(x, [1] * len(indices)), *indices)
    rank, shape = indices[0].ndim, indices[0].shape + rest
    given = [prims.broadcast_in_dim(index, shape, range(rank)) for index in indices]
    return prims.gather(x, [*given, *(prims.iota(shape, axis) for axis in range(rank, len(shape)))])


def _running(
    name: str, combine: prims.Elementwise, x: Array, *, axis: int, reverse: bool = False
) -> Array:
    if not _is_symbolic(x.shape[axis]):
        return _STATIC[name](x, axis=axis, reverse=reverse)
    rows = x.swapaxes(0, axis)
    start = prims.full(rows.shape[1:], prims.identity(combine.name, x.dtype), x.dtype)
    _, totals = loops.scan(lambda a, b: (combine(a, b),) * 2, start, rows, reverse=reverse)
    return totals.swapaxes(0, axis)


_RUNNING = {
    "cumsum": prims.add,
    "cumprod": prims.mul,
    "cummax": prims.maximum,
    "cummin": prims.minimum,
}


class _AnySizes(Emitter):
    table: ClassVar[dict[str, Callable[..., Any]]] = _STATIC | {
        "dimension": lambda *, size: _value(size),
        "iota": _iota,
        "broadcast_in_dim": _broadcast,
        "reshape": _reshape,
        "slice": _slice,
        "update_slice": _update_slice,
        "gather": _gather,
        **{name: functools.partial(_running, name, rule) for name, rule in _RUNNING.items()},
    }

    def __init__(self) -> None:
        super().__init__(None)
        self.conditions: dict[Factor, None] = {}
