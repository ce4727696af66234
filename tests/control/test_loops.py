"""Loops: their conventions, symbolic and zero lengths, and where they run."""

import numpy as np
import pytest
from transforms.support import assert_close, equations, every_mode, replayed

import ferrule
import ferrule.numpy as fnp
from ferrule import grad, lax, vmap
from ferrule.core import hooks
from ferrule.core.dims import symbol
from ferrule.core.evaluate import specialize
from ferrule.core.verify import verify

X = np.array([1.0, 2.0, 3.0, 4.0, 5.0])
X32 = X.astype(np.float32)


@every_mode
def test_scan_over_trees_in_either_direction(run):
    def f(xs, reverse):
        def step(carry, row):
            return {"sum": carry["sum"] + row[0] * row[1]}, [carry["sum"], None]

        return lax.scan(step, {"sum": 0}, (xs, xs), reverse=reverse, unroll=2)

    assert_close(run(lambda xs: f(xs, False))(X), (55.0, np.array([0, 1, 5, 14, 30])))
    assert_close(run(lambda xs: f(xs, True))(X), (55.0, np.array([54, 50, 41, 25, 0])))
    assert lax.scan(lambda c, _: (None, None), None, length=3) == (None, None)


@every_mode
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_of_no_steps(run, reverse):
    def f(c, xs):
        return lax.scan(lambda c, x: (c * x, fnp.outer(c, x)), c, xs, reverse=reverse)

    start, none = X[:2], np.zeros((0, 2))
    assert_close(run(f)(start, none), (start, np.zeros((0, 2, 2))))
    gradient = grad(lambda c, xs: (f(c, xs)[0] ** 2).sum(), (0, 1))
    assert_close(run(gradient)(start, none), (2 * start, none))


@every_mode
def test_a_bounds_check_does_not_leave_a_loop_of_no_steps(run):
    def f(w, i):
        return lax.fori_loop(0, 0, lambda _, c: c * fnp.sin(w[i[0]]), w.sum())

    assert_close(run(grad(f))(X, fnp.asarray([99])), np.ones(5))


@every_mode
def test_a_weak_carry_takes_the_dtype_of_its_partner(run):
    def f(xs):
        total, before = lax.scan(lambda c, x: (c + x, c), 0, xs)
        reset = lax.while_loop(lambda c: c > 0, lambda c: 0, xs[0])
        chained = lax.fori_loop(0, 3, lambda i, c: (c[1], xs[0] * i), (0.0, 0.0))
        return total, before, reset, chained

    assert {x.dtype for x in ferrule.tree.leaves(run(f)(X32))} == {np.dtype(np.float32)}
    with ferrule.disable_jit():
        assert lax.scan(lambda c, x: (c + x, c), 0, X32)[1].dtype == np.float32
    assert not lax.fori_loop(0, 2, lambda i, c: c + 1, 0.0).weak


@every_mode
def test_fori_loop_bounds(run):
    def total(lower, upper):
        return lax.fori_loop(lower, upper, lambda i, c: c + i, 0)

    assert run(total)(2, 5) == 9
    assert run(total)(5, 2) == total(5, 2) == 0
    assert run(total)(np.int32(2), 5).dtype == np.int32
    assert_close(run(vmap(total))(np.array([0, 2, 4]), np.array([3, 5, 1])), np.array([3, 9, 0]))


def test_fori_loop_with_bounds_known_while_tracing_is_a_scan():
    def f(x):
        return lax.fori_loop(0, fnp.array([1, 2]).sum(), lambda i, c: c * x, 1.0)

    assert equations(ferrule.make_program(f)(2.0), "scan")
    assert replayed(grad(f))(2.0) == 12.0


@pytest.mark.parametrize("batch_size", [None, 0, 1, 2, 5, 7])
def test_map_in_batches(batch_size):
    got = lax.map(lambda row: {"y": row[0] * row[1]}, (X, np.ones((5, 2))), batch_size=batch_size)
    assert_close(got["y"], np.outer(X, np.ones(2)))


@every_mode
def test_grad_passes_a_while_loop_that_it_need_not_differentiate(run):
    def f(x):
        count = lax.while_loop(lambda c: c[1] < 20, lambda c: (c[0] + 1, c[1] * x), (0, x))[0]
        return x * count

    assert run(grad(f))(3.0) == 2.0


def decay(rate, xs):
    final, ys = lax.scan(lambda c, x: (fnp.tanh(rate * c + x), c), 0.0, xs)
    extra = lax.fori_loop(0, xs.shape[0], lambda i, c: c + rate * xs[i], 0.0)
    return final + ys.sum() + extra + lax.map(lambda x: x * rate, xs, batch_size=2).sum()


@pytest.mark.parametrize("length", [0, 1, 5])
def test_a_scan_of_symbolic_length_under_grad_and_vmap(length):
    def f(rate, batch):
        each = vmap(grad(decay, (0, 1)), (None, 0))(rate, batch)
        return each, grad(lambda r: vmap(decay, (None, 0))(r, batch).sum())(rate)

    like = ferrule.ShapeDtypeStruct((symbol("b"), symbol("n")), np.float64)
    program = ferrule.make_program(f)(0.5, like)
    verify(program)
    batch = np.stack([X, -X])[:, :length]
    got = ferrule.eval_program(specialize(program, {"b": 2, "n": length}), 0.5, batch)
    assert_close(got, f(0.5, batch))


def test_one_compilation_of_a_scan_serves_every_length():
    each = vmap(grad(decay, (0, 1)), (None, 0))
    compiled = ferrule.jit(each, shapes=(None, "b, n"))
    for length in (5, 0, 2):
        batch = np.stack([X, -X])[:, :length]
        assert_close(compiled(0.5, batch), each(0.5, batch))


def test_a_custom_rule_of_symbolic_size_survives_specializing():
    f = ferrule.custom_vjp(lambda x: x.sum())
    f.defvjp(lambda x: (x.sum(), x), lambda x, g: (g * fnp.arange(x.shape[0]),))
    like = ferrule.ShapeDtypeStruct((symbol("n"),), np.float64)
    program = specialize(ferrule.make_program(f)(like), {"n": 5})
    assert_close(grad(lambda x: ferrule.eval_program(program, x)[0])(X), np.arange(5.0))


@pytest.mark.parametrize(("steps", "compilations"), [(10, 0), (5000, 1)])
def test_only_long_eager_loops_are_compiled(steps, compilations, monkeypatch):
    ran, runner = [], hooks.program_runners["cpu"]
    monkeypatch.setitem(hooks.program_runners, "cpu", lambda p, xs: ran.append(p) or runner(p, xs))
    assert lax.fori_loop(0, steps, lambda i, c: c + 2, 0) == 2 * steps
    assert lax.while_loop(lambda c: c < steps, lambda c: c + 1, 0) == steps
    assert len(ran) == 2 * compilations


def test_with_jit_disabled_bodies_see_values():
    seen = []

    def note(x):
        seen.append(int(x))
        return x + 1

    with ferrule.disable_jit():
        lax.scan(lambda c, x: (c, note(x)), None, X[:2], reverse=True)
        lax.fori_loop(3, 5, lambda i, c: note(i), 0)
        lax.while_loop(lambda c: c < 7, note, 5)
        assert grad(lambda x: lax.cond(x > 0, note, pytest.fail, x))(7.0) == 1.0
        assert seen == [2, 1, 3, 4, 5, 6, 7]
        # What Python cannot decide is staged after all.
        halve = vmap(lambda x: lax.while_loop(lambda v: v > 1, lambda v: v / 2, x))
        assert_close(halve(X[:3]), np.array([1, 1, 0.75]))
        assert equations(ferrule.make_program(lambda xs: lax.map(fnp.sin, xs))(X), "scan")
