"""Fit the rates of Robertson's stiff reaction to noisy data, and find how well they are known.

    python examples/stiff_kinetics.py

A turns slowly into B, which quickly becomes C, or A again. The rates span nine orders of magnitude.
The covariance from `curve_fit` is checked against fits to a thousand simulated experiments.
"""

from pathlib import Path

import numpy as np

import ferrule
import ferrule.numpy as xp
from ferrule.scipy.integrate import solve_ivp
from ferrule.scipy.optimize import curve_fit

TRUE_RATES, GUESS = np.array([0.04, 3e7, 1e4]), np.array([0.01, 1e8, 1e3])
TIMES, NOISE, EXPERIMENTS = np.logspace(-3, 4, 12), 0.06, 1000
UNITS = np.array([[1], [4e-5], [1]])  # in which each species is measured


def reactions(t, y, rates):
    slow, fast, back = rates[0] * y[0], rates[1] * y[1] ** 2, rates[2] * y[1] * y[2]
    return [back - slow, slow - fast - back, fast]


def readings(times, *logs):
    """Each species at each time, as one vector, from the logarithms of the rates."""
    options = {"args": (10 ** xp.stack(logs),), "rtol": 1e-5, "atol": 1e-10}
    solution = solve_ivp(reactions, (0, times[-1]), [1, 0, 0], "Radau", times, **options)
    return (solution.y / UNITS).ravel()


def fit(data):
    return curve_fit(readings, TIMES, data, np.log10(GUESS), sigma=NOISE, absolute_sigma=True)


def draw(data, logs, covariance, refits, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    course, cloud = figure.subplots(1, 2, width_ratios=(2, 1))
    times = np.logspace(-4, 5, 200)
    slopes, curves = ferrule.jacfwd(lambda p: (readings(times, *p),) * 2, has_aux=True)(logs)
    spreads = 2 * np.sqrt(np.einsum("ti,ij,tj->t", slopes, covariance, slopes))
    species = (np.asarray(x).reshape(3, -1) for x in (data, curves, spreads))
    for label, seen, curve, spread in zip(("A", "B, times 25,000", "C"), *species, strict=True):
        (line,) = course.semilogx(times, curve, label=label)
        course.fill_between(times, curve - spread, curve + spread, alpha=0.25)
        course.errorbar(TIMES, seen, NOISE, fmt="o", markersize=3, color=line.get_color())
    course.set(title="The data, and the fit within two deviations", xlabel="time")
    course.legend(loc="center left", bbox_to_anchor=(0.25, 0.45))

    turn = np.linspace(0, 2 * np.pi, 100)
    circle = np.sqrt(-2 * np.log(0.05)) * np.array([np.cos(turn), np.sin(turn)])
    ellipse = logs[1:, None] + np.linalg.cholesky(covariance[1:, 1:]) @ circle
    cloud.scatter(*refits[:, 1:].T, s=3, color="grey", label=f"{EXPERIMENTS:,} simulated fits")
    cloud.plot(*ellipse, color="black", label="95%, by the covariance")
    cloud.plot(*np.log10(TRUE_RATES[1:]), "r+", markersize=12, label="the truth")
    cloud.set(title="Two of the rates", xlabel="$\\log_{10} k_2$", ylabel="$\\log_{10} k_3$")
    cloud.legend(loc="lower right", fontsize="small")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def main():
    rng = np.random.default_rng(1)
    data = readings(TIMES, *np.log10(TRUE_RATES)) + rng.normal(0, NOISE, 3 * TIMES.size)
    logs, covariance = map(np.asarray, fit(data))
    experiments = readings(TIMES, *logs) + rng.normal(0, NOISE, (EXPERIMENTS, data.size))
    refits = np.asarray(ferrule.jit(ferrule.vmap(fit))(experiments)[0])
    rows = np.log10(TRUE_RATES), logs, np.sqrt(np.diag(covariance)), refits.std(axis=0)
    for n, (true, found, deviation, spread) in enumerate(zip(*rows, strict=True), 1):
        print(f"log k{n} is {true:.2f}: fitted {found:.2f} ± {deviation:.3f}; spread {spread:.3f}")
    path = Path("out") / "stiff_kinetics.png"
    draw(data, logs, covariance, refits, path)
    print(f"See {path}.")


if __name__ == "__main__":
    main()
