"""A fault is planted in each kind of rule, and the checker names it."""

import numpy as np
import pytest
from foreign.support import normal

import ferrule
import ferrule.numpy as fnp
from ferrule import ShapedArray
from ferrule.testing import check_grads, check_primitive

A, X = normal(3, 3), normal(3, seed=1)


def product(**faults):
    """`scale * a @ x`, with every rule, and with `faults` in place of some."""
    p = ferrule.Primitive("product")

    def batching(operands, axes, scale):
        return ferrule.vmap(lambda a, x: scale * a @ x, axes)(*operands), 0

    rules = {
        "impl": lambda a, x, scale: scale * a @ x,
        "abstract_eval": lambda a, x, scale: ShapedArray(a.shape[:1], x.dtype),
        "lowering": lambda a, x, scale: scale * (a * x).sum(1),
        "jvp": lambda xs, ts, **k: (p(*xs, **k), p(ts[0], xs[1], **k) + p(xs[0], ts[1], **k)),
        "vjp": lambda a, x, scale: (
            p(a, x, scale=scale),
            lambda g: (scale * fnp.outer(g, x), scale * g @ a),
        ),
        "transpose": lambda g, a, x, scale: (
            (scale * fnp.outer(g, x), None) if type(a) is ferrule.Linear else (None, scale * g @ a)
        ),
        "batching": batching,
    }
    for kind, rule in (rules | faults).items():
        if rule is not None:
            getattr(p, f"def_{kind}")(rule)
    return p


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
@pytest.mark.parametrize("without", [(), ("vjp",), ("jvp",), ("impl",)])
def test_right_rules_pass(dtype, size, without):
    operands = [(x * (size * (1 + 1j) if dtype == "c16" else size)).astype(dtype) for x in (A, X)]
    assert check_primitive(product(**dict.fromkeys(without)), *operands, scale=2.0) is None


FAULTS = [
    ("abstract_eval", lambda a, x, scale: a, r"float64\[3\].*float64\[3, 3\]"),
    ("abstract_eval", lambda a, x, scale: ShapedArray((3,), "f4"), "float32"),
    ("impl", lambda a, x, scale: a[7], "IndexError"),
    ("lowering", lambda a, x, scale: scale * x @ a, "at index"),
    ("lowering", lambda a, x, scale: a @ x * np.nan, "nan"),
    ("jvp", lambda xs, ts, scale: (scale * xs[0] @ xs[1], scale * xs[0] @ ts[1]), "operand 0"),
    ("jvp", lambda xs, ts, scale: (xs[0] @ xs[1], ts[1]), "primal result"),
    (
        "vjp",
        lambda a, x, scale: (2 * a @ x, lambda g: (2 * fnp.outer(g, x), 2 * a @ g)),
        "operand 1",
    ),
    ("vjp", lambda a, x, scale: (2 * a @ x, lambda g: (None, 2 * g @ a)), "operand 0"),
    ("vjp", lambda a, x, scale: (2 * a @ x, lambda g: (g,)), "tuple of 2"),
    ("transpose", lambda g, a, x, scale: (None, scale * a @ g), "operand 1"),
    ("batching", lambda xs, axes, scale: (scale * (xs[0] * xs[1][..., None, :]).sum(-1), 0), ""),
    ("batching", lambda xs, ax, scale: (ferrule.vmap(fnp.dot, ax)(*xs)[::-1] * 2, 0), "a loop"),
]


@pytest.mark.parametrize(("kind", "rule", "detail"), FAULTS)
def test_a_planted_fault_is_named(kind, rule, detail):
    with pytest.raises(AssertionError, match=f"(?s)def_{kind}.* of product is wrong.*{detail}"):
        check_primitive(product(**{kind: rule}), A, X, scale=2.0)


def test_a_lowering_for_one_platform_is_named():
    p = product()
    p.def_lowering(lambda a, x, scale: a @ x, platform="cpu")
    with pytest.raises(AssertionError, match="def_lowering rule for cpu"):
        check_primitive(p, A, X, scale=2.0)


@pytest.mark.parametrize(("dtype", "error"), [("f8", 1e-4), ("f4", 3e-2)])
@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_small_faults_show_and_right_rules_do_not(dtype, error, kind):
    def sine(factor):
        p = ferrule.primitive("(n)->(n)")(np.sin)
        if kind == "jvp":
            p.def_jvp(lambda xs, ts: (p(*xs), factor * fnp.cos(xs[0]) * ts[0]))
        else:
            p.def_vjp(lambda x: (p(x), lambda g: (factor * fnp.cos(x) * g,)))
        return p

    for x in (X, 30 * normal(200)):
        check_primitive(sine(1.0), x.astype(dtype))
    with pytest.raises(AssertionError, match=f"def_{kind}"):
        check_primitive(sine(1 + error), X.astype(dtype))


@pytest.mark.parametrize("function", [np.square, lambda x: x + 1])
def test_a_transpose_rule_needs_a_linear_operation(function):
    p = ferrule.primitive("(n)->(n)")(function)
    p.def_transpose(lambda g, x: (g,))
    with pytest.raises(AssertionError, match=r"def_transpose.*not linear"):
        check_primitive(p, X)


def test_integers_and_several_results():
    p = ferrule.primitive("(n),(m)->(m),()", dtype="f8,i8->f8,i8")(lambda x, i: (x[i], i.max()))
    p.def_transpose(lambda gs, x, i: (fnp.zeros(x.shape).at[i].add(gs[0]), None))
    check_primitive(p, X, [2, 2, 0])
    p.def_transpose(lambda gs, x, i: (fnp.zeros(x.shape).at[i].set(gs[0]), None))
    with pytest.raises(AssertionError, match="def_transpose"):
        check_primitive(p, X, [2, 2, 0])


def test_check_grads_passes_right_derivatives():
    def function(tree, count):
        return {"a": fnp.log(tree["x"]) * tree["y"] ** count, "b": fnp.exp(1j * tree["y"]), "n": 1}

    assert check_grads(function, ({"x": np.array([1e-3, 2.0]), "y": 0.5}, 3), order=3) is None
    assert check_grads(fnp.log, (np.array([1e-6, 1e6]),)) is None
    assert check_grads(fnp.tanh, (A.astype("f4"),)) is None


def test_check_grads_names_the_order_and_the_mode():
    p = ferrule.primitive("()->()")(np.sin)
    p.def_jvp(lambda xs, ts: (p(*xs), fnp.cos(ferrule.lax.stop_gradient(xs[0])) * ts[0]))
    check_grads(p, (X,), order=1)
    with pytest.raises(AssertionError, match="order 2"):
        check_grads(p, (X,))
    p.def_vjp(lambda x: (p(x), lambda g: (g,)))
    with pytest.raises(AssertionError, match=r"order 1 of sin, by reverse mode"):
        check_grads(p, (X,))
    with pytest.raises(ValueError, match="checks nothing"):
        check_grads(p, (X,), order=0)
    with pytest.raises(AssertionError, match="not finite"):
        check_grads(fnp.sqrt, (0.0,))
