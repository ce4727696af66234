"""SciPy's interpolants, made beforehand, as ones that take traced points."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import ferrule.numpy as xp
from ferrule.errors import located
from ferrule.scipy.interpolate.grids import RegularGridInterpolator
from ferrule.scipy.interpolate.piecewise import PPoly, extrapolation
from ferrule.scipy.interpolate.tables import interp1d

SCIPY_CLASSES = ("PPoly", "BSpline", "UnivariateSpline", "interp1d", "RegularGridInterpolator")


def from_scipy(interpolant: Any) -> PPoly | interp1d | RegularGridInterpolator:
    """The interpolant with the values of one of SciPy's, which does not take traced points.

    That may be a `PPoly` (as `CubicSpline`, `PchipInterpolator` and `Akima1DInterpolator` are), a
    `BSpline`, a `UnivariateSpline`, an `interp1d` or a `RegularGridInterpolator`.
    """
    from scipy import interpolate

    f = interpolant
    if isinstance(f, interpolate.PPoly):
        if f.x[0] > f.x[-1]:
            raise NotImplementedError(located("this PPoly's breakpoints fall. Make them rise."))
        return _piecewise(f.c, f.x, f.extrapolate, f.axis)
    if isinstance(f, interpolate.BSpline):
        return _from_b_spline(f)
    if isinstance(f, interpolate.RegularGridInterpolator):
        return RegularGridInterpolator(f.grid, f.values, f.method, f.bounds_error, f.fill_value)
    # These two have no public attribute for their kind.
    if isinstance(f, interpolate.UnivariateSpline):
        spline = _from_b_spline(interpolate.BSpline(*f._eval_args))
        if not f.ext:
            return spline
        # Outside its knots, `ext` 1 gives zeros, 2 raises, and 3 gives the value at the nearer end.
        values = spline(ends := spline.x[np.array([0, -1])])
        fill = tuple(values) if f.ext == 3 else 0.0
        table = interp1d(ends, values, bounds_error=f.ext == 2, fill_value=fill)
        table._spline = spline
        return table
    if isinstance(f, interpolate.interp1d):
        kind = f._kind
        if kind == "spline":  # a placeholder, since the converted spline replaces its pieces
            kind = "linear" if f._spline.k else "zero"
        table = interp1d(f.x, f.y, kind, f.axis, False, f.bounds_error, f.fill_value, True)
        if f._kind == "spline" and f._spline.k:
            table._spline = _from_b_spline(f._spline, np.delete(f.y.shape, f.axis))
            if np.isnan(f.y).any():  # SciPy then fits ones, and gives NaN everywhere
                table._spline.c = table._spline.c * np.nan
        return table
    raise TypeError(
        located(
            f"from_scipy cannot convert a {type(f).__name__}. It takes these of scipy.interpolate, "
            f"and their subclasses: {', '.join(SCIPY_CLASSES)}."
        )
    )


def _piecewise(c: np.ndarray, x: np.ndarray, extrapolate: object, axis: int) -> PPoly:
    how = extrapolation(extrapolate, True)
    return PPoly._of(c=xp.asarray(c), x=xp.asarray(x), extrapolate=how, axis=axis)


def _from_b_spline(spline: Any, shape: np.ndarray | None = None) -> PPoly:
    """Each piece as its Taylor series from the left end. `shape` is that of one value."""
    x = np.unique(spline.t[spline.k : len(spline.t) - spline.k])
    powers = range(spline.k, -1, -1)
    c = np.stack(
        [np.moveaxis(spline(x[:-1], n), spline.axis, 0) / math.factorial(n) for n in powers]
    )
    c = c if shape is None else c.reshape(*c.shape[:2], *shape)
    return _piecewise(c, x, spline.extrapolate, spline.axis)
