"""The statement of a matrix product, a contraction of tensors or a convolution, and its schedule.

It means what a nest with the same store would mean. But its operands are plain loads, at addresses
linear in its counters, so kernels that know no shape can compute it (`library/product_driver.py`).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.ir.statements import Computation
from ferrule.core.dims import Size, product


class Kernel(NamedTuple):
    """Keeps `height` rows of the result in registers, each of `vectors` times `lanes` elements."""

    dtype: np.dtype[Any]
    height: int
    vectors: int
    lanes: int
    prefetches: bool = False  # along the rows of a right operand that streams from memory
    has_runs: bool = False  # of steps, along which it adds strides and reads no table

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class Packer(NamedTuple):
    """Copies an operand into panels `width` wide. It `transposes` one that runs along the sum."""

    dtype: np.dtype[Any]
    width: int
    transposes: bool
    is_hot: bool = True  # whether it takes enough of the time to be worth optimising


class Axis(NamedTuple):
    """A counter, joined with `inner` positions of others that follow it evenly in every array."""

    counter: Expr
    inner: Size
    strides: tuple[Size, ...]  # in the left operand, the right one and the result

    @property
    def extent(self) -> Size:
        return self.counter.extent * self.inner


class Layout(NamedTuple):
    """Each group of axes, innermost first. If `swapped`, the operands have changed places."""

    swapped: bool
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    summed: tuple[Axis, ...]
    columns: tuple[Axis, ...]


class Schedule(NamedTuple):
    layout: Layout
    kernel: Kernel
    # The rows, terms and columns that are taken at a time, for the sake of the caches.
    blocks: tuple[int, int, int]
    # A block's terms lie evenly apart in both operands, for so many at a time.
    run: int
    left_packer: Packer | None
    right_packer: Packer | None
    # Whether only a last, partial panel of the right operand is packed.
    right_in_place: bool
    # The rows and columns of one piece of the result, if the tiles around it number such pieces.
    piece: tuple[int, int] | None
    # Whether the result and the left operand outgrow the caches, and so are prefetched.
    looks_ahead: bool

    @property
    def parts(self) -> list[Kernel | Packer | None]:
        """Those of the library that it calls, where None is the driver."""
        return [self.kernel, None, self.left_packer, self.right_packer]


@dataclass(frozen=True, eq=False, kw_only=True)
class Contraction(Computation):
    """Its one store adds a "term" of two loads. Counters in none of the groups are the batch's."""

    rows: Indices
    summed: Indices
    columns: Indices
    # The result is symmetric, and what lies below its diagonal may be left out.
    upper: bool = False
    schedule: Schedule | None = None
    workspace: Buffer | None = None

    @property
    def batch(self) -> Indices:
        return tuple(c for c in self.counters if c not in self.rows + self.summed + self.columns)

    @property
    def sides(self) -> list[Size]:
        """The rows, the length of the sum, and the columns, of each product in the batch."""
        return [product(c.extent for c in each) for each in (self.rows, self.summed, self.columns)]

    @property
    def arrays(self) -> list[tuple[Buffer, Indices]]:
        """The left operand, the right one and the result."""
        (store,) = self.stores
        return [*((x.payload, x.args[1:]) for x in store.value.args), (store.buffer, store.indices)]

    @property
    def own_writes(self) -> list[Buffer]:
        return [self.stores[0].buffer, *filter(None, [self.workspace])]
