"""From a distribution's formulas in standard form to the functions that SciPy gives it.

A subclass writes formulas for points inside the support and for valid shape parameters. This
file adds `loc` and `scale`, the values outside the support, and NaN for invalid parameters.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar

from ferrule import numpy as xp
from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.numpy.promotion import promote_inexact
from ferrule.ops.checks import require_kind

# The value of each function to the left and to the right of the support.
_OUTSIDE = {
    "logpdf": (-math.inf, -math.inf),
    "logpmf": (-math.inf, -math.inf),
    "cdf": (0, 1),
    "sf": (1, 0),
    "logcdf": (-math.inf, 0),
    "logsf": (0, -math.inf),
}


class Distribution:
    """Formulas take `(x, *shapes)`. Those that are missing are derived where they can be."""

    shapes: ClassVar[tuple[str, ...]] = ()
    discrete: ClassVar[bool] = False
    symmetric: ClassVar[bool] = False  # about 0
    lowest: ClassVar[float] = -math.inf
    highest: ClassVar[float] = math.inf

    def support(self, *shapes: Any) -> tuple[Any, Any]:
        return self.lowest, self.highest

    def valid(self, *shapes: Any) -> Any:
        return _all(shape > 0 for shape in shapes)


def _all(conditions: Any) -> Any:
    result = True
    for condition in conditions:
        result = condition if result is True else result & condition
    return result


def _formulas(distribution: Distribution) -> dict[str, Callable[..., Array]]:
    known = {
        name: getattr(distribution, name)
        for name in (*_OUTSIDE, "ppf", "isf")
        if hasattr(distribution, name)
    }

    def derive(name: str, source: str, formula: Callable[..., Array]) -> None:
        if source in known:
            known.setdefault(name, formula)

    def log_of(this: str, other: str) -> Callable[..., Array]:
        def formula(*args: Array) -> Array:
            value = known[this](*args)
            return xp.where(value < 0.5, xp.log(value), xp.log1p(-known[other](*args)))

        return formula

    derive("cdf", "logcdf", lambda *args: xp.exp(known["logcdf"](*args)))
    if distribution.symmetric:
        derive("sf", "cdf", lambda x, *shapes: known["cdf"](-x, *shapes))
        derive("logsf", "logcdf", lambda x, *shapes: known["logcdf"](-x, *shapes))
        derive("isf", "ppf", lambda *args: -known["ppf"](*args))
    derive("sf", "logsf", lambda *args: xp.exp(known["logsf"](*args)))
    derive("cdf", "logsf", lambda *args: -xp.expm1(known["logsf"](*args)))
    derive("sf", "logcdf", lambda *args: -xp.expm1(known["logcdf"](*args)))
    derive("logcdf", "cdf", log_of("cdf", "sf"))
    derive("logsf", "sf", log_of("sf", "cdf"))
    return known


def _evaluate(distribution: Distribution, name: str, formula: Any, arrays: list[Array]) -> Array:
    count = len(distribution.shapes)
    x, shapes, loc = arrays[0], arrays[1 : count + 1], arrays[count + 1]
    valid = distribution.valid(*shapes)
    if not distribution.discrete:
        scale = arrays[-1]
        valid = _all([valid, scale > 0])
    if name in ("ppf", "isf"):
        return xp.where(valid & (x >= 0) & (x <= 1), loc + scale * formula(x, *shapes), math.nan)
    x = x - loc if distribution.discrete else (x - loc) / scale
    lowest, highest = distribution.support(*shapes)
    if name == "logpdf":
        value, left, right = formula(x, *shapes) - xp.log(scale), x < lowest, x > highest
        if isinstance(highest, float) and highest == math.inf:
            right = abs(x) == math.inf
    elif name == "logpmf":
        value, left, right = formula(x, *shapes), x < lowest, x > highest
        right = right | (x > xp.floor(x)) | (x == math.inf)
    elif distribution.discrete:
        value, left, right = formula(xp.floor(x), *shapes), x < lowest, x >= highest
    else:
        value, left, right = formula(x, *shapes), x <= lowest, x >= highest
    value = xp.where(left, _OUTSIDE[name][0], xp.where(right, _OUTSIDE[name][1], value))
    return xp.where(valid, value, math.nan)


def _public_function(
    distribution: Distribution, label: str, name: str, formula: Callable[..., Array]
) -> Callable[..., Array]:
    first = "q" if name in ("ppf", "isf") else "k" if distribution.discrete else "x"
    defaults = {"loc": 0} if distribution.discrete else {"loc": 0, "scale": 1}
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    signature = inspect.Signature(
        [
            inspect.Parameter(each, kind, default=defaults.get(each, empty))
            for each in (first, *distribution.shapes, *defaults)
        ]
    )

    def function(*args: Any, **keywords: Any) -> Array:
        try:
            bound = signature.bind(*args, **keywords)
        except TypeError as error:
            raise TypeError(located(f"{error}. Call {label}.{name}{signature}.")) from None
        bound.apply_defaults()
        arrays = promote_inexact(*bound.args)
        require_kind(f"{label}.{name}", arrays[0].type, "f")
        return _evaluate(distribution, name, formula, arrays)

    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def as_module(label: str, **functions: Callable[..., Array]) -> Any:
    """The module `ferrule.scipy.stats.<label>`. JAX's are modules, which programs import."""
    for name in ("logpdf", "logpmf"):
        if name in functions:
            functions[name.removeprefix("log")] = _exponential_of(functions[name])
    module = ModuleType(f"{__package__}.{label}", f"The distribution `scipy.stats.{label}`.")
    for name, function in functions.items():
        function.__name__ = function.__qualname__ = name
        function.__module__ = module.__name__
        function.__doc__ = f"What `scipy.stats.{label}.{name}` gives."
    vars(module).update(functions, __all__=sorted(functions))
    sys.modules[module.__name__] = module
    return module


def _exponential_of(logarithm: Callable[..., Array]) -> Callable[..., Array]:
    def function(*args: Any, **keywords: Any) -> Array:
        return xp.exp(logarithm(*args, **keywords))

    function.__signature__ = inspect.signature(logarithm)  # type: ignore[attr-defined]
    return function


def publish(label: str, distribution: Distribution) -> Any:
    functions = {
        name: _public_function(distribution, label, name, formula)
        for name, formula in _formulas(distribution).items()
    }
    return as_module(label, **functions)
