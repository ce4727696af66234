"""Three primitives, whose derivative rules are written in one another, so that any order works.

    fem_assemble      an integral; its derivatives and their transposes are integrals too
    fem_solve         u, where F(u, m) = 0; its tangent solves (dF/du) du = -(dF/dm) dm
    fem_linear_solve  a solve with dF/du or its transpose, each the transpose of the other

Each has an `impl`, a shape rule and a JVP. Ferrule derives reverse mode from the transposes, calls
the `impl` from compiled code, and batches by a loop. Examples reuse factors through the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import ferrule.numpy as xp
from ferrule import Array, Linear, Primitive, ShapedArray
from ferrule.errors import located
from ferrule.extend import Operands, Tangents
from ferrule.science.fenics.integrals import Integral
from ferrule.science.fenics.problem import Problem
from ferrule.science.fenics.slots import Slot

Values: TypeAlias = Mapping[Any, Any]  # an array for each slot


def evaluate(integral: Integral, values: Values) -> Array:
    return assemble_p(*(values[slot] for slot in integral.inputs), integral=integral)


def _tangent(integral: Integral, values: Values, tangents: Values) -> Array | None:
    """That of `integral`, given those of its inputs; None if it is zero."""
    terms = [
        evaluate(derivative.forward, {**values, derivative.direction: tangents[slot]})
        for slot in integral.inputs
        if tangents.get(slot) is not None and (derivative := integral.derivative(slot))
    ]
    return functools.reduce(xp.add, terms) if terms else None


def _by_slot(slots: Sequence[Slot], arrays: Sequence[object]) -> dict[Any, Any]:
    return dict(zip(slots, arrays, strict=True))


# --- fem_assemble(*inputs of the integral)

assemble_p = Primitive("fem_assemble")
assemble_p.def_impl(lambda *arrays, integral: integral.assemble(arrays))
assemble_p.def_abstract_eval(lambda *_, integral: ShapedArray(integral.shape, integral.mesh.dtype))


@assemble_p.def_jvp(symbolic_zeros=True)
def _assemble_jvp(
    primals: Operands, tangents: Tangents, *, integral: Integral
) -> tuple[Array, Array | None]:
    values, by_input = _by_slot(integral.inputs, primals), _by_slot(integral.inputs, tangents)
    return evaluate(integral, values), _tangent(integral, values, by_input)


@assemble_p.def_transpose
def _assemble_transpose(
    cotangent: Array, *operands: Array | Linear, integral: Integral
) -> Tangents:
    values = _by_slot(integral.inputs, operands) | {integral.output: cotangent}

    def cotangent_of(slot: Slot) -> Array | None:
        if not isinstance(values[slot], Linear) or not (derivative := integral.derivative(slot)):
            return None
        if any(isinstance(values[other], Linear) for other in derivative.transposed.inputs):
            raise TypeError(located("this form is not linear in its controls. Use vjp instead."))
        result = evaluate(derivative.transposed, values)
        return cotangent * result if integral.output is None else result

    return tuple(map(cotangent_of, integral.inputs))


# --- fem_solve(guess, *controls)

solve_p = Primitive("fem_solve")
solve_p.def_impl(lambda guess, *controls, problem: problem.solve(guess, controls))
solve_p.def_abstract_eval(lambda guess, *controls, problem: guess)


@solve_p.def_jvp(symbolic_zeros=True)
def _solve_jvp(
    primals: Operands, tangents: Tangents, *, problem: Problem
) -> tuple[Array, Array | None]:
    u = solve_p(*primals, problem=problem)
    values = _by_slot([problem.unknown, *problem.controls], [u, *primals[1:]])
    inside = _tangent(problem.residual, values, _by_slot(problem.controls, tangents[1:]))
    edge = problem.boundary.tangent(tangents[1:])
    if inside is None and edge is None:
        return u, None
    b = xp.zeros_like(u) if inside is None else -_in_free_rows(inside, problem)
    if edge is not None:
        b = b.at[problem.boundary.fixed].add(edge)
    arrays = [values[slot] for slot in problem.matrix.inputs]
    return u, linear_solve_p(b, *arrays, problem=problem, transposed=False)


def _in_free_rows(x: Array, problem: Problem) -> Array:
    return xp.where(problem.boundary.is_free, x, 0)


# --- fem_linear_solve(b, *inputs of the matrix). The matrix has the identity in its fixed rows.

linear_solve_p = Primitive("fem_linear_solve")
linear_solve_p.def_abstract_eval(lambda b, *arrays, problem, transposed: b)


@linear_solve_p.def_impl
def _linear_solve(
    b: np.ndarray, *arrays: np.ndarray, problem: Problem, transposed: bool
) -> np.ndarray:
    return problem.solve_linear(b, arrays, transposed)


@linear_solve_p.def_jvp(symbolic_zeros=True)
def _linear_solve_jvp(
    primals: Operands, tangents: Tangents, *, problem: Problem, transposed: bool
) -> tuple[Array, Array | None]:
    """A x = b gives A dx = db - dA x."""
    slots, jacobian = problem.matrix.inputs, problem.jacobian
    values, by_input = _by_slot(slots, primals[1:]), _by_slot(slots, tangents[1:])
    x = linear_solve_p(*primals, problem=problem, transposed=transposed)
    if transposed:
        values[problem.residual.output] = _in_free_rows(x, problem)
        shift = _tangent(jacobian.transposed, values, by_input)
    else:
        shift = _tangent(jacobian.forward, values | {jacobian.direction: x}, by_input)
        shift = None if shift is None else _in_free_rows(shift, problem)
    b = tangents[0]
    if shift is not None:
        b = -shift if b is None else b - shift
    if b is None:
        return x, None
    return x, linear_solve_p(b, *primals[1:], problem=problem, transposed=transposed)


@linear_solve_p.def_transpose(linear=(0,))
def _linear_solve_transpose(
    cotangent: Array, b: Linear, *arrays: Array, problem: Problem, transposed: bool
) -> Tangents:
    adjoint = linear_solve_p(cotangent, *arrays, problem=problem, transposed=not transposed)
    return (adjoint, *[None] * len(arrays))
