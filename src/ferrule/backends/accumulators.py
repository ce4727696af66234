"""Adding the cotangent of an array that an inner loop or a branch indexes into its total, in place.

Transposing gives that cotangent as a new array, zero but for a few elements, which is then added
whole. Here the inner loop starts from the sum so far instead, and each branch adds to that sum.
The masks of cotangents are treated alike, since adding booleans is `or`.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from ferrule import primitives as prims
from ferrule.control.call import inline_calls
from ferrule.core.primitive import Primitive
from ferrule.core.program import Atom, Constant, Equation, Program, Var, all_equations, rebuild
from ferrule.core.types import BOOL
from ferrule.primitives.logic import kept_p
from ferrule.transforms.higher_order import wiring_of


def thread_sums(program: Program) -> Program:
    """Inner programs are left for the simplifier to bring here in their turn."""
    has_regions = any(map(wiring_of, program.equations))
    if not has_regions or not any(e.primitive is prims.add_any for e in all_equations(program)):
        return program
    program = inline_calls(program)
    while threaded := _Sums(program).with_one_threaded():
        program = threaded
    return program


def _addition(x: Atom) -> Primitive:
    return prims.bitwise_or if x.type.dtype == BOOL else prims.add_any


def _add(x: Atom, y: Atom, like: Equation) -> Equation:
    return Equation(_addition(x), [x, y], [Var(x.type)], {}, like.source)


class _Sums:
    def __init__(self, program: Program) -> None:
        self._program, equations = program, program.equations
        self._uses = Counter([*program.outputs, *(x for e in equations for x in e.inputs)])
        self._times: dict[Atom, int] = {x: n for n, e in enumerate(equations) for x in e.outputs}
        self._inside = functools.cache(_Sums)

    def _producer(self, x: Atom) -> Equation | None:
        return self._program.equations[self._times[x]] if x in self._times else None

    def _is_sum(self, equation: Equation) -> bool:
        return bool(equation.inputs) and (
            equation.primitive is _addition(equation.inputs[0])
            and equation.inputs[0].type == equation.inputs[1].type
        )

    def _terms(self, total: Equation, parts: set[Equation]) -> Iterator[Atom]:
        """What `total` adds up. The additions on the way are put in `parts`."""
        pending = [total]
        while pending:
            parts.add(equation := pending.pop())
            for x in equation.inputs:
                if self._uses[x] == 1 and (inner := self._producer(x)) and self._is_sum(inner):
                    pending.append(inner)
                else:
                    yield x

    def _is_zero(self, x: Atom) -> bool:
        if (equation := self._producer(x)) and equation.primitive is prims.broadcast_in_dim_p:
            x = equation.inputs[0]
        return isinstance(x, Constant) and not x.array.values.any()

    def _is_sparse(self, x: Atom) -> bool:
        """Whether `x` is zero but for some pieces."""
        if self._is_zero(x):
            return True
        if (equation := self._producer(x)) is None or self._uses[x] > 1:
            return False
        if self._is_sum(equation):
            return all(map(self._is_sparse, self._terms(equation, set())))
        if equation.primitive in (prims.update_slice_p, prims.scatter_p):
            is_piece = len(equation.inputs) > 2 or 1 in equation.inputs[1].type.shape
            return is_piece and self._is_zero(equation.inputs[0])
        if (wiring := wiring_of(equation)) is None:
            return False
        result, (body, *_) = equation.outputs.index(x), wiring.regions
        if wiring.carry is None:
            return all(self._inside(p)._is_sparse(p.outputs[result]) for p in wiring.regions)
        return any(
            self._is_zero(equation.inputs[wiring.first + at])
            and self._inside(body)._only_adds_to(body.inputs[at], body.outputs[result])
            and not (wiring.test and self._inside(wiring.test)._uses[wiring.test.inputs[at]])
            for at in wiring.carry[result : result + 1]
        )

    def _only_adds_to(self, before: Var, after: Atom) -> bool:
        equation = self._producer(after)
        if equation is None or not self._is_sum(equation):
            return False
        terms = list(self._terms(equation, set()))
        is_private = before in terms and self._uses[before] == self._uses[after] == 1
        return is_private and all(x is before or self._is_sparse(x) for x in terms)

    def with_one_threaded(self) -> Program | None:
        """The program with the terms of one sum added in order, through what computes them."""
        seen: set[Equation] = set()
        for total in reversed(self._program.equations):
            if total in seen or not self._is_sum(total) or not total.outputs[0].type.shape:
                continue
            parts: set[Equation] = set()
            terms = sorted(self._terms(total, parts), key=lambda x: self._times.get(x, -1))
            seen |= parts
            holders = {
                x: equation
                for earlier, x in pairwise(terms)
                if (equation := self._producer(x)) and wiring_of(equation)
                if self._producer(earlier) is not equation and self._is_sparse(x)
            }
            if holders:
                return self._threaded(total, parts, terms, holders)
        return None

    def _threaded(
        self,
        total: Equation,
        parts: set[Equation],
        terms: list[Atom],
        holders: dict[Atom, Equation],
    ) -> Program:
        replaced: dict[Equation, list[Equation]] = {part: [] for part in parts}
        additions: list[Equation] = []
        so_far = terms[0]
        for term in terms[1:]:
            if term in holders:
                replaced[holders[term]] = [*additions, _adding_to(so_far, holders[term], term)]
                so_far, additions = term, []
            else:
                additions.append(_add(so_far, term, total))
                so_far = additions[-1].outputs[0]
        replaced[total] = [*additions, Equation(kept_p, [so_far], total.outputs, {}, total.source)]
        equations = [new for old in self._program.equations for new in replaced.get(old, [old])]
        return Program(self._program.inputs, equations, self._program.outputs)


def _adding_to(total: Atom, equation: Equation, term: Atom) -> Equation:
    """A loop or a branch whose result `term` has `total` added to it."""
    inputs, params, result = list(equation.inputs), equation.params, equation.outputs.index(term)

    def adding(branch: Program) -> Program:
        given, outputs = Var(total.type), list(branch.outputs)
        addition = _add(given, outputs[result], equation)
        outputs[result] = addition.outputs[0]
        return Program([*branch.inputs, given], [*branch.equations, addition], outputs)

    wiring = wiring_of(equation)
    assert wiring is not None
    if wiring.carry is None:
        inputs, params = [*inputs, total], rebuild(params, adding)
    else:
        inputs[wiring.first + wiring.carry[result]] = total
    return Equation(equation.primitive, inputs, equation.outputs, params, equation.source)
