"""Sums keep their accuracy along any axis, inside products, and at repeated indices."""

import math

import numpy as np
import pytest

import ferrule.numpy as xp
from ferrule import grad, jit, ops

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


TERMS = 2**21 + 5
PRODUCTS = {
    "vectors": lambda ones, a: ones @ a[:, 0].flatten(),
    "a strided vector": lambda ones, a: ones @ a[:, 0],
    "vector and matrix": lambda ones, a: ones @ a,
    "matrix and vector": lambda ones, a: a.T @ ones,
    "a broadcast vector": lambda ones, a: xp.dot(xp.ones(TERMS, a.dtype), a),
    "thin matrices": lambda ones, a: xp.stack([ones, ones]) @ a,
    "a batch": lambda ones, a: xp.einsum("ij,ij->j", xp.stack([ones, ones], 1), a),
    "a convolution": lambda ones, a: xp.convolve(ones, a[:, 0], "valid"),
}


@pytest.mark.parametrize("dtype", ["float32", "complex64", "float64"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_long_eager_products(name, dtype):
    a = np.full((TERMS, 2), 0.1, dtype)
    found = PRODUCTS[name](xp.asarray(np.ones(TERMS, dtype)), xp.asarray(a))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, complex(a[0, 0]) * TERMS, 1000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("terms", [20_000, 2**17 + 2**15, 2**17 + 77])
def test_blocks_of_a_product_leave_no_term_out(terms):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (2, 3, terms)), rng.integers(-9, 9, (2, terms, 4))
    assert np.array_equal(xp.asarray(a, float) @ xp.asarray(b, float), a @ b)
    x, k = a[0, 0], a[1, 1, :-3]
    assert np.array_equal(xp.dot(x * 1.0, x * 1.0), x @ x)
    assert np.array_equal(xp.convolve(x * 1.0, k * 1.0, "valid"), np.convolve(x, k, "valid"))


def test_a_half_precision_product_whose_blocks_would_overflow():
    a = np.repeat(np.float16([100, -100, 0.25]), 20_000)
    assert xp.dot(xp.ones(a.size, a.dtype), a) == 5000


AT_ONE_INDEX = {
    "at": lambda v, i: xp.zeros(3, v.dtype).at[i].add(v)[1],
    "at, in a large array": lambda v, i: xp.zeros(5 * v.size, v.dtype).at[i].add(v)[1],
    "at, on two axes": lambda v, i: xp.zeros((2, 2), v.dtype).at[i, i].add(v)[1, 1],
    "segment_sum": lambda v, i: ops.segment_sum(v[:, None], i, 2)[1, 0],
    "bincount": lambda v, i: xp.bincount(i, v)[1],
    "histogram": lambda v, i: xp.histogram(i, 1, weights=v)[0][0],
    "the gradient of a read": lambda v, i: grad(lambda t: (t[i] * v).sum())(v[:2])[1],
}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", AT_ONE_INDEX)
def test_many_eager_updates_of_one_element(name, dtype):
    v = np.full(300_000, 0.1, dtype)
    found = AT_ONE_INDEX[name](xp.asarray(v), xp.ones(v.size, int))
    tolerance = max(float(np.finfo(dtype).eps), 3e-13)
    assert float(found) == pytest.approx(float(v[0]) * v.size, tolerance)


@pytest.mark.parametrize("dtype", ["float32", "complex128", "float64"])
@pytest.mark.parametrize("rows", [3, 40_000])
def test_blocks_of_updates_leave_no_term_out(rows, dtype):
    rng = np.random.default_rng(0)
    index, values = rng.integers(0, 3, 50_001), rng.integers(-9, 9, (50_001, 2))
    index[index == 2] = rows
    found = xp.asarray(-np.zeros((rows, 2), dtype)).at[index].add(values, mode="drop")[:3]
    assert np.array_equal(found, [values[index == n].sum(0) for n in range(3)])
    assert np.signbit(np.asarray(found[2]).real).all()
