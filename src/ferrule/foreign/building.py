"""Building C and C++ source into a loaded library with the system's compiler.

A build is cached by its source, its command, the compiler and the headers that it read. Only the
compiler knows those headers, so an entry lists them; if one has changed, the next entry is the one
named by what they hold now.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ferrule.backends.cpu.disk_cache import cache_folder, cached
from ferrule.core.source import located


class Language(NamedTuple):
    """`variable` is the environment variable that names the compiler."""

    name: str
    variable: str
    compiler: str
    suffix: str


C = Language("C", "CC", "cc", ".c")
CPP = Language("C++", "CXX", "c++", ".cpp")
CUDA = Language("CUDA", "", "", ".cu")  # NVRTC compiles it, in `nvrtc.py`

# Symbolic binding keeps a helper called `step` or `index` from resolving to the C library's.
_BASE_FLAGS = ["-O3", "-shared", "-fPIC", *(["-Wl,-Bsymbolic"] if sys.platform == "linux" else [])]
_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")

# By digest. Kernels from one source share a library, and so its static variables.
_loaded: dict[str, ctypes.CDLL] = {}


def build(language: Language, source: str | os.PathLike[str], flags: Sequence[str]) -> ctypes.CDLL:
    """The library for `source`, which is text or the path of a file."""
    flags = checked_flags(flags)
    text, file = read_source(language, source)
    compiler = _find_compiler(language)
    program = os.stat(compiler[0])
    description = json.dumps(
        [
            _digest(text),
            str(file),
            [*compiler, *_BASE_FLAGS, *flags, language.name],
            [program.st_size, program.st_mtime_ns, sys.platform, platform.machine()],
            [os.environ.get(variable) for variable in _SEARCH_PATHS],
            # Flags may name object files, relative folders, and this machine's own processor.
            digests(filter(os.path.isfile, flags)),
            os.getcwd() if flags else None,
            platform.node() if any("native" in word for word in compiler + flags) else None,
        ]
    )
    compile = functools.partial(_compile, language, compiler, text, file, flags)
    while True:
        listing, _, code = cached(description, compile).partition(b"\n")
        headers = json.loads(listing)
        if (now := digests(headers)) == headers:
            return _load(code)
        description += json.dumps(now)


@functools.cache
def system_library() -> ctypes.CDLL:
    """C's mathematical library, and through it the rest of C's."""
    return ctypes.CDLL("libm.so.6" if platform.libc_ver()[0] == "glibc" else None)


def open_library(path: str) -> ctypes.CDLL:
    """Load it, but undo what -ffast-math does on loading: flush all of our subnormals to zero."""
    environment = ctypes.create_string_buffer(256)  # room for any platform's fenv_t
    system_library().fegetenv(environment)
    try:
        return ctypes.CDLL(path)
    finally:
        system_library().fesetenv(environment)


def checked_flags(flags: Sequence[str]) -> list[str]:
    if isinstance(flags, str) or not all(isinstance(f, (str, os.PathLike)) for f in flags):
        raise TypeError(located(f'flags must be a list such as ["-O2", "-lm"], not {flags!r:.60}.'))
    return list(map(os.fspath, flags))


def read_source(language: Language, source: str | os.PathLike[str]) -> tuple[bytes, Path | None]:
    if isinstance(source, os.PathLike):
        try:
            return Path(source).read_bytes(), Path(source).absolute()
        except OSError as error:
            message = f"the {language.name} source {source} cannot be read: {error.strerror}."
            raise type(error)(located(message)) from None
    if not isinstance(source, str) or re.fullmatch(r"[^\n;{#]*\.(c|cc|cpp|cu|cxx)", source):
        raise TypeError(
            located(
                f"{source!r:.60} is not {language.name} source. Pass the code as text, or a file "
                "as a pathlib.Path."
            )
        )
    return source.encode(), None


def _find_compiler(language: Language) -> list[str]:
    name, *options = shlex.split(os.environ.get(language.variable, "")) or [language.compiler]
    if (path := shutil.which(name)) is None:
        raise FileNotFoundError(
            located(
                f"the {language.name} compiler {name!r} was not found. Install one, or name "
                f"yours in the environment variable {language.variable}."
            )
        )
    return [path, *options]


def _compile(
    language: Language, compiler: list[str], text: bytes, file: Path | None, flags: list[str]
) -> bytes:
    """A line that lists the headers with their digests, and then the library."""
    with tempfile.TemporaryDirectory(prefix="ferrule-") as folder:
        source = Path(folder, (file.stem if file else "kernel") + language.suffix)
        library, rule = Path(folder, "kernel.so"), Path(folder, "kernel.d")
        source.write_bytes(text)
        command = [*compiler, *_BASE_FLAGS, *(["-iquote", str(file.parent)] if file else [])]
        command += ["-MMD", "-MF", str(rule), "-o", str(library), str(source), *flags, "-lm"]
        run = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
        if run.returncode or not library.is_file():
            message = (run.stdout + run.stderr).replace(str(source), str(file or source.name))
            raise RuntimeError(
                located(f"{compiler[0]} could not compile this {language.name} kernel:\n{message}")
            )
        headers = [path for path in _prerequisites(rule) if path != str(source)]
        return json.dumps(digests(headers)).encode() + b"\n" + library.read_bytes()


def _prerequisites(rule: Path) -> list[str]:
    """The files named by the Makefile rule that the compiler wrote."""
    text = os.fsdecode(rule.read_bytes()) if rule.is_file() else ""
    words = re.findall(r"(?:\\.|[^\s\\])+", text.partition(": ")[2].replace("\\\n", " "))
    return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def digests(paths: Iterable[str]) -> dict[str, str | None]:
    return {p: _digest(Path(p).read_bytes()) if os.path.isfile(p) else None for p in paths}


def _load(code: bytes) -> ctypes.CDLL:
    """Load a private copy, which no other process can change or trim while it is mapped."""
    digest = _digest(code)
    if digest not in _loaded:
        try:
            _loaded[digest] = _load_from(None, code)
        except OSError:  # perhaps the temporary folder is one from which nothing may run
            if (folder := cache_folder()) is None:
                raise
            _loaded[digest] = _load_from(folder, code)
    return _loaded[digest]


def _load_from(parent: Path | None, code: bytes) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="ferrule-", dir=parent) as folder:
        path = Path(folder, "kernel.so")
        path.write_bytes(code)
        try:
            return open_library(str(path))
        except OSError as error:
            reason = str(error).removeprefix(f"{path}: ")
            raise OSError(
                located(
                    f"the kernel compiled, but cannot be loaded: {reason}. Define what is "
                    'missing, or link it with flags=["-lname", "-Wl,-rpath,folder"].'
                )
            ) from None
