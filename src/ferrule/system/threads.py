"""Threads: how many to use, how much stack each has, and keeping one from aborting an exit."""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import sys
import threading

from ferrule.system import windows
from ferrule.system.cores import given_cores

_RECORD_BYTES = 64  # room for a `struct _pthread_cleanup_buffer`
_USUAL_STACK_BYTES = 8 * 2**20

# What a thread brings on itself, or a profiler on it. Other signals are for the user's threads.
# Windows sends no thread a signal that it did not bring on itself, and has no masks.
OWN_SIGNALS: tuple[int, ...] = ()
if sys.platform != "win32":
    OWN_SIGNALS = signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGPROF


@functools.cache
def thread_count() -> int:
    """How many threads share a parallel loop, the caller included. Fixed at the first call."""
    setting = os.environ.get("FERRULE_NUM_THREADS")
    if setting is None:
        return given_cores()
    if not setting.strip().isdecimal() or int(setting) < 1:
        raise ValueError(
            f"FERRULE_NUM_THREADS must be a positive integer, but it is {setting!r}. "
            "Unset it to use every core."
        )
    return int(setting)


def stack_bytes() -> int:
    """Of the current thread."""
    if sys.platform == "win32":
        return windows.stack_bytes()
    if threading.get_ident() == threading.main_thread().ident:
        import resource

        size = resource.getrlimit(resource.RLIMIT_STACK)[0]
        return _USUAL_STACK_BYTES if size == resource.RLIM_INFINITY else size
    libc, attributes, found = _c_library(), (ctypes.c_int64 * 16)(), ctypes.c_size_t()
    thread = ctypes.c_void_p(libc.pthread_self())
    if sys.platform == "darwin":
        libc.pthread_get_stacksize_np.restype = ctypes.c_size_t
        return libc.pthread_get_stacksize_np(thread)
    if sys.platform != "linux" or libc.pthread_getattr_np(thread, attributes):
        return _USUAL_STACK_BYTES
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(found))
    libc.pthread_attr_destroy(attributes)
    return found.value


class ExitGuard:
    """Puts the thread that made it to sleep in `pthread_exit`, until that thread drops it.

    Before 3.14, an exiting Python ends a daemon thread with `pthread_exit` when it next asks for
    the GIL. That unwinds its stack, which aborts the process if C++ code such as optree's is there.
    """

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
    library.malloc.restype = library.pthread_self.restype = ctypes.c_void_p
    return library
