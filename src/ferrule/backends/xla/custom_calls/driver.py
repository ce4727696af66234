"""NVIDIA's driver: the few functions that handlers call, and the kernels that are loaded.

Machine code reaches the driver through `TABLE`, so it can be built where there is none. Kernels
are loaded as libraries, which belong to no context: a launch takes its context from the stream.
"""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from ferrule.backends.llvm.builder import I32, PTR, Function, Value
from ferrule.core.source import located

_FUNCTIONS = (
    "cuStreamGetCtx",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyHtoDAsync_v2",
    "cuStreamSynchronize",
    "cuLaunchKernel",
)
_CAPABILITY = (75, 76)  # the attributes of a device that give its major and minor number

TABLE = (ctypes.c_void_p * len(_FUNCTIONS))()
IMPORTS = {"ferrule_driver": ctypes.addressof(TABLE)}


class Driver:
    """A loaded `library`, which from now on is the one that handlers call."""

    def __init__(self, library: Any) -> None:
        self.library = library
        TABLE[:] = [ctypes.cast(self.library[name], ctypes.c_void_p) for name in _FUNCTIONS]
        self._call("cuInit", 0)
        self._loaded: dict[bytes, ctypes.c_void_p] = {}

    def architecture(self, ordinal: int) -> str:
        """Such as "sm_90"."""
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(device), ordinal)
        for number, attribute in zip((major, minor), _CAPABILITY, strict=True):
            self._call("cuDeviceGetAttribute", ctypes.byref(number), attribute, device)
        return f"sm_{major.value}{minor.value}"

    def kernel(self, cubin: bytes, entry: str) -> int:
        """A `CUkernel`. Its code stays loaded, since a stream may still hold launches of it."""
        kernel = ctypes.c_void_p()
        with _lock:
            if cubin not in self._loaded:
                library, no_options = ctypes.c_void_p(), (None, None, 0)
                self._call("cuLibraryLoadData", ctypes.byref(library), cubin, *no_options * 2)
                self._loaded[cubin] = library
        self._call("cuLibraryGetKernel", ctypes.byref(kernel), self._loaded[cubin], entry.encode())
        return kernel.value or 0

    def error(self, status: int, what: str) -> RuntimeError:
        name, meaning = ctypes.c_char_p(), ctypes.c_char_p()
        self.library["cuGetErrorName"](status, ctypes.byref(name))
        self.library["cuGetErrorString"](status, ctypes.byref(meaning))
        cause = b": ".join(filter(None, [name.value, meaning.value])).decode() or f"error {status}"
        return RuntimeError(located(f"CUDA failed in {what}, with {cause}."))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self.library[name](*arguments):
            raise self.error(status, name)


_lock = threading.RLock()
_driver: Driver | None = None


def current() -> Driver:
    global _driver
    with _lock:
        if _driver is None:
            _driver = Driver(_open("libcuda.so.1"))
        return _driver


def _open(name: str) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(name)
        library["cuLibraryLoadData"]  # the newest of the functions that are needed
    except (OSError, AttributeError) as reason:
        raise RuntimeError(
            located(
                f"NVIDIA's driver cannot be used: {reason}. Install a driver for CUDA 13, and run "
                'pip install "ferrule[cuda]".'
            )
        ) from None
    return library


def emit_call(f: Function, name: str, *arguments: Value) -> Value:
    """Call the driver from machine code that is loaded with `IMPORTS`; gives the `CUresult`."""
    f.module.declare("@ferrule_driver = external global ptr")
    entry = f.offset(Value("@ferrule_driver", PTR), "ptr", _FUNCTIONS.index(name))
    return f.call(f.load(entry, PTR), I32, *arguments)
