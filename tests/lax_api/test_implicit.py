"""Implicit derivatives, against closed forms and against those of a dense solve."""

import numpy as np
import pytest
from scipy import sparse

import ferrule
from ferrule import lax
from ferrule import numpy as xp
from ferrule.scipy.sparse.linalg import bicgstab, cg, gmres

RNG = np.random.default_rng(0)
GENERAL, B = RNG.normal(size=(4, 4)) + 4 * np.eye(4), RNG.normal(size=4)
COMPLEX = GENERAL + 1j * RNG.normal(size=(4, 4))


def cube_root(y, power=3):
    def bisect(f, guess):
        def halve(_, ends):
            middle = sum(ends) / 2
            return lax.cond(f(middle) > 0, lambda: (ends[0], middle), lambda: (middle, ends[1]))

        return lax.fori_loop(0, 60, halve, (guess, y + 1))[0], {"steps": 60}

    return lax.custom_root(lambda x: x**power - y, 0.0, bisect, lambda g, v: v / g(1.0), True)[0]


def test_a_root_has_derivatives_that_its_search_lacks():
    def all_of(y):
        derivative = ferrule.grad(cube_root)
        return cube_root(y), derivative(y), ferrule.jacfwd(derivative)(y)

    y = np.array([8.0, 2.0])
    found = ferrule.jit(ferrule.vmap(all_of))(y)
    np.testing.assert_allclose(found, [y ** (1 / 3), y ** (-2 / 3) / 3, -2 / 9 * y ** (-5 / 3)])
    np.testing.assert_allclose(ferrule.grad(cube_root)(8.0), 1 / 12)
    np.testing.assert_allclose(ferrule.grad(ferrule.jit(cube_root))(8.0, 3), 1 / 12)


def opaque(a, b):
    def solver(matrix):
        return lambda _, b: (xp.linalg.solve(lax.stop_gradient(matrix), b), 7)

    return lax.custom_linear_solve(lambda x: a @ x, b, solver(a), solver(a.T), has_aux=True)[0]


SOLVERS = {
    "custom": (GENERAL, False, opaque),
    "cg": (GENERAL, True, lambda a, b: cg(a, b, B, tol=1e-13, M=lambda x: x / xp.diag(a))[0]),
    "cg, complex": (COMPLEX, True, lambda a, b: cg(a, b + 0j, tol=1e-13)[0]),
    "bicgstab": (
        GENERAL,
        False,
        lambda a, b: bicgstab(lambda x: {"u": a @ x["u"]}, {"u": b}, tol=1e-13)[0]["u"],
    ),
}


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.slow
def test_linear_solves(name):
    matrix, definite, solver = SOLVERS[name]

    def results(solve):
        def loss(t, b):
            a = matrix + t * matrix**2
            return xp.sin(solve(a @ a.conj().T if definite else a, b)).real.sum()

        return [
            *ferrule.vmap(ferrule.value_and_grad(loss), (0, None))(np.array([0.0, 0.1]), B),
            ferrule.jacfwd(loss, 1)(0.1, B),
            ferrule.grad(ferrule.grad(loss))(0.1, B),
        ]

    for found, expected in zip(
        ferrule.jit(lambda: results(solver))(), results(xp.linalg.solve), strict=True
    ):
        np.testing.assert_allclose(found, expected, 1e-8)


@pytest.mark.parametrize("solver", [cg, bicgstab, gmres])
def test_trivial_and_broken_systems(solver):
    np.testing.assert_allclose(solver(np.eye(4), B)[0], B)
    assert not solver(np.eye(4), np.zeros(4, int), B)[0].any()
    assert np.isnan(solver(np.full((4, 4), np.nan), B)[0]).all()


@pytest.mark.parametrize("solver", [cg, bicgstab])
def test_a_failure_raises_also_in_a_derivative(solver):
    def solve(a, b, maxiter):
        return solver(a, b, maxiter=maxiter)[0]

    compiled, diagonal = ferrule.jit(solve), np.diag([1.0, 2, 3, 4])
    turn = np.linalg.qr(GENERAL)[0]
    for a, maxiter in [(diagonal, 1), (turn @ (diagonal - np.eye(4)) @ turn.T, 400), (0 * turn, 9)]:
        with pytest.raises(RuntimeError, match=r"test_implicit.py.*did not converge"):
            compiled(a, B, maxiter)
    # An eigenvector takes one step, but its cotangent takes more.
    np.testing.assert_allclose(compiled(diagonal, np.eye(4)[0], 1), np.eye(4)[0])
    with pytest.raises(RuntimeError, match="in 1 steps"):
        ferrule.grad(lambda b: solve(diagonal, b, 1).sum())(np.eye(4)[0])


def test_a_running_residual_that_has_parted_from_the_true_one_is_a_failure():
    turn = np.linalg.qr(GENERAL)[0]
    stiff = turn * np.logspace(0, 12, 4) @ turn.T
    with pytest.raises(RuntimeError, match="did not converge"):
        cg(stiff, B, tol=1e-12, maxiter=1000)
    x, _ = cg(stiff, B, tol=1e-3, maxiter=1000)
    assert np.linalg.norm(stiff @ x - B) < 2e-3 * np.linalg.norm(B)


def test_a_truncated_solve_and_an_example_that_is_off_do_not_raise():
    np.testing.assert_allclose(cg(np.diag([1.0, 2, 3]), np.ones(3), tol=0, maxiter=1)[0], 0.5)

    def guarded(d):
        return lax.cond(d.min() > 0, lambda: cg(lambda x: d * x, B)[0].sum(), lambda: 0.0)

    derivatives = ferrule.jit(ferrule.vmap(ferrule.grad(guarded)))(np.array([[2.0] * 4, [0.0] * 4]))
    np.testing.assert_allclose(derivatives, [-B / 4, 0 * B])


@pytest.mark.parametrize("solver", [cg, bicgstab, gmres])
def test_sides_of_any_size_and_dtype(solver):
    a = GENERAL @ GENERAL.T
    exact, compiled = np.linalg.solve(a, B), ferrule.jit(lambda b: solver(a, b, tol=1e-12)[0])
    for size in (1e-200, 1e200):
        np.testing.assert_allclose(compiled(size * B), size * exact)
    np.testing.assert_allclose(solver(a + 0j, list(B.astype("float32")))[0], exact, 1e-3)
    derivative = ferrule.grad(lambda b: 1e-9 * B @ solver(a, b, atol=1e-4)[0])(B)
    np.testing.assert_allclose(derivative, 1e-9 * exact, 1e-3)


def test_bicgstab_on_systems_that_break_its_plain_form():
    inverse = ferrule.jit(ferrule.vmap(lambda a, b: bicgstab(a, b, tol=1e-10)[0], (None, 0), 1))
    upwind, rotation = np.eye(4) - 0.5 * np.eye(4, k=-1), GENERAL - GENERAL.T
    for a in (upwind, rotation):
        np.testing.assert_allclose(inverse(a, np.eye(4)), np.linalg.inv(a), atol=1e-7)


@pytest.mark.parametrize("restart", [1, 3, 50])
def test_a_cycle_of_gmres_leaves_the_least_residual(restart):
    a = np.random.default_rng(1).normal(size=(6, 6, 2)) @ [1, 1j if restart == 3 else 1]
    b = np.arange(6.0)
    space = np.stack([np.linalg.matrix_power(a, k) @ b for k in range(min(restart, 6))], axis=1)

    def operator(tree):
        product = a @ xp.concatenate([tree[0].ravel(), tree[1]])
        return product[:4].reshape(2, 2), product[4:]

    x, _ = gmres(operator, (b[:4].reshape(2, 2), b[4:]), tol=0, restart=restart, maxiter=1)
    np.testing.assert_allclose([*x[0].ravel(), *x[1]], space @ np.linalg.lstsq(a @ space, b)[0])


@pytest.mark.slow
def test_gmres_with_restarts_a_guess_and_a_preconditioner_has_derivatives():
    def derivatives(solve):
        def loss(t):
            return xp.sin(solve(GENERAL + t * GENERAL**2, B)).sum()

        return ferrule.jit(ferrule.vmap(ferrule.grad(loss)))(np.array([0.0, 0.1]))

    def solve(a, b):
        return gmres(a, b, B, tol=1e-13, restart=3, M=lambda x: x / xp.diag(a))[0]

    np.testing.assert_allclose(derivatives(solve), derivatives(xp.linalg.solve), 1e-8)


def test_gmres_reports_stagnation_and_a_singular_matrix():
    solve = ferrule.jit(lambda a, b: gmres(a, b, restart=3)[0], shapes=("n, n", "n"))
    cycle, turn = np.roll(np.eye(4), 1, 0), np.linalg.qr(GENERAL)[0]
    np.testing.assert_allclose(solve(np.roll(np.eye(3), 1, 0), np.eye(3)[1]), np.eye(3)[0])
    for a in (cycle, 0 * cycle, turn @ np.diag([0.0, 1, 1, 2]) @ turn.T):
        with pytest.raises(RuntimeError, match=r"test_implicit.py.*gmres did not converge"):
            solve(a, np.eye(4)[0])
    for keywords in ({"restart": 0}, {"solve_method": "fast"}):
        with pytest.raises(ValueError, match="cannot be"):
            gmres(cycle, B, **keywords)


def test_a_python_number_takes_the_dtype_of_the_problem():
    def root(y, guess):
        return lax.custom_root(lambda x: x * x - y, guess, lambda f, x: x + 1, lambda g, v: v)

    assert root(np.float32(4), 1.0).dtype == np.float32
    assert root(4.0, 1).dtype == np.float64


def test_one_compilation_serves_every_size():
    derivative = ferrule.grad(lambda d: cg(lambda x: d * x, xp.ones_like(d), tol=1e-13)[0].sum())
    compiled = ferrule.jit(derivative, shapes=("n",))
    for d in (np.arange(1.0, 4), np.arange(1.0, 9)):
        np.testing.assert_allclose(compiled(d), -1 / d**2)


def test_bad_input():
    with pytest.raises(TypeError, match="transpose_solve or symmetric"):
        ferrule.grad(lambda b: lax.custom_linear_solve(lambda x: x, b, lambda _, b: b))(1.0)
    with pytest.raises(TypeError, match=r"test_implicit.py.*matvec took .* Make them the same"):
        cg(lambda x: x[1:], B)
    for words, keywords in {
        "x0 has shape": {"x0": np.ones((4, 1))},
        "tol cannot be": {"tol": -1.0},
        "maxiter takes integer": {"maxiter": np.inf},
        "Give a square matrix": {"M": sparse.eye(4, 3)},
    }.items():
        with pytest.raises((TypeError, ValueError), match=words):
            cg(np.eye(4), B, **keywords)


@pytest.mark.parametrize("solver", [cg, bicgstab, gmres])
def test_on_xla_a_failure_raises(solver):
    def total(b, maxiter):
        return solver(np.diag([1.0, 2, 3, 4]), b, tol=1e-10, maxiter=maxiter)[0].sum()

    derivative = ferrule.jit(ferrule.grad(total), backend="xla")
    np.testing.assert_allclose(derivative(B, 50), [1, 1 / 2, 1 / 3, 1 / 4])
    with pytest.raises(RuntimeError, match="did not converge in 0 steps"):
        np.asarray(derivative(B, 0))
