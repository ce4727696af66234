"""What is shared among threads: loops with independent steps, and work for many cores."""

import numpy as np
import pytest
from compiler.structure import Structure, array

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.ir import statements as st
from ferrule.backends.llvm.target import host, targeting

ROWS = 300


@pytest.fixture
def eager_to_share():
    with targeting(host()._replace(handoff_work=64, wake_work=64)):
        yield


def shared_loops(function, *arguments):
    return sum(loop.tiled for loop in Structure(function, *arguments).all(st.Loop))


def sparse_product(starts, columns, x):
    def row(i, out):
        term = lambda j, total: total + x[columns[j]]  # noqa: E731
        return out.at[i].set(lax.fori_loop(starts[i], starts[i + 1], term, 0.0))

    return lax.fori_loop(0, ROWS, row, xp.zeros(ROWS))


def sparse_arguments():
    rng = np.random.default_rng(0)
    return np.arange(ROWS + 1) * 3, rng.integers(0, 50, 3 * ROWS), rng.normal(size=50)


def test_rows_with_loops_and_checks_inside_are_shared(eager_to_share):
    _, columns, x = arguments = sparse_arguments()
    assert shared_loops(sparse_product, *arguments) == 1
    found = ferrule.jit(sparse_product)(*arguments)
    np.testing.assert_allclose(found, x[columns].reshape(ROWS, 3).sum(1))


@pytest.mark.parametrize("place", [0, 450, 899])
def test_a_check_that_fails_on_any_thread_raises(eager_to_share, place):
    starts, columns, x = sparse_arguments()
    compiled, spoiled = ferrule.jit(sparse_product), columns.copy()
    spoiled[place] = 77
    with pytest.raises(IndexError, match="77"):
        compiled(starts, spoiled, x)
    np.testing.assert_allclose(compiled(starts, columns, x), x[columns].reshape(ROWS, 3).sum(1))


def smoothed(x, start, count):
    """A serial recurrence over `count` elements of a flat array, in place."""

    def step(j, x):
        return x.at[start + j].set(0.5 * x[start + j - 1] + x[start + j])

    return lax.fori_loop(1, count, step, x)


@pytest.mark.parametrize(
    ("stride", "count", "is_shared"), [(8, 8, True), (8, 5, True), (8, 9, False), (1, 2, False)]
)
def test_steps_are_shared_only_if_their_elements_are_their_own(
    eager_to_share, stride, count, is_shared
):
    def function(x):
        return lax.fori_loop(0, ROWS, lambda i, x: smoothed(x, stride * i, count), x)

    x = np.random.default_rng(0).normal(size=8 * ROWS + 1)
    wanted = x.copy()
    for i in range(ROWS):
        for j in range(stride * i + 1, stride * i + count):
            wanted[j] += 0.5 * wanted[j - 1]
    assert shared_loops(function, x) == is_shared
    np.testing.assert_array_equal(ferrule.jit(function)(x), wanted)


def test_a_map_over_while_loops_and_branches_is_shared(eager_to_share):
    def steps_to_one(n):
        def step(state):
            n, count = state
            return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

        return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]

    def by_python(n):
        return n > 1 and 1 + by_python(3 * n + 1 if n % 2 else n // 2)

    numbers = np.arange(1, ROWS)
    assert shared_loops(lambda n: lax.map(steps_to_one, n), numbers) == 1
    found = ferrule.jit(lambda n: lax.map(steps_to_one, n))(numbers)
    assert found.tolist() == list(map(by_python, numbers.tolist()))


def test_a_time_loop_with_a_traced_index_runs_inside_the_tiles():
    def function(u, picks):
        return lax.scan(lambda u, k: (xp.tanh(u) * u[:, k, None], None), u, picks)[0]

    (tiles,) = Structure(function, array(10_000, 16), array(100, dtype=int)).all(st.Tiles)
    assert any(isinstance(each, st.Check) for each in st.statements_in(tiles.body))


@pytest.mark.parametrize("cores", [64, 256])
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda x: 2 * x + 1, [array(4 * 10**6)]),
        (lambda x: xp.sum(xp.exp(x)), [array(10**6)]),
        (lambda x: xp.cumsum(x, 1), [array(2000, 2000)]),
        (lambda x, i: xp.zeros(10**4).at[i].add(x), [array(10**7), array(10**7, dtype=int)]),
    ],
)
def test_plans_have_work_for_every_core(function, arguments, cores):
    with targeting(host()._replace(cores=cores)):
        largest, *_ = Structure(function, *arguments).all(st.Tiles)
    assert largest.chunk.extent >= 0.95 * cores


def test_large_partial_results_are_combined_on_threads():
    made = Structure(
        lambda x, i: xp.zeros(10**5).at[i].add(x), array(10**7), array(10**7, dtype=int)
    )
    assert [tiles.extent for tiles in made.all(st.Tiles)] == [10**7, 10**5]


def test_a_running_sum_of_symbolic_rows_holds_one_row_for_each_thread():
    lowered = ferrule.jit(lambda x: xp.cumsum(x, 1), shapes=("n, m",)).lower(array(1, 1000))
    scratch = lowered.as_text().splitlines()[-1].split("and ")[1].removesuffix(" for each thread")
    assert eval(scratch, {"m": 10**6}) < 1.01 * 8 * 10**6


def test_tiles_of_a_deep_array_are_long_runs():
    def softmax(x):
        powers = xp.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    with targeting(host()._replace(second_cache=2**19)):
        (tiles,) = Structure(softmax, array(16, 16, 128, 128, dtype="f4")).all(st.Tiles)
    assert tiles.extent == 16
