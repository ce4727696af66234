"""Integrals against closed forms and SciPy, with their derivatives."""

import math

import numpy as np
import pytest
import scipy.integrate
import scipy.special

import ferrule
import ferrule.numpy as xp
from ferrule.scipy import integrate
from ferrule.scipy.integrate import quad, quadrature

RNG = np.random.default_rng(0)
INF, slow = np.inf, pytest.mark.slow


@pytest.mark.parametrize("name", ["simpson", "cumulative_trapezoid"])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 8])
def test_rules_on_samples(name, count):
    y, x = RNG.normal(size=(count, 2)), RNG.random((count, 2)).cumsum(0)
    extra = {"initial": 0} if name != "simpson" and count % 2 else {}
    for options in {"dx": 0.3}, {"x": x[:, 0]}, {"x": -x}:
        found, expected = (
            getattr(m, name)(y, axis=0, **options, **extra) for m in (integrate, scipy.integrate)
        )
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, atol=1e-13)


def test_the_rule_is_exact_to_its_degree():
    nodes, kronrod, gauss = quadrature._rule()
    for weights, degree in (kronrod, 31), (gauss, 19):
        moments = weights @ np.polynomial.legendre.legvander(nodes, degree + 1)
        np.testing.assert_allclose(moments[:-1], 2 * np.eye(degree + 1)[0], atol=1e-14)
        assert abs(moments[-1]) > 1e-4


def family(x, p, q, r, s):
    """One function, so that one compilation serves many integrals."""
    return abs(x) ** p * abs(1 - x) ** q * xp.exp(-r * abs(x)) * xp.cos(s * x)


def integral(a, b, *args, **options):
    return quad(family, a, b, tuple(map(np.asarray, map(float, args))), **options)


@pytest.mark.parametrize(
    ("a", "b", "args", "expected"),
    [
        (0.0, 2.0, (3, 0, 0, 0), 4),
        (2.0, 0.0, (3, 0, 0, 0), -4),
        (1.0, 1.0, (0, -1, 0, 0), 0),
        (0.0, 1.0, (0, 0, 0, 100), math.sin(100) / 100),
        (0.0, 1.0, (-0.5, 0, 0, 0), 2),
        (0.0, 1.0, (-0.95, -0.7, 0, 0), scipy.special.beta(0.05, 0.3)),
        (0.0, 3.0, (0, 1, 0, 0), 2.5),
        (0.0, INF, (-0.5, 0, 1, 0), math.sqrt(math.pi)),
        (INF, 1.0, (-1.2, 0, 0, 0), -5),
        (-INF, 0.0, (0, 0, 1, 2), 0.2),
    ],
)
def test_hard_integrals_and_their_error_estimates(a, b, args, expected):
    value, error = integral(a, b, *args)
    assert abs(value - expected) <= error <= 1.49e-8 * max(1, abs(expected))


@slow
@pytest.mark.parametrize(
    ("b", "args", "words"),
    [
        (1.0, (-1, 0, 0, 0), "did not reach"),
        (1.0, (-1.5, 0, 0, 0), "did not reach"),
        (INF, (0, 0, 0, 1), "did not reach|not finite"),
        (2.0, (0, -0.5, 0, 0), "not finite"),
    ],
)
def test_a_failure_raises(b, args, words):
    with pytest.raises(RuntimeError, match=f"test_quadrature.py.*({words})"):
        integral(0.0, b, *args)


@slow
def test_each_example_succeeds_or_fails_alone():
    def f(p, throw):
        return quad(lambda x: x**p, 0, 1, throw=throw)[0]

    powers = np.array([2.0, -2.0, -0.5])
    np.testing.assert_allclose(ferrule.vmap(lambda p: f(p, False))(powers), [1 / 3, np.nan, 2])
    with pytest.raises(RuntimeError, match="example 1 of"):
        ferrule.vmap(lambda p: f(p, True))(powers)


DERIVATIVES = {
    # The value is zero and needs one interval, but the derivative has a narrow peak.
    "peak": (
        lambda p: quad(lambda x: p / (1e-4 + x * x), -1, 2)[0],
        0.0,
        100 * (math.atan(200) + math.atan(100)),
    ),
    "ends": (
        lambda p: quad(lambda x: xp.exp(p * x), p, p * p)[0],
        2.0,
        (12 * math.exp(8) - 4 * math.exp(4)) / 2 - (math.exp(8) - math.exp(4)) / 4,
    ),
    "singular": (lambda p: quad(lambda x: (1 - x) ** (p - 1), 0, 1)[0], 0.5, -4),
    "infinite": (
        lambda p: quad(lambda x: xp.exp(-p * x * x), -INF, INF)[0],
        math.pi,
        -0.5 / math.pi,
    ),
    "kink": (lambda p: quad(lambda x: abs(x - p), 0, 1)[0], 0.3, -0.4),
    "jump": (lambda p: quad(lambda x: xp.where(x < p, x, 5), 1, 0, points=[p, 7])[0], 0.3, 4.7),
    "complex": (
        lambda p: quad(lambda x, k=1j * p: xp.exp(k * x), 0, 1, complex_func=True)[0].imag,
        math.pi,
        -2 / math.pi**2,
    ),
}


@pytest.mark.parametrize(
    "name", [n if n == "peak" else pytest.param(n, marks=slow) for n in DERIVATIVES]
)
def test_derivatives(name):
    f, p, expected = DERIVATIVES[name]
    np.testing.assert_allclose(ferrule.jit(ferrule.grad(f))(p), expected, rtol=1e-7)


@slow
@pytest.mark.parametrize(
    ("f", "b", "p", "expected"),
    [
        # The derivative is all below epsabs.
        (lambda x, p: 1 / (1 + (p / 1e10 * x) ** 2), 30, 1e10, (30 / 901 - np.arctan(30)) / 1e10),
        # Its tail overflows.
        (lambda x, p: x**3 / xp.expm1(x / p), INF, 2.0, 32 * np.pi**4 / 15),
        # Only the function's own kink leads to the peak.
        (lambda x, p: abs(x - 3.1) + p * xp.exp(-1e4 * (x - 3.1) ** 2), 10, 1.0, np.pi**0.5 / 100),
    ],
)
def test_derivatives_that_are_easily_lost(f, b, p, expected):
    np.testing.assert_allclose(ferrule.grad(lambda p: quad(f, 0, b, (p,))[0])(p), expected, 1e-7)


@slow
def test_second_derivatives():
    def f(p):
        return quad(lambda x: x ** p[0], 1, p[1])[0]

    p = np.array([1.5, 2.0])
    expected = ferrule.hessian(lambda p: (p[1] ** (p[0] + 1) - 1) / (p[0] + 1))(p)
    np.testing.assert_allclose(ferrule.jit(ferrule.hessian(f))(p), expected, rtol=1e-9)


def test_bad_input():
    with pytest.raises(NotImplementedError, match="no full_output or weight"):
        quad(xp.sin, 0, 1, weight="cos", wvar=1)
    with pytest.raises(TypeError, match="one real number"):
        quad(lambda x: 1j * x, 0, 1)
    with pytest.raises(ValueError, match="x of shape"):
        integrate.simpson(np.ones(3), np.ones(4))
