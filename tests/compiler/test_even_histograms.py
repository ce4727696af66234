"""Compiled histograms find even bins by division, and must agree with their own edges."""

import numpy as np
import pytest
from compiler.structure import Structure, array

import ferrule
import ferrule.numpy as xp
from ferrule.backends.cpu.ir.statements import Branch

RANGES = [(0, 1), (-3.3, 0.7), (1000, 1001), (1, 1 + 1e-6), (1, 1 + 1e-14), (0, 1e-37), (5, 5)]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_values_on_and_beside_the_edges(dtype):
    compiled = ferrule.jit(lambda x, low, high: xp.histogram(x, 100, (low, high)))
    for low, high in np.array(RANGES, dtype):
        edges = np.asarray(compiled(np.zeros(306, dtype), low, high)[1])
        beside = [np.nextafter(edges, np.array(way, dtype)) for way in (-np.inf, np.inf)]
        x = np.concatenate([edges, *beside, np.array([np.nan, np.inf, -np.inf], dtype)])
        counts, edges = compiled(x, low, high)
        np.testing.assert_array_equal(counts, np.histogram(x, np.asarray(edges))[0])


def test_batches_and_gradients():
    x = np.random.default_rng(0).integers(-50, 50, (3, 200))

    def loss(weights, x):
        return xp.histogram(x, 11, weights=weights)[0] @ xp.arange(11.0)

    found = ferrule.jit(ferrule.vmap(ferrule.grad(loss)))(np.ones(x.shape), x)
    expected = [np.digitize(row, np.histogram_bin_edges(row, 11)[1:-1]) for row in x]
    np.testing.assert_array_equal(found, expected)


def test_two_histograms_of_one_array_find_its_bins_once():
    def mean(x, weights):
        counts = xp.histogram(x, 100)[0]
        return xp.histogram(x, 100, weights=weights)[0] / counts

    assert len(Structure(mean, array(1000), array(1000)).all(Branch)) == 1
