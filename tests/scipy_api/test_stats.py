"""Every function of every distribution against SciPy's, inside and outside the support."""

import importlib
import pickle

import numpy as np
import pytest
import scipy.stats

import ferrule
from ferrule.scipy import stats

SHAPES = {
    "bernoulli": [0.3],
    "beta": [2.5, 0.7],
    "betabinom": [7, 1.5, 2.5],
    "binom": [7, 0.3],
    "chi2": [3.5],
    "gamma": [2.5],
    "gennorm": [1.5],
    "geom": [0.3],
    "invgamma": [2.5],
    "lognorm": [0.7],
    "nbinom": [3.5, 0.4],
    "pareto": [2.5],
    "poisson": [2.5],
    "t": [3.5],
    "truncnorm": [-0.5, 2.0],
    "vonmises": [1.5],
    "weibull_min": [1.5],
}
UNIVARIATE = sorted(set(stats.__all__) - {"dirichlet", "multinomial", "multivariate_normal"})
POINTS = np.array([-9, -1.5, 0, 0.3, 1, 1.1, 1.5, 2, 2.9, 3, 4.5, 5, 8, 12, np.nan])
QUANTILES = np.array([-0.1, 0, 1e-9, 0.2, 0.5, 0.7, 0.999, 1, 1.1, np.nan])


@pytest.mark.parametrize("label", UNIVARIATE)
def test_values(label):
    ours, theirs = getattr(stats, label), getattr(scipy.stats, label)
    placing = {"loc": 1} if hasattr(ours, "pmf") else {"loc": 1, "scale": 2}

    def everything(module, x, q, shapes):
        return {
            name: getattr(module, name)(q if name in ("ppf", "isf") else x, *shapes, **placing)
            for name in ours.__all__
        }

    shapes = SHAPES.get(label, [])
    expected = everything(theirs, POINTS, QUANTILES, shapes)
    compiled = ferrule.jit(everything, static_argnums=0)
    for run in (everything, compiled):
        for name, found in run(ours, POINTS, QUANTILES, shapes).items():
            np.testing.assert_allclose(found, expected[name], 1e-9, 1e-15, err_msg=name)
    for name, found in everything(ours, np.float32(2), np.float32(0.5), shapes).items():
        assert found.dtype == np.float32, name
    if shapes:
        invalid = [*shapes[:-1], -1.0]
        assert np.isnan(list(everything(ours, 2.0, 0.5, invalid).values())).all()


@pytest.mark.parametrize("label", UNIVARIATE)
def test_log_densities_have_derivatives_by_every_real_argument(label):
    ours, theirs = getattr(stats, label), getattr(scipy.stats, label)
    shapes = SHAPES.get(label, [])
    name, args = ("logpmf", [1, *shapes]) if hasattr(ours, "pmf") else ("logpdf", [1.3, *shapes])
    args += [0.1, 1.1 + (label in ("beta", "uniform"))] if name == "logpdf" else []
    for position in (i for i, value in enumerate(args) if isinstance(value, float)):
        above, below = (
            [x + h * (i == position) for i, x in enumerate(args)] for h in (1e-6, -1e-6)
        )
        expected = (getattr(theirs, name)(*above) - getattr(theirs, name)(*below)) / 2e-6
        found = ferrule.grad(getattr(ours, name), position)(*args)
        np.testing.assert_allclose(found, expected, 1e-6, 1e-8)


DERIVATIVES_AT_EDGES = [
    (lambda a: stats.gamma.logpdf(-1.0, a), 2.0, 0),
    (lambda x: stats.expon.logpdf(x), 0.0, -1),
    (lambda p: stats.bernoulli.logpmf(0, p), 0.0, -1),
    (lambda mu: stats.poisson.logpmf(0, mu), 0.0, -1),
    (lambda x: stats.t.cdf(x, 3), 0.0, scipy.stats.t.pdf(0, 3)),
    (lambda x: stats.gennorm.cdf(x, 1.5), 0.0, scipy.stats.gennorm.pdf(0, 1.5)),
    (stats.laplace.cdf, 0.0, 0.5),
    (stats.logistic.logpdf, 1000.0, -1),
    (stats.norm.logsf, 1e8, -1e8),
    (lambda kappa: stats.vonmises.logpdf(1.0, kappa), 0.0, np.cos(1)),
    (lambda a: stats.truncnorm.logpdf(1.0, a, np.inf), 0.0, 2 * scipy.stats.norm.pdf(0)),
]


@pytest.mark.parametrize(("f", "x", "expected"), DERIVATIVES_AT_EDGES)
def test_derivatives_at_edges(f, x, expected):
    np.testing.assert_allclose(ferrule.grad(f)(x), expected, 1e-10)


def test_far_tails_and_infinities():
    expected = scipy.stats.truncnorm.logpdf(50.5, 50, 51)
    np.testing.assert_allclose(stats.truncnorm.logpdf(50.5, 50, 51), expected)
    ends = [-np.inf, np.inf]
    for label in UNIVARIATE:
        ours, shapes = getattr(stats, label), SHAPES.get(label, [])
        density = ours.pmf if hasattr(ours, "pmf") else ours.pdf
        assert density(ends, *shapes).tolist() == [0, 0], label
        assert not hasattr(ours, "cdf") or ours.cdf(ends, *shapes).tolist() == [0, 1], label


def test_multivariate_normal():
    rng = np.random.default_rng(0)
    x, mean, root = rng.normal(size=(2, 4, 3)), rng.normal(size=3), rng.normal(size=(4, 3, 3))
    covs = root @ root.mT + np.eye(3)
    ours, theirs = stats.multivariate_normal.logpdf, scipy.stats.multivariate_normal.logpdf
    for run in (ours, ferrule.jit(ours)):
        for cov in (covs[0], np.diag(covs[0]), 2.0):
            np.testing.assert_allclose(run(x, mean, cov), theirs(x, mean, cov))
        expected = [theirs(x[:, i], mean, covs[i]) for i in range(4)]
        np.testing.assert_allclose(run(x, mean, covs).T, expected)
    np.testing.assert_allclose(ours(mean, 1.0, 2.0), theirs(mean, 1.0, 2.0))
    derivative = ferrule.grad(ours)(x[0, 0], mean, covs[0])
    np.testing.assert_allclose(derivative, np.linalg.solve(covs[0], mean - x[0, 0]))
    assert np.isnan(ours(mean, mean, -np.eye(3)))


def test_dirichlet_and_multinomial():
    proportions, alpha = np.array([[0.2, 0.1], [0.3, 0.6], [0.5, 0.3]]), [1.5, 2, 0.5]
    for x in (proportions, proportions[:2], proportions[:, 0]):
        np.testing.assert_allclose(
            stats.dirichlet.pdf(x, alpha), scipy.stats.dirichlet.pdf(x, alpha)
        )
    assert stats.dirichlet.logpdf([0.5, 0.5, 0.5], alpha) == -np.inf
    args = [[1, 0, 3], [1, 1, 1]], 4, proportions.T
    np.testing.assert_allclose(
        stats.multinomial.logpmf(*args), scipy.stats.multinomial.logpmf(*args)
    )


def test_distributions_are_modules_whose_functions_pickle():
    assert importlib.import_module("ferrule.scipy.stats.norm") is stats.norm
    assert pickle.loads(pickle.dumps(stats.norm.pdf)) is stats.norm.pdf


BAD_INPUTS = {
    r"Call gamma.logpdf\(x, a, loc=0, scale=1\)": lambda: stats.gamma.logpdf(1.0, rate=2),
    "takes real values": lambda: stats.norm.cdf(1j),
    "does not fit points": lambda: stats.multivariate_normal.pdf([1, 2], [0, 0], np.eye(3)),
    "along the first axis": lambda: stats.dirichlet.pdf(np.ones((5, 3)), np.ones(3)),
}


@pytest.mark.parametrize("words", BAD_INPUTS)
def test_bad_input(words):
    with pytest.raises(TypeError, match=rf"test_stats.py.*{words}"):
        BAD_INPUTS[words]()


@pytest.mark.parametrize("order", [3, 5])
def test_higher_derivatives_of_students_cdf_at_its_centre(order):
    def cauchy_cdf(x):
        return ferrule.scipy.stats.t.cdf(x, 1.0)

    for _ in range(order):
        cauchy_cdf = ferrule.jacfwd(cauchy_cdf)
    np.testing.assert_allclose(cauchy_cdf(0.0), {3: -2, 5: 24}[order] / np.pi)
