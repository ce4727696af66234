"""A Newton solver in Fortran, whose residual and Jacobian are written in Python.

    python examples/fortran_newton.py

Bratu's model of ignition, u'' + λ exp(u) = 0 with u = 0 at both ends, has two solutions below a
critical λ and none above. `fortran_newton.f90` follows them around that fold, by fixing the peak of
u and solving for λ. It runs with no Python, on a grid of its own choosing. This needs gfortran.
"""

import os
import shlex
import subprocess
from pathlib import Path

import numpy as np

import ferrule
import ferrule.numpy as xp


def residual(state, peak):
    """`state` is u at the inner points of the grid, and then λ. Numerov's rule is of order four."""
    u, rate = xp.pad(state[:-1], 1), state[-1]
    heat = rate * xp.exp(u)
    balance = xp.diff(u, 2) * (u.size - 1) ** 2 + (heat[:-2] + 10 * heat[1:-1] + heat[2:]) / 12
    return xp.append(balance, u[u.size // 2] - peak)


def jacobian(state, peak):
    """Transposed, since Fortran stores a matrix by columns."""
    return ferrule.jacfwd(residual)(state, peak).T


def solve_in_fortran(folder):
    """For each step along the branch: the peak, λ, and Newton's iterations."""
    functions = {
        f.__name__: ferrule.jit(f, shapes=("n", None)).lower(np.zeros(8), 0.0)
        for f in (residual, jacobian)
    }
    ferrule.export.library(folder, "bratu", functions)
    compiler = shlex.split(os.environ.get("FC", "gfortran"))
    sources = "bratu.f90", Path(__file__).absolute().with_suffix(".f90")
    subprocess.run(
        [*compiler, *sources, "libbratu.a", "-pthread", "-o", "newton"], cwd=folder, check=True
    )
    done = subprocess.run([folder / "newton"], stdout=subprocess.PIPE, text=True, check=True)
    return np.loadtxt(done.stdout.splitlines(), unpack=True)


def exact_rate(peak):
    return 8 * np.arccosh(np.exp(peak / 2)) ** 2 * np.exp(-peak)


def draw(peaks, rates, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, heights = figure.subplots(), np.linspace(0, peaks[-1], 300)
    axes.plot(exact_rate(heights), heights, color="grey", label="the closed form")
    axes.plot(rates, peaks, "o", markersize=4, label="Newton's method, in Fortran")
    axes.set(title="Bratu's problem", xlabel="λ", ylabel="the peak of u")
    axes.legend()
    figure.savefig(path, dpi=90)


def main():
    peaks, rates, iterations = solve_in_fortran(Path("out", "fortran_newton").absolute())
    print(f"{len(peaks)} solutions, in at most {iterations.max():.0f} iterations each")
    print(f"largest error in λ: {abs(rates - exact_rate(peaks)).max():.1e}")
    draw(peaks, rates, path := Path("out") / "fortran_newton.png")
    print(f"See {path}.")


if __name__ == "__main__":
    main()
