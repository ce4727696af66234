"""Matrices that are semidefinite, near a cut, extreme in scale, or not Hermitian as promised."""

import numpy as np
import pytest
import scipy.linalg
from linalg.matrix_checks import adjoint, assert_close, assert_derivatives, normal, positive

import ferrule
import ferrule.scipy.linalg
from ferrule import lax
from ferrule import numpy as xp

pytestmark = pytest.mark.slow

la, sl = xp.linalg, ferrule.scipy.linalg

# --- Reading one triangle

READERS = {
    "eigvalsh": lambda la, sl, a: la.eigvalsh(a),
    "eigh": lambda la, sl, a: abs(la.eigh(a)[1]),
    "cholesky": lambda la, sl, a: la.cholesky(a),
    "upper cholesky": lambda la, sl, a: la.cholesky(a, upper=True),
    "svd": lambda la, sl, a: la.svd(a, hermitian=True)[1],
    "pinv": lambda la, sl, a: la.pinv(a, hermitian=True),
    "generalised": lambda la, sl, a: sl.eigvalsh(a * a, a),
}


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("name", READERS)
def test_one_triangle_is_read_and_a_hermitian_matrix_has_a_hermitian_gradient(name, dtype):
    def function(a):
        return READERS[name](la, sl, a)

    hermitian = positive(normal(3, 3, dtype=dtype))
    skewed = hermitian + np.triu(normal(3, 3, dtype=dtype, seed=1), 1) / 5
    assert_close(function(skewed), READERS[name](np.linalg, scipy.linalg, skewed))
    assert_derivatives(function, skewed, order=1)
    expected = ferrule.grad(lambda a: abs(function((a + adjoint(a)) / 2) + 1).sum())(hermitian)
    rounded = hermitian * (1 + 1e-15 * np.tri(3))
    gradients = ferrule.vmap(ferrule.grad(lambda a: abs(function(a) + 1).sum()))
    assert_close(list(gradients(np.stack([hermitian, rounded]))), [expected] * 2)


def test_other_readings_on_request():
    a = np.array([[4.0, 0.0], [2.0, 3.0]])
    assert_close(ferrule.jit(la.eigvalsh)(a), np.linalg.eigvalsh(a))
    for values in la.eigvalsh(a, symmetrize_input=True), lax.linalg.eigh(a)[1]:
        assert_close(values, np.linalg.eigvalsh((a + a.T) / 2))
    assert_close(lax.linalg.cholesky(a), np.linalg.cholesky((a + a.T) / 2))
    assert ferrule.grad(lambda a: la.eigvalsh(a, "L")[0])(a + a.T)[0, 1] == 0
    assert la.matrix_rank(np.array([[1, np.nan], [1, 1]]), hermitian=True) == 1


# --- Ranks and least squares


@pytest.mark.parametrize("run", [lambda f: f, ferrule.jit], ids=["eager", "compiled"])
def test_a_matrix_that_is_not_finite_has_no_rank(run):
    stack = np.stack([np.eye(2), np.diag([1, np.inf]), np.diag([np.nan, 1])])
    for a in stack[1:]:
        with pytest.raises(la.LinAlgError, match=r"test_awkward_matrices.py:\d+: .*no rank"):
            run(lambda a: la.matrix_rank(a))(a)
    assert la.lstsq(stack, np.ones(2))[2].tolist() == [2, -1, -1]


@pytest.mark.parametrize(("dtype", "power"), [("f8", 900), ("f8", -900), ("c8", 100), ("f4", -100)])
def test_least_squares_at_any_scale(dtype, power):
    def along(t, scale):
        a = (q + t * e) * scale
        return (la.pinv(a) * scale).sum().real + la.lstsq(a, q[:, 0] ** 2 * scale)[0].sum().real

    q, e = normal(2, 3, 2, dtype=dtype)
    zero = q.real.dtype.type(0)
    for mode in ferrule.jacfwd, ferrule.jacrev:
        assert_close(mode(along)(zero, 2.0**power), mode(along)(zero, 1.0))
    assert la.matrix_rank(np.full((3, 3), np.finfo(dtype).max, dtype)) == 1


def test_polar_at_singular_matrices():
    def isometry(a):
        return sl.polar(a)[0]

    flat, e = normal(3, 2) @ normal(2, 3), normal(3, 3, seed=1)
    for a in flat, np.diag([1.0, 2, 0]):
        u, du = ferrule.jvp(isometry, (a,), (e,))
        p = u.T @ a
        assert_close(u.T @ du @ p + p @ u.T @ du, u.T @ e - e.T @ u)
        assert_close(u.T @ du, -du.T @ u)
    tall = normal(3, 1) @ normal(1, 2)
    assert np.isnan(ferrule.grad(lambda a: sl.polar(a)[1].sum())(tall)).all()


# --- Functions of matrices


@pytest.mark.parametrize(("dtype", "n"), [("f8", 6), ("f4", 4)])
def test_roots_of_semidefinite_matrices(dtype, n):
    rng = np.random.default_rng(0)
    factors = [
        rng.integers(-2, 3, (100, n, 2)) * [1, 0],
        rng.normal(size=(100, n, 2)),
        rng.normal(size=(100, n, 2)) * 10 ** rng.uniform(-8, 8, (100, n, 1)),
    ]
    x, (u, v) = np.concatenate(factors), rng.uniform(size=(2, 100, n, 1))
    basis, s, _ = np.linalg.svd(x, full_matrices=False)
    matrices = np.concatenate([x @ x.mT, u @ v.mT]).astype(dtype)
    roots = np.concatenate([(basis * s[:, None]) @ basis.mT, u @ v.mT / np.sqrt(v.mT @ u)])
    errors = abs(np.asarray(sl.sqrtm(matrices)) - roots).max((1, 2))
    assert (errors <= 10 * np.finfo(dtype).eps ** 0.5 * abs(roots).max((1, 2))).all()


def test_a_root_keeps_small_eigenvalues_and_follows_a_constant_rank():
    np.testing.assert_allclose(sl.sqrtm(np.diag([1e-40, 1, 0])), np.diag([1e-20, 1, 0]))
    v, e = np.array([1.0, 2, 2]), np.array([2.0, -1, 0])
    tangent = ferrule.jvp(lambda v: sl.sqrtm(xp.outer(v, v)), (v,), (e,))[1]
    assert_close(tangent, (np.outer(v, e) + np.outer(e, v)) / 3, 1e-7)
    assert not np.isfinite(ferrule.jvp(sl.sqrtm, (np.diag([1.0, 2, 0]),), (np.eye(3),))[1]).all()


def test_the_logarithm_of_a_rotation_by_nearly_nothing_or_a_half_turn():
    def angle(t):
        return sl.logm(xp.array([[xp.cos(t), -xp.sin(t)], [xp.sin(t), xp.cos(t)]]))[1, 0]

    for t in 1e-10, np.pi - 1e-5, 1e-8 - np.pi:
        np.testing.assert_allclose(angle(t), t, rtol=1e-14)
        assert_close([ferrule.jacfwd(angle)(t), ferrule.grad(angle)(t)], [1.0, 1.0], 1e-6)
    assert_close(ferrule.jacfwd(ferrule.grad(angle))(np.pi - 1e-3), 0.0, 1e-7)
    assert np.isnan(angle(np.pi))


def test_the_exponential_at_extremes():
    ones = np.ones((2, 2))
    assert_close(sl.expm_frechet(705 * np.eye(2), ones)[1], np.exp(705) * ones)
    second = ferrule.jvp(lambda a: sl.expm_frechet(a, ones)[1], (1e-200 * ones,), (ones,))[1]
    assert_close(second, ones @ ones)


def test_exponentials_of_large_norm_are_right_or_nan():
    hopeless = [[[1e8, 1e8], [-1e8, -1e8]], [[0, 1e20], [-1e20, 0]]]
    cosh, sinh, e = np.cosh(1), np.sinh(1), np.e
    known = [
        ([[0, 1e-20], [1e20, 0]], [[cosh, sinh * 1e-20], [sinh * 1e20, cosh]]),
        ([[1, 0], [1e20, -1]], [[e, 0], [sinh * 1e20, 1 / e]]),
        ([[-1e20, 0], [0, -1]], [[0, 0], [0, 1 / e]]),
        ([[-1e6, 1e6], [2e6, -2e6]], [[2 / 3, 1 / 3]] * 2),
    ]
    matrices, expected = zip(*known, strict=True)
    found = np.asarray(sl.expm(np.array([*hopeless, *matrices])))
    assert np.isnan(found[:2]).all()
    np.testing.assert_allclose(found[2:], expected, 1e-9, 1e-30)


def test_roots_of_products_of_singular_covariances():
    x, y = np.random.default_rng(1).normal(size=(2, 2000, 4, 2))
    u, _, vh = np.linalg.svd(x.mT @ y)
    roots = x @ u @ vh @ y.mT
    errors = abs(np.asarray(sl.sqrtm(x @ x.mT @ (y @ y.mT))) - roots).max((1, 2))
    assert (errors < 1e-3 * abs(roots).max((1, 2))).all()
