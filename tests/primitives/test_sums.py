"""Sums keep their accuracy along any axis."""

import math

import numpy as np
import pytest

import ferrule.numpy as xp
from ferrule import grad, jit

RUNS = {"eager": lambda f: f, "compiled": jit}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("dtype", ["float32", "complex64", "float64"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((10**6, 2), (0,)), ((2, 10**6), (1,)), ((3, 200_003, 2), (1,)), ((999, 3, 1001), (0, 2))],
)
def test_many_equal_terms(shape, axes, dtype, run):
    x = np.full(shape, 0.1, dtype)
    exact = complex(x.flat[0]) * math.prod(shape[axis] for axis in axes)
    for f in (lambda x: x.sum(axes), lambda x: x.T.sum(tuple(x.ndim - 1 - a for a in axes))):
        assert np.allclose(
            RUNS[run](f)(xp.asarray(x)), exact, rtol=200 * np.finfo(dtype).eps, atol=0
        )


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1), (0, 2), (1, 2)])
def test_blocks_leave_no_term_out(axes):
    x = np.random.default_rng(0).integers(-9, 9, (4300, 67, 3))
    assert np.array_equal(xp.asarray(x, float).sum(axes), x.sum(axes))


@pytest.mark.parametrize("run", RUNS)
def test_the_gradient_of_a_bias_in_half_precision(run):
    x = np.ones((5000, 2), np.float16)
    assert RUNS[run](grad(lambda b: (x + b).sum()))(x[0]).tolist() == [5000, 5000]
