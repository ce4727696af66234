"""The two kinds of thing that an index selects, each of which can be read and updated.

A `Window` is regular, and costs the compiler only index arithmetic. `Points` are listed one by
one, and need a gather or a scatter.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size
from ferrule.primitives.indexing import Combine

Update: TypeAlias = Combine | Literal["div", "pow"]
COMBINERS = {
    "add": prims.add,
    "mul": prims.mul,
    "div": prims.div,
    "pow": prims.power,
    "min": prims.minimum,
    "max": prims.maximum,
}


class Span(NamedTuple):
    """`size` positions along an axis, from `lowest` up, read backwards if `step` is negative.

    A span that may leave the axis has its `positions` listed instead.
    """

    lowest: Size | Array
    size: Size
    step: int = 1
    positions: Array | None = None


@dataclass(frozen=True)
class Window:
    """A span of each axis of `operand_shape`, reshaped to `shape`."""

    operand_shape: Shape
    spans: Sequence[Span]
    shape: Shape

    def read(self, x: Array) -> Array:
        starts, sizes, strides, backwards = self._layout()
        window = self._checked(x) if sizes == x.shape else prims.slice(x, starts, sizes, strides)
        return prims.reshape(prims.rev(window, backwards), self.shape)

    def update(self, x: Array, values: Array, combine: Update) -> Array:
        starts, sizes, strides, backwards = self._layout()
        values = prims.rev(prims.reshape(values, sizes), backwards)
        if sizes == x.shape:
            return self._checked(values if combine == "set" else COMBINERS[combine](x, values))
        if combine == "set" or combine == "add":
            return prims.update_slice(x, values, starts, strides, combine)
        combined = COMBINERS[combine](prims.slice(x, starts, sizes, strides), values)
        return prims.update_slice(x, combined, starts, strides)

    def _checked(self, whole: Array) -> Array:
        """A window of everything has no use for a traced start, whose check would be dropped."""
        for span in self.spans:
            if isinstance(span.lowest, Array):
                whole = prims.select(prims.eq(span.lowest, 0), whole, 0)
        return whole

    def _layout(self) -> tuple[list[Size | Array], Shape, list[int], list[int]]:
        return (
            [span.lowest for span in self.spans],
            tuple(span.size for span in self.spans),
            [abs(span.step) for span in self.spans],
            [axis for axis, span in enumerate(self.spans) if span.step < 0],
        )


@dataclass(frozen=True)
class Points:
    """An index array for each leading axis of `operand_shape`, the result reshaped to `shape`."""

    operand_shape: Shape
    indices: Sequence[Array]
    shape: Shape

    def read(self, x: Array) -> Array:
        return prims.reshape(
            prims.gather(prims.reshape(x, self.operand_shape), self.indices), self.shape
        )

    def update(self, x: Array, values: Array, combine: Update) -> Array:
        if combine == "div" or combine == "pow":
            # Repeats of these come to one, with the product of their values.
            ones = prims.full(self.shape, 1, x.dtype)
            old, x = self.read(x), self.update(self.update(x, ones, "set"), values, "mul")
            return self.update(x, COMBINERS[combine](old, self.read(x)), "set")
        values = prims.reshape(values, self._gathered_shape())
        updated = prims.scatter(prims.reshape(x, self.operand_shape), values, self.indices, combine)
        return prims.reshape(updated, x.shape)

    def in_range(self) -> Array:
        """Which elements of the result come from inside the operand."""
        inside = None
        for index, size in zip(self.indices, self.operand_shape, strict=False):
            fits = prims.bitwise_and(prims.ge(index, 0), prims.lt(index, size))
            inside = fits if inside is None else prims.bitwise_and(inside, fits)
        assert inside is not None
        spread = prims.broadcast_in_dim(inside, self._gathered_shape(), range(inside.ndim))
        return prims.reshape(spread, self.shape)

    def _gathered_shape(self) -> Shape:
        return self.indices[0].shape + self.operand_shape[len(self.indices) :]
