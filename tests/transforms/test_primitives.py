"""Users' primitives: each rule is honoured, checked, or derived from the others."""

import numpy as np
import pytest
from transforms.support import assert_close, compiled, every_mode, inside_jit_or_not

import ferrule
import ferrule.numpy as fnp
from ferrule import grad, jacfwd, jacrev, jvp, lax, vmap

X = np.array([0.5, -1.0, 2.0])


def kernel(impl, name="kernel", **rules):
    """An opaque primitive whose result has the type of its first operand."""
    primitive = ferrule.Primitive(name)
    primitive.def_impl(impl)
    primitive.def_abstract_eval(lambda x, *others, **params: x)
    for kind, rule in rules.items():
        getattr(primitive, f"def_{kind}")(rule)
    return primitive


def by_jvp():
    p = kernel(np.square, jvp=lambda xs, ts: (p(*xs), 2 * xs[0] * ts[0]))
    return p


def by_vjp():
    p = kernel(np.square, vjp=lambda x: (p(x), lambda g: (2 * x * g,)))
    return p


def by_lowering():
    return kernel(np.square, lowering=lambda x: x * x)


def by_transpose():
    p = kernel(np.multiply)
    p.def_transpose(lambda g, a, x: (None, p(a, g)), linear=(1,))
    return lambda x: p(fnp.ones_like(x), x) ** 2


def by_a_jvp_through_a_lowering():
    times = kernel(np.multiply, lowering=lambda a, b: a * b)
    p = kernel(np.square, jvp=lambda xs, ts: (p(*xs), times(2 * xs[0], ts[0])))
    return p


@every_mode
@pytest.mark.parametrize(
    "make", [by_jvp, by_vjp, by_lowering, by_transpose, by_a_jvp_through_a_lowering]
)
def test_one_rule_gives_every_transformation(run, make):
    square = make()

    def in_a_loop(x):
        return lax.fori_loop(0, 2, lambda i, c: square(c), x).sum()

    def everything(x):
        jacobians = jacfwd(square)(x), jacrev(square)(x)
        return jacobians, vmap(grad(square))(x), grad(in_a_loop)(x), ferrule.hessian(in_a_loop)(x)

    expected = (np.diag(2 * X), np.diag(2 * X)), 2 * X, 4 * X**3, np.diag(12 * X**2)
    assert_close(run(everything)(X), expected)


@inside_jit_or_not
def test_each_mode_uses_its_own_opaque_rule(wrap):
    forward, backward = kernel(lambda x, t: 2 * t), kernel(lambda x, g: 3 * g)
    p = kernel(np.sin, jvp=lambda xs, ts: (p(*xs), forward(*xs, *ts)))
    p.def_vjp(lambda x: (p(x), lambda g: (backward(x, g),)))
    assert_close([jacfwd(wrap(p))(X), jacrev(wrap(p))(X)], [2 * np.eye(3), 3 * np.eye(3)])


@every_mode
def test_pullbacks_are_taken_at_their_word(run):
    constant = kernel(np.square, vjp=lambda x: (x**2, lambda g: (12.0,)))
    affine = kernel(np.add, vjp=lambda x, y: (x**2 + y**3, lambda g: (g + x + y, 9 * g * x)))
    curved = kernel(np.square, vjp=lambda x: (x**2, lambda g: (g * x**2,)))
    assert run(grad(constant))(3.0) == 12
    assert run(grad(affine, (0, 1)))(3.0, 4.0) == (8, 27)
    assert run(grad(affine))(3.0, 4.0) == 8
    assert run(grad(grad(lambda x: 2 * curved(x))))(3.0) == 12


@every_mode
@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_parameters_integers_and_several_results(run, kind):
    p = ferrule.Primitive("several", multiple_results=True)
    p.def_impl(lambda x, n, *, by: [x * by, n + 1, x * n])
    p.def_abstract_eval(lambda x, n, *, by: [x, n, x])

    def forward(xs, ts, *, by):
        assert ts[1] is None
        return p(*xs, by=by), [ts[0] * by, None, ts[0] * xs[1]]

    def backward(x, n, *, by):
        return p(x, n, by=by), lambda gs: (gs[0] * by + gs[2] * n, None)

    p.def_jvp(forward) if kind == "jvp" else p.def_vjp(backward)
    by_examples = vmap(grad(lambda x, n: p(x, n, by=5.0)[2]))
    assert_close(run(by_examples)(X, np.arange(3)), np.arange(3.0))
    assert_close(run(jacfwd(lambda x: p(x, 2, by=5.0)[0]))(1.0), 5.0)


@pytest.mark.parametrize("symbolic_zeros", [False, True])
def test_rules_see_strong_operands_and_the_zeros_that_they_ask_for(symbolic_zeros):
    p = kernel(np.add)

    def rule(primals, tangents):
        assert not any(x.weak for x in primals)
        assert (tangents[1] is None) == symbolic_zeros
        return p(*primals), tangents[0]

    p.def_jvp(rule, symbolic_zeros=symbolic_zeros)
    assert grad(p)(1.0, 2.0) == 1.0


def test_a_batching_rule_replaces_the_loop():
    shapes = []
    p = kernel(lambda x: shapes.append(x.shape) or -x)
    assert_close(vmap(p, 1)(np.ones((2, 3))), -np.ones((3, 2)))
    p.def_batching(lambda xs, axes: (p(*xs), axes[0] - 2))
    assert_close(vmap(p, 1)(np.ones((2, 3))), -np.ones((3, 2)))
    assert shapes == [(2,), (2,), (2,), (2, 3)]


def forward(p):
    return jvp(p, (X,), (X,))


def reverse(p):
    return ferrule.vjp(p, X)[1](X)


def batched(p):
    return vmap(p)(X)


MISTAKES = [
    ({"jvp": lambda xs, ts: xs[0]}, forward, "def_jvp rule of kernel did not return a pair"),
    ({"jvp": lambda xs, ts: (xs[0][0], ts[0])}, forward, r"def_jvp rule .*float64\[\].*says"),
    ({"jvp": lambda xs, ts: (xs[0], ts[0][:2])}, forward, r"tangent .*\[2\], but must be .*\[3\]"),
    ({"vjp": lambda x: (x, None)}, reverse, "def_vjp rule of kernel is not a function"),
    ({"vjp": lambda x: (x, lambda g: g)}, reverse, "must return a tuple of 1"),
    ({"vjp": lambda x: (x, lambda g: (g, g))}, reverse, "tuple of 1, but returned 2"),
    ({"transpose": lambda g, x: (g.astype("f4"),)}, reverse, "def_transpose .*0 is float32"),
    ({"batching": lambda xs, axes: xs[0]}, batched, "def_batching .* did not return a pair"),
    ({"batching": lambda xs, axes: (xs[0], 1)}, batched, "def_batching .* gave the axis 1"),
    ({"batching": lambda xs, axes: (xs[0], None)}, batched, "def_batching rule .* says"),
]


@pytest.mark.parametrize(("rules", "transform", "message"), MISTAKES)
def test_a_wrong_result_names_the_rule(rules, transform, message):
    with pytest.raises(TypeError, match=message):
        transform(kernel(np.negative, **rules))


@inside_jit_or_not
def test_what_cannot_be_derived_names_the_rule_to_write(wrap):
    opaque = kernel(np.negative, "opaque")
    with pytest.raises(NotImplementedError, match=r"primitive opaque.*def_jvp or def_vjp"):
        grad(wrap(opaque))(1.0)
    p = kernel(np.negative, jvp=lambda xs, ts: (p(*xs), opaque(*ts)))
    with pytest.raises(NotImplementedError, match=r"reverse mode.*opaque.*def_transpose"):
        grad(wrap(p))(1.0)
    p = kernel(np.negative, "backward", vjp=lambda x: (p(x), lambda g: (opaque(g),)))
    with pytest.raises(NotImplementedError, match=r"forward mode.*backward.*def_jvp"):
        jvp(wrap(p), (1.0,), (1.0,))
    p = kernel(np.multiply, transpose=lambda g, a, x: (None, a * g))
    with pytest.raises(NotImplementedError, match=r"operand 1.*linear="):
        grad(wrap(p), 1)(1.0, 2.0)
    p.def_transpose(lambda g, a, x: (None, a * g), linear=(1,))
    with pytest.raises(NotImplementedError, match="operand 0"):
        grad(wrap(p), 0)(1.0, 2.0)


def test_a_primitive_with_no_floating_result_needs_no_derivative():
    p = ferrule.Primitive("count")
    p.def_impl(lambda x: np.int64(x.size))
    p.def_abstract_eval(lambda x: ferrule.ShapedArray((), np.int64))
    assert_close(grad(compiled(lambda x: x.sum() * p(x)))(X), np.full(3, 3.0))
