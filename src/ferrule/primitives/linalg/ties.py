"""Where values tie, which derivatives of a decomposition hold, and NaN for those that do not.

`resolvent` moves the vectors of a cluster without turning them inside it. The true turn is
infinite, so that is right only for a function that no such turn changes, such as a projector or
`u @ vh`, and that does not weigh those vectors by their values. Reverse mode tests both, from the
cotangents. Forward mode cannot see what comes later, so it gives up either the vectors or the
values. A second derivative by tied values is NaN, since their first holds only in one basis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray
from ferrule.core.primitive import Operands, Tangents
from ferrule.primitives.checks import INEXACT
from ferrule.primitives.elementwise import Elementwise, TangentRule
from ferrule.primitives.linalg import stacks
from ferrule.primitives.linalg.stacks import above, adjoint, as_column, as_row, rows, transposed

# --- Finding ties


def noise_of(values: Array) -> Array:
    """The gap, for each matrix, below which rounding decides the order of its values."""
    largest = prims.reduce_max(prims.absolute(prims.stop_gradient(values)), [values.ndim - 1])
    return as_column(largest * stacks.noise_level(values.dtype))


def clusters(ordered: Array) -> Array:
    """Which pairs of sorted values are joined by a chain of gaps that are only noise."""
    values, last = prims.stop_gradient(ordered), ordered.ndim - 1
    if isinstance(values, HostArray):
        gaps, noise = np.diff(values.values), noise_of(values)._concrete("a tie")
        if (abs(gaps) > noise).all():
            return stacks.on_diagonal((*values.shape, values.shape[-1]))
    starts = abs(values - prims.shifted(values, last, 1, False, fill=0)) > noise_of(values)
    number = prims.convert(stacks.spread(as_row(starts), values.shape[-1]), stacks.INT32)
    number = prims.reduce_sum(stacks.lower_part(number), [last + 1])
    return as_row(number) == as_column(number)


def tied(same: Array) -> Array:
    """Which values share their cluster."""
    return (same & ~stacks.on_diagonal(same.shape)).any(-1)


def exactly_tied(values: Array) -> Array:
    return tied(as_row(values) == as_column(values))


# --- Marking tangents


class Ties(NamedTuple):
    """The clusters, and masks for an array that has the values as a row above the vectors.

    | Mask | Marks |
    |---|---|
    | `loose` | what has no derivative of its own |
    | `lost` | what gets a tangent of NaN in forward mode |
    | `wild` | vectors on which no cotangent may fall; other loose ones are tested for a turn |
    | `watched` | where a cotangent of 0 may hide 0 / 0, and so is a use unless it is masked |
    """

    same: Array
    loose: Array
    lost: Array
    wild: Array
    watched: Array


def ties_of(
    same: Array, exact: Array, loose: Array, lost: Array, wild: Array, lost_values: Array
) -> Ties:
    """From masks of the vectors. `exact` marks the values whose gap is 0, and not merely noise."""
    values, nothing = loose.any(-2, keepdims=True), prims.zeros_like(as_row(exact))
    return Ties(
        same,
        above(values, loose),
        above(as_row(lost_values), lost),
        above(nothing, wild),
        above(values, loose & as_row(exact)),
    )


def marked(
    ties: Ties, primals: Sequence[Array], tangents: Sequence[Array], tests_turns: bool
) -> tuple[list[Array], list[Array]]:
    """The values and the vectors, and their tangents, with NaN where those would mislead."""
    dtype, height = primals[1].dtype, primals[1].shape[-2]
    x, dx = (above(as_row(prims.convert(w, dtype)), v) for w, v in (primals, tangents))

    def parted(x: Array) -> list[Array]:
        return [prims.convert(x[..., 0, :], primals[0].dtype), rows(x, 1, height)]

    x, dx = _marked(ties, x, dx, tests_turns)
    return parted(x), parted(dx)


def _marked(ties: Ties, x: Array, dx: Array, tests_turns: bool) -> tuple[Array, Array]:
    dx = _guard_p(*ties, prims.stop_gradient(x), dx, backward=False, tests_turns=tests_turns)
    on_values = ties.loose & prims.eq(prims.iota(x.shape, x.ndim - 2), 0)
    dx = first_order_only(on_values, x, _watch(ties.watched, dx))
    return _tied_p(*ties, x), dx


# The identity, whose JVP marks the tangents of an outer derivative in the same way. It cannot test
# for a rotation within a cluster, since its cotangents also hold the inner derivative's dependence
# on the basis.
_tied_p = stacks.stack_primitive("tied", stacks.type_of_last)
_tied_p.def_lowering(lambda *operands: operands[-1])


@stacks.symbolic_jvp(_tied_p)
def _tied_jvp(primals: Operands, tangents: Sequence[Array]) -> tuple[Array, Array]:
    ties = Ties(*primals[:-1])
    on_vectors = prims.gt(prims.iota(ties.lost.shape, ties.lost.ndim - 2), 0)
    return _marked(ties._replace(wild=ties.lost & on_vectors), primals[-1], tangents[-1], False)


def _identity(name: str, *rules: TangentRule) -> Elementwise:
    """It gives its last operand. The first is a mask, which only its derivatives read."""
    primitive = Elementwise(name, lambda *xs: xs[-1], INEXACT, None, *rules, predicates=1)
    primitive.def_lowering(lambda *xs: xs[-1])
    return primitive


def _nan_under(mask: Array, t: Array) -> Array:
    return prims.select(mask, prims.mul(t, math.nan), 0)


# first_order_only(mask, x, dx) is the tangent `dx` of `x`; its own derivative is NaN under `mask`.
first_order_only: Elementwise = _identity(
    "first_order_only",
    lambda t, z, mask, x, dx: _nan_under(mask, prims.mul(t, dx)),
    lambda t, z, mask, x, dx: first_order_only(mask, x, t),
)
stacks.def_last_transpose(first_order_only, lambda g, mask, x: _first_order_cotangent(mask, x, g))

# A constant cotangent of 0, as in a row of a Jacobian, uses nothing and so spoils nothing.
_first_order_cotangent: Elementwise = _identity(
    "first_order_cotangent",
    lambda t, z, mask, x, g: _nan_under(mask & (g != 0), t),
    lambda t, z, mask, x, g: prims.add_any(t, _nan_under(mask, t)),
)
stacks.def_last_transpose(_first_order_cotangent, lambda t, mask, x: first_order_only(mask, x, t))

# absent(mask, t) is NaN under `mask`, even where `t` is 0. Its transpose keeps cotangents of 0.
absent: Elementwise = Elementwise(
    "absent",
    lambda mask, t: np.where(mask, t * np.nan, t),
    INEXACT,
    None,
    lambda dt, z, mask, t: absent(mask, dt),
    predicates=1,
).linear(None, lambda g, mask, t: stacks.unreliable(mask, g))
absent.def_lowering(lambda mask, t: prims.select(mask, prims.mul(t, math.nan), t))


# --- Testing cotangents


def _token(dtype: np.dtype[Any]) -> float:
    """A tiny number that stands for a computed cotangent of 0, to tell it from a masked one."""
    return float(np.finfo(dtype).tiny)


# The identity. Its transpose replaces 0 by the token; masked cotangents are then set to 0 again.
_watch: Elementwise = _identity("watch", lambda dt, z, mask, t: _watch(mask, dt)).linear(
    None, lambda g, mask, t: _tokens(mask, g)
)

_tokens: Elementwise = Elementwise(
    "tokens",
    lambda mask, g: np.where(mask & (g == 0), _token(g.dtype), g),
    INEXACT,
    None,
    lambda dg, z, mask, g: dg,
    predicates=1,
).linear(None, lambda t, mask, g: _watch(mask, t))
_tokens.def_lowering(lambda mask, g: prims.select(mask & (g == 0), _token(g.dtype), g))

# guard(*ties, x, t) is `t` with NaN where it is lost; or going `backward`, where it fails a test.
_guard_p = stacks.stack_primitive("guard_ties", stacks.type_of_last)


def _spoilt(operands: Operands, backward: bool, tests_turns: bool) -> tuple[Array, Array]:
    """`t` without tokens, and a factor of 1 or NaN for it."""
    ties, (x, given) = Ties(*operands[:-2]), map(prims.stop_gradient, operands[-2:])
    t, bad, height = given, ties.lost, given.shape[-2] - 1
    if backward:
        t, used = prims.select(given == _token(t.dtype), 0, given), ties.loose & (given != 0)
        weighed = rows(used, 1, height).any(-2) & (ties.same & rows(used, 0, 1)).any(-1)
        bad = weighed | (ties.wild & (t != 0)).any(-2)
        if tests_turns:
            bad = bad | _turning(ties.same, rows(x, 1, height), rows(t, 1, height))
        bad = stacks.spread(as_row(bad), height + 1)
    return t, prims.select(bad, stacks.not_a_number(t.dtype), 1)


def _turning(same: Array, v: Array, cotangent: Array) -> Array:
    """Which vectors cannot rotate towards another of their cluster without changing the result."""
    pairings, sizes = transposed(v) @ cotangent, prims.reduce_max(abs(cotangent), [v.ndim - 2])
    allowed = (as_row(sizes) + as_column(sizes)) * float(np.finfo(v.dtype).eps) ** (1 / 2)
    return tied(same & (abs(pairings - adjoint(pairings)) > allowed))


@_guard_p.def_lowering
def _guard(*operands: Array, **params: bool) -> Array:
    return prims.mul(*_spoilt(operands, **params))


stacks.def_last_transpose(
    _guard_p,
    lambda g, *fixed, backward, **params: _guard_p(*fixed, g, backward=not backward, **params),
)


@stacks.symbolic_jvp(_guard_p)
def _guard_jvp(primals: Operands, tangents: Tangents, **params: bool) -> tuple[Array, Array]:
    out, dt = _guard_p(*primals, **params), tangents[-1]
    if params["backward"]:  # Where a cotangent is NaN, so is its tangent.
        return out, prims.mul(dt, _spoilt(primals, **params)[1])
    return out, _guard_p(*primals[:-1], dt, **params)
