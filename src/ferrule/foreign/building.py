"""Building C and C++ source into a loaded library with the system's compiler.

Only the compiler and the linker know which files they would read, so both are asked every time.
Each source is preprocessed, and its object code is cached under that text. Linking is never cached.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ferrule.errors import located
from ferrule.extend.native import cached
from ferrule.foreign.recipes import Recipe

Source: TypeAlias = str | os.PathLike[str]
Sources: TypeAlias = Source | Sequence[Source]
# The bytes of a source, and its file unless it was given as text.
Text: TypeAlias = tuple[bytes, Path | None]


class Language(NamedTuple):
    """`variable` is the environment variable that names the compiler."""

    name: str
    variable: str
    compiler: str
    suffix: str
    install: str = ""


_IS_WINDOWS = sys.platform == "win32"


def _package(name: str) -> str:
    return f"`conda install -c conda-forge {name}`" if _IS_WINDOWS else f"`apt install {name}`"


_WHEEL = " or Ferrule's extra `clang`"
C = Language("C", "CC", "cc", ".c", _package("gcc") + _WHEEL)
CPP = Language("C++", "CXX", "c++", ".cpp", _package("gxx" if _IS_WINDOWS else "g++") + _WHEEL)
FORTRAN = Language("Fortran", "FC", "gfortran", ".f90", _package("gfortran"))
CUDA = Language("CUDA", "", "", ".cu")  # NVRTC compiles it, in `nvrtc.py`

BASE_FLAGS = ["-O3"] if _IS_WINDOWS else ["-O3", "-fPIC"]
# MinGW would add ".exe" to a name with no suffix.
_OUTPUT = "output.dll" if _IS_WINDOWS else "output"
C_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".c++", ".C")
FORTRAN_SUFFIXES = tuple(
    case(suffix)
    for suffix in (".f", ".for", ".ftn", ".f77", ".f90", ".f95", ".f03", ".f08")
    for case in (str.lower, str.upper)
)
# Sources with these suffixes compile only as part of the link, and so are never cached.
_OTHER_SUFFIXES = (".s", ".S", *FORTRAN_SUFFIXES)
# The versions that are looked for in a compiler's name.
_OLDEST_LLVM, _NEWEST_LLVM = 15, 24
# With these, the compiler reads files that leave no trace in the preprocessed text.
_READS_MORE = re.compile(r"\.incbin|\.include\b|-fplugin|-f(?:auto-)?profile|--coverage")
# Clang would warn of the linker's flags in a step that does not link.
_QUIET = "-Wno-unused-command-line-argument"
# A probe has warnings of its own, and needs C++11.
_NOT_FOR_PROBES = re.compile(r"-W[^p]|-w$|-pedantic|-fpermissive|-ansi|-std=\w+\+\+(98|03)")
_FILE_NAME = r"(?i)[^\n;{#]*\.(c|cc|cpp|cu|cxx|f|for|f\d\d)"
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
            return run(command, folder)[0]


class Build(NamedTuple):
    units: list[Unit]
    recipe: Recipe

    @property
    def library(self) -> ctypes.CDLL:
        return self.recipe.load()


def build(language: Language, source: Sources, flags: Sequence[str]) -> Build:
    """The library for `source`, which is text or the path of a file, or a list of those."""
    flags = checked_flags(flags)
    sources = read_sources(language, source)
    compiler = [*find_compiler(language), *BASE_FLAGS, *quote_folders(sources)]
    inputs = input_files(flags)
    options = [flag for n, flag in enumerate(flags) if n not in inputs]
    with tempfile.TemporaryDirectory(prefix="ferrule-") as folder:
        units = []

        def compiled(*words: str) -> list[str]:
            """An object file, or else the source again, for the link to compile and report on."""
            if unit := _preprocess(compiler, list(words), options, folder):
                units.append(unit)
                if code := _object_code(unit, compiler, list(words), options, folder):
                    (path := Path(folder, f"{len(units)}.o")).write_bytes(code)
                    return [str(path)]
            return list(words)

        words = []
        for n, file in enumerate(as_files(sources, language.suffix, folder)):
            if file.suffix == language.suffix or (n and file.suffix in C_SUFFIXES):
                words += compiled(str(file))
            elif n and file.suffix in _OTHER_SUFFIXES:
                words.append(str(file))
            else:
                words += [*compiled("-x", language.name.lower(), str(file)), "-x", "none"]
        renames = any(flag.startswith("-x") for flag in flags)
        for n, flag in enumerate(flags):
            is_source = n in inputs and flag.endswith(C_SUFFIXES) and not renames
            words += compiled(flag) if is_source else [flag]
        code, log = run([*compiler, *link_flags(compiler), *words, "-lm"], folder)
        if not code:
            raise build_error(compiler, language, log)
        return Build(units, Recipe.of(code, compiler, words, folder, os.getcwd()))


def link_flags(compiler: Sequence[str]) -> list[str]:
    """For a shared library. No temporary path or time goes in, so equal builds have equal bytes."""
    if sys.platform == "darwin":
        return ["-shared", "-Wl,-install_name,kernel"]
    if not _IS_WINDOWS:
        # This keeps a helper called `step` or `index` from resolving to the C library's.
        return ["-shared", "-Wl,-Bsymbolic"]
    if any(Path(word).stem in ("zig", "ziglang") for word in compiler):
        return ["-shared", "-s"]  # it refuses GNU's flags, and does as they say
    return ["-shared", "-Wl,--export-all-symbols,--no-insert-timestamp,--disable-auto-image-base"]


def build_error(compiler: Sequence[str], language: Language, log: str) -> RuntimeError:
    return RuntimeError(
        located(f"{compiler[0]} could not compile this {language.name} kernel:\n{log}")
    )


def input_files(flags: Sequence[str]) -> dict[int, str]:
    """The further sources among `flags`, by their position."""
    return {
        n: flag
        for n, flag in enumerate(flags)
        if flag.endswith(C_SUFFIXES + _OTHER_SUFFIXES)
        and not flag.startswith("-")
        and flags[n - 1 : n] not in (["-include"], ["-imacros"])
    }


def quote_folders(sources: Sequence[Text]) -> list[str]:
    """Flags with which text, and files that are included, find the headers beside a source."""
    folders = dict.fromkeys(str(file.parent) for _, file in sources if file)
    return [word for folder in folders for word in ("-iquote", folder)]


def as_files(sources: Sequence[Text], suffix: str, folder: str) -> list[Path]:
    """The file of each source. Text is written to one in `folder`."""
    files = []
    for n, (text, file) in enumerate(sources):
        if file is None:
            (file := Path(folder, f"kernel{n + 1 if n else ''}{suffix}")).write_bytes(text)
        files.append(file)
    return files


def checked_flags(flags: Sequence[str]) -> list[str]:
    if isinstance(flags, str) or not all(isinstance(f, (str, os.PathLike)) for f in flags):
        raise TypeError(located(f'flags must be a list such as ["-O2", "-lm"], not {flags!r:.60}.'))
    return list(map(os.fspath, flags))


def read_source(language: Language, source: Source) -> Text:
    if isinstance(source, os.PathLike):
        try:
            return Path(source).read_bytes(), Path(source).absolute()
        except OSError as error:
            message = f"the {language.name} source {source} cannot be read: {error.strerror}."
            raise type(error)(located(message)) from None
    if not isinstance(source, str) or re.fullmatch(_FILE_NAME, source):
        raise TypeError(
            located(
                f"{source!r:.60} is not {language.name} source. Pass the code as text, or a file "
                "as a pathlib.Path."
            )
        )
    return source.encode(), None


def read_sources(language: Language, source: Sources) -> list[Text]:
    several = isinstance(source, (list, tuple)) and len(source) > 0
    return [read_source(language, x) for x in (source if several else [source])]  # type: ignore


def chosen_command(language: Language) -> list[str]:
    """The words of the environment's variable. On Windows a backslash escapes nothing."""
    text = os.environ.get(language.variable, "")
    return shlex.split(text.replace("\\", "\\\\") if _IS_WINDOWS else text)


def find_compiler(language: Language) -> list[str]:
    """The command that the environment names, or else the usual one, or else LLVM's."""
    chosen = chosen_command(language)
    name, *options = chosen or [language.compiler]
    for each in [name] if chosen else [name, {C: "gcc", CPP: "g++"}.get(language, name)]:
        if path := shutil.which(each):
            if _is_microsofts(path, *options):
                raise NotImplementedError(
                    located(
                        f"{name} builds with Microsoft's linker, but kernels need MinGW's. Unset "
                        f"{language.variable}, and install {language.install}. Or build a DLL "
                        "yourself, and load it with foreign.library."
                    )
                )
            return [path, *options]
    for found in () if chosen else _llvm_compilers(language):
        if not _is_microsofts(*found):
            return found
    raise FileNotFoundError(
        located(
            f"the {language.name} compiler {name!r} was not found. Install one, as with "
            f"{language.install}, or name yours in the environment variable {language.variable}."
        )
    )


@functools.cache
def _is_microsofts(*compiler: str) -> bool:
    """Whether it is MSVC, or builds as that does, as LLVM's own release for Windows does."""
    if not _IS_WINDOWS:
        return False
    command = [*compiler, "-dumpmachine"]
    said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
    return not re.search(rb"mingw|gnu", said)


def find_llvm_compiler(language: Language) -> list[str] | None:
    return next(_llvm_compilers(language), None)


def _llvm_compilers(language: Language) -> Iterator[list[str]]:
    """Clang or flang, under its plain name, then by version from the newest, then Zig's wheel."""
    names = {C: ["clang"], CPP: ["clang++"], FORTRAN: ["flang", "flang-new"]}[language]
    versions = ["", *(f"-{n}" for n in range(_NEWEST_LLVM, _OLDEST_LLVM - 1, -1))]
    for name in (name + version for version in versions for name in names):
        if path := shutil.which(name):
            yield [path]
    wheel = None if language is FORTRAN else importlib.util.find_spec("ziglang")
    if wheel and wheel.origin and (zig := shutil.which("zig", path=Path(wheel.origin).parent)):
        yield [zig, language.compiler]


def without_folder(text: str, folder: str) -> str:
    """A compiler may write a Windows path with either slash, or as a C string."""
    for separator in {os.sep, "/", os.sep.replace("\\", "\\\\")}:
        text = text.replace((folder + os.sep).replace(os.sep, separator), "")
    return text


def _preprocess(
    compiler: list[str], source: list[str], options: list[str], folder: str
) -> Unit | None:
    # -v prints the version and the full command, so the key covers wrappers and -march=native.
    output, log = run([*compiler, "-E", "-v", *source, *options, _QUIET], folder)
    if not output:
        return None
    text = without_folder(output.decode(errors="surrogateescape"), folder)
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
    return run(command, folder)[0].replace(name, b"_" * len(name))


def run(command: list[str], folder: str, cwd: str | None = None) -> tuple[bytes, str]:
    """The file that a command makes, which is empty if it fails, and its messages."""
    (path := Path(folder, _OUTPUT)).unlink(missing_ok=True)
    done = subprocess.run(
        [*command, "-o", str(path)],
        env={"SOURCE_DATE_EPOCH": _STARTED, **os.environ},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    log = without_folder(done.stdout + done.stderr, folder)
    return path.read_bytes() if done.returncode == 0 and path.is_file() else b"", log
