"""Derivatives of a solve by Taylor's theorem, and every transformation against a plain loop."""

import itertools

import numpy as np
import pytest
from frameworks.fenics_tests.problems import (
    CASES,
    assert_close,
    loss_of,
    nonlinear,
    poisson,
    random_like,
    shared,
    transport,
)

import ferrule
from ferrule import lax

COMPILERS = {
    "eager": lambda f: f,
    "cpu": ferrule.jit,
    "xla": lambda f: ferrule.jit(f, backend="xla"),
}
compilers = pytest.mark.parametrize("compile", COMPILERS.values(), ids=COMPILERS)


def dot(xs, ys):
    return sum(np.vdot(x, y) for x, y in zip(xs, ys, strict=True))


@pytest.mark.parametrize("make", CASES)
def test_taylor_remainders_have_orders_two_and_three(make):
    problem, solve = shared(make)
    loss, point = loss_of(solve), problem.arrays
    direction = random_like(point, 1, -1, 1)
    gradient, bend = ferrule.jvp(ferrule.grad(loss, range(len(point))), point, direction)
    steps = 0.004 / 2 ** np.arange(4)
    moved = [loss(*(x + h * d for x, d in zip(point, direction, strict=True))) for h in steps]
    first = np.array(moved) - loss(*point) - steps * dot(gradient, direction)
    second = first - steps**2 / 2 * dot(bend, direction)
    for remainders, order in ((first, 2), (second, 3)):
        np.testing.assert_allclose(np.log2(remainders[:-1] / remainders[1:]), order, atol=0.1)


@pytest.mark.parametrize("make", [transport, nonlinear])
def test_every_nesting_of_modes_to_second_order(make):
    problem, solve = shared(make)
    ferrule.testing.check_grads(solve, problem.arrays, order=2)


@pytest.mark.parametrize("make", CASES)
def test_each_control_alone(make):
    problem, solve = shared(make)
    for number, x in enumerate(problem.arrays):

        def varied(x, number=number):
            return solve(*problem.arrays[:number], x, *problem.arrays[number + 1 :])

        ferrule.testing.check_grads(varied, (x,), order=1)


def test_third_derivatives():
    problem, solve = shared(nonlinear)
    ferrule.testing.check_grads(lambda c: solve(problem.arrays[0], c), (0.7,), order=3)


@compilers
def test_hessians_by_every_route(compile):
    problem, solve = shared(nonlinear)
    loss, (k, c) = loss_of(solve), problem.arrays
    gradient = ferrule.grad(loss)
    expected = np.array([gradient(k + e, c) - gradient(k - e, c) for e in 1e-5 * np.eye(k.size)])
    assert_close(compile(ferrule.hessian(loss))(k, c), expected / 2e-5, 1e-6)
    for outer, inner in itertools.product([ferrule.jacfwd, ferrule.jacrev], repeat=2):
        assert_close(compile(outer(inner(loss)))(k, c), expected / 2e-5, 1e-6)


@compilers
@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (1, None, -1, None), (None, 1, None, 0)])
def test_batches(axes, compile):
    problem, solve = shared(transport)
    examples = [
        [x if axis is None else y for x, y, axis in zip(problem.arrays, own, axes, strict=True)]
        for own in (random_like(problem.arrays, seed) for seed in range(3))
    ]
    batch = [
        column[0] if axis is None else np.stack(column, axis)
        for column, axis in zip(zip(*examples, strict=True), axes, strict=True)
    ]
    for function in (solve, ferrule.grad(loss_of(solve))):
        expected = np.stack([function(*example) for example in examples], axis=1)
        assert_close(compile(ferrule.vmap(function, axes, 1))(*batch), expected)
    losses, everything = ferrule.vmap(loss_of(solve), axes), (0, 1, 2, 3)
    found = compile(ferrule.grad(lambda *xs: losses(*xs).sum(), everything))(*batch)
    by_example = zip(*(ferrule.grad(loss_of(solve), everything)(*x) for x in examples), strict=True)
    for total, terms, axis in zip(found, by_example, axes, strict=True):
        assert_close(total, sum(terms) if axis is None else np.stack(terms, axis))


def test_empty_and_symbolic_batches():
    problem, solve = shared(poisson)
    k, f = problem.arrays
    batched = ferrule.vmap(solve, (None, 0))
    assert batched(k, np.zeros((0, f.size))).shape == (0, f.size)
    compiled = ferrule.jit(batched, shapes=(None, f"n, {f.size}"))
    for scales in ([1.0, 2.0], [3.0, 4.0, 5.0]):
        assert_close(compiled(k, np.outer(scales, f)), np.outer(scales, solve(k, f)))


@compilers
@pytest.mark.parametrize("wrap", [lambda f: f, ferrule.checkpoint], ids=["plain", "checkpoint"])
def test_time_stepping(wrap, compile):
    problem, solve = shared(nonlinear)
    k, drive = problem.arrays[0], np.linspace(0.2, 0.6, 4)

    def scanned(k, drive):
        step = wrap(lambda u, c: (solve(k + u / 4, c, guess=u), None))
        return lax.scan(step, np.zeros_like(problem.arrays[0]), drive)[0].sum()

    def unrolled(k, drive):
        u = 0
        for c in drive:
            u = solve(k + u / 4, c)
        return u.sum()

    def derivatives(f):
        return lambda *xs: ferrule.jvp(ferrule.value_and_grad(f, (0, 1)), xs, xs)

    assert_close(compile(derivatives(scanned))(k, drive), derivatives(unrolled)(k, drive), 1e-9)


def test_a_compiled_solve_inside_other_transformations():
    problem, solve = shared(nonlinear)
    found = ferrule.hessian(loss_of(ferrule.jit(solve)), 1)(*problem.arrays)
    assert_close(found, ferrule.hessian(loss_of(solve), 1)(*problem.arrays))


@compilers
def test_an_example_that_is_switched_off_is_not_solved(compile):
    problem, solve = shared(poisson)
    k, f = problem.arrays

    def guarded(scale):
        return lax.cond(scale > 0, lambda: solve(scale * k, f).sum(), lambda: 0 * scale)

    derivatives = compile(ferrule.vmap(ferrule.grad(guarded)))(np.array([2.0, 0.0]))
    assert_close(derivatives, np.array([-solve(k, f).sum() / 4, 0]))
