"""`find_by_value`: stopping at the first operation whose result holds a NaN, or any given value.

Each result is tested in the program itself, so the search runs compiled, and calls Python only to
report.
"""

from __future__ import annotations

import functools
import linecache
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ferrule import Array, Primitive, lax
from ferrule import numpy as xp
from ferrule.errors import located
from ferrule.extend import Interpreter, Params, Source

P = ParamSpec("P")
T = TypeVar("T")


class FoundValue(Exception):
    """An operation made a value that `find_by_value` was looking for.

    It has the `value`, the `primitive`, its NumPy `operands`, its `params`, the `result` that
    holds the value, and the user's line as `source`.
    """

    value: np.generic
    primitive: Primitive
    operands: list[np.ndarray]
    params: Params
    result: np.ndarray
    source: Source

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process must be able to send it, and a primitive cannot be pickled.
        return FoundValue, self.args


_report_p = Primitive("found_value", multiple_results=True, effect=True)
_report_p.def_abstract_eval(lambda *operands, **params: [])


@_report_p.def_impl
def _report(
    hits: np.ndarray, result: np.ndarray, *operands: np.ndarray, describe: Callable[..., Exception]
) -> list[np.ndarray]:
    # Compiled code lends these arrays for the call only.
    raise describe(hits, result.copy(), [operand.copy() for operand in operands])


def _found(
    primitive: Primitive,
    params: Params,
    source: Source,
    hits: np.ndarray,
    result: np.ndarray,
    operands: list[np.ndarray],
) -> FoundValue:
    index = tuple(map(int, np.argwhere(hits)[0]))
    place = f" at index {list(index)}" if index else ""
    lines = [f"{source}: {primitive.name} made {result[index]}{place}."]
    if code := linecache.getline(source.file, source.line).strip():
        lines.append(f"    {code}")
    for number, x in enumerate(operands):
        text = np.array2string(x, threshold=12, separator=", ", prefix="  ")
        there = f", with {x[index]} at that index" if index and x.shape == result.shape else ""
        lines.append(f"  operand {number} is {x.dtype}{list(x.shape)}{there}: {text}")
    error = FoundValue("\n".join(lines))
    error.value, error.primitive, error.params = result[index], primitive, params
    error.operands, error.result, error.source = operands, result, source
    return error


def _tests(x: Array, values: Sequence[complex]) -> list[Array]:
    """Where `x` equals each of the `values` that its dtype can hold."""
    if x.dtype.kind in "fc":
        return [xp.isnan(x) if value != value else xp.equal(x, value) for value in values]
    if x.dtype.kind not in "iu":
        return []
    limits = np.iinfo(x.dtype)
    whole = [value.real for value in values if not value.imag and value.real % 1 == 0]
    return [xp.equal(x, int(value)) for value in whole if limits.min <= value <= limits.max]


class _Search(Interpreter):
    name = "find_by_value"
    check_types = False

    def __init__(self, values: Sequence[complex]) -> None:
        self.values = values

    def apply(self, primitive: Primitive, operands: list[Array], params: Params) -> list[Array]:
        results = super().apply(primitive, operands, params)
        describe = functools.partial(_found, primitive, params, self.source)

        def report(*arrays: Array) -> None:
            _report_p.bind(*arrays, describe=describe)

        for result in results:
            if tests := _tests(result, self.values):
                hits = functools.reduce(operator.or_, tests)
                shown = map(lax.stop_gradient, (result, *operands))
                lax.cond(xp.any(hits), report, lambda *arrays: None, hits, *shown)
        return results


def find_by_value(f: Callable[P, T], values: complex | Collection[complex]) -> Callable[P, T]:
    """`f`, raising `FoundValue` at the first operation whose result holds one of `values`.

    To search a backward pass too, write `find_by_value(grad(f), values)`.
    """
    listed = np.asarray(list(values) if isinstance(values, (set, frozenset)) else values)
    if listed.dtype.kind not in "iufc":
        raise TypeError(
            located(f"find_by_value looks for numbers, not {values!r:.60}. Write [np.nan, np.inf].")
        )
    return _Search(np.ravel(listed).tolist())(f)
