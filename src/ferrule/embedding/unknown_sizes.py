"""Sizes that a framework leaves open while it traces, such as that of a batch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ferrule.core.dims import Dim, name_of, symbol
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.types import ShapedArray

Record: TypeAlias = Callable[[Sequence[ShapedArray]], Program]

UNKNOWN = symbol("n0")
_MOST_ATTEMPTS = 64


def trace_with_unknowns(record: Record, types: Sequence[ShapedArray], advice: str) -> Program:
    """`record(types)`, with as many different names for the `UNKNOWN` sizes as it allows.

    A framework does not say which of them are equal, so each first gets a name of its own. If the
    function needs some to be equal, all start with one name, and groups of them are renamed for as
    long as it can still be traced.
    """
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
        error.add_note(located(f"{UNKNOWN} stands for a size that is None here. {advice}"))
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
