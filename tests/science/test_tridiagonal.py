"""`tridiagonal_solve` against SciPy's, on easy matrices, hard ones and singular ones."""

import numpy as np
import pytest
from science.definitions import dense, hard_systems, singular_systems
from scipy.linalg import solve_banded

import ferrule
from ferrule.lax.linalg import tridiagonal_solve

RNG = np.random.default_rng(0)
DL, D, DU, B = RNG.uniform(size=(4, 6)) + np.array([[0], [3], [0], [0]])


def by_scipy(dl, d, du, b):
    return solve_banded((1, 1), [np.roll(du, 1), d, np.roll(dl, -1)], b)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_hard_systems_are_solved_as_well_as_by_scipy(dtype):
    dl, d, du, b = hard_systems(dtype)
    found = np.asarray(tridiagonal_solve(dl, d, du, b))
    assert found.dtype == dtype
    eps, matrices = np.finfo(dtype).eps, dense(dl, d, du).astype(complex)
    expected = np.array(list(map(by_scipy, dl, d, du, b)))
    size = np.abs(expected).max(axis=1)
    assert (np.abs(found - expected).max(axis=1) < 10 * eps * np.linalg.cond(matrices) * size).all()
    residual = np.abs((matrices @ found[..., None])[..., 0] - b).max(axis=1)
    assert (residual < 10 * eps * np.abs(matrices).max(axis=(1, 2)) * size).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_singular_matrix_raises(dtype):
    solve = ferrule.jit(tridiagonal_solve)
    for system in zip(*singular_systems(dtype), strict=True):
        with pytest.raises(np.linalg.LinAlgError, match=r"test_tridiagonal.py.*singular"):
            solve(*system)


def test_a_singular_matrix_is_reported_wherever_it_is_met():
    def total(b):
        return tridiagonal_solve([0, 1], [1, 1], [1, 0], b).sum()

    on_xla = ferrule.jit(total, backend="xla")
    for f in (total, ferrule.grad(total), ferrule.jit(ferrule.grad(total)), on_xla):
        with pytest.raises(np.linalg.LinAlgError, match=r"test_tridiagonal.py.*singular"):
            f(np.ones(2)).block_until_ready()


@pytest.mark.parametrize("shift", [0, -0.5, -1.9])
def test_a_long_system_is_not_mistaken_for_a_singular_one(shift):
    ones = np.ones(100_000)
    system = -ones, (2 + shift) * ones, -ones, ones
    expected = by_scipy(*system)
    np.testing.assert_allclose(tridiagonal_solve(*system), expected, 0, 1e-6 * abs(expected).max())


def test_scaled_rows_and_columns_are_not_mistaken_for_singular():
    rows, columns = 10.0 ** RNG.integers(-100, 100, (2, 6))
    scaled = rows * DL * np.roll(columns, 1), rows * D * columns, rows * DU * np.roll(columns, -1)
    found = tridiagonal_solve(*scaled, rows * B)
    np.testing.assert_allclose(found * columns, by_scipy(DL, D, DU, B))


def test_perturbing_a_singular_matrix_gives_its_null_vector():
    x = tridiagonal_solve([0, -1, -1], [1, 2, 1], [-1, -1, 0], [1, 2, 4], perturb_singular=True)
    np.testing.assert_allclose(x / x[0], 1)
    assert 1e14 < x[0] < np.inf


@pytest.mark.parametrize("d", [D, 0 * D])
def test_the_corners_are_not_read(d):
    dl, du = np.r_[np.nan, DL[1:]], np.r_[DU[:-1], np.nan]
    x, change = ferrule.jvp(lambda dl, du: tridiagonal_solve(dl, d, du, B), (dl, du), (dl, du))
    np.testing.assert_allclose(x, by_scipy(DL, d, DU, B))
    assert np.isfinite(change).all()


def test_nan_stays_in_its_own_system():
    x = tridiagonal_solve(DL, [D, D * np.nan], DU, B)
    np.testing.assert_allclose(x, [by_scipy(DL, D, DU, B), B * np.nan])


def test_shapes():
    assert tridiagonal_solve([9], [2], [9], [[4, 6]]).tolist() == [[2, 3]]
    assert tridiagonal_solve(DL, D, DU, np.ones((6, 0))).shape == (6, 0)
    assert tridiagonal_solve(DL, D, DU, np.ones((2, 6, 1))).shape == (2, 6, 1)


def test_the_transpose_of_a_complex_solve():
    d, b = D * (1 + 1j), B + 0j
    (found,) = ferrule.linear_transpose(lambda b: tridiagonal_solve(DL + 0j, d, DU + 0j, b), b)(b)
    np.testing.assert_allclose(found, np.linalg.solve(dense(DL, d, DU).T, b))


@pytest.mark.parametrize(
    ("system", "error", "words"),
    [
        ((DL[1:], D, DU[1:], B), ValueError, "a zero before dl"),
        ((DL, D, DU, np.ones((3, 6))), ValueError, r"b of shape \(3, 6\)"),
        (([DL] * 2, [D] * 3, DU, B), ValueError, "cannot take diagonals"),
        ((1.0, D, DU, B), ValueError, "cannot take diagonals"),
        ((DL, D, DU, B.astype("float32")), TypeError, "one dtype"),
    ],
)
def test_bad_input(system, error, words):
    with pytest.raises(error, match=f"test_tridiagonal.py.*{words}"):
        tridiagonal_solve(*system)


def test_each_call_is_reported_at_its_own_line():
    system = [0, 1], [1, 1], [1, 0], np.ones(2)
    with pytest.raises(np.linalg.LinAlgError) as first:
        tridiagonal_solve(*system)
    with pytest.raises(np.linalg.LinAlgError) as second:
        tridiagonal_solve(*system)
    for error in (first, second):
        assert f"test_tridiagonal.py:{error.tb.tb_lineno}:" in str(error.value)
