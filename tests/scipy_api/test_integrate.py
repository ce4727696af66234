"""`odeint` against closed forms and SciPy."""

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from transforms.support import assert_close, numerical_jacobian

import ferrule
import ferrule.numpy as fnp
from ferrule import grad, hessian, jacfwd, jacrev, jit, vmap
from ferrule.scipy.integrate import odeint, trapezoid

T = np.array([0.0, 0.3, 0.3, 1.1, 2.0])


def decay(y, t, rate):
    return -rate * y


def predators(y, t, rates):
    return [y[0] * (rates[0] - y[1]), y[1] * (y[0] - rates[1]) + 0.1 * np.sin(t)]


def by_scipy(y0, times, rates):
    span, options = times[[0, -1]], {"rtol": 1e-12, "atol": 1e-12, "args": (rates,)}
    return scipy.integrate.solve_ivp(
        lambda t, y, rates: predators(y, t, rates), span, y0, "DOP853", times, **options
    ).y.T


@pytest.mark.parametrize("times", [np.linspace(0, 10, 301), np.array([3.0, 2.9, -1.0])])
def test_values_in_either_direction(times):
    y0, rates = np.array([1.0, 0.5]), np.array([1.2, 0.8])
    got = odeint(predators, y0, times, rates, rtol=1e-10, atol=1e-10)
    assert_close(got, by_scipy(y0, times, rates), 2e-8)


@pytest.mark.parametrize("jacobian", [jacfwd, jacrev])
def test_derivatives_by_the_start_the_times_and_the_arguments(jacobian):
    point = np.array([1.0, 0.5, 0.1, 0.7, 3.0, 1.2, 0.8])
    got = jit(jacobian(lambda p: odeint(predators, p[:2], p[2:5], p[5:])))(point)
    assert_close(got, numerical_jacobian(lambda p: by_scipy(p[:2], p[2:5], p[5:]), point), 1e-6)


@pytest.mark.parametrize("second", [hessian, lambda f: jacrev(grad(f))])
@pytest.mark.slow
def test_second_derivatives_where_the_solution_and_its_derivatives_are_zero(second):
    def f(p):
        return odeint(lambda y, t: p[0] * p[1] * fnp.cos(20 * t) - y, 0.0, fnp.stack([0, p[2]]))[1]

    mixed = (np.cos(40) + 20 * np.sin(40) - np.exp(-2)) / 401
    expected = np.array([[0, mixed, 0], [mixed, 0, 0], [0, 0, 0]])
    assert_close(jit(second(f))(np.array([0.0, 0.0, 2.0])), expected, 2e-7)


@pytest.mark.parametrize("jacobian", [jacfwd, jacrev])
def test_derivatives_of_a_constant_solution(jacobian):
    matrix = np.array([[0.0, 5.0, 0.0], [-5.0, 0.0, 1.0], [0.0, 0.0, -80.0]])
    got = jacobian(lambda y0: odeint(lambda y, t: matrix @ y, y0, T))(np.zeros(3))
    assert_close(got, np.array([scipy.linalg.expm(matrix * t) for t in T]), 5e-7)


@pytest.mark.slow
def test_vmap_over_every_argument_inside_and_outside_grad():
    def f(y0, end, rate, tolerance):
        return odeint(decay, y0, fnp.stack([0, end]), rate, rtol=tolerance)[-1]

    args = y0, end, rate, _ = np.array([[1, 2, 0], [1, 0, -2], [0.5, 9, 3], [1e-8, 1e-9, 1e-10]])
    factor = np.exp(-rate * end)
    derivatives = factor, -rate * y0 * factor, -end * y0 * factor
    assert_close(vmap(f)(*args), y0 * factor, 1e-6)
    assert_close(vmap(grad(f, (0, 1, 2)))(*args), derivatives, 1e-6)
    assert_close(grad(lambda *xs: vmap(f)(*xs).sum(), (0, 1, 2))(*args), derivatives, 1e-6)


@pytest.mark.parametrize(
    ("dtype", "rate", "tolerance"),
    [(np.float32, 1.5, 1e-5), (np.complex128, 1 + 4j, 2e-7)],
)
def test_other_dtypes(dtype, rate, tolerance):
    def both(rate):
        return ferrule.vjp(lambda rate: odeint(decay, dtype(2), T, rate), rate)

    ys, pull = jit(both)(dtype(rate))
    (derivative,) = pull(np.ones(len(T), dtype))
    assert ys.dtype == derivative.dtype == dtype
    assert_close((ys, derivative), (2 * np.exp(-rate * T), -2 * T @ np.exp(-rate * T)), tolerance)


def test_trees_integers_and_other_arguments():
    def f(y, t, name, options):
        return {"x": y[name] * options["speed"], "v": -y["x"], "still": fnp.zeros((2, 0))}

    ys = odeint(f, {"x": 1, "v": 0, "still": np.zeros((2, 0))}, [0, 1, 2], "v", {"speed": 1})
    assert_close((ys["x"], ys["v"]), (np.cos([0, 1, 2]), -np.sin([0, 1, 2])), 1e-7)
    assert ys["still"].shape == (3, 2, 0)


def test_starts_and_derivatives_as_scipy_takes_them():
    found = odeint(lambda y, t: fnp.array([y[1], -y[0]]), [1, 0], [0, 1])
    np.testing.assert_allclose(found, [[1, np.cos(1)], [0, -np.sin(1)]], 1e-6)
    np.testing.assert_allclose(odeint(lambda y, t: 2 * t, np.zeros(1), [0, 3]), [[0], [9]])


def test_one_time_gives_the_start():
    assert ferrule.value_and_grad(lambda y: odeint(decay, y, [5.0], 1.0).sum())(2.0) == (2.0, 1.0)


def test_symbolic_sizes():
    f = jit(grad(lambda y, t: odeint(decay, y, t, 1.0).sum()), shapes=("n", "m"))
    for size, times in [(3, T), (1, T[:1])]:
        assert_close(f(np.ones(size), times), np.full(size, np.exp(-times).sum()), 1e-7)


def test_output_times_cost_no_steps_and_hmax_bounds_them():
    seen = []

    def f(y, t):
        ferrule.debug.callback(lambda t: seen.append(float(t)), t)
        return -y

    def visits(times, **options):
        seen.clear()
        odeint(f, 1.0, times, **options)
        return seen.copy()

    assert visits([0.0, 2.0]) == visits(np.linspace(0, 2, 500))
    assert max(seen) == 2.0
    assert np.diff(np.unique(visits([0.0, 2.0], hmax=0.02))).max() < 0.0101


def test_a_step_beyond_the_domain_poisons_no_gradient():
    def level(y0):  # a draining tank, nearly empty at the end
        return odeint(lambda y, t: -fnp.sqrt(y), y0, [0.0, 1.999], rtol=1e-4, atol=1e-4)[1]

    assert_close(grad(level)(1.0), 0.0005, 1e-3)


def test_a_func_may_ask_for_parameters():
    @ferrule.nn.parametrized
    def layer(y):
        return -ferrule.nn.parameter("rate", (), lambda key, shape: fnp.ones(shape)) * y

    @ferrule.nn.parametrized
    def model(y):
        return odeint(lambda y, t: layer(y), y, [0.0, 1.0])[1]

    derivatives = grad(model.apply)(model.init_parameters(1.0, key=ferrule.random.key(0)), 1.0)
    assert_close(derivatives["layer"]["rate"], -np.exp(-1), 1e-7)


def blow_up(y, t):
    return y * y


FAILURES = [
    (
        blow_up,
        T,
        {},
        RuntimeError,
        r"test_integrate.py:\d+: odeint stalled between t\[2\] and t\[3",
    ),
    (lambda y, t: 1 + 0 * fnp.sqrt(1.5 - y), T, {}, RuntimeError, "stalled"),
    (lambda y, t: 1e-9 + 0 * fnp.sqrt(1 - y), T, {}, RuntimeError, "stalled"),
    (lambda y, t: -y, T + 1, {"hmax": 1e-20}, RuntimeError, "stalled"),
    (lambda y, t: -1e4 * y, T, {"mxstep": 50}, RuntimeError, r"mxstep steps between t\[0\]"),
    (blow_up, [0, 0.2, 0.1], {}, ValueError, "only rise or only fall"),
    (blow_up, [0, np.inf], {}, ValueError, "must be finite"),
    (blow_up, [0, np.nan, 1], {}, ValueError, "must be finite"),
    (blow_up, T, {"rtol": -1}, ValueError, "from 0 up"),
    (blow_up, T, {"hmax": 0}, ValueError, "above 0"),
    (blow_up, T, {"atol": T}, ValueError, "Give one number"),
    (blow_up, 2.0, {}, ValueError, "vector of times"),
    (blow_up, [], {}, ValueError, "vector of times"),
    (blow_up, T * 1j, {}, TypeError, "t of odeint"),
    (lambda y, t: T, T, {}, ValueError, r"returned float64\[5\] for y0"),
    (lambda y, t: {"y": y}, T, {}, TypeError, "an array of derivatives for each leaf"),
    (lambda y, t: 1j * y, T, {}, TypeError, "Make y0 complex"),
    (None, T, {}, TypeError, "odeint takes a function"),
]


@pytest.mark.parametrize(("func", "times", "options", "error", "message"), FAILURES)
def test_failures_are_reported(func, times, options, error, message):
    with pytest.raises(error, match=message):
        odeint(func, 1.0, times, **options)


def test_a_compiled_gradient_reports_failure_and_nan_gives_nan():
    derivatives = jit(vmap(grad(lambda y: odeint(blow_up, y, T).sum())))
    with pytest.raises(RuntimeError, match="stalled"):
        derivatives(np.array([0.1, 1.0]))
    assert np.isnan(derivatives(np.array([0.1, np.nan]))).tolist() == [False, True]


def test_trapezoid():
    y = np.random.default_rng(0).normal(size=(5, 2))
    assert_close(trapezoid(y, T, axis=0), scipy.integrate.trapezoid(y, T, axis=0))
    assert_close(trapezoid(y, dx=0.5), scipy.integrate.trapezoid(y, dx=0.5))
