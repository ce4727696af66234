"""Map the speed of waves in a pond from a few gauges, with the pond split over MPI ranks.

    mpiexec -n 2 python examples/wave_tomography.py

Each rank owns a band of rows, and swaps one row with each neighbour at every step. It advances its
band while those rows are on their way, and returns the misfit at its own gauges. The gradient of
the ranks' total needs no further code: the backward pass runs the same exchanges in reverse, and
overlaps them too.
"""

from pathlib import Path

import numpy as np
from mpi4py import MPI

import ferrule
import ferrule.numpy as xp
from ferrule import lax, mpi

CELLS, STEPS, TIME_STEP, PERIOD, GAUGE_SPACING = 96, 280, 0.5, 24.0, 6
DROPS = [(0.1, 0.1), (0.1, 0.9), (0.9, 0.1), (0.9, 0.9)]
ITERATIONS, LEARNING_RATE = 60, 0.006


def own_rows(cells, comm):
    return slice(cells * comm.rank // comm.size, cells * (comm.rank + 1) // comm.size)


def start_halos(height, comm):
    """Requests for the neighbours' nearest rows. Beyond the pond, `PROC_NULL` gives zeros."""
    above = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
    below = comm.rank + 1 if comm.rank < comm.size - 1 else MPI.PROC_NULL
    return [
        mpi.irecv(height[0], above, comm=comm),
        mpi.irecv(height[-1], below, comm=comm),
        mpi.isend(height[0], above, comm=comm),
        mpi.isend(height[-1], below, comm=comm),
    ]


def readings(speed, drop, comm, steps=STEPS):
    """The height at a band's gauges at every step. With no `comm`, the band is the whole pond."""
    stiffness = (speed * TIME_STEP) ** 2
    phase = (np.pi * (np.arange(steps) * TIME_STEP / PERIOD * 2 - 1)) ** 2

    def step(state, push):
        before, now = state
        requests = [] if comm is None else start_halos(now, comm)
        wide = xp.pad(now, 1)
        curvature = wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:] - 4 * now
        after = 2 * now - before + stiffness * curvature + push * drop
        if requests:  # only the band's first and last rows need what arrives
            top, bottom, _, _ = map(mpi.wait, requests)
            after = after.at[0].add(stiffness[0] * top).at[-1].add(stiffness[-1] * bottom)
        return (now, after), after[:, GAUGE_SPACING // 2 :: GAUGE_SPACING]

    still = xp.zeros_like(speed)
    return lax.scan(step, (still, still), (1 - 2 * phase) * np.exp(-phase))[1]


def survey(speed, drops, comm, steps=STEPS):
    """The readings for every drop. One message carries the halos of them all."""
    return ferrule.vmap(lambda drop: readings(speed, drop, comm, steps))(drops)


def misfit(speed, drops, gauged_rows, observed, comm):
    errors = survey(speed, drops, comm, observed.shape[1]) - observed
    return xp.sum(gauged_rows[:, None] * errors**2)


def pond(cells):
    """The true speed, the shape of each drop, and which rows have gauges."""
    y, x = (np.indices((cells, cells)) + 0.5) / cells

    def bump(row, column, width):
        return np.exp(-((y - row) ** 2 + (x - column) ** 2) / width**2)

    speed = 1 - 0.12 * bump(0.35, 0.35, 0.13) + 0.10 * bump(0.6, 0.68, 0.11)
    drops = np.stack([bump(*place, 2 / cells) for place in DROPS])
    return speed, drops, np.arange(cells) % GAUGE_SPACING == GAUGE_SPACING // 2


def distributed_problem(comm, cells=CELLS, steps=STEPS):
    """This rank's misfit as a function of its band of the speed."""
    truth, drops, gauged_rows = pond(cells)
    rows = own_rows(cells, comm)
    observed = survey(truth[rows], drops[:, rows], comm, steps)
    return lambda speed: misfit(speed, drops[:, rows], gauged_rows[rows], observed, comm)


def serial_problem(cells=CELLS, steps=STEPS):
    """The whole misfit as a function of the whole speed, with no messages."""
    truth, drops, gauged_rows = pond(cells)
    observed = survey(truth, drops, None, steps)
    return lambda speed: misfit(speed, drops, gauged_rows, observed, None)


def recover(comm, cells=CELLS, steps=STEPS, iterations=ITERATIONS):
    """This rank's band of the speed after gradient descent, and the total misfit on the way."""
    own_misfit = distributed_problem(comm, cells, steps)

    @ferrule.jit
    def descend(speed, momentum, rate):
        value, gradient = ferrule.value_and_grad(own_misfit)(speed)
        steepest = mpi.allreduce(xp.max(abs(gradient)), MPI.MAX, comm=comm)
        momentum = 0.8 * momentum + gradient / steepest
        return speed - rate * momentum, momentum, mpi.allreduce(value, MPI.SUM, comm=comm)

    speed = np.ones((cells, cells))[own_rows(cells, comm)]
    momentum, history = np.zeros_like(speed), []
    for rate in np.linspace(LEARNING_RATE, 0, iterations, endpoint=False):
        speed, momentum, value = descend(speed, momentum, rate)
        history.append(float(value))
    return np.asarray(speed), history


def draw(truth, found, history, borders, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.3), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    for axes, speed, title in zip(maps, (truth, found), ("True speed", "Recovered"), strict=True):
        image = axes.imshow(speed, cmap="RdBu_r", vmin=0.88, vmax=1.12)
        axes.set(title=title, xticks=[], yticks=[])
    for border in borders:
        maps[1].axhline(border - 0.5, color="black", linestyle=":")
    if borders:
        maps[1].legend(["border between ranks"], loc="lower left")
    figure.colorbar(image, ax=maps)
    curve.semilogy(history)
    curve.set(title="Misfit, summed over the ranks", xlabel="step of gradient descent")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def main():
    comm = MPI.COMM_WORLD
    band, history = recover(comm)
    bands = comm.gather(band)
    if comm.rank == 0:
        truth, found = pond(CELLS)[0], np.concatenate(bands)
        borders = np.cumsum([len(band) for band in bands])[:-1].tolist()
        path = Path("out") / "wave_tomography.png"
        draw(truth, found, history, borders, path)
        error = np.linalg.norm(found - truth) / np.linalg.norm(1 - truth)
        print(f"Misfit fell from {history[0]:.3g} to {history[-1]:.3g} on {comm.size} rank(s).")
        print(f"The speed's error is {error:.1%} of the first guess's. See {path}.")


if __name__ == "__main__":
    main()
