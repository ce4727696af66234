"""Fourier transforms against NumPy's, and their transposes against the true matrices."""

import itertools

import numpy as np
import pytest
from linalg.matrix_checks import assert_close, assert_derivatives, normal

import ferrule
from ferrule import numpy as xp
from ferrule.numpy import fft

FROM_REAL = {"rfft", "ihfft", "rfft2", "rfftn"}
ONE_AXIS = [{}, {"n": 7}, {"n": 2, "axis": 0}, {"n": 8, "axis": 1}, {"n": 1}]
SEVERAL = [{}, {"axes": (2, 0)}, {"s": (6, 3), "axes": (0, 1)}, {"s": (-1, 8), "axes": (2, 1)}]
CASES = [
    *itertools.product(["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"], ONE_AXIS),
    *itertools.product(
        [f"{i}{r}fft{n}" for i in ("", "i") for r in ("", "r") for n in "2n"], SEVERAL
    ),
    ("fftn", {"axes": (1, 1)}),
]


def signal(name, dtype=float):
    return normal(3, 5, 4, dtype=dtype if name in FROM_REAL else np.promote_types(dtype, "c8"))


@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_values_and_derivatives(name, options, norm):
    def ours(x):
        return getattr(fft, name)(x, norm=norm, **options)

    for x in signal(name), signal(name, "f4"), np.arange(60).reshape(3, 5, 4):
        assert_close(ours(x), getattr(np.fft, name)(x, norm=norm, **options))
    assert_derivatives(ours, signal(name), order=1)


def test_compiled_and_batched():
    def every(x):
        return [getattr(fft, name)(x, **options) for name, options in CASES]

    x = normal(3, 2, 5, 4)
    expected = [np.stack(pair) for pair in zip(every(x[:, 0]), every(x[:, 1]), strict=True)]
    assert_close(ferrule.jit(ferrule.vmap(every, 1))(x), expected)


def filtered(m, x):
    spectrum = m.fft.rfft(x)
    return m.fft.irfft(spectrum * m.exp(1j * m.arange(1, spectrum.shape[-1] + 1)), n=x.shape[-1])


def test_a_complex_filter_pulls_back_at_odd_and_even_lengths():
    jacobian = ferrule.jacrev(lambda x: filtered(xp, x))
    for_every_size = ferrule.jit(jacobian, shapes=("n",))
    for n in 1, 2, 6, 7:
        expected = filtered(np, np.eye(n)).T
        assert_close([jacobian(np.ones(n)), for_every_size(np.ones(n))], [expected] * 2)


@pytest.mark.parametrize("n", [1, 4, 5])
def test_frequencies(n):
    for name in "fftfreq", "rfftfreq":
        assert_close(getattr(fft, name)(n, 0.1), getattr(np.fft, name)(n, 0.1))
        assert getattr(fft, name)(n, dtype="f4").dtype == "f4"
    for name, axes in itertools.product(["fftshift", "ifftshift"], [None, 0, (-1,)]):
        assert_close(
            getattr(fft, name)(normal(n, 3), axes), getattr(np.fft, name)(normal(n, 3), axes)
        )


def test_an_empty_batch():
    assert_close(fft.rfft(np.ones((0, 4))), np.ones((0, 3), complex))
    assert_close(fft.fft(np.ones(0), 2), np.zeros(2, complex))
