"""A few layers. Each call of one makes a new `parametrized` function, with its own parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ferrule import numpy as xp
from ferrule import random
from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.nn import initializers
from ferrule.nn.parameters import parameter, parametrized, random_key
from ferrule.typing import ArrayLike


def Dense(features: int, *, name: str = "dense") -> parametrized:
    """`x @ w + b`, with `features` outputs, in the precision of `x`."""

    def dense(x: ArrayLike) -> Array:
        x = xp.asarray(x)
        if not x.shape:
            raise ValueError(
                located(f"{name} needs an axis of features, not a scalar. Use x[None].")
            )
        dtype = xp.result_type(x, 1.0)
        w = parameter("w", (x.shape[-1], features), initializers.glorot_uniform(dtype=dtype))
        b = parameter("b", (features,), functools.partial(initializers.zeros, dtype=dtype))
        return x @ w + b

    return parametrized(dense, name)


def Dropout(rate: float) -> parametrized:
    """A function `(x, training=True)` that zeroes a fraction `rate` of `x`, and keeps its mean."""
    if not 0 <= rate < 1:
        raise ValueError(located(f"the rate of Dropout is {rate}. Give one from 0 to below 1."))

    def dropout(x: ArrayLike, training: bool = True) -> Array:
        x = xp.asarray(x)
        if not training:
            return x
        return xp.where(random.bernoulli(random_key(), 1 - rate, x.shape), x / (1 - rate), 0)

    return parametrized(dropout)


def Sequential(*layers: Callable[[Any], Any], name: str = "sequential") -> parametrized:
    """Each of `layers` in turn. They may be plain functions, such as `relu`."""
    for layer in layers:
        if not callable(layer):
            raise TypeError(located(f"Sequential takes functions, one by one, not {layer!r:.60}."))

    def sequential(x: object) -> Any:
        return functools.reduce(lambda y, layer: layer(y), layers, x)

    return parametrized(sequential, name)
