"""What is factorised and when; and that calls touch neither each other nor the user's objects."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse.linalg
from dolfinx import fem
from frameworks.fenics_tests.problems import (
    assert_close,
    loss_of,
    nonlinear,
    poisson,
    random_like,
    shared,
    transport,
    values,
)

import ferrule
from ferrule import lax
from ferrule.science import fenics


def counted(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(1) or original(*a, **k))
    return calls


@pytest.fixture
def factorisations(monkeypatch):
    return counted(monkeypatch, scipy.sparse.linalg, "splu")


DERIVATIVES = {
    "grad": lambda solve: ferrule.grad(loss_of(solve), (0, 1)),
    "jvp": lambda solve: lambda *xs: ferrule.jvp(solve, xs, xs),
    "jacrev": ferrule.jacrev,
    "jacfwd": ferrule.jacfwd,
    "hessian": lambda solve: ferrule.hessian(loss_of(solve)),
}


@pytest.mark.parametrize("backend", [None, "cpu", "xla"])
@pytest.mark.parametrize("make", [transport, nonlinear])
def test_derivatives_add_no_factorisation(make, backend, factorisations):
    problem = make()
    solve = problem.solver(cache_bytes=0)
    for seed, derive in enumerate(DERIVATIVES.values()):
        arrays = random_like(problem.arrays, seed)
        factorisations.clear()
        solve(*arrays)
        alone = len(factorisations)
        assert alone == 1 if make is transport else 1 < alone < 12
        solve(*random_like(arrays, 99))  # which takes the only place in the cache
        factorisations.clear()
        function = derive(solve) if backend is None else ferrule.jit(derive(solve), backend=backend)
        ferrule.block_until_ready(function(*arrays))
        assert len(factorisations) == alone


@pytest.mark.parametrize("compile", [lambda f: f, ferrule.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("growth", "expected"), [(0.0, 1), (0.1, 6)])
def test_time_steps_factorise_each_matrix_once(growth, expected, compile, factorisations):
    problem = poisson()
    solve = problem.solver()

    def final(k, f):
        return lax.scan(lambda u, t: (solve(k + growth * t, u), None), f, np.arange(6))[0].sum()

    compile(ferrule.grad(final, (0, 1)))(*problem.arrays)
    assert len(factorisations) == expected


def test_the_gradient_by_a_load_assembles_nothing(monkeypatch):
    problem = poisson()
    loss = loss_of(problem.solver())
    ferrule.grad(loss, 1)(*problem.arrays)
    vectors, matrices = (counted(monkeypatch, fem, f"assemble_{x}") for x in ("vector", "matrix"))
    loss(*problem.arrays)
    alone = len(vectors)
    ferrule.grad(loss, 1)(*problem.arrays)
    assert len(vectors) == 2 * alone and not matrices


def test_a_batch_factorises_each_matrix_once(factorisations):
    problem = poisson()
    losses, (k, f) = ferrule.vmap(loss_of(problem.solver()), (0, None)), problem.arrays
    ferrule.jit(ferrule.grad(lambda ks: losses(ks, f).sum()))(np.outer([1, 2, 3], k))
    assert len(factorisations) == 3


def test_tracing_solves_nothing_and_compiles_nothing(monkeypatch, factorisations):
    compilations, problem = counted(monkeypatch, fem, "form"), nonlinear()
    solve = problem.solver()
    for function in (solve, ferrule.hessian(loss_of(solve)), lambda *_: solve(*problem.arrays)):
        ferrule.eval_shape(function, *problem.arrays)
        ferrule.make_program(function)(*problem.arrays)
        ferrule.jit(function).lower(*problem.arrays).as_text()
    assert factorisations == compilations == []
    solve(*problem.arrays)
    assert factorisations and compilations


@pytest.mark.parametrize("make", [transport, nonlinear])
@pytest.mark.parametrize("cache_bytes", [0, 2**20])
def test_interleaved_calls_give_the_bits_of_lone_ones(make, cache_bytes):
    problem = make()
    points = [random_like(problem.arrays, seed) for seed in range(3)]
    solve = problem.solver(cache_bytes=cache_bytes)
    passes = [ferrule.vjp(solve, *point) for point in points]
    with pytest.raises(ValueError, match="finite"):
        solve(np.nan * points[0][0], *points[0][1:])
    for point, (u, pullback) in zip(points, passes, strict=True):
        expected, lone = ferrule.vjp(problem.solver(), *point)
        assert_close((u, pullback(u), solve(*point)), (expected, lone(u), expected), 0)


def test_an_interrupted_solve_leaves_no_trace(monkeypatch):
    problem = nonlinear()
    solve, original, calls = problem.solver(), fem.assemble_matrix, []

    def interrupted(*arguments):
        original(*arguments)
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(fem, "assemble_matrix", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ferrule.jit(solve)(*problem.arrays)
    with ThreadPoolExecutor(1) as pool:  # another thread would find a lock that was left held
        found = pool.submit(solve, *problem.arrays).result(timeout=60)
    assert_close(found, shared(nonlinear)[1](*problem.arrays), 0)


def test_threads():
    problem = nonlinear()
    points = [random_like(problem.arrays, seed % 8) for seed in range(24)]
    gradient, reference = (
        ferrule.jit(ferrule.grad(loss_of(problem.solver(cache_bytes=2**17)))) for _ in range(2)
    )
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda point: gradient(*point), points))
    assert_close(found, [reference(*point) for point in points], 0)


def test_factors_are_freed_by_the_thread_that_made_them(monkeypatch):
    """SciPy leaks them otherwise."""
    original, fates, last = scipy.sparse.linalg.splu, [], threading.Event()

    class Watched:
        def __init__(self, *arguments, **options):
            self.lu, self.maker = original(*arguments, **options), threading.get_ident()
            self.nnz, self.solve = self.lu.nnz, self.lu.solve

        def __del__(self):
            fates.append(self.maker == threading.get_ident())
            if len(fates) == 6:
                last.set()

    monkeypatch.setattr(scipy.sparse.linalg, "splu", Watched)
    problem = poisson()
    solve, (k, f) = problem.solver(cache_bytes=0), problem.arrays
    for scale in (1, 2, 3):  # each solve displaces the factors of one on another thread
        with ThreadPoolExecutor(1) as pool:
            pool.submit(solve, -scale * k, f).result()
        solve(scale * k, f)
    del solve
    gc.collect()
    assert last.wait(60) and fates == [True] * 6


EXIT = """
import ferrule
from frameworks.fenics_tests.problems import poisson

problem = poisson(8)
solve, (k, f) = problem.solver(), problem.arrays
ferrule.block_until_ready(ferrule.jit(ferrule.jacrev(solve), backend="xla")(k, f))
try:
    ferrule.block_until_ready(ferrule.jit(ferrule.jacrev(solve), backend="xla")(0 * k, f))
except Exception:
    print("singular")
"""


def test_python_exits_cleanly_while_factors_from_xlas_threads_are_kept():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", EXIT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "singular\n"), done.stderr


def test_the_users_objects_are_left_alone():
    problem = transport()
    objects = [problem.u, *problem.controls]
    before = random_like(list(map(values, objects)), 5)
    for x, array in zip(objects, before, strict=True):
        values(x)[...] = array
    ferrule.grad(loss_of(problem.solver()), (0, 1, 2, 3))(*problem.arrays)
    assert_close(list(map(values, objects)), before, 0)


def test_other_coefficients_count_with_their_values_and_a_controls_are_not_read():
    residual, u, controls, bcs, arrays = transport()
    for x, array in zip(controls, arrays, strict=True):
        values(x)[...] = array
    solve = fenics.solve(residual, u, controls[:1], bcs)
    values(controls[0])[...] = np.nan
    assert_close(solve(arrays[0]), shared(transport)[1](*arrays))


def test_factors_are_freed_by_the_budget_and_with_the_solver(monkeypatch):
    from ferrule.science.fenics import problem as module

    alive, original = weakref.WeakSet(), module.Factors

    def tracked(*arguments):
        alive.add(factors := original(*arguments))
        return factors

    monkeypatch.setattr(module, "Factors", tracked)
    problem = poisson()
    solve = problem.solver(cache_bytes=2**18)
    for seed in range(10):
        ferrule.grad(loss_of(solve))(*random_like(problem.arrays, seed))
    gc.collect()
    assert 1 < len(alive) <= 4
    del solve
    gc.collect()
    assert not alive
