"""Integrals of samples, and of ordinary differential equations."""

from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.scipy.integrate.ivp import solve_ivp
from ferrule.scipy.integrate.ode import odeint
from ferrule.typing import ArrayLike

__all__ = ["odeint", "solve_ivp", "trapezoid"]


def trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1
) -> Array:
    """The integral along `axis` of straight lines between the points."""
    return xp.trapezoid(y, x, dx, axis)
