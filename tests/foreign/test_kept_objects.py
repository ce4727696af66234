"""Pullbacks written in SciPy, which keep a factorisation from the forward pass."""

import gc
import weakref

import numpy as np
import pytest
import scipy.sparse.linalg
from foreign.support import assert_close, eager_and_compiled, normal

import ferrule
import ferrule.numpy as fnp
from ferrule import grad, jacrev, jit, lax, vmap

A, B = normal(3, 3) + 4 * np.eye(3), normal(5, 3, seed=1)


class Factors:
    def __init__(self, a):
        self.solve = scipy.sparse.linalg.splu(scipy.sparse.csc_array(a)).solve


class Solver:
    """`solve(a, b)`, with a count of its factorisations and of those that are alive."""

    def __init__(self):
        self.alive, self.count, self.most_alive = weakref.WeakSet(), 0, 0
        self.solve = ferrule.Primitive("solve")
        self.solve.def_impl(np.linalg.solve)
        self.solve.def_abstract_eval(lambda a, b: b)
        self.solve.def_vjp(self.rule)

    def rule(self, a, b):
        factors = Factors(a)
        self.alive.add(factors)
        self.count, self.most_alive = self.count + 1, max(self.most_alive, len(self.alive))
        x = factors.solve(np.asarray(b))

        def pullback(g):
            y = factors.solve(np.asarray(g), "T")
            return -np.outer(y, x), y

        return x, pullback


def loss(solve):
    return lambda a: (solve(a, B[0]) ** 2).sum()


def in_scan(solve):
    return lambda a: lax.scan(lambda x, b: (solve(a + fnp.diag(b), x), None), B[0], B)[0].sum()


def in_a_batch(solve):
    return lambda a: vmap(lambda b: solve(a, b))(B).sum()


def in_some_examples(solve):
    return lambda a: vmap(lambda b: lax.cond(b[0] > 0, solve, lambda a, b: b, a, b))(B).sum()


def dense(a, b):
    """Cramer's rule, in operations whose derivatives are built in."""
    rows = fnp.stack([fnp.cross(a[:, (i + 1) % 3], a[:, (i + 2) % 3]) for i in range(3)])
    return rows @ b / (rows[0] @ a[:, 0])


USES = {
    "grad": (lambda s: grad(loss(s)), 1),
    "grad of jit": (lambda s: grad(jit(loss(s))), 1),
    "jacrev": (lambda s: jacrev(lambda a: s(a, B[0])), 1),
    "jacrev of jit": (lambda s: jacrev(jit(lambda a: s(a, B[0]))), 1),
    "grad of jit of scan": (lambda s: grad(jit(in_scan(s))), 5),
    "grad of jit of vmap": (lambda s: grad(jit(in_a_batch(s))), 5),
    "checkpoint": (lambda s: grad(ferrule.checkpoint(loss(s))), None),
    "grad of scan": (lambda s: grad(in_scan(s)), None),
    "grad of vmap": (lambda s: grad(in_a_batch(s)), None),
    "grad of vmap of cond": (lambda s: grad(in_some_examples(s)), None),
    "vmap of grad": (lambda s: lambda a: vmap(grad(loss(s)))(fnp.stack([a, 2 * a])), None),
}


@eager_and_compiled
@pytest.mark.parametrize("use", USES)
def test_a_factorisation_is_kept_and_then_freed(run, use):
    (make, count), solver = USES[use], Solver()
    function = run(make(solver.solve))
    gc.disable()
    try:
        found = function(A)
        assert not solver.alive
    finally:
        gc.enable()
    assert_close(found, make(dense)(A))
    assert count in (None, solver.count)


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_pullback_holds_its_object(where):
    solver = Solver()
    if where == "inside":
        _, pullback = ferrule.vjp(lambda b: jit(solver.solve)(A, b), B[0])
    else:
        _, pullback = jit(lambda a, b: ferrule.vjp(lambda b: solver.solve(a, b), b))(A, B[0])
    for g in B[:2]:
        gc.collect()
        assert_close(pullback(g), np.linalg.solve(A.T, g))
    assert (solver.count, len(solver.alive)) == (1, 1)
    del pullback
    assert not solver.alive


def test_a_loop_of_gradients_does_not_pile_them_up():
    solver = Solver()

    def descend(solve):
        return jit(lambda a: lax.fori_loop(0, 50, lambda i, a: a - 0.1 * grad(loss(solve))(a), a))

    assert_close(descend(solver.solve)(A), descend(dense)(A))
    assert (solver.count, solver.most_alive) == (50, 1)


def test_a_failure_leaks_nothing():
    solver = Solver()
    function = jit(grad(lambda a: solver.solve(0 * a, solver.solve(a, B[0])).sum()))
    with pytest.raises(RuntimeError, match="singular"):
        function(A)
    assert (solver.count, len(solver.alive)) == (1, 0)


@eager_and_compiled
def test_only_the_pullback_needs_values(run):
    p = ferrule.primitive("(n),(n)->(n)")(np.multiply)
    p.def_vjp(lambda x, y: (p(x, y), lambda g: (np.asarray(g) * np.asarray(y), None)))
    assert_close(run(jacrev(p, (0, 1)))(B[0], B[1]), (np.diag(B[1]), np.zeros((3, 3))))


def test_symbolic_sizes():
    solver = Solver()
    function = jit(grad(lambda a, b: solver.solve(a, b).sum(), 1), shapes=("n, n", "n"))
    for n in (2, 3):
        assert_close(function(A[:n, :n], B[0, :n]), np.linalg.solve(A[:n, :n].T, np.ones(n)))


@eager_and_compiled
def test_what_such_a_rule_cannot_give(run):
    function = loss(Solver().solve)
    with pytest.raises(NotImplementedError, match=r"forward mode.*solve.*def_jvp"):
        run(ferrule.jacfwd(function))(A)
    with pytest.raises(NotImplementedError, match=r"second derivative.*solve.*def_vjp"):
        run(ferrule.hessian(function))(A)
