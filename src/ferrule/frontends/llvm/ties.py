"""Tests of floats for equality, at which the path that is taken does not have the derivative.

`if (a == 0) return;` is taken at one point only, where the true derivative comes from the code that
it skips. So each such test adds a term, a *tie*, to a running sum. A tie's derivatives are NaN
where the two sides are equal, and the results inherit the sum's derivatives. A tie between numbers
that are not differentiated changes nothing. For two kinds the derivative is known: a guard at 0 in
an even function, and a shortcut for one value of an operand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

import ferrule
from ferrule import Array
from ferrule import numpy as xp
from ferrule.frontends.llvm.graph import (
    CONVERT,
    ENDLESS,
    WHERE,
    Loop,
    Node,
    Operation,
    Routine,
    Term,
    numpy,
)
from ferrule.frontends.llvm.memory import READ

SUM = np.dtype(np.float64)
_EQUAL, _UNEQUAL = numpy("equal"), numpy("not_equal")
_NEVER_NEGATIVE = numpy("absolute"), numpy("hypot"), numpy("sqrt")
_SMOOTH = tuple(map(numpy, ("add", "subtract", "multiply", "divide", "sqrt", "exp", "sin", "cos")))
# Each shortcut costs two more traces of the routine.
_MOST_SHORTCUTS = 4


def _zero_with(derivative: Callable[[Array], Array]) -> Callable[[Array], Array]:
    zero = ferrule.custom_jvp(lambda gap: xp.zeros_like(gap))

    @zero.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        (gap,), (tangent,) = primals, tangents
        return zero(gap), xp.where(gap == 0, derivative(gap), 0) * tangent

    return zero


# Zeros whose derivatives at `gap == 0` are: all NaN; 0 and then NaN; all 0.
_unknown: Callable[[Array], Array] = _zero_with(lambda gap: _unknown(gap) + np.nan)
_level = _zero_with(_unknown)
_flat: Callable[[Array], Array] = _zero_with(lambda gap: _flat(gap))


@ferrule.custom_jvp
def _tangent_of(x: Array) -> Array:
    """Zero, with the derivatives of `x`."""
    return xp.zeros_like(x)


_tangent_of.defjvp(lambda primals, tangents: (_tangent_of(*primals), *tangents))


def _tie(zero: Callable[[Array], Array], a: Array, b: Array, _test: object) -> Array:
    gap = xp.subtract(a, b)
    return xp.where(gap == 0, 1 + zero(gap), 0).astype(SUM)


TIE, _EVEN_TIE = (Operation(functools.partial(_tie, zero)) for zero in (_unknown, _level))


def _tied(result: Array, ties: Array, *operands: Array) -> Array:
    # Mixed derivatives are not known either, even in an operand that this path does not read.
    anything = sum(_flat(x).sum() for x in operands if x.dtype.kind == "f")
    return result - xp.where(ties > 0, _tangent_of(ties) * (1 + anything), 0).astype(result.dtype)


TIED = Operation(_tied)


def is_isolated(a: Term, b: Term) -> bool:
    """Whether `a == b` may hold at one point, and is not how an iteration finds that it is done."""
    if isinstance(a, Node) and isinstance(b, Node):
        return not (a is b or _is_update(a, b) or _is_update(b, a))
    return all(isinstance(x, Node) or np.isfinite(x) for x in (a, b))


def _is_update(new: Node, old: Node) -> bool:
    """As in `sum + term == sum`, which rounding makes true, or `g(x) == x` for a loop's own `x`."""
    if new.op == numpy("add") and new.args[1] is old:
        return True
    if old.op is not None or not old.scope.is_loop:
        return new.op in (numpy("add"), numpy("subtract")) and new.args[0] is old
    pending, seen = [new], set()
    while pending:
        if isinstance(node := pending.pop(), Node) and node not in seen:
            seen.add(node)
            pending += node.args if node.op in _SMOOTH else ()
    return old in seen


def is_magnitude(x: Term) -> bool:
    """Whether it is an absolute value, a root, a square, or a sum of those."""
    pending = {x}
    while pending:
        if not isinstance(node := pending.pop(), Node):
            if node != 0:
                return False
        elif node.op == numpy("add"):
            pending.update(node.args)
        elif node.op not in _NEVER_NEGATIVE and not (
            node.op == numpy("multiply") and node.args[0] is node.args[1]
        ):
            return False
    return True


def with_known_derivatives(routine: Routine) -> Callable[..., list[Array]]:
    _find_even(routine.needed)
    if not (shortcuts := _find_shortcuts(routine)):
        return routine
    function = ferrule.custom_jvp(lambda *arrays: routine(*arrays))

    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> object:
        moving = [n for n, x in enumerate(tangents) if isinstance(x, Array)]

        def of_moving(*given: Array) -> list[Array]:
            moved = dict(zip(moving, given, strict=True))
            arrays = [moved.get(n, x) for n, x in enumerate(primals)]
            return _past_shortcuts(routine, [x for x in shortcuts if x.operand in moving], arrays)

        return ferrule.jvp(of_moving, [primals[n] for n in moving], [tangents[n] for n in moving])

    function.defjvp(rule, symbolic_zeros=True)
    return function


class _Shortcut(NamedTuple):
    """The `ties` that compare a scalar operand with one `value`."""

    operand: int
    value: np.generic
    ties: list[Node]

    def held(self, arrays: Sequence[Array]) -> list[Array]:
        """The operands, of which this one is a constant where it has the value."""
        x = arrays[self.operand]
        held = xp.where(x == self.value, ferrule.lax.stop_gradient(x), x)
        return [held if n == self.operand else other for n, other in enumerate(arrays)]


def _find_shortcuts(routine: Routine) -> list[_Shortcut]:
    """None unless the general path is safe to run where the routine would not have."""
    loops = (x for x in routine.needed if isinstance(x, Loop))
    if routine.may_raise or any(isinstance(x.args[0], int) and x.args[0] >= ENDLESS for x in loops):
        return []
    found: dict[tuple[int, np.generic], list[Node]] = {}
    for tie in (node for node in routine.needed if node.op is TIE):
        x, value, test = _sides(tie)
        array = x.args[0] if x.op is READ else None
        is_operand = isinstance(array, Node) and array in routine.inputs and array.shape == (1,)
        if is_operand and not isinstance(value, Node) and test.op in (_EQUAL, _UNEQUAL):
            found.setdefault((routine.inputs.index(array), value), []).append(tie)
    return [_Shortcut(*key, found[key]) for key in sorted(found)][:_MOST_SHORTCUTS]


def _past_shortcuts(
    routine: Routine, shortcuts: Sequence[_Shortcut], arrays: Sequence[Array]
) -> list[Array]:
    """The derivative by a shortcut's operand is the general path's, if their values agree.

    Those in other operands stay as on the path taken, since the values may agree by chance.
    """
    held = functools.reduce(lambda held, x: x.held(held), shortcuts, arrays)
    taken = routine(*held, known={tie: SUM.type(0) for x in shortcuts for tie in x.ties})

    def corrected(shortcut: _Shortcut, results: list[Array]) -> list[Array]:
        known: dict[Node, object] = dict.fromkeys(shortcut.ties, SUM.type(0))
        known |= {x.args[2]: np.bool_(x.args[2].op == _UNEQUAL) for x in shortcut.ties}
        general, fixed = (routine(*x, known=known) for x in (arrays, shortcut.held(arrays)))
        agrees = xp.stack([xp.all(x == y) for x, y in zip(general, taken, strict=True)]).all()
        tie = _tie(_unknown, arrays[shortcut.operand][0], xp.asarray(shortcut.value), None)
        return [
            xp.where(agrees, x - _tangent_of(z - y), _tied(x, tie, *arrays))
            if x.dtype.kind == "f"
            else x
            for x, y, z in zip(results, general, fixed, strict=True)
        ]

    results = taken
    for x in shortcuts:
        is_met = arrays[x.operand][0] == x.value
        results = ferrule.lax.cond(is_met, functools.partial(corrected, x), list, results)
    return results


def _sides(tie: Node) -> tuple[Node, Term, Node]:
    a, b, test = tie.args
    return (a, b, test) if isinstance(a, Node) else (b, a, test)


def _find_even(needed: Collection[Node]) -> None:
    """A test of `x == 0` that only chooses between even functions of `x` has the derivative 0."""
    for tie in (node for node in needed if node.op is TIE):
        x, other, test = _sides(tie)
        if isinstance(other, Node) or other != 0:
            continue
        parity = _Parity(x)
        users = (n for n in needed if n is not tie and any(arg is test for arg in n.args))
        if all(
            n.op == WHERE
            and n.dtype.kind == "f"
            and all(parity.of(side) in (_FREE, _EVEN) for side in n.args[1:])
            for n in users
        ):
            tie.op = _EVEN_TIE


_FREE, _EVEN, _ODD, _NEITHER = range(4)
_ODD_FUNCTIONS = "negative sin tan sinh tanh arcsin arctan arcsinh arctanh cbrt"
_KEEP_PARITY = tuple(map(numpy, _ODD_FUNCTIONS.split()))
_MOST_DEPTH = 50


class _Parity:
    """How terms change with the sign of `x`. One with an input of `x` may change anyhow."""

    def __init__(self, x: Node) -> None:
        self._found: dict[Node, int] = {x: _ODD}
        pending = list(x.args)
        while pending:
            node = pending.pop()
            if isinstance(node, Node) and node.dtype.kind == "f" and node not in self._found:
                self._found[node] = _NEITHER
                pending += node.args

    def of(self, node: Term, depth: int = 0) -> int:
        if not isinstance(node, Node) or node.dtype.kind == "i":
            return _FREE
        if node not in self._found:
            is_opaque = depth > _MOST_DEPTH or (node.op is None and bool(node.args))
            self._found[node] = _NEITHER if is_opaque else self._from_arguments(node, depth)
        return self._found[node]

    def _from_arguments(self, node: Node, depth: int) -> int:
        found = [self.of(x, depth + 1) for x in node.args]
        if (worst := max(found, default=_FREE)) != _ODD:
            return worst
        if node.op in (numpy("multiply"), numpy("divide")):
            return _ODD if found.count(_ODD) == 1 else _EVEN
        if node.op in (numpy("add"), numpy("subtract")):
            return _ODD if found.count(_ODD) == 2 else _NEITHER
        if node.op in (numpy("cos"), numpy("cosh")):
            return _EVEN
        return _ODD if node.op in (*_KEEP_PARITY, CONVERT) else _NEITHER
