"""Random numbers as pure functions of a key, so they are the same eager, compiled and batched.

A key is two 32-bit words. Element `i` of a sample is the Threefry cipher of the counter `i` under
that key. Use a key once: `split` and `fold_in` make new ones.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ferrule import numpy as xp
from ferrule import ops
from ferrule.core import dims
from ferrule.core.array import Array, is_python_scalar
from ferrule.core.dims import Dim, Shape
from ferrule.core.source import located
from ferrule.core.types import as_dtype, real_dtype
from ferrule.numpy.arguments import as_axis, as_length, as_shape
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.promotion import FLOAT64, stretch

__all__ = [
    "PRNGKey",
    "bernoulli",
    "bits",
    "fold_in",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]

_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
_FLOAT32 = np.dtype(np.float32)
_LOW_WORD = 2**32 - 1

# The first counter of each use of a key. They lie far apart, so that no two uses share a value.
_FIRST_DRAW, _SECOND_DRAW, _SPLIT, _FOLD_IN = (n << 62 for n in range(4))


def _packed(key: Any) -> Array:
    """The two words of `key` as one uint64."""
    key = to_array(key)
    if key.shape != (2,) or key.dtype != _UINT32:
        raise TypeError(
            located(
                f"a random key is a uint32[2], but this is {key.type}. Make one with "
                "random.key(seed); for several keys, pick one or use vmap."
            )
        )
    words = ops.convert(key, _UINT64)
    return (words[0] << 32) | words[1]


def _unpacked(keys: Array) -> Array:
    return ops.convert(xp.stack([keys >> 32, keys], axis=-1), _UINT32)


def _draw(key: Any, shape: Shape, first_counter: int = _FIRST_DRAW) -> Array:
    """64 random bits for each element."""
    counters = ops.convert(ops.iota((dims.product(shape),)), _UINT64)
    if first_counter:
        counters = counters + first_counter
    return ops.threefry(_packed(key), ops.reshape(counters, shape))


def _as_word(name: str, value: Any) -> Array:
    """An integer scalar as a uint64; a negative one wraps around."""
    if isinstance(value, int):
        return cast(value + 2**64 if -(2**63) <= value < 0 else value, _UINT64)
    x = to_array(value)
    if x.shape or x.dtype.kind not in "iu":
        raise TypeError(
            located(f"{name} takes one integer, not {x.type}. Use int(), or vmap for several.")
        )
    return ops.convert(x, _UINT64)


def _dtype_of_kind(name: str, dtype: Any, default: Any, kinds: str) -> np.dtype[Any]:
    dtype = as_dtype(default if dtype is None else dtype)
    if dtype.kind not in kinds:
        raise TypeError(
            located(f"{name} cannot draw {dtype}. Ask for a dtype like {np.dtype(default)}.")
        )
    return dtype


def key(seed: Any) -> Array:
    """The key for an integer `seed` of up to 64 bits."""
    return _unpacked(_as_word("key", seed))


def PRNGKey(seed: Any) -> Array:
    """The same as `key`."""
    return key(seed)


def split(key: Any, num: Any = 2) -> Array:
    """`num` new keys, or an array of them of that shape."""
    return _unpacked(_draw(key, as_shape(num), _SPLIT))


def fold_in(key: Any, data: Any) -> Array:
    """A new key for each value of the integer `data`, such as the number of a step."""
    return _unpacked(ops.threefry(_draw(key, (), _FOLD_IN), _as_word("fold_in", data)))


def bits(key: Any, shape: Any = (), dtype: Any = None) -> Array:
    """Unsigned integers whose bits are all random; uint64 by default."""
    dtype = _dtype_of_kind("bits", dtype, _UINT64, "u")
    return ops.convert(_draw(key, as_shape(shape)), dtype)


def _unit(words: Array, dtype: np.dtype[Any]) -> Array:
    """Floats in [0, 1): the top bits of `words` as the fraction of a float in [1, 2), less 1."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    fraction = ops.convert(words >> (64 - np.finfo(dtype).nmant), unsigned)
    return ops.bitcast(fraction | int(np.ones((), dtype).view(unsigned)), dtype) - 1


def _require_ordered(name: str, ordered: bool, minval: Any, maxval: Any) -> None:
    if not ordered:
        raise ValueError(
            located(f"{name} has nothing to draw from [{minval}, {maxval}). Raise maxval.")
        )


def uniform(
    key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0.0, maxval: Any = 1.0
) -> Array:
    """Floats from `minval` up to but never reaching `maxval`; float64 by default."""
    dtype, shape = _dtype_of_kind("uniform", dtype, FLOAT64, "f"), as_shape(shape)
    unit = _unit(_draw(key, shape), dtype)
    if is_python_scalar(minval) and is_python_scalar(maxval):
        _require_ordered("uniform", not maxval < minval, minval, maxval)
        if (minval, maxval) == (0, 1):
            return unit
    low, high = cast(minval, dtype), cast(maxval, dtype)
    # Weighing the bounds cannot overflow as their difference can, but may round onto either.
    values = stretch(low, shape) * (1 - unit) + stretch(high, shape) * unit
    values = xp.where(values >= high, xp.nextafter(high, -math.inf), values)
    return xp.where(values < low, low, values)


def normal(key: Any, shape: Any = (), dtype: Any = None) -> Array:
    """Normal values of mean 0 and variance 1, real or complex; float64 by default."""
    dtype, shape = _dtype_of_kind("normal", dtype, FLOAT64, "fc"), as_shape(shape)
    # Box and Muller's transform. In single precision, one draw has bits enough for both numbers.
    words = _draw(key, shape)
    if real_dtype(dtype) == FLOAT64:
        tail = 1 - _unit(words, FLOAT64)
        turn = _unit(_draw(key, shape, _SECOND_DRAW), FLOAT64)
    else:
        tail = (ops.convert(ops.convert(words, _UINT32), _FLOAT32) + 0.5) * 2.0**-32
        turn = _unit(words, _FLOAT32)
    angle = 2 * math.pi * turn
    if dtype.kind == "c":
        radius = ops.sqrt(-ops.log(tail))
        return ops.make_complex(radius * ops.cos(angle), radius * ops.sin(angle))
    return ops.convert(ops.sqrt(-2 * ops.log(tail)) * ops.cos(angle), dtype)


def bernoulli(key: Any, p: Any = 0.5, shape: Any = None) -> Array:
    """Booleans, each true with probability `p`; of the shape of `p` by default."""
    p = cast(p, FLOAT64)
    shape = p.shape if shape is None else as_shape(shape)
    return uniform(key, shape) < stretch(p, shape)


def _high_product(a: Array, b: Array) -> Array:
    """The top half of the 128-bit product of two uint64s."""
    a_high, a_low, b_high, b_low = a >> 32, a & _LOW_WORD, b >> 32, b & _LOW_WORD
    first = a_high * b_low + ((a_low * b_low) >> 32)
    second = a_low * b_high + (first & _LOW_WORD)
    return a_high * b_high + (first >> 32) + (second >> 32)


def _integer_bound(bound: Any, less: int, dtype: np.dtype[Any]) -> Array:
    """`bound - less` in `dtype`. A Python integer must fit; an array is clipped to fit."""
    if isinstance(bound, int):
        return cast(bound - less, dtype)
    x = to_array(bound)
    if x.dtype.kind not in "iu":
        raise TypeError(located(f"randint takes integer bounds, not {x.dtype}. Use astype(int)."))
    limits = np.iinfo(dtype)
    lowered = xp.maximum(x, int(np.iinfo(x.dtype).min) + less) - less
    return cast(xp.clip(lowered, int(limits.min), int(limits.max)), dtype)


def randint(key: Any, shape: Any, minval: Any, maxval: Any, dtype: Any = None) -> Array:
    """Integers from `minval` up to but not including `maxval`; int64 by default."""
    dtype, shape = _dtype_of_kind("randint", dtype, np.int64, "iu"), as_shape(shape)
    if isinstance(minval, int) and isinstance(maxval, int):
        _require_ordered("randint", minval < maxval, minval, maxval)
    first = _integer_bound(minval, 0, dtype)
    last = xp.maximum(_integer_bound(maxval, 1, dtype), first)
    count = cast(last, _UINT64) - cast(first, _UINT64) + 1  # 0 stands for 2**64
    # `count` times a fraction of 128 bits, rounded down: no value is measurably favoured.
    high, low = _draw(key, shape), _draw(key, shape, _SECOND_DRAW)
    partial = high * stretch(count, shape)
    carry = partial + _high_product(low, count) < partial
    offset = xp.where(count == 0, high, _high_product(high, count) + carry)
    return first + cast(offset, dtype)


def permutation(key: Any, x: Any, axis: int = 0, independent: bool = False) -> Array:
    """`x` shuffled along `axis`, or `arange(x)` shuffled if it is an integer.

    With `independent`, each line along `axis` is shuffled in a way of its own.
    """
    if isinstance(x, (int, Dim)) or not (x := to_array(x)).shape:
        as_axis(axis, 1)
        return xp.argsort(_draw(key, (as_length(x, "the length of a permutation"),)))
    axis = as_axis(axis, x.ndim)
    if independent:
        return xp.take_along_axis(x, xp.argsort(_draw(key, x.shape), axis), axis)
    return xp.take(x, permutation(key, x.shape[axis]), axis)
