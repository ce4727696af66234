"""Accesses that are not whole, adjacent vectors: at arrays of indices, and at the ends of rows."""

import numpy as np
import pytest
from compiler.structure import Structure

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.ir import statements as st


def descend(effects, groups, y):
    gradient = ferrule.grad(lambda a: xp.sum((a[groups] - y) ** 2))
    return lax.fori_loop(0, 10, lambda _, a: a - gradient(a) / 100, effects)


def test_indices_that_are_checked_before_a_loop_need_no_guards_in_it():
    rng = np.random.default_rng(0)
    effects, groups, y = np.zeros(7), rng.integers(-7, 7, 99), rng.normal(size=99)
    (scatter,) = (n for n in Structure(descend, effects, groups, y).all(st.Nest) if n.scatters)
    assert scatter.stores[0].guard.is_constant
    assert [load.args[0].is_constant for load in scatter.loads] == [True] * 3
    expected = effects.copy()
    for _ in range(10):
        expected -= np.bincount(groups % 7, expected[groups] - y) / 50
    np.testing.assert_allclose(ferrule.jit(descend)(effects, groups, y), expected)
    groups[50] = 7
    with pytest.raises(IndexError, match="7"):
        ferrule.jit(descend)(effects, groups, y)


@pytest.mark.parametrize("dtype", ["u1", "i2"])
def test_narrow_stencils_fill_their_registers(dtype):
    def blur(u):
        return u[1:-1, 1:-1] // 2 + u[2:, :-2] // 8 + u[:-2, 2:] // 8

    u = np.random.default_rng(0).integers(0, 256, (9, 143)).astype(dtype)
    (nest,) = Structure(blur, u).all(st.Nest)
    assert nest.lanes * u.itemsize >= 16
    np.testing.assert_array_equal(ferrule.jit(blur)(u), blur(u))


def test_greatest_common_divisors_stay_in_machine_code():
    a, b = np.meshgrid(*[np.arange(-128, 128).astype("i1")] * 2)
    assert not Structure(xp.gcd, a, b).all(st.HostCall)
    np.testing.assert_array_equal(ferrule.jit(xp.gcd)(a, b), np.gcd(a, b))


def test_a_batch_of_small_states_has_its_examples_side_by_side():
    def run(k, on):
        def step(i, k):
            new = 1 + xp.einsum("j,bjd->bd", xp.arange(7.0) / 50, k)
            return k.at[:, i % 7].set(xp.where(on[:, None], new, k[:, i % 7]))

        return lax.fori_loop(0, 30, step, k)

    k = np.random.default_rng(0).normal(size=(100, 7, 2))
    on, expected = k[:, 0, 0] > 0, k.copy()
    (loop,) = Structure(run, k, on).all(st.Loop)
    assert {b.order[-1] for b in loop.writes if b.shape == k.shape} == {0}
    for i in range(30):
        expected[on, i % 7] = 1 + np.arange(7) / 50 @ expected[on]
    np.testing.assert_allclose(ferrule.jit(run)(k, on), expected)
