"""The cost of one call to a kernel inside a compiled loop, beside `jax.pure_callback`.

    python benchmarks/kernel_calls.py

Each kernel adds 1 to four numbers. A ratio says how many times cheaper Ferrule's call is.
Exits 1 if a result is wrong.
"""

import importlib.util
import statistics
import sys
import time

import numpy as np

import ferrule

SOURCE = """
#include <stdint.h>
int add_one(const double *x, double *y, int64_t n) {
    for (int64_t i = 0; i < n; i++) y[i] = x[i] + 1;
    return 0;
}
"""


def add_one(x):
    return x + 1


def seconds_per_call(system, kernel, steps):
    loop = system.jit(lambda x: system.lax.fori_loop(0, steps, lambda i, c: kernel(c), x))
    start = system.numpy.arange(4.0)
    if not np.array_equal(loop(start), np.arange(4.0) + steps):
        sys.exit(f"{system.__name__} gave a wrong result")
    times = []
    for _ in range(7):
        began = time.perf_counter()
        loop(start).block_until_ready()
        times.append(time.perf_counter() - began)
    return statistics.median(times) / steps


def callback(system):
    return lambda x: system.pure_callback(add_one, system.ShapeDtypeStruct(x.shape, x.dtype), x)


def jax_seconds():
    import jax

    jax.config.update("jax_enable_x64", True)
    # JAX hands a callback its own arrays; converting them first is its cheapest way to NumPy.
    like = jax.ShapeDtypeStruct((4,), np.float64)
    return seconds_per_call(
        jax, lambda x: jax.pure_callback(lambda x: add_one(np.asarray(x)), like, x), 1000
    )


def main():
    kernels = {
        "Python kernel": (ferrule.primitive("(n)->(n)")(add_one), 20_000),
        "ferrule.pure_callback": (callback(ferrule), 20_000),
        "C kernel": (ferrule.foreign.c(SOURCE, "add_one", "(n)->(n)"), 1_000_000),
    }
    if importlib.util.find_spec("numba"):
        import numba

        kernels["Numba kernel"] = ferrule.primitive("(n)->(n)")(numba.njit(add_one)), 1_000_000
    else:
        print("Numba is not installed, so its row is left out.")
    peer = jax_seconds()
    print(f"{'':24}{'µs a call':>12}{'ratio':>10}")
    print(f"{'jax.pure_callback':24}{peer * 1e6:12.3f}{1:10.1f}")
    for name, (kernel, steps) in kernels.items():
        seconds = seconds_per_call(ferrule, kernel, steps)
        print(f"{name:24}{seconds * 1e6:12.3f}{peer / seconds:10.1f}")


if __name__ == "__main__":
    main()
