"""The three FFI handlers through which XLA makes every one of Ferrule's custom calls.

XLA never forgets a handler, so there is not one for each kernel. What a call does is in its
attribute `words`: the address of a body, the number of a `Site`, and then the body's own words.

    int32_t body(void **buffers, const int64_t *words, void *stream)

`buffers` has the data of the operands and then of the results, without tokens. A status other
than 0 becomes an XLA error, and only then does a handler run Python.

| Target | Platform | The body gets |
|---|---|---|
| `ON_HOST` | cpu | XLA's own buffers |
| `WITH_COPIES` | cuda | copies in host memory, made and copied back on XLA's stream |
| `ON_STREAM` | cuda | device pointers and XLA's stream, whose context is current |
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import I8, I32, I64, PTR, Function, Module, Value, constant
from ferrule.backends.xla.custom_calls import driver, failures, frames
from ferrule.backends.xla.custom_calls.frames import (
    NULL,
    Args,
    Buffer,
    CallFrame,
    differs,
    equals,
    field,
    item,
    read,
    variable,
)
from ferrule.system.libraries import c_library

ON_HOST, WITH_COPIES, ON_STREAM = "ferrule_on_host", "ferrule_with_copies", "ferrule_on_stream"
TARGETS = {"cpu": (ON_HOST,), "cuda": (WITH_COPIES, ON_STREAM)}

_ALIGNMENT = 64
_ENVIRONMENT_WORDS = 32  # room for any platform's fenv_t
_UNEXPLAINED = "a custom call of Ferrule's failed, or was interrupted"

# Switching only the modes is quicker than switching the whole environment, but is newer in C.
_SCOPE = "mode" if hasattr(c_library(), "fesetmode") else "env"
# Python's own. LLVM's way to reset the environment would leave the x87 stack full.
_environment = (ctypes.c_int64 * _ENVIRONMENT_WORDS)()
c_library()[f"feget{_SCOPE}"](_environment)

_lock = threading.Lock()
_registered: set[str] = set()


def host_target(platform: str) -> str:
    """The target whose body sees host memory."""
    return TARGETS[platform][0]


def register(platform: str) -> None:
    """Make the targets of `platform` known to XLA. That of "cuda" needs NVIDIA's driver."""
    from ferrule.backends.xla import runtime

    if platform == "cuda":
        driver.current()
    with _lock:
        if platform not in _registered:
            for target in TARGETS[platform]:
                runtime.register_target(target, address(target), platform)
            _registered.add(platform)


def address(target: str) -> int:
    return _library(target).address(target)


@functools.cache
def _library(target: str) -> link.Library:
    f = Module().function(target, "ptr", [PTR], internal=False)
    frames.answer_handshake(f, f.parameters[0])
    write = {ON_HOST: _on_host, WITH_COPIES: _with_copies, ON_STREAM: _on_stream}[target]
    write(_Call(f))
    code = link.compile_object(f.module.text())
    imports = {"ferrule_environment": ctypes.addressof(_environment)}
    return link.load(code, imports | failures.IMPORTS | driver.IMPORTS, [target])


def _on_host(call: _Call) -> None:
    call.run_on_host(call.gather().data)
    call.finish()


def _on_stream(call: _Call) -> None:
    stream, buffers = frames.stream_of(call.f, call.frame), call.gather()
    with call.in_context_of(stream):
        call.run(buffers.data, stream)
    call.finish()


def _with_copies(call: _Call) -> None:
    f = call.f
    stream, device = frames.stream_of(f, call.frame), call.gather()
    host, block = _host_memory(call, device)

    def copy(name: str, to: Value, source: Value, start: Value | int, stop: Value) -> None:
        with f.count(start, stop) as n:
            size = item(f, device.sizes, n, I64)
            with f.when(differs(f, size, 0)):
                call.drive(name, item(f, to, n), item(f, source, n), size, stream)
        # After a failure too: the host's block must outlast the copies that were begun.
        call.note(driver.emit_call(f, "cuStreamSynchronize", stream), from_driver=True)

    with call.in_context_of(stream):
        copy("cuMemcpyDtoHAsync_v2", host, device.data, 0, device.operands)
        with call.unless_failed():
            call.run_on_host(host)
        copy("cuMemcpyHtoDAsync_v2", device.data, host, device.operands, device.total)
    f.call("free", None, block)
    call.finish()


def _host_memory(call: _Call, device: _Buffers) -> tuple[Value, Value]:
    """A pointer for each of the buffers, and the one block into which they all point."""
    f = call.f
    used = variable(f, constant(0, I64))

    def reserve(n: Value) -> Value:
        start, size = f.load(used, I64), item(f, device.sizes, n, I64)
        last = f.binary("or", f.binary("add", start, size), constant(_ALIGNMENT - 1, I64))
        f.store(f.binary("add", last, constant(1, I64)), used)
        return start

    with f.count(0, device.total) as n:
        reserve(n)
    wanted = f.binary("add", f.load(used, I64), constant(_ALIGNMENT, I64))
    block = f.call("aligned_alloc", PTR, constant(_ALIGNMENT, I64), wanted)
    with f.when(equals(f, block, 0), rare=True):
        call.fail_with("no_memory", "there is no host memory for the copies of a kernel's arrays")
    f.store(constant(0, I64), used)
    pointers = f.emit(f"alloca ptr, {device.total}", PTR)
    with f.count(0, device.total) as n:
        f.store(f.offset(block, "i8", reserve(n)), f.offset(pointers, "ptr", n))
    return pointers, block


class _Buffers(NamedTuple):
    """Arrays of `total` pointers and sizes in bytes, of which the first `operands` are read."""

    data: Value
    sizes: Value
    operands: Value
    total: Value


class _Call:
    """A handler being written. It goes on after a failure, to tidy up, and reports the first."""

    def __init__(self, f: Function) -> None:
        self.f, self.frame = f, f.parameters[0]
        self._words = frames.last_attribute(f, self.frame)
        self._status = variable(f, constant(0, I32))
        self._from_driver = variable(f, constant(0, I32))

    def gather(self) -> _Buffers:
        f = self.f
        sides = [field(f, self.frame, side) for side in (CallFrame.args, CallFrame.rets)]
        counts = [read(f, side, Args.size, I64) for side in sides]
        room = f.binary("add", *counts)
        data, sizes = f.emit(f"alloca ptr, {room}", PTR), f.emit(f"alloca i64, {room}", PTR)
        found, ends = variable(f, constant(0, I64)), []
        for side, count in zip(sides, counts, strict=True):
            with f.count(0, count) as n:
                buffer = item(f, read(f, side, Args.args), n)
                with f.when(differs(f, read(f, buffer, Buffer.dtype, I32), frames.TOKEN)):
                    place = f.load(found, I64)
                    f.store(read(f, buffer, Buffer.data), f.offset(data, "ptr", place))
                    f.store(_size_in_bytes(f, buffer), f.offset(sizes, "i64", place))
                    f.store(f.binary("add", place, constant(1, I64)), found)
            ends.append(f.load(found, I64))
        return _Buffers(data, sizes, *ends)

    def run(self, buffers: Value, stream: Value) -> None:
        f = self.f
        own = f.offset(self._words, "i64", 2)
        self.note(f.call(f.load(self._words, PTR), I32, buffers, own, stream), from_driver=False)

    def run_on_host(self, buffers: Value) -> None:
        """XLA's threads flush subnormal numbers to zero, which no kernel expects."""
        f = self.f
        environment = f.alloca(I64, _ENVIRONMENT_WORDS)
        f.call(f"feget{_SCOPE}", I32, environment)
        f.module.declare("@ferrule_environment = external global i8")
        f.call(f"feset{_SCOPE}", I32, Value("@ferrule_environment", PTR))
        self.run(buffers, NULL)
        f.call(f"feset{_SCOPE}", I32, environment)

    def drive(self, name: str, *arguments: Value) -> None:
        with self.unless_failed():
            self.note(driver.emit_call(self.f, name, *arguments), from_driver=True)

    @contextmanager
    def in_context_of(self, stream: Value) -> Iterator[None]:
        """XLA does not promise that its thread has a current context, which copies need."""
        f = self.f
        context = variable(f, NULL)
        self.drive("cuStreamGetCtx", stream, context)
        self.drive("cuCtxPushCurrent_v2", f.load(context, PTR))
        with self.unless_failed():
            yield
            self.note(driver.emit_call(f, "cuCtxPopCurrent_v2", context), from_driver=True)

    @contextmanager
    def unless_failed(self) -> Iterator[None]:
        with self.f.when(equals(self.f, self.f.load(self._status, I32), 0)):
            yield

    def note(self, status: Value, from_driver: bool) -> None:
        with self.unless_failed():
            self.f.store(status, self._status)
            self.f.store(constant(from_driver, I32), self._from_driver)

    def finish(self) -> None:
        f = self.f
        with self.unless_failed():
            f.ret(NULL)
        error, site = variable(f, NULL), item(f, self._words, 1, I64)
        status, from_driver = f.load(self._status, I32), f.load(self._from_driver, I32)
        f.call("ferrule_report", None, self.frame, site, status, from_driver, error)
        with f.when(differs(f, f.load(error, PTR), 0)):
            f.ret(f.load(error, PTR))
        self.fail_with("unexplained", _UNEXPLAINED)

    def fail_with(self, name: str, text: str) -> None:
        self.f.module.declare(f'@{name} = private constant [{len(text) + 1} x i8] c"{text}\\00"')
        self.f.ret(frames.xla_error(self.f, self.frame, Value(f"@{name}", PTR)))


def _size_in_bytes(f: Function, buffer: Value) -> Value:
    count, listed = len(frames.ELEMENT_BYTES), ", ".join(f"i8 {n}" for n in frames.ELEMENT_BYTES)
    f.module.declare(f"@element_bytes = private constant [{count} x i8] [{listed}]")
    dtype = f.cast("zext", read(f, buffer, Buffer.dtype, I32), "i64")
    # The later types are all of a byte or less, like the boolean that is first.
    known = f.select(f.compare("icmp ult", dtype, constant(count, I64)), dtype, constant(1, I64))
    size = variable(f, f.cast("zext", item(f, Value("@element_bytes", PTR), known, I8), "i64"))
    with f.count(0, read(f, buffer, Buffer.rank, I64)) as axis:
        length = item(f, read(f, buffer, Buffer.dims), axis, I64)
        f.store(f.binary("mul", f.load(size, I64), length), size)
    return f.load(size, I64)
