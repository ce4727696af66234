"""The table of operations, the libraries and the workloads, on the GPU."""

import jax
import numpy as np
import pytest
from primitives.table import ROWS
from primitives.test_table import assert_matches, on_each
from xla.test_libraries import *  # noqa: F403

import ferrule


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_operations(row):
    rng = np.random.default_rng(0)
    cases = [row.draw(rng, dtype) for dtype in row.dtypes]
    with np.errstate(all="ignore"):
        expected = on_each(row.reference)(cases)
    found = ferrule.jit(on_each(row.function), backend="xla")(cases)
    for ours, wanted in zip(found, expected, strict=True):
        assert_matches(ours, wanted)


def test_dlpack_crosses_on_the_device():
    x, doubled = np.arange(6).reshape(2, 3) / 7, ferrule.jit(lambda x: 2 * x, backend="xla")
    ours = doubled(x)
    with jax.enable_x64(True):
        theirs = jax.dlpack.from_dlpack(ours)
    assert theirs.device.platform == "gpu"
    assert theirs.unsafe_buffer_pointer() != ours.buffer.unsafe_buffer_pointer()
    back = ferrule.numpy.from_dlpack(theirs)
    assert back.device == ours.device
    np.testing.assert_array_equal(doubled(back), 4 * x, strict=True)
