"""A bar follows a loop forward and backward, and changes no result."""

import re

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jit, lax, vmap
from ferrule.control import progress

XS = np.linspace(0, 1, 300)


def step(y, x):
    return xp.sin(y) + x, y


def scanned(length, **options):
    def run(y, progress):
        y, ys = lax.scan(step, y, XS[:length], progress=progress, **options)
        return y + ys @ XS[:length]

    return run


def watched(y):
    ferrule.debug.callback(lambda: None)
    return y < 1000


def counted(y, progress):
    stop = xp.where(y > 0, 47, 9)
    return lax.fori_loop(7, stop, lambda i, y: xp.sin(y) + i, y, progress=progress)


# name: (a function, its steps)
LOOPS = {
    "in chunks": (scanned(300), 300),
    "of prime length": (scanned(293), 293),
    "reversed": (scanned(300, reverse=True), 300),
    "checkpointed": (scanned(300, checkpoint=True), 300),
    "traced bounds": (counted, 40),
    "while": (lambda y, p: lax.while_loop(lambda y: y < 1000, lambda y: 2 * y, y, progress=p), 11),
    "with a remainder": (
        lambda y, p: lax.fori_loop(0, 10_007, lambda i, y: y * 1.0001 + 1, y, progress=p),
        10_007,
    ),
    "with an effect in its test": (
        lambda y, p: lax.while_loop(watched, lambda y: 2 * y, y, progress=p),
        11,
    ),
    "map": (lambda y, p: lax.map(lambda x: xp.sin(x * y), XS, batch_size=2, progress=p).sum(), 150),
}
SLOW = pytest.mark.slow


def finished(capsys):
    """The label and the count of each bar, as it was left."""
    text = capsys.readouterr().err.replace(",", "")
    lines = [line.rpartition("\r")[2] for line in text.split("\n")[:-1]]
    found = [re.match(r"(.*): 100% \[#+\] (\d+)/\2 steps", line) for line in lines]
    return [(each[1], int(each[2])) for each in found]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ("in chunks", "while") else SLOW) for name in LOOPS],
)
def test_a_gradient_has_two_bars(name, capsys):
    loop, steps = LOOPS[name]
    found, expected = (
        jit(ferrule.value_and_grad(loop), static_argnums=1)(0.5, p) for p in ("run", False)
    )
    np.testing.assert_allclose(found, expected, 1e-12)
    assert finished(capsys) == [("run", steps), ("run backward", steps)]


def test_a_batch_has_one_bar_outside_jit_too(capsys):
    loop = scanned(5)
    np.testing.assert_allclose(vmap(loop, (0, None))(XS, True), vmap(loop, (0, None))(XS, False))
    ((label, steps),) = finished(capsys)
    assert label.startswith("test_progress.py:") and steps == 5


def test_jit_shows_the_outermost_loops_that_last(capsys, monkeypatch):
    @ferrule.imperative
    def decay(y):
        for _ in range(1000):
            for _ in range(1000):
                y = y * 0.999999
        return y

    monkeypatch.setattr(progress, "_PERIOD", 1e-9)
    assert jit(grad(lambda y: decay(y) ** 2), progress="decay")(1.0) == pytest.approx(
        2 * 0.999999**2e6
    )
    assert finished(capsys) == [("decay", 1000), ("decay backward", 1000)]
    monkeypatch.setattr(progress, "_PERIOD", 1e6)
    jit(decay, progress=True)(1.0)
    assert finished(capsys) == []


def test_python_is_called_seldom(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_PERIOD", 1e6)
    seen, draw = [], progress._draw
    rules = progress._progress_p.rules
    monkeypatch.setitem(rules, "impl", lambda *x, **p: seen.append(int(x[0])) or draw(*x, **p))
    assert lax.while_loop(lambda y: y < 1e6, lambda y: y + 1, 0.0, progress=True) == 1e6
    assert seen == [0, *(5**n for n in range(9)), 10**6, 10**6]


@SLOW
@pytest.mark.parametrize("options", [{"backend": "xla"}, {"shapes": ("n",)}], ids=str)
def test_other_ways_to_compile(options, capsys):
    def total(xs):
        return lax.scan(step, 0.5, xs, progress="run")[1].sum()

    np.testing.assert_allclose(jit(total, **options)(XS), lax.scan(step, 0.5, XS)[1].sum())
    assert finished(capsys) == [("run", 300)]


def test_a_wrong_option():
    with pytest.raises(TypeError, match=r"test_progress.py:\d+: progress must be"):
        lax.fori_loop(0, 3, lambda i, y: y, 0.0, progress=10)
