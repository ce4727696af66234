"""Splines and grids, differentiable by their data, their knots and the points asked for.

Each interpolant is a tree of arrays. SciPy's own interpolants do not take traced points, but
`from_scipy(interpolant)` gives the one here that has the same values. `SCIPY_CLASSES` in
`conversion.py` names the classes of `scipy.interpolate` that it takes, with their subclasses.
"""

from ferrule.scipy.interpolate.conversion import from_scipy
from ferrule.scipy.interpolate.grids import RegularGridInterpolator
from ferrule.scipy.interpolate.piecewise import PPoly
from ferrule.scipy.interpolate.splines import CubicHermiteSpline, CubicSpline, PchipInterpolator
from ferrule.scipy.interpolate.tables import interp1d

__all__ = [
    "CubicHermiteSpline",
    "CubicSpline",
    "PPoly",
    "PchipInterpolator",
    "RegularGridInterpolator",
    "from_scipy",
    "interp1d",
]
