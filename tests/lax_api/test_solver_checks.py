"""Implicit solvers refuse what is plainly no solution, and nothing honest, in any units."""

import numpy as np
import pytest
import scipy.linalg

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jit, lax, vmap
from ferrule.scipy.sparse.linalg import cg, gmres

RNG = np.random.default_rng(0)


def dense(g, y):
    matrix = ferrule.jacfwd(g)(y).reshape(y.size, y.size)
    return xp.linalg.solve(matrix, y.ravel()).reshape(y.shape)


def newton(steps):
    def step(f, x):
        value, g = ferrule.linearize(f, x)
        return xp.where(xp.all(value == 0), x, x - dense(g, value))

    return lambda f, x: lax.fori_loop(0, steps, lambda _, x: step(f, x), x)


def laplacian(n):
    return 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)


def bratu(strength):
    return lambda u: (31**2 * laplacian(30)).astype(u.dtype) @ u - strength * xp.exp(u)


def judge(f, guess, found, dtype):
    """For `f` in given units of its value and argument, with a solver that gives `found`."""

    def in_units(of_f, of_x):
        start, end = (xp.asarray(x, dtype) * of_x for x in (guess, found))
        return lax.custom_root(lambda x: of_f * f(x / of_x), start, lambda *_: end, dense) / of_x

    return lambda *units: in_units(*np.array(units, dtype))


BRATU = np.asarray(newton(9)(bratu(3.0), xp.zeros(30)))
# The function, the guess and the result.
ROOTS = {
    "exact": (lambda x: x * x - 2, 1.0, 2**0.5),
    "to three digits": (lambda x: x * x - 2, 1.0, 1.414),
    "a warm start that was good enough": (lambda x: x * x - 2, 1.414, 1.414),
    "at 0": (xp.sin, 1.0, 1e-6),
    "triple": (lambda x: (x - 1) ** 3, 2.0, 1.002),
    "double, at 0": (lambda x: x * x, 1.0, 1e-5),
    "vertical": (xp.cbrt, 1.0, 0.0),
    "equations of other sizes": (
        lambda x: xp.asarray([1e9, 1e-9], x.dtype) * (x * x - 2),
        [1, 1],
        [2**0.5] * 2,
    ),
    "one element at 0": (lambda x: xp.stack([x[0] - 1, x[1]]), [0, 0], [1, 1e-7]),
    "stiff": (bratu(3.0), np.zeros(30), BRATU),
}
NO_ROOTS = {
    "a minimum": (lambda x: x * x + 4, 1.0, 2.91),
    "a minimum, from afar": (lambda x: x * x + 4, 1e3, 2.91),
    "a minimum far from 0": (lambda x: (x - 1000) ** 2 + 4, 1001.0, 1002.5),
    "waves": (lambda x: xp.cos(x) + 2, 1.0, 1571.0),
    "an asymptote": (xp.exp, 0.0, -30.0),
    "a plateau": (xp.tanh, 2.0, 500.0),
    "a pole, as bisection finds": (xp.tan, 1.0, np.pi / 2),
    "close to a pole": (lambda x: 1 / (x - 1), 0.0, 1 + 1e-6),
    "the guess": (lambda x: x - 1, 0.5, 0.5),
    "one step": (lambda x: x * x - 2, 1.0, 1.5),
    "one element": (lambda x: x * x - xp.asarray([1e4, -4], x.dtype), [1, 1], [100, 2.91]),
    "stiff": (bratu(4.0), np.zeros(30), BRATU),
}
UNITS = {
    "float32": [(1, 1), (1e-12, 1e6), (1e12, 1e-6)],
    "float64": [(1e-150, 1e30), (1e99, 1e-30)],
}


@pytest.mark.parametrize("name", ROOTS)
def test_an_honest_root_passes_in_any_units(name):
    for dtype, every_units in UNITS.items():
        solve = judge(*ROOTS[name], dtype)
        for units in every_units:
            np.testing.assert_allclose(solve(*units), ROOTS[name][2], 1e-6)


@pytest.mark.parametrize("name", NO_ROOTS)
def test_what_is_no_root_is_refused_in_any_units(name):
    for dtype, every_units in UNITS.items():
        solve = judge(*NO_ROOTS[name], dtype)
        for units in every_units:
            with pytest.raises(RuntimeError, match=r"test_solver_checks.py.*no root"):
                solve(*units)


@pytest.mark.parametrize(("guess", "found"), [(0.0, 0.0), (1e-18, 1e-18), (0.0, 1e-18)])
def test_a_root_that_is_0_but_for_rounding(guess, found):
    for f in (lambda x: x + 0.1 + 0.2 - 0.3, xp.sin)[: 1 + (guess == 0)]:
        assert lax.custom_root(f, guess, lambda *_: xp.asarray(found), dense) == found


def square_root(a, solve=newton(30), tangent_solve=dense, **tolerances):  # noqa: B008
    return lax.custom_root(lambda x: x * x - a, 1.0, solve, tangent_solve, **tolerances)


def test_a_root_is_checked_under_every_transformation_but_not_in_a_switched_off_example():
    guarded = jit(vmap(grad(lambda a: lax.cond(a > 0, square_root, lambda a: a, a))))
    np.testing.assert_allclose(guarded(np.array([4.0, -4.0])), [0.25, 1])
    for f, a in (square_root, -4.0), (jit(vmap(grad(square_root))), np.array([4.0, -4.0])):
        with pytest.raises(RuntimeError, match="no root"):
            f(a)


def test_the_tolerances_of_a_root_and_nan():
    assert square_root(2.0, newton(1), rtol=np.inf) == square_root(2.0, newton(1), atol=0.3) == 1.5
    with pytest.raises(RuntimeError, match="no root"):
        square_root(2.0, newton(2), rtol=1e-6)
    with pytest.raises(ValueError, match="rtol cannot be -1"):
        square_root(2.0, rtol=-1)
    assert np.isnan(square_root(np.nan, lambda f, x: x))


@pytest.mark.parametrize("derivative", [grad, ferrule.jacfwd])
def test_a_wrong_tangent_solve_is_refused(derivative):
    with pytest.raises(RuntimeError, match="tangent_solve returned no solution"):
        derivative(lambda a: square_root(a, tangent_solve=lambda g, y: y))(4.0)


def test_a_function_that_has_only_a_vjp_rule():
    square = ferrule.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))

    def root(a):
        def invert(g, y):
            return y / grad(g)(1.0)

        return lax.custom_root(lambda x: square(x) - a, 1.0, lambda *_: xp.sqrt(a), invert)

    assert grad(root)(4.0) == 0.25


def test_a_function_whose_backward_rule_is_opaque():
    square = ferrule.custom_vjp(lambda x: x * x)
    square.defvjp(
        lambda x: (x * x, x), lambda x, g: (ferrule.pure_callback(np.multiply, x, 2 * x, g),)
    )

    def root(a, found):
        return lax.custom_root(lambda x: square(x) - a, 1.0, lambda *_: found, lambda g, y: y / 4)

    assert grad(root)(4.0, xp.asarray(2.0)) == 0.25
    with pytest.raises(RuntimeError, match="no root"):
        root(-4.0, xp.asarray(2.91))


def test_a_complex_root():
    def root(found):
        return lax.custom_root(
            lambda z: z * z + 4, 1j, lambda *_: xp.asarray(found), lambda g, y: y
        )

    assert root(2j) == 2j and root(2.0001j) == 2.0001j
    with pytest.raises(RuntimeError, match="no root"):
        root(2 + 0j)


def solved(a, b, solve=xp.linalg.solve, transpose_solve=xp.linalg.solve, **options):
    return lax.custom_linear_solve(
        lambda x: a @ x,
        b,
        lambda _, b: solve(a, b),
        lambda _, b: transpose_solve(a.T, b),
        **options,
    )


GENERAL, B = RNG.normal(size=(8, 8)) + 4 * np.eye(8), RNG.normal(size=8)
POWERS = np.logspace(-20, 20, 8)
SYSTEMS = {
    "hilbert": (scipy.linalg.hilbert(13), np.ones(13)),
    "hilbert, any side": (scipy.linalg.hilbert(8), B),
    "hilbert, float32": (np.float32(scipy.linalg.hilbert(8)), np.float32(B)),
    "stiff, float32": (np.float32(laplacian(1500)), np.ones(1500, "float32")),
    "rows": (POWERS[:, None] * GENERAL, B),
    "columns": (POWERS * GENERAL, B),
    "huge": (1e100 * GENERAL, 1e200 * B),
    "tiny": (1e-100 * GENERAL, 1e-200 * B),
    "complex": (GENERAL + 1j * GENERAL.T, B + 0j),
    "zero side": (GENERAL, 0 * B),
    "empty": (np.eye(0), B[:0]),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_an_honest_linear_solve_passes(name):
    np.testing.assert_array_equal(solved(*SYSTEMS[name]), xp.linalg.solve(*SYSTEMS[name]))


def by_diagonal(a, b):
    return b / xp.diag(a)


def test_what_is_no_linear_solution_is_refused_for_each_example_and_derivative():
    rough = jit(vmap(lambda a, b: solved(a, b, by_diagonal)))
    singular = GENERAL[:, :7] @ GENERAL[:7]
    pullback = grad(lambda b: solved(GENERAL, b, transpose_solve=by_diagonal).sum())
    for fail in (
        lambda: rough(np.stack([np.eye(8), GENERAL]), np.stack([1e200 * B, 1e-200 * B])),
        lambda: solved(np.float32(GENERAL), np.float32(B), lambda a, b: 0 * b),
        lambda: solved(singular, B),
        lambda: pullback(B),
    ):
        with pytest.raises(RuntimeError, match=r"test_solver_checks.py.*no solution"):
            fail()
    for options in {"rtol": 10}, {"atol": 100}, {"rtol": np.inf}:
        np.testing.assert_allclose(solved(GENERAL, B, by_diagonal, **options), B / np.diag(GENERAL))
    assert np.isnan(solved(np.nan * GENERAL, B, lambda a, b: b)).all()
    assert not solved(GENERAL, 0 * B, lambda a, b: b + 1e-9).any()


def test_a_switched_off_example_of_a_linear_solve_is_not_checked():
    def guarded(a):
        return lax.cond(a[0, 1] == 0, lambda: solved(a, B, by_diagonal).sum(), lambda: 0.0)

    found = jit(vmap(guarded))(np.stack([np.eye(8), GENERAL]))
    np.testing.assert_allclose(found, [B.sum(), 0])


def test_cg_refuses_a_gradient_if_the_operator_is_not_symmetric():
    fixed_ends = laplacian(8)
    fixed_ends[[0, -1]] = np.eye(8)[[0, -1]]
    slightly = laplacian(8) + 1e-6 * GENERAL
    side = np.r_[0, np.ones(6), 0]

    def middle(a, b, solver=cg):
        return solver(lambda x: a @ x, b, tol=1e-12)[0][3]

    batched = jit(grad(lambda a, b: vmap(middle, (0, None))(a, b).sum(), 1))
    for a in fixed_ends, slightly:
        with pytest.raises(RuntimeError, match=r"test_solver_checks.py.*symmetric"):
            batched(np.stack([laplacian(8), a]), side)
    expected = np.linalg.inv(fixed_ends)[3]
    np.testing.assert_allclose(grad(middle, 1)(fixed_ends, side, gmres), expected)


POLES = {
    "tan": xp.tan,
    "simple": lambda x: 1 / (x - np.pi / 2),
    "of third order": lambda x: 1 / (x - np.pi / 2) ** 3,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", POLES)
def test_a_pole_is_refused_however_near_bisection_came(name, dtype):
    @ferrule.jit
    def ending_at(end):
        return lax.custom_root(POLES[name], dtype(1), lambda f, x: end, lambda g, y: y)

    gaps = np.geomspace(3 * np.finfo(dtype).eps, 0.1, 200)
    for end in np.pi / 2 + np.concatenate([gaps, -gaps]):
        with pytest.raises(RuntimeError, match="no root"):
            ending_at(dtype(end))
