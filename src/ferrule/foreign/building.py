"""Building C and C++ source into a loaded library with the system's compiler.

Only the compiler and the linker know which files they would read, so both are asked every time.
Each source is preprocessed, and its object code is cached under that text. Linking is never cached.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ferrule.errors import located
from ferrule.extend.native import cached, load_library


class Language(NamedTuple):
    """`variable` is the environment variable that names the compiler."""

    name: str
    variable: str
    compiler: str
    suffix: str


C = Language("C", "CC", "cc", ".c")
CPP = Language("C++", "CXX", "c++", ".cpp")
CUDA = Language("CUDA", "", "", ".cu")  # NVRTC compiles it, in `nvrtc.py`

_BASE_FLAGS = ["-O3", "-fPIC"]
# Symbolic binding keeps a helper called `step` or `index` from resolving to the C library's. The
# name keeps a temporary path out of the library, so that equal builds have equal bytes.
_LINK_FLAGS = ["-Wl,-install_name,kernel" if sys.platform == "darwin" else "-Wl,-Bsymbolic"]
_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C")
# Those that compile only as part of the link, and so are never cached.
_OTHER_SUFFIXES = (".s", ".S", ".f", ".F", ".for", ".f90", ".F90", ".f95", ".f03", ".f08")
# With these, the compiler reads files that leave no trace in the preprocessed text.
_READS_MORE = re.compile(r"\.incbin|\.include\b|-fplugin|-f(?:auto-)?profile|--coverage")
# Clang would warn of the linker's flags in a step that does not link.
_QUIET = "-Wno-unused-command-line-argument"
# A probe has warnings of its own, and needs C++11.
_NOT_FOR_PROBES = re.compile(r"-W[^p]|-w$|-pedantic|-fpermissive|-ansi|-std=\w+\+\+(98|03)")
# What `__TIME__` stands for, in every build of this process.
_STARTED = str(int(time.time()))


class Unit(NamedTuple):
    """A preprocessed source. `description` covers it, its `command` and the compiler."""

    command: list[str]
    text: str
    is_cpp: bool
    description: str

    def compile_probe(self, text: str) -> bytes:
        """The object code of other preprocessed text, or nothing if that does not compile."""
        command = [x for x in self.command if not _NOT_FOR_PROBES.match(x)]
        with tempfile.TemporaryDirectory(prefix="ferrule-") as folder:
            source = Path(folder, "probe.ii" if self.is_cpp else "probe.i")
            source.write_bytes(text.encode(errors="surrogateescape"))
            command += ["-O0", "-fno-lto", "-c", "-x", "none", str(source)]
            return _output(command, folder)[0]


class Build(NamedTuple):
    library: ctypes.CDLL
    units: list[Unit]


def build(language: Language, source: str | os.PathLike[str], flags: Sequence[str]) -> Build:
    """The library for `source`, which is text or the path of a file."""
    flags = checked_flags(flags)
    text, file = read_source(language, source)
    compiler = [*_find_compiler(language), *_BASE_FLAGS]
    compiler += ["-iquote", str(file.parent)] if file else []
    inputs = {
        n: flag
        for n, flag in enumerate(flags)
        if flag.endswith(_SOURCE_SUFFIXES + _OTHER_SUFFIXES)
        and not flag.startswith("-")
        and flags[n - 1 : n] not in (["-include"], ["-imacros"])
    }
    options = [flag for n, flag in enumerate(flags) if n not in inputs]
    with tempfile.TemporaryDirectory(prefix="ferrule-") as folder:
        if file is None:
            (file := Path(folder, "kernel" + language.suffix)).write_bytes(text)
        units = []

        def compiled(*words: str) -> list[str]:
            """An object file, or else the source again, for the link to compile and report on."""
            if unit := _preprocess(compiler, list(words), options, folder):
                units.append(unit)
                if code := _object_code(unit, compiler, list(words), options, folder):
                    (path := Path(folder, f"{len(units)}.o")).write_bytes(code)
                    return [str(path)]
            return list(words)

        as_named = file.suffix == language.suffix
        words = compiled(*[] if as_named else ["-x", language.name.lower()], str(file))
        words += [] if as_named else ["-x", "none"]
        renames = any(flag.startswith("-x") for flag in flags)
        for n, flag in enumerate(flags):
            is_source = n in inputs and flag.endswith(_SOURCE_SUFFIXES) and not renames
            words += compiled(flag) if is_source else [flag]
        code, log = _output([*compiler, "-shared", *_LINK_FLAGS, *words, "-lm"], folder)
    if not code:
        raise RuntimeError(
            located(f"{compiler[0]} could not compile this {language.name} kernel:\n{log}")
        )
    return Build(load_library(code), units)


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


def _preprocess(
    compiler: list[str], source: list[str], options: list[str], folder: str
) -> Unit | None:
    # With -v it tells its version and its whole command: what a wrapper or `native` stands for.
    output, log = _output([*compiler, "-E", "-v", *source, *options, _QUIET], folder)
    if not output:
        return None
    text = output.decode(errors="surrogateescape").replace(folder + os.sep, "")
    program = os.stat(compiler[0])
    parts = [text, log, compiler, options, program.st_size, program.st_mtime_ns]
    is_cpp = bool(re.search(r'cc1plus|-x"? "?c\+\+', log))
    description = hashlib.sha256(json.dumps(parts).encode()).hexdigest()
    return Unit([*compiler, *options], text, is_cpp, description)


def _object_code(
    unit: Unit, compiler: list[str], source: list[str], options: list[str], folder: str
) -> bytes:
    def is_unchanged(code: bytes) -> bool:  # a header may have been saved meanwhile
        return bool(code) and _preprocess(compiler, source, options, folder) == unit

    command = [*compiler, "-c", *source, *options, _QUIET]
    if _READS_MORE.search(" ".join(command) + unit.text):
        return _compile(command, folder)
    return cached(unit.description, lambda: _compile(command, folder), is_unchanged)


def _compile(command: list[str], folder: str) -> bytes:
    # `__FILE__` must not make equal builds differ: they are to share their static variables.
    name = os.path.basename(folder).encode()
    return _output(command, folder)[0].replace(name, b"_" * len(name))


def _output(command: list[str], folder: str) -> tuple[bytes, str]:
    """The file that a command makes, which is empty if it fails, and its messages."""
    (path := Path(folder, "output")).unlink(missing_ok=True)
    run = subprocess.run(
        [*command, "-o", str(path)],
        env={"SOURCE_DATE_EPOCH": _STARTED, **os.environ},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    log = (run.stdout + run.stderr).replace(folder + os.sep, "")
    return path.read_bytes() if run.returncode == 0 and path.is_file() else b"", log
