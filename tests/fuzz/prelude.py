"""What a random program may use besides Ferrule. Most of it keeps values moderate."""

import numpy as np

import ferrule
import ferrule.numpy as xp
from ferrule import lax, nn, random
from ferrule.scipy import linalg, special

__all__ = [
    "adjoint",
    "average",
    "definite",
    "ferrule",
    "halve",
    "lax",
    "linalg",
    "nn",
    "np",
    "on_host",
    "ramp",
    "random",
    "soft",
    "special",
    "unit",
    "unknown",
    "xp",
]


def unit(x):
    """Smooth, and below 0.41 in magnitude."""
    return x / (1.5 + x * xp.conj(x)) if x.dtype.kind in "fc" else x


def average(x, axis, keepdims=False):
    """Keeps the dtype, and takes an empty axis."""
    if x.dtype.kind == "b":
        return x.any(axis, keepdims=keepdims)
    if x.dtype.kind in "iu":
        return x.sum(axis, dtype=x.dtype, keepdims=keepdims)
    share = (1 / xp.maximum(x.shape[axis], 1)).astype(x.dtype)
    return (x * share).sum(axis, keepdims=keepdims)


def ramp(x):
    """Small integers in the shape of `x`."""
    is_fixed = all(isinstance(size, int) for size in x.shape)
    return xp.asarray((np if is_fixed else xp).arange(x.size).reshape(x.shape) * 7 % 11)


def unknown(seed, shape, x):
    """Integers from 0 to 999 that the compiler cannot know, and that differ between examples."""
    return np.random.default_rng(seed).integers(0, 990, shape) + xp.sum(x.real > 0.3137) % 10


def adjoint(x):
    return xp.conj(x.mT)


def definite(x):
    """A positive definite matrix for each one of `x`, with eigenvalues well apart."""
    rows, columns = x.shape[-2:]
    return unit(x) @ adjoint(unit(x)) / (columns + 1) + np.diag(1 + np.arange(rows, dtype=x.dtype))


@ferrule.custom_jvp
def soft(x):
    return xp.tanh(x)


soft.defjvp(lambda primals, tangents: (soft(*primals), tangents[0] / (1 + primals[0] ** 2)))


@ferrule.custom_vjp
def halve(x):
    return x / 2


halve.defvjp(lambda x: (x / 2, x), lambda x, cotangent: (cotangent * unit(x),))


@ferrule.primitive("()->()", vectorized=True)
def on_host(x):
    return np.sin(x)


on_host.def_jvp(lambda primals, tangents: (on_host(*primals), tangents[0] * xp.cos(*primals)))
