"""Kernels with the fewest rules that will do, under every transformation and in every loop."""

import numpy as np
import pytest
import scipy.special
from foreign.support import assert_close, eager_and_compiled, normal

import ferrule
import ferrule.numpy as fnp
from ferrule import foreign, grad, jacfwd, jacrev, jit, lax, vmap

X = normal(3)
SOURCE = """
#include <math.h>
int wave(const double *x, double *y, double k) { *y = sin(k * *x); return 0; }
int derivative(const double *x, const double *t, double *y, double k) {
    *y = k * cos(k * *x) * *t;
    return 0;
}
"""


def in_c(symbol, signature):
    return foreign.c(SOURCE, symbol, signature, params={"k": "float64"})


def with_a_jvp():
    p = in_c("wave", "()->()")
    p.def_jvp(lambda xs, ts, k: (p(*xs, k=k), k * fnp.cos(k * xs[0]) * ts[0]))
    return p


def with_a_vjp():
    p = ferrule.primitive("()->()")(lambda x, k: np.sin(k * x))
    p.def_vjp(lambda x, k: (p(x, k=k), lambda g: (k * fnp.cos(k * x) * g,)))
    return p


def with_two_opaque_rules():
    p, derivative = in_c("wave", "()->()"), in_c("derivative", "(),()->()")
    p.def_jvp(lambda xs, ts, k: (p(*xs, k=k), derivative(*xs, *ts, k=k)))
    p.def_vjp(lambda x, k: (p(x, k=k), lambda g: (derivative(x, g, k=k),)))
    return p


def with_a_kernel_that_has_a_transpose():
    p, derivative = in_c("wave", "()->()"), in_c("derivative", "(),()->()")
    derivative.def_transpose(lambda g, x, t, k: (None, derivative(x, g, k=k)), linear=(1,))
    p.def_vjp(lambda x, k: (p(x, k=k), lambda g: (derivative(x, g, k=k),)))
    return p


def first_derivatives(wave):
    def looped(x):
        x = lax.fori_loop(0, 2, lambda i, c: wave(c), x)
        return lax.map(lambda v: lax.cond(v > 0, wave, lambda v: v, v), x)

    def until_small(v):
        return lax.while_loop(lambda v: abs(v) > 0.1, lambda v: wave(v) / 4, v)

    return lambda x: [
        (jacfwd(looped)(x), jacrev(looped)(x), jacrev(jit(wave))(x), vmap(grad(wave))(x)),
        jacfwd(vmap(until_small))(x),
    ]


def second_derivatives(wave):
    def total(x):
        return lax.fori_loop(0, 2, lambda i, c: wave(c), x).sum()

    return lambda x: [a(b(total))(x) for a in (jacfwd, jacrev) for b in (jacfwd, jacrev)]


@eager_and_compiled
@pytest.mark.parametrize(
    ("make", "derivatives"),
    [
        (with_a_jvp, first_derivatives),
        (with_a_vjp, first_derivatives),
        (with_two_opaque_rules, first_derivatives),
        (with_a_kernel_that_has_a_transpose, first_derivatives),
        (with_a_jvp, second_derivatives),
        (with_a_vjp, second_derivatives),
    ],
)
def test_derivatives_are_those_of_the_built_in_function(run, make, derivatives):
    p = make()
    expected = derivatives(lambda x: fnp.sin(1.5 * x))(X)
    assert_close(run(derivatives(lambda x: p(x, k=1.5)))(X), expected)


def test_a_rule_in_scipy_that_is_not_linear_is_taken_at_its_word():
    p = ferrule.primitive("(),()->(),()")(lambda x, n: (scipy.special.erf(x), x * n))
    p.def_vjp(lambda x, n: (p(x, n), lambda gs: (scipy.special.erf(gs[0] + x) + gs[1], None)))
    function = vmap(grad(lambda x: p(x, 2)[0]))
    assert_close([function(X), jit(function)(X)], [scipy.special.erf(1 + X)] * 2)


@pytest.mark.parametrize(("transform", "name"), [(jacrev, "jacrev"), (jacfwd, "jacfwd")])
@eager_and_compiled
def test_a_missing_derivative_names_the_primitive_and_not_its_kernel(run, transform, name):
    p = ferrule.Primitive("outer")
    p.def_abstract_eval(lambda x, k: x)
    p.def_lowering(in_c("wave", "()->()"))
    with pytest.raises(NotImplementedError, match=f"{name}.*primitive outer.*def_jvp"):
        transform(run(lambda x: p(x, k=1.0)))(X)
