"""Run the workloads on Ferrule and JAX side by side, each in a process of its own.

    python benchmarks/compare.py [--rounds N] [--systems jax ferrule] [--backend cpu|xla]
                                 [--json FILE] [WORKLOAD ...]

Prints the steady run time, the first call (tracing and compiling, with no disk cache)
and peak memory. A ratio above 1 means that Ferrule is ahead. Exits 1 where results differ.
"""

import argparse
import functools
import importlib
import json
import os
import pickle
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np


def leaves(tree):
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [np.asarray(tree)]


def convert(tree, xp):
    if isinstance(tree, (tuple, list)):
        return type(tree)(convert(branch, xp) for branch in tree)
    return xp.asarray(tree)


def peak_megabytes():
    # On Linux, ru_maxrss starts at the peak of the process that launched this one.
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(system, build, backend):
    ad, xp, lax = (importlib.import_module(system + part) for part in ("", ".numpy", ".lax"))
    function, arguments = build(ad, xp, lax)
    jit = functools.partial(ad.jit, backend=backend) if system == "ferrule" else ad.jit
    function, arguments = jit(function), convert(arguments, xp)
    leaves(jit(lambda x: x + 1)(xp.ones(3)))  # start the back end outside the clock

    def timed():
        start = time.perf_counter()
        result = leaves(function(*arguments))
        return time.perf_counter() - start, result

    first, result = timed()
    result = [leaf.copy() for leaf in result]
    runs, deadline = [], time.perf_counter() + 0.5
    while len(runs) < 5 or time.perf_counter() < deadline:
        runs.append(timed()[0])
    run = statistics.median(runs)
    return {
        "run": run,
        "compile": max(first - run, 1e-6),
        "memory": peak_megabytes(),
        "result": result,
    }


def measure_apart(system, name, source, backend):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out")
        env = {**os.environ, "JAX_ENABLE_X64": "1", "FERRULE_CACHE_DIR": folder}
        command = [
            sys.executable,
            __file__,
            "--source",
            source,
            "--backend",
            backend,
            "--worker",
            out,
            "--systems",
            system,
        ]
        subprocess.run([*command, "--", name], env=env, check=True)
        return pickle.loads(out.read_bytes())


def agree(ours, theirs):
    def close(a, b):
        tolerance = 2e-3 if b.dtype == np.float32 else 1e-6
        same_type = (a.shape, a.dtype) == (b.shape, b.dtype)
        return same_type and np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)

    return len(ours) == len(theirs) and all(map(close, ours, theirs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--systems", nargs="+", default=["jax", "ferrule"])
    parser.add_argument("--backend", choices=["cpu", "xla"], default="cpu", help="Ferrule's")
    parser.add_argument("--source", default=str(Path(__file__).with_name("workloads.py")))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    workloads = runpy.run_path(options.source)["WORKLOADS"]
    if options.worker:
        figures = measure(options.systems[0], workloads[options.names[0]], options.backend)
        options.worker.write_bytes(pickle.dumps(figures))
        return 0

    print(", ".join(f"{system} {version(system)}" for system in options.systems))
    print(f'Ferrule runs with backend="{options.backend}"')
    kinds, ratios, wrong = ("run", "compile", "memory"), {}, []
    for name in options.names or workloads:
        rounds = [
            {
                system: measure_apart(system, name, options.source, options.backend)
                for system in options.systems
            }
            for _ in range(options.rounds)
        ]
        best = {s: {k: min(r[s][k] for r in rounds) for k in kinds} for s in options.systems}
        line = f"{name:22}" + "".join(
            f" | {s} {b['run'] * 1e3:8.2f} ms, compile {b['compile'] * 1e3:5.0f} ms,"
            f" {b['memory']:4.0f} MB"
            for s, b in best.items()
        )
        if {"jax", "ferrule"} <= best.keys():
            ratios[name] = {k: best["jax"][k] / best["ferrule"][k] for k in kinds}
            line += " | " + " ".join(f"{k} {v:.2f}x" for k, v in ratios[name].items())
            if not agree(rounds[0]["ferrule"]["result"], rounds[0]["jax"]["result"]):
                wrong.append(name)
        print(line, flush=True)
    if ratios:
        means = {k: statistics.geometric_mean(r[k] for r in ratios.values()) for k in kinds}
        print("geometric mean:", ", ".join(f"{k} {v:.2f}x" for k, v in means.items()))
    if options.json:
        options.json.write_text(json.dumps({"ratios": ratios, "wrong": wrong}))
    if wrong:
        print("results differ:", *wrong)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
