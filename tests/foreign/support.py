"""What the tests of foreign kernels share."""

import numpy as np
import pytest

import ferrule

eager_and_compiled = pytest.mark.parametrize(
    "run", [lambda f: f, ferrule.jit], ids=["eager", "compiled"]
)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def assert_close(found, expected, rtol=1e-9):
    pairs = zip(ferrule.tree.leaves(found), ferrule.tree.leaves(expected), strict=True)
    for x, y in pairs:
        np.testing.assert_allclose(np.asarray(x), np.asarray(y), rtol, 1e-12, strict=True)
