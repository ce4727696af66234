"""Bodies that call machine code with no Python in between: on the host, or on a CUDA stream.

A body's code depends only on how many arguments of which types it passes. Addresses, sizes and
values are its words, so a handful of bodies serve every program, and they stay loaded.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.cpu.runtime import pool
from ferrule.backends.llvm import cpython, link
from ferrule.backends.llvm.builder import I32, I64, PTR, Function, Module, Type, Value, constant
from ferrule.backends.xla.custom_calls import driver
from ferrule.backends.xla.custom_calls.frames import differs, item, variable
from ferrule.core.memory import array_bytes
from ferrule.core.types import ShapedArray
from ferrule.primitives.native import Pointer
from ferrule.system.threads import thread_count

_CACHE_LINE = 64
_HEADER_WORDS = cpython.STATUS + 1
_CHUNKS_FOR_EACH_THREAD = 4


class Body(NamedTuple):
    """`scratch` lists results to ask of XLA after the equation's own, which nothing else reads."""

    address: int
    words: Sequence[int]
    scratch: Sequence[ShapedArray] = ()


def on_each_item(
    address: int,
    batch: tuple[int, ...],
    arrays: Sequence[ShapedArray],
    num_operands: int,
    scratch: Sequence[ShapedArray],
    values: Sequence[Any],
    aliases: tuple[tuple[int, int], ...],
    parallel: bool,
) -> Body:
    """A `native_call`. `arrays` are the types of its operands and then of its results."""
    count = math.prod(batch)
    threads = thread_count() if parallel and count > 1 else 1
    chunks = min(count, threads * _CHUNKS_FOR_EACH_THREAD) if threads > 1 else 1
    steps = [array_bytes(x) // max(count, 1) for x in arrays]
    rooms = [-(-array_bytes(x) // _CACHE_LINE) * _CACHE_LINE for x in scratch]
    pairs = tuple((num_operands + result, operand) for result, operand in aliases)
    body = _batch_body(len(arrays), len(scratch), _types(values), pairs, threads > 1)
    words = [address, count, chunks, *steps, *rooms, *map(_word, values)]
    return Body(body.address("body"), words, [ShapedArray((threads, n), np.uint8) for n in rooms])


def through_launcher(address: int, count: int, passed: range, values: Sequence[Any]) -> Body:
    """A host function that takes the stream and the batch count before the usual arguments."""
    body = _launcher_body(passed, _types(values))
    return Body(body.address("body"), [address, count, *map(_word, values)])


def launching(
    kernel_cell: int, shape: Sequence[int], count: int, passed: range, values: Sequence[Any]
) -> Body:
    """The `CUkernel` that will be at `kernel_cell`; `shape` is grid, block and shared bytes."""
    words = [kernel_cell, *shape, passed.start, len(passed), len(values), count]
    return Body(_launch_body().address("body"), [*words, *map(_word, values)])


def doing_nothing() -> Body:
    """CUDA refuses a launch with no threads."""
    return Body(_empty_body().address("body"), [])


def load_body(write: Callable[[Function], None], imports: dict[str, int]) -> link.Library:
    """The function `body` of this library is what `write` puts in it."""
    f = Module().function("body", "i32", [PTR, PTR, PTR], internal=False)
    write(f)
    return link.load(link.compile_object(f.module.text()), imports, ["body"])


def _word(value: Any) -> int:
    """A word whose first bytes are the value, in its own width or, for an integer, any wider."""
    if isinstance(value, Pointer):
        return value.address
    dtype, number = np.dtype(value[0]), value[1]
    if dtype.kind == "f":
        return int(dtype.type(number).view(f"i{dtype.itemsize}"))
    return (int(number) + 2**63) % 2**64 - 2**63


def _types(values: Sequence[Any]) -> tuple[Type, ...]:
    def type_of(value: Any) -> Type:
        if isinstance(value, Pointer):
            return PTR
        dtype = np.dtype(value[0])
        if dtype.kind == "f":
            return Type("double" if dtype.itemsize == 8 else "float")
        return I64 if dtype.itemsize == 8 else I32  # C passes anything narrower as an int

    return tuple(map(type_of, values))


def _values(f: Function, words: Value, first: int, types: Sequence[Type]) -> list[Value]:
    return [f.load(f.offset(words, "i64", n), type) for n, type in enumerate(types, first)]


@functools.cache
def _batch_body(
    num_arrays: int,
    num_scratch: int,
    types: tuple[Type, ...],
    aliases: tuple[tuple[int, int], ...],
    threaded: bool,
) -> link.Library:
    """Its words: function, count, chunks, each buffer's step in bytes, and the values."""

    def write(f: Function) -> None:
        buffers, words, _ = f.parameters
        _write_chunk(f.module, num_arrays, num_scratch, types, aliases)
        for result, operand in aliases:
            # XLA gives both one buffer, but copies of a device's buffers are separate.
            to, source = item(f, buffers, result), item(f, buffers, operand)
            with f.when(f.compare("icmp ne", to, source)):
                size = f.binary("mul", item(f, words, 1, I64), item(f, words, 3 + result, I64))
                f.call("memcpy", PTR, to, source, size)
        status, shared = variable(f, constant(0, I32)), f.alloca(PTR, 3)
        for n, pointer in enumerate([buffers, words, status]):
            f.store(pointer, f.offset(shared, "ptr", n))
        if threaded:
            # A header of zeros tells the pool that its caller is not Python.
            header, chunks = f.alloca(I64, _HEADER_WORDS), item(f, words, 2, I64)
            f.do(f"store [{_HEADER_WORDS} x i64] zeroinitializer, {header}")
            f.call("ferrule_parallel", None, Value("@chunk", PTR), shared, chunks, header)
        else:
            f.call("chunk", None, shared, constant(0, I64), constant(0, I64))
        f.ret(f.load(status, I32))

    return load_body(write, pool.imports() if threaded else {})


def _write_chunk(
    module: Module,
    num_arrays: int,
    num_scratch: int,
    types: Sequence[Type],
    aliases: Sequence[tuple[int, int]],
) -> None:
    """A task for the pool: one thread's run of items, which ends at the first that fails."""
    f = module.function("chunk", "void", [PTR, I64, I64])
    shared, chunk, thread = f.parameters
    buffers, words, status = (item(f, shared, n) for n in range(3))
    count, chunks = item(f, words, 1, I64), item(f, words, 2, I64)
    start, stop = (
        f.binary("sdiv", f.binary("mul", count, edge), chunks)
        for edge in (chunk, f.binary("add", chunk, constant(1, I64)))
    )
    in_place = {operand: result for result, operand in aliases}

    def block(n: int, index: Value) -> Value:
        step = item(f, words, 3 + n, I64)
        return f.offset(item(f, buffers, n), "i8", f.binary("mul", index, step))

    work = [block(num_arrays + n, thread) for n in range(num_scratch)]
    values = _values(f, words, 3 + num_arrays + num_scratch, types)
    with f.count(start, stop) as index:
        blocks = [block(in_place.get(n, n), index) for n in range(num_arrays)]
        returned = f.call(f.load(words, PTR), I32, *blocks, *work, *values)
        with f.when(differs(f, returned, 0), rare=True):
            f.do(f"store atomic {returned}, {status} monotonic, align 4")
            f.ret()


@functools.cache
def _launcher_body(passed: range, types: tuple[Type, ...]) -> link.Library:
    """Its words: function, count and the values."""

    def write(f: Function) -> None:
        buffers, words, stream = f.parameters
        arguments = [item(f, buffers, n) for n in passed] + _values(f, words, 2, types)
        f.ret(f.call(f.load(words, PTR), I32, stream, item(f, words, 1, I64), *arguments))

    return load_body(write, {})


@functools.cache
def _launch_body() -> link.Library:
    """Its words: the kernel's cell, seven of shape, the first buffer, two lengths, count, values.

    The driver wants the address of each argument, and has copied them all when it returns.
    """

    def write(f: Function) -> None:
        buffers, words, stream = f.parameters
        shape = _values(f, words, 1, [I32] * 7)
        first, num_buffers, num_values = _values(f, words, 8, [I64] * 3)
        buffers = f.offset(buffers, "ptr", first)
        room = f.binary("add", f.binary("add", num_buffers, num_values), constant(1, I64))
        arguments = f.emit(f"alloca ptr, {room}", PTR)
        f.store(f.offset(words, "i64", 11), arguments)
        pointers = f.offset(arguments, "ptr", 1)
        with f.count(0, num_buffers) as n:
            f.store(f.offset(buffers, "ptr", n), f.offset(pointers, "ptr", n))
        rest, values = f.offset(pointers, "ptr", num_buffers), f.offset(words, "i64", 12)
        with f.count(0, num_values) as n:
            f.store(f.offset(values, "i64", n), f.offset(rest, "ptr", n))
        kernel = f.load(f.load(words, PTR), PTR)
        extra = constant(0, PTR)
        f.ret(driver.emit_call(f, "cuLaunchKernel", kernel, *shape, stream, arguments, extra))

    return load_body(write, driver.IMPORTS)


@functools.cache
def _empty_body() -> link.Library:
    return load_body(lambda f: f.ret(constant(0, I32)), {})
