"""Keeping a daemon thread from aborting Python's exit.

Before 3.14, Python ends such a thread with `pthread_exit` when it next asks for the GIL. That
unwinds its stack, which aborts the process if C++ code such as optree's is there. Later versions
leave the thread asleep instead, and a clean-up handler that never returns does the same here.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading

_RECORD_BYTES = 64  # room for a `struct _pthread_cleanup_buffer`


class ExitGuard:
    """Puts the thread that made it to sleep in `pthread_exit`, until that thread drops it."""

    def __init__(self, libc: ctypes.PyDLL) -> None:
        self._libc, self._owner = libc, threading.get_ident()
        self._current_thread = threading.get_ident  # at exit, globals may be gone
        # Python's own memory would be freed too early. As the record is not on the stack, the
        # handler runs before any frame is unwound.
        self._record = ctypes.c_void_p(libc.malloc(ctypes.c_size_t(_RECORD_BYTES)))
        libc._pthread_cleanup_push(self._record, libc.pause, None)

    def __del__(self) -> None:
        """At exit it is the main thread that drops this, and then the handler has to stay."""
        if self._current_thread() == self._owner:
            self._libc._pthread_cleanup_pop(self._record, 0)
            self._libc.free(self._record)


def guard_this_thread() -> ExitGuard | None:
    """What to keep in the thread's local storage, if it needs a guard and can have one."""
    if sys.platform != "linux" or sys.version_info >= (3, 14):
        return None
    thread, libc = threading.current_thread(), _c_library()
    # A thread that Python did not start may end itself with `pthread_exit`, and be waited for.
    is_foreign = type(thread).__name__ == "_DummyThread"
    is_needed = thread.daemon and not is_foreign
    return ExitGuard(libc) if is_needed and hasattr(libc, "_pthread_cleanup_push") else None


@functools.cache
def _c_library() -> ctypes.PyDLL:
    library = ctypes.PyDLL(None)
    library.malloc.restype = ctypes.c_void_p
    return library
