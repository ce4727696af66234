"""The linear maps that are derivatives of functions of matrices.

Neither divides by a difference of eigenvalues, so both are right where eigenvalues repeat.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

from ferrule import ops
from ferrule.core.array import Array
from ferrule.core.primitive import Builtin, Operands, Tangents
from ferrule.core.types import Linear
from ferrule.ops.linalg import stacks
from ferrule.ops.linalg.eigen import eigh
from ferrule.ops.linalg.stacks import above, adjoint, beside, columns, rows, symbolic_jvp


def _map_primitive(name: str) -> Builtin:
    """`primitive(a, e)`, linear in `e`. Its transpose is the same map for `a.T`."""
    primitive = stacks.stack_primitive(name, stacks.type_of_last)

    @primitive.def_transpose(linear=(1,))
    def transpose(cotangent: Array, a: Array | Linear, e: Any, **params: Any) -> list[Array | None]:
        if isinstance(a, Linear):
            raise ops.not_linear(name)
        return [None, primitive(stacks.transposed(a), cotangent, **params)]

    return primitive


# --- frechet(a, e): for any analytic f, f([[a, e], [0, a]]) has the derivative at its top right

frechet_p = _map_primitive("frechet")


def frechet(function: Callable[[Array], Array], a: Array, e: Array) -> Array:
    """The derivative at `a`, in the direction `e`, of a function such as the matrix exponential."""
    return frechet_p(a, e, function=function)


def _doubled(diagonal: Array, corner: Array) -> Array:
    return above(beside(diagonal, corner), beside(ops.zeros_like(corner), diagonal))


def _corner(doubled: Array, like: Array) -> Array:
    n = like.shape[-1]
    return columns(rows(doubled, 0, n), n, n)


def _largest_entry(x: Array) -> Array:
    largest = ops.reduce_max(ops.absolute(x), [x.ndim - 2, x.ndim - 1])
    return stacks.per_matrix(ops.select(ops.gt(largest, 0), largest, 1), x.shape)


@frechet_p.def_lowering
def _frechet(a: Array, e: Array, *, function: Callable[[Array], Array]) -> Array:
    # A direction much larger or smaller than the matrix would lose digits of one or the other.
    ours, theirs = _largest_entry(a), _largest_entry(e)
    return _corner(function(_doubled(a, e / theirs * ours)), a) / ours * theirs


@symbolic_jvp(frechet_p)
def _frechet_jvp(
    primals: Operands, tangents: Tangents, *, function: Callable[[Array], Array]
) -> tuple[Array, Array]:
    (a, e), (da, de) = primals, tangents
    shares = [] if de is None else [frechet(function, a, de)]
    if da is not None:
        direction = _doubled(da, ops.zeros_like(da))
        shares.append(_corner(frechet(function, _doubled(a, e), direction), a))
    return frechet(function, a, e), reduce(ops.add_any, shares)


# --- lyapunov(p, c): the x for which p @ x + x @ p = c, where p is Hermitian

lyapunov = _map_primitive("lyapunov")


@lyapunov.def_lowering
def _lyapunov(p: Array, c: Array) -> Array:
    w, v = eigh(p)
    return v @ (adjoint(v) @ c @ v / (stacks.as_row(w) + stacks.as_column(w))) @ adjoint(v)


@symbolic_jvp(lyapunov)
def _lyapunov_jvp(primals: Operands, tangents: Tangents) -> tuple[Array, Array]:
    x, (dp, dc) = lyapunov(*primals), tangents
    shares = [] if dc is None else [dc]
    if dp is not None:
        shares.append(-(dp @ x + x @ dp))
    return x, lyapunov(primals[0], reduce(ops.add_any, shares))
