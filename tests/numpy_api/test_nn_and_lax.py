"""`ferrule.nn` against SciPy, and the parts of `ferrule.lax` that are not control flow."""

import importlib

import numpy as np
import pytest
from numpy_api.comparison import assert_same
from scipy import special

import ferrule
from ferrule import lax, nn

SCORES = np.array([[0.5, -1.0, 2.0], [1000.0, -1000.0, 999.0], [-np.inf, 0.0, 1.0]])
KEPT = np.array([True, False, True])
WEIGHTS = np.array([0.0, 2.0, -1.0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations(dtype):
    x, weights = SCORES.astype(dtype), WEIGHTS.astype(dtype)
    masked = np.where(KEPT, x, -np.inf)

    def ours(x):
        return [
            nn.relu(x),
            nn.sigmoid(x),
            nn.softplus(x),
            nn.softmax(x),
            nn.softmax(x, where=KEPT),
            nn.log_softmax(x, axis=0),
            nn.logsumexp(x),
            nn.logsumexp(x, 1, keepdims=True, where=KEPT),
            nn.logsumexp(x, 1, weights, return_sign=True),
            nn.logsumexp(x[2, :1]),
        ]

    expected = [
        np.maximum(x, 0),
        special.expit(x),
        np.logaddexp(x, 0),
        special.softmax(x, -1),
        special.softmax(masked, -1),
        special.log_softmax(x, 0),
        special.logsumexp(x),
        special.logsumexp(masked, 1, keepdims=True),
        special.logsumexp(x, 1, weights, return_sign=True),
        x[2, 0],
    ]
    for run in (ours, ferrule.jit(ours)):
        assert_same(run(x), expected)


def test_the_gradient_of_logsumexp_is_softmax():
    assert_same(ferrule.vmap(ferrule.grad(nn.logsumexp))(SCORES), special.softmax(SCORES, -1))


def test_relu_passes_nan_on():
    assert np.isnan(nn.relu(np.nan))


def test_one_hot():
    assert_same(
        nn.one_hot([2, -1, 0, 3], 3), np.array([[0.0, 0, 1], [0, 0, 0], [1, 0, 0], [0, 0, 0]])
    )
    assert_same(nn.one_hot(np.array([1]), 2, dtype=int, axis=0), np.array([[0], [1]]))


def test_select_and_dot_general():
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert_same(lax.select(x > 2, x, 0.5), np.where(x > 2, x, 0.5))
    assert_same(lax.dot_general(x, x, (((1,), (1,)), ((0,), (0,)))), (x * x).sum(1))
    small, numbers = np.array([100, 100], np.int8), (([0], [0]), ([], []))
    assert_same(lax.dot_general(small, small, numbers, None, "int32"), np.int32(20000))


def test_stop_gradient_takes_trees():
    def loss(x):
        stopped = lax.stop_gradient({"a": x, "b": [x * x, None]})
        return x * stopped["a"] + stopped["b"][0]

    assert ferrule.grad(loss)(3.0) == 3.0


def test_primitives_are_those_that_programs_hold():
    program = ferrule.make_program(lambda x: np.sin(x) * x)(1.0)
    assert [equation.primitive for equation in program.equations] == [lax.sin_p, lax.mul_p]


@pytest.mark.parametrize("name", ["lax", "nn", "numpy", "numpy.linalg", "random", "typing"])
def test_namespaces_are_reachable_both_ways(name):
    module = importlib.import_module(f"ferrule.{name}")
    assert module is eval(f"ferrule.{name}")
    assert all(hasattr(module, public) for public in module.__all__)
