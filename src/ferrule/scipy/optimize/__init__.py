"""Roots, fits and minima, which are differentiated through the equations that define them."""

from ferrule.scipy.optimize.curves import curve_fit
from ferrule.scipy.optimize.fitting import least_squares
from ferrule.scipy.optimize.minima import minimize
from ferrule.scipy.optimize.operands import Bounds
from ferrule.scipy.optimize.results import OptimizeResult
from ferrule.scipy.optimize.roots import fixed_point, fsolve, root
from ferrule.scipy.optimize.scalar import brentq, newton

__all__ = [
    "Bounds",
    "OptimizeResult",
    "brentq",
    "curve_fit",
    "fixed_point",
    "fsolve",
    "least_squares",
    "minimize",
    "newton",
    "root",
]
