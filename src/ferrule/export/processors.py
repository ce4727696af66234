"""The processors that a library can be built for."""

from __future__ import annotations

from typing import NamedTuple

from ferrule.backends.llvm.target import Processor, Target, host
from ferrule.core.source import located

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
    """Plans are made for what this machine can run too, since they load the kernels they call."""

    name: str
    final: Target
    planned: Target
    required: tuple[str, ...]


def choose(name: str | None) -> Choice:
    here = host()
    triple, own_name, own = here.processor
    levels = _X86_LEVELS if triple.startswith("x86_64") else {"generic": ()}
    required: dict[str, tuple[str, ...]] = {}
    for level, added in levels.items():
        required[level] = (*list(required.values() or [()])[-1], *added)
    name = name or ("x86-64-v3" if "x86-64-v3" in levels else "generic")
    if name != "native" and name not in levels:
        choices = ", ".join(f'"{each}"' for each in (*levels, "native"))
        raise ValueError(located(f"there is no processor called {name!r}. Choose among {choices}."))
    best = [level for level in levels if own.issuperset(required[level])][-1]

    def target_for(level: str) -> Target:
        features = {x for each in required[level] for x in (each, *_COMPANIONS.get(each, ()))}
        features |= set() if triple.startswith("x86_64") else {"neon", "fp-armv8"}
        if name == "native" and triple.startswith("x86_64"):
            return here._replace(processor=Processor(triple, own_name, frozenset(features)))
        return Target(Processor(triple, level, frozenset(features)), threads=_USUAL_THREADS)

    level = best if name == "native" else name
    runnable = min(level, best, key=list(levels).index)
    return Choice(level, target_for(level), target_for(runnable), required[level])
