"""Following a value, such as a NaN, from a function's result back to the element that first had it.

Every element that the function computes has a number, counted as it runs. Beside each array goes
a note of where its NaNs came from, which passes through each operation as the elements do.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from ferrule import Array, Primitive, lax
from ferrule import numpy as xp
from ferrule.extend import Interpreter, Noted, Params

# A note is this less the origin's number, or 0 for none. So the greatest is the earliest.
LATEST = 2**62

# Which operands of an operation that only moves elements are those, and not indices or a choice.
MOVED = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "transpose", "rev"), slice(1)),
    **dict.fromkeys(("slice", "gather"), slice(1)),
    **dict.fromkeys(("update_slice", "scatter"), slice(2)),
    "concatenate": slice(None),
    "select": slice(1, None),
}


def holds(x: Array, values: Sequence[complex]) -> Array | None:
    """Where `x` equals one of the `values`; None if its dtype can hold none of them."""
    tests = []
    if x.dtype.kind in "fc":
        tests = [xp.isnan(x) if value != value else xp.equal(x, value) for value in values]
    elif x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype)
        whole = [value.real for value in values if not value.imag and value.real % 1 == 0]
        tests = [xp.equal(x, int(value)) for value in whole if limits.min <= value <= limits.max]
    return functools.reduce(operator.or_, tests) if tests else None


class Numbering(Interpreter):
    """Two runs of one function give each element the same number."""

    name = "find_by_value"
    check_types = False
    accepts_padding = True  # what is in it reaches no result

    def __init__(self, values: Sequence[complex]) -> None:
        self.values = values

    def numbers(self, x: Array) -> Array:
        first = self.state.get("count", 0)
        self.state["count"] = xp.add(first, np.int64(x.size))
        return first + xp.arange(x.size).reshape(x.shape)


class Tracking(Numbering):
    def note(self, array: Array) -> Array:
        return xp.asarray(np.zeros(tuple(map(int, array.shape)), np.int64))

    def apply(self, primitive: Primitive, operands: list[Noted], params: Params) -> list[Noted]:
        results = []
        for result in super().apply(primitive, operands, params):
            if (hits := holds(result, self.values)) is not None:
                given = _passed_on(primitive, operands, params, result)
                note = xp.where(hits, xp.where(given > 0, given, LATEST - self.numbers(result)), 0)
            elif result.dtype.kind == "O":  # a stack, which may hold anything
                note = xp.broadcast_to(_earliest(operands), result.shape)
            else:
                note = self.note(result)
            results.append(Noted(result, note))
        return results


def _passed_on(primitive: Primitive, operands: list[Noted], params: Params, result: Array) -> Array:
    """The earliest note among the elements that each of the `result`'s may depend on."""
    name, notes = primitive.name if primitive.builtin else "", [x.note for x in operands]
    if name in MOVED:
        inputs = [x.array for x in operands]
        inputs[MOVED[name]] = notes[MOVED[name]]
        if params.get("combine", "set") == "set":
            return primitive.bind(*inputs, **params)
        combine = {"combine": "max" if name == "scatter" else "set"}
        placed = primitive.bind(xp.zeros_like(notes[0]), *inputs[1:], **params | combine)
        return xp.maximum(notes[0], placed)
    if primitive.elementwise:
        return functools.reduce(xp.maximum, notes)
    if name.startswith("reduce_"):
        return xp.max(notes[0], tuple(params["axes"]), initial=0)
    if name in ("cumsum", "cumprod", "recurrence"):
        return lax.cummax(functools.reduce(xp.maximum, notes), params["axis"], params["reverse"])
    if name == "dot_general":
        # Summed down to one element, a factor's notes times the other's ones are the product's.
        summed = params["dimension_numbers"][0]
        a, b = (
            xp.max(x, tuple(axes), keepdims=True, initial=0)
            for x, axes in zip(notes, summed, strict=True)
        )
        left, right = (primitive.bind(*x, **params) for x in ((a, b * 0 + 1), (a * 0 + 1, b)))
        return xp.maximum(left, right)
    return _earliest(operands)


def _earliest(operands: list[Noted]) -> Array:
    return functools.reduce(xp.maximum, [xp.max(x.note, initial=0) for x in operands], xp.int64(0))
