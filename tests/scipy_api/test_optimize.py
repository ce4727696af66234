"""`scipy.optimize` against SciPy and closed forms, and its derivatives against differences."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from scipy_api import more_garbow_hillstrom as mgh
from transforms.support import assert_close, equations, numerical_jacobian

import ferrule
import ferrule.numpy as xp
from ferrule import extend, grad, jacfwd, jacrev, jit, lax, vmap
from ferrule.scipy import optimize
from ferrule.scipy.optimize import (
    brentq,
    curve_fit,
    fixed_point,
    least_squares,
    minimize,
    newton,
    root,
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def name(value):
    return getattr(value, "__name__", None)


# --- One unknown

BRACKETS = [
    (lambda x: x**3 - 2 * x - 5, 0, 3),
    (lambda x: np.cos(x) - x, 4.0, -1.0),
    (lambda x: x * np.exp(-x * x), -10, 11),  # far smaller at its ends than beside its root
    (lambda x: x - 1, 1, 2),
]


@pytest.mark.parametrize(("f", "a", "b"), BRACKETS)
def test_brentq_takes_no_more_steps_than_scipys(f, a, b):
    (x, ours), (expected, theirs) = (
        module.brentq(f, a, b, full_output=True) for module in (optimize, scipy.optimize)
    )
    assert_close(x, expected, 2e-12)
    assert ours.converged and ours.flag == theirs.flag and ours.method == theirs.method
    assert ours.function_calls <= theirs.function_calls + 2


def test_newton_and_its_kin():
    f, slopes = (lambda x, a: x**3 - a), [lambda x, a: 3 * x**2, lambda x, a: 6 * x]
    for given in ({}, {"fprime": slopes[0]}, {"fprime": slopes[0], "fprime2": slopes[1]}):
        x, ours = newton(f, 1.5, args=(2,), full_output=True, **given)
        _, theirs = scipy.optimize.newton(f, 1.5, args=(2,), full_output=True, **given)
        assert_close(x, 2 ** (1 / 3), 1e-12)
        assert (ours.method, ours.iterations) == (theirs.method, theirs.iterations)
    assert_close(newton(lambda z: z * z + 1, 1 + 1j), 1j)
    assert_close(newton(lambda x: 3 * x - 1e3, 0), 1e3 / 3)


def test_an_element_of_newton_fails_alone():
    found = newton(
        lambda x: x * x - np.array([4, -1, 9]), np.ones(3), full_output=True, throw=False
    )
    np.testing.assert_allclose(found.root, [2, np.nan, 3])
    assert found.converged.tolist() == [True, False, True]


# --- Derivatives. Each solver finds the cube root of `a`, from `start`.

CUBE_ROOTS = {
    "brentq": lambda a, start: brentq(lambda x: x**3 - a, start, 5.0),
    "newton": lambda a, start: newton(lambda x, a: x**3 - a, start, args=(a,)),
    "root": lambda a, start: root(lambda x: x**3 - a, start).x[0],
    "fixed_point": lambda a, start: fixed_point(lambda x: xp.sqrt(a / x), start),
    "least_squares": lambda a, start: least_squares(lambda x: x**3 - a, start, gtol=1e-13).x[0],
    "BFGS": lambda a, start: minimize(lambda x: x**4 / 4 - a * x, start, tol=1e-11).x[0],
    "L-BFGS-B": lambda a, start: minimize(
        lambda x: x**4 / 4 - a * x, start, bounds=[(0, None)], tol=1e-11
    ).x[0],
}


@pytest.mark.parametrize("solver", CUBE_ROOTS)
def test_two_orders_from_a_rough_start_and_an_exact_one(solver):
    f = CUBE_ROOTS[solver]
    both = jit(vmap(lambda *xs: ferrule.jvp(ferrule.value_and_grad(f), xs, (1.0, 1.0))))
    a = np.array([2.0, 8.0])
    (x, first), (forward, second) = both(a, np.array([1.0, 2.0]))
    slope = a ** (-2 / 3) / 3
    assert_close(
        (x, first, forward, second), (a ** (1 / 3), slope, slope, -2 / 3 * slope / a), 1e-8
    )


@pytest.mark.parametrize("solver", CUBE_ROOTS)
@pytest.mark.slow
def test_reverse_over_reverse_outside_jit_in_single_precision(solver):
    found = grad(grad(CUBE_ROOTS[solver]))(np.float32(8), np.float32(1))
    assert found.dtype == np.float32
    assert_close(found, -2 / 9 / 32, 1e-5)


T = np.linspace(0, 3, 12)
DATA = 2 * np.exp(-1.3 * T) + 0.5 + 0.1 * np.random.default_rng(0).normal(size=T.size)
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def decay(t, a, rate, level):
    return a * np.exp(-rate * t) + level


def capped_fit(p):
    """The rate ends at its upper bound, which is `p[0]`."""
    bounds = 0, xp.stack([9, p[0], 9])
    fit = least_squares(
        lambda x: decay(T, *x) - p[1] * DATA**2, [1, 0.5, 1], bounds=bounds, loss="soft_l1", **TIGHT
    )
    return xp.concatenate([fit.x, fit.cost[None], fit.fun[:1], fit.jac[3]])


def capped_minimum(p):
    def f(x):
        return xp.sum((decay(T, *x) - p[1] * DATA) ** 2)

    found = minimize(f, [1, 0.5, 1], bounds=[(0, 9), (None, p[0]), (0, None)], tol=1e-14)
    return xp.concatenate([found.x, found.fun[None], found.jac[1:2]])


def fit_and_covariance(p):
    x, covariance = curve_fit(decay, T * p[0], DATA ** p[1], [1, 1, 1], sigma=1 + T * p[1], **TIGHT)
    return xp.concatenate([x, covariance.ravel()])


def crossing(p):
    return root(lambda x: [x[0] ** 2 + p[0] * x[1] ** 2 - 4, xp.exp(x[0]) - p[1] * x[1]], [1, 2]).x


@pytest.mark.parametrize(
    "f", [crossing, slow(capped_fit), slow(capped_minimum), slow(fit_and_covariance)], ids=name
)
def test_derivatives_of_every_field_against_differences(f):
    p = np.array([0.8, 1.1])
    first = jit(jacrev(f))
    assert_close(first(p), numerical_jacobian(jit(f), p, 1e-3), 2e-5)
    assert_close(jit(jacfwd(jacfwd(f)))(p), numerical_jacobian(first, p, 1e-3), 2e-4)


def test_the_value_at_a_minimum_has_a_gradient_where_the_hessian_is_singular():
    def least(a):
        return minimize(lambda x: (x[0] + x[1] - a) ** 2 + a**2, [0.0, 0.0]).fun

    assert_close(grad(least)(3.0), 6.0, 1e-5)


# --- The problems of Moré, Garbow and Hillstrom

HARD = [
    mgh.powell_badly_scaled,
    mgh.jennrich_sampson,
    mgh.meyer,
    mgh.watson,
    mgh.linear_of_rank_one,
]


@pytest.mark.parametrize("f", [mgh.rosenbrock, *map(slow, [mgh.kowalik_osborne, *HARD])], ids=name)
def test_least_squares_with_and_without_bounds(f):
    start = np.array(mgh.STARTS[f], float)
    expected = scipy.optimize.least_squares(f, start, method="lm", **TIGHT)
    assert_close(least_squares(f, start, method="lm").cost, expected.cost, 1e-7)
    # The unknown that moves most may go only half of the way.
    (low, high), half = np.full((2, start.size), np.inf) * [[-1], [1]], (start + expected.x) / 2
    cut = np.argmax(abs(half - start))
    (low if half[cut] < start[cut] else high)[cut] = half[cut]
    ours = least_squares(f, start, bounds=(low, high))
    theirs = scipy.optimize.least_squares(f, start, bounds=(low, high), **TIGHT)
    assert_close(ours.cost, theirs.cost, 1e-7)
    assert f is mgh.linear_of_rank_one or ours.x[cut] == half[cut]
    assert_close(ours.fun, f(np.asarray(ours.x)), 1e-7)


@pytest.mark.parametrize("f", [mgh.rosenbrock, slow(mgh.helical_valley), slow(mgh.bard)], ids=name)
def test_minimize_with_and_without_bounds(f):
    def cost(x):
        return (f(x) ** 2).sum()

    start = np.array(mgh.STARTS[f], float)
    for bounds in None, [(x - 0.75, x + 0.75) for x in start]:
        ours, theirs = (m.minimize(cost, start, bounds=bounds) for m in (optimize, scipy.optimize))
        assert_close((ours.x, ours.fun), (theirs.x, theirs.fun), 2e-4)
        assert ours.keys() >= theirs.keys() and ours.status == 0
        assert ours.nit <= 2 * theirs.nit + 2


@pytest.mark.parametrize(
    "f",
    [mgh.powell_singular, *map(slow, [mgh.powell_badly_scaled, mgh.helical_valley])],
    ids=name,
)
def test_root_in_hard_places(f):
    found = root(f, mgh.STARTS[f])
    assert found.success and found.status == 1
    assert_close((found.fun, f(np.asarray(found.x))), (np.zeros(found.x.size),) * 2, 1e-10)


def test_root_leaves_a_start_with_no_slope():
    found = root(lambda x: x * x - 2, 0)
    assert_close((abs(found.x), found.fjac[0] * found.r), (np.sqrt([2]), 2 * found.x))
    assert found.keys() >= scipy.optimize.root(np.sin, 0).keys()


# --- Options


def test_curve_fit_as_scipys():
    ours, theirs = (m.curve_fit(decay, T, DATA) for m in (optimize, scipy.optimize))
    assert_close(ours, theirs, 1e-5)


HOLED = np.where(np.arange(T.size) == 4, np.nan, DATA)
FITS = [
    (DATA, {"sigma": 0.1 + T, "absolute_sigma": True, "bounds": (0, [1.8, 9, 9])}),
    (DATA, {"sigma": np.exp(-abs(T - T[:, None])), "maxfev": 500}),
    (HOLED, {"nan_policy": "omit", "p0": [1, 1, 1]}),
    (DATA, {"method": "trf", "loss": "cauchy", "f_scale": 0.1, "x_scale": "jac"}),
    (
        DATA,
        {"jac": lambda t, a, r, c: np.stack([np.exp(-r * t), -a * t * np.exp(-r * t), t**0], 1)},
    ),
]


@pytest.mark.parametrize(("data", "options"), FITS)
@pytest.mark.slow
def test_the_options_of_curve_fit(data, options):
    ours, theirs = (m.curve_fit(decay, T, data, **options) for m in (optimize, scipy.optimize))
    assert_close(ours, theirs, 2e-4)


@pytest.mark.slow
def test_a_fit_in_any_units_and_one_that_the_data_do_not_fix():
    for unit in 1e-30, 1e30:
        found, _ = curve_fit(decay, T, DATA * unit, [unit, 1, unit])
        assert_close(found / np.array([unit, 1, unit]), curve_fit(decay, T, DATA)[0], 1e-5)
    assert np.isinf(curve_fit(lambda t, a, b: (a + b) * t, T, DATA)[1]).all()


@pytest.mark.slow
def test_one_compiled_fit_for_any_number_of_data():
    fit = jit(lambda t, y: curve_fit(decay, t, y), shapes=("n", "n"))
    for n in 8, 12:
        assert_close(fit(T[:n], DATA[:n]), scipy.optimize.curve_fit(decay, T[:n], DATA[:n]), 1e-4)


@pytest.mark.slow
def test_derivatives_that_the_user_supplies():
    f, slope = scipy.optimize.rosen, scipy.optimize.rosen_der

    def on_host(g, like):
        return lambda x: ferrule.pure_callback(g, like, x)

    value, gradient = on_host(f, np.zeros(())), on_host(slope, np.zeros(2))
    assert_close(minimize(value, [0, 0], jac=gradient).x, np.ones(2), 1e-5)
    both = minimize(lambda x: (value(x), gradient(x)), [0, 0], method="l-bfgs-b", jac=True)
    assert_close(both.x, np.ones(2), 1e-5)
    assert_close(both.hess_inv.todense() @ np.ones(2), both.hess_inv @ np.ones(2))
    curvature = on_host(scipy.optimize.rosen_hess, np.eye(2))
    assert_close(root(gradient, [0.9, 0.9], jac=curvature).x, np.ones(2))
    assert_close(root(lambda x: [x[0] - 1, x[0] - 3], 0, method="lm").x, np.array([2.0]))


# --- Large systems


def bratu(u, heat):
    padded = xp.pad(u, 1)
    return (padded[2:] - 2 * u + padded[:-2]) * (u.size + 1) ** 2 + heat * xp.exp(u)


@pytest.mark.slow
def test_a_large_root_forms_no_dense_jacobian():
    def middle(heat):
        return root(bratu, np.zeros(1999), args=heat).x[999]

    def exact(heat):
        theta = scipy.optimize.brentq(lambda s: s - np.sqrt(2 * heat) * np.cosh(s / 4), 0, 4)
        return 2 * np.log(np.cosh(theta / 4))

    both = ferrule.value_and_grad(middle)
    assert_close(both(1.0), (exact(1.0), (exact(1.0001) - exact(0.9999)) / 2e-4), 1e-6)
    program = ferrule.make_program(both)(1.0)
    assert max(x.type.size for e in equations(program) for x in e.outputs) < 20 * 1999


@pytest.mark.slow
def test_a_large_minimum_with_many_bounds_held():
    load = np.sin(np.linspace(0, 20, 2000))

    def total(stiffness):
        def energy(x):
            return xp.sum((x - load) ** 2) + stiffness * xp.sum(xp.diff(x) ** 2)

        bounds = scipy.optimize.Bounds(0, 0.8)
        return minimize(energy, np.zeros(2000), bounds=bounds, tol=1e-13).x @ np.cos(load)

    assert_close(grad(total)(50.0), (total(50.5) - total(49.5)) / 1.0, 1e-4)


# --- Compiling, and failing


def test_a_repeated_solve_with_other_numbers_compiles_nothing(monkeypatch):
    from ferrule.backends.cpu.runtime import executable

    def solve(a):
        return brentq(lambda x: x * x - a * np.ones(2).sum(), 0, a + 2)

    solve(1.0)
    monkeypatch.setattr(executable, "compile_to_llvm", None)
    assert_close(solve(8.0), 4.0)


def sqrt_or_nan(x):
    return xp.sqrt(x) + 1


FAILURES = [
    (lambda: brentq(lambda x: x * x + 1, -1, 2), ValueError, "no root in its bracket"),
    (lambda: brentq(xp.tan, 1, 2), RuntimeError, "pole"),
    (lambda: brentq(xp.log, -1, 2), ValueError, "met NaN"),
    (lambda: brentq(xp.sin, 3, 4, maxiter=2), RuntimeError, "did not converge in maxiter"),
    (lambda: brentq(xp.sin, 3, 4, xtol=-1), ValueError, "xtol must be"),
    (lambda: brentq(lambda x: x * T, 3, 4), ValueError, r"has shape \(12,\)"),
    (lambda: newton(lambda x: x * x + 1, 0.0, lambda x: 2 * x), RuntimeError, "was zero"),
    (lambda: newton(lambda x: x**4 - x * x + 1, 0.001), RuntimeError, "did not converge"),
    (lambda: root(lambda x: x * x + 1, 1.0), RuntimeError, "no step makes fun smaller"),
    (lambda: root(lambda x: x[:1], [1, 2]), ValueError, r"must have shape \(2,\)"),
    (lambda: root(xp.sin, 1j), TypeError, "is complex"),
    (lambda: root(xp.sin, 1.0, method="krylov"), NotImplementedError, "Use one of hybr, lm"),
    (lambda: root(xp.sin, 1.0, options={"band": (1, 1)}), NotImplementedError, "option band"),
    (lambda: fixed_point(lambda x: x + 1, 0.0), RuntimeError, "did not converge"),
    (lambda: least_squares(xp.sin, 2.0, bounds=(0, 1)), ValueError, "outside its bounds"),
    (lambda: least_squares(xp.sin, 1.0, bounds=(0, 2), method="lm"), ValueError, "no bounds"),
    (lambda: least_squares(xp.sin, 1.0, loss="l2"), ValueError, "no loss"),
    (lambda: least_squares(xp.sin, 1.0, verbose=2), NotImplementedError, "option verbose"),
    (lambda: minimize(xp.sin, 1.0, method="SLSQP"), NotImplementedError, "Use one of BFGS"),
    (lambda: minimize(xp.sin, 1.0, constraints={"type": "eq"}), NotImplementedError, "constraints"),
    (lambda: minimize(xp.sin, [1.0, 2.0]), ValueError, r"must have shape \(\)"),
    (lambda: minimize(None, 1.0), TypeError, "minimize takes a function"),
    (lambda: curve_fit(lambda t, *p: t, T, DATA), ValueError, "Give p0"),
    slow(lambda: root(xp.log, -1.0), ValueError, "not finite at x0"),
    slow(lambda: root(xp.exp, 0.0), RuntimeError, "did not converge"),
    slow(lambda: least_squares(sqrt_or_nan, 1.0), RuntimeError, "in the direction that it must go"),
    slow(lambda: least_squares(mgh.rosenbrock, [-1.2, 1], max_nfev=3), RuntimeError, "max_nfev"),
    slow(lambda: curve_fit(decay, T, HOLED), ValueError, "the data for NaN"),
    slow(lambda: curve_fit(decay, T, DATA, sigma=-np.eye(12)), ValueError, "positive definite"),
    slow(lambda: minimize(xp.sum, 1.0), RuntimeError, "did not converge"),
    slow(lambda: minimize(xp.sum, 1.0, method="L-BFGS-B"), RuntimeError, "did not converge"),
    slow(lambda: minimize(xp.square, 1.0, jac=xp.negative), RuntimeError, "jac is wrong"),
    slow(lambda: minimize(xp.square, 1.0, bounds=[(2, 1)]), ValueError, "above its upper"),
]


@pytest.mark.parametrize(("call", "error", "message"), FAILURES)
def test_failures_are_reported(call, error, message):
    with pytest.raises(error, match=rf"test_optimize.py:\d+: .*{message}"):
        call()


def test_a_failure_in_a_batch_names_its_example_or_spares_the_others():
    def square_root(a, throw=True):
        return brentq(lambda x: x * x - a, 0, 3, full_output=True, throw=throw)

    a = np.array([[4.0, 1.0, 4.0], [1.0, -1.0, 1.0]])
    with pytest.raises(ValueError, match="example 1 of"):
        vmap(square_root)(a[1])
    with pytest.raises(ValueError, match=r"example \(1, 1\) of"):
        jit(vmap(vmap(grad(lambda a: square_root(a)[0]))))(a)
    x, result = jit(vmap(lambda a: square_root(a, False)))(a[1])
    np.testing.assert_allclose(x, [1, np.nan, 1])
    assert result.converged.tolist() == [True, False, True]
    assert result.flag[0] == "converged" and "no root" in result.flag[1]


def _circle_and_curve(v, radius):
    x, y = v
    return np.array([math.hypot(x, y) - radius, y - math.exp(x)])


def _ramp(x, slope, corner):
    y = np.zeros_like(x)
    for i in range(len(x)):
        y[i] = slope * max(x[i] - corner, 0)
    return y


SCRIPTS = {
    "fsolve": lambda o: o.fsolve(_circle_and_curve, (1, 1), args=2, full_output=True)[0],
    "newton": lambda o: o.newton(lambda x, a, b: a * math.cos(x) - b * x, 1, args=[2, 3]),
    "curve_fit": lambda o: o.curve_fit(_ramp, [*range(7)], [0, 0, 0, 1, 3.1, 5, 7], [1, 2.2])[1],
    "Bounds": lambda o: o.minimize(lambda x: math.cosh(x[0] - 3), 0, bounds=o.Bounds(ub=1)).x,
}


@pytest.mark.parametrize("script", ["fsolve", "newton", slow("curve_fit"), slow("Bounds")])
def test_a_script_for_scipy_gives_its_results(script):
    assert_close(*(np.asarray(SCRIPTS[script](o)) for o in (optimize, scipy.optimize)), 1e-5)


def test_converting_a_function_repeats_no_effect_and_hides_no_mistake(capsys):
    def logged(x):
        ferrule.debug.print("call")
        return float(x) - 1

    _, result = brentq(logged, 0, 4, full_output=True)
    assert result.function_calls == capsys.readouterr().out.count("call")
    with pytest.raises(TypeError, match="missing 1 required"):
        brentq(lambda x, a: x - a, 0, 4)


def test_one_except_catches_every_failure():
    with pytest.raises(RuntimeError, match="no root in its bracket") as caught:
        brentq(xp.exp, 0, 1)
    assert isinstance(caught.value, ValueError)


def test_a_least_sum_of_squares_is_no_root_of_a_square_system():
    found = vmap(lambda a: root(lambda x: x * x + a, 1.0, method="lm", throw=False))(
        np.array([-4e-12, -4.0, 1.0])
    )
    assert found.success.tolist() == [True, True, False]
    np.testing.assert_allclose(found.x[:, 0], [2e-6, 2, np.nan])


def test_floats_inside_loops_and_branches_are_leaves_of_a_closure():
    def of(a, b):
        def step(_, x):
            return lax.cond(x > a, lambda: x - b, lambda: x * a)

        def function(x):
            x = lax.while_loop(lambda x: x < b, lambda x: x + a, x)
            return lax.fori_loop(0, 3, step, x)

        return extend.close_over(function, xp.ones(()))

    first, second = of(2.0, 5.0), of(3.0, 7.0)
    assert first.program is second.program
    assert (first(xp.ones(())), second(xp.full((), 2.0))) == (0, 9)
