"""The processors that a library can be built for."""

from __future__ import annotations

import os
import re
import subprocess
from typing import NamedTuple

from ferrule.backends.llvm.target import Processor, Target, host
from ferrule.core.source import located
from ferrule.foreign.building import C, find_compiler

# What each level adds, by the names that LLVM and `__builtin_cpu_supports` share.
_X86_LEVELS = {
    "x86-64": ("sse", "sse2", "cmov", "mmx"),
    "x86-64-v2": ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"),
    "x86-64-v3": ("avx", "avx2", "fma", "bmi", "bmi2"),
    "x86-64-v4": ("avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"),
}
# Those that come with a feature on every processor, and that C compilers cannot all ask about.
_COMPANIONS = {"sse": ("64bit", "cx8", "fxsr"), "sse4.2": ("crc32",), "avx2": ("f16c",)}
_USUAL_THREADS = 8


class Choice(NamedTuple):
    """A library runs on any processor of the `level`, which has the `required` features."""

    level: str
    target: Target
    required: tuple[str, ...]


def choose(name: str | None) -> Choice:
    here = host()
    triple, own_name, own = here.processor
    triple = triple.replace("-windows-msvc", "-windows-gnu")  # MinGW links it
    is_x86 = triple.startswith("x86_64")
    levels: dict[str, tuple[str, ...]] = {}
    for level, added in _X86_LEVELS.items() if is_x86 else [("generic", ())]:
        levels[level] = (*[(), *levels.values()][-1], *added)
    if name is None:
        level = "x86-64-v3" if is_x86 else "generic"
    elif isinstance(name, str) and name in levels:
        level = name
    elif has := own if name == "native" else is_x86 and _features_of(name):
        level = [level for level in levels if has.issuperset(levels[level])][-1]
    else:
        choices = ", ".join(f'"{each}"' for each in (*levels, "native"))
        choices += ", or a name that the C compiler's -march takes" * is_x86
        raise ValueError(located(f"there is no processor called {name!r}. Choose {choices}."))
    features = frozenset(x for each in levels[level] for x in (each, *_COMPANIONS.get(each, ())))
    features |= set() if is_x86 else {"neon", "fp-armv8"}
    if name == "native":  # LLVM uses no feature that this machine has unless it is listed
        target = here._replace(processor=Processor(triple, own_name, features))
    else:
        target = Target(Processor(triple, level, features), threads=_USUAL_THREADS)
    return Choice(level, target, levels[level])


def _features_of(name: object) -> frozenset[str]:
    """Those of an x86 processor such as "skylake"; none if the C compiler does not know it."""
    if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name)):
        return frozenset()
    command = [*find_compiler(C), f"-march={name}", "-dM", "-E", "-x", "c", os.devnull]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    macros = re.findall(r"#define __(\w+)__ 1", done.stdout)
    found = {x.lower().replace("_", ".") for x in macros} | set(_X86_LEVELS["x86-64"])
    return frozenset(() if done.returncode else found)
