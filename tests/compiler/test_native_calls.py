"""Calls to machine code by address, with ctypes callbacks standing in for C."""

import ctypes

import numpy as np
import pytest

import ferrule
from ferrule import ShapedArray, lax
from ferrule.primitives.native import NativeFunction, native_call_p

Doubles = ctypes.POINTER(ctypes.c_double)


@ctypes.CFUNCTYPE(ctypes.c_int, Doubles, Doubles, Doubles, Doubles, ctypes.c_int64, ctypes.c_double)
def scaled_reverse_sum(x, y, out, work, n, scale):
    work[0] = scale
    totals = [work[0] * x[i] + y[n - 1 - i] for i in range(n)]
    for i, total in enumerate(totals):
        out[i] = total
    return 7 if any(np.isnan(totals)) else 0


ADDRESS = ctypes.cast(scaled_reverse_sum, ctypes.c_void_p).value
FUNCTION = NativeFunction("scaled_reverse_sum", ADDRESS, ArithmeticError)


def call(x, y, **options):
    n = x.shape[-1]
    (out,) = native_call_p(
        x,
        ferrule.numpy.broadcast_to(y, x.shape),
        function=FUNCTION,
        batch=x.shape[:-1],
        results=(ShapedArray((n,), float),),
        scratch=(ShapedArray((100,), float),),
        values=((np.dtype(np.int64), n), (np.dtype(float), 2.5)),
        **{"aliases": (), "parallel": False, **options},
    )
    return out


OPTIONS = [{}, {"parallel": True}, {"aliases": ((0, 0),)}, {"aliases": ((0, 1),), "parallel": True}]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 70, 5), (0, 5)])
def test_each_item_is_called(shape, options):
    x, y = np.random.default_rng(0).normal(size=shape), np.arange(5.0)

    def function(x, y):
        return call(x[..., ::-1], y, **options), x

    for run in (function, ferrule.jit(function)):
        result, kept = run(x, y)
        np.testing.assert_allclose(result, 2.5 * x[..., ::-1] + y[::-1])
        np.testing.assert_array_equal(kept, x)


def test_symbolic_sizes_and_loops():
    function = ferrule.jit(lambda x, y: lax.map(lambda row: call(row, y), x), shapes=("m, n", "n"))
    for shape in [(3, 4), (6, 1), (0, 2)]:
        x, y = np.ones(shape), np.arange(float(shape[1]))
        np.testing.assert_allclose(function(x, y), 2.5 * x + y[::-1])


@pytest.mark.parametrize("options", OPTIONS)
def test_a_status_raises_and_the_next_call_works(options):
    function, x = ferrule.jit(lambda x: call(x, x[0], **options)), np.ones((40, 3))
    with pytest.raises(ArithmeticError, match="7"):
        function(np.where(np.arange(40)[:, None] == 33, np.nan, x))
    np.testing.assert_allclose(function(x), 3.5 * x)
