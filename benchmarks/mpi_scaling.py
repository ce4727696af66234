"""The speed-up of the wave example's gradient on these ranks, and a model of it on many more.

    mpiexec -n 2 python benchmarks/mpi_scaling.py [cells [steps]]

Every rank has one thread, and so has the serial model that they are compared with.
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
ROUNDS = 5

# Assumed, not measured: an ordinary cluster's network.
LATENCY_SECONDS, BYTES_A_SECOND = 2e-6, 1e10
EXCHANGES_A_STEP = 4  # up and down, forward and backward


def best_seconds(function, x, comm):
    function(x)
    times = []
    for _ in range(ROUNDS):
        comm.Barrier()
        start = time.perf_counter()
        function(x)
        times.append(comm.allreduce(time.perf_counter() - start, MPI.MAX))
    return min(times)


def wait_for_everyone():
    """A barrier that sleeps, so that it takes nothing from the rank that is being timed."""
    request = COMM.Ibarrier()
    while not request.Test():
        time.sleep(0.01)


def main(cells=256, steps=200):
    os.environ["FERRULE_NUM_THREADS"] = "1"
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "wave_tomography.py"))
    speed = np.ones((cells, cells))
    gradient = jit(grad(example["distributed_problem"](COMM, cells, steps)))
    together = best_seconds(gradient, speed[example["own_rows"](cells, COMM)], COMM)
    if COMM.rank == 0:
        gradient = jit(grad(example["serial_problem"](cells, steps)))
        alone = best_seconds(gradient, speed, MPI.COMM_SELF)
        print(f"One gradient of {steps} steps on {cells} x {cells} cells, measured:\n")
        print("| Ranks | Seconds | Speed-up |\n|---|---|---|")
        print(
            f"| 1 | {alone:.3f} | 1.00 |\n| {COMM.size} | {together:.3f} | {alone / together:.2f} |"
        )
        print_model(alone, steps, halo_bytes=8 * cells * len(example["DROPS"]), most_ranks=cells)
    wait_for_everyone()


def print_model(alone, steps, halo_bytes, most_ranks):
    messages = steps * EXCHANGES_A_STEP * (LATENCY_SECONDS + halo_bytes / BYTES_A_SECOND)
    print(
        "\nA MODEL, not a measurement: the serial time divided evenly, plus exchanges that take "
        f"{LATENCY_SECONDS * 1e6:.0f} µs each and move {BYTES_A_SECOND / 1e9:.0f} GB/s. "
        "It ignores caches, and ranks that share memory bandwidth.\n"
    )
    print("| Ranks | Modelled seconds | Modelled speed-up |\n|---|---|---|")
    for ranks in (2, 4, 16, 64, 256):
        if ranks <= most_ranks:
            modelled = alone / ranks + messages
            print(f"| {ranks} | {modelled:.4f} | {alone / modelled:.1f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
