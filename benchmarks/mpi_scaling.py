"""The speed-up of the wave example's gradient on these ranks, and where the rest of it goes.

    mpiexec -n 2 python benchmarks/mpi_scaling.py [cells ...]

Every rank has one thread, and so has the serial model that they are compared with. The ranks also
run their bands with no messages, which shows what they lose by sharing caches and memory.
"""

import os
import runpy
import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

from ferrule import grad, jit

COMM = MPI.COMM_WORLD
ROUNDS, CELL_STEPS = 9, 6_000_000
EXAMPLE = Path(__file__).parents[1] / "examples" / "wave_tomography.py"


def gradient_of_band(example, cells, steps, rows, comm):
    speed, drops, gauged_rows = example["pond"](cells)
    drops, gauged_rows = drops[:, rows].copy(), gauged_rows[rows]
    observed = np.zeros((len(drops), steps, len(gauged_rows), 1))
    gradient = jit(grad(lambda speed: example["misfit"](speed, drops, gauged_rows, observed, comm)))
    return lambda: gradient(speed[rows])


def seconds(function):
    """Of the slowest rank. One that is done sleeps, and so takes nothing from the others."""
    COMM.Barrier()
    start = time.perf_counter()
    function()
    elapsed = time.perf_counter() - start
    request = COMM.Ibarrier()
    while not request.Test():
        time.sleep(0.002)
    return COMM.allreduce(elapsed, MPI.MAX)


def row(example, cells):
    steps, band = max(10, CELL_STEPS // cells**2), example["own_rows"](cells, COMM)
    whole = gradient_of_band(example, cells, steps, slice(None), None)
    ways = [
        whole if COMM.rank == 0 else lambda: None,
        gradient_of_band(example, cells, steps, band, None),
        gradient_of_band(example, cells, steps, band, COMM),
    ]
    # They take turns, since a machine's speed drifts. The first round compiles.
    rounds = [list(map(seconds, ways)) for _ in range(1 + ROUNDS)][1:]
    alone, apart, together = 1e6 * np.median(rounds, axis=0) / steps
    times = " | ".join(f"{x:,.0f}" for x in (alone, apart, together))
    return f"| {cells}² | {steps:,} | {times} | {alone / together:.2f} |"


def main(*sizes):
    os.environ["FERRULE_NUM_THREADS"] = "1"
    example, ranks = runpy.run_path(str(EXAMPLE)), f"{COMM.size} ranks"
    lines = [
        f"| Cells | Steps | 1 rank, µs a step | {ranks}, no messages | {ranks} | Speed-up |",
        "|---|---|---|---|---|---|",
        *(row(example, cells) for cells in sizes or (48, 96, 256, 512)),
    ]
    if COMM.rank == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
