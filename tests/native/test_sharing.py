"""The choice between threads and running alone, fed with made-up times."""

import ctypes

import numpy as np
import pytest

from ferrule.backends.cpu.emit.sharing import RECORD_WORDS
from ferrule.backends.cpu.runtime import pool


def time_of(record, steps, shared, alone):
    """The mean time of a step, when each way takes about so many nanoseconds."""
    took = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(pool.imports()["ferrule_took"])
    rng, total = np.random.default_rng(0), 0
    for noise, is_interrupted in zip(
        rng.uniform(0.95, 1.05, steps), rng.random(steps) < 0.001, strict=True
    ):
        time = int((alone if record[0] else shared) * noise)
        took(record.ctypes.data, time + 3_000_000 * int(is_interrupted))
        total += time
    return total / steps


@pytest.mark.parametrize(
    ("shared", "alone"),
    [(40_000, 10_000), (12_000, 10_000), (10_000, 20_000), (10_000, 300_000), (10**9, 10**10)],
)
def test_steps_take_about_the_better_time(shared, alone):
    record = np.zeros(RECORD_WORDS, np.int64)
    assert time_of(record, 10_000, shared, alone) < 1.06 * min(shared, alone)


def test_the_choice_follows_a_change():
    record = np.zeros(RECORD_WORDS, np.int64)
    for shared in (40_000, 10_000, 40_000):
        time_of(record, 3000, shared, 20_000)
        assert time_of(record, 3000, shared, 20_000) < 1.1 * min(shared, 20_000)
