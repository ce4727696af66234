"""Integers and booleans: as sums of multiples of unknowns, with bounds, and with LLVM's meaning.

A sum stands for its value modulo 2**bits, so that adding and scaling keep it a sum. It is brought
into range, by `signed` or `unsigned`, only where that matters and its bounds do not show it to be.
A boolean is a Python `bool` or a node.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from ferrule.extend import Dim, Size
from ferrule.frontends.llvm.graph import BOOL, INDEX, Graph, Node, Scope, Term, numpy

_UNSIGNED = np.dtype(np.uint64)
_ADD, _SUBTRACT, _MULTIPLY = numpy("add"), numpy("subtract"), numpy("multiply")


@dataclass(frozen=True, slots=True)
class Sum:
    """`terms` are int64 nodes, oldest first, with their factors. There is at least one."""

    terms: tuple[tuple[Node, int], ...]
    constant: int = 0

    def __add__(self, other: Integer) -> Integer:
        if isinstance(other, int):
            return Sum(self.terms, self.constant + other)
        factors = dict(self.terms)
        for node, factor in other.terms:
            factors[node] = factors.get(node, 0) + factor
        terms = sorted((x for x in factors.items() if x[1]), key=lambda x: x[0].number)
        constant = self.constant + other.constant
        return Sum(tuple(terms), constant) if terms else constant

    def __mul__(self, k: int) -> Integer:
        return (
            Sum(tuple((x, factor * k) for x, factor in self.terms), self.constant * k) if k else 0
        )

    def __neg__(self) -> Integer:
        return self * -1

    def __sub__(self, other: Integer) -> Integer:
        return self + -other

    def __rsub__(self, other: int) -> Integer:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


Integer: TypeAlias = int | Sum
Truth: TypeAlias = bool | Node


def terms_of(x: Integer) -> tuple[tuple[Node, int], ...]:
    return () if isinstance(x, int) else x.terms


def constant_of(x: Integer) -> int:
    return x if isinstance(x, int) else x.constant


def stride_of(x: Integer) -> int:
    """The values of `x` differ by multiples of this."""
    return math.gcd(*(factor for _, factor in terms_of(x)))


def exact_quotient(x: Integer, k: int) -> Integer | None:
    if math.gcd(stride_of(x), constant_of(x)) % k:
        return None
    return (
        x // k
        if isinstance(x, int)
        else Sum(tuple((n, f // k) for n, f in x.terms), x.constant // k)
    )


def is_visible(x: object, scope: Scope) -> bool:
    """Whether an integer or a node can be used in `scope`."""
    if isinstance(x, Sum):
        return all(scope.sees(node) for node, _ in x.terms)
    return not isinstance(x, Node) or scope.sees(x)


def as_size(x: Integer) -> Size | None:
    """`x` as a length of an array, if it is a number or depends on symbolic sizes alone."""
    if any(node.size is None for node, _ in terms_of(x)):
        return None
    return sum((node.size * factor for node, factor in terms_of(x)), constant_of(x))  # type: ignore


# --- Between sums and nodes


def unknown(g: Graph, x: Term, low: int = -(2**63), high: int = 2**63 - 1) -> Integer:
    """A node or a NumPy scalar of any integer dtype, which is known to lie within these bounds."""
    if not isinstance(x, Node):
        return int(np.asarray(x).astype(INDEX))
    node = g.convert(x, INDEX)
    if x.dtype.kind == "b":
        node.truth, low, high = x, 0, 1
    elif x.dtype.itemsize < 8:
        low, high = max(low, np.iinfo(x.dtype).min), min(high, np.iinfo(x.dtype).max)
    # A node that is shared, or has left a loop, was made where no more was known than here.
    is_own = node.scope.highest is g.scope.highest
    if is_own and -(2**63) <= low <= high < 2**63:
        node.bounds = max(low, node.bounds[0]), min(high, node.bounds[1])
    return Sum(((node, 1),))


def term(g: Graph, x: Integer) -> Term:
    """The low 64 bits of `x`."""
    total = None
    for node, factor in terms_of(x):
        is_taken = factor < 0 and total is not None
        size = abs(factor) if is_taken else factor
        part = node if size == 1 else g.apply(_MULTIPLY, INDEX, node, term(g, size))
        total = (
            part if total is None else g.apply(_SUBTRACT if is_taken else _ADD, INDEX, total, part)
        )
    constant = np.int64(wrapped(constant_of(x), 64))
    if total is None:
        return constant
    return g.apply(_ADD, INDEX, total, constant) if constant else total


def truth_term(x: Truth) -> Term:
    return np.bool_(x) if isinstance(x, bool) else x


def as_truth(x: Term) -> Truth:
    return x if isinstance(x, Node) else bool(x)


# --- Bounds


def bounds(g: Graph, x: Integer) -> tuple[int, int]:
    return (x, x) if isinstance(x, int) else (-highest(g, -x), highest(g, x))


def highest(g: Graph, x: Integer) -> int:
    if isinstance(x, int):
        return x
    known, best = g.scope.highest, x.constant
    for node, factor in x.terms:
        sign = 1 if factor > 0 else -1
        own = sign * node.bounds[factor > 0]
        best += abs(factor) * min(own, known.get(((node, sign),), own))
    if known and len(x.terms) > 1:
        direction, stride = _direction(x)
        best = min(best, x.constant + stride * known[direction]) if direction in known else best
    # Putting the innermost counter's limit in its place bounds the indices of a triangular loop.
    for node, factor in reversed(x.terms):
        if factor > 0 and node.limit is not None:
            return min(best, highest(g, x + (node.limit - Sum(((node, 1),))) * factor))
    return best


def _direction(x: Sum) -> tuple[tuple[tuple[Node, int], ...], int]:
    stride = stride_of(x)
    return tuple((node, factor // stride) for node, factor in x.terms), stride


def wrapped(x: int, bits: int) -> int:
    half = 1 << bits - 1
    return (x + half) % (2 * half) - half


def signed(g: Graph, x: Integer, bits: int) -> Integer:
    if isinstance(x, int):
        return wrapped(x, bits)
    for each in (x, Sum(x.terms, wrapped(x.constant, bits))):
        low, high = bounds(g, each)
        if -(1 << bits - 1) <= low and high < 1 << bits - 1:
            return each
    if bits >= 32 and as_size(x) is not None:  # the length of an array, which the routine can index
        return x
    return unknown(g, g.convert(term(g, x), np.dtype(f"int{bits}")))


def unsigned(g: Graph, x: Integer, bits: int) -> Integer | None:
    """None if it may not fit in an int64."""
    if isinstance(x, int):
        return x % (1 << bits)
    low, high = bounds(g, x)
    if low >= 0 and high < 1 << min(bits, 63):
        return x
    return None if bits == 64 else unknown(g, g.convert(term(g, x), np.dtype(f"uint{bits}")))


# --- Comparisons and booleans

_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
NAMES = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
NAMES |= {"gt": "greater", "ge": "greater_equal"}


class Comparison(NamedTuple):
    """`left relation right`, of the sums as they were given."""

    relation: str
    is_unsigned: bool
    bits: int
    left: Integer
    right: Integer

    @property
    def opposite(self) -> Comparison:
        return self._replace(relation=_OPPOSITES[self.relation])

    def in_range(self, g: Graph, x: Integer) -> Integer | None:
        return (unsigned if self.is_unsigned else signed)(g, x, self.bits)


class Known(NamedTuple):
    """A comparison that holds, and the difference of its sides."""

    comparison: Comparison
    difference: Integer | None


def compare(g: Graph, comparison: Comparison) -> Truth:
    relation, _, _, a, b = comparison
    if comparison in g.scope.assumed:
        return g.scope.assumed[comparison]
    if relation in ("eq", "ne") and b == 0 and isinstance(a, Sum) and not a.constant:
        (node, factor), *others = a.terms
        if node.truth is not None and abs(factor) == 1 and not others:
            return node.truth if relation == "ne" else negation(g, node.truth)
    x, y = comparison.in_range(g, a), comparison.in_range(g, b)
    difference = None if x is None or y is None else x - y
    if difference is not None:
        low, high = bounds(g, difference)
        answers = {getattr(operator, relation)(d, 0) for d in (low, high, min(max(low, 0), high))}
        if len(answers) == 1:
            return answers.pop()
    if x is None or y is None or max(constant_of(x), constant_of(y)) >= 2**63:
        sides = [
            g.convert(term(g, side), _UNSIGNED if comparison.is_unsigned else INDEX)
            for side in (a, b)
        ]
    else:
        sides = [term(g, x), term(g, y)]
    node = g.apply(numpy(NAMES[relation]), BOOL, *sides)
    if node.scope.highest is g.scope.highest:
        node.implies = (Known(comparison.opposite, difference),), (Known(comparison, difference),)
    return node


def against_zero(g: Graph, relation: str, x: Integer, bits: int = 64) -> Truth:
    """`x relation 0`, for a signed integer."""
    return compare(g, Comparison(relation, False, bits, x, 0))


def assume(g: Graph, test: Truth, answer: bool) -> None:
    """Let the current scope, which is new, know what follows from this answer to `test`."""
    for (relation, *_), difference in () if isinstance(test, bool) else test.implies[answer]:
        if not isinstance(difference, Sum):
            continue
        if relation == "ne":
            low, high = bounds(g, difference)
            relation = "gt" if low == 0 else "lt" if high == 0 else relation
        gap = relation in ("lt", "gt")
        for sign, relations in ((1, ("lt", "le", "eq")), (-1, ("gt", "ge", "eq"))):
            if relation in relations and isinstance(x := difference * sign + gap, Sum):  # x <= 0
                direction, stride = _direction(x)
                most, known = -x.constant // stride, g.scope.highest
                g.scope.highest = known | {direction: min(most, known.get(direction, most))}


def negation(g: Graph, x: Truth) -> Truth:
    if isinstance(x, bool):
        return not x
    if x.op == numpy("logical_not"):
        return x.args[0]
    node = g.apply(numpy("logical_not"), BOOL, x)
    node.implies = x.implies[::-1]
    return node


def conjunction(g: Graph, a: Truth, b: Truth) -> Truth:
    if isinstance(a, bool) or isinstance(b, bool):
        return False if a is False or b is False else b if a is True else a
    node = g.apply(numpy("logical_and"), BOOL, a, b)
    node.implies = (), a.implies[1] + b.implies[1]
    return node


def disjunction(g: Graph, a: Truth, b: Truth) -> Truth:
    if isinstance(a, bool) or isinstance(b, bool):
        return True if a is True or b is True else b if a is False else a
    node = g.apply(numpy("logical_or"), BOOL, a, b)
    node.implies = a.implies[0] + b.implies[0], ()
    return node


def from_truth(g: Graph, x: Truth) -> Integer:
    return int(x) if isinstance(x, bool) else unknown(g, x)


# --- Arithmetic that is not linear


def _by_corners(
    g: Graph, name: str, function: Callable[[int, int], int], a: Integer, b: Integer
) -> Integer:
    """For a function whose extremes lie at the ends of its operands' ranges."""
    ends = [function(x, y) for x in bounds(g, a) for y in bounds(g, b)]
    return _applied(g, name, a, b, ends)


def _applied(g: Graph, name: str, a: Integer, b: Integer, ends: Iterable[int] = ()) -> Integer:
    node = g.apply(numpy(name), INDEX, term(g, a), term(g, b))
    return unknown(g, node, min(ends), max(ends)) if ends else unknown(g, node)


def product(g: Graph, a: Integer, b: Integer) -> Integer:
    if isinstance(a, int) or isinstance(b, int):
        return a * b  # type: ignore[operator]
    # The factors keep their strides outside, so that an offset in bytes is seen to be aligned.
    strides = [math.gcd(stride_of(x), x.constant) for x in (a, b)]
    x, y = (exact_quotient(*pair) or 0 for pair in zip((a, b), strides, strict=True))
    result = _by_corners(g, "multiply", operator.mul, x, y)
    if isinstance(rows := as_size(x), Dim) and isinstance(columns := as_size(y), Dim):
        terms_of(result)[0][0].size = rows * columns
    return result * math.prod(strides)


def maximum(g: Graph, a: Integer, b: Integer) -> Integer:
    """Of numbers that are in range."""
    low, high = bounds(g, a - b)
    return a if low >= 0 else b if high <= 0 else _by_corners(g, "maximum", max, a, b)


def minimum(g: Graph, a: Integer, b: Integer) -> Integer:
    low, high = bounds(g, a - b)
    return b if low >= 0 else a if high <= 0 else _by_corners(g, "minimum", min, a, b)


def floor_quotient(g: Graph, a: Integer, k: int) -> Integer:
    """For a number that is in range, and a positive `k`."""
    if isinstance(a, int):
        return a // k
    if (exact := exact_quotient(a - a.constant % k, k)) is not None:
        return exact
    result = _by_corners(g, "floor_divide", operator.floordiv, a, k)
    if isinstance(size := as_size(a), Dim):
        terms_of(result)[0][0].size = size // k
    return result


def divide(g: Graph, op: str, a: Integer, b: Integer, bits: int) -> Integer:
    """`op` is sdiv, udiv, srem or urem. The quotient is rounded towards zero."""
    x, y = ((unsigned if op[0] == "u" else signed)(g, each, bits) for each in (a, b))
    wants_quotient = op.endswith("div")
    if isinstance(x, int) and isinstance(y, int):
        quotient = abs(x) // abs(y) * (-1 if (x < 0) != (y < 0) else 1) if y else 0
        return quotient if wants_quotient else x - quotient * y
    if x is None or y is None or max(constant_of(x), constant_of(y)) >= 2**63:
        return _as_unsigned(g, "floor_divide" if wants_quotient else "remainder", a, b)
    if isinstance(y, int) and y and (exact := exact_quotient(x, y)) is not None:
        return exact if wants_quotient else 0
    (low, high), (least, most) = bounds(g, x), bounds(g, y)
    if wants_quotient and low >= 0 and isinstance(y, int) and y > 0:
        return floor_quotient(g, x, y)
    if low >= 0 and high < least:
        return 0 if wants_quotient else x
    largest = max(-least, most, 1) - 1
    ends = [-min(largest, max(-low, 0)), min(largest, max(high, 0))]
    remainder = _applied(g, "remainder" if min(low, least) >= 0 else "fmod", x, y, ends)
    if not wants_quotient:
        return remainder
    largest = max(-low, high)
    return _applied(
        g, "floor_divide", x - remainder, y, [-largest * (min(low, least) < 0), largest]
    )


def _as_unsigned(g: Graph, name: str, a: Integer, b: Integer) -> Integer:
    sides = (g.convert(term(g, x), _UNSIGNED) for x in (a, b))
    return unknown(g, g.apply(numpy(name), _UNSIGNED, *sides))


def shift(g: Graph, op: str, a: Integer, b: Integer, bits: int) -> Integer:
    count = signed(g, b, bits)
    count = count % bits if isinstance(count, int) else count
    if op == "shl":
        return a * (1 << count) if isinstance(count, int) else _applied(g, "left_shift", a, count)
    x = (unsigned if op == "lshr" else signed)(g, a, bits)
    if isinstance(x, int) and isinstance(count, int):
        return x >> count
    if x is None or constant_of(x) >= 2**63:
        return _as_unsigned(g, "right_shift", a, count)
    low, high = bounds(g, x)
    ends = [low >> count, high >> count] if isinstance(count, int) else [low, high, 0]
    return _applied(g, "right_shift", x, count, ends)


def bitwise(g: Graph, op: str, a: Integer, b: Integer, bits: int) -> Integer:
    """`op` is and, or or xor."""
    if isinstance(a, int) and isinstance(b, int):
        return {"and": a & b, "or": a | b, "xor": a ^ b}[op]
    ranges = [bounds(g, x) for x in (a, b)]
    if all(low >= 0 and high <= 1 for low, high in ranges):  # C's and Fortran's own booleans
        x, y = (against_zero(g, "ne", side, bits) for side in (a, b))
        if op != "xor":
            return from_truth(g, (conjunction if op == "and" else disjunction)(g, x, y))
    tops = [high for low, high in ranges if low >= 0 and high < 2**63]
    if op == "and" and tops:
        return _applied(g, "bitwise_and", a, b, [0, min(tops)])
    ends = [0, (1 << max(tops).bit_length()) - 1] if len(tops) == 2 else []
    return _applied(g, f"bitwise_{op}", a, b, ends)
