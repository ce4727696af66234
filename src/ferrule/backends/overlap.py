"""Keeping work between the native call that starts an operation and the one that waits for it.

Nothing in the data holds it there: both compilers would fuse it into whatever reads it later.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ferrule import control
from ferrule import primitives as prims
from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import I32, I64, PTR, Module, constant
from ferrule.core.primitive import Params
from ferrule.core.program import Atom, Equation, Program, Var, rebuild
from ferrule.core.source import Source
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.native import NativeFunction, native_effect_p
from ferrule.transforms.dead_code import dce
from ferrule.transforms.residuals import Cost, cost_of
from ferrule.transforms.stage import stage_closed

_FLAG = ShapedArray((), INDEX)


def phase_of(equation: Equation) -> str | None:
    return equation.params["function"].phase if equation.primitive is native_effect_p else None


class Stretch(NamedTuple):
    """The equations from one start or wait to the next, while an operation is under way."""

    positions: slice
    results: list[Var]  # what it computes for later equations
    views: list[Equation]  # through which those read them, and which need not stay


def stretches(program: Program) -> Iterator[Stretch]:
    """The last first."""
    if native_effect_p not in program.effects:
        return
    needed: set[Atom] = set(program.outputs)
    later: set[Atom] = set()
    under_way = stop = 0
    for position, equation in reversed(list(enumerate(program.equations))):
        phase = phase_of(equation)
        if phase and under_way:
            yield _stretch(program, slice(position + 1, stop), later)
        needed.update(equation.inputs)
        if phase:
            under_way = max(0, under_way + (1 if phase == "wait" else -1))
            stop, later = position, set(needed)


def _stretch(program: Program, positions: slice, later: set[Atom]) -> Stretch:
    stretch = Stretch(positions, [], [])
    for equation in reversed(program.equations[positions]):
        read = [var for var in equation.outputs if var in later]
        if read and (cost_of(equation) is Cost.VIEW or equation.primitive is prims.concatenate_p):
            stretch.views.insert(0, equation)
            later.update(equation.inputs)
        else:
            stretch.results.extend(read)
    return stretch


def with_ordered_work(program: Program) -> Program:
    """For XLA, which orders only effects: each stretch is a branch with an effect in it.

    A call gives the branch's index, so XLA cannot know that it is always taken.
    """
    if native_effect_p not in program.effects:
        return program
    equations = [
        Equation(e.primitive, e.inputs, e.outputs, rebuild(e.params, with_ordered_work), e.source)
        for e in program.equations
    ]
    for positions, results, views in stretches(program):
        work = equations[positions]
        computed = {var for e in work if e.primitive is not native_effect_p for var in e.outputs}
        if not computed.isdisjoint(results):
            equations[positions] = [*_as_branch(work, results), *views]
    return Program(program.inputs, equations, program.outputs)


def _as_branch(work: Sequence[Equation], results: Sequence[Var]) -> list[Equation]:
    own = {var for equation in work for var in equation.outputs}
    read = (x for equation in work for x in equation.inputs if isinstance(x, Var))
    inputs, source = [var for var in dict.fromkeys(read) if var not in own], work[0].source
    taken, _ = dce(Program(inputs, [_one(source), *work], results))
    skipped = stage_closed(
        lambda *_: list(map(prims.zeros_like, taken.output_types)), taken.input_types, "a branch"
    )
    index, branches = _one(source), {"branches": (skipped, taken)}
    return [index, Equation(control.cond_p, [*index.outputs, *inputs], results, branches, source)]


def _one(source: Source) -> Equation:
    return Equation(native_effect_p, [], [Var(_FLAG)], _call_for_one(), source)


@link.once
def _call_for_one() -> Params:
    module = Module()
    f = module.function("one", "i32", [PTR], internal=False)
    f.store(constant(1, I64), f.parameters[0])
    f.ret(constant(0, I32))
    library = link.load(link.compile_object(module.text()), {}, ["one"])
    return {
        "function": NativeFunction("one", library.address("one"), AssertionError, library),
        "batch": (),
        "results": (_FLAG,),
        "scratch": (),
        "values": (),
        "aliases": (),
        "parallel": False,
    }
