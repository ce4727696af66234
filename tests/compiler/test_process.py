"""Results do not depend on threads, and importing is light. The rest is in tests/process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from process.support import run_python

import ferrule
import ferrule.numpy as xp


def test_the_thread_count_changes_no_bit():
    code = """
        import hashlib, numpy as np, ferrule, ferrule.numpy as xp
        x = np.random.default_rng(0).normal(size=(30_001, 40)).astype("float32")
        bins = np.random.default_rng(1).integers(0, 50, 30_001)
        def sums(x):
            y = xp.tanh(x)
            return y.sum(), y.sum(0), xp.zeros(50).at[bins].add(y.sum(1)), y[:, :9].T @ y[:, 9:20]
        assert ferrule.jit(sums).lower(x).as_text().count("parallel") > 0
        for total in ferrule.jit(sums)(x):
            print(hashlib.sha256(np.asarray(total).tobytes()).hexdigest())
    """
    assert len({run_python(code, FERRULE_NUM_THREADS=count) for count in (1, 2, 5)}) == 1


def test_threads_may_compile_and_call_at_once():
    function = ferrule.jit(lambda x: xp.roll(xp.exp(x), 1) / xp.exp(x).sum())
    inputs = [np.random.default_rng(seed).normal(size=200_000) for seed in range(24)]
    with ThreadPoolExecutor(4) as threads:
        for x, found in zip(inputs, threads.map(function, inputs), strict=True):
            np.testing.assert_allclose(found, np.roll(np.exp(x), 1) / np.exp(x).sum())


def test_importing_loads_nothing_heavy():
    code = """
        import sys, ferrule
        assert ferrule.grad(ferrule.numpy.sin)(0.0) == 1
        print(*{"scipy", "llvmlite", "jax", "mpi4py", "numba"} & sys.modules.keys())
    """
    assert run_python(code).strip() == ""
