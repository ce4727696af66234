"""A kernel that was built from source, as object files to go inside a library."""

from __future__ import annotations

import ctypes
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ferrule.core.source import located
from ferrule.foreign.building import C, find_compiler, input_files
from ferrule.foreign.recipes import Recipe
from ferrule.system.libraries import address_of, load_code

IS_WINDOWS = sys.platform == "win32"
_OBJECT = re.compile(r"[^-].*(?<!\.dll)\.[oa]")
_SHARED = re.compile(r"[^-].*\.(so(\.\d+)*|dll(\.a)?)")
_VARIABLE = re.compile(r"(?m)^(\S+?) *\|(\w+)\|.*\| *OBJECT\|(\w+)\|.*\|\.l?(?:data|bss)$")


class Kernel(NamedTuple):
    """Object files, their `symbols` as they were named, and the flags for what they link to."""

    files: list[Path]
    symbols: set[str]
    needs: list[str]


def run(command: Sequence[str | Path], folder: str | Path) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
        )
    except FileNotFoundError as error:
        message = f"{error.filename} was not found. Export needs a C compiler and GNU's binutils."
        raise FileNotFoundError(located(message)) from None
    if done.returncode:
        raise RuntimeError(located(f"{command[0]} could not build the library:\n{done.stderr}"))
    return done


def relocatable(recipe: Recipe, prefix: str, folder: Path) -> Kernel:
    """Its symbols gain the `prefix`, since other kernels and the caller may have the same names."""
    folder.mkdir()
    for name, data in recipe.files.items():
        (folder / name).write_bytes(data)
    cwd, *words = (x.replace(recipe.folder, str(folder)) for x in (recipe.cwd, *recipe.words))
    cwd = cwd if os.path.isdir(cwd) else str(folder)
    sources = input_files(words)
    options = [x for n, x in enumerate(words) if n not in sources and not _OBJECT.fullmatch(x)]
    for n, source in sources.items():
        words[n] = str(folder / f"source{n}.o")
        run([*recipe.compiler, "-c", source, *options, "-o", words[n]], cwd)
    inputs = [x for x in words if _OBJECT.fullmatch(x)]
    if IS_WINDOWS:  # where joining objects spoils the tables that exceptions unwind by
        objects = [Path(cwd, x) for x in inputs if x.endswith(".o")]
        files = [Path(shutil.copy(x, folder / f"{prefix}{n}.o")) for n, x in enumerate(objects)]
        archives = [Path(cwd, x).as_posix() for x in inputs if x.endswith(".a")]
    else:
        # A linker would keep only one kernel's copy of a group, such as a C++ inline function.
        joining = [*find_compiler(C), "-r", "-nostdlib", "-Wl,--force-group-allocation"]
        joining += ["-flinker-output=nolto-rel"] * any(x.startswith("-flto") for x in options)
        files, archives = [folder / f"{prefix}.o"], []
        run([*joining, *inputs, "-o", *files], cwd)
    symbols = {name for name, *_ in _symbols(files, "-g")}
    for file in files:
        _rename(file, symbols, prefix)
    usual = _libraries([*find_compiler(C), str(files[0])], cwd)
    needs = _libraries([*recipe.compiler, str(files[0]), *options], cwd)
    return Kernel(files, symbols, archives + [x for x in needs if x not in usual])


def _symbols(files: Sequence[Path], *options: str) -> list[list[str]]:
    """The name, kind and address of each that they define."""
    command = ["nm", "-P", "--defined-only", *options]
    listings = (run([*command, file], file.parent).stdout for file in files)
    return [line.split()[:3] for listing in listings for line in listing.splitlines()]


def _rename(file: Path, symbols: set[str], prefix: str) -> None:
    names, options = {x: prefix + x for x in symbols}, ["--redefine-syms=renaming"]
    if IS_WINDOWS:  # whose linker knows a group by its section's name, as in `.text$f`
        listing = run(["objdump", "-h", file], file.parent).stdout
        for section in set(re.findall(r"(?m)^ *\d+ (\.\w+\$\S+) .*\n.*LINK_ONCE", listing)):
            names[section] = section.replace("$", f"${prefix}", 1)
            options.append(f"--rename-section={section}={names[section]}")
        options.append("--remove-section=.drectve")  # what dllexport asked for, by the old names
    pairs = "".join(f"{old} {new}\n" for old, new in names.items())
    file.with_name("renaming").write_bytes(os.fsencode(pairs))
    file.with_name("options").write_text("\n".join(options))
    run(["objcopy", "@options", file], file.parent)


def _libraries(command: list[str], cwd: str) -> list[str]:
    """Those that a compiler hands to the linker: the user's, and its own, such as libgfortran."""
    said = run([*command, "-shared", "-###"], cwd).stderr.splitlines()
    words, flags = shlex.split([line for line in said if line.startswith(" ")][-1]), []
    for before, word in itertools.pairwise(words):
        if before == "-rpath" or word.startswith("-rpath="):
            flags.append(f"-Wl,-rpath,{word.removeprefix('-rpath=')}")
        elif word in ("-Bstatic", "-Bdynamic"):
            flags.append(f"-Wl,{word}")
        elif word.startswith("-L"):
            flags.append("-L" + Path(cwd, word[2:]).resolve().as_posix())
        elif word.startswith("-l"):
            flags.append(word)
        elif _SHARED.fullmatch(word) and before != "-plugin":
            flags.append(Path(cwd, word).as_posix())
    return flags


def require_first_state(recipe: Recipe, kernel: Kernel, prefix: str, symbol: str) -> None:
    """A library's kernels start as they were built, whatever has been done to those here."""
    (file := kernel.files[0].with_name("loaded")).write_bytes(recipe.code)
    listing = run(["nm", "--format=sysv", file], file.parent).stdout
    if IS_WINDOWS:
        variables = _variables_of_dll(file, kernel, prefix)
    else:
        if "|" not in listing:  # it is stripped of all but its public symbols
            listing = run(["nm", "--format=sysv", "-D", file], file.parent).stdout
        variables = [(x, int(at, 16), int(size, 16)) for x, at, size in _VARIABLE.findall(listing)]
    if not (variables and (known := re.search(rf"(?m)^{re.escape(symbol)} *\|(\w+)", listing))):
        return
    used, new = (
        (address_of(load_code(code), symbol) or 0) - int(known[1], 16)
        for code in (recipe.code, recipe.code + b"never called")
    )
    for name, offset, size in variables:
        here, at_first = (
            np.frombuffer(ctypes.string_at(base + offset, size) + bytes(-size % 8), np.int64)
            for base in (used, new)
        )
        if np.any((here != at_first) & (here - at_first != used - new)):  # the latter for pointers
            raise ValueError(
                located(
                    f"the variable {name} of the kernel {symbol} has changed in this process, but "
                    "a library would start with the value in the source. Make it an operand; or if "
                    "it is scratch or a cache, pass reset_kernels=True."
                )
            )


def _variables_of_dll(file: Path, kernel: Kernel, prefix: str) -> list[tuple[str, int, int]]:
    """Those of the kernel, and not of C's runtime. Each reaches to the next symbol."""
    own = {x.removeprefix(prefix) for x, kind, _ in _symbols(kernel.files) if kind in "BbCDd"}
    found = [(name, int(at, 16)) for name, kind, at in _symbols([file]) if kind in "BbDd"]
    ends = dict(itertools.pairwise(sorted({at for _, at in found})))
    return [(x, at, ends[at] - at) for x, at in found if x in own and x[0] != "." and at in ends]
