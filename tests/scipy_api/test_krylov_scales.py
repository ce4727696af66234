"""The units of a system do not decide whether a Krylov method solves or differentiates it."""

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule.scipy.sparse.linalg import bicgstab, cg, gmres

A = 3 * np.eye(8) - np.eye(8, k=1) - np.eye(8, k=-1)
B = np.random.default_rng(0).uniform(1, 2, 8)
X = np.linalg.solve(A, B)
# Those of the operator, the side and the preconditioner.
SCALES = {
    "float32": [(1e20, 1, 1), (1e-25, 1, 1e30), (1e38, 1e30, 1e-30), (1e-37, 1e-30, 1)],
    "float64": [(1e200, 1, 1e200), (1e-300, 1e-290, 1e-200), (5e307, 1e300, 1)],
}


@pytest.mark.parametrize(
    ("solver", "dtype"), [(cg, "float32"), (gmres, "float32"), (bicgstab, "float64")]
)
def test_values_and_derivatives_at_any_scale(solver, dtype):
    @ferrule.jit
    def results(a, b, m):
        def solve(factor):
            return solver(factor * a, b, xp.ones_like(b), M=lambda x: m * x)[0]

        x, pullback = ferrule.vjp(lambda b: solver(a, b)[0], b)
        one = xp.ones((), dtype)
        return x, *ferrule.jvp(solve, (one,), (one,)), *pullback(b)

    for of_a, of_b, of_m in SCALES[dtype]:
        found = results(*(np.array(x, dtype) for x in (of_a * A, of_b * B, of_m)))
        np.testing.assert_allclose(np.array(found) / (of_b / of_a), [X, X, -X, X], 1e-3)


@pytest.mark.parametrize("solver", [cg, bicgstab, gmres])
def test_an_operator_whose_own_size_does_not_fit(solver):
    huge, a = np.float32(1e25), np.float32(A)
    x, _ = solver(lambda x: huge * (a @ (huge * x)), np.float32(1e30 * B))
    np.testing.assert_allclose(x, 1e-20 * X, 1e-3)


@pytest.mark.parametrize("solver", [cg, bicgstab, gmres])
def test_a_penalty_that_the_preconditioner_undoes(solver):
    a = np.float32(A + np.diag([1e25] + [0] * 7))
    x, _ = solver(a, np.float32(B), M=lambda x: x / np.diag(a))
    np.testing.assert_allclose(x[1:], np.linalg.solve(A[1:, 1:], B[1:]), 1e-3)


def test_float16_with_more_elements_than_it_can_count():
    x, _ = cg(lambda x: 300 * x, np.full(300_000, 900, np.float16), tol=1e-2)
    np.testing.assert_allclose(x, 3, 1e-2)
