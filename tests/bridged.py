"""Ferrule functions that the tests of every bridge take across, with answers from NumPy."""

import numpy as np

import ferrule
import ferrule.numpy as xp
from ferrule import lax

SOURCE = """
#include <stdint.h>
int cube(const double *x, double *y, int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        if (x[i] > 1000) return 7;
        y[i] = x[i] * x[i] * x[i];
    }
    return 0;
}
int scale(const double *x, const double *t, double *y, int64_t n) {
    for (int64_t i = 0; i < n; i++) y[i] = 3 * x[i] * x[i] * t[i];
    return 0;
}
"""
X = np.array([0.3, -0.5, 0.8])
ROWS = np.random.default_rng(0).uniform(-0.6, 0.6, size=(4, 3))


def c_cube(*opaque_rules):
    """With no rule named, one that can be differentiated again; else those, as C kernels."""
    cube = ferrule.foreign.c(SOURCE, "cube", "(n)->(n)")
    scale = ferrule.foreign.c(SOURCE, "scale", "(n),(n)->(n)")
    if not opaque_rules:
        cube.def_jvp(lambda xs, ts: (cube(*xs), 3 * xs[0] ** 2 * ts[0]))
    if "jvp" in opaque_rules:
        cube.def_jvp(lambda xs, ts: (cube(*xs), scale(*xs, *ts)))
    if "vjp" in opaque_rules:
        cube.def_vjp(lambda x: (cube(x), lambda g: (scale(x, g),)))
    return cube


def python_cube(calls):
    """Its impl and its rule need NumPy's values. Each forward pass is noted in `calls`."""

    @ferrule.primitive("(n)->(n)")
    def cube(x):
        calls.append("forward")
        return x**3

    @cube.def_vjp
    def rule(x):
        derivative = 3 * np.asarray(x) ** 2
        return cube(x), lambda g: (derivative * np.asarray(g),)

    return cube


def recurrence(cube):
    def run(state, rows):
        def step(state, row):
            state = xp.sin(cube(state) + row)
            return state, xp.sum(state * row)

        return lax.scan(step, state, rows)

    return run


def numpy_recurrence(state, rows):
    sums = []
    for row in rows:
        state = np.sin(state**3 + row)
        sums.append(state @ row)
    return state, np.array(sums)


@ferrule.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (xp.clip(g, -1, 1),))


def mixed(tree, index, flag, *, scale):
    picked = tree["values"][index] * scale
    return {"picked": xp.where(flag, picked, -picked), "rest": (index + 1, ~flag, tree["pair"][1])}


def take(x, index):
    return x[index]


def noisy(log):
    """x * x * k, where an effect counts k up from 2, and another notes that it ran."""

    def draw():
        log.append("draw")
        return np.float64(1 + log.count("draw"))

    def f(x):
        ferrule.debug.callback(lambda: log.append("note"))
        return x * x * ferrule.io_callback(draw, ferrule.ShapeDtypeStruct((), np.float64))

    return f


# Ways for a function of `x` to use a tensor `c` that it closes over.
CLOSURES = {
    "on the right": lambda x, c: x * c,
    "on the left": lambda x, c: c * x,
    "in a function": lambda x, c: xp.multiply(x, c),
    "in a list": lambda x, c: x * xp.array([c, c])[1],
    "in the framework's arithmetic": lambda x, c: x * (2 * c - c),
    "in a loop": lambda x, c: x * lax.scan(lambda _, row: (None, row), None, c)[1],
}

DTYPES = "bool int8 uint8 int32 int64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
