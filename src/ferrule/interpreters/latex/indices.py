"""Terms, and how one element of each is written in index notation.

Writing starts from the indices of a line's left side and works inwards: a transpose permutes
them, a slice shifts them, and a contraction adds one and sums over it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ferrule.extend import Params, Size
from ferrule.interpreters.latex import notation as tex
from ferrule.interpreters.latex.notation import Formula, Level

Shape = tuple[Size, ...]


@dataclass(eq=False)
class Symbol:
    """A name, with the lines that define it. One of our own has only a `stem` until the end."""

    text: str = ""
    stem: str = ""
    arguments: Sequence[Term] = ()
    lines: list[Line] = field(default_factory=list)


@dataclass(eq=False)
class Term:
    """An array of `shape`: the result of the operation called `kind`, or a "symbol" or "number"."""

    kind: str
    shape: Shape
    operands: Sequence[Term] = ()
    params: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.size: int = 1 + sum(operand.size for operand in self.operands)

    @property
    def unnamed(self) -> Term:
        """The formula that this stands for, if it is a part of one that was given a line."""
        symbol = self.params.get("symbol")
        return symbol.lines[0].right if symbol and symbol.stem == "u" else self

    def symbols(self) -> Iterator[Symbol]:
        if self.kind == "symbol":
            yield self.params["symbol"]
        for operand in self.operands:
            yield from operand.symbols()


class Line(NamedTuple):
    left: Term
    right: Term


class Index(NamedTuple):
    """`scale * letter + offset`; with no letter, a number."""

    letter: str = ""
    scale: int = 1
    offset: int = 0

    def moved(self, scale: int, offset: int) -> Index:
        return Index(self.letter, self.scale * scale, self.offset * scale + offset)

    def __str__(self) -> str:
        if not self.letter:
            return str(self.offset)
        term = self.letter if abs(self.scale) == 1 else f"{abs(self.scale)}{self.letter}"
        if self.scale < 0:
            return f"{self.offset or ''}-{term}"
        return f"{term}{self.offset:+}" if self.offset else term


Indices = Sequence[Index]


def _subscript(indices: Indices) -> str:
    texts = list(map(str, indices))
    return "_{" + ("" if all(re.fullmatch("[a-z]", x) for x in texts) else ",").join(texts) + "}"


class Writer(NamedTuple):
    """Writes terms where the letters in `taken` already mean something, and some have `names`."""

    taken: frozenset[str]
    names: dict[Term, Term]

    def fresh(self, count: int) -> tuple[list[Index], Writer]:
        """New indices, and the writer for where they are in use."""
        letters = itertools.chain("ijklmnpqr", (f"i_{{{n}}}" for n in itertools.count(1)))
        chosen = list(itertools.islice((x for x in letters if x not in self.taken), count))
        return [Index(letter) for letter in chosen], self._replace(taken=self.taken.union(chosen))

    def line(self, line: Line) -> str:
        """Later lines use this one's left side in place of its right, unless it is in a loop."""
        left, right = line
        indices, inner = self.fresh(len(left.shape))
        sign = r"\sim" if right.kind == "uniform" else "="
        text = f"{inner.write(left, indices)} &{sign} {inner.write(right, indices)}"
        if left.kind == "symbol" and not left.params["steps"] and right.operands:
            self.names.setdefault(right, left)
        return text

    def write(self, term: Term, at: Indices) -> Formula:
        """The element of `term` at these indices. A scalar has the same one everywhere."""
        term, at = self.names.get(term, term), at if term.shape else ()
        if term.kind in _STRUCTURED:
            return _STRUCTURED[term.kind](self, term, at)
        return _ELEMENTWISE[term.kind](*(self.write(x, at) for x in term.operands))


def has_form(name: str, operands: Sequence[Term], shape: Shape, params: Params) -> bool:
    """Whether the built-in primitive called `name` can be written in index notation here."""
    if name == "reshape":
        return [n for n in operands[0].shape if n != 1] == [n for n in shape if n != 1]
    if name == "slice":
        return all(start is None or isinstance(start, int) for start in params["starts"])
    if name == "solve":  # of a stack of matrices: `equations` builds the term for a single one
        return False
    if name == "rev":
        return all(isinstance(size, int) for size in shape)
    return name in _STRUCTURED or name in _ELEMENTWISE


def _symbol(writer: Writer, term: Term, at: Indices) -> Formula:
    symbol, steps = term.params["symbol"], term.params.get("steps")
    text = symbol.text
    scripts = re.sub(r"\\[_^]|\\text\{'\}", "", text)
    raised = "^" in scripts or "'" in scripts
    if (at and "_" in scripts) or (steps and raised):
        text = f"{{{text}}}"
    text += f"^{{({','.join(steps)})}}" if steps else ""
    text += _subscript(at) if at else ""
    if symbol.arguments:
        return tex.call(text, *(writer.write(x, ()) for x in symbol.arguments))
    return Formula(text, Level.POWER if raised or steps else Level.ATOM)


def _function(writer: Writer, term: Term, at: Indices) -> Formula:
    """An operation with no form of its own. Unless it is elementwise it takes whole arrays."""
    whole = not term.params["elementwise"]
    arguments = [writer.write(x, () if whole else at) for x in term.operands]
    text = tex.call(term.params["name"], *arguments, *term.params["options"]).text
    return Formula(text + _subscript(at) if whole and at else text)


def _broadcast(writer: Writer, term: Term, at: Indices) -> Formula:
    (x,) = term.operands
    pairs = zip(x.shape, term.params["broadcast_dimensions"], strict=True)
    return writer.write(x, [at[axis] if n == term.shape[axis] else Index() for n, axis in pairs])


def _reshape(writer: Writer, term: Term, at: Indices) -> Formula:
    (x,) = term.operands
    kept = (index for index, size in zip(at, term.shape, strict=True) if size != 1)
    return writer.write(x, [Index() if size == 1 else next(kept) for size in x.shape])


def _transpose(writer: Writer, term: Term, at: Indices) -> Formula:
    places = dict(zip(term.params["permutation"], at, strict=True))
    return writer.write(term.operands[0], [places[axis] for axis in range(len(at))])


def _reverse(writer: Writer, term: Term, at: Indices) -> Formula:
    axes = term.params["axes"]
    moved = [i.moved(-1, term.shape[axis] - 1) if axis in axes else i for axis, i in enumerate(at)]
    return writer.write(term.operands[0], moved)


def _as_index(formula: Formula) -> Index:
    if formula.text.isdigit():
        return Index(offset=int(str(formula)))
    simple = formula.level >= Level.POWER and not formula.negative
    return Index(formula.text if simple else tex.bracketed(str(formula)))


def _slice(writer: Writer, term: Term, at: Indices) -> Formula:
    x, *traced = term.operands
    remaining, moved = iter(traced), []
    for index, start, stride in zip(at, term.params["starts"], term.params["strides"], strict=True):
        index = index.moved(stride, start or 0)
        if start is None:
            index = _as_index(tex.add(writer.write(next(remaining), ()), Formula(str(index))))
        moved.append(index)
    return writer.write(x, moved)


def _gather(writer: Writer, term: Term, at: Indices) -> Formula:
    x, *positions = term.operands
    count = len(positions[0].shape)
    return writer.write(
        x, [*(_as_index(writer.write(p, at[:count])) for p in positions), *at[count:]]
    )


def _dot(writer: Writer, term: Term, at: Indices) -> Formula:
    summed, batch = term.params["dimension_numbers"]
    new, inner = writer.fresh(len(summed[0]))
    free = iter(at[len(batch[0]) :])
    factors = []
    for side, x in enumerate(term.operands):
        known = dict(zip(summed[side], new, strict=True)) | dict(zip(batch[side], at, strict=False))
        own = [known[axis] if axis in known else next(free) for axis in range(len(x.shape))]
        factors.append(inner.write(x, own))
    product = tex.multiply(*factors)
    return tex.big_operator(r"\sum", ",".join(map(str, new)), product) if new else product


def _solution(writer: Writer, term: Term, at: Indices) -> Formula:
    matrix, b = term.operands
    inverse = tex.power(writer.write(matrix, ()), Formula("-1"))
    (summed,), inner = writer.fresh(1)

    def entry(column: Index) -> Formula:
        own = [column, at[0]] if term.params["transpose"] else [at[0], column]
        return Formula(tex.bracketed(inverse.text) + _subscript(own))

    side = inner.write(b, [summed, at[1]])
    if str(side) == rf"\left[{summed} = {at[1]}\right]":  # the identity matrix
        return entry(at[1])
    return tex.big_operator(r"\sum", str(summed), tex.multiply(entry(summed), side))


def _reduction(sign: str) -> Callable[[Writer, Term, Indices], Formula]:
    def write(writer: Writer, term: Term, at: Indices) -> Formula:
        (x,), axes = term.operands, term.params["axes"]
        new, inner = writer.fresh(sum(x.shape[axis] != 1 for axis in axes))
        reduced, kept = iter(new), iter(at)
        own = [
            next(kept) if axis not in axes else Index() if size == 1 else next(reduced)
            for axis, size in enumerate(x.shape)
        ]
        body = inner.write(x, own)
        return tex.big_operator(sign, ",".join(map(str, new)), body) if new else body

    return write


def _norm(writer: Writer, term: Term, at: Indices) -> Formula:
    (x,) = term.operands
    squares = Term("integer_pow", x.shape, [x], {"y": 2})
    total = Term("reduce_sum", term.shape, [squares], term.params)
    return writer.write(Term("sqrt", term.shape, [total]), at)


def _running(sign: str) -> Callable[[Writer, Term, Indices], Formula]:
    def write(writer: Writer, term: Term, at: Indices) -> Formula:
        axis, bound = term.params["axis"], r"\geq" if term.params["reverse"] else r"\leq"
        (new,), inner = writer.fresh(1)
        body = inner.write(term.operands[0], [*at[:axis], new, *at[axis + 1 :]])
        return tex.big_operator(sign, f"{new} {bound} {at[axis]}", body)

    return write


def _switch(writer: Writer, term: Term, at: Indices) -> Formula:
    index, *values = term.operands
    first, *others = (writer.write(x, at) for x in values)
    if index.kind == "indicator" and len(others) == 1:
        return tex.cases([(others[0], writer.write(index.operands[0], ()))], first)
    chosen = writer.write(index, ()).within(Level.SUM)
    signs = ["="] * (len(others) - 1) + [r"\geq"]
    return tex.cases([(x, f"{chosen} {signs[n]} {n + 1}") for n, x in enumerate(others)], first)


def _first_step(writer: Writer, term: Term, at: Indices) -> Formula:
    test = writer.write(term.operands[0], ()).within(Level.SUM)
    return Formula(rf"\min \left\{{ {term.params['step']} : \neg {test} \right\}}")


def _iota(writer: Writer, term: Term, at: Indices) -> Formula:
    letter, scale, offset = at[0]
    start = Formula(str(abs(offset)), negative=offset < 0)
    if not letter:
        return start
    stride = Formula(str(abs(scale)), negative=scale < 0)
    return tex.add(tex.multiply(stride, Formula(letter)), start)


_STRUCTURED: dict[str, Callable[[Writer, Term, Indices], Formula]] = {
    # Kinds of our own.
    "symbol": _symbol,
    "number": lambda writer, term, at: tex.number(term.params["value"]),
    "function": _function,
    "row": lambda writer, term, at: writer.write(term.operands[0], [term.params["step"], *at]),
    "switch": _switch,
    "uniform": lambda writer, term, at: Formula(r"\mathcal{U}(0, 1)"),
    "diagonal": lambda writer, term, at: writer.write(term.operands[0], [*at, *at]),
    "first step": _first_step,
    # Primitives.
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "rev": _reverse,
    "slice": _slice,
    "gather": _gather,
    "iota": _iota,
    "dot_general": _dot,
    "solve": _solution,
    "reduce_sum": _reduction(r"\sum"),
    "reduce_prod": _reduction(r"\prod"),
    "reduce_max": _reduction(r"\max"),
    "reduce_min": _reduction(r"\min"),
    "norm": _norm,
    "cumsum": _running(r"\sum"),
    "cumprod": _running(r"\prod"),
    "integer_pow": lambda writer, term, at: tex.power(
        writer.write(term.operands[0], at), Formula(str(term.params["y"]))
    ),
}


def _calling(name: str) -> Callable[..., Formula]:
    return lambda *arguments: tex.call(name, *arguments)


def _between(left: str, right: str, level: Level = Level.ATOM) -> Callable[[Formula], Formula]:
    return lambda x: Formula(f"{left}{x}{right}", level)


def _infix(sign: str, level: Level = Level.RELATION) -> Callable[[Formula, Formula], Formula]:
    return lambda a, b: tex.infix(sign, level, a, b)


_ONE, _E = Formula("1"), Formula("e")

_ELEMENTWISE: dict[str, Callable[..., Formula]] = {
    "neg": tex.negate,
    "add": tex.add,
    "add_any": tex.add,
    "sub": lambda a, b: tex.add(a, tex.negate(b)),
    "mul": tex.multiply,
    "along": lambda at_origin, unit, t: tex.multiply(t, unit),
    **dict.fromkeys(["sech_squared", "tanh_derivative"], _calling(r"\operatorname{sech}^2")),
    "logistic_derivative": _calling(r"\sigma'"),
    "div": tex.divide,
    "pow": tex.power,
    "exp": lambda x: tex.power(_E, x),
    "exp2": lambda x: tex.power(Formula("2"), x),
    "expm1": lambda x: tex.add(tex.power(_E, x), tex.negate(_ONE)),
    "log1p": lambda x: tex.call(r"\log", tex.add(_ONE, x)),
    "logaddexp": lambda a, b: tex.call(r"\log", tex.add(tex.power(_E, a), tex.power(_E, b))),
    "log2": _calling(r"\log_2"),
    "log10": _calling(r"\log_{10}"),
    "is_finite": _calling(r"\operatorname{finite}"),
    "logistic": _calling(r"\operatorname{sigmoid}"),
    "sqrt": _between(r"\sqrt{", "}", Level.POWER),
    "cbrt": _between(r"\sqrt[3]{", "}", Level.POWER),
    "abs": _between(r"\left|", r"\right|"),
    "floor": _between(r"\left\lfloor ", r"\right\rfloor"),
    "ceil": _between(r"\left\lceil ", r"\right\rceil"),
    "conj": _between(r"\overline{", "}"),
    "indicator": _between(r"\left[", r"\right]"),
    "select": lambda chosen, a, b: tex.cases([(a, chosen)], b),
    "eq": _infix("="),
    "ne": _infix(r"\neq"),
    "lt": _infix("<"),
    "le": _infix(r"\leq"),
    "gt": _infix(">"),
    "ge": _infix(r"\geq"),
    "and": _infix(r"\wedge", Level.LOGIC),
    "or": _infix(r"\vee", Level.LOGIC),
    "not": lambda x: Formula(rf"\neg {x.within(Level.POWER)}", Level.SUM),
    "log": _calling(r"\log"),
    "max": lambda a, b: tex.extreme(r"\max", r"-\infty", a, b),
    "min": lambda a, b: tex.extreme(r"\min", r"\infty", a, b),
    **{name + h: _calling("\\" + name + h) for name in ("sin", "cos", "tan") for h in ("", "h")},
    **{"a" + name: _calling(r"\arc" + name) for name in ("sin", "cos", "tan")},
}
