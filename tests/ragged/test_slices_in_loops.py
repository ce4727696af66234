"""A loop over slices with traced ends, and its gradient, work only on what the slices hold."""

import re

import numpy as np
import pytest
from ragged.support import difference_quotient

import ferrule
from ferrule import lax
from ferrule import numpy as xp
from ferrule.backends.cpu.compiler import loop_ir
from ferrule.backends.cpu.ir.expressions import expression_pool
from ferrule.backends.cpu.ir.masks import bounds_of
from ferrule.backends.cpu.ir.statements import Loop, nests_in, statements_in

ROWS, SIZE, RNG = 200, 1000, np.random.default_rng(0)
ENDS = np.r_[0, np.sort(RNG.choice(np.arange(1, SIZE), ROWS - 1, replace=False)), SIZE]
COLUMNS, V, B = RNG.integers(0, ROWS, SIZE), RNG.normal(size=SIZE), RNG.normal(size=ROWS)


def product(i, y, v, b, span, columns):
    return y.at[i].set(v[span] @ b[columns[span]])


def transposed_product(i, y, v, b, span, columns):
    return y.at[columns[span]].add(v[span] * b[i])


def gauss_seidel(i, y, v, b, span, columns):
    return y.at[i].set((b[i] - v[span] @ y[columns[span]]) / 9).at[0].add(y[i] / 7)


def band(i, y, v, b, span, columns):
    return y.at[i].set(xp.tanh(b[xp.maximum(i - 3, 0) : i + 1]).sum() * v[i])


def softmax(i, y, v, b, span, columns):
    weights = xp.exp(v[span] - v[span].max())
    return y.at[span].set(b[i] * weights / weights.sum())


STEPS = pytest.mark.parametrize("step", [product, transposed_product, gauss_seidel, band, softmax])


def loss_of(step, sweeps=1, reverse=False):
    def loss(v, b):
        ends, columns = xp.asarray(ENDS), xp.asarray(COLUMNS)

        def row(y, x):
            i, scale = x
            y = step(i, y, v, b, slice(ends[i], ends[i + 1]), columns)
            return y, y[i] * scale

        def sweep(y, _):
            return lax.scan(row, y, (xp.arange(ROWS), b), reverse=reverse)

        y, ys = lax.scan(sweep, v if step is softmax else b, length=sweeps)
        return (y * y).sum() + ys.sum()

    return loss


@STEPS
def test_a_gradient_neither_saves_nor_visits_the_padding(step):
    def loss(v, b):
        ends, columns = xp.asarray(ENDS), xp.asarray(COLUMNS)

        def row(i, y):
            return step(i, y, v, b, slice(ends[i], ends[i + 1]), columns)

        return (lax.fori_loop(0, ROWS, row, v if step is softmax else b) ** 2).sum()

    gradient = ferrule.grad(loss, (0, 1))
    text = ferrule.jit(gradient).lower(V, B).as_text()
    assert int(re.search(r"scratch: (\d+)", text)[1]) < ROWS * V.nbytes / 10
    with expression_pool():
        routine = loop_ir(ferrule.make_program(gradient)(V, B))
        loops = [each for each in statements_in(routine.body) if isinstance(each, Loop)]
        nests = [nest for loop in loops for nest in nests_in(loop.body)]
        long = [nest for nest in nests if any(c.extent >= ROWS for c in nest.counters)]
        assert long and all(map(bounds_of, long))


@pytest.mark.slow
@STEPS
@pytest.mark.parametrize(("sweeps", "reverse"), [(1, False), (3, True)])
def test_gradients_agree_with_differences(step, sweeps, reverse):
    loss, directions = loss_of(step, sweeps, reverse), (V[::-1], B[::-1])
    gradients = ferrule.jit(ferrule.grad(loss, (0, 1)))(V, B)
    expected = difference_quotient(ferrule.jit(loss), (V, B), directions)
    assert np.isclose(sum(map(np.vdot, gradients, directions)), expected, rtol=1e-6)


@pytest.mark.slow
def test_undone_updates_under_further_transformations():
    gradient = ferrule.grad(loss_of(gauss_seidel), 1)

    def size(v, b):
        return (gradient(v, b) ** 2).sum()

    expected = difference_quotient(ferrule.jit(size), (V, B), (V[::-1], None))
    assert np.isclose(ferrule.jit(ferrule.grad(size))(V, B) @ V[::-1], expected, rtol=1e-6)
    batched = ferrule.jit(ferrule.vmap(gradient, (None, 0)))(V, np.stack([-B, B]))
    assert np.allclose(batched[1], ferrule.jit(gradient, backend="xla")(V, B))
