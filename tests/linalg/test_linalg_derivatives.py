"""Derivatives against finite differences, and at the points where the usual formulas fail."""

import numpy as np
import pytest
import scipy.linalg
from linalg.matrix_checks import adjoint, assert_close, assert_derivatives, normal, positive

import ferrule
import ferrule.lax.linalg
import ferrule.scipy.linalg
from ferrule import numpy as xp

la, sl, ll = xp.linalg, ferrule.scipy.linalg, ferrule.lax.linalg


def projectors(v):
    """What the arbitrary phase of each column does not change."""
    return v[..., :, None, :] * v[..., None, :, :].conj()


def svd_terms(a):
    u, s, vh = la.svd(a, full_matrices=False)
    return s, u[..., :, None, :] * vh.mT[..., None, :, :]


def null_spaces(a):
    u, s, vh = la.svd(a)
    left, right = u[..., s.shape[-1] :], vh[..., s.shape[-1] :, :]
    return left @ adjoint(left), adjoint(right) @ right


SQUARE = {
    "solve": lambda a: la.solve(a, a[..., :2] ** 2),
    "inv": la.inv,
    "det": la.det,
    "slogdet": lambda a: tuple(la.slogdet(a)),
    "cholesky": lambda a: la.cholesky(positive(a)),
    "cholesky of a triangle": lambda a: sl.cholesky(positive(a) + a / 50),
    "triangular_solve": lambda a: ll.triangular_solve(a + 3, a**2, conjugate_a=True),
    "unit solve": lambda a: sl.solve_triangular(a, a[..., :1], "T", True, True),
    "lu_solve": lambda a: sl.lu_solve(sl.lu_factor(a), a[..., :2] ** 2, 2),
    "eigh": lambda a: (la.eigh(a)[0], projectors(la.eigh(a, "U")[1])),
    "eigvalsh": la.eigvalsh,
    "eigvals": la.eigvals,
    "eig": lambda a: [x**2 for x in ll.eig(a)],  # Rounding can flip the sign of a vector.
    "left eig": lambda a: sl.eig(a, left=True, right=False)[1] ** 2,
}
ANY_SHAPE = {
    "lu": lambda a: ll.lu(a)[0],
    "qr": lambda a: tuple(la.qr(a)),
    "complete qr": lambda a: tuple(la.qr(a, "complete")),
    "pivoted qr": lambda a: ll.qr(a, pivoting=True)[:2],
    "svd": svd_terms,
    "complete svd": null_spaces,
    "svdvals": la.svdvals,
    "pinv": la.pinv,
    "lstsq": lambda a: [x for x in la.lstsq(a, a[..., :2] ** 2) if x.dtype.kind != "i"],
    "polar": sl.polar,
}
CASES = [(name, (n, n)) for name in SQUARE for n in (3, 5)]
CASES += [(name, shape) for name in ANY_SHAPE for shape in [(3, 3), (6, 4), (3, 5)]]
FUNCTIONS = SQUARE | ANY_SHAPE


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(("name", "shape"), CASES, ids=str)
def test_two_orders_in_both_modes(name, shape, dtype):
    assert_derivatives(FUNCTIONS[name], normal(2, *shape, dtype=dtype))


@pytest.mark.parametrize(
    "name", ["solve", "det", "slogdet", "cholesky", "eigvalsh", "pinv", "polar"]
)
def test_a_third_order(name):
    assert_derivatives(FUNCTIONS[name], normal(5, 5), order=3)


@pytest.mark.parametrize(("n", "dtype"), [(2, float), (5, complex)])
@pytest.mark.slow
def test_compiled_and_batched_gradients_are_the_eager_ones(n, dtype):
    def gradients(a):
        def size(function):
            return lambda a: sum(abs(x + 1).sum() for x in ferrule.tree.leaves(function(a)))

        return {name: ferrule.grad(size(f))(a) for name, f in FUNCTIONS.items()}

    a = xp.asarray(normal(2, n, n, dtype=dtype))
    expected = ferrule.tree.map(lambda *xs: np.stack(xs), *map(gradients, a))
    got = ferrule.jit(ferrule.vmap(gradients))(a)
    for name in expected:
        assert_close(got[name], expected[name], label=name)


def cofactors(a):
    def cofactor(i, j):
        return (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(a, i, 0), j, 1))

    return np.array([[cofactor(i, j) for j in range(len(a))] for i in range(len(a))])


@pytest.mark.parametrize("n", [1, 2, 3, 4, 6])
def test_det_at_singular_matrices(n):
    full = normal(n, n)
    low = normal(n, n - 1) @ normal(n - 1, n)
    gradient, hessian = ferrule.grad(la.det), ferrule.hessian(la.det)
    compiled = ferrule.jit(gradient)
    for a in [
        0 * full,
        np.ones((n, n)),
        low,
        *(full * (np.arange(n) != k) for k in (0, n // 2, n - 1)),
    ]:
        assert_close([gradient(a), compiled(a)], [cofactors(a)] * 2)
        direction = normal(n, n, seed=5)
        expected = (cofactors(a + 1e-5 * direction) - cofactors(a - 1e-5 * direction)) / 2e-5
        got = np.tensordot(hessian(a), direction)
        assert n > 4 or np.isfinite(got).all()
        assert_close(np.where(np.isnan(got), expected, got), expected, 1e-6)


def test_det_at_a_badly_scaled_singular_matrix():
    a = np.diag([1e10, 1, 0, 1, 1])
    assert_close(ferrule.grad(la.det)(a), cofactors(a), 1e-14)


@pytest.mark.parametrize(
    "square",
    [
        lambda x: la.norm(x) ** 2,
        lambda x: la.norm(x, "fro") ** 2,
        lambda x: xp.sum(la.norm(x, axis=1) ** 2),
        lambda x: xp.sum(la.vector_norm(x, axis=0) ** 2),
        lambda x: la.matrix_norm(x) ** 2,
        lambda x: xp.sum(la.svdvals(x) ** 2),
    ],
)
def test_squared_lengths_are_smooth_at_the_origin(square):
    for points in np.zeros((2, 3)), np.array([[3.0, -4.0, 0.0], [0.0, 0.0, 0.0]]):
        assert_close(ferrule.grad(square)(points), 2 * points)
    assert_close(ferrule.jit(ferrule.grad(square))(points), 2 * points)


@pytest.mark.parametrize("dtype", [float, complex])
def test_every_norm_has_derivative_zero_at_the_origin(dtype):
    for shape, orders in [
        (3, [None, 1, 2, 3, 1.5, np.inf]),
        ((3, 2), ["fro", "nuc", 1, 2, -2, np.inf]),
    ]:
        for order in orders:
            zeros = np.zeros(shape, dtype)
            assert_close(ferrule.grad(lambda x, order=order: la.norm(x, order))(zeros), zeros)


def log_by_eigh(a):
    w, v = la.eigh(a)
    return (v * xp.log(w)) @ v.T


def log_by_eig(a):
    w, v = la.eig((a + a.T) / 2)
    return ((v * xp.log(w)) @ la.inv(v)).real


def log_by_svd(a):
    u, s, vh = la.svd((a + a.T) / 2)
    return (u * xp.log(s)) @ vh


ROTATION = np.linalg.qr(normal(3, 3))[0]
REPEATED = [np.eye(3), 2 * np.eye(3), ROTATION @ np.diag([2.0, 2.0, 5.0]) @ ROTATION.T]


@pytest.mark.parametrize("log", [log_by_eigh, log_by_eig, log_by_svd])
@pytest.mark.slow
def test_repeated_values_give_no_wrong_number(log):
    gradient = ferrule.grad(lambda a: log(a)[0, 1])
    compiled, step = ferrule.jit(gradient), 1e-6 * np.eye(3)[::-1]
    for a in REPEATED:
        expected = (scipy.linalg.logm(a + step) - scipy.linalg.logm(a - step))[0, 1].real / 2
        for got in (np.sum(np.asarray(run(a)) * step) for run in (gradient, compiled)):
            assert np.isnan(got) or np.isclose(got, expected, rtol=1e-5, atol=1e-13)


def test_unused_vectors_of_a_cluster_spoil_nothing():
    data = normal(6, 3)
    assert_derivatives(lambda x: projectors(la.eigh(x @ x.T)[1][:, -2:]), data, order=1)


def test_what_needs_no_vectors_is_right_at_repeated_values():
    for a in REPEATED:
        assert_close(ferrule.grad(lambda a: xp.log(la.eigvalsh(a)).sum())(a), np.linalg.inv(a))
        assert_close(ferrule.grad(lambda a: la.norm(a, "nuc"))(a), np.eye(3))
        for function in la.pinv, sl.polar, lambda a: la.lstsq(a, np.arange(3.0))[0]:
            assert_derivatives(function, a)


def test_pinv_along_matrices_of_low_rank():
    assert_derivatives(lambda x: la.pinv(x @ x[:4].T), normal(5, 2))
    assert_derivatives(lambda x: la.lstsq(x @ x[:4].T, x[:, 0] ** 2)[0], normal(5, 2))
    assert np.isnan(ferrule.grad(lambda a: la.pinv(a, 0.9).sum())(normal(4, 3))).all()
    assert_derivatives(lambda b: la.lstsq(normal(4, 3), b, 0.9)[0], normal(4), order=1)
