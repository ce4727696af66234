"""What solvers and simulators written for JAX are full of, held in place by the loop IR."""

import numpy as np
import pytest
from compiler.structure import Structure, array
from guarded import SIDES, guarded

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.ir import statements as st
from ferrule.backends.cpu.ir.expressions import expression_pool
from ferrule.backends.cpu.passes.cost import is_brief

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "total", [lambda y, x: xp.vdot(y, x), lambda y, x: (abs(y.ravel()) * x.ravel()).sum()]
)
def test_a_sum_over_a_flattened_array_shares_the_loop_that_makes_it(total):
    def f(x):
        y = xp.exp(x)
        return y, total(y, x)

    assert len(Structure(f, array(20, 32)).loops) == 1
    x = RNG.normal(size=(20, 32))
    np.testing.assert_allclose(ferrule.jit(f)(x)[1], (np.exp(x) * x).sum(), rtol=1e-13)


def test_the_stages_of_a_small_ode_are_scalar_code_updated_in_place():
    def f(table, stages, at):
        return lax.dynamic_update_index_in_dim(stages, table[3] @ stages, at, 0)

    made = Structure(f, array(7, 7), array(7, 2), np.int64(0))
    assert not made.loops and made.count("select") <= 1
    table, stages = RNG.normal(size=(7, 7)), RNG.normal(size=(7, 2))
    found = ferrule.jit(f)(table, stages, 5)
    stages[5] = table[3] @ stages
    np.testing.assert_allclose(found, stages, rtol=1e-13)


def test_a_clipped_index_needs_no_guard():
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))

    def f(x, at):
        return lax.gather(x, at, numbers, (1,), mode="clip")

    assert "?" not in ferrule.jit(f).lower(np.ones(50), np.zeros((100, 1), "i4")).as_text()


def test_one_window_is_written_by_vectors():
    numbers = lax.ScatterDimensionNumbers((0, 1), (), (0, 1))

    def f(x, at):
        return [lax.scatter(x, s, x[4:, 4:], numbers, mode="drop") for s in (at, xp.full(2, 2))]

    loops = Structure(f, array(40, 40), np.zeros(2, "i4")).loops
    assert all(loop.lanes > 1 and not loop.scatters for loop in loops)


def test_the_shares_of_a_where_of_one_value_are_joined():
    wrapped = ferrule.grad(lambda x: xp.sin(xp.where(x < 0, x + 3, x)).sum())
    assert Structure(wrapped, array(100)).count("select") == 1
    x = RNG.normal(size=100)
    np.testing.assert_allclose(ferrule.jit(wrapped)(x), np.cos(np.where(x < 0, x + 3, x)))


@pytest.mark.parametrize(("size", "is_one_loop"), [(100, True), (100_000, False)])
def test_siblings_that_share_little_are_not_fused_past_a_few_large_arrays(size, is_one_loop):
    made = Structure(lambda w, *xs: [w * x for x in xs], *[array(size)] * 13)
    assert (len(made.loops) == 1) == is_one_loop and len(made.loops) <= 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_remainder_by_a_constant_is_exact(dtype):
    divisors = [dtype(d) for d in (0.1, -6.9, 3.0, 1e-9)]
    counts = np.floor(2 ** RNG.uniform(0, 60, 500)).astype(dtype)
    multiples = np.concatenate([counts * d for d in divisors] + [divisors])
    near = [np.nextafter(multiples, dtype(way)) for way in (0, np.inf)]
    x = np.concatenate([multiples, *near, dtype([0, -0.0, np.inf, np.nan, 1e-40, 3e38])])
    results = ferrule.jit(lambda x: [xp.fmod(x, d) for d in divisors])(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(results, [np.fmod(x, d) for d in divisors])


@pytest.mark.parametrize("side", SIDES)
def test_a_last_vector_that_overlaps_counts_each_element_once(side):
    def f(x):
        def step(_, carry):
            y, total, columns = carry
            return 2 * y + x[:, :19], total + y.sum(), columns + (y * y).sum(0)

        start = x[:, 1:20], 0.0, xp.zeros(19)
        return xp.stack([x[:, 2:21]] * 3, -1), lax.fori_loop(0, 3, step, start)

    x = RNG.integers(-9, 9, (300, 22)).astype(float)
    with guarded(side):
        stacked, found = ferrule.jit(f)(x)
    y, total, columns = x[:, 1:20], 0, 0
    for _ in range(3):
        y, total, columns = 2 * y + x[:, :19], total + y.sum(), columns + (y * y).sum(0)
    for ours, wanted in zip(
        [stacked[..., 2], *found], [x[:, 2:21], y, total, columns], strict=True
    ):
        np.testing.assert_array_equal(ours, wanted)


def test_small_tiles_that_hold_a_while_loop_may_run_alone():
    def solve(x):
        def step(_, y):
            state = lax.while_loop(
                lambda s: s[0] < x[0], lambda s: (s[0] + 1, xp.sin(s[1])), (0, y)
            )
            return state[1] - state[1].mean()

        return lax.fori_loop(0, 50, step, x)

    tiles = [t for t in Structure(solve, array(2048)).all(st.Tiles) if _has_a_while(t)]
    with expression_pool():
        assert tiles and all(is_brief(t) and not is_brief(t, 10**9) for t in tiles)


def _has_a_while(tiles):
    return any(isinstance(each, st.While) for each in st.statements_in([tiles]))
