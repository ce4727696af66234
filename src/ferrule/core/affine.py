"""Affine forms in integers that each lie between two forms of earlier ones, as loop indices do.

Putting an end in an integer's place, from the latest to the earliest, bounds a form. Outer indices
cancel on the way, so that `j < i` is proved in a triangle, where intervals would not do.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ferrule.core import dims
from ferrule.core.dims import Size


class Affine(NamedTuple):
    """`offset` plus a multiple of each of some `Integers`, which are known by their number."""

    offset: Size
    scales: Mapping[int, Size] = {}

    def plus(self, other: Affine, times: Size = 1) -> Affine:
        scales = dict(self.scales)
        for number, scale in other.scales.items():
            scales[number] = scales.get(number, 0) + times * scale
        nonzero = {number: scale for number, scale in scales.items() if scale != 0}
        return Affine(self.offset + times * other.offset, nonzero)

    def shifted(self, by: Size) -> Affine:
        return self._replace(offset=self.offset + by)


ZERO, ONE = Affine(0), Affine(1)


class Integers:
    def __init__(self) -> None:
        self._ends: list[tuple[Affine, Affine]] = []

    def __len__(self) -> int:
        """The number that the next integer gets."""
        return len(self._ends)

    def new(self, first: Affine, last: Affine) -> Affine:
        self._ends.append((first, last))
        return Affine(0, {len(self) - 1: 1})

    def greatest(self, value: Affine) -> Size:
        if not value.scales:
            return value.offset
        scales = dict(value.scales)
        scale = scales.pop(latest := max(scales))
        may_matter = dims.lower_bound(scale) < 0, dims.upper_bound(scale) > 0
        ends = (end for end, flag in zip(self._ends[latest], may_matter, strict=True) if flag)
        rest = Affine(value.offset, scales)
        return functools.reduce(dims.maximum, (self.greatest(rest.plus(x, scale)) for x in ends))

    def least(self, value: Affine) -> Size:
        return -self.greatest(ZERO.plus(value, -1))

    def is_less(self, a: Affine, b: Affine) -> bool:
        return dims.upper_bound(self.greatest(a.plus(b, -1))) < 0

    def fits(self, value: Affine, dtype: np.dtype[np.generic]) -> bool:
        """Whether it cannot have wrapped around. No product of sizes is taken to pass 2**45."""
        low, high = (
            end
            if isinstance(end, int)
            else sum(c << 45 if names and c * sign > 0 else c for names, c in end.terms)
            for end, sign in ((self.least(value), -1), (self.greatest(value), 1))
        )
        limits = None if dtype.kind == "b" else np.iinfo(dtype.name)
        return limits is None or (limits.min <= low and high <= limits.max)

    def at_another_time(self, since: int, later: bool) -> Callable[[Affine], Affine]:
        """Renames the integers from the number `since` on. If `later`, that one has grown."""

        @functools.cache
        def twin(number: int) -> Affine:
            if number < since:
                return Affine(0, {number: 1})
            first, last = map(renamed, self._ends[number])
            return self.new(Affine(1, {number: 1}) if later and number == since else first, last)

        def renamed(value: Affine) -> Affine:
            total = Affine(value.offset)
            for number, scale in value.scales.items():
                total = total.plus(twin(number), scale)
            return total

        return renamed
