"""Solutions agree with DOLFINx's own solver and with closed forms."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.petsc import NonlinearProblem
from frameworks.fenics_tests.problems import (
    CASES,
    assert_close,
    holding,
    nonlinear,
    poisson,
    shared,
    side,
    square,
    unknown,
)
from mpi4py import MPI
from ufl import dx, grad, inner

import ferrule
from ferrule.science import fenics

PETSC_OPTIONS = {
    "ksp_type": "preonly",
    "pc_type": "lu",
    "pc_factor_mat_solver_type": "mumps",
    "snes_rtol": 1e-13,
    "snes_stol": 1e-13,
    "snes_error_if_not_converged": True,
}


def rod(cells, degree=1):
    """The space of a unit interval, its unknown and test function, its points and its ends."""
    space, u, v = unknown(mesh.create_unit_interval(MPI.COMM_SELF, cells), ("Lagrange", degree))
    x = space.tabulate_dof_coordinates()[:, 0]
    return space, u, v, x, np.array([x.argmin(), x.argmax()], np.int32)


@pytest.mark.parametrize("make", CASES)
def test_agrees_with_dolfinx(make):
    (residual, u, controls, bcs, arrays), solve = shared(make)
    with holding([u, *controls], [0, *arrays]):
        NonlinearProblem(
            residual, u, bcs=bcs, petsc_options=PETSC_OPTIONS, petsc_options_prefix="peer"
        ).solve()
        expected = u.x.array.copy()
    assert_close(solve(*arrays), expected)


def test_a_closed_form_and_its_derivatives():
    space, u, v, x, ends = rod(5, degree=2)
    k, g = fem.Constant(space.mesh, 1.0), fem.Constant(space.mesh, 0.0)
    bcs = [fem.dirichletbc(0.0, ends[:1], space), fem.dirichletbc(g, ends[1:], space)]
    solve = fenics.solve((k * u.dx(0) * v.dx(0) - 2 * v) * dx, u, [k, g], bcs)
    assert_close(solve(3.0, 0.5), x * (1 - x) / 3 + 0.5 * x)
    assert_close(ferrule.jacrev(solve, (0, 1))(3.0, 0.5), (-x * (1 - x) / 9, x))
    third = ferrule.jacrev(ferrule.jacfwd(ferrule.jacrev(solve)))(3.0, 0.5)
    assert_close(third, -6 * x * (1 - x) / 3**4)


def test_newton_finds_the_root_nearest_its_start():
    space, u, v, x, _ = rod(2)
    c = fem.Constant(space.mesh, 0.0)
    u.x.array[:] = -1
    solve = fenics.solve((u**2 - c) * v * dx, u, [c])
    u.x.array[:] = 1  # too late to matter
    assert_close(solve(4.0), np.full(3, -2.0))
    assert_close(solve(4.0, guess=x + 1), np.full(3, 2.0))
    derivatives = ferrule.grad(lambda c, start: solve(c, guess=start)[0], (0, 1))(4.0, x + 1)
    assert_close(derivatives, (0.25, np.zeros(3)))
    both = ferrule.jit(ferrule.vmap(lambda start: solve(4.0, guess=start)))
    assert_close(both(np.outer([1, -1], x + 1)), np.outer([2.0, -2.0], np.ones(3)))


@pytest.mark.parametrize(
    ("function", "start", "target", "root"),
    [
        (ufl.atan, 5.0, 0.0, 0.0),  # whole steps diverge, and the solution is zero
        (ufl.ln, 20.0, 0.0, 1.0),  # a whole step leaves the domain
        (ufl.exp, 0.0, 300.0, np.log(300)),  # a whole step overshoots by far
        (lambda u: u + ufl.sign(u), 0.0, 3.0, 2.0),  # not linear, though its Jacobian is fixed
    ],
)
def test_newton_from_a_poor_start(function, start, target, root):
    space, u, v, *_ = rod(2)
    c = fem.Constant(space.mesh, 0.0)
    solve = fenics.solve((function(u) - c) * v * dx, u, [c])
    np.testing.assert_allclose(solve(target, guess=np.full(3, start)), root, atol=1e-11)


def test_contact_with_a_stiff_penalty():
    space, u, v, x, ends = rod(64)
    load = fem.Constant(space.mesh, 0.0)
    residual = (u.dx(0) * v.dx(0) + (1e9 * ufl.max_value(u - 1, 0) - load) * v) * dx
    solve = fenics.solve(residual, u, [load], [fem.dirichletbc(0.0, ends, space)])
    expected = 1 - np.maximum(4 * abs(x - 0.5) - 1, 0) ** 2
    assert_close(solve(32.0), expected, 2e-2)


@pytest.mark.parametrize(("stiffness", "load"), [(1e-30, 1), (1e30, 1), (1, 1e-40), (1e12, 1e12)])
def test_units_do_not_matter(stiffness, load):
    problem, solve = shared(poisson)
    k, f = problem.arrays
    assert_close(solve(stiffness * k, load * f), solve(k, f) * load / stiffness)


def test_a_small_field_converges_beside_a_large_one():
    element = basix.ufl.element("P", "triangle", 1)
    space, w, _ = unknown(square(1), basix.ufl.mixed_element([element] * 2))
    (large, small), (p, q) = ufl.split(w), ufl.TestFunctions(space)
    residual = ((large - 1e15) * p + (small**3 + small - 10) * q) * dx
    solve, expected = fenics.solve(residual, w, []), np.full(8, 1e15)
    expected[space.sub(1).dofmap.list] = 2
    for guess in (np.zeros(8), np.where(expected == 2, 0, expected)):
        np.testing.assert_allclose(solve(guess=guess), expected, rtol=1e-11)


def test_a_tiny_solution_converges_as_far_as_rounding_allows():
    space, u, v = unknown(square(6), ("Lagrange", 1, (2,)))
    pull, stretch = fem.Constant(space.mesh, [0.0, 0.0]), ufl.Identity(2) + grad(u)
    energy = (inner(stretch, stretch) / 2 - ufl.ln(ufl.det(stretch))) * dx
    bcs = [
        fem.dirichletbc(np.zeros(2), side(space, 0, 0), space),
        fem.dirichletbc(pull, side(space, 0, 1), space),
    ]
    solve = fenics.solve(ufl.derivative(energy, u, v), u, [pull], bcs)
    derivative = ferrule.jvp(solve, (np.zeros(2),), (np.ones(2),))[1]
    for size in (1e-9, 1e-12, 1e-15):
        np.testing.assert_allclose(solve([size, size]), size * derivative, rtol=0, atol=1e-15)


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_newton_is_as_accurate_in_any_units(size):
    space, u, v, *_ = rod(2)
    unit = fem.Constant(space.mesh, 0.0)
    solve = fenics.solve(((u / unit) ** 3 + u / unit - 10) * v * dx, u, [unit])
    assert_close(solve(size), np.full(3, 2 * size), 1e-11)


def test_tolerances_trade_accuracy_for_steps():
    problem, solve = shared(nonlinear)
    for loose in ({"rtol": 1e-2}, {"atol": 1e-2}):
        error = abs(problem.solver(**loose)(*problem.arrays) - solve(*problem.arrays)).max()
        assert 1e-9 < error < 3e-2


def test_an_ill_conditioned_problem_is_solved_as_well_as_rounding_allows():
    problem = poisson(16)
    space = problem.controls[0].function_space
    floating = space.tabulate_dof_coordinates()[:, 0] > 0.5  # a conductor behind an insulator
    solve, f = problem.solver(), np.ones_like(problem.arrays[1])
    u = solve(np.where(floating, 1e10, 1), f)
    assert u.max() == pytest.approx(0.375, rel=1e-3)


def test_every_entry_may_be_fixed():
    space, u, v, _, ends = rod(1)
    g = fem.Function(space)
    solve = fenics.solve(u * v * dx, u, [g], [fem.dirichletbc(g, np.sort(ends))])
    assert_close(solve([1, 2]), np.array([1.0, 2.0]))
    assert_close(ferrule.jacrev(solve)(np.ones(2)), np.eye(2))


def test_a_dirichlet_value_may_be_part_of_a_control():
    space, u, v = unknown(square(), ("Lagrange", 1, (2,)))
    g = fem.Function(space)
    dofs = side((space.sub(1), space.sub(0)), 0, 0)
    bc = fem.dirichletbc(g.sub(0), dofs, space.sub(1))
    solve = fenics.solve(inner(u, v) * dx, u, [g], [bc])
    data = np.arange(1.0, 33)
    np.testing.assert_array_equal(solve(data)[dofs[0]], data[dofs[1]])


def test_dirichlet_values_are_met_exactly():
    problem, solve = shared(nonlinear)
    nearly = solve(problem.arrays[0], 0.3) * (1 + 1e-15)
    fixed = problem.bcs[0].dof_indices()[0]
    assert (solve(problem.arrays[0], 0.3, guess=nearly)[fixed] == 0.3).all()


def test_discontinuous_elements_with_a_constant_on_the_facets():
    space, u, v = unknown(square(), ("DG", 1))
    penalty, n = fem.Constant(space.mesh, 0.0), ufl.FacetNormal(space.mesh)
    g = ufl.SpatialCoordinate(space.mesh)[0]
    residual = (
        inner(grad(u), grad(v)) * dx
        + (penalty * ufl.jump(u) * ufl.jump(v) - inner(ufl.avg(grad(u)), ufl.jump(v, n))) * ufl.dS
        + (penalty * (u - g) - inner(grad(u), n)) * v * ufl.ds
    )
    u, derivative = ferrule.jvp(fenics.solve(residual, u, [penalty]), (50.0,), (1.0,))
    assert_close(u, space.tabulate_dof_coordinates()[:, 0])
    assert abs(derivative).max() < 1e-13


def test_single_precision():
    single, (double, solve) = poisson(dtype=np.float32), shared(poisson)

    def run(solve):
        return ferrule.value_and_grad(lambda k: solve(k, double.arrays[1]).sum())(double.arrays[0])

    found = run(single.solver())
    assert found[0].dtype == np.float32
    assert_close(found, run(solve), 1e-4)


@pytest.mark.parametrize(
    "disguise",
    [
        np.ndarray.tolist,
        lambda x: x.astype(">f8"),
        lambda x: x.astype(np.float32),
        lambda x: x.astype(int),
        lambda x: np.repeat(x, 2)[::2],
        lambda x: np.broadcast_to(x, x.shape),
    ],
)
def test_arrays_as_people_pass_them(disguise):
    problem, solve = shared(poisson)
    arrays = [np.ceil(4 * x) for x in problem.arrays]
    np.testing.assert_array_equal(solve(*map(disguise, arrays)), solve(*arrays))
