"""Terms as a person would write them, where the program says the same thing in another way.

The library guards some formulas against overflow or an infinite derivative. Such guards do not
belong in an equation.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ferrule import lax
from ferrule.interpreters.latex.indices import Term

_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def tidied(term: Term) -> Term:
    """`term`, whose operands are tidy already, or a plainer one with the same value."""
    rule = _RULES.get(term.kind)
    return (rule and rule(term, *term.operands)) or term


def is_random(term: Term) -> bool:
    """Whether `term` is the generator's bits, perhaps shifted, masked or converted."""
    term = term.unnamed
    primitive = term.params.get("primitive")
    if primitive is not None and primitive.builtin and primitive.name == "threefry":
        return True
    return term.kind in ("function", "or", "reshape", "slice") and any(
        map(is_random, term.operands)
    )


def _is(term: Term, value: float) -> bool:
    return term.kind == "number" and term.params["value"] == value


def _square(term: Term, a: Term, b: Term) -> Term | None:
    return Term("integer_pow", term.shape, [a], {"y": 2}) if a is b else None


def _equality(term: Term, a: Term, b: Term) -> Term | None:
    same_shape = a.kind == "sub" and a.shape == term.shape
    return Term("eq", term.shape, a.operands) if same_shape and _is(b, 0) else None


def _cancelled(term: Term, a: Term, b: Term) -> Term | None:
    return a.operands[0] if a.kind == "add" and _is(a.operands[1], 1) and _is(b, 1) else None


def _opposite(term: Term, test: Term) -> Term | None:
    kind = _OPPOSITES.get(test.kind)
    return None if kind is None else Term(kind, term.shape, test.operands)


def _unguarded(term: Term, test: Term, chosen: Term, otherwise: Term) -> Term | None:
    if test.kind == "is_finite" and test.operands[0] is chosen and _maximum(chosen):
        return chosen  # the shift of a softmax
    if test.kind == "eq" and _is(test.operands[1], -math.inf):
        return (
            otherwise if _follows_from_minus_infinity(test.operands[0], chosen, otherwise) else None
        )
    if test.kind == "le" and _is(test.operands[1], 0) and _is(chosen, 0):
        return (
            Term("max", term.shape, [otherwise, chosen]) if otherwise is test.operands[0] else None
        )
    return None


def _follows_from_minus_infinity(x: Term, value: Term, formula: Term) -> bool:
    """Whether `formula` is a step of a softmax that has this `value` anyway where `x` is -inf."""
    formula = formula.unnamed
    if formula is x.unnamed:
        return _is(value, -math.inf)
    if formula.kind == "exp" and _is(value, 0):
        value = Term("number", (), (), {"value": -math.inf})
    elif formula.kind != ("div" if _is(value, 0) else "sub"):
        return False
    return _follows_from_minus_infinity(x, value, formula.operands[0])


def _maximum(term: Term) -> bool:
    passes_on = term.kind in ("reshape", "broadcast_in_dim", "max")
    return any(map(_maximum, term.operands)) if passes_on else term.kind == "reduce_max"


def _diagonal(term: Term, x: Term, *starts: Term) -> Term | None:
    """A square matrix's diagonal is taken as every `n + 1`-th element of all its rows."""
    if x.params.get("primitive") is not lax.reshape_p or starts or len(x.shape) != 1:
        return None
    matrix, (n,) = x.operands[0], term.shape
    steps = (*term.params["starts"], *term.params["strides"])
    fits = matrix.shape == (n, n) and steps == (0, n + 1)
    return Term("diagonal", term.shape, [matrix]) if fits else None


_RULES: dict[str, Callable[..., Term | None]] = {
    "eq": _equality,
    "sub": _cancelled,
    "mul": _square,
    "not": _opposite,
    "select": _unguarded,
    "slice": _diagonal,
}
