"""Buffers: arrays that exist in memory. Until the layout pass, their axes have no order."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.core import dims
from ferrule.core.dims import Shape, Size

# A buffer this small lives on the stack, where LLVM keeps it in registers if it can.
_STACK_BYTES = 512
# Smaller rows are scalar code, for which memory is not the limit.
LEAST_VECTOR_ROW = 64
_MOST_SMALL_BYTES = 64 * 1024


def is_small(constant: np.ndarray) -> bool:
    """Whether code may depend on its elements. The disk cache's key leaves out any other's."""
    return constant.nbytes <= _MOST_SMALL_BYTES


class Role(enum.Enum):
    INPUT = "in"
    OUTPUT = "out"
    CONSTANT = "const"
    SCRATCH = "t"


@dataclass(eq=False)
class Buffer:
    shape: Shape
    dtype: np.dtype[Any]
    role: Role = Role.SCRATCH
    # The axes from outermost to innermost in memory; None while a pass may still choose.
    order: tuple[int, ...] | None = None
    # (axis, size) if only the current tile of that axis is held.
    window: tuple[int, int] | None = None
    # Of a constant, in any layout. A pass may read them only if the array `is_small`.
    values: np.ndarray | None = None
    # The least and greatest element, where they are known.
    bounds: tuple[Size, Size] | None = None

    def __post_init__(self) -> None:
        if self.role is not Role.SCRATCH or len(self.shape) < 2:
            self.keep_row_major()

    def keep_row_major(self) -> None:
        self.order = tuple(range(len(self.shape)))

    @property
    def held_shape(self) -> Shape:
        if self.window is None:
            return self.shape
        axis, size = self.window
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    @property
    def strides(self) -> list[Size]:
        """The distance, in elements, between neighbours along each axis."""
        assert self.order is not None
        shape = self.held_shape
        strides: list[Size] = [1] * len(shape)
        for inner, outer in zip(self.order[::-1], self.order[-2::-1], strict=False):
            strides[outer] = strides[inner] * shape[inner]
        return strides

    @property
    def bytes(self) -> Size:
        return dims.product(self.held_shape) * self.dtype.itemsize

    @property
    def on_stack(self) -> bool:
        size = self.bytes
        return self.role is Role.SCRATCH and isinstance(size, int) and size <= _STACK_BYTES
