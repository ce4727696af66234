"""Custom rules that ask to be told which derivatives are zero."""

import numpy as np
import pytest

import ferrule
from ferrule import grad, jit, lax, vmap
from ferrule.custom_derivatives import (
    CustomVJPPrimal,
    SymbolicZero,
    custom_vjp_primal_tree_values,
    zero_from_primal,
)

X, Y = np.array([0.5, 2.0]), np.array([3.0, -1.0])

AROUND = {
    "eager": lambda f: f,
    "jit": jit,
    "vmap": lambda f: vmap(f),
    "scan": lambda f: lambda *xs: lax.map(lambda row: f(*row), xs),
    "cond": lambda f: lambda *xs: lax.cond(True, f, f, *xs),
}
around = pytest.mark.parametrize("wrap", AROUND.values(), ids=AROUND)


def is_zero(x):
    return isinstance(x, SymbolicZero)


@around
@pytest.mark.parametrize("argnums", [(0,), (1,), (0, 1)])
def test_a_jvp_rule_is_told_which_tangents_are_zero(wrap, argnums):
    product = ferrule.custom_jvp(lambda x, y: x * y)

    def rule(primals, tangents):
        # Each derivative is scaled by the number of zeros, so that the result shows what it saw.
        terms = [
            t * other for t, other in zip(tangents, primals[::-1], strict=True) if not is_zero(t)
        ]
        return product(*primals), sum(terms) * (1 + sum(map(is_zero, tangents)))

    product.defjvp(rule, symbolic_zeros=True)
    found = grad(lambda x, y: wrap(product)(x, y).sum(), argnums)(X, Y)
    seen = 3 - len(argnums)
    np.testing.assert_allclose(found, [seen * (Y, X)[n] for n in argnums])


@around
def test_a_vjp_rule_is_told_what_is_perturbed_and_which_cotangents_are_zero(wrap):
    both = ferrule.custom_vjp(lambda x, y: (x * y, x + y))

    def forward(x, y):
        assert isinstance(x, CustomVJPPrimal)
        return (x.value * y.value, x.value + y.value), (y.value, 1.0 + y.perturbed)

    def backward(saved, cotangents):
        y, scale = saved
        of_product, of_sum = cotangents
        return scale * of_product * y + (0 if is_zero(of_sum) else of_sum), None

    both.defvjp(forward, backward, symbolic_zeros=True)
    np.testing.assert_allclose(grad(lambda x: wrap(both)(x, Y)[0].sum())(X), Y)
    np.testing.assert_allclose(grad(lambda x: sum(wrap(both)(x, Y)).sum())(X), Y + 1)


def test_a_zero_has_a_type_and_may_be_returned():
    seen = []
    first = ferrule.custom_jvp(lambda x, y: (x, y))

    def rule(primals, tangents):
        seen.append(tangents[1])
        return primals, tangents

    first.defjvp(rule, symbolic_zeros=True)
    _, tangents = ferrule.jvp(lambda x: first(x, Y.astype("float32")), (X,), (Y,))
    assert (seen[0].shape, seen[0].dtype) == ((2,), np.float32)
    np.testing.assert_array_equal(tangents, [Y, [0, 0]])


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_rule_returns_zeros_made_from_its_results(symbolic):
    @ferrule.custom_jvp
    def f(x):
        return 2 * x, {"frozen": 3 * x, "count": 4}

    @f.defjvp
    def _(primals, tangents):
        out = f(*primals)
        return out, (2 * tangents[0], zero_from_primal(out[1], symbolic))

    assert ferrule.jit(ferrule.grad(lambda x: f(x)[0] + f(x)[1]["frozen"]))(1.0) == 2


def test_a_forward_rule_unwraps_a_tree_of_primals():
    f = ferrule.custom_vjp(lambda tree: tree["a"] * tree["b"])

    def forward(tree):
        values = custom_vjp_primal_tree_values(tree)
        return f(values), values

    f.defvjp(forward, lambda x, g: ({"a": g * x["b"], "b": g * x["a"]},), symbolic_zeros=True)
    assert ferrule.grad(f)({"a": 2.0, "b": 5.0}) == {"a": 5, "b": 2}
