"""Small programs that other array systems have got wrong."""

import numpy as np
import pytest
from numpy_api.comparison import assert_same

import ferrule
from ferrule import grad, jit
from ferrule import numpy as xp


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    return jit if request.param == "compiled" else lambda function: function


def test_a_power_series_is_smooth_at_zero(run):
    coefficients = np.array([5.0, -2.0, 1.5, 4.0])

    def series(t):
        return xp.sum(coefficients * xp.power(t, xp.arange(4)))

    assert_same(run(lambda t: [grad(series)(t), grad(grad(series))(t)])(0.0), [-2.0, 3.0])


def test_a_squared_norm_is_smooth_at_the_origin(run):
    points = np.array([[3.0, -4.0, 1.0], [0.0, 0.0, 0.0]])
    assert_same(run(grad(lambda p: xp.sum(xp.linalg.norm(p, axis=1) ** 2)))(points), 2 * points)


def test_a_singular_intermediate_gives_no_wrong_number(run):
    derivative = float(run(grad(lambda x: xp.cos(xp.sqrt(x))))(0.0))
    assert np.isnan(derivative) or derivative == pytest.approx(-0.5)


def test_backward_slices_read_and_pull_back(run):
    x, slices = np.arange(1.0, 8.0), np.s_[3:-1:-1, 1:4:-2, -20::-1, 20:-20:-3, -2:0:-2, ::-9]

    def both(v):
        return [(v[s], grad(lambda u, s=s: xp.sum(u[s] ** 2))(v)) for s in slices]

    expected = [(x[s], 2 * x * np.isin(x, x[s])) for s in slices]
    assert_same(run(both)(xp.asarray(x)), expected)


def test_products_scattered_onto_repeats_have_a_gradient(run):
    group, factors = np.array([0, 2, 0, 2, 2]), np.array([2.0, 3.0, -1.5, 0.5, 4.0])
    found = run(grad(lambda f: xp.sum(xp.ones(3).at[group].multiply(f))))(factors)
    assert_same(found, np.array([-1.5, 2.0, 2.0, 12.0, 1.5]))


def test_a_row_is_overwritten_with_its_own_shift(run):
    grid = np.random.default_rng(13).normal(size=(3, 64))

    def shuffle(g):
        g = 2 * g  # a temporary, so its buffer is free to be reused
        g = g.at[1].set(xp.roll(g[1], 7))
        return g.at[:, 1:].set(g[:, :-1])

    expected = 2 * grid
    expected[1] = np.roll(expected[1], 7)
    expected[:, 1:] = expected[:, :-1].copy()
    assert_same(run(shuffle)(xp.asarray(grid)), expected)


def test_a_masked_mean_ignores_what_is_masked(run):
    x = np.array([1.0, 0.0, 4.0])
    found = run(grad(lambda x: xp.mean(xp.log(x), where=x > 0)))(x)
    assert_same(found, np.array([0.5, 0.0, 0.125]))


def test_an_example_with_a_nan_does_not_reach_the_others(run):
    x = np.array([[1.0, np.nan], [1.0, 2.0]])
    assert_same(run(ferrule.vmap(grad(xp.max)))(x)[1], np.array([0.0, 1.0]))


def test_the_curvature_of_a_perfect_correlation():
    u, v = np.array([1.0, -1.0, 1.0, -1.0]), np.array([1.0, 1.0, -1.0, -1.0])
    curvature = ferrule.hessian(lambda t: xp.corrcoef(u, u + t * v)[0, 1])  # of 1 / sqrt(1 + t**2)
    np.testing.assert_allclose(curvature(0.0), -1.0)
