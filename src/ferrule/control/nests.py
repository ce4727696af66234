"""Preparing a nest of loops that updates an array in place, so that its gradient saves no copies.

Left alone, an inner loop or branch saves the whole array that it reads, at each step of the loop
around it. So each read of such an array is replaced. If no later update can touch the elements that
it reads, as in a factorisation, it reads them from the array that the nest ends with, and nothing
is saved. Otherwise it is marked `kept`, and just those elements are saved.

Each inner `while` is told what it needs to choose how it saves them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ferrule import primitives as prims
from ferrule.control.indices import Indices, Window
from ferrule.core import dims
from ferrule.core.affine import ZERO, Affine, Integers
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Size, nominal
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, marked
from ferrule.core.primitive import Operands, Params
from ferrule.core.program import Atom, Constant, Equation, Program, Var, all_equations, rebuild
from ferrule.core.source import current_source
from ferrule.core.types import INDEX, OPAQUE
from ferrule.primitives.logic import kept_p
from ferrule.transforms.bounds import bounds_of
from ferrule.transforms.carries import count_of, histories, increments, returned_inputs
from ferrule.transforms.dead_code import dce, keep_inputs
from ferrule.transforms.higher_order import HigherOrder, Wiring, wiring_of
from ferrule.transforms.residuals import Cost, cost_of

_ENDLESS = 2**56  # more steps than any loop lives to take


class Nested(NamedTuple):
    """The parameter `nested` of an inner `while`. Neither half of a partial evaluation keeps it."""

    most_steps: Size
    is_counted: bool  # its `Count` holds, since nothing in it wraps around
    shared_bytes: Size  # of the arrays that it takes, and that the loops around it update


class _Version(NamedTuple):
    """What a carry of the outermost loop holds, inside these loops and after so many updates."""

    carry: int
    loops: tuple[int, ...]  # the numbers of their steps among the `Integers`
    time: int


class _Read(NamedTuple):
    version: _Version
    window: Window
    depth: int  # the number of loops around it


class _Inside(NamedTuple):
    """What may change in a loop, a branch or a call. It has a plan for each region."""

    nested: Nested | None
    plans: dict[Program, _Plan]


_Plan: TypeAlias = dict[Equation, _Read | _Inside]


class _Survey:
    """One pass over a nest, which finds the reads and the updates of its outermost carries."""

    def __init__(self, integers: Integers) -> None:
        self._integers = integers
        self._updates: list[tuple[_Version, Window]] = []
        self.reads: list[_Read] = []
        self.has_work = False

    def enter(
        self,
        equation: Equation,
        outer: Indices,
        versions: Mapping[Atom, _Version],
        carries: Mapping[int, int],
        loops: tuple[int, ...],
    ) -> _Inside:
        """`carries` says which carry of the outermost loop some of the results are."""
        wiring = wiring_of(equation)
        assert wiring is not None
        operands, carry, nested = equation.inputs[wiring.first :], wiring.carry, None
        fixed = list(enumerate(operands[: None if carry is None else carry.start]))
        forms = {n: form for n, x in fixed if (form := outer.form(x))}
        given = {n: versions[x] for n, x in fixed if x in versions}
        if carry is not None:
            (body,), (last, is_counted) = wiring.regions, self._last_step(equation, wiring, outer)
            strides = increments(body, body.inputs[carry.start : carry.stop])
            starts = {n: outer.form(operands[carry[n]]) for n in strides}
            loops, step = (*loops, len(self._integers)), self._integers.new(ZERO, last)
            forms |= {carry[n]: x.plus(step, strides[n]) for n, x in starts.items() if x}
            given |= {carry[n]: _Version(c, loops, len(self._updates)) for n, c in carries.items()}
            if wiring.test and len(loops) > 1 and "nested" not in equation.params:
                types = {v.carry: operands[n].type for n, v in given.items()}.values()
                shared = sum(type.size * type.dtype.itemsize for type in types)
                most = dims.maximum(self._integers.greatest(last) + 1, 1)
                nested = Nested(most, is_counted, shared) if types or is_counted else None
        reads = len(self.reads)
        plans = {p: self._program(p, forms, given, carries, loops) for p in wiring.regions}
        is_inner = len(loops) > 1 or len(wiring.regions) > 1
        self.has_work |= bool(nested) or (is_inner and len(self.reads) > reads)
        return _Inside(nested, plans)

    def _last_step(self, loop: Equation, wiring: Wiring, outer: Indices) -> tuple[Affine, bool]:
        assert isinstance(loop.primitive, HigherOrder)
        if not isinstance(runs := loop.primitive.most_runs(loop.params), float):
            return Affine(runs - 1), False
        if (count := count_of(wiring)) is None:
            return Affine(_ENDLESS), False
        gap = Affine(count.offset)
        for position, sign in count.signs.items():
            if (end := outer.exact(loop.inputs[position])) is None:
                return Affine(_ENDLESS), False
            gap = gap.plus(end, sign)
        steps = gap if count.rate == 1 else Affine(self._integers.greatest(gap) // count.rate)
        return steps.shifted(-1), self._integers.fits(gap, INDEX)

    def _program(
        self,
        program: Program,
        forms: dict[int, Affine],
        given: Mapping[int, _Version],
        carries: Mapping[int, int],
        loops: tuple[int, ...],
    ) -> _Plan:
        indices = Indices(self._integers, program, forms)
        versions: dict[Atom, _Version] = {program.inputs[n]: v for n, v in given.items()}
        updated = {x: carry for n, carry in carries.items() for x in histories(program, True)[n]}
        plan: _Plan = {}
        for equation in program.equations:
            indices.follow(equation)
            results = {n: updated[x] for n, x in enumerate(equation.outputs) if x in updated}
            if wiring_of(equation):
                plan[equation] = self.enter(equation, indices, versions, results, loops)
            elif results:
                now = _Version(results[0], loops, len(self._updates))
                self._updates.append((now, indices.window(equation)))
            for n, carry in results.items():
                versions[equation.outputs[n]] = _Version(carry, loops, len(self._updates))
        for equation in filter(_reads_a_piece, program.equations):
            uses = (use.primitive for use in indices.consumers[equation.outputs[0]] if use)
            if (version := versions.get(equation.inputs[0])) and kept_p not in uses:
                read = plan[equation] = _Read(version, indices.window(equation), len(loops))
                self.reads.append(read)
        return plan

    def is_final(self, read: _Read) -> bool:
        """Whether no update that comes after the version that is read touches those elements."""
        for update, written in self._updates:
            if update.carry != read.version.carry:
                continue
            shared = sum(loop in read.version.loops for loop in update.loops)
            # The update comes at a later step of a shared loop, or further down in the same step.
            times = [(loop, True) for loop in update.loops[:shared]]
            if update.time >= read.version.time:
                times.append((min(update.loops[shared:], default=len(self._integers)), False))
            for time in times:
                then = self._integers.at_another_time(*time)
                if not any(
                    self._integers.is_less(read.window[axis][1], then(written[axis][0]))
                    or self._integers.is_less(then(written[axis][1]), read.window[axis][0])
                    for axis in read.window.keys() & written.keys()
                ):
                    return False
        return True


def _reads_a_piece(equation: Equation) -> bool:
    """A stencil's slices, and a gather at its capacity, are better saved as the one array."""
    if equation.primitive not in (prims.slice_p, prims.gather_p):
        return False
    if nominal(equation.outputs[0].type.size) >= nominal(equation.inputs[0].type.size) > 1:
        return False
    return len(equation.inputs) > 1 or 1 in equation.outputs[0].type.shape


def _rewritten(
    equation: Equation, inside: _Inside, finals: Mapping[int, Var], final: Sequence[_Read]
) -> Equation:
    """It takes the `finals` of some carries as its first constants, for the reads in `final`."""
    wiring = wiring_of(equation)
    assert wiring is not None and isinstance(equation.primitive, HigherOrder)

    def region(program: Program) -> Program:
        if program not in inside.plans and program is not wiring.test:
            return program
        own, equations = {carry: Var(x.type) for carry, x in finals.items()}, []
        for old in program.equations:
            change, source = inside.plans.get(program, {}).get(old), old.source
            if not isinstance(change, _Read):
                equations.append(_rewritten(old, change, own, final) if change else old)
            elif change in final:
                inputs = [own[change.version.carry], *old.inputs[1:]]
                equations.append(Equation(old.primitive, inputs, old.outputs, old.params, source))
            else:
                piece = [Var(old.outputs[0].type)]
                equations.append(Equation(old.primitive, old.inputs, piece, old.params, source))
                equations.append(Equation(kept_p, piece, old.outputs, {}, source))
        return Program([*own.values(), *program.inputs], equations, program.outputs)

    params = rebuild(equation.params, region)
    if inside.nested:
        params["nested"] = inside.nested
    for group in equation.primitive.operand_groups[:1]:
        params[group] += len(finals)
    inputs = [*equation.inputs[: wiring.first], *finals.values(), *equation.inputs[wiring.first :]]
    return Equation(equation.primitive, inputs, equation.outputs, params, equation.source)


def _constant(x: Array) -> Constant | None:
    low, high = bounds_of(x) if not x.shape and x.dtype.kind in "iu" else (0, 1)
    return Constant(HostArray(np.array(low, x.dtype))) if low == high else None


def partial_eval_nest(
    rule: Callable[[Operands, Flags, Params], list[Array]],
    primitive: HigherOrder,
    operands: Operands,
    unknown: Flags,
    params: Params,
) -> list[Array]:
    """The results of a loop, by the `rule` that partially evaluates it once it is prepared."""
    wiring = primitive.wiring(params)
    assert wiring is not None and wiring.carry is not None
    (body,), carry = wiring.regions, wiring.carry
    if not any((w := wiring_of(e)) and (w.carry or w.regions[1:]) for e in all_equations(body)):
        return rule(operands, unknown, params)
    inputs = [Var(x.type) for x in operands]
    outputs = list(map(Var, primitive.types([x.type for x in operands], params)))
    atoms = [_constant(x) or var for x, var in zip(operands, inputs, strict=True)]
    loop = Equation(primitive, atoms, outputs, params, current_source())
    ends = zip(carry, returned_inputs(body, True), returned_inputs(body), strict=False)
    in_place = {
        n: n
        for n, (own, updated, idle) in enumerate(ends)
        if updated == own != idle and not unknown[own] and outputs[n].type.dtype is not OPAQUE
    }
    survey = _Survey(integers := Integers())
    inside = survey.enter(loop, Indices(integers, Program([], [], []), {}), {}, in_place, ())
    if not survey.has_work:
        return rule(operands, unknown, params)

    # Finding the final arrays takes a run of its own, which must not call the user's code again.
    final = list(filter(survey.is_final, survey.reads)) if cost_of(loop) < Cost.FOREIGN else []

    def first_run(carries: Sequence[int]) -> tuple[Program, list[bool]]:
        return dce(Program(inputs, [loop], [outputs[n] for n in carries]))

    wanted = sorted({read.version.carry for read in final if read.depth > 1})
    wanted = [n for n in wanted if not any(marked(unknown, first_run([n])[1]))]
    program, used = first_run(wanted)
    finals = replay(keep_inputs(program, used), marked(operands, used)) if wanted else []
    final = [read for read in final if read.version.carry in wanted]
    prepared = _rewritten(loop, inside, {n: Var(outputs[n].type) for n in wanted}, final)
    results = rule([*finals, *operands], [*[False] * len(finals), *unknown], prepared.params)
    known = dict(zip(wanted, finals, strict=True))
    return [known.get(n, x) for n, x in enumerate(results)]
