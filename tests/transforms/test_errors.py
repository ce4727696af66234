"""Bad input gets an ordinary exception with the user's line, the cause and the fix."""

import math

import numpy as np
import pytest

import ferrule
import ferrule.numpy as fnp
from ferrule import custom_jvp, custom_vjp, grad, jacfwd, jacrev, jvp, lax, vjp, vmap

X = np.ones(3)


def identity(x):
    return x


def with_jvp(rule):
    f = custom_jvp(identity)
    f.defjvp(rule)
    return f


def with_vjp(backward, forward=lambda x: (x, None)):
    f = custom_vjp(identity)
    f.defvjp(forward, backward)
    return f


def leaked(transform):
    kept = []
    transform(lambda x: kept.append(x) or x.sum())(X)
    return kept[0]


def countdown(x):
    return lax.while_loop(lambda v: v > 0, lambda v: v - 1, x)


# fmt: off
CASES = [
    (lambda: grad(3.0), TypeError, "grad takes a function"),
    (lambda: grad(identity)(X), TypeError, r"scalar, but identity\(\) returned float64\[3\]"),
    (lambda: grad(lambda x: (x, x))(1.0), TypeError, r"returned \(\*, \*\).*has_aux"),
    (lambda: grad(identity)(2), TypeError, r"argument 0 \(x\) of identity\(\), of int64.*2\.0"),
    (lambda: grad(identity)({"n": 2}), TypeError, r"leaf \['n'\] of argument 0"),
    (lambda: grad(identity)("two"), TypeError, "argument 0 .* not an array"),
    (lambda: grad(lambda x: x > 0)(1.0), TypeError, "the result, of bool"),
    (lambda: grad(identity)(1j), TypeError, "holomorphic=True"),
    (lambda: grad(identity, holomorphic=True)(1.0), TypeError, "pass complex values"),
    (lambda: grad(identity, 1)(1.0), TypeError, "argnums=1 does not fit a call with 1"),
    (lambda: grad(identity)(x=1.0), TypeError, "by position"),
    (lambda: grad(identity, (0, 0))(1.0), ValueError, "repeats"),
    (lambda: grad(identity, 0.5)(1.0), TypeError, "argnums must be an integer"),
    (lambda: grad(identity, has_aux=True)(1.0), TypeError, "must return a pair"),
    (lambda: grad(lambda x: None)(1.0), TypeError, "returned None"),
    (lambda: grad(lambda x: "x")(1.0), TypeError, "the result of .* not an array"),
    (lambda: grad(math.sin)(1.0), TypeError, "would lose the derivative"),
    (lambda: grad(lambda x: np.asarray(x).sum())(X), TypeError, "would lose the derivative"),
    (lambda: grad(identity, reduce_axes=("i",)), NotImplementedError, "reduce_axes"),
    (lambda: ferrule.linear_transpose(countdown, 2.0), TypeError, "needs a linear function"),
    (lambda: jacfwd(identity)(1j), TypeError, "Pass real values"),
    (lambda: jacrev(lambda x: x * 1j)(X), TypeError, "Return real values"),
    (lambda: jvp(identity, X, X), TypeError, "in tuples"),
    (lambda: jvp(identity, (X,), (X, X)), TypeError, "must have the structure"),
    (lambda: jvp(identity, (X,), (X[:2],)), TypeError, r"float64\[2\], but must be float64\[3\]"),
    (lambda: jvp(identity, (X,), (X.astype("f4"),)), TypeError, "astype"),
    (lambda: jvp(identity, (1,), (1,)), TypeError, "int64, which has no derivative"),
    (lambda: vjp(identity, X)[1](1.0), TypeError, r"the cotangent is float64\[\]"),
    (lambda: ferrule.linear_transpose(lambda x: x + 1, X), TypeError, "adds a constant"),
    (lambda: ferrule.linear_transpose(lambda x: x * x, X)(X), TypeError, "not linear.* use vjp"),
    (lambda: ferrule.linear_transpose(identity, 1), TypeError, "floating-point"),
    (lambda: leaked(grad) * 2, RuntimeError, r"escaped from grad\(<lambda>\)"),
    (lambda: leaked(vmap) * 2, RuntimeError, "escaped from vmap"),
    (lambda: float(leaked(ferrule.checkpoint)), RuntimeError, "escaped from checkpoint"),
    (lambda: grad(lambda x: (x * leaked(grad)).sum())(X), RuntimeError, "has ended"),
    (lambda: ferrule.eval_shape(lambda: leaked(vmap)), RuntimeError, "has ended"),
    (lambda: vmap(lambda x: x if x > 0 else -x)(X), TypeError, "a value for each example"),
    (lambda: vmap(fnp.add)(X, X[:2]), ValueError, "argument 0 .* has 3 and argument 1 .* has 2"),
    (lambda: vmap(identity, axis_size=2)(X), ValueError, "axis_size has 2"),
    (lambda: vmap(identity)(1.0), ValueError, r"axis 0 of argument 0 .* shape \(\)"),
    (lambda: vmap(identity, (0, 0))(X), ValueError, "does not match the arguments"),
    (lambda: vmap(identity, None)(X), ValueError, "no array to map over"),
    (lambda: vmap(identity, "rows"), TypeError, "only integers and None"),
    (lambda: vmap(identity, out_axes=None)(X), ValueError, "differs between examples"),
    (lambda: vmap(identity, out_axes=1)(X), ValueError, "out_axes is 1"),
    (lambda: vmap(identity, axis_name="i"), NotImplementedError, "named axes"),
    (lambda: vmap(lambda a: a @ X)(np.ones((5, 2))), ValueError, r"\(2,\) and \(3,\)"),
    (lambda: ferrule.checkpoint(identity, policy=all), NotImplementedError, "policy"),
    (lambda: ferrule.checkpoint(bool)(1.0), TypeError, "static_argnums"),
    (lambda: custom_jvp(identity)(1.0), AttributeError, "defjvp"),
    (lambda: custom_vjp(identity)(1.0), AttributeError, "defvjp"),
    (lambda: with_jvp(max)("a"), TypeError, "nondiff_argnums"),
    (lambda: grad(with_jvp(lambda p, t: t[0]))(1.0), TypeError, "did not return a pair"),
    (lambda: grad(with_jvp(lambda p, t: (p[0], t)))(1.0), TypeError, "must have the structure"),
    (lambda: grad(with_jvp(lambda p, t: (p[0], X)))(1.0), TypeError, r"must be float64\[\]"),
    (lambda: grad(with_jvp(lambda p, t: (p[0], t[0] ** 2 * t[0])))(1.0), TypeError, "not linear"),
    (lambda: grad(with_jvp(lambda p, t: (t[0], t[0])))(1.0), TypeError, "from the primals alone"),
    (lambda: grad(ferrule.jit(with_jvp(lambda p, t: (X, X))))(1.0), TypeError, "the two agree"),
    (lambda: grad(with_vjp(max, identity))(1.0), TypeError, "out, residuals"),
    (lambda: grad(with_vjp(lambda _, g: g))(1.0), TypeError, "must be a tuple"),
    (lambda: grad(with_vjp(lambda _, g: (g, g)))(1.0), TypeError, r"structure \(\*,\)"),
    (lambda: grad(with_vjp(lambda _, g: (X,)))(1.0), TypeError, r"argument 0 \(x\) .*\[3\]"),
]
# fmt: on


@pytest.mark.parametrize(("mistake", "error", "message"), CASES, ids=[case[2] for case in CASES])
def test_bad_input(mistake, error, message):
    with pytest.raises(error, match=rf"^test_errors.py:\d+: .*{message}"):
        mistake()
    assert grad(fnp.sin)(0.0) == 1.0  # no trace is left in force
