"""Compiled Fourier transforms against SciPy's in a higher precision."""

import numpy as np
import pytest
import scipy.fft
from compiler.structure import Structure, array

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.ir import statements as st


def sample(shape, dtype):
    re, im = np.random.default_rng(0).normal(size=(2, *shape))
    return (re + 1j * im if np.dtype(dtype).kind == "c" else re).astype(dtype)


def check(names, shape, dtype, **options):
    """Each transform is within an ulp or so, in the mean, for each halving of the length."""
    real, complex = np.dtype(dtype), np.promote_types(dtype, "F")
    operands = [sample(shape, real if name[0] == "r" else complex) for name in names]

    def transforms(fft, operands):
        return [getattr(fft, name)(x, **options) for name, x in zip(names, operands, strict=True)]

    assert not Structure(lambda xs: transforms(xp.fft, xs), operands).all(st.HostCall)
    results = ferrule.jit(lambda xs: transforms(xp.fft, xs))(operands)
    exact = transforms(scipy.fft, [x.astype(np.promote_types(x.dtype, "g")) for x in operands])
    for name, got, wanted in zip(names, map(np.asarray, results), exact, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, real if name[:2] == "ir" else complex)
        allowed = np.finfo(dtype).eps * (1 + np.log2(max(got.size, 1)) / 2)
        assert np.linalg.norm(got - wanted) <= allowed * np.linalg.norm(wanted), name


@pytest.mark.parametrize(
    ("n", "dtype"),
    [(n, "d") for n in (1, 2, 3, 4, 6, 8, 17, 74, 45, 128, 286, 1009, 1400, 4096)]
    + [(n, "f") for n in (4, 10, 32, 97, 360, 2048)],
)
def test_one_axis(n, dtype):
    check(["fft", "ifft", "rfft", "irfft"], (2, n), dtype, n=n)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((12, 10), "d", {}),
        ((6, 37, 5), "f", {"axes": (2, 0, 1), "norm": "ortho"}),
        ((8, 3, 8), "d", {"axes": (2, 0), "s": (16, 6), "norm": "forward"}),
        ((256, 128), "d", {}),  # in blocks of columns, or transposed, and on several threads
        ((900, 20), "d", {"axes": (0,)}),
        ((2, 4, 8192), "d", {"axes": (1,)}),  # blocks with a single pass
        ((0, 8), "d", {"axes": (1,)}),
        ((8, 0), "d", {"axes": (0,)}),
    ],
)
def test_several_axes(shape, dtype, options):
    check(["fftn", "ifftn", "rfftn", "irfftn"], shape, dtype, **options)


@pytest.mark.parametrize("name", ["fft", "ifft"])
def test_a_complex_operand_that_was_computed(name):
    z = sample((3, 24), "D")
    got = ferrule.jit(lambda z: getattr(xp.fft, name)(z * z).conj())(z)
    np.testing.assert_allclose(got, getattr(np.fft, name)(z * z).conj(), atol=1e-13)


@pytest.mark.parametrize("n", [16, 15])
def test_the_gradient_of_a_spectral_loop_stays_in_machine_code(n):
    def energy(u):
        def step(u, _):
            return xp.fft.irfft(xp.fft.rfft(u * u) * np.exp(-1j * np.arange(n // 2 + 1)), n), None

        return (lax.scan(step, u, None, length=3)[0] ** 2).sum()

    u, direction = sample((2, n), "d") / 2
    assert not Structure(ferrule.grad(energy), u).all(st.HostCall)
    with ferrule.disable_jit():
        derivative = (energy(u + 1e-6 * direction) - energy(u - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(
        ferrule.jit(ferrule.grad(energy))(u) @ direction, derivative, rtol=1e-6
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_symbolic_sizes(axis):
    compiled = ferrule.jit(lambda x: xp.fft.fft(x, axis=axis), shapes=["n, 12"])
    for rows in (3, 20):
        x = sample((rows, 12), "D")
        np.testing.assert_allclose(compiled(x), np.fft.fft(x, axis=axis), atol=1e-13)


def test_only_large_batches_run_on_several_threads():
    assert not Structure(xp.fft.rfft, array(4, 64)).all(st.Tiles)
    assert Structure(xp.fft.rfft, array(400, 64)).all(st.Tiles)


@pytest.mark.parametrize(("n", "dtype"), [(2, "c16"), (15, "c8"), (32, "c16")])
def test_many_short_rows(n, dtype):
    z = (np.random.default_rng(0).normal(size=(3, 7, n, 2)) @ [1, 1j]).astype(dtype)

    def along_rows(fft, z):
        packed = fft.fft(z), fft.ifft(z), fft.ifft2(z)
        return *packed, fft.ifft(2 * z), fft.rfft(z.real), fft.irfft(z[..., : n // 2 + 1], n)

    found = ferrule.jit(lambda z: along_rows(xp.fft, z))(z)
    for got, wanted in zip(found, along_rows(np.fft, z), strict=True):
        np.testing.assert_allclose(got, wanted, atol=20 * np.finfo(dtype).eps * abs(wanted).max())
