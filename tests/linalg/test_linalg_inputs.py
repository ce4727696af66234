"""Matrices that are singular, not finite, empty or oddly stored; and arguments that are wrong."""

import subprocess
import sys

import numpy as np
import pytest
from linalg.matrix_checks import assert_close, normal, positive

import ferrule
import ferrule.lax.linalg
import ferrule.scipy.linalg
from ferrule import numpy as xp
from ferrule import tree
from ferrule.numpy import fft

la, sl, ll = xp.linalg, ferrule.scipy.linalg, ferrule.lax.linalg


def everything(a):
    b = xp.ones(a.shape[-1], a.dtype)
    return {
        "solve": la.solve(a, b),
        "lu": ll.lu(a)[0],
        "qr": sl.qr(a, pivoting=True)[:2],
        "lstsq": la.lstsq(a, b)[0],
        "eig": ll.eig(a),
        "polar": sl.polar(a),
        **{
            f.__name__: f(a)
            for f in (la.inv, la.det, la.slogdet, la.cholesky, la.eigh, la.svd, la.pinv)
        },
    }


@pytest.mark.parametrize(
    ("n", "dtype"),
    [(3, "f8"), (2, "c8"), (6, "f8"), (5, "c16")],
)
@pytest.mark.slow
def test_bad_matrices_give_nan_or_infinities_quietly(n, dtype, capfd):
    good = positive(normal(n, n, dtype=dtype))
    stack = np.stack([good, 0 * good, np.ones_like(good), *[good] * 4])
    stack[3, 0, 0], stack[4, -1, 0], stack[5, -1, -1], stack[6] = np.inf, np.nan, -np.inf, np.nan
    eager, compiled = everything(xp.asarray(stack)), ferrule.jit(everything)(stack)
    alone = everything(xp.asarray(good))
    for name, results in eager.items():
        assert_close(compiled[name], results, label=name)
        assert_close(tree.map(lambda x: x[0], results), alone[name], label=name)
        failing = slice(1 if name in ("solve", "inv", "cholesky") else 3, None)
        for x in map(np.asarray, tree.leaves(results)):
            assert not np.isfinite(x[failing]).all(tuple(range(1, x.ndim))).any(), name
    np.testing.assert_array_equal([x[1:3] for x in eager["slogdet"]], [[0, 0], [-np.inf] * 2])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (0, 5, 5), (2, 0, 0), (3, 0), (0, 3)])
@pytest.mark.parametrize("dtype", ["f8", "c8"])
def test_empty_matrices(shape, dtype, capfd):
    names = ["qr", "svd", "svdvals", "pinv"]
    names += ["inv", "det", "slogdet", "cholesky", "eigh"] if shape[-1] == shape[-2] else []
    a = np.ones(shape, dtype)

    def run(module, a):
        return [getattr(module, name)(a) for name in names if module is la or name != "svd"]

    for got in run(la, a), ferrule.jit(lambda a: run(la, a))(a):
        u, _, vh = got.pop(1)
        assert_close(got, run(np.linalg, a))
        for basis in u, vh:
            assert_close(basis, np.broadcast_to(np.eye(basis.shape[-1], dtype=dtype), basis.shape))
    if shape[-1] == shape[-2]:
        assert la.eig(a)[1].shape == sl.expm(a).shape == la.solve(a, a).shape == shape
        assert ferrule.grad(lambda a: abs(la.det(a)).sum())(a).shape == shape
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("n", [2, 5])
def test_arrays_as_people_pass_them(n):
    clean = np.rint(3 * positive(normal(n, n)))
    frozen = clean.copy()
    frozen.setflags(write=False)
    strided = np.repeat(clean, 2, 1)[:, ::2]
    functions = la.inv, la.det, la.cholesky, la.eigh, la.svd, la.qr, la.eig, fft.rfft2
    expected = [f(clean) for f in functions]
    for a in clean.tolist(), clean.astype(int), clean.astype(">f8"), clean.T, strided, frozen:
        assert_close([f(a) for f in functions], expected)
        np.testing.assert_array_equal(a, np.rint(3 * positive(normal(n, n))))


def test_tiny_matrices_pivot():
    a = np.array([[1e-20, 1.0], [1.0, 1.0]])
    for solve in la.solve, ferrule.jit(la.solve):
        assert_close(solve(a, np.array([1.0, 2.0])), np.ones(2))


SQUARE, TALL = np.eye(3), np.ones((3, 2))
WRONG = [
    (lambda: la.inv(TALL), ValueError, r"inv needs square matrices.*\(3, 2\)"),
    (lambda: la.svd(np.ones(3)), ValueError, "svd needs a matrix"),
    (lambda: la.det(1.0), ValueError, "det needs a matrix"),
    (lambda: la.solve(SQUARE, np.ones(2)), ValueError, "needs 3 rows"),
    (lambda: la.solve(SQUARE, 1.0), ValueError, "needs 3 rows"),
    (lambda: la.solve(np.ones((2, 3, 3)), np.ones((2, 3))), ValueError, r"b\[\.\.\., None\]"),
    (lambda: la.solve(np.ones((2, 3, 3)), np.ones((4, 3, 1))), ValueError, "do not broadcast"),
    (lambda: la.lstsq(TALL, np.ones(2)), ValueError, "needs 3 rows"),
    (lambda: la.eigh(SQUARE.astype("f2")), TypeError, "float16"),
    (lambda: la.eigh(SQUARE, "X"), ValueError, "UPLO"),
    (lambda: la.qr(SQUARE, "raw"), ValueError, "mode='raw'"),
    (lambda: la.norm(SQUARE, 3), ValueError, "not a norm of matrices"),
    (lambda: la.pinv(SQUARE, 0.1, rtol=0.1), ValueError, "both rcond and rtol"),
    (lambda: la.matrix_power(SQUARE, 0.5), TypeError, "must be an integer"),
    (lambda: la.multi_dot([SQUARE]), ValueError, "two or more"),
    (lambda: la.outer(SQUARE, SQUARE), ValueError, "two vectors"),
    (lambda: la.tensorsolve(TALL, np.ones(3)), ValueError, "no square system"),
    (lambda: ll.eigh(SQUARE, subset_by_index=(1, 5)), ValueError, "has 3 values"),
    (lambda: ll.lu_pivots_to_permutation([0, 9], 6), IndexError, "9 is out of range"),
    (lambda: sl.lu_solve((np.eye(6), np.full(6, 6)), np.ones(6)), IndexError, "out of range"),
    (lambda: sl.lu_solve((SQUARE, [0, 1]), np.ones(3)), ValueError, "do not belong"),
    (lambda: sl.cho_solve(SQUARE, np.ones(3)), TypeError, "all that cho_factor returned"),
    (lambda: sl.solve_triangular(SQUARE, TALL, "X"), ValueError, "trans='X'"),
    (lambda: sl.solve(SQUARE, TALL, assume_a="banded"), ValueError, "assume_a"),
    (lambda: sl.eigh(SQUARE, driver="evr"), TypeError, "driver="),
    (lambda: sl.expm(TALL), ValueError, "expm needs square"),
    (lambda: fft.fft(np.ones(0)), ValueError, "0 points"),
    (lambda: fft.fft(SQUARE, -1), ValueError, "-1 points"),
    (lambda: fft.irfft(np.ones(1)), ValueError, "0 points"),
    (lambda: fft.fft(1.0), ValueError, "no axis"),
    (lambda: fft.rfft(1j * SQUARE), TypeError, "takes real values"),
    (lambda: fft.fft(SQUARE, norm="unit"), ValueError, "norm='unit'"),
    (lambda: fft.fft(SQUARE, out=SQUARE), TypeError, "out="),
    (lambda: fft.fftn(SQUARE, (2,), (0, 1)), ValueError, "1 lengths for 2 axes"),
    (lambda: fft.fftfreq(0), ValueError, "no frequencies"),
]


@pytest.mark.parametrize(("call", "error", "message"), WRONG, ids=[row[2] for row in WRONG])
def test_errors_name_the_cause_and_the_line(call, error, message):
    with pytest.raises(error, match=rf"test_linalg_inputs.py:\d+: .*{message}"):
        call()


def test_importing_loads_neither_scipy_nor_llvm():
    modules = "ferrule.scipy.linalg, ferrule.numpy.fft, ferrule.backends.cpu.library.lapack"
    script = f"import sys, {modules}; assert not {{'scipy', 'llvmlite'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("dtype", ["float32", "complex64", "float64", "complex128"])
def test_eig_of_huge_and_tiny_matrices(dtype):
    info, a = np.finfo(dtype), np.array([[1, 2], [3, 4]], dtype)
    scales = np.ldexp(info.dtype.type(1), np.arange(info.minexp + 2, info.maxexp - 4, 3))
    for eig in (la.eig, ferrule.jit(la.eig)):
        values, vectors = map(np.asarray, eig(a * scales[:, None, None]))
        values = values / scales[:, None]
        np.testing.assert_allclose(a @ vectors, vectors * values[:, None], atol=100 * info.eps)


def test_a_jordan_block_gives_nan_and_spares_the_other_eigenvalues():
    a = np.array([[1.0, 1, 0], [0, 1, 0], [0, 0, 3]])
    for jacobian in (ferrule.jacfwd, ferrule.jacrev):
        derivatives = ferrule.jit(jacobian(lambda a: la.eigvals(a).real))(a)
        assert np.isnan(derivatives[:2, 1, 0]).all()
        assert_close(derivatives[2], np.diag([0.0, 0, 1]))


@pytest.mark.parametrize(("transform", "size"), [(fft.fft, 0), (fft.irfft, 1)])
def test_a_symbolic_length_of_zero_is_refused(transform, size):
    with pytest.raises(ValueError, match=r"test_linalg_inputs.py.*needs at least 1"):
        ferrule.jit(lambda x: transform(x), shapes=("n",))(np.ones(size))
