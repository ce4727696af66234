"""Compiling for a processor other than this one."""

import contextlib

from ferrule.backends.llvm.target import Processor, Target, host, targeting

_SSE2 = frozenset({"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"})
_AVX = _SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "crc32", "avx"}
_AVX2 = _AVX | {"avx2", "fma"}
_AVX512 = _AVX2 | {"f16c", "avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"}
_HOST = host().processor
_X86 = _HOST.triple if _HOST.triple.startswith("x86_64") else "x86_64-unknown-linux-gnu"
_ARM = _HOST.triple if _HOST.triple.startswith(("aarch", "arm")) else "aarch64-unknown-linux-gnu"

PROCESSORS = {
    "host": _HOST,
    "sse2": Processor(_X86, "x86-64", _SSE2),
    "avx": Processor(_X86, "x86-64", _AVX),
    "avx2": Processor(_X86, "x86-64", _AVX2),
    "avx512": Processor(_X86, "x86-64", _AVX512),
    "aarch64": Processor(_ARM, "generic", frozenset()),
}
RUNNABLE = [
    name
    for name, each in PROCESSORS.items()
    if each.triple == _HOST.triple and each.features <= _HOST.features
]


@contextlib.contextmanager
def compiling_for(name):
    """Plan and generate code for it. That code may be run only if the name is in `RUNNABLE`."""
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    with targeting(Target(PROCESSORS[name])):
        yield
