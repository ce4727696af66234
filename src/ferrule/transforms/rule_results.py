"""Checking what users' derivative rules and callbacks return."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ferrule.arguments import as_arrays
from ferrule.core.array import Array, strong
from ferrule.core.flags import Flags
from ferrule.core.primitive import Primitive, as_list, check_results
from ferrule.core.source import located
from ferrule.core.types import ShapedArray
from ferrule.transforms.weak import adopt


def results_and_rest(
    primitive: Primitive,
    kind: str,
    returned: object,
    rest: str,
    types: Sequence[ShapedArray] | None,
) -> tuple[list[Array], Any]:
    """The two halves of what a derivative rule returned, the first of them checked."""
    if not isinstance(returned, (tuple, list)) or len(returned) != 2:
        raise TypeError(
            located(
                f"the def_{kind} rule of {primitive.name} did not return a pair. "
                f"Return (out, {rest})."
            )
        )
    what = f"a result of the def_{kind} rule of {primitive.name}"
    results = as_arrays(as_list(primitive, returned[0], kind), lambda _: what, "Return an array.")
    if types is not None:
        if len(types) == len(results):
            results = [adopt(x, type.dtype) for x, type in zip(results, types, strict=True)]
        check_results(primitive, kind, [result.type for result in results], types)
    return strong(results), returned[1]


def checked_cotangents(
    rule: str, results: Any, types: Sequence[ShapedArray], wanted: Flags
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

    def checked(position: int) -> Array | None:
        if results[position] is None or not wanted[position]:
            return None
        what = f"the cotangent that {rule} gave for operand {position}"
        return conform(results[position], types[position], lambda: what)

    return list(map(checked, range(len(types))))


def conform(value: Any, like: Array | ShapedArray, what: Callable[[], str]) -> Array:
    """A derivative that the user supplied, which must have the type of what it belongs to."""
    (array,) = as_arrays([value], lambda _: what(), "Give an array.")
    array = adopt(array, like.dtype)
    if array.shape != like.shape or array.dtype != like.dtype:
        fix = "Convert it with astype()." if array.shape == like.shape else "Give it that shape."
        expected = ShapedArray(like.shape, like.dtype)
        raise TypeError(located(f"{what()} is {array.type}, but must be {expected}. {fix}"))
    return array
