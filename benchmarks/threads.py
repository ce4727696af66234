"""Time on one thread over time on every core, for programs from too small to share to large.

    python benchmarks/threads.py [PROGRAM ...]

Two processes take turns, and each figure is the ratio of their median times. Both call from the
same core, since a virtual machine's cores may differ in speed. It needs Linux.
"""

import functools
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

SIDES = 32, 48, 64, 96, 128, 192, 256, 512, 1024
TURNS, SECONDS_A_TURN = 5, 0.01


def diffusion(xp, u):
    fx, fy = xp.roll(u, -1, 0) - u, xp.roll(u, -1, 1) - u
    return (fx - xp.roll(fx, 1, 0)) + (fy - xp.roll(fy, 1, 1))


def conjugate_gradient(xp, lax, b):
    def step(_, state):
        x, r, p, size = state
        image = 0.001 * p - diffusion(xp, p)
        length = size / xp.sum(p * image)
        r = r - length * image
        smaller = xp.sum(r * r)
        return x + length * p, r, r + smaller / size * p, smaller

    return lax.fori_loop(0, 20, step, (0 * b, b, b, xp.sum(b * b)))[0]


def heat(xp, lax, u):
    return lax.fori_loop(0, 20, lambda _, u: u + 0.1 * diffusion(xp, u), u)


def sweeps(xp, lax, u):
    """Work along rows, then along columns, so that data has to cross between cores."""

    def step(_, u):
        u = u / xp.sqrt(xp.sum(u * u, axis=1, keepdims=True))
        return u - 0.5 * xp.mean(u, axis=0)

    return lax.fori_loop(0, 20, step, u)


def power_iteration(xp, lax, a):
    return lax.fori_loop(0, 20, lambda _, x: a @ x / xp.linalg.norm(x), a[0])


def scale(xp, lax, x):
    return 2 * x + 1


def softmax(xp, lax, x):
    weights = xp.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def scatter(xp, lax, x):
    return xp.zeros(len(x)).at[(abs(x) * 1e6).astype(int) % len(x)].add(x)


def running_sum(xp, lax, x):
    return xp.cumsum(x.ravel())


PROGRAMS = {
    program.__name__: program
    for program in (
        *(conjugate_gradient, heat, sweeps, power_iteration),
        *(scale, softmax, scatter, running_sum),
    )
}


@functools.cache
def prepared(name, side):
    import ferrule
    import ferrule.numpy as xp

    compiled = ferrule.jit(functools.partial(PROGRAMS[name], xp, ferrule.lax))
    call = functools.partial(
        compiled, xp.asarray(np.random.default_rng(0).normal(size=(side,) * 2))
    )
    call()
    return call


def seconds(name, side):
    call, times, cores = prepared(name, side), [], os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # of this thread alone
    while len(times) < 3 or sum(times) < SECONDS_A_TURN:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    os.sched_setaffinity(0, cores)
    return statistics.median(times)


def process(**settings):
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=configure, initargs=(settings,))


def configure(settings):
    os.environ.update(settings)


def main():
    print(f"{'side':20}" + "".join(f"{side:7}" for side in SIDES))
    with process(FERRULE_NUM_THREADS="1") as one, process() as every:
        for name in sys.argv[1:] or PROGRAMS:
            print(f"{name:20}", end="")
            for side in SIDES:
                turns = [
                    [each.submit(seconds, name, side).result() for each in (one, every)]
                    for _ in range(TURNS)
                ]
                alone, shared = np.median(turns, axis=0)
                print(f"{alone / shared:7.2f}", end="", flush=True)
            print()


if __name__ == "__main__":
    main()
