"""Preparing the arguments of a routine, and the batching rule that its primitives share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import Array, Primitive, vmap
from ferrule import numpy as xp
from ferrule.errors import ShapeError, located

_THREADS = 128


def in_one_precision(routine: str, **arguments: Any) -> list[Array]:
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
    if len(set(dtypes.values())) > 1 or not set(map(str, dtypes.values())) <= {
        "float32",
        "float64",
    }:
        found = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise TypeError(
            located(
                f"{routine} needs arrays that are all float32 or all float64, but {found}. "
                "Convert them with astype()."
            )
        )
    dtype = next(iter(dtypes.values()), np.float64)
    return [x.astype(dtype) for x in arrays.values()]


def broadcast(routine: str, name: str, x: Array, shape: tuple[Any, ...], each: str) -> Array:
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


def def_leading_batch(primitive: Primitive) -> None:
    """Batch a primitive that takes any leading axes, the same on every operand, by adding one."""

    @primitive.def_batching
    def rule(operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
        results = primitive(*vmap(lambda *xs: xs, tuple(axes))(*operands), **params)
        return results, [0] * len(results) if primitive.multiple_results else 0


def threads(count: int) -> tuple[int, int]:
    """The grid and the block that give a CUDA kernel at least `count` threads."""
    return -(-count // _THREADS), _THREADS
