"""Find the conductivity inside a plate from noisy temperatures, with DOLFINx and Ferrule.

    micromamba run --prefix .venv-fenics python examples/conductivity.py

The plate's edge is kept cold. Each of nine heaters is switched on in turn, and a grid of sensors
reads the steady temperature. The nine solves and their adjoints share one factorisation.
The readings are simulated on a finer mesh than the one that the recovery uses.
"""

from pathlib import Path

import numpy as np
import scipy.optimize
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import ferrule
from ferrule.science import fenics

CELLS, SENSOR_SPACING, NOISE, SMOOTHING, ITERATIONS = 32, 1 / 16, 0.01, 16.0, 30
HEATERS = [(x, y) for x in (0.2, 0.5, 0.8) for y in (0.2, 0.5, 0.8)]


def bump(points, centre, width):
    return np.exp(-np.sum((points - centre) ** 2, axis=1) / width**2)


def true_log_conductivity(points):
    return 1.2 * bump(points, (0.33, 0.65), 0.15) - 1.0 * bump(points, (0.68, 0.33), 0.13)


def sensor_points():
    ticks = np.arange(SENSOR_SPACING, 1, SENSOR_SPACING)
    return np.array([(x, y) for x in ticks for y in ticks])


def plate(cells):
    """The space of the fields, and the readings and the roughness as functions of log k."""
    domain = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    space = fem.functionspace(domain, ("Lagrange", 1))
    log_k, heat, temperature = (fem.Function(space) for _ in range(3))
    test = ufl.TestFunction(space)
    flux = ufl.exp(log_k) * ufl.grad(temperature)
    balance = (ufl.inner(flux, ufl.grad(test)) - heat * test) * ufl.dx
    edge = fem.locate_dofs_geometrical(space, lambda x: abs(x[:2] - 0.5).max(axis=0) > 0.4999)
    solve = fenics.solve(balance, temperature, [log_k, heat], [fem.dirichletbc(0.0, edge, space)])
    roughness = fenics.assemble(ufl.inner(ufl.grad(log_k), ufl.grad(log_k)) * ufl.dx, [log_k])

    points = space.tabulate_dof_coordinates()[:, :2]
    heaters = np.stack([bump(points, centre, 0.1) for centre in HEATERS])
    sensors = np.linalg.norm(points - sensor_points()[:, None], axis=2).argmin(axis=1)

    def readings(field):
        return ferrule.vmap(solve, in_axes=(None, 0))(field, heaters)[:, sensors]

    return space, readings, roughness


def measure(rng):
    """Noisy readings, and the standard deviation of their noise."""
    space, readings, _ = plate(2 * CELLS)
    exact = np.asarray(readings(true_log_conductivity(space.tabulate_dof_coordinates()[:, :2])))
    deviation = NOISE * exact.max()
    return exact + rng.normal(0, deviation, exact.shape), deviation


def recover(observed, deviation):
    """The space, the field that best explains `observed`, and the misfit on the way to it."""
    space, readings, roughness = plate(CELLS)
    history = []

    def objective(field):
        errors = (readings(field) - observed) / deviation
        return np.sum(errors**2) + SMOOTHING * roughness(field), np.sqrt(np.mean(errors**2))

    with_gradient = ferrule.jit(ferrule.value_and_grad(objective, has_aux=True))

    def evaluate(field):
        (value, misfit), gradient = with_gradient(field)
        history.append(float(misfit))
        return float(value), np.array(gradient)

    start = np.zeros(space.dofmap.index_map.size_local)
    options = {"maxiter": ITERATIONS}
    found = scipy.optimize.minimize(evaluate, start, jac=True, method="L-BFGS-B", options=options)
    return space, found.x, history


def draw(space, truth, found, history, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.3), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    x, y, _ = space.tabulate_dof_coordinates().T
    titles = "True conductivity, and the sensors", "Recovered"
    for axes, field, title in zip(maps, (truth, found), titles, strict=True):
        colours = {"shading": "gouraud", "cmap": "RdBu_r", "vmin": -1.2, "vmax": 1.2}
        image = axes.tripcolor(x, y, space.dofmap.list, field, **colours)
        axes.set(title=title, xticks=[], yticks=[], xlim=(0, 1), ylim=(0, 1), aspect="equal")
    maps[0].scatter(*sensor_points().T, s=2, color="black")
    figure.colorbar(image, ax=maps, label="log k")
    curve.plot(history)
    curve.axhline(1, color="black", linestyle=":", label="the noise alone")
    curve.set(title="Misfit, in deviations of the noise", xlabel="gradients taken by L-BFGS")
    curve.legend()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def main():
    space, found, history = recover(*measure(np.random.default_rng(0)))
    truth = true_log_conductivity(space.tabulate_dof_coordinates()[:, :2])
    path = Path("out") / "conductivity.png"
    draw(space, truth, found, history, path)
    error = np.linalg.norm(found - truth) / np.linalg.norm(truth)
    print(f"The misfit fell from {history[0]:.2f} to {history[-1]:.2f} times the noise.")
    print(f"The field's error is {error:.1%} of the first guess's. See {path}.")


if __name__ == "__main__":
    main()
