"""Writing a library's files: all of them, or none."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path

from ferrule.backends.cpu.runtime import pool
from ferrule.backends.llvm.target import targeting
from ferrule.core.source import located
from ferrule.export import interfaces
from ferrule.export.functions import Function
from ferrule.export.kernels import IS_WINDOWS, run
from ferrule.export.names import OWN_FUNCTIONS, require_names
from ferrule.export.objects import Objects
from ferrule.export.processors import Choice, choose
from ferrule.export.statuses import MOST_THREADS, Statuses
from ferrule.foreign.building import C, checked_flags, find_compiler
from ferrule.jitting.stages import Lowered

_RUNTIME = "windows.c", "cores.c", "runtime.c"


def library(
    folder: str | os.PathLike[str],
    name: str,
    functions: Mapping[str, Lowered],
    *,
    processor: str | None = None,
    lapack: Sequence[str] = ("-llapack", "-lblas"),
    reset_kernels: bool = False,
) -> Path:
    """Write compiled functions as a library for C and Fortran, and give its path.

    Each of `functions` is a `jit(f).lower(...)`. The folder gets `libNAME.so` (or `.dll`),
    `libNAME.a`, `NAME.h` and `NAME.f90`. `processor` is a level such as "x86-64-v3", the default; a
    name such as "skylake"; or "native". `lapack` has the linker's flags for LAPACK and BLAS, which
    only large factorisations need. A kernel's variables start as they do in its source, so one
    that has changed in this process is an error, unless `reset_kernels` is set.
    """
    if not isinstance(functions, Mapping) or not functions:
        raise TypeError(located('functions must be a dict such as {"f": ferrule.jit(f).lower(x)}.'))
    runtime = "".join(resources.files(__package__).joinpath(x).read_text() for x in _RUNTIME)
    require_names(name, functions, runtime)
    for key, lowered in functions.items():
        if not isinstance(lowered, Lowered):
            raise TypeError(
                located(f"{key} has no types to compile for. Pass ferrule.jit(f).lower(x).")
            )
    choice, lapack, compiler = choose(processor), checked_flags(lapack), find_compiler(C)
    shared = f"lib{name}.dll" if IS_WINDOWS else f"lib{name}.so"
    archive, header, module = f"lib{name}.a", f"{name}.h", f"{name}.f90"
    files = [shared, archive, header, module, *[f"{shared}.a"] * IS_WINDOWS]
    with _all_or_none(Path(folder), files) as work:
        objects, statuses = Objects(f"ferrule_{name}_", work, reset_kernels), Statuses()
        with targeting(choice.target._replace(is_elsewhere=True)):
            exported = [Function(name, *each, objects, statuses) for each in functions.items()]
            definitions = [each.source() for each in exported]
            objects.module(pool.module_text(MOST_THREADS), {})
        with targeting(choice.target):
            parts = [work / "calls.o", *objects.files()]
        source = [_macros(name, objects.prefix, choice), statuses.source(), runtime, *definitions]
        (work / "calls.c").write_text("\n".join(source) + "\n")
        run([*compiler, "-O2", *["-fPIC"] * (not IS_WINDOWS), "-c", "calls.c"], work)

        kernels = dict.fromkeys(tuple(kernel.needs) for kernel in objects.kernels.values())
        needs = [x for flags in kernels for x in flags if x != "-lm"]
        needs += [*(lapack if objects.needs_lapack else ()), "-lm"]
        needs += ["-pthread"] * (not IS_WINDOWS)
        options = _link_options(
            work / shared, [f"{name}_{x}" for x in (*functions, *OWN_FUNCTIONS)]
        )
        run([*compiler, "-shared", *options, "-o", work / shared, *parts, *needs], Path.cwd())
        run(["ar", "rcs", archive, *(x.relative_to(work) for x in parts)], work)
        (work / header).write_text(interfaces.header(name, exported, choice.level, shared, needs))
        (work / module).write_text(interfaces.fortran_module(name, exported))
    return Path(folder, shared)


def _link_options(shared: Path, public: Sequence[str]) -> list[str]:
    """With these a shared library has only the `public` symbols, and no folder in its own name."""
    listing = shared.with_name("public.def")
    if IS_WINDOWS:
        listing.write_text("\n".join(["EXPORTS", *public, ""]))
        return [str(listing), "-static-libgcc", "-Xlinker", f"--out-implib={shared}.a"]
    if sys.platform == "darwin":
        exported = (f"-Wl,-exported_symbol,_{x}" for x in public)
        return [f"-Wl,-install_name,@rpath/{shared.name}", *exported]
    listing.write_text(f"{{ global: {'; '.join(public)}; local: *; }};\n")
    options = [f"-Wl,-soname,{shared.name}", "-Wl,-z,defs", "-Wl,--as-needed"]
    return [*options, "-Xlinker", f"--version-script={listing}"]


@contextlib.contextmanager
def _all_or_none(folder: Path, files: Sequence[str]) -> Iterator[Path]:
    """A place to write the `files`, from which they move to `folder` unless anything fails."""
    for path in (folder / file for file in files if (folder / file).is_dir()):
        raise IsADirectoryError(located(f"{path} is a folder, where the library has a file."))
    nearest = next(x for x in (folder.absolute(), *folder.absolute().parents) if x.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        kind = PermissionError if nearest.is_dir() else NotADirectoryError
        raise kind(located(f"no file can be written in {nearest}. Choose another folder."))
    with tempfile.TemporaryDirectory(prefix=".ferrule-", dir=nearest) as work:
        yield Path(work)
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            try:
                os.replace(Path(work, file), folder / file)
            except PermissionError as error:  # Windows locks a loaded DLL, which comes first
                cause = f"{folder / file} cannot be replaced: {error.strerror}."
                fix = "End the programs that have loaded it, or choose another folder."
                raise PermissionError(located(f"{cause} {fix}")) from None


def _macros(name: str, prefix: str, choice: Choice) -> str:
    tests = [f'__builtin_cpu_supports("{feature}")' for feature in choice.required]
    supported = f"(__builtin_cpu_init(), {' && '.join(tests)})" if tests else "1"
    return f"""\
#define _GNU_SOURCE
#define PUBLIC(x) {name}_##x
#define OWN(x) {prefix}##x
#define SUPPORTED {supported}
#define MOST_THREADS {MOST_THREADS}
#define POOL_BYTES {pool.state_bytes(MOST_THREADS)}"""
