"""Preparing the arguments of a routine, and the launch shape of its CUDA kernels."""

from __future__ import annotations

import numpy as np

from ferrule import Array
from ferrule import numpy as xp
from ferrule.errors import ShapeError, located
from ferrule.extend import Size
from ferrule.typing import ArrayLike

_THREADS = 128


def in_one_precision(routine: str, **arguments: ArrayLike) -> list[Array]:
    """The arguments in the dtype of the floating arrays among them, which must agree.

    Single numbers, lists, integers and booleans have no say in it.
    """
    arrays = {name: xp.asarray(x) for name, x in arguments.items()}
    dtypes = {
        name: x.dtype
        for name, x in arrays.items()
        if x.dtype.kind == "c"
        or (x.dtype.kind == "f" and x.ndim and not isinstance(arguments[name], (list, tuple)))
    }
    if set(map(str, dtypes.values())) not in (set(), {"float32"}, {"float64"}):
        found = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise TypeError(
            located(
                f"{routine} needs arrays that are all float32 or all float64, but {found}. "
                "Convert them with astype()."
            )
        )
    dtype = next(iter(dtypes.values()), np.float64)
    return [x.astype(dtype) for x in arrays.values()]


def broadcast(routine: str, name: str, x: Array, shape: tuple[Size, ...], each: str) -> Array:
    """`x`, which has a value for `each` of an array of `shape`, in that shape."""
    try:
        return xp.broadcast_to(x, shape)
    except ValueError:
        raise ShapeError(
            located(
                f"{routine} needs one {name} for each {each}, but its shape {x.shape} does not "
                f"broadcast to {shape}. Give it that shape, or sizes of 1 where it does not vary."
            )
        ) from None


def threads(count: int) -> tuple[int, int]:
    """The grid and the block that give a CUDA kernel at least `count` threads."""
    return -(-count // _THREADS), _THREADS
