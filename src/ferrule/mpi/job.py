"""Being one process of several: failing together, and leaving cores for the others."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from types import TracebackType

from ferrule.extend.native import ranks_on_this_machine, thread_count
from ferrule.mpi.library import MPI

_BLAS_SETTINGS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

# A launcher that is told to abort may drop output that it has not yet forwarded.
_SECONDS_TO_FORWARD = 0.3


def join_job() -> None:
    _abort_on_uncaught_exceptions()
    if ranks_on_this_machine() > 1:
        _limit_blas(thread_count())


def _abort_on_uncaught_exceptions() -> None:
    """Otherwise the failed rank waits in `MPI_Finalize` for ranks that are waiting for it."""
    report = sys.excepthook

    def report_and_abort(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            report(kind, error, traceback)
        finally:
            if MPI.Is_initialized() and not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1:
                with contextlib.suppress(OSError, ValueError):
                    rank = MPI.COMM_WORLD.rank
                    print(f"Rank {rank} raised this, so the job ends.", file=sys.stderr, flush=True)
                    sys.stdout.flush()
                time.sleep(_SECONDS_TO_FORWARD)
                MPI.COMM_WORLD.Abort(1)

    sys.excepthook = report_and_abort


def _limit_blas(threads: int) -> None:
    """Limit the libraries that are loaded and those that will be, unless the user has chosen."""
    if any(name in os.environ for name in (*_BLAS_SETTINGS, "OMP_NUM_THREADS")):
        return
    os.environ.update(dict.fromkeys(_BLAS_SETTINGS, str(threads)))
    with contextlib.suppress(ImportError):  # it comes with the extra, but not with mpi4py alone
        from threadpoolctl import threadpool_limits

        threadpool_limits(threads, user_api="blas")
