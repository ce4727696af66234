"""Reverse mode through loops of unknown length, against Python loops and closed forms."""

import functools
import gc
import math
import weakref

import numpy as np
import pytest
from transforms.support import (
    Recorder,
    assert_close,
    compiled,
    eager,
    equations,
    every_mode,
    inside_jit_or_not,
    replayed,
)

import ferrule
import ferrule.numpy as fnp
from ferrule import grad, hessian, jacfwd, jacrev, jit, lax, vmap
from ferrule.control import revolve
from ferrule.interpreters import find_by_value, plant, reap, sow
from ferrule.jitting.runner import executable_of
from ferrule.primitives import stacks

X = np.array([0.3, 0.8])
W = np.array([[0.9, -0.4], [0.3, 1.1]])


def python_while(test, body, value):
    while test(value):
        value = body(value)
    return value


def growing(loop, x, through=eager):
    def step(carry):
        total, v = carry
        return total + fnp.sum(v * v) + x[0], through(fnp.sin(W @ v)) * x + 0.2

    total, v = loop(lambda carry: carry[0] < 2.0, step, (x[1], x))
    return total * v.sum()


def nested(loop, x, through=eager):
    def step(carry):
        return carry[0] + 1, fnp.cos(growing(loop, carry[1], through) * x)

    return loop(lambda carry: carry[0] < 2, step, (0, x))[1].prod()


def in_a_scan(loop, x, through=eager):
    if loop is python_while:
        return growing(loop, x * growing(loop, x, through) / 2, through)
    return lax.fori_loop(0, 2, lambda i, c: growing(loop, x * c / 2, through), 2.0)


def in_a_branch(loop, x, through=eager):
    if loop is python_while:
        return growing(loop, x, through) if x[0] > 0.2 else x.sum()
    return lax.cond(x[0] > 0.2, lambda: growing(loop, x, through), x.sum)


def in_a_checkpoint(loop, x, through=eager):
    wrap = eager if loop is python_while else ferrule.checkpoint
    return wrap(lambda x: growing(loop, x, through))(x)


def of_no_steps(loop, x, through=eager):
    return loop(lambda v: v[0] > 5, lambda v: through(fnp.log(v - 5)) * fnp.sqrt(-x), x * x).sum()


PROGRAMS = [growing, nested, in_a_scan, in_a_branch, in_a_checkpoint, of_no_steps]
BATCH = np.array([X, [0.1, 0.2], [0.9, 2.5]])


def pair(program, **options):
    return lambda x: program(lax.while_loop, x, **options), lambda x: program(python_while, x)


@inside_jit_or_not
@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients(program, wrap):
    f, reference = pair(program)
    assert_close(wrap(ferrule.value_and_grad(f))(X), ferrule.value_and_grad(reference)(X))


@pytest.mark.parametrize("program", PROGRAMS)
def test_examples_that_stop_at_different_steps(program):
    f, reference = pair(program)
    expected = np.array([grad(reference)(x) for x in BATCH])
    assert_close(replayed(vmap(grad(f)))(BATCH), expected)
    assert_close(replayed(grad(lambda xs: vmap(f)(xs).sum()))(BATCH), expected)


HIGHER = {
    "hessian": hessian,
    "rev of rev": lambda f: jacrev(jacrev(f)),
    "rev of fwd": lambda f: jacrev(jacfwd(f)),
    "rev of linearize": lambda f: grad(lambda x: ferrule.linearize(f, x)[1](x)),
}


@pytest.mark.parametrize("order", HIGHER.values(), ids=HIGHER)
@pytest.mark.parametrize("with_effects", [False, True])
def test_higher_derivatives(order, with_effects):
    record, alone = Recorder(), Recorder()
    f, reference = pair(growing, through=record if with_effects else eager)
    assert_close(order(f)(X), order(reference)(X))
    if with_effects:
        growing(python_while, X, alone)
        assert_close(np.array(record.log), np.array(alone.log))


def power(x, n):
    return lax.fori_loop(0, n, lambda i, c: c * x, 1.0)


def test_compiled_higher_derivatives_of_long_loops():
    x, counts = 1.0001, np.array([0, 1, 700, 5000])
    second = counts * (counts - 1) * x ** (counts - 2.0)
    assert_close(jit(vmap(grad(grad(power)), (None, 0)))(x, counts), second)
    assert_close(jit(vmap(hessian(power), (None, 0)))(x, counts), second)


@pytest.mark.slow
def test_a_third_derivative_in_reverse_mode():
    assert_close(replayed(grad(grad(grad(power))))(1.5, 4), 24 * 1.5)


def test_every_count_with_few_checkpoints(monkeypatch):
    monkeypatch.setattr(revolve, "TO_RUN", revolve.TO_RUN._replace(checkpoints=3, rows=1))

    def f(x, n):
        return lax.fori_loop(0, n, lambda i, c: c + 0.01 * fnp.sin(c * x + i), x)

    backward, forward = jit(grad(f)), jit(jacfwd(f))
    for count in [*range(70), 997, 50_000]:
        assert_close(backward(0.7, count), forward(0.7, count), 1e-8)


def test_a_million_steps_in_fixed_memory_and_no_python():
    gradient = jit(grad(power))
    assert_close(gradient(1 + 1e-7, 10**6), 10**6 * (1 + 1e-7) ** (10**6 - 1))
    assert_close(grad(lambda x: jit(power)(x, 10**6))(1.0), 1e6)
    assert not executable_of(ferrule.make_program(gradient)(1.0, 5))._calls


@pytest.mark.parametrize("count", [3, 500, 20_000])
def test_no_step_is_run_more_than_a_few_times(count):
    calls = []
    counted = ferrule.Primitive("counted")
    counted.def_impl(lambda x: calls.append(1) or x)
    counted.def_abstract_eval(lambda x: x)
    counted.def_jvp(lambda primals, tangents: (counted(*primals), tangents[0]))

    def f(x, n):
        return lax.fori_loop(0, n, lambda i, c: counted(c) * x, 1.0)

    assert jit(ferrule.value_and_grad(f))(1.0, count) == (1.0, count)
    assert len(calls) <= 3 * count


@every_mode
def test_an_example_that_is_off_raises_nothing_and_poisons_nothing(run):
    table = np.array([1.0, 2.0, 3.0, 4.0])

    def f(w, start):
        def step(carry):
            i, total = carry
            return i + 1, total + fnp.log(w * (4.0 - i)) * fnp.asarray(table)[i]

        return lax.while_loop(lambda carry: carry[0] < 4, step, (start, 0.0))[1]

    starts = np.array([0, 3, 9])
    assert_close(run(vmap(grad(f), (None, 0)))(2.0, starts), np.array([5.0, 2.0, 0.0]))
    assert_close(run(grad(lambda w: vmap(f, (None, 0))(w, starts).sum()))(2.0), 7.0)


def _root_step(w, x, left):
    """Its derivative is infinite when no steps are `left`."""
    return fnp.sqrt(w * x * left) + fnp.sin(x)


def _stopping(w, x, n):
    return lax.fori_loop(0, n, lambda i, x: _root_step(w, x, n - i), x)


def _stopping_with_an_effect(w, x, n):
    def step(i, x):
        return _root_step(w, x, n - i) * ferrule.io_callback(lambda: np.float64(1), X[0])

    return lax.fori_loop(0, n, step, x)


def _held_by_where(w, x, n):
    def step(carry):
        i, x = carry
        return i + 1, fnp.where(i < n, _root_step(w, x, n - i), x)

    return lax.while_loop(lambda carry: carry[0] < 3, step, (0, x))[1]


def _held_in_a_checkpointed_scan(w, x, n):
    def step(i, x):
        return lax.cond(i < n, _root_step, lambda w, x, left: x, w, x, n - i)

    return lax.fori_loop(0, 3, step, x, checkpoint=True)


@pytest.mark.parametrize(
    "loop", [_stopping, _stopping_with_an_effect, _held_by_where, _held_in_a_checkpointed_scan]
)
def test_an_example_that_is_off_poisons_no_second_reverse_pass(loop):
    counts = np.array([0, 1, 3])

    def batched(w):
        return vmap(loop, (None, 0, 0))(w, w * (counts + 1), counts).prod()

    def plain(w):
        total = 1.0
        for n in counts:
            x = w * (n + 1)
            for left in range(n, 0, -1):
                x = np.sqrt(w * x * left) + np.sin(x)
            total *= x
        return total

    h = 1e-4
    curvature = (plain(0.7 + h) - 2 * plain(0.7) + plain(0.7 - h)) / h**2
    np.testing.assert_allclose(grad(grad(batched))(0.7), curvature, rtol=1e-5)


@pytest.mark.parametrize("wrap", [eager, jit])
@pytest.mark.slow
def test_a_loop_of_no_steps_poisons_no_second_reverse_pass(wrap):
    def f(x, n):
        return fnp.sin(lax.fori_loop(0, n, lambda i, c: fnp.sin(c * fnp.sqrt(-x)), x))

    assert_close(grad(grad(wrap(f)))(0.7, 0), -np.sin(0.7))
    assert_close(grad(grad(grad(wrap(f))))(0.7, 0), -np.cos(0.7))


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.slow
def test_nor_does_a_scan_whose_symbolic_length_is_zero(checkpoint):
    def f(x, rows):
        def step(c, row):
            return fnp.sin(c * fnp.sqrt(x)) + row, None

        return fnp.sin(lax.scan(step, x, rows, checkpoint=checkpoint)[0])

    curvature = jit(grad(grad(f)), shapes=("", "n"))
    assert_close(curvature(-0.7, np.ones(0)), np.sin(0.7))
    assert_close(curvature(0.7, np.ones(1)), grad(grad(f))(0.7, np.ones(1)))
    assert_close(jit(grad(grad(grad(f))), shapes=("", "n"))(-0.7, np.ones(0)), -np.cos(0.7))


def test_a_shared_count_inside_a_batched_branch():
    def f(w, x, n):
        def roots():
            return lax.fori_loop(0, n, lambda i, c: w * fnp.sqrt(c), x)

        return lax.cond(x > 0, roots, lambda: 0.0)

    def total(w, n):
        return vmap(f, (None, 0, None))(w, np.array([16.0, -1.0]), n).sum()

    assert_close(replayed(grad(total))(1.0, 2), 3.0)  # of 2 * w**1.5


@inside_jit_or_not
@pytest.mark.parametrize("with_effects", [False, True])
def test_a_derivative_may_be_applied_many_times(wrap, with_effects):
    f, reference = pair(growing, through=Recorder() if with_effects else eager)
    expected = grad(reference)(X)
    pull, push = ferrule.vjp(wrap(f), X)[1], ferrule.linearize(wrap(f), X)[1]
    assert_close((pull(1.0), pull(2.0)), (expected, 2 * expected))
    assert_close(vmap(pull)(X)[0], np.outer(X, expected))
    assert_close(vmap(push)(np.eye(2)), expected)
    assert_close(ferrule.linear_transpose(push, X)(1.0), expected)


def test_transposing_a_linear_loop():
    def f(x):
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, W @ c[1]), (0, x))[1]

    assert_close(ferrule.linear_transpose(f, X)(X), np.linalg.matrix_power(W.T, 3) @ X)
    with pytest.raises(TypeError, match="linear"):
        ferrule.linear_transpose(lambda x: lax.while_loop(lambda c: c < 9, fnp.negative, x), 1.0)(
            1.0
        )


def test_one_compilation_serves_every_size():
    gradient = jit(
        grad(lambda x, n: lax.fori_loop(0, n, lambda i, c: c * x, x).sum()), shapes=("m", None)
    )
    for size, count in [(3, 4), (0, 2), (5000, 300), (1, 0)]:
        x = np.linspace(0.99, 1.0, size)
        assert_close(gradient(x, count), (count + 1) * x**count)


@inside_jit_or_not
@pytest.mark.parametrize("program", PROGRAMS[:-1])
def test_effects_with_results_run_once(program, wrap):
    record, alone = Recorder(), Recorder()
    f, reference = pair(program, through=record)
    assert_close(wrap(grad(f))(X), grad(reference)(X))
    program(python_while, X, alone)
    assert_close(np.array(record.log), np.array(alone.log))


def test_effects_run_once_in_each_example_that_is_on():
    record, alone = Recorder(), Recorder()
    f, reference = pair(growing, through=record)
    expected = np.array([grad(reference)(x) for x in BATCH])
    for x in BATCH:
        growing(python_while, x, alone)
    for gradient in (vmap(grad(f)), grad(lambda xs: vmap(f)(xs).sum())):
        record.log.clear()
        assert_close(gradient(BATCH), expected)
        assert_close(np.array(sorted(record.log)), np.array(sorted(alone.log)))


@inside_jit_or_not
def test_effects_without_results_need_no_stack(wrap):
    log = []

    def test(c):
        ferrule.debug.callback(lambda c: log.append(("test", float(c))), c)
        return c < 5

    def f(x):
        def noisy(c):
            ferrule.debug.callback(lambda c: log.append(("body", float(c))), c)
            return c * x

        return lax.while_loop(test, lambda c: lax.cond(c > 0, noisy, eager, c), x)

    assert wrap(grad(f))(2.0) == 12.0
    assert log == [("test", 2), ("body", 2), ("test", 4), ("body", 4), ("test", 8)]
    assert not equations(ferrule.make_program(grad(f))(2.0), "push")


@inside_jit_or_not
def test_a_loop_fed_and_stopped_from_outside(wrap):
    feed = [2.0, 3.0, 5.0]

    def f(x):
        def more(_):
            return ferrule.io_callback(lambda: np.bool_(len(feed)), np.False_)

        return lax.while_loop(more, lambda c: c * x * ferrule.io_callback(feed.pop, X[0]), 1.0)

    assert wrap(grad(f))(2.0) == 360.0


def test_a_stack_goes_with_its_pullback_and_after_an_error(monkeypatch):
    def f(x, i):
        return growing(lax.while_loop, x, Recorder()) * x[i]

    freed, release = [], stacks._release
    monkeypatch.setattr(stacks, "_release", lambda arena: freed.append(release(arena)))
    _, pull = ferrule.vjp(lambda x: jit(f)(x, 0), X)
    gc.collect()
    assert not freed
    del pull
    assert len(freed) == 1
    with pytest.raises(IndexError):
        jit(grad(f))(X, 7)
    gc.collect()
    assert len(freed) == 2


def test_a_compiled_stack_calls_no_python():
    def f(x):
        return growing(lax.while_loop, x, Recorder())

    text = jit(grad(f)).lower(X).as_text()
    assert "push" in text and "python push" not in text and "python pop" not in text


@pytest.mark.parametrize("wrap", [eager, jit, functools.partial(jit, backend="xla")])
def test_reverse_mode_over_two_uses_of_a_stack(wrap):
    def twice(loop, through):
        def product(x):
            pull = ferrule.vjp(lambda x: growing(loop, x, through), x)[1]
            return (pull(1.0)[0] * pull(2.0)[0]).sum()

        return product

    expected = grad(twice(python_while, eager))(X)
    assert_close(wrap(grad(twice(lax.while_loop, Recorder())))(X), expected)


@inside_jit_or_not
@pytest.mark.parametrize("order", [3, 4])
def test_any_order_through_a_loop_with_effects(order, wrap):
    feed = []

    def f(x):
        def step(c):
            rate = ferrule.io_callback(lambda: np.float64(feed.pop()), X[0])
            return c[0] + 1, c[1] * x * rate

        return lax.while_loop(lambda c: c[0] < 5, step, (0, 1.0))[1]

    feed += [1, 2, 3, 4, 5]
    derivative = functools.reduce(lambda f, _: grad(f), range(order), f)
    assert_close(wrap(derivative)(2.0), 120 * math.perm(5, order) * 2.0 ** (5 - order))
    assert not feed


@pytest.mark.parametrize("derive", [grad, lambda f: jit(grad(f)), lambda f: grad(jit(f))])
def test_an_opaque_pullback_is_made_once_a_step(derive):
    made = []

    class Factors:
        def __init__(self, x):
            self.derivative = np.cos(np.asarray(x))
            made.append(weakref.ref(self))

        def __call__(self, g):
            return (self.derivative * np.asarray(g),)

    sine = ferrule.Primitive("sine")
    sine.def_impl(np.sin)
    sine.def_abstract_eval(lambda x: x)
    sine.def_vjp(lambda x: (np.sin(np.asarray(x)), Factors(x)))

    def f(x, sin=sine):
        return lax.while_loop(lambda c: c[0] < 4, lambda c: (c[0] + 1, sin(c[1])), (0, x))[1]

    assert_close(derive(f)(0.5), jacfwd(lambda x: f(x, fnp.sin))(0.5))
    gc.collect()
    assert [ref() for ref in made] == [None] * 4


@every_mode
def test_a_custom_rule_in_the_body(run):
    clipped = ferrule.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (fnp.clip(g, -5, 5),))
    assert (
        run(grad(lambda x: lax.while_loop(lambda c: c < 50, lambda c: 3 * clipped(c), x)))(1.0) == 5
    )


@inside_jit_or_not
def test_interpreters_reach_into_the_gradient(wrap):
    def f(x):
        def step(c):
            return c[0] + 1, c[1] * sow(x, tag="t", name="rate", mode="clobber")

        return lax.while_loop(lambda c: c[0] < 3, step, (0, x))[1]

    assert wrap(reap(grad(f), tag="t"))(2.0)["rate"] == 2.0
    assert wrap(grad(lambda x: plant(f, tag="t")({"rate": 3.0}, x)))(2.0) == 27.0
    assert compiled(grad(lambda x: reap(f, tag="t")(x)["rate"]))(2.0) == 1.0


def test_a_search_meets_no_unwritten_memory(monkeypatch):
    def spoiled(type):
        return fnp.full(type.shape, np.nan if type.dtype.kind == "f" else 0, type.dtype)

    monkeypatch.setattr(revolve, "TO_RUN", revolve.TO_RUN._replace(allocate=spoiled))
    assert find_by_value(jit(grad(power)), [np.nan])(2.0, 3) == 12.0


def test_a_complex_loop():
    assert jit(grad(power, holomorphic=True))(1j, 3) == -3


def test_xla_needs_no_custom_call():
    gradient = jit(vmap(grad(power)), backend="xla")
    args = np.array([2.0, 1.0]), np.array([3, 10_000])
    assert gradient(*args).tolist() == [12.0, 10_000.0]
    assert "custom_call" not in gradient.lower(*args).as_text()
