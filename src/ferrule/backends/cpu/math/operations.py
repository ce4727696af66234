"""The table of elementwise operations, for each kind of dtype.

Each gives NumPy's result. The elementary functions are within 4 ulp of the true value, except that
`logaddexp` rounds the difference of its operands first, as NumPy does. Each operation is total,
with no trap or undefined behaviour for any input, because masked-off lanes hold garbage.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from ferrule.backends.cpu.math import arithmetic, exponentials, logarithms, powers, trigonometry
from ferrule.backends.cpu.math.conversions import convert
from ferrule.backends.cpu.math.lanes import Lanes, out_of_line, where
from ferrule.backends.llvm.builder import Function, Value, scalar_type

Formula = Callable[..., Lanes]


def _identity(x: Lanes) -> Lanes:
    return x


def _intrinsic(name: str) -> Formula:
    return lambda x, *others: x.intrinsic(name, *others)


def _shared(formula: Formula) -> Formula:
    """A long formula that is seldom hot is compiled once, however often it is used."""
    return partial(out_of_line, formula.__name__, formula)


_COMPARISONS: dict[str, Formula] = {
    "eq": Lanes.equals,
    "ne": Lanes.differs,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}

_RING: dict[str, Formula] = {
    "neg": operator.neg,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}

_DISCRETE: dict[str, Formula] = {
    **_COMPARISONS,
    **dict.fromkeys(["floor", "ceil", "round", "trunc"], _identity),
    "abs": operator.abs,
    "is_finite": lambda x: x.equals(x),
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}

_BOOLEAN: dict[str, Formula] = {
    **_DISCRETE,
    "add": operator.or_,
    "max": operator.or_,
    "mul": operator.and_,
    "min": operator.and_,
}

_INTEGER: dict[str, Formula] = {
    **_DISCRETE,
    **_RING,
    "sign": arithmetic.integer_sign,
    "floor_div": arithmetic.integer_floor_div,
    "mod": arithmetic.integer_mod,
    "rem": arithmetic.integer_rem,
    "pow": arithmetic.integer_power,
    "gcd": arithmetic.gcd,
    "shift_left": arithmetic.shift_left,
    "shift_right": arithmetic.shift_right,
}

_FLOAT: dict[str, Formula] = {
    **_COMPARISONS,
    **_RING,
    "div": operator.truediv,
    "abs": operator.abs,
    "sign": arithmetic.float_sign,
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "round": _intrinsic("rint"),
    "trunc": _intrinsic("trunc"),
    "is_finite": lambda x: abs(x) < math.inf,
    "max": arithmetic.float_max,
    "min": arithmetic.float_min,
    "copysign": Lanes.with_sign_of,
    "nextafter": arithmetic.nextafter,
    "floor_div": arithmetic.float_floor_div,
    "mod": arithmetic.float_mod,
    "rem": arithmetic.float_rem,
    "sqrt": Lanes.sqrt,
    "cbrt": _shared(powers.cbrt),
    "hypot": powers.hypot,
    "pow": powers.power,
    "exp": exponentials.exp,
    "exp2": exponentials.exp2,
    "expm1": exponentials.expm1,
    "logistic": exponentials.logistic,
    "logistic_derivative": exponentials.logistic_derivative,
    "sinh": _shared(exponentials.sinh),
    "cosh": _shared(exponentials.cosh),
    "tanh": exponentials.tanh,
    "tanh_derivative": exponentials.tanh_derivative,
    "log": logarithms.log,
    "log2": logarithms.log2,
    "log10": logarithms.log10,
    "log1p": logarithms.log1p,
    "logaddexp": logarithms.logaddexp,
    "asinh": _shared(logarithms.asinh),
    "acosh": _shared(logarithms.acosh),
    "atanh": _shared(logarithms.atanh),
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": _shared(trigonometry.tan),
    "asin": _shared(trigonometry.asin),
    "acos": _shared(trigonometry.acos),
    "atan": trigonometry.atan,
    "atan2": _shared(trigonometry.atan2),
}

_SIGNED = {**_INTEGER, "max": _intrinsic("smax"), "min": _intrinsic("smin")}
_UNSIGNED = {**_INTEGER, "max": _intrinsic("umax"), "min": _intrinsic("umin")}

# By the kind and size of the dtype.
_FORMULAS: dict[tuple[str, int], dict[str, Formula]] = {
    ("b", 1): _BOOLEAN,
    **{("i", size): _SIGNED for size in (1, 2, 4, 8)},
    **{("u", size): _UNSIGNED for size in (1, 2, 4)},
    ("u", 8): {**_UNSIGNED, "threefry": arithmetic.threefry},
    ("f", 2): {},
    ("f", 4): _FLOAT,
    ("f", 8): _FLOAT,
}

_FOR_EVERY_DTYPE = ("select", "seldom", "convert", "bitcast")

_NAMES_BY_COST = {
    2: "max min shift_left shift_right is_finite convert",
    4: "sign",
    8: "div sqrt nextafter",
    20: "exp exp2 log log2 log10 hypot mod rem",
    25: "expm1 log1p logistic logistic_derivative tanh tanh_derivative sin cos cosh",
    35: "floor_div sinh tan asin acos atan atanh",
    50: "logaddexp atan2 asinh acosh cbrt threefry",
    80: "pow gcd",
}

LONG_FORMULA = 20

# The rough cost of each operation, where an addition costs 1.
COST: dict[str, int] = {
    **{name: 1 for table in (*_FORMULAS.values(), _FOR_EVERY_DTYPE) for name in table},
    **{name: cost for cost, names in _NAMES_BY_COST.items() for name in names.split()},
}


def supports(name: str, dtype: DTypeLike) -> bool:
    """Whether `emit_operation` can apply the operation to operands of this dtype."""
    dtype = np.dtype(dtype)
    formulas = _FORMULAS.get((dtype.kind, dtype.itemsize))
    return formulas is not None and (name in formulas or name in _FOR_EVERY_DTYPE)


def emit_operation(
    function: Function,
    name: str,
    operands: Sequence[Value],
    dtype: DTypeLike,
    result_dtype: DTypeLike,
) -> Value:
    """Apply an operation to operands with equally many lanes, the last of which holds `dtype`.

    The result may lie in a later block than the one in which `function` was.
    """
    dtype, result_dtype = np.dtype(dtype), np.dtype(result_dtype)
    if not supports(name, dtype):
        raise NotImplementedError(f"there is no native code for {name} of {dtype}")
    arguments = [Lanes(function, operand, signed=dtype.kind in "if") for operand in operands]
    if name in ("select", "seldom"):
        return _select(*arguments).value
    if name == "convert":
        return convert(arguments[0], result_dtype).value
    if name == "bitcast":
        return _bitcast(arguments[0], result_dtype).value
    return _FORMULAS[dtype.kind, dtype.itemsize][name](*arguments).value


def emit_shared(
    function: Function,
    name: str,
    operands: Sequence[Value],
    dtype: DTypeLike,
    result_dtype: DTypeLike,
) -> Value:
    """As `emit_operation`, for a result of the same dtype, by a call to code written once."""
    dtype = np.dtype(dtype)
    arguments = [Lanes(function, operand, signed=dtype.kind in "if") for operand in operands]
    formula = _FORMULAS[dtype.kind, dtype.itemsize][name]
    if isinstance(formula, partial):  # it is shared already
        return formula(*arguments).value
    return out_of_line(f"{name}.{dtype.kind}", formula, *arguments).value


def _select(condition: Lanes, on_true: Lanes, on_false: Lanes) -> Lanes:
    if on_true.type.scalar == "half":
        # Some processors would widen both choices first, by a call.
        return where(condition, on_true.as_bits(), on_false.as_bits()).as_float()
    return where(condition, on_true, on_false)


def _bitcast(x: Lanes, target: np.dtype) -> Lanes:
    if x.type.scalar == "i1" or target.kind == "b":
        return convert(x, target)  # a bool is a byte only in memory
    return x.cast("bitcast", scalar_type(target))
