"""Parametrized functions, their files, and the layers and optimiser built on them."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from interpreters.support import CONTEXTS, X, assert_close

import ferrule
import ferrule.numpy as fnp
from ferrule import lax, nn, random

KEY = random.key(0)


def make_scale():
    @nn.parametrized
    def scale(x):
        return x * nn.parameter("w", x.shape, random.normal)

    return scale


def shapes(tree):
    return ferrule.tree.map(lambda x: str(x.shape), tree)


def test_names_nesting_and_sharing():
    first, second = make_scale(), make_scale()
    block = nn.parametrized(ferrule.jit(lambda x: second(first(x))), name="block")

    @nn.parametrized
    def model(x, width):
        x = first(block(block(nn.Dropout(0.5)(x, training=False))))
        return nn.Dense(width)(x) + nn.parameter("bias", (), nn.initializers.normal())

    p = model.init_parameters(X, 2, key=KEY)
    assert shapes(p) == {
        "block": {"scale": {"w": "(3,)"}, "scale_1": {"w": "(3,)"}},
        "dense": {"w": "(3, 2)", "b": "(2,)"},
        "bias": "()",
    }
    a, b = (np.asarray(part["w"]) for part in p["block"].values())
    assert not np.any(a == b)
    assert_close(model.apply(p, X, 2), (X * a**3 * b**2) @ p["dense"]["w"] + p["bias"])
    assert_close(ferrule.jit(lambda key: model.init_parameters(X, 2, key=key))(KEY), p)
    assert_close(model.init_parameters(ferrule.ShapeDtypeStruct((3,), float), 2, key=KEY), p)
    many = ferrule.vmap(lambda key: model.init_parameters(X, 2, key=key))(random.split(KEY, 4))
    assert len(np.unique(many["bias"])) == 4


@pytest.mark.parametrize("context", ["jit", "grad", "vmap", "scan", "cond", "checkpoint"])
def test_parameters_are_found_and_differentiated_anywhere(context):
    nest = CONTEXTS[context]
    model = nn.parametrized(nest(make_scale()))
    p = model.init_parameters(X, key=KEY)
    assert shapes(p) == {"scale": {"w": "(3,)"}}
    found = ferrule.grad(lambda p: model.apply(p, X).sum())(p)
    assert_close(found, ferrule.grad(lambda p: nest(lambda x: x * p["scale"]["w"])(X).sum())(p))


def test_every_key_differs():
    draw = ferrule.jit(lambda *_: random.uniform(nn.random_key()))

    def fill(state):
        return state[0] + 1, state[1].at[state[0]].set(draw())

    @nn.parametrized
    def noise(n):
        return [
            draw(),
            draw(),
            lax.map(lambda row: lax.map(draw, row), np.zeros((3, 2))),
            lax.while_loop(lambda s: (s[0] < n) & (draw() < 2), fill, (0, fnp.zeros(3)))[1],
            ferrule.vmap(lambda x: lax.cond(x > 0, draw, draw))(X),
            ferrule.grad(ferrule.checkpoint(lambda x: x * draw()))(1.0),
            draw(),
        ]

    assert noise.init_parameters(3, key=KEY) == {}
    drawn = noise.apply({}, 3, key=KEY)
    assert_close(ferrule.jit(noise.apply)({}, 3, key=KEY), drawn)
    values = np.concatenate([np.ravel(x) for x in drawn + noise.apply({}, 3, key=random.key(1))])
    assert len(np.unique(values)) == len(values) == 32


def test_dropout_and_precision():
    model = nn.Sequential(nn.Dense(4), nn.relu, nn.Dropout(0.25))
    x = np.ones((2, 3), np.float32)
    assert model.apply(model.init_parameters(x, key=KEY), x, key=KEY).dtype == np.float32
    kept = np.asarray(nn.Dropout(0.25).apply({}, np.ones(20_000), key=KEY))
    assert set(kept) == {0, 1 / 0.75} and abs(kept.mean() - 1) < 0.02
    assert np.var(nn.initializers.glorot_uniform()(KEY, (150, 50))) == pytest.approx(0.01, 0.05)


def asking(shape, init):
    return nn.parametrized(lambda: nn.parameter("w", shape, init)).init_parameters(key=KEY)


@nn.parametrized
def from_rows(xs):
    return lax.map(lambda x: nn.parameter("w", (), lambda *_: 2 * x), xs)


def test_an_init_may_read_the_arguments():
    model = nn.parametrized(lambda x: nn.parameter("w", (), lambda *_: x.mean()))
    assert_close(model.init_parameters(X, key=KEY), {"w": X.mean()})


def twice(x):
    scale = make_scale()
    return scale(scale(x)[:2])


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: nn.Sequential(make_scale()).apply({}, X), KeyError, "have no 'scale/w'"),
        (lambda: make_scale().apply({"w": X[:1]}, X), ValueError, r"'w' must have shape \(3,\)"),
        (lambda: make_scale().apply({"w": 1j * X}, X), ValueError, "'w' must .* complex128"),
        (lambda: make_scale().apply(X), TypeError, "takes the parameters first"),
        (lambda: nn.Dropout(0.5).apply({}, X), ValueError, r"random_key\(\) .* given no key"),
        (lambda: make_scale()(X), RuntimeError, r"scale\(\) was called with no parameters"),
        (nn.random_key, RuntimeError, r"random_key\(\) was called with no"),
        (lambda: nn.parametrized(twice).init_parameters(X, key=KEY), ValueError, "'scale/w' is"),
        (lambda: make_scale().init_parameters(X, key=0), TypeError, "a random key is"),
        (lambda: nn.Dense(2, name="a/b"), ValueError, "'a/b' cannot name"),
        (lambda: make_scale().init_parameters(X), ValueError, "needs key="),
        (lambda: asking((2.0,), random.normal), ValueError, r"'w' cannot have shape \(2.0,\)"),
        (lambda: asking(-1, random.normal), ValueError, "'w' cannot have shape -1"),
        (lambda: asking(2, fnp.zeros), TypeError, r"'w' needs a function init\(key, shape\)"),
        (lambda: asking(2, 0.0), TypeError, r"'w' needs a function init\(key, shape\)"),
        (lambda: from_rows.init_parameters(X, key=KEY), TypeError, "init of the parameter 'w'"),
        (lambda: nn.Dropout(1), ValueError, "rate of Dropout"),
        (
            lambda: nn.parametrized(lambda: nn.parameter("w", 2, lambda *_: X)).apply({"w": X}),
            ValueError,
            r"'w' has shape \(2,\), but its init gives \(3,\)",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=r"^test_parametrized.py:\d+: .*" + message):
        call()


def test_files(tmp_path, monkeypatch):
    path = tmp_path / "weights"
    parameters = {"file": np.float32(2), "a b": {"w": np.arange(6).reshape(2, 3).T, "e": X[:0]}}
    nn.save_parameters(path, parameters)
    assert_close(nn.load_parameters(path), parameters)
    with np.load(path) as plain:
        assert_close(plain["a b/w"], parameters["a b"]["w"])

    def full_disk(descriptor):
        raise OSError("no space")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        nn.save_parameters(path, {"w": X})
    with pytest.raises(TypeError, match="'a/w' is 'text'"):
        nn.save_parameters(path, {"a": {"w": "text"}})
    assert list(tmp_path.iterdir()) == [path]
    assert_close(nn.load_parameters(path), parameters)

    path.write_bytes(path.read_bytes()[:-30])
    np.savez(tmp_path / "objects.npz", w=np.array([{}]))
    for broken in (path, tmp_path / "objects.npz"):
        with pytest.raises(ValueError, match=r"is not a \.npz file of parameters"):
            nn.load_parameters(broken)


def test_a_file_of_the_first_format_opens():
    """Never regenerate this file: users have ones like it. A new format gets a second."""
    parameters = nn.load_parameters(Path(__file__).with_name("parameters_format_1.npz"))
    w, b = np.arange(6.0).reshape(3, 2), np.array([0.5, -1.0])
    other = {"steps": np.int64(7), "größe": np.array([1j], np.complex64), "on": np.array([True])}
    assert_close(parameters, {"dense": {"w": w, "b": b}, "other": other})
    # The names that a model gives its parameters are part of the format.
    assert_close(nn.Sequential(nn.Dense(2)).apply(parameters, X), X @ w + b)


def test_adam_follows_its_formula():
    adam, x, mean, square = nn.Adam(0.1), X, 0, 0
    found, state = {"x": X}, adam.init({"x": X})
    for step in range(1, 5):
        found, state = adam.step(found, {"x": found["x"] ** 3}, state)
        mean, square = 0.9 * mean + 0.1 * x**3, 0.999 * square + 0.001 * x**6
        x = x - 0.1 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    assert_close(found, {"x": x})
    single = X.astype(np.float32)
    assert adam.step(single, single, adam.init(single))[0].dtype == np.float32


def test_interpreters_load_on_first_use():
    code = "import sys, ferrule.nn; assert 'ferrule.interpreters' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "spirals.py"))
    assert example["main"]() > 0.95


def test_a_custom_derivative_covers_only_the_parameters_that_are_passed_in():
    def weight():
        return nn.parameter("w", (), nn.initializers.zeros)

    inside = nn.parametrized(CONTEXTS["custom_jvp"](lambda x: x * weight()))
    assert ferrule.grad(inside.apply, 1)({"w": 2.0}, 1.5) == 3
    with pytest.raises(TypeError, match="Pass that value as an argument"):
        ferrule.grad(inside.apply)({"w": 2.0}, 1.5)
    passed_in = nn.parametrized(lambda x: x * CONTEXTS["custom_jvp"](fnp.sin)(weight()))
    assert ferrule.grad(passed_in.apply)({"w": 2.0}, 1.5) == {"w": 4.5}
