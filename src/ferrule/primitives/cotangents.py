"""Cotangents that remember which elements a `where` or an index left out.

Those elements are zero whatever they are multiplied by later, even infinity. A numeric zero gives
no such promise: letting it cancel an infinity would turn NaN into a wrong number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ferrule.core.array import Array, concrete
from ferrule.core.dims import Shape, Size, lower_bound, product
from ferrule.core.trace import EAGER, active_trace, under
from ferrule.core.types import BOOL, ShapedArray
from ferrule.primitives.creation import full
from ferrule.primitives.elementwise import add_any
from ferrule.primitives.logic import bitwise_and, bitwise_not, bitwise_or, select
from ferrule.primitives.windows import Starts, Strides, update_slice

# Joining is quadratic in the number of boxes, so more are left to the compiled code.
_MOST_BOXES = 8
_LARGEST_STATIC = 2**22


def can_be_static(*shapes: Shape) -> bool:
    sizes = map(product, shapes)
    return all(isinstance(size, int) and size <= _LARGEST_STATIC for size in sizes)


class Mask:
    """Where a cotangent counts: booleans of its shape, or one for all. Computed only if read.

    It is `static` if it can be computed while tracing: shapes alone decide it, as for a slice.
    """

    def __init__(
        self, compute: Callable[..., Array], *sources: Mask, scalar: bool, static: bool = True
    ) -> None:
        self._compute, self._sources, self.scalar = compute, sources, scalar
        self._arrays: dict[bool, Array] = {}
        self.static: bool = static and all(source.static for source in sources)
        self._is_coarse: bool = all(source._is_coarse for source in sources)
        self._coarse: Mask | None = None
        coarser = [mask for source in sources if (mask := source.coarse)]
        # `compute` takes masks of its sources' shapes, and the coarse form of one may be a scalar.
        if not self._is_coarse and [x.scalar for x in coarser] == [x.scalar for x in sources]:
            self._coarse = Mask(compute, *coarser, scalar=scalar, static=static)

    @property
    def coarse(self) -> Mask | None:
        """This mask without the part that selects with `local=True` contribute.

        Only coarse masks are passed back through products and solves, where a mask is expensive.
        """
        return self if self._is_coarse else self._coarse

    def coarsely(self, mask: Mask) -> Mask:
        """Use `mask` as the coarse form of this one, unless its sources already give it one."""
        self._coarse = self._coarse or mask
        return self

    @property
    def array(self) -> Array:
        return self._evaluated(early=False)

    def unless_full(self) -> Mask | None:
        """None if it is known now to hold everywhere."""
        is_tracing = active_trace.get() is not EAGER
        if is_tracing and not self.static:
            return self
        with under(EAGER):
            return None if concrete(self._evaluated(is_tracing), "a mask").all() else self

    def _evaluated(self, early: bool) -> Array:
        # A long Python loop makes a chain of masks too deep to follow by recursion.
        pending = [self]
        while pending:
            mask = pending[-1]
            if early in mask._arrays:
                pending.pop()
            elif missing := [source for source in mask._sources if early not in source._arrays]:
                pending += missing
            else:
                mask._arrays[early] = mask._compute(*(s._arrays[early] for s in mask._sources))
                if not mask.static:
                    mask._sources = ()
        return self._arrays[early]


class Choice(Mask):
    """Where `predicate` equals `side`, within the `outer` mask."""

    def __init__(self, outer: Mask | None, predicate: Array, side: bool, local: bool) -> None:
        def compute(*within: Array) -> Array:
            chosen = predicate if side else bitwise_not(predicate)
            return bitwise_and(*within, chosen) if within else chosen

        sources = [] if outer is None else [outer]
        scalar = not predicate.shape and all(source.scalar for source in sources)
        super().__init__(compute, *sources, scalar=scalar, static=False)
        self.outer, self.predicate, self.side, self.local = outer, predicate, side, local
        if local:
            self._is_coarse, self._coarse = False, outer and outer.coarse
        elif self.coarse is None:
            self._coarse = Choice(None, predicate, side, local)

    def has_same_test(self, other: Choice) -> bool:
        same = self.outer is other.outer and self.predicate is other.predicate
        return same and self.local == other.local


Box: TypeAlias = tuple[tuple[Size, Size], ...]  # a start and a stop along each axis


class Windows(Mask):
    """Where any of some `boxes` lie. Known while tracing, so slices that cover all need no mask."""

    def __init__(self, shape: Shape, boxes: Sequence[Box]) -> None:
        def compute() -> Array:
            mask = full(shape, False, BOOL)
            for box in boxes:
                inside = full(tuple(stop - start for start, stop in box), True, BOOL)
                mask = update_slice(mask, inside, [start for start, _ in box])
            return mask

        is_fixed = all(isinstance(end, int) for box in boxes for ends in box for end in ends)
        super().__init__(compute, scalar=False, static=is_fixed and can_be_static(shape))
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
    return Mask(bitwise_or, a, b, scalar=a.scalar and b.scalar)


def _locally(local: bool) -> dict[str, bool]:
    return {"local": True} if local else {}


class Cotangent(NamedTuple):
    """`value` where `mask` holds, and zero elsewhere; if `applied`, `value` has those zeros."""

    value: Array
    mask: Mask | None = None
    applied: bool = True

    def apply(self) -> Cotangent:
        if self.mask is None or self.applied:
            return self
        value = select(self.mask.array, self.value, 0, **_locally(self.mask.coarse is None))
        return Cotangent(value, self.mask)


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
            return Cotangent(select(a.predicate, *values, **_locally(a.local)), a.outer, applied)
        b = a
    if a is b:
        value = add_any(first.value, second.value)
        return Cotangent(value, a, first.applied and second.applied)
    return Cotangent(add_any(first.apply().value, second.apply().value), _union(a, b))


class Form(NamedTuple):
    """How a cotangent enters or leaves a program: as its value, and then its mask if it has one."""

    mask: ShapedArray | None = None
    applied: bool = True
    local: bool = False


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
            local = cotangent.mask.coarse is None
            forms.append(Form(cotangent.mask.array.type, cotangent.applied, local))
    return arrays, forms


def unpack(arrays: Sequence[Array], forms: Forms) -> Cotangents:
    remaining = iter(arrays)

    def take(form: Form) -> Cotangent:
        value = next(remaining)
        if form.mask is None:
            return Cotangent(value)
        return Cotangent(value, Choice(None, next(remaining), True, form.local), form.applied)

    return [None if form is None else take(form) for form in forms]


def packed_types(types: Sequence[ShapedArray], forms: Forms) -> list[ShapedArray]:
    pairs = [(type, form.mask) for type, form in zip(types, forms, strict=True) if form]
    return [type for pair in pairs for type in pair if type is not None]
