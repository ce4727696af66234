"""Ferrule's counterpart of a SciPy function or object: by its name, or through an adapter.

An adapter is for a name that `ferrule.scipy` lacks, or has with JAX's meaning.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ferrule import Array
from ferrule import numpy as xp
from ferrule.errors import located
from ferrule.extend import load_module
from ferrule.frontends.python import filters
from ferrule.frontends.python.matrices import as_matrix
from ferrule.frontends.python.state import Lost, refusal

_ADAPTERS: dict[str, Callable[..., Any]] = {}


def counterpart(function: Any, module: str) -> Any:
    """For a function, a class, a method or a callable object. None if there is none."""
    name, owner = getattr(function, "__name__", None), getattr(function, "__self__", None)
    if name is None:
        if isinstance(ours := _object(function), ModuleType):  # to call a distribution freezes it
            return lambda *args, **kwargs: _Frozen(ours, args, kwargs)
        return ours
    if type(owner).__name__ == "SuperLU" and name == "solve":
        return functools.partial(_solve_factored, owner)
    if owner is not None and not isinstance(owner, ModuleType):
        if name == "dot" and _is_sparse(owner):
            return lambda x: owner @ x if x.shape else owner * x
        return getattr(_object(owner), name, None)
    # A decorator may have wrapped it in another module than the one that exports it.
    paths = [str(getattr(function, "__module__", module)), module, "scipy.special"]
    for path in (each.split(".") for each in paths):
        for public in (".".join(path[:depth]) for depth in (3, 2)):
            if getattr(sys.modules.get(public), name, None) is function:
                with contextlib.suppress(ImportError, AttributeError):
                    full = f"{public}.{name}".removeprefix("scipy.")
                    return _ADAPTERS.get(full) or _ours(full)
    return None


def _ours(name: str) -> Any:
    module, _, name = name.rpartition(".")
    return getattr(load_module(f"ferrule.{'numpy' if module == 'fft' else 'scipy'}.{module}"), name)


def _is_sparse(value: object) -> bool:
    return type(value).__module__.startswith("scipy.sparse") and hasattr(value, "tocsr")


def _object(value: Any) -> Any:
    """For a distribution, an interpolant or a sparse array."""
    if (frozen := getattr(value, "dist", None)) is not None:
        return (ours := _object(frozen)) and _Frozen(ours, value.args, value.kwds)
    package = type(value).__module__.split(".")[:2]
    if package == ["scipy", "stats"]:
        name = getattr(value, "name", type(value).__name__.removesuffix("_gen"))
        return getattr(load_module("ferrule.scipy.stats"), name, None)
    return _ours("interpolate.from_scipy")(value) if package == ["scipy", "interpolate"] else None


class _Frozen:
    """A distribution with its parameters."""

    def __init__(self, ours: object, args: Sequence[object], kwargs: dict[str, object]) -> None:
        self._ours, self._args, self._kwargs = ours, args, kwargs

    def __getattr__(self, name: str) -> object:
        method = getattr(self._ours, name)
        return lambda *x: method(*x, *self._args, **self._kwargs)


def _solve_factored(lu: Any, b: Array) -> Array:
    matrix = (lu.L @ lu.U).tocsr()[lu.perm_r][:, lu.perm_c]
    return _ours("sparse.linalg.spsolve")(matrix, b)


def _adapts(*names: str) -> Callable[[Callable[..., Any]], None]:
    """The adapter gets the name, and then the arguments."""
    return lambda f: _ADAPTERS.update((name, functools.partial(f, name)) for name in names)


_adapts(*(f"ndimage.{name}" for name in filters.IMAGE_FILTERS))(filters.image_filter)
_adapts("signal.lfilter")(filters.lfilter)


@_adapts("integrate.odeint")
def _odeint(
    name: str, func: Any, y0: Any, t: Any, args: Any = (), *, tfirst: bool = False, **options: Any
) -> Array:
    def field(y: Array, time: Array) -> Array:
        rates = func(time, y, *args) if tfirst else func(y, time, *args)
        return xp.asarray(rates, float).reshape(y.shape)

    options = {option: x for option, x in options.items() if isinstance(x, Array) or x}
    return _ours(name)(field, xp.atleast_1d(xp.asarray(y0, float)), xp.asarray(t, float), **options)


_METRICS: dict[str, Callable[[Array], Array]] = {
    "sqeuclidean": lambda d: xp.sum(d * d, -1),
    "cityblock": lambda d: xp.sum(abs(d), -1),
    "chebyshev": lambda d: xp.max(abs(d), -1),
}


def _distances(differences: Array, metric: object) -> Array:
    if metric == "euclidean":  # that of a point from itself has the derivative 0
        squares = _distances(differences, "sqeuclidean")
        return xp.where(squares == 0, 0, xp.sqrt(xp.where(squares == 0, 1, squares)))
    if metric not in _METRICS:
        raise refusal(f"the metric {metric!r} takes no traced points. Write it with NumPy.")
    return _METRICS[str(metric)](differences)


def _points(x: Any) -> Array:
    if (points := xp.asarray(x, float)).ndim != 2:
        raise ValueError(located(f"points must be the rows of a matrix, not {points.type}."))
    return points


@_adapts("spatial.distance.cdist")
def _cdist(_: str, XA: Any, XB: Any, metric: object = "euclidean") -> Array:
    if (a := _points(XA)).shape[1] != (b := _points(XB)).shape[1]:
        raise ValueError(located("the points of XA and XB must have as many coordinates."))
    return _distances(a[:, None] - b, metric)


@_adapts("spatial.distance.pdist")
def _pdist(_: str, X: Any, metric: object = "euclidean") -> Array:
    first, second = np.triu_indices(len(points := _points(X)), 1)
    return _distances(points[first] - points[second], metric)


@_adapts("spatial.distance.squareform")
def _squareform(_: str, X: Array) -> Array:
    size = round((1 + (1 + 8 * len(X)) ** 0.5) / 2)
    if X.ndim != 1 or size * (size - 1) != 2 * len(X):
        raise refusal("a traced squareform takes what pdist gives. Index with np.triu_indices.")
    upper = xp.zeros((size, size), X.dtype).at[np.triu_indices(size, 1)].set(X)
    return upper + upper.T


@_adapts("linalg.norm")
def _norm(_: str, *args: Any, check_finite: bool = True, **options: Any) -> Array:
    return xp.linalg.norm(*args, **options)


@_adapts("linalg.eigh", "linalg.eigvalsh")
def _eigh(name: str, *args: object, lower: bool = True, **options: object) -> object:
    return _ours(name)(*args, lower=lower, **options)


@_adapts("ndimage.map_coordinates")
def _map_coordinates(
    name: str, x: Any, at: Any, *, order: int = 3, mode: str = "constant", **options: object
) -> Array:
    if mode in ("constant", "wrap"):
        raise refusal(f'map_coordinates differs from SciPy\'s in mode "{mode}". Use "nearest".')
    return _ours(name)(x, at, order, mode, **options)


@_adapts(*(f"sparse.linalg.{name}" for name in ("cg", "bicgstab", "gmres")))
def _iterate(
    name: str, A: object, b: Any, *args: object, **options: object
) -> tuple[Array, object]:
    """A solve that fails raises, unless it has no tolerance."""
    is_unknown = isinstance(rtol := options.get("rtol"), (int, float)) and rtol == 0
    info = Lost("with rtol=0 the solver has no info. Test the residual.") if is_unknown else 0
    return _ours(name)(A, _as_side(b), *args, **options)[0], info


def _as_side(b: Any) -> object:
    """SciPy's sparse solvers take one column for a vector."""
    return xp.ravel(b) if xp.shape(b)[1:] == (1,) else b


@_adapts("sparse.linalg.spsolve")
def _spsolve(name: str, A: object, b: Any, **options: object) -> Array:
    if hasattr(b, "tocsr"):
        raise refusal("spsolve gives no sparse result. Pass b.toarray().")
    return _ours(name)(A, _as_side(b), **options)


@_adapts("sparse.linalg.eigsh")
def _eigsh(name: str, *args: object, **options: object) -> object:
    """Without vectors or a shift, SciPy has the values in the order of `which`."""
    result = (eigsh := _ours(name))(*args, **options)
    given = inspect.signature(eigsh).bind(*args, **options).arguments
    if isinstance(result, tuple) or given.get("sigma") is not None:
        return result
    keys = {"LM": abs(result), "SM": -abs(result), "SA": -result}
    return result[xp.argsort(keys.get(given.get("which", "LM"), result))]


@_adapts(*(f"sparse.{format}_matrix" for format in ("csr", "csc", "coo")))
def _matrix(name: str, *args: object, **options: object) -> object:
    return as_matrix(_ours(name.replace("matrix", "array"))(*args, **options))


@_adapts("sparse.diags")
def _diags(
    _: str,
    diagonals: Any,
    offsets: Any = 0,
    shape: Any = None,
    format: Any = None,
    dtype: Any = None,
) -> object:
    options = {"shape": shape, "format": format, "dtype": dtype}
    return as_matrix(_ours("sparse.diags_array")(diagonals, offsets=np.asarray(offsets), **options))


@_adapts("sparse.bmat")
def _bmat(_: str, *args: object, **options: object) -> object:
    return _ours("sparse.block_array")(*args, **options)
