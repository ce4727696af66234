"""Compiled random programs, and their gradients, against NumPy run one operation at a time.

FERRULE_TEST_SEEDS=START:STOP runs other seeds.
"""

import os

import numpy as np
import pytest
from compiler import bounds
from compiler.random_programs import random_case

import ferrule
import ferrule.numpy as xp
from ferrule.backends.cpu import compiler, product_kinds
from ferrule.backends.cpu.emit import nests, routine
from ferrule.backends.cpu.passes import repack, tile
from ferrule.core.verify import verify

SEEDS = range(*map(int, os.environ.get("FERRULE_TEST_SEEDS", "0:120").split(":")))


def assert_compiles_faithfully(function, arguments):
    with ferrule.disable_jit():
        expected = function(*map(xp.asarray, arguments))
    program = ferrule.make_program(function)(*arguments)
    for program_pass in compiler.PROGRAM_PASSES:
        program = program_pass(program)
        verify(program)
    compiled = ferrule.jit(function)
    for _ in range(2):  # the second call finds the first one's leftovers in the arena
        for found, wanted in zip(compiled(*arguments), expected, strict=True):
            scale = np.abs(np.asarray(wanted)).max(initial=1)
            np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-9 * scale, strict=True)
    assert not bounds.STRAYS[0], "an access left its buffer"


@pytest.fixture(autouse=True)
def treat_small_programs_as_large(monkeypatch, seed):
    """Most random programs are too small for the fast paths unless the thresholds are lowered."""
    bounds.STRAYS[0] = 0
    if seed % 7 < 4:
        bounds.watch_accesses(monkeypatch)
    if seed % 4:
        monkeypatch.setattr(nests, "_LEAST_HOT_WORK", 0)
        monkeypatch.setattr(repack, "LEAST_REPACKED", 0)
    if seed % 5 == 0:
        monkeypatch.setattr(routine, "_LARGEST_FUNCTION", 30)
        monkeypatch.setattr(product_kinds, "_MOST_BLOCKED_BYTES", 1000)
        monkeypatch.setattr(product_kinds, "PANEL_ROW_BYTES", 128)
    if seed % 2:
        for name in ("_LEAST_WORK", "_LEAST_WORK_IF_ASLEEP", "_WORK_PER_CHUNK", "_TILE_BYTES"):
            monkeypatch.setattr(tile, name, 64)
        monkeypatch.setattr(tile, "_SHORTEST_RUN_BYTES", 1)
        monkeypatch.setattr(tile, "_VECTOR_GRANULE", 2)


@pytest.mark.parametrize("seed", SEEDS)
def test_values(seed):
    assert_compiles_faithfully(*random_case(seed))


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_batches_of_symbolic_size(seed):
    function, arguments = random_case(seed)
    batched = ferrule.jit(ferrule.vmap(function), shapes=("n, ...",) * 3)
    for size in (3, 0, 1):
        stacks = [np.multiply.outer(np.arange(1, size + 1) / 2, x) for x in arguments]
        results = batched(*stacks)
        assert [len(result) for result in results] == [size] * 3
        if size:
            with ferrule.disable_jit():
                expected = function(*(xp.asarray(stack[-1]) for stack in stacks))
            for found, wanted in zip(results, expected, strict=True):
                np.testing.assert_allclose(found[-1], wanted, rtol=1e-8, atol=1e-8)
    assert not bounds.STRAYS[0], "an access left its buffer"


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_gradients(seed):
    function, arguments = random_case(seed)

    def loss(*arrays):
        return sum(xp.sum(xp.sin(result)) for result in function(*arrays))

    assert_compiles_faithfully(ferrule.grad(loss, argnums=(0, 1, 2)), arguments)
