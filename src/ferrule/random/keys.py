"""Keys, and the random bits that they stand for.

A key is two 32-bit words. Element `i` of a draw is the Threefry cipher of the counter `i` under
that key.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Shape
from ferrule.core.source import located
from ferrule.numpy.arguments import ShapeLike, as_shape
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.promotion import FLOAT64
from ferrule.random.arguments import dtype_of_kind

UINT32, UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)

# The first counter of each use of a key. They lie far apart, so that no two uses share a value.
_FIRST_DRAW, SECOND_DRAW, _SPLIT, _FOLD_IN = (n << 62 for n in range(4))


def _packed(key: ArrayLike) -> Array:
    """The two words of `key` as one uint64."""
    key = to_array(key)
    if key.shape != (2,) or key.dtype != UINT32:
        raise TypeError(
            located(
                f"a random key is a uint32[2], but this is {key.type}. Make one with "
                "random.key(seed); for several keys, pick one or use vmap."
            )
        )
    words = prims.convert(key, UINT64)
    return (words[0] << 32) | words[1]


def _unpacked(keys: Array) -> Array:
    return prims.convert(xp.stack([keys >> 32, keys], axis=-1), UINT32)


def draw(key: ArrayLike, shape: Shape, first_counter: int = _FIRST_DRAW) -> Array:
    """64 random bits for each element."""
    counters = prims.convert(prims.iota((dims.product(shape),)), UINT64)
    if first_counter:
        counters = counters + first_counter
    return prims.threefry(_packed(key), prims.reshape(counters, shape))


def _as_word(name: str, value: ArrayLike) -> Array:
    """An integer scalar as a uint64; a negative one wraps around."""
    if isinstance(value, int):
        return cast(value + 2**64 if -(2**63) <= value < 0 else value, UINT64)
    x = to_array(value)
    if x.shape or x.dtype.kind not in "iu":
        raise TypeError(
            located(f"{name} takes one integer, not {x.type}. Use int(), or vmap for several.")
        )
    return prims.convert(x, UINT64)


def key(seed: ArrayLike) -> Array:
    """The key for an integer `seed` of up to 64 bits.

    >>> from ferrule import random
    >>> first, second = random.split(random.key(0))
    >>> random.normal(first, (2, 3)).shape, random.uniform(second).shape
    ((2, 3), ())
    """
    return _unpacked(_as_word("key", seed))


def PRNGKey(seed: ArrayLike) -> Array:
    """The same as `key`."""
    return key(seed)


def split(key: ArrayLike, num: ShapeLike = 2) -> Array:
    """`num` new keys, or an array of them of that shape."""
    return _unpacked(draw(key, as_shape(num), _SPLIT))


def fold_in(key: ArrayLike, data: ArrayLike) -> Array:
    """A new key for each value of the integer `data`, such as the number of a step."""
    return _unpacked(prims.threefry(draw(key, (), _FOLD_IN), _as_word("fold_in", data)))


def bits(key: ArrayLike, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Array:
    """Unsigned integers whose bits are all random; uint64 by default."""
    dtype = dtype_of_kind("bits", dtype, UINT64, "u")
    return prims.convert(draw(key, as_shape(shape)), dtype)


def to_unit(words: Array, dtype: np.dtype[Any]) -> Array:
    """Floats in [0, 1): the top bits of `words` as the fraction of a float in [1, 2), less 1."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    fraction = prims.convert(words >> (64 - np.finfo(dtype).nmant), unsigned)
    return prims.bitcast(fraction | int(np.ones((), dtype).view(unsigned)), dtype) - 1


def open_unit(key: ArrayLike, shape: Shape, first_counter: int = _FIRST_DRAW) -> Array:
    """Float64s strictly between 0 and 1, spread evenly about 1/2, whose logarithms are finite."""
    return to_unit(draw(key, shape, first_counter), FLOAT64) + 2.0**-53


def key_data(keys: ArrayLike) -> Array:
    """The words of a key or an array of keys. A key is its words, so nothing changes."""
    keys = to_array(keys)
    if keys.shape[-1:] != (2,) or keys.dtype != UINT32:
        raise TypeError(located(f"keys are uint32[..., 2], not {keys.type}. Use random.key(seed)."))
    return keys


def wrap_key_data(key_bits_array: ArrayLike) -> Array:
    """The keys with these words: the inverse of `key_data`."""
    return key_data(key_bits_array)
