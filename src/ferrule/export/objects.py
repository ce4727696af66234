"""Gathering the code and data that compiled functions reach by address, each under a symbol."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping
from pathlib import Path

import numpy as np

from ferrule.backends.cpu.library import product_driver
from ferrule.backends.cpu.library.lapack import IMPORT_PREFIX
from ferrule.backends.cpu.library.product_driver import Part
from ferrule.backends.llvm import link
from ferrule.export import kernels
from ferrule.foreign import recipes
from ferrule.primitives.native import Pointer, Table
from ferrule.system import windows_posix

_SYMBOL = re.compile(r"@([\w.]+)")
_DEFINED = re.compile(r"^(?:define (?!internal)[^@\n]*@([\w.]+)|@([\w.]+) = global)", re.MULTILINE)
# The pool and `runtime.c` define these.
_RUNTIME = (
    *("ferrule_parallel", "ferrule_took", "ferrule_stop", "ferrule_pool"),
    *("ferrule_poll", "ferrule_call_python"),
)
_IN_WINDOWS_C = "sin", "cos", "tan", "sinf", "cosf", "tanf"


class UnknownAddressError(Exception):
    """It is of something that exists only in this process."""


class Objects:
    """Every symbol starts with `prefix`, so that libraries can be linked together.

    The object files are written in `folder`.
    """

    def __init__(self, prefix: str, folder: Path, reset_kernels: bool) -> None:
        self.prefix, self.needs_lapack, self._folder = prefix, False, folder
        self.kernels: dict[bytes, kernels.Kernel] = {}
        self._modules: list[str] = []
        self._data: list[str] = []
        self._symbols: dict[Hashable, str] = {}
        self._libraries: dict[link.Library, dict[str, str]] = {}
        self._held: list[object] = []  # what is known by its identity
        self._reset_kernels = reset_kernels
        self._common = {name: prefix + name for name in _RUNTIME}
        if kernels.IS_WINDOWS:
            self._common = self.module(windows_posix.TEXT, {x: prefix + x for x in _IN_WINDOWS_C})

    def module(self, text: str, symbols: Mapping[str, str]) -> dict[str, str]:
        """Add LLVM IR, which finds other code under these `symbols`. Gives its own, by name."""
        own = {
            a or b: f"{self.prefix}{len(self._modules)}_{a or b}" for a, b in _DEFINED.findall(text)
        }
        renamed = {**symbols, **own, **self._common}
        text = _SYMBOL.sub(lambda found: f"@{renamed.get(found[1], found[1])}", text)
        hidden = re.sub(r"(?m)^(define (?!internal)|@\S+ = (?=global))", r"\1hidden ", text)
        self._modules.append(hidden)
        return renamed

    def product(self, part: Part) -> str:
        if (name := product_driver.symbol(part)) not in self._symbols:
            self._symbols[name] = self.module(product_driver.module_text(part), {})[name]
        return self._symbols[name]

    def function(self, address: int) -> str:
        if built := recipes.origin(address):
            return self._kernel(*built)
        try:
            library, name = link.origin(address)
        except KeyError:
            raise UnknownAddressError from None
        if library not in self._libraries:
            used = set(_SYMBOL.findall(library.text)).difference(_RUNTIME)
            imports = {x: self._imported(x, at) for x, at in library.imports.items() if x in used}
            self._libraries[library] = self.module(library.text, imports)
        return self._libraries[library][name]

    def _imported(self, name: str, address: int) -> str:
        if not name.startswith(IMPORT_PREFIX):
            return self.function(address)
        self.needs_lapack = True
        return f"{name.removeprefix(IMPORT_PREFIX)}_"

    def _kernel(self, recipe: recipes.Recipe, symbol: str) -> str:
        """Kernels with equal code share their variables, as they do in Python."""
        number = [*self.kernels, recipe.code].index(recipe.code)
        prefix, folder = f"{self.prefix}kernel{number}_", self._folder / f"kernel{number}"
        if recipe.code not in self.kernels:
            self.kernels[recipe.code] = kernels.relocatable(recipe, prefix, folder)
            if not self._reset_kernels:
                kernels.require_first_state(recipe, self.kernels[recipe.code], prefix, symbol)
        if symbol not in self.kernels[recipe.code].symbols:  # a library that it links to has it
            raise UnknownAddressError
        return prefix + symbol

    def pointer(self, pointer: Pointer) -> str:
        address, owner = pointer
        if isinstance(owner, Table):
            words = ", ".join(map(self._word, owner.words))
            return self._datum(words, f"constant [{len(owner.words)} x i64] [{words}]")
        is_whole = isinstance(owner, np.ndarray) and owner.flags.c_contiguous
        if isinstance(owner, np.ndarray) and is_whole and owner.ctypes.data == address:
            self._held.append(owner)  # Code may write to it, so an equal one will not do.
            return self._datum(id(owner), f"global {_as_constant(owner.tobytes())}")
        return self.function(address)

    def constant(self, values: np.ndarray) -> str:
        data = values.tobytes()
        return self._symbols.get(data) or self._datum(data, f"constant {_as_constant(data)}")

    def _word(self, word: int | Pointer) -> str:
        if isinstance(word, int):
            return f"i64 {word}"
        symbol = self.pointer(word)
        if not symbol.startswith(f"{self.prefix}data"):
            self._data.append(f"declare hidden void @{symbol}()")
        return f"i64 ptrtoint (ptr @{symbol} to i64)"

    def _datum(self, key: Hashable, definition: str) -> str:
        if key not in self._symbols:
            self._symbols[key] = f"{self.prefix}data{len(self._symbols)}"
            self._data.append(f"@{self._symbols[key]} = hidden {definition}, align 64")
        return self._symbols[key]

    def files(self) -> list[Path]:
        """Compile all that has been gathered, for the target."""
        codes = list(map(link.begin, self._modules))
        codes.append(link.begin("\n".join(dict.fromkeys(self._data)), optimize=False))
        files = [self._folder / f"part{n}.o" for n in range(len(codes))]
        for file, code in zip(files, codes, strict=True):
            file.write_bytes(code())
        return [*files, *(x for kernel in self.kernels.values() for x in kernel.files)]


def _as_constant(data: bytes) -> str:
    data = data or b"\0"
    return f'[{len(data)} x i8] c"\\{data.hex(chr(92))}"'
