"""What the gradient of a linear finite-element solve costs, in solves. It needs DOLFINx.

    micromamba run --prefix .venv-fenics python benchmarks/fem.py

The problem is Poisson's with a conductivity field, which is new at every call, so that no solve
finds a factorisation left by another. DOLFINx's own `LinearProblem` is timed beside it, with
PETSc's LU and with MUMPS, and is charged for neither compiling forms nor analysing sparsity.
The ratios are to Ferrule's solve, and to the fastest of the three. The last is to Ferrule's solve
when one field is repeated, so that neither call factorises. Exits 1 if a result is wrong.
"""

import sys
import time

import numpy as np
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem
from mpi4py import MPI

import ferrule
from ferrule.science import fenics

ROUNDS, TARGET = 9, 1.5
MESHES = {
    "square, P1": (lambda: mesh.create_unit_square(MPI.COMM_SELF, 128, 128), 1),
    "square, P2": (lambda: mesh.create_unit_square(MPI.COMM_SELF, 96, 96), 2),
    "cube, P1": (lambda: mesh.create_unit_cube(MPI.COMM_SELF, 20, 20, 20), 1),
}


def contenders(domain, degree):
    """The number of unknowns, the size of the control, and functions of it that give a loss."""
    space = fem.functionspace(domain, ("Lagrange", degree))
    k = fem.Function(fem.functionspace(domain, ("DG", 0)))
    u, trial, v = fem.Function(space), ufl.TrialFunction(space), ufl.TestFunction(space)
    domain.topology.create_connectivity(domain.topology.dim - 1, domain.topology.dim)
    facets = mesh.exterior_facet_indices(domain.topology)
    dofs = fem.locate_dofs_topological(space, domain.topology.dim - 1, facets)
    bcs = [fem.dirichletbc(0.0, dofs, space)]
    a, load = k * ufl.inner(ufl.grad(trial), ufl.grad(v)) * ufl.dx, v * ufl.dx
    solve = fenics.solve(ufl.action(a, u) - load, u, [k], bcs)

    def loss(conductivity):
        return (solve(conductivity) ** 2).sum()

    def peer(package):
        options = {"ksp_type": "preonly", "pc_type": "lu", "pc_factor_mat_solver_type": package}
        problem = LinearProblem(
            a, load, bcs=bcs, petsc_options=options, petsc_options_prefix=package
        )

        def run(conductivity):
            k.x.array[:] = conductivity
            return (problem.solve().x.array ** 2).sum()

        return run

    functions = {
        "PETSc LU": peer("petsc"),
        "MUMPS": peer("mumps"),
        "solve": ferrule.jit(loss),
        "with gradient": ferrule.jit(ferrule.value_and_grad(loss)),
    }
    return u.x.array.size, k.x.array.size, functions


def check(functions, size, rng):
    k, change = rng.uniform(1, 2, size), 1e-4 * rng.uniform(size=size)
    peer, (value, gradient) = functions["MUMPS"], functions["with gradient"](k)
    values = [function(k) for function in list(functions.values())[:-1]]
    derivative = (peer(k + change) - peer(k - change)) / 2
    if not (
        np.allclose(values, value, 1e-9, 0) and np.isclose(gradient @ change, derivative, 1e-5, 0)
    ):
        sys.exit("a result is wrong")


def best_seconds(functions, size, rng, repeated=None):
    best = dict.fromkeys(functions, np.inf)
    for _ in range(ROUNDS):
        for name, function in functions.items():
            k = rng.uniform(1, 2, size) if repeated is None else repeated
            began = time.perf_counter()
            function(k)
            best[name] = min(best[name], time.perf_counter() - began)
    return best


def main():
    rng = np.random.default_rng(0)
    columns = ["unknowns", "PETSc LU", "MUMPS", "solve", "with gradient", "/ solve", "/ fastest"]
    columns.append("repeated")
    print(f"{'times in ms':12}" + "".join(f"{column:>14}" for column in columns))
    for name, (make_mesh, degree) in MESHES.items():
        unknowns, size, functions = contenders(make_mesh(), degree)
        check(functions, size, rng)
        *solves, both = best_seconds(functions, size, rng).values()
        times = "".join(f"{seconds * 1e3:14.1f}" for seconds in (*solves, both))
        ours = {key: functions[key] for key in ("solve", "with gradient")}
        again, both_again = best_seconds(ours, size, rng, rng.uniform(1, 2, size)).values()
        ratios = both / solves[-1], both / min(solves), both_again / again
        print(f"{name:12}{unknowns:14}{times}" + "".join(f"{ratio:14.2f}" for ratio in ratios))
    print(f"The target is at most {TARGET} solves.")


if __name__ == "__main__":
    main()
