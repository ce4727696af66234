"""Custom derivatives: their conventions, closures in any nesting order, and recursion."""

import functools

import numpy as np
import pytest
from transforms.support import (
    Recorder,
    assert_close,
    compiled,
    eager,
    every_mode,
    inside_jit_or_not,
    numerical_jacobian,
)

import ferrule
import ferrule.numpy as fnp
from ferrule import custom_jvp, custom_vjp, grad, jvp, lax, vmap

X = np.array([-3.0, 0.25, 2.0])


def in_scan(f):
    return lambda *args: lax.scan(lambda _, __: (f(*args), None), 0.0, length=1)[0]


def in_cond(f):
    return lambda *args: lax.cond(args[0] == args[0], f, lambda *_: 0.0, *args)


def in_vmap(f):
    return lambda *args: vmap(f)(*(fnp.stack([x, x]) for x in args)).mean()


enclosed = pytest.mark.parametrize(
    "wrap", [eager, compiled, in_scan, in_cond, in_vmap, ferrule.checkpoint]
)


def jvp_with(body, derivative):
    """A function with a custom JVP, whose rule calls the function itself."""
    f = custom_jvp(body)
    f.defjvp(lambda primals, tangents: (f(*primals), derivative(f, *primals) * tangents[0]))
    return f


def vjp_with(body, derivative):
    f = custom_vjp(body)
    f.defvjp(lambda x: (f(x), x), lambda x, g: (derivative(f, x) * g,))
    return f


either_kind = pytest.mark.parametrize("define", [jvp_with, vjp_with])


def clip_gradient(x, limit):
    identity = custom_vjp(lambda v: v)
    identity.defvjp(lambda v: (v, None), lambda _, g: (fnp.clip(g, -limit, limit),))
    return identity(x)


@enclosed
@either_kind
def test_the_rule_serves_at_every_order(wrap, define):
    f = wrap(define(fnp.exp, lambda f, x: 2 * f(x)))
    orders = [f(0.5), grad(f)(0.5), grad(grad(f))(0.5), grad(grad(grad(f)))(0.5)]
    assert_close(orders, list(np.exp(0.5) * np.array([1, 2, 4, 8])))
    assert_close(jvp(grad(f), (0.5,), (1.0,))[1], 4 * np.exp(0.5))


@enclosed
@either_kind
def test_a_rule_closes_over_a_traced_value(wrap, define):
    @wrap
    def f(x, c):
        return define(fnp.exp, lambda f, x: c * f(x))(x)

    e, cs = np.exp(0.5), np.array([2.0, 3.0])
    assert_close(grad(grad(grad(f)))(0.5, 3.0), 27 * e)
    assert_close(vmap(grad(grad(f)), (None, 0))(0.5, cs), cs**2 * e)
    assert_close(grad(grad(lambda x: vmap(f, (None, 0))(x, cs).sum()))(0.5), 13 * e)
    # By c the function is flat, but its derivative by x is not.
    assert_close(grad(f, (0, 1))(0.5, 3.0), (3 * e, 0.0))
    assert_close(grad(grad(f), 1)(0.5, 3.0), e)


@enclosed
@either_kind
def test_the_body_closes_over_a_traced_value(wrap, define):
    @wrap
    def f(x, c):
        return define(lambda x: fnp.exp(c * x), lambda f, x: 2 * c * f(x))(x)

    assert_close(grad(grad(f))(0.5, 3.0), 36 * np.exp(1.5))
    for argnums in (1, (0, 1)):
        with pytest.raises(TypeError, match="closes over a value that is being differentiated"):
            grad(f, argnums)(0.5, 3.0)


@inside_jit_or_not
def test_a_differentiated_capture_raises_even_if_the_rule_does_not_call_the_body(wrap):
    def f(x):
        g = custom_jvp(lambda v: v * x)
        g.defjvp(lambda primals, tangents: (primals[0] * x, tangents[0] * x))
        return g(x)

    with pytest.raises(TypeError, match="Pass that value as an argument"):
        grad(wrap(f))(2.0)


@inside_jit_or_not
def test_a_backward_rule_reads_a_differentiated_value_as_a_constant(wrap):
    loss = wrap(lambda x, limit: (clip_gradient(x, limit) ** 2).sum() + limit)
    assert_close(grad(loss, (0, 1))(X, 1.5), (np.clip(2 * X, -1.5, 1.5), 1.0))
    assert_close(compiled(grad(loss))(X, 1.5), np.clip(2 * X, -1.5, 1.5))


@inside_jit_or_not
def test_an_endless_family_of_rules(wrap):
    def derivative(order, scale):
        return jvp_with(
            lambda x: order + 0 * x, lambda _, x: scale * derivative(order + 1, scale)(x)
        )

    f = wrap(lambda x, scale: derivative(0, scale)(x))
    assert grad(grad(grad(f)))(1.0, 2.0) == 3 * 2**3


@inside_jit_or_not
def test_each_rule_of_a_family_closes_over_what_the_last_one_computed(wrap):
    def member(scale):
        return jvp_with(fnp.exp, lambda _, x: scale * member(scale + 1)(x))

    f = wrap(lambda x, scale: member(scale)(x))
    assert grad(grad(grad(grad(f))))(0.0, 2.0) == 2 * 3 * 4 * 5


@inside_jit_or_not
def test_rules_that_call_each_other(wrap):
    def f(x, c):
        sine, cosine = custom_jvp(fnp.sin), custom_jvp(fnp.cos)
        sine.defjvp(lambda x, t: (sine(*x), t[0] * cosine(*x)))
        cosine.defjvp(lambda x, t: (cosine(*x), -c * t[0] * sine(*x)))
        return sine(x)

    assert_close(grad(grad(grad(grad(wrap(f)))))(0.5, 3.0), 9 * np.sin(0.5))


@every_mode
def test_a_cond_in_a_rule_transposes_after_batching(run):
    ramp = custom_jvp(lambda x: fnp.where(x > 0, x * x, 0.1 * x))

    @ramp.defjvp
    def _(primals, tangents):
        (x,), (t,) = primals, tangents
        return ramp(x), lax.cond(x > 0, lambda d: 2 * x * d, lambda d: 0.1 * d, t)

    assert_close(run(grad(lambda v: vmap(ramp)(v).sum()))(X), np.where(X > 0, 2 * X, 0.1))


@either_kind
def test_outside_jit_rules_branch_on_values(define):
    f = define(lambda x: x if x > 0 else -x, lambda f, x: 5.0 if x > 0 else float(x))
    assert [grad(f)(2.0), grad(f)(-3.0)] == [5.0, -3.0]


def test_outside_jit_a_backward_rule_branches_on_its_cotangent():
    f = custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (g if g > 0 else np.float64(7),))
    assert [grad(lambda x, s=s: s * f(x))(1.0) for s in (2, -2)] == [2, 7]


def test_a_faulty_rule_matters_only_when_differentiated():
    f = compiled(jvp_with(fnp.sin, lambda f, x: 1 / 0))
    assert_close(f(1.0), np.sin(1.0))
    with pytest.raises(ZeroDivisionError):
        grad(f)(1.0)


@every_mode
def test_nondiff_arguments_keywords_and_trees(run):
    @functools.partial(custom_jvp, nondiff_argnums=(0,))
    def f(name, pair, count=2):
        return {"value": getattr(fnp, name)(pair[0]) * pair[1], "count": count}

    @f.defjvp
    def _(name, primals, tangents):
        (t, u), zero = tangents
        return f(name, *primals), {"value": len(name) * t + primals[1] * u + zero, "count": None}

    @functools.partial(custom_vjp, nondiff_argnames=("name",))
    def g(pair, name, count=2):
        return f(name, pair, count)

    g.defvjp(
        lambda pair, name, count: (g(pair, name, count), (count, "kept")),
        lambda name, saved, ct: ((len(name) * ct["value"], saved[0] * ct["value"]), None),
    )
    assert_close(run(grad(lambda p: f("sin", pair=p)["value"]))((1.0, 2.0)), (3.0, 2.0))
    assert_close(run(grad(lambda p: g(p, count=5, name="tanh")["value"]))((1.0, 2.0)), (4.0, 5.0))


@inside_jit_or_not
def test_a_traced_nondiff_argument_is_a_constant(wrap):
    f = custom_jvp(lambda c, x: c * x, nondiff_argnums=(0,))
    f.defjvp(lambda c, primals, tangents: (f(c, *primals), 2 * c * tangents[0]))
    assert grad(wrap(lambda x: f(x, x)))(3.0) == 6.0


@every_mode
def test_a_python_scalar_takes_the_cotangent_of_its_partner(run):
    f = custom_vjp(lambda x, a: x * a)
    f.defvjp(lambda x, a: (x * a, (x, a)), lambda saved, g: (g * saved[1], (g * saved[0]).sum()))
    by_x, by_a = run(grad(lambda x, a: f(x, a).sum(), (0, 1)))(X.astype(np.float32), 2.0)
    assert (by_x.dtype, by_a.dtype) == (np.float32, np.float64)
    assert_close([by_x, by_a], [np.full(3, 2), X.sum()])


@every_mode
def test_a_pullback_as_the_residual(run):
    f = custom_vjp(fnp.sin)
    f.defvjp(lambda x: ferrule.vjp(fnp.sin, x), lambda pullback, g: pullback(2 * g))
    assert_close(run(grad(lambda x: vmap(f)(x).sum()))(X), 2 * np.cos(X))


@every_mode
def test_a_nonlinear_backward_rule_applies_to_each_example(run):
    def loss(w, xs):
        return vmap(lambda x: clip_gradient(w, abs(x)) * 2)(xs).sum()

    assert run(grad(loss))(1.0, X) == 2 + 0.25 + 2


@inside_jit_or_not
def test_a_zero_tangent_does_not_run_a_backward_rule_forwards(wrap):
    frozen = custom_jvp(lambda x: x)
    frozen.defjvp(lambda primals, tangents: (primals[0], fnp.zeros_like(tangents[0])))
    assert grad(wrap(lambda x: x + clip_gradient(frozen(x), 0.1)))(2.0) == 1.0


@inside_jit_or_not
def test_a_linear_function_in_its_own_rule(wrap):
    double = custom_jvp(lambda x: 2 * x)
    double.defjvp(lambda primals, tangents: (double(*primals), double(*tangents)))
    assert grad(grad(wrap(lambda x: double(x) ** 2)))(3.0) == 8.0


@inside_jit_or_not
@pytest.mark.parametrize(
    "backward",
    [
        lambda x, g: fnp.clip(g, -1, 1),
        lambda x, g: g + x,
        lambda x, g: g * g,
        lambda x, g: 12.0,
        lambda x, g: fnp.where(g > 0, g, 0),
        lambda x, g: lax.fori_loop(0, 2, lambda i, c: c + 1, g),
        lambda x, g: lax.cond(x > 0, lambda: g, lambda: x),
    ],
)
def test_forward_mode_needs_a_linear_backward_rule(wrap, backward):
    f = custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, g: (backward(x, g),))
    assert_close(grad(wrap(f))(3.0), backward(fnp.asarray(3.0), fnp.asarray(1.0)))
    with pytest.raises(NotImplementedError, match=r"test_custom.py:\d+: .*not linear.*custom_jvp"):
        jvp(wrap(f), (3.0,), (1.0,))


@inside_jit_or_not
def test_forward_mode_accepts_adding_zeros(wrap):
    def backward(x, g):
        return (lax.fori_loop(0, 3, lambda i, c: c.at[i].add(g * x[i]), fnp.zeros(3)) + 0,)

    f = custom_vjp(lambda x: (x * x).sum() / 2)
    f.defvjp(lambda x: (f(x), x), backward)
    assert_close(ferrule.jacfwd(wrap(f))(X), X)


@pytest.mark.parametrize("wrap", [eager, compiled, in_scan, in_cond, ferrule.checkpoint])
def test_an_effect_runs_from_the_body_or_the_rule(wrap):
    record = Recorder()
    f = custom_vjp(lambda x: record(x))
    f.defvjp(lambda x: (record(x + 10) - 10, None), lambda _, g: (record(g * 100),))
    wrap(f)(1.0)
    assert record.log == [1.0]
    assert grad(wrap(f))(2.0) == 100.0
    assert record.log == [1.0, 12.0, 100.0]


@pytest.mark.parametrize("wrap", [compiled, in_scan, in_cond, ferrule.checkpoint])
def test_one_zero_operand_of_a_transposable_primitive_drops_no_tangent(wrap):
    add = ferrule.Primitive("add_both")
    add.def_impl(np.add)
    add.def_abstract_eval(lambda a, b: a)
    add.def_transpose(lambda g, a, b: (g, g))
    total = custom_jvp(lambda a, b: a + b)
    total.defjvp(lambda primals, tangents: (total(*primals), add(*tangents)))
    assert grad(wrap(total))(1.0, 2.0) == 1.0

    def shifted_solve(shift, b):
        scale = 2 + shift
        return lax.custom_linear_solve(
            lambda v: v * (2 + shift), b, lambda _, r: r / scale, symmetric=True
        )

    half = custom_jvp(lambda b: b / 2)
    half.defjvp(
        lambda primals, tangents: (half(*primals), shifted_solve(0 * primals[0], *tangents))
    )
    assert grad(wrap(half))(1.0) == 0.5


MATRIX = np.array([[3.0, 1.0, 0.2], [0.5, 4.0, 1.0], [0.0, 1.0, 5.0]])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: fnp.linalg.solve(MATRIX, x),
        lambda x: fnp.linalg.inv(MATRIX + x),
        lambda x: fnp.linalg.cholesky(MATRIX @ MATRIX.T + fnp.diag(x)),
        lambda x: ferrule.scipy.linalg.expm(MATRIX * x / 9),
        lambda x: fnp.linalg.qr(MATRIX + x / 9)[0],
        fnp.cumprod,
    ],
)
@pytest.mark.slow
def test_forward_mode_through_a_backward_rule_that_solves(f):
    wrapped = custom_vjp(lambda x: f(x))
    wrapped.defvjp(lambda x: (f(x), x), lambda x, g: ferrule.vjp(f, x)[1](g))
    np.testing.assert_allclose(ferrule.jacfwd(wrapped)(X), numerical_jacobian(f, X), atol=1e-6)


def test_linear_transpose_of_a_solve():
    (found,) = ferrule.linear_transpose(lambda b: fnp.linalg.solve(MATRIX, b), X)(X)
    assert_close(found, np.linalg.solve(MATRIX.T, X))


def test_linearize_of_a_backward_rule_that_closes_over_a_traced_value():
    def derivative(x, scale):
        f = custom_vjp(lambda x: x)
        f.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))
        return ferrule.linearize(f, x)[1](2.0)

    assert_close(ferrule.jit(derivative)(1.0, 3.0), 6.0)
    assert_close(vmap(derivative, (None, 0))(1.0, X), 2 * X)
    assert_close(grad(derivative, 1)(1.0, 3.0), 2.0)


def test_a_numpy_residual_may_be_overwritten_before_the_backward_pass():
    work = np.empty(3)

    def forward(x):
        work[:] = np.cos(np.asarray(x))
        return fnp.sin(x), work

    sine = custom_vjp(fnp.sin)
    sine.defvjp(forward, lambda derivative, g: (g * derivative,))
    assert_close(grad(lambda x: sine(sine(x)).sum())(X), np.cos(np.sin(X)) * np.cos(X))


@inside_jit_or_not
def test_a_tangent_that_is_zero_keeps_its_custom_derivative(wrap):
    nothing = custom_jvp(lambda x: fnp.zeros_like(x))
    nothing.defjvp(lambda primals, tangents: (nothing(primals[0]), tangents[0]))
    f = custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * nothing(*primals)))
    assert grad(grad(wrap(f)))(1.0) == 1.0
