"""The mistakes of a newcomer from NumPy and SciPy are told with their line and their fix."""

import functools

import numpy as np
import pytest
import scipy.fft
import scipy.integrate
import scipy.interpolate
import scipy.linalg
import scipy.optimize
import scipy.sparse.linalg
import scipy.special
import scipy.stats

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jit, lax, vmap
from ferrule.interpreters import FoundValue, find_by_value

WRITE = r"into a NumPy array.*\.at\[i\]\.set\(x\).*ferrule.imperative"
MISTAKES = {
    "a[0] = x[0]": WRITE,
    "a[1] += x[0]": WRITE,
    "a[1:] = x[1:]": WRITE,
    "a += x": WRITE,
    "a.fill(x[0])": WRITE,
    "np.add.at(a, [0], x[0])": WRITE,
    "scipy.special.gamma(x)": r"gamma .* Use ferrule.scipy.special.gamma, .*imperative",
    "scipy.special.struve(0, x)": r"scipy.special.struve .*no function of that name.*pure_callback",
    "scipy.special.logsumexp(x)": r"Use ferrule.scipy.special.logsumexp,",
    "scipy.linalg.solve(np.eye(3), x)": r"Use ferrule.scipy.linalg.solve,",
    "scipy.sparse.linalg.cg(np.eye(3), x)": r"Use ferrule.scipy.sparse.linalg.cg,",
    "scipy.stats.norm.pdf(x)": r"Use ferrule.scipy.stats.norm,",
    "scipy.integrate.quad(lambda t: t * x[0], 0, 1)": r"Use ferrule.scipy.integrate.quad,",
    "scipy.interpolate.CubicSpline(np.arange(3), x)": r"Use ferrule.scipy.interpolate.CubicSpline,",
    "scipy.fft.fft(x)": r"Use ferrule.numpy.fft.fft,",
    "'%.3f' % x[0]": r"formatting .*debug.print",
}
TRANSFORMS = {
    "jit": jit,
    "grad": grad,
    "vmap": lambda f: lambda x: vmap(f)(x[None]),
    "a loop": lambda f: lambda x: lax.map(f, x[None]),
}


def function_of(statement):
    namespace = {"np": np, "scipy": scipy, "__name__": "model"}
    source = f"def f(x):\n a = np.zeros(3)\n {statement}\n return x.sum()"
    exec(compile(source, "model.py", "exec"), namespace)
    return namespace["f"]


@pytest.mark.parametrize("statement", MISTAKES)
def test_the_line_and_the_fix(statement):
    for transform in TRANSFORMS.values():
        with pytest.raises(TypeError, match=rf"^model.py:3: .*{MISTAKES[statement]}"):
            transform(function_of(statement))(np.ones(3))


def test_a_format_works_where_the_value_is_known(capsys):
    f = function_of("print(f'{x[0]:.3f}')")
    for name in ("jit", "vmap", "a loop"):
        with pytest.raises(TypeError, match=r"^model.py:3: formatting .*debug.print"):
            TRANSFORMS[name](f)(np.ones(3))
    grad(f)(np.ones(3))
    assert capsys.readouterr().out == "1.000\n"


def test_a_mistake_in_a_function_that_scipy_calls_is_that_functions():
    with pytest.raises(TypeError, match=r"test_advice.py:\d+: `if`.*lax.cond"):
        jit(lambda x: scipy.optimize.brentq(lambda t: t if x > 0 else -t, -1, 1))(1.0)


@pytest.mark.slow
def test_a_function_of_jaxs_needs_its_bridge():
    import jax.numpy as jnp

    def model(x):
        y = jnp.log(x)
        return jnp.sum(y)

    for f in (model, ferrule.bridges.accelerate(model)):
        for tool in (functools.partial(ferrule.explain, f), find_by_value(f, np.nan), grad(f)):
            with pytest.raises(TypeError, match=r"as bridges.from_jax\(f\)"):
                tool(np.ones(3))
    with pytest.raises(FoundValue, match=r"log made nan at index \[1\].\n +y = jnp.log\(x\)"):
        find_by_value(ferrule.bridges.from_jax(model), np.nan)(np.array([1.0, -1.0]))


# Each fails for the second of three examples.
CHECKS = {
    "require": (lambda x: ferrule.errors.require(x, x > 0, "Negative."), [1.0, -1.0, 1.0]),
    "a quantile": (lambda q: xp.quantile(np.arange(4.0), q), [0.5, 1.5, 0.5]),
    "only NaN": (lambda x: xp.nanargmax(xp.stack([x, x])), [1.0, np.nan, 1.0]),
    "a sampler": (lambda p: ferrule.random.bernoulli(ferrule.random.key(0), p), [0.5, -1.0, 0.5]),
}


@pytest.mark.slow
def test_a_solver_that_does_not_converge_names_the_example():
    def solve(diagonal):
        return ferrule.scipy.sparse.linalg.cg(lambda x: diagonal * x, np.ones(3), maxiter=1)[0]

    with pytest.raises(RuntimeError, match=r"converge in 1 steps.* example 1 of the batch"):
        vmap(solve)(np.array([[2.0, 2, 2], [1, 2, 3]]))


@pytest.mark.parametrize("message", ["too large", "too large."])
def test_the_example_has_a_sentence_of_its_own(message):
    with pytest.raises(ValueError, match=r"too large\. This is example 1 of the batch\.$"):
        vmap(lambda x: ferrule.errors.require(x, x < 1, message))(np.array([0.0, 2.0]))


@pytest.mark.parametrize("name", CHECKS)
def test_a_failed_check_names_the_example(name):
    f, xs = CHECKS[name]
    with pytest.raises(ValueError, match=r"test_advice.py:\d+: .* example 1 of the batch"):
        jit(vmap(f))(np.array(xs))
    with pytest.raises(ValueError, match=r" example \(0, 1\) of the batch"):
        vmap(vmap(f))(np.array([xs]))
