"""Samplers against SciPy's distributions, and streams that no transformation changes.

The seeds are fixed, so a statistical test that passes once always does.
"""

import numpy as np
import pytest
from scipy import special, stats

import ferrule
from ferrule import random

KEY = random.key(42)
COUNT = 50_000
UNLIKELY = 1e-3


def assert_follows(sample, distribution):
    assert stats.kstest(np.asarray(sample, float).ravel(), distribution.cdf).pvalue > UNLIKELY


def assert_equally_likely(sample, outcomes):
    counts = np.unique(np.asarray(sample), axis=0, return_counts=True)[1]
    assert len(counts) == outcomes
    assert stats.chisquare(counts).pvalue > UNLIKELY


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_uniform_and_normal(dtype):
    uniform = random.uniform(KEY, (COUNT,), dtype, -2, 3)
    normal = random.normal(KEY, (COUNT,), dtype)
    assert uniform.dtype == normal.dtype == dtype
    assert_follows(uniform, stats.uniform(-2, 5))
    assert_follows(normal, stats.norm())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normal_has_its_tails(dtype):
    far = np.sum(np.abs(random.normal(KEY, (1_000_000,), dtype)) > 3.5)
    assert stats.binomtest(far, 1_000_000, 2 * stats.norm.sf(3.5)).pvalue > UNLIKELY


def test_complex_normal():
    z = random.normal(KEY, (COUNT,), "complex64")
    assert z.dtype == "complex64"
    assert_follows(z.real, stats.norm(scale=0.5**0.5))
    assert_follows(z.imag, stats.norm(scale=0.5**0.5))
    assert stats.pearsonr(z.real**2, z.imag**2).pvalue > UNLIKELY


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("float16", 0, 1), ("float32", 1e7, 1e7 + 2), ("float64", -1e308, 1e308), ("float64", -1, 0)],
)
def test_uniform_never_reaches_maxval(dtype, low, high):
    sample = random.uniform(KEY, (COUNT,), dtype, low, high)
    assert low <= sample.min() < sample.max() < high


def test_uniform_has_derivatives_by_its_bounds():
    derivatives = ferrule.grad(lambda a, b: random.uniform(KEY, (), None, a, b), (0, 1))(1.0, 3.0)
    unit = float(random.uniform(KEY))
    np.testing.assert_allclose(derivatives, [1 - unit, unit])


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_every_bit_is_fair(dtype):
    ones = np.unpackbits(np.array(random.bits(KEY, (COUNT, 1), dtype)).view(np.uint8), 1).sum(0)
    assert np.all(np.abs(ones - COUNT / 2) < 4 * (COUNT / 4) ** 0.5)


def test_bernoulli():
    counts = random.bernoulli(KEY, np.array([0, 0.2, 1]), (COUNT, 3)).sum(0).tolist()
    assert (counts[0], counts[2]) == (0, COUNT)
    assert stats.binomtest(counts[1], COUNT, 0.2).pvalue > UNLIKELY


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("int64", -3, 4), ("uint8", 0, 256), ("int8", -128, 128)]
)
def test_randint(dtype, low, high):
    sample = random.randint(KEY, (COUNT,), low, high, dtype)
    assert (sample.dtype, sample.min(), sample.max()) == (dtype, low, high - 1)
    assert_equally_likely(sample, high - low)


@pytest.mark.parametrize("high", [3 * 2**62, 2**64])
def test_randint_is_unbiased_over_huge_ranges(high):
    sample = random.randint(KEY, (COUNT,), 0, high, "uint64")
    assert_follows(sample, stats.uniform(0, float(high)))
    assert_equally_likely(sample % 3, 3)


def test_randint_with_array_bounds():
    sample = random.randint(KEY, (5000, 3), np.array([0, 5, -999]), np.array([2, 6, 999]), "int8")
    assert (sample.min(0).tolist(), sample.max(0).tolist()) == ([0, 5, -128], [1, 5, 127])


def test_every_permutation_is_equally_likely():
    keys = random.split(KEY, 6000)
    assert_equally_likely(ferrule.vmap(lambda key: random.permutation(key, 4))(keys), 24)
    rows = np.tile(np.arange(3), (6000, 1))
    assert_equally_likely(random.permutation(KEY, rows, 1, independent=True), 6)
    assert len(np.unique(random.permutation(KEY, rows, 1), axis=0)) == 1


CONTINUOUS = [
    ("exponential", [], stats.expon()),
    ("gumbel", [], stats.gumbel_r()),
    ("laplace", [], stats.laplace()),
    ("logistic", [], stats.logistic()),
    ("cauchy", [], stats.cauchy()),
    ("maxwell", [], stats.maxwell()),
    ("lognormal", [0.7], stats.lognorm(0.7)),
    ("pareto", [2.5], stats.pareto(2.5)),
    ("rayleigh", [2.0], stats.rayleigh(scale=2)),
    ("weibull_min", [2.0, 1.5], stats.weibull_min(1.5, scale=2)),
    ("triangular", [1.0, 2.0, 5.0], stats.triang(0.25, 1, 4)),
    ("truncated_normal", [-1.0, 2.0], stats.truncnorm(-1, 2)),
    ("truncated_normal", [50.0, np.inf], stats.truncnorm(50, np.inf)),
    ("truncated_normal", [-9.0, -8.9], stats.truncnorm(-9, -8.9)),
    *(("gamma", [a], stats.gamma(a)) for a in (0.05, 1.0, 3.7, 1e6)),
    ("loggamma", [1e-3], stats.loggamma(1e-3)),
    ("beta", [0.3, 2.0], stats.beta(0.3, 2)),
    ("chisquare", [3.0], stats.chi2(3)),
    ("t", [2.5], stats.t(2.5)),
    ("f", [3.0, 7.0], stats.f(3, 7)),
    ("generalized_normal", [1.5], stats.gennorm(1.5)),
]
DISCRETE = [
    *(("poisson", [mean], stats.poisson(mean)) for mean in (0.3, 9.9, 10, 300, 1e5, 1e15)),
    *(
        ("binomial", [n, p], stats.binom(n, p))
        for n, p in [(5, 0.3), (20, 0.5), (100, 0.95), (1000, 0.6), (10**9, 1e-9), (10**12, 0.3)]
    ),
    ("geometric", [0.2], stats.geom(0.2)),
    ("rademacher", [], stats.rv_discrete(values=([-1, 1], [0.5, 0.5]))),
]


@pytest.mark.parametrize(("name", "parameters", "distribution"), CONTINUOUS)
def test_continuous_distributions(name, parameters, distribution):
    sampler = getattr(random, name)
    assert_follows(sampler(KEY, *parameters, (COUNT,)), distribution)
    assert sampler(KEY, *parameters, dtype="float32").dtype == "float32"


def assert_counts(counts, chances):
    assert stats.chisquare(counts, np.sum(counts) * np.asarray(chances)).pvalue > UNLIKELY


@pytest.mark.parametrize(("name", "parameters", "distribution"), DISCRETE)
def test_discrete_distributions(name, parameters, distribution):
    sample = np.asarray(getattr(random, name)(KEY, *parameters, (COUNT,)))
    edges = np.round(distribution.mean() + distribution.std() * np.linspace(-3, 3, 25))
    edges = np.unique(edges[edges < sample.max()].clip(sample.min()))
    counts = np.bincount(np.searchsorted(edges, sample))
    chances = np.diff([0, *distribution.cdf(edges), 1])
    assert not counts[chances == 0].any()
    assert_counts(counts[chances > 0], chances[chances > 0])


def test_choosing():
    p = np.array([0.1, 0.6, 0, 0.3])
    with np.errstate(divide="ignore"):
        logits = np.log(p)
    for counts in (
        np.bincount(random.categorical(KEY, logits, shape=(COUNT,))),
        np.bincount(random.categorical(KEY, np.tile(logits, (COUNT, 1)).T, axis=0)),
        np.bincount(random.choice(KEY, 4, (COUNT,), p=5 * p)),
        np.asarray(random.multinomial(KEY, 5, p, shape=(1000, 4)).sum(0)),
    ):
        assert counts[2] == 0
        assert_counts(counts[p > 0], p[p > 0])
    keys = random.split(KEY, 6000)
    pairs = ferrule.vmap(lambda key: random.choice(key, 4, (2,), False, p))(keys)
    chances = [p[i] * p[j] / (1 - p[i]) for i in (0, 1, 3) for j in (0, 1, 3) if i != j]
    assert_counts(np.unique(np.asarray(pairs), axis=0, return_counts=True)[1], chances)
    assert_equally_likely(ferrule.vmap(lambda key: random.choice(key, 3, (2,), False))(keys), 6)
    assert_equally_likely(random.choice(KEY, np.eye(3), (6000,), axis=1).T, 3)


@pytest.mark.parametrize("method", ["cholesky", "eigh"])
def test_multivariate_normal(method):
    mean, cov = np.array([1.0, -2.0]), np.array([[2.0, -0.8], [-0.8, 1.0]])
    sample = random.multivariate_normal(KEY, mean, cov, (COUNT,), method=method)
    for v in np.array([[1, 0], [0, 1], [1, 2]]):
        assert_follows(sample @ v, stats.norm(mean @ v, np.sqrt(v @ cov @ v)))


def test_vectors_and_matrices():
    proportions = random.dirichlet(KEY, [0.5, 2.0, 1.5], (COUNT,))
    assert_follows(proportions[:, 1], stats.beta(2, 2))
    points = random.ball(KEY, 3, shape=(COUNT,))
    assert_follows((points**2).sum(1) ** 1.5, stats.uniform())
    q = random.orthogonal(KEY, 2, (3000,), m=3)
    np.testing.assert_allclose(q @ q.mT, np.broadcast_to(np.eye(2), (3000, 2, 2)), atol=1e-14)
    assert_follows(q[:, 0, 0], stats.uniform(-1, 2))


def test_a_gamma_draw_moves_with_its_quantile():
    a = np.repeat([0.05, 0.3, 2.5, 40, 3000], 20)
    quantile = special.gammainc(a, random.gamma(KEY, a))
    below, at, above = (special.gammaincinv(a * (1 + h), quantile) for h in (-1e-5, 0, 1e-5))
    derivative = ferrule.grad(lambda a: random.gamma(KEY, a).sum())
    for run in (derivative, ferrule.jit(derivative)):
        np.testing.assert_allclose(run(a), (above - below) / (2e-5 * a), 1e-5)
    curvature = ferrule.jvp(derivative, (a,), (np.ones_like(a),))[1]
    np.testing.assert_allclose(curvature, (above - 2 * at + below) / (1e-5 * a) ** 2, 1e-3, 1e-3)


# A draw as a function of one parameter, and the derivative of its mean where that parameter is 1.5.
MEAN_DERIVATIVES = [
    (lambda a: random.beta(KEY, a, 2.0, (COUNT,)), 2 / 3.5**2),
    (lambda a: random.dirichlet(KEY, [1.0, a, 1.0], (COUNT,))[:, 0], -1 / 3.5**2),
    (lambda a: random.loggamma(KEY, a, (COUNT,)), special.polygamma(1, 1.5)),
    (lambda a: random.chisquare(KEY, a, (COUNT,)), 1),
    (lambda a: random.t(KEY, a + 8.5, (COUNT,)) ** 2, -2 / 8**2),
    (lambda a: random.truncated_normal(KEY, a - 1.5, np.inf, (COUNT,)), 2 / np.pi),
]


@pytest.mark.parametrize(("draw", "expected"), MEAN_DERIVATIVES)
def test_derivatives_are_unbiased(draw, expected):
    derivatives = np.asarray(ferrule.jvp(draw, (1.5,), (1.0,))[1])
    assert stats.ttest_1samp(derivatives, expected).pvalue > UNLIKELY


@pytest.mark.parametrize(
    "tiny", [1e-4, 1e-100, 1e-200, 1e-307, np.float32(1e-4), np.float32(1e-37)]
)
def test_tiny_concentrations_give_finite_draws_and_derivatives(tiny):
    """Proportions add up to 1, so the derivative of their sum is 0."""

    def totals(alpha):
        proportions = [
            random.dirichlet(KEY, each, (50,)) for each in (alpha, alpha[1] * np.ones(3))
        ]
        return ferrule.numpy.stack([each.sum() / 50 for each in proportions])

    def kin(a):
        return random.gamma(KEY, a) + random.beta(KEY, a, a) + random.chisquare(KEY, a)

    alpha = np.array([1.5, tiny, 3.0], type(tiny))
    np.testing.assert_allclose(totals(alpha), 1)
    for differentiate in (ferrule.jacrev, ferrule.jacfwd):
        np.testing.assert_allclose(differentiate(totals)(alpha), 0, atol=1e-10)
    assert np.isfinite(ferrule.value_and_grad(kin)(tiny)).all()


def test_tiny_concentrations_keep_their_odds():
    assert_counts(np.asarray(random.dirichlet(KEY, [1e-308, 3e-308], (4000,)).sum(0)), [0.25, 0.75])


def test_counts_of_any_size():
    for size in (1e17, 1e24):
        poisson = random.poisson(KEY, size, (5000,), float)
        assert_follows((poisson - size) / size**0.5, stats.norm())
        binomial = random.binomial(KEY, 2 * size, 0.5, (5000,))
        assert_follows((binomial - size) / (size / 2) ** 0.5, stats.norm())
    sizes = 10.0 ** np.arange(14, 309)
    np.testing.assert_allclose(random.poisson(KEY, sizes, dtype=float), sizes, 1e-6)
    np.testing.assert_allclose(random.binomial(KEY, sizes, 0.3), 0.3 * sizes, 1e-6)
    np.testing.assert_allclose(random.binomial(KEY, sizes, 1e13 / sizes), 1e13, 1e-5)


def test_invalid_arrays_of_parameters_are_marked_and_never_hang():
    def draws(x):
        return (
            random.gamma(KEY, x),
            random.poisson(KEY, x, dtype=float),
            random.binomial(KEY, x, 1.0),
        )

    for run in (draws, ferrule.jit(draws)):
        gamma, poisson, binomial = run(np.array([np.nan, -1, 0, np.inf, 1e300]))
        np.testing.assert_allclose(gamma, [np.nan, np.nan, np.nan, np.inf, 1e300], 1e-12)
        np.testing.assert_allclose(poisson, [np.nan, np.nan, 0, np.nan, 1e300], 1e-12)
        np.testing.assert_array_equal(binomial, [np.nan, np.nan, 0, np.nan, 1e300])


def test_new_keys_are_distinct_and_independent():
    split = random.split(KEY, 5000)
    folded = ferrule.vmap(random.fold_in, (None, 0))(KEY, np.arange(5000))
    seeded = ferrule.vmap(random.key)(np.arange(5000))
    assert len(np.unique(np.concatenate([split, folded, seeded]), axis=0)) == 15000
    for keys in (split, folded, seeded):
        sample = ferrule.vmap(random.uniform)(keys)
        assert_follows(sample, stats.uniform())
        assert stats.pearsonr(sample[1:], sample[:-1]).pvalue > UNLIKELY


def every_sampler(seed):
    key = random.fold_in(random.split(random.PRNGKey(seed), (2, 3))[1, 2], seed)
    exact = [
        key,
        random.bits(key, (9,), "uint32"),
        random.uniform(key, (3, 7)),
        random.uniform(key, (9,), "float32"),
        random.bernoulli(key, 0.3, (9,)),
        random.randint(key, (9,), -5, seed + 100),
        random.permutation(key, 9),
        random.poisson(key, np.linspace(0, 40, 9)),
        random.binomial(key, np.arange(0, 90, 10), 0.6),
        random.categorical(key, np.arange(3.0), shape=(9,)),
        random.choice(key, 3, (9,), p=[0.2, 0.5, 0.3]),
    ]
    rounded = [random.normal(key, (9,)), random.uniform(key, (9,), minval=-1, maxval=3)]
    rounded += [random.beta(key, 0.5, 2, (9,)), random.truncated_normal(key, -1, 2, (9,))]
    return exact, rounded


def test_streams_are_the_same_eager_compiled_and_batched():
    exact, rounded = every_sampler(-7)
    batched = ferrule.vmap(every_sampler)
    results = [ferrule.jit(every_sampler)(-7)]
    for run in (batched, ferrule.jit(batched)):
        results.append(ferrule.tree.map(lambda x: x[1], run(np.array([3, -7]))))
    for found_exact, found_rounded in results:
        for found, expected in zip(found_exact, exact, strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
        np.testing.assert_allclose(found_rounded, rounded, rtol=0, atol=1e-14)


def test_streams_do_not_change_between_versions():
    """Users' saved seeds must keep giving their results."""
    key = random.key(0)
    assert random.key(2**32 + 5).tolist() == [1, 5]
    assert random.split(key).tolist() == [[107003909, 3364557040], [2494418683, 513002203]]
    assert random.fold_in(key, 1).tolist() == [1173548512, 2835255817]
    assert random.bits(key) == 0x6B200159_99BA4EFE
    assert float(random.uniform(key)) == (0x6B200159_99BA4EFE >> 12) / 2**52
    assert random.randint(key, (5,), -2, 5).tolist() == [0, -1, 4, 2, 1]
    assert random.permutation(key, 5).tolist() == [1, 0, 4, 3, 2]
    np.testing.assert_allclose(random.normal(key, (2,)), [-0.9305117, -0.39222412], rtol=1e-7)


BAD_INPUTS = {
    "Make one with random.key": lambda: random.normal(0),
    "pick one or use vmap": lambda: random.normal(random.split(KEY)),
    "takes one integer": lambda: random.key(1.5),
    "does not fit": lambda: random.key(2**64),
    "cannot draw int64": lambda: random.uniform(KEY, (), int),
    "cannot be broadcast": lambda: random.uniform(KEY, (), minval=np.zeros(2)),
    r"nothing to draw from \[3, 3\)": lambda: random.randint(KEY, (), 3, 3),
    r"nothing to draw from \[2, 1": lambda: random.uniform(KEY, minval=2),
    "integer bounds": lambda: random.randint(KEY, (), 0, 2.5),
    "positive parameters": lambda: random.gamma(KEY, -1.0),
    "0 <= p <= 1": lambda: random.binomial(KEY, 3, 1.5),
    "lower < upper": lambda: random.truncated_normal(KEY, 2, 1),
    "cannot draw 4 from 3": lambda: random.choice(KEY, 3, (4,), replace=False),
    "cannot draw 1 from 0": lambda: random.choice(KEY, 0),
    "one for each draw": lambda: random.choice(KEY, 3, (2,), False, [1, 0, 0]),
    "one weight each": lambda: random.choice(KEY, 3, p=[0.5, 0.5]),
    "scalar alpha": lambda: random.dirichlet(KEY, 1.0),
    "does not fit a covariance": lambda: random.multivariate_normal(KEY, [0, 0], np.eye(3)),
    "must be an integer": lambda: random.normal(KEY, (2.5,)),
}


@pytest.mark.parametrize("words", BAD_INPUTS)
def test_bad_input(words):
    with pytest.raises((TypeError, ValueError, OverflowError), match=rf"test_random.py.*{words}"):
        BAD_INPUTS[words]()


def test_invalid_chances_and_bounds_never_pass_as_draws():
    def draws():
        return (
            random.uniform(KEY, (2,), minval=np.array([2, -np.inf])),
            random.lognormal(KEY, np.array([-1.0])),
            random.multinomial(KEY, 5, np.array([-0.5, -0.5])),
        )

    for floats in (draws(), ferrule.jit(draws)()):
        assert np.isnan(np.concatenate(floats)).all()
    choose = ferrule.jit(lambda p: random.choice(KEY, 3, (2,), False, p))
    for p in ([1.0, 0, 0], [1, np.nan, 1], [1.0, -1, 1]):
        with pytest.raises(ValueError, match="finite weights"):
            choose(np.array(p))
    with pytest.raises(ValueError, match="0 <= p <= 1"):
        random.bernoulli(KEY, 1.5)


@pytest.mark.parametrize("run", [lambda f: f, ferrule.jit])
@pytest.mark.parametrize(
    ("draw", "valid", "invalid"),
    [
        (random.poisson, 1, -1),
        (random.poisson, 1, 1e300),
        (random.geometric, 1, 0),
        (random.bernoulli, 2, np.nan),
        (random.bernoulli, 0, -0.1),
        (random.categorical, -np.inf, np.nan),
        (lambda key, x: random.categorical(key, x[1:]), 0, -np.inf),
        (lambda key, x: random.categorical(key, x, shape=(2,), replace=False), 0, -np.inf),
    ],
)
def test_a_draw_that_cannot_be_nan_raises(draw, valid, invalid, run):
    draw = run(draw)
    draw(KEY, np.array([0.5, valid]))
    with pytest.raises((ValueError, OverflowError), match=r"test_random.py:\d+"):
        draw(KEY, np.array([0.5, invalid]))


def test_extreme_parameters():
    assert_equally_likely(random.categorical(KEY, np.full(3, -1e30), shape=(COUNT,)), 3)
    assert_equally_likely(random.choice(KEY, 3, (COUNT,), p=np.full(3, 1e308)), 3)
    assert_follows(random.ball(KEY, 2, np.inf, (COUNT,))[:, 0], stats.uniform(-1, 2))
