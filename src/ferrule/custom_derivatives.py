"""Custom derivatives under JAX's name for this module, and the types of `symbolic_zeros`."""

from ferrule.transforms.custom.functions import (
    CustomVJPPrimal,
    SymbolicZero,
    custom_jvp,
    custom_vjp,
)

__all__ = ["CustomVJPPrimal", "SymbolicZero", "custom_jvp", "custom_vjp"]
