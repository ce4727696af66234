"""Moving trees of values between NumPy and Ferrule, under JAX's names."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.core.array import Array, as_array, with_weak
from ferrule.core.source import located
from ferrule.tree_util import tree_map


def device_put(x: Any, device: Any = None) -> Any:
    """`x` with each leaf as an `Array`."""
    if device is not None and getattr(device, "platform", device) != "cpu":
        raise ValueError(located(f"there is no device {device!r}. Leave it out to use the CPU."))
    return tree_map(lambda leaf: with_weak(as_array(leaf), False), x)


def device_get(x: Any) -> Any:
    """`x` with each `Array` as a read-only NumPy array."""
    return tree_map(lambda leaf: np.asarray(leaf) if isinstance(leaf, Array) else leaf, x)


def block_until_ready(x: Any) -> Any:
    """Wait until every array in `x` has been computed, and return `x`."""
    tree_map(lambda leaf: leaf.block_until_ready() if isinstance(leaf, Array) else leaf, x)
    return x
