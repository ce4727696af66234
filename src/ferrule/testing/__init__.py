"""Checkers that find the wrong rule of a primitive, or a wrong derivative of any function."""

from ferrule.testing.gradients import check_grads
from ferrule.testing.primitives import check_primitive

__all__ = ["check_grads", "check_primitive"]
