"""Sizes that a framework leaves open while it traces, such as that of a batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ferrule.bridges.calls import Bridged, Record
from ferrule.core.dims import Dim, Factor, Size, name_of, symbol
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.types import ShapedArray

UNKNOWN = symbol("n0")
_MOST_ATTEMPTS = 64


class BridgedWithUnknowns(Bridged):
    """The framework does not say which `UNKNOWN` sizes are equal, so the function is asked.

    It is traced with a name for each. If it needs some to be equal, they all start so, and are
    then set apart for as long as it can still be traced.
    """

    def trace(self, record: Record, types: Sequence[ShapedArray]) -> Program:
        count = sum(isinstance(size, Dim) for type in types for size in type.shape)
        if not count:
            return record(types)

        def attempt(groups: Sequence[int]) -> Program | None:
            try:
                return record(_named(types, groups))
            except (TypeError, ValueError):
                return None

        if count > 1 and (program := attempt(range(count))):
            return program
        groups = [0] * count
        try:
            program = record(types)
        except (TypeError, ValueError) as error:
            error.add_note(
                located("n0 stands for a size that is None here. Fix it with tf.ensure_shape.")
            )
            raise
        for chosen in itertools.islice(_subsets(count), _MOST_ATTEMPTS):
            found = {groups[place] for place in chosen}
            if len(found) == 1 and len(chosen) < groups.count(*found):
                apart = [max(groups) + 1 if n in chosen else g for n, g in enumerate(groups)]
                if finer := attempt(apart):
                    groups, program = apart, finer
        return program


def _subsets(count: int) -> Iterator[tuple[int, ...]]:
    for size in range(1, count // 2 + 1):
        yield from itertools.combinations(range(count), size)


def _named(types: Sequence[ShapedArray], groups: Sequence[int]) -> list[ShapedArray]:
    names = (symbol(f"n{group}") for group in groups)
    return [
        ShapedArray([next(names) if isinstance(n, Dim) else n for n in type.shape], type.dtype)
        for type in types
    ]


def places_of_names(types: Sequence[ShapedArray]) -> dict[str, list[tuple[int, int]]]:
    """For each named size, the operands and axes that have it."""
    places: dict[str, list[tuple[int, int]]] = {}
    for number, type in enumerate(types):
        for axis, size in enumerate(type.shape):
            if name := name_of(size):
                places.setdefault(name, []).append((number, axis))
    return places


def evaluate(size: Size, value_of: Callable[[Factor], Any]) -> Any:
    """`size`, in whichever kind of integer `value_of` gives."""
    if not isinstance(size, Dim):
        return size
    total: Any = 0
    for monomial, term in size.terms:
        for factor in monomial:
            term = value_of(factor) * term
        total = term + total
    return total
