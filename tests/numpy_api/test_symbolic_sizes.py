"""A function traced once with a symbolic size gives NumPy's answer at every size."""

import itertools

import numpy as np
import pytest
from numpy_api.comparison import assert_same

import ferrule
from ferrule import ShapedArray, eval_program
from ferrule import numpy as xp
from ferrule.core.dims import symbol
from ferrule.core.evaluate import specialize
from ferrule.core.verify import verify
from ferrule.transforms.stage import stage_closed

N = symbol("n")

AT_ANY_SIZE = """
    x * x[:, :1] + n; x.sum(0) / (n + 1); x.reshape(-1); x.reshape(3 * n)
    x[1:] - x[:-1]; x[2:] + x[1:-1] + x[:-2]; x[:n - 1] + x[1:]; x[::-1] + x; x[::2, 1]; x[n // 2:]
    x[:, [2, 0]]; x[::-2, [1]]; xp.zeros((n + 1, 2)); xp.ones_like(x); xp.arange(n)
    xp.arange(1, 2 * n, 3); xp.arange(n, 0, -1); xp.arange(n, dtype=float); xp.eye(n, 3)
    xp.linspace(0, 1, n); xp.concatenate([x, x[1:]]); xp.stack([x, x], 1); xp.tile(x, (2, 1))
    xp.repeat(x, 2, 0); xp.repeat(x, n, 1); xp.array_split(x, 3); xp.split(x, [2]); xp.diff(x, 2, 0)
    xp.roll(x, 1, 0); xp.roll(x, -1, 0); xp.roll(x, 2, 0); xp.roll(x, -4); xp.pad(x, 2); xp.tril(x)
    xp.pad(x[:, 0], (n, 0)); xp.diagonal(x); xp.diagonal(x.T, 1); xp.diag(x[:, 0], 1); x.T @ x
    xp.trace(x @ x.T); xp.einsum("ij,ik,k->j", x, x, x.sum(0)); xp.cross(x, x[::-1]); xp.kron(x, x)
    xp.outer(x, x); xp.cumsum(x, 0); xp.sort(x, 0); xp.linalg.norm(x); xp.where(x > 0, x, n)
    xp.meshgrid(x[:, 0], x[1:, 1]); xp.max(x, 0, initial=0); xp.arange(n) < n // 2
    xp.take_along_axis(x, xp.argsort(x), 1); xp.asarray([n, 2 * n]); xp.full(2, n)
"""
WHEN_NOT_EMPTY = """
    x.mean(0); xp.var(x); x.max(0); x.argmin(0); x[0]; x[-1]; x[n - 1]; x[n // 2]; x[[0, -1]]
    [xp.pad(x, 2, mode) for mode in ("edge", "wrap", "reflect", "symmetric")]; x.reshape(n, -1, 1)
"""
CASES = [
    (item.strip(), smallest)
    for smallest, text in enumerate([AT_ANY_SIZE, WHEN_NOT_EMPTY])
    for line in text.strip().splitlines()
    for item in line.split(";")
]


def traced_once(function):
    program = stage_closed(function, [ShapedArray((N, 3), float)], "test")
    verify(program)
    return lambda x: eval_program(specialize(program, {"n": len(x)}), x)


def sample(rows):
    return np.random.default_rng(rows).normal(size=(rows, 3))


@pytest.mark.parametrize(("text", "smallest"), CASES, ids=[text for text, _ in CASES])
def test_expression(text, smallest):
    def evaluate(namespace, x):
        result = eval(text, {"xp": namespace, "x": x, "n": x.shape[0]})
        return result if isinstance(result, (list, tuple)) else [result]

    run = traced_once(lambda x: evaluate(xp, x))
    for rows in range(smallest, 6):
        assert_same(run(sample(rows)), evaluate(np, sample(rows)), f"n = {rows}")


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_every_slice(step):
    def slices(n):
        ends = [None, 0, 2, -1, -3, n, n - 1, n - 3, n // 2, -n]
        return [slice(start, stop, step) for start, stop in itertools.product(ends, repeat=2)]

    run = traced_once(lambda x: [x[each] for each in slices(N)])
    for rows in (0, 1, 2, 5):
        x = sample(rows)
        assert_same(run(x), [x[each] for each in slices(rows)], f"n = {rows}")


def test_updates_and_samples():
    def function(x):
        key = ferrule.random.key(0)
        return [
            x.at[1:-1].add(x[2:]),
            x.at[::2, [0, 0]].add(1),
            x.at[x > 0].set(0),
            x.at[3].get(mode="fill"),
            x.at[3].set(0, mode="drop"),
            ferrule.random.normal(key, x.shape),
            ferrule.random.permutation(key, x),
            ferrule.nn.softmax(x, axis=0),
        ]

    run = traced_once(function)
    for rows in (0, 1, 5):
        assert_same(run(sample(rows)), function(xp.asarray(sample(rows))))


def test_an_index_is_checked_once_the_size_is_known():
    run = traced_once(lambda x: [x[2]])
    with pytest.raises(IndexError, match="index 2 is out of range for axis 0, which has size 2"):
        run(sample(2))
