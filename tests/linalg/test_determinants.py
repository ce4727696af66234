"""Determinants and solves of matrices that are singular, or whose pivots span the whole range."""

import numpy as np
import pytest
from linalg.matrix_checks import assert_close, assert_derivatives, normal

import ferrule
from ferrule import numpy as xp

la = xp.linalg
GRADIENT, HESSIAN = ferrule.grad(la.det), ferrule.hessian(la.det)


def minors(a, order):
    """The first or the second derivatives of the determinant."""
    out = np.zeros(a.shape * order, a.dtype)
    for index in np.ndindex(out.shape):
        rows, columns = index[::2], index[1::2]
        if len(set(rows)) == len(set(columns)) == order:
            turn = np.sign(np.diff(rows) * np.diff(columns)).prod()
            minor = np.linalg.det(np.delete(np.delete(a, rows, 0), columns, 1))
            out[index] = (-1) ** sum(index) * turn * minor
    return out


def scaled(x, powers):
    """Exactly, in a dtype whose range is wide enough for any of these."""
    return (x * np.ldexp(np.longdouble(1), powers)).astype(x.dtype)


def scalings(n, dtype):
    """Exponents for the rows and the columns, far apart, for which a determinant still fits."""
    top, none = np.finfo(dtype).maxexp, np.zeros(n, int)
    apart = np.array([*[3] * (n // 2), *[0] * (n % 2), *[-3] * (n // 2)]) * top // 4
    return [(apart, none), (-apart, none), (none, apart), (none, -apart), (apart // 2, -apart // 2)]


def assert_entries(got, unscaled, powers, label=""):
    """Each entry that fits must have the accuracy that it would have had without scaling."""
    info = np.finfo(unscaled.dtype)
    fits = np.broadcast_to(abs(powers) < info.maxexp - 30, unscaled.shape)
    restored = np.where(fits, scaled(np.where(fits, got, 0), -powers), unscaled)
    assert_close(restored, unscaled, 3000 * info.eps, label=label)


@pytest.mark.parametrize(
    ("n", "dtype"), [(2, "c8"), (3, "f8"), (4, "f8"), (4, "f4"), (6, "f4"), (5, "c16")]
)
def test_rows_and_columns_of_any_scale(n, dtype):
    def arrays(a, b, cotangent):
        gradient = ferrule.grad(la.det, holomorphic=a.dtype.kind == "c")
        x, pullback = ferrule.vjp(lambda b: la.solve(a, b), b)
        return la.det(a), la.slogdet(a), la.inv(a), x, gradient(a), *pullback(cotangent)

    q, b, compiled = normal(n, n, dtype=dtype), normal(n, dtype=dtype), ferrule.jit(arrays)
    for rows, columns in scalings(n, dtype):
        powers = rows[:, None] + columns
        given = scaled(q, powers), scaled(b, rows), scaled(b, columns)
        for det, (sign, log), inverse, x, gradient, by_b in arrays(*given), compiled(*given):
            total = np.trace(powers)
            assert_entries(det, np.linalg.det(q), total, "det")
            assert_close(sign * np.exp(log - total * np.log(2)).astype(dtype), np.linalg.det(q))
            assert_entries(inverse, np.linalg.inv(q), -powers.T, "inv")
            assert_entries(x, np.linalg.solve(q, b), -columns, "solve")
            assert_entries(by_b, np.linalg.solve(q.T, b), -rows, "its transpose")
            assert_entries(gradient, minors(q, 1), total - powers, "the gradient")


@pytest.mark.parametrize("n", [2, 5])
def test_entries_at_the_ends_of_the_range(n):
    q = np.where(np.tri(n, k=-1) > 0, -1.0, 1.0)  # Elimination doubles its last column.
    for run in (lambda f: f), ferrule.jit:
        solve, slogdet = run(la.solve), run(la.slogdet)
        for power in 1023, -1060:
            a = np.ldexp(q, power)
            assert_close(solve(a, a[:, -1]), np.eye(n)[-1])
            assert_close(slogdet(a)[1], np.linalg.slogdet(q)[1] + n * power * np.log(2))


def test_a_large_orthogonal_matrix():
    q = np.linalg.qr(normal(400, 400))[0]
    a, sign = q.astype("f4"), np.linalg.det(q)
    got = la.det(a), ferrule.jit(la.det)(a), la.det(a.astype("c8")).real
    assert_close(got, [sign] * 3, dtypes=False)
    assert_close(GRADIENT(a), sign * q, dtypes=False)


def test_a_gradient_that_fits_where_the_determinant_does_not():
    q = normal(5, 5)
    for power in -240, 240:
        assert_entries(GRADIENT(np.ldexp(q, power)), minors(q, 1), np.array(4 * power))
        assert_entries(HESSIAN(np.ldexp(q, power + power // 3)), minors(q, 2), np.array(4 * power))


def test_every_pivot_may_be_zero():
    expected = np.zeros((12, 12), "f4")
    expected[-1, 0] = -1
    np.testing.assert_array_equal(GRADIENT(np.eye(12, k=1, dtype="f4")), expected)
    np.testing.assert_array_equal(GRADIENT(np.diag([1e100, 1, 0, 0, 1])), np.zeros((5, 5)))


def of_rank(n, rank, dtype=float):
    return normal(n, rank, dtype=dtype) @ normal(rank, n, dtype=dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_two_orders_at_every_rank(dtype):
    stack = [of_rank(5, rank, dtype) for rank in (0, 1, 3, 4, 5)]
    stack += [np.diag([1, 2, 3, 4, 0]), np.eye(5, k=2), np.diag([0, 1, 0, 2, 3])[::-1]]
    stack += [stack[3] + 1e-9 * stack[4], np.full((5, 5), np.nan)]
    stack, options = np.array(stack, dtype), {"holomorphic": dtype == "c16"}
    gradient = ferrule.grad(la.det, **options)
    with np.errstate(invalid="ignore"):
        first, second = (np.stack([minors(a, order) for a in stack]) for order in (1, 2))
    second[-1] = np.nan
    assert_close(ferrule.vmap(gradient)(stack), first)
    backward = ferrule.vmap(ferrule.jacrev(ferrule.jacfwd(la.det, **options), **options))
    assert_close(backward(stack), second)
    forward = ferrule.vmap(ferrule.jacfwd(gradient, **options))
    assert_close((ferrule.jit(forward) if dtype == "f8" else forward)(stack), second)


@pytest.mark.parametrize("rank", [4, 5])
@pytest.mark.parametrize("powers", [[-300, 0, 0, 0, 0], [0, 300, 0, 0, 0], [40, -40, 80, 0, -80]])
def test_the_hessian_of_a_badly_scaled_matrix(powers, rank):
    q, powers = of_rank(5, rank), np.array(powers)
    for entries in powers[:, None] + 0 * powers, powers + 0 * powers[:, None]:
        expected = np.ldexp(minors(q, 2), powers.sum() - np.add.outer(entries, entries))
        got = np.asarray(HESSIAN(np.ldexp(q, entries)))
        np.testing.assert_allclose(got[expected != 0], expected[expected != 0], rtol=1e-9)
        assert abs(got[expected == 0]).max() <= 1e-12 * abs(expected).max()


def test_a_third_derivative_is_right_or_nan():
    assert_derivatives(GRADIENT, normal(5, 5, seed=3))
    assert np.isnan(ferrule.jvp(HESSIAN, (of_rank(5, 4),), (normal(5, 5),))[1]).all()
