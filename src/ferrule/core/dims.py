"""Symbolic sizes: polynomials over named sizes, kept canonical so that `==` compares forms.

Besides names, a polynomial has two kinds of factor: floor quotients, and `max(e, 0)`. Every
minimum and maximum is written with the latter, so `min(n, 1) + max(n - 1, 0)` is plainly `n`.
A named size may be any integer from 0 up. A third kind of factor is a condition: it is 0, but
raises when it is given sizes that do not meet it.

A length is a name for an integer that a trace computes, as the size of `x[mask]` is.
"""

from __future__ import annotations

import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Number
from types import FrameType
from typing import Any, Literal, NoReturn, TypeAlias, cast

import numpy as np

from ferrule.core import hooks
from ferrule.core.errors import ShapeError, UndecidedDimensionError
from ferrule.core.source import is_ferrules, located

Size: TypeAlias = "int | Dim"
Shape: TypeAlias = "tuple[Size, ...]"

_NOMINAL_SIZE = 4096
_GO_BETWEENS = {"numpy", "opt_einsum", "optree", *sys.stdlib_module_names}


@dataclass(frozen=True, order=True)
class Factor:
    """A name, `operands[0] // operands[1]`, `max(operands[0], 0)` or a `condition`.

    Its text identifies it.
    """

    text: str
    kind: Literal["name", "quotient", "positive", "condition"] = field(compare=False)
    operands: tuple[Size, ...] = field(compare=False, default=())
    complaint: str = field(compare=False, default="")
    origin: str = field(compare=False, default="")  # for a length, the line that computes it


Monomial: TypeAlias = tuple[Factor, ...]


def _arithmetic(
    name: str, on_sizes: Callable[[Size, Size], Any] | None = None, reflected: bool = False
) -> Callable[[Dim, Any], Any]:
    """An operator that stays symbolic with integers, and is an array operation otherwise."""

    def method(self: Dim, other: Any) -> Any:
        if on_sizes is not None and isinstance(other, (int, np.integer, Dim)):
            size = other if isinstance(other, Dim) else int(other)
            return on_sizes(size, self) if reflected else on_sizes(self, size)
        value = hooks.dimension_as_array(self)
        return getattr(operator, name)(*((other, value) if reflected else (value, other)))

    return method


def _terms(size: Size) -> Iterable[tuple[Monomial, int]]:
    return size.terms if isinstance(size, Dim) else [((), size)]


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = sorted((term for term in totals.items() if term[1]), key=lambda t: (not t[0], t[0]))
    if not kept or not kept[0][0]:
        return totals.get((), 0)
    return Dim(tuple(kept))


def _add(a: Size, b: Size) -> Size:
    return _collect([*_terms(a), *_terms(b)])


def _subtract(a: Size, b: Size) -> Size:
    return _add(a, -b)


def _multiply(a: Size, b: Size) -> Size:
    return _collect((tuple(sorted(m + n)), c * d) for m, c in _terms(a) for n, d in _terms(b))


def of_factor(factor: Factor) -> Dim:
    return Dim((((factor,), 1),))


def _exact_quotient(a: Size, b: Dim) -> Size | None:
    """`a / b` by long division, where that leaves no remainder."""

    def leading(size: Size) -> tuple[Monomial, int]:
        return min(_terms(size), key=lambda term: (-len(term[0]), term[0]))

    divisor, scale = leading(b)
    quotient: Size = 0
    while a != 0:
        monomial, coefficient = leading(a)
        left = list(monomial)
        for factor in divisor:
            if factor not in left:
                return None
            left.remove(factor)
        if coefficient % scale:
            return None
        step = _collect([(tuple(left), coefficient // scale)])
        quotient, a = quotient + step, a - step * b
    return quotient


def _floor_divide(a: Size, b: Size) -> Size:
    whole: Size = 0
    if isinstance(b, Dim):
        if (exact := _exact_quotient(a, b)) is not None:
            return exact
    elif b < 0:
        return (-a) // -b
    else:
        whole = _collect((m, c // b) for m, c in _terms(a))
        a = a - whole * b
        if not isinstance(a, Dim):
            return whole
    return whole + of_factor(Factor(f"({_bracket(a)} // {_bracket(b)})", "quotient", (a, b)))


def _remainder(a: Size, b: Size) -> Size:
    return a - b * (a // b)


def _bracket(size: Size) -> str:
    return f"({size})" if " " in str(size) or "*" in str(size) else str(size)


def _positive_part(size: Size) -> Size:
    if lower_bound(size) >= 0:
        return size
    if upper_bound(size) <= 0:
        return 0
    assert isinstance(size, Dim)
    (monomial, coefficient), *rest = size.terms
    if coefficient < 0:
        return size + _positive_part(-size)
    if coefficient == 1 and len(monomial) == 1 and monomial[0].kind == "positive":
        shift = _collect(rest)
        if upper_bound(shift) <= 0:  # max(max(e, 0) - k, 0) is max(e - k, 0)
            return _positive_part(monomial[0].operands[0] + shift)
    return of_factor(Factor(f"max({size}, 0)", "positive", (size,)))


def _at_least(a: Size, b: Size) -> bool:
    if lower_bound(a - b) >= 0:
        return True
    if upper_bound(a - b) < 0:
        return False
    raise _undecided(f"{a} >= {b}", a, b)


def _undecided(question: str, *sizes: Size) -> UndecidedDimensionError:
    if lengths := describe_lengths(*sizes):
        fix = "Compare with ferrule.numpy, as in greater(n, 0), and choose with where() or cond."
        return UndecidedDimensionError(located(f"whether {question} is not known. {lengths}{fix}"))
    return UndecidedDimensionError(
        located(
            f"whether {question} depends on the sizes that the function is called with. "
            "Give that axis a fixed size in shapes=, or choose with where()."
        )
    )


def _compares_forms(frame: FrameType | None) -> bool:
    """Whether Ferrule is asking, which means forms; a user means values.

    The `__eq__` or `__hash__` of a container, `tree_map` and libraries only pass a question on.
    """
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name not in ("__eq__", "__hash__") and module != "ferrule.tree_util":
            if is_ferrules(frame):
                return True
            if module.partition(".")[0] not in _GO_BETWEENS:
                return False
        frame = frame.f_back
    return False


def never_equal(a: Size, b: Size) -> bool:
    difference = a - b
    if lower_bound(difference) > 0 or upper_bound(difference) < 0:
        return True
    common = math.gcd(*(c for monomial, c in _terms(difference) if monomial))
    return common > 1 and dict(_terms(difference)).get((), 0) % common != 0


class Dim:
    """A size that is not a plain integer. Arithmetic that cancels every name gives an `int`."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __reduce__(self) -> tuple[object, ...]:
        return Dim, (self.terms,)  # the hash of a name differs from one process to the next

    __add__ = _arithmetic("add", _add)
    __radd__ = _arithmetic("add", _add, reflected=True)
    __sub__ = _arithmetic("sub", _subtract)
    __rsub__ = _arithmetic("sub", _subtract, reflected=True)
    __mul__ = _arithmetic("mul", _multiply)
    __rmul__ = _arithmetic("mul", _multiply, reflected=True)
    __floordiv__ = _arithmetic("floordiv", _floor_divide)
    __rfloordiv__ = _arithmetic("floordiv", _floor_divide, reflected=True)
    __mod__ = _arithmetic("mod", _remainder)
    __rmod__ = _arithmetic("mod", _remainder, reflected=True)
    __truediv__ = _arithmetic("truediv")
    __rtruediv__ = _arithmetic("truediv", reflected=True)
    __lshift__ = _arithmetic("lshift", lambda a, b: a * operator.lshift(1, b))
    __rlshift__ = _arithmetic("lshift", reflected=True)
    __rshift__ = _arithmetic("rshift", lambda a, b: a // operator.lshift(1, b))
    __rrshift__ = _arithmetic("rshift", reflected=True)
    __and__ = __rand__ = _arithmetic("and_")
    __or__ = __ror__ = _arithmetic("or_")
    __xor__ = __rxor__ = _arithmetic("xor")
    __ge__ = _arithmetic("ge", _at_least)
    __le__ = _arithmetic("le", lambda a, b: _at_least(b, a))
    __gt__ = _arithmetic("gt", lambda a, b: not _at_least(b, a))
    __lt__ = _arithmetic("lt", lambda a, b: not _at_least(a, b))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """`np.int64(2) * n` and `np.minimum(n, 5)` are sizes; `np.sqrt(n)` is a traced value."""
        of_sizes = _UFUNCS.get(ufunc) if method == "__call__" and not keywords else None
        values = [x[()] if isinstance(x, np.ndarray) and not x.shape else x for x in inputs]
        if of_sizes and all(isinstance(x, (int, np.integer, Dim)) for x in values):
            return of_sizes(*map(as_size, values))
        arrays = (hooks.dimension_as_array(x) if isinstance(x, Dim) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **keywords)

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, (int, np.integer)):
            if exponent >= 0:
                return product([self] * exponent)
            exponent = float(exponent)
        if isinstance(exponent, Dim):
            return exponent.__rpow__(self)
        return hooks.dimension_as_array(self) ** exponent

    def __rpow__(self, base: Any) -> Any:
        """In Python, the sign of the exponent decides whether a power of an integer is one."""
        exponent: Any = self
        if isinstance(base, (int, Dim)) and lower_bound(self) < 0:
            if upper_bound(self) < math.inf:
                base = base * 1.0
            else:
                complaint = f"the exponent {self} is negative. Make the base a float."
                exponent += condition(self, located(complaint))
        return base ** hooks.dimension_as_array(exponent)

    def __neg__(self) -> Dim:
        return Dim(tuple((monomial, -coefficient) for monomial, coefficient in self.terms))

    def __pos__(self) -> Dim:
        return self

    def __abs__(self) -> Size:
        return maximum(self, -self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __eq__(self, other: object) -> bool:
        """Ferrule asks whether two forms are the same, and a user whether two values are."""
        if isinstance(other, Dim):
            if self.terms == other.terms:
                return True
        elif not isinstance(other, (Number, np.bool_)):
            return NotImplemented
        if _compares_forms(sys._getframe(1)):
            return False
        if not isinstance(other, Dim):
            value = complex(cast(complex, other))
            if value.imag or value.real % 1 != 0:
                return False
        if never_equal(self, other if isinstance(other, Dim) else int(value.real)):
            return False
        raise _undecided(f"{self} == {other}", self, other if isinstance(other, Dim) else 0)

    def __hash__(self) -> int:
        if not _compares_forms(sys._getframe(1)):
            raise _undecided(f"{self} is in a set or a dict", self)
        return self._hash

    def __bool__(self) -> bool:
        return bool(self > 0 or self < 0)

    def __index__(self) -> NoReturn:
        if lengths := describe_lengths(self):
            raise UndecidedDimensionError(
                located(
                    f"Python needs an integer here, but the size is {self}. {lengths}"
                    "Use x.shape[0] for len(x), and lax.scan for a loop."
                )
            )
        raise UndecidedDimensionError(
            located(
                f"Python needs an integer here, but the size {self} is symbolic. Use x.shape[0] "
                "for len(x) and lax.scan for a loop, or give that axis a fixed size in shapes=."
            )
        )

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            scale = [] if monomial and abs(coefficient) == 1 else [str(abs(coefficient))]
            text += " - " if coefficient < 0 else " + "
            text += "*".join(scale + [factor.text for factor in monomial])
        return text[3:] if text[1] == "+" else "-" + text[3:]


def symbol(name: str) -> Dim:
    """The size called `name`."""
    return of_factor(Factor(name, "name"))


_length_numbers = itertools.count(1)


def new_length(origin: str) -> Dim:
    """A size for an integer that the line `origin` computes. No other size has its name."""
    return of_factor(Factor(f"len#{next(_length_numbers)}", "name", origin=origin))


def lengths_in(*sizes: Size) -> Iterator[Factor]:
    for size in sizes:
        for monomial, _ in size.terms if isinstance(size, Dim) else ():
            for factor in monomial:
                yield from [factor] if factor.origin else lengths_in(*factor.operands)


def describe_lengths(*sizes: Size) -> str:
    """For an error, a sentence and a space for each length in `sizes`."""
    lengths = dict.fromkeys(lengths_in(*sizes))
    return "".join(f"The length {f.text} depends on values, at {f.origin}. " for f in lengths)


def as_size(value: Any) -> Size:
    return value if isinstance(value, Dim) else operator.index(value)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def maximum(a: Size, b: Size) -> Size:
    return b + _positive_part(a - b)


def minimum(a: Size, b: Size) -> Size:
    return a - _positive_part(a - b)


_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.maximum: maximum,
    np.minimum: minimum,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}


def condition(slack: Size, complaint: str) -> Size:
    """Zero; but substituting sizes that make `slack` negative raises the `complaint`."""
    if lower_bound(slack) >= 0:
        return 0
    return of_factor(Factor(f"unless({slack} < 0)", "condition", (slack,), complaint))


def when_large(size: Size) -> Size:
    """`size` without the maxima and minima that only matter while the named sizes are small."""

    def factor_value(factor: Factor) -> Size:
        operands = list(map(when_large, factor.operands))
        if factor.kind == "quotient" and operands[1] != 0:
            return operands[0] // operands[1]
        if factor.kind != "positive":
            return of_factor(factor)
        signs = {coefficient > 0 for monomial, coefficient in _terms(operands[0]) if monomial}
        if len(signs) != 1:
            return _positive_part(operands[0])
        return operands[0] if signs.pop() else 0

    if not isinstance(size, Dim):
        return size
    return sum(coefficient * product(map(factor_value, m)) for m, coefficient in size.terms)


def forms_by_case(size: Size) -> Iterator[Size]:
    """What `size` comes to as each maximum or minimum in its terms goes one way or the other."""
    open_cases = [f for monomial, _ in _terms(size) for f in monomial if f.kind == "positive"]
    if not open_cases:
        yield size
        return
    for value in (0, *open_cases[0].operands):
        chosen = {open_cases[0]: value}
        terms = (c * product(chosen.get(f, of_factor(f)) for f in m) for m, c in _terms(size))
        yield from forms_by_case(sum(terms))


def lower_bound(size: Size) -> float:
    """A number that `size` is never below; minus infinity if none is found."""
    if not isinstance(size, Dim):
        return size
    termwise = sum(_term_lower_bound(*term) for term in size.terms)
    # Opening a factor up lets it cancel against the other terms, as in n - n // 2.
    for monomial, coefficient in sorted(size.terms, key=lambda term: term[1]):
        if len(monomial) != 1:
            continue
        (factor,) = monomial
        rest = size - coefficient * of_factor(factor)
        if factor.kind == "positive":
            cases = lower_bound(rest), lower_bound(rest + coefficient * factor.operands[0])
            return max(termwise, max(cases) if coefficient > 0 else min(cases))
        if factor.kind == "quotient" and isinstance(divisor := factor.operands[1], int):
            rounding = max(coefficient, 0) * (divisor - 1)
            scaled = lower_bound(divisor * rest + coefficient * factor.operands[0]) - rounding
            return max(termwise, -(-scaled // divisor)) if scaled > -math.inf else termwise
    return termwise


def upper_bound(size: Size) -> float:
    return -lower_bound(-size)


def _term_lower_bound(monomial: Monomial, coefficient: int) -> float:
    if not monomial:
        return coefficient
    signed = any(f.kind == "quotient" and min(map(lower_bound, f.operands)) < 0 for f in monomial)
    return -math.inf if signed or coefficient < 0 else 0


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with names replaced by their `values`; other names stay."""

    def factor_value(factor: Factor) -> Size:
        if factor.kind == "name":
            return values.get(factor.text, of_factor(factor))
        operands = [substitute(operand, values) for operand in factor.operands]
        if factor.kind == "positive":
            return _positive_part(operands[0])
        if factor.kind == "condition":
            given = ", ".join(f"{name} = {value}" for name, value in values.items())
            if upper_bound(operands[0]) < 0:
                raise ShapeError(f"{factor.complaint} This call has {given}.")
            return condition(operands[0], factor.complaint)
        return 0 if operands[1] == 0 else operands[0] // operands[1]

    if not isinstance(size, Dim):
        return size
    return sum(coefficient * product(map(factor_value, m)) for m, coefficient in size.terms)


def name_of(size: Size) -> str | None:
    """The name of a size that is nothing but a name."""
    if isinstance(size, Dim) and size == symbol(text := size.terms[0][0][0].text):
        return text if size.terms[0][0][0].kind == "name" else None
    return None


class _AllNominal(dict[str, Size]):
    def get(self, name: str, default: Any = None) -> Size:
        return _NOMINAL_SIZE


_ALL_NOMINAL: Mapping[str, Size] = _AllNominal()


def nominal(size: Size) -> int:
    """A size to base a cost on. A guess about speed is harmless; nothing else may rely on it."""
    try:
        return size if isinstance(size, int) else int(substitute(size, _ALL_NOMINAL))
    except ShapeError:  # the guess fails a condition that the real sizes must meet
        return _NOMINAL_SIZE
