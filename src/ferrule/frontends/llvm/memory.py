"""Memory, as blocks that keep scalars as values for as long as their offsets can be told apart.

A store makes a *slot*. When an access may overlap slots at other offsets, those of that dtype are
*flushed* into an array. So variables, structs and small arrays are never arrays at all, and an
element that both sides of a branch write is written once, after it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ferrule import Array
from ferrule import numpy as xp
from ferrule.extend import Size, staging
from ferrule.frontends.llvm import integers as ints
from ferrule.frontends.llvm.graph import (
    INDEX,
    WHERE,
    ZEROS,
    Graph,
    NeedsValuesError,
    Node,
    Operation,
    Term,
    UnreadableError,
)
from ferrule.frontends.llvm.integers import Integer, Sum
from ferrule.frontends.llvm.syntax import POINTER
from ferrule.frontends.llvm.values import (
    HIDDEN_FLOAT,
    MIXED,
    NULL,
    Block,
    Bytes,
    Choice,
    Contents,
    Dtype,
    Pointer,
    Poison,
    Slot,
    Span,
    Value,
    as_numpy,
    is_unset,
)

# Each access is compared with every slot whose offset is not a constant, so those are limited.
_MOST_MOVING_SLOTS = 32
# A longer array of zeros is made when the program runs.
_LONGEST_CONSTANT = 4096
# A negative index is checked as its distance below this, since Ferrule would count it from the end.
_FAR = 2**62
_TWO_TYPES = (
    "{} is indexed by a value, and holds more than one type where that index may lead. Keep each "
    "type in an array of its own"
)


def _updated(x: np.ndarray, values: np.ndarray, start: int) -> np.ndarray:
    result = x.copy()
    result[start : start + values.size] = values
    return result


def _start(index: Array | np.integer) -> Array | int:
    return index if isinstance(index, Array) else int(index)


READ = Operation(
    lambda x, index: staging.window(xp.asarray(x), [_start(index)], [1]).reshape(()),
    lambda x, index: x[index],
)
WINDOW = Operation(
    lambda x, start, count: staging.window(xp.asarray(x), [_start(start)], [count]),
    lambda x, start, count: x[start : start + count],
)
UPDATE = Operation(
    lambda x, values, start: staging.update_window(
        xp.asarray(x), xp.reshape(values, -1), [_start(start)]
    ),
    _updated,
)
_STACK = Operation(lambda *xs: xp.stack(xs), lambda *xs: np.array(xs))
CHECK = Operation(lambda x, *rest: staging.check_bounds(xp.asarray(x), *rest), may_raise=True)


class Place(NamedTuple):
    """A slot, or with no offset the array of that dtype."""

    block: Block
    dtype: Dtype
    offset: Integer | None


class Memory:
    """The `contents` of the blocks that are alive, on the path that is being read.

    `index_error(block, dtype)` gives a function from a bad index to its error, and `unset(block,
    dtype)` a value that must not be used. `must_run` is told of a check whose index may go unused.
    """

    def __init__(
        self,
        graph: Graph,
        index_error: Callable[[Block, Dtype], Callable[[int], Exception]],
        unset: Callable[[Block, Dtype], Value],
        must_run: Callable[[Node], None],
    ) -> None:
        self.g, self._index_error, self._unset, self._must_run = graph, index_error, unset, must_run
        self.contents: dict[Block, Contents] = {}
        self.flushed: set[tuple[Block, Dtype]] = set()
        # In a draft of a loop the bounds of its counter are not known yet, so nothing is concluded.
        self.is_draft = False

    def of(self, block: Block) -> Contents:
        if (contents := self.contents.get(block, block.initial)) is None:
            raise UnreadableError(f"{block.name} is used after its life has ended")
        return contents

    # Scalars

    def load(self, block: Block, offset: Integer, dtype: Dtype) -> Value:
        slot = self.of(block).slots.get(offset)
        if slot is not None and (slot.dtype == dtype or _is_address(slot, dtype)):
            return slot.value
        is_inside = self.is_inside(block, offset, dtype.itemsize)
        self._settle(block, offset, dtype.itemsize)
        if is_inside and self._is_mixed(block, offset, dtype):
            found = Bytes(tuple(self.pieces(block, offset, dtype.itemsize)), dtype)
            is_number = dtype.kind == "f" and (number := found.constant()) is not None
            return number if is_number else found
        array = self.of(block).arrays.get(dtype)
        if array is None and is_inside and isinstance(offset, int):
            zero = NULL if dtype == POINTER else 0 if dtype.kind == "i" else dtype.type(0)
            return self._unset(block, dtype) if block.may_be_unset else zero
        self._claim(block, offset, dtype)
        index = self.index(block, offset, dtype)
        if not is_inside and block.capacity == 0:
            self._must_run(index)
            return 0 if dtype.kind == "i" else dtype.type(0)
        value = self.g.apply(READ, dtype, self.array(block, dtype), index)
        if dtype.kind == "f":
            return value
        if isinstance(array, np.ndarray):
            return ints.unknown(self.g, value, int(array.min()), int(array.max()))
        return ints.unknown(self.g, value)

    def store(self, block: Block, offset: Integer, dtype: Dtype, value: Value) -> None:
        if isinstance(value, Bytes):
            if (number := value.constant()) is None or all(_fits(*x, dtype) for x in value.pieces):
                return self.write_pieces(block, offset, dtype.itemsize, value.pieces)
            value = number
        old = self.of(block).slots.get(offset)
        if old is None or old.dtype.itemsize != dtype.itemsize:
            if not self.is_inside(block, offset, dtype.itemsize):
                return self.write_array(block, offset, self.element(value, dtype), 1)
            self._vacate(block, offset, dtype.itemsize)
            if isinstance(offset, Sum) and len(self._moving(block)) >= _MOST_MOVING_SLOTS:
                self.flush(block, dtype)
        return self.put(Place(block, dtype, offset), value)

    def get(self, place: Place) -> Value:
        """What a path gives for a place, which lies inside its block, where it meets another."""
        block, dtype, offset = place
        if offset is None:
            return self.array(block, dtype)
        if (slot := self.of(block).slots.get(offset)) is not None and slot.dtype == dtype:
            return slot.value
        if self.overlapping(block, offset, dtype.itemsize):
            return MIXED
        return self.load(block, offset, dtype)

    def put(self, place: Place, value: Value) -> None:
        block, dtype, offset = place
        slots, arrays = self.of(block)
        if offset is None:
            self.contents[block] = Contents(slots, {**arrays, dtype: value})
        else:
            value = self._unset(block, dtype) if value is None else value
            self.contents[block] = Contents({**slots, offset: Slot(dtype, value)}, arrays)

    # Ranges of bytes

    def pieces(self, block: Block, offset: Integer, size: int) -> Iterator[tuple[int, Slot]]:
        """The scalars in a range, by their offsets in it. Any other bytes are zeros, or not set."""
        self._settle(block, offset, size)
        slots, arrays = self.of(block)
        taken: set[int] = set()
        for at in self.overlapping(block, offset, size):
            start = ints.constant_of(at - offset)
            taken.update(range(start, start + slots[at].dtype.itemsize))
            yield start, slots[at]
        position = 0
        while position < size and (arrays or not isinstance(offset, int)):
            at = offset + position
            found = set() if position in taken else self._dtypes_at(block, at, 1)
            if position not in taken and not found and len(block.dtypes) == 1:
                (only,) = block.dtypes
                is_whole = (
                    position + only.itemsize <= size
                    and ints.exact_quotient(at, only.itemsize) is not None
                )
                found = {only} if is_whole else found
            if len(found) > 1 and not self.is_draft:
                raise NeedsValuesError(_TWO_TYPES.format(block.name))
            if len(found) != 1:
                if position not in taken and isinstance(offset, Sum):  # nothing may come here later
                    self._claim(block, at, np.dtype("V1"))
                position += 1
                continue
            dtype = found.pop()
            start = position - ints.constant_of(at) % dtype.itemsize
            if not taken.isdisjoint(range(start, start + dtype.itemsize)):
                raise UnreadableError(HIDDEN_FLOAT)
            yield start, Slot(dtype, self.load(block, offset + start, dtype))
            position = start + dtype.itemsize

    def write_pieces(
        self, block: Block, offset: Integer, size: int, pieces: Sequence[tuple[int, Slot]]
    ) -> None:
        if any(at < 0 or at + slot.dtype.itemsize > size for at, slot in pieces):
            raise UnreadableError(HIDDEN_FLOAT)
        if sum(slot.dtype.itemsize for _, slot in pieces) < size:
            self.clear(block, offset, size)
        for at, (dtype, value) in pieces:
            self.store(block, offset + at, dtype, value)

    def clear(self, block: Block, offset: Integer, size: int) -> None:
        """Make a range zeros."""
        if not self.is_inside(block, offset, size):
            unit = max(block.dtypes, key=lambda dtype: dtype.itemsize, default=np.dtype(np.int8))
            self._must_run(self.index(block, offset, unit, -(-size // unit.itemsize)))
            if isinstance(offset, int):
                return
        self._vacate(block, offset, size)
        for dtype in self.of(block).arrays:
            skipped = -ints.constant_of(offset) % dtype.itemsize
            count = (size - skipped) // dtype.itemsize
            is_cut = skipped or (size - skipped) % dtype.itemsize
            if not self.is_draft and dtype not in self._dtypes_at(block, offset, size):
                if len(block.dtypes) > 1 and isinstance(offset, int):
                    continue
            elif is_cut and len(block.dtypes) == 1:
                raise UnreadableError(HIDDEN_FLOAT)
            if count > 0:
                self.write_array(block, offset + skipped, self.zeros(count, dtype), count, False)

    def read_array(self, block: Block, offset: Integer, dtype: Dtype, count: int) -> Term:
        self.flush(block, dtype)
        self._claim(block, offset, dtype, count)
        array, start = self.array(block, dtype), self.index(block, offset, dtype, count)
        if not isinstance(start, Node) and array.shape == (count,):
            return array
        if isinstance(array.shape[0], int) and count > array.shape[0]:
            self._must_run(start)
            return self.zeros(count, dtype)
        return self.g.apply(WINDOW, dtype, array, start, count, shape=(count,))

    def write_array(
        self, block: Block, offset: Integer, values: Term, count: int, claims: bool = True
    ) -> None:
        dtype = values.dtype
        self.flush(block, dtype)
        if claims:
            self._vacate(block, offset, count * dtype.itemsize)
            self._claim(block, offset, dtype, count)
        start = self.index(block, offset, dtype, count)
        is_too_long = isinstance(block.capacity, int) and count * dtype.itemsize > block.capacity
        if is_too_long or not (
            block.is_result or self.is_inside(block, offset, count * dtype.itemsize)
        ):
            self._must_run(start)
        if not is_too_long:
            self._update(block, values, start)

    # Arrays

    def zeros(self, count: Size, dtype: Dtype) -> Term:
        if isinstance(count, int) and count <= _LONGEST_CONSTANT:
            return np.zeros(count, dtype)
        return self.g.apply(ZEROS, dtype, count, dtype, shape=(count,))

    def array(self, block: Block, dtype: Dtype) -> Term:
        """The array under the slots."""
        array = self.of(block).arrays.get(dtype)
        return self.zeros(block.capacity // dtype.itemsize, dtype) if array is None else array

    def element(self, value: Value, dtype: Dtype) -> Term:
        """`value` as an element of an array."""
        if dtype == POINTER or isinstance(value, (Pointer, Choice)):
            raise NeedsValuesError(
                "an array of pointers is indexed by a value. Index one array of numbers instead"
            )
        if isinstance(value, (Poison, Bytes)):
            raise value.error() if isinstance(value, Poison) else UnreadableError(HIDDEN_FLOAT)
        if is_unset(value):
            return dtype.type(0)
        if isinstance(value, Sum):
            return self.g.convert(ints.term(self.g, value), dtype)
        return value if isinstance(value, Node) else as_numpy(value, dtype)

    def flush(self, block: Block, dtype: Dtype) -> None:
        slots, arrays = self.of(block)
        moved = {at: slot.value for at, slot in slots.items() if slot.dtype == dtype}
        if not moved:
            return
        self.flushed.add((block, dtype))
        self.contents[block] = Contents({k: x for k, x in slots.items() if k not in moved}, arrays)
        # Neighbours are written together.
        ordered = sorted(
            moved, key=lambda at: ([x.number for x, _ in ints.terms_of(at)], ints.constant_of(at))
        )
        runs = itertools.groupby(enumerate(ordered), lambda x: x[1] - x[0] * dtype.itemsize)
        for run in ([at for _, at in group] for _, group in runs):
            elements = [self.element(moved[at], dtype) for at in run]
            for at in run:
                self._claim(block, at, dtype)
            values = (
                self.g.apply(_STACK, dtype, *elements, shape=(len(run),))
                if run[1:]
                else elements[0]
            )
            self._update(block, values, ints.term(self.g, self._quotient(block, run[0], dtype)))

    def _update(self, block: Block, values: Term, start: Term) -> None:
        array = self.array(block, values.dtype)
        if values.shape != array.shape or isinstance(start, Node):
            values = self.g.apply(UPDATE, array.dtype, array, values, start, shape=array.shape)
        self.put(Place(block, array.dtype, None), values)

    # Bounds

    def is_inside(self, block: Block, offset: Integer, size: int) -> bool:
        return (
            ints.highest(self.g, -offset) <= 0
            and ints.highest(self.g, offset + size - block.size) <= 0
        )

    def index(self, block: Block, offset: Integer, dtype: Dtype, count: int = 1) -> Term:
        """Of the first of `count` elements, with a check unless they are known to be inside."""
        g, index = self.g, self._quotient(block, offset, dtype)
        if self.is_inside(block, offset, count * dtype.itemsize):
            return ints.term(g, index)
        error, checked = self._index_error(block, dtype), ints.term(g, index)
        is_negative = ints.against_zero(g, "lt", index)
        if is_negative is not False:
            far = ints.term(g, _FAR - ints.maximum(g, ints.signed(g, index, 64), 1 - _FAR))
            checked = g.apply(WHERE, INDEX, ints.truth_term(is_negative), far, checked)
        size = block.capacity // dtype.itemsize - (count - 1)
        size = max(size, 0) if isinstance(size, int) else size
        return g.apply(CHECK, INDEX, checked, size, _Offender(error, count))

    def _quotient(self, block: Block, offset: Integer, dtype: Dtype) -> Integer:
        if (index := ints.exact_quotient(offset, dtype.itemsize)) is None:
            raise NeedsValuesError(
                f"{block.name} is indexed by bytes that may not be a whole number of {dtype}s. "
                "Index it by its elements, and do not pack its structs"
            )
        return index

    # Overlaps

    def _moving(self, block: Block) -> list[Integer]:
        return [at for at in self.of(block).slots if type(at) is not int]

    def overlapping(self, block: Block, offset: Integer, size: int) -> list[Integer]:
        """The offsets of the slots that a range may overlap."""
        slots = self.of(block).slots
        near: Sequence[Integer] = list(slots)
        if isinstance(offset, int) and len(near) > size + 8:
            near = [
                *filter(slots.__contains__, range(offset - 7, offset + size)),
                *self._moving(block),
            ]
        return [at for at in near if self.may_overlap(at, slots[at].dtype.itemsize, offset, size)]

    def may_overlap(self, a: Integer, a_size: int, b: Integer, b_size: int) -> bool:
        gap = a - b
        if isinstance(gap, int):
            return -a_size < gap < b_size
        low, high = ints.bounds(self.g, gap)
        return _meet(low, high, ints.stride_of(gap), gap.constant, a_size, b_size)

    def _settle(self, block: Block, offset: Integer, size: int) -> None:
        """Flush the slots that may overlap a range or not, depending on values."""
        slots = self.of(block).slots
        for at in self.overlapping(block, offset, size):
            if not isinstance(at - offset, int) and not (
                self.is_draft and slots[at].dtype == POINTER
            ):
                self.flush(block, slots[at].dtype)

    def _vacate(self, block: Block, offset: Integer, size: int) -> None:
        """Leave no slot in a range that is about to be written."""
        self._settle(block, offset, size)
        if covered := self.overlapping(block, offset, size):
            slots, arrays = self.of(block)
            for at in covered:
                is_cut = not _fits(ints.constant_of(at - offset), slots[at], np.dtype(f"V{size}"))
                if is_cut and not (
                    isinstance(slots[at].value, Poison)
                    or is_unset(slots[at].value)
                    or self.is_draft
                ):
                    raise UnreadableError(HIDDEN_FLOAT)
            self.contents[block] = Contents(
                {k: x for k, x in slots.items() if k not in covered}, arrays
            )

    def _is_mixed(self, block: Block, offset: Integer, dtype: Dtype) -> bool:
        """Whether something of another type, or at another offset, lies in the way."""
        if self.is_draft and isinstance(offset, Sum) and dtype in block.dtypes:
            return False
        others = self._dtypes_at(block, offset, dtype.itemsize) - {dtype}
        covering = self.overlapping(block, offset, dtype.itemsize)
        return bool(others) or any(isinstance(at - offset, int) for at in covering)

    def _dtypes_at(
        self, block: Block, offset: Integer, size: int, voids: bool = False
    ) -> set[Dtype]:
        """Those of the arrays that hold anything in a range."""
        found = set()
        low, high = ints.bounds(self.g, offset)
        stride, constant = ints.stride_of(offset), ints.constant_of(offset)
        for dtype, first, last, step in block.spans:
            if _meet(
                first - high,
                last - low,
                math.gcd(stride, step),
                first - constant,
                dtype.itemsize,
                size,
            ):
                found.add(dtype)
        near = range(low - 7, high + size)
        for at in near if high + size - low < len(block.points) else block.points:
            if at in block.points:
                itemsize = block.points[at].itemsize
                if _meet(at - high, at - low, stride, at - constant, itemsize, size):
                    found.add(block.points[at])
        return {dtype for dtype in found if voids or dtype.kind != "V"}

    def _claim(self, block: Block, offset: Integer, dtype: Dtype, count: int = 1) -> None:
        """Note where an array is used. Arrays of two dtypes must not stand for the same bytes."""
        if dtype == POINTER:
            self.element(NULL, dtype)
        if dtype.kind != "V":
            block.dtypes.add(dtype)
        if self.is_draft:
            return
        size = count * dtype.itemsize
        has_others = len(block.dtypes) > 1 or any(x.dtype != dtype for x in block.spans)
        if has_others and self._dtypes_at(block, offset, size, voids=True) - {dtype}:
            if isinstance(offset, int) or len(block.spans) == 1:
                raise NeedsValuesError(HIDDEN_FLOAT)
            raise NeedsValuesError(_TWO_TYPES.format(block.name))
        if isinstance(offset, int) and count == 1:
            block.points[offset] = dtype
        else:
            low, high = ints.bounds(self.g, offset)
            stride = math.gcd(ints.stride_of(offset), dtype.itemsize * (count > 1))
            low += (ints.constant_of(offset) - low) % stride
            block.spans.add(Span(dtype, low, high + size - dtype.itemsize, stride))


def _meet(low: int, high: int, stride: int, phase: int, a_size: int, b_size: int) -> bool:
    """Whether two ranges overlap at a gap, a's start less b's, of `phase` plus some strides."""
    low, high = max(low, 1 - a_size), min(high, b_size - 1)
    return low + ((phase - low) % stride if stride else 0) <= high


def _fits(offset: int, slot: Slot, whole: Dtype) -> bool:
    return 0 <= offset <= whole.itemsize - slot.dtype.itemsize


def _is_address(slot: Slot, dtype: Dtype) -> bool:
    """A pointer may be moved as an integer."""
    return isinstance(slot.value, (Pointer, Choice)) and dtype.itemsize == 8 and dtype.kind != "f"


class _Offender(NamedTuple):
    """The error for the index that was checked, as that of the first or the last element."""

    error: Callable[[int], Exception]
    count: int  # type: ignore[assignment]

    def __call__(self, checked: int) -> Exception:
        return self.error(_FAR - checked if checked > _FAR else checked + self.count - 1)
