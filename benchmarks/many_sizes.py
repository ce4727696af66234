"""Fifty sizes of one gradient: Ferrule compiles once under shapes=, and JAX once for each size.

    python benchmarks/many_sizes.py [--rounds N] [--systems jax ferrule]

Prints the time for all fifty calls, tracing and compiling included, with no disk cache. Each
system runs in a process of its own. Exits 1 where results differ.
"""

import argparse
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SIZES = range(100, 5100, 100)


def chain_energy(xp, points):
    """Stretching and bending of a chain of points in space, held near its own centre."""
    links = points[1:] - points[:-1]
    lengths = xp.sqrt(xp.sum(links**2, axis=1))
    cosines = xp.sum(links[1:] * links[:-1], axis=1) / (lengths[1:] * lengths[:-1])
    offsets = points - xp.mean(points, axis=0)
    return xp.sum((lengths - 1) ** 2) + xp.sum(1 - cosines) + xp.mean(xp.tanh(offsets) ** 2)


def measure(system):
    ad, xp = (importlib.import_module(system + part) for part in ("", ".numpy"))
    options = {"shapes": ("n, 3",)} if system == "ferrule" else {}
    gradient = ad.jit(ad.grad(lambda points: chain_energy(xp, points)), **options)
    inputs = [np.random.default_rng(size).normal(size=(size, 3)) for size in SIZES]
    np.asarray(ad.jit(lambda x: x + 1)(np.ones(3)))  # start the back end outside the clock
    start = time.perf_counter()
    results = [np.asarray(gradient(points)) for points in inputs]
    return time.perf_counter() - start, results


def measure_apart(system):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        env = {**os.environ, "JAX_ENABLE_X64": "1", "FERRULE_CACHE_DIR": folder}
        command = [sys.executable, __file__, "--worker", out, "--systems", system]
        subprocess.run(command, env=env, check=True)
        return pickle.loads(out.read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--systems", nargs="+", default=["jax", "ferrule"])
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        options.worker.write_bytes(pickle.dumps(measure(options.systems[0])))
        return 0

    rounds = [{s: measure_apart(s) for s in options.systems} for _ in range(options.rounds)]
    best = {system: min(each[system][0] for each in rounds) for system in options.systems}
    for system, seconds in best.items():
        print(f"{system:8} {len(SIZES)} sizes in {seconds * 1e3:6.0f} ms")
    if not {"jax", "ferrule"} <= best.keys():
        return 0
    print(f"Ferrule is {best['jax'] / best['ferrule']:.1f} times as fast")
    pairs = zip(rounds[0]["ferrule"][1], rounds[0]["jax"][1], strict=True)
    if not all(a.shape == b.shape and np.allclose(a, b, 1e-8, 1e-10) for a, b in pairs):
        print("results differ")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
