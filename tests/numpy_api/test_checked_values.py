"""Compiled code makes the checks of values that eager code makes."""

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import lax, random
from ferrule.scipy.sparse.linalg import cg

X, KEY = np.array([3.0, 1.0, 2.0]), random.key(0)
SIGNED = np.array([1.0, -1.0, 1.0])


def weighted(w):
    return xp.quantile(X, 0.5, weights=w, method="inverted_cdf")


# A function, an argument that passes, one that fails, and words of the error.
CASES = {
    "quantile": (lambda q: xp.quantile(X, q), 1.0, 1.5, "q is outside"),
    "quantile of integers": (
        lambda q: xp.quantile(X.astype(int), q, method="lower"),
        0.5,
        -0.1,
        "q is",
    ),
    "percentile": (lambda q: xp.nanpercentile(X, q), X, X * np.nan, "q is outside"),
    "negative weight": (weighted, X, SIGNED, "weight is negative"),
    "no weight": (weighted, X, 0 * X, "all are 0"),
    "edges": (lambda e: xp.histogram(X, e)[0], np.sort(X), X, "rising vector"),
    "range": (lambda end: xp.histogram(X, 2, (0, end))[0], 3.0, -1.0, "rising range"),
    "data": (lambda x: xp.histogram2d(x, X)[0], X, X * np.inf, "not finite"),
    "digitize": (lambda e: xp.digitize(X, e), -np.sort(X), X, "neither rise nor fall"),
    "cov": (lambda w: xp.cov(X, aweights=w), X, SIGNED, "negative weight"),
    "geomspace": (lambda end: xp.geomspace(1, end, 3), 4.0, 0.0, "cannot include 0"),
    "repeat": (lambda n: xp.repeat(X, n, total_repeat_length=6), 2, -2, "negative count"),
    "tolerance": (lambda tol: cg(np.diag(X), X, tol=tol)[0], 1e-9, -1.0, "tol cannot"),
    "gamma": (lambda a: random.gamma(KEY, a), 2.0, -1.0, "positive parameters"),
    "bernoulli": (lambda p: random.bernoulli(KEY, p), 1.0, 1.5, "0 <= p <= 1"),
    "poisson": (lambda mean: random.poisson(KEY, mean), 0.0, -1.0, "lam >= 0"),
    "uniform": (lambda end: random.uniform(KEY, maxval=end), 2.0, np.inf, "finite bounds"),
    "truncated": (lambda end: random.truncated_normal(KEY, 0, end), 2.0, 0.0, "lower < upper"),
    "randint": (lambda end: random.randint(KEY, (), 3, end), 4, 3, "nothing to draw"),
    "randint of arrays": (
        lambda n: random.randint(KEY, (3,), 0, n.astype(int)),
        X,
        X - 1,
        "nothing",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_bad_value_raises_when_it_is_traced(name):
    f, good, bad, words = CASES[name]
    compiled = ferrule.jit(f)
    np.testing.assert_allclose(compiled(good), f(good))
    for run in (f, compiled):
        with pytest.raises(ValueError, match=rf"test_checked_values.py:\d+: .*{words}"):
            run(bad)


def test_a_derivative_is_checked_and_a_switched_off_example_is_not():
    with pytest.raises(ValueError, match="q is outside"):
        ferrule.jit(ferrule.grad(xp.quantile))(X, 2.0)
    guarded = ferrule.vmap(lambda q: lax.cond(q <= 1, lambda: xp.quantile(X, q), lambda: -1.0))
    assert guarded(np.array([0.5, 2.0])).tolist() == [2, -1]
