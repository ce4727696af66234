"""Gathering the code and data that compiled functions reach by address, each under a symbol."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

import numpy as np

from ferrule.backends.cpu.library.lapack import IMPORT_PREFIX
from ferrule.backends.llvm import link
from ferrule.backends.llvm.target import target
from ferrule.primitives.native import Pointer, Table

_SYMBOL = re.compile(r"@([\w.]+)")
_DEFINED = re.compile(r"^(?:define (?!internal)[^@\n]*@([\w.]+)|@([\w.]+) = global)", re.MULTILINE)
_RUNTIME = "ferrule_poll", "ferrule_parallel", "ferrule_took", "ferrule_stop", "ferrule_pool"


class Objects:
    """Every symbol starts with `prefix` and is hidden, so that libraries can be linked together."""

    def __init__(self, prefix: str) -> None:
        self.prefix, self.needs_lapack = prefix, False
        self._modules: list[str] = []
        self._data: list[str] = []
        self._libraries: dict[link.Library, dict[str, str]] = {}
        self._named: dict[int, tuple[str, object]] = {}  # by identity, with what keeps that unique

    def module(self, text: str, imports: Mapping[str, int]) -> dict[str, str]:
        """Add LLVM IR. Gives the symbol of each name that it defines."""
        if "@llvm.x86.avx512" in text and "avx512f" not in target().processor.features:
            raise LookupError("a kernel that this process has compiled for AVX-512")
        used, renamed = set(_SYMBOL.findall(text)), {}
        for name in (name for name in imports if name in used and name not in _RUNTIME):
            if name.startswith(IMPORT_PREFIX):
                renamed[name], self.needs_lapack = f"{name.removeprefix(IMPORT_PREFIX)}_", True
            else:
                renamed[name] = self.function(imports[name])
        own = {a or b for a, b in _DEFINED.findall(text)}
        renamed |= {name: f"{self.prefix}{len(self._modules)}_{name}" for name in own}
        renamed |= {name: self.prefix + name for name in _RUNTIME}
        text = _SYMBOL.sub(lambda found: f"@{renamed.get(found[1], found[1])}", text)
        hidden = re.sub(r"(?m)^(define (?!internal)|@\S+ = (?=global))", r"\1hidden ", text)
        self._modules.append(hidden)
        return renamed

    def function(self, address: int) -> str:
        """Raises `LookupError` unless it is code that Ferrule has generated."""
        library, name = link.origin(address)
        if library not in self._libraries:
            self._libraries[library] = self.module(library.text, library.imports)
        return self._libraries[library][name]

    def pointer(self, pointer: Pointer) -> str:
        owner = pointer.owner
        if isinstance(owner, Table):
            words = ", ".join(map(self._word, owner.words))
            return self._datum(owner, f"[{len(owner.words)} x i64] [{words}]")
        if isinstance(owner, np.ndarray) and owner.ctypes.data == pointer.address:
            return self.array(owner)
        return self.function(pointer.address)

    def array(self, values: np.ndarray) -> str:
        if id(values) in self._named:
            return self._named[id(values)][0]
        data = values.tobytes() or b"\0"
        return self._datum(values, f'[{len(data)} x i8] c"\\{data.hex(chr(92))}"')

    def _word(self, word: int | Pointer) -> str:
        if isinstance(word, int):
            return f"i64 {word}"
        symbol = self.pointer(word)
        if not symbol.startswith(f"{self.prefix}data"):
            self._data.append(f"declare hidden void @{symbol}()")
        return f"i64 ptrtoint (ptr @{symbol} to i64)"

    def _datum(self, owner: object, contents: str) -> str:
        if id(owner) not in self._named:
            symbol = f"{self.prefix}data{len(self._named)}"
            self._named[id(owner)] = symbol, owner
            self._data.append(f"@{symbol} = hidden constant {contents}, align 64")
        return self._named[id(owner)][0]

    def compiled(self) -> Iterator[bytes]:
        yield from map(link.compile_object, self._modules)
        yield link.compile_object("\n".join(dict.fromkeys(self._data)), optimize=False)
