"""float16 arithmetic is machine code, and rounds after each operation as NumPy does."""

import numpy as np
import pytest
from compiler.structure import Structure

import ferrule
import ferrule.numpy as xp
from ferrule.backends.cpu.ir import statements as st

EVERY = np.arange(2**16, dtype=np.uint16).view(np.float16)
SHUFFLED = np.random.default_rng(0).permutation(EVERY)
EXACT = "add subtract multiply divide floor_divide remainder fmod copysign less equal nextafter"


@np.errstate(all="ignore")
def test_arithmetic_is_numpy_s_on_every_number():
    def results(xp, x, y):
        each = [getattr(xp, name)(x, y) for name in EXACT.split()]
        return [*each, xp.sqrt(x), xp.rint(x), x * x, (x + y) - y, x * y / y]

    found = ferrule.jit(lambda x, y: results(xp, x, y))(EVERY, SHUFFLED)
    for ours, theirs in zip(found, results(np, EVERY, SHUFFLED), strict=True):
        np.testing.assert_array_equal(np.asarray(ours), theirs, strict=True)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sin"])
@np.errstate(all="ignore")
def test_functions_are_within_a_rounding(name):
    expected = getattr(np, name)(EVERY.astype(float)).astype(np.float16)
    found = np.asarray(ferrule.jit(getattr(xp, name))(EVERY))
    np.testing.assert_allclose(found, expected, rtol=2**-10, atol=2**-24, strict=True)


def test_long_sums_do_not_stall():
    ones = np.ones((8, 5000), np.float16)
    products, sums = ferrule.jit(lambda x: (x @ x.T, x.sum(1)))(ones)
    assert (np.asarray(products) == 5000).all()
    assert (np.asarray(sums) == 5000).all()


def test_a_gradient_never_calls_python():
    def loss(w, x):
        return (xp.tanh(x @ (w[1:] - w[:-1]).T).cumsum(0).max(1) ** 2).sum()

    w = np.ones((30, 30), np.float16)
    assert not Structure(ferrule.grad(loss), w, w).all(st.HostCall)


def test_an_addition_to_a_window():
    x = np.random.default_rng(1).normal(size=(40, 30)).astype(np.float16)
    expected = x.copy()
    expected[1::3] += x[:13]
    expected[7] += x[0]
    found = ferrule.jit(lambda x, i: x.at[1::3].add(x[:13]).at[i].add(x[0]))(x, 7)
    np.testing.assert_array_equal(found, expected)
