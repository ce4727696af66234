"""Each optimisation, held in place by what it leaves in the loop IR."""

import math

import numpy as np
import pytest
from compiler.structure import Structure, array, extents
from processors import compiling_for

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.ir import statements as st
from ferrule.backends.llvm.target import target
from ferrule.core.dims import symbol


@pytest.fixture(autouse=True, params=["avx2", "avx512"])
def processor(request):
    """Plans depend on the width of a vector, and the tests must not depend on this machine."""
    with compiling_for(request.param):
        yield


def test_a_formula_is_one_vector_loop_with_no_scratch():
    def formula(x, y):
        shared = xp.exp(x[::-1].T * y)
        return xp.sin(shared) / (1 + shared), shared * 2

    made = Structure(formula, array(40, 1), array(40, 40))
    (loop,) = made.loops
    assert loop.lanes >= target().vector_bytes // 8
    assert (made.scratch_bytes, made.count("exp")) == (0, 1)


@pytest.mark.parametrize(
    ("formula", "registers"),
    [(lambda x: xp.sin(xp.log(x)), 2), (lambda x: 2 * x + 1, 1), (lambda x: xp.pad(x**1.5, 1), 1)],
)
def test_a_long_chain_of_operations_runs_on_two_registers_at_a_time(formula, registers):
    (loop,) = Structure(formula, array(1000)).loops
    assert loop.lanes == registers * target().vector_bytes // 8


def test_a_zeroth_power_is_a_constant():
    made = Structure(lambda x: [xp.exp(x) ** 0 * y for y in (x, x + 1)], array(1000))
    assert (made.scratch_bytes, made.count("exp")) == (0, 0)


def test_sibling_reductions_share_a_sweep_with_their_producer():
    made = Structure(lambda x: (xp.tanh(x).sum(), (x * x).sum(), x.max()), array(1000))
    assert (len(made.loops), made.scratch_bytes) == (1, 0)


def test_equal_operations_are_shared_and_dead_ones_dropped():
    made = Structure(lambda x: (xp.cos(x), xp.log(x) + xp.log(x))[1], array(100))
    assert (made.count("log"), made.count("cos")) == (1, 0)


def test_invariants_leave_the_loop():
    def run(x, rate):
        return lax.fori_loop(0, 50, lambda _, x: x * xp.exp(rate), x)

    made = Structure(run, array(100), array(100))
    assert made.count("exp") == 1
    assert all(expr.op != "exp" for nest in made.inside(st.Loop) for expr in nest.nodes)


def test_rows_stay_with_their_reductions():
    def entropy(x):
        weights = ferrule.nn.softmax(x, axis=1)
        return -(weights * xp.log(weights)).sum(axis=1)

    made = Structure(entropy, array(20_000, 500))
    assert len(made.all(st.Tiles)) == 1
    assert made.scratch_bytes < 500_000


def test_pair_forces_need_no_square_temporary():
    def energy(x):
        gap = x[:, None] - x
        return xp.sum(1 / xp.sqrt(xp.sum(gap * gap, axis=-1) + 0.01))

    made = Structure(ferrule.grad(energy), array(2000, 3))
    assert made.scratch_bytes < 2000 * 2000 * 8 / 4
    assert made.count("sqrt") == 1
    assert all(3 not in extents(loop) for loop in made.loops)


def test_chained_stencils_do_not_explode():
    def smooth(x):
        for _ in range(12):
            x = xp.tanh(x[2:] + x[1:-1] + x[:-2])
        return x

    made = Structure(smooth, array(1000))
    assert made.count("tanh") == 12
    assert made.scratch_bytes < 3 * 8000, "the stages take turns in two slots"


def test_padding_needs_no_buffer():
    def laplacian(u):
        padded = xp.pad(u, 1)
        return padded[2:, 1:-1] + padded[:-2, 1:-1] + xp.roll(u, 1, 1) - 3 * u

    made = Structure(laplacian, array(50, 50))
    assert (len(made.loops), made.scratch_bytes) == (1, 0)


def fill_rows(x):
    def step(i, rows):
        return rows.at[i].set(xp.tanh(rows[i - 1]) + x[i])

    return lax.fori_loop(1, x.shape[0], step, xp.zeros_like(x)).sum()


@pytest.mark.parametrize("function", [fill_rows, ferrule.grad(fill_rows)])
def test_filling_a_buffer_takes_one_row_of_work_a_step(function):
    made = Structure(function, array(300, 40))
    assert max(math.prod(extents(loop)) for loop in made.inside(st.Loop)) == 40


def test_a_counter_proves_its_indices():
    assert not Structure(fill_rows, array(300, 40)).all(st.Check)
    assert Structure(lambda x, i: x[i], array(300), array(dtype=int)).all(st.Check)


def test_slice_cotangents_are_added_in_place():
    made = Structure(ferrule.grad(lambda x: (x[3] * x[7] * x[11]).sum()), array(100, 50))
    assert sum(extents(loop) == [100, 50] for loop in made.loops) == 1
    assert made.scratch_bytes == 0


def test_small_state_is_scalar_code():
    def orbit(y):
        def step(y, _):
            return y + 0.1 * xp.stack([y[1], -xp.sin(y[0]), y[2] * y[0]]), None

        return lax.scan(step, y, length=1000)[0]

    made = Structure(orbit, array(3))
    assert (made.loops, made.scratch_bytes) == ([], 0)


def test_carries_rotate_without_copies():
    def wave(old, new):
        def step(_, state):
            old, new = state
            return new, xp.roll(new, 1) + xp.roll(new, -1) - old

        return lax.fori_loop(0, 100, step, (old, new))

    made = Structure(wave, array(500), array(500))
    assert made.all(st.Swap)
    assert len(made.inside(st.Loop)) == 1


def simulate(p, noise):
    def step(x, kick):
        return x + p[0] * xp.sin(x) + p[1] * kick * p[0], x

    return ferrule.vmap(lambda kicks: lax.scan(step, 1.0, kicks)[1].mean())(noise).sum()


@pytest.mark.parametrize("function", [simulate, ferrule.grad(simulate)])
def test_a_batch_is_tiled_outside_the_time_loop(function):
    made = Structure(function, array(2), array(20_000, 200))
    (tiles,) = made.all(st.Tiles)
    assert set(made.all(st.Loop)) <= set(tiles.body)
    assert made.scratch_bytes < 20_000 * 200 * 8 / 20


def test_invariant_weights_are_packed_once():
    def run(w, h):
        return lax.fori_loop(0, 20, lambda _, h: xp.tanh(h @ w.T), h)

    made = Structure(run, array(32, 32), array(9, 32))
    assert all(9 in extents(loop) for loop in made.inside(st.Loop))


def test_complex_arithmetic_is_native():
    made = Structure(lambda z: abs(xp.exp(z * z) / z).sum(), array(100, dtype=complex))
    assert not made.all(st.HostCall)
    assert all(loop.lanes > 1 for loop in made.loops)


def test_checkpoint_saves_scratch():
    def layer(x):
        for _ in range(6):
            x = xp.sin(xp.roll(x, 1) * x)
        return x

    def scratch(step):
        def loss(x):
            return lax.scan(lambda x, _: (step(x), None), x, length=100)[0].sum()

        return Structure(ferrule.grad(loss), array(1000)).scratch_bytes

    assert scratch(ferrule.checkpoint(layer)) < scratch(layer) / 4


def test_code_grows_in_proportion_to_the_program():
    def nodes(steps):
        def chain(x):
            for _ in range(steps):
                x = xp.sin(x) * x - x.mean()
            return x

        return sum(len(nest.nodes) for nest in Structure(chain, array(100)).all(st.Nest))

    assert nodes(300) < 11 * nodes(30)


def test_the_text_shows_loops_lanes_and_lines():
    text = ferrule.jit(lambda x: xp.exp(x).sum()).lower(np.ones(100)).as_text()
    assert "for i in range(100), " in text
    assert "lanes" in text
    assert "exp(in0[i])" in text
    assert "test_structure.py:" in text


def test_cheap_residuals_are_recomputed():
    def loss(x):
        def step(x, _):
            return xp.maximum(x, 0.1) * xp.sqrt(1 + x * x) / (2 + x), None

        return lax.scan(step, x, length=50)[0].sum()

    made = Structure(ferrule.grad(loss), array(100))
    stacks = {b for nest in made.all(st.Nest) for b in nest.writes if b.shape == (50, 100)}
    assert len(stacks) <= 2


def test_a_fixed_matrix_is_factorised_once():
    def run(a, x):
        return lax.fori_loop(0, 9, lambda _, x: xp.linalg.solve(a, x), x) * xp.linalg.det(a)

    made = Structure(run, array(20, 20), array(20))
    (factorisation,) = (call for call in made.all(st.NativeCall) if call.function.name == "lu")
    assert factorisation in made.routine.body


STEPS_ON_ONE_ELEMENT = [
    (float, lambda i, a: a.at[i].set(a[i // 2]).at[i // 2].set(a[i])),
    (complex, lambda i, a: a.at[i].set(a[i - 1] * 1j)),
]


@pytest.mark.parametrize(("dtype", "step"), STEPS_ON_ONE_ELEMENT)
def test_updating_an_element_copies_nothing(dtype, step):
    made = Structure(lambda a: lax.fori_loop(0, 500, step, a), array(500, dtype=dtype))
    assert made.inside(st.Loop) == []


def test_a_window_of_symbolic_size_is_updated_in_place():
    def run(a, rows):
        return lax.scan(lambda a, row: (lax.dynamic_update_slice(a, row, (3,)), None), a, rows)[0]

    n, m = symbol("n"), symbol("m")
    made = Structure(run, array(n), array(50, m))
    assert [extents(loop) for loop in made.inside(st.Loop)] == [[m]]


def test_a_fixed_matrix_with_short_rows_is_read_by_columns():
    def run(a, w):
        return lax.fori_loop(0, 50, lambda _, w: xp.tanh(a @ w) @ a, w)

    short = target().vector_bytes // 8 + 1
    made = Structure(run, array(300, short), array(short))
    products = [loop for loop in made.inside(st.Loop) if sorted(extents(loop)) == [short, 300]]
    assert [loop.vector.extent for loop in products] == [300, 300]


@pytest.mark.parametrize("reshaped", [xp.ravel, lambda x: x[..., None]])
def test_a_reshaped_result_is_written_where_it_belongs(reshaped):
    made = Structure(lambda x: reshaped(xp.cumsum(x, 0)), array(100, 64))
    assert made.scratch_bytes <= 64 * 8 + 512


def test_a_branch_that_keeps_its_operand_copies_nothing():
    def mended(x):
        y = xp.exp(x)
        return lax.cond(x[0] > 0, lambda: y.at[0].set(1.0), lambda: y)

    assert Structure(mended, array(1000)).inside(st.Branch) == []


def test_the_gradient_of_a_periodic_stencil_is_one_sweep():
    def total(u, weights):
        return xp.vdot(weights, sum(xp.roll(u, s, axis) for s in (1, -1) for axis in range(3)))

    made = Structure(ferrule.grad(total), array(20, 20, 20), array(20, 20, 20))
    assert (len(made.loops), made.scratch_bytes) == (1, 0)


def test_an_array_of_many_short_axes_is_not_written_out():
    (loop,) = Structure(xp.sin, array(*[2] * 12)).loops
    assert len(loop.stores) == 2


@pytest.mark.parametrize(("steps", "checks_inside"), [(5, 0), (symbol("n"), 1)])
def test_fixed_indices_are_checked_once_before_a_loop_that_is_sure_to_run(steps, checks_inside):
    def run(x, neighbours, rates):
        return lax.scan(lambda x, rate: (rate * x[neighbours], None), x, rates)[0]

    made = Structure(run, array(100), array(100, dtype=int), array(steps))
    (loop,) = made.all(st.Loop)
    assert len(made.all(st.Check)) == 1
    assert sum(isinstance(statement, st.Check) for statement in loop.body) == checks_inside


def test_rows_are_gathered_a_whole_register_at_a_time():
    made = Structure(lambda x, i: x[i], array(100, 64, dtype="float32"), array(300, dtype=int))
    assert made.loops[-1].lanes == target().vector_bytes // 4


@pytest.mark.parametrize(
    "read",
    [
        lambda table, i: table[i],
        lambda table, i: lax.dynamic_slice(table, (i, i), (3, 2)),
        lambda table, i: lax.cond(i > 5, lambda: table[i], lambda: table[i + 1]),
    ],
)
def test_examples_that_read_a_shared_table_share_its_cotangent(read):
    def loss(table, rows):
        return xp.sin(ferrule.vmap(read, (None, 0))(table, rows)).sum()

    made = Structure(ferrule.grad(loss), array(5000, 8), array(300, dtype=int))
    assert max(math.prod(extents(loop)) for loop in made.loops) <= 16 * 5000 * 8


def test_a_constant_range_of_indices_is_a_formula():
    made = Structure(lambda x: x[np.arange(900, 100, -1)], array(1000))
    (loop,) = made.loops
    assert len(loop.loads) == 1


@pytest.mark.parametrize(
    "read", [xp.searchsorted, lambda table, x: table.at[x.astype(int)].get(mode="clip")]
)
def test_searches_and_clipped_indices_need_no_guards(read):
    made = Structure(read, array(1000), array(5000))
    assert all(load.args[0].is_constant for loop in made.loops for load in loop.loads)


def test_threads_make_no_copies_of_an_array_that_few_updates_land_in():
    def spread(x, places):
        return xp.zeros(10**6).at[places % 999_983].add(xp.sin(x))

    made = Structure(spread, array(200_000), array(200_000, dtype=int))
    assert made.scratch_bytes < 8 * 10**6
