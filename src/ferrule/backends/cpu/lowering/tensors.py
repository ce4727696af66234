"""While a program is lowered, each array is either a buffer or a function of its indices.

That is all there is to fusion at this stage: a consumer asks its operand for one element, and
gets an expression. What remains is to decide which arrays to store.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.ir.statements import Nest, Statement
from ferrule.core.dims import Shape
from ferrule.core.source import Source
from ferrule.core.types import INDEX

# Costs are per element, with a load or an addition as 1. Up to this one, computing a value again
# costs no more than storing it and reading it back.
CHEAP = 4
_MOST_SOURCES = 4
_POSITIONAL = frozenset(["counter", "affine", "nonnegative", "and", "not"])
_MOST_POSITIONAL = 16


class Tensor:
    """`at(indices)` is an element. `buffer` is set if the array is exactly that buffer."""

    __slots__ = ("_element", "_known", "buffer", "cost", "depth", "dtype", "shape", "sources")

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype[Any],
        element: Callable[[Indices], Expr],
        operands: Sequence[Tensor] = (),
        cost: int = 0,
    ) -> None:
        self.shape, self.dtype, self._element = shape, dtype, element
        self._known: dict[Indices, Expr] = {}
        self.buffer: Buffer | None = None
        self.cost: int = cost + sum(x.cost for x in dict.fromkeys(operands) if x.shape or not shape)
        self.depth: int = 1 + max((x.depth for x in operands), default=0)
        self.sources: tuple[Source, ...] = ()
        for operand in operands:
            self.made_at(*operand.sources)

    def made_at(self, *sources: Source) -> None:
        if any(source not in self.sources for source in sources):
            self.sources = tuple(dict.fromkeys(self.sources + sources))[-_MOST_SOURCES:]

    def at(self, indices: Indices) -> Expr:
        """A scalar ignores the indices, and so stands for an array of any shape."""
        if not self.shape:
            indices = ()
        element = self._known.get(indices)
        if element is None:
            element = self._known[indices] = self._element(indices)
        return element


def in_memory(buffer: Buffer) -> Tensor:
    tensor = Tensor(buffer.shape, buffer.dtype, lambda at: ex.load(buffer, at), cost=1)
    tensor.buffer = buffer
    return tensor


def of_scalar(value: Expr) -> Tensor:
    return Tensor((), value.dtype, lambda at: value)


def of_constant(values: np.ndarray) -> Tensor:
    is_repeated = values.size and not any(values.strides)
    bounds, spacing = (None, None) if is_repeated else index_facts(values)
    if is_repeated or (bounds and bounds[0] == bounds[1]):  # as a mask of valid data often is
        value = ex.constant(values.flat[0], values.dtype)
        return Tensor(values.shape, values.dtype, lambda at: value)
    if spacing:  # as a formula, so that what it indexes is read in runs and not gathered
        (first, step), axis = spacing, values.shape.index(values.size)
        return Tensor(values.shape, INDEX, lambda at: ex.scaled(at[axis], step, first), cost=1)
    return in_memory(
        Buffer(values.shape, values.dtype, Role.CONSTANT, values=values, bounds=bounds)
    )


def index_facts(values: np.ndarray) -> tuple[tuple[int, int] | None, tuple[int, int] | None]:
    """For integers or booleans, the least and the greatest; for a range, its start and step."""
    if values.dtype.kind not in "biu" or not values.size:
        return None, None
    low, high = int(values.min()), int(values.max())
    is_line = values.dtype == INDEX and sum(size > 1 for size in values.shape) == 1
    if max(-low, high) >= 2**31 or not is_line:
        return (low, high) if max(-low, high) < 2**61 else None, None
    line = values.ravel()
    first, step = int(line[0]), int(line[1] - line[0])
    is_range = high - low == abs(step) * (line.size - 1) and (np.diff(line) == step).all()
    return (low, high), (first, step) if is_range else None


class Writer:
    """Collects the statements of one block.

    A finished buffer is never written again, loop carries aside, so a tensor that reads one may
    be evaluated at any later point. Working in place is left to a later pass.
    """

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self._stored: dict[Tensor, Tensor] = {}

    def add(self, statement: Statement) -> None:
        if not (isinstance(statement, Nest) and any(c.extent == 0 for c in statement.counters)):
            self.statements.append(statement)

    def assign(self, target: Buffer, tensor: Tensor) -> None:
        if tensor.buffer is not None:
            self.add(building.copy(target, tensor.buffer))
        else:
            self.add(building.fill(target, tensor.at, *tensor.sources))

    def copy_of(self, tensor: Tensor) -> Buffer:
        buffer = Buffer(tensor.shape, tensor.dtype)
        self.assign(buffer, tensor)
        return buffer

    def buffer_of(self, tensor: Tensor) -> Buffer:
        buffer = self.stored(tensor).buffer
        assert buffer is not None
        return buffer

    def stored(self, tensor: Tensor) -> Tensor:
        if tensor.buffer is None and tensor not in self._stored:
            buffer = self.copy_of(tensor)
            if tensor.dtype == INDEX:
                element = tensor.at(tuple(map(ex.counter, tensor.shape)))
                is_clipped = element.op in ("clamp", "min")
                buffer.bounds = element.bounds if is_clipped or not tensor.shape else None
            self._stored[tensor] = in_memory(buffer)
        return self._stored.get(tensor, tensor)

    def reusable(self, tensor: Tensor, limit: int = CHEAP) -> Tensor:
        """`tensor` in a form whose elements may each be read many times."""
        if not tensor.shape and tensor.dtype.kind in "iu" and ex.is_index(index := tensor.at(())):
            return of_scalar(index)  # storing it would hide its range
        return tensor if tensor.cost <= limit or _is_positional(tensor) else self.stored(tensor)


def masked_like(tensor: Tensor, stored: Tensor) -> Tensor:
    """`stored`, which still shows where `tensor` is padding, so that a loop over it may stop."""
    if stored is tensor or len(tensor.shape) != 1:
        return stored
    zero, counter = ex.constant(0, tensor.dtype), ex.counter(tensor.shape[0], 0)

    def mask(at: Indices) -> Expr:
        element = tensor.at(at)
        is_masked = element.op == "load" or (element.op == "select" and element.args[2] is zero)
        return element.args[0] if is_masked else ex.true()

    parts = ex.walk([mask((counter,))])
    moving = [x for x in parts if counter in x.counters]
    is_fixed = all(x.counters <= {counter} and x.op != "load" for x in parts)
    if is_fixed or not all(x.op in _POSITIONAL for x in moving):
        return stored
    masked = Tensor(
        tensor.shape, tensor.dtype, lambda at: ex.select(mask(at), stored.at(at), zero), [stored]
    )
    masked.buffer = stored.buffer
    return masked


def _is_positional(tensor: Tensor) -> bool:
    """Whether it is a range, a mask of one, indices under such a mask, or a constant table.

    Storing those would hide where a loop over them may stop.
    """
    if tensor.dtype.kind not in "bi" or not tensor.shape or tensor.depth > _MOST_POSITIONAL:
        return False
    counters, (at,) = building.space_of(tensor.shape, unrolled=())
    element = tensor.at(at)
    if element.op == "load" and element.payload.values is not None and element.args[1:] == at:
        return True  # what was done to a table has folded away, and a copy would lose its bounds
    is_masked = element.op == "select" and element.args[2].is_constant and tensor.cost <= 3 * CHEAP
    element = element.args[0] if is_masked else element
    moving = [x for x in ex.walk([element]) if not x.counters.isdisjoint(counters)]
    return len(moving) <= _MOST_POSITIONAL and all(x.op in _POSITIONAL for x in moving)
