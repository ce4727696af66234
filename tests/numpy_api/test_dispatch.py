"""NumPy's own functions: they trace on traced values, and work as ever on concrete ones."""

import collections

import numpy as np
import pytest
from numpy_api.comparison import assert_same
from scipy import special

import ferrule
from ferrule import numpy as xp

M = np.array([[2.0, 1.0], [0.5, 3.0]])


def in_plain_numpy(x):
    return [
        np.sin(x),
        np.sum(x, axis=0, keepdims=True),
        M * x - np.float64(2) / x,
        M @ x,
        x > M,
        np.where(x > 1, x, 0),
        np.concatenate([M, x]),
        np.einsum("ij,jk", x, M),
        np.clip(x, 1, 2),
        np.linalg.norm(x, axis=1),
        np.maximum.reduce(x),
        np.reshape(x, (4,)),
        np.zeros_like(x),
    ]


def test_numpy_functions_trace():
    assert_same(ferrule.jit(in_plain_numpy)(M), in_plain_numpy(M))
    assert_same(ferrule.grad(lambda x: np.sum(M * np.sin(x)))(M), M * np.cos(M))
    assert_same(ferrule.vmap(np.linalg.norm)(M), np.linalg.norm(M, axis=1))


def test_numpy_on_the_left_of_an_operator_gives_an_array():
    x = xp.asarray(M)
    assert_same([M * x, np.float32(2) - x, M @ x, x == M], [M * M, 2 - M, M @ M, M == M])


@pytest.mark.parametrize(
    "function",
    [
        np.sin,
        np.sum,
        np.median,
        np.linalg.inv,
        np.fft.fft,
        np.add.accumulate,
        np.array2string,
        special.erf,
        lambda x: np.allclose(x, M),
        lambda x: np.block([[x, x]]),
        lambda x: np.stack(collections.deque([x, x])),
        lambda x: np.pad(x, 1, "mean"),
        lambda x: np.average(M, weights=x),
        lambda x: np.sin(M, where=x > 1, out=np.zeros((2, 2))),
        lambda x: np.ones(2, like=x),
    ],
)
def test_any_numpy_function_works_on_a_concrete_array(function):
    found, expected = function(xp.asarray(M)), function(M)
    assert type(found) is type(expected)
    np.testing.assert_array_equal(found, expected)


def test_numpy_updates_its_own_arrays_in_place():
    total = alias = np.ones((2, 2))
    total += xp.asarray(M)
    total[xp.asarray(0)] = xp.zeros(2)
    assert total is alias
    np.testing.assert_array_equal(total, [[0, 0], M[1] + 1])


def test_numpy_cannot_write_to_an_array():
    x = xp.asarray(M)
    for write in (
        lambda: np.sin(M, out=x),
        lambda: np.add.at(x, 0, 1),
        lambda: np.copyto(x, 0),
        lambda: np.sum(M[None], 0, out=x),
    ):
        with pytest.raises((TypeError, ValueError), match=r"immutable|read-only"):
            write()
    np.testing.assert_array_equal(x, M)


def test_what_cannot_be_traced_raises():
    def add_in_place(x):
        total = np.zeros((2, 2))
        total += x

    with pytest.raises(TypeError, match=r"y = y \+ x"):
        ferrule.make_program(add_in_place)(M)
    for transform in (ferrule.make_program, ferrule.grad):
        with pytest.raises(TypeError, match=r"numpy\.array2string, which ferrule\.numpy"):
            transform(lambda x: np.array2string(x))(M)


def test_a_traced_constant_is_evaluated_for_numpy():
    assert ferrule.jit(lambda x: x * len(np.array2string(xp.arange(2))))(1) == len("[0 1]")
