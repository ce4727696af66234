"""The linear maps that are derivatives of functions of matrices.

Neither divides by a difference of eigenvalues, so both are right where eigenvalues repeat.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.primitive import Builtin, Operands, Tangents
from ferrule.core.types import Linear
from ferrule.primitives.linalg import stacks
from ferrule.primitives.linalg.eigen import eigh
from ferrule.primitives.linalg.scaling import exponent, ldexp
from ferrule.primitives.linalg.stacks import above, adjoint, beside, columns, rows, symbolic_jvp


def _map_primitive(name: str) -> Builtin:
    """A primitive that is linear in any one of its operands but the first.

    Its transpose is the same map, with the other operands transposed.
    """
    primitive = stacks.stack_primitive(name, stacks.type_of_last)

    @primitive.def_transpose
    def transpose(cotangent: Array, *operands: Any, **params: Any) -> list[Array | None]:
        fixed = [stacks.transposed(x) for x in operands if not isinstance(x, Linear)]
        if isinstance(operands[0], Linear) or len(fixed) != len(operands) - 1:
            raise prims.not_linear(name)
        result = primitive(*fixed, cotangent, **params)
        return [result if isinstance(x, Linear) else None for x in operands]

    primitive.linear_operands = (-1,)
    return primitive


# --- frechet(a, *directions, function): a derivative of a function such as the matrix exponential.
# It has one order for each direction, and `function(a, *directions)` computes it.

frechet = _map_primitive("frechet")


@frechet.def_lowering
def _frechet(*operands: Array, function: Callable[..., Array]) -> Array:
    return function(*operands)


@symbolic_jvp(frechet)
def _frechet_jvp(primals: Operands, tangents: Tangents, **params: Any) -> tuple[Array, Array]:
    terms = [] if tangents[0] is None else [frechet(*primals, tangents[0], **params)]
    for n, tangent in enumerate(tangents):
        if n and tangent is not None:
            terms.append(frechet(*primals[:n], *primals[n + 1 :], tangent, **params))
    return frechet(*primals, **params), reduce(prims.add_any, terms)


def by_doubling(
    function: Callable[[Array], Array], a: Array, directions: Sequence[Array], power: Array
) -> Array:
    """The derivative of any analytic `function`, from the top right of `f([[a, e], [0, a]])`.

    Each direction is first brought to the size `2**power`, at which it costs `a` no digits.
    """
    if not directions:
        return function(a)
    *others, e = directions
    n, shift = a.shape[-1], exponent(stacks.largest_entry(e)) - power
    zeros = prims.zeros_like(a)

    def doubled(diagonal: Array, corner: Array) -> Array:
        return above(beside(diagonal, corner), beside(zeros, diagonal))

    others = [doubled(x, zeros) for x in others]
    whole = by_doubling(function, doubled(a, ldexp(e, -shift)), others, power)
    return ldexp(columns(rows(whole, 0, n), n, n), shift)


# --- lyapunov(p, c): for a Hermitian p, the skew x for which p @ x + x @ p = c - c^H

lyapunov = _map_primitive("lyapunov")


@lyapunov.def_lowering
def _lyapunov(p: Array, c: Array) -> Array:
    w, v = eigh(p)
    c, sums = adjoint(v) @ c @ v, stacks.as_row(w) + stacks.as_column(w)
    if c.dtype.kind != "c":  # A real skew matrix has no diagonal, so `p` may have one zero.
        sums = prims.select(stacks.on_diagonal(sums.shape), 1, sums)
    return v @ ((c - adjoint(c)) / sums) @ adjoint(v)


@symbolic_jvp(lyapunov)
def _lyapunov_jvp(primals: Operands, tangents: Tangents) -> tuple[Array, Array]:
    x, (dp, dc) = lyapunov(*primals), tangents
    terms = [] if dc is None else [dc]
    if dp is not None:
        terms.append(-(dp @ x))
    return x, lyapunov(primals[0], reduce(prims.add_any, terms))
