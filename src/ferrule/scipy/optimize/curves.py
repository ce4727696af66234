"""`curve_fit`: a least-squares fit of a model to data, with the covariance of its parameters."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.errors import ShapeError, located, require
from ferrule.extend import jit_solver
from ferrule.scipy.linalg import solve_triangular
from ferrule.scipy.optimize.fitting import least_squares
from ferrule.scipy.optimize.functions import UserFunction
from ferrule.scipy.optimize.operands import Box, epsilon, is_given, real, shaped, vector
from ferrule.typing import ArrayLike


def curve_fit(
    f: Callable[..., Any],
    xdata: Any,
    ydata: ArrayLike,
    p0: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    absolute_sigma: bool = False,
    check_finite: bool | None = None,
    bounds: Any = (-math.inf, math.inf),
    method: str | None = None,
    jac: Callable[..., Any] | str | None = None,
    *,
    full_output: bool = False,
    nan_policy: str | None = None,
    throw: bool = True,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """The parameters `p` for which `f(xdata, *p)` is closest to `ydata`, and their covariance.

    `sigma` has the deviation of each datum, or their covariance. Further keywords go to
    `least_squares`. A failure raises; or with `throw=False`, gives NaN.
    """
    function = UserFunction("curve_fit", f)
    if nan_policy not in (None, "raise", "omit"):
        raise ValueError(located(f'nan_policy cannot be {nan_policy!r}. Give "raise" or "omit".'))
    if "args" in kwargs:
        raise ValueError(located("curve_fit takes no args. Let f close over them."))
    y = vector("ydata of curve_fit", ydata)
    is_array = isinstance(xdata, (list, tuple, np.ndarray, Array)) or hasattr(xdata, "__array__")
    x = real("xdata of curve_fit", xdata) if is_array else xdata
    p = xp.ones(_count_parameters(f)) if p0 is None else vector("p0 of curve_fit", p0)
    box = Box.of_pair("curve_fit", bounds, p)
    if p0 is None and box is not None:
        low, high = box
        p = xp.where(xp.isfinite(low), low + 1, xp.where(xp.isfinite(high), high - 1, p))
        p = xp.where(xp.isfinite(high - low), (low + high) / 2, p)

    kept = xp.ones(y.shape, bool)
    if nan_policy == "omit":
        kept = ~xp.isnan(y)
        if is_array and x.shape[-1:] == y.shape:
            kept &= ~xp.isnan(x).reshape(-1, y.size).any(0)
            x = xp.where(kept, x, x[..., xp.argmax(kept), None])
    whiten = _whitening(sigma, kept)

    def residuals(p: Array) -> Array:
        model = real("the result of curve_fit's f", function(x, *p))
        model = xp.broadcast_to(model, y.shape) if model.ndim == 0 else model
        return whiten((shaped("the result of curve_fit's f", model, y.shape, p) - y)[:, None])[:, 0]

    def whitened(jac: UserFunction, p: Array) -> Array:
        return whiten(shaped("the result of curve_fit's jac", jac(x, *p), (y.size, p.size), p))

    method = method or ("lm" if box is None else "trf")
    if "maxfev" in kwargs:
        kwargs["max_nfev"] = kwargs.pop("maxfev") or None
    if method == "lm":
        kwargs = {"ftol": 1.49012e-8, "xtol": 1.49012e-8, "gtol": 0.0} | kwargs
    given = None
    if is_given(jac, "curve_fit"):
        given = partial(whitened, UserFunction("curve_fit", jac))
    fit = least_squares(residuals, p, given, bounds, method, throw=throw, **kwargs)
    covariance = _covariance(fit.jac, fit.cost, xp.sum(kept), is_absolute=bool(absolute_sigma))
    if not full_output:
        return fit.x, covariance
    return fit.x, covariance, {"nfev": fit.nfev, "fvec": fit.fun}, fit.text_or_none(), fit.status


def _count_parameters(f: Callable[..., Any]) -> int:
    parameters = inspect.signature(f).parameters.values()
    count = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) - 1
    if count < 1:
        raise ValueError(located("curve_fit cannot tell how many parameters f has. Give p0."))
    return count


def _whitening(sigma: ArrayLike | None, kept: Array) -> Callable[[Array], Array]:
    """Makes the errors in the rows of a matrix independent, of variance 1, and 0 if omitted."""
    if sigma is None:
        return lambda rows: xp.where(kept[:, None], rows, 0)
    spread, n = real("sigma of curve_fit", sigma), kept.size
    if spread.shape in ((), (1,), (n,)):
        spread = xp.where(kept, spread, 1)
        return lambda rows: xp.where(kept[:, None], rows, 0) / spread[:, None]
    if spread.shape != (n, n):
        raise ShapeError(located(f"sigma has shape {spread.shape}. Give ({n},) or ({n}, {n})."))
    factor = xp.linalg.cholesky(xp.where(kept & kept[:, None], spread, xp.eye(n)))
    factor = require(factor, xp.isfinite(factor), "sigma of curve_fit must be positive definite.")
    return lambda rows: solve_triangular(factor, xp.where(kept[:, None], rows, 0), lower=True)


@jit_solver
def _covariance(jac: Array, cost: Array, count: Array, *, is_absolute: bool) -> Array:
    """The inverse of `jac.T @ jac`, by the variance of the data. Infinite if that is unknown."""
    m, n = jac.shape
    units = lax.stop_gradient(xp.max(abs(jac), 0))
    units = xp.where(units > 0, units, 1)
    r = xp.linalg.qr(xp.pad(jac / units, ((0, n), (0, 0))), mode="r")  # square, even if m < n
    pivots = abs(xp.diagonal(r))
    is_unknown = pivots.min() <= epsilon(jac) * (m + n) * pivots.max()
    root = solve_triangular(r, xp.eye(n, dtype=jac.dtype)) / units[:, None]
    covariance = root @ root.T
    if not is_absolute:
        covariance *= 2 * cost / (count - n).astype(jac.dtype)
        is_unknown |= (count <= n) & ~xp.isnan(cost)
    return xp.where(is_unknown, math.inf, covariance)
