"""Each trace of a compiled function says why it was needed."""

import dataclasses
import logging
import os

import numpy as np
import pytest

import ferrule
from ferrule import grad, jit

X = np.ones(2)


@dataclasses.dataclass(frozen=True)
class Settings:
    grid: tuple
    dt: float


def step(x, k=0, *, scale=1.0):
    return 0.0


def tree(*keys):
    return dict.fromkeys(keys, X)


# The second argument is static. The reason is that of the last call.
CALLS = {
    "first": ([(X,)], "this is its first call"),
    "shape": ([(X,), (X[:1],)], "argument 0 (x) of step() was float64[2] and is float64[1]"),
    "weak": (
        [(1,), (np.int64(1),)],
        "argument 0 (x) of step() was a Python int and is int64[]",
    ),
    "leaf": (
        [({"u": X, "v": X},), ({"u": X, "v": X > 0},)],
        "leaf ['v'] of argument 0 (x) of step() was float64[2] and is bool[2]",
    ),
    "structure": (
        [(tree("u"),), (tree("u", "v"),)],
        "argument 0 (x) of step() was {'u': *} and is {'u': *, 'v': *}",
    ),
    "order": (
        [(tree("u", "v"),), (tree("v", "u"),)],
        "argument 0 (x) of step() has its keys in another order, or other static data",
    ),
    "count": ([(X,), (X, 1)], "argument 1 (k) of step() is now given"),
    "fewer": ([(X, 1), (X,)], "argument 1 (k) of step() is no longer given"),
    "static": ([(X, 2), (X, 2.0)], "the static argument k was 2 and is 2.0"),
    "field": (
        [(X, Settings((1, 2), 0.1)), (X, Settings((1, 2), 0.2))],
        "the static argument k.dt was 0.1 and is 0.2",
    ),
    "function": ([(X, lambda: 1), (X, lambda: 1)], "the static argument k is another function"),
    "nearest": ([(X, 1), (X[:1], 1), (X, 2)], "the static argument k was 1 and is 2"),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_argument_is_named(name):
    calls, reason = CALLS[name]
    f = jit(step, static_argnums=1)
    for args in calls * 2:
        f.lower(*args)
    assert (len(f.compilations), f.compilations[-1].reason) == (len(calls), reason)


# (the definition of f, a change, the reason)
CHANGES = [
    ("k = 2\nf = lambda x: k * x", "k = 3", "the global k was 2 and is 3"),
    ("k = 2\ng = jit(lambda x: k * x)\nf = lambda x: g(x)", "k = 3", "the global k was 2 and is 3"),
    (
        "f = (lambda k: lambda x: k * x)(2)",
        "f.__closure__[0].cell_contents = 3",
        "the closed-over k was 2 and is 3",
    ),
    (
        "class P: pass\np = P(); p.a = {'nu': [2]}\nf = lambda x: p.a['nu'][0] * x",
        "p.a['nu'][0] = 3",
        "the global p.a['nu'][0] was 2 and is 3",
    ),
    (
        "class P:\n def f(self, x): return self.k * x\np = P(); p.k = 2; f = p.f",
        "p.k = 3",
        "self.k was 2 and is 3",
    ),
    ("p = [2]\nf = lambda x: sum(p) * x", "p.append(3)", "the global p[1] was absent and is 3"),
    ("p = [2]\nf = lambda x: len(p) * x", "p += p", "the length of the global p was 1 and is 2"),
    ("w = np.ones(2)\nf = lambda x: w * x", "w[1] = 3", "the global w has been changed in place"),
    ("w = np.ones(2)\nf = lambda x: w * x", "w = w + 1", "the global w is another array"),
    (
        "def g(x): return x\nf = lambda x: g(x)",
        "def g(x): return -x",
        "the global g is another function",
    ),
    (
        "f = lambda x: len(os.getenv('TEST_K')) * x",
        "os.environ['TEST_K'] = 'secret'",
        "an environment variable has changed",
    ),
]


@pytest.mark.parametrize("source, change, reason", CHANGES)
def test_a_variable_is_named(source, change, reason, monkeypatch):
    monkeypatch.setenv("TEST_K", "2")
    namespace = {"__name__": "model", "np": np, "os": os, "jit": jit}
    exec(source, namespace)
    f = jit(namespace["f"])
    f.lower(X)
    exec(change, namespace)
    f.lower(X)
    assert [each.reason for each in f.compilations[1:]] == [reason]


def test_settings_and_closed_over_tracers():
    f = jit(lambda x: x[5:])
    f.lower(X)
    ferrule.lenient_indexing(f.lower)(X)
    assert f.compilations[1].reason == "lenient_indexing is now on"

    def twice(a):
        g = jit(lambda x: a * x)
        total = g(1.0) + g(1.0)
        assert "closes over a traced value" in g.compilations[1].reason
        return total

    ferrule.make_program(grad(twice))(1.0)


def test_the_logger_says_the_same_once_the_code_is_made(caplog):
    f = jit(lambda x: x + 1)
    with caplog.at_level(logging.INFO, "ferrule.jit"):
        for x in (X, X, X[:1], X):
            f(x)
    assert [(r.name, r.levelname) for r in caplog.records] == [("ferrule.jit", "INFO")] * 2
    assert caplog.messages == list(map(str, f.compilations))
    assert caplog.messages[1].startswith("test_compilations.py:")
    lowered = f.lower(X[:0])
    traced = f.compilations[2].seconds
    lowered.compile()
    assert f.compilations[2].seconds > traced > 0
