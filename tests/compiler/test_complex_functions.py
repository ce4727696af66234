"""Compiled complex functions against NumPy's, on branch cuts and at the ends of the range."""

import sys

import numpy as np
import pytest
from compiler.structure import Structure

import ferrule
import ferrule.numpy as xp
from ferrule.backends.cpu.ir import statements as st

NAMES = ["sqrt", "log", "log2", "log10", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
NAMES += ["exp", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"]


def points(dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 1e-10, 0.6, 1, np.pi / 2, 3, 19, 21, 44]
    sizes += [np.log(limits.max) + 1, 1e4, limits.max, np.inf, np.nan]
    parts = np.array([*sizes, *np.negative(sizes)], limits.dtype)
    grid = np.stack(np.meshgrid(parts, parts), -1).view(dtype).ravel()
    ring = np.exp(rng.normal(size=300) * np.logspace(-4, 0, 300) + 7j * rng.random(300))
    return np.concatenate([grid, ring.astype(dtype)])


@pytest.mark.parametrize("dtype", ["F", "D"])
@pytest.mark.parametrize("name", NAMES)
def test_each_part_is_accurate(name, dtype):
    z, limits = points(dtype), np.finfo(dtype)
    assert not Structure(getattr(xp, name), z).all(st.HostCall)
    results = np.asarray(ferrule.jit(getattr(xp, name))(z))
    with np.errstate(all="ignore"):
        # On Windows NumPy's are wrong at the range's ends, where eager code does not use them.
        expected = np.asarray(getattr(xp if sys.platform == "win32" else np, name)(z))
    for got, wanted in ((results.real, expected.real), (results.imag, expected.imag)):
        signed = np.isfinite(z) & ~np.isnan(wanted)
        np.testing.assert_array_equal(np.signbit(got[signed]), np.signbit(wanted[signed]))
        # Beside a NaN, the standard leaves the sign of an infinity open.
        got, wanted = (np.where(np.isnan(expected), abs(x), x) for x in (got, wanted))
        np.testing.assert_allclose(got, wanted, 8 * limits.eps, 4 * limits.smallest_subnormal)


@pytest.mark.parametrize("dtype", ["F", "D"][: 1 + (np.finfo(np.longdouble).nmant > 52)])
def test_the_gradient_of_a_modulus_stays_in_machine_code(dtype):
    z, limits = points(dtype), np.finfo(dtype)
    assert not Structure(ferrule.grad(lambda z: abs(z).sum()), z).all(st.HostCall)
    with np.errstate(all="ignore"):
        expected = np.sign(z.astype(np.clongdouble)).astype(dtype)
    np.testing.assert_allclose(ferrule.jit(xp.sign)(z), expected, 4 * limits.eps)


BASES = np.array([0, 1, -2, complex(-2, -0.0), 1j, 1 + 1j, -0.3 - 0.8j, 1e-3 + 2j])
EXPONENTS = np.array([0, 1, 2, 3, -1, -6, 99, 101, 0.5, -0.5, 1j, 2 - 1.5j])


@pytest.mark.parametrize("dtype", ["F", "D"])
def test_powers(dtype):
    bases, exponents = BASES.astype(dtype), EXPONENTS.astype(dtype)

    def powers(z, w):
        fixed = xp.stack([xp.power(z, each) for each in exponents[[0, 2, 5, 8, 11]]], 1)
        return xp.power(z[:, None], w), fixed, xp.power(2, w)

    assert not Structure(powers, bases, exponents).all(st.HostCall)
    with np.errstate(all="ignore"):
        table = np.power(bases[:, None], exponents)
    expected = table, table[:, [0, 2, 5, 8, 11]], np.power(2, exponents)
    for got, wanted in zip(ferrule.jit(powers)(bases, exponents), expected, strict=True):
        np.testing.assert_allclose(got, wanted, 300 * np.finfo(dtype).eps)


def test_whole_powers_are_exact():
    z, w = np.array([1 + 1j, -2, 3j]), np.array([2, 3, 4], complex)
    np.testing.assert_array_equal(ferrule.jit(xp.power)(z, w), [2j, -8, 81])


@pytest.mark.parametrize(
    ("shape", "axis"), [((1001,), None), ((300, 3), 0), ((50, 7, 3), (2, 1)), ((4, 0), 1)]
)
def test_products(shape, axis):
    z = np.exp(np.random.default_rng(0).normal(size=(*shape, 2)) @ [0.1, 1j])

    def function(z):
        return xp.prod(xp.exp2(z), axis)

    assert not Structure(function, z).all(st.HostCall)
    np.testing.assert_allclose(ferrule.jit(function)(z), np.prod(np.exp2(z), axis), 1e-12)
