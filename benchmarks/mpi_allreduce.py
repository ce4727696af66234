"""What one `allreduce` costs in a compiled loop, against mpi4py's own call on buffers.

mpiexec -n 2 python benchmarks/mpi_allreduce.py
"""

import time

import numpy as np
from mpi4py import MPI

from ferrule import jit, lax, mpi

COMM = MPI.COMM_WORLD
CALLS_BY_SIZE = {1: 20_000, 1_000: 5_000, 100_000: 200}
ROUNDS = 7


def seconds(run):
    """On the slowest rank."""
    COMM.Barrier()
    start = time.perf_counter()
    run()
    return COMM.allreduce(time.perf_counter() - start, MPI.MAX)


def microseconds_a_call(size, calls, op):
    """Ferrule's and mpi4py's: the best of several rounds, in which they take turns."""
    x = np.zeros(size)
    loop = jit(lambda x: lax.fori_loop(0, calls, lambda _, y: mpi.allreduce(y, op), x))
    loop(x)

    def by_mpi4py():
        source, target = x.copy(), x.copy()
        for _ in range(calls):
            COMM.Allreduce(source, target, op)
            source, target = target, source

    rounds = [(seconds(lambda: loop(x)), seconds(by_mpi4py)) for _ in range(ROUNDS)]
    return 1e6 * np.min(rounds, axis=0) / calls


def main():
    rows = {
        (name, size): microseconds_a_call(size, calls, getattr(MPI, name))
        for name in ("SUM", "MAX")
        for size, calls in CALLS_BY_SIZE.items()
    }
    if COMM.rank == 0:
        print(f"allreduce of float64 on {COMM.size} ranks of {MPI.get_vendor()[0]}\n")
        print("| Operator | Elements | Ferrule (µs) | mpi4py (µs) | Ratio |\n|---|---|---|---|---|")
        for (name, size), (ours, theirs) in rows.items():
            print(f"| {name} | {size} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
