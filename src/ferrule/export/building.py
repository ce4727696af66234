"""Writing a library's files: all of them, or none."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

from ferrule.backends.cpu.runtime import pool
from ferrule.backends.llvm.target import targeting
from ferrule.core.source import located
from ferrule.export import interfaces
from ferrule.export.functions import Function
from ferrule.export.objects import Objects
from ferrule.export.processors import Choice, choose
from ferrule.foreign.building import C, checked_flags, find_compiler
from ferrule.jitting.stages import Lowered

_MOST_THREADS = 256
_LONGEST_FORTRAN_NAME = 63
_OWN_NAMES = "error", "set_threads"
# In the order of the statuses in `runtime.c`.
_MESSAGES = (
    "The call succeeded.",
    "A size is negative, or makes an array too large to count.",
    "An array is a null pointer, or a result overlaps another argument.",
    "There is no memory for the function's scratch space.",
    "This processor lacks instructions that the library uses. Export it for an older processor.",
    f"The number of threads must be from 1 to {_MOST_THREADS}.",
)


def library(
    folder: str | os.PathLike[str],
    name: str,
    functions: Mapping[str, Lowered],
    *,
    processor: str | None = None,
    lapack: Sequence[str] = ("-llapack", "-lblas"),
) -> Path:
    """Write compiled functions as a library for C and Fortran, and give its path.

    Each of `functions` is a `jit(f).lower(...)`. The folder gets `libNAME.so`, `libNAME.a`,
    `NAME.h` and `NAME.f90`. `processor` is a level such as "x86-64-v3", the default, or "native".
    `lapack` has the linker's flags for LAPACK and BLAS, which only large factorisations need.
    """
    _require_names(name, functions)
    choice, lapack, compiler = choose(processor), checked_flags(lapack), find_compiler(C)
    objects, messages = Objects(f"ferrule_{name}_"), list(_MESSAGES)
    with targeting(choice.planned):
        exported = [Function(key, each, objects, messages) for key, each in functions.items()]
        definitions = [each.source(interfaces.prototype(name, each)) for each in exported]
        objects.module(pool.module_text(_MOST_THREADS), {})
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".ferrule-", dir=folder) as temporary:
        work = Path(temporary).absolute()
        shared, archive, header, module = (
            f"lib{name}.so",
            f"lib{name}.a",
            f"{name}.h",
            f"{name}.f90",
        )
        (work / header).write_text(interfaces.header(name, exported, choice.name))
        (work / module).write_text(interfaces.fortran_module(name, exported))
        (work / "calls.c").write_text(_source(name, objects, choice, definitions, messages))
        parts = ["calls.o"]
        with targeting(choice.final):
            for code in objects.compiled():
                parts.append(f"part{len(parts)}.o")
                (work / parts[-1]).write_bytes(code)
        needs = [*(lapack if objects.needs_lapack else ()), "-lm", "-pthread"]
        own_name = [f"-Wl,-soname,{shared}", "-Wl,-z,defs"] * (sys.platform != "darwin")
        _run([*compiler, "-O2", "-fPIC", "-c", "calls.c"], work)
        _run([*compiler, "-shared", *own_name, "-o", shared, *parts, *needs], work)
        _run(["ar", "rcs", archive, *parts], work)
        for file in (shared, archive, header, module):
            os.replace(work / file, Path(folder, file))
    return Path(folder, shared)


def _require_names(name: str, functions: Mapping[str, Lowered]) -> None:
    if not isinstance(functions, Mapping) or not functions:
        raise TypeError(located('functions must be a dict such as {"f": ferrule.jit(f).lower(x)}.'))
    taken = set(_OWN_NAMES)
    for each in (name, *functions):
        if not (isinstance(each, str) and re.fullmatch(r"[A-Za-z]\w*", each, re.ASCII)):
            raise ValueError(
                located(
                    f"{each!r} is not a name in C and Fortran. Start with a letter, and go on with "
                    "letters, digits and underscores."
                )
            )
    for key, lowered in functions.items():
        if key.lower() in taken:
            raise ValueError(
                located(f"{name}_{key} is taken, as Fortran ignores case. Choose another name.")
            )
        taken.add(key.lower())
        if not isinstance(lowered, Lowered):
            raise TypeError(
                located(f"{key} has no types to compile for. Pass ferrule.jit(f).lower(x).")
            )
    if len(longest := f"{name}_{max(taken, key=len)}") > _LONGEST_FORTRAN_NAME:
        raise ValueError(
            located(f"{longest} is longer than Fortran's {_LONGEST_FORTRAN_NAME} letters allow.")
        )


def _source(
    name: str, objects: Objects, choice: Choice, definitions: list[str], messages: list[str]
) -> str:
    tests = [f'__builtin_cpu_supports("{feature}")' for feature in choice.required]
    supported = f"(__builtin_cpu_init(), {' && '.join(tests)})" if tests else "1"
    # Every byte is escaped, since messages hold users' text.
    texts = ("".join(f"\\{byte:03o}" for byte in x.encode(errors="replace")) for x in messages)
    return "\n".join(
        [
            "#define _GNU_SOURCE",
            f'#include "{name}.h"',
            f"#define PUBLIC(x) {name}_##x",
            f"#define OWN(x) {objects.prefix}##x",
            f"#define SUPPORTED {supported}",
            f"#define MOST_THREADS {_MOST_THREADS}",
            f"#define POOL_BYTES {pool.state_bytes(_MOST_THREADS)}",
            resources.files(__package__).joinpath("runtime.c").read_text(),
            *definitions,
            "const char *PUBLIC(error)(int status) {",
            "    static const char *const messages[] = {",
            *(f'        "{text}",' for text in texts),
            "    };",
            f"    int is_known = 0 <= status && status < {len(messages)};",
            '    return is_known ? messages[status] : "This library gives no such status.";',
            "}\n",
        ]
    )


def _run(command: list[str], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(located(f"{command[0]} could not build the library:\n{done.stderr}"))
