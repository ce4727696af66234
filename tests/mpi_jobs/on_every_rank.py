"""Checks that every rank runs together: `mpiexec -n 3 python on_every_rank.py [name ...]`.

Each distributed function is compared with a serial one of all the ranks' arrays, stacked. A launch
is slow, so all share one. A failure ends the job with its traceback.
"""

import os
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from threadpoolctl import threadpool_info

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jit, jvp, lax, mpi, vjp, vmap
from ferrule.backends.cpu.native.pool import thread_count
from ferrule.core.verify import verify

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST, LEFT, RIGHT = SIZE - 1, (RANK - 1) % SIZE, (RANK + 1) % SIZE
BEFORE, AFTER = (RANK - 1 if RANK else MPI.PROC_NULL), (RIGHT or MPI.PROC_NULL)
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def eager(f):
    return f


def mixed(f):
    """Compiled on some ranks only."""
    return jit(f) if RANK % 2 else f


def close(got, expected, what=""):
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape, (what, got.shape, expected.shape)
    np.testing.assert_allclose(got, expected, 1e-10, 1e-10, equal_nan=False, err_msg=str(what))


def sample(seed, *shape):
    """The same on every rank, with a row for each."""
    return np.random.default_rng(seed).normal(size=(SIZE, *shape))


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
        y, slope, share, pushed = first
        values, slopes = jvp(lambda X, serial=serial: serial(X), (X,), (V,))
        close(y, values[RANK], name)
        close(slope, slopes[RANK], name)
        close(pushed, slopes[RANK], name)
        sides = np.vdot(np.cos(y), slope), np.vdot(share, V[RANK])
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
        slope = run(grad(lambda x: mpi.allreduce(x, MPI.PROD)))(2.0 * RANK)
        close(slope, 0.0 if RANK else SIZE * np.prod(2.0 * np.arange(1, SIZE)))
        close(run(grad(lambda x: mpi.allreduce(x, MPI.MAX)))(1.0), 1.0)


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
    (slope,) = pull(1.0)
    if RANK == 2:
        WORLD.send(None, 1)
    close(slope, [10.0, 6.0, 0.0][RANK])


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


@check
def gradients_through_while_loops():
    """Odd ranks use a scan, so the messages must be the same ones, in the same order."""

    def step(y):
        return xp.sin(shift(y)) * mpi.allreduce(y, MPI.SUM) + relay(y)

    def scanned(x, checkpoint=False):
        return lax.fori_loop(0, 3, lambda i, y: step(y), x, checkpoint=checkpoint).sum()

    def looped(x):
        def going(carry):
            return mpi.allreduce(carry[0], MPI.MAX) < 3

        if RANK % 2:
            result = lax.scan(lambda y, i: ((going((i,)), step(y))[1], None), x, xp.arange(3))[0]
            going((3,))
            return result.sum()
        return lax.while_loop(going, lambda c: (c[0] + 1, step(c[1])), (0, x))[1].sum()

    def curvature(f):
        return grad(lambda x: (grad(f)(x) ** 2).sum())

    x = sample(7, 2)[RANK]
    expected = grad(scanned)(x)
    close(grad(looped)(x), expected)
    close(jit(grad(looped))(x), expected)
    close(grad(scanned)(x, True), expected)
    close(curvature(looped)(x), curvature(scanned)(x))
    close(ferrule.hessian(looped)(x), ferrule.hessian(scanned)(x))


@check
def loops_and_lanes():
    def halve(x):
        return lax.while_loop(lambda y: mpi.allreduce(y, MPI.MAX) > 1, lambda y: shift(y) / 2, x)

    def some(x, on):
        return lax.cond(on, lambda y: shift(y) ** 2, xp.sin, x)

    starts, on, X = np.array([0.5, 2.0, 8.0]), np.array([True, False, True]), sample(6, 3)
    for run in (eager, jit):
        close(run(vmap(halve))(starts), [0.5, 1.0, 1.0])
        close(run(lambda x: jvp(halve, (x,), (1.0,)))(8.0), [1.0, 0.125])
        slopes = run(vmap(grad(some)))(X[RANK], on)
        close(slopes, np.where(on, 2 * X[RANK], np.cos(X[RANK])))
        run(vmap(lambda on: lax.cond(on, lambda: mpi.send(1.0, RIGHT), lambda: None)))(on & False)
        close(run(grad(lambda x: vmap(some)(x, on).sum()))(X[RANK]), slopes)
        close(run(vmap(vmap(some), (0, None)))(X, on), np.where(on, X**2, np.sin(X)))
        if SIZE > 1:
            with pytest.raises(ValueError, match=r"on_every_rank.py:\d+: under vmap"):
                run(vmap(some))(X[RANK], np.arange(3) == RANK)
            with pytest.raises(ValueError, match="under vmap"):
                run(vmap(lambda on: lax.cond(on, ruled_sum, xp.sin, 1.0)))(np.arange(3) == RANK)
    WORLD.Barrier()
    assert not WORLD.Iprobe()
    WORLD.Barrier()


@check
def dtypes_and_layouts():
    codes = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", ">f8", "c8", "c16"]
    X = np.arange(SIZE * 6).reshape(SIZE, 2, 3) % 5
    arrays = [X[RANK].astype(code).T for code in codes] + [np.empty((0, 2))]

    def f(arrays):
        ops = [MPI.LOR if x.dtype == bool else MPI.SUM for x in arrays]
        return [(shift(x), mpi.allreduce(x, op)) for x, op in zip(arrays, ops, strict=True)]

    for run in (eager, jit):
        *results, empty = run(f)(arrays)
        assert empty[0].shape == empty[1].shape == (0, 2)
        for code, (moved, total) in zip(codes, results, strict=True):
            assert moved.dtype == total.dtype == np.dtype(code).newbyteorder("=")
            close(moved, X[LEFT].T.astype(code))
            close(total, X.sum(0).T.astype(code))
    close(mpi.allreduce([1, 2], MPI.SUM), [SIZE, 2 * SIZE])
    close(mpi.sendrecv(2.0, ferrule.ShapeDtypeStruct((), float), LEFT, RIGHT), 2.0)
    close(jit(grad(lambda z: abs(shift(z)) ** 2))(1 + 2j), 2 - 4j)
    any_size = jit(lambda x: mpi.allgather(shift(x)), shapes=("n",))
    for n in (3, 5):
        close(any_size(np.full(n, RANK)), np.tile(np.roll(np.arange(SIZE), 1)[:, None], n))


@check
def other_communicators_and_operators():
    comm = WORLD.Split(RANK % 2, -RANK)
    total = jit(lambda x: mpi.scan(x, MPI.SUM, comm=comm))
    close(total(1.0), comm.rank + 1.0)
    close(grad(total)(1.0), float(comm.size - comm.rank))
    if SIZE > 1:
        bridge = comm.Create_intercomm(0, WORLD, 1 if RANK % 2 == 0 else LAST - LAST % 2)
        if comm.rank == 0:
            close(
                grad(lambda x: mpi.sendrecv(x, x, 0, 0, comm=bridge) ** 2)(1.0 + RANK),
                2.0 + 2 * RANK,
            )
        with pytest.raises(ValueError, match="intercommunicator"):
            mpi.allreduce(1.0, MPI.SUM, comm=bridge)
    comm.Free()
    with pytest.raises(MPI.Exception, match=r"on_every_rank.py:\d+: MPI failed in scan"):
        total(1.0)

    def hypot(a, b, datatype):
        np.hypot(np.frombuffer(a), np.frombuffer(b), out=np.frombuffer(b))

    op = MPI.Op.Create(hypot, commute=True)
    close(jit(lambda x: mpi.allreduce(x, op))(1.0), np.sqrt(SIZE))
    close(grad(lambda x: x * mpi.allreduce(lax.stop_gradient(x), op))(1.0), np.sqrt(SIZE))
    with pytest.raises(NotImplementedError, match="derivative only for"):
        grad(lambda x: mpi.allreduce(x, op))(1.0)


@check
def the_example_matches_its_serial_model():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "wave_tomography.py"))
    cells, steps = 20, 50  # the bands of three ranks differ in height
    rows = example["own_rows"](cells, WORLD)
    speed = 1 + 0.05 * sample(7, cells, cells)[0]
    expected = jit(grad(example["serial_problem"](cells, steps)))(speed)
    assert np.abs(expected[rows]).max() > 1e-3
    got = jit(grad(example["distributed_problem"](WORLD, cells, steps)))(speed[rows])
    np.testing.assert_allclose(got, expected[rows], 0, 1e-13 * np.abs(expected).max())
    if SIZE < 3:  # thousands of messages take long where ranks outnumber cores
        _, history = example["recover"](WORLD, cells, steps, iterations=12)
        assert history[-1] < history[0] / 3


@check
def the_manual():
    page, namespace = Path(__file__).parents[2] / "docs" / "mpi.md", {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, str(page), "exec"), namespace)


@check
def cores_are_shared():
    if SIZE > 1:
        assert SIZE * thread_count() <= max(os.cpu_count(), SIZE)
        import scipy.linalg  # noqa: F401  (it brings a BLAS of its own)

        limits = [x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"]
        assert all(limit <= thread_count() for limit in limits)


def transposed(f):
    return lambda x: ferrule.linear_transpose(f, x)(x)


def with_tangent_by(reduction):
    f = ferrule.custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: (primals[0], reduction(tangents[0], MPI.MAX)))
    return grad(lambda x: f(x).sum())


MISTAKES = [
    (transposed(lambda x: mpi.allreduce(x, MPI.MAX)), TypeError, "MPI.SUM is linear"),
    (transposed(lambda x: shift(x) * x), TypeError, "linear"),
    (with_tangent_by(mpi.allreduce), TypeError, "MPI.SUM is linear"),
    (with_tangent_by(mpi.scan), TypeError, "MPI.SUM is linear"),
    (lambda x: jit(mpi.send)(x, 0), TypeError, "dest of send must be known"),
    (lambda x: mpi.bcast(x, SIZE), ValueError, "root=. of bcast is out of range"),
    (lambda x: mpi.gather(x, -1), ValueError, "out of range"),
    (lambda x: mpi.reduce(x, MPI.SUM, 0.0), TypeError, "must be an integer"),
    (lambda x: mpi.send(x, SIZE), ValueError, "dest=. of send is out of range"),
    (lambda x: mpi.send(x, MPI.ANY_SOURCE), ValueError, "out of range"),
    (lambda x: mpi.send(x, 0, tag=MPI.ANY_TAG), ValueError, "tag=-1"),
    (lambda x: mpi.send(x, 0, tag=2**40), ValueError, "out of range"),
    (lambda x: mpi.recv(x, -7), ValueError, "source=-7"),
    (lambda x: mpi.recv(x, 0, status=[]), TypeError, "MPI.Status"),
    (lambda x: mpi.sendrecv(x, x, 0, SIZE), ValueError, "out of range"),
    (lambda x: mpi.allgather(x.astype("f2")), TypeError, "float16"),
    (lambda x: mpi.alltoall(x), ValueError, "leading axis"),
    (lambda x: mpi.scatter(x[0], RANK), ValueError, "leading axis"),
    (lambda x: mpi.allreduce(x, "sum"), TypeError, "such as MPI.SUM"),
    (lambda x: mpi.allreduce(x, MPI.BXOR), TypeError, "float64 with MPI.BXOR"),
    (lambda x: mpi.allreduce(1j * x, MPI.MAX), TypeError, "complex128 with MPI.MAX"),
    (lambda x: mpi.scan(x, MPI.MAXLOC), TypeError, "MAXLOC"),
    (lambda x: mpi.barrier(comm=0), TypeError, "communicator"),
    (lambda x: mpi.barrier(comm=MPI.COMM_NULL), ValueError, "COMM_NULL"),
    (lambda x: mpi.sendrecv(x, x[:3], LEFT, RIGHT), ValueError, "size is larger"),
    (lambda x: mpi.sendrecv(x[:3], x, LEFT, RIGHT), ValueError, "size is smaller"),
    (lambda x: mpi.sendrecv(x.astype("f4"), x, LEFT, RIGHT), ValueError, "size is smaller"),
    (lambda x: mpi.sendrecv(xp.tile(x, 9999), x, LEFT, RIGHT), ValueError, "size is larger"),
]
if SIZE > 1:
    MISTAKES += [
        (function, ValueError, "differs between ranks")
        for function in (
            lambda x: mpi.bcast(x[: RANK + 1], 0),
            lambda x: mpi.scatter(x if RANK else x[:SIZE], 0),
            lambda x: mpi.gather(x[RANK:], 0),
            lambda x: mpi.reduce(x[RANK:], MPI.SUM, 0),
            lambda x: mpi.scan(x[:RANK], MPI.SUM),
            lambda x: mpi.allgather(x[RANK:]),
            lambda x: mpi.alltoall(xp.tile(x[RANK:], (SIZE, 1))),
            lambda x: mpi.bcast(x, RANK),
            lambda x: mpi.allgather(x.astype("i8" if RANK else "f8")),
            lambda x: mpi.scan(x, MPI.MAX if RANK else MPI.SUM),
            lambda x: mpi.gather(x, 0) if RANK else mpi.bcast(x, 0),
        )
    ]


@check
def mistakes():
    for run in (eager, jit):
        for function, kind, text in MISTAKES:
            with pytest.raises(kind, match=rf"on_every_rank.py:\d+: .*{text}"):
                run(function)(np.ones(7))
    WORLD.Barrier()
    assert not WORLD.Iprobe()


if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKS:
        CHECKS[name]()
        WORLD.Barrier()
        if RANK == 0:
            print("passed", name, flush=True)
