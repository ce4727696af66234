"""Custom derivatives under JAX's name for this module, and what `symbolic_zeros` needs."""

from __future__ import annotations

from typing import Any

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike, as_array
from ferrule.transforms.custom.functions import (
    CustomVJPPrimal,
    SymbolicZero,
    custom_jvp,
    custom_vjp,
)
from ferrule.tree_util import tree_map

__all__ = [
    "CustomVJPPrimal",
    "SymbolicZero",
    "custom_jvp",
    "custom_vjp",
    "custom_vjp_primal_tree_values",
    "zero_from_primal",
]


def custom_vjp_primal_tree_values(tree: object) -> Any:
    """`tree`, with each `CustomVJPPrimal` replaced by its `value`."""
    return tree_map(lambda x: x.value if isinstance(x, CustomVJPPrimal) else x, tree)


def zero_from_primal(val: object, symbolic_zeros: bool = False) -> Any:
    """A zero tangent for each array in the tree `val`, for a rule to return."""

    def zero(leaf: ArrayLike) -> Array | SymbolicZero:
        x = as_array(leaf)
        return SymbolicZero(x.shape, x.dtype) if symbolic_zeros else prims.zeros_like(x)

    return tree_map(zero, val)
