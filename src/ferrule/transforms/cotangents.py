"""Cotangents that remember which elements a `where` or an index left out.

Those elements are zero whatever they are multiplied by later, even infinity. A numeric zero gives
no such promise: letting it cancel an infinity would turn NaN into a wrong number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ferrule import ops
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size, lower_bound
from ferrule.core.types import BOOL, ShapedArray
from ferrule.ops.windows import Starts, Strides

# Joining is quadratic in the number of boxes, so more are left to the compiled code.
_MOST_BOXES = 8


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


Box: TypeAlias = tuple[tuple[Size, Size], ...]  # a start and a stop along each axis


class Windows(Mask):
    """Where any of some `boxes` lie. Known while tracing, so slices that cover all need no mask."""

    def __init__(self, shape: Shape, boxes: Sequence[Box]) -> None:
        def compute() -> Array:
            mask = ops.full(shape, False, BOOL)
            for box in boxes:
                inside = ops.full(tuple(stop - start for start, stop in box), True, BOOL)
                mask = ops.update_slice(mask, inside, [start for start, _ in box])
            return mask

        super().__init__(compute, scalar=False)
        self.shape, self.boxes = shape, boxes

    @staticmethod
    def of_slice(shape: Shape, starts: Starts, sizes: Shape, strides: Strides) -> Windows | None:
        box = tuple((at, at + n) for at, n in zip(starts, sizes, strict=True) if at is not None)
        return Windows(shape, [box]) if len(box) == len(shape) and set(strides) == {1} else None

    def union(self, other: Windows) -> Windows | None:
        """None if it is the whole array."""
        boxes = list(self.boxes)
        for box in other.boxes:
            while found := next(((b, both) for b in boxes if (both := _joined(b, box))), None):
                boxes, box = [b for b in boxes if b is not found[0]], found[1]
            boxes.append(box)
        whole = tuple((0, size) for size in self.shape)
        return None if any(_contains(box, whole) for box in boxes) else Windows(self.shape, boxes)


def _contains(outer: Box, inner: Box) -> bool:
    pairs = zip(outer, inner, strict=True)
    return all(min(lower_bound(c - a), lower_bound(b - d)) >= 0 for (a, b), (c, d) in pairs)


def _joined(first: Box, second: Box) -> Box | None:
    """The union of two boxes, if it is surely a box."""
    for a, b in ((first, second), (second, first)):
        if _contains(a, b):
            return a
        for axis, ((start, stop), (_, end)) in enumerate(zip(a, b, strict=True)):
            both = (*a[:axis], (start, end), *a[axis + 1 :])
            rest = (*a[:axis], (stop, end), *a[axis + 1 :])
            if _contains(both, a) and _contains(both, b) and _contains(b, rest):
                return both
    return None


def _union(a: Mask | None, b: Mask | None) -> Mask | None:
    if a is None or b is None:
        return None
    if isinstance(a, Windows) and isinstance(b, Windows) and len(a.boxes) < _MOST_BOXES:
        return a.union(b)
    return Mask(ops.bitwise_or, a, b, scalar=a.scalar and b.scalar)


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
    return Cotangent(ops.add_any(first.apply().value, second.apply().value), _union(a, b))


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
