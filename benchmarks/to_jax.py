"""Ferrule's code called from inside `jax.jit`, beside the same code called by Ferrule.

    python benchmarks/to_jax.py [WORKLOAD ...]

"kept" is the share of its native speed that a workload keeps through `to_jax`. The last column is
the workload written in JAX. Exits 1 if a result is wrong.
"""

import argparse
import statistics
import sys
import time

import jax
import numpy as np
import workloads

import ferrule
from ferrule.bridges import to_jax

ROUNDS, SECONDS_A_ROUND = 9, 0.1


def seconds_per_call(call):
    times, end = [], time.perf_counter() + SECONDS_A_ROUND
    while len(times) < 3 or time.perf_counter() < end:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def caller(system, function, arguments):
    compiled = system.jit(function)
    arguments = system.tree.map(system.numpy.asarray, arguments)
    return lambda: system.block_until_ready(compiled(*arguments))


def measure(name):
    workload = getattr(workloads, name)
    ours, arguments = workload(ferrule, ferrule.numpy, ferrule.lax)
    theirs, _ = workload(jax, jax.numpy, jax.lax)
    pairs = (ferrule, ours), (jax, to_jax(ours)), (jax, theirs)
    calls = [caller(system, function, arguments) for system, function in pairs]
    _, found, expected = (jax.tree.leaves(call()) for call in calls)
    if not all(np.allclose(a, b, 1e-4, 1e-6) for a, b in zip(found, expected, strict=True)):
        sys.exit(f"{name} gave a wrong result")
    rounds = [[seconds_per_call(call) for call in calls] for _ in range(ROUNDS)]
    return np.median(rounds, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["pair_forces", "superbee_advection"])
    names = parser.parse_args().workloads
    jax.config.update("jax_enable_x64", True)
    print(f"{'':24}{'native ms':>12}{'to_jax ms':>12}{'kept':>8}{'JAX ms':>12}")
    for name in names:
        native, bridged, peer = measure(name) * 1e3
        print(f"{name:24}{native:12.3f}{bridged:12.3f}{native / bridged:8.2f}{peer:12.3f}")


if __name__ == "__main__":
    main()
