"""The sparse direct solve, against a dense one, and how often it factorises."""

import gc
import itertools
import subprocess
import sys
import weakref

import numpy as np
import pytest
import scipy.sparse.linalg
from scipy import sparse

import ferrule
from ferrule import lax
from ferrule import numpy as xp
from ferrule.scipy.sparse.linalg import spsolve

RNG = np.random.default_rng(0)
# Unsorted, with an entry that repeats, and a zero on the diagonal.
INDPTR, INDICES = np.array([0, 2, 5, 7, 10]), np.array([2, 1, 0, 1, 0, 3, 2, 1, 3, 0])
DATA, B = RNG.uniform(1, 2, 10), RNG.normal(size=4)
WRAPS = {
    "eager": lambda f: f,
    "jit": ferrule.jit,
    "xla": lambda f: ferrule.jit(f, backend="xla"),
}


def solve(data, b):
    return spsolve(data, INDICES, INDPTR, b)


def dense_solve(data, b):
    rows = np.repeat(np.arange(4), np.diff(INDPTR))
    return xp.linalg.solve(xp.zeros((4, 4), data.dtype).at[rows, INDICES].add(data), b)


def uses(solve):
    """Each use of a solver, with the number of matrices in it."""

    def loss(data, b):
        return xp.sin(solve(data, b)).real.sum()

    def steps(data, b):
        return lax.fori_loop(0, 3, lambda i, x: xp.sin(solve(data * (1 + i), x)), b).real.sum()

    def pair(x):
        return xp.stack([x, x**2], axis=-1)

    derivatives = ferrule.value_and_grad(loss, (0, 1))
    return {
        "columns": (lambda data, b: derivatives(data, pair(b)), 1),
        "jvp": (lambda *args: ferrule.jvp(solve, args, tuple(x**2 for x in args)), 1),
        "sides": (lambda data, b: ferrule.vmap(derivatives, (None, 1))(data, pair(b)), 1),
        "matrices": (lambda data, b: ferrule.vmap(derivatives, (1, None))(pair(data), b), 2),
        "hessian": (ferrule.hessian(loss, (0, 1)), 1),
        "grad of grad": (ferrule.grad(lambda *args: (derivatives(*args)[1][0] ** 2).real.sum()), 1),
        "grad of jit": (ferrule.grad(ferrule.jit(loss)), 1),
        "loop": (ferrule.grad(steps), 3),
    }


@pytest.fixture
def factorisations(monkeypatch):
    """For each factorisation, a weak reference to it, and how many were alive as it was made."""
    made, splu = [], scipy.sparse.linalg.splu

    class Factors:
        def __init__(self, *args, **options):
            self.lu = splu(*args, **options)
            made.append((weakref.ref(self), sum(ref() is not None for ref, _ in made)))

        def __getattr__(self, name):
            return getattr(self.lu, name)

    monkeypatch.setattr(scipy.sparse.linalg, "splu", Factors)
    return made


@pytest.mark.parametrize(
    ("use", "wrap"), [*itertools.product(uses(solve), ["eager", "jit"]), ("sides", "xla")]
)
def test_each_matrix_is_factorised_once(use, wrap, factorisations):
    f, matrices = uses(solve)[use]
    found, expected = WRAPS[wrap](f)(DATA, B), uses(dense_solve)[use][0](DATA, B)
    for a, b in zip(*map(ferrule.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, 1e-9, 1e-12)
    assert len(factorisations) == matrices


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_other_dtypes(dtype):
    data, b = DATA.astype(dtype) * (1 + 1j * np.arange(10) if "complex" in dtype else 1), B
    (_, found), (_, expected) = (
        uses(f)["columns"][0](data, b.astype(dtype)) for f in (solve, dense_solve)
    )
    assert found[0].dtype == dtype
    np.testing.assert_allclose(found[0], expected[0], 1e-3)


def test_a_fixed_matrix_is_factorised_before_a_loop(factorisations):
    ferrule.jit(lambda data: lax.fori_loop(0, 9, lambda i, x: solve(data, x), B))(DATA)
    assert len(factorisations) == 1


@pytest.mark.parametrize("step", [lambda f: f, ferrule.grad])
def test_a_loop_frees_its_factors_as_it_goes(step, factorisations):
    change = step(lambda data: solve(data, B).sum())
    ferrule.jit(lambda x: lax.fori_loop(0, 9, lambda i, x: x + 1e-3 * change(x), x))(DATA)
    gc.collect()
    assert [(ref(), alive) for ref, alive in factorisations] == [(None, 0)] * 9


@pytest.mark.slow
def test_factors_made_on_other_threads_let_python_exit_cleanly():
    code = """
import threading, numpy as np, ferrule
from ferrule.scipy.sparse.linalg import spsolve
solve = lambda data: spsolve(data, [0], [0, 1], [1.0])
kept = [ferrule.jit(solve, backend="xla")(np.ones(1))]
thread = threading.Thread(target=lambda: kept.append(ferrule.vjp(solve, np.ones(1))[1]))
thread.start(), thread.join()
print(kept[0][0], kept[1](np.ones(1))[0][0])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "1.0 -1.0\n"), done.stderr


def test_one_compilation_serves_every_size():
    derivative = ferrule.grad(lambda *args: spsolve(*args).sum())
    compiled = ferrule.jit(derivative, shapes=("e", "e", "n + 1", "n"))
    for n in (0, 1, 5):
        d = np.arange(1.0, n + 1)
        np.testing.assert_allclose(compiled(d, np.arange(n), np.arange(n + 1), d), -1 / d)


def laplacian(side, dtype="float64", decades=1):
    """With no boundary condition, so that it is singular, though rounding hides that."""
    step = sparse.diags([-1.0, 1.0], [0, 1], (side - 1, side))
    gradient = sparse.vstack([sparse.kron(step, np.eye(side)), sparse.kron(np.eye(side), step)])
    weights = sparse.diags(10 ** RNG.uniform(-decades, decades, gradient.shape[0]))
    return sparse.csr_array(gradient.T @ weights @ gradient, dtype=dtype)


def of_matrix(a, f=spsolve):
    return f(a.data, a.indices, a.indptr, np.ones(a.shape[0], a.dtype))


def test_a_singular_matrix_raises():
    plain = [sparse.csr_array(a) for a in (np.ones((2, 2)), np.diag([1.0, 0]), np.zeros((2, 2)))]
    for a in [*plain, laplacian(5), laplacian(30), laplacian(30, "float32")]:
        with pytest.raises(np.linalg.LinAlgError, match=r"test_spsolve.py.*singular"):
            of_matrix(a)
    derivative = ferrule.grad(lambda *args: spsolve(*args).sum(), 3)
    with pytest.raises(np.linalg.LinAlgError, match=r"test_spsolve.py.*singular"):
        of_matrix(plain[0], ferrule.jit(derivative))


@pytest.mark.parametrize("factor", [1, 1 + 0.3j])
@pytest.mark.parametrize("decades", [0, 4])
def test_a_singular_matrix_is_told_from_its_neighbour_however_it_is_scaled(factor, decades):
    for _ in range(10):
        rows, columns = map(sparse.diags, factor * 10 ** RNG.uniform(-decades, decades, (2, 64)))
        a = laplacian(8, decades=3)
        with pytest.raises(np.linalg.LinAlgError, match="singular"):
            of_matrix(sparse.csr_array(rows @ a @ columns))
        a += sparse.diags(1e-8 * a.diagonal())
        assert np.isfinite(of_matrix(sparse.csr_array(rows @ a @ columns))).all()


def test_a_penalty_is_not_mistaken_for_singular():
    a = laplacian(30)
    a[0, 0] = 1e30
    np.testing.assert_allclose(of_matrix(a), scipy.sparse.linalg.spsolve(a, np.ones(900)))


def test_nan_gives_nan_and_an_example_that_is_off_raises_nothing():
    assert np.isnan(solve(DATA * np.nan, B)).all()
    guarded = ferrule.vmap(lambda data: lax.cond(data.any(), solve, lambda _, b: b, data, B))
    found = ferrule.jit(guarded)(np.stack([DATA, 0 * DATA]))
    np.testing.assert_allclose(found, [dense_solve(DATA, B), B])


@pytest.mark.parametrize(
    ("args", "error", "words"),
    [
        ((DATA, INDICES + 1, INDPTR, B), ValueError, "CSR form"),
        ((DATA, INDICES - 1, INDPTR, B), ValueError, "CSR form"),
        ((DATA, INDICES, [0, 5, 2, 7, 10], B), ValueError, "CSR form"),
        ((DATA, INDICES, [0, 2, 5, 7, 99], B), ValueError, "CSR form"),
        ((DATA[1:], INDICES, INDPTR, B), ValueError, "of shapes"),
        ((DATA, INDICES, INDPTR, B[1:]), ValueError, "of shapes"),
        ((DATA, 1.0 * INDICES, INDPTR, B), TypeError, "takes integer"),
        ((DATA, INDICES, INDPTR, B.astype("float32")), TypeError, "one dtype"),
        ((sparse.eye(4), INDICES, INDPTR, B), TypeError, "CSR arrays"),
        ((DATA, INDICES, INDPTR, B, 1e-6, 4), ValueError, "reorder"),
    ],
)
def test_bad_input(args, error, words):
    with pytest.raises(error, match=f"test_spsolve.py.*{words}"):
        spsolve(*args)
