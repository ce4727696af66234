"""Fixed costs beside JAX's, and how Ferrule's costs grow. Above 1, Ferrule is ahead."""

import os
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np


def best(action, number, repeat=7):
    action()
    return min(timeit.repeat(action, number=number, repeat=repeat)) / number


def call_times(*systems):
    """In short turns, so that a slow spell of the machine falls on all alike."""

    def timer(ad):
        function, x = ad.jit(lambda a, b, c: a * b + c), ad.numpy.asarray(np.ones(3))
        return timeit.Timer(lambda: function(x, x, x))

    timers = list(map(timer, systems))
    return np.min([[each.timeit(1000) / 1000 for each in timers] for _ in range(100)], axis=0)


def eager_gradient_time(ad):
    def sixty_operations(x):
        for _ in range(20):
            x = ad.numpy.sin(x) * x + 1.0
        return x.sum()

    gradient, x = ad.grad(sixty_operations), ad.numpy.asarray(np.ones(3))
    return best(lambda: gradient(x).block_until_ready(), 5)


def import_time(modules, bytecode_folder):
    code = f"from time import perf_counter as t; start = t(); import {modules}; print(t() - start)"
    environment = os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": bytecode_folder,
    }
    runs = (
        subprocess.check_output([sys.executable, "-c", code], env=environment) for _ in range(8)
    )
    return min(map(float, runs))


def compile_time(ad, equations):
    def chain(x, y):
        for step in range(equations // 5):
            x = ad.numpy.sin(x) * y + (x.sum() if step % 2 else x * (step + 0.5))
        return x

    start = time.perf_counter()
    ad.jit(chain)(np.ones(100), np.ones(100))
    return time.perf_counter() - start


def row_filling_time(ad, rows):
    def total(x):
        def step(i, filled):
            return filled.at[i].set(ad.numpy.tanh(filled[i - 1]) + x[i])

        return ad.lax.fori_loop(1, rows, step, ad.numpy.zeros_like(x)).sum()

    gradient, x = ad.jit(ad.grad(total)), ad.numpy.asarray(np.ones((rows, 32)))
    return best(lambda: gradient(x).block_until_ready(), 1, repeat=5)


def main(folder):
    os.environ.update(JAX_ENABLE_X64="1", FERRULE_CACHE_DIR=folder)
    import jax

    import ferrule

    def report(label, theirs, ours):
        times = f"jax {theirs * 1e6:9.1f} us | ferrule {ours * 1e6:9.1f} us"
        print(f"{label:44} {times} | {theirs / ours:.2f}x")

    def beside_jax(label, measure):
        report(label, measure(jax), measure(ferrule))

    report("a compiled call on three small arrays", *call_times(jax, ferrule))
    beside_jax("eager grad of sixty small operations", eager_gradient_time)
    beside_jax("import", lambda ad: import_time(ad.__name__, folder))
    beside_jax(
        "import, with the NumPy namespace", lambda ad: import_time(f"{ad.__name__}.numpy", folder)
    )
    for label, measure, size, systems in [
        ("compiling 10,000 equations, over 1,000", compile_time, 1000, [ferrule]),
        ("gradient of filling 3,000 rows, over 300", row_filling_time, 300, [jax, ferrule]),
    ]:
        growth = (
            f"{ad.__name__} {measure(ad, 10 * size) / measure(ad, size):.1f} times"
            for ad in systems
        )
        print(f"{label:44}", " | ".join(growth))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
