"""The exponential, square root and logarithm. Each shape costs a compilation, so few are used."""

import numpy as np
import pytest
import scipy.linalg
from linalg.matrix_checks import assert_close, assert_derivatives, normal, positive

import ferrule
import ferrule.scipy.linalg

sl = ferrule.scipy.linalg
JORDAN = np.array([[2.0, 1, 0], [0, 2, 1], [0, 0, 2]])
TURN = scipy.linalg.expm(np.cross(np.eye(3), [1.0, 2.0, 0.5]))
# The identity and the Jordan block have repeated eigenvalues.
REGULAR = np.stack([np.eye(3), JORDAN, positive(normal(3, 3)), TURN, normal(3, 3) + 4 * np.eye(3)])


def each(function, stack):
    return np.stack([function(a) for a in stack])


@pytest.mark.parametrize("name", ["expm", "sqrtm", "logm"])
@pytest.mark.slow
def test_values_and_derivatives(name):
    ours, theirs = getattr(sl, name), getattr(scipy.linalg, name)
    assert_close(ours(REGULAR), each(theirs, REGULAR).real, 1e-12)
    assert_derivatives(ours, REGULAR, order=2 if name != "logm" else 1)
    assert np.isnan(ours(np.where(np.eye(3) == 1, np.inf, REGULAR))).all()
    a = normal(6, 6, dtype="c8")
    assert_close(ours(a), theirs(a.astype(complex)), 1e-4, dtypes=False)
    assert ours(a).dtype == a.dtype


def test_derivatives_compiled_and_batched():
    a = normal(3, 3)
    jacobian = ferrule.jit(ferrule.jacrev(sl.expm))(a)
    assert_close(np.tensordot(jacobian, a.T), scipy.linalg.expm_frechet(a, a.T)[1])


def test_complex_derivatives():
    a = normal(6, 6, dtype=complex)
    assert_derivatives(sl.expm, a, order=1)
    expected = scipy.linalg.expm_frechet(a, a.T)
    assert_close(sl.expm_frechet(a, a.T), expected)


@pytest.mark.slow
def test_each_matrix_is_scaled_for_itself():
    skew = normal(3, 3) - normal(3, 3).T
    far_from_normal = np.array([[1, 1e8, 0], [0, -1, 0], [0, 0, 0]])
    stack = np.stack([0 * skew, 1e-9 * skew, 1e6 * skew, -1e3 * JORDAN, far_from_normal])
    exact = each(scipy.linalg.expm, stack)
    w, v = np.linalg.eigh(1j * stack[2])  # SciPy's own result is out by 1e-8 here.
    exact[2] = ((v * np.exp(-1j * w)) @ v.conj().T).real
    for got, expected in zip(sl.expm(stack), exact, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-7, atol=1e-30)
    rates = np.array([[-1e20, 1, -3], [-300, -300, -50], [-1e8, 1e-9, 5], [0, 0, 0], [300, -1, 2]])
    diagonals = np.asarray(sl.expm(rates[:, None] * np.eye(3))).diagonal(0, 1, 2)
    np.testing.assert_allclose(diagonals, np.exp(rates), rtol=1e-11)
    scaled = REGULAR * np.array([1e-200, 1e-5, 1e200, 1, 1e5])[:, None, None]
    logs = np.log([1e-200, 1e-5, 1e200, 1, 1e5])[:, None, None] * np.eye(3)
    assert_close(sl.logm(scaled), each(scipy.linalg.logm, REGULAR).real + logs, 1e-12)


def test_singular_matrices_and_roots_that_are_not_real():
    column = normal(3, 1)
    stack = np.stack(
        [0 * JORDAN, column @ column.T, np.diag([0.0, 0, 4]), -JORDAN, JORDAN - 2 * np.eye(3)]
    )
    roots = np.asarray(sl.sqrtm(stack))
    assert_close(roots[:3] @ roots[:3], stack[:3], 1e-7)
    assert not np.isfinite(roots[3:]).all(axis=(1, 2)).any()
    assert np.isnan(np.asarray(sl.logm(stack))[[0, 2, 3, 4]]).all()
    rootless = np.array([[0.0, 1, 0], [0, 1, 1], [0, 0, 0]])
    assert np.isnan(sl.sqrtm(np.stack([rootless] * 5))).all()
