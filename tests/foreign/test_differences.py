"""`derivatives="differences"`, against closed forms."""

import numpy as np
import pytest
from foreign.support import eager_and_compiled, normal

import ferrule
import ferrule.numpy as xp
from ferrule import foreign, grad, hessian, jacfwd, jacrev, jit, vmap

SOURCE = """
#include <math.h>
void f(const double *x, double a, double *y, int n) {
    for (int i = 0; i < n; i++) y[i] = a * sin(x[i]) * x[(i + 1) % n];
}
void adjoint(const double *x, double a, const double *g, double *dx, double *da, int n) {
    for (int i = 0; i < n; i++) {
        int j = (i + 1) % n;
        dx[i] += g[i] * a * cos(x[i]) * x[j], dx[j] += g[i] * a * sin(x[i]);
        *da += g[i] * sin(x[i]) * x[j];
    }
}
"""


def exact(x, a):
    return a * xp.sin(x) * xp.roll(x, -1)


def differenced():
    return foreign.c(SOURCE, "f", "(n),()->(n)", derivatives="differences")


def assert_near(found, expected, tolerance):
    for x, y in zip(ferrule.tree.leaves(found), ferrule.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y).max())


def loss(f):
    return lambda x: xp.sum((f(x, 1.5) - 1) ** 2)


@eager_and_compiled
@pytest.mark.parametrize("n", [3, 12])
def test_both_modes(run, n):
    x, t = normal(n), normal(n, seed=1)
    x[0] = 0

    def derivatives(f):
        return lambda x: (ferrule.jvp(f, (x, 1.5), (t, 2.0))[1], ferrule.vjp(f, x, 1.5)[1](t))

    assert_near(run(derivatives(differenced()))(x), derivatives(exact)(x), 1e-8)


@pytest.mark.slow
def test_batches_and_second_derivatives():
    f, x = differenced(), normal(2, 3)
    assert_near(jit(vmap(grad(loss(f))))(x), vmap(grad(loss(exact)))(x), 1e-8)
    assert_near(jit(hessian(loss(f)))(x[0]), hessian(loss(exact))(x[0]), 1e-5)


@pytest.mark.parametrize("outer", [jacfwd, pytest.param(jacrev, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rule", ["kernel", "numpy", "ferrule"])
def test_over_a_hand_written_adjoint(rule, outer):
    f, x = differenced(), normal(3)
    adjoint = {
        "kernel": foreign.c(SOURCE, "adjoint", "(n),(),(n)->(n),()"),
        "numpy": lambda *xs: ferrule.vjp(exact, *map(np.array, xs[:2]))[1](np.array(xs[2])),
        "ferrule": lambda x, a, g: ferrule.vjp(exact, x, a)[1](g),
    }[rule]
    f.def_vjp(lambda x, a: (f(x, a), lambda g: tuple(adjoint(x, a, g))))
    assert_near(grad(loss(f))(x), grad(loss(exact))(x), 1e-14)
    assert_near(jit(outer(grad(loss(f))))(x), hessian(loss(exact))(x), 1e-8)


SCALES = [
    (np.log, lambda x: 1 / x, [1e-30, 1e-9, 1e-3, 1e12]),
    (np.exp, np.exp, [0, 1e-300, -1e-16, 1e-7, 30]),
    (lambda x: np.exp(100 * x) - 1, lambda x: 100 * np.exp(100 * x), [1e-13, 1e-5]),
    (lambda x: x / (1e-9 + x) + x, lambda x: 1e-9 / (1e-9 + x) ** 2 + 1, [1e-9, 3e-8]),
]


@pytest.mark.parametrize(("function", "derivative", "points"), SCALES)
def test_the_step_suits_the_scale(function, derivative, points):
    f = ferrule.primitive("()->()", derivatives="differences")(function)
    points = np.array(points, float)
    np.testing.assert_allclose(vmap(grad(f))(points), derivative(points), rtol=1e-6)


@eager_and_compiled
def test_a_long_operand_of_many_scales(run):
    f = ferrule.primitive("(n)->(n)", derivatives="differences")(np.log)
    x, signs = 10.0 ** np.arange(-30, 6, 3), np.resize([1.0, -1.0, -1.0, 0.0], 12)
    found = run(lambda x: ferrule.jvp(f, (x,), (signs,))[1])(x)
    np.testing.assert_allclose(found, signs / x, rtol=1e-5)


def test_a_step_out_of_the_domain_gives_nan_at_zero():
    f = ferrule.primitive("()->()", derivatives="differences")(lambda x: np.where(x > 0, np.nan, x))
    assert np.isnan(grad(f)(0.0))


def test_integers_keywords_single_precision_and_a_shape_rule():
    @ferrule.primitive(out=lambda x, k, power: [x, k], derivatives="differences")
    def f(x, k, power):
        return k.astype("f4") * x**power, k + 1

    x = np.float32([1, 2])
    found = grad(lambda x: f(x, np.int32(3), power=2)[0].sum())(x)
    assert found.dtype == np.float32
    assert_near(found, 6 * x, 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"derivatives": "source"}, "Only foreign.c"),
        ({"derivatives": True}, 'not "differences"'),
        ({"derivatives": "differences", "effect": True}, "effect=True"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ferrule.primitive("()->()", **options)
