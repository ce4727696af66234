"""The time of a gradient over that of its value, for factorisations written as element loops.

python benchmarks/loop_gradients.py [ROWS ...]
"""

import sys
import time

import numpy as np

import ferrule
import ferrule.numpy as xp
from ferrule import lax


def elimination(a):
    n = a.shape[0]

    def pivot(k, a):
        def row(i, a):
            a = a.at[i, k].divide(a[k, k])
            return lax.fori_loop(k + 1, n, lambda j, a: a.at[i, j].add(-a[i, k] * a[k, j]), a)

        return lax.fori_loop(k + 1, n, row, a)

    return lax.fori_loop(0, n, pivot, a).sum()


def cholesky(a):
    def row(i, a):
        def entry(j, a):
            a = lax.fori_loop(0, j, lambda k, a: a.at[i, j].set(a[i, j] - a[i, k] * a[j, k]), a)
            return a.at[i, j].set(xp.where(i == j, xp.sqrt(a[i, j]), a[i, j] / a[j, j]))

        return lax.fori_loop(0, i + 1, entry, a)

    return xp.tril(lax.fori_loop(0, a.shape[0], row, a)).sum()


def seconds(function, a):
    """The least processor time of a call, over about a second of them."""
    compiled, times = ferrule.jit(function), []
    compiled(a)
    while sum(times) < 1:
        start = time.process_time()
        compiled(a)
        times.append(time.process_time() - start)
    return min(times)


def main():
    print(f"{'':12}{'rows':>6}{'value, ms':>12}{'gradient, ms':>14}{'ratio':>8}")
    for function in (elimination, cholesky):
        for n in map(int, sys.argv[1:] or (50, 100, 200, 500)):
            root = np.random.default_rng(0).normal(size=(n, n))
            a = xp.asarray(root @ root.T + n * np.eye(n))
            value, gradient = (1e3 * seconds(f, a) for f in (function, ferrule.grad(function)))
            print(
                f"{function.__name__:12}{n:6}{value:12.3f}{gradient:14.3f}{gradient / value:8.1f}"
            )


if __name__ == "__main__":
    main()
