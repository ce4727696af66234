"""JAX's types and constants as Ferrule's.

A Threefry key is one uint64, with its first word in the high half. So an array of keys has its own
shape, and whatever moves elements needs no rule for keys.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np

from ferrule import Array, ShapedArray, lax
from ferrule import numpy as xp

Aval: TypeAlias = jax.core.ShapedArray
Shape: TypeAlias = Sequence[int]
Rule: TypeAlias = Callable[..., Array | Sequence[Array]]
# A jaxpr among an equation's parameters reaches its rule as a function of Ferrule's arrays.
Region: TypeAlias = Callable[..., list[Array]]

WORD, KEY = np.dtype(np.uint32), np.dtype(np.uint64)


class UntranslatableError(NotImplementedError):
    """Says what in a jaxpr Ferrule cannot run."""


def is_key(aval: Aval) -> bool:
    return not isinstance(aval.dtype, np.dtype)


def dtype_of(dtype: np.dtype) -> np.dtype:
    if not isinstance(dtype, np.dtype):
        if str(dtype) == "key<fry>":
            return KEY
    elif dtype.kind in "biufc" and dtype.isbuiltin == 1:
        return dtype
    elif dtype == jax.dtypes.float0:  # the tangent of an integer, which XLA holds as a boolean
        return np.dtype(bool)
    raise UntranslatableError(f"Ferrule has no dtype {dtype}")


def type_of(aval: Aval) -> ShapedArray:
    if not isinstance(aval, jax.core.ShapedArray):
        raise UntranslatableError(f"Ferrule has no values of the type {aval}")
    if not all(isinstance(size, (int, np.integer)) for size in aval.shape):
        raise UntranslatableError(f"the shape {aval.shape} is symbolic")
    return ShapedArray(aval.shape, dtype_of(aval.dtype))


def stored_type(aval: Aval) -> ShapedArray:
    """As XLA holds it, which for a key is as two words."""
    type = type_of(aval)
    return ShapedArray((*type.shape, 2), WORD) if is_key(aval) else type


def constant(value: object, aval: Aval) -> Array:
    dtype = dtype_of(aval.dtype)
    if isinstance(value, jax.core.Tracer):
        raise UntranslatableError("it closes over a value that JAX is tracing")
    if is_key(aval):
        with jax.core.eval_context():
            return packed(xp.asarray(np.asarray(jax.random.key_data(value))))
    if aval.dtype == jax.dtypes.float0:
        return xp.zeros(aval.shape, dtype)
    return xp.asarray(np.asarray(value).astype(dtype, copy=False))


def joined(high: Array, low: Array) -> Array:
    return (high.astype(KEY) << 32) | low.astype(KEY)


def halves(x: Array) -> list[Array]:
    return [(x >> 32).astype(WORD), x.astype(WORD)]


def packed(words: Array) -> Array:
    return joined(*xp.unstack(words, axis=-1))


def unpacked(keys: Array) -> Array:
    return xp.stack(halves(keys), axis=-1)


def unsigned(x: Array) -> Array:
    """The bits of `x`, as an unsigned integer of its width."""
    return lax.bitcast_convert_type(x, f"u{x.dtype.itemsize}")
