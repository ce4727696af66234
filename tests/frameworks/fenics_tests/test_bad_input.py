"""Mistakes and failures are reported, at the user's line."""

import os
import subprocess
import sys

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from frameworks.fenics_tests.problems import poisson, shared, side, square, stokes, unknown
from mpi4py import MPI
from ufl import dx

import ferrule
from ferrule.science import fenics

WAYS = {
    "eager": lambda solve: solve,
    "jit": ferrule.jit,
    "jit of grad": lambda solve: ferrule.jit(ferrule.grad(lambda *xs: solve(*xs).sum())),
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def raises(error, words):
    return pytest.raises(error, match=rf"(?s)test_bad_input\.py:\d+: .*{words}")


@ways
@pytest.mark.parametrize("cells", [1, 3, 40])
@pytest.mark.parametrize("load", [0, 1])
def test_pure_neumann_is_singular_whatever_the_load(load, cells, way):
    problem = poisson(cells, fixed=False)
    with raises(np.linalg.LinAlgError, "singular"):
        way(problem.solver())(problem.arrays[0], load * problem.arrays[1])


def test_other_singular_matrices():
    problem, solve = shared(poisson)
    k, f = problem.arrays
    x = problem.controls[0].function_space.tabulate_dof_coordinates()[:, 0]
    for conductivity in (0 * k, np.where(abs(x - 0.5) < 1 / 6, 0, k)):  # the second cuts it in two
        with raises(np.linalg.LinAlgError, "singular"):
            solve(conductivity, f)
    for problem in (stokes(enclosed=True), poisson(fixed=False, dtype=np.float32)):
        with raises(np.linalg.LinAlgError, "singular"):
            problem.solver()(*problem.arrays)


def test_a_gradient_that_needs_no_solution_still_finds_the_matrix_singular():
    problem = poisson(fixed=False)
    solve, (k, f) = problem.solver(), problem.arrays
    with raises(np.linalg.LinAlgError, "singular"):
        ferrule.jit(ferrule.grad(lambda f: solve(k, f).sum()))(f)


def test_xla_reports_failures_too():
    problem, solve = shared(poisson)
    with raises(np.linalg.LinAlgError, "singular"):
        np.asarray(ferrule.jit(solve, backend="xla")(0 * problem.arrays[0], problem.arrays[1]))


@ways
def test_newton_fails(way):
    space, u, v = unknown(square(1))
    c = fem.Constant(space.mesh, 0.0)

    def run(start, value, **options):
        u.x.array[:] = start
        return way(fenics.solve((u**2 - ufl.sqrt(c) + 1) * v * dx, u, [c], **options))(value)

    with raises(RuntimeError, "did not converge"):
        run(0.7, 0.25)
    with raises(RuntimeError, "max_iterations=2"):
        run(50, 4.0, max_iterations=2)
    with raises(np.linalg.LinAlgError, "singular.*guess="):
        run(0, 4.0)
    with raises(ValueError, "residual or its Jacobian is NaN"):
        run(1, -1.0)
    with raises(ValueError, "start of Newton's method.*finite"):
        run(np.nan, 4.0)


def test_a_jump_over_the_root_is_not_taken_for_rounding():
    _, u, v = unknown(square(1))
    with raises(RuntimeError, "did not converge"):
        fenics.solve((u + ufl.sign(u) - 0.5) * v * dx, u, [])()


@ways
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_values_that_are_not_finite(bad, way):
    problem, solve = shared(poisson)
    k, f = problem.arrays
    with raises(ValueError, rf"control 0 \(the Function 'k'\) must be finite.* 4 is {bad}"):
        way(solve)(np.where(np.arange(k.size) == 4, bad, k), f)
    total = fenics.assemble(problem.controls[0] ** 2 * dx, problem.controls[:1])
    with raises(ValueError, "must be finite"):
        way(total)(bad * k)


@ways
@pytest.mark.parametrize(
    ("arrays", "error", "words"),
    [
        (lambda k, f: (k,), TypeError, "takes 2 array.*given 1"),
        (lambda k, f: (k, f, f), TypeError, "takes 2 array.*given 3"),
        (lambda k, f: (f, k), ValueError, r"control 0 .* shape \(18,\).*given \(16,\)"),
        (lambda k, f: (k, 1.0), ValueError, r"control 1 .* shape \(16,\).*given \(\)"),
        (lambda k, f: (k, f[None]), ValueError, "batch with vmap"),
        (lambda k, f: (k, 1j * f), TypeError, "is real, but was given complex128"),
    ],
)
def test_arrays_that_do_not_fit(arrays, error, words, way):
    problem, solve = shared(poisson)
    with raises(error, words):
        way(solve)(*arrays(*problem.arrays))


def test_a_function_in_place_of_its_array():
    problem, solve = shared(poisson)
    with raises(TypeError, r"Pass \.x\.array"):
        solve(*problem.controls)
    with raises(ValueError, "guess takes an array of shape"):
        solve(*problem.arrays, guess=0.0)


F, u, (k, f), bcs, _ = poisson()
V = u.function_space
v, trial = ufl.TestFunction(V), ufl.TrialFunction(V)
W, w, _ = unknown(V.mesh, ("Lagrange", 1, (2,)))
other, c = fem.Function(V.clone()), fem.Constant(V.mesh, 1.0)
elsewhere, z = unknown(square())[1], fem.Function(V, dtype=complex)
tags = [mesh.meshtags(V.mesh, 2, np.array([n], np.int32), 1) for n in range(2)]
wall = side(V, 0, 0)

MISTAKES = [
    (lambda: fenics.solve(F, u, [k, other], bcs), ValueError, "control 1 .* is not used"),
    (lambda: fenics.assemble(k * dx, [k, c]), ValueError, "control 1 .* is not used"),
    (lambda: fenics.solve(F, u, [k, k], bcs), ValueError, "repeats an earlier control"),
    (lambda: fenics.solve(F, u, [u], bcs), ValueError, "cannot be a control"),
    (lambda: fenics.solve(F, u, k, bcs), TypeError, "controls must be a list"),
    (lambda: fenics.solve(F, u, [2 * k], bcs), TypeError, "Function or Constant"),
    (lambda: fenics.solve(F, u, [k], bcs[0]), TypeError, "bcs must be a list"),
    (lambda: fenics.solve(F, trial, [k], bcs), TypeError, "u must be a DOLFINx Function"),
    (lambda: fenics.solve(F, other, [k]), ValueError, "does not change with u"),
    (lambda: fenics.solve(w[0] * v * dx, w, []), ValueError, "not in the space of u"),
    (lambda: fenics.solve(u * u * dx, u, []), ValueError, "has rank 0, but must have 1"),
    (lambda: fenics.solve(trial * v * dx - v * dx, u, []), ValueError, "has rank 2"),
    (lambda: fenics.assemble(trial * v * dx, []), ValueError, "has rank 2"),
    (lambda: fenics.assemble(trial * dx, []), ValueError, "TrialFunction"),
    (lambda: fenics.solve(trial * v * dx == v * dx, u, []), TypeError, "a == L as ufl.action"),
    (lambda: fenics.assemble(k, [k]), TypeError, "must be a UFL form"),
    (lambda: fenics.assemble(0 * k * dx(V.mesh), []), ValueError, "identically zero"),
    (lambda: fenics.assemble((v + k) * dx, [k]), ValueError, "not linear in its test function"),
    (lambda: fenics.assemble(v * dx + k * dx, [k]), ValueError, "not linear in its test function"),
    (lambda: fenics.assemble(w.sub(0) * dx, [w]), ValueError, r"ufl\.split"),
    (lambda: fenics.assemble(w[0] * dx, [w.sub(0)]), ValueError, "view of part of a Function"),
    (lambda: fenics.assemble(elsewhere * dx(V.mesh), []), ValueError, "2 meshes"),
    (lambda: fenics.assemble(z * dx, [z]), TypeError, "complex128, but the mesh is float64"),
    (lambda: fenics.assemble(ufl.Coefficient(V) * dx, []), TypeError, "no values"),
    (lambda: fenics.solve(F, u, [k], [fem.dirichletbc(other, wall)]), ValueError, "not on the"),
    (lambda: fenics.solve(F, u, [], [fem.dirichletbc(np.nan, wall, V)]), ValueError, "finite"),
    (lambda: fenics.solve(F, u, [k], rtol=np.nan), ValueError, "rtol must be"),
    (lambda: fenics.solve(F, u, [k], max_iterations=2.5), ValueError, "must be an integer"),
    (
        lambda: fenics.assemble(sum(k * dx(1, subdomain_data=t) for t in tags), [k]),
        ValueError,
        "different subdomain_data",
    ),
]


@pytest.mark.parametrize(("mistake", "error", "words"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistakes_in_the_problem(mistake, error, words):
    with raises(error, words):
        mistake()


def test_a_mesh_that_has_moved():
    problem = poisson()
    solve = problem.solver()
    solve(*problem.arrays)
    problem.u.function_space.mesh.geometry.x[:] *= 2
    with raises(RuntimeError, "mesh has moved"):
        solve(*problem.arrays)


@pytest.mark.parametrize("run", [lambda f: f, ferrule.jit], ids=["eager", "jit"])
def test_a_coefficient_that_has_changed(run):
    domain = mesh.create_unit_interval(MPI.COMM_SELF, 4)
    space = fem.functionspace(domain, ("Lagrange", 1))
    u, load, v = fem.Function(space), fem.Function(space), ufl.TestFunction(space)
    k, time, wall = (fem.Constant(domain, 1.0) for _ in range(3))
    bc = fem.dirichletbc(wall, np.array([0], np.int32), space)
    solve = run(fenics.solve((k * u - time - load) * v * dx, u, [k], [bc]))
    total = run(fenics.assemble(k * (time + load) * dx, [k]))
    for values, functions in [
        (time.value, (solve, total)),
        (load.x.array, (solve, total)),
        (wall.value, (solve,)),
    ]:
        assert np.allclose(solve(1.0), 1) and np.isclose(total(1.0), 1)
        values += 1
        for function in functions:
            with raises(RuntimeError, "has changed since"):
                function(1.0)
        values -= 1


JOB = """
import ufl
from dolfinx import mesh
from mpi4py import MPI
from ferrule.science import fenics

for comm in (MPI.COMM_WORLD, MPI.COMM_SELF):
    area = 1 * ufl.dx(mesh.create_unit_square(comm, 3, 3))
    try:
        outcome = round(float(fenics.assemble(area, [])()), 9)
    except NotImplementedError as error:
        outcome = error
    print(f"{outcome}\\n", end="", flush=True)
"""


def test_a_mesh_on_several_ranks_is_refused_and_one_on_each_is_not():
    # Without the variables of this process's own MPI, and with Open MPI's leave to run in CI.
    environment = {k: x for k, x in os.environ.items() if not k.startswith(("PMI", "OMPI_"))}
    environment |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    environment["PRTE_MCA_rmaps_default_mapping_policy"] = ":oversubscribe"
    command = ["mpiexec", "-n", "2", sys.executable, "-c", JOB]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("spread over 2 MPI ranks") == 2
    assert done.stdout.splitlines().count("1.0") == 2
