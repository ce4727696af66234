"""Assembled scalars and vectors equal DOLFINx's, and their derivatives are those of the numbers."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from frameworks.fenics_tests.problems import (
    assert_close,
    holding,
    poisson,
    random_like,
    shared,
    square,
    unknown,
    values,
)
from ufl import dx

import ferrule
from ferrule.science import fenics


def scalar():
    space, k, _ = unknown(square())
    c = fem.Constant(space.mesh, [0.0, 0.0])
    return ufl.exp(ufl.dot(c, ufl.grad(k)) / 4) * dx + k * ufl.ds, [k, c]


def vector():
    space, k, _ = unknown(square())
    v = ufl.TestFunction(fem.functionspace(space.mesh, ("DG", 0, (2,))))
    return ufl.sin(5 * k) * ufl.dot(ufl.grad(k), v) * dx, [k]


def loads():
    """Its derivatives are fixed matrices, between spaces with like blocks and with unlike ones."""
    space, _, v = unknown(square())
    f = fem.Function(fem.functionspace(space.mesh, ("DG", 0)))
    b = fem.Function(fem.functionspace(space.mesh, ("Lagrange", 1, (2,))))
    return f * v * ufl.ds + ufl.dot(b, ufl.grad(v)) * dx, [f, b]


def marked_parts_of_a_bent_mesh():
    domain = square(2, cell_type=mesh.CellType.quadrilateral)
    domain.geometry.x[:, 0] *= 1 + domain.geometry.x[:, 1]
    _, k, _ = unknown(domain)
    tags = mesh.meshtags(domain, 2, np.arange(4, dtype=np.int32), np.array([1, 2, 2, 3], np.int32))
    part = ufl.Measure("dx", domain, subdomain_data=tags)
    wave = ufl.cos(7 * k)
    return wave * part((1, 2)) + k**5 * part(2) + wave * part + wave * part(3, degree=1), [k]


def quadrature_element():
    space, k, _ = unknown(square(2))
    element = basix.ufl.quadrature_element("triangle", degree=1)
    q = fem.Function(fem.functionspace(space.mesh, element))
    return (q**2 + k**4) * dx, [k, q]


def variable_and_diff():
    _, k, v = unknown(square(2))
    strain = ufl.variable(k)
    return ufl.diff(ufl.ln(1 + strain**2), strain) * v * dx, [k]


@pytest.mark.parametrize(
    ("make", "order"),
    [
        (scalar, 2),
        (vector, 2),
        (loads, 1),
        (marked_parts_of_a_bent_mesh, 1),
        (quadrature_element, 1),
        (variable_and_diff, 1),
    ],
)
def test_values_and_derivatives(make, order):
    form, controls = make()
    total, arrays = fenics.assemble(form, controls), random_like(list(map(values, controls)), 0)
    with holding(controls, arrays):
        compiled = fem.form(form)
        expected = (
            fem.assemble_vector(compiled).array if compiled.rank else fem.assemble_scalar(compiled)
        )
    assert_close(total(*arrays), expected, 1e-13)
    assert_close(ferrule.jit(total)(*arrays), expected, 1e-13)
    ferrule.testing.check_grads(total, arrays, order=order)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_batch_of_gradients(backend):
    total = fenics.assemble(*scalar())
    ks, c = random_like([np.ones((16, 3)), np.ones(2)], 1)
    gradient = ferrule.grad(total, 1)
    found = ferrule.jit(ferrule.vmap(gradient, (1, None)), backend=backend)(ks, c)
    assert_close(found, np.stack([gradient(k, c) for k in ks.T]))


def test_a_linear_form_has_a_transpose_and_no_curvature():
    space, f, v = unknown(square())
    mass = fem.assemble_matrix(fem.form(ufl.TrialFunction(space) * v * dx)).to_dense()
    load, x = fenics.assemble(f * v * dx, [f]), np.arange(16.0)
    assert_close(ferrule.linear_transpose(load, x)(x)[0], mass @ x)
    assert not ferrule.hessian(load)(x).any()
    with pytest.raises(TypeError, match="not linear"):
        ferrule.linear_transpose(fenics.assemble(*vector()), x)(np.ones(36))


def test_a_form_of_the_solution():
    problem, solve = shared(poisson)
    k, u = problem.controls[0], problem.u
    energy = fenics.assemble(k * ufl.inner(ufl.grad(u), ufl.grad(u)) * dx, [k, u])
    k, f = problem.arrays
    # The energy is homogeneous in k, of degree -1.
    value, derivative = ferrule.value_and_grad(lambda k: energy(k, solve(k, f)))(k)
    assert_close(derivative @ k, -value)


def test_no_controls():
    assert_close(fenics.assemble(1 * dx(square()), [])(), 1.0)
