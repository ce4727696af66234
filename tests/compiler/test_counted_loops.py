"""Loops with traced bounds, loops over elements, and masks that become bounds."""

import numpy as np
import pytest
import scipy.linalg
from compiler.structure import Structure, array

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.ir import statements as st
from ferrule.core.dims import symbol

RNG = np.random.default_rng(0)


def eliminated(a):
    n = a.shape[0]

    def pivot(k, a):
        def row(i, a):
            a = a.at[i, k].divide(a[k, k])
            return lax.fori_loop(k + 1, n, lambda j, a: a.at[i, j].add(-a[i, k] * a[k, j]), a)

        return lax.fori_loop(k + 1, n, row, a)

    return lax.fori_loop(0, n, pivot, a)


def cholesky(a):
    def row(i, a):
        def entry(j, a):
            less = lambda k, a: a.at[i, j].set(a[i, j] - a[i, k] * a[j, k])  # noqa: E731
            a = lax.fori_loop(0, j, less, a)
            return a.at[i, j].set(xp.where(i == j, xp.sqrt(a[i, j]), a[i, j] / a[j, j]))

        return lax.fori_loop(0, i + 1, entry, a)

    return xp.tril(lax.fori_loop(0, a.shape[0], row, a))


@pytest.mark.parametrize("shapes", [None, ("n, n",)])
def test_factorisations_written_as_loops(shapes):
    root = RNG.normal(size=(37, 37))
    a = root @ root.T + 100 * np.eye(37)
    assert np.allclose(ferrule.jit(eliminated, shapes=shapes)(a), scipy.linalg.lu_factor(a)[0])
    assert np.allclose(ferrule.jit(cholesky, shapes=shapes)(a), np.linalg.cholesky(a))


@pytest.mark.parametrize("n", [50, symbol("n")])
@pytest.mark.parametrize("function", [eliminated, cholesky])
def test_a_triangle_has_no_checks(function, n):
    made = Structure(function, array(n, n))
    assert not made.all((st.While, st.Check)) and made.count("clamp") == 0


def test_independent_steps_are_vector_lanes():
    (inner,) = Structure(eliminated, array(50, 50)).inside(st.Loop)[:1]
    assert inner.vector.limit is not None and inner.lanes > 1
    mapped = Structure(lambda x: lax.map(xp.sin, x), array(100_000))
    assert not mapped.all(st.Loop) and mapped.all(st.Tiles)


def test_a_sum_of_floats_stays_in_a_register_and_in_its_order():
    innermost = Structure(cholesky, array(50, 50)).all(st.Loop)[-1]
    assert all(buffer.on_stack for buffer in innermost.writes)
    x = np.array([1e16, 1.0, -1e16, 1.0] * 25)
    total = ferrule.jit(lambda x: lax.fori_loop(0, 100, lambda i, s: s + x[i], 0.0))
    assert total(x) == 1


@pytest.mark.parametrize("shift", [-2, -1, 0, 1, 2])
@pytest.mark.parametrize("stride", [1, 2])
def test_steps_that_meet_keep_their_order(shift, stride):
    def step(i, x):
        return x.at[stride * i].set(x[stride * i + shift] + 1)

    x = RNG.normal(size=100)
    found = ferrule.jit(lambda x: lax.fori_loop(2, 45, step, x))(x)
    for i in range(2, 45):
        x[stride * i] = x[stride * i + shift] + 1
    assert np.array_equal(found, x)


def test_an_index_that_leaves_a_triangle_raises():
    def row(i, x):
        return lax.fori_loop(0, i + 2, lambda j, x: x.at[j].add(1.0), x)

    with pytest.raises(IndexError, match="index 8"):
        ferrule.jit(lambda x: lax.fori_loop(0, 8, row, x))(np.zeros(8))


@pytest.mark.parametrize("step", [1, 3, -1, -4])
def test_the_count_that_a_while_loop_ends_with(step):
    def last(i):
        return lax.while_loop(lambda k: k <= i if step > 0 else i < k, lambda k: k + step, 5)

    expected = [5 + step * len(range(5, i + (step > 0), step)) for i in range(12)]
    found = ferrule.jit(
        lambda: lax.fori_loop(0, 12, lambda i, x: x.at[i].set(last(i)), xp.arange(12))
    )
    assert found().tolist() == expected


def segment_sums(ends, x, y):
    def segment(i, out):
        inside = (xp.arange(len(x)) >= ends[i]) & (xp.arange(len(x)) < ends[i + 1])
        return out.at[i].set(xp.where(inside, x, 0) @ xp.where(inside, y, 0))

    return lax.fori_loop(0, len(ends) - 1, segment, xp.zeros(len(ends) - 1))


def test_a_mask_becomes_the_bounds_of_its_loop():
    made = Structure(segment_sums, array(10, dtype=int), array(500), array(500))
    (loop,) = made.inside(st.Loop)
    assert made.bounded_ends[loop] == 2
    ends = np.array([-(2**63), -5, 0, 3, 3, 70, 60, 499, 600, 2**63 - 1])
    x, y = RNG.normal(size=(2, 500))
    pieces = [slice(*np.clip(ends[i : i + 2], 0, 500)) for i in range(9)]
    assert np.allclose(ferrule.jit(segment_sums)(ends, x, y), [x[p] @ y[p] for p in pieces])


def test_what_a_mask_does_not_hide_is_computed():
    x, y, below = np.ones(100), np.ones(100), np.arange(100) < 40
    y[90] = np.nan

    def masked(k, x):
        return xp.where(xp.arange(100) < k, x, 0)

    assert np.isnan(ferrule.jit(lambda k: masked(k, x) @ y)(40))
    zeros = ferrule.jit(lambda k, z: z.at[:100].add(masked(k, x)))(40, -np.zeros(1000))
    assert np.array_equal(zeros[:100], below) and not np.signbit(zeros[:100]).any()
    columns = ferrule.jit(lambda k, a: masked(k, a).sum(0))(40, np.ones((50, 100)))
    assert np.array_equal(columns, 50 * below)


def test_a_carry_that_never_changes_is_not_copied():
    def row(i, state):
        def entry(j, state):
            a, y = state
            return a, y.at[i].add(a[i, j])

        return lax.cond(
            state[1][0] > 0, lambda s: s, lambda s: lax.fori_loop(0, i, entry, s), state
        )

    def sums(a, stop):
        return lax.fori_loop(0, stop, row, (a, xp.zeros(8)))[1]

    assert Structure(lambda a: sums(a, 8), array(500, 500)).scratch_bytes == 0
    assert Structure(sums, array(500, 500), array(dtype=int)).scratch_bytes == 0
    a = RNG.normal(size=(8, 8))
    assert np.allclose(ferrule.jit(sums)(a, 8), np.tril(a, -1).sum(1))


def test_a_result_that_is_also_tested_stays_in_memory():
    def halved(x):
        return lax.while_loop(lambda s: s[0], lambda s: (s[1] > 2, s[1] / 2), (x > 1, x))

    (loop,) = Structure(halved, array()).all(st.While)
    assert loop.flag in loop.writes
    assert ferrule.jit(halved)(40.0) == (False, 0.625)

    def followed(links, start):
        return lax.fori_loop(0, 3, lambda _, at: links[at], start)

    assert ferrule.jit(followed)(np.array([1, 2, 3, 9]), 0) == 3
    with pytest.raises(IndexError, match="index 9"):
        ferrule.jit(followed)(np.array([1, 9, 3, 0]), 0)


def deflated(a):
    def pivot(k, a):
        unit = a[:, k] / xp.linalg.norm(a[:, k])
        return lax.fori_loop(
            k + 1, a.shape[1], lambda j, a: a.at[:, j].add(-(unit @ a[:, j]) * unit), a
        )

    return lax.fori_loop(0, a.shape[1], pivot, a)


def test_a_matrix_that_a_loop_uses_by_columns_is_stored_by_columns():
    made = Structure(deflated, array(80, 40))
    hot = [nest for nest in st.nests_in(made.all(st.Loop)) if nest.counters]
    matrices = {b for nest in hot for b in nest.touches if b.shape == (80, 40)}
    assert matrices and all(b.order == (1, 0) for b in matrices)
    a = np.random.default_rng(0).normal(size=(80, 40))
    q, r = np.linalg.qr(a)
    assert np.allclose(ferrule.jit(deflated)(a), q * np.diag(r))


def sparse_product(ends, columns, values, x):
    def row(i):
        return lax.fori_loop(ends[i], ends[i + 1], lambda k, s: s + values[k] * x[columns[k]], 0.0)

    return lax.map(row, xp.arange(len(ends) - 1))


@pytest.mark.parametrize("rows", [5, 20_000])
def test_indices_that_are_data_are_checked_once_and_then_trusted(rows):
    rng = np.random.default_rng(0)
    ends, columns = np.arange(0, 4 * rows + 1, 4, np.int32), rng.integers(-9, 9, 4 * rows)
    values, x, product = rng.normal(size=4 * rows), rng.normal(size=9), ferrule.jit(sparse_product)
    made = Structure(sparse_product, ends, columns, values, x)
    assert len(made.all(st.Check)) == 1 + 2 and made.count("clamp") == 0  # if the row fits, or not
    assert np.allclose(
        product(ends, columns, values, x), (values * x[columns]).reshape(-1, 4).sum(1)
    )
    for bad in (9, -10):
        columns[-2] = bad
        with pytest.raises(IndexError, match=f"index {bad} is out of range"):
            product(ends, columns, values, x)


def test_a_remainder_of_an_index_in_range_is_the_index():
    def shifted_sums(a):
        return lax.map(lambda k: xp.roll(a[::-1], k) @ a, xp.arange(len(a)))

    assert Structure(shifted_sums, array(100)).count("mod") == 0
    a = np.random.default_rng(0).normal(size=100)
    assert np.allclose(ferrule.jit(shifted_sums)(a), [np.roll(a[::-1], k) @ a for k in range(100)])


def smoothed(x, start, stop):
    return lax.fori_loop(start, stop, lambda i, y: y.at[i].set(x[i - 1] + x[i + 1]), 0 * x)


def test_a_loop_whose_ends_are_data_is_checked_once_and_vectorised():
    x = np.arange(40.0) ** 2
    (fast, _) = Structure(smoothed, x, np.array(1), np.array(9)).all(st.Branch)
    assert not any(isinstance(s, (st.Check, st.Loop)) for s in st.statements_in([fast]))
    assert any(nest.vector for nest in st.nests_in([fast]))
    compiled = ferrule.jit(smoothed)
    for start, stop in [
        (1, 39),
        (38, 39),
        (0, 39),
        (-39, 5),
        (7, 7),
        (9, 2),
        (2**63 - 1, -(2**63)),
    ]:
        expected = np.zeros(40)
        for i in range(start, stop):
            expected[i] = x[i - 1] + x[i + 1]
        assert np.array_equal(compiled(x, np.array(start), np.array(stop)), expected)
    with pytest.raises(IndexError, match="index 40"):
        compiled(x, np.array(1), np.array(40))


def filtered(x):
    return lax.fori_loop(1, len(x), lambda i, x: x.at[i].add(0.5 * x[i - 1]), x)


def test_a_recurrence_does_not_read_back_what_it_stored():
    (loop,) = Structure(filtered, array(100)).all(st.Loop)
    (step,) = loop.body
    assert {load.args[1:] for load in step.loads if load.payload.shape} == {step.stores[0].indices}
    assert np.allclose(ferrule.jit(filtered)(np.ones(100)), 2 - 0.5 ** np.arange(100))


@pytest.mark.parametrize(("other", "temporaries"), [(1, 0), (0, 1)])
def test_an_update_reads_other_rows_of_its_array_with_no_temporary(other, temporaries):
    def swept(a):
        return lax.fori_loop(1, 90, lambda i, a: a.at[i, 1:].set(a[i - other, :-1] - a[i, 1:]), a)

    (loop,) = Structure(swept, array(90, 90)).all(st.Loop)
    assert len(loop.body) == 1 + temporaries
    a = np.random.default_rng(0).normal(size=(90, 90))
    found = ferrule.jit(swept)(a)
    for i in range(1, 90):
        a[i, 1:] = a[i - other, :-1] - a[i, 1:]
    assert np.array_equal(found, a)


def eliminated_by_slices(a):
    def row(k, i, a):
        a = a.at[i, k].divide(a[k, k])
        return a.at[i, k + 1 :].add(-a[i, k] * a[k, k + 1 :])

    n = len(a)
    return lax.fori_loop(
        0, n, lambda k, a: lax.fori_loop(k + 1, n, lambda i, a: row(k, i, a), a), a
    )


def test_slices_with_traced_ends_are_one_loop_between_those_ends():
    made = Structure(eliminated_by_slices, array(90, 90))
    (update,) = (nest for nest in st.nests_in(made.all(st.Loop)[:1]) if nest.counters)
    assert update.vector and [b.shape for b in update.touches if not b.on_stack] == [(90, 90)]
    gradient = Structure(ferrule.grad(lambda a: eliminated_by_slices(a).sum()), array(90, 90))
    assert not any(nest.scatters for nest in gradient.all(st.Nest))
    a = np.random.default_rng(0).normal(size=(90, 90)) + 90 * np.eye(90)
    found = ferrule.jit(eliminated_by_slices)(a)
    assert np.allclose((np.tril(found, -1) + np.eye(90)) @ np.triu(found), a)


def on_both_sides(x):
    def step(i, y):
        return lax.cond(x[i] > 0, lambda: y.at[i].set(xp.log(x[i])), lambda: y.at[i].set(-x[i]))

    return lax.fori_loop(0, x.size, step, xp.zeros_like(x))


def on_one_side(x):
    return lax.fori_loop(
        0, x.size, lambda i, y: lax.cond(y[i] > 0, lambda: y.at[i].add(1), lambda: y), x
    )


def counted_if(x):
    def step(i, count):
        return lax.cond(x[i] > 0, lambda: count + 1, lambda: count)

    return lax.fori_loop(0, x.size, step, np.int64(0))


def running_peak(x):
    def step(i, peak):
        return lax.cond(x[i] > peak, lambda: x[i], lambda: peak)

    return lax.fori_loop(0, x.size, step, x[0])


@pytest.mark.parametrize(
    ("loop", "expected", "is_a_nest"),
    [
        (on_both_sides, lambda x: np.where(x > 0, np.log(abs(x)), -x), True),
        (on_one_side, lambda x: x + (x > 0), True),
        (counted_if, lambda x: (x > 0).sum(), True),
        (running_peak, np.nanmax, False),
    ],
)
def test_a_cheap_branch_on_elements_becomes_selects(loop, expected, is_a_nest):
    made = Structure(loop, array(100))
    assert not made.all(st.Branch) and is_a_nest != bool(made.all(st.Loop))
    x = np.random.default_rng(0).normal(size=100)
    x[7] = np.nan
    np.testing.assert_allclose(ferrule.jit(loop)(x), expected(x), rtol=1e-14)


def test_a_band_has_the_extent_of_its_width():
    def sums(x):
        def row(i):
            ends = xp.maximum(0, i - 3), xp.minimum(x.size, i + 3)
            return lax.fori_loop(*ends, lambda k, total: total + x[k], 0.0)

        return lax.map(row, xp.arange(x.size))

    assert [loop.counter.extent for loop in Structure(sums, array(999)).all(st.Loop)] == [999, 6]
    assert ferrule.jit(sums)(np.ones(999))[[0, 5, -1]].tolist() == [3, 6, 4]


def test_a_time_loop_stays_in_its_tiles_when_its_steps_and_indices_are_data():
    def forced(x, forcing, steps):
        return lax.fori_loop(0, steps, lambda t, x: xp.sin(x) + forcing[t], x)

    made = Structure(forced, array(100_000), array(100), array(dtype=int))
    assert not made.all(st.Branch)
    assert any(isinstance(s, st.While) for tiles in made.all(st.Tiles) for s in tiles.body)


def test_a_count_that_a_symbolic_size_decides_is_not_its_upper_bound():
    def counts(module, n):
        return n % 4, module.where(n > 6, 2, 5), n % 7 // 2

    def doubled(x):
        ends = counts(xp, xp.asarray(x.shape[0]))
        return [lax.fori_loop(0, end, lambda i, c: 2 * c, x[0]) for end in ends]

    compiled = ferrule.jit(doubled, shapes=("n",))
    for n in (5, 8):
        assert np.array_equal(compiled(np.ones(n)), 2 ** np.array(counts(np, n)))


def test_a_row_and_a_column_of_an_updated_matrix_are_multiplied_where_they_lie():
    def reduced(a):
        def entry(j, a):
            before = xp.arange(40) < j
            row, column = xp.where(before, a[3], 0), xp.where(before, a[:, j], 0)
            return a.at[3, j].add(-row @ column)

        return lax.fori_loop(0, 40, entry, a)

    a = np.random.default_rng(0).uniform(size=(40, 40)) / 9
    found = ferrule.jit(reduced)(a)
    assert len(Structure(reduced, a).inside(st.Loop)) == 1
    for j in range(40):
        a[3, j] -= a[3, :j] @ a[:j, j]
    np.testing.assert_allclose(found, a)


@pytest.mark.parametrize("changes", [False, True])
def test_two_sweeps_over_columns_share_a_transposed_copy_while_it_holds(changes):
    def sweep(x, factor):
        def step(j, y):
            return y.at[:, j].set(x[:, j] + x[:, j - 1] + factor * y[:, j - 1])

        return lax.fori_loop(0, 9, lambda _, y: lax.fori_loop(1, 40, step, y), xp.zeros_like(x))

    def both(x):
        first = sweep(x, 0.5)
        return first, sweep(x.at[0, 0].set(first[1, 1]) if changes else x, 0.25)

    x = np.random.default_rng(0).normal(size=(32, 40))
    found = ferrule.jit(both)(x)
    if not changes:
        structure = Structure(both, x)
        assert sum(structure.routine.inputs[0] in nest.reads for nest in structure.loops) == 1
    for y, factor in zip(map(np.asarray, found), (0.5, 0.25), strict=True):
        np.testing.assert_allclose(y[:, 1:], x[:, 1:] + x[:, :-1] + factor * y[:, :-1])
        x[0, 0] = y[1, 1] if changes else x[0, 0]


def test_a_sum_over_shrinking_columns_copies_nothing_and_stops_at_their_ends():
    def multiplied(a, b):
        b = b.copy()
        for i in range(len(b)):
            for j in range(b.shape[1]):
                b[i, j] += a[i + 1 :, i] @ b[i + 1 :, j]
        return b

    a, b = np.random.default_rng(0).integers(-9, 9, (2, 50, 50)).astype(float)
    np.testing.assert_array_equal(
        ferrule.jit(ferrule.imperative(multiplied))(a, b), multiplied(a, b)
    )
    structure = Structure(ferrule.imperative(multiplied), a, b)
    (inner,) = [s for s in structure.all(st.Loop)[-1].body if isinstance(s, st.Nest) and s.counters]
    assert structure.bounded_ends[inner] == 1
