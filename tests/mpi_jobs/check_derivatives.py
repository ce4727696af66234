"""Values, derivatives and batches of each distributed function, against its serial twin."""

import numpy as np
from distributed import OPERATIONS, PROGRAMS, loss_of, shift
from mpi4py import MPI
from ranks import AFTER, BEFORE, LEFT, RANK, RIGHT, SIZE, WORLD, check, close, eager, mixed, sample

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jit, jvp, lax, mpi, vjp, vmap


def compare(table, run):
    """Values, both modes, the adjoint identity, second order and batches, in few compilations."""
    X, V, B = sample(0, SIZE, 2), sample(1, SIZE, 2), sample(2, 3, SIZE, 2)

    def each(measure, x, v):
        return run(lambda x, v: [measure(f, x, v) for f, _ in table.values()])(x, v)

    def first_order(f, x, v):
        y, pull = vjp(f, x)
        return y, jvp(f, (x,), (v,))[1], pull(xp.cos(y))[0], ferrule.linearize(f, x)[1](v)

    def second_order(f, x, v):
        gradient = grad(lambda x: loss_of(f(x), RANK))
        reverse = grad(lambda x: xp.vdot(gradient(x), v))(x)
        over_forward = grad(lambda x: jvp(lambda x: loss_of(f(x), RANK), (x,), (v,))[1])(x)
        return gradient(x), jvp(gradient, (x,), (v,))[1], reverse, over_forward

    def batches(f, b, v):
        return vmap(f, 1)(b.swapaxes(0, 1)), grad(lambda b: loss_of(vmap(f)(b), RANK))(b)

    firsts, seconds = (each(measure, X[RANK], V[RANK]) for measure in (first_order, second_order))
    for (name, (_, serial)), first, second in zip(table.items(), firsts, seconds, strict=True):
        y, tangent, cotangent, pushed = first
        values, tangents = jvp(lambda X, serial=serial: serial(X), (X,), (V,))
        close(y, values[RANK], name)
        close(tangent, tangents[RANK], name)
        close(pushed, tangents[RANK], name)
        sides = np.vdot(np.cos(y), tangent), np.vdot(cotangent, V[RANK])
        close(*WORLD.allreduce(np.array(sides, float)), name)
        total = grad(lambda X, serial=serial: sum(map(loss_of, serial(X), range(SIZE))))
        gradient, curvature = jvp(total, (X,), (V,))
        for got, expected in zip(second, (gradient, *[curvature] * 3), strict=True):
            close(got, expected[RANK], name)
    for (name, (_, serial)), got in zip(table.items(), each(batches, B[RANK], 0), strict=True):
        mapped = vmap(serial, 1)
        close(got[0], mapped(B)[RANK], name)
        total = grad(lambda B, mapped=mapped: sum(map(loss_of, mapped(B), range(SIZE))))
        close(got[1], total(B)[RANK], name)


@check
def operations_eager():
    compare(OPERATIONS, eager)


@check
def operations_compiled():
    compare(OPERATIONS, jit)


@check
def ranks_that_differ():
    compare(PROGRAMS, mixed)


@check
def jacobians():
    """A column moves that element on every rank at once, and a row sums it over the ranks."""
    X = sample(3, SIZE, 2)
    for name in ("shift of a constant", "sum ignored", "loop of a constant", "jit ignored"):
        f, serial = PROGRAMS[name]
        whole = ferrule.jacfwd(lambda X, serial=serial: xp.stack(serial(X)))(X)
        close(mixed(ferrule.jacfwd(f))(X[RANK]), whole[RANK].sum(2), name)
        close(ferrule.jacrev(f)(X[RANK]), whole[:, :, :, RANK].sum(0), name)
        whole = ferrule.hessian(lambda X, g=serial: sum(map(loss_of, g(X), range(SIZE))))(X)
        got = ferrule.hessian(lambda x, f=f: loss_of(f(x), RANK))(X[RANK])
        close(got, whole[RANK].sum(2), name)


@check
def linear_transposes():
    def passed_on(x):
        mpi.send(x, AFTER)
        return mpi.recv(np.zeros(x.shape), BEFORE)

    x, y = sample(8, SIZE, 2)[RANK], sample(9, SIZE, 2)[RANK]
    for f in (
        lambda x: shift(x) + mpi.bcast(x, 0),
        lambda x: shift(y) * mpi.scan(x, MPI.SUM),
        lambda x: mpi.sendrecv(x, x, MPI.ANY_SOURCE, RIGHT),
        lambda x: mpi.sendrecv(0 * y if RANK else x, x, LEFT, RIGHT),
        lambda x: lax.fori_loop(0, 2, lambda _, z: z + shift(z), x),
        passed_on,
    ):
        (pulled,) = mixed(ferrule.linear_transpose(f, x))(y)
        close(WORLD.allreduce(np.vdot(pulled, x)), WORLD.allreduce(np.vdot(y, f(x))))


@check
def two_sums():
    def f(x):
        return xp.sum(mpi.allreduce(x**2, MPI.SUM) + mpi.allreduce(abs(x), MPI.SUM))

    x = sample(4, 5)[RANK]
    for run in (eager, jit):
        close(run(grad(f))(x), SIZE * (2 * x + np.sign(x)))


@check
def zeros_and_ties():
    for run in (eager, jit):
        derivative = run(grad(lambda x: mpi.allreduce(x, MPI.PROD)))(2.0 * RANK)
        close(derivative, 0.0 if RANK else SIZE * np.prod(2.0 * np.arange(1, SIZE)))
        close(run(grad(lambda x: mpi.allreduce(x, MPI.MAX)))(1.0), 1.0)
