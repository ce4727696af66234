"""`scipy.special` against SciPy, eager, compiled and batched, and against finite differences."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.special

import ferrule
from ferrule.scipy import special

RNG = np.random.default_rng(0)
EDGES = [0.0, -0.0, 1, -1, 2, -2, 0.5, 12, 20, 1e-300, -1e-300, 1e300, -1e300, np.inf, -np.inf]
SIZES = np.concatenate([np.exp(RNG.uniform(-30, 30, 500)), RNG.uniform(0, 40, 1500)])
LINE = np.concatenate([SIZES, -SIZES, RNG.uniform(-3, 3, 1000), EDGES, [np.nan]])
TAILS = np.exp(RNG.uniform(-700, 0, 500))
UNIT = np.concatenate([RNG.uniform(0, 1, 2000), TAILS, 1 - TAILS ** (1 / 20), EDGES, [np.nan]])
A, B = RNG.uniform(0.2, 6, (2, 40))
P, X = RNG.uniform(0.05, 0.95, 40), RNG.uniform(-2.5, 2.5, 40)

# Functions with a formula of our own: the points, and the error allowed, relative and absolute.
# SciPy's own error grows with x**2 in the normal tail.
FORMULAS = {
    "erf": (LINE, 1e-15, 0),
    "erfc": (LINE, 1e-13, 1e-307),
    "erfcx": (LINE, 1e-13, 0),
    "ndtr": (LINE, 4e-13, 1e-307),
    "log_ndtr": (LINE, 4e-13, 1e-307),
    "erfinv": (np.concatenate([UNIT, -UNIT]), 2e-15, 0),
    "erfcinv": (2 * UNIT, 2e-15, 0),
    "ndtri": (UNIT, 2e-15, 0),
    "gammaln": (LINE, 2e-15, 1e-14),
    "digamma": (np.concatenate([SIZES, EDGES]), 2e-15, 0),
    "i0e": (LINE, 3e-15, 0),
    "i1e": (LINE, 3e-15, 0),
    "logit": (UNIT, 1e-15, 0),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_are_accurate_everywhere(name):
    x, relative, absolute = FORMULAS[name]
    ours, expected = getattr(special, name), getattr(scipy.special, name)(x)
    for run in (ours, ferrule.jit(ours)):
        np.testing.assert_allclose(run(x), expected, relative, absolute)


def test_betaln_does_not_cancel():
    large = np.exp(np.linspace(0, 60, 200))
    found = ferrule.jit(special.betaln)(2, large)
    np.testing.assert_allclose(found, -np.log(large) - np.log1p(large), 4e-15)


def test_digamma_below_zero():
    """Against the recurrence, since SciPy loses digits near the poles."""
    x = RNG.uniform(-30, 0, 500)
    expected = scipy.special.digamma(x + 32) - np.sum(1 / (x[:, None] + np.arange(32)), 1)
    np.testing.assert_allclose(ferrule.jit(special.digamma)(x), expected, 4e-15, 1e-14)


def test_trigamma_on_both_sides_of_zero():
    x = np.concatenate([RNG.uniform(-30, 30, 500), SIZES, [0, -3, np.inf]])
    found = ferrule.jit(ferrule.vmap(ferrule.grad(special.digamma)))(x)
    np.testing.assert_allclose(found, scipy.special.polygamma(1, x), 1e-14)


# The arguments of each function, and the positions by which it has a derivative if not all.
ROWS = {
    **dict.fromkeys(["erf", "erfc", "erfcx", "ndtr", "log_ndtr", "dawsn", "expit"], ([X],)),
    **dict.fromkeys(["i0", "i0e", "i1", "i1e", "j0", "j1", "log_expit"], ([X],)),
    **dict.fromkeys(["softmax", "log_softmax", "logsumexp"], ([X],)),
    **dict.fromkeys(["erfinv", "erfcinv", "ndtri", "logit", "entr"], ([P],)),
    **dict.fromkeys(["gamma", "gammaln", "digamma", "psi", "gammasgn"], ([P - 3 + A // 1],)),
    **dict.fromkeys(["exp1", "expi", "k0", "k1", "y0", "y1", "factorial"], ([A],)),
    **dict.fromkeys(["beta", "betaln", "xlogy", "xlog1py", "rel_entr", "kl_div"], ([A, B],)),
    **dict.fromkeys(["gammainc", "gammaincc"], ([A, B],)),
    **dict.fromkeys(["gammaincinv", "gammainccinv"], ([A, P],)),
    **dict.fromkeys(["betainc", "betaincinv", "hyp1f1"], ([A, B, P],)),
    **dict.fromkeys(["iv", "jv", "kv", "yv"], ([A, B],)),
    "hyp2f1": ([A, P, B, P / 2],),
    "zeta": ([A + 1, B],),
    "polygamma": ([np.arange(40) % 4, A], [1]),
    "comb": ([A + B, B],),
}


def test_every_function_has_a_row():
    assert {*ROWS, "multigammaln"} == set(special.__all__)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values(dtype):
    inputs = {
        name: [x.astype(dtype) if x.dtype.kind == "f" else x for x in row[0]]
        for name, row in ROWS.items()
    }

    def everything(inputs):
        return {name: getattr(special, name)(*args) for name, args in inputs.items()}

    stacked = ferrule.tree.map(lambda x: np.stack([x[::-1], x]), inputs)
    batched = ferrule.tree.map(lambda x: x[1], ferrule.vmap(everything)(stacked))
    tolerance = 2e-5 if dtype == "float32" else 1e-12
    for results in (everything(inputs), ferrule.jit(everything)(inputs), batched):
        for name, found in results.items():
            expected = getattr(scipy.special, name)(*(x.astype(float) for x in inputs[name]))
            assert found.dtype == dtype, name
            np.testing.assert_allclose(found, expected, tolerance, tolerance / 10, err_msg=name)


def difference(f, x, step=1e-5):
    return (np.asarray(f(x * (1 + step))) - np.asarray(f(x * (1 - step)))) / (2 * step * x)


@pytest.mark.parametrize("name", [name for name in ROWS if "softmax" not in name])
def test_first_and_second_derivatives(name):
    if name == "logsumexp":
        args, varied = [X[:1]], None
    else:
        args, varied = (*ROWS[name], None)[:2]
    for position in varied or range(len(args)):

        def f(x, position=position):
            return getattr(special, name)(*args[:position], x, *args[position + 1 :])

        derivative, x = ferrule.grad(lambda x, f=f: f(x).sum()), args[position]
        curvature = ferrule.jvp(derivative, (x,), (np.ones_like(x),))[1]
        np.testing.assert_allclose(derivative(x), difference(f, x), 1e-5, 1e-7)
        np.testing.assert_allclose(curvature, difference(derivative, x), 1e-5, 1e-6)


def test_gammainc_by_its_shape_at_every_scale():
    a, q = np.meshgrid([0.02, 0.3, 1, 2.4, 3, 7, 30, 1e3, 1e5], [1e-5, 0.1, 0.5, 0.6, 0.9, 0.9999])
    x, step = scipy.special.gammaincinv(a, q), 1e-5 * np.minimum(a, np.sqrt(a))
    expected = (
        (scipy.special.gammainc(a + step, x) - scipy.special.gammainc(a - step, x)) / step / 2
    )
    derivative = ferrule.grad(lambda a: special.gammainc(a, x).sum())
    for run in (derivative, ferrule.jit(derivative)):
        np.testing.assert_allclose(run(a), expected, 1e-6)


DERIVATIVES_AT_EDGES = [
    (special.log_ndtr, -1e10, 1e10),
    (special.log_ndtr, 60.0, 0),
    (ferrule.grad(special.log_ndtr), -1e6, -1),
    (ferrule.grad(special.log_ndtr), 60.0, 0),
    (lambda y: special.xlogy(0, y), 0.0, 0),
    (lambda y: special.xlog1py(0, y), -1.0, 0),
    (lambda x: special.xlogy(x, 2.0), 0.0, np.log(2)),
    (special.i1e, 0.0, 0.5),
    (ferrule.grad(special.i0), 0.0, 0.5),
    (lambda a: special.gammainc(a, 0.0), 2.0, 0),
    (lambda a: special.gammainc(a, np.inf), 2.0, 0),
    (lambda x: special.gammainc(1.0, x), 0.0, 1),
    (lambda q: special.rel_entr(0.0, q), 0.0, 0),
    (special.logit, 0.5, 4),
]


@pytest.mark.parametrize(("f", "x", "expected"), DERIVATIVES_AT_EDGES)
def test_derivatives_at_edges(f, x, expected):
    np.testing.assert_allclose(ferrule.grad(f)(x), expected, 1e-10)


@pytest.mark.parametrize("name", ["xlogy", "xlog1py", "rel_entr", "kl_div"])
def test_pairs_of_edges(name):
    values = np.array([0, 0.5, 3, -1, np.nan])
    ours, expected = getattr(special, name), getattr(scipy.special, name)(values[:, None], values)
    for run in (ours, ferrule.jit(ours)):
        np.testing.assert_allclose(run(values[:, None], values), expected, 1e-14)


def test_other_arguments():
    np.testing.assert_allclose(special.multigammaln(A + 1, 3), scipy.special.multigammaln(A + 1, 3))
    np.testing.assert_allclose(special.zeta([2, 4]), [np.pi**2 / 6, np.pi**4 / 90])
    np.testing.assert_allclose(special.comb(5, [-1, 2, 6]), [0, 10, 0])
    np.testing.assert_allclose(special.comb(5, 2, repetition=True), 15)
    assert special.factorial([-1, 0, 5]).tolist() == [0, 1, 120]
    assert special.erf(np.zeros((0, 2), ">f4")).shape == (0, 2)


BAD_INPUTS = {
    "takes real values": lambda: special.erf(1j),
    "takes 2 arguments": lambda: special.xlogy(1.0),
    "out=": lambda: special.erf(1.0, out=np.zeros(())),
    "as its order": lambda: special.polygamma(1.5, 1.0),
    "no derivative by its order beyond": lambda: ferrule.grad(ferrule.hessian(special.kv))(
        1.0, 2.0
    ),
}


@pytest.mark.parametrize("words", BAD_INPUTS)
def test_bad_input(words):
    with pytest.raises((TypeError, NotImplementedError), match=rf"test_special.py.*{words}"):
        BAD_INPUTS[words]()


def test_scipy_itself_is_loaded_only_when_called():
    script = "import sys, ferrule.scipy.stats; sys.exit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ["rel_entr", "kl_div"])
def test_divergences_at_infinity(name):
    p, q = np.array([[np.inf, -np.inf, 1.0, np.nan], [-np.inf, 1.0, -np.inf, -1.0]])
    np.testing.assert_array_equal(
        getattr(ferrule.scipy.special, name)(p, q), [np.inf] * 3 + [np.nan]
    )


@pytest.mark.parametrize(
    ("f", "coefficients"),
    [
        (lambda x: special.hyp1f1(-1.0, -1.0, x), [1, 1]),
        (lambda x: special.hyp1f1(-2.0, -2.0, x), [1, 1, 1 / 2]),
        (lambda x: special.hyp1f1(-1.0, -2.0, x), [1, 1 / 2]),
        (lambda x: special.hyp2f1(-1.0, 3.0, -2.0, x), [1, 3 / 2]),
        (lambda x: special.hyp2f1(3.0, -2.0, 4.0, x), [1, -3 / 2, 3 / 5]),
    ],
)
def test_hypergeometric_polynomials_have_every_derivative(f, coefficients):
    polynomial = np.polynomial.Polynomial(coefficients)
    for _ in range(5):
        for x in (0.0, 0.5, 2.0):
            np.testing.assert_allclose(f(x), polynomial(x), atol=1e-13)
        f, polynomial = ferrule.grad(f), polynomial.deriv()
