"""Jacobians, and the linear systems that they make."""

from __future__ import annotations

import ferrule
from ferrule import Array
from ferrule import numpy as xp
from ferrule.scipy.optimize.implicit import Function
from ferrule.scipy.sparse.linalg import cg

# Up to this many unknowns, a dense factorisation beats one that calls back into SciPy.
MOST_DENSE = 200


def is_large(x: Array) -> bool:
    return isinstance(x.size, int) and x.size > MOST_DENSE


def finite_part(x: Array) -> Array:
    """An infinite slope, as of `sqrt` at 0, is taken as 0, so that a step can leave that point."""
    return xp.where(xp.isfinite(x), x, 0)


def by_jacobian(f: Function, x: Array, b: Array) -> Array:
    """The `Invert` for any square system."""
    return xp.linalg.solve(ferrule.jacfwd(f)(x), b)


def by_hessian(gradient: Function, x: Array, b: Array) -> Array:
    """The `Invert` at a minimum. A large Hessian is never formed."""
    if not is_large(x):
        return by_jacobian(gradient, x, b)
    tolerance = float(xp.finfo(x.dtype).eps) ** (2 / 3)
    return cg(ferrule.linearize(gradient, x)[1], b, tol=tolerance)[0]
