"""The twelve workloads in a library exported for this processor, beside `jit`.

    python benchmarks/exported.py [--processor NAME] [WORKLOAD ...]

The two take turns in one process, and the library is called through ctypes. Exits 1 if they differ.
"""

import argparse
import ctypes
import statistics
import sys
import tempfile
import time

import numpy as np
from workloads import WORKLOADS

import ferrule
import ferrule.numpy as xp

TURNS, SECONDS_A_TURN = 7, 0.03


def seconds(f):
    """The median of one turn."""
    times = []
    while sum(times) < SECONDS_A_TURN or len(times) < 3:
        began = time.perf_counter()
        f()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def compare(name, processor, folder):
    """The time of `jit`, and the median of its ratio to the library's."""
    function, arguments = WORKLOADS[name](ferrule, xp, ferrule.lax)
    jitted = ferrule.jit(function)
    functions = {"run": jitted.lower(*arguments)}
    loaded = ctypes.CDLL(ferrule.export.library(folder, name, functions, processor=processor))
    expected = list(map(np.asarray, ferrule.tree.leaves(jitted(*arguments))))
    given = [np.asarray(x, order="C") for x in ferrule.tree.leaves(arguments)]
    results = [np.empty(x.shape, x.dtype) for x in expected]
    run, pointers = loaded[f"{name}_run"], [ctypes.c_void_p(x.ctypes.data) for x in given + results]
    status = run(*pointers)
    for x, y in zip(results, expected, strict=True):
        if status or not np.allclose(x, y, rtol=1e-4, atol=1e-5 * abs(y).max()):
            sys.exit(f"{name} gave a wrong result")
    turns = [
        (seconds(lambda: jitted(*arguments)), seconds(lambda: run(*pointers))) for _ in range(TURNS)
    ]
    return statistics.median(a for a, _ in turns), statistics.median(a / b for a, b in turns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processor", default="native")
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    options, ratios = parser.parse_args(), []
    print(f"{'workload':20}{'jit':>12}{'library':>9}")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.names:
            base, ratio = compare(name, options.processor, folder)
            ratios.append(ratio)
            print(f"{name:20}{base * 1e3:9.2f} ms{ratio:8.2f}x", flush=True)
    print(f"the library runs at {statistics.geometric_mean(ratios):.2f} of jit's speed")


if __name__ == "__main__":
    main()
