"""Every function against NumPy or SciPy: eager, compiled and batched, unrolled and on LAPACK."""

import numpy as np
import pytest
import scipy.linalg
from linalg.matrix_checks import adjoint, assert_close, normal, positive

import ferrule
import ferrule.lax.linalg
import ferrule.scipy.linalg
from ferrule import numpy as xp
from ferrule import tree

OURS = {"la": xp.linalg, "sl": ferrule.scipy.linalg, "xp": xp, "H": adjoint}
THEIRS = {"la": np.linalg, "sl": scipy.linalg, "xp": np, "H": adjoint}

# `a` is square, `p` positive definite, `t` tall, `w` wide, `b` has two columns and `v` is a vector.
# Vectors are compared through what their arbitrary signs do not change.
SOLVES = """
la.solve(a, b); la.solve(a, v); la.solve(a, xp.stack([b, 2 * b])); la.inv(a); la.det(a)
la.solve(xp.stack([a, p])[:, None], xp.stack([b, 2 * b, b])); la.slogdet(a); la.cholesky(p)
la.cholesky(p, upper=True); la.matrix_power(a, 5); la.matrix_power(a, -2); la.matrix_power(a, 0)
la.multi_dot([v, a, t.T, t, b]); la.tensorsolve(a[:, None], v); la.tensorinv(a[..., None], 1)
sl.solve(a, b); sl.solve(a.T, v); sl.solve(xp.triu(p), b, assume_a="pos"); sl.inv(a); sl.det(a)
sl.solve(xp.tril(p), v, lower=True, assume_a="her"); sl.solve(a, b, assume_a="sym")
sl.solve_triangular(p, b); sl.solve_triangular(p, v, "T", True); sl.solve_triangular(p, b, 2)
sl.solve_triangular(a, b, lower=True, unit_diagonal=True); sl.solve_triangular(p, v)
sl.cho_solve(sl.cho_factor(p), b); sl.cho_solve(sl.cho_factor(p, True), v); sl.cholesky(xp.triu(p))
sl.lu_factor(a); sl.lu(t); sl.lu(w, permute_l=True); sl.lu_solve(sl.lu_factor(a), b)
sl.lu_solve(sl.lu_factor(a), v, 1); sl.lu_solve(sl.lu_factor(a), b, 2)
"""
SPECTRA = """
la.qr(t); la.qr(w); la.qr(t, "complete"); la.qr(a, "r"); sl.qr(t); sl.qr(w, pivoting=True)
sl.qr(t, mode="economic", pivoting=True); sl.qr(t, mode="r"); la.eigvalsh(p); abs(la.eigh(p)[1])
la.eigvalsh(a, "U"); la.eigh(a, "L")[0]; abs(sl.eigh(a + H(a), p)[1]); sl.eigvalsh(a + H(a), p)
sl.eigh(p, subset_by_index=(0, 0))[0]; xp.sort(abs(la.eigvals(a))); la.svdvals(w); la.svd(t)[1]
abs(la.svd(t)[0]); abs(la.svd(w, False)[2]); la.svd(a + H(a), hermitian=True)[1]; la.pinv(t)
la.pinv(w); la.pinv(p, hermitian=True); la.pinv(t, 0.5)
la.lstsq(t, t @ b + 1)[:2]; la.lstsq(w, v)[::3]
la.matrix_rank(t); la.matrix_rank(b @ H(b)); la.matrix_rank(t, 1.0); la.matrix_rank(v); la.cond(t)
la.cond(a, 1); la.cond(a, -2); la.cond(a, "fro"); la.norm(t, 2); la.norm(t, -2); la.norm(w, "nuc")
la.norm(xp.stack([t, t], 1), 2, (2, 0), True); la.matrix_norm(w, ord=-1); la.matrix_norm(t)
sl.polar(t); sl.polar(w); sl.polar(a, "left"); la.trace(w, offset=1); la.diagonal(t, offset=-1)
la.outer(v, v); sl.block_diag(a, v, t); sl.toeplitz(v); sl.toeplitz(v, w[0]); sl.circulant(v)
sl.hankel(v); sl.hankel(v, w[0])
"""


def rows(table):
    return [row.strip() for row in table.replace("\n", ";").split(";") if row.strip()]


def operands(n, dtype, seed=0):
    shapes = {"a": (n, n), "t": (n + 2, n), "w": (n, n + 1), "b": (n, 2), "v": (n,)}
    named = {name: normal(*shape, dtype=dtype, seed=seed) for name, shape in shapes.items()}
    return named | {"p": positive(named["a"])}


def evaluate(table, names):
    return lambda operands: {row: eval(row, names | operands) for row in rows(table)}


@pytest.mark.parametrize("table", [SOLVES, SPECTRA], ids=["solves", "spectra"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("n", [1, 2, 3, 4, 7, 40])
def test_eager_results_are_numpys(table, dtype, n):
    if n == 40 and dtype in ("f4", "c8"):
        n = 9  # Larger random matrices are too ill-conditioned for single precision.
    given = operands(n, dtype)
    got = evaluate(table, OURS)(tree.map(xp.asarray, given))
    for row, expected in evaluate(table, THEIRS)(given).items():
        # SciPy widens some results, and NumPy's rank is a Python integer.
        assert_close(
            got[row], expected, dtypes=row.startswith("la.") and "rank" not in row, label=row
        )


@pytest.mark.parametrize(
    ("table", "n", "dtype"),
    [
        pytest.param(SOLVES, 3, "f8", marks=pytest.mark.slow),
        (SOLVES, 1, "c16"),
        pytest.param(SOLVES, 6, "c8", marks=pytest.mark.slow),
        (SPECTRA, 5, "f8"),
        pytest.param(SPECTRA, 5, "c8", marks=pytest.mark.slow),
    ],
    ids=lambda value: str(value)[:12].strip(),
)
def test_compiled_and_batched_results_are_the_eager_ones(table, n, dtype):
    function = evaluate(table + "la.eigh(p); la.svd(t); la.eig(a)", OURS)
    each = [tree.map(xp.asarray, operands(n, dtype, seed)) for seed in range(3)]
    stacked = tree.map(lambda *xs: xp.stack(xs), *each)
    expected = tree.map(lambda *xs: np.stack(xs), *map(function, each))
    for got in ferrule.vmap(function)(stacked), ferrule.jit(ferrule.vmap(function))(stacked):
        for row in expected:
            assert_close(got[row], expected[row], label=row)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_left_and_right_eigenvectors(dtype):
    a = normal(2, 6, 6, dtype=dtype)
    for run in (ferrule.lax.linalg.eig, ferrule.jit(ferrule.lax.linalg.eig)):
        w, left, right = map(np.asarray, run(a))
        assert_close(a @ right, right * w[:, None])
        assert_close(adjoint(left) @ a, w[..., None] * adjoint(left))
        assert_close(np.linalg.norm([left, right], axis=-2), np.ones((2, 2, 6)), dtypes=False)


@pytest.mark.parametrize("n", [3, 6])
@pytest.mark.parametrize("options", range(32))
def test_each_option_of_triangular_solve(n, options):
    names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
    chosen = {name: bool(options >> bit & 1) for bit, name in enumerate(names)}
    a, b = normal(2, n, n, dtype=complex), normal(2, n, n, dtype=complex, seed=1)
    read = np.tril(a) if chosen["lower"] else np.triu(a)
    read = np.where(np.eye(n, dtype=bool) & chosen["unit_diagonal"], 1, read)
    read = read.mT if chosen["transpose_a"] else read
    read = read.conj() if chosen["conjugate_a"] else read
    x = np.asarray(ferrule.lax.linalg.triangular_solve(a, b, **chosen))
    assert_close(read @ x if chosen["left_side"] else x @ read, b)
    vectors = ferrule.lax.linalg.triangular_solve(a, b[:, 0], **chosen)
    assert_close(np.matvec(read if chosen["left_side"] else read.mT, np.asarray(vectors)), b[:, 0])


@pytest.mark.parametrize("shape", [(3, 3), (4, 2), (7, 5), (5, 7)])
def test_the_permutation_of_lu(shape):
    a = normal(*shape)
    factors, pivots, order = map(np.asarray, ferrule.lax.linalg.lu(a))
    k = min(shape)
    lower = np.tril(factors, -1)[:, :k] + np.eye(shape[0], k)
    assert_close(lower @ np.triu(factors)[:k], a[order])
    assert_close(ferrule.lax.linalg.lu_pivots_to_permutation(pivots, shape[0]), order)


def test_a_stack_does_without_lapack_at_larger_sizes():
    a, b = normal(21, 40, 40), normal(21, 40, 1)
    solve = ferrule.jit(xp.linalg.solve)
    assert "getrf" not in solve.lower(a, b).as_text()
    assert "getrf" in solve.lower(a[:9], b[:9]).as_text()
    np.testing.assert_array_equal(solve(a, b), xp.linalg.solve(a, b))
    assert_close(solve(a, b), np.linalg.solve(a, b))


@pytest.mark.slow
def test_one_compilation_serves_every_size():
    def function(a):
        p, la = a @ a.T + xp.eye(a.shape[0]), xp.linalg

        def loss(p):
            return la.slogdet(p)[1] + la.cholesky(p).sum() + la.solve(p, a).sum() + la.det(p)

        return ferrule.grad(loss)(p), la.eigh(p), la.svd(a), la.qr(a), la.eigvals(p), la.pinv(a)

    compiled = ferrule.jit(function, shapes=("m, n",))
    for shape in [(6, 8), (7, 7), (1, 3), (2, 1), (0, 2)]:
        assert_close(compiled(normal(*shape)), function(xp.asarray(normal(*shape))))


@pytest.mark.parametrize("n", [2, 6])
def test_a_batch_of_right_hand_sides_shares_one_factorisation(n):
    a, b = normal(n, n), normal(n, 5)
    solve = ferrule.vmap(xp.linalg.solve, (None, 1), 1)
    assert_close(solve(a, b), np.linalg.solve(a, b))
    gradient = ferrule.grad(lambda a: solve(a, b).sum())
    equations = ferrule.make_program(ferrule.hessian(lambda a: gradient(a).sum()))(a).equations
    assert [e.inputs[0].type.shape for e in equations if e.primitive.name == "lu"] == [(n, n)]
