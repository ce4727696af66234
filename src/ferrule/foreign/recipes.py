"""How each kernel was linked, so that an exported library can hold the very code that runs here."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import NamedTuple

from ferrule.extend import native


class Recipe(NamedTuple):
    """`compiler -shared words`, run in `cwd`, gave `code`. `folder` then held the `files`."""

    code: bytes
    compiler: list[str]
    words: list[str]
    folder: str
    cwd: str
    files: dict[str, bytes]

    @staticmethod
    def of(code: bytes, compiler: list[str], words: list[str], folder: str, cwd: str) -> Recipe:
        files = {x.name: x.read_bytes() for x in Path(folder).iterdir() if x.is_file()}
        files = {name: data for name, data in files.items() if data != code}
        return Recipe(code, compiler, words, folder, cwd, files)

    def load(self, tag: bytes = b"") -> ctypes.CDLL:
        """Equal code is loaded once for each `tag`, and for good."""
        library = native.load_library(code := self.code + tag)
        _recipes.setdefault(library, self._replace(code=code))
        return library


_recipes: dict[ctypes.CDLL, Recipe] = {}
_origins: dict[int, tuple[Recipe, str]] = {}


def address_of(library: ctypes.CDLL, symbol: str) -> int | None:
    """As `native.address_of`, for a function whose `origin` may be asked."""
    if (address := native.address_of(library, symbol)) and library in _recipes:
        _origins[address] = _recipes[library], symbol
    return address


def origin(address: int) -> tuple[Recipe, str] | None:
    """The recipe and the symbol of a function; None unless it was built from source."""
    return _origins.get(address)
