"""The conventions of the derivative functions: arguments, trees, dtypes and memory."""

import gc
import weakref

import numpy as np
import pytest
from transforms.support import assert_close, every_mode, numerical_jacobian

import ferrule
import ferrule.numpy as fnp
from ferrule import grad, hessian, jacfwd, jacrev, jvp, lax, vjp, vmap
from ferrule.core import hooks

X = np.array([0.5, -1.0, 2.0])


@every_mode
def test_argnums_keywords_and_aux(run):
    def f(a, tree, *, scale):
        return scale * a * tree["u"].sum() * tree["v"][0], {"twice": 2 * a}

    def derivatives(a, tree):
        return ferrule.value_and_grad(f, (-1, 0), has_aux=True)(a, tree, scale=3.0)

    (value, aux), (by_tree, by_a) = run(derivatives)(2.0, {"v": (4.0, None), "u": X})
    assert_close([value, aux["twice"], by_a], [36.0, 4.0, 18.0])
    assert_close(by_tree, {"u": np.full(3, 24.0), "v": (9.0, None)})


def test_other_arguments_and_aux_may_be_anything():
    gradient, aux = grad(lambda x, mode: (x * len(mode), mode), has_aux=True)(1.0, "abc")
    assert (gradient, aux) == (3.0, "abc")


def test_python_control_flow_under_grad():
    def f(x):
        while x < 10:
            x = x * x if x > 2 else x + 1
        return x

    assert grad(f)(1.5) == 4 * 2.5**3
    assert grad(grad(f))(1.5) == 12 * 2.5**2


@every_mode
def test_high_orders_and_no_confusion_between_levels(run):
    assert_close(run(grad(grad(grad(grad(fnp.sin)))))(0.3), np.sin(0.3))
    assert run(grad(lambda x: x * grad(lambda y: x + y)(1.0)))(1.0) == 1.0
    assert run(grad(lambda x: x * jvp(lambda y: x * y, (2.0,), (1.0,))[1]))(3.0) == 6.0


@every_mode
def test_unused_arguments_and_constant_results_have_zero_derivatives(run):
    assert_close(run(grad(lambda x, y: fnp.sum(y), (0, 1)))(X, X), (np.zeros(3), np.ones(3)))
    assert_close(run(jacfwd(lambda x: 1.0))(X), np.zeros(3))
    assert_close(run(jacrev(lambda x: lax.stop_gradient(x)))(X), np.zeros((3, 3)))


@pytest.mark.parametrize("jacobian", [jacfwd, jacrev])
def test_jacobians_of_trees(jacobian):
    def f(p, s):
        return {"outer": fnp.outer(p[0], p[1]) * s, "sum": p[0].sum()}, "aux"

    result, aux = jacobian(f, (0, 1), has_aux=True)((X, X[:2]), 2.0)
    (by_first, by_second), by_scale = result["outer"]
    assert aux == "aux"
    assert_close(by_first, numerical_jacobian(lambda a: np.outer(a, X[:2]) * 2, X), 1e-8)
    assert_close(by_second, numerical_jacobian(lambda b: np.outer(X, b) * 2, X[:2]), 1e-8)
    assert_close(by_scale, np.outer(X, X[:2]))
    assert_close(result["sum"], ((np.ones(3), np.zeros(2)), 0.0))


def test_hessian_with_aux():
    result, aux = hessian(lambda x: ((x**3).sum(), 2 * x), has_aux=True)(X)
    assert_close([result, aux], [np.diag(6 * X), 2 * X])


@every_mode
def test_complex_conventions(run):
    z = np.complex128(1 + 2j)
    assert_close(run(grad(lambda v: fnp.abs(v) ** 2))(z), 2 * np.conj(z))
    assert_close(run(grad(fnp.sin, holomorphic=True))(z), np.cos(z))
    assert_close(run(jacfwd(lambda x: fnp.exp(1j * x)))(X), np.diag(1j * np.exp(1j * X)))
    assert_close(run(hessian(lambda v: v**3, holomorphic=True))(z), 6 * z)
    assert_close(run(lambda x: vjp(lambda v: v * z, x)[1](3 + 1j))(1.0), ((3 + 1j) * z).real)


@every_mode
def test_python_scalars_stay_weak_and_results_are_strong(run):
    x32, seen = fnp.asarray(X, np.float32), []

    def f(a):
        seen.append((a * x32).dtype)
        return (a * x32).sum()

    gradient = run(grad(f))(2.0)
    assert seen == [np.float32]
    assert gradient.dtype == (gradient * x32).dtype == np.float64
    assert not any(x.weak for x in jvp(lambda a: a, (1.0,), (1.0,)))
    assert jvp(fnp.sin, (x32[0],), (1.0,))[1].dtype == np.float32


def test_integers_have_zero_derivatives():
    assert_close(grad(lambda n, x: n * x, (0, 1), allow_int=True)(3, 2.0), (0, 3.0))
    for zero in (0, None):
        assert_close(jvp(lambda n, x: (n + 1, n * x), (3, 2.0), (zero, 1.0)), ((4, 6.0), (0, 3.0)))
    assert_close(vjp(lambda x: (x.argmax(), x.max()), X)[1]((None, 1.0)), np.array([0, 0, 1.0]))


def test_a_pullback_is_a_tree_that_can_leave_jit_and_vmap():
    _, pullback = ferrule.jit(lambda x: vjp(fnp.sin, x))(X)
    assert_close(pullback(np.ones(3)), np.cos(X))
    _, pullbacks = vmap(lambda x: vjp(fnp.sin, x))(X)
    assert_close(vmap(lambda f: f(2.0))(pullbacks), 2 * np.cos(X))


def test_changing_an_argument_later_does_not_change_a_pullback():
    x = X.copy()
    _, pullback = vjp(lambda v: v * v * x, x)
    x[:] = 0
    assert_close(pullback(np.ones(3)), 2 * X * X)


def test_linear_transpose():
    like = ferrule.ShapeDtypeStruct((3,), np.float64)
    transposed = ferrule.linear_transpose(lambda x, y: {"a": fnp.cumsum(x) - 2 * y}, like, 1.0)
    assert_close(transposed({"a": X}), (np.cumsum(X[::-1])[::-1], -2 * X.sum()))


def test_eval_shape_and_make_program():
    like = ferrule.ShapeDtypeStruct((10**6, 10**6), np.float32)
    shapes = ferrule.eval_shape(lambda a, *, k: {"out": (a @ a * k).sum(0)}, like, k=2.0)
    assert shapes == {"out": ferrule.ShapeDtypeStruct((10**6,), np.float32)}
    program = ferrule.make_program(lambda x, name: getattr(fnp, name)(x), 1)(X, "sin")
    assert [equation.primitive for equation in program.equations] == [lax.sin_p]


def test_cotangents_are_freed_after_their_last_use():
    seen, alive = [], []
    probe = ferrule.Primitive("probe")
    probe.def_impl(lambda x: x)
    probe.def_abstract_eval(lambda x: x)

    @probe.def_transpose
    def _(cotangent, x):
        seen.append(weakref.ref(cotangent))
        alive.append(sum(reference() is not None for reference in seen))
        return (cotangent,)

    def f(x):
        for _ in range(20):
            x = probe(x * 2)
        return x.sum()

    gc.disable()
    try:
        grad(f)(X)
    finally:
        gc.enable()
    assert alive == [1] * 20


@pytest.mark.parametrize("transform", [grad, hessian, lambda f: vmap(grad(f))])
def test_a_transformed_jit_is_traced_and_compiled_once(transform, monkeypatch):
    @ferrule.jit
    def f(x):
        return fnp.where(x > 0, lax.fori_loop(0, 3, lambda i, c: fnp.sin(c), x), 0).sum()

    ran, runner = [], hooks.program_runners["cpu"]
    monkeypatch.setitem(hooks.program_runners, "cpu", lambda p, xs: ran.append(p) or runner(p, xs))
    first = transform(f)(X)
    programs, ran[:] = list(ran), []
    monkeypatch.setattr(ferrule.transforms.stage, "StagingTrace", None)
    assert_close(transform(f)(X), first)
    assert ran == programs


def test_a_linearization_can_be_transposed_though_its_zeros_were_staged_outside():
    def transposed_product(x, v):
        _, product = ferrule.linearize(ferrule.grad(lambda x: (np.diff(x) ** 2).sum() / 2), x)
        return ferrule.linear_transpose(product, x)(v)[0]

    result = ferrule.jit(transposed_product)(np.ones(3), np.array([1.0, 2.0, 4.0]))
    np.testing.assert_array_equal(result, [-1, -1, 2])
