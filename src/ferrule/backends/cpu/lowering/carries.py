"""Two kinds of loop carry that need not be passed from step to step as they are written.

A carry that counts is a function of the step, whose range can prove indices valid. A total is a
sum of derivatives that the loop does not otherwise look at. It is a reduction over the steps, so
its terms may be added straight into it, and by several threads.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ferrule import primitives as prims
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import LEAST_VECTOR_ROW
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.backends.cpu.lowering.tensors import Tensor
from ferrule.backends.cpu.lowering.uses import Uses
from ferrule.backends.cpu.lowering.views import in_window
from ferrule.backends.cpu.math.operations import supports
from ferrule.control import indices as analysis
from ferrule.core import dims
from ferrule.core.affine import ZERO, Affine, Integers
from ferrule.core.dims import Shape, Size
from ferrule.core.program import Atom, Equation, Program, Var, all_equations
from ferrule.transforms.carries import Count, increments
from ferrule.transforms.higher_order import wiring_of
from ferrule.transforms.residuals import Cost, cost_of, following, recompute

_MOST_COPIED = 300  # equations of a body that is compiled a second time, without its checks
_LARGEST_COUNTER = 2**30  # only a guess, from which no proof follows


def trip_count(count: Count, operands: Sequence[Tensor]) -> Expr | None:
    """The steps of a `while_loop` that counts up or down to a bound, if both ends are indices."""
    terms = [(operands[position].at(()), sign) for position, sign in count.signs.items()]
    if not all(ex.is_index(end) for end, _ in terms):
        return None
    trips, _ = ex.divide(ex.affine(terms, count.offset), count.rate)
    return trips if trips.bounds else None


class Span(NamedTuple):
    """The values of a counter at which every index that it decides is in range: `width` of them."""

    position: int  # among the carries
    stride: int
    nearest: Size  # the one that the counter would reach first
    width: Size


def span_of(body: Program, num_consts: int) -> Span | None:
    """For an innermost loop over elements, which checks `a[i + 1]` or the like of a counter `i`."""
    inside = list(all_equations(body))
    if len(inside) > _MOST_COPIED or not all(map(_is_on_elements, inside)):
        return None
    for position, stride in increments(body, body.inputs[num_consts:]).items():
        integers = Integers()
        counter = integers.new(ZERO, Affine(_LARGEST_COUNTER))
        indices = analysis.Indices(integers, body, {num_consts + position: counter})
        ends = []
        for equation in body.equations:
            indices.follow(equation)
            index = equation.primitive is prims.check_bounds_p and indices.form(equation.inputs[0])
            if index and index.scales == counter.scales:
                ends.append((-index.offset, equation.params["size"] - index.offset))
        if ends and abs(stride) == 1:
            low = functools.reduce(dims.maximum, (low for low, _ in ends))
            high = functools.reduce(dims.minimum, (high for _, high in ends))
            return Span(
                position, stride, low if stride > 0 else high - 1, dims.maximum(high - low, 0)
            )
    return None


def _is_on_elements(equation: Equation) -> bool:
    """Beside work on whole rows a check costs nothing, and a plain `while` can be tiled."""
    if wiring := wiring_of(equation):
        return not wiring.carry
    is_update = equation.primitive in (prims.update_slice_p, prims.scatter_p)
    touched = equation.inputs[1:] if is_update else equation.outputs
    return all(dims.nominal(x.type.size) < LEAST_VECTOR_ROW for x in touched)


def split_invariants(body: Program, num_consts: int) -> tuple[Program, Program]:
    """What a loop that is sure to take a step can do first, and a body that takes the results."""
    consts = body.inputs[:num_consts]
    fixed = following(body, consts, lambda equation: cost_of(equation) <= Cost.ARITHMETIC)
    step = recompute(body, fixed.__contains__)
    given = [var for var in step.inputs if var in fixed]
    before = recompute(body.with_outputs(given), lambda var: False).with_inputs(consts)
    return before, step.with_inputs([*given, *body.inputs[num_consts:]])


def _producers(body: Program) -> dict[Atom, Equation]:
    return {var: equation for equation in body.equations for var in equation.outputs}


class Destination(NamedTuple):
    """The total that a term ends up in; `place` maps the term's indices to the total's."""

    carry: Var
    place: Callable[[Indices], Indices] | None = None

    def indices(self, at: Indices) -> Indices:
        return self.place(at) if self.place else at


class Totals:
    """The equations of a body that only carry terms towards a total.

    Each has an entry in `terms`, with those of its operands that are added where it stands. A sum
    or product in `direct` adds its own terms, one by one.
    """

    def __init__(self, body: Program | None = None, carries: Sequence[Var] = ()) -> None:
        self.terms: dict[Equation, list[tuple[Atom, Destination]]] = {}
        self.direct: dict[Equation, Destination] = {}
        self.results: dict[Atom, Var] = {}
        if body is not None:
            self._uses, self._producers = Uses(body), _producers(body)
            for carry, result in zip(carries, body.outputs, strict=False):
                if supports("add", carry.type.dtype) and len(self._uses.consumers[carry]) == 1:
                    self._find(carry, result)

    def _find(self, carry: Var, result: Atom) -> None:
        terms: dict[Equation, list[tuple[Atom, Destination]]] = defaultdict(list)
        direct, reached = {}, 0
        pending: list[tuple[Atom, Destination, Equation | None]] = [
            (result, Destination(carry), None)
        ]
        while pending:
            atom, destination, consumer = pending.pop()
            if atom is carry:
                reached += 1 if destination.place is None and consumer else 2
                continue
            once = self._uses.consumers[atom] == [consumer]
            once &= consumer is None or consumer.inputs.count(atom) == 1
            equation = self._producers.get(atom) if once else None
            if equation and (parts := _summands(equation, destination)):
                terms[equation] = []
                pending += [(operand, place, equation) for operand, place in parts]
            elif consumer is None:
                return
            elif equation and equation.primitive in (prims.reduce_sum_p, prims.dot_general_p):
                direct[equation] = destination
            else:
                terms[consumer].append((atom, destination))
        if reached == 1:
            self.terms.update(terms)
            self.direct.update(direct)
            self.results[result] = carry


def _summands(equation: Equation, whole: Destination) -> list[tuple[Atom, Destination]]:
    """The operands that add up to the equation's result, if that is all it does."""
    primitive, inputs, params = equation.primitive, equation.inputs, equation.params
    shape = equation.outputs[0].type.shape if equation.outputs else ()
    if primitive is prims.add_any and inputs[0].type == inputs[1].type:
        return [(operand, whole) for operand in inputs]
    if primitive is prims.update_slice_p and params["combine"] == "add" and len(inputs) == 2:
        origin = list(map(ex.size, params["starts"]))
        window = whole._replace(
            place=lambda at: whole.indices(in_window(at, origin, params["strides"]))
        )
        return [(inputs[0], whole), (inputs[1], window)]
    if primitive is prims.reshape_p and _long_axes(old := inputs[0].type.shape) == _long_axes(
        shape
    ):

        def place(at: Indices) -> Indices:
            long = (index for index, size in zip(at, old, strict=True) if size != 1)
            return whole.indices(tuple(ex.size(0) if size == 1 else next(long) for size in shape))

        return [(inputs[0], whole._replace(place=place))]
    return []


def _long_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
