"""Compiled results at sizes that take the fast paths, and at their edges."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.compiler import compile_to_llvm

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
WORKLOADS = {
    name: build
    for file in ("workloads.py", "more_workloads.py")
    for name, build in runpy.run_path(str(BENCHMARKS / file))["WORKLOADS"].items()
}
# Stepping through the others in NumPy takes too long; `make bench` compares all with JAX.
QUICK_IN_NUMPY = """spiking_gradient tridiagonal superbee_advection wave_gradient conjugate_gradient
    pair_forces element_gradient mixture_gradient network_gradient ocean_mixing reaction_diffusion
    recurrent_gradient option_greeks arm_jacobians small_factorisations attention_gradient
    lattice_boltzmann"""


def normal(*shape, dtype=float):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("name", QUICK_IN_NUMPY.split())
def test_workloads_agree_with_numpy(name):
    function, arguments = WORKLOADS[name](ferrule, xp, lax)
    arguments = ferrule.device_put(arguments)
    with ferrule.disable_jit():
        expected = ferrule.tree.leaves(function(*arguments))
    found = ferrule.tree.leaves(ferrule.jit(function)(*arguments))
    for ours, theirs in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        tolerance = 1e-3 if theirs.dtype == np.float32 else 1e-8
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


PRODUCTS = [
    ("ij,jk", (37, 21), (21, 45)),
    ("ij,kj", (130, 64), (67, 64)),
    ("ji,jk", (3001, 9), (3001, 7)),
    ("bij,bkj->bik", (23, 19, 33), (23, 70, 33)),
    ("aij,jbc->aibc", (3, 11, 40), (40, 6, 13)),
    ("ijk,jkl", (17, 5, 6), (5, 6, 29)),
    ("ij,jk", (70, 1100), (1100, 90)),
    ("ji,kj", (1100, 70), (90, 1100)),
    ("bji,bjk->bik", (2, 1100, 40), (2, 1100, 50)),
    ("jai,jk->aik", (1100, 5, 9), (1100, 50)),
    ("ij,jk", (19, 300), (300, 333)),
    ("aji,kj->aik", (3, 290, 11), (270, 290)),
    ("ij,kj", (50, 2100), (140, 2100)),
    ("ij,j", (501, 333), (333,)),
    ("ij,jk", (700, 300), (300, 3)),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("spec", "left", "right"), PRODUCTS)
def test_products(spec, left, right, dtype):
    a, b = normal(*left, dtype=dtype), normal(*right, dtype=dtype)
    found = ferrule.jit(lambda a, b: xp.einsum(spec, a, b))(a, b)
    expected = np.einsum(spec, a.astype(float), b)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2000 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, bool])
@pytest.mark.parametrize("shape", [(8, 8), (9, 23), (301, 517), (5, 31, 18)])
def test_transposes(shape, dtype):
    x = (normal(*shape) * 3).astype(int).astype(dtype)
    moved, mixed = ferrule.jit(lambda x: (x.T, x.T[::-1] == x.T))(x)
    np.testing.assert_array_equal(moved, x.T, strict=True)
    np.testing.assert_array_equal(mixed, x.T[::-1] == x.T)


SYMBOLIC = [
    lambda m, x: m.exp(x - x.sum(0)) * x.shape[0],
    lambda m, x: x[1:] - x[:-1],
    lambda m, x: m.concatenate([x[::2], x[::-1] * 2]),
    lambda m, x: x.reshape(-1) * m.arange(x.size),
    lambda m, x: m.cumsum(x.T, 1),
    lambda m, x: x.T @ x,
    lambda m, x: m.pad(x, 2).sum(1),
    lambda m, x: m.sort(x, 0),
]


@pytest.mark.parametrize("pattern", ["n, m", "n, 7"])
@pytest.mark.parametrize("formula", SYMBOLIC)
def test_one_compilation_serves_every_size(formula, pattern):
    traces = []
    function = ferrule.jit(lambda x: traces.append(1) or formula(xp, x), shapes=(pattern,))
    for rows, columns in [(5, 3), (0, 4), (1, 1), (17, 8), (4001, 33), (2, 900)]:
        x = normal(rows, columns if "m" in pattern else 7) / 50
        np.testing.assert_allclose(function(x), formula(np, x), atol=1e-9, strict=True)
    assert len(traces) == 1


def test_long_float32_sums_stay_accurate():
    tenth = np.float32(0.1)
    total, rows = ferrule.jit(lambda x: (x.sum(), x.reshape(2, -1).sum(1)))(np.full(2**24, tenth))
    np.testing.assert_allclose([total, *(2 * rows)], 2**24 * float(tenth), rtol=2e-5)


def test_a_recomputed_value_meets_its_own_maximum():
    gap = ferrule.jit(lambda x, y: (lambda z: z - z.max(1, keepdims=True))(x * y + 0.1))
    np.testing.assert_array_equal(np.max(gap(normal(900, 37), normal(37)), axis=1), 0)


def test_an_update_in_place_does_not_read_what_it_wrote():
    def shuffle(g):
        g = 2 * g
        g = g.at[1].set(xp.roll(g[1], 7))
        return g.at[:, 1:].set(g[:, :-1])

    for rows in (3, 40):
        expected = 2 * normal(rows, 64)
        expected[1] = np.roll(expected[1], 7)
        expected[:, 1:] = expected[:, :-1].copy()
        np.testing.assert_array_equal(ferrule.jit(shuffle)(normal(rows, 64)), expected)


@pytest.mark.parametrize("reduce", [np.sum, np.max])
@pytest.mark.parametrize("shapes", [None, ("n",)])
def test_a_carry_keeps_only_the_last_steps_reduction(reduce, shapes):
    def run(x):
        return lax.fori_loop(0, 20, lambda _, state: (state[0] * 0.9, reduce(state[0])), (x, 0.0))

    x = np.abs(normal(50_000))
    np.testing.assert_allclose(ferrule.jit(run, shapes=shapes)(x)[1], reduce(x * 0.9**19))


def test_a_broadcast_join_reads_only_its_pieces():
    a, b, row = np.zeros(2_000_000), np.ones(2_000_001), np.arange(9.0)
    found = ferrule.jit(lambda a, b: (xp.concatenate([a, b])[:, None] * row).sum(0))(a, b)
    np.testing.assert_array_equal(found, len(b) * row)


def test_a_remainder_by_zero_is_a_safe_index():
    x = np.arange(1.0, 6.0)
    assert ferrule.jit(lambda x, i: x[i % 0])(x, np.int64(10**12)) == x[0]
    write = ferrule.jit(lambda x, y, i: x.at[i % y.shape[0]].set(9), shapes=(None, "n", None))
    assert write(x, np.ones(0), np.int64(10**12)).tolist() == [9, 2, 3, 4, 5]


@pytest.mark.parametrize("shapes", [None, ("n",)])
def test_index_arithmetic_wraps_around_as_numpys_does(shapes):
    def signs(m, x):
        return m.arange(x.shape[0]) * 1442695040888963407 >= 0

    found = ferrule.jit(lambda x: signs(xp, x), shapes=shapes)(np.ones(10))
    np.testing.assert_array_equal(found, signs(np, np.ones(10)))


@pytest.mark.parametrize("size", [3, 40])
def test_a_sum_of_negative_zeros_has_numpys_sign(size):
    zeros = -np.zeros(size)
    assert np.signbit(float(ferrule.jit(xp.sum)(zeros))) == np.signbit(np.sum(zeros))


def test_complex_exp_at_infinities():
    parts = [0.0, 1.0, -np.inf, np.inf, np.nan]
    z = np.array([complex(re, im) for re in parts[:3] for im in parts])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(ferrule.jit(xp.exp)(z), np.exp(z))


def test_sizes_that_are_written_differently_meet_in_control_flow():
    def function(x):
        ones = xp.ones(x.shape[0] - 1)
        chosen = lax.cond(x[0] > 0, lambda: x[1:], lambda: ones)
        shifted = lax.fori_loop(0, 2, lambda _, c: xp.concatenate([xp.zeros(1), c[:-1]]), x)
        return chosen, ferrule.vmap(xp.add)(x[1:], ones), shifted

    found = ferrule.jit(function, shapes=("n",))(np.arange(1.0, 5.0))
    assert [x.tolist() for x in found] == [[2, 3, 4], [3, 4, 5], [0, 0, 1, 2]]


def test_complex_scatters_compare_whole_numbers():
    z, where = np.array([2 + 0j, 1 + 1j]), np.array([0, 1])
    both = ferrule.jit(lambda z, i: (z.at[i].max(1 + 5j), z.at[i].min(1 + 5j)))(z, where)
    np.testing.assert_array_equal(both, [np.maximum(z, 1 + 5j), np.minimum(z, 1 + 5j)])


def test_complex_values_pass_through_loops_and_branches():
    def run(z, turns, gain):
        def step(state, turn):
            count, z = state
            z = lax.cond(count % 2 == 0, lambda: z * turn * gain, lambda: z + turn)
            return (count + 1, z), (abs(z), z)

        (_, z), history = lax.scan(step, (0, z), turns)
        return lax.while_loop(lambda z: abs(z).sum() > 0.5, lambda z: z * gain / 2, z), history

    arguments = normal(9) + 1j, np.exp(1j * normal(5)), np.complex128(0.6 + 0.7j)
    with ferrule.disable_jit():
        expected = ferrule.tree.leaves(run(*map(xp.asarray, arguments)))
    found = ferrule.tree.leaves(ferrule.jit(run)(*arguments))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs)


@pytest.mark.parametrize("indices", [[3, 5, 7, 9], [4, 3, 2], [2, 2], [0, 1, 2, 4], [-2, -1, 0, 1]])
def test_constant_indices_whether_evenly_spaced_or_not(indices):
    x, indices, chosen = normal(10, 10), np.array(indices), np.array([1, 0, -1])

    def reads(xp, x, chosen):
        return x[indices[:, None], indices], xp.pad(indices, 2), xp.asarray(indices)[chosen]

    found = ferrule.jit(lambda *operands: reads(xp, *operands))(x, chosen)
    for ours, theirs in zip(found, reads(np, x, chosen), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_routine_with_many_arrays_finds_each_address_where_it_is_used():
    """All at the start, they would be live together, and LLVM's time would be quadratic."""
    leaves = [np.full(9, float(number)) for number in range(400)]
    double = lambda leaves: [2 * leaf for leaf in leaves]  # noqa: E731
    entry = compile_to_llvm(ferrule.make_program(double)(leaves)).emitted.text
    assert entry[: entry.index("call void @part")].count("load ptr") < 100
    np.testing.assert_array_equal(ferrule.jit(double)(leaves), double(leaves))


def test_only_equal_loops_are_merged():
    def power(x, factor):
        return lax.fori_loop(0, 50, lambda _, y: y * factor, x)

    def three(x):
        return power(x, 0.0), power(x, -0.0), power(x, 0.0) + 1

    found = ferrule.jit(lambda x: [1 / y for y in three(x)] + [1 / power(-x, 0.0)])(1.0)
    assert [float(y) for y in found] == [np.inf, np.inf, 1, -np.inf]
    assert ferrule.jit(three).lower(1.0).as_text().count("range(50)") == 2
