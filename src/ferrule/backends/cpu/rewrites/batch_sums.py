"""Sums over a batch of products, taken inside the products.

Under `vmap`, a custom backward rule finds each example's own gradient of the shared weights, and
they are summed at the very end. A loop in that rule then carries a matrix for every example, and
adds an outer product to each. Summed early, it carries one matrix and adds one product of matrices.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import TypeAlias

from ferrule import control
from ferrule import primitives as prims
from ferrule.backends.cpu.ir.buffers import LEAST_VECTOR_ROW
from ferrule.core.dims import nominal
from ferrule.core.program import (
    Atom,
    Constant,
    Equation,
    Program,
    Var,
    all_equations,
    rebuild,
    regions,
)
from ferrule.core.source import Source
from ferrule.core.types import ShapedArray
from ferrule.transforms.dead_code import dce
from ferrule.transforms.higher_order import Wiring, wiring_of

_Axes: TypeAlias = tuple[int, ...]
_Step: TypeAlias = tuple[Equation, list[tuple[Atom, _Axes, Var]]]

_LOOPS_AND_BRANCHES = control.scan_p, control.while_p, control.cond_p
_PASSED_THROUGH = prims.add, prims.add_any, prims.transpose_p, *_LOOPS_AND_BRANCHES


def sum_batches_early(program: Program) -> Program:
    if not any(map(_is_sum_of_matrices, all_equations(program))):
        return program
    promising = _made_of_products(program, ())
    for equation in program.equations:
        if _is_sum_of_matrices(equation) and (x := equation.inputs[0]) in promising:
            edit = _Edit(program, (), equation.source)
            edit.replace(equation, x, equation.params["axes"], equation.outputs[0])
            program = edit.program({}) if edit.has_product else program
    equations = [
        Equation(e.primitive, e.inputs, e.outputs, rebuild(e.params, sum_batches_early), e.source)
        if e.primitive in _LOOPS_AND_BRANCHES
        else e
        for e in program.equations
    ]
    return dce(Program(program.inputs, equations, program.outputs))[0]


def _is_sum_of_matrices(equation: Equation) -> bool:
    if equation.primitive is not prims.reduce_sum_p:
        return False
    total = equation.outputs[0].type
    return total.dtype.kind in "fc" and total.ndim > 1 and nominal(total.size) >= LEAST_VECTOR_ROW


def _made_of_products(program: Program, inputs: Collection[Atom]) -> set[Atom]:
    """The values that may have a batch of products, or one of `inputs`, among their terms.

    No other is taken apart: that gains nothing, and its terms may cancel example by example.
    """
    found = set(inputs)
    for equation in program.equations:
        passes_on = equation.primitive in _PASSED_THROUGH and not found.isdisjoint(equation.inputs)
        inner = (e for region in regions(equation.params) for e in all_equations(region))
        if passes_on or _is_batch_of_products(equation) or any(map(_is_batch_of_products, inner)):
            found.update(equation.outputs)
    return found


def _is_batch_of_products(equation: Equation) -> bool:
    is_product = equation.primitive is prims.dot_general_p
    return is_product and bool(equation.params["dimension_numbers"][1][0])


def _sum_of(x: Atom, axes: Collection[int]) -> Var:
    shape = tuple(size for axis, size in enumerate(x.type.shape) if axis not in axes)
    return Var(ShapedArray(shape, x.type.dtype))


class _Edit:
    """A program in which values that are only summed give way to their sums.

    That goes for the inputs at the `offered` positions too, and those that do are `taken`.
    """

    def __init__(self, program: Program, offered: Collection[int], source: Source) -> None:
        self.producers: dict[Atom, Equation] = {x: e for e in program.equations for x in e.outputs}
        self.uses = Counter([*program.outputs, *(x for e in program.equations for x in e.inputs)])
        self.taken: dict[int, _Axes] = {}
        self.has_product = False
        self._offered: dict[Atom, int] = {program.inputs[n]: n for n in offered}
        self._promising = _made_of_products(program, self._offered)
        self._old, self._source = program, source
        self._inputs, self._outputs = list(program.inputs), list(program.outputs)
        # What stands in place of an equation. None stands for the end of the program.
        self._new: dict[Equation | None, list[Equation]] = {None: []}

    def program(self, taken_elsewhere: Mapping[int, _Axes]) -> Program:
        """An input that only another region takes is unused here, and just changes its type."""
        inputs = list(self._inputs)
        for n in taken_elsewhere.keys() - self.taken.keys():
            inputs[n] = _sum_of(inputs[n], taken_elsewhere[n])
        equations = [new for old in self._old.equations for new in self._new.get(old, [old])]
        return Program(inputs, equations + self._new[None], self._outputs)

    def sum_output(self, n: int, axes: _Axes) -> _Edit:
        x = self._outputs[n]
        self._outputs[n] = total = _sum_of(x, axes)
        self.replace(None, x, axes, total)
        return self

    def replace(self, consumer: Equation | None, x: Atom, axes: _Axes, total: Var) -> None:
        """Makes `total` the sum of `x`, no later than where `consumer` stood."""
        self._new[consumer] = []
        pending = [(consumer, x, tuple(axes), total)]
        while pending:
            consumer, x, axes, total = pending.pop()
            producer = self.producers.get(x) if self.uses[x] == 1 and x in self._promising else None
            if x in self._offered and self.uses[x] == 1:
                self._inputs[self._offered[x]], self.taken[self._offered[x]] = total, axes
            elif (
                producer
                and producer not in self._new
                and (found := self._through(producer, x, axes, total))
            ):
                self._new[producer] = [found[0]]
                pending += ((producer, *operand) for operand in found[1])
            else:
                self._new[consumer].insert(0, self._plain_sum(x, axes, total))

    def _plain_sum(self, x: Atom, axes: _Axes, total: Var) -> Equation:
        start = x
        while (
            spread := self.producers.get(start)
        ) and spread.primitive is prims.broadcast_in_dim_p:
            start = spread.inputs[0]
        if isinstance(start, Constant) and not start.type.shape and start.array.values == 0:
            params = {"shape": total.type.shape, "broadcast_dimensions": ()}
            return Equation(prims.broadcast_in_dim_p, [start], [total], params, self._source)
        return Equation(prims.reduce_sum_p, [x], [total], {"axes": axes}, self._source)

    def _through(self, equation: Equation, x: Atom, axes: _Axes, total: Var) -> _Step | None:
        """An equation that gives `total` in place of `x`, and the sums that it takes."""
        primitive, inputs, params = equation.primitive, equation.inputs, equation.params
        operands: list[tuple[Atom, _Axes, Var]] = []
        if primitive in _LOOPS_AND_BRANCHES and (wiring := wiring_of(equation)):
            return self._through_regions(equation, wiring, x, axes, total)
        if primitive in (prims.add, prims.add_any) and inputs[0].type == inputs[1].type:
            primitive, operands = prims.add_any, [(y, axes, _sum_of(y, axes)) for y in inputs]
        elif primitive is prims.transpose_p:
            summed = tuple(sorted(params["permutation"][axis] for axis in axes))
            kept = [axis for axis in params["permutation"] if axis not in summed]
            params = {"permutation": tuple(map(sorted(kept).index, kept))}
            operands = [(inputs[0], summed, _sum_of(inputs[0], summed))]
        elif primitive is prims.dot_general_p:
            contracted, batch = params["dimension_numbers"]
            if any(axis >= len(batch[0]) for axis in axes):
                return None
            pairs = zip(contracted, batch, strict=True)
            contracted = tuple((*(each[a] for a in axes), *own) for own, each in pairs)
            batch = tuple(tuple(b for a, b in enumerate(each) if a not in axes) for each in batch)
            params, self.has_product = {"dimension_numbers": (contracted, batch)}, True
        else:
            return None
        given = [operand[2] for operand in operands] or inputs
        return Equation(primitive, given, [total], params, equation.source), operands

    def _through_regions(
        self, equation: Equation, wiring: Wiring, x: Atom, axes: _Axes, total: Var
    ) -> _Step | None:
        result, inputs = equation.outputs.index(x), list(equation.inputs)
        if wiring.carry is None:
            offered = {n for n, y in enumerate(inputs[wiring.first :]) if self.uses[y] == 1}
        elif result < len(wiring.carry):
            offered = {wiring.carry[result]}
        else:
            return None  # a stack of each step's results
        while True:
            edits = {
                region: _Edit(region, offered, self._source).sum_output(result, axes)
                for region in wiring.regions
            }
            taken = {n: summed for edit in edits.values() for n, summed in edit.taken.items()}
            if wiring.test:
                edits[wiring.test] = _Edit(wiring.test, (), self._source)
            disputed = {
                n
                for region, edit in edits.items()
                for n in taken
                if edit.uses[region.inputs[n]] and edit.taken.get(n) != taken[n]
            }
            if not disputed:
                break
            offered -= disputed
        if wiring.carry is not None and list(taken.values()) != [axes]:
            return None  # the loop does more with this carry than add to it
        operands = []
        for n, summed in taken.items():
            operand = inputs[wiring.first + n]
            operands.append((operand, summed, _sum_of(operand, summed)))
            inputs[wiring.first + n] = operands[-1][2]
        self.has_product |= any(edit.has_product for edit in edits.values())
        outputs = [total if y is x else y for y in equation.outputs]
        params = rebuild(equation.params, lambda region: edits[region].program(taken))
        return Equation(equation.primitive, inputs, outputs, params, equation.source), operands
