"""Small problems that the tests share. Compiling a form is slow, so most tests reuse these."""

import contextlib
from functools import cache
from typing import Any, NamedTuple

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import dot, dx, grad, inner

from ferrule.science import fenics


class Case(NamedTuple):
    """A problem as the user wrote it, and values for its controls."""

    residual: Any
    u: Any
    controls: list
    bcs: list
    arrays: tuple

    def solver(self, **options):
        return fenics.solve(self.residual, self.u, self.controls, self.bcs, **options)


def values(coefficient):
    return coefficient.x.array if isinstance(coefficient, fem.Function) else coefficient.value


def random_like(arrays, seed, low=0.5, high=1.5):
    rng = np.random.default_rng(seed)
    return tuple(rng.uniform(low, high, np.shape(x)) for x in arrays)


def case(residual, u, controls, bcs):
    return Case(residual, u, controls, bcs, random_like(list(map(values, controls)), 0))


@contextlib.contextmanager
def holding(coefficients, arrays):
    """The user's own coefficients set to `arrays` for a while, for DOLFINx to read."""
    saved = [values(x).copy() for x in coefficients]
    for x, array in zip(coefficients, arrays, strict=True):
        values(x)[...] = array
    try:
        yield
    finally:
        for x, array in zip(coefficients, saved, strict=True):
            values(x)[...] = array


def square(cells=3, **options):
    return mesh.create_unit_square(MPI.COMM_SELF, cells, cells, **options)


def unknown(domain, element=("Lagrange", 1)):
    space = fem.functionspace(domain, element)
    return space, fem.Function(space, dtype=domain.geometry.x.dtype), ufl.TestFunction(space)


def side(space, axis, position):
    """The dofs on one side of the square. `space` may be a subspace and its collapsed copy."""
    domain = (space[0] if isinstance(space, tuple) else space).mesh
    facets = mesh.locate_entities_boundary(domain, 1, lambda x: np.isclose(x[axis], position))
    return fem.locate_dofs_topological(space, 1, facets)


def poisson(cells=3, fixed=True, **options):
    """-div(k grad u) = f, with u = 0 on the left."""
    space, u, v = unknown(square(cells, **options))
    k = fem.Function(fem.functionspace(space.mesh, ("DG", 0)), name="k", dtype=u.dtype)
    f = fem.Function(space, dtype=u.dtype)
    bcs = [fem.dirichletbc(np.zeros((), u.dtype), side(space, 0, 0), space)] * fixed
    return case((k * inner(grad(u), grad(v)) - f * v) * dx, u, [k, f], bcs)


def transport():
    """Not symmetric. Three conditions overlap, and the value of one is the source as well."""
    space, u, v = unknown(square())
    k = fem.Function(fem.functionspace(space.mesh, ("DG", 0)))
    wind, g, top = (
        fem.Constant(space.mesh, [0.0, 0.0]),
        fem.Function(space),
        fem.Constant(space.mesh, 0.0),
    )
    bcs = [
        fem.dirichletbc(top, side(space, 1, 1), space),
        fem.dirichletbc(g, side(space, 0, 0)),
        fem.dirichletbc(0.25, side(space, 1, 0), space),
    ]
    residual = (k * inner(grad(u), grad(v)) + 4 * dot(wind, grad(u)) * v - g * g * v) * dx
    return case(residual, u, [k, wind, g, top], bcs)


def nonlinear():
    """No quadrature is exact for it. A Constant is both a Dirichlet value and a coefficient."""
    space, u, v = unknown(square())
    k, c = fem.Function(space), fem.Constant(space.mesh, 0.0)
    flux = ufl.exp(ufl.sin(3 * k)) * (1 + u**2) * grad(u)
    residual = (inner(flux, grad(v)) + u * u.dx(0) * v - 5 * c**2 * v) * dx
    return case(residual, u, [k, c], [fem.dirichletbc(c, side(space, 0, 0), space)])


def elasticity():
    """A vector unknown, a matrix Constant, and conditions on the whole and on one component."""
    space, u, v = unknown(square(2), ("Lagrange", 1, (2,)))
    stiffness, force = fem.Constant(space.mesh, np.eye(2)), fem.Function(space)
    shift, lift = fem.Constant(space.mesh, [0.0, 0.0]), fem.Constant(space.mesh, 0.0)
    bcs = [
        fem.dirichletbc(shift, side(space, 0, 0), space),
        fem.dirichletbc(lift, side(space.sub(1), 1, 1), space.sub(1)),
    ]
    stress = ufl.sym(grad(u)) * (stiffness + 3 * ufl.Identity(2))
    residual = (inner(stress, grad(v)) - dot(force, v)) * dx
    return case(residual, u, [stiffness, force, shift, lift], bcs)


def stokes(enclosed=False):
    """A saddle point, with a mixed control, and a Dirichlet value in a collapsed subspace."""
    parts = [
        basix.ufl.element("P", "triangle", 2, shape=(2,)),
        basix.ufl.element("P", "triangle", 1),
    ]
    space, w, _ = unknown(square(2), basix.ufl.mixed_element(parts))
    (u, p), (v, q) = ufl.split(w), ufl.TestFunctions(space)
    velocities = space.sub(0).collapse()[0]
    inflow, sources = fem.Function(velocities), fem.Function(space)
    force, viscosity = ufl.split(sources)
    walls = [(0, 0), (1, 0), (1, 1), (0, 1)][: 3 + enclosed]
    bcs = [
        fem.dirichletbc(inflow, side((space.sub(0), velocities), *wall), space.sub(0))
        for wall in walls
    ]
    residual = viscosity * inner(grad(u), grad(v)) - p * ufl.div(v) - q * ufl.div(u) - dot(force, v)
    return case(residual * dx, w, [sources, inflow], bcs)


CASES = [transport, nonlinear, elasticity, stokes]


@cache
def shared(make):
    """A case and its solver, for tests that do not care what it has already factorised."""
    problem = make()
    return problem, problem.solver()


def loss_of(solve):
    def loss(*arrays):
        u = solve(*arrays)
        return np.sum(u**3 * np.linspace(1, 2, u.size))

    return loss


def assert_close(found, expected, tolerance=1e-10):
    """Trees of arrays agree, each relative to its largest entry."""
    if isinstance(expected, (tuple, list)):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair, tolerance)
    else:
        assert np.shape(found) == np.shape(expected)
        margin = tolerance * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(found, expected, rtol=0, atol=margin, equal_nan=False)
