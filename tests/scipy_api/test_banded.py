"""`solve_banded` against SciPy's, on matrices that need row exchanges."""

import contextlib

import numpy as np
import pytest
import scipy.linalg

import ferrule
from ferrule.scipy.linalg import solve_banded
from ferrule.testing import check_grads

RNG = np.random.default_rng(0)


def bands(lower, upper, n):
    """With NaN in the corners, which must not be read."""
    rows = np.arange(n) + np.arange(-upper, lower + 1)[:, None]
    return np.where((rows >= 0) & (rows < n), RNG.normal(size=rows.shape), np.nan)


@pytest.mark.parametrize(
    ("lower", "upper", "sides", "factor"),
    [(1, 1, (7,), 1), (2, 3, (40, 2), 1), (0, 0, (3,), 1), (0, 2, (5,), 1), (4, 0, (3,), 1j)],
)
def test_values(lower, upper, sides, factor):
    ab, b = factor * bands(lower, upper, sides[0]), RNG.normal(size=sides)
    expected = scipy.linalg.solve_banded((lower, upper), np.nan_to_num(ab), b)
    np.testing.assert_allclose(solve_banded((lower, upper), ab, b), expected, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("lower", [1, 2])
def test_stacks_and_a_singular_example(lower):
    ab, b = np.stack([bands(lower, 1, 6) for _ in range(3)]), RNG.normal(size=6)
    expected = [scipy.linalg.solve_banded((lower, 1), np.nan_to_num(each), b) for each in ab]
    for singular in (
        contextlib.nullcontext(),
        pytest.raises(np.linalg.LinAlgError, match="singular"),
    ):
        with singular:  # from one line, to compile once
            np.testing.assert_allclose(solve_banded((lower, 1), ab, b), expected)
        ab[2, :, 3] = 0


@pytest.mark.slow
def test_derivatives():
    ab, b = np.nan_to_num(bands(2, 1, 5)), RNG.normal(size=5)
    check_grads(lambda ab, b: solve_banded((2, 1), ab, b), (ab, b), order=1)
    hessian = ferrule.hessian(lambda s: solve_banded((2, 1), s * ab, b))(1.0)
    np.testing.assert_allclose(hessian, 2 * scipy.linalg.solve_banded((2, 1), ab, b))


def test_shapes_must_fit():
    with pytest.raises(ValueError, match=r"Give \(l \+ u \+ 1, n\)"):
        solve_banded((1, 1), np.ones((2, 4)), np.ones(4))
