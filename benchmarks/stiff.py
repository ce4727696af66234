"""Robertson's stiff kinetics, beside Diffrax with Optimistix and beside SciPy, at equal accuracy.

    python benchmarks/stiff.py [gradient] [fits] [--count 1000]

Each system gets the loosest tolerance of a ladder at which its results are within `WANTED` of
those of SciPy at a far tighter one. Compilation is not timed. The process keeps to one core, and
counts its time on that core.
"""

import argparse
import functools
import itertools
import os
import time

import numpy as np
import scipy.integrate
import scipy.optimize

import ferrule
import ferrule.numpy as fnp
from ferrule.scipy.integrate import solve_ivp
from ferrule.scipy.optimize import least_squares

RATES, START = np.array([0.04, 3e7, 1e4]), np.array([1.0, 0, 0])
TIMES, UNITS, NOISE = np.logspace(-3, 4, 20), np.array([1, 3e-5, 1]), 0.01
LADDER, WANTED = 10 ** -np.arange(2, 10.1, 0.5), 1e-4
CHECKED_FITS, SCIPY_FITS = 4, 10


def kinetics(xp, y, logs):
    k = RATES * xp.exp(logs)
    a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return xp.array([c - a, a - b - c, b])


def scipy_model(logs, rtol):
    def field(t, y, k=RATES * np.exp(logs)):  # noqa: B008
        a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return c - a, a - b - c, b

    options = {"rtol": rtol, "atol": rtol * 1e-6}
    found = scipy.integrate.solve_ivp(field, (0, TIMES[-1]), START, "LSODA", TIMES, **options)
    return found.y.T / UNITS


def scipy_fits(data, rtol):
    def fit(one):
        # Differences must be taken over more than the noise of the solves, and so not from 0.
        residuals = lambda x: (scipy_model(x - 1, rtol) - one).ravel()  # noqa: E731
        options = {"diff_step": np.sqrt(rtol), "xtol": rtol, "ftol": rtol, "method": "lm"}
        return scipy.optimize.least_squares(residuals, np.ones(3), **options).x - 1

    return np.array(list(map(fit, data)))


def ferrule_model(logs, rtol):
    def field(t, y):
        return kinetics(fnp, y, logs)

    options = {"rtol": rtol, "atol": rtol * 1e-6}
    return solve_ivp(field, (0, TIMES[-1]), START, "Radau", TIMES, **options).y.T / UNITS


def ferrule_fit(data, rtol):
    def residuals(logs):
        return (ferrule_model(logs, rtol) - data).ravel()

    return least_squares(residuals, np.zeros(3), xtol=rtol, ftol=rtol).x


def diffrax_model(logs, rtol, forward=False):
    import diffrax
    import jax.numpy as jnp

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, logs: kinetics(jnp, y, logs)),
        diffrax.Kvaerno5(),
        *(0.0, TIMES[-1], None, jnp.asarray(START), logs),
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.PIDController(rtol, rtol * 1e-6),
        adjoint=diffrax.ForwardMode() if forward else diffrax.RecursiveCheckpointAdjoint(),
        throw=False,
    )
    return solution.ys / UNITS


def optimistix_fit(data, rtol):
    import jax.numpy as jnp
    import optimistix

    def residuals(logs, _):
        return diffrax_model(logs, rtol, forward=True) - data

    # It tests the last step, which is far longer than the error that is left after it.
    solver = optimistix.LevenbergMarquardt(30 * WANTED, 30 * WANTED)
    return optimistix.least_squares(
        residuals, solver, jnp.zeros(3), max_steps=50, throw=False
    ).value


def loosest(run, expected):
    """The first tolerance that is accurate enough, as is the next; and its error."""
    error = functools.cache(lambda rtol: np.abs(np.asarray(run(rtol)) - expected).max())
    pairs = itertools.pairwise(LADDER)
    rtol = next(a for a, b in pairs if error(a) <= WANTED and error(b) <= WANTED)
    return rtol, error(rtol)


def seconds(run):
    """The mean over half a second of calls, or the time of one that takes longer."""
    start, calls = time.process_time(), 0
    while (taken := time.process_time() - start) < 0.5:
        np.asarray(run())
        calls += 1
    return taken / calls


def show(job, rows):
    for name, rtol, error, taken in rows:
        figures = f"{rtol:.0e} | {error:.0e} | {taken * 1e3:,.2f} | {taken / rows[0][-1]:,.1f}"
        print(f"| {job} | {name} | {figures} |", flush=True)


def time_gradients(jax):
    data, logs = scipy_model(np.zeros(3), 1e-10), np.array([0.2, -0.3, 0.1])

    def loss(model, logs, rtol):
        return ((model(logs, rtol) - data) ** 2).sum()

    ends = [[loss(scipy_model, logs + s * h, 1e-12) for s in (1, -1)] for h in 1e-4 * np.eye(3)]
    expected, rows = np.array(ends) @ [1, -1] / 2e-4, []
    forward = functools.partial(diffrax_model, forward=True)
    gradients = {
        "Ferrule": ferrule.jit(ferrule.grad(functools.partial(loss, ferrule_model))),
        "Diffrax": jax.jit(jax.grad(functools.partial(loss, diffrax_model))),
        "Diffrax, in forward mode": jax.jit(jax.jacfwd(functools.partial(loss, forward))),
    }
    for name, gradient in gradients.items():
        run = functools.partial(gradient, logs)
        rtol, error = loosest(run, expected)
        rows.append((name, rtol, error, seconds(functools.partial(run, rtol))))
    show("One solve with its gradient", rows)


def time_fits(jax, count):
    rng = np.random.default_rng(0)
    truths = rng.uniform(-0.5, 0.5, (count, 3))
    data = np.asarray(ferrule.vmap(ferrule_model, (0, None))(truths, 1e-8))
    data = data + rng.normal(0, NOISE, data.shape)
    expected, rows = scipy_fits(data[:CHECKED_FITS], 1e-12), []
    peers = ("Ferrule", ferrule, ferrule_fit), ("Diffrax, Optimistix", jax, optimistix_fit)
    for name, system, fit in peers:
        fits = system.jit(system.vmap(fit, (0, None)))
        rtol, error = loosest(functools.partial(fits, data[:CHECKED_FITS]), expected)
        run = fits.lower(data, rtol).compile()
        rows.append((name, rtol, error, seconds(functools.partial(run, data, rtol))))
    rtol, error = loosest(functools.partial(scipy_fits, data[:CHECKED_FITS]), expected)
    taken = seconds(lambda: scipy_fits(data[:SCIPY_FITS], rtol)) * count / SCIPY_FITS
    show(f"{count:,} fits", [*rows, (f"SciPy, from {SCIPY_FITS} fits", rtol, error, taken)])


def main():
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import jax

    jax.config.update("jax_enable_x64", True)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["gradient", "fits"])
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()
    print("| Job | System | `rtol` | Error | ms | Times Ferrule's |\n|---|---|---|---|---|---|")
    if "gradient" in options.jobs:
        time_gradients(jax)
    if "fits" in options.jobs:
        time_fits(jax, options.count)


if __name__ == "__main__":
    main()
