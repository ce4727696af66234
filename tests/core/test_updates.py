"""An augmented assignment rebinds a name, and raises where NumPy's update would be lost."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jit, lax, vmap

X = np.arange(1.0, 7.0).reshape(2, 3)
RUNS = {
    "jit": lambda f: jit(f)(X),
    "grad": lambda f: ferrule.value_and_grad(f)(X)[0],
    "vmap": lambda f: vmap(f)(X[None])[0],
    "scan": lambda f: lax.map(f, X[None])[0],
    "cond": lambda f: lax.cond(True, f, f, X),
    "jit of grad": lambda f: jit(ferrule.value_and_grad(f))(X)[0],
}


def damp(field):
    field *= 0.5


def in_a_loop(x):
    u, w = x * 1, x * 2
    for field in (u, w):
        field *= 0.5
    return (u + w).sum()


def in_a_helper(x):
    u = x * 1
    damp(u)
    return u.sum()


def of_a_slice(x):
    u = x * 1
    damp(u[:, 1:])
    return u.sum()


def of_rows(x):
    u = x * 1
    for row in u:
        row -= row.mean()
    return u.sum()


def of_a_view(x):
    u = x * 1
    damp(xp.split(u.T.reshape(-1), 2)[0])
    return u[0].sum()


def under_another_name(x):
    u = v = x * 1
    v += 1
    return u.sum()


def several_times(x):
    u = v = x * 1
    for _ in range(3):
        v += 1
        v *= 2
    return u.sum()


def of_an_argument(x):
    total = x.sum()
    x[0].T.__iadd__(1)
    return total


def in_an_inner_loop(x):
    u = x * 1
    lax.fori_loop(0, 2, lambda i, c: damp(u) or c, 0)
    return u.sum()


def in_a_lower_precision(x):
    u = v = x.astype("float32")
    v += x
    return u.sum()


def after_an_update_that_it_reads(x):
    def standardise(a):
        mean = a.mean()
        a -= mean
        a /= a.std()
        return mean

    u = x * 1
    return standardise(u) + u.sum()


def in_a_procedure(x):
    def integrate(y):
        for _ in range(3):
            rate = xp.sin(y)
            y += 0.1 * rate

    u = x * 1
    integrate(u)
    return u.sum()


LOST = [
    *(in_a_loop, in_a_helper, of_a_slice, of_rows, of_a_view, in_an_inner_loop, several_times),
    *(under_another_name, in_a_lower_precision, after_an_update_that_it_reads, in_a_procedure),
]


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("f", [*LOST, of_an_argument])
def test_a_lost_update_raises_with_both_lines(f, run):
    with pytest.raises(RuntimeError, match=r"updates.py:\d+: this .= is lost: .*updates.py:\d+"):
        RUNS[run](f)


@pytest.mark.parametrize("f", LOST)
def test_a_lost_update_raises_in_eager_code(f):
    with pytest.raises(RuntimeError, match="is lost"):
        f(xp.asarray(X))


def test_an_update_of_a_leaf_of_an_argument():
    def step(state):
        state["u"] *= 2

    with pytest.raises(RuntimeError, match="the old array is an argument"):
        jit(step)({"u": X})


@pytest.mark.parametrize("read", [np.asarray, str, pickle.dumps, jit(xp.sin), lambda x: x[0]])
def test_every_kind_of_read_counts(read):
    x = xp.asarray(X)
    y = x
    y += 1
    read(y)
    del y
    read(x)
    damp(x)
    with pytest.raises(RuntimeError, match="is lost"):
        read(x)
    read(x)


def test_waiting_for_a_result_uses_it():
    def step(y):
        y += 1
        return y

    x = xp.asarray(X)
    step(x).block_until_ready()
    assert x[0, 0] == 1


def residual(x):
    def block(y):
        y += xp.sin(y)
        return y

    return (block(x) + x).sum()


def history(x):
    states = []
    for _ in range(3):
        states.append(x)
        x += 1
        x *= 2
    return xp.stack(states).sum()


def scalars(x):
    total = first = x.sum()
    total += 1
    return first


def copies(x):
    for unused in (x.copy(), xp.array(x), x.astype(float), x.flatten(), x[[0, 1]], x * 1):
        unused += 1
    return x.sum()


def wider(x):
    row = x[0]
    row += x
    return x.sum()


def auxiliary(x):
    def f(y):
        z = y
        z += 1
        return y.sum(), z

    return grad(f, has_aux=True)(x)[1].sum()


def series_of_one_term(x):
    term, total = x, 0
    for _ in range(1):
        total = total + term
        term *= x
    return (total + x).sum()


def dropped_momentum(x):
    def leapfrog(q, p):
        p += q
        return 2 * q, p

    return leapfrog(x * 1, x)[0].sum()


def read_by_a_handler(x):
    y = x
    try:
        y += 1
        raise KeyError(x.sum())
    except KeyError:
        return y.sum()


def carried(x):
    def step(i, state):
        state["u"] += 1
        return state

    return lax.fori_loop(0, 2, step, {"u": x})["u"].sum() + x.sum()


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (residual, 42 + np.sin(X).sum()),
        (history, 7 * 21 + 48),
        (scalars, 21),
        (copies, 21),
        (wider, 21),
        (auxiliary, 27),
        (carried, 54),
        (series_of_one_term, 42),
        (dropped_momentum, 42),
        (read_by_a_handler, 27),
    ],
)
def test_rebinding_is_left_alone(f, expected, run):
    assert np.isclose(RUNS[run](f), expected) and np.isclose(f(xp.asarray(X)), expected)


def test_a_long_run_of_updates_keeps_nothing():
    x = xp.zeros(3)
    first = weakref.ref(x)
    for _ in range(1000):
        x += 1
    gc.collect()
    assert first() is None and len(x._history.results) <= 1 and x[0] == 1000
