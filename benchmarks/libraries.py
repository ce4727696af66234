"""Jobs on JAX's libraries, under `jax.jit` and under `ferrule.bridges.accelerate`.

    python benchmarks/libraries.py [JOB ...]

Each job has a process of its own and an empty disk cache. Above 1, Ferrule is ahead. A first call
includes JAX's tracing. Exits 1 if a result differs, or if anything is left to XLA.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings

import jax
import numpy as np
from library_jobs import JOBS

ROUNDS, SECONDS_A_ROUND = 3, 0.2


def timed(function, arguments):
    began = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - began, result


def agree(ours, theirs):
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    allowed = 1e-7 * np.abs(theirs[np.isfinite(theirs)] + 0.0).max(initial=0)
    is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return is_alike and np.allclose(ours, theirs, rtol=0, atol=allowed, equal_nan=True)


def measure(name, cache):
    """The seconds of a call and of a first call, each for JAX and Ferrule; and if they agree."""
    os.environ["FERRULE_CACHE_DIR"] = cache
    from ferrule.bridges import accelerate

    warnings.filterwarnings("error", "accelerate left")
    function, arguments = JOBS[name]()
    sides, firsts, results = [jax.jit(function), accelerate(function)], [], []
    for side in sides:
        jax.clear_caches()
        seconds, result = timed(side, arguments)
        firsts.append(seconds)
        results.append(jax.tree.leaves(result))
    calls = [[], []]
    for side, seen in [*zip(sides, calls, strict=True)] * ROUNDS:
        end = time.perf_counter() + SECONDS_A_ROUND
        while time.perf_counter() < end:
            seen.append(timed(side, arguments)[0])
    return list(map(statistics.median, calls)), firsts, all(map(agree, results[1], results[0]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="JOB", help=", ".join(JOBS))
    ratios, wrong, fresh = [], [], multiprocessing.get_context("spawn")
    print(f"{'':20}{'jax.jit, ms':>12}{'ours, ms':>12}{'run':>8}{'first call':>12}")
    for name in parser.parse_args().names or JOBS:
        worker = concurrent.futures.ProcessPoolExecutor(1, fresh)
        with tempfile.TemporaryDirectory() as cache, worker:
            (theirs, ours), firsts, is_right = worker.submit(measure, name, cache).result()
        ratios.append((theirs / ours, firsts[0] / firsts[1]))
        wrong += [name] * (not is_right)
        figures = f"{1e3 * theirs:12.3f}{1e3 * ours:12.3f}{ratios[-1][0]:8.2f}{ratios[-1][1]:12.2f}"
        print(f"{name:20}{figures}", flush=True)
    run, first = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"{'geometric mean':44}{run:8.2f}{first:12.2f}\nresults differ: {wrong or 'none'}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
