"""Samplers against SciPy's distributions, and streams that no transformation changes.

The seeds are fixed, so a statistical test that passes once always does.
"""

import numpy as np
import pytest
from scipy import stats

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


def test_uniform_has_slopes_by_its_bounds():
    slopes = ferrule.grad(lambda a, b: random.uniform(KEY, (), None, a, b), (0, 1))(1.0, 3.0)
    unit = float(random.uniform(KEY))
    np.testing.assert_allclose(slopes, [1 - unit, unit])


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
    sample = random.randint(KEY, (5000, 3), np.array([0, 5, -999]), np.array([2, 5, 999]), "int8")
    assert (sample.min(0).tolist(), sample.max(0).tolist()) == ([0, 5, -128], [1, 5, 127])


def test_every_permutation_is_equally_likely():
    keys = random.split(KEY, 6000)
    assert_equally_likely(ferrule.vmap(lambda key: random.permutation(key, 4))(keys), 24)
    rows = np.tile(np.arange(3), (6000, 1))
    assert_equally_likely(random.permutation(KEY, rows, 1, independent=True), 6)
    assert len(np.unique(random.permutation(KEY, rows, 1), axis=0)) == 1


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
    ]
    rounded = [random.normal(key, (9,)), random.uniform(key, (9,), minval=-1, maxval=3)]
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
    "must be an integer": lambda: random.normal(KEY, (2.5,)),
}


@pytest.mark.parametrize("words", BAD_INPUTS)
def test_bad_input(words):
    with pytest.raises((TypeError, ValueError, OverflowError), match=rf"test_random.py.*{words}"):
        BAD_INPUTS[words]()
