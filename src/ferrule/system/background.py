"""Work that other threads may do while the one that needs it is busy with something else.

It is meant for long calls that release Python's lock. The threads end when nothing is waiting.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from ferrule.system.loading import before_fork, fork_lock
from ferrule.system.threads import thread_count

T = TypeVar("T", covariant=True)

_MOST_THREADS = 8
_STACK_BYTES = 16 * 2**20

_waiting: deque[Job[object]] = deque()
_unfinished: set[Job[object]] = set()
_workers: list[threading.Thread] = []


def team_size() -> int:
    """How many jobs can run at once, the caller's included."""
    return min(thread_count(), _MOST_THREADS)


class Job(Generic[T]):
    """`work` runs once, on any thread, and must not take `fork_lock`."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work: Callable[[], T] | None = work
        self._result: T | None = None
        self._lock = threading.RLock()

    def start(self) -> None:
        with fork_lock:
            _unfinished.add(self)
            _waiting.append(self)
            _workers[:] = filter(threading.Thread.is_alive, _workers)
            # Once the main thread has ended, Python may be past its wait for other threads.
            if len(_workers) + 1 < team_size() and threading.main_thread().is_alive():
                _start_worker()

    def result(self) -> T | None:
        """None if the work was interrupted. While another thread has it, this does other jobs."""
        with fork_lock:
            while self in _unfinished and self._work is None and _run_next():
                pass
            self._run()
        return self._result

    def _run(self) -> None:
        if self._work is None and self not in _unfinished:
            return
        with self._lock:
            try:
                work, self._work = self._work, None
                with contextlib.suppress(ValueError):
                    _waiting.remove(self)
                if work is not None:
                    self._result = work()
            finally:
                _unfinished.discard(self)


def _run_next() -> bool:
    try:
        job = _waiting.popleft()
    except IndexError:
        return False
    job._run()
    return True


def _work() -> None:
    while _run_next():
        pass


def _start_worker() -> None:
    """Python waits for it before exiting. If it cannot start, callers do the work."""
    worker = threading.Thread(target=_work, name="ferrule", daemon=False)
    usual = threading.stack_size(_STACK_BYTES)
    try:
        with contextlib.suppress(RuntimeError):
            worker.start()
            _workers.append(worker)
    finally:
        threading.stack_size(usual)


def _finish_all() -> None:
    for job in list(_unfinished):
        job.result()
    for worker in _workers:
        worker.join()


before_fork.append(_finish_all)
