"""The builder of cells, against the same steps in Python."""

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule.frontends.cells import Builder

X = np.array([1.0, -2.0, 3.0, 0.5, -1.0, 4.0])


def positive_sums(x):
    builder = Builder()
    total, y = builder.cell(0), builder.cell(xp.zeros_like(x))

    def step(i):
        def add():
            total.value += x[i]

        builder.branch(x[i] > 0, add)
        y.value = y.value.at[i].set(total.value)

    builder.for_loop(0, len(x), step)
    return y.value


def test_a_branch_in_a_counted_loop():
    assert np.array_equal(ferrule.jit(positive_sums)(X), np.cumsum(np.maximum(X, 0)))
    gradient = ferrule.jit(ferrule.grad(lambda x: positive_sums(x).sum()))(X)
    assert np.array_equal(gradient, (X > 0) * np.arange(6, 0, -1))
    assert "while" not in str(ferrule.make_program(positive_sums)(X))


def digits(start, stop, step, limit):
    builder = Builder()
    number = builder.cell(0.0)

    def append(i):
        number.value = 10 * number.value + i

    builder.for_loop(start, stop, append, step, limit and (lambda: number.value > limit))
    return number.value


@pytest.mark.parametrize("limit", [None, 50])
@pytest.mark.parametrize("static", [(0, 1, 2), (2,), ()])
def test_ranges(static, limit):
    compiled = ferrule.jit(digits, static_argnums=(*static, 3))
    for ends in [(1, 5, 1), (7, 2, -1), (1, 9, 3), (3, 3, 1), (2, 7, -2)]:
        expected = 0
        for i in range(*ends):
            expected = 10 * expected + i
            if limit and expected > limit:
                break
        assert compiled(*ends, limit) == expected


def test_a_while_loop_whose_test_changes_a_cell():
    def halve(x):
        builder = Builder()
        value, tests, last = builder.cell(x), builder.cell(0), builder.cell()

        def test():
            tests.value += 1
            return value.value > 1

        def body():
            last.value = value.value
            value.value /= 2

        builder.while_loop(test, body)
        return value.value, tests.value, last.value

    assert ferrule.jit(halve)(6.0) == (0.75, 4, 1.5)


def test_nested_loops_are_not_traced_exponentially_often():
    traces = []

    def nest(x):
        builder = Builder()
        total = builder.cell(x)

        def level(depth):
            if depth:
                builder.for_loop(0, 2, lambda i: level(depth - 1))
            else:
                traces.append(None)
                total.value += 1

        level(6)
        return total.value

    assert ferrule.jit(nest)(np.float64(0)) == 64
    assert len(traces) == 7


def test_a_cell_keeps_its_shape():
    def grow(x):
        builder = Builder()
        cell = builder.cell(x)
        builder.branch(x[0] > 0, lambda: setattr(cell, "value", x[1:]))

    with pytest.raises(TypeError, match=r"test_cells.py:\d+: a cell holds float64\[5\] and"):
        ferrule.jit(grow)(X)


def test_both_sides_may_set_the_same_value():
    def same(x):
        builder = Builder()
        cell = builder.cell(1)
        builder.branch(x > 0, lambda: setattr(cell, "value", 2), lambda: setattr(cell, "value", 2))
        return cell.value

    assert ferrule.jit(same)(1.0) == 2
