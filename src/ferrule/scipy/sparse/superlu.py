"""SciPy's SuperLU factors, in a form that any thread may make, use and drop.

SciPy records SuperLU's memory thread by thread. Factors that another thread drops are never freed,
and any that outlive their own thread's state make Python fail as it exits. So the main thread
makes and frees its own, and one keeper thread does both for all the others, XLA's among them.
"""

from __future__ import annotations

import atexit
import functools
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np

from ferrule.system.loading import after_fork

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix
    from scipy.sparse.linalg import SuperLU


class HostLU:
    """SciPy's `splu(matrix, **options)`, for a primitive whose `impl` keeps a factorisation.

    Unlike SciPy's own object, it may be made and dropped on any thread. It is not traced.
    """

    def __init__(self, matrix: sparray | spmatrix, **options: object) -> None:
        from scipy.sparse import linalg

        self._home = _main if _is_main_thread() else _keeper()
        self._key = object()
        weakref.finalize(self, self._home.drop, self._key).atexit = False
        self._home.make(self._key, lambda: linalg.splu(matrix, **options))

    @property
    def nnz(self) -> int:
        """The number of entries in the factors."""
        return self._home.factors[self._key].nnz

    def solve(self, rhs: np.ndarray, trans: str = "N") -> np.ndarray:
        """A solve with the matrix; if `trans` is "T" or "H", with its transpose or adjoint."""
        return self._home.factors[self._key].solve(rhs, trans)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class _Main:
    """The main thread's factors. What others drop waits for its next visit."""

    def __init__(self) -> None:
        self.factors: dict[object, SuperLU] = {}
        self._dropped: list[SuperLU | None] = []

    def make(self, key: object, factorise: Callable[[], SuperLU]) -> None:
        self._dropped.clear()
        self.factors[key] = factorise()

    def drop(self, key: object) -> None:
        self._dropped.append(self.factors.pop(key, None))
        if _is_main_thread():
            self._dropped.clear()


class _Keeper:
    """A thread that holds factors, and frees them all before it ends."""

    def __init__(self) -> None:
        self.factors: dict[object, SuperLU] = {}
        # Of the queues, only this one is safe to use from a finalizer.
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="ferrule-superlu", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def make(self, key: object, factorise: Callable[[], SuperLU]) -> None:
        if not self._thread.is_alive():
            raise RuntimeError("Python is exiting, so only its main thread can still factorise.")
        done: Future[None] = Future()

        def job() -> None:
            try:
                self.factors[key] = factorise()
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self._jobs.put(job)
        done.result()

    def drop(self, key: object) -> None:
        self._jobs.put(lambda: self.factors.pop(key, None))

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
        self.factors.clear()

    def _stop(self) -> None:
        self._jobs.put(None)
        self._thread.join()


_main = _Main()
_keeper = functools.cache(_Keeper)  # two threads may each start one, which does no harm
after_fork(_keeper.cache_clear)
