"""`push` and `pop` in machine code, on the cells that `primitives/opaque.py` describes."""

from __future__ import annotations

from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import I32, I64, PTR, Function, Module, Value, constant
from ferrule.core.primitive import Params
from ferrule.core.source import located
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.native import NativeFunction
from ferrule.primitives.opaque import HEADER, REST, TAG
from ferrule.primitives.stacks import LATEST, RELEASE, STACK

_NULL = constant(0, PTR)
# A block starts with the address of the one before it, and the number of its bytes that are taken.
_PREVIOUS, _TAKEN = range(2)
_BLOCK_HEADER, _BLOCK_BYTES = 16, 2**15


def push_call(row: ShapedArray) -> Params:
    """The parameters of a native call that takes the operands of `push`."""
    return _call("push", (STACK,), (row.size * row.dtype.itemsize, ord(row.dtype.char)))


def pop_call(row: ShapedArray) -> Params:
    return _call("pop", (STACK, row), (row.size * row.dtype.itemsize,))


def _call(name: str, results: tuple[ShapedArray, ...], values: tuple[object, ...]) -> Params:
    library = _library()
    return {
        "function": NativeFunction(name, library.address(name), _error, library),
        "batch": (),
        "results": results,
        "scratch": (),
        "values": tuple((INDEX, value) for value in values),
        "aliases": (),
        "parallel": False,
    }


def _error(status: int) -> BaseException:
    return MemoryError(
        located(
            "there is no memory for what this loop saves for its derivative. Take fewer steps, or "
            "move the effects whose results it uses out of the loop, so that it can be run again."
        )
    )


@link.once
def _library() -> link.Library:
    module = Module()
    _write_push(module.function("push", "i32", [PTR] * 4 + [I64] * 2, internal=False))
    _write_pop(module.function("pop", "i32", [PTR] * 4 + [I64], internal=False))
    _write_release(module.function("release", "void", [PTR], internal=False))
    return link.load(link.compile_object(module.text()), {}, ["push", "pop", "release"])


def _word(f: Function, pointer: Value, number: int) -> Value:
    return f.offset(pointer, "i64", number)


def _write_push(f: Function) -> None:
    arena, stack, row, result, size, character = f.parameters
    arena, tag = (
        f.load(arena, PTR),
        f.binary("or", f.binary("shl", size, constant(8, I64)), character),
    )
    usual = constant(_BLOCK_BYTES, I64)
    padded = f.binary("add", size, constant(8 * len(HEADER) + 7, I64))
    cell_bytes = f.binary("and", padded, constant(-8, I64))

    def fill(block: Value, offset: Value) -> None:
        cell = f.offset(block, "i8", offset)
        f.store(f.load(stack, PTR), _word(f, cell, REST))
        f.store(tag, _word(f, cell, TAG))
        _copy(f, _word(f, cell, len(HEADER)), row, size)
        f.store(cell, result)
        f.ret(constant(0, I32))

    # Several threads may apply one pullback, and so push into one arena.
    block = f.emit(f"load atomic ptr, {_word(f, arena, LATEST)} acquire, align 8", PTR)
    with f.when(f.compare("icmp ne", block, _NULL)):
        taken = f.emit(f"atomicrmw add {_word(f, block, _TAKEN)}, {cell_bytes} monotonic", I64)
        with f.when(f.compare("icmp ule", f.binary("add", taken, cell_bytes), usual)):
            fill(block, taken)
    taken = f.binary("add", cell_bytes, constant(_BLOCK_HEADER, I64))
    block = f.call("malloc", PTR, f.select(f.compare("icmp ugt", taken, usual), taken, usual))
    with f.when(f.compare("icmp eq", block, _NULL), rare=True):
        f.ret(constant(1, I32))
    f.store(taken, _word(f, block, _TAKEN))
    previous = f.emit(f"atomicrmw xchg {_word(f, arena, LATEST)}, {block} acq_rel", PTR)
    f.store(previous, _word(f, block, _PREVIOUS))
    f.store(Value("@release", PTR), _word(f, arena, RELEASE))
    fill(block, constant(_BLOCK_HEADER, I64))


def _copy(f: Function, target: Value, source: Value, size: Value) -> None:
    """Most rows are one number, for which a call would cost more than all the rest."""
    is_a_word = f.compare("icmp eq", size, constant(8, I64))
    with f.when(is_a_word):
        word = f.emit(f"load i64, {source}, align 1", I64)
        f.do(f"store {word}, {target}, align 1")
    with f.when(f.compare("icmp ne", size, constant(8, I64))):
        f.call("memcpy", PTR, target, source, size)


def _write_pop(f: Function) -> None:
    _, stack, rest, row, size = f.parameters
    cell = f.load(stack, PTR)
    with f.when(f.compare("icmp eq", cell, _NULL)):
        f.call("memset", PTR, row, constant(0, I32), size)
        f.store(_NULL, rest)
        f.ret(constant(0, I32))
    _copy(f, row, _word(f, cell, len(HEADER)), size)
    f.store(f.load(_word(f, cell, REST), PTR), rest)
    f.ret(constant(0, I32))


def _write_release(f: Function) -> None:
    latest = f.alloca(PTR)
    f.store(f.parameters[0], latest)
    with f.loop() as done:
        block = f.load(latest, PTR)
        f.leave_if(f.compare("icmp eq", block, _NULL), done)
        f.store(f.load(_word(f, block, _PREVIOUS), PTR), latest)
        f.call("free", None, block)
    f.ret()
