"""Every transformation over every construct, against plain Python loops on NumPy arrays."""

from types import SimpleNamespace

import numpy as np
import pytest
from transforms.support import assert_close, compiled, eager, numerical_jacobian, replayed

import ferrule
import ferrule.numpy as fnp
from ferrule import grad, jacfwd, jacrev, lax, vmap


def python_scan(f, carry, xs, reverse=False):
    ys = [None] * len(xs)
    for i in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, ys[i] = f(carry, xs[i])
    return carry, np.array(ys)


def python_while(test, body, carry):
    while test(carry):
        carry = body(carry)
    return carry


def python_fori(lower, upper, body, carry):
    for i in range(lower, upper):
        carry = body(i, carry)
    return carry


def with_jvp(f):
    custom = ferrule.custom_jvp(f)
    custom.defjvp(
        lambda primals, tangents: (custom(*primals), ferrule.jvp(f, primals, tangents)[1])
    )
    return custom


def with_vjp(f):
    custom = ferrule.custom_vjp(f)
    custom.defvjp(lambda *xs: (custom(*xs), xs), lambda xs, g: ferrule.vjp(f, *xs)[1](g))
    return custom


PYTHON = SimpleNamespace(
    np=np,
    scan=python_scan,
    while_loop=python_while,
    fori_loop=python_fori,
    cond=lambda p, yes, no, *xs: (yes if p else no)(*xs),
    switch=lambda i, branches, *xs: branches[np.clip(i, 0, len(branches) - 1)](*xs),
    map=lambda f, xs, batch_size=None: np.array([f(x) for x in xs]),
    vmap=lambda f: lambda xs: np.array([f(x) for x in xs]),
    **dict.fromkeys(["jit", "checkpoint", "with_jvp", "with_vjp"], eager),
)
FERRULE = SimpleNamespace(
    np=fnp,
    vmap=vmap,
    jit=compiled,
    checkpoint=ferrule.checkpoint,
    with_jvp=with_jvp,
    with_vjp=with_vjp,
    scan=lax.scan,
    while_loop=lax.while_loop,
    fori_loop=lax.fori_loop,
    cond=lax.cond,
    switch=lax.switch,
    map=lax.map,
)


# Each construct maps `s`, one of the two systems above, and two vectors of 3 to a vector of 3.


def straight(s, x, w):
    return s.np.where(x > 0, s.np.sin(x * w), x[::-1] * x.sum())


def scan(s, x, w):
    def step(carry, row):
        a, b = carry
        return (s.np.tanh(a * w[0] + row), b * 0.5 + a), a * b * s.np.exp(w[1])

    (a, b), ys = s.scan(step, (0.3, 1.0), x)
    return ys * a + b


def reverse_scan(s, x, w):
    carry, ys = s.scan(lambda c, row: (s.np.sin(c * row) + x, (c * w).sum()), w, x, reverse=True)
    return carry + ys


def nested_scans(s, x, w):
    def outer(c, row):
        return s.scan(lambda d, v: (s.np.cos(d * v + row), d), c, w)[0], c * row

    return s.scan(outer, x[0], x)[1]


def fori(s, x, w):
    return s.fori_loop(0, 3, lambda i, c: s.np.sin(c) * w[i] + x * i, x)


def cond(s, x, w):
    return s.cond(x[0] > 0, lambda v: s.np.sqrt(v[0]) * w, lambda v: s.np.log(-v[0]) * v, x)


def switch(s, x, w):
    branches = [lambda: s.np.exp(x), lambda: s.np.ones(3), lambda: x * w * x]
    return s.switch((x[0] * 3).astype(int), branches)


def cond_in_scan(s, x, w):
    def step(c, row):
        c = s.cond(row > 0, lambda: s.np.sin(c) * s.np.sqrt(row), lambda: c * w[0] + w[1])
        return c, c * c

    return s.scan(step, w[2], x)[1]


def scan_in_cond(s, x, w):
    def running():
        return s.scan(lambda c, row: (c * row + s.np.log(x[0]) * w[0], c), 1.0, x * w)[1]

    return s.cond(x[0] > 0, running, lambda: w * w)


def mapped(s, x, w):
    return s.map(lambda v: (s.np.sin(v * w)).sum(), x, batch_size=2)


def vmapped_cond(s, x, w):
    return s.vmap(lambda v: s.cond(v > 0, lambda: s.np.log(v) * w[0], lambda: (w**2).sum() * v))(x)


def call(s, x, w):
    return s.jit(lambda v: (s.np.exp(v * w), v))(x)[0] * s.jit(s.np.cos)(x)


def checkpoint(s, x, w):
    return s.checkpoint(lambda v: s.checkpoint(scan_of_calls(s, w))(s.np.sin(v)) * v)(x)


def scan_of_calls(s, w):
    cell = s.jit(lambda c, row: (s.np.sin(c + row) * s.np.exp(w[0]), c * row))
    return lambda xs: s.scan(cell, w[1], xs)[1]


def checkpoint_in_scan(s, x, w):
    return s.scan(s.checkpoint(lambda c, row: (s.np.sin(c * w) + row, c.sum())), x, x)[0]


def custom_jvp(s, x, w):
    f = s.with_jvp(lambda a, b: s.np.sin(a * b))
    return s.scan(lambda c, row: (f(c, row), f(row, row)), w, x)[0] * f(x, 2.0)


def custom_vjp(s, x, w):
    f = s.with_vjp(lambda a, b: s.np.sin(a * b))
    return s.cond(x[0] > 0, f, lambda a, b: f(b, f(a, a)), x, w)


def while_loop(s, x, w):
    def body(carry):
        size, v = carry
        return size + 0.5 + abs(x[0]), s.np.sin(v * w) + x

    return s.while_loop(lambda carry: carry[0] < 2.55, body, (0.0, w))[1]


def traced_fori(s, x, w):
    return s.fori_loop(0, (x > 0).sum(), lambda i, c: s.np.cos(c) * x[i] + w, x)


def while_in_cond(s, x, w):
    def doubling():
        return s.while_loop(lambda v: v[0] < 3, lambda v: v * 2, x) * w

    return s.cond(x[0] > 0, doubling, lambda: x * x)


CONSTRUCTS = [
    straight,
    scan,
    reverse_scan,
    nested_scans,
    fori,
    cond,
    switch,
    cond_in_scan,
    scan_in_cond,
    mapped,
    vmapped_cond,
    call,
    checkpoint,
    checkpoint_in_scan,
    custom_jvp,
    custom_vjp,
    while_loop,
    traced_fori,
    while_in_cond,
]

XS = np.array([[0.8, -0.4, 1.1], [-0.6, 0.9, -0.2], [0.45, 0.3, 0.7]])
WS = np.array([[0.5, -1.2, 0.7], [1.1, 0.4, -0.3], [-0.2, 0.6, 0.9]])
POINT = np.stack([XS[0], WS[0]])


def both(construct):
    """The construct in Ferrule and in Python, as functions of `x` and `w`."""
    return (lambda x, w: construct(FERRULE, x, w)), (lambda x, w: construct(PYTHON, x, w))


def stacked(construct):
    ours, reference = both(construct)
    return (lambda p: ours(p[0], p[1])), (lambda p: reference(*p))


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_values(construct):
    ours, reference = both(construct)
    for x, w in zip(XS, WS, strict=True):
        assert_close(ours(fnp.asarray(x), fnp.asarray(w)), reference(x, w))
    with ferrule.disable_jit():
        assert_close(ours(fnp.asarray(x), fnp.asarray(w)), reference(x, w))


@pytest.mark.parametrize("construct", CONSTRUCTS)
@pytest.mark.parametrize("axes", [(0, 0), (1, None), (None, 0)])
def test_vmap(construct, axes):
    ours, reference = both(construct)
    args = [{0: a, 1: a.T, None: a[0]}[axis] for a, axis in zip((XS, WS), axes, strict=True)]
    rows = [a[[0, 0, 0]] if axis is None else a for a, axis in zip((XS, WS), axes, strict=True)]
    assert_close(replayed(vmap(ours, axes))(*args), np.array(list(map(reference, *rows))))


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_forward_mode(construct):
    ours, reference = stacked(construct)
    expected = numerical_jacobian(reference, POINT)
    along = np.tensordot(expected, WS[1:])
    assert_close(ferrule.jvp(ours, (POINT,), (WS[1:],))[1], along, 1e-6)
    assert_close(ferrule.linearize(ours, POINT)[1](WS[1:]), along, 1e-6)
    assert_close(replayed(jacfwd(ours))(POINT), expected, 1e-6)


@pytest.mark.parametrize("construct", CONSTRUCTS)
@pytest.mark.parametrize("argnum", [0, 1])
def test_reverse_mode(construct, argnum):
    ours, reference = both(construct)
    point = np.stack([XS[argnum], WS[argnum]])
    expected = numerical_jacobian(lambda p: reference(*p), point)[:, argnum]
    assert_close(jacrev(ours, argnum)(*map(fnp.asarray, point)), expected, 1e-6)
    assert_close(replayed(jacrev(ours, argnum))(*point), expected, 1e-6)


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_transposing_the_pullback_gives_the_jvp(construct):
    ours, _ = stacked(construct)
    out, pullback = ferrule.vjp(ours, POINT)
    (pushed,) = ferrule.linear_transpose(pullback, out)((WS[1:],))
    assert_close(pushed, ferrule.jvp(ours, (POINT,), (WS[1:],))[1])


@pytest.mark.parametrize("construct", CONSTRUCTS)
@pytest.mark.parametrize(("outer", "inner"), [(jacfwd, grad), (jacrev, grad), (jacrev, jacfwd)])
def test_second_derivatives(construct, outer, inner):
    ours, reference = stacked(construct)
    expected = numerical_jacobian(
        lambda p: numerical_jacobian(lambda q: reference(q).sum(), p, 1e-4), POINT, 1e-4
    )
    assert_close(replayed(outer(inner(lambda p: ours(p).sum())))(POINT), expected, 1e-5)


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_grad_and_vmap_in_either_order(construct):
    ours, reference = both(construct)

    def loss(x, w):
        return ours(x, w).sum()

    def total(xs, w):
        return vmap(loss, (0, None))(xs, w).sum()

    def run(xs, w):
        return vmap(grad(loss, (0, 1)), (0, None))(xs, w), grad(total, (0, 1))(xs, w)

    by_example = np.array(
        [numerical_jacobian(lambda p: reference(*p).sum(), np.stack([x, WS[0]])) for x in XS]
    )
    by_x, by_w = by_example[:, 0], by_example[:, 1]
    for mode in (eager, replayed, compiled):
        got = mode(run)(fnp.asarray(XS), fnp.asarray(WS[0]))
        assert_close(got, ((by_x, by_w), (by_x, by_w.sum(0))), 1e-6)


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_compiled_vmap_of_vmap_of_jvp(construct):
    ours, reference = both(construct)

    def derivative(x, w):
        return ferrule.jvp(ours, (x, w), (w, x))[1]

    def expected(x, w):
        return (
            reference(x + 1e-6 * w, w + 1e-6 * x) - reference(x - 1e-6 * w, w - 1e-6 * x)
        ) / 2e-6

    got = compiled(vmap(vmap(derivative, (0, None)), (None, 0)))(XS, WS[:2])
    assert_close(got, np.array([[expected(x, w) for x in XS] for w in WS[:2]]), 1e-6)
