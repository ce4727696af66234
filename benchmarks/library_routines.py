"""Ferrule's own factorisations, Fourier transforms and sort, beside NumPy's and SciPy's.

    python benchmarks/library_routines.py

Each time is the median of nine calls. Ferrule's calls are compiled and use every core; so do
SciPy's transforms, while NumPy has one thread. Exits 1 if results differ.
"""

import functools
import statistics
import sys
import time

import numpy as np
import scipy.fft

import ferrule
import ferrule.numpy as xp


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def definite(count, side):
    a = normal(count, side, side)
    return a @ a.mT + np.eye(side)


def cases():
    """The name, the operand, our function and the peer's, and what of a result is compared."""
    for count, side in (20_000, 3), (5000, 8), (1000, 16):
        for name in "cholesky", "inv", "qr", "eigh", "svd":
            compared = {"eigh": 0, "svd": 1, "qr": 1}.get(name, ...)
            functions = getattr(xp.linalg, name), getattr(np.linalg, name)
            yield f"{name}, {count} of side {side}", definite(count, side), *functions, compared
    for name, shape in [
        *(
            ("fft", shape)
            for shape in [(16384, 8), (2048, 64), (128, 1000), (1, 2**17), (16, 8191)]
        ),
        ("rfft", (256, 1024)),
        ("fft2", (512, 512)),
    ]:
        x = normal(*shape) if name == "rfft" else normal(*shape, 2) @ [1, 1j]
        peer = functools.partial(getattr(scipy.fft, name), workers=-1)
        yield f"{name}, {shape}", x, getattr(xp.fft, name), peer, ...
    for shape in (1, 200_000), (10_000, 20):
        yield f"sort, {shape}", normal(*shape), xp.sort, np.sort, ...
        yield f"argsort, {shape}", normal(*shape), xp.argsort, np.argsort, ...
        stable = functools.partial(np.argsort, stable=True)
        yield f"stable argsort, {shape}", normal(*shape), xp.argsort, stable, ...


def timed(function, x):
    result, times = function(x), []
    time.sleep(0.15)  # until the other system's threads stop spinning
    for _ in range(9):
        began = time.perf_counter()
        function(x)
        times.append(time.perf_counter() - began)
    return statistics.median(times), result


def main():
    print(f"{'':32}{'peer, ms':>10}{'ours, ms':>10}{'ratio':>8}")
    for name, x, ours, theirs, compared in cases():
        peer, expected = timed(theirs, x)
        seconds, found = timed(ferrule.jit(ours), xp.asarray(x))
        if not np.allclose(found[compared], expected[compared]):
            sys.exit(f"{name} gave another result")
        print(f"{name:32}{peer * 1e3:10.2f}{seconds * 1e3:10.2f}{peer / seconds:8.2f}")


if __name__ == "__main__":
    main()
