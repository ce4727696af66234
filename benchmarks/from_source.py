"""Routines read by `derivatives="source"`, beside the same routines as compiled at `-O3`.

    python benchmarks/from_source.py [NAME ...]

The routines are those of the tests. A scalar routine runs on a batch, and the compiled one is then
called from a native loop. All runs on one thread. Exits 1 if a result is wrong.
"""

import os
import statistics
import sys
import time
from pathlib import Path

os.environ["FERRULE_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np
from foreign.routines import ROUTINES

import ferrule

BATCH = 20_000
SIZES = {
    "lennard_jones": 300,
    "cholesky": 100,
    "heat_stencil": 300,
    "gauss": 100,
    "smoothed": 10_000,
}
SIZE = 100_000


def seconds(functions, operands):
    """The least time of each, taken in turn."""
    best = [float("inf")] * len(functions)
    for _ in range(7):
        for n, f in enumerate(functions):
            began = time.perf_counter()
            f(*operands)
            best[n] = min(best[n], time.perf_counter() - began)
    return best


def compare(name):
    """The times of the program, and of its value and gradient, over that of the routine."""
    routine = ROUTINES[name]
    is_scalar = "n" not in routine.signature or name == "interpolate"
    operands = list(routine.sample(100 if is_scalar else SIZES.get(name, SIZE)))
    floating = [n for n, x in enumerate(operands) if x.dtype.kind == "f"]
    if is_scalar:
        scale = np.random.default_rng(1).uniform(0.8, 1.2, BATCH)
        operands = [np.multiply.outer(scale, x) for x in operands]
    kernels = routine.define(name), routine.define(name, derivatives="source")
    compiled, program = (lambda *xs, f=f: f(*xs, **routine.params) for f in kernels)

    def value_and_gradient(*xs):
        def of_floats(*floats):
            given = dict(zip(floating, floats, strict=True))
            return program(*(given.get(n, x) for n, x in enumerate(xs)))

        value, pull_back = ferrule.vjp(of_floats, *(xs[n] for n in floating))
        return value, pull_back(value)

    functions = list(map(ferrule.jit, (compiled, program, value_and_gradient)))
    expected, found, (value, _) = (f(*operands) for f in functions)
    for result in (found, value):
        if not all(map(np.allclose, *map(ferrule.tree.leaves, (result, expected)))):
            sys.exit(f"{name} gave a wrong result")
    base, *others = seconds(functions, operands)
    return is_scalar, base, [x / base for x in others]


def main():
    print(f"{'routine':18}{'at -O3':>12}{'value':>9}{'with gradient':>15}")
    rows = []
    for name in sys.argv[1:] or ROUTINES:
        is_scalar, base, (value, both) = compare(name)
        rows.append((is_scalar, value, both))
        print(f"{name:18}{base * 1e3:9.2f} ms{value:8.2f}x{both:14.2f}x", flush=True)
    mean = statistics.geometric_mean
    print(f"value and gradient take {mean(both for *_, both in rows):.1f} times the routine")
    if batches := [1 / value for is_scalar, value, _ in rows if is_scalar]:
        print(
            f"a batch of a scalar routine runs {mean(batches):.1f} times as fast as a loop over it"
        )


if __name__ == "__main__":
    main()
