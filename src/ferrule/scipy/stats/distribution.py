"""From a distribution's formulas in standard form to the functions that SciPy gives it.

A subclass writes formulas for points inside the support and for valid shape parameters. This
file adds `loc` and `scale`, the values outside the support, and NaN for invalid parameters.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, ClassVar, TypeAlias

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core.array import Array, with_weak
from ferrule.core.source import located
from ferrule.numpy.promotion import align, promote_inexact
from ferrule.primitives import select
from ferrule.primitives.checks import require_kind
from ferrule.primitives.special.building import FLOAT64, Formula, patched, polynomial
from ferrule.primitives.special.incomplete import Tails
from ferrule.primitives.special.logarithms import log_complement
from ferrule.typing import ArrayLike

Condition: TypeAlias = Array | bool
End: TypeAlias = Array | float

# The value of each function to the left and to the right of the support.
_OUTSIDE = {
    "pdf": (0, 0),
    "pmf": (0, 0),
    "logpdf": (-math.inf, -math.inf),
    "logpmf": (-math.inf, -math.inf),
    "cdf": (0, 1),
    "sf": (1, 0),
    "logcdf": (-math.inf, 0),
    "logsf": (0, -math.inf),
}


class Distribution:
    """Formulas take `(x, *shapes)`. Those that are missing are derived where they can be.

    A `pdf` takes a last operand, the logarithm of a factor, so that a small scale can lift it out
    of underflow. Narrow dtypes are widened to float64, except in the `narrow` functions.
    """

    shapes: ClassVar[tuple[str, ...]] = ()
    discrete: ClassVar[bool] = False
    symmetric: ClassVar[bool] = False  # about 0
    logarithmic: ClassVar[bool] = False  # whether a function behaves as `log(x)` at an end
    narrow: ClassVar[Iterable[str]] = ()
    lowest: ClassVar[float] = -math.inf
    highest: ClassVar[float] = math.inf

    def support(self, *shapes: Array) -> tuple[End, End]:
        return self.lowest, self.highest

    def smooth_ends(self, *shapes: Array) -> tuple[Condition, Condition]:
        """Whether the density has derivatives at each end of the support, from inside."""
        return True, True

    def valid(self, *shapes: Array) -> Condition:
        return _all(shape > 0 for shape in shapes)


class FromTails(Distribution):
    """Its tails are those of a gamma or a beta distribution, or the `reversed` ones."""

    tails: ClassVar[Tails]
    reversed: ClassVar[bool] = False

    def arguments(self, x: Array, *shapes: Array) -> tuple[Array, ...]:
        """The shapes and the point in that distribution."""
        raise NotImplementedError

    def tail(self, upper: bool, in_logs: bool, *operands: Array) -> Array:
        primitive = self.tails.log if in_logs else self.tails.value
        return primitive(*self.arguments(*operands), int(upper != self.reversed))

    def cdf(self, *operands: Array) -> Array:
        return self.tail(False, False, *operands)

    def sf(self, *operands: Array) -> Array:
        return self.tail(True, False, *operands)

    def logcdf(self, *operands: Array) -> Array:
        return self.tail(False, True, *operands)

    def logsf(self, *operands: Array) -> Array:
        return self.tail(True, True, *operands)


EVERY_FUNCTION = (*_OUTSIDE, "ppf", "isf")
# If the support starts at 0, `logcdf` is finite even where `x / scale` underflows in float32.
BUT_LOGCDF = tuple(name for name in EVERY_FUNCTION if name != "logcdf")


def is_whole(x: Array) -> Array:
    return x - prims.floor(x) == 0


def exponential(log: Array) -> Array:
    """`exp`, with no derivative where it is 0, however steep its argument is there."""
    return select(log < -800, 0, prims.exp(log))


def complement(log: Array) -> Array:
    """`1 - exponential(log)`."""
    return select(log < -800, 1, -prims.expm1(log))


def log_cdf_of_hazard(hazard: Array, log_hazard: Callable[[], Array]) -> Array:
    """`log(1 - exp(-hazard))`, which goes on where the cumulative `hazard` underflows."""

    def series() -> Array:
        even = polynomial((1 / 24, -1 / 2880, 1 / 181440, -1 / 9676800), hazard * hazard)
        return log_hazard() + hazard * (hazard * even - 0.5)

    return patched(select(hazard > 800, 0, log_complement(-hazard)), hazard < 0.1, series)


def _all(conditions: Iterable[Condition]) -> Condition:
    result: Condition = True
    for condition in conditions:
        result = condition if result is True else result & condition
    return result


def _formulas(distribution: Distribution) -> dict[str, Formula]:
    known = {
        name: getattr(distribution, name) for name in EVERY_FUNCTION if hasattr(distribution, name)
    }

    def derive(name: str, source: str, formula: Formula) -> None:
        if source in known:
            known.setdefault(name, formula)

    def exp_of(name: str) -> Formula:
        return lambda *args: exponential(known[name](*args))

    derive("pdf", "logpdf", lambda *args: exponential(known["logpdf"](*args[:-1]) + args[-1]))
    derive("pmf", "logpmf", exp_of("logpmf"))
    derive("cdf", "logcdf", exp_of("logcdf"))
    if distribution.symmetric:
        derive("sf", "cdf", lambda x, *shapes: known["cdf"](-x, *shapes))
        derive("logsf", "logcdf", lambda x, *shapes: known["logcdf"](-x, *shapes))
        derive("isf", "ppf", lambda *args: -known["ppf"](*args))
    derive("sf", "logsf", exp_of("logsf"))
    return known


def _beyond_ends(
    distribution: Distribution, name: str, x: Array, shapes: list[Array]
) -> tuple[Condition, Condition]:
    """Where the function has its value from the left of the support, and from the right."""
    lowest, highest = distribution.support(*shapes)
    if name.endswith("pmf"):
        return x < lowest, (x > highest) | (x > xp.floor(x)) | (x == math.inf)
    if distribution.discrete:
        return x < lowest, x >= highest

    def beyond(end: End, outwards: int, is_smooth: Condition) -> Condition:
        if isinstance(end, float) and math.isinf(end):
            return x == end
        past = x < end if outwards < 0 else x > end
        if name.endswith("pdf"):
            return past
        # At a smooth end the formula gives the derivatives from inside, unless it is log(0).
        if name == ("logcdf" if outwards < 0 else "logsf"):
            is_smooth = False
        elif isinstance(end, Array):
            is_smooth = is_smooth & prims.is_finite(end)
        return past if is_smooth is True else past | ((x == end) & xp.logical_not(is_smooth))

    smooth = distribution.smooth_ends(*shapes)
    return beyond(lowest, -1, smooth[0]), beyond(highest, 1, smooth[1])


def _held_at_rough_ends(
    distribution: Distribution, density: Array, x: Array, shapes: list[Array]
) -> Array:
    """An infinite derivative by `x` would make NaN of the one by the scale, which is 0."""
    ends = distribution.support(*shapes), distribution.smooth_ends(*shapes)
    for end, is_smooth in zip(*ends, strict=True):
        if is_smooth is not True:
            is_rough = (x == end) & xp.logical_not(is_smooth)
            density = xp.where(is_rough, prims.stop_gradient(density), density)
    return density


def _evaluate(
    distribution: Distribution,
    name: str,
    formula: Formula,
    operands: list[Array],
    loc: Array | None = None,
    scale: Array | None = None,
) -> Array:
    x, *shapes = operands
    valid = _all([distribution.valid(*shapes), *([] if scale is None else [scale > 0])])
    if name in ("ppf", "isf"):
        value = formula(*align(operands))
        value = value if scale is None else scale * value
        value = value if loc is None else loc + value
        return xp.where(valid & (x >= 0) & (x <= 1), value, math.nan)
    offset = x if loc is None else x - loc
    x = offset if scale is None else offset / scale
    left, right = _beyond_ends(distribution, name, x, shapes)
    if name == "pdf":
        log_factor = prims.scalar(0, x.dtype) if scale is None else -xp.log(scale)
        value = formula(*align([x, *shapes, log_factor]))
        value = _held_at_rough_ends(distribution, value, x, shapes)
    else:
        is_step = distribution.discrete and not name.endswith("pmf")
        value = formula(*align([xp.floor(x) if is_step else x, *shapes]))
        value = value - xp.log(scale) if name == "logpdf" and scale is not None else value
    below, above = _OUTSIDE[name]
    if below == above:
        value = xp.where(left | right, below, value)
    else:
        value = xp.where(left, below, xp.where(right, above, value))
    if distribution.logarithmic and scale is not None and x.dtype != FLOAT64:
        # The standardised point has left the range of the dtype, though the result has not.
        value = xp.where(xp.isinf(value) & (x == 2 * x) & (offset != 2 * offset), math.nan, value)
    return value if valid is True else xp.where(valid, value, math.nan)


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

    def function(*args: ArrayLike, **keywords: ArrayLike) -> Array:
        try:
            given = signature.bind(*args, **keywords).arguments
        except TypeError as error:
            raise TypeError(located(f"{error}. Call {label}.{name}{signature}.")) from None
        arrays = promote_inexact(*given.values())
        require_kind(f"{label}.{name}", arrays[0].type, "f")
        dtype = arrays[0].dtype
        if name not in distribution.narrow or dtype.itemsize < 4:
            arrays = [prims.convert(x, FLOAT64) for x in arrays]
        named = dict(zip(given, arrays, strict=True))
        placing = {each: named.pop(each) for each in defaults if each in named}
        value = _evaluate(distribution, name, formula, list(named.values()), **placing)
        return with_weak(prims.convert(value, dtype), False)

    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def as_module(label: str, **functions: Callable[..., Array]) -> Any:
    """The module `ferrule.scipy.stats.<label>`. JAX's are modules, which programs import."""
    module = ModuleType(f"{__package__}.{label}", f"The distribution `scipy.stats.{label}`.")
    for name, function in functions.items():
        function.__name__ = function.__qualname__ = name
        function.__module__ = module.__name__
        function.__doc__ = f"What `scipy.stats.{label}.{name}` gives."
    vars(module).update(functions, __all__=sorted(functions))
    sys.modules[module.__name__] = module
    return module


def publish(label: str, distribution: Distribution) -> Any:
    functions = {
        name: _public_function(distribution, label, name, formula)
        for name, formula in _formulas(distribution).items()
    }
    return as_module(label, **functions)
