"""Loading modules on first use among threads, and making a fork wait for a safe moment.

Python locks each module as it loads it. Two threads that enter a package by different modules can
each hold a lock that the other needs, and a child forked meanwhile would wait for one for ever.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ferrule.system import PACKAGE_FOLDER

_MOST_SECONDS = 30  # in case the import itself waits for the thread that forks
_lock = threading.RLock()
_loaded: dict[str, Any] = {}
# For work that a child must not inherit halfway through.
fork_lock = threading.RLock()
waiting_forks: set[int] = set()  # by thread
# Each is called once a fork holds `fork_lock`, and ends the work that goes on without that lock.
before_fork: list[Callable[[], None]] = []
_register_at_fork = getattr(os, "register_at_fork", lambda **hooks: None)  # Windows has no fork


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


def _is_in_optree(innermost: FrameType) -> bool:
    """It waits for the GIL with a lock of its own held, which no one in a child would release."""
    return innermost.f_globals.get("__package__") == "optree"


def _wait_for_others() -> None:
    for finish in before_fork:
        finish()
    own, deadline = threading.get_ident(), time.monotonic() + _MOST_SECONDS
    waiting_forks.add(own)
    try:
        while time.monotonic() < deadline and any(
            _is_in_optree(frame) or _is_loading(frame)
            for thread, frame in sys._current_frames().items()
            if thread != own
        ):
            time.sleep(0.002)
    finally:
        waiting_forks.discard(own)


def give_way_to_forks() -> None:
    """Without this pause, a thread that keeps entering optree might never be found outside it."""
    time.sleep(0.01)


def after_fork(reset: Callable[[], object]) -> None:
    """Have a forked child call `reset`, since it inherits no thread but the one that forked."""
    _register_at_fork(after_in_child=reset)


def hold_across_forks(lock: threading.RLock) -> None:
    """Have a fork take `lock`, so that no child inherits it held. Call this as `ferrule` loads."""
    _register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


def _forget_others() -> None:
    global _lock
    _lock = threading.RLock()
    waiting_forks.clear()


# A module that is imported while a fork waits gets its "after" hooks run without its "before" hook,
# and so releases a lock that it never took. Hence no module that is loaded later may have such a
# pair: ours is here, and these two, which SciPy imports, are imported now.
importlib.import_module("logging")
with contextlib.suppress(RuntimeError):  # it refuses once Python has begun to exit
    importlib.import_module("concurrent.futures.thread")
_register_at_fork(before=_wait_for_others, after_in_child=_forget_others)
hold_across_forks(fork_lock)
