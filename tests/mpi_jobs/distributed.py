"""Distributed functions, each beside a serial one of all the ranks' arrays, stacked."""

import numpy as np
from mpi4py import MPI
from ranks import AFTER, BEFORE, LAST, LEFT, RANK, RIGHT, SIZE

import ferrule
import ferrule.numpy as xp
from ferrule import jit, lax, mpi


def relay(x):
    """Each rank adds to what the one before it sends. The first only sends."""
    total = xp.sin(x) + (mpi.recv(np.zeros(x.shape), BEFORE) if RANK else 0)
    mpi.send(total, AFTER)
    return total


def to_first(x):
    """Rank 0 takes messages in whatever order they come, and weights each by its sender."""
    if RANK:
        mpi.send(xp.append(x.ravel(), RANK), 0, tag=RANK)
    arrived = [mpi.recv(np.zeros(x.size + 1)) for _ in range(0 if RANK else LAST)]
    mpi.barrier()  # or a wildcard could take a message of the next call
    return x + sum(y[:-1].reshape(x.shape) ** 2 * y[-1] for y in arrived)


def uneven_swap(x):
    """A `sendrecv` whose peer receives and then sends."""
    if SIZE == 1 or RANK > 1:
        return x
    if RANK == 0:
        return mpi.sendrecv(x, x, 1, 1)
    arrived = mpi.recv(x, 0)
    mpi.send(arrived * x, 0)
    return arrived


def shift(x):
    return mpi.sendrecv(x, x, LEFT, RIGHT)


def after_barrier(x):
    mpi.barrier()
    return x


def where_rank(rank, chosen, otherwise):
    return [chosen if r == rank else otherwise[r] for r in range(SIZE)]


@ferrule.custom_jvp
def ruled_shift(x):
    return shift(x)


ruled_shift.defjvp(
    lambda xs, ts: (ruled_shift(*xs), mpi.sendrecv(*ts, *xs, LEFT, RIGHT, recvtag=0))
)


@ferrule.custom_vjp
def ruled_sum(x):
    return mpi.allreduce(x, MPI.SUM)


ruled_sum.defvjp(lambda x: (ruled_sum(x), None), lambda _, g: (mpi.allreduce(g, MPI.SUM),))

# A name, the function on one rank, and the list of all their results. `x` has shape (SIZE, 2).
OPERATIONS = {
    "bcast": (lambda x: mpi.bcast(x, LAST), lambda X: [X[LAST]] * SIZE),
    "gather": (lambda x: mpi.gather(x, LAST), lambda X: where_rank(LAST, X, X)),
    "scatter": (lambda x: mpi.scatter(x if RANK == LAST else x[0], LAST), lambda X: list(X[LAST])),
    "allgather": (mpi.allgather, lambda X: [X] * SIZE),
    "alltoall": (mpi.alltoall, lambda X: list(X.swapaxes(0, 1))),
    "barrier": (after_barrier, list),
    "ring": (shift, lambda X: list(xp.roll(X, 1, 0))),
    "open ends": (
        lambda x: mpi.sendrecv(x, x, BEFORE, AFTER, sendtag=5, recvtag=5),
        lambda X: [0 * X[0], *X[:-1]],
    ),
    "relay": (relay, lambda X: list(xp.cumsum(xp.sin(X), 0))),
    "wildcards": (
        to_first,
        lambda X: where_rank(0, X[0] + sum(r * X[r] ** 2 for r in range(SIZE)), X),
    ),
    "uneven swap": (uneven_swap, lambda X: [X[0] * X[1], X[0], *X[2:]] if LAST else [X[0]]),
}
for name, local in {"SUM": xp.sum, "PROD": xp.prod, "MAX": xp.max, "MIN": xp.min}.items():
    op = getattr(MPI, name)
    OPERATIONS |= {
        f"allreduce {name}": (
            lambda x, op=op: mpi.allreduce(x, op),
            lambda X, local=local: [local(X, 0)] * SIZE,
        ),
        f"reduce {name}": (
            lambda x, op=op: mpi.reduce(x, op, LAST),
            lambda X, local=local: where_rank(LAST, local(X, 0), X),
        ),
        f"scan {name}": (
            lambda x, op=op: mpi.scan(x, op),
            lambda X, local=local: [local(X[: r + 1], 0) for r in range(SIZE)],
        ),
    }


def constant_on_first(f):
    return lambda x: f(x if RANK else np.ones(x.shape))


def ignored_on_first(f):
    return lambda x: (f(x), x)[RANK == 0]


def twice(f):
    return lambda x: lax.fori_loop(0, 2, lambda _, y: f(xp.sin(y)), x)


def rolled(X):
    return xp.roll(X, 1, 0)


def summed(X):
    return xp.broadcast_to(X.sum(0), X.shape)


PROGRAMS = {}
for name, (f, serial) in {
    "shift": (shift, rolled),
    "sum": (lambda x: mpi.allreduce(x, MPI.SUM), summed),
    "jit": (jit(shift), rolled),
    "checkpoint": (ferrule.checkpoint(shift), rolled),
    "loop": (twice(shift), lambda X: rolled(xp.sin(rolled(xp.sin(X))))),
    "cond": (lambda x: lax.cond(xp.sum(x) < 1e9, shift, xp.sin, x), rolled),
    "custom_jvp": (ruled_shift, rolled),
    "custom_vjp": (ruled_sum, summed),
}.items():
    PROGRAMS |= {
        f"{name} of a constant": (
            constant_on_first(f),
            lambda X, serial=serial: list(serial(xp.asarray(X).at[0].set(1.0))),
        ),
        f"{name} ignored": (
            ignored_on_first(f),
            lambda X, serial=serial: where_rank(0, X[0], serial(X)),
        ),
    }


def loss_of(y, rank):
    return xp.sum(xp.sin(y + rank))
