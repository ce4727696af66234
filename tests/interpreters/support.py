"""What the tests of interpreters share: ways to nest a function, and an exact comparison."""

import numpy as np

import ferrule
import ferrule.numpy as fnp
from ferrule import lax

X = np.array([0.3, -0.7, 1.1])


def _scanned(f):
    return lambda x: lax.scan(lambda c, weight: (c + weight * f(c), None), x, X[:2])[0]


def _looped(f):
    return lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, x))[1]


def _with_own_jvp(f):
    def nested(x):
        g = ferrule.custom_jvp(f)
        g.defjvp(lambda xs, ts: (g(*xs), 3 * ts[0]))
        return g(x)

    return nested


def _with_own_vjp(f):
    def nested(x):
        g = ferrule.custom_vjp(f)
        g.defvjp(lambda x: (g(x), x), lambda x, t: (fnp.clip(t * x, -0.1, 0.1),))
        return g(x)

    return nested


# Each maps a function from float64[3] to float64[3] to another one.
CONTEXTS = {
    "jit": ferrule.jit,
    "grad": lambda f: ferrule.grad(lambda x: fnp.sum(f(x) ** 2)),
    "jvp": lambda f: lambda x: ferrule.jvp(f, (x,), (X,))[1],
    "vmap": lambda f: lambda x: ferrule.vmap(f)(fnp.stack([x, -2 * x])).sum(0),
    "scan": _scanned,
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, f, lambda x: 2 * f(-x), x),
    "while": _looped,
    "checkpoint": ferrule.checkpoint,
    "custom_jvp": _with_own_jvp,
    "custom_vjp": _with_own_vjp,
}


def assert_close(found, expected):
    found, structure = ferrule.tree.flatten(found)
    expected, expected_structure = ferrule.tree.flatten(expected)
    assert structure == expected_structure
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), 1e-12, 1e-14, strict=True)
