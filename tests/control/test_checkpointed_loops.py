"""`checkpoint=True` changes what a scan's gradient stores, and nothing else."""

import functools
import re

import numpy as np
import pytest
from transforms.support import Recorder, assert_close, eager, inside_jit_or_not, replayed

import ferrule
import ferrule.numpy as fnp
from ferrule import grad, hessian, jacrev, jit, lax, vmap
from ferrule.interpreters import reap, sow

RATE = np.array([0.9, -0.5])


def loss(rate, xs, checkpoint, reverse=False, through=eager):
    def step(carry, x):
        level = fnp.tanh(through(rate * carry) + fnp.where(x > 0, fnp.sqrt(x), x))
        return level, (level * x, x > 0)

    final, (ys, positive) = lax.scan(step, rate, xs, reverse=reverse, checkpoint=checkpoint)
    return final.sum() + (ys**2).sum() * (1 + positive.sum())


def signal(length):
    return np.random.default_rng(length).normal(size=(length, 2))


def both(**options):
    return (functools.partial(loss, checkpoint=flag, **options) for flag in (True, False))


@pytest.mark.parametrize(
    ("length", "reverse", "run"),
    [(0, False, jit), (1, True, jit), (2, False, eager), (7, True, eager), (1009, False, jit)],
)
def test_any_length(length, reverse, run):
    f, plain = (ferrule.value_and_grad(f, (0, 1)) for f in both(reverse=reverse))
    assert_close(run(f)(RATE, signal(length)), plain(RATE, signal(length)))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_symbolic_length(reverse):
    f, plain = (jit(grad(f, (0, 1)), shapes=(None, "n, 2")) for f in both(reverse=reverse))
    for length in (0, 1, 13, 10_007):
        assert_close(f(RATE, signal(length)), plain(RATE, signal(length)))


@pytest.mark.parametrize(
    "transform",
    [
        hessian,
        lambda f: jacrev(jacrev(f)),
        lambda f: lambda rate, xs: vmap(grad(f), (None, 0))(rate, fnp.stack([xs, -xs])),
        lambda f: grad(lambda rate, xs: vmap(f, (0, None))(fnp.stack([rate, -rate]), xs).sum()),
        lambda f: lambda rate, xs: ferrule.linearize(f, rate, xs)[1](rate, xs),
    ],
)
def test_other_transformations(transform):
    f, plain = both()
    assert_close(replayed(transform(f))(RATE, signal(5)), transform(plain)(RATE, signal(5)))


@inside_jit_or_not
def test_effects_run_once(wrap):
    record = Recorder()
    f, plain = both(through=record)
    got, log = wrap(grad(f))(RATE, signal(11)), record.log.copy()
    record.log.clear()
    assert_close((got, np.array(log)), (grad(plain)(RATE, signal(11)), np.array(record.log)))


def test_an_interpreter_sees_one_scan():
    f, plain = both(through=lambda x: sow(x, tag="t", name="x", mode="append"))
    assert_close(*(reap(grad(g), tag="t")(RATE, signal(5)) for g in (f, plain)))


def scratch_bytes(length, traced=False, **options):
    def step(i, c):
        return fnp.sin(c + c.mean())

    def f(x, n):
        return lax.fori_loop(0, n if traced else length, step, x, **options).sum()

    text = jit(grad(f)).lower(np.ones(1000), length).as_text()
    shared, each = re.search(r"scratch: (\d+) bytes, and (\d+)", text).groups()
    return int(shared) + int(each)


def test_memory_grows_no_faster_than_the_square_root():
    row = 8000
    for length in (100, 10_000, 1_000_000):
        assert scratch_bytes(length, checkpoint=True) < min(3 * length**0.5, 180) * row
    assert scratch_bytes(1_000_000, traced=True) < 180 * row
    assert scratch_bytes(10_000) > 10_000 * row


def test_the_option_is_a_boolean():
    with pytest.raises(TypeError, match="checkpoint must be True or False"):
        lax.fori_loop(0, 3, lambda i, c: c, 0.0, checkpoint="sqrt")
