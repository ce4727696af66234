"""The table of operations and the workloads, on the GPU against the CPU back end."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from ops.table import ROWS
from ops.test_table import assert_matches, on_each

import ferrule
import ferrule.numpy as fnp
from ferrule import lax, random

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
WORKLOADS = {
    name: build
    for file in ("workloads.py", "more_workloads.py")
    for name, build in runpy.run_path(BENCHMARKS / file)["WORKLOADS"].items()
}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_operations(row):
    rng = np.random.default_rng(0)
    cases = [row.draw(rng, dtype) for dtype in row.dtypes]
    with np.errstate(all="ignore"):
        expected = on_each(row.reference)(cases)
    found = ferrule.jit(on_each(row.function), backend="xla")(cases)
    for ours, wanted in zip(found, expected, strict=True):
        assert_matches(ours, wanted)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(name):
    function, arguments = WORKLOADS[name](ferrule, fnp, lax)
    found, expected = (
        map(np.asarray, ferrule.tree.leaves(ferrule.jit(function, backend=backend)(*arguments)))
        for backend in ("xla", "cpu")
    )
    for ours, wanted in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (wanted.shape, wanted.dtype)
        tolerance = 2e-3 if wanted.dtype == np.float32 else 1e-6
        assert np.linalg.norm(ours - wanted) <= tolerance * np.linalg.norm(wanted)


def test_random_streams_equal_the_cpus():
    def draw(key):
        return random.randint(key, (1000,), 0, 2**40), random.uniform(key, (1000,))

    found = ferrule.jit(draw, backend="xla")(random.key(0))
    for ours, wanted in zip(found, draw(random.key(0)), strict=True):
        np.testing.assert_array_equal(ours, wanted)
