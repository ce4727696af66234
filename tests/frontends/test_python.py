"""`imperative` gives Python's results, and derivatives that agree with finite differences."""

import functools

import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.linalg
import scipy.optimize
from frontends import fuzz_python
from frontends.programs import PROGRAMS, libraries

import ferrule
from ferrule import imperative
from ferrule.tree_util import tree_flatten, tree_leaves

POINTS = [np.random.default_rng(seed).normal(size=12) for seed in (3, 6, 13)]
each_program = pytest.mark.parametrize("function", PROGRAMS.values(), ids=PROGRAMS)


@pytest.fixture(autouse=True)
def numba_as_python(monkeypatch):
    """Numba need not compile for the expected values."""
    kernel = libraries.smooth
    monkeypatch.setattr(type(kernel), "__call__", lambda self, *args: self.py_func(*args))


def assert_same(found, expected):
    (found, tree), (expected, expected_tree) = tree_flatten(found), tree_flatten(expected)
    assert tree == expected_tree
    for a, b in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        assert a.shape == b.shape
        assert a.dtype == b.dtype or not a.shape  # a number that starts as 0 may become a float
        np.testing.assert_allclose(a, b, rtol=1e-11, atol=1e-13)


@each_program
def test_compiled_results_are_pythons(function):
    compiled = ferrule.jit(imperative(function))
    for x in POINTS:
        assert_same(compiled(x), function(x.copy()))


@pytest.mark.slow
@each_program
@pytest.mark.parametrize("convert", [np.array, ferrule.numpy.asarray])
def test_results_outside_jit(function, convert):
    assert_same(imperative(function)(convert(POINTS[0])), function(POINTS[0].copy()))


@pytest.mark.parametrize(
    ("name", "scans", "whiles"),
    [
        ("rows_in_a_loop", 2, 0),
        ("columns_from_rows", 1, 0),
        ("random_numbers_in_loops_and_branches", 1, 0),
        ("swapped_buffers", 1, 0),
        ("objects", 1, 0),
        ("a_while_loop_that_counts", 1, 0),
        ("snapshots", 1, 0),
        ("newton", 0, 1),
        ("constant_loops", 0, 0),
        ("masks", 0, 0),
    ],
)
def test_loops_are_not_unrolled(name, scans, whiles):
    text = str(ferrule.make_program(imperative(PROGRAMS[name]))(POINTS[0]))
    assert (text.count("= scan("), text.count("= while(")) == (scans, whiles)


def test_what_is_stored_back_through_a_mask_is_not_gathered():
    def clipped(x):
        y = x.copy()
        y[x > 0] += np.exp(x[x > 0])
        return y, y[y < 1].mean()

    assert "?" not in ferrule.jit(imperative(clipped)).lower(POINTS[0]).as_text()


def covariance(a, b):
    c = np.zeros((20, 20))
    for i in range(20):
        c[i:, i] = c[i, i:] = a[:, i] @ b[:, i:]
    return c


def entry_by_entry(a, b):
    c = np.zeros((20, 18))
    for i in range(20):
        for j in range(18):
            c[i, j] = np.dot(a.T[i, 1:], b[:-1, j + 2]) + b[2:, i].dot(a[:-2, ::-1])[j]
    return c


def with_a_factor_that_changes(a, b):
    a = a.copy()
    for i in range(20):
        a[:20, i] = a[:, i] @ b / 9
    return a


@pytest.mark.parametrize(
    ("function", "hoisted"), [(covariance, 1), (entry_by_entry, 2), (with_a_factor_that_changes, 0)]
)
def test_products_of_rows_in_a_loop_are_parts_of_one_product(function, hoisted):
    a, b = np.random.default_rng(0).normal(size=(2, 24, 20))
    program = ferrule.make_program(imperative(function))(a, b)
    outer = [e.primitive.name for e in program.equations]
    assert outer.count("dot_general") == hoisted
    assert_same(ferrule.jit(imperative(function))(a, b), function(a, b))


def total(function, x):
    return sum(np.sum(np.sin(np.real(leaf) * 1.0)) for leaf in tree_leaves(function(x)))


@pytest.mark.slow
@each_program
def test_gradients(function):
    x, direction, step = POINTS[0], POINTS[1], 1e-6
    if function is libraries.numpy_and_scipy:
        step = 1e-3  # it rounds to float32
    gradient = ferrule.jit(ferrule.grad(lambda x: total(imperative(function), x)))(x)
    ends = [total(function, x + sign * step * direction) for sign in (1, -1)]
    assert np.isclose(gradient @ direction, (ends[0] - ends[1]) / (2 * step), rtol=1e-3)


@pytest.mark.parametrize(
    ("seeds", "compiled"),
    [(range(15), False), pytest.param(range(15, 75), True, marks=pytest.mark.slow)],
)
def test_random_programs(seeds, compiled):
    outcomes = [fuzz_python.check(seed, compiled) for seed in seeds]
    assert outcomes.count("same") > 0.7 * len(outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["early_exits", "masks", "objects", "newton", "checks_that_pass"])
def test_other_transformations(name):
    function = PROGRAMS[name]
    converted = functools.partial(total, imperative(function))
    batched = ferrule.jit(ferrule.vmap(converted))(np.stack(POINTS))
    assert np.allclose(batched, [total(function, x) for x in POINTS])
    x, direction = POINTS[:2]
    forward = ferrule.jvp(converted, (x,), (direction,))[1]  # outside jit
    assert np.isclose(forward, ferrule.jit(ferrule.grad(converted))(x) @ direction)


@pytest.mark.slow
def test_scipys_solvers_and_interpolants():
    conductivity = scipy.interpolate.CubicSpline([-9, 0, 2, 9], [2.0, 1.5, 1.2, 1.0])

    def model(p):
        u, bands = np.linspace(0, 1, 8), np.zeros((3, 8))

        def balance(top):
            return p[0] - top**3 - (top - u[0]) * (2 if top > 0 else 3)

        for _ in range(6):
            bands[1] = 1 + 2 * conductivity(u)
            bands[0, 1:] = bands[2, :-1] = -(p[1] ** 2) / 9
            u[0] = scipy.optimize.brentq(balance, -9, 9, xtol=1e-14)
            u = scipy.linalg.solve_banded((1, 1), bands, u)
        path = scipy.integrate.odeint(
            lambda y, t, k: [-k * y[0]], [1], [0, 1], (u[0],), atol=1e-13, rtol=1e-13
        )
        path[1] *= scipy.optimize.fsolve(lambda y: y**3 - 2 - p[2], 1, xtol=1e-12)
        return u.sum() + path.sum()

    p, step = np.array([1.5, 0.7, 0.2]), 1e-5
    value, gradient = ferrule.jit(ferrule.value_and_grad(imperative(model)))(p)
    assert np.isclose(value, model(p), rtol=1e-10)
    differences = [(model(p + h) - model(p - h)) / (2 * step) for h in step * np.eye(3)]
    assert np.allclose(gradient, differences, rtol=1e-5)


def test_symbolic_sizes():
    def running_mean(x):
        y = np.zeros(len(x))
        for i in range(len(x)):
            y[i] = x[: i + 1].sum() / (i + 1) if len(x) != 3 else 0
        return y

    compiled = ferrule.jit(imperative(running_mean), shapes=("n",))
    for size in (3, 5):
        assert_same(compiled(POINTS[0][:size]), running_mean(POINTS[0][:size]))
