"""`push` and `pop` in machine code, on the cells that `primitives/opaque.py` describes."""

from __future__ import annotations

from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import I32, I64, PTR, Function, Module, Value, constant
from ferrule.core.primitive import Params
from ferrule.core.source import located
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.native import NativeFunction
from ferrule.primitives.opaque import BYTES, DTYPE, HEADER, PREVIOUS, REST
from ferrule.primitives.stacks import LATEST, RELEASE, STACK

_NULL = constant(0, PTR)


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
    cell = f.call("malloc", PTR, f.binary("add", size, constant(8 * len(HEADER), I64)))
    with f.when(f.compare("icmp eq", cell, _NULL), rare=True):
        f.ret(constant(1, I32))
    arena = f.load(arena, PTR)
    # Several threads may apply one pullback, and so push into one arena.
    previous = f.emit(f"atomicrmw xchg {_word(f, arena, LATEST)}, {cell} acq_rel", PTR)
    f.store(Value("@release", PTR), _word(f, arena, RELEASE))
    header = {REST: f.load(stack, PTR), PREVIOUS: previous, BYTES: size, DTYPE: character}
    for number, value in header.items():
        f.store(value, _word(f, cell, number))
    f.call("memcpy", PTR, _word(f, cell, len(HEADER)), row, size)
    f.store(cell, result)
    f.ret(constant(0, I32))


def _write_pop(f: Function) -> None:
    _, stack, rest, row, size = f.parameters
    cell = f.load(stack, PTR)
    with f.when(f.compare("icmp eq", cell, _NULL)):
        f.call("memset", PTR, row, constant(0, I32), size)
        f.store(_NULL, rest)
        f.ret(constant(0, I32))
    f.call("memcpy", PTR, row, _word(f, cell, len(HEADER)), size)
    f.store(f.load(_word(f, cell, REST), PTR), rest)
    f.ret(constant(0, I32))


def _write_release(f: Function) -> None:
    latest = f.alloca(PTR)
    f.store(f.parameters[0], latest)
    with f.loop() as done:
        cell = f.load(latest, PTR)
        f.leave_if(f.compare("icmp eq", cell, _NULL), done)
        f.store(f.load(_word(f, cell, PREVIOUS), PTR), latest)
        f.call("free", None, cell)
    f.ret()
