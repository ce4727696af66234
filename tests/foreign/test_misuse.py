"""Rules written in the ways that come naturally, right or wrong."""

import numpy as np
import pytest
from foreign.support import assert_close, eager_and_compiled, normal

import ferrule
import ferrule.numpy as fnp
from ferrule import foreign, grad, jacfwd, jit, lax, vmap
from ferrule.testing import check_primitive

X = normal(3)


def made_of(impl, name="mine"):
    p = ferrule.Primitive(name)
    p.def_impl(impl)
    p.def_abstract_eval(lambda *operands, **params: operands[-1])
    return p


def sine_with(derivative):
    p = made_of(np.sin)
    p.def_jvp(lambda xs, ts: (p(*xs), derivative(*xs, *ts)))
    return p


def in_numpy(x, t):
    return np.cos(np.asarray(x)) * np.asarray(t)


def test_options_work_in_decorators():
    p = made_of(np.multiply)

    @p.def_transpose(linear=(1,))
    def transposed(g, a, x):
        return None, a * g

    assert p.def_lowering(platform="cpu")(fnp.add) is fnp.add
    assert (grad(p, 1)(2.0, 3.0), jit(p)(2.0, 3.0)) == (2, 5)

    @p.def_jvp(symbolic_zeros=True)
    def pushed(primals, tangents):
        assert tangents[1] is None
        return p(*primals), 7 * tangents[0]

    assert grad(p)(2.0, 3.0) == 7
    assert transposed(1, 2, 3) == (None, 2)


@pytest.mark.parametrize("linear", [1, (-1,), ("x",), (2,)])
def test_linear_must_name_operands(linear):
    p = made_of(np.multiply)
    with pytest.raises((TypeError, ValueError), match=r"linear=.*from 0"):
        p.def_transpose(lambda g, a, x: (None, a * g), linear=linear)
        grad(p, 1)(2.0, 3.0)


@pytest.mark.parametrize(
    "derivative",
    [
        made_of(in_numpy, "derivative"),
        in_numpy,
        lambda x, t: ferrule.pure_callback(in_numpy, x, x, t),
        lambda x, t: fnp.maximum(t, 0),
    ],
    ids=["kernel", "numpy", "callback", "not linear"],
)
@pytest.mark.parametrize(
    "around", [lambda p: p, jit, lambda p: lambda x: lax.fori_loop(0, 2, lambda i, c: p(c), x)]
)
def test_a_jvp_with_no_transpose_asks_for_a_vjp(derivative, around):
    with pytest.raises(NotImplementedError, match=r"test_misuse.py.*grad.* of mine.*def_vjp"):
        grad(around(sine_with(derivative)))(1.0)


@eager_and_compiled
def test_a_jvp_rule_may_be_any_python(run):
    p = sine_with(in_numpy)
    assert_close(run(jacfwd(p))(X), np.diag(np.cos(X)))
    pushed = jit(lambda x: ferrule.jvp(p, (x,), (x,)), shapes=("n",))(X)
    assert_close(pushed, (np.sin(X), X * np.cos(X)))
    with pytest.raises(NotImplementedError, match=r"second derivative.* mine"):
        run(jacfwd(jacfwd(p)))(X)


def test_errors_name_the_primitive_and_the_rule():
    with pytest.raises(NotImplementedError, match=r"grad\(mine\)"):
        grad(made_of(np.sin))(1.0)
    p = made_of(np.sin)
    p.def_jvp(lambda xs, ts: (None, ts[0]))
    with pytest.raises(TypeError, match="result of the def_jvp rule of mine is None"):
        grad(p)(1.0)


@pytest.mark.parametrize("transform", [jit, vmap, jacfwd])
@pytest.mark.parametrize("wrap", [made_of, ferrule.primitive("()->()")])
def test_keywords_are_static(transform, wrap):
    p = wrap(lambda x, self: x * float(self))
    with pytest.raises(TypeError, match=r"keyword self of .* is traced.*operand"):
        transform(lambda w: p(1.0, self=w))(X)
    assert jit(lambda x: p(x, self=fnp.sqrt(4.0)))(3.0) == 6


@pytest.mark.parametrize(
    "transform", [lambda p: lambda x: ferrule.jvp(p, (x,), (x,))[0], vmap], ids=["jvp", "vmap"]
)
def test_the_platforms_lowering_survives_transformations(transform):
    p = made_of(np.positive)
    p.def_lowering(lambda x: 2 * x)
    p.def_lowering(lambda x: 3 * x, platform="cpu")
    assert_close(jit(transform(p))(X), 3 * X)


@eager_and_compiled
def test_a_list_of_results_is_widened(run):
    p = ferrule.primitive("(n)->(n),()", dtype="float64")(lambda x: [x, x[0]])
    assert_close(run(p)(np.float32([1, 2])), [np.array([1.0, 2]), 1.0])


@pytest.mark.parametrize(
    "rule",
    [
        lambda g, a, x, y: (None, None, None),
        lambda g, a, x, y: 1 / 0,
        lambda g, a, x, y: (None, g[:2], g),
        lambda g, a, x, y: (None, g, g),
    ],
)
def test_the_checker_never_passes_a_transpose_unchecked(rule):
    p = made_of(lambda a, x, y: a * x + y)
    p.def_transpose(lambda g, a, x, y: (None, a * g, g))
    check_primitive(p, X, X + 1, X + 2)
    p.def_transpose(rule)
    with pytest.raises(AssertionError, match="def_transpose rule of mine is wrong"):
        check_primitive(p, X, X + 1, X + 2)


def test_a_symbolic_size_must_fit_its_parameter():
    source = "int f(double *x, double *y, signed char k) { *y = k; return 0; }"
    p = foreign.c(source, "f", "()->()", params={"k": "int8"})
    f = jit(lambda x: p(x[0], k=x.shape[0]), shapes=("n",))
    assert f(np.ones(127)) == 127
    with pytest.raises(ValueError, match="k of f is int8, in which n does not fit"):
        f(np.ones(128))


def test_a_function_of_the_c_library_is_not_taken_for_the_kernel():
    source = "#include <math.h>\nint mine(double *x, double *y) { *y = sin(*x); return 0; }"
    with pytest.raises(LookupError, match="no symbol 'gamma'"):
        foreign.c(source, "gamma", "()->()")


def test_fast_math_in_a_kernel_leaves_the_process_its_subnormals():
    source = "int f(double *x, double *y) { *y = *x; return 0; }"
    assert foreign.c(source, "f", "()->()", flags=["-Ofast"])(1.0) == 1
    assert (np.float64(1e-300) / 1e10).view(np.int64) != 0
