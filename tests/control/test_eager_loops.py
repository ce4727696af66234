"""Loops outside `jit` are traced and compiled once, and never run a stale program."""

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.runtime import executable
from ferrule.control import loops

STEPS = 3000  # too many to replay in Python
RATE = 0.5


def counting(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(name) or original(*a, **k))
    return calls


def decayed(x, shift):
    def scaled(c):
        return RATE * c

    return lax.fori_loop(0, STEPS, lambda i, c: scaled(c) + shift, x)


def test_new_closures_of_the_same_values_are_not_traced_again(monkeypatch):
    compiled = counting(monkeypatch, executable, "compile_to_llvm")
    traced = counting(monkeypatch, loops, "_stage_body")
    for n in range(5):
        assert np.allclose(decayed(np.full(3, float(n)), 1.25), 2.5)
    assert (len(compiled), len(traced)) == (1, 2)


def test_a_value_that_changes_is_seen(monkeypatch):
    for _ in range(3):
        assert np.isclose(decayed(1.0, 1.0), 2)
    assert np.isclose(decayed(1.0, 2.0), 4)
    assert decayed(np.float32(1), 1.0).dtype == np.float32
    monkeypatch.setitem(globals(), "RATE", 0.75)
    assert np.isclose(decayed(1.0, 1.0), 4)


def test_a_body_with_pythons_effects_is_traced_at_each_call_and_compiled_once(monkeypatch):
    compiled, seen, table = counting(monkeypatch, executable, "compile_to_llvm"), [], np.ones(4)

    def step(i, c):
        seen.append(i)
        return c + xp.asarray(table)[i % 4]

    for _ in range(4):
        assert lax.fori_loop(0, STEPS, step, xp.zeros(())) == STEPS
    assert (len(compiled), len(seen)) == (1, 4)
    table[0] = 5
    assert lax.fori_loop(0, STEPS, step, xp.zeros(())) == 2 * STEPS


def test_a_variable_that_the_body_assigns_is_assigned_at_each_call():
    def run():
        was_traced = False

        def step(c, x):
            nonlocal was_traced
            was_traced = True
            return c + x, c

        lax.scan(step, xp.zeros(()), np.ones(3))
        return was_traced

    assert all(run() for _ in range(4))


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        (
            lambda x: lax.scan(lambda c, x: (c + x, {"y": c}), 0.0, x)[1]["y"],
            lambda x: x.cumsum() - x,
        ),
        (lambda x: lax.map(xp.sin, x), np.sin),
        (
            lambda x: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, 2 * s[1]), (0, x))[1],
            lambda x: 8 * x,
        ),
    ],
)
def test_each_kind_of_loop_replays_on_new_data(loop, expected):
    for x in np.random.default_rng(0).normal(size=(4, 5)):
        assert np.allclose(loop(x), expected(x))


def test_an_error_names_its_own_line():
    x = xp.ones(3)
    first = lambda: lax.fori_loop(0, STEPS, lambda i, c: c + x[i], 0.0)  # noqa: E731
    second = lambda: lax.fori_loop(0, STEPS, lambda i, c: c + x[i], 0.0)  # noqa: E731
    for run in [first] * 3 + [second] * 3:
        with pytest.raises(IndexError, match=f":{run.__code__.co_firstlineno}: index 3"):
            run()


def test_a_callback_is_never_that_of_an_earlier_call():
    def run(rate):
        def step(i, c):
            return ferrule.pure_callback(lambda x: rate * x, c, c)

        result = lax.fori_loop(0, 2, step, xp.ones(()))
        rate = 0.0
        return result

    assert [run(2.0) for _ in range(4)] == [4.0] * 4


def test_a_file_is_read_at_each_call_whatever_the_reader_is_called(tmp_path):
    path, read = str(tmp_path / "rate.npy"), xp.load
    for rate in (1.0, 2.0, 3.0, 4.0):
        np.save(path, rate)
        assert lax.fori_loop(0, 2, lambda i, c: c + read(path), 0.0) == 2 * rate
