"""Updates of a grid's interior, in place."""

import numpy as np
import pytest
from compiler.structure import Structure, array, extents

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.ir import statements as st
from ferrule.backends.llvm.target import host, targeting


def smoothed(u, width):
    inner = (slice(width, -1),) * u.ndim
    return inner, u[inner] + u[(slice(width - 1, -2),) * u.ndim] - u[
        (slice(width + 1, None),) * u.ndim
    ]


def sweeps(u, v, width=1):
    def assigned(target, source):
        inner, values = smoothed(source, width)
        return target.at[inner].set(values)

    def step(_, both):
        v = assigned(both[1], both[0])
        return assigned(both[0], v), v

    return lax.fori_loop(0, 3, step, (u, v))


@pytest.mark.parametrize("shape", [(1003,), (45, 37), (21, 19, 23)])
@pytest.mark.parametrize("width", [1, 2])
def test_values_whatever_the_tiles(shape, width):
    u, v = np.random.default_rng(0).integers(-9, 9, (2, *shape)).astype(float)
    with targeting(host()._replace(handoff_work=64, wake_work=64, second_cache=2048)):
        found = ferrule.jit(lambda u, v: sweeps(u, v, width))(u, v)
    for target, source in [(v, u), (u, v)] * 3:
        inner, values = smoothed(source, width)
        target[inner] = values
    np.testing.assert_array_equal(found, (u, v))


def test_loops_cover_the_interior_with_no_masks_and_are_shared():
    structure = Structure(sweeps, array(40, 40, 40), array(40, 40, 40))
    nests = structure.inside(st.Loop)
    assert [extents(nest) for nest in nests] == [[38, 38, 38]] * 2
    assert structure.count("nonnegative") == 0
    assert all(nest.tiled for nest in nests)


def test_an_edge_does_not_choose_the_axis_that_threads_share():
    def steps(u, v, edge):
        def step(_, both):
            u = both[0].at[0].set(edge)
            u = u.at[1:].add(both[1][1:] - both[1][:-1])
            return u, both[1].at[:-1, 1:].add(u[1:, 1:] - u[:-1, :-1])

        return lax.fori_loop(0, 9, step, (u, v))

    structure = Structure(steps, array(300, 200), array(300, 200), array(200))
    grids = [nest for nest in structure.inside(st.Loop) if len(nest.counters) == 2]
    assert [nest.tiled.extent for nest in grids] == [299, 299]


def test_a_sum_over_a_fixed_mask():
    x = np.arange(5000.0)
    total = ferrule.jit(lambda x: xp.where(xp.arange(5000) >= 7, x, 0).sum())
    assert total(x) == x[7:].sum()


@pytest.mark.parametrize("reduction", ["sum", "max"])
def test_a_reduction_over_the_last_rows_alone_starts_in_its_own_tiles(reduction):
    def f(x, xp=xp):
        return xp.where(xp.arange(200)[:, None] >= 140, getattr(xp.sin(x), reduction)(1), 0)

    x = np.random.default_rng(0).normal(size=(200, 30, 40))
    with targeting(host()._replace(handoff_work=64, wake_work=64, second_cache=2048)):
        assert [bool(nest.halo) for nest in Structure(f, x).loops] == [True, True, False]
        found = ferrule.jit(f)(x)
    np.testing.assert_allclose(found, f(x, np), atol=1e-13)
