"""Checking what users' derivative rules and callbacks return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ferrule.arguments import as_arrays, as_pair
from ferrule.core.array import Array, strong
from ferrule.core.flags import Flags, marked, spread
from ferrule.core.primitive import Primitive, as_list, check_results
from ferrule.core.source import located
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.transforms.weak import adopt


def results_and_rest(
    primitive: Primitive,
    kind: str,
    returned: object,
    rest: str,
    types: Sequence[ShapedArray] | None,
) -> tuple[list[Array], Any]:
    """The two halves of what a derivative rule returned, the first of them checked."""
    rule = f"the def_{kind} rule of {primitive.name}"
    out, other = as_pair(returned, f"{rule} did not return a pair. Return (out, {rest}).")
    listed = as_list(primitive, out, kind)
    results = as_arrays(listed, lambda _: f"a result of {rule}", "Return an array.")
    if types is not None:
        if len(types) == len(results):
            results = [adopt(x, type.dtype) for x, type in zip(results, types, strict=True)]
        check_results(primitive, kind, [result.type for result in results], types)
    return strong(results), other


def checked_cotangents(
    rule: str, results: object, types: Sequence[ShapedArray], wanted: Flags
) -> list[Array | None]:
    """What a rule of a user's primitive returned for operands of `types`; None where not wanted."""
    if not isinstance(results, (tuple, list)) or len(results) != len(types):
        found = f"{len(results)}" if isinstance(results, (tuple, list)) else "no tuple"
        raise TypeError(
            located(
                f"{rule} must return a tuple of {len(types)}, but returned {found}. "
                "Give a cotangent or None for each operand."
            )
        )
    given = spread(marked(results, wanted), wanted)
    return conform_each(given, types, lambda n: f"the cotangent that {rule} gave for operand {n}")


def conform_each(
    values: Sequence[object], likes: Sequence[Array | ShapedArray], what: Callable[[int], str]
) -> list[Array | None]:
    """`conform` of each derivative; None for a zero, and for the derivative of an integer."""
    return [
        None if x is None or not is_inexact(like.dtype) else conform(x, like, partial(what, n))
        for n, (x, like) in enumerate(zip(values, likes, strict=True))
    ]


def conform(value: object, like: Array | ShapedArray, what: Callable[[], str]) -> Array:
    """A derivative that the user supplied, which must have the type of what it belongs to."""
    (array,) = as_arrays([value], lambda _: what(), "Give an array.")
    array = adopt(array, like.dtype)
    if array.shape != like.shape or array.dtype != like.dtype:
        fix = "Convert it with astype()." if array.shape == like.shape else "Give it that shape."
        expected = ShapedArray(like.shape, like.dtype)
        raise TypeError(located(f"{what()} is {array.type}, but must be {expected}. {fix}"))
    return array
