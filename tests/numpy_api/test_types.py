"""What a type checker makes of `ferrule.numpy`. mypy checks this file with the source.

It reports an ignore that is not needed, so each one here asserts that a mistake is caught.
"""

from typing import assert_type

import numpy as np

import ferrule.numpy as xp
from ferrule import Array, ops


def test_right_programs_give_arrays() -> None:
    x, matrix = xp.linspace(0, 1, 3), xp.eye(3, dtype=xp.float32)
    results = [
        assert_type(x, Array),
        assert_type(xp.sin([1.0, 2.0]) + xp.cos(np.ones(2)) * xp.exp(np.float32(1)), Array),
        assert_type(xp.add(x, 1j, dtype=complex), Array),
        assert_type(xp.maximum.accumulate(range(3)), Array),
        assert_type(xp.power.outer(x, (1, 2)), Array),
        assert_type(xp.sum([[1, 2], [3, 4]], axis=(0, np.int64(1)), dtype="int32"), Array),
        assert_type(xp.transpose(matrix, np.argsort([1, 0])), Array),
        assert_type(xp.zeros((x.shape[0], 2), np.float32), Array),
        assert_type(xp.reshape(matrix, [-1]), Array),
        assert_type(xp.arange(x.size), Array),
        assert_type(xp.float32(1), Array),
        assert_type(xp.where(x > 0, x, 0), Array),
        assert_type(xp.where(x > 0)[0], Array),
        assert_type(xp.concatenate([x, np.ones(2), [1.0]]), Array),
        assert_type(xp.stack(matrix), Array),
        assert_type(xp.einsum("ij,j->i", matrix, x), Array),
        assert_type(xp.pad(matrix, ((1, 2), (0, 1)), constant_values=1), Array),
        assert_type(xp.unique(x), Array),
        assert_type(xp.atleast_2d(x), Array),
        assert_type(xp.average(x, weights=[1, 2, 3]), Array),
        assert_type(xp.linspace(0, 1, retstep=True)[1], Array),
        assert_type(xp.histogram(x, bins="auto")[0], Array),
        assert_type(xp.r_[0:3, x, 1], Array),
        assert_type(xp.linalg.svd(matrix).S, Array),
        assert_type(xp.linalg.qr(matrix)[0], Array),
        assert_type(xp.linalg.norm(matrix, "fro"), Array),
        assert_type(xp.fft.rfft(x, n=4), Array),
        assert_type(ops.segment_sum(x, [0, 0, 1], 2), Array),
    ]
    assert all(isinstance(result, Array) for result in results)
    assert assert_type(xp.finfo(x).eps, float) == 2.0**-52


def mistakes(x: Array) -> int:
    xp.sum(x, axis="0")  # type: ignore[arg-type]
    xp.sum(x, axes=0)  # type: ignore[call-arg]
    xp.sin(x, x, x)  # type: ignore[call-arg]
    xp.sin("x")  # type: ignore[arg-type]
    xp.add(x)  # type: ignore[call-arg]
    xp.sin.reduce(x)  # type: ignore[attr-defined]
    xp.zeros(3).no_such_method()  # type: ignore[attr-defined]
    xp.zeros(2.5)  # type: ignore[arg-type]
    xp.zeros(2, 3)  # type: ignore[arg-type]
    xp.where(x, x)  # type: ignore[call-overload]
    xp.linalg.svd(x).no_such_factor  # type: ignore[attr-defined]  # noqa: B018
    ops.segment_sum(x)  # type: ignore[call-arg]
    return xp.mean(x)  # type: ignore[return-value]
