"""Chains of stencils, which run a few rows at a time."""

from functools import partial

import numpy as np
import pytest
from compiler.structure import Structure, array
from guarded import SIDES, guarded

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.ir import statements as st
from ferrule.backends.llvm.target import host, targeting


def random_chain(seed):
    """Each stage is expensive and reads earlier ones at several offsets. Some are results."""

    def chain(xp, u):
        rng, stages = np.random.default_rng(seed), [u]
        for _ in range(rng.integers(2, 6)):
            parts = []
            for _ in range(rng.integers(2, 4)):
                x, kind = (
                    stages[-1 if rng.random() < 0.7 else rng.integers(len(stages))],
                    rng.random(),
                )
                low, high = map(int, rng.integers(0, 3, 2))
                if kind < 0.2:
                    x = xp.pad(x, [(low, high), (high, low)])
                elif kind < 0.25:
                    x = xp.roll(x, low, 0) if low else x[::-1]
                parts.append(x[low:, high:] if kind > 0.2 else x)
            rows, columns = (min(part.shape[axis] for part in parts) for axis in (0, 1))
            stages.append(xp.sin(sum(k * part[:rows, :columns] for k, part in enumerate(parts, 1))))
        return [x for x in stages[1:-1] if rng.random() < 0.15] + stages[-1:]

    return chain


def small_machine(seed):
    changes = {"second_cache": 64 << seed % 8, "wake_work": 64, "threads": 1 + seed % 5}
    return host()._replace(**changes, longest_function=30 if seed % 3 == 0 else 1500)


def rings_in(function, *arguments):
    return sum(len(tiles.carried) for tiles in Structure(function, *arguments).all(st.Tiles))


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 80), marks=pytest.mark.slow)], ids=str
)
def test_random_chains_match_numpy(seeds):
    with_rings = 0
    for seed in seeds:
        chain, u = random_chain(seed), np.random.default_rng(seed).normal(size=(50 + seed, 23))
        with targeting(small_machine(seed)), guarded(SIDES[seed % 2]):
            with_rings += rings_in(partial(chain, xp), u) > 0
            found = ferrule.jit(partial(chain, xp))(u)
        for ours, theirs in zip(found, chain(np, u), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-10, err_msg=f"seed {seed}")
    assert with_rings > len(seeds) // 3


def smoothed(xp, u):
    a = xp.tanh(u[2:] + u[:-2] - 2 * u[1:-1])
    b = xp.tanh(a[1:] - a[:-1])
    return b[1:] - b[:-1]


def test_no_stage_is_stored_whole():
    made = Structure(lambda u: smoothed(xp, u), array(2000, 1000))
    assert made.shared_bytes == 0 < made.thread_bytes < host().second_cache


def test_symbolic_rows():
    with targeting(small_machine(0)):
        compiled = ferrule.jit(lambda u: smoothed(xp, u), shapes=("n, m",))
        assert "halo" in compiled.lower(array(30, 9)).as_text()
        for rows in (5, 6, 9, 40):
            u = np.random.default_rng(rows).normal(size=(rows, 9))
            np.testing.assert_allclose(compiled(u), smoothed(np, u), atol=1e-13)


def test_a_step_does_not_overwrite_rows_that_a_neighbour_reads():
    def steps(u):
        return lax.fori_loop(0, 3, lambda _, u: u.at[2:-2].add(smoothed(xp, u)), u)

    u = np.random.default_rng(0).normal(size=(60, 17))
    with targeting(small_machine(1)):
        found = ferrule.jit(steps)(u)
    for _ in range(3):
        u[2:-2] += smoothed(np, u)
    np.testing.assert_allclose(found, u, atol=1e-12)
