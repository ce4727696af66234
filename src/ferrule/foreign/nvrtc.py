"""Compiling CUDA source with NVRTC, which needs neither a GPU nor a toolkit.

A build is cached by its source, its options, NVRTC itself and the headers. NVRTC does not say which
it read, so every file that an `#include` could name is followed; if one cannot be, nothing is kept.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ferrule.errors import located
from ferrule.extend.native import cached
from ferrule.foreign.building import CUDA, checked_flags, read_source
from ferrule.foreign.prototypes import Declared, cpp_probe, read_table

_INTEGERS = "#pragma once\n" + "".join(
    f"typedef signed {type} int{bits}_t; typedef unsigned {type} uint{bits}_t;\n"
    f"#define INT{bits}_MAX {2 ** (bits - 1) - 1}\n#define INT{bits}_MIN (-INT{bits}_MAX - 1)\n"
    f"#define UINT{bits}_MAX {2**bits - 1}U\n"
    for type, bits in [("char", 8), ("short", 16), ("int", 32), ("long long", 64)]
)
_INTEGERS += "typedef int64_t intptr_t; typedef uint64_t uintptr_t;\n"


def _macros(**values: str) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {x}\n#endif\n" for name, x in values.items())


def _in_std(names: str) -> str:
    return f"namespace std {{ {' '.join(f'using ::{name};' for name in names.split())} }}\n"


# NVRTC has the functions of C's headers built in, but not the files. These stand in for them, with
# the names that the C++ form of each also puts in `std`.
_C_HEADERS = {
    "stdint": (_INTEGERS, " ".join(f"int{bits}_t uint{bits}_t" for bits in (8, 16, 32, 64))),
    "stddef": (_macros(NULL="0"), "size_t ptrdiff_t"),
    "math": (
        _macros(
            INFINITY="__int_as_float(0x7f800000)",
            NAN="__int_as_float(0x7fffffff)",
            M_PI="3.14159265358979323846",
            M_E="2.71828182845904523536",
        ),
        "abs fabs fmin fmax fma fmod floor ceil round rint trunc copysign sqrt cbrt hypot pow exp "
        "exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh erf erfc "
        "lgamma tgamma isnan isinf isfinite signbit",
    ),
    "float": (
        _macros(
            FLT_EPSILON="0x1p-23f",
            FLT_MIN="0x1p-126f",
            FLT_MAX="0x1.fffffep127f",
            DBL_EPSILON="0x1p-52",
            DBL_MIN="0x1p-1022",
            DBL_MAX="0x1.fffffffffffffp1023",
        ),
        "",
    ),
    "limits": (_macros(INT_MAX="2147483647", INT_MIN="(-INT_MAX - 1)", UINT_MAX="4294967295U"), ""),
    "stdio": ("", "printf"),
    "stdlib": ("", ""),
    "assert": ("", ""),
}
_STAND_INS = {
    **{f"{name}.h": text for name, (text, _) in _C_HEADERS.items()},
    **{f"c{name}": f"#include <{name}.h>\n{_in_std(x)}" for name, (_, x) in _C_HEADERS.items()},
    "cuda.h": "#include <stdint.h>\n",
    "cuda_runtime.h": "#include <math.h>\n",
}

# It also matches in comments, which costs at most a needless build.
_INCLUDE = re.compile(
    rb'(?:#(?:\s|/\*.*?\*/)*include\w*|__has_include\w*\s*\()\s*(?:["<]([^">\n]+))?'
)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)")
_PARAMETER = re.compile(r"\.param[^,]*?\.([a-z])(\d+)\b[^,\[]*(?:\[(\d+)\])?")
_ABOUT_A_NAME = "#pragma nv_mangled_name"
_LACKS_INTEGERS = re.compile(r'identifier "u?int\d+_t" is undefined')


class Entry(NamedTuple):
    """A kernel's name in the cubin, and what it takes: "i64", "f32", "b32" for any 32 bits."""

    name: str
    parameters: list[str]


class Build(NamedTuple):
    cubin: bytes
    entries: dict[str, Entry]


class CompileError(RuntimeError):
    """NVRTC refused the source, for the reasons in its `log`."""

    def __init__(self, log: str) -> None:
        self.log, self._message = log, located(f"NVRTC could not compile this CUDA kernel:\n{log}")

    def __str__(self) -> str:
        return self._message


class CudaSource:
    """Text or a file, with the options to compile it with."""

    def __init__(self, source: str | os.PathLike[str], flags: Sequence[str]) -> None:
        self._flags = checked_flags(flags)
        text, self._file = read_source(CUDA, source)
        self.text = text.removeprefix(codecs.BOM_UTF8)
        if b"\0" in self.text + "".join(self._flags).encode():
            raise ValueError(located("CUDA source and flags cannot hold a zero byte. Remove it."))
        listed = re.findall(r"(?m)^ *(?:-I|--include-path)[=\s]*(.+)", "\n".join(self._flags))
        self._folders = [*([self._file.parent] if self._file else []), *map(Path, listed)]
        self._folders = [folder.absolute() for folder in self._folders]

    def build(self, architecture: str, symbols: Sequence[str]) -> Build:
        """The cubin for an architecture such as "sm_90", unless the flags name another."""
        build = self._build(self.text, architecture, ())
        if mangled := [symbol for symbol in symbols if symbol not in build.entries]:
            try:
                build = self._build(self.text, architecture, mangled)
            except CompileError as error:
                if _ABOUT_A_NAME not in error.log:  # a template is compiled only once it is named
                    raise
                raise LookupError(
                    located(
                        f"the CUDA source has no kernel {' or '.join(map(repr, mangled))}. Name a "
                        f'__global__ function, or a template as in "scale<float>".\n{error.log}'
                    )
                ) from None
        return build

    def prototype(self, architecture: str, symbol: str, entry: Entry) -> list[Declared]:
        """The types of a kernel's result and arguments."""
        probed = self.text + b"\n" + cpp_probe(symbol, on_device=True).encode()
        with contextlib.suppress(CompileError):
            if types := read_table(self._build(probed, architecture, ()).cubin):
                return types
        # An `extern "C"` kernel may lie in a namespace, where only its PTX can be asked.
        widths = [Declared("f" if x[0] == "f" else "?", int(x[1:]) // 8) for x in entry.parameters]
        return [Declared("v", 0), *widths]

    def _build(self, text: bytes, architecture: str, names: Sequence[str]) -> Build:
        options = [*(f"-I{folder}" for folder in self._folders), *self._flags]
        if not any(flag.startswith(("-arch", "--gpu-architecture")) for flag in self._flags):
            options.append(f"--gpu-architecture={architecture}")
        headers, others = self._headers(self._folders)
        if others:
            options += [f"-I{folder}" for folder in _toolkit_folders()]
            headers, others = self._headers([*self._folders, *_toolkit_folders()])
        name = str(self._file or "kernel.cu")
        compile = functools.partial(_compile, text, name, options, names)
        depends_on = [_nvrtc_identity(), text.hex(), name, options, names, _STAND_INS, headers]
        if None in others or re.search(
            r"(?m)^ *--?(include\b(?!-path)|pre-|.*pch)", "\n".join(options)
        ):
            contents = compile()  # there is no telling what it reads
        else:
            contents = cached(json.dumps(depends_on), compile)
        listing, _, cubin = contents.partition(b"\n")
        return Build(cubin, {key: Entry(*entry) for key, entry in json.loads(listing).items()})

    def _headers(self, folders: Sequence[Path]) -> tuple[dict[str, str], set[str | None]]:
        """Digests of the files that may be included, and the other names; None for a macro's."""
        found: dict[str, str] = {}
        others: set[str | None] = set()
        pending = [(self.text, Path())]
        while pending:
            text, own_folder = pending.pop()
            for name in map(os.fsdecode, _INCLUDE.findall(re.sub(rb"\\\r?\n", b"", text))):
                files = [
                    x for folder in (own_folder, *folders) if os.path.isfile(x := folder / name)
                ]
                if not files and name not in _STAND_INS:
                    others.add(name or None)
                for file in files:
                    if (key := str(file.parent.resolve() / file.name)) not in found:
                        pending.append((contents := file.read_bytes(), file.parent))
                        found[key] = hashlib.sha256(contents).hexdigest()
        return found, others


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # this loads the library
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            located('foreign.cuda needs NVRTC, which is an extra. Run pip install "ferrule[cuda]".')
        ) from error
    return nvrtc


@functools.cache
def _nvrtc_identity() -> str:
    """Its version leaves out the patch level, which its file tells apart."""
    version = _nvrtc().nvrtcVersion()
    from cuda.pathfinder import load_nvidia_dynamic_lib

    file = os.stat(load_nvidia_dynamic_lib("nvrtc").abs_path)
    return f"{version} {file.st_size} {file.st_mtime_ns}"


def _toolkit_folders() -> list[Path]:
    """Where headers such as cuda_fp16.h are, if NVIDIA's wheels or its toolkit are installed."""
    _nvrtc()
    from cuda.pathfinder import find_nvidia_header_directory

    return [Path(x) for x in map(find_nvidia_header_directory, ("cudart", "cccl")) if x]


def _compile(text: bytes, name: str, options: list[str], names: Sequence[str]) -> bytes:
    """A line that lists the kernels, and then the cubin."""
    try:
        return _run_nvrtc(text, name, options, names)
    except CompileError as error:
        # Sizes are `int64_t`, so that needs no #include. But a source may define it for itself.
        if not _LACKS_INTEGERS.search(error.log):
            raise
    return _run_nvrtc(text, name, [*options, "--pre-include=stdint.h"], names)


def _run_nvrtc(text: bytes, name: str, options: list[str], names: Sequence[str]) -> bytes:
    nvrtc = _nvrtc()
    contents, files = ([x.encode() for x in side] for side in (_STAND_INS.values(), _STAND_INS))
    _, program = nvrtc.nvrtcCreateProgram(text, os.fsencode(name), len(files), contents, files)

    def output(kind: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
        buffer = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return bytes(buffer)

    try:
        for expression in names:
            nvrtc.nvrtcAddNameExpression(program, expression.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        if status or not (cubin := output("CUBIN")):
            log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(log or (status.name if status else "Name an sm_ architecture."))
        entries = _entries(output("PTX").decode(errors="replace"))
        for expression in names:
            lowered = nvrtc.nvrtcGetLoweredName(program, expression.encode())[1].decode()
            if lowered not in entries:
                raise CompileError(f"{_ABOUT_A_NAME} {expression}: this is a variable")
            entries[expression] = entries[lowered]
        return json.dumps(entries).encode() + b"\n" + cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _entries(ptx: str) -> dict[str, Entry]:
    def parameter(kind: str, bits: str, count: str) -> str:
        return f"{kind if kind in 'fb' else 'i'}{int(bits) * int(count or 1)}"

    return {
        name: Entry(name, [parameter(*found) for found in _PARAMETER.findall(parameters)])
        for name, parameters in _ENTRY.findall(ptx)
    }
