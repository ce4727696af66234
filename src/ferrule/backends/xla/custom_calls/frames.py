"""The structures that XLA passes to an FFI handler, and LLVM IR that reads them.

They mirror `xla/ffi/api/c_api.h`, which ships in jaxlib, as far as they are used. Machine code
takes its offsets from these classes, and the tests compare them with that header.
"""

from __future__ import annotations

import ctypes
import importlib.util
import re
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from ferrule.backends.llvm.builder import I32, I64, PTR, Function, Type, Value, constant

# A change of the major version would break these structures. One of the minor only adds to them.
API_MAJOR = 0
METADATA_EXTENSION = 1
UNKNOWN_ERROR = 2
TOKEN = 17
# By `XLA_FFI_DataType`: pred, s8 to s64, u8 to u64, f16 to f64, two unused, c64, bf16, token, c128.
ELEMENT_BYTES = (0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 0, 0, 8, 2, 0, 16)

NULL = constant(0, PTR)
_HEAD = (("struct_size", c_size_t), ("extension_start", c_void_p))


class Buffer(ctypes.Structure):
    _fields_ = (*_HEAD, ("dtype", c_int), ("data", c_void_p), ("rank", c_int64), ("dims", c_void_p))


class Args(ctypes.Structure):
    """The results, `XLA_FFI_Rets`, have the same layout."""

    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("args", c_void_p))


class Attrs(ctypes.Structure):
    """Sorted by name."""

    _fields_ = (
        *_HEAD,
        ("size", c_int64),
        ("types", c_void_p),
        ("names", c_void_p),
        ("attrs", c_void_p),
    )


class Array(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("size", c_size_t), ("data", c_void_p))


class CallFrame(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("api", c_void_p),
        ("ctx", c_void_p),
        ("stage", c_int),
        ("args", Args),
        ("rets", Args),
        ("attrs", Attrs),
    )


class ApiVersion(ctypes.Structure):
    _fields_ = (*_HEAD, ("major_version", c_int), ("minor_version", c_int))


class Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("api_version", ApiVersion), ("traits", c_int))


class Extension(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("type", c_int), ("next", c_void_p))


class MetadataExtension(ctypes.Structure):
    _fields_ = (("extension_base", Extension), ("metadata", c_void_p))


class ErrorCreateArgs(ctypes.Structure):
    _fields_ = (*_HEAD, ("message", c_char_p), ("errc", c_int))


class StreamGetArgs(ctypes.Structure):
    _fields_ = (*_HEAD, ("ctx", c_void_p), ("stream", c_void_p))


class Api(ctypes.Structure):
    _fields_ = (
        *_HEAD,
        ("api_version", ApiVersion),
        ("internal_api", c_void_p),
        ("XLA_FFI_Error_Create", ctypes.CFUNCTYPE(c_void_p, ctypes.POINTER(ErrorCreateArgs))),
        ("not_used", c_void_p * 3),
        ("XLA_FFI_Stream_Get", ctypes.CFUNCTYPE(c_void_p, ctypes.POINTER(StreamGetArgs))),
    )


def installed_minor_version() -> int:
    """That of jaxlib's own header, since XLA refuses a version that is over a year old."""
    jaxlib = importlib.util.find_spec("jaxlib")
    header = Path((jaxlib and jaxlib.origin) or "").parent / "include/xla/ffi/api/c_api.h"
    text = header.read_text("utf-8") if header.is_file() else ""
    found = re.search(r"#define XLA_FFI_API_MINOR (\d+)", text)
    return int(found[1]) if found else 3  # that of the oldest JAX that is supported


def create_error(frame: int, message: str) -> int:
    """From Python: an `XLA_FFI_Error`, for the handler of `frame` to return."""
    text = message.encode(errors="backslashreplace")
    arguments = ErrorCreateArgs(ctypes.sizeof(ErrorCreateArgs), None, text, UNKNOWN_ERROR)
    return Api.from_address(CallFrame.from_address(frame).api).XLA_FFI_Error_Create(arguments)


def field(f: Function, pointer: Value, member: Any) -> Value:
    """The address of a `member`, such as `Buffer.data`, of the structure at `pointer`."""
    return f.offset(pointer, "i8", member.offset)


def read(f: Function, pointer: Value, member: Any, type: Type = PTR) -> Value:
    return f.load(field(f, pointer, member), type)


def item(f: Function, array: Value, index: Value | int, type: Type = PTR) -> Value:
    return f.load(f.offset(array, type.scalar, index), type)


def variable(f: Function, start: Value) -> Value:
    """A place on the stack that holds `start`."""
    place = f.alloca(start.type)
    f.store(start, place)
    return place


def equals(f: Function, value: Value, number: int) -> Value:
    return f.compare("icmp eq", value, constant(number, value.type))


def differs(f: Function, value: Value, number: int) -> Value:
    return f.compare("icmp ne", value, constant(number, value.type))


def answer_handshake(f: Function, frame: Value) -> None:
    """Return at once if XLA only asks for the handler's version and traits.

    No trait is claimed, so XLA never records a call into a CUDA graph. Replaying one would skip
    whatever the handler does on the host.
    """
    extension = read(f, frame, CallFrame.extension_start)
    with f.when(differs(f, extension, 0)):
        is_metadata = equals(f, read(f, extension, Extension.type, I32), METADATA_EXTENSION)
        with f.when(is_metadata):
            metadata = read(f, extension, MetadataExtension.metadata)
            version = field(f, metadata, Metadata.api_version)
            _begin(f, version, ApiVersion)
            f.store(constant(API_MAJOR, I32), field(f, version, ApiVersion.major_version))
            f.store(
                constant(installed_minor_version(), I32),
                field(f, version, ApiVersion.minor_version),
            )
            f.store(constant(0, I32), field(f, metadata, Metadata.traits))
            f.ret(NULL)


def xla_error(f: Function, frame: Value, message: Value) -> Value:
    """An `XLA_FFI_Error` with a copy of the C string `message`."""
    arguments = _on_stack(f, ErrorCreateArgs)
    f.store(message, field(f, arguments, ErrorCreateArgs.message))
    f.store(constant(UNKNOWN_ERROR, I32), field(f, arguments, ErrorCreateArgs.errc))
    api = read(f, frame, CallFrame.api)
    return f.call(read(f, api, Api.XLA_FFI_Error_Create), PTR, arguments)


def stream_of(f: Function, frame: Value) -> Value:
    """The `CUstream` on which XLA has put this call. If there is none, the handler fails."""
    arguments = _on_stack(f, StreamGetArgs)
    f.store(read(f, frame, CallFrame.ctx), field(f, arguments, StreamGetArgs.ctx))
    api = read(f, frame, CallFrame.api)
    error = f.call(read(f, api, Api.XLA_FFI_Stream_Get), PTR, arguments)
    with f.when(differs(f, error, 0), rare=True):
        f.ret(error)
    return read(f, arguments, StreamGetArgs.stream)


def last_attribute(f: Function, frame: Value) -> Value:
    """The elements of the last attribute by name, which must be an array."""
    attributes = field(f, frame, CallFrame.attrs)
    last = f.binary("sub", read(f, attributes, Attrs.size, I64), constant(1, I64))
    return read(f, item(f, read(f, attributes, Attrs.attrs), last), Array.data)


def _on_stack(f: Function, structure: Any) -> Value:
    pointer = f.alloca(I64, ctypes.sizeof(structure) // 8)
    _begin(f, pointer, structure)
    return pointer


def _begin(f: Function, pointer: Value, structure: Any) -> None:
    f.store(constant(ctypes.sizeof(structure), I64), field(f, pointer, structure.struct_size))
    f.store(NULL, field(f, pointer, structure.extension_start))
