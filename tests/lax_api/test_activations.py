"""Activations against their textbook formulas, and their derivatives where those overflow."""

import numpy as np
import pytest
from numpy_api.comparison import assert_same
from scipy import special

import ferrule
from ferrule import nn

FORMULAS = {
    "identity": lambda x: x,
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.exp(x) - 1),
    "celu": lambda x: np.where(x > 0, x, np.exp(x) - 1),
    "selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "tanh": np.tanh,
    "log_sigmoid": special.log_expit,
    "soft_sign": lambda x: x / (1 + abs(x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
    "gelu": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "glu": lambda x: x[:10] * special.expit(x[10:]),
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "hard_sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hard_silu": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "squareplus": lambda x: (x + np.sqrt(x**2 + 4)) / 2,
    "sparse_plus": lambda x: np.where(abs(x) < 1, (x + 1) ** 2 / 4, np.maximum(x, 0)),
    "sparse_sigmoid": lambda x: np.clip((x + 1) / 2, 0, 1),
    "logmeanexp": lambda x: np.log(np.mean(np.exp(x))),
    "standardize": lambda x: (x - x.mean()) / np.sqrt(x.var() + 1e-5),
}
X = np.linspace(-7, 7, 20)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values(dtype):
    def ours(x):
        return [getattr(nn, name)(x) for name in FORMULAS] + [nn.gelu(x, False), nn.log1mexp(x * x)]

    expected = [f(X) for f in FORMULAS.values()] + [X * special.ndtr(X), np.log(1 - np.exp(-X * X))]
    for run in (ours, ferrule.jit(ours)):
        assert_same(run(X.astype(dtype)), [each.astype(dtype) for each in expected])


@pytest.mark.parametrize("name", FORMULAS)
def test_derivatives(name):
    derivative = ferrule.grad(lambda x: (getattr(nn, name)(x) ** 3).sum())
    above, below = ((FORMULAS[name](X + h * np.cos(X)) ** 3).sum() for h in (1e-6, -1e-6))
    np.testing.assert_allclose(derivative(X) @ np.cos(X), (above - below) / 2e-6, 1e-6, 1e-6)
    assert np.isfinite(derivative(np.array([-1e4, 0, 0, 1e4]))).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_limits(dtype):
    huge = np.finfo(dtype).max
    x = np.array([-np.inf, -huge, huge, np.inf], dtype)
    ramps = [nn.silu, nn.mish, nn.gelu, lambda x: nn.gelu(x, False), nn.hard_silu, nn.squareplus]

    def results(x):
        return [ferrule.vmap(ferrule.value_and_grad(f))(x) for f in ramps], nn.soft_sign(x)

    for pairs, signs in (results(x), ferrule.jit(results)(x)):
        np.testing.assert_array_equal(signs, np.sign(x))
        for values, derivatives in pairs:
            np.testing.assert_allclose(values, np.maximum(x, 0), atol=1e-30)
            np.testing.assert_allclose(derivatives, x > 0, atol=1e-30)
