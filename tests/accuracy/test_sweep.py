"""A quick part of the sweep that `make accuracy` runs, and checks of the sweep itself."""

import dataclasses

import mpmath
import pytest
from accuracy import exact, special_rows, stats_rows
from accuracy.judging import WIDENED, check

from ferrule.scipy import special, stats

ROWS = special_rows.ROWS + stats_rows.ROWS
# Each of these only wraps what another row has.
REPEATS = {"chi2", "betainc", "gamma quantiles", "chi2 quantiles", "beta quantiles"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "row", [r for r in ROWS if r.name not in REPEATS], ids=lambda row: row.name
)
@pytest.mark.parametrize("points", [3, 8])
def test_against_mpmath(row, points):
    runs = [("forward", "float64"), ("reverse", "float32")]
    verdict = check(row, points, 0, runs[: 1 if row.name in WIDENED else 2])
    assert verdict.judged and not verdict.failures


def test_every_function_is_swept():
    swept = {function for row in ROWS for function in row.functions.values()}
    of_vectors = {"logsumexp", "softmax", "log_softmax", "multigammaln", "polygamma"}
    assert {name for name in special.__all__ if getattr(special, name) not in swept} == of_vectors
    for label in set(stats.__all__) - {"dirichlet", "multinomial", "multivariate_normal"}:
        module = getattr(stats, label)
        assert {getattr(module, name) for name in module.__all__} <= swept


def test_a_formula_that_cancels_is_caught():
    def plain(k, mu):
        return special.xlogy(k, mu) - mu - special.gammaln(k + 1)

    (row,) = (row for row in ROWS if row.name == "poisson")
    row = dataclasses.replace(row, functions={"logpmf": plain})
    assert check(row, 20, 0, [("forward", "float64")]).failures


@pytest.mark.parametrize(("a", "x"), [(0.01, 3), (5, 90), (400, 390), (400, 450), (400, 900)])
def test_the_reference_for_gamma_tails(a, x):
    with mpmath.workdps(60):
        found = exact.gamma_tails(mpmath.mpf(a), mpmath.mpf(x))
        for log, ends in zip(found, [(0, x), (x, mpmath.inf)], strict=True):
            assert abs(mpmath.exp(log) / mpmath.gammainc(a, *ends, regularized=True) - 1) < 1e-35


@pytest.mark.parametrize("point", [(0.01, 3, 0.05), (5, 2, 0.6), (400, 500, 0.42), (400, 500, 0.1)])
def test_the_reference_for_beta_tails(point):
    with mpmath.workdps(60):
        a, b, x = map(mpmath.mpf, point)
        found = mpmath.exp(exact.beta_tails(a, b, x, 1 - x)[0])
        assert abs(found / mpmath.betainc(a, b, 0, x, regularized=True) - 1) < 1e-35
