"""Loading modules on first use, safely among threads and forks.

Python locks each module as it loads it. Two threads that enter a package by different doors can
each hold a lock that the other needs, and a child forked meanwhile would wait for one for ever.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ferrule.core.source import PACKAGE_FOLDER

_MOST_SECONDS = 30  # in case the import itself waits for the thread that forks
_lock = threading.RLock()
_loaded: dict[str, Any] = {}


def load(name: str) -> Any:
    """The module of that name. Threads take turns to load."""
    if name in _loaded:
        return _loaded[name]
    # Inside an import, this thread holds the lock of a module that the one loading may need.
    if any(map(_is_import, _stack(sys._getframe()))):
        return importlib.import_module(name)
    with _lock:
        return _loaded.setdefault(name, importlib.import_module(name))


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_import(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith("<frozen importlib")


def _is_loading(innermost: FrameType) -> bool:
    """Whether this stack is in an import that our code began, or in one of our modules."""
    importing = False
    for frame in _stack(innermost):
        importing |= _is_import(frame)
        is_ours = frame.f_code.co_filename.startswith(PACKAGE_FOLDER)
        if is_ours and (importing or frame.f_code.co_name == "<module>"):
            return True
    return False


def _wait_for_imports() -> None:
    own, deadline = threading.get_ident(), time.monotonic() + _MOST_SECONDS
    while time.monotonic() < deadline and any(
        _is_loading(frame) for thread, frame in sys._current_frames().items() if thread != own
    ):
        time.sleep(0.002)


def _forget_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(before=_wait_for_imports, after_in_child=_forget_lock)
