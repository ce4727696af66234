"""`tex_var` and `to_latex`: an interpreter whose note for each array is the term that gives it."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ferrule import Array, Primitive, ShapedArray, eval_program, eval_shape, lax, tree_util
from ferrule import numpy as xp
from ferrule.errors import located
from ferrule.extend import Interpreter, Marker, Noted, Params, Program
from ferrule.interpreters.arguments import leaf_names, with_most_traced
from ferrule.interpreters.latex.indices import Index, Line, Shape, Symbol, Term, Writer, has_form
from ferrule.interpreters.latex.notation import escape, name_of
from ferrule.interpreters.latex.tidying import is_random, tidied

# A term with more parts than this gets a line of its own, since a term that is used twice is
# written twice.
_LARGEST_TERM = 40
# So does a choice with more parts than this, since cases inside other formulas are hard to read.
_LARGEST_INNER_CHOICE = 8
# For values that we name: parts of formulas, constants, carries, stacked rows and draws.
_LETTERS = {"u": "uvw", "C": "CDE", "c": "cs", "y": "yz", "r": (r"\xi", r"\eta", r"\zeta")}
_UNWRITTEN = ("stop_gradient", "check_bounds")


def _derivative(params: Params, backward: bool) -> Params:
    if backward:
        return params | {"name": r"\delta " + params["name"], "is_alias": False}
    return params | {"name": "d" + params["name"]}


_tex_var_p = Marker("tex_var", derivative=_derivative)


def tex_var(x: Any, name: str, is_alias: bool = False, depends_on: object = ()) -> Any:
    """`x`, which `to_latex` calls by the LaTeX `name` and gives a line, unless it `is_alias`.

    The arrays in `depends_on` are shown as its arguments, as in `h(x, t)`.
    """
    if not isinstance(name, str) or not name.strip():
        raise TypeError(located(f'tex_var needs LaTeX for a name, such as "h", not {name!r:.60}.'))
    if not _tex_var_p.heard:
        return x
    arrays = x if isinstance(x, (int, float, complex, Array)) else xp.asarray(x)
    others = tree_util.tree_leaves(depends_on)
    return _tex_var_p.mark(arrays, *others, name=name, is_alias=bool(is_alias))[0]


class Latex(str):
    """An `aligned` environment, which a notebook renders."""

    def _repr_latex_(self) -> str:
        return f"$$\n{self}\n$$"


def _term(symbol: Symbol, shape: Shape, steps: Sequence[str] = ()) -> Term:
    return Term("symbol", tuple(shape), (), {"symbol": symbol, "steps": tuple(steps)})


def _widens(before: Array, after: Array) -> bool:
    return after.dtype.kind in "fc" or np.can_cast(before.dtype, after.dtype)


class _Equations(Interpreter):
    """Serves one call of `to_latex`."""

    name = "to_latex"
    check_types = False
    markers = (_tex_var_p,)

    def __init__(self, arguments: Sequence[str]) -> None:
        self.arguments = arguments
        self.lines: list[Line] = []
        self.wanted: list[Term] = []
        self.steps: tuple[str, ...] = ()  # the letter of each loop that is being written
        self._names: dict[tuple[Term, tuple[str, ...]], Term] = {}
        self._constants: dict[int, tuple[Array, Term]] = {}

    def note(self, array: Array) -> Term:
        try:
            values = np.unique(np.asarray(array))
        except TypeError:  # a value traced further out
            values = np.empty(0)
        if len(values) == 1:
            return Term("number", array.shape, (), {"value": values[0]})
        unnamed = _term(Symbol(stem="C"), array.shape)
        return self._constants.setdefault(id(array), (array, unnamed))[1]

    def define(self, left: Term, right: Term) -> Term:
        self.lines.append(Line(left, right))
        next(left.symbols()).lines.append(self.lines[-1])
        return left

    def _named(self, term: Term) -> Term:
        if term.kind in ("symbol", "number") and not (term.kind == "number" and term.shape):
            return term
        if (term, self.steps) not in self._names:
            left = _term(Symbol(stem="u"), term.shape, self.steps)
            self._names[term, self.steps] = self.define(left, term)
        return self._names[term, self.steps]

    def _with_small_operands(self, term: Term) -> Term:
        operands = list(map(self._without_large_choice, term.operands))
        return term if operands == list(term.operands) else replace(term, operands=operands)

    def _without_large_choice(self, term: Term) -> Term:
        if term.kind not in ("select", "switch") or term.size <= _LARGEST_INNER_CHOICE:
            return term
        if 1 not in term.shape:
            return self._named(term)
        squeezed = Term("reshape", tuple(n for n in term.shape if n != 1), [term])
        return Term("reshape", term.shape, [self._named(squeezed)])

    def enters(self, primitive: Primitive) -> bool:
        return primitive not in (lax.cond_p, lax.scan_p, lax.while_p, lax.linear_solve_p)

    def apply(self, primitive: Primitive, operands: list[Noted], params: Params) -> list[Noted]:
        results = super().apply(primitive, operands, params)
        terms = [x.note for x in operands]
        if primitive is _tex_var_p:
            made = [self._variable(terms[0], terms[1:-1], params), *terms[1:-1]]
        elif primitive is lax.cond_p:
            branches = [self._inside(branch, terms[1:]) for branch in params["branches"]]
            choices = zip(*branches, strict=True)
            made = [Term("switch", values[0].shape, [terms[0], *values]) for values in choices]
        elif primitive is lax.scan_p or primitive is lax.while_p:
            made = self._loop(terms, params, results, primitive is lax.while_p)
        elif primitive is lax.convert_element_type_p and operands[0].array.dtype == bool:
            made = [Term("indicator", terms[0].shape, terms)]
        elif primitive is lax.convert_element_type_p and _widens(operands[0].array, results[0]):
            made = terms
        elif (
            primitive is lax.bitcast_convert_type_p
            and results[0].dtype.kind == "f"
            and is_random(terms[0])
        ):
            made = [self._uniform(terms[0].shape)]
        else:
            made = self._operation(primitive, terms, params, results)
        made = [self._named(term) if term.size > _LARGEST_TERM else term for term in made]
        return list(map(Noted, results, made))

    def _uniform(self, shape: Shape) -> Term:
        """Random bits become a float from 1 to 2, and all the real samplers start from that."""
        draw = self.define(_term(Symbol(stem="r"), shape, self.steps), Term("uniform", shape))
        return Term("add", shape, [draw, self.note(xp.ones(()))])

    def _variable(self, value: Term, others: list[Term], params: Params) -> Term:
        symbol = Symbol(params["name"], arguments=list(map(self._named, others)))
        term = _term(symbol, value.shape, self.steps)
        if not params["is_alias"]:
            self.wanted.append(self.define(term, value))
        return term

    def _operation(
        self, primitive: Primitive, terms: list[Term], params: Params, results: list[Array]
    ) -> list[Term]:
        name = primitive.name
        if primitive.builtin and len(results) == 1:
            if name == "seldom":  # the usual formula comes last
                return terms[-1:]
            if name == "with_derivative_of":  # two formulas for one value
                return [min(reversed(terms), key=lambda term: term.unnamed.size)]
            if name in _UNWRITTEN:
                return terms[:1]
            shape = results[0].shape
            if name == "solve" and len(shape) == 2:
                return [Term(name, shape, [self._named(terms[0]), terms[-1]], params)]
            if has_form(name, terms, shape, params):
                term = Term(name, shape, terms, params)
                return [self._with_small_operands(tidied(term))]
        terms = list(map(self._without_large_choice, terms))
        if not primitive.elementwise:
            terms = [self._named(term) if term.shape else term for term in terms]
        suffixes = [f"_{{{n}}}" if len(results) > 1 else "" for n in range(len(results))]
        return [
            self._function(primitive, terms, params, result.shape, suffix)
            for result, suffix in zip(results, suffixes, strict=True)
        ]

    def _function(
        self,
        primitive: Primitive,
        terms: list[Term],
        params: Params,
        shape: Shape,
        suffix: str = "",
    ) -> Term:
        shown = (int, float, str, tuple, np.dtype)
        options = [f"{key}={x}" for key, x in params.items() if isinstance(x, shown)]
        details = {
            "name": rf"\operatorname{{{escape(primitive.name)}}}{suffix}",
            "options": [rf"\mathrm{{{escape(text)}}}" for text in options if len(text) < 40],
            "elementwise": primitive.elementwise,
        }
        return Term("function", shape, terms, details | {"primitive": primitive})

    def _inside(self, program: Program, terms: Sequence[Term]) -> list[Term]:
        """The terms of an inner program's outputs, given those of its inputs."""
        arrays = [xp.zeros(var.type.shape, var.type.dtype) for var in program.inputs]
        run = self.run(functools.partial(eval_program, program), *map(Noted, arrays, terms))
        return [x.note for x in run.result]

    def _loop(
        self, terms: list[Term], params: Params, results: list[Array], is_while: bool
    ) -> list[Term]:
        """A recurrence: lines for the first carry, for the next one, and for each stacked row."""
        start, outer = params["num_consts"], self.steps
        count = len(terms) - start if is_while else params["num_carry"]
        consts, first, xs = terms[:start], terms[start:][:count], terms[start + count :]
        primes = "'" * (len(outer) + any(name in ("t", "T") for name in self.arguments))
        step = "t" + primes
        symbols, steps_taken = [Symbol(stem="c") for _ in first], Symbol("T" + primes)
        last = steps_taken.text if is_while else escape(str(params["length"]))
        times = ["0", step, step + "+1", last]
        begin, before, after, end = (
            [_term(c, x.shape, (*outer, time)) for c, x in zip(symbols, first, strict=True)]
            for time in (times[::-1] if params.get("reverse") else times)
        )

        def row(term: Term) -> Term:
            return Term("row", term.shape[1:], [term], {"step": Index(step)})

        for left, right in zip(begin, first, strict=True):
            self.define(left, right)
        self.steps = (*outer, step)
        made = self._inside(params["body"], [*consts, *before, *map(row, xs)])
        ys = [_term(Symbol(stem="y"), result.shape, outer) for result in results[count:]]
        for left, right in zip([*after, *map(row, ys)], made, strict=True):
            self.define(left, right)
        if is_while:
            test = self._inside(params["cond"], [*consts, *before])
            self.define(_term(steps_taken, (), outer), Term("first step", (), test, {"step": step}))
            for symbol in symbols:
                symbol.lines += steps_taken.lines
        self.steps = outer
        return end + ys

    def written(self) -> list[str]:
        """The lines of the wanted terms and of all that they use, in the order of computation."""
        used: dict[Symbol, None] = {}
        pending = [symbol for term in self.wanted for symbol in term.symbols()]
        while pending:
            if (symbol := pending.pop()) not in used:
                used[symbol] = None
                for term in (*symbol.arguments, *itertools.chain(*symbol.lines)):
                    pending += term.symbols()
        lines = [line for line in self.lines if next(line.left.symbols()) in used]
        in_order = dict.fromkeys(s for line in lines for term in line for s in term.symbols())
        _name_our_symbols([*in_order, *(symbol for symbol in used if symbol not in in_order)])
        return list(map(Writer(frozenset(symbol.text for symbol in used), {}).line, lines))


def _name_our_symbols(symbols: Sequence[Symbol]) -> None:
    """Give each a letter of its own. When those run out, numbers follow."""
    taken = {symbol.text for symbol in symbols}
    for stem, letters in _LETTERS.items():
        family = [symbol for symbol in symbols if symbol.stem == stem]
        numbered = (name_of(f"{stem}{n + 1}") for n in range(len(family) + len(taken)))
        free = (text for text in itertools.chain(letters, numbered) if text not in taken)
        for symbol in family:
            symbol.text = next(free)


def _result_name(f: Callable[..., Any]) -> str:
    # grad(loss) has the name of loss, which its result is not.
    if inspect.isfunction(f) and hasattr(f, "__wrapped__"):
        return "out"
    if hasattr(f, "__wrapped__"):
        return _result_name(f.__wrapped__)
    name = getattr(f, "__name__", "f")
    return "f" if re.search("[<>]", name) else name


def to_latex(f: Callable[..., Any], /, *args: object, **kwargs: object) -> Latex:
    """What `f` computes from arguments like these, as equations in index notation.

    There is a line for each `tex_var` and each result. An argument may be a `ShapeDtypeStruct`.
    """
    if not callable(f):
        raise TypeError(located(f"to_latex takes a function, not {f!r:.60}. Do not call it."))
    names = leaf_names(f, args, kwargs)
    leaves, tree = tree_util.tree_flatten((args, kwargs))

    def write(equations: _Equations, arrays: dict[int, Any]) -> None:
        noted = {
            n: Noted(x, _term(Symbol(name_of(names[n])), np.shape(x))) for n, x in arrays.items()
        }
        given: Any = tree.unflatten([noted.get(n, leaf) for n, leaf in enumerate(leaves)])
        result = equations.run(f, *given[0], **given[1]).result
        found = tree_util.tree_leaves_with_path(result, is_leaf=lambda x: isinstance(x, Noted))
        for path, x in found:
            if isinstance(x, Noted) and x.note not in equations.wanted:
                parts = [_result_name(f), *(tree_util.keystr((k,), simple=True) for k in path)]
                left = _term(Symbol(name_of(".".join(parts))), x.array.shape)
                equations.wanted.append(equations.define(left, x.note))

    def lines(traced: dict[int, Any]) -> list[str]:
        equations = _Equations(names)
        abstract = {n: x for n, x in traced.items() if isinstance(x, ShapedArray)}
        eval_shape(lambda stand_ins: write(equations, traced | stand_ins), abstract)
        return equations.written()

    body = " \\\\\n".join(with_most_traced(lines, leaves))
    return Latex("\\begin{aligned}\n" + body + "\n\\end{aligned}")
