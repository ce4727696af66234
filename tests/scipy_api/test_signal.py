"""Convolutions and correlations against SciPy."""

import itertools

import numpy as np
import pytest
import scipy.signal
from numpy_api.comparison import assert_same

import ferrule
from ferrule.scipy import signal
from ferrule.testing import check_grads

MODES = ("full", "same", "valid")
SHAPES = [
    ((), ()),
    ((7,), (4,)),
    ((4,), (7,)),
    ((6, 5), (3, 2)),
    ((2, 3), (5, 6)),
    ((3, 4), (3, 4)),
    ((9, 10), (8, 7)),  # a kernel that is taken a row at a time
    ((4, 3, 5), (2, 1, 3)),
]


def sample(shapes, dtype="f8"):
    rng = np.random.default_rng(0)
    parts = [rng.integers(-3, 4, (2, *shape)) for shape in shapes]
    return [np.asarray(a + 1j * b if dtype == "c16" else a, dtype) for a, b in parts]


def everything(module, x, y):
    results = [module.fftconvolve(x, y, mode) for mode in MODES]
    for name, mode, method in itertools.product(["convolve", "correlate"], MODES, ["auto", "fft"]):
        results.append(getattr(module, name)(x, y, mode, method))
    if x.ndim == 2:
        planar = module.convolve2d, module.correlate2d
        for f, mode, boundary in itertools.product(planar, MODES, ["fill", "wrap", "symm"]):
            results.append(f(x, y, mode, boundary, 2))
            if f is scipy.signal.correlate2d and mode == "valid" and x.size < y.size:
                results[-1] = results[-1].conj()  # here SciPy conjugates the wrong array
    return results


@pytest.mark.parametrize(
    "shapes, dtype",
    [*((each, "c16") for each in SHAPES), *itertools.product(SHAPES[1:4], ["f8", "i4"])],
    ids=str,
)
def test_values(shapes, dtype):
    x, y = sample(shapes, dtype)
    assert_same(everything(signal, x, y), everything(scipy.signal, x, y))


@pytest.mark.parametrize("dtype", ["?", "u1", "f4"])
def test_the_dtype_is_kept(dtype):
    x, y = sample(SHAPES[3], dtype)
    expected = scipy.signal.convolve(x.astype(int), y.astype(int))
    assert_same(signal.convolve(x, y), expected.astype(dtype))


@pytest.mark.parametrize("mode", MODES)
def test_other_axes_broadcast(mode):
    for shapes, axes in [
        (((3, 6), (3, 2)), 1),
        (((1, 3), (4, 6)), -1),
        (((1, 5), (3, 2)), None),
        (((1, 5), (3, 1)), None),
    ]:
        x, y = sample(shapes)
        assert_same(
            signal.fftconvolve(x, y, mode, axes), scipy.signal.fftconvolve(x, y, mode, axes)
        )


@pytest.mark.parametrize("shapes", [SHAPES[3], SHAPES[6]], ids=str)
def test_transformed(shapes):
    def f(x, y, module=signal):
        return [
            module.correlate2d(x, y, "same", "symm"),
            module.convolve(x, y, "valid"),
            module.fftconvolve(x, y, "same"),
        ]

    x, y = sample(shapes)
    expected = f(x, y, scipy.signal)
    assert_same(ferrule.jit(f)(x, y), expected)
    assert_same(ferrule.jit(f, shapes=("n, m", None))(x, y), expected)
    assert_same([each[1] for each in ferrule.vmap(f, (None, 0))(x, np.stack([-y, y]))], expected)
    check_grads(f, (x, y), order=1)


@pytest.mark.parametrize(
    "f, shapes, options, text",
    [
        (signal.convolve, ((3,), (3, 3)), {}, "same number of axes"),
        (signal.fftconvolve, ((3,), (0,)), {}, "neither empty"),
        (signal.correlate, ((2, 3), (3, 2)), {"mode": "valid"}, "at least as large"),
        (signal.fftconvolve, ((2, 3), (3, 2)), {"mode": "valid"}, "at least as large"),
        (signal.fftconvolve, ((2, 3), (3, 2)), {"axes": 0}, "do not broadcast"),
        (signal.convolve2d, ((3,), (3,)), {}, "takes matrices"),
        (signal.convolve, ((3,), (3,)), {"mode": "all"}, "mode='all'"),
        (signal.convolve, ((3,), (3,)), {"method": "oa"}, "method='oa'"),
        (signal.correlate2d, ((3, 3), (3, 3)), {"boundary": "edge"}, "boundary='edge'"),
    ],
)
def test_bad_input(f, shapes, options, text):
    with pytest.raises(ValueError, match=rf"test_signal.py:\d+: .*{text}"):
        f(*sample(shapes), **options)
