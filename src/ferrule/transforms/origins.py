"""Looking back at how a staged value was made, and at what is known of a staged integer."""

from __future__ import annotations

from typing import TypeAlias, TypeVar

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray
from ferrule.core.program import Constant, Equation
from ferrule.core.trace import Tracer
from ferrule.transforms.stage import StagedTracer

T = TypeVar("T")
# The least and the greatest value.
Range: TypeAlias = tuple[int, int]


def _innermost(x: Array) -> Array:
    """`x` as the trace that made it knows it."""
    if isinstance(x, StagedTracer) and x.variable in x.owner.captures:
        return _innermost(x.owner.captures[x.variable])
    if isinstance(x, Tracer) and (wrapped := x._wrapped()) is not None:
        return _innermost(wrapped)
    return x


def _equation_of(x: Array) -> Equation | None:
    if isinstance(x, StagedTracer) and (position := x.owner._position.get(x.variable)) is not None:
        return x.owner.equations[position]
    return None


def origin_of(x: Array) -> tuple[Array, Equation | None]:
    """`x` as the trace that made it knows it, and the equation that it came from.

    This looks through `checked`, which changes no value.
    """
    equation = _equation_of(x := _innermost(x))
    if equation is not None and equation.primitive is prims.select:
        passed, value, _ = operands_of(x, equation)
        test = _equation_of(passed)
        check = test and test.primitive is prims.eq and _equation_of(operands_of(x, test)[0])
        is_check = check and check.primitive is prims.check_bounds_p and check.params["size"] == 1
        if is_check and value.type == x.type:
            return origin_of(value)
    return x, equation


def operands_of(x: Array, equation: Equation) -> list[Array]:
    assert isinstance(x, StagedTracer)
    return [
        atom.array if isinstance(atom, Constant) else StagedTracer(x.owner, atom)
        for atom in equation.inputs
    ]


def range_of(x: Array) -> Range:
    """Of an integer or boolean scalar."""
    x = _innermost(x)
    if isinstance(x, HostArray):
        return int(x.values), int(x.values)
    if isinstance(x, StagedTracer) and x.variable in x.owner.ranges:
        return x.owner.ranges[x.variable]
    return (0, 1) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def set_range(x: Array, low: int, high: int) -> None:
    if isinstance(x := _innermost(x), StagedTracer):
        x.owner.ranges[x.variable] = low, high


def low_bits(x: T) -> T | Array:
    """A Python integer as it would be if its arithmetic had wrapped around, with no check."""
    inner = _innermost(x) if isinstance(x, Array) else x
    if isinstance(inner, StagedTracer) and inner.variable in inner.owner.low_bits:
        return StagedTracer(inner.owner, inner.owner.low_bits[inner.variable], weak=True)
    return x


def set_low_bits(x: Array, wrapped: Array) -> None:
    if isinstance(x, StagedTracer) and isinstance(wrapped, StagedTracer):
        x.owner.low_bits[x.variable] = wrapped.variable
