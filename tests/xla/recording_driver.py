"""A stand-in for NVIDIA's driver, so that the whole launch path runs on XLA's CPU device.

With the fixture `recording_driver`, `jit(f, backend="xla")` writes its module for "cuda", and XLA
calls the real handlers for that platform. They get a stream, and call the functions below, which
record what they are asked and note in `faults` whatever CUDA would refuse or get wrong.

A copy happens only when the stream is synchronised. A launch runs the kernel's own source, built
as C++, one thread after another. So kernels that use barriers or warps cannot run here.
"""

import ctypes
import functools
import re
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import NamedTuple

import pytest

from ferrule.backends.xla import runtime
from ferrule.backends.xla.custom_calls import driver, frames
from ferrule.foreign import building, nvrtc

STREAM, CONTEXT = 0x57EA0000_0010, 0xC0DE0000_0020
INVALID_VALUE, NOT_FOUND, OUT_OF_RESOURCES = 1, 500, 701
ERROR_NAMES = {INVALID_VALUE: b"CUDA_ERROR_INVALID_VALUE", OUT_OF_RESOURCES: b"OUT_OF_RESOURCES"}

AS_CPP = """
#include <math.h>
#include <stdint.h>
#include <algorithm>
#include <utility>
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
using std::min; using std::max;
static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;
template <class T> T atomicAdd(T *to, T x) { T old = *to; *to += x; return old; }
%s
template <class... A, size_t... N>
void one_thread(void (*f)(A...), void **arguments, std::index_sequence<N...>) {
    f(*static_cast<A *>(arguments[N])...);
}
template <class... A> void every_thread(void (*f)(A...), const unsigned *s, void **arguments) {
    gridDim = {s[0], s[1], s[2]}, blockDim = {s[3], s[4], s[5]};
    for (unsigned b = 0; b < s[0] * s[1] * s[2]; b++)
        for (unsigned t = 0; t < s[3] * s[4] * s[5]; t++) {
            blockIdx = {b %% s[0], b / s[0] %% s[1], b / s[0] / s[1]};
            threadIdx = {t %% s[3], t / s[3] %% s[4], t / s[3] / s[4]};
            one_thread(f, arguments, std::index_sequence_for<A...>());
        }
}
"""
ENTRY = 'extern "C" void run_%d(const unsigned *s, void **a) { every_thread(%s, s, a); }\n'


class Launch(NamedTuple):
    """`arguments` has the bytes of each, in the widths that the kernel declares."""

    symbol: str
    grid: tuple
    block: tuple
    shared: int
    stream: int
    arguments: list


class Kernel(NamedTuple):
    symbol: str
    widths: list
    run: object


def prototype(*types):
    """Makes a method one of the driver's functions, as cuda.h declares it."""

    def decorate(method):
        method.prototype = CFUNCTYPE(c_int, *types)
        return method

    return decorate


class RecordingLibrary:
    """Kernels stay loaded for the life of a process, so there is only one of these."""

    def __init__(self):
        self.functions, self.sources, self.libraries, self.kernels = {}, {}, [], []
        self.reset()

    def reset(self):
        self.calls, self.launches, self.faults, self.pending = [], [], [], []
        self.contexts, self.failing, self.capability = {}, {}, (8, 6)

    def __getitem__(self, name):
        if name not in self.functions:
            method = getattr(self, name)
            self.functions[name] = method.prototype(functools.partial(self.answer, name, method))
        return self.functions[name]

    def answer(self, name, method, *arguments):
        self.calls.append(name)
        try:
            return self.failing.get(name) or method(*arguments) or 0
        except Exception as fault:
            self.faults.append(f"{name}: {fault!r}")
            return INVALID_VALUE

    def stack(self):
        return self.contexts.setdefault(threading.get_ident(), [])

    def enqueue(self, stream, to, source, size):
        assert (stream, self.stack()[-1:]) == (STREAM, [CONTEXT]) and to and source and size
        self.pending.append((to, source, size))

    def drain(self):
        while self.pending:
            ctypes.memmove(*self.pending.pop(0))

    @prototype(c_uint)
    def cuInit(self, flags):
        assert flags == 0

    @prototype(POINTER(c_int), c_int)
    def cuDeviceGet(self, device, ordinal):
        device[0] = 40 + ordinal

    @prototype(POINTER(c_int), c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = dict(zip((75, 76), self.capability, strict=True))[attribute]
        assert device == 40

    @prototype(c_int, POINTER(c_char_p))
    def cuGetErrorName(self, status, text):
        text[0] = ERROR_NAMES.get(status)

    @prototype(c_int, POINTER(c_char_p))
    def cuGetErrorString(self, status, text):
        text[0] = None

    @prototype(POINTER(c_void_p), c_void_p, c_void_p, c_void_p, c_uint, c_void_p, c_void_p, c_uint)
    def cuLibraryLoadData(self, library, code, *options):
        assert not any(options)
        # In steps, so that nothing is read past the end of a cubin that is shorter.
        (cubin,) = [
            known
            for known in self.sources
            if all(
                ctypes.string_at(code + n, len(part := known[n : n + 64])) == part
                for n in range(0, len(known), 64)
            )
        ]
        self.libraries.append(self.sources[cubin])
        library[0] = len(self.libraries)

    @prototype(POINTER(c_void_p), c_void_p, c_char_p)
    def cuLibraryGetKernel(self, kernel, library, name):
        text, entries = self.libraries[library - 1]
        symbols = [symbol for symbol in entries if not symbol.startswith("_Z")]
        code = AS_CPP % text + "".join(ENTRY % pair for pair in enumerate(symbols))
        built = building.build(building.CPP, code, ["-O0", "-std=c++17"]).library
        for number, symbol in enumerate(symbols):
            if entries[symbol].name == name.decode():
                widths = [int(re.sub(r"\D", "", x)) // 8 for x in entries[symbol].parameters]
                self.kernels.append(Kernel(symbol, widths, built[f"run_{number}"]))
                kernel[0] = len(self.kernels)
                return 0
        return NOT_FOUND

    @prototype(c_void_p, POINTER(c_void_p))
    def cuStreamGetCtx(self, stream, context):
        context[0] = {STREAM: CONTEXT}[stream]

    @prototype(c_void_p)
    def cuCtxPushCurrent_v2(self, context):
        self.stack().append(context)

    @prototype(POINTER(c_void_p))
    def cuCtxPopCurrent_v2(self, context):
        assert not self.pending, "the handler returns, and frees memory that a copy still needs"
        context[0] = self.stack().pop()

    @prototype(c_void_p, c_void_p, c_size_t, c_void_p)
    def cuMemcpyDtoHAsync_v2(self, to, source, size, stream):
        self.enqueue(stream, to, source, size)
        ctypes.memset(to, 0xFF, size)

    @prototype(c_void_p, c_void_p, c_size_t, c_void_p)
    def cuMemcpyHtoDAsync_v2(self, to, source, size, stream):
        self.enqueue(stream, to, source, size)

    @prototype(c_void_p, c_void_p, c_size_t, c_void_p)
    def cuMemcpyDtoDAsync_v2(self, to, source, size, stream):
        self.enqueue(stream, to, source, size)
        self.drain()

    @prototype(c_void_p)
    def cuStreamSynchronize(self, stream):
        assert stream == STREAM
        self.drain()

    @prototype(c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(self, kernel, *rest):
        *shape, shared, stream, arguments, extra = rest
        assert (stream, self.stack()[-1:], extra) == (STREAM, [CONTEXT], None)
        assert kernel and all(shape)
        self.last_kernel = kernel
        symbol, widths, run = self.kernels[kernel - 1]
        given = [ctypes.string_at(arguments[n], width) for n, width in enumerate(widths)]
        grid, block = tuple(shape[:3]), tuple(shape[3:])
        self.launches.append(Launch(symbol, grid, block, shared, stream, given))
        run((c_uint * 6)(*shape), arguments)


LIBRARY = RecordingLibrary()
Handler = CFUNCTYPE(c_void_p, c_void_p)
one_stream = threading.RLock()
shims = []


@dict(frames.Api._fields_)["XLA_FFI_Stream_Get"]
def get_stream(arguments):
    arguments[0].stream = STREAM


def with_a_stream(address):
    """The handler at `address`, given XLA's own call frame but an API that has a stream."""

    @Handler
    def shim(original):
        frame = frames.CallFrame.from_buffer_copy(frames.CallFrame.from_address(original))
        if not frame.extension_start:
            api = frames.Api.from_buffer_copy(frames.Api.from_address(frame.api))
            api.XLA_FFI_Stream_Get, frame.api = get_stream, ctypes.addressof(api)
        with one_stream:
            return Handler(address)(ctypes.addressof(frame))

    shims.append(shim)
    return ctypes.cast(shim, c_void_p).value


@functools.cache
def loaded_driver():
    return driver.Driver(LIBRARY)


@pytest.fixture
def recording_driver(monkeypatch):
    register, build = runtime.register_target, nvrtc.CudaSource.build

    def remembering(source, architecture, symbols):
        built = build(source, architecture, symbols)
        if architecture == "sm_{}{}".format(*LIBRARY.capability):
            LIBRARY.sources[built.cubin] = source.text.decode(), built.entries
        return built

    def on_the_cpu(name, address, platform):
        register(name, with_a_stream(address) if platform == "cuda" else address, "cpu")

    monkeypatch.setattr(nvrtc.CudaSource, "build", remembering)
    monkeypatch.setattr(runtime, "register_target", on_the_cpu)
    monkeypatch.setattr(runtime, "platform", lambda device=None: "cuda")
    monkeypatch.setattr(driver, "current", loaded_driver)
    loaded_driver()
    LIBRARY.reset()
    yield LIBRARY
    assert not LIBRARY.faults
    assert not any(LIBRARY.contexts.values()), "a context was pushed and never popped"
