"""Which message meets which: pipelines, wildcards and statuses."""

import numpy as np
from distributed import uneven_swap
from mpi4py import MPI
from ranks import LAST, LEFT, RANK, RIGHT, SIZE, WORLD, check, close, eager, sample

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jit, jvp, lax, mpi, vjp, vmap
from ferrule.core.verify import verify


@check
def pipeline():
    """Rank 0 only sends and rank 1 only receives, with messages too large to be buffered."""
    if SIZE == 1 or RANK > 1:
        return
    x = np.linspace(0, 1, 50_000)

    def stage(x):
        if RANK == 1:
            return xp.sum(mpi.recv(np.empty(x.shape), 0) ** 2)
        mpi.send(3 * x, 1)
        return 0.0

    for run in (eager, jit):
        close(run(grad(stage))(x), 0 * x if RANK else 18 * x)
    # The receiving rank need have no parameters at all.
    close(vjp(lambda: stage(x))[1](1.0) if RANK else grad(stage)(x), () if RANK else 18 * x)
    close(jvp(uneven_swap, (x,), (x,))[1], x if RANK else 2 * x**2)


@check
def wildcards_in_a_compiled_loop():
    """Rank 0 folds in messages as they come, so each cotangent must find its own way back."""

    def f(x):
        if RANK:
            lax.fori_loop(0, 2, lambda i, _: mpi.send(x * (i + 1), 0, tag=RANK), None)
            return 0.0
        return lax.fori_loop(0, 2 * LAST, lambda _, total: total + mpi.recv(0.0) ** 3, 0.0)

    x = 1.0 + RANK
    for derivative, expected in [(grad(f), 27 * x**2), (grad(grad(f)), 54 * x)]:
        verify(ferrule.make_program(derivative)(x))
        close(jit(derivative)(x), expected * (RANK > 0))
        WORLD.Barrier()
        with ferrule.disable_jit():
            close(derivative(x), expected * (RANK > 0))
        WORLD.Barrier()


@check
def a_wildcard_never_takes_a_cotangent():
    """Rank 2 is already in its backward pass while rank 0 waits for anyone."""
    if SIZE < 3:
        return

    def f(x):
        if RANK == 0:
            mpi.send(x, 2)
            return mpi.recv(x) ** 2
        if RANK == 2:
            return 10 * mpi.recv(x, 0)
        WORLD.recv(source=2)
        mpi.send(x, 0)
        return 0.0

    _, pull = vjp(f, 3.0)
    (derivative,) = pull(1.0)
    if RANK == 2:
        WORLD.send(None, 1)
    close(derivative, [10.0, 6.0, 0.0][RANK])


@check
def statuses_and_one_message_a_batch():
    status, x = MPI.Status(), sample(5, 4, 3)

    def f(x):
        return mpi.sendrecv(x, x, MPI.ANY_SOURCE, RIGHT, sendtag=7 + RANK, status=status)

    for g, count in [(f, 12), (jit(f), 12), (vmap(f), 12), (lambda x: jvp(f, (x,), (x,))[0], 12)]:
        status.tag = 0
        close(g(x[RANK]), x[LEFT])
        assert (status.source, status.tag, status.Get_count(MPI.DOUBLE)) == (LEFT, 7 + LEFT, count)
    close(mpi.recv(np.ones(2), MPI.PROC_NULL, status=status), np.zeros(2))
    assert status.source == MPI.PROC_NULL

    arrived = np.empty((4, 3))
    request = WORLD.Irecv(arrived, LEFT)
    vmap(lambda _: mpi.send(x[RANK, 0], RIGHT))(np.arange(4))
    request.Wait()
    close(arrived, np.broadcast_to(x[LEFT, 0], (4, 3)))
