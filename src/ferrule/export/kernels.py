"""A kernel that was built from source, as an object file to go inside a library."""

from __future__ import annotations

import ctypes
import itertools
import os
import re
import shlex
import subprocess
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ferrule.core.source import located
from ferrule.foreign.building import C, find_compiler, input_files
from ferrule.foreign.recipes import Recipe
from ferrule.system.libraries import address_of, load_code

_OBJECT = re.compile(r"[^-].*\.[oa]")
_SHARED = re.compile(r"[^-].*\.so(\.\d+)*")
_VARIABLE = re.compile(r"(?m)^(\S+?) *\|(\w+)\|.*\| *OBJECT\|(\w+)\|.*\|\.l?(?:data|bss)$")


class Kernel(NamedTuple):
    """An object file, its `symbols` as they were named, and the flags for what it links to."""

    file: Path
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
    # A linker would keep only one kernel's copy of a group, such as a C++ inline function.
    joining = [*find_compiler(C), "-r", "-nostdlib", "-Wl,--force-group-allocation"]
    joining += ["-flinker-output=nolto-rel"] * any(x.startswith("-flto") for x in options)
    file, renaming = folder / f"{prefix}.o", folder / "renaming"
    run([*joining, *filter(_OBJECT.fullmatch, words), "-o", file], cwd)
    listing = run(["nm", "-P", "-g", "--defined-only", file], folder).stdout
    symbols = {line.split()[0] for line in listing.splitlines()}
    renaming.write_bytes(os.fsencode("".join(f"{x} {prefix}{x}\n" for x in symbols)))
    run(["objcopy", f"--redefine-syms={renaming}", file], folder)
    usual = _libraries([*find_compiler(C), str(file)], cwd)
    needs = _libraries([*recipe.compiler, str(file), *options], cwd)
    return Kernel(file, symbols, [x for x in needs if x not in usual])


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
            flags.append("-L" + os.path.realpath(os.path.join(cwd, word[2:])))
        elif word.startswith("-l"):
            flags.append(word)
        elif _SHARED.fullmatch(word) and before != "-plugin":
            flags.append(os.path.join(cwd, word))
    return flags


def warn_of_lost_state(recipe: Recipe, symbol: str, folder: Path) -> None:
    """A library's kernels start as they were built, whatever has been done to those here."""
    (file := folder / "loaded.so").write_bytes(recipe.code)
    listing = run(["nm", "--format=sysv", file], folder).stdout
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
            message = (
                f"the variable {name} of a kernel has changed in this process, but the library "
                "starts with the value in the source. Unless it is scratch, make it an operand."
            )
            warnings.warn(located(message), RuntimeWarning, stacklevel=2)
