"""Loads and stores through pointers, of any type, and the copies and fills of ranges of bytes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from ferrule.frontends.llvm import integers as ints
from ferrule.frontends.llvm.graph import NeedsValuesError, UnreadableError
from ferrule.frontends.llvm.integers import Comparison, Integer, Truth
from ferrule.frontends.llvm.loops import repeat
from ferrule.frontends.llvm.machine import Machine
from ferrule.frontends.llvm.syntax import Type
from ferrule.frontends.llvm.values import (
    Aggregate,
    Block,
    Choice,
    Dtype,
    Pointer,
    Poison,
    Span,
    Value,
    options_of,
)

BYTE = np.dtype(np.int8)
# Up to this size, a range is copied as scalars.
_MOST_BYTES_BY_PIECES = 256
# The members of a larger struct would take long to list.
_LARGEST_STRUCT = 2**20


def dtype_of(type: Type) -> Dtype:
    if type.dtype is None:
        raise UnreadableError(f"Ferrule has no type for {type.name}. Use double or int64_t")
    return type.dtype


def through(m: Machine, pointer: Value, use: Callable[[Block, Integer], Value]) -> Value:
    """`use(block, offset)`, for whichever block `pointer` points into."""
    if isinstance(pointer, Pointer) and pointer.block is not None:
        return use(pointer.block, pointer.offset)
    if not isinstance(pointer, (Pointer, Choice)):
        reason = "an address is made from a number, or a pointer is used before it is set"
        raise pointer.error() if isinstance(pointer, Poison) else UnreadableError(reason)
    valid = []
    for test, x in options_of(pointer):
        if x.block is not None and m.has(x.block):
            valid.append((test, x))
        else:
            error = m.failure(IndexError, "a pointer that is null or freed is used")
            m.require(ints.negation(m.g, test), error)
    if not valid:
        raise UnreadableError("a pointer that is null or freed is used. Allocate its memory first")

    def among(options: Sequence[tuple[Truth, Pointer]]) -> Value:
        (test, first), *rest = options
        return m.choose(test if rest else True, lambda: through(m, first, use), lambda: among(rest))

    return among(valid)


@functools.lru_cache(256)
def runs_of(type: Type) -> list[Span]:
    """For `Block.runs`. An array of structs has none, since an index leads from one to the next."""

    def repeats_struct(type: Type) -> bool:
        is_repeated = (type.count or 0) > 1 and len(
            {x.name for _, x in type.members[0].scalars()}
        ) > 1
        return is_repeated or any(map(repeats_struct, type.members))

    if type.count is not None or not 8 < type.size <= _LARGEST_STRUCT or repeats_struct(type):
        return []
    groups = [list(x) for _, x in itertools.groupby(type.scalars(), lambda x: x[1].name)]
    if len(groups) == 1 or any(x[0][1].dtype is None for x in groups):
        return []
    return [Span(dtype_of(x[0][1]), x[0][0], x[-1][0], x[0][1].size) for x in groups if x[1:]]


def _confined(m: Machine, block: Block, offset: Integer, dtype: Dtype) -> Integer:
    """An index into an array in a struct is checked against that array, and not the struct."""
    g, stride = m.g, ints.stride_of(offset)
    for run in block.runs if stride else ():
        # Fortran counts from 1, so the constant part may lie just before the array.
        is_near = run.low - stride <= ints.constant_of(offset) <= run.high
        index, last = (
            ints.exact_quotient(offset - run.low, run.stride),
            (run.high - run.low) // run.stride,
        )
        if run.dtype == dtype and is_near and stride <= run.high - run.low and index is not None:
            index = ints.signed(g, index, 64)
            tests = (
                ints.compare(g, Comparison("le", False, 64, *x))
                for x in ((0, index), (index, last))
            )
            if (is_inside := ints.conjunction(g, *tests)) is not True:
                m.require(
                    is_inside, m.failure(IndexError, "an index is outside an array in a struct")
                )
                return ints.minimum(g, ints.maximum(g, index, 0), last) * run.stride + run.low
    return offset


def load_scalar(m: Machine, pointer: Value, dtype: Dtype, start: Integer = 0) -> Value:
    def read(block: Block, offset: Integer) -> Value:
        _require_written(m, block, offset + start)
        return m.memory.load(block, _confined(m, block, offset + start, dtype), dtype)

    return through(m, pointer, read)


def store_scalar(
    m: Machine, pointer: Value, dtype: Dtype, value: Value, start: Integer = 0
) -> None:
    def write(block: Block, offset: Integer) -> None:
        _require_writable(block)
        m.memory.store(block, _confined(m, block, offset + start, dtype), dtype, value)
        if block.stale is not None:
            m.memory.store(block.stale, offset + start, BYTE, 0)

    through(m, pointer, write)


def load(m: Machine, pointer: Value, type: Type) -> Value:
    if type.members or not type.size:
        return Aggregate((at, load_scalar(m, pointer, dtype_of(x), at)) for at, x in type.scalars())
    value = load_scalar(m, pointer, dtype_of(type))
    return ints.against_zero(m.g, "ne", value, 8) if type.bits == 1 else value


def store(m: Machine, pointer: Value, type: Type, value: Value) -> None:
    if isinstance(value, Poison) and type.members:
        raise value.error()
    if type.members or not type.size:
        for at, member in type.scalars():
            store_scalar(m, pointer, dtype_of(member), (value or {}).get(at), at)
    else:
        value = ints.from_truth(m.g, value) if type.bits == 1 else value
        store_scalar(m, pointer, dtype_of(type), value)


def _kept_state(block: Block) -> str:
    return (
        f"{block.name} keeps state between calls, which Ferrule cannot see. Make it a constant, a "
        "local variable, or an operand and a result"
    )


def _require_writable(block: Block) -> None:
    if block.is_read_only:
        raise UnreadableError(_kept_state(block))


def _require_written(m: Machine, block: Block, offset: Integer) -> None:
    """A global that changes may serve as scratch, if this call sets whatever it reads."""
    if block.stale is not None:
        flag = m.memory.load(block.stale, offset, BYTE)
        is_written = ints.against_zero(m.g, "eq", flag, 8)
        if is_written is False and not m.memory.is_draft:
            raise UnreadableError(_kept_state(block))
        m.require(is_written, m.failure(NotImplementedError, _kept_state(block)))


def _dtypes(m: Machine, block: Block) -> set[Dtype]:
    return block.dtypes | {slot.dtype for slot in m.memory.of(block).slots.values()}


def _each_element(
    m: Machine, block: Block, size: Integer, body: Callable[[Dtype, Integer], object]
) -> None:
    """`body(dtype, offset)` for a range of a block, which must hold just one dtype."""
    dtype, *others = _dtypes(m, block) or [None]
    count = None if others or dtype is None else ints.exact_quotient(size, dtype.itemsize)
    if dtype is None or count is None:
        raise NeedsValuesError(
            f"a range of {block.name} is copied or filled, whose types cannot be told. Write a "
            "loop over its elements"
        )
    repeat(m, count, lambda i: body(dtype, i * dtype.itemsize))


def fill(m: Machine, pointer: Value, byte: Value, size: Integer) -> None:
    """`memset`."""
    if not isinstance(byte, int):
        raise NeedsValuesError("memset is given a byte that depends on values. Write a loop")

    def write(block: Block, offset: Integer) -> None:
        def element(dtype: Dtype, at: Integer) -> None:
            value = np.frombuffer(bytes([byte % 256]) * dtype.itemsize, dtype)[0]
            value = value if dtype.kind == "f" else int(value)
            store_scalar(m, Pointer(block, offset), dtype, value, at)

        _require_writable(block)
        block.may_be_unset = False
        if byte == 0 and isinstance(size, int):
            for each in filter(None, (block, block.stale)):
                m.memory.clear(each, offset, size)
        elif byte or _dtypes(m, block):
            _each_element(m, block, size, element)

    if size != 0:
        through(m, pointer, write)


def copy(m: Machine, target: Value, source: Value, size: Integer) -> None:
    """`memmove`."""

    def between(block: Block, offset: Integer, origin: Block, start: Integer) -> None:
        _require_writable(block)
        block.may_be_unset &= origin.may_be_unset
        memory, dtypes = m.memory, _dtypes(m, origin)
        is_inside = memory.is_inside(origin, start, size) if isinstance(size, int) else False
        is_scalars = is_inside and not memory.of(origin).arrays and isinstance(start, int)
        if not dtypes and origin.stale is None and (is_inside or not isinstance(size, int)):
            if isinstance(size, int):
                list(memory.pieces(origin, start, size))  # which notes that nothing may be there
            fill(m, Pointer(block, offset), 0, size)
        elif isinstance(size, int) and (
            is_scalars or size <= _MOST_BYTES_BY_PIECES or len(dtypes) > 1
        ):
            if not is_inside:
                unit = min(dtypes or [BYTE], key=lambda dtype: dtype.itemsize)
                m.must_run(memory.index(origin, start, unit, max(size // unit.itemsize, 1)))
            pieces = list(memory.pieces(origin, start, size))
            for at in [at for at, _ in pieces] or [0]:
                _require_written(m, origin, start + at)
            memory.write_pieces(block, offset, size, pieces)
            if block.stale is not None:
                memory.clear(block.stale, offset, size)
        elif (
            isinstance(size, int)
            and len(dtypes) == 1
            and not (origin.stale or block.stale)
            and not size % min(dtypes).itemsize
        ):
            count = size // (dtype := dtypes.pop()).itemsize
            memory.write_array(block, offset, memory.read_array(origin, start, dtype, count), count)
        elif block is origin:
            spare = m.allocate("a copy", block.size)
            between(spare, 0, origin, start)
            between(block, offset, spare, 0)
        else:

            def element(dtype: Dtype, at: Integer) -> None:
                value = load_scalar(m, Pointer(origin, start), dtype, at)
                store_scalar(m, Pointer(block, offset), dtype, value, at)

            _each_element(m, origin, size, element)

    if size != 0:
        through(m, target, lambda *to: through(m, source, lambda *at: between(*to, *at)))
