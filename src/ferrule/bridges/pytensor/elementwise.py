"""Scalar operations, which apply to whole arrays here, and `Elemwise`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import scipy.special
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

import ferrule
from ferrule import lax, nn
from ferrule import numpy as xp
from ferrule.bridges.pytensor.graph import Graph
from ferrule.bridges.pytensor.rules import Translation, builder, class_names, unsupported
from ferrule.bridges.pytensor.shapes import broadcast_shape
from ferrule.bridges.pytensor.values import Value, cast, is_known
from ferrule.scipy import special

# Beyond this, repeated multiplication loses more accuracy than `power` does.
_HIGHEST_MULTIPLIED_POWER = 8
# The step of a `ScalarLoop`, and its state.
_Carry = tuple[Value, list[Value]]


@builder("Elemwise")
def _elemwise(node: Apply) -> Translation:
    function = _scalar_function(node.op.scalar_op, node)

    def translation(*operands: Value) -> list[Value]:
        shape = broadcast_shape(node, operands, node.outputs[0].ndim)
        # A constant with axes of 1 is a scalar, which compiled code keeps in a register.
        results = function(*(x.reshape(()) if is_known(x) and x.size == 1 else x for x in operands))
        return [y if np.shape(y) == shape else xp.broadcast_to(y, shape) for y in results]

    return translation


@builder("ScalarOp")
def _scalar(node: Apply) -> Translation:
    return _scalar_function(node.op, node)


def _scalar_function(op: Op, node: Apply) -> Callable[..., list[Any]]:
    for name in class_names(op):
        if name == "Composite":
            return Graph(op.fgraph.inputs, op.fgraph.outputs)
        if name == "ScalarLoop":
            body = Graph(op.fgraph.inputs, op.fgraph.outputs)
            return functools.partial(_loop, body, op.is_while)
        if name in _AS_GIVEN:
            return functools.partial(_apply, _AS_GIVEN[name], None)
        if name in _IN_RESULT_DTYPE:
            return functools.partial(_apply, _IN_RESULT_DTYPE[name], node.outputs[0].dtype)
    raise unsupported(op, node)


def _apply(function: Callable[..., Any], dtype: str | None, *operands: Value) -> list[Value]:
    return [function(*(cast(x, dtype or x.dtype) for x in operands))]


def _loop(body: Graph, is_while: bool, steps: Value, *operands: Value) -> list[Value]:
    """All elements step together, and one that has finished keeps its state."""
    shape = np.broadcast_shapes(*map(np.shape, (steps, *operands)))
    count = len(body.outputs) - is_while
    start = [xp.broadcast_to(x, shape) for x in (*operands[:count], *[False] * is_while)]

    def running(carry: _Carry) -> Value:
        step, state = carry
        return (step < steps) & ~state[-1] if is_while else step < steps

    def advance(carry: _Carry) -> _Carry:
        step, state = carry
        updated = zip(body(*state[:count], *operands[count:]), state, strict=True)
        return step + 1, [xp.where(running(carry), cast(y, x.dtype), x) for y, x in updated]

    first: _Carry = np.zeros((), np.int64), list(start)
    return lax.while_loop(lambda carry: xp.any(running(carry)), advance, first)[1]


def _chained(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


def _from_scipy(name: str) -> Callable[..., Any]:
    """For the few functions that `ferrule.scipy.special` lacks."""

    def function(*operands: Value) -> Value:
        arrays = xp.broadcast_arrays(*operands)
        return ferrule.pure_callback(
            lambda *values: getattr(scipy.special, name)(*values).astype(values[0].dtype),
            arrays[0],
            *arrays,
            vmap_method="broadcast_all",
        )

    return function


def _power(x: Value, y: Value) -> Value:
    if is_known(y) and not y.shape and y in range(2, _HIGHEST_MULTIPLIED_POWER + 1):
        return lax.integer_pow(x, int(y.real))
    return xp.power(x, y)


def _polygamma(order: Value, x: Value) -> Value:
    return special.polygamma(int(order) if is_known(order) and not order.shape else order, x)


def _log1mexp(x: Value) -> Value:
    return xp.where(x < -math.log(2), xp.log1p(-xp.exp(x)), xp.log(-xp.expm1(x)))


def _named(module: ModuleType, classes: str) -> dict[str, Callable[..., Any]]:
    """For classes that are called as their functions are, but for capitals."""
    return {name: getattr(module, name.lower()) for name in classes.split()}


_AS_GIVEN: dict[str, Callable[..., Any]] = {
    **_named(xp, "Abs Angle Real Imag IsNan IsInf"),
    "LT": xp.less,
    "LE": xp.less_equal,
    "GT": xp.greater,
    "GE": xp.greater_equal,
    "EQ": xp.equal,
    "NEQ": xp.not_equal,
    "Switch": xp.where,
    "Second": lambda x, y: y,
    "Identity": lambda x: x,
    "Cast": lambda x: x,  # Every result is cast to its declared dtype.
    "Complex": lambda x, y: lax.complex(*(cast(z, xp.result_type(x, y, "f")) for z in (x, y))),
    "ComplexFromPolar": lambda radius, angle: radius * xp.exp(1j * angle),
    "PolyGamma": _polygamma,
}

_IN_RESULT_DTYPE: dict[str, Callable[..., Any]] = {
    **_named(xp, "Exp Exp2 Expm1 Log Log2 Log10 Log1p Sqrt Reciprocal Sign Conj Mod"),
    **_named(xp, "Sin Cos Tan ArcSin ArcCos ArcTan ArcTan2 Deg2Rad Rad2Deg"),
    **_named(xp, "Sinh Cosh Tanh ArcSinh ArcCosh ArcTanh Ceil Floor Trunc Invert"),
    **_named(special, "Erf Erfc Erfcx Erfinv Erfcinv Gamma GammaLn Psi Hyp2F1"),
    **_named(special, "GammaInc GammaIncC GammaIncInv GammaIncCInv BetaInc BetaIncInv"),
    **_named(special, "I0 I0e I1 I1e Iv J0 J1 Jv"),
    "Add": _chained(xp.add),
    "Mul": _chained(xp.multiply),
    "Maximum": _chained(xp.maximum),
    "Minimum": _chained(xp.minimum),
    "AND": _chained(xp.bitwise_and),
    "OR": _chained(xp.bitwise_or),
    "XOR": _chained(xp.bitwise_xor),
    "Sub": xp.subtract,
    "Neg": xp.negative,
    "Sqr": xp.square,
    "TrueDiv": xp.divide,
    "IntDiv": xp.floor_divide,
    "Pow": _power,
    "Clip": lambda x, low, high: xp.where(x < low, low, xp.where(x > high, high, x)),
    "RoundHalfToEven": xp.round,
    "RoundHalfAwayFromZero": lax.round,
    "MulWithoutZeros": lambda x, y: xp.where(x == 0, y, xp.where(y == 0, x, x * y)),
    "Sigmoid": special.expit,
    "Softplus": nn.softplus,
    "Log1mexp": _log1mexp,
    "TriGamma": lambda x: special.polygamma(1, x),
    "GammaU": lambda a, x: special.gammaincc(a, x) * special.gamma(a),
    "GammaL": lambda a, x: special.gammainc(a, x) * special.gamma(a),
    "XlogX": lambda x: special.xlogy(x, x),
    "XlogY0": lambda x, y: xp.where(x == 0, 0, x * xp.log(y)),
    "Ive": _from_scipy("ive"),
    "Kve": _from_scipy("kve"),
    "Owens_t": _from_scipy("owens_t"),
    "NdtriExp": _from_scipy("ndtri_exp"),
}
