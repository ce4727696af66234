"""How eigenvectors and singular vectors move, to any order, as bases of their clusters' subspaces.

Equal values form a cluster. Its vectors `v` span a subspace that moves smoothly, and they follow it
without turning inside it. Then `a @ v = v @ b`, where `b` is diagonal at this point and block
diagonal nearby, and the tangent of `v` is `resolvent(da @ v)`. No rule here mixes two clusters, so
a simple vector keeps its derivatives whatever the others do. `ties` handles the other vectors.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.primitive import Operands, Tangents
from ferrule.primitives.linalg import stacks
from ferrule.primitives.linalg.stacks import as_column, as_row, transposed


class Problem(NamedTuple):
    """What differs between the decompositions."""

    solve: Callable[[Frame, Array], Array]
    # `times(a, x)` applies the operator whose eigenvectors they are; `flip(a)` transposes it.
    times: Callable[[Array, Array], Array]
    flip: Callable[[Array], Array]
    # `inside(frame, x)` is the part of `x` that the resolvent neither reads nor gives.
    inside: Callable[[Frame, Array], Array]

    def __repr__(self) -> str:
        return self.solve.__name__


class Frame(NamedTuple):
    """Values `w`, which pairs are in the `same` cluster, and vectors `v` with `dual.T @ v = 1`.

    In a matrix that is not `complete`, the vectors are no basis to compute with.
    """

    a: Array
    w: Array
    same: Array
    complete: Array
    v: Array
    dual: Array

    def flipped(self, problem: Problem) -> Frame:
        return self._replace(a=problem.flip(self.a), v=self.dual, dual=self.v)

    def blocks(self, x: Array) -> Array:
        return prims.select(self.same, transposed(self.dual) @ x, 0)

    def reciprocal_gaps(self) -> Array:
        """`1 / (w[j] - w[i])`, and 0 within a cluster."""
        return prims.select(self.same, 0, 1 / (as_row(self.w) - as_column(self.w)))


def inside_clusters(frame: Frame, x: Array) -> Array:
    return frame.v @ frame.blocks(x)


def by_expansion(frame: Frame, c: Array) -> Array:
    return frame.v @ ((transposed(frame.dual) @ c) * frame.reciprocal_gaps())


def eigenproblem(solve: Callable[[Frame, Array], Array]) -> Problem:
    return Problem(solve, lambda a, x: a @ x, transposed, inside_clusters)


resolvent_p = stacks.stack_primitive("resolvent", stacks.type_of_last)


def resolvent(problem: Problem, frame: Frame, c: Array) -> Array:
    """The `x` for which `x @ b - a @ x = c`, both without what is inside each column's cluster."""
    return resolvent_p(*frame, c, problem=problem)


@resolvent_p.def_lowering
def _resolvent(*operands: Array, problem: Problem) -> Array:
    return problem.solve(Frame(*operands[:-1]), operands[-1])


stacks.def_last_transpose(
    resolvent_p, lambda g, *frame, problem: resolvent(problem, Frame(*frame).flipped(problem), g)
)


@stacks.symbolic_jvp(resolvent_p)
def _resolvent_jvp(primals: Operands, tangents: Tangents, *, problem: Problem) -> tuple[Array, Any]:
    frame, c = Frame(*primals[:-1]), primals[-1]
    da, *_, dv, d_dual, dc = tangents
    x = resolvent(problem, frame, c)
    terms = [] if dc is None else [dc]
    if da is not None:
        terms.append(problem.times(da, x) - x @ frame.blocks(problem.times(da, frame.v)))
    if dv is not None:
        terms.append(-problem.inside(frame._replace(v=dv), c))
    dx = resolvent(problem, frame, reduce(prims.add_any, terms))
    return x, dx if d_dual is None else dx - problem.inside(frame._replace(dual=d_dual), x)
