"""Compiled sorting against NumPy's stable sort."""

import numpy as np
import pytest
from compiler.structure import Structure, array

import ferrule
import ferrule.numpy as xp
from ferrule import lax, random
from ferrule.backends.cpu.ir import statements as st


def extremes(dtype):
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        sizes = np.array([0, limits.smallest_subnormal, 1, limits.max, np.inf, np.nan], dtype)
        return np.concatenate([sizes, -sizes])
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.min + 1, 0, 1, limits.max // 2 + 1, limits.max], dtype)


@pytest.mark.parametrize("dtype", list(map(np.dtype, "?bBhHiIlLefd")), ids=str)
def test_every_real_dtype(dtype):
    x = np.random.default_rng(0).choice(extremes(dtype), (150, 30))

    def orders(x):
        return [xp.argsort(x, axis) for axis in (0, 1)]

    assert not Structure(orders, x).all(st.HostCall)
    for axis, order in enumerate(ferrule.jit(orders)(x)):
        np.testing.assert_array_equal(order, np.argsort(x, axis, stable=True))


@pytest.mark.parametrize("dtype", [float, int])
def test_every_length_and_pattern(dtype):
    compiled, rng = ferrule.jit(xp.argsort, shapes=["rows, n"]), np.random.default_rng(0)
    for n in [*range(140), 1000, 4097]:
        rising, noise = np.arange(n), rng.integers(-n, n + 1, n)
        rows = [rising, -rising, rising // 3, -rising // 3, rising % 50, abs(rising - n // 2)]
        rows += [0 * rising, noise, noise % 3, noise * 1000, rising + noise % 5, 2 * rising]
        x = np.array(rows, dtype)
        np.testing.assert_array_equal(compiled(x), np.argsort(x, stable=True))


@pytest.mark.parametrize("shape", [(2**14,), (20_001, 3)])
def test_threads_share_a_long_row_unless_only_its_end_is_wanted(shape):
    rng = np.random.default_rng(0)
    x = np.where(
        rng.random(shape) < 0.3, rng.choice(extremes(np.dtype(float)), shape), rng.random(shape)
    )
    order, expected = lambda x: xp.argsort(x, 0), np.argsort(x, 0, stable=True)
    assert any(call.tiled for call in Structure(order, x).all(st.NativeCall))
    np.testing.assert_array_equal(ferrule.jit(order)(x), expected)
    (call,) = Structure(lambda x: order(x)[:5], x).all(st.NativeCall)
    assert call.function.name == "least"


@pytest.mark.parametrize(
    "function",
    [
        xp.sort,
        xp.median,
        ferrule.grad(lambda x: xp.sort(x, descending=True)[3]),
        lambda x: lax.top_k(x, 3),
        lambda x: xp.unique(x, size=5),
        lambda x: random.permutation(random.key(0), x),
    ],
)
def test_what_is_built_on_sorting_stays_in_machine_code(function):
    x = np.random.default_rng(0).integers(0, 20, 50).astype(float)
    assert not Structure(function, x).all(st.HostCall)
    np.testing.assert_array_equal(ferrule.jit(function)(x), function(x))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("descending", [False, True])
def test_an_end_of_an_order_takes_no_whole_sort(axis, descending):
    rising, noise = np.arange(600.0), np.random.default_rng(0).normal(size=600)
    rows = [rising, -rising, 0 * rising, noise, noise.round(), np.where(noise > 2.4, np.nan, noise)]
    x = np.moveaxis(np.array(rows), 1, axis)
    windows = [(slice(None),) * axis + (w,) for w in np.s_[:1, 3:20, -5:, -32:-2]]

    def ends(x):
        wholes = (f(x, axis, descending=descending) for f in (xp.argsort, xp.sort))
        return [*lax.top_k(x, 9, axis=axis), *(whole[w] for whole in wholes for w in windows)]

    assert {call.function.name for call in Structure(ends, x).all(st.NativeCall)} == {"least"}
    for got, wanted in zip(ferrule.jit(ends)(x), ends(x), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_only_many_rows_run_on_several_threads():
    assert not Structure(xp.argsort, array(4, 17)).all(st.Tiles)
    assert Structure(xp.argsort, array(400, 17)).all(st.Tiles)


@pytest.mark.parametrize("axis", [0, 1])
def test_complex_numbers(axis):
    parts = np.random.default_rng(0).choice(extremes(np.dtype("f")), (150, 60))
    z, order = parts.view("F"), ferrule.jit(lambda z: xp.argsort(z, axis))
    assert "python" not in order.lower(z).as_text()
    np.testing.assert_array_equal(order(z), np.argsort(z, axis, stable=True))
