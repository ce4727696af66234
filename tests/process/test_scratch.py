"""Compiled functions share their scratch, and a call that is running has its own."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ferrule
import ferrule.numpy as xp


def sampled(x):
    return xp.sort(x)[::1000].sum()


def test_scratch_is_not_kept_for_each_shape_or_function():
    ferrule.jit(sampled)(np.ones(5000))
    functions = [ferrule.jit(sampled) for _ in range(3)]
    tracemalloc.start()
    try:
        functions[0](np.ones(500_000))
        for_one = tracemalloc.get_traced_memory()[0]
        for extra in range(1, 6):
            functions[extra % 3](np.ones(500_000 + extra))
        assert tracemalloc.get_traced_memory()[0] < for_one + 16e6
        functions.clear()
        assert tracemalloc.get_traced_memory()[0] < 4e6
    finally:
        tracemalloc.stop()


def test_a_call_from_a_callback_leaves_its_callers_scratch_alone():
    inner, noise = ferrule.jit(sampled), np.random.default_rng(0).random(40_000)

    @ferrule.jit
    def outer(x):
        ordered = xp.sort(x)
        extra = ferrule.pure_callback(lambda _: inner(noise), x[0], ordered[0])
        return xp.cumsum(ordered + extra)

    x = noise[:20_000]
    for _ in range(2):
        np.testing.assert_allclose(outer(x), np.cumsum(np.sort(x) + sampled(noise)))


def test_threads_call_and_drop_functions_of_different_needs():
    kept = ferrule.jit(sampled, shapes=("n",))

    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(5):
            x = rng.random(rng.integers(1000, 100_000))
            fresh = ferrule.jit(lambda x: xp.sort(x)[0], shapes=("n",))
            assert fresh(x) == x.min() and np.isclose(kept(x), sampled(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
