"""What solvers and simulators written for JAX are full of, held in place by the loop IR."""

import itertools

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


# --- Tests that stop early


@pytest.mark.parametrize(
    ("test", "branches"),
    [
        (lambda a, b: (a > 1) | (b > 1), 1),
        (lambda a, b: (a > 1) & (b > 1), 1),
        (lambda a, b: xp.where(a > 1, b, -a), 1),
        (lambda a, b: xp.where(a > 1, -a, b), 1),
        (lambda a, b: (a > 1) ^ (b > 1), 0),
        (lambda a, b: xp.where(a > 1, b, a * b), 0),
        (lambda a, b: xp.stack([(a > 1) | (b > 1), b > 2, a > 2]), 0),
    ],
)
def test_a_norm_is_computed_only_if_it_decides(test, branches):
    def f(x, y):
        return test(abs(x).max(), abs(y).max())

    assert len(Structure(f, array(3000), array(3000)).all(st.Branch)) == branches
    compiled = ferrule.jit(f)
    for a, b in itertools.product([0.5, 3.0, np.nan], repeat=2):
        x, y = np.linspace(0, a, 3000), np.linspace(-b, 0, 3000)
        np.testing.assert_array_equal(compiled(x, y), test(np.float64(a), np.float64(b)))


# --- Hierarchical models


@pytest.mark.parametrize("dtype", ["i4", "i8"])
def test_constant_indices_and_masks_cost_no_guards_or_choices(dtype):
    at = RNG.integers(0, 40, 203).astype(dtype)

    def f(x):
        return xp.where(at >= 0, x[xp.where(at < 0, at + 40, xp.asarray(at))], np.nan)

    x = RNG.normal(size=40)
    text = ferrule.jit(f).lower(x).as_text()
    assert "?" not in text and "select" not in text
    np.testing.assert_array_equal(ferrule.jit(f)(x), x[at])


@pytest.mark.parametrize(("shape", "is_fused"), [((5,), True), ((5, 3), True), ((500,), False)])
@pytest.mark.parametrize("reach", [0, 2])
def test_a_small_table_is_added_to_in_the_loop_that_makes_the_terms(shape, is_fused, reach):
    x, at = RNG.normal(size=(403, *shape[1:])), RNG.integers(0, shape[0] + reach, 403)

    def f(x, given):
        terms = x / 3 / (1 + x * x)
        return xp.zeros(shape).at[given if reach else at].add(terms, mode="drop"), terms.sum()

    scatters = [loop for loop in Structure(f, x, at).loops if loop.scatters]
    assert [loop.lanes > 1 for loop in scatters] == [is_fused]
    terms, expected = x / 3 / (1 + x * x), np.zeros((shape[0] + reach, *shape[1:]))
    np.add.at(expected, at, terms)
    table, total = ferrule.jit(f)(x, at)
    np.testing.assert_allclose(table, expected[: shape[0]], rtol=1e-13)
    np.testing.assert_allclose(total, terms.sum(), rtol=1e-12)


# --- Networks and solvers


def test_softplus_as_it_is_written_out_is_one_function():
    def f(x):
        return xp.log1p(xp.exp(-abs(x)))

    made = Structure(f, array(100))
    assert (made.count("logaddexp"), made.count("log1p")) == (1, 0)
    x = np.r_[np.linspace(-700, 700, 57), np.linspace(-3, 3, 40), np.inf, -np.inf, np.nan]
    np.testing.assert_allclose(ferrule.jit(f)(x), np.log1p(np.exp(-abs(x))), rtol=1e-15)


@pytest.mark.parametrize("may_raise", [False, True])
def test_a_scan_that_is_the_same_at_every_step_runs_once(may_raise):
    def f(x, at, steps):
        def term(total, i):
            return total / 2 + (x[i] if may_raise else i), None

        def step(y):
            return y + lax.scan(term, 0.0, at)[0]

        return lax.while_loop(lambda y: y < steps, step, 0.0)

    x, at = np.arange(4.0), np.array([2, 3, 1])
    (loop,) = Structure(f, x, at, 5.0).all(st.While)
    assert any(isinstance(s, st.Loop) for s in loop.body) == may_raise
    assert ferrule.jit(f)(x, at, 5.0) == 6
    assert ferrule.jit(f)(x, at + 10, 0.0) == 0


@pytest.mark.parametrize("use", ["none", "in the test", "in a step", "as a result"])
def test_gradients_of_examples_are_summed_inside_their_loops(use):
    def f(start, u, v):
        def outer_products(total, row):
            return total + xp.einsum("bi,bj->bij", row, v).transpose(0, 2, 1), None

        def step(state):
            n, total = state
            scale = total[0, 0, 0] if use == "in a step" else n

            def more(total):
                return total + lax.scan(outer_products, xp.zeros_like(total), u * scale)[0]

            return n + 1, lax.cond(n % 2 == 1, more, lambda total: total, total)

        def goes_on(state):
            return (state[0] < 4) & (state[1][0, 0, 0] < 1e9 if use == "in the test" else True)

        total = lax.while_loop(goes_on, step, (0, start))[1]
        return total.sum(0), total if use == "as a result" else None

    start, u, v = (RNG.normal(size=shape) for shape in [(5, 9, 8), (3, 5, 8), (5, 9)])
    touched = Structure(f, start, u, v).all(st.While)[0].touches
    assert any(buffer.shape == start.shape for buffer in touched) == (use != "none")
    expected = start
    for n in 1, 3:
        scale = expected[0, 0, 0] if use == "in a step" else n
        expected = expected + scale * np.einsum("sbi,bj->bji", u, v)
    np.testing.assert_allclose(ferrule.jit(f)(start, u, v)[0], expected.sum(0), atol=1e-12)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_sum_over_the_products_that_a_scan_stacks(axis):
    def f(u):
        def step(_, x):
            return None, lax.dot_general(x, x[:, 0], (((2,), (1,)), ((0,), (0,)))).T

        return lax.scan(step, None, u)[1].sum(axis)

    u = RNG.normal(size=(10, 9, 8, 3))
    expected = np.einsum("tbij,tbj->tib", u, u[:, :, 0]).sum(axis)
    np.testing.assert_allclose(ferrule.jit(f)(u), expected, atol=1e-12)


def test_terms_beside_a_batch_of_products_cancel_before_they_are_summed():
    def f(a, p, q):
        return (a @ a + (p + q)).sum(0)

    a, huge = RNG.normal(size=(6, 9, 9)), np.full((6, 9, 9), 1e308)
    np.testing.assert_allclose(ferrule.jit(f)(a, huge, -huge), (a @ a).sum(0), atol=1e-12)


def test_an_item_that_a_batch_of_calls_shares_is_stored_once():
    def f(a, b):
        return lax.linalg.triangular_solve(xp.broadcast_to(2 * a, b.shape), b, left_side=True)

    a, b = np.triu(RNG.normal(size=(8, 8))) + 4 * np.eye(8), RNG.normal(size=(20, 8, 8))
    (call,) = Structure(f, a, b).all(st.NativeCall)
    assert call.operands[0].buffer.shape == a.shape
    np.testing.assert_allclose(ferrule.jit(f)(a, b), np.linalg.solve(2 * a, b), atol=1e-14)


def test_an_activation_in_a_loop_takes_four_registers_at_a_time():
    def f(x):
        return lax.fori_loop(0, 3, lambda _, y: xp.tanh(2 * y), x)

    x = RNG.normal(size=256)
    (once,), (repeated,) = Structure(xp.tanh, x).loops, Structure(f, x).inside(st.Loop)
    assert repeated.lanes == 2 * once.lanes
    expected = np.tanh(2 * np.tanh(2 * np.tanh(2 * x)))
    np.testing.assert_allclose(ferrule.jit(f)(x), expected, rtol=1e-14)
