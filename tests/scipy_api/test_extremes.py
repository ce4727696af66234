"""Special functions and distributions at the edges, where public bug reports found others wrong.

The sweep in `tests/accuracy` covers the inside of each domain from 1e-20 to 1e20. These are its
ends, what lies beyond that range, and results that are better than their conditioning requires.
"""

import math

import mpmath
import numpy as np
import pytest
import scipy.special
import scipy.stats

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jacfwd, lax
from ferrule.scipy import special, stats

pytestmark = pytest.mark.slow

INF, F32, LOG_TWO, PEAK = math.inf, np.float32, math.log(2), 1 / math.sqrt(2 * math.pi)
NDTR = scipy.special.ndtr(-2.0)


def exactly(formula):
    with mpmath.workdps(200):
        return float(formula(mpmath))


# A function, its arguments, and the right value
VALUES = [
    (stats.beta.sf, (1e-17, 0.05, 0.05), 0.9291018405696139),
    (stats.beta.logsf, (1e-300, 1, 3), -3e-300),
    (stats.beta.logcdf, (1e-300, 3, 1), 3 * math.log(1e-300)),
    (stats.beta.cdf, (0.5, 1e300, 1e300), 0.5),
    (stats.beta.logpdf, (1 - 2.0**-40, 100, 1), math.log(100) + 99 * math.log1p(-(2.0**-40))),
    (stats.t.cdf, (F32(-2), F32(1e8)), NDTR),
    *((stats.t.cdf, (-2.0, df), NDTR) for df in (1e13, 1e17, 1e300, INF)),
    (stats.t.logsf, (1e200, 1), -math.log(math.pi * 1e200)),
    (stats.t.logsf, (50.0, INF), scipy.special.log_ndtr(-50)),
    (stats.t.logpdf, (1e200, 1), -math.log(math.pi) - 2 * math.log(1e200)),
    (stats.t.logpdf, (F32(1e30), F32(1)), -math.log(math.pi) - 2 * math.log(1e30)),
    (stats.t.pdf, (0.0, INF), PEAK),
    *(
        (stats.poisson.logpmf, (mean, mean), -0.5 * math.log(2 * math.pi * float(mean)))
        for mean in (F32(1e7), F32(1e35), 5e15, 1e300)
    ),
    (stats.poisson.logpmf, (0, 1e-300), -1e-300),
    (stats.poisson.logcdf, (5, 1000.0), -970.243707846241),
    (stats.poisson.logsf, (1, 1e-200), 2 * math.log(1e-200) - LOG_TWO),
    *((stats.betabinom.logpmf, (3, 10, a, a), math.log(120 / 1024)) for a in (1e12, 1e16, 1e100)),
    (stats.betabinom.logpmf, (0, 10, 1, 1e20), -1e-19),
    (stats.binom.logpmf, (0, 10, 1e-30), -1e-29),
    (stats.binom.logpmf, (5e17, 1e18, 0.5), -0.5 * math.log(math.pi * 5e17)),
    (stats.binom.cdf, (0, 1e20, 1e-20), math.exp(-1)),
    (stats.binom.logsf, (1999, 2000, 0.5), -2000 * LOG_TWO),
    (stats.nbinom.logsf, (2000, 1, 0.5), -2001 * LOG_TWO),
    (stats.binom.cdf, (1, 9e7, 1e-8), math.exp((9e7 - 1) * math.log1p(-1e-8)) * (1.9 - 1e-8)),
    (stats.nbinom.sf, (0, 1e-20, 0.5), 1e-20 * LOG_TWO),
    (stats.geom.logcdf, (3, 1e-300), math.log(3e-300)),
    (stats.gamma.logsf, (800.0, 2.0), math.log(801) - 800),
    (stats.gamma.logsf, (F32(200), F32(2)), math.log(201) - 200),
    (stats.gamma.logsf, (1e300, 2.0), -1e300),
    (
        stats.gamma.logpdf,
        (1e-300, 1e30),
        exactly(lambda m: 1e30 * m.log(1e-300) - m.loggamma(1e30)),
    ),
    (stats.gamma.cdf, (1e300, 1e300), 0.5),
    (stats.gamma.pdf, (8e-298, 1, 0, 1e-300), exactly(lambda m: m.exp(-800) / 1e-300)),
    (stats.chi2.logcdf, (1e-200, 4), 2 * math.log(1e-200) - 3 * LOG_TWO),
    (stats.invgamma.logcdf, (1e-3, 1), -1000),
    (stats.halfnorm.logsf, (50.0,), scipy.special.log_ndtr(-50) + LOG_TWO),
    (stats.gennorm.logsf, (40.0, 2), scipy.special.log_ndtr(-40 * math.sqrt(2))),
    (stats.gennorm.cdf, (0.5, 1e16), 0.75),
    (stats.expon.logcdf, (F32(1e-30), F32(0), F32(1e30)), math.log(1e-60)),
    (stats.gumbel_r.logsf, (800.0,), -800),
    (stats.gumbel_l.logcdf, (-800.0,), -800),
    (stats.weibull_min.logcdf, (1e-10, 50), 50 * math.log(1e-10)),
    (stats.cauchy.logsf, (1e300,), -math.log(math.pi * 1e300)),
    (stats.truncnorm.logpdf, (0.0, -1e-14, 1e-14), -math.log(2e-14)),
    (stats.truncnorm.cdf, (1 + 2.0**-50, 1, 1 + 2.0**-48), 0.25),
    (stats.truncnorm.logpdf, (1e10, 1e10, INF), math.log(1e10)),
    (stats.truncnorm.logsf, (1.0, -INF, INF), scipy.special.log_ndtr(-1)),
    (stats.truncnorm.cdf, (-2.0, -INF, 0), 2 * NDTR),
    (stats.multivariate_normal.logpdf, (F32(1e20), F32(0), F32(1e38)), -50 + math.log(PEAK / 1e19)),
    (
        stats.multinomial.logpmf,
        (np.array([5e15, 5e15]), 1e16, np.array([0.5, 0.5])),
        -0.5 * math.log(math.pi * 5e15),
    ),
    (
        stats.dirichlet.logpdf,
        (np.array([0.5, 0.5]), np.array([1e16, 1e16])),
        0.5 * math.log(4e16 / math.pi),
    ),
    (special.gammainc, (1e8, 1e8 - 5e4), 2.8546421399586261e-07),
    (special.betaincinv, (1.0, 0.06, 1e-17), 1e-17 / 0.06),
    (special.hyp1f1, (228.0, 1.0, -0.9), exactly(lambda m: m.hyp1f1(228, 1, -0.9))),
    (special.hyp2f1, (-1.0, 1.0, 1e-16, 0.5), 1 - 0.5e16),
    (special.beta, (-3.0, 2.0), 1 / 6),
    (special.beta, (3.0, -3.0), -1 / 3),
    (special.betaln, (-3000.0, 1.0), -math.log(3000)),
    (special.betaln, (-3.0, 0.5), INF),
    (special.betaln, (-3.0, -1.0), INF),
    (special.comb, (1029, 514), float(math.comb(1029, 514))),
    (special.kl_div, (1.0, 1 + 2.0**-40), 2.0**-81),
    (special.rel_entr, (1e-300, 1e300), -2e-300 * math.log(1e300)),
    (special.i0, (712.0,), exactly(lambda m: m.besseli(0, 712))),
    (special.expi, (715.0,), exactly(lambda m: m.ei(715))),
    (special.k0, (700.0,), exactly(lambda m: m.besselk(0, 700))),
    (special.j0, (1e20,), exactly(lambda m: m.besselj(0, 1e20))),
    (special.polygamma, (100, 1e4), exactly(lambda m: m.psi(100, 1e4))),
    (special.zeta, (2.0, -1e15 - 0.5), math.pi**2),
    (special.hyp1f1, (2.0, 2.0, -1e12), 0),
    (special.hyp1f1, (1.0, 2.0, -1e300), 1e-300),
    (special.hyp2f1, (10, 5, -300.5, 0.5), exactly(lambda m: m.hyp2f1(10, 5, -300.5, 0.5))),
    (special.hyp2f1, (20, 30, 200, 1.0), exactly(lambda m: m.hyp2f1(20, 30, 200, 1))),
]

COUNTS, PROPORTIONS = np.arange(3), np.array([0.0, 1.0])
SPACING = scipy.stats.gennorm.pdf(8, 3) / scipy.stats.gennorm.sf(8, 3)

# A function of one argument, a point, and the first and second derivatives there
DERIVATIVES = [
    (lambda mu: stats.poisson.pmf(COUNTS, mu), 0.0, [-1, 1, 0], [1, -2, 1]),
    (lambda mu: stats.poisson.pmf(COUNTS, mu), 1e-200, [-1, 1, 1e-200], [1, -2, 1]),
    (lambda mu: stats.poisson.cdf(COUNTS, mu), 0.0, [-1, 0, 0], [1, -1, 0]),
    (lambda mu: stats.poisson.logcdf(COUNTS, mu), 0.0, [-1, 0, 0], [0, -1, 0]),
    (lambda mu: stats.poisson.pmf(50, mu), 0.0, 0, 0),
    (lambda p: stats.binom.pmf(COUNTS, 3, p), 0.0, [-3, 3, 0], [6, -12, 6]),
    (lambda p: stats.binom.pmf(3 - COUNTS, 3, p), 1.0, [3, -3, 0], [6, -12, 6]),
    (lambda p: stats.binom.cdf(COUNTS, 3, p), 0.0, [-3, 0, 0], [6, -6, 0]),
    (lambda p: stats.binom.sf(COUNTS, 3, p), 1.0, [0, 0, 3], [0, -6, 6]),
    (lambda p: stats.bernoulli.pmf(COUNTS, p), 0.0, [-1, 1, 0], [0, 0, 0]),
    (lambda p: stats.nbinom.pmf(COUNTS, 2, p), 1.0, [2, -2, 0], [2, -8, 6]),
    (lambda p: stats.geom.pmf(COUNTS + 1, p), 1.0, [1, -1, 0], [0, -2, 2]),
    (lambda p: stats.geom.cdf(COUNTS + 1, p), 1.0, [1, 0, 0], [0, -2, 0]),
    (lambda p: stats.multinomial.pmf([1, 2], 3, xp.stack([p, 1 - p])), 0.0, 3, -12),
    (lambda x: stats.dirichlet.pdf(xp.stack([x, 1 - x]), [2, 3]), 0.0, 12, -48),
    (lambda x: special.gammainc(COUNTS + 1.0, x), 0.0, [1, 0, 0], [-1, 1, 0]),
    (lambda x: special.betainc(COUNTS + 1.0, 2.0, x), 0.0, [2, 0, 0], [-2, 6, 0]),
    (lambda x: special.betainc(2.0, 2.0, x), 1.0, 0, -6),
    (lambda a: special.betainc(a, 2.0, PROPORTIONS), 3.0, [0, 0], [0, 0]),
    (lambda a: special.gammaincc(a, np.array([0, INF])), 3.0, [0, 0], [0, 0]),
    (lambda x: special.gammaincc(2.0, x), INF, 0, 0),
    (lambda p: special.gammaincinv(1.0, p), 0.0, 1, 1),
    (lambda x: stats.gamma.pdf(x, COUNTS + 1.0), 0.0, [-1, 1, 0], [1, -2, 1]),
    (lambda x: stats.gamma.cdf(x, COUNTS + 1.0), 0.0, [1, 0, 0], [-1, 1, 0]),
    (lambda x: stats.beta.pdf(x, 2, 2), 1.0, -6, -12),
    (lambda x: stats.weibull_min.pdf(x, COUNTS + 1.0), 0.0, [-1, 2, 0], [1, 0, 6]),
    (lambda x: stats.weibull_min.cdf(x, COUNTS + 1.0), 0.0, [1, 0, 0], [-1, 2, 0]),
    (stats.expon.cdf, 0.0, 1, -1),
    (stats.halfnorm.cdf, 0.0, 2 * PEAK, 0),
    (lambda x: stats.truncnorm.cdf(x, 0, INF), 0.0, 2 * PEAK, 0),
    (lambda x: stats.gennorm.logpdf(x, 2), 0.0, 0, -2),
    (lambda x: stats.gennorm.logpdf(x, 0.5), 0.0, 0, 0),
    *(
        (lambda s, f=f: f(0.0, 1.5, scale=s), 2.0, 0, 0)
        for module in (stats.gamma, stats.weibull_min, stats.lognorm, stats.invgamma)
        for f in (module.pdf, module.cdf, module.logsf)
    ),
    (lambda c: stats.weibull_min.logsf(0.0, c), 2.0, 0, 0),
    (lambda a: stats.gamma.pdf(0.0, a), 2.0, 0, 0),
    (lambda x: stats.t.cdf(x, 1), 1e-170, 1 / math.pi, -2e-170 / math.pi),
    (lambda x: stats.t.cdf(x, F32(1)), F32(1e-23), 1 / math.pi, -2e-23 / math.pi),
    (lambda x: stats.t.logsf(x, 3), 1e120, -3e-120, 3e-240),
    (lambda df: stats.t.logpdf(2.0, df), INF, 0, 0),
    (lambda df: stats.t.cdf(0.0, df), 3.0, 0, 0),
    (lambda x: stats.gamma.logsf(x, 2), 1e100, -1, -1e-200),
    (lambda x: stats.gennorm.logsf(x, 3), 8.0, -SPACING, SPACING * (192 - SPACING)),
    (stats.gumbel_r.pdf, -800.0, 0, 0),
    (stats.gumbel_l.logcdf, 800.0, 0, 0),
    (stats.norm.logcdf, INF, 0, 0),
    (lambda x: special.iv(2.0, x), 0.0, 0, 0.25),
    (lambda v: special.iv(v, 0.0), 2.0, 0, 0),
    (lambda a: special.hyp2f1(a, 1.0, 1.0, 0.5), 0.0, LOG_TWO, LOG_TWO**2),
]


def tolerance(arguments):
    return 2e-6 if any(isinstance(x, F32) for x in arguments) else 1e-10


def test_values():
    compiled = ferrule.jit(lambda rows: [row[0](*x) for row, x in zip(VALUES, rows, strict=True)])
    results = compiled([arguments for _, arguments, _ in VALUES])
    for (function, arguments, expected), result in zip(VALUES, results, strict=True):
        label = f"{function.__module__}.{function.__name__}{arguments}"
        for found in (function(*arguments), result):
            np.testing.assert_allclose(found, expected, tolerance(arguments), err_msg=label)


@pytest.mark.parametrize(("function", "x", "first", "second"), DERIVATIVES)
def test_derivatives(function, x, first, second):
    def reverse(f):
        return lambda x: xp.stack(
            [grad(lambda x, i=i: f(x).ravel()[i])(x) for i in range(np.size(first))]
        )

    def check(found, expected):
        np.testing.assert_allclose(
            np.ravel(found), np.ravel(expected), 10 * tolerance([x]), 1e-14 * (x in (0, 1))
        )

    for derivative in (jacfwd, reverse):
        check(derivative(function)(x), first)
        check(derivative(derivative(function))(x), second)
    check(ferrule.jit(ferrule.hessian(function))(x), second)


def test_log_ndtr_leaves_a_variance_in_single_precision():
    curvature = grad(grad(special.log_ndtr))(F32(-60))
    np.testing.assert_allclose(1 + curvature, 1 - 0.9997226841165853, 1e-3)


def test_third_derivatives_of_the_tails():
    def exact(a):
        return mpmath.log(mpmath.betainc(a, 2.5, 0, 0.3, regularized=True))

    found = grad(grad(grad(lambda a: stats.beta.logcdf(0.3, a, 2.5))))(40.0)
    with mpmath.workdps(40):
        np.testing.assert_allclose(found, float(mpmath.diff(exact, 40, 3)), 1e-8)


def test_a_censored_likelihood_has_derivatives_whatever_is_masked():
    """Its ends are infinite or missing where they are not used."""
    lower, upper = np.array([0.0, 1.0, 2.0, np.nan]), np.array([1.0, 2.0, INF, np.nan])

    def likelihood(parameters, stats=stats, xp=xp):
        a, scale = parameters
        mass = stats.gamma.cdf(upper, a, scale=scale) - stats.gamma.cdf(lower, a, scale=scale)
        return xp.sum(xp.where(lower == lower, xp.log(mass), 0))

    point = np.array([0.7, 1.3])
    expected = [
        (likelihood(point + step, scipy.stats, np) - likelihood(point - step, scipy.stats, np))
        / 2e-6
        for step in 1e-6 * np.eye(2)
    ]
    for derivative in (grad(likelihood), ferrule.jit(jacfwd(likelihood))):
        np.testing.assert_allclose(derivative(point), expected, 1e-7)
    assert np.isfinite(grad(lambda p: grad(likelihood)(p).sum())(point)).all()


def test_what_is_out_of_reach_is_nan():
    assert np.isnan(stats.cauchy.logpdf(F32(1e20), scale=1e-20))
    assert stats.cauchy.logpdf(F32(INF), scale=1e-20) == -INF
    assert np.isnan(special.jv(1e10, 1e10 + 1))
    assert np.isnan(special.hyp1f1(0.5, -1e9 - 0.5, 3.0))
    assert np.isnan(grad(special.hyp2f1)(0.5, 0.5, 3.0, 1.0))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_narrow_dtypes_keep_theirs(dtype):
    a, x = np.array([3000, 3000], dtype), np.array([2900, 3100], dtype)
    for function in (lax.igamma, special.betaln, stats.poisson.logpmf, stats.t.logpdf):
        for found in (function(a, x), grad(lambda x, f=function: f(a, x).sum())(x)):
            assert found.dtype == dtype
    expected = scipy.stats.poisson.logpmf(3000, [2900, 3100])
    np.testing.assert_allclose(stats.poisson.logpmf(a, x), expected, 2 * np.finfo(dtype).eps)


def test_shapes_broadcast_where_a_formula_fills_in():
    a, x = np.array([[2.0], [1e9]]), np.array([1.0, 800.0, 1e9, 2e9])
    expected = [[stats.gamma.logsf(point, shape) for point in x] for shape in a[:, 0]]
    symbolic = ferrule.jit(stats.gamma.logsf, shapes=("n", "m, 1"))
    for run in (stats.gamma.logsf, symbolic, ferrule.vmap(stats.gamma.logsf, (None, 0))):
        np.testing.assert_allclose(run(x, a), expected, 1e-14)
    by_shape = ferrule.jit(grad(lambda a, x: stats.beta.logsf(x, a, 2).sum()), shapes=("", "n"))
    assert by_shape(2.0, np.zeros(0)) == 0
    np.testing.assert_allclose(by_shape(1.0, np.full(5, 0.5)), 5 * (3 * LOG_TWO - 1))
