"""Branches, and the examples that a batched branch or loop switches off."""

import numpy as np
import pytest
from transforms.support import Recorder, assert_close, compiled, eager, equations, every_mode

import ferrule
import ferrule.numpy as fnp
from ferrule import grad, lax, vmap

X = np.array([4.0, -1.0, 9.0])
TABLE = fnp.asarray([10.0, 20.0, 30.0])


@every_mode
def test_predicates_indices_and_operands(run):
    choose = run(lambda p: lax.cond(p, lambda t: t["a"], lambda t: -t["a"], operand={"a": X}))
    assert_close([choose(True), choose(0.5), choose(0)], [X, X, -X])
    pick = run(lambda i: lax.switch(i, [lambda: 0, lambda: 1, lambda: 2]))
    assert [pick(i) for i in (-5, 1, 9, np.uint64(2**63))] == [0, 1, 2, 2]
    each = vmap(lambda i: lax.switch(i, [lambda: 0, lambda: 1, lambda: 2]))
    assert_close(run(each)(np.array([-5, 1, 9])), np.array([0, 1, 2]))
    assert run(lambda p: lax.cond(p, lambda: None, lambda: None))(True) is None


@every_mode
def test_a_weak_result_takes_the_dtype_of_its_partner(run):
    assert run(lambda x: lax.cond(x > 0, lambda: 0, lambda: x))(np.float32(1)).dtype == np.float32
    assert run(lambda x: lax.cond(x > 0, lambda: 1, lambda: 0.5))(1.0).dtype == np.float64


def test_a_shared_predicate_stays_a_branch_under_vmap():
    f = vmap(lambda p, x: lax.cond(p, fnp.sin, fnp.cos, x), (None, 0))
    assert equations(ferrule.make_program(f)(True, X), "cond")


def custom(f):
    wrapped = ferrule.custom_vjp(f)
    wrapped.defvjp(lambda *xs: (f(*xs), xs), lambda xs, g: ferrule.vjp(f, *xs)[1](g))
    return wrapped


def in_scan(f):
    return lambda *xs: lax.scan(lambda c, _: (c + f(*xs), None), 0.0, length=1)[0]


def in_cond(f):
    return lambda *xs: lax.cond(True, f, lambda *_: 0.0, *xs)


def in_vmap(f):
    return lambda *xs: vmap(f)(*(fnp.asarray(x)[None] for x in xs))[0]


nested = pytest.mark.parametrize(
    "nest", [eager, compiled, ferrule.checkpoint, custom, in_scan, in_cond, in_vmap]
)


@every_mode
@nested
def test_an_off_example_raises_nothing(run, nest):
    read = nest(lambda i: TABLE[i])

    @run
    def f(indices, limit, shared):
        def one(i):
            return lax.cond(i < limit, lambda s: read(i) + read(s), lambda s: 0.0, shared)

        return vmap(one)(indices)

    indices = np.array([1, 7, 2])
    assert_close(f(indices, 3, 0), np.array([30.0, 0.0, 40.0]))
    assert_close(f(indices, 0, 99), np.zeros(3))
    for arguments in [(8, 0), (3, 99)]:
        with pytest.raises(IndexError):
            f(indices, *arguments)


@every_mode
@nested
def test_an_off_example_has_no_effect(run, nest):
    record = Recorder()
    noisy = nest(lambda x: record(x) * record(0.5))
    f = vmap(lambda x: lax.cond(x > 0, noisy, lambda v: v, x))
    assert_close(run(f)(X), np.array([2.0, -1.0, 4.5]))
    assert record.log == [4.0, 9.0, 0.5, 0.5]


@every_mode
def test_a_finished_example_neither_raises_nor_has_effects(run):
    record = Recorder()

    def total_from(start):
        def step(c):
            return c[0] + 1, c[1] + record(TABLE[c[0]])

        return lax.while_loop(lambda c: c[0] < 3, step, (start, 0.0))[1]

    assert_close(run(vmap(total_from))(np.array([2, 5, 0])), np.array([30.0, 0.0, 60.0]))
    assert record.log == [30.0, 10.0, 20.0, 30.0]


@every_mode
def test_an_off_example_keeps_no_loop_running(run):
    def double(x):
        return lax.while_loop(lambda v: v < 10, lambda v: v * 2, x)  # endless unless x > 0

    def f(x, shared):
        return lax.cond(x > 0, double, abs, x) + lax.cond(x > 99, double, abs, shared)

    assert_close(run(vmap(f, (0, None)))(X, -1.0), np.array([17.0, 2.0, 19.0]))


@every_mode
def test_a_kernel_skips_off_examples_in_both_passes(run):
    def positive_only(impl):
        p = ferrule.Primitive("positive_only")
        p.def_impl(lambda x, *rest: impl(x, *rest) if (x > 0).all() else 1 / 0)
        p.def_abstract_eval(lambda x, *rest: x)
        p.def_batching(lambda xs, axes: (p(*xs), 0))
        return p

    root, derivative = positive_only(np.sqrt), positive_only(lambda x, g: g / (2 * np.sqrt(x)))
    root.def_vjp(lambda x: (root(x), lambda g: (derivative(x, g),)))

    def f(xs, shared):
        each = vmap(lambda x: lax.cond(x > 0, root, abs, x) + lax.cond(x > 99, root, abs, shared))
        return each(xs).sum()

    assert_close(run(grad(f))(X, -1.0), np.array([1 / 4, -1, 1 / 6]))


W = np.array([[1.0, 2.0], [3.0, 4.0]])

# Functions of an example `x` and shared weights `w` that give NaN where x < 0.
SINGULAR = {
    "elementwise": lambda x, w: (fnp.sqrt(x) * w).sum(),
    "product": lambda x, w: (w @ fnp.stack([fnp.log(x), x])).sum() * fnp.sqrt(x),
    "before a running sum": lambda x, w: fnp.cumsum(fnp.sqrt(x * w[0])).sum(),
    "before a gather": lambda x, w: fnp.sqrt(x * w[0])[(x > 5).astype(int)],
    "weights by index": lambda x, w: w[(x > 5).astype(int), 0] * fnp.sqrt(x),
    "carry": lambda x, w: lax.fori_loop(0, 2, lambda i, c: c * w[i, i] * fnp.sqrt(x), w[0, 1]),
}


@pytest.mark.parametrize("name", SINGULAR)
@nested
def test_an_off_example_does_not_poison_a_gradient(name, nest):
    def loss(xs, w):
        branch = nest(SINGULAR[name])
        return vmap(lambda x: lax.cond(x > 0, branch, lambda *_: 0.0, x, w))(xs).sum()

    first, last = (grad(SINGULAR[name], (0, 1))(x, W) for x in X[::2])
    assert_close(grad(loss, (0, 1))(X, W), (np.array([first[0], 0, last[0]]), first[1] + last[1]))


@every_mode
def test_a_branch_that_no_example_takes_does_not_poison_the_weights(run):
    def loss(w, xs):
        return vmap(lambda x: lax.cond(x[0] > 9, lambda: fnp.sqrt(-w) @ x, lambda: w @ x))(xs).sum()

    assert_close(run(grad(loss))(W, W), np.ones((2, 1)) * W.sum(0))


def test_one_array_may_be_the_residual_of_two_operands():
    def cube_or_square(x):
        return lax.cond(x > 0, lambda a, b: a * a * b, lambda a, b: a * b, x, x)

    assert [grad(cube_or_square)(x) for x in (2.0, -2.0)] == [12, -4]
    assert [grad(grad(cube_or_square))(x) for x in (3.0, -3.0)] == [18, 2]
