"""Where in the user's code an operation came from, for errors at any later stage."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType, ModuleType
from typing import NamedTuple

import numpy as np

from ferrule.system import PACKAGE_FOLDER

# Frames in these packages lie between the user's line and ours, and are never the cause.
_library_prefixes: tuple[str, ...] = (
    PACKAGE_FOLDER,
    os.path.dirname(np.__file__) + os.sep,
    os.path.dirname(getattr(importlib.util.find_spec("optree"), "origin", __file__)) + os.sep,
    contextlib.__file__,
)


def treat_as_library(package: ModuleType) -> None:
    """For a framework that calls Ferrule on the user's behalf."""
    global _library_prefixes
    _library_prefixes += (os.path.dirname(str(package.__file__)) + os.sep,)


def is_library(file: str) -> bool:
    return file.startswith(_library_prefixes)


def is_ferrules(frame: FrameType) -> bool:
    """By module and not by file, since the methods of named tuples and dataclasses have none."""
    return str(frame.f_globals.get("__name__")).startswith(("ferrule.", "namedtuple_"))


class Source(NamedTuple):
    """A line of the user's code, and the `named_scope`s that were open there."""

    file: str
    line: int
    scopes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


# Set while an equation is replayed, so that what it turns into keeps its line.
replayed_source: ContextVar[Source | None] = ContextVar("replayed_source", default=None)
_scopes: ContextVar[tuple[str, ...]] = ContextVar("scopes", default=())


def current_source() -> Source:
    """The line of the equation being replayed, or else the innermost line of user code."""
    replayed = replayed_source.get()
    if replayed is not None:
        return replayed
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_library_prefixes):
            return Source(frame.f_code.co_filename, frame.f_lineno, _scopes.get())
        frame = frame.f_back
    return Source("<unknown>", 0, _scopes.get())


@contextlib.contextmanager
def at_source(source: Source | None) -> Iterator[None]:
    """Attribute operations to `source`; with None, to the user code that is running."""
    token = replayed_source.set(source)
    try:
        yield
    finally:
        replayed_source.reset(token)


@contextlib.contextmanager
def named_scope(name: str) -> Iterator[None]:
    """Label the operations traced inside; the label shows when a program is printed."""
    token = _scopes.set((*_scopes.get(), str(name)))
    try:
        yield
    finally:
        _scopes.reset(token)


def located(message: str) -> str:
    """An error message that starts with the user's line."""
    return f"{current_source()}: {message}"
