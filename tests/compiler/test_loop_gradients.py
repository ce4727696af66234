"""Gradients of nested loops over elements: their values, and that no step touches a whole array."""

import numpy as np
import pytest
from compiler.structure import Structure, array, extents
from compiler.test_counted_loops import cholesky, eliminated

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.ir import statements as st
from ferrule.core.dims import product, substitute, symbol
from ferrule.core.program import all_equations


def triangle(step, start, n):
    """`state = step(i, j, state)` for each `j` below `i`."""
    return lax.fori_loop(
        0, n, lambda i, s: lax.fori_loop(0, i, lambda j, s: step(i, j, s), s), start
    )


def relaxed(a):
    """Elements are overwritten after they are read."""

    def step(i, j, a):
        return lax.fori_loop(0, j, lambda k, a: a.at[j, k].add(xp.sin(a[i, k] * a[k, j])), a)

    return triangle(step, a, a.shape[0])


def in_calls(a):
    @ferrule.jit
    def step(i, j, a):
        update = ferrule.jit(lambda k, a: a.at[i, j].add(-a[i, k] * a[j, k]))
        return lax.fori_loop(0, j, update, a)

    return triangle(step, a, a.shape[0])


def branching(a):
    def step(i, j, a):
        return lax.cond(a[i, j] > 0, lambda a: a.at[j, i].multiply(a[i, j]), lambda a: a, a)

    return triangle(step, a, a.shape[0])


def summed_apart(a):
    """The inner loop only reads the array that the outer ones update."""

    def step(i, j, a):
        total = lax.fori_loop(0, j, lambda k, total: total + a[i, k] * a[j, k], 0.0)
        return a.at[i, j].set((a[i, j] - total) / a[j, j])

    return triangle(step, a, a.shape[0])


def overwritten_apart(a):
    def step(i, j, a):
        total = lax.fori_loop(0, j, lambda k, total: total + a[k, i] * a[j, k], 0.0)
        return a.at[j, i - 1].set(xp.sin(total))

    return triangle(step, a, a.shape[0])


def only_read(a):
    b = xp.exp(a / 100)

    def step(i, j, total):
        return lax.cond(b[j, i] > 1, lambda: total + b[i, j] * b[j, j], lambda: total / 2)

    return triangle(step, 0.0, a.shape[0])


def read_in_a_scan(a):
    def step(i, j, total):
        return lax.fori_loop(0, 3, lambda k, total: xp.sin(total) + a[i, k] * a[j, k], total)

    return triangle(step, 0.0, a.shape[0])


def read_after_its_update(a):
    def step(i, j, a):
        b = a.at[i, j].multiply(a[j, i])
        return b.at[j, i].add(a[i, j] * a.at[i, j].set(2.0)[i, j] * b[i, j])

    return triangle(step, a, a.shape[0])


def flat(a):
    """As C indexes a matrix, with its counters' dtype."""
    n = a.shape[0]

    def row(k, i, a):
        def update(j, a):
            return a.at[i * n + j].set(a[i * n + j] - a[i * n + k] * a[k * n + j])

        return lax.fori_loop(k + 1, n, update, a.at[i * n + k].divide(a[k * n + k]))

    def column(k, a):
        return lax.fori_loop(k + 1, n, lambda i, a: row(k, i, a), a)

    return lax.fori_loop(np.int32(0), n, column, a.ravel())


def by_slices(a):
    def step(i, j, a):
        return a.at[i, j].add(-a[i, :j] @ a[j, :j]).at[i, j].divide(a[j, j])

    return triangle(step, a, a.shape[0])


def overwritten_slices(a):
    def step(i, j, a):
        return a.at[j, j].set(xp.sin(a[j, : j + 1] @ a[i, : j + 1]))

    return triangle(step, a, a.shape[0])


def several_arrays(a):
    def step(i, j, state):
        u, v, total = state
        u, total = lax.cond(
            u[i, j] < v[j],
            lambda: (u.at[i, j].set(u[i - 1, j] * v[j]), total + u[j, i] * v[0]),
            lambda: (u, total),
        )
        factor = xp.where(u[i, j] > 0.1, 0.9, 1 - u[i, j] / 9)
        v = lax.cond(u[i, j] > 0, lambda: v.at[j].multiply(factor), lambda: v.at[0].add(0.1))
        return u, v, total

    return sum(triangle(step, (a, a[0], 0.0), a.shape[0]))


def pivoting(a):
    """An integer array is updated in place too, and gives the rows."""
    n = a.shape[0]

    def column(k, state):
        a, rows = state

        def larger(i, p):
            return xp.where(abs(a[rows[i], k]) < abs(a[rows[p], k]), i, p)

        p = lax.fori_loop(k + 1, n, larger, xp.asarray(k, int))
        rows = rows.at[k].set(rows[p]).at[p].set(rows[k])

        def update(j, a):
            return a.at[rows[k], j].add(xp.sin(a[rows[j], k] * a[rows[k], k]))

        return lax.fori_loop(k + 1, n, update, a), rows

    return lax.fori_loop(0, n, column, (a, xp.arange(n)))[0]


def downwards(a):
    """Loops that count down, and by twos, written as `while_loop`."""

    def row(state):
        i, x = state

        def term(s):
            return (s[0] + 2, s[1] - xp.sin(s[1] * a[i, s[0]] * x[s[0]]))

        total = lax.while_loop(lambda s: s[0] < a.shape[0], term, (i + 1, x[i]))[1]
        return i - 1, x.at[i].set(total / a[i, i])

    return lax.while_loop(lambda s: s[0] >= 0, row, (xp.asarray(a.shape[0] - 1), a[0]))[1]


def banded(a):
    def row(i, x):
        ends = xp.maximum(0, i - 3), xp.minimum(x.size, i + 3)
        return x.at[i].set(xp.sin(lax.fori_loop(*ends, lambda k, s: s + x[k] * x[i], 0.0)))

    return lax.fori_loop(0, a.size, row, a.ravel())


def sparse_rows(a):
    """Gauss-Seidel, where the ends of the inner loop and its indices are data."""
    rng = np.random.default_rng(0)
    ends = xp.asarray(np.sort(rng.integers(0, 3 * a.size, a.size + 1)), np.int32)
    columns = xp.asarray(rng.integers(0, a.size, 3 * a.size), np.int32)
    values = 0.1 * xp.cos(a.ravel()[columns])

    def row(i, x):
        def term(k, total):
            return total + values[k] * x[columns[k]]

        return x.at[i].set(lax.fori_loop(ends[i], ends[i + 1], term, x[i]))

    return lax.fori_loop(0, a.size, row, a.ravel())


def iterating(a):
    """Newton's method in each cell, with no count at all."""

    def cell(i, x):
        def step(y):
            return (y + (2 + x[i - 1] ** 2 / 9) / y) / 2

        return x.at[i].set(lax.while_loop(lambda y: abs(step(y) - y) > 1e-14, step, 1 + x[i] ** 2))

    return lax.fori_loop(1, a.size, cell, a.ravel())


IN_PLACE = [eliminated, cholesky, relaxed, branching, summed_apart, overwritten_apart, flat]
IN_PLACE += [only_read, read_in_a_scan, in_calls, by_slices, several_arrays, pivoting, downwards]
FROM_DATA = [banded, sparse_rows, iterating]
NESTS = [*IN_PLACE, *FROM_DATA, read_after_its_update, overwritten_slices]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def matrix(n, seed=0):
    root = np.random.default_rng(seed).normal(size=(n, n))
    return (root @ root.T) / n + 2 * np.eye(n)


def loss(nest):
    return lambda a: xp.sin(nest(a)).sum()


def by_differences(function, a, direction):
    return (function(a + 1e-6 * direction) - function(a - 1e-6 * direction)) / 2e-6


@pytest.mark.parametrize(
    ("nest", "options"),
    [
        *((nest, {}) for nest in NESTS),
        *(slow(nest, {"shapes": ("n, n",)}) for nest in IN_PLACE if nest not in (flat, by_slices)),
    ],
)
def test_against_finite_differences(nest, options):
    value, gradient = (ferrule.jit(f, **options) for f in (loss(nest), ferrule.grad(loss(nest))))
    n = 30 if nest in FROM_DATA else 7  # a small array is copied, and a large one is not
    a, direction = matrix(n), np.random.default_rng(1).normal(size=(n, n))
    assert np.isclose((gradient(a) * direction).sum(), by_differences(value, a, direction))


@pytest.mark.parametrize("nest", [slow(overwritten_apart), slow(cholesky), slow(branching)])
def test_further_transformations(nest):
    gradient, a, v = ferrule.grad(loss(nest)), matrix(4), matrix(4, 1)
    compiled = ferrule.jit(gradient)
    assert np.allclose(gradient(a), compiled(a))
    expected = by_differences(compiled, a, v)
    assert np.allclose(ferrule.jit(lambda a: ferrule.jvp(gradient, (a,), (v,))[1])(a), expected)
    assert np.allclose(ferrule.jit(ferrule.grad(lambda a: (gradient(a) * v).sum()))(a), expected)
    both, each = np.stack([a, v]), np.stack([compiled(a), compiled(v)])
    assert np.allclose(ferrule.jit(ferrule.vmap(gradient))(both), each)
    assert np.allclose(
        ferrule.jit(ferrule.grad(lambda x: ferrule.vmap(loss(nest))(x).sum()))(both), each
    )


@pytest.mark.parametrize("nest", IN_PLACE)
def test_no_inner_step_touches_a_whole_array(nest):
    made = Structure(ferrule.grad(loss(nest)), array(50, 50))
    loops = made.all((st.Loop, st.While))
    inner = [s for loop in loops for b in loop.blocks for s in st.statements_in(b) if s in loops]
    inner = inner or loops  # if every inner loop has become a vector loop
    assert inner and all(product(extents(each)) <= 150 for each in st.nests_in(inner))
    assert not made.all(st.HostCall)
    if nest not in (only_read, read_in_a_scan, pivoting, downwards):  # checkpoints, or data
        assert not made.all((st.While, st.Check))


@pytest.mark.parametrize("nest", FROM_DATA)
def test_loops_whose_steps_depend_on_data_copy_nothing_either(nest):
    made = Structure(ferrule.grad(loss(nest)), array(50, 50))
    loops = made.all((st.Loop, st.While))
    whole = ([c.extent for c in each.counters if not c.limit] for each in st.nests_in(loops))
    assert all(product(sizes) <= 150 for sizes in whole)
    assert not [s for s in st.statements_in(loops) if isinstance(s, st.HostCall)]
    assert made.scratch_bytes < 40 * (8 * 50**2)


@pytest.mark.slow
def test_growing_stacks_under_further_transformations():
    gradient, a, v = ferrule.jit(ferrule.grad(loss(sparse_rows))), matrix(30), matrix(30, 1)
    expected = by_differences(gradient, a, v)
    assert np.allclose(ferrule.jit(lambda a: ferrule.jvp(gradient, (a,), (v,))[1])(a), expected)
    assert np.allclose(ferrule.jit(ferrule.grad(lambda a: (gradient(a) * v).sum()))(a), expected)
    each = np.stack([gradient(a), gradient(v)])
    assert np.allclose(ferrule.jit(ferrule.vmap(gradient))(np.stack([a, v])), each)
    assert np.allclose(ferrule.grad(loss(sparse_rows))(a), each[0])


@pytest.mark.parametrize(
    ("nest", "n"),
    [
        *((nest, 200) for nest in (eliminated, cholesky, summed_apart, flat, by_slices)),
        *((nest, symbol("n")) for nest in (eliminated, cholesky)),
    ],
)
def test_a_factorisation_saves_no_more_than_a_few_matrices(nest, n):
    made = Structure(ferrule.grad(loss(nest)), array(n, n))
    assert not made.all((st.While, st.Check))
    assert substitute(made.scratch_bytes, {"n": 200}) < 8 * (8 * 200**2)


@pytest.mark.slow
def test_a_second_derivative_keeps_the_mask_of_a_where():
    """The entries below the diagonal are negative, and their unused square roots are NaN."""
    a, gradient = 4 * np.eye(3) - 1, ferrule.grad(loss(cholesky))
    found = ferrule.jit(ferrule.grad(lambda a: gradient(a).sum()))(a)
    assert np.allclose(found, by_differences(ferrule.jit(gradient), a, np.ones((3, 3))))


@pytest.mark.parametrize("nest", [slow(cholesky), relaxed])
def test_a_nest_that_only_some_examples_run(nest):
    def chosen(flag, a):
        return lax.cond(flag, loss(nest), xp.sum, a)

    flags, both = np.array([True, False]), np.stack([matrix(5), -matrix(5)])
    expected = np.stack([ferrule.jit(ferrule.grad(loss(nest)))(both[0]), np.ones((5, 5))])
    assert np.allclose(ferrule.jit(ferrule.vmap(ferrule.grad(chosen, 1)))(flags, both), expected)
    total = ferrule.grad(lambda x: ferrule.vmap(chosen)(flags, x).sum())
    assert np.allclose(ferrule.jit(total)(both), expected)


@pytest.mark.parametrize("nest", [eliminated, relaxed])
def test_the_linear_half_runs_forwards_and_apart(nest):
    a, v, compiled = matrix(5), matrix(5, 1), ferrule.jit(loss(nest), shapes=("n, n",))
    expected = by_differences(compiled, a, v)
    assert np.isclose(ferrule.linearize(compiled, a)[1](v), expected)
    assert np.isclose((ferrule.grad(compiled)(a) * v).sum(), expected)


def test_a_long_inner_loop_with_a_small_carry_is_checkpointed():
    def nest(x):
        return lax.fori_loop(
            0, 3, lambda i, x: lax.fori_loop(i, 10**7, lambda j, x: xp.sin(x), x), x
        )

    assert Structure(ferrule.grad(loss(nest)), array(10)).scratch_bytes < 2**21


def test_the_stacks_are_plain_arrays():
    program = ferrule.make_program(ferrule.grad(loss(relaxed)))(array(9, 9))
    assert not {"push", "pop"} & {equation.primitive.name for equation in all_equations(program)}


def test_an_effect_runs_once():
    seen = []

    def step(i, j, a):
        ferrule.debug.callback(lambda j: seen.append(int(j)), j)
        return a.at[i, j].multiply(a[j, j])

    a = matrix(4)
    found = ferrule.jit(ferrule.grad(lambda a: triangle(step, a, 4).sum()))(a)
    assert seen == [0, 0, 1, 0, 1, 2]
    expected = np.where(np.tri(4, k=-1), np.diag(a), 1) + np.diag(np.tril(a, -1).sum(0))
    assert np.allclose(found, expected)


def test_a_sparse_row_as_a_slice_stores_nothing_of_its_capacity():
    rng = np.random.default_rng(0)
    ends, columns = np.arange(0, 601, 2), rng.integers(0, 300, 600)

    def total(values, x):
        def row(i):
            span = slice(xp.asarray(ends)[i], xp.asarray(ends)[i + 1])
            return values[span] @ x[xp.asarray(columns)[span]]

        return lax.map(row, xp.arange(300)).sum()

    gradient, values, x = ferrule.grad(total, (0, 1)), rng.normal(size=600), rng.normal(size=300)
    written = {b for loop in Structure(gradient, values, x).all(st.Loop) for b in loop.writes}
    assert sum(b.shape == (600,) for b in written) == 1
    to_values, to_x = ferrule.jit(gradient)(values, x)
    assert np.allclose(to_values, x[columns]) and np.allclose(
        to_x, np.bincount(columns, values, 300)
    )


def test_a_sum_is_not_started_in_a_carry_that_the_loop_tests():
    def mark(state):
        one = lax.dynamic_update_slice(xp.zeros(80, bool), xp.ones(1, bool), (state[0],))
        return state[0] + 1, state[1] | one

    def step(i, state):
        start = xp.asarray(i, int), xp.zeros(80, bool)
        marked = lax.while_loop(lambda s: s[1].sum() < 3, mark, start)[1]
        return state[0] | marked, ferrule.grad(lambda x: x * xp.sin(x))(state[1])

    found, _ = ferrule.jit(lambda *s: lax.fori_loop(0, 2, step, s))(np.arange(80) > 76, 1.0)
    assert np.flatnonzero(found).tolist() == [0, 1, 2, 3, 77, 78, 79]
