"""`x[mask]` without gathering, where it is only computed with and then summed or stored back.

Beside each such array, and each that is made of them element by element, this keeps the same values
spread over the mask's shape. What the program does not use of the two forms is dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ferrule import Array
from ferrule import numpy as xp
from ferrule.extend import staging
from ferrule.frontends.python.state import this_run

REDUCTIONS = ("sum", "mean", "var", "std")


class _Spread(NamedTuple):
    """`packed` is `values[mask]`."""

    packed: Array
    values: Array
    mask: Array


def _spread_of(packed: object) -> _Spread | None:
    return this_run().cells.get((id(packed), _Spread))


def _note(packed: Any, values: Array, mask: Array) -> Any:
    if staging.is_ragged(packed.shape):
        this_run().cells[id(packed), _Spread] = _Spread(packed, values, mask)
    return packed


def _is_mask(index: object, x: Array) -> bool:
    return isinstance(index, Array) and index.dtype == bool and index.shape == x.shape != ()


def read(x: Array, index: Any) -> Array:
    """`x[index]`."""
    return _note(x[index], x, index) if _is_mask(index, x) else x[index]


def write(x: Array, index: Any, part: Any) -> Array:
    """`x.at[index].set(part)`."""
    spread = _spread_of(part)
    # Two masks give the same symbolic length only if they are computed alike.
    if spread and _is_mask(index, x) and _are_alike(spread, _Spread(x[index], x, index)):
        return xp.where(index, x.at[...].set(spread.values), x)
    return x.at[index].set(part)


def _are_alike(a: _Spread, b: _Spread) -> bool:
    return (a.packed.shape, a.mask.shape) == (b.packed.shape, b.mask.shape)


def elementwise(function: Callable[..., Any], *operands: Any, **options: object) -> Any:
    result = function(*operands, **options)
    spreads = [_spread_of(x) for x in operands if isinstance(x, (list, tuple)) or _has_axes(x)]
    if options or not isinstance(result, Array) or not spreads or (first := spreads[0]) is None:
        return result
    # Arithmetic on integers may raise for an element that the mask leaves out.
    if result.dtype.kind in "iu" or not all(x and _are_alike(x, first) for x in spreads):
        return result
    values = [spread.values if (spread := _spread_of(x)) else x for x in operands]
    return _note(result, function(*values), first.mask)


def _has_axes(x: object) -> bool:
    return bool(getattr(x, "shape", ()))


def reduction(function: Callable[..., Array], *operands: Any, **options: object) -> Array:
    """One of `REDUCTIONS`."""
    if options or len(operands) != 1 or (spread := _spread_of(operands[0])) is None:
        return function(*operands, **options)
    return function(spread.values, where=spread.mask)
