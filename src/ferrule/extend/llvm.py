"""Writing a small function in LLVM IR, and loading it as machine code. No C compiler is needed.

Importing this does not load LLVM; the first `load` does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import (
    I32,
    I64,
    PTR,
    Function,
    Module,
    Type,
    Value,
    constant,
)
from ferrule.backends.llvm.link import Library, joined
from ferrule.core.source import located

__all__ = [
    "I32",
    "I64",
    "PTR",
    "Function",
    "Library",
    "Module",
    "Type",
    "Value",
    "constant",
    "joined",
    "load",
]


def load(
    module: Module, exports: Sequence[str], imports: Mapping[str, int] | None = None
) -> Library:
    """`module` as machine code, in which `.address(name)` finds each of the `exports`.

    A symbol that it uses is at its address in `imports`, or else in the process, as C's are.
    The object code is cached on disk.
    """
    for function in module.functions.values():
        if function.lacks_return():
            raise ValueError(
                located(
                    f"the function {function.name} can reach its end without returning. "
                    'Finish it with ret(), or with do("unreachable") if it never gets there.'
                )
            )
    if isinstance(exports, str):
        raise TypeError(located(f"llvm.load takes a list of names to export: [{exports!r}]."))
    return link.load(link.compile_object(module.text()), imports or {}, exports)
