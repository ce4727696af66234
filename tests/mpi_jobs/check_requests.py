"""Messages that overlap with work: their derivatives, their order, and misuse."""

import gc
import os
import re
import signal

import numpy as np
import pytest
from check_derivatives import compare
from distributed import constant_on_first, ignored_on_first, loss_of, rolled, summed, twice
from mpi4py import MPI
from ranks import (
    AFTER,
    BEFORE,
    LEFT,
    RANK,
    RIGHT,
    SIZE,
    WORLD,
    check,
    close,
    eager,
    mixed,
    sample,
    slow_check,
)

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jit, jvp, lax, mpi, vmap


def ring(x):
    arriving, leaving = mpi.irecv(x, LEFT), mpi.isend(x, RIGHT)
    work = xp.sin(x)
    assert mpi.wait(leaving) is None
    return work * mpi.wait(arriving)


def shift(x, source=LEFT, dest=RIGHT, **options):
    requests = mpi.irecv(x, source, **options), mpi.isend(x, dest, **options)
    arrived, _ = map(mpi.wait, requests)
    return arrived


def reduced(x, op=MPI.SUM):
    return mpi.wait(mpi.iallreduce(x, op))


def crossed(x):
    """Two messages with one tag, whose ends wait in opposite orders."""
    first, second = mpi.irecv(x, LEFT), mpi.irecv(x, LEFT)
    sends = mpi.isend(x, RIGHT), mpi.isend(x**2, RIGHT)
    squares, values, _, _ = map(mpi.wait, (second, first, *sends))
    return values + 3 * squares


def around_a_blocking_one(x):
    arriving, leaving = mpi.irecv(x, LEFT), mpi.isend(x, RIGHT)
    squares = mpi.sendrecv(x**2, x, LEFT, RIGHT)
    mpi.wait(leaving)
    return mpi.wait(arriving) + 3 * squares


def crossed_sums(x):
    requests = [mpi.iallreduce(x, MPI.SUM), mpi.iallreduce(x**2, MPI.SUM)]
    order = 1 if RANK % 2 else -1
    values, squares = [*map(mpi.wait, requests[::order])][::order]
    return values + 3 * squares


def meets_blocking(x):
    return shift(x) if RANK % 2 else mpi.sendrecv(x, x, LEFT, RIGHT)


def around_a_loop(x):
    request = mpi.iallreduce(x, MPI.SUM)
    return twice(shift)(x) * mpi.wait(request)


@ferrule.custom_jvp
def ruled(x):
    return shift(x)


ruled.defjvp(lambda xs, ts: (ruled(*xs), shift(*ts, tag=0)))


def with_squares(f):
    return lambda X: list(f(X + 3 * X**2))


REQUESTS = {
    "ring": (ring, lambda X: list(xp.sin(X) * rolled(X))),
    "open ends": (lambda x: shift(x, BEFORE, AFTER, tag=5), lambda X: [0 * X[0], *X[:-1]]),
    "crossed": (crossed, with_squares(rolled)),
    "around a blocking one": (around_a_blocking_one, with_squares(rolled)),
    "crossed sums": (crossed_sums, with_squares(summed)),
    "meets blocking": (meets_blocking, lambda X: list(rolled(X))),
    "MAX": (lambda x: reduced(x, MPI.MAX), lambda X: [xp.max(X, 0)] * SIZE),
    "PROD": (lambda x: reduced(x, MPI.PROD), lambda X: [xp.prod(X, 0)] * SIZE),
}
IN_PROGRAMS = {
    "around a loop": (around_a_loop, lambda X: list(rolled(xp.sin(rolled(xp.sin(X)))) * summed(X))),
    "of a constant": (
        constant_on_first(lambda x: jit(shift)(x) * reduced(x, MPI.MIN)),
        lambda X: list(rolled(Y := xp.asarray(X).at[0].set(1.0)) * xp.min(Y, 0)),
    ),
    "ignored": (
        ignored_on_first(ferrule.checkpoint(lambda x: reduced(shift(x) ** 2))),
        lambda X: [X[0], *summed(X**2)[1:]],
    ),
    "custom_jvp": (ruled, lambda X: list(rolled(X))),
}


@check
def requests():
    compare(REQUESTS, eager)
    compare({"ring": REQUESTS["ring"]}, mixed)


@slow_check
def requests_in_programs():
    compare(IN_PROGRAMS, mixed)


@slow_check
def requests_under_other_transformations():
    X, on = sample(6, 3), np.array([True, False, True])
    x, jacobian = X[RANK], np.diag(np.cos(X[RANK]) * X[LEFT] + np.sin(X[RANK]))
    close(mixed(ferrule.jacfwd(ring))(x), jacobian)
    close(ferrule.jacrev(ring)(x), np.diag(np.cos(x) * X[LEFT] + np.sin(X[RIGHT])))
    close(ferrule.linear_transpose(lambda x: shift(x) + reduced(x), x)(x)[0], X[RIGHT] + X.sum(0))

    def halve(x):
        return lax.while_loop(lambda y: reduced(y, MPI.MAX) > 1, lambda y: shift(y) / 2, x)

    def some(x, on):
        return lax.cond(on, lambda y: shift(y, comm=comm) ** 2, xp.sin, x)

    comm = WORLD.Dup()
    starts, slopes = np.array([0.5, 2.0, 8.0]), np.where(on, 2 * x, np.cos(x))
    close(mixed(vmap(grad(halve)))(starts), [1.0, 0.5, 0.125])
    close(mixed(vmap(grad(some)))(x, on), slopes)
    close(mixed(grad(lambda x: vmap(some)(x, on).sum()))(x), slopes)
    looped = lax.fori_loop
    expected = grad(lambda x: looped(0, 5, lambda _, y: ring(y), x).sum())(x)
    close(grad(lambda x: looped(0, 5, lambda _, y: ring(y), x, checkpoint=True).sum())(x), expected)
    if SIZE > 1:
        with pytest.raises(ValueError, match="under vmap"):
            vmap(some)(x, np.arange(3) == RANK)


@check
def what_requests_carry():
    """The large array cannot be buffered, and the program changes it while it is on its way."""
    status, large = MPI.Status(), np.arange(200_000.0)

    def step(_, x):
        leaving = mpi.isend(x, RIGHT, tag=3)
        x = x.at[-1].set(-1.0)
        arrived = mpi.wait(mpi.irecv(x, status=status, tag=3))
        mpi.wait(leaving)
        return x.at[0].add(arrived[-1])

    got = jit(lambda x: lax.fori_loop(0, 2, step, x))(large + RANK)
    close(got[0], RANK + large[-1] + LEFT - 1)
    assert (status.source, status.tag, status.Get_count(MPI.DOUBLE)) == (LEFT, 3, large.size)
    close(reduced(large), SIZE * large)
    close(grad(lambda x: shift(x, MPI.ANY_SOURCE, tag=4) * RANK)(1.0), 1.0 * RIGHT)
    for code in ("i1", "u2", "f4", "c16"):
        x = np.full(3, 100 + RANK).astype(code)
        close(shift(x), x - RANK + LEFT)
        close(reduced(x), np.full(3, (100 + np.arange(SIZE)).sum()).astype(code))
    assert shift(np.empty((0, 2))).shape == reduced(np.empty((0, 2))).shape == (0, 2)
    assert np.isnan(reduced(np.nan if RANK == 0 else 1.0, MPI.MAX))
    close(jit(lambda x: reduced(shift(x)), shapes=("n",))(np.ones(11)), np.full(11, SIZE * 1.0))

    def arrival(x):
        requests = mpi.irecv(x, LEFT, status=status), mpi.isend(x, RIGHT)
        arrived, _ = map(mpi.wait, requests)
        return arrived

    jvp(arrival, (np.ones(3),), (np.ones(3),))
    assert status.Get_count(MPI.DOUBLE) == 3


def stencil(x):
    arriving, leaving = mpi.irecv(x[0], LEFT), mpi.isend(x[-1], RIGHT)
    inside = 1.75 * (x[1:] - x[:-1])  # a factor that marks this work, and its transpose
    edge = x[:1] - mpi.wait(arriving)
    mpi.wait(leaving)
    return xp.sin(xp.concatenate([edge, inside]))


def stencil_steps(x):
    return lax.fori_loop(0, 3, lambda _, y: stencil(y), x).sum()


OVERLAPPED = [(stencil, 1), (grad(lambda x: stencil(x).sum()), 2), (grad(stencil_steps), 2)]


@check
def work_stays_between_start_and_wait():
    x = np.ones((600, 600))
    for function, passes in OVERLAPPED:
        events = " ".join(re.findall(r"MPI_Start|MPI_Wait|1\.75", jit(function).lower(x).as_text()))
        one_pass = r"MPI_Start MPI_Start (1\.75 )+MPI_Wait MPI_Wait ?"
        assert re.fullmatch(one_pass * passes, events), events


def receives_then_fails(x, index, comm):
    """A second try would hang, since the first one's receive takes its message."""
    arriving = mpi.irecv(x, LEFT, tag=1, comm=comm)
    leaving = mpi.isend(x + x[index], RIGHT, tag=1, comm=comm)
    mpi.wait(leaving)
    return mpi.wait(arriving).sum()


def sends_then_fails(x, index, comm):
    """A second try would get the first one's message."""
    leaving = mpi.isend(x, RIGHT, tag=1, comm=comm)
    arrived = mpi.recv(x, LEFT, tag=1, comm=comm) if index == 0 else x[index]
    mpi.wait(leaving)
    return arrived.sum()


def reduces_then_stops(x, index, comm):
    request = mpi.iallreduce(x, MPI.SUM, comm=comm)
    ferrule.io_callback(lambda i: os.kill(os.getpid(), signal.SIGINT) if i else None, None, index)
    return mpi.wait(request).sum()


def fails_going_back(x, index, comm):
    @ferrule.custom_vjp
    def same(y):
        return y

    same.defvjp(lambda y: (y, None), lambda _, g: (g + g[index],))
    request = mpi.iallreduce(x, MPI.SUM, comm=comm)
    return (same(x) * mpi.wait(request)).sum()


def require_no_second_try(function, run, kind=IndexError):
    comm, x = WORLD.Dup(), np.ones(3)
    attempt = run(lambda x, index: function(x, index, comm))
    attempt(x, 0)
    with pytest.raises(kind):
        attempt(x, 7)
    with pytest.raises(RuntimeError, match=r"requests.py:\d+: .*left open.*Dup"):
        attempt(x, 0)
    close(shift(x * RANK, tag=2, comm=comm), x * LEFT)


@check
def a_request_that_an_error_leaves_open_meets_no_later_message():
    require_no_second_try(receives_then_fails, jit)
    require_no_second_try(reduces_then_stops, jit, KeyboardInterrupt)
    require_no_second_try(sends_then_fails, grad)
    require_no_second_try(fails_going_back, grad)
    with pytest.warns(RuntimeWarning, match="never waited for"):
        require_no_second_try(receives_then_fails, eager)

    # One that its owner still holds can be waited for, and then its channel is free.
    arriving, leaving = mpi.irecv(1.0, LEFT), mpi.isend(1.0 * RANK, RIGHT)
    with pytest.raises(RuntimeError, match="never waited for"):
        jit(never_waits)(1.0)
    mpi.wait(leaving)
    close(mpi.wait(arriving) + shift(1.0 * RANK), 2.0 * LEFT)


@check
def sizes_of_reductions():
    for size in 255, 256, 257, 1280, 1281, 70_001:
        x = np.arange(size, dtype=np.int64)
        close(reduced(x + RANK, MPI.MAX), x + SIZE - 1)
        close(reduced(x * 1j), SIZE * x * 1j)
    for sizes in [(1, 2), (20, 21), (3, 5000), (0, 50), (100_000, 300_000)] * (SIZE > 1):
        comm = WORLD.Dup()
        with pytest.raises(ValueError, match="iallreduce differs between ranks"):
            mpi.wait(mpi.iallreduce(np.ones(sizes[RANK % 2]), MPI.SUM, comm=comm))
        with pytest.raises(RuntimeError, match="left open"):
            mpi.iallreduce(1.0, MPI.SUM, comm=comm)


def waits_twice(x):
    request = mpi.irecv(x, MPI.PROC_NULL)
    return mpi.wait(request) + mpi.wait(request)


def never_waits(x):
    mpi.isend(x, MPI.PROC_NULL)
    return x


def waits_in_a_loop(x):
    request = mpi.irecv(x, MPI.PROC_NULL)
    return lax.scan(lambda y, _: (y + mpi.wait(request), None), x, length=2)[0]


def carries_a_request(x):
    return lax.scan(lambda request, _: (request, None), mpi.irecv(x, MPI.PROC_NULL), length=2)


def overtaken_in_a_call(x):
    comm = WORLD.Dup()
    arriving, leaving = mpi.irecv(x, LEFT, comm=comm), mpi.isend(x, RIGHT, comm=comm)
    later = jit(lambda y: shift(y, comm=comm))(2 * x)
    mpi.wait(leaving)
    return later * mpi.wait(arriving)


def of_sizes(sent, expected):
    arriving = mpi.irecv(expected, LEFT)
    mpi.wait(mpi.isend(sent, RIGHT))
    return mpi.wait(arriving)


@check
def mistakes_with_requests():
    def raises(kind, text):
        return pytest.raises(kind, match=rf"check_requests.py:\d+: .*{text}")

    for function, kind, text in [
        (waits_twice, RuntimeError, r"irecv at .*check_requests.py:\d+ is waited for twice"),
        (never_waits, RuntimeError, "isend is never waited for"),
        (lambda x: lax.cond(x > 0, never_waits, xp.sin, x), RuntimeError, "never waited for"),
        (waits_in_a_loop, RuntimeError, "belongs to another function"),
        (carries_a_request, TypeError, "cannot enter or leave"),
        (lambda x: mpi.irecv(x, MPI.PROC_NULL), TypeError, "cannot enter or leave"),
        (mpi.wait, TypeError, "takes one request"),
        (lambda x: mpi.isend(x, SIZE), ValueError, "dest=. of isend is out of range"),
        (lambda x: mpi.irecv(x, 0, tag=-5), ValueError, "tag=-5"),
        (lambda x: mpi.iallreduce(x, MPI.BXOR), TypeError, "float64 with MPI.BXOR"),
    ]:
        for transformed in jit(function), grad(function), lambda x, f=function: vmap(f)(x[None]):
            with raises(kind, text):
                transformed(np.ones(()))
    with raises(RuntimeError, "waited for twice"):
        waits_twice(1.0)
    with pytest.warns(RuntimeWarning, match="never waited for"):
        never_waits(1.0)
        gc.collect()

    for sent, expected, text in [
        (np.ones(3), np.ones(4), "smaller"),
        (np.ones(3, "f4"), np.ones(3), "smaller"),
        (np.ones(4), np.ones(3), "larger"),
        (np.ones(4, "u1"), np.ones(3, "u1"), "larger"),
        (np.ones(99_999), np.ones(3), "larger"),
        (np.ones(99_999), np.ones(0), "larger"),
    ]:
        with raises(ValueError, f"size is {text}"):
            of_sizes(sent, expected)
    close(jvp(overtaken_in_a_call, (1.0,), (1.0,)), (2.0, 4.0))
    with raises(ValueError, "a tag of its own"):
        grad(lambda x: loss_of(overtaken_in_a_call(x), 0))(1.0)
    comm = WORLD.Dup()
    with raises(ValueError, "must know an irecv's source"):
        ferrule.linearize(lambda x: shift(x, MPI.ANY_SOURCE, tag=9, comm=comm), 1.0)[1](1.0)
    WORLD.Barrier()
