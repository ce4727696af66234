"""Sparse products beside SciPy's, and a sparse Jacobian beside its function.

python benchmarks/sparse.py [products] [jacobians]
"""

import sys
import time
import timeit

import numpy as np
import scipy.sparse

import ferrule
import ferrule.numpy as xp
from ferrule.scipy.sparse import csr_array

RNG = np.random.default_rng(0)


def seconds(function, *args):
    function(*args)
    number = max(1, int(0.01 / timeit.timeit(lambda: function(*args), number=1)))
    return min(timeit.repeat(lambda: function(*args), number=number, repeat=7)) / number


def laplacian(n):
    line = scipy.sparse.diags_array([1.0, -2.0, 1.0], offsets=[-1, 0, 1], shape=(n, n))
    return scipy.sparse.kronsum(line, line, format="csr")


def scattered(n, each):
    rows, columns = RNG.integers(0, n, (2, n * each), np.int32)
    return scipy.sparse.csr_array((RNG.normal(size=n * each), (rows, columns)), (n, n))


def closing_over(a, product):
    return ferrule.jit(lambda x: product(a, x))


def products():
    print("Times as fast as SciPy: a csr_array; SciPy's own as an argument; and closed over")
    matrices = {
        "Laplacian of 300 x 300": laplacian(300),
        "Laplacian of 1000 x 1000": laplacian(1000),
        "random, 100,000 rows of 20": scattered(100_000, 20),
    }
    cases = {
        "A @ x": (lambda a, x: a @ x, ()),
        "A.T @ x": (lambda a, x: a.T @ x, ()),
        "A @ X, 8 columns": (lambda a, x: a @ x, (8,)),
    }
    for name, a in matrices.items():
        for case, (product, columns) in cases.items():
            x = RNG.normal(size=(a.shape[0], *columns))
            passed = ferrule.jit(product), csr_array(a), xp.asarray(x)
            theirs = ferrule.jit(product), a, xp.asarray(x)
            closed = closing_over(a, product), xp.asarray(x)
            ratios = []
            for function, *args in passed, theirs, closed:
                np.testing.assert_allclose(function(*args), product(a, x), atol=1e-12)
                ratios.append(seconds(product, a, x) / seconds(function, *args))
            print(f"{name:28}{case:18}" + "".join(f"{ratio:6.2f}" for ratio in ratios))


def on_a_grid(source):
    def residual(u):
        v = xp.pad(u, 1)
        return v[2:, 1:-1] + v[:-2, 1:-1] + v[1:-1, 2:] + v[1:-1, :-2] - 4 * u + source(u)

    return residual


def jacobians():
    print("On a 300 x 300 grid: seconds for the first call, and the cost of a later one")
    u = xp.asarray(RNG.random((300, 300)))
    for name, source in {"Bratu": xp.exp, "Allen-Cahn": lambda u: u - u**3}.items():
        residual, start = on_a_grid(source), time.perf_counter()
        jacobian = ferrule.sparse_jacobian(residual)
        matrix, first = jacobian(u), time.perf_counter() - start
        np.testing.assert_allclose(
            matrix @ u.ravel(), ferrule.jvp(residual, [u], [u])[1].ravel(), atol=1e-12
        )
        once = seconds(ferrule.jit(residual), u)
        cost = seconds(jacobian, u) / once
        print(f"{name:12}{first:6.2f} s{cost:6.1f} evaluations of {1e6 * once:.0f} us")


if __name__ == "__main__":
    for part in products, jacobians:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
