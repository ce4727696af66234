"""Derivatives of decompositions where some values are equal, or are zero."""

import numpy as np
import pytest
import scipy.linalg
from linalg.matrix_checks import adjoint, assert_close, normal

import ferrule
import ferrule.scipy.linalg
from ferrule import numpy as xp

pytestmark = pytest.mark.slow

la, sl = xp.linalg, ferrule.scipy.linalg
FORWARD, REVERSE = ferrule.jacfwd, ferrule.jacrev
FIRST = [FORWARD, REVERSE]
SECOND = [lambda f, a=a, b=b: a(b(f)) for a in FIRST for b in FIRST]
ZERO = np.zeros(2)


def unitary(n, dtype=float, seed=0):
    return np.linalg.qr(normal(n, n, dtype=dtype, seed=seed))[0]


def hermitian(values, dtype=float):
    q = unitary(len(values), dtype)
    return (q * values) @ adjoint(q)


def with_singular_values(values, m, n, dtype=float):
    k = len(values)
    return (unitary(m, dtype)[:, :k] * values) @ unitary(n, dtype, 1)[:k]


def on_a_plane(function, a, library, symmetric=False):
    """A real number from `function`, on a curved plane through `a`."""
    e = normal(3, *a.shape, dtype=a.dtype, seed=2)
    e = e + adjoint(e) if symmetric else e

    def scalar(t):
        out = function(library, a + t[0] * e[0] + t[1] * e[1] + t[0] * t[1] * e[2])
        return (out * normal(*out.shape, dtype=out.dtype, seed=3)).sum().real

    return scalar


def differences(f, step=1e-3):
    def partial(g, k):
        h = step * np.eye(2)[k]
        return lambda t: (8 * (g(t + h) - g(t - h)) - g(t + 2 * h) + g(t - 2 * h)) / (12 * step)

    first = [partial(f, k) for k in range(2)]
    second = [[partial(g, k)(ZERO) for k in range(2)] for g in first]
    return np.array([g(ZERO) for g in first]), np.array(second)


def results_and_truths(function, a, symmetric=False):
    """The gradient in both modes and the Hessian in all four, each beside NumPy's differences."""
    first, second = differences(on_a_plane(function, a, np.linalg, symmetric))
    f = on_a_plane(function, a, la, symmetric)
    found = [np.asarray(derivative(f)(ZERO)) for derivative in FIRST + SECOND]
    return zip(found, [first] * 2 + [second] * 4, strict=True)


def projector(v):
    return v[:, None] * v.conj()


def top_pair(la, a):
    w, v = la.eigh(a)
    return w[-1] ** 2 * projector(v[:, -1])


def rightmost_pair(la, a):
    w, v = la.eig(a)
    k = w.real.argmax()
    return w[k] ** 2 * projector(v[:, k])


def top_triple(la, a):
    u, s, vh = la.svd(a)
    return s[0] ** 2 * u[:, :1] * vh[0]


def isometry(la, a):
    u, _, vh = la.svd(a, full_matrices=False)
    return u @ vh


def nearest_rotation(la, a):
    u, _, vh = la.svd(a)
    return u[:, :2] @ vh[:2] + la.det(u @ vh) * u[:, 2:] @ vh[2:]


def leading_space(la, a):
    v = la.eigh(a)[1][:, :2]
    return v @ adjoint(v)


JORDAN = np.array([[1.0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [0, 0, 0, 4]])
BASIS = normal(4, 4) + 3 * np.eye(4)
WIDER_JORDAN = scipy.linalg.block_diag(0, BASIS @ JORDAN @ np.linalg.inv(BASIS))
HERMITIAN = {
    "diagonal": np.diag([1.0, 1, 5]),
    "low rank": np.diag([0.0, 0, 0, 5]),
    "rotated": hermitian([1, 1, 1, 5], complex),
    "nearly tied": hermitian([1, 1 + 1e-13, 5]),
}
GENERAL = {
    "diagonal": np.diag([1.0, 1, 5]),
    "Jordan": JORDAN + np.eye(4, k=3),
    "similar to Jordan": BASIS @ JORDAN @ np.linalg.inv(BASIS),
    "repeated": BASIS @ np.diag([1j, 1j, 0, 5]) @ np.linalg.inv(BASIS),
}
RECTANGULAR = {
    "diagonal": np.diag([5.0, 1, 1]),
    "tall, of rank one": 5 * np.eye(4, 3) * [1, 0, 0],
    "wide, of rank one": with_singular_values([5], 3, 4, complex),
    "nearly tied": with_singular_values([5, 1 + 1e-13, 1], 4, 3),
}
EQUAL = {
    "identity": 3 * np.eye(3),
    "rotation": 3 * unitary(3),
    "tall": with_singular_values([5, 3, 3], 4, 3, complex),
    "wide": with_singular_values([3, 3, 5, 5], 4, 5),
}
DEFICIENT = {
    "square": np.diag([5.0, 3, 0]),
    "tall": np.eye(4, 3) * [5, 5, 0],
    "complex": with_singular_values([5, 3], 3, 3, complex),
    "rounded": with_singular_values([5, 3], 5, 3),
}
SMOOTH = {
    "eigvalsh": (lambda la, a: la.eigvalsh(a)[-1] ** 2, HERMITIAN),
    "eigh": (top_pair, HERMITIAN),
    "eigvals": (lambda la, a: la.eigvals(a).real.max(), GENERAL),
    "eig": (rightmost_pair, GENERAL),
    "svdvals": (lambda la, a: la.svdvals(a)[0], RECTANGULAR),
    "svd": (top_triple, RECTANGULAR),
    "u @ vh": (isometry, EQUAL),
    "null vector": (lambda la, a: projector(la.svd(a)[2][-1]), DEFICIENT),
    "rotation": (nearest_rotation, {"flat": np.diag([3.0, 3, 0]), "identity": 3 * np.eye(3)}),
}


@pytest.mark.parametrize(("name", "case"), [(n, case) for n in SMOOTH for case in SMOOTH[n][1]])
def test_what_is_smooth_has_two_orders_in_every_mode(name, case):
    function, matrices = SMOOTH[name]
    for found, truth in results_and_truths(function, matrices[case], matrices is HERMITIAN):
        assert_close(found, truth, 1e-6, dtypes=False)


def through_eigh(f):
    def function(la, a):
        w, v = la.eigh(a)
        return (v * f(w)) @ adjoint(v)

    return function


def through_svd(f):
    def function(la, a):
        u, s, vh = la.svd(a, full_matrices=False)
        return (u * f(s)) @ vh

    return function


OUT_OF_REACH = [
    (through_eigh(lambda w: w * w - 1), np.eye(3)),
    (lambda la, a: through_eigh(lambda w: w)(la, a)[0, 1], np.diag([0.0, 0, 1])),
    (through_eigh(lambda w: w**3), hermitian([1, 1, 3], complex)),
    (lambda la, a: ((la.eigvalsh(a) - 1) ** 2).sum(), np.eye(3)),
    (lambda la, a: ((la.eigh(a)[0] - 1) ** 2).sum(), np.eye(3)),
    (lambda la, a: ((la.eigvals(a) - 1) ** 2).sum(), np.eye(3)),
    (leading_space, np.diag([1.0, 1, 3])),
    (lambda la, a: through_svd(lambda s: s * s - 1)(la, a)[0, 1], np.eye(3)),
    (through_svd(lambda s: s), np.eye(3, 2) * [2, 0]),
    (through_svd(lambda s: s), np.diag([2, 0j])),
    (through_svd(lambda s: s), np.diag([2.0, 0, 0])),
    *[
        (lambda la, a, values=values: (values(la, a) ** 2).sum(), a)
        for values in (lambda la, a: la.svdvals(a), lambda la, a: la.svd(a)[1])
        for a in (np.zeros((2, 2)), np.diag([2.0, 0]), np.eye(3, 2) * [2, 0], np.diag([2, 0j]))
    ],
    (lambda la, a: la.norm(a, 2) ** 2, np.zeros((2, 1))),
    (lambda la, a: la.norm(a, "nuc") ** 2, np.zeros((1, 1))),
]


@pytest.mark.parametrize(("function", "a"), OUT_OF_REACH, ids=lambda x: "")
def test_the_rest_is_right_or_nan(function, a):
    symmetric = a.shape[0] == a.shape[1] == 3 and "svd" not in function.__code__.co_names
    for found, truth in results_and_truths(function, a, symmetric):
        assert_close(np.where(np.isnan(found), truth, found), truth, 1e-6, dtypes=False)


@pytest.mark.parametrize("a", [np.diag([1.0, 1, 3]), hermitian([1, 1, 3], complex)], ids=str)
def test_reverse_mode_tells_a_subspace_from_a_vector_in_it(a):
    truth = differences(on_a_plane(leading_space, a, np.linalg, True))[0]
    assert_close(ferrule.grad(on_a_plane(leading_space, a, la, True))(ZERO), truth, 1e-6)
    for vectors in (lambda la, a: la.eigh(a)[1][:, 0]), (lambda la, a: la.svd(a)[0][:, -1]):
        assert np.isnan(ferrule.grad(on_a_plane(vectors, a, la, True))(ZERO)).all()


def test_a_threshold_leaves_the_vectors_of_zeros_unused():
    a = with_singular_values([5, 3], 5, 4)
    ours = on_a_plane(through_svd(lambda s: xp.maximum(s - 1, 0)), a, la)
    theirs = on_a_plane(through_svd(lambda s: np.maximum(s - 1, 0)), a, np.linalg)
    assert_close(ferrule.grad(ours)(ZERO), differences(theirs)[0], 1e-6)


def test_rows_of_a_jacobian_or_hessian_do_not_spoil_one_another():
    def matrix(t):
        return np.diag([1.0, 1, 3]) + t * np.ones((3, 3))

    for mode in FIRST:
        assert_close(mode(lambda t: la.eigh(matrix(t))[1])(0.0)[:, 2], np.array([0.5, 0.5, 0]))
    curvatures = ferrule.hessian(lambda t: la.eigvalsh(matrix(t)))(0.0)
    assert_close(curvatures, np.array([np.nan, np.nan, 2]))


def test_a_third_order_beside_a_tie():
    def top(t):
        return la.eigvalsh(np.diag([1.0, 1, 3]) + t * np.ones((3, 3)))[-1]

    # The eigenvalue is 2 + 3 t / 2 + sqrt(1 - t + 9 t**2 / 4).
    assert_close(FORWARD(ferrule.hessian(top))(0.0), 3.0, dtypes=False)


def test_a_rounded_jordan_block_has_no_derivative():
    for mode in FIRST:
        a = GENERAL["similar to Jordan"]
        jacobian = np.asarray(mode(lambda a: la.eigvals(a).real)(a))
        assert (np.isnan(jacobian).all((1, 2)) == (np.linalg.eigvals(a).real < 2)).all()


@pytest.mark.parametrize(
    ("function", "matrices", "dtype"),
    [
        (top_pair, [np.diag([1, 1, 5]), hermitian([2, 2, 5]), hermitian([1, 2, 5])], "c8"),
        (isometry, [EQUAL["identity"], EQUAL["rotation"], np.diag([1, 2, 5])], "f4"),
        (rightmost_pair, [np.diag([1, 1, 2, 3, 5]), WIDER_JORDAN, normal(5, 5)], "f4"),
    ],
    ids=["eigh", "svd", "eig"],
)
def test_compiled_and_batched_in_single_precision(function, matrices, dtype):
    def loss(a):
        return (weights * function(la, a)).sum().real

    stack, weights = np.array(matrices, dtype), normal(*matrices[0].shape, dtype=dtype)
    expected = [ferrule.grad(loss)(a.astype(np.result_type(dtype, float))) for a in matrices]
    assert np.isfinite(expected).all()
    assert_close(list(ferrule.jit(ferrule.vmap(ferrule.grad(loss)))(stack)), expected, dtypes=False)


def test_a_pullback_can_be_transposed_again():
    f = on_a_plane(isometry, np.eye(3), la)
    (tangent,) = ferrule.linear_transpose(ferrule.vjp(f, ZERO)[1], 1.0)((np.array([1.0, 0]),))
    assert_close(tangent, differences(on_a_plane(isometry, np.eye(3), np.linalg))[0][0], 1e-6)


def test_a_large_cluster():
    q, weights = unitary(200), normal(200, 200)
    found = ferrule.grad(lambda a: (weights * isometry(la, a)).sum())(q)
    assert_close(found, (weights - q @ weights.T @ q) / 2)


def test_left_eigenvectors_beside_a_jordan_block():
    def function(la, a):
        w, left = (scipy.linalg if la is np.linalg else sl).eig(a, left=True, right=False)
        return projector(left[:, w.real.argmax()])

    for found, truth in results_and_truths(function, GENERAL["similar to Jordan"]):
        assert_close(found, truth, 1e-6)
