"""What the table's smooth samples cannot show: kinks, zeros, known answers and refusals."""

import numpy as np
import pytest
from primitives.table import threefry_in_python

import ferrule
from ferrule import numpy as xp
from ferrule import primitives as prims

GROUPS = np.array([0, 0, 0, 1])

# function, point, gradient
GRADIENTS = {
    "abs at 0": (xp.abs, 0.0, 0.0),
    "complex abs at 0": (xp.abs, 0j, 0j),
    "hypot at the origin": (lambda x: xp.hypot(x[0], x[1]), [0.0, 0.0], [0.0, 0.0]),
    "norm at the origin": (xp.linalg.norm, [0.0, 0.0], [0.0, 0.0]),
    "3-norm at the origin": (lambda x: xp.linalg.norm(x, 3), [0.0, 0.0], [0.0, 0.0]),
    "maximum at a tie": (lambda x: xp.maximum(x, 1.0), 1.0, 0.5),
    "clip at a bound": (lambda x: xp.clip(x, 0, 1), 1.0, 0.5),
    "max at a tie": (xp.max, [2.0, 1.0, 2.0], [0.5, 0.0, 0.5]),
    "relu at 0": (ferrule.nn.relu, 0.0, 0.0),
    "stop_gradient": (lambda x: x * prims.stop_gradient(x), 3.0, 3.0),
    "to half precision": (lambda x: x.astype("float16").astype("float64"), 3.0, 1.0),
    "product with a zero": (xp.prod, [2.0, 0.0, 3.0], [0.0, 6.0, 0.0]),
    "product with two zeros": (xp.prod, [2.0, 0.0, 0.0], [0.0, 0.0, 0.0]),
    "running product with a zero": (
        lambda x: xp.cumprod(x).sum(),
        [2.0, 0.0, 3.0],
        [1.0, 8.0, 0.0],
    ),
    "scattered product with a zero": (
        lambda x: xp.ones(2).at[GROUPS].multiply(x).sum(),
        [2.0, 0.0, 3.0, 0.0],
        [0.0, 6.0, 0.0, 1.0],
    ),
    "scattered max at a tie": (
        lambda x: xp.zeros(2).at[GROUPS].max(x).sum(),
        [2.0, 2.0, 1.0, -1.0],
        [0.5, 0.5, 0.0, 0.0],
    ),
    "the last of repeated writes": (
        lambda x: xp.zeros(2).at[GROUPS].set(x).sum(),
        [1.0, 2.0, 3.0, 4.0],
        [0.0, 0.0, 1.0, 1.0],
    ),
    "zeroth power at 0": (lambda x: x ** xp.zeros(()), 0.0, 0.0),
    "exponent of 0": (lambda y: 0.0**y, 2.0, 0.0),
    "the branch not taken": (lambda x: xp.where(x > 0, xp.sqrt(x), 0), -1.0, 0.0),
    "the loser of maximum": (lambda x: xp.maximum(xp.sqrt(x), 1), 0.0, 0.0),
    "logaddexp far out": (lambda x: xp.logaddexp(x, 0), 1e4, 1.0),
    "sigmoid far out": (ferrule.nn.sigmoid, -1e4, 0.0),
    "sinc at 0": (xp.sinc, 0.0, 0.0),
    "curvature of sinc at 0": (lambda x: ferrule.grad(xp.sinc)(x), 0.0, -(np.pi**2) / 3),
    "fraction of a whole number": (lambda x: xp.modf(x)[0], 2.0, 1.0),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient(name):
    function, point, expected = GRADIENTS[name]
    for gradient in (ferrule.grad(function), ferrule.jit(ferrule.grad(function))):
        np.testing.assert_allclose(gradient(np.array(point)), expected, rtol=1e-12, strict=True)


# The usual test vectors of Threefry-2x32: all zeros, all ones, and digits of pi.
@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, 0, 0x6B200159_99BA4EFE),
        (2**64 - 1, 2**64 - 1, 0x1CB996FC_BB002BE7),
        (0x13198A2E_03707344, 0x243F6A88_85A308D3, 0xC4923A9C_483DF7A0),
    ],
)
def test_threefry_known_answers(key, counter, expected):
    assert threefry_in_python(key, counter) == expected
    assert int(prims.threefry(np.uint64(key), np.uint64(counter))) == expected


def test_nan_is_the_extreme_and_sorts_last():
    def answers(x):
        return x.max(), x.min(), x.argmax(), x.argmin(), x.argsort(stable=True)

    x = np.array([3.0, -np.inf, 1.0, np.nan, np.inf, 1.0, np.nan, 0.0, 2.0, 5.0])
    for found in (answers(xp.asarray(x)), ferrule.jit(answers)(x)):
        for result, expected in zip(found, answers(x), strict=True):
            np.testing.assert_array_equal(result, expected)


def test_bounds_are_checked_only_where_active():
    def check(index, active):
        return prims.check_bounds_p(index, active, size=3, axis=1)

    index = np.array([1, 7])
    for run in (check, ferrule.jit(check)):
        assert run(index, np.array([True, False]))[0] == 1
        with pytest.raises(IndexError, match="index 7 is out of range for axis 1"):
            run(index, np.array([False, True]))


M, V, N = np.ones((2, 3)), np.ones(3), np.arange(3)

REFUSALS = {
    "one dtype": lambda: prims.add(V, N),
    "one shape": lambda: prims.add(M, V),
    "takes real or complex": lambda: prims.sin(N),
    "takes boolean": lambda: prims.select(V, V, V),
    "takes 2 operands": lambda: prims.add(V),
    "cannot be read as": lambda: prims.bitcast(xp.asarray(V), np.dtype("int32")),
    "Take real": lambda: prims.convert_element_type_p(V * 1j, new_dtype=V.dtype),
    "cannot be broadcast": lambda: prims.broadcast_to(xp.asarray(V), (2,)),
    "cannot be reshaped": lambda: prims.reshape_p(M, shape=(4,)),
    "not an order": lambda: prims.transpose_p(M, permutation=(0, 0)),
    "cannot be joined": lambda: prims.concatenate_p(M, V, axis=0),
    "does not fit": lambda: prims.slice_p(V, starts=(2,), sizes=(2,), strides=(1,)),
    "needs int64 indices": lambda: prims.gather_p(M, V),
    "cannot take 2 indices": lambda: prims.gather_p(V, N, N),
    "the update has shape": lambda: prims.scatter_p(V, M, N, combine="add", unique=False),
    "cannot be multiplied": lambda: prims.dot_general(M, M, ((0,), (1,))),
    "at most once": lambda: prims.reduce_sum_p(M, axes=(2,)),
    "takes uint64": lambda: prims.threefry(np.uint32(0), np.uint32(0)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises(TypeError, match=rf"test_edges.py:\d+: .*{message}"):
        REFUSALS[message]()
