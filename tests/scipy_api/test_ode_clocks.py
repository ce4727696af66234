"""`odeint` on any clock, and its derivatives where the field is awkward, against closed forms."""

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jacfwd, jit, lax
from ferrule.scipy.integrate import odeint

TIGHT = {"rtol": 1e-10, "atol": 1e-10}
ELAPSED = np.array([0, 128, 256])
# The dtype of the times, and the first of them.
CLOCKS = [("float64", 1.7e9), ("float64", -1e15), ("float32", 1.7e9), ("int64", 17 * 10**17 + 1)]


@pytest.mark.parametrize(("dtype", "start"), CLOCKS)
@pytest.mark.slow
def test_an_autonomous_equation_on_any_clock(dtype, start):
    def wave(rate, times):
        return odeint(lambda y, t: 1j * rate * y, 1 + 0j, times, **TIGHT).imag

    both = jit(lambda times: (wave(0.5, times), jacfwd(wave)(0.5, times)))
    for sign in 1, -1:
        elapsed = sign * ELAPSED
        values, derivatives = both(np.array(start, dtype) + elapsed.astype(dtype))
        np.testing.assert_allclose(values, np.sin(elapsed / 2), atol=1e-7)
        np.testing.assert_allclose(derivatives, elapsed * np.cos(elapsed / 2), 1e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_forced_equation_and_its_derivatives_by_the_times(dtype):
    times = (1.7e9 + ELAPSED).astype(dtype)

    def final(t, start):
        return odeint(lambda y, t: xp.cos((t - start) / 8), 0.0, t)[-1]

    value, by_times = jit(ferrule.value_and_grad(final))(times, times[0])
    np.testing.assert_allclose(value, 8 * np.sin(32), 1e-6)
    np.testing.assert_allclose(by_times, [-1, 0, np.cos(32)], 1e-6)


def test_a_single_precision_field_gets_a_time_of_its_dtype_that_keeps_its_digits():
    times = (1.7e9 + ELAPSED).astype(np.float32)

    def field(y, t):
        return lax.mul(xp.ones_like(y), xp.cos((t - times[0]) / 8))

    found = odeint(field, np.float32(0), times, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(found, 8 * np.sin(ELAPSED / 8), atol=1e-3)


def test_fast_motion_late_on_a_long_clock_and_tiny_times_at_the_end_of_one():
    def late(y, t):
        return 100j * y * xp.clip(t - 1.7e9, 0, 1)

    found = odeint(late, 1 + 0j, [0, 1.7e9 + 1])
    np.testing.assert_allclose(found[-1], np.exp(50j), 1e-4)
    np.testing.assert_allclose(odeint(lambda y, t: 1 / t, 0.0, [1, 1e-30])[-1], np.log(1e-30), 1e-6)


def test_derivatives_by_the_end_where_the_field_is_steep_at_the_start():
    def final(end):
        return odeint(lambda y, t: xp.sqrt(t), 1.0, xp.stack([0.0, end]))[-1]

    np.testing.assert_allclose([grad(final)(4.0), jacfwd(final)(4.0), jacfwd(jit(final))(4.0)], 2)


def test_second_derivatives_by_the_times():
    def final(t):
        return odeint(lambda y, t: t * y, 1.0, t, **TIGHT)[-1]

    t = np.array([0.5, 1.5])
    found = jit(ferrule.hessian(final))(t)
    np.testing.assert_allclose(found, np.e * np.array([[-0.75, -0.75], [-0.75, 3.25]]), 1e-7)


@pytest.mark.parametrize("derivative", [grad, jacfwd])
@pytest.mark.slow
def test_an_input_whose_derivative_is_nan_and_is_not_wanted(derivative):
    def final(push, power):
        return odeint(lambda y, t: push * xp.cos(20 * t) + y**power - 1, -1.0, [0.0, 2.0])[-1]

    expected = (2 * np.cos(40) + 20 * np.sin(40) - 2 * np.exp(-4)) / 404
    np.testing.assert_allclose(jit(derivative(final))(0.0, 2.0), expected, 1e-6)


def test_a_third_derivative_controls_its_own_steps():
    def final(p):
        return odeint(lambda y, t: p**3 * xp.cos(20 * t), 0.0, [0.0, 2.0])[-1]

    np.testing.assert_allclose(jit(jacfwd(jacfwd(jacfwd(final))))(0.0), 6 * np.sin(40) / 20, 1e-6)


def dosed(rate, stop):
    return odeint(lambda y, t: xp.where(t < stop, rate, 0) - y, 0.0, [0.0, 2.0])[-1]


def two_speeds(start):
    return odeint(lambda y, t: lax.cond(y < 1, lambda: 1.0, lambda: 3.0), start, [0.0, 2.0])[-1]


def test_a_derivative_through_a_jump_that_moves_is_refused():
    for refused in (lambda: jit(grad(dosed, 1))(2.0, 0.7), lambda: jacfwd(two_speeds)(0.3)):
        with pytest.raises(RuntimeError, match=r"test_ode_clocks.py.*jumps between t\[0\] and"):
            refused()


def test_a_fixed_jump_and_a_moving_kink_have_their_derivatives():
    np.testing.assert_allclose(grad(jit(dosed))(2.0, 0.7), np.exp(-1.3) - np.exp(-2), 1e-5)

    def ramp(start):
        return odeint(lambda y, t: xp.where(t > start, t - start, 0), 0.0, [0.0, 2.0])[-1]

    np.testing.assert_allclose(grad(ramp)(0.7), -1.3, 1e-5)
