"""Cotangents that remember which elements a `where` did not take.

Those elements are zero whatever they are multiplied by later, even infinity. A numeric zero gives
no such promise: letting it cancel an infinity would turn NaN into a wrong number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ferrule import ops
from ferrule.core.array import Array
from ferrule.core.types import ShapedArray


class Mask:
    """Where a cotangent counts: booleans of its shape, or one for all. Computed only if read."""

    def __init__(self, compute: Callable[..., Array], *sources: Mask, scalar: bool) -> None:
        self._compute = compute
        self._sources = sources
        self._array: Array | None = None
        self.scalar = scalar

    @property
    def array(self) -> Array:
        # A long Python loop makes a chain of masks too deep to follow by recursion.
        pending = [self]
        while pending:
            mask = pending[-1]
            if missing := [source for source in mask._sources if source._array is None]:
                pending += missing
                continue
            if mask._array is None:
                mask._array = mask._compute(*(source._array for source in mask._sources))
                mask._sources = ()
            pending.pop()
        assert self._array is not None
        return self._array


class Choice(Mask):
    """Where `predicate` equals `side`, within the `outer` mask."""

    def __init__(self, outer: Mask | None, predicate: Array, side: bool) -> None:
        def compute(*within: Array) -> Array:
            chosen = predicate if side else ops.bitwise_not(predicate)
            return ops.bitwise_and(*within, chosen) if within else chosen

        sources = [] if outer is None else [outer]
        scalar = not predicate.shape and all(source.scalar for source in sources)
        super().__init__(compute, *sources, scalar=scalar)
        self.outer, self.predicate, self.side = outer, predicate, side

    def has_same_test(self, other: Choice) -> bool:
        return self.outer is other.outer and self.predicate is other.predicate


class Cotangent(NamedTuple):
    """`value` where `mask` holds, and zero elsewhere; if `applied`, `value` has those zeros."""

    value: Array
    mask: Mask | None = None
    applied: bool = True

    def apply(self) -> Cotangent:
        if self.mask is None or self.applied:
            return self
        return Cotangent(ops.select(self.mask.array, self.value, 0), self.mask)


Cotangents: TypeAlias = Sequence[Cotangent | None]


def plain(cotangent: Cotangent | None) -> Array | None:
    """The cotangent as an ordinary array."""
    return None if cotangent is None else cotangent.apply().value


def unmasked(value: Array | None) -> Cotangent | None:
    return None if value is None else Cotangent(value)


def add(first: Cotangent, second: Cotangent) -> Cotangent:
    a, b = first.mask, second.mask
    if isinstance(a, Choice) and isinstance(b, Choice) and a.has_same_test(b):
        if a.side != b.side:  # the two sides of one `where` meet again
            values = (first.value, second.value) if a.side else (second.value, first.value)
            applied = a.outer is None or (first.applied and second.applied)
            return Cotangent(ops.select(a.predicate, *values), a.outer, applied)
        b = a
    if a is b:
        value = ops.add_any(first.value, second.value)
        return Cotangent(value, a, first.applied and second.applied)
    value = ops.add_any(first.apply().value, second.apply().value)
    if a is None or b is None:
        return Cotangent(value)
    return Cotangent(value, Mask(ops.bitwise_or, a, b, scalar=a.scalar and b.scalar))


class Form(NamedTuple):
    """How a cotangent enters or leaves a program: as its value, and then its mask if it has one."""

    mask: ShapedArray | None = None
    applied: bool = True


Forms: TypeAlias = Sequence[Form | None]


def pack(cotangents: Cotangents) -> tuple[list[Array], Forms]:
    arrays: list[Array] = []
    forms: list[Form | None] = []
    for cotangent in cotangents:
        if cotangent is None:
            forms.append(None)
        elif cotangent.mask is None:
            arrays.append(cotangent.value)
            forms.append(Form())
        else:
            arrays += [cotangent.value, cotangent.mask.array]
            forms.append(Form(cotangent.mask.array.type, cotangent.applied))
    return arrays, forms


def unpack(arrays: Sequence[Array], forms: Forms) -> Cotangents:
    remaining = iter(arrays)

    def take(form: Form) -> Cotangent:
        value = next(remaining)
        if form.mask is None:
            return Cotangent(value)
        return Cotangent(value, Choice(None, next(remaining), True), form.applied)

    return [None if form is None else take(form) for form in forms]


def packed_types(types: Sequence[ShapedArray], forms: Forms) -> list[ShapedArray]:
    pairs = [(type, form.mask) for type, form in zip(types, forms, strict=True) if form]
    return [type for pair in pairs for type in pair if type is not None]
