"""`solve_ivp` against SciPy and closed forms, and its derivatives against differences."""

import math

import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
from transforms.support import assert_close, equations, numerical_jacobian

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jacfwd, jacrev, jit, lax, vmap
from ferrule.scipy.integrate import solve_ivp
from ferrule.scipy.optimize import curve_fit

TIGHT = {"rtol": 1e-10, "atol": 1e-12}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def event(function, **attributes):
    vars(function).update(attributes)
    return function


def predators(t, y, rate):
    return [y[0] * (rate - y[1]), y[1] * (y[0] - 0.8) + 0.1 * np.sin(t)]


@pytest.mark.parametrize("method", ["RK45", slow("RK23"), slow("DOP853")])
def test_an_explicit_pair_takes_scipys_steps_in_either_direction(method):
    events = [lambda t, y, rate: y[0] - 1, event(lambda t, y, rate: y[1] - rate, direction=-1)]
    for span in (0, 20), (3, -9):
        options = {"dense_output": True, "events": events, "args": (1.2,)}
        ours, theirs = (
            solve(predators, span, [1.1, 0.5], method, **options)
            for solve in (solve_ivp, scipy.integrate.solve_ivp)
        )
        assert ours.keys() == theirs.keys()
        for field in "t", "y", "t_events", "y_events", "status", "success":
            assert_close(ours[field], theirs[field], 1e-7)
        between = np.linspace(*span, 7)
        assert_close((ours.sol(between), ours.sol(1)), (theirs.sol(between), theirs.sol(1)), 1e-7)


def robertson(t, y, k=(0.04, 3e7, 1e4)):
    a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return [c - a, a - b - c, b]


def hires(t, y):
    bound = 280 * y[5] * y[7]
    return [
        -1.71 * y[0] + 0.43 * y[1] + 8.32 * y[2] + 0.0007,
        1.71 * y[0] - 8.75 * y[1],
        -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
        8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
        -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6],
        -bound + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6],
        bound - 1.81 * y[6],
        1.81 * y[6] - bound,
    ]


def van_der_pol(t, y):
    return [y[1], 1000 * (1 - y[0] ** 2) * y[1] - y[0]]


STIFF = [  # the start, the times, `atol`, and the most steps
    slow(robertson, [1, 0, 0], np.logspace(-5, 11, 17), np.array([1e-14, 1e-20, 1e-14]), 800),
    slow(hires, [1, 0, 0, 0, 0, 0, 0, 0.0057], np.linspace(10, 321.8122, 9), 1e-12, 500),
    slow(van_der_pol, [2, 0], np.linspace(100, 3000, 9), 1e-11, 2500),
]


@pytest.mark.parametrize(("f", "y0", "times", "atol", "steps"), STIFF)
def test_stiff_problems(f, y0, times, atol, steps):
    problem = f, (0, times[-1]), y0
    found = solve_ivp(*problem, "Radau", times, rtol=1e-7, atol=atol)
    expected = scipy.integrate.solve_ivp(*problem, "LSODA", times, rtol=1e-12, atol=atol / 1e4)
    np.testing.assert_allclose(found.y, expected.y, 3e-6, np.max(atol) / 5)
    assert found.nlu < steps


def test_the_stiff_method_is_accurate_between_its_steps():
    # The ends of very long steps would be accurate here, and the curves between them would not.
    times = np.linspace(0, 10, 101)
    for rate in 1e7, 0.0:
        found = solve_ivp(
            lambda t, y, rate: rate * (np.sin(t) - y) + np.cos(t),
            *((0, 10), [0], "BDF", times),
            **{"args": (rate,), "rtol": 1e-7, "atol": 1e-7},
        )
        assert_close(found.y[0], np.sin(times), 1e-6)


@pytest.mark.slow
def test_stiff_derivatives_by_the_rates_the_start_and_the_times():
    def f(p, solve=solve_ivp, method="LSODA", rtol=1e-8):
        rates, times = p[:3] * np.array([0.04, 3e7, 1e4]), p[5] * np.array([0.01, 1, 40])
        span, y0 = (p[4] - 1, 100), [p[3], 0, 0]
        times = times + 0.1
        return solve(robertson, span, y0, method, times, args=(rates,), rtol=rtol, atol=1e-14).y

    p = np.ones(6)
    expected = numerical_jacobian(lambda p: f(p, scipy.integrate.solve_ivp, rtol=1e-12), p, 1e-4)
    units = np.array([1, 1e-5, 1])[:, None, None]
    assert_close(jit(jacrev(f))(p) / units, expected / units, 1e-5)


@pytest.mark.slow
def test_a_second_derivative_of_a_stiff_solve():
    def final(k):
        field = lambda t, y: [-k * y[0], 1e6 * (y[0] - y[1])]  # noqa: E731
        return solve_ivp(field, (0, 2), [1, 1], "Radau", [2], **TIGHT).y[0, 0]

    assert_close(jit(jacfwd(jacfwd(final)))(0.5), 4 * np.exp(-1), 1e-7)


@pytest.mark.slow
def test_the_stiff_method_in_other_dtypes_and_from_an_infinite_slope():
    spinning = solve_ivp(lambda t, z: 1j * abs(z) ** 2 * z, (0, 1), [2 + 0j], "BDF", [1], **TIGHT)
    assert_close(spinning.y, np.array([[2 * np.exp(4j)]]), 1e-8)
    single = solve_ivp(robertson, (0, 40), np.float32([1, 0, 0]), "Radau", [40])
    assert single.y.dtype == np.float32
    assert_close(single.y[0], np.array([0.7158271]), 1e-3)
    rooted = solve_ivp(lambda t, y: [1, np.sqrt(y[0] * t)], (0, 2), [0, 0], "BDF", [2], **TIGHT)
    assert_close(rooted.y[:, 0], np.array([2, 2]), 1e-8)


@pytest.mark.slow
def test_a_large_stiff_system_forms_no_dense_jacobian():
    n = 1000
    mode = np.sin(np.pi * np.arange(1, n + 1) / (n + 1))
    rate = (2 * (n + 1) * np.sin(np.pi / (2 * n + 2))) ** 2

    def left(conductivity):
        def heat(t, u):
            return conductivity * (n + 1) ** 2 * xp.diff(xp.pad(u, 1), 2)

        return solve_ivp(heat, (0, 1), mode, "BDF", [1], rtol=1e-6, atol=1e-8).y.sum() / mode.sum()

    both = ferrule.value_and_grad(left)
    assert_close(both(0.1), (np.exp(-rate / 10), -rate * np.exp(-rate / 10)), 1e-5)
    program = ferrule.make_program(both)(0.1)
    assert max(x.type.size for e in equations(program) for x in e.outputs) < n * n / 20


# --- Events

GROUND = event(lambda t, y, g: y[0], terminal=True, direction=-1)


def bounces(p):
    """The first three times at which a ball lands, from its height, gravity and restitution."""

    def fly(state, _):
        t, y = state
        flight = solve_ivp(lambda t, y, g: [y[1], -g], (t, 99), y, events=GROUND, args=(p[1],))
        t = flight.t_events[0][0]
        return (t, xp.stack([0, -p[2] * flight.y[1, -1]])), t

    return lax.scan(fly, (0.0, xp.stack([p[0], 0])), length=3)[1]


def exact_bounces(p):
    return xp.sqrt(2 * p[0] / p[1]) * (2 * xp.cumsum(p[2] ** np.arange(3)) - 1)


@pytest.mark.parametrize("transform", [vmap, slow(jacrev), slow(lambda f: jacfwd(jacfwd(f)))])
def test_the_times_of_a_bouncing_ball(transform):
    p = np.array([[10, 9.8, 0.8], [1, 1.6, 0.5]])
    p = p if transform is vmap else p[0]
    assert_close(jit(transform(bounces))(p), transform(exact_bounces)(p), 1e-8)


@pytest.mark.slow
def test_a_terminal_event_cuts_the_times_and_the_later_events():
    events = [event(lambda t, y: y[0], terminal=2), lambda t, y: t - 4.7, lambda t, y: t - 4.72]
    problem = lambda t, y: [y[1], -y[0]], (0, 10), [1, 0], "RK45", np.arange(10)
    ours, theirs = (f(*problem, events=events) for f in (solve_ivp, scipy.integrate.solve_ivp))
    assert [len(t) for t in ours.t_events] == [2, 1, 0] and ours.status == 1
    assert_close((ours.t, ours.y, ours.t_events), (theirs.t, theirs.y, theirs.t_events))


@pytest.mark.slow
def test_derivatives_of_events_that_go_on_and_of_dense_output():
    def f(p):
        swing = solve_ivp(
            lambda t, y: [y[1], -(p[0] ** 2) * y[0]],
            *((0, 4 * p[2]), [1, 0]),
            **{"events": lambda t, y: y[0] - p[1], "dense_output": True, **TIGHT},
        )
        ends = swing.sol(p[2])[0], swing.y[0, -1], swing.t[-1]
        return xp.stack([swing.t_events[0][1], swing.y_events[0][0, 1], *ends])

    def exact(p):
        event = (2 * np.pi - xp.arccos(p[1])) / p[0], -p[0] * xp.sqrt(1 - p[1] ** 2)
        return xp.stack([*event, xp.cos(p[0] * p[2]), xp.cos(4 * p[0] * p[2]), 4 * p[2]])

    p = np.array([2.0, 0.3, 1.1])
    assert_close(jit(jacrev(f))(p), jacrev(exact)(p), 1e-7)


# --- Batches, room and failure


def growth(rate, **options):
    return solve_ivp(lambda t, y: rate * y * y, (0, 2), [1], **options)


def test_each_example_takes_its_own_steps_and_fails_alone():
    rates = np.array([0.1, 1.0, -30.0])
    with pytest.raises(RuntimeError, match=r"test_solve_ivp.py.*stalled.*example 1 of the batch"):
        vmap(lambda rate: growth(rate, t_eval=[2], **TIGHT).y)(rates)
    batch = vmap(lambda rate: growth(rate, t_eval=[2], throw=False, **TIGHT))(rates)
    assert batch.success.tolist() == [True, False, True] and batch.status.tolist() == [0, -1, 0]
    np.testing.assert_allclose(batch.y.ravel(), [1.25, np.nan, 1 / 61], 1e-8)
    assert batch.nfev[0] < batch.nfev[2]


@pytest.mark.slow
def test_a_failed_example_has_an_event_of_nan():
    def doubling(rate):
        return growth(rate, events=lambda t, y: y[0] - 2, throw=False, **TIGHT).t_events[0][0]

    np.testing.assert_allclose(jit(vmap(doubling))(np.array([0.4, 1.0])), [1.25, np.nan])


@pytest.mark.slow
def test_a_failed_example_leaves_the_gradient_of_the_others():
    def total(scale):
        batch = vmap(lambda rate: growth(scale * rate, t_eval=[2], throw=False, **TIGHT))(
            np.array([0.1, 1.0])
        )
        return xp.where(batch.success, batch.y.ravel(), 0).sum()

    assert_close(jit(grad(total))(1.0), 0.2 / 0.8**2, 1e-7)


@pytest.mark.slow
def test_room_grows_outside_jit_and_is_checked_inside():
    def clock(step, **options):
        ticks = {"events": lambda t, y: np.sin(np.pi * (y[0] + 0.5)), "max_step": step}
        return solve_ivp(lambda t, y: 1, (0, 100), [0], **ticks, **options)

    found = clock(0.02)
    assert len(found.t) > 5000
    assert_close(found.t_events[0], np.arange(100) + 0.5)
    with pytest.raises(RuntimeError, match="Raise max_events"):
        jit(lambda step: clock(step).y)(0.5)
    compiled = jit(lambda step: clock(step, max_events=100, max_steps=300))
    assert compiled(0.5).t.shape == clock(0.5).t.shape
    with pytest.raises(RuntimeError, match="Raise max_steps"):
        compiled(0.1)


def test_a_repeated_solve_with_other_numbers_compiles_nothing(monkeypatch):
    from ferrule.backends.cpu.runtime import executable

    found = []
    for rate in 0.1, 0.2:
        found.append(growth(rate, t_eval=[2], rtol=rate * 1e-7, atol=0).y[0, 0])
        monkeypatch.setattr(executable, "compile_to_llvm", None)
    assert_close(found, [1 / 0.8, 1 / 0.6], 1e-7)


def solve_growth(span=(0, 2), y0=(1,), **options):
    return solve_ivp(lambda t, y: y, span, y0, **{"t_eval": [1, 2]} | options)


FAILURES = [
    ({"t_eval": [2, 1]}, ValueError, "sorted"),
    ({"t_eval": [1, 3]}, ValueError, "within it"),
    ({"span": (0, np.inf)}, ValueError, "must be finite"),
    ({"y0": [np.nan]}, ValueError, "not finite"),
    ({"rtol": -1}, ValueError, "from 0 up"),
    ({"max_step": 0}, ValueError, "above 0"),
    ({"atol": [1, 2]}, ValueError, r"atol of solve_ivp has shape \(2,\)"),
    ({"span": (0, 1, 2)}, ValueError, r"must have shape \(2,\)"),
    ({"y0": 1.0}, ValueError, "Give a vector"),
    ({"args": 1.0}, TypeError, "must be a tuple"),
    ({"method": "Euler"}, NotImplementedError, "Use one of RK45"),
    ({"min_step": 0.1}, NotImplementedError, "option min_step"),
    ({"events": event(lambda t, y: t, terminal=1.5)}, ValueError, "whole number"),
    ({"max_steps": 0}, ValueError, "at least 1"),
]


@pytest.mark.parametrize(("options", "error", "message"), FAILURES)
def test_failures_are_reported(options, error, message):
    with pytest.raises(error, match=rf"test_solve_ivp.py:\d+: .*{message}"):
        solve_growth(**options)


@pytest.mark.slow
def test_a_stiff_model_is_fitted_as_scipy_fits_it():
    times = np.logspace(-1, 4, 12)

    def model(solve):
        def left(t, a, b):
            rates = 0.04 * np.exp(a), 3e7, 1e4 * np.exp(b)
            options = {"args": (rates,), "rtol": 1e-9, "atol": 1e-13}
            return solve(robertson, (0, 1e4), [1, 0, 0], "LSODA", t, **options).y[0]

        return left

    theirs = model(scipy.integrate.solve_ivp)
    data = theirs(times, 0.3, -0.2) + 0.01 * np.random.default_rng(0).normal(size=times.size)
    expected = scipy.optimize.curve_fit(theirs, times, data, [0.1, 0.1], epsfcn=1e-8)
    assert_close(curve_fit(model(solve_ivp), times, data, [0.1, 0.1]), expected, 1e-4)


def test_a_function_written_for_numpy_is_converted_and_ends_at_an_event_of_an_endless_span():
    def thrown(t, y, drag):
        rates = np.zeros(2)
        rates[0] = y[1]
        rates[1] = -1 - drag * math.fabs(y[1]) if y[1] > 0 else -1
        return rates

    ground = event(lambda t, y, drag: float(y[0]), terminal=True, direction=-1)
    for drag in 0.5, 0.25:
        ours, theirs = (
            solve(thrown, (0, np.inf), [1, 2], events=ground, args=(drag,), **TIGHT)
            for solve in (solve_ivp, scipy.integrate.solve_ivp)
        )
        assert_close(ours.t_events[0], theirs.t_events[0], 1e-7)


@pytest.mark.slow
def test_a_failed_example_has_nan_derivatives_which_a_mask_keeps_from_the_others():
    def blown(rate, start):
        return solve_ivp(lambda t, y: rate * y * y, (0, 1), [start], t_eval=[1], throw=False)

    def masked(rate, start):
        result = blown(rate, start)
        return xp.where(result.success, result.y[0, 0], 0)

    starts = np.array([0.5, 5.0])
    each = jit(vmap(grad(lambda *x: blown(*x).y[0, 0]), (None, 0)))(1.0, starts)
    np.testing.assert_allclose(each, [1, np.nan], 1e-3)
    total = jit(grad(lambda rate: vmap(masked, (None, 0))(rate, starts).sum()))(1.0)
    np.testing.assert_allclose(total, 1, 1e-3)
