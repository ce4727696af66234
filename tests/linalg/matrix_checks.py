"""Sample matrices, and the checks that every function of linear algebra must pass."""

import numpy as np

import ferrule
from ferrule import tree


def normal(*shape, dtype=float, seed=0):
    parts = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def adjoint(a):
    return a.conj().mT


def positive(a):
    return a @ adjoint(a) + np.eye(a.shape[-2], dtype=a.dtype)


def assert_close(got, expected, tolerance=None, dtypes=True, label=""):
    got, expected = tree.leaves(got), tree.leaves(expected)
    assert len(got) == len(expected), label
    for x, y in zip(map(np.asarray, got), map(np.asarray, expected), strict=True):
        assert x.shape == y.shape, label
        assert not dtypes or x.dtype == y.dtype, label
        allowed = tolerance or (2e-3 if x.dtype.char in "fF" else 1e-9)
        scale = np.abs(y[np.isfinite(y)]).max(initial=1)
        np.testing.assert_allclose(x, y, rtol=0, atol=allowed * scale, err_msg=label)


def _pairing(cotangents, tangents):
    pairs = zip(tree.leaves(cotangents), tree.leaves(tangents), strict=True)
    return sum(np.sum(np.asarray(g) * np.asarray(t)).real for g, t in pairs)


def assert_derivatives(function, x, order=2, seed=1, step=1e-6):
    """Forward mode against differences, reverse against forward; then the same of both modes."""
    direction = normal(*x.shape, dtype=x.dtype, seed=seed)
    out, tangent = ferrule.jvp(function, (x,), (direction,))
    after, before = function(x + step * direction), function(x - step * direction)
    assert all(np.isfinite(leaf).all() for leaf in tree.leaves(tangent))
    assert_close(tangent, tree.map(lambda a, b: (a - b) / (2 * step), after, before), 2e-6)
    cotangent = tree.map(lambda y: normal(*y.shape, dtype=y.dtype, seed=seed + 1), out)

    def pulled(x):
        return ferrule.vjp(function, x)[1](cotangent)[0]

    expected = _pairing(cotangent, tangent)
    np.testing.assert_allclose(_pairing(pulled(x), direction), expected, rtol=1e-8, atol=1e-9)
    if order > 1:
        assert_derivatives(pulled, x, order - 1, seed + 2, step)
