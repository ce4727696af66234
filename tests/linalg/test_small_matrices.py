"""Ferrule's own factorisations of small matrices: backward errors, and LAPACK's conventions."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import scipy.linalg
from compiler.structure import Structure
from linalg.matrix_checks import adjoint, assert_close, normal, positive
from processors import compiling_for

import ferrule
import ferrule.scipy.linalg
from ferrule import lax
from ferrule import numpy as xp
from ferrule.backends.cpu.ir import statements as st

la, sl = xp.linalg, ferrule.scipy.linalg
DTYPES = ["f8", "c8", *(pytest.param(each, marks=pytest.mark.slow) for each in ("f4", "c16"))]


def awkward(m, n, dtype, hermitian=False):
    """A stack, whose length no number of lanes divides."""
    k, info, rng = min(m, n), np.finfo(dtype), np.random.default_rng(0)
    wide = np.promote_types(dtype, float)
    u, v = (
        np.linalg.qr(normal(3, side, k, dtype=wide, seed=s))[0] for s, side in enumerate((m, n))
    )
    spectra = [np.ones(k), np.geomspace(1, info.eps, k), np.arange(k) // 3, np.arange(k) == 0]
    spectra += [1 + info.eps * np.arange(k), 1 + info.eps**0.5 * np.arange(k), (-1) ** np.arange(k)]
    stack = [a for s in spectra for a in (u * s) @ adjoint(u if hermitian else v)]
    plain, grades = normal(m, n, dtype=wide), np.geomspace(1, float(info.tiny) ** 0.4, max(m, n))
    stack += [plain * scale for scale in (1, info.tiny / info.eps, info.max / 16 / max(m, n))]
    stack += [plain * rng.permutation(grades)[:n], plain * grades[:m, None] * grades[:n]]
    stack += [np.zeros((m, n)), np.ones((m, n)), np.eye(m, n) * rng.permutation(grades)[:n]]
    stack += [np.eye(m, n, 1), np.eye(m, n)[::-1], np.tri(m, n), rng.integers(-1, 2, (m, n))]
    stack = np.array(stack).astype(dtype)
    return stack / 2 + adjoint(stack) / 2 if hermitian else stack


def widened(*arrays):
    return [np.asarray(x).astype(np.promote_types(x.dtype, np.longdouble)) for x in arrays]


def roundings(error, size, dtype):
    """The largest entry of each error beside its matrix's size, in units of the precision."""
    error, size = abs(error).reshape(len(error), -1).max(1), np.maximum(size, np.finfo(dtype).tiny)
    return (error / size).max() / np.finfo(dtype).eps


def norms(a):
    return np.sqrt((abs(a) ** 2).sum((-2, -1)))


def assert_orthonormal(q, dtype, allowed):
    assert roundings(adjoint(q) @ q - np.eye(q.shape[-1]), 1, dtype) <= allowed


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [1, 2, 3, 7, 16])
def test_eigh(n, dtype):
    given = awkward(n, n, dtype, hermitian=True)
    a, w, v = widened(given, *la.eigh(given + np.triu(np.full((n, n), np.nan, dtype), 1)))
    assert (np.diff(w) >= 0).all()
    assert roundings(a @ v - v * w[:, None], norms(a), dtype) <= 5
    assert roundings(w - np.linalg.eigvalsh(given), norms(a), dtype) <= 8
    assert_orthonormal(v, dtype, 8 + n)
    np.testing.assert_array_equal(la.eigvalsh(given), w)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (3, 3), (7, 7), (16, 16), (40, 3), (2, 5)])
def test_svd(shape, dtype):
    given, k = awkward(*shape, dtype), min(shape)
    a, u, s, vh = widened(given, *la.svd(given))
    assert (np.diff(s) <= 0).all()
    assert (s >= 0).all()
    assert roundings((u[..., :k] * s[:, None]) @ vh[:, :k] - a, norms(a), dtype) <= 8
    assert roundings(s - np.linalg.svdvals(given), norms(a), dtype) <= 16
    for q in u, vh:
        assert_orthonormal(q, dtype, 8 + k)
    np.testing.assert_array_equal(la.svdvals(given), s)


def test_small_values_keep_their_digits():
    values = np.array([1e-100, 1, 1e-250, 1e30])
    stack = np.tile(np.diag(values), (16, 1, 1))
    np.testing.assert_array_equal(la.eigvalsh(stack)[0], np.sort(values))
    np.testing.assert_array_equal(la.svdvals(stack)[0], np.sort(values)[::-1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (9, 4), (4, 9), (32, 32)])
def test_qr(shape, dtype):
    given, plain = awkward(*shape, dtype), normal(17, *shape, dtype=dtype)
    for mode in "reduced", "complete":
        a, q, r = widened(given, *la.qr(given, mode))
        assert roundings(q @ r - a, norms(a), dtype) <= 5
        assert_orthonormal(q, dtype, 6 + shape[0] / 2)
        assert_close(tuple(la.qr(plain, mode)), tuple(np.linalg.qr(plain, mode)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 5), (9, 4), (4, 9), (40, 40)])
def test_lu(shape, dtype):
    given, plain, k = awkward(*shape, dtype), normal(17, *shape, dtype=dtype), min(shape)
    a, p, lower, upper = widened(given, *sl.lu(given))
    assert roundings(p @ lower @ upper - a, norms(a), dtype) <= 4
    expected = [scipy.linalg.lu_factor(a)[1][:k] for a in plain]
    np.testing.assert_array_equal(lax.linalg.lu(plain)[1], expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "width"), [(5, 1), (16, 3), (7, 37)])
def test_cholesky_and_solves(n, width, dtype):
    eps, b = np.finfo(dtype).eps, normal(19, n, width, dtype=dtype)
    q = np.linalg.qr(normal(19, n, n, dtype=dtype))[0]
    grades = 2.0 ** (np.linspace(-1, 1, n) * (np.finfo(dtype).maxexp // 4))
    definite = ((q * np.geomspace(1, 100 * eps, n)) @ adjoint(q)).astype(dtype)
    a, factor = widened(definite, la.cholesky(definite))
    assert roundings(np.tril(factor @ adjoint(factor) - a, -1), norms(a), dtype) <= 2
    for matrix in definite, (q * grades * grades[:, None]).astype(dtype):
        x, pull = ferrule.vjp(lambda b, matrix=matrix: la.solve(matrix, b), b)
        a, x, y = widened(matrix, x, pull(b)[0])
        assert roundings(a @ x - b, norms(a) * norms(x), dtype) <= 2
        assert roundings(a.mT @ y - b, norms(a) * norms(y), dtype) <= 2
    for lower, trans, unit in np.ndindex(2, 2, 2):
        x = sl.solve_triangular(q, b, trans, bool(lower), bool(unit))
        a, x = widened(np.tril(q) if lower else np.triu(q), x)
        a = np.where(np.eye(n) * unit, 1, a.mT if trans else a)
        assert roundings(a @ x - b, norms(a) * norms(x), dtype) <= 2


def factorised(a):
    results = la.cholesky(a), *sl.lu_factor(a)[:1], la.solve(a, a[..., :1] + 1), la.inv(a)
    return *results, la.det(a), *la.qr(a), *la.eigh(a), *la.svd(a)


@pytest.mark.parametrize("dtype", ["f8", pytest.param("c16", marks=pytest.mark.slow)])
def test_a_matrix_fails_alone_and_compiled_code_has_the_same_bits(dtype):
    good = positive(normal(3, 7, 5, 5, dtype=dtype))
    bad = good.copy()
    bad[0, 1, 3, 2], bad[2, 6, 4, 4] = np.nan, np.inf
    fails = ~np.isfinite(bad).all((2, 3))
    compiled = ferrule.jit(factorised)(bad)
    for found, expected in zip(compiled, factorised(good), strict=True):
        found, expected = np.asarray(found), np.asarray(expected)
        assert (np.isnan(found) | (expected == 0))[fails].all()
        if found.ndim > 2:  # A determinant is a product, in an order of the compiler's choosing.
            np.testing.assert_array_equal(found[~fails], expected[~fails])
    good[1, 1] *= -1
    assert np.argwhere(np.isnan(la.cholesky(good)).any((2, 3))).tolist() == [[1, 1]]


@pytest.mark.parametrize(
    "matrix", [np.diag([1, -0.0, -0.0, 2]), -np.zeros((4, 4)), -np.ones((4, 4))]
)
def test_neighbours_change_no_bit_of_a_matrixs_vectors(matrix):
    alike, mixed = np.tile(matrix, (16, 1, 1)), normal(16, 4, 4)
    mixed[0] = matrix
    for function in la.eigh, la.svd:
        for ours, theirs in zip(function(alike), function(mixed), strict=True):
            assert np.asarray(ours)[0].tobytes() == np.asarray(theirs)[0].tobytes()


def test_one_compilation_serves_every_length_of_stack():
    def function(a, b):
        return la.solve(a, b), la.solve(a[0], b), la.eigvalsh(a)

    compiled = ferrule.jit(function, shapes=("k, _, _", "k, _, _"))
    for count in 1, 6, 2001:
        a, b = positive(normal(count, 6, 6)), normal(count, 6, 2)
        expected = np.linalg.solve(a, b), np.linalg.solve(a[0], b), np.linalg.eigvalsh(a)
        assert_close(compiled(a, b), expected)


def test_small_matrices_need_no_scipy():
    script = """if True:
        import sys, ferrule, ferrule.numpy as xp
        a = xp.eye(6) + xp.ones((20, 6, 6))
        ferrule.jit(lambda a: (xp.linalg.eigh(a), xp.linalg.solve(a[0], a[1, 0])))(a)
        xp.linalg.cholesky(a[0])
        assert "scipy" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_factorisations_share_tiles_with_the_work_around_them():
    def step(x, a):
        return x / 2 + la.solve(a + xp.eye(6) * abs(x).sum((1, 2), keepdims=True), x)

    def batched(a, x):
        return lax.fori_loop(0, 5, lambda _, x: step(x, a), x)

    def one_by_one(a, x):
        return lax.map(lambda pair: la.solve(*pair), (a, x))

    a, x = positive(normal(1501, 6, 6)), normal(1501, 6, 1)
    for function, expected in (
        (batched, functools.reduce(step, [xp.asarray(a)] * 5, xp.asarray(x))),
        (one_by_one, np.linalg.solve(a, x)),
    ):
        made = Structure(function, a, x)
        (tiles,) = (each for each in made.routine.body if each.blocks)
        assert isinstance(tiles, st.Tiles)
        assert all(call.operands[0].buffer in tiles.private for call in made.all(st.NativeCall)[1:])
        assert_close(ferrule.jit(function)(a, x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sse2", "avx512"])
def test_the_width_of_vectors_changes_no_bit(name):
    a = positive(normal(37, 6, 6, dtype="f4"))
    expected = factorised(a)
    with compiling_for(name):  # Outside jit, this chooses only the number of lanes.
        found = factorised(a)
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_array_equal(x, y)


def test_derivatives_of_a_stack_are_those_of_each_matrix():
    def loss(a):
        u, s, vh = la.svd(a, full_matrices=False)
        w, v = la.eigh(a.T @ a)
        return xp.sin(u @ vh).sum() + s[0] + xp.cos(v[:, -1] ** 2).sum() * w[0]

    stack = normal(16, 5, 3)
    expected = [ferrule.grad(loss)(a) for a in stack[:3]]
    assert_close(list(ferrule.vmap(ferrule.grad(loss))(stack)[:3]), expected)


# --- Larger real matrices, in panels

REALS = ["f8", pytest.param("f4", marks=pytest.mark.slow)]


def test_panels_replace_lapack_and_are_shared_among_threads():
    def f(a, tall):
        return sl.solve_triangular(la.cholesky(a), a, lower=True), lax.linalg.geqrf(tall)

    made = Structure(f, np.eye(200), np.ones((300, 4)))
    calls = {call.function.name: call.tiled for call in made.all(st.NativeCall)}
    assert calls.keys() == {"wide_cholesky", "wide_triangular_solve", "reflectors"}
    assert calls["wide_triangular_solve"] is not None


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("n", [13, 16, 65, 130, 256])
def test_cholesky_in_panels(n, dtype):
    root = normal(n, n)
    a = np.tile(root @ root.T + n * np.eye(n), (5, 1, 1)).astype(dtype)
    expected = np.linalg.cholesky(a[0].astype(float))
    a[1, -1, -1], a[2, n // 2, 0], a[3, 0, 0], a[4, 0, 1:] = -1, np.nan, np.inf, np.nan
    found = np.asarray(lax.linalg.cholesky(a, symmetrize_input=False))
    assert roundings(found[[0, 4]] - expected, expected.max(), dtype) <= 8
    spoilt = np.where(np.tri(n), np.nan, 0)
    np.testing.assert_array_equal(found[1:4], [spoilt] * 3)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("shape", [(33, 16), (70, 37), (2, 67, 21), (256, 32)])
def test_triangular_solve_in_panels(shape, dtype):
    *batch, n, _ = shape
    a = (normal(*batch, n, n) / n + 2 * np.eye(n)).astype(dtype)
    b = normal(*shape, dtype=dtype, seed=1)
    for lower, trans, unit in np.ndindex(2, 2, 2):
        is_read = np.tri(n, k=-unit) if lower else np.tri(n, k=-unit).T
        triangle = a * is_read + unit * np.eye(n)
        expected = np.linalg.solve(triangle.mT if trans else triangle, b)
        options = {"trans": trans, "lower": bool(lower), "unit_diagonal": bool(unit)}
        solve = functools.partial(sl.solve_triangular, check_finite=False, **options)
        found = (ferrule.jit(solve) if lower > trans + unit else solve)(
            np.where(is_read, a, np.nan), b
        )
        assert roundings(np.asarray(found) - expected, abs(expected).max(), dtype) <= 16


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("shape", [(1, 1), (204, 4), (16, 16), (41, 32)])
def test_reflectors_in_panels(shape, dtype):
    given, plain = awkward(*shape, dtype), normal(*shape, dtype=dtype)
    packed, taus = lax.linalg.geqrf(given)
    q, r = lax.linalg.householder_product(packed, taus), np.triu(packed)[:, : shape[1]]
    a, q, r = widened(given, q, r)
    assert roundings(q @ r - a, norms(a), dtype) <= 5
    assert_orthonormal(q, dtype, 6 + shape[0] / 2)
    assert_close(ferrule.jit(lax.linalg.geqrf)(plain), scipy.linalg.qr(plain, mode="raw")[0])


@pytest.mark.parametrize(("shape", "dtype"), [((50, 37), "c16"), ((2, 64, 32), "f4")])
def test_many_right_hand_sides_of_a_few_matrices(shape, dtype):
    *batch, n, _ = shape
    a, b = normal(*batch, n, n, dtype=dtype), normal(*shape, dtype=dtype, seed=1)

    def both(a, b):
        x, pull_back = ferrule.vjp(lambda b: la.solve(a, b), b)
        return x, *pull_back(b)

    assert "getrs" not in ferrule.jit(both).lower(a, b).as_text()
    for x, matrix in zip(map(np.asarray, ferrule.jit(both)(a, b)), (a, a.mT), strict=True):
        assert roundings(matrix @ x - b, n * abs(x).max(), dtype) <= 4
