"""A compiled program as the body of an XLA custom call, which `custom_calls.handlers` runs.

One piece of machine code serves every program: it finds an arena, lists the addresses and calls
the program's native entry. Python runs only to make an exception, or for a Python kernel.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule.backends.cpu.passes.memory import ALIGNMENT
from ferrule.backends.cpu.runtime.executable import NativeEntry
from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import I8, I32, I64, PTR, Function, Module, Value, constant
from ferrule.backends.xla.custom_calls import handlers
from ferrule.backends.xla.custom_calls.failures import Site
from ferrule.core.memory import array_at
from ferrule.embedding.pieces import Piece
from ferrule.jitting.runner import executable_of

_NULL = constant(0, PTR)
_SPARE_ARENA = Value("@spare_arena", PTR)
_NO_MEMORY = -1

# What a failed body leaves for the handler, which asks next on the same thread.
_details: dict[int, Any] = {}


class CustomCall:
    """A piece of known sizes as a custom call through the FFI of JAX's XLA, on the CPU.

    Call `target` with the piece's operands and results, and with the int64 array `words` as the
    attribute of that name. Keep this object for as long as XLA may make the call.
    """

    def __init__(self, piece: Piece) -> None:
        handlers.register("cpu")
        self.target = handlers.host_target("cpu")
        native = executable_of(piece.program).native()
        words, self._held = _in_python(piece) if native is None else _natively(piece, native)
        self.words = np.array(words, np.int64)
        if native is not None:  # frees the spare arena, which only this program may need so large
            weakref.finalize(self, _body()[1]).atexit = False

    @classmethod
    def of(cls, piece: Piece) -> CustomCall:
        """The call for `piece`, which is made only once for each program."""
        derived = piece.program.derived
        if "custom call" not in derived:
            derived["custom call"] = cls(piece)
        return derived["custom call"]

    def __call__(self) -> None:
        """Does nothing. JAX keeps an object alive for an executable only if it is callable."""


def _natively(piece: Piece, native: NativeEntry) -> tuple[list[int], object]:
    def describe(status: int) -> BaseException:
        if status == _NO_MEMORY:
            return MemoryError(f"no memory for {native.arena_bytes} bytes of scratch")
        return native.error(status, *_details.pop(threading.get_ident()))

    site = Site(describe)
    fixed = [array.ctypes.data for array in native.fixed]
    size = 2 * ALIGNMENT + native.arena_bytes
    count = len(piece.input_types) + len(piece.output_types)
    body = _body()[0].address("body")
    return [body, site.number, native.address, size, count, len(fixed), *fixed], site


def _in_python(piece: Piece) -> tuple[list[int], object]:
    run, count = piece.run.unchecked, len(piece.input_types)
    types = [*piece.input_types, *piece.output_types]
    # An object that a forward pass keeps for the backward pass lives as long as its results do.
    latest: list[np.ndarray] = []

    @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p), *[ctypes.c_void_p] * 2)
    def body(buffers: Sequence[int | None], words: int, stream: int) -> int:
        try:
            arrays = [array_at(buffers[number], type) for number, type in enumerate(types)]
            run(arrays[:count], arrays[count:])
            latest[:] = arrays[count:]
        except BaseException as error:
            _details[threading.get_ident()] = error
            return 1
        return 0

    site = Site(lambda status: _details.pop(threading.get_ident()))
    return [_address(body), site.number], (site, body)


def _address(function: ctypes._CData) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
def _note_failure(first: int, second: int) -> None:
    _details[threading.get_ident()] = first, second


@link.once
def _body() -> tuple[link.Library, Callable[[], None]]:
    """The code, and a function that frees its spare arena."""
    module = Module()
    module.declare("@spare_arena = internal global ptr null, align 8")
    f = module.function("body", "i32", [PTR, PTR, PTR], internal=False)
    buffers, words, _ = f.parameters
    entry, size, count, num_fixed = (f.load(f.offset(words, "i64", n), I64) for n in range(4))

    last = f.binary("add", count, num_fixed)
    addresses = f.emit(f"alloca ptr, {f.binary('add', last, constant(1, I64))}", PTR)
    _copy_words(f, buffers, addresses, count)
    _copy_words(f, f.offset(words, "i64", 4), f.offset(addresses, "ptr", count), num_fixed)
    block = _take_block(f, size)
    # Windows has no `aligned_alloc`, so the arena starts at the block's next cache line.
    beyond = f.offset(block, "i8", ALIGNMENT)
    arena = f.call("llvm.ptrmask.p0.i64", PTR, beyond, constant(-ALIGNMENT, I64))
    f.store(constant(0, I8._replace(lanes=ALIGNMENT)), arena)
    f.store(arena, f.offset(addresses, "ptr", last))

    status = f.call(f.cast("inttoptr", entry, "ptr"), I32, addresses)
    with f.when(f.compare("icmp ne", status, constant(0, I32)), rare=True):
        f.call("note_failure", None, *(f.load(f.offset(arena, "i64", n), I64) for n in range(2)))
    f.call("free", None, _exchange_spare(f, block))
    f.ret(status)

    release = module.function("release", "void", [], internal=False)
    release.call("free", None, _exchange_spare(release, _NULL))
    release.ret()
    imports = {"note_failure": _address(_note_failure)}
    library = link.load(link.compile_object(module.text()), imports, ["body", "release"])
    return library, ctypes.CFUNCTYPE(None)(library.address("release"))


def _copy_words(f: Function, source: Value, target: Value, count: Value) -> None:
    with f.count(0, count) as number:
        f.store(f.load(f.offset(source, "ptr", number), PTR), f.offset(target, "ptr", number))


def _take_block(f: Function, size: Value) -> Value:
    """Memory that starts with its own size: the spare block, unless that is in use or too small."""
    spare, cell, done = _exchange_spare(f, _NULL), f.alloca(PTR), f.new_label()
    f.store(spare, cell)
    with f.when(f.compare("icmp ne", spare, _NULL)):
        f.leave_if(f.compare("icmp sge", f.load(spare, I64), size), done)
        f.call("free", None, spare)
    block = f.call("malloc", PTR, size)
    with f.when(f.compare("icmp eq", block, _NULL), rare=True):
        f.ret(constant(_NO_MEMORY, I32))
    f.store(size, block)
    f.store(block, cell)
    f.start(done)
    return f.load(cell, PTR)


def _exchange_spare(f: Function, block: Value) -> Value:
    return f.emit(f"atomicrmw xchg {_SPARE_ARENA}, {block} acq_rel", PTR)
