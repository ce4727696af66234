"""Roots, fits and minima, which are differentiated through the equations that define them."""

from ferrule.scipy.optimize.results import OptimizeResult
from ferrule.scipy.optimize.scalar import brentq, newton

__all__ = ["OptimizeResult", "brentq", "newton"]
