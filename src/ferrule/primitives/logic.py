"""Comparisons, operations on bits, and choosing between values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.core.array import Array, HostArray
from ferrule.core.primitive import Operands, Tangents
from ferrule.core.types import BOOL
from ferrule.primitives.broadcasting import broadcast_to
from ferrule.primitives.checks import ANY, BITS, FLOAT, INTEGER, ORDERED
from ferrule.primitives.elementwise import Composite, Elementwise


def _comparison(name: str, impl: Callable[..., Any], kinds: str) -> Elementwise:
    return Elementwise(name, impl, kinds, None, None, result=lambda dtype: BOOL)


eq = _comparison("eq", np.equal, ANY)
ne = _comparison("ne", np.not_equal, ANY)
lt = _comparison("lt", np.less, ORDERED)
le = _comparison("le", np.less_equal, ORDERED)
gt = _comparison("gt", np.greater, ORDERED)
ge = _comparison("ge", np.greater_equal, ORDERED)
is_finite = Elementwise("is_finite", np.isfinite, FLOAT, None, result=lambda dtype: BOOL)

bitwise_not = Elementwise("not", np.invert, BITS, None)
bitwise_and = Elementwise("and", np.bitwise_and, BITS, None, None)
bitwise_or = Elementwise("or", np.bitwise_or, BITS, None, None)
bitwise_xor = Elementwise("xor", np.bitwise_xor, BITS, None, None)
shift_left = Elementwise("shift_left", np.left_shift, INTEGER, None, None)
shift_right = Elementwise("shift_right", np.right_shift, INTEGER, None, None)

# With `local=True`, a select leaves out no missing data, as in a ReLU. That changes no value, but
# spares reverse mode the cost of passing its mask through matrix products.
select: Elementwise = Elementwise(
    "select", lambda *xs, local=False: np.where(*xs), ANY, None, None, None, predicates=1
).linear(
    None,
    lambda g, chosen, x, y: select(chosen, g, 0),
    lambda g, chosen, x, y: select(chosen, 0, g),
)


def _select_jvp(primals: Operands, tangents: Tangents, **local: bool) -> tuple[Array, Array]:
    out = select(*primals, **local)
    on_true, on_false = (0 if t is None else broadcast_to(t, out.shape) for t in tangents[1:])
    return out, select(primals[0], on_true, on_false, **local)


select.def_jvp(_select_jvp, symbolic_zeros=True)

# A select whose first choice the CPU computes only for the vectors that need it.
seldom_p = Composite("seldom", select, ANY, None, None, None, predicates=1)
seldom_p.def_jvp(
    lambda xs, ts: (seldom_p(*xs), _select_jvp(xs, ts, local=True)[1]), symbolic_zeros=True
)


def surely_none(mask: Array) -> bool:
    """Whether it is known now that no entry is true, so that eager code can skip a step."""
    return isinstance(mask, HostArray) and not mask.values.any()


def except_where(is_rare: Array, usual: Array, careful: Callable[[], Array]) -> Array:
    """`select(is_rare, careful(), usual)`, at little cost where nothing is rare."""
    return usual if surely_none(is_rare) else seldom_p(is_rare, careful(), usual)


stop_gradient = Elementwise("stop_gradient", lambda x: x, ANY, None)

# Marks an integer as the length of padded arrays, for an interpreter that meets it in a program.
length_p = Composite("length", lambda count: count, ANY, None)

# Marks a piece of an array that a loop updates: a gradient saves the piece, and not the array.
kept_p = Composite("kept", lambda piece: piece, ANY, lambda t, *_: t).linear(lambda g, _: g)

# `with_derivative_of(value, formula)` is `value`, differentiated and transposed as `formula`.
with_derivative_of = Composite(
    "with_derivative_of",
    lambda value, formula: broadcast_to(value, value.shape or formula.shape),
    ANY,
    None,
    lambda t, *_: t,
)
with_derivative_of.def_transpose(lambda g, value, formula: [None, g], linear=(1,))
