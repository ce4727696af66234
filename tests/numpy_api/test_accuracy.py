"""Values and derivatives keep their digits at tiny and huge arguments, and on branch cuts."""

import functools
import itertools
import math
import operator

import mpmath as mp
import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import grad, nn

pytestmark = pytest.mark.slow


def on_xla(f):
    pytest.importorskip("jax")
    return ferrule.jit(f, backend="xla")


def everywhere(test):
    return pytest.mark.parametrize(
        "run", [lambda f: f, ferrule.jit, on_xla], ids=["eager", "cpu", "xla"]
    )(test)


# The function in mpmath, and its first two derivatives from the argument `z` and the value `w`.
FUNCTIONS = {
    "sqrt": (mp.sqrt, lambda z, w: (0.5 / w, -0.25 / w**3)),
    "expm1": (mp.expm1, lambda z, w: (mp.exp(z), mp.exp(z))),
    "log2": (lambda z: mp.log(z, 2), lambda z, w: (1 / z / mp.ln2, -1 / z**2 / mp.ln2)),
    "log1p": (mp.log1p, lambda z, w: (1 / (1 + z), -1 / (1 + z) ** 2)),
    "reciprocal": (lambda z: 1 / z, lambda z, w: (-(w**2), 2 * w**3)),
    "tan": (mp.tan, lambda z, w: (mp.sec(z) ** 2, 2 * w * mp.sec(z) ** 2)),
    "tanh": (mp.tanh, lambda z, w: (mp.sech(z) ** 2, -2 * w * mp.sech(z) ** 2)),
    "arcsin": (mp.asin, lambda z, w: (mp.sec(w), z * mp.sec(w) ** 3)),
    "arccos": (mp.acos, lambda z, w: (-mp.csc(w), -z * mp.csc(w) ** 3)),
    "arctan": (mp.atan, lambda z, w: (1 / (1 + z * z), -2 * z / (1 + z * z) ** 2)),
    "arcsinh": (mp.asinh, lambda z, w: (mp.sech(w), -z * mp.sech(w) ** 3)),
    "arccosh": (mp.acosh, lambda z, w: (mp.csch(w), -z * mp.csch(w) ** 3)),
    "arctanh": (mp.atanh, lambda z, w: (1 / (1 - z * z), 2 * z / (1 - z * z) ** 2)),
}


def points(name, dtype):
    sizes = [1e-20, 0.6, 2, 30] + ([] if name in ("expm1", "tan", "tanh") else [1e12, 3e38])
    parts = np.array([0, *sizes], np.finfo(dtype).dtype)
    parts = np.concatenate([parts, -parts])
    if dtype == "f":
        with np.errstate(all="ignore"):
            return parts[np.isfinite(getattr(np, name)(parts)) & (parts != 0)]
    grid = np.stack(np.meshgrid(parts, parts), -1).view(dtype).ravel()
    return grid[grid != 0]


@functools.cache
def exact(name, dtype):
    def off_the_cut(x):
        return mp.mpf(float(x) or math.copysign(1e-70, x))

    function, derivatives = FUNCTIONS[name]
    with mp.workdps(160):
        arguments = [mp.mpc(off_the_cut(z.real), off_the_cut(z.imag)) for z in points(name, dtype)]
        rows = [(w := function(z), *derivatives(z, w)) for z in arguments]
    return np.array(rows, complex).T


@everywhere
@pytest.mark.parametrize("dtype", ["f", "F"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_elementary_functions(run, name, dtype):
    def first(z):
        return ferrule.vjp(getattr(xp, name), z)[1](xp.ones_like(z))[0]

    def every_order(z):
        return getattr(xp, name)(z), *ferrule.jvp(first, (z,), (xp.ones_like(z),))

    limits = np.finfo(dtype)
    for found, expected in zip(
        run(every_order)(points(name, dtype)), exact(name, dtype), strict=True
    ):
        fits = abs(expected) < limits.max
        np.testing.assert_allclose(found[fits], expected[fits], 30 * limits.eps, 64 * limits.tiny)


@everywhere
def test_each_part_of_a_complex_result(run):
    def f(tiny, huge):
        return (
            xp.log1p(tiny).real,
            xp.expm1(tiny).real,
            xp.log10(1 + 1j * tiny.imag).real,
            huge / xp.conj(huge),
            xp.sign(huge),
        )

    found = run(f)(1e-18 + 1e-18j, 1.5e308 + 1.5e308j)
    expected = [1e-18, 1e-18, 0.5e-36 / np.log(10), 1j, (1 + 1j) / 2**0.5]
    np.testing.assert_allclose(found, expected, 1e-15)


def test_a_quotient_of_subnormal_numbers():
    z = np.array([3e-320 + 4e-320j])
    for divide in (xp.divide, ferrule.jit(xp.divide)):
        np.testing.assert_allclose(divide(z, 1j * z), [-1j], 1e-15)


@everywhere
def test_derivatives_of_real_functions_far_out(run):
    def f(x, far):
        return [
            grad(nn.sigmoid)(x),
            grad(grad(nn.softplus))(x),
            grad(grad(nn.sigmoid))(1 / far),
            grad(xp.arctan2)(far, far),
            grad(xp.arctan2)(1 / far, 1 / far),
            grad(xp.divide, 1)(far, far),
            grad(xp.divide, 1)(1 / far, 1 / far),
        ]

    expected = [np.exp(-50), np.exp(-50), -1e-200 / 8, 0.5e-200, 0.5e200, -1e-200, -1e200]
    np.testing.assert_allclose(run(f)(50.0, 1e200), expected, 1e-14)


@everywhere
def test_a_confident_class(run):
    def f(scores):
        loss, gradient = ferrule.value_and_grad(lambda s: -nn.log_softmax(s)[0])(scores)
        weighted = nn.logsumexp(scores, b=np.array([1, 2]))
        return loss, -gradient[0], gradient[1], nn.logsumexp(scores), weighted / 2

    np.testing.assert_allclose(run(f)(np.array([0.0, -40.0])), np.exp(-40.0), 1e-14)


def softmax_jacobians(scores):
    """Those of `softmax` and `log_softmax`, in a form that subtracts nothing."""
    weights = np.exp(scores.astype(float) - scores.max())
    p, eye = weights / weights.sum(), np.eye(len(scores))
    of_log = np.where(eye == 1, (1 - eye) @ p, -p)
    return p[:, None] * of_log, of_log


@everywhere
@pytest.mark.parametrize("jacobian", [ferrule.jacfwd, ferrule.jacrev])
@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 3e-6), (np.float64, 1e-14)])
def test_derivatives_for_a_confident_class(run, jacobian, dtype, rtol):
    def f(scores):
        return jacobian(lambda s: (0.3 * nn.softmax(s), 0.3 * nn.log_softmax(s)))(scores)

    f = run(f)
    for gap in (0, 1, 8, 15, 16, 17, 25, 35, 36, 37, 40, 70):
        for scores in ([gap, 0, -1], [0, gap, -np.inf], [gap, 0, gap]):
            scores = np.array(scores, dtype)
            expected = 0.3 * np.array(softmax_jacobians(scores))
            expected[1, np.isinf(scores)] = 0
            np.testing.assert_allclose(f(scores), expected.astype(dtype), rtol)


@everywhere
@pytest.mark.parametrize("outer", [ferrule.jacfwd, ferrule.jacrev])
def test_second_derivatives_for_a_confident_class(run, outer):
    def f(scores):
        return outer(ferrule.grad(lambda s: nn.softmax(s)[0]))(scores)

    expected = np.exp(-40.0) * np.array([[-1, 1], [1, -1]])
    np.testing.assert_allclose(run(f)(np.array([40.0, 0])), expected, 1e-14)


@everywhere
def test_the_tangent_of_log_softmax_among_many_ties(run):
    tangent = np.linspace(1, 2, 2**16, dtype=np.float32)
    found = run(lambda t: ferrule.jvp(nn.log_softmax, (0 * t,), (t,))[1])(tangent)
    np.testing.assert_allclose(found, tangent - 1.5, atol=1e-5)


@everywhere
def test_half_precision_over_many_terms(run):
    def f(x):
        spread = nn.standardize(xp.asarray([-300, 300], x.dtype))[1]
        return nn.logsumexp(x), nn.logmeanexp(x + 1), nn.log_softmax(x)[0], nn.softmax(x)[0], spread

    found = run(f)(np.zeros(2**17, np.float16))
    assert all(x.dtype == np.float16 for x in found)
    np.testing.assert_allclose(found, [17 * np.log(2), 1, -17 * np.log(2), 2.0**-17, 1], 1e-3)


def test_standardising_at_any_scale():
    x = np.outer([1e-30, 1, 1e30], [1, 3]).astype(np.float32)
    np.testing.assert_allclose(nn.standardize(x, epsilon=0), [[-1, 1]] * 3, 1e-6)


def test_interpolating_from_an_infinite_knot():
    x, knots = (
        np.array([-np.inf, -3, 0, 1, 2, 7, np.inf, np.nan]),
        np.array([-np.inf, 0, 2, np.inf]),
    )
    values = np.array([1.0, 2, 3, 4])
    np.testing.assert_array_equal(xp.interp(x, knots, values), np.interp(x, knots, values))
    by_x, by_values = grad(lambda x, v: xp.interp(x, knots, v).sum(), (0, 1))(x[1::2][:3], values)
    np.testing.assert_array_equal(by_x, [0, 0.5, 0])
    np.testing.assert_array_equal(by_values, [0, 1.5, 1.5, 0])


@pytest.mark.parametrize("std", [xp.std, xp.nanstd])
def test_a_standard_deviation_at_any_scale(std):
    for x in (np.float32([1e30, 3e30]), np.float32([1e-30, 3e-30]), np.float16([300, 900])):
        np.testing.assert_allclose(std(x), x[0], 1e-6)
        np.testing.assert_allclose(grad(std)(x), [-0.5, 0.5], 1e-6)
    curvature = ferrule.hessian(lambda x: xp.std(x) ** 2)(np.ones(2))
    np.testing.assert_allclose(curvature, [[0.5, -0.5], [-0.5, 0.5]])


def test_a_weighted_mean_in_half_precision():
    x = np.full(400, 300, np.float16)
    assert xp.average(x, weights=x) == 300


@everywhere
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_averages_of_the_largest_numbers(run, dtype):
    def results(x):
        averages = [x.mean(), x.reshape(2, 20).mean(1)[0], xp.average(x, weights=x * 0 + 3)]
        return xp.stack([*averages, (x * 1j).mean().imag]), grad(xp.mean)(x)

    largest = np.finfo(dtype).max / 2
    averages, gradient = run(results)(xp.full(40, largest))
    np.testing.assert_allclose(averages, largest, 1e-6)
    np.testing.assert_allclose(gradient, 1 / 40, 1e-6)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_what_does_not_depend_on_units(scale):
    x, y = np.array([1.0, 2, 4]), np.array([3.0, 1, 2])
    np.testing.assert_allclose(xp.corrcoef(x * scale, y), np.corrcoef(x, y))
    np.testing.assert_allclose(grad(xp.linalg.norm)(x * scale, -1), (4 / 7 / x) ** 2)


@pytest.mark.parametrize("run", [lambda f: f, ferrule.jit], ids=["eager", "cpu"])
def test_complex_quotients_of_subnormal_numbers(run):
    least = 2.0**-1074
    found = run(xp.divide)(np.array([(3 + 1j) * least]), np.array([(3 + 2j) * 2.0**-900]))
    np.testing.assert_allclose(found, (3 + 1j) / (3 + 2j) * 2.0**-174, 1e-15)


@pytest.mark.parametrize("run", [lambda f: f, ferrule.jit], ids=["eager", "cpu"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex128"])
def test_spacing_between_the_largest_numbers(run, dtype):
    top = np.finfo(dtype).max
    start, stop = np.array([[-top, 1], [top, 5]], dtype)
    values, step = run(lambda a, b: xp.linspace(a, b, 5, retstep=True))(start, stop)
    expected = np.stack([np.arange(-2, 3) / 2 * float(top), np.arange(1, 6)], 1)
    np.testing.assert_allclose(values, expected, 2 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(step, [top / 2, 1])
    by_ends = run(grad(lambda a, b: xp.linspace(a, b, 5)[1].real, (0, 1)))(start[0], stop[0])
    assert by_ends == (0.75, 0.25)


@pytest.mark.parametrize("run", [lambda f: f, ferrule.jit], ids=["eager", "cpu"])
def test_interpolating_at_any_scale(run):
    spans = [(-1.7e308, 1.5e308), (1e-300, 3e-300), (0.0, 1e300), (1.0, 3.0), (0.0, 2.0**-1060)]
    interp = run(xp.interp)
    by_values = run(grad(xp.interp, 2))
    for knots, values in itertools.product(np.array(spans), repeat=2):
        for fraction in (0, 0.25, 0.75, 1):
            x, expected = (
                float(mp.mpf(a) * (1 - fraction) + mp.mpf(b) * fraction) for a, b in (knots, values)
            )
            assert interp(x, knots, values) == pytest.approx(expected, rel=1e-14, abs=0)
        x = knots[0] * 0.75 + knots[1] * 0.25
        np.testing.assert_allclose(by_values(x, knots, values), [0.75, 0.25], 1e-14)


def complex_grid(dtype, *sizes):
    """Every pair of parts, of either sign, from zero to infinity and NaN."""
    limits = np.finfo(dtype)
    sizes = (0, 3 * limits.smallest_subnormal, 1e-9, 0.8, limits.max, np.inf, *sizes)
    parts = [sign * float(size) for size in sizes for sign in (1, -1)] + [np.nan]
    return np.array([complex(re, im) for re in parts for im in parts], dtype)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("name", ["expm1", "log1p", "sign", "divide"])
def test_complex_functions_at_the_ends_of_the_range(name, dtype):
    limits, function = np.finfo(dtype), getattr(xp, name)
    if name == "divide":
        operands = [z.ravel() for z in np.meshgrid(*[complex_grid(dtype)] * 2)]
    else:
        operands = [complex_grid(dtype, limits.tiny, 1, 2, np.log(limits.max) + 0.2)]
    close = {"rtol": 16 * limits.eps, "atol": 4 * limits.smallest_subnormal}
    eager, compiled = (np.asarray(f(*operands)) for f in (function, ferrule.jit(function)))
    finite = np.isfinite(operands).all(0)
    for ours, theirs in ((eager.real, compiled.real), (eager.imag, compiled.imag)):
        np.testing.assert_allclose(ours, theirs, **close)
        zero = finite & (theirs == 0)
        np.testing.assert_array_equal(np.signbit(ours[zero]), np.signbit(theirs[zero]))
    # mpmath has no signed zero to choose the side of a cut, and does not divide by zero.
    usable = finite & (operands[-1].imag != 0) & np.isfinite(eager)
    in_mpmath = operator.truediv if name == "divide" else getattr(mp, name)
    with mp.workprec(2200):
        points = zip(*(z[usable].tolist() for z in operands), strict=True)
        expected = np.array([complex(in_mpmath(*map(mp.mpc, point))) for point in points])
    np.testing.assert_allclose(eager[usable] / 2, expected / 2, **close)


@pytest.mark.parametrize("run", [lambda f: f, ferrule.jit], ids=["eager", "cpu"])
def test_complex_expm1_at_infinity_follows_the_standard(run):
    inf, nan = np.inf, np.nan
    cases = [
        (complex(inf, 0), complex(inf, 0)),
        (complex(inf, inf), complex(inf, nan)),
        (complex(inf, nan), complex(inf, nan)),
        (complex(-inf, inf), -1),
        (complex(-inf, nan), -1),
        (complex(nan, 0), complex(nan, 0)),
    ]
    z, expected = np.array(cases).T.copy()
    np.testing.assert_array_equal(np.asarray(run(xp.expm1)(z)).view(float), expected.view(float))
