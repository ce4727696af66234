"""Products of many shapes, beside NumPy's BLAS and XLA: python benchmarks/products.py [NAME ...]

Each system has the best of several short rounds, taken in turn. A ratio above 1 means that Ferrule
is ahead of the faster peer.
"""

import sys
import time

import jax
import numpy as np

import ferrule
import ferrule.numpy

jax.config.update("jax_enable_x64", True)


def matmul(xp, a, b):
    return a @ b


def einsum(subscripts):
    return lambda xp, *operands: xp.einsum(subscripts, *operands, optimize=True)


CASES = {
    **{
        f"{dtype}_{side}": (matmul, dtype, (side, side), (side, side))
        for dtype in ("float64", "float32")
        for side in (16, 32, 64, 128, 256, 500, 1024, 2048)
    },
    "left_transposed": (lambda xp, a, b: a.T @ b, "float64", (512, 512), (512, 512)),
    "right_transposed": (lambda xp, a, b: a @ b.T, "float64", (512, 512), (512, 512)),
    "symmetric": (lambda xp, a: a.T @ a, "float64", (600, 500)),
    "few_rows": (matmul, "float32", (8, 15_000), (15_000, 2000)),
    "three_rows": (matmul, "float64", (3, 2000), (2000, 2000)),
    "few_columns": (matmul, "float64", (2000, 2000), (2000, 8)),
    "three_columns": (matmul, "float64", (2000, 2000), (2000, 3)),
    "tall": (matmul, "float64", (100_000, 20), (20, 10)),
    "short_sum": (matmul, "float64", (1000, 8), (8, 1000)),
    "long_sum": (lambda xp, a, b: a.T @ b, "float64", (100_000, 20), (100_000, 30)),
    "batch_of_6": (matmul, "float64", (10_000, 6, 6), (10_000, 6, 6)),
    "batch_of_10": (matmul, "float64", (4000, 10, 10), (4000, 10, 10)),
    "batch_of_16": (matmul, "float64", (1000, 16, 16), (1000, 16, 16)),
    "batch_of_100": (matmul, "float32", (50, 100, 100), (50, 100, 100)),
    "elements": (einsum("eqi,eqj->eij"), "float64", (5000, 27, 8), (5000, 27, 8)),
    "tensors": (einsum("eijkl,ekl->eij"), "float64", (10_000, 3, 3, 3, 3), (10_000, 3, 3)),
    "middle_axis": (einsum("aj,eijk->eiak"), "float64", (8, 8), (1000, 8, 8, 8)),
    "last_axis": (einsum("ak,eijk->eija"), "float64", (6, 6), (2000, 6, 6, 6)),
    "four_indices": (einsum("abij,ijcd->acbd"), "float64", (20, 20, 12, 12), (12, 12, 20, 20)),
    "complex": (matmul, "complex128", (400, 400), (400, 400)),
    "int32": (matmul, "int32", (300, 300), (300, 300)),
    "int64": (matmul, "int64", (300, 300), (300, 300)),
    "vector_right": (matmul, "float64", (3000, 3000), (3000,)),
    "vector_left": (matmul, "float64", (3000,), (3000, 3000)),
    "both_vectors": (lambda xp, a, x: a @ x + x @ a, "float64", (3000, 3000), (3000,)),
}


def best_time(call):
    times, deadline = [], time.perf_counter() + 0.2
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        np.asarray(call())
        times.append(time.perf_counter() - start)
    return min(times)


def compare(formula, dtype, *shapes):
    arrays = [(10 * np.random.default_rng(0).random(shape)).astype(dtype) for shape in shapes]
    calls = {}
    for system, xp in ((ferrule, ferrule.numpy), (jax, jax.numpy)):
        compiled = system.jit(lambda *x, xp=xp: formula(xp, *x))
        own = list(map(xp.asarray, arrays))
        calls[system.__name__] = lambda compiled=compiled, own=own: compiled(*own)
    np.testing.assert_allclose(calls["ferrule"](), calls["jax"](), rtol=1e-3)
    calls["numpy"] = lambda: formula(np, *arrays)
    rounds = []
    for _ in range(2):
        rounds.append({name: best_time(call) for name, call in calls.items()})
        time.sleep(0.12)  # OpenBLAS's threads spin for a while, and would slow the next system
    return {name: min(each[name] for each in rounds) for name in calls}


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        times = compare(*CASES[name])
        ratio = min(times["jax"], times["numpy"]) / times["ferrule"]
        figures = "".join(f"  {system} {t * 1e3:9.4f} ms" for system, t in times.items())
        print(f"{name:18}{figures}  ratio {ratio:.2f}", flush=True)
