"""Messages inside while loops and batched branches."""

import numpy as np
import pytest
from distributed import relay, ruled_sum, shift
from mpi4py import MPI
from ranks import RANK, RIGHT, SIZE, WORLD, check, close, eager, sample

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jit, jvp, lax, mpi, vmap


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
def loops_and_batched_branches():
    def halve(x):
        return lax.while_loop(lambda y: mpi.allreduce(y, MPI.MAX) > 1, lambda y: shift(y) / 2, x)

    def some(x, on):
        return lax.cond(on, lambda y: shift(y) ** 2, xp.sin, x)

    starts, on, X = np.array([0.5, 2.0, 8.0]), np.array([True, False, True]), sample(6, 3)
    for run in (eager, jit):
        close(run(vmap(halve))(starts), [0.5, 1.0, 1.0])
        close(run(lambda x: jvp(halve, (x,), (1.0,)))(8.0), [1.0, 0.125])
        close(run(grad(halve))(8.0), 0.125)
        close(run(vmap(grad(halve)))(starts), [1.0, 0.5, 0.125])
        close(run(grad(lambda x: vmap(halve)(x).sum()))(starts), [1.0, 0.5, 0.125])
        derivatives = run(vmap(grad(some)))(X[RANK], on)
        close(derivatives, np.where(on, 2 * X[RANK], np.cos(X[RANK])))
        run(vmap(lambda on: lax.cond(on, lambda: mpi.send(1.0, RIGHT), lambda: None)))(on & False)
        close(run(grad(lambda x: vmap(some)(x, on).sum()))(X[RANK]), derivatives)
        close(run(vmap(vmap(some), (0, None)))(X, on), np.where(on, X**2, np.sin(X)))
        if SIZE > 1:
            with pytest.raises(ValueError, match=r"check_control_flow.py:\d+: under vmap"):
                run(vmap(some))(X[RANK], np.arange(3) == RANK)
            with pytest.raises(ValueError, match="under vmap"):
                run(vmap(lambda on: lax.cond(on, ruled_sum, xp.sin, 1.0)))(np.arange(3) == RANK)
    WORLD.Barrier()
    assert not WORLD.Iprobe()
    WORLD.Barrier()
