"""Loops and branches under `vmap` update their arrays in place, and only in examples that run."""

import math

import numpy as np
import pytest
from compiler.structure import Structure, array, extents

import ferrule
from ferrule import lax
from ferrule.backends.cpu.ir import statements as st

BATCH, LENGTH = 12, 200


def push(h, k):
    return h.at[k].set(h[k - 1] * 2 + 1)


def either(h, k):
    return lax.cond(h[k] > 0, lambda: h.at[k + 1].add(3), lambda: h.at[2 * k].set(-h[k]))


def one_of_three(h, k):
    branches = [lambda: h.at[k].add(1).at[0 * k].set(7), lambda: h, lambda: push(h, k)]
    return lax.switch(h[k].astype(int), branches)


def read_after_write(h, k):
    h = h.at[k].max(2)
    return lax.cond(h[k + 1] > 0, lambda: h.at[k + 2].multiply(h[k]), lambda: h)


def repeated_and_dropped(h, k):
    return h.at[k * np.array([1, 1, 90])].add(np.array([1, 2, 3]), mode="drop")


def looped(step):
    def run(h, count):
        return lax.while_loop(
            lambda c: c[0] < count, lambda c: (c[0] + 1, step(c[1], c[0])), (0, h)
        )

    return lambda h, count: run(h, count)[1]


def operands(dtype):
    rng = np.random.default_rng(0)
    return rng.integers(-2, 4, (BATCH, LENGTH)).astype(dtype), np.arange(BATCH) * 3 % 10


@pytest.mark.parametrize("dtype", [float, int])
@pytest.mark.parametrize(
    "step", [push, either, one_of_three, read_after_write, repeated_and_dropped]
)
def test_each_lane_is_as_if_alone(step, dtype):
    tables, counts = operands(dtype)
    expected = []
    for h, count in zip(ferrule.device_put(tables), counts, strict=True):
        for k in range(count):
            h = step(h, k)
        expected.append(np.asarray(h))
    batched = ferrule.vmap(looped(step))
    np.testing.assert_array_equal(ferrule.jit(batched)(tables, counts), expected)
    twice = ferrule.jit(ferrule.vmap(batched))(tables.reshape(2, 6, -1), counts.reshape(2, 6))
    np.testing.assert_array_equal(twice.reshape(BATCH, -1), expected)


@pytest.mark.parametrize("dtype", [float, int])
@pytest.mark.parametrize("step", [push, either, one_of_three, repeated_and_dropped])
def test_no_step_passes_over_the_whole_array(step, dtype):
    made = Structure(
        ferrule.vmap(looped(step)), array(20, LENGTH, dtype=dtype), array(20, dtype=int)
    )
    assert max(math.prod(extents(loop)) for loop in made.inside(st.While)) < LENGTH
