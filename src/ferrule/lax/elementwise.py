"""Elementwise operations under JAX's names. Shapes broadcast; strong dtypes must match."""

from __future__ import annotations

import builtins
import enum
from collections.abc import Callable
from typing import Literal, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from ferrule import numpy as xp
from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike, as_array, is_weak, with_weak
from ferrule.core.source import located
from ferrule.core.types import as_dtype
from ferrule.numpy.arguments import as_integer
from ferrule.numpy.conversion import as_operand, cast, to_array
from ferrule.numpy.promotion import align, common_dtype, promote
from ferrule.primitives.checks import require_kind, require_same_dtype, shape_error
from ferrule.primitives.special import bessel, error_function, gamma_function, incomplete
from ferrule.primitives.special.zeta import hurwitz_zeta
from ferrule.tree_util import tree_map

Tree = TypeVar("Tree")


def of_one_dtype(name: str, *values: ArrayLike) -> list[Array]:
    """`values` as arrays, of which only the weak may change their dtype."""
    operands = list(map(as_operand, values))
    strong = [to_array(x).type for x in operands if not is_weak(x)]
    require_same_dtype(name, strong)
    if strong and common_dtype(*operands) != strong[0].dtype:
        require_same_dtype(name, [to_array(x).type for x in operands])
    return [to_array(x) for x in promote(*operands)]


@overload
def _strict(name: str, operation: Callable[..., Array]) -> Callable[[ArrayLike], Array]: ...
@overload
def _strict(
    name: str, operation: Callable[..., Array], arity: Literal[2]
) -> Callable[[ArrayLike, ArrayLike], Array]: ...
@overload
def _strict(
    name: str, operation: Callable[..., Array], arity: Literal[3]
) -> Callable[[ArrayLike, ArrayLike, ArrayLike], Array]: ...
def _strict(name: str, operation: Callable[..., Array], arity: int = 1) -> Callable[..., Array]:
    def function(*operands: ArrayLike) -> Array:
        if len(operands) != arity:
            raise TypeError(located(f"lax.{name} takes {arity} operands, not {len(operands)}."))
        return operation(*align(of_one_dtype(name, *operands)))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Element by element, what `jax.lax.{name}` gives."
    return function


def _divide(x: Array, y: Array) -> Array:
    """Integers are divided towards zero, as in C."""
    return prims.floor_div(x - prims.rem(x, y), y) if x.dtype.kind in "iu" else prims.div(x, y)


def _shift_right_as(kind: str) -> Callable[[Array, Array], Array]:
    def shift(x: Array, distance: Array) -> Array:
        require_kind("a shift", x.type, "iu")
        dtype = np.dtype(f"{kind}{x.dtype.itemsize}")
        shifted = prims.shift_right(prims.convert(x, dtype), prims.convert(distance, dtype))
        return prims.convert(shifted, x.dtype)

    return shift


abs = _strict("abs", prims.absolute)
acos = _strict("acos", prims.acos)
acosh = _strict("acosh", prims.acosh)
asin = _strict("asin", prims.asin)
asinh = _strict("asinh", prims.asinh)
atan = _strict("atan", prims.atan)
atanh = _strict("atanh", prims.atanh)
bitwise_not = _strict("bitwise_not", prims.bitwise_not)
cbrt = _strict("cbrt", prims.cbrt)
ceil = _strict("ceil", prims.ceil)
conj = _strict("conj", xp.conj)
cos = _strict("cos", prims.cos)
cosh = _strict("cosh", prims.cosh)
exp = _strict("exp", prims.exp)
exp2 = _strict("exp2", prims.exp2)
expm1 = _strict("expm1", prims.expm1)
floor = _strict("floor", prims.floor)
imag = _strict("imag", xp.imag)
is_finite = _strict("is_finite", prims.is_finite)
log = _strict("log", prims.log)
log1p = _strict("log1p", prims.log1p)
log2 = _strict("log2", prims.log2)
logistic = _strict("logistic", prims.logistic)
neg = _strict("neg", prims.neg)
real = _strict("real", xp.real)
reciprocal = _strict("reciprocal", lambda x: prims.div(1, x))
rsqrt = _strict("rsqrt", lambda x: prims.div(1, prims.sqrt(x)))
sign = _strict("sign", prims.sign)
sin = _strict("sin", prims.sin)
sinh = _strict("sinh", prims.sinh)
sqrt = _strict("sqrt", prims.sqrt)
square = _strict("square", lambda x: prims.mul(x, x))
tan = _strict("tan", prims.tan)
tanh = _strict("tanh", prims.tanh)

add = _strict("add", prims.add, 2)
atan2 = _strict("atan2", prims.atan2, 2)
bitwise_and = _strict("bitwise_and", prims.bitwise_and, 2)
bitwise_or = _strict("bitwise_or", prims.bitwise_or, 2)
bitwise_xor = _strict("bitwise_xor", prims.bitwise_xor, 2)
complex = _strict("complex", prims.make_complex, 2)
div = _strict("div", _divide, 2)
eq = _strict("eq", prims.eq, 2)
ge = _strict("ge", prims.ge, 2)
gt = _strict("gt", prims.gt, 2)
le = _strict("le", prims.le, 2)
lt = _strict("lt", prims.lt, 2)
max = _strict("max", prims.maximum, 2)
min = _strict("min", prims.minimum, 2)
mul = _strict("mul", prims.mul, 2)
ne = _strict("ne", prims.ne, 2)
nextafter = _strict("nextafter", prims.nextafter, 2)
rem = _strict("rem", prims.rem, 2)
shift_left = _strict("shift_left", prims.shift_left, 2)
shift_right_arithmetic = _strict("shift_right_arithmetic", _shift_right_as("i"), 2)
shift_right_logical = _strict("shift_right_logical", _shift_right_as("u"), 2)
sub = _strict("sub", prims.sub, 2)

bessel_i0e = _strict("bessel_i0e", bessel.i0e)
bessel_i1e = _strict("bessel_i1e", bessel.i1e)
betainc = _strict("betainc", incomplete.betainc, 3)
digamma = _strict("digamma", gamma_function.digamma)
erf = _strict("erf", error_function.erf)
erf_inv = _strict("erf_inv", error_function.erfinv)
erfc = _strict("erfc", error_function.erfc)
igamma = _strict("igamma", incomplete.gammainc, 2)
igammac = _strict("igammac", incomplete.gammaincc, 2)
lgamma = _strict("lgamma", gamma_function.gammaln)
polygamma = _strict("polygamma", gamma_function.polygamma, 2)
zeta = _strict("zeta", hurwitz_zeta, 2)


def pow(x: ArrayLike, y: ArrayLike) -> Array:
    """`x ** y`. The exponent of a float may be an integer."""
    return prims.power(*align([to_array(each) for each in promote(x, y)]))


def integer_pow(x: ArrayLike, y: int) -> Array:
    """`x ** y` for a fixed integer `y`."""
    return prims.integer_pow(to_array(x), y=as_integer(y, "the exponent of integer_pow"))


class RoundingMethod(enum.IntEnum):
    """Where `round` sends a value that lies half way."""

    AWAY_FROM_ZERO = 0
    TO_NEAREST_EVEN = 1


def round(x: ArrayLike, rounding_method: RoundingMethod = RoundingMethod.AWAY_FROM_ZERO) -> Array:
    """The nearest whole number. Unlike NumPy's, it rounds halves away from zero by default."""
    x = to_array(x)
    if RoundingMethod(rounding_method) is RoundingMethod.TO_NEAREST_EVEN:
        return prims.rint(x)
    whole = prims.trunc(x)
    return prims.select(prims.absolute(x - whole) >= 0.5, whole + prims.copysign(1, x), whole)


def clamp(min: ArrayLike, x: ArrayLike, max: ArrayLike) -> Array:
    """`x`, limited to lie from `min` to `max`."""
    low, x, high = of_one_dtype("clamp", min, x, max)
    return xp.minimum(xp.maximum(x, low), high)


def select(pred: ArrayLike, on_true: ArrayLike, on_false: ArrayLike) -> Array:
    """`on_true` where `pred` is true or positive, else `on_false`. Scalars are broadcast."""
    chosen = to_array(pred)
    require_kind("select, as its predicate,", chosen.type, "biu")
    chosen = prims.gt(chosen, 0) if chosen.dtype.kind in "iu" else chosen
    return prims.select(chosen, *of_one_dtype("select", on_true, on_false))


def select_n(which: ArrayLike, *cases: ArrayLike) -> Array:
    """At each element, the case that `which` numbers; false is 0. It is clamped to the cases."""
    which = to_array(which)
    require_kind("select_n, as its choice,", which.type, "biu")
    if not cases:
        raise shape_error("select_n has nothing to choose from. Give at least one case.")
    result, *others = of_one_dtype("select_n", *cases)
    for number, case in enumerate(others, 1):
        result = prims.select(which >= number, case, result)
    return result


def convert_element_type(operand: ArrayLike, new_dtype: DTypeLike) -> Array:
    """`operand` converted to `new_dtype`."""
    return to_array(cast(operand, as_dtype(new_dtype)))


def bitcast_convert_type(operand: ArrayLike, new_dtype: DTypeLike) -> Array:
    """The bits of `operand`, read as another real dtype of the same width."""
    return prims.bitcast(to_array(operand), as_dtype(new_dtype))


@overload
def stop_gradient(x: Array | np.ndarray | np.generic | builtins.complex) -> Array: ...
@overload
def stop_gradient(x: Tree) -> Tree: ...
def stop_gradient(x: object) -> object:
    """The tree `x`, as a constant to every derivative."""

    def stopped(leaf: ArrayLike) -> Array:
        array = as_array(leaf)
        return with_weak(prims.stop_gradient(array), array.weak)

    return tree_map(stopped, x)
