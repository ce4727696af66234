"""`sow`, `reap`, `plant` and `harvest`: modes, trees, tags and mistakes."""

import numpy as np
import pytest
from interpreters.support import CONTEXTS, X, assert_close

import ferrule
import ferrule.numpy as fnp
from ferrule import lax
from ferrule.interpreters import harvest, plant, reap, sow

GRID = np.arange(6.0).reshape(2, 3)


def strict(x, name="a"):
    return sow(x, tag="t", name=name)


def clobber(x):
    return sow(x, tag="t", name="a", mode="clobber")


def append(x):
    return sow(x, tag="t", name="a", mode="append")


def test_outside_a_harvest_there_is_nothing():
    tree = {"x": X, "label": "text"}
    assert strict(tree) is tree
    assert not ferrule.make_program(strict)(X).equations


def test_trees_tags_and_weak_scalars():
    def f(x):
        pair = strict({"u": x, "v": (2 * x, None)}, "pair")
        return sow(pair["u"] + pair["v"][0], tag="other", name="pair") * strict(2.0, "two")

    x = X.astype(np.float32)
    out, reaped = harvest(f, tag="t")({"pair": {"u": [1, 2, 3], "v": (X, None)}}, x)
    assert_close((out, reaped), (2 * (x + np.float32([1, 2, 3])), {"two": 2.0}))
    both = harvest(lambda x: harvest(f, tag="t")({}, x), tag="other")({}, x)
    inner = {"pair": {"u": x, "v": (2 * x, None)}, "two": 2.0}
    assert_close(both, ((2 * (x + 2 * x), inner), {"pair": x + 2 * x}))
    assert reap(reap(f, tag="t"), tag="t")(x).keys() == set()


@pytest.mark.parametrize("context", ["jit", "checkpoint", "cond"])
def test_an_unused_value_is_reaped_once_under_grad(context):
    def f(x):
        strict(fnp.exp(x))
        return fnp.sin(x)

    g = CONTEXTS["grad"](CONTEXTS[context](f))
    g(X)  # fills the cache of jit with a program that sows nothing
    assert_close(reap(g, tag="t")(X), {"a": np.exp(X)})


@pytest.mark.parametrize("context", ["jit", "checkpoint", "cond", "custom_jvp", "custom_vjp"])
def test_gradient_of_a_reaped_value(context):
    f = CONTEXTS[context](lambda x: strict(fnp.sin(x)))
    total = ferrule.grad(lambda x: reap(f, tag="t")(x)["a"].sum())
    assert_close([total(X), ferrule.jit(total)(X)], [np.cos(X)] * 2)


def test_python_numbers_stay_static():
    f = ferrule.jit(lambda x, n: strict(x[:n]), static_argnums=1)
    assert_close(reap(f, tag="t")(X, 2), {"a": X[:2]})


def test_a_backward_rule_can_sow():
    probe = ferrule.custom_vjp(lambda x: x)
    probe.defvjp(lambda x: (x, None), lambda _, g: (append(g),))
    derivative = ferrule.grad(
        ferrule.jit(lambda xs: lax.map(lambda x: fnp.sin(probe(x)), xs).sum())
    )
    assert_close(reap(derivative, tag="t")(X), {"a": np.cos(X)})


def test_gradient_by_a_planted_value():
    def f(xs):
        return lax.scan(lambda c, x: (c * append(x), None), 1.0, xs)[0]

    assert_close(ferrule.grad(plant(f, tag="t"))({"a": X}, np.ones(3)), {"a": X.prod() / X})


def each(f, reverse=False):
    return lambda xs: lax.scan(lambda _, x: (None, f(x)), None, xs, reverse=reverse)[1]


# Each function returns what it appended, in the layout that reap gives.
APPENDS = {
    "once": lambda x: append(x)[None],
    "python loop": lambda x: fnp.stack([append(row) for row in x]),
    "scan": each(append),
    "reversed": each(append, reverse=True),
    "no steps": lambda x: each(append)(x[:0]),
    "nested": each(each(append)),
    "repeated in a step": each(lambda row: fnp.stack([append(v) for v in row])),
    "before and after": lambda x: fnp.vstack([append(x[1]), each(append)(x), append(x[0])]),
    "two scans": lambda x: fnp.vstack([each(append)(x), each(append)(-x)]),
    "branches": each(lambda row: lax.cond(row[0] > 1, append, lambda r: append(-r), row)),
    "calls": each(ferrule.jit(ferrule.checkpoint(append))),
    "batched": each(ferrule.vmap(append)),
}


@pytest.mark.parametrize("f", APPENDS.values(), ids=APPENDS)
def test_append(f):
    expected = np.asarray(f(fnp.asarray(GRID)))
    planted = np.random.default_rng(0).normal(size=expected.shape)

    def both(x, planted):
        return reap(f, tag="t")(x), plant(f, tag="t")({"a": planted}, x)

    for run in (both, ferrule.jit(both)):
        assert_close(run(GRID, planted), ({"a": expected}, planted))
    for wrong in (np.zeros((9, *planted.shape[1:])), planted[..., None], 1.0):
        with pytest.raises(ValueError, match="planted for 'a' has shape"):
            both(GRID, wrong)


def test_clobber_keeps_an_earlier_value_where_a_path_sows_nothing():
    def f(x, n):
        x = lax.cond(n > 1, lambda x: clobber(x + 10), lambda x: x, clobber(x))
        return lax.fori_loop(2, n, lambda i, x: clobber(2 * x), x)

    n, expected = np.arange(5), {"a": np.array([1.0, 1.0, 11.0, 22.0, 44.0])}
    assert_close(ferrule.vmap(reap(f, tag="t"))(np.ones(5), n), expected)
    assert_close(reap(ferrule.vmap(f), tag="t")(np.ones(5), n), expected)


def test_reap_commutes_with_vmap():
    def f(x):
        strict(fnp.ones(2), "shared")
        return lax.cond(x[0] > 0.5, lambda: strict(2 * x), lambda: strict(-x))

    expected = {"shared": np.ones((3, 2)), "a": np.where(GRID[0] > 0.5, 2 * GRID, -GRID).T}
    assert_close(ferrule.vmap(reap(f, tag="t"), 1)(GRID), expected)
    assert_close(reap(ferrule.vmap(f, 1), tag="t")(GRID), expected)
    assert_close(reap(ferrule.jacfwd(strict), tag="t")(X), {"a": X})


@pytest.mark.parametrize(
    "f, plants, error, message",
    [
        (lambda x: strict(strict(x)), {}, ValueError, "'a' .* twice in strict"),
        (lambda x: strict(ferrule.jit(strict)(x)), {"a": X}, ValueError, "'a' .* twice in strict"),
        (each(strict), {}, ValueError, "'a' .* strict mode in a loop"),
        (lambda x: clobber(strict(x)), {}, ValueError, "'a' .* both strict and clobber"),
        (strict, {"b": X}, ValueError, r"'b' is planted, but never sown .*\['a'\]"),
        (strict, {"a": X[:2]}, ValueError, r"'a' has shape \(2,\), .* shape \(3,\)"),
        (strict, {"a": 1j * X}, TypeError, "'a' has dtype complex128"),
        (lambda x: strict((x, x)), {"a": X}, TypeError, "planted for 'a' .* same structure"),
        (strict, X, TypeError, "must be a dict"),
        (CONTEXTS["while"](append), {}, ValueError, "'a' .* loop of unknown length"),
        (lambda x: lax.cond(x[0] > 0, strict, fnp.sin, x), {}, ValueError, "'a' is sown in one"),
        (lambda x: lax.cond(x[0] > 0, append, fnp.sin, x), {}, ValueError, "not all add 'a'"),
        (lambda x: (clobber(x), each(clobber)(x)), {}, TypeError, r"'a' is float64\[3\] on one"),
        (lambda x: append(append(x)[0]), {}, ValueError, "appended to 'a' do not stack"),
        (lambda x: sow(x, tag="t", name="a", mode="add"), {}, ValueError, "no mode 'add'"),
    ],
)
def test_bad_input(f, plants, error, message):
    with pytest.raises(error, match=r"^\w+.py:\d+: .*" + message):
        harvest(f, tag="t")(plants, X)
