"""Checking what a solver is given, and making arrays of it."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.errors import ShapeError, located, require
from ferrule.extend import Size
from ferrule.tree_util import register_dataclass
from ferrule.typing import ArrayLike

# SciPy's names for its ways to approximate a derivative. Automatic differentiation replaces each.
_DIFFERENCES = (None, False, "2-point", "3-point", "cs")


def floating(x: Any) -> Array:
    x = xp.asarray(x)
    return x.astype(x.dtype if x.dtype.kind in "fc" else float)


def real(what: str, x: Any) -> Array:
    x = floating(x)
    if x.dtype.kind == "c":
        raise TypeError(located(f"{what} is complex. Stack its real and imaginary parts."))
    return x


def vector(what: str, x: Any) -> Array:
    x = xp.atleast_1d(real(what, x))
    if x.ndim != 1 or x.shape == (0,):
        raise ShapeError(located(f"{what} has shape {x.shape}. Give a vector of numbers."))
    return x


def shaped(what: str, x: Any, shape: tuple[Size, ...], like: Array) -> Array:
    """`x` in the dtype of `like`, and in `shape`, from which it may differ by axes of length 1."""
    x = floating(x) if like.dtype.kind == "c" else real(what, x)
    if x.shape != shape and [n for n in x.shape if n != 1] != [n for n in shape if n != 1]:
        raise ShapeError(located(f"{what} has shape {x.shape}, but must have shape {shape}."))
    return x.reshape(shape).astype(like.dtype)


def setting(what: str, value: ArrayLike) -> Array:
    """A tolerance or a limit: one number from 0 up, which may be traced."""
    number = shaped(what, value, (), xp.zeros(()))
    return lax.stop_gradient(require(number, number >= 0, f"{what} must be a number from 0 up."))


def is_given(jac: object, solver: str) -> TypeGuard[Callable[..., Any]]:
    """Whether `jac` is a function, and not one of the requests to work the derivative out."""
    if not callable(jac) and not (isinstance(jac, (str, bool, type(None))) and jac in _DIFFERENCES):
        raise ValueError(located(f"jac of {solver} cannot be {jac!r}. Give a function, or none."))
    return callable(jac)


def method_among(solver: str, method: object, names: Collection[str]) -> str:
    for name in names:
        if isinstance(method, str) and name.lower() == method.lower():
            return name
    raise NotImplementedError(
        located(f"{solver} does not have the method {method!r}. Use one of {', '.join(names)}.")
    )


def with_defaults(
    solver: str, options: Mapping[str, Any] | None, **defaults: Any
) -> dict[str, Any]:
    """`options` over `defaults`, which name all that there are. None stands for the default."""
    given = {name: value for name, value in (options or {}).items() if value is not None}
    for name, value in given.items():
        if name not in defaults and not (name == "disp" and not value):
            raise NotImplementedError(
                located(f"{solver} does not have the option {name}. It has {', '.join(defaults)}.")
            )
    return {name: given.get(name, default) for name, default in defaults.items()}


def refuse(solver: str, **options: object) -> None:
    """Raise if any of these options of SciPy's, which `solver` lacks, is set."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, (int, tuple, list, dict)) and not value):
            raise NotImplementedError(
                located(f"{solver} does not have the option {name}. Leave it out.")
            )


@register_dataclass
@dataclasses.dataclass
class Bounds:
    """SciPy's lower and upper bounds, as a tree whose values may be traced.

    The solvers keep within them whatever `keep_feasible` says.
    """

    lb: ArrayLike | Sequence[ArrayLike] = -math.inf
    ub: ArrayLike | Sequence[ArrayLike] = math.inf
    keep_feasible: ArrayLike = False


class Box(NamedTuple):
    """Bounds on each element."""

    lower: Array
    upper: Array

    @classmethod
    def of_pair(cls, solver: str, bounds: Any, x: Array) -> Box | None:
        """From SciPy's `Bounds`, or the lower and the upper ones. None if they bound nothing."""
        pair = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else tuple(bounds)
        if len(pair) != 2:
            raise ValueError(located(f"bounds of {solver} must be a pair. Give (lower, upper)."))
        if all(isinstance(bound, float) for bound in pair) and pair == (-math.inf, math.inf):
            return None

        def side(bound: Any) -> Array:
            bound = real(f"a bound of {solver}", bound).astype(x.dtype)
            if bound.shape not in ((), (1,), x.shape):
                raise ShapeError(
                    located(f"{solver} has {x.size} unknowns, but bounds of shape {bound.shape}.")
                )
            return xp.broadcast_to(bound, x.shape)

        return cls(*map(side, pair))

    def clip(self, x: Array) -> Array:
        return xp.clip(x, self.lower, self.upper)

    def pinned(self, sides: Array, x: Array) -> Array:
        """`x`, with the lower bound where `sides` is negative, and the upper where positive."""
        return xp.where(sides < 0, self.lower, xp.where(sides > 0, self.upper, x))


def epsilon(x: Array) -> float:
    return float(xp.finfo(x.dtype).eps)


def length(x: Array) -> Array:
    """The Euclidean norm, with no square that overflows or underflows."""
    unit = xp.max(abs(x), initial=float(xp.finfo(x.dtype).tiny))
    return unit * xp.sqrt(xp.sum((x / unit) ** 2))


def all_finite(*arrays: Array) -> Array:
    return functools.reduce(operator.and_, [xp.all(xp.isfinite(x)) for x in arrays])
