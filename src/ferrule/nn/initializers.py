"""First values for parameters. Each is, or makes, a function `init(key, shape, dtype=None)`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ferrule import numpy as xp
from ferrule import random
from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.typing import ArrayLike, DTypeLike

__all__ = ["glorot_uniform", "normal", "zeros"]


def zeros(key: ArrayLike, shape: Sequence[int], dtype: DTypeLike | None = None) -> Array:
    """All zeros."""
    return xp.zeros(shape, dtype)


def normal(stddev: float = 0.01, dtype: DTypeLike | None = float) -> Callable[..., Array]:
    """Normal values with mean 0."""

    def init(key: ArrayLike, shape: Sequence[int], dtype: DTypeLike | None = dtype) -> Array:
        return stddev * random.normal(key, shape, dtype)

    return init


def glorot_uniform(*, dtype: DTypeLike | None = float) -> Callable[..., Array]:
    """Uniform values of variance `2 / (fan_in + fan_out)`, for shapes `(..., inputs, outputs)`."""

    def init(key: ArrayLike, shape: Sequence[int], dtype: DTypeLike | None = dtype) -> Array:
        if len(shape) < 2:
            raise ValueError(
                located(f"glorot_uniform needs two axes or more, not {tuple(shape)}. Use normal().")
            )
        limit = math.sqrt(6 / max(math.prod(shape[:-2]) * (shape[-2] + shape[-1]), 1))
        return random.uniform(key, shape, dtype, -limit, limit)

    return init
