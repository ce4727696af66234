"""Krylov solves whose vectors are split over the ranks, against dense solves of the whole."""

import numpy as np
import pytest
from mpi4py import MPI
from ranks import AFTER, BEFORE, RANK, SIZE, WORLD, check, close, mixed, slow_check

import ferrule.numpy as xp
from ferrule import grad, jit, jvp, mpi, value_and_grad, vmap
from ferrule.scipy.sparse.linalg import bicgstab, cg, gmres

N = 11  # so the ranks' parts differ in length
OWN = slice(N * RANK // SIZE, N * (RANK + 1) // SIZE)
# The side is zero on the first rank's part, and so of no scale there.
DIAGONAL, SIDE = 2.1 + np.sin(np.arange(N)) ** 2, 1e3 * np.cos(np.arange(N)) * (np.arange(N) > 5)


def tridiagonal(diagonal, below, above=-1.0):
    def product(x):
        requests = [mpi.irecv(x[:1], BEFORE), mpi.irecv(x[:1], AFTER)]
        requests += [mpi.isend(x[:1], BEFORE), mpi.isend(x[-1:], AFTER)]
        local = diagonal * x
        first, last, _, _ = map(mpi.wait, requests)
        return local + below * xp.append(first, x[:-1]) + above * xp.append(x[1:], last)

    return product


def solved(solver, diagonal, b, below=-1.0, **options):
    return solver(tridiagonal(diagonal, below), b, tol=1e-14, comm=WORLD, **options)[0]


def dense(diagonal, b, below=-1.0):
    return xp.linalg.solve(xp.diag(diagonal) + below * np.eye(N, k=-1) - np.eye(N, k=1), b)


def loss(x):
    return xp.sum(abs(x / 1e3) ** 2)


def compare_gradients(solver, below, run=jit, **options):
    def own(diagonal, b):
        return loss(solved(solver, diagonal, b, below, **options))

    value, gradients = run(value_and_grad(own, (0, 1)))(DIAGONAL[OWN], SIDE[OWN])
    whole, expected = value_and_grad(lambda *x: loss(dense(*x, below)), (0, 1))(DIAGONAL, SIDE)
    close(WORLD.allreduce(float(value)), whole)
    for got, each in zip(gradients, expected, strict=True):
        close(got, each[OWN])


@check
def conjugate_gradients():
    compare_gradients(cg, -1.0)
    for name, options in ("A", {}), ("M", {"M": tridiagonal(3.0, -1.0)}):
        operator = (lambda x: x) if options else tridiagonal(3.0, -1.0)
        with pytest.raises(ValueError, match=rf"solvers.py:\d+: .*{name} of cg sends.*no comm"):
            cg(operator, SIDE[OWN], **options)
    with pytest.raises(TypeError, match="must be a communicator"):
        cg(lambda x: x, SIDE[OWN], comm=0)


@slow_check
def other_krylov_methods():
    compare_gradients(bicgstab, -0.4, mixed, M=tridiagonal(1.0, 0.1, 0.3), atol=1e-20)
    compare_gradients(gmres, -0.4 + 0.2j, restart=7, x0=np.ones(N)[OWN])


@slow_check
def solves_with_an_empty_rank():
    """The first rank holds nothing, and `gmres` keeps more vectors than the space has."""
    count = 0 if RANK == 0 and SIZE > 1 else 2
    diagonal = 2.0 + RANK + np.arange(count)
    total = WORLD.allreduce(np.sum(1 / diagonal))

    def product(x):
        return diagonal * x + mpi.allreduce(x.sum(), MPI.SUM)

    for solver in cg, bicgstab, gmres:
        x, _ = solver(product, np.ones(count), tol=1e-13, comm=WORLD)
        close(x, 1 / diagonal / (1 + total), solver.__name__)


@slow_check
def solves_under_transformations():
    def own(diagonal):
        """Only the last rank's operator varies, and only the first rank uses the solution."""
        x = solved(cg, diagonal if RANK == SIZE - 1 else DIAGONAL[OWN], SIDE[OWN])
        return 0.0 if RANK else loss(x)

    def whole(diagonal):
        is_last = np.arange(N) >= N * (SIZE - 1) // SIZE
        return loss(dense(xp.where(is_last, diagonal, DIAGONAL), SIDE)[: N // SIZE])

    direction = np.cos(np.arange(N))
    got = jit(lambda x, v: jvp(grad(own), (x,), (v,)))(DIAGONAL[OWN], direction[OWN])
    for part, expected in zip(got, jvp(grad(whole), (DIAGONAL,), (direction,)), strict=True):
        close(part, expected[OWN])
    sides = np.stack([SIDE, np.ones(N), np.zeros(N)])
    got = vmap(lambda b: solved(cg, DIAGONAL[OWN], b))(sides[:, OWN])
    close(got, dense(DIAGONAL, sides.T).T[:, OWN])
    with pytest.raises(RuntimeError, match="did not converge in 2 steps"):
        solved(cg, DIAGONAL[OWN], SIDE[OWN], maxiter=2)
    with pytest.raises(RuntimeError, match="did not converge"):  # as it is not quite symmetric
        jit(grad(lambda b: loss(solved(cg, 9.0, b, -0.9))))(SIDE[OWN])
    assert np.isfinite(solved(cg, 9.0, SIDE[OWN], -0.9)).all()
    # Every rank holds the whole vector, and a term of the operator.
    x, _ = cg(lambda x: mpi.allreduce(DIAGONAL * x, MPI.SUM), SIDE, tol=1e-14, comm=MPI.COMM_SELF)
    close(x, SIDE / DIAGONAL / SIZE)
