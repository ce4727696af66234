"""Linear algebra, Fourier transforms, special functions, random numbers and the workloads."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from linalg.matrix_checks import assert_close, normal
from linalg.test_values import OURS, evaluate, operands
from xla.running import on_xla, portably

import ferrule
from ferrule import lax, random
from ferrule import numpy as xp
from ferrule.scipy import special
from ferrule.scipy.integrate import odeint

# `a` is square, `p` positive definite, `t` tall, `w` wide, and `b` has two columns.
FACTORISATIONS = """
sl.lu(w); sl.lu_solve(sl.lu_factor(a), b, 2); la.solve(a, b); la.cholesky(p); la.cholesky(-p)
sl.solve_triangular(p, b, "T"); sl.qr(t, pivoting=True); abs(la.eigh(a)[1]); la.pinv(w)
"""
# Matrices that are singular, tiny, huge, empty or not finite.
AWKWARD = """
la.eigvalsh(b @ H(b) * 1e-200) * 1e200; (lambda u, s, v: (s, u @ H(u)))(*la.svd(b @ H(b)))
la.qr(t * 1e200)[0]; la.det(0 * a); la.inv(a / 0); la.qr(t[:, :0], "complete")
la.solve(p[:2, :2], b[:2])
"""


@pytest.mark.parametrize(
    ("run", "table", "dtype"),
    [
        (on_xla, FACTORISATIONS + "la.eig(a); sl.expm(a)", "f8"),
        (portably, FACTORISATIONS, "c16"),
        (portably, AWKWARD, "f8"),
    ],
    ids=["on LAPACK", "portable", "portable and awkward"],
)
def test_linear_algebra(run, table, dtype):
    function = ferrule.vmap(evaluate(table, OURS))
    stacks = ferrule.tree.map(lambda *xs: xp.stack(xs), *(operands(7, dtype, n) for n in (0, 1)))
    found, wanted = run(function)(stacks), function(stacks)
    for row in wanted:
        assert_close(found[row], wanted[row], label=row)


def transforms(x):
    fft, single = xp.fft, x.astype("f4")
    return (
        *(fft.fftn(x), fft.ifft(x, axis=1, norm="ortho"), fft.rfftn(single, axes=(2, 0))),
        *(fft.irfft2(x + 1j, (4, 7)), fft.hfft(x + 1j, 6, 0), fft.ihfft(x, norm="forward")),
    )


def test_fourier_transforms():
    x = normal(3, 2, 5, 4)
    assert_close(portably(transforms)(x), transforms(xp.asarray(x)))


RNG = np.random.default_rng(0)
EDGES = [0.0, 1, -1, 2, -2, 0.5, 12, 171, 172, np.inf, -np.inf, np.nan]
LINE = np.concatenate([RNG.uniform(-60, 60, 200), RNG.uniform(-3, 3, 100), EDGES])
SIZES = np.concatenate([np.exp(RNG.uniform(-4, 6, 20)), EDGES])
UNIT = np.concatenate([RNG.uniform(0, 1, 8), [0, 1, -1, 2, np.nan, 1e-20]])
SPECIAL = {
    **dict.fromkeys(["gamma", "dawsn", "exp1", "expi", "zeta", "gammaln", "digamma"], (LINE,)),
    **dict.fromkeys(["erf", "erfcx", "log_ndtr", "i1e"], (LINE,)),
    **dict.fromkeys(["erfinv", "ndtri"], (UNIT,)),
    **dict.fromkeys(["gammainc", "gammaincc"], (SIZES, SIZES)),
    "betainc": (SIZES[:24], SIZES[:24], UNIT),
    "polygamma": (np.array([0, 1, 2, 7]), LINE[:20]),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_need_no_host(name):
    function, points = getattr(special, name), np.meshgrid(*SPECIAL[name])
    np.testing.assert_allclose(portably(function)(*points), function(*points), 1e-11, 1e-300)


def test_scipys_functions_run_on_the_host():
    def function(x):
        return special.kv(1.5, x), special.gammainc(2.0, x)

    assert_close(on_xla(function)(SIZES[:20]), function(SIZES[:20]))


def draws(key):
    first, second = random.split(random.fold_in(key, 3))
    exact = random.bits(first, (5,)), random.uniform(first, (4,), "f4")
    exact += random.randint(key, (9,), 0, 2**40), random.uniform(key, (9,))
    counted = random.permutation(second, 9), random.poisson(key, 20.0, (3,))
    return (*exact, *counted), (random.normal(first, (7,)), random.gamma(second, 0.5, (3,)))


def test_random_streams_are_the_same():
    (exact, close), wanted = portably(draws)(random.key(1)), ferrule.jit(draws)(random.key(1))
    for found, expected in zip(exact, wanted[0], strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert_close(close, wanted[1], 1e-13)


@pytest.mark.slow
def test_solvers_and_their_gradients_need_no_host():
    def loss(x):
        path = odeint(lambda y, t: -x * y, x, xp.linspace(0, 1, 3))
        return lax.linalg.tridiagonal_solve(x, x + 3, x, path.T).sum()

    gradient = ferrule.grad(loss)
    assert_close(portably(gradient)(UNIT[:5]), ferrule.jit(gradient)(UNIT[:5]))


WORKLOADS = {
    name: build
    for file in ("workloads.py", "more_workloads.py")
    for name, build in runpy.run_path(Path(__file__).parents[2] / "benchmarks" / file)[
        "WORKLOADS"
    ].items()
}


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.slow
def test_workloads(name, optimised):
    function, arguments = WORKLOADS[name](ferrule, xp, lax)
    found, wanted = (
        ferrule.tree.leaves(jit(function)(*arguments)) for jit in (on_xla, ferrule.jit)
    )
    for ours, theirs in zip(map(np.asarray, found), map(np.asarray, wanted), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        tolerance = 2e-3 if ours.dtype == np.float32 else 1e-6
        assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


@pytest.mark.parametrize("shape", [(300, 300, 300), (1000, 25, 1), (1, 500, 40)])
@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_products_keep_every_bit_of_single_precision(shape, dtype, optimised):
    rng, (rows, depth, columns) = np.random.default_rng(0), shape
    a, b = (rng.normal(size=size).astype(dtype) for size in [(rows, depth), (depth, columns)])
    exact = a.astype("c16") @ b.astype("c16")
    # Operands cut to TF32's ten bits would be wrong by 3e-4 of this scale.
    np.testing.assert_allclose(on_xla(xp.matmul)(a, b), exact, atol=1e-5 * depth**0.5)
