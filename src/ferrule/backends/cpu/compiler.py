"""The stages of the CPU compiler, in order. Each gives a result that can be printed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from ferrule.backends.cpu.caching import Compilation, cached
from ferrule.backends.cpu.emit.routine import emit_routine
from ferrule.backends.cpu.ir.expressions import expression_pool
from ferrule.backends.cpu.ir.printing import format_routine
from ferrule.backends.cpu.ir.statements import Routine
from ferrule.backends.cpu.ir.verify import verify_routine, verifying
from ferrule.backends.cpu.lowering.lower import lower
from ferrule.backends.cpu.passes.coalesce import coalesce
from ferrule.backends.cpu.passes.contractions import schedule_contractions
from ferrule.backends.cpu.passes.element_loops import optimise_element_loops
from ferrule.backends.cpu.passes.fuse import fuse, fuse_scatters
from ferrule.backends.cpu.passes.memory import plan_memory, swap_copies
from ferrule.backends.cpu.passes.padding import skip_padding
from ferrule.backends.cpu.passes.relayout import relayout
from ferrule.backends.cpu.passes.repack import repack
from ferrule.backends.cpu.passes.short_circuit import short_circuit
from ferrule.backends.cpu.passes.tile import tile
from ferrule.backends.cpu.passes.vectorize import choose_layouts, vectorize
from ferrule.backends.cpu.rewrites.batch_sums import sum_batches_early
from ferrule.backends.cpu.rewrites.complex_parts import split_complex
from ferrule.backends.cpu.rewrites.simplify import simplify
from ferrule.backends.erasure import erase_opaque
from ferrule.core.memory import MOST_ELEMENTS, require_countable
from ferrule.core.nesting import explain_recursion, require_depth
from ferrule.core.program import Program, all_equations
from ferrule.core.source import at_source
from ferrule.core.trace import EAGER, under

# It is shown the routine whenever more is known of the libraries that this will call.
Foresight = Callable[[Routine], None]

PROGRAM_PASSES: tuple[Callable[[Program], Program], ...] = (
    simplify,
    sum_batches_early,
    erase_opaque,
    split_complex,
)
LOOP_PASSES: tuple[Callable[[Routine], Routine], ...] = (
    fuse,
    skip_padding,
    short_circuit,
    coalesce,
    optimise_element_loops,
    fuse_scatters,
    relayout,
    choose_layouts,
    repack,
    tile,
    schedule_contractions,
    swap_copies,
    vectorize,
)


def loop_ir(program: Program) -> Routine:
    """The scheduled loop IR. It can be used only within the current `expression_pool`."""
    return _scheduled(_simplified(program))


def _simplified(program: Program) -> Program:
    _require_countable_arrays(program)
    with under(EAGER):
        for program_pass in PROGRAM_PASSES:
            program = program_pass(program)
    return program


def _scheduled(program: Program, foresee: Foresight = lambda _: None) -> Routine:
    routine = _verified(lower(program))
    foresee(routine)
    for loop_pass in LOOP_PASSES:
        routine = _verified(loop_pass(routine))
        if loop_pass is schedule_contractions:
            foresee(routine)
    return routine


def _verified(routine: Routine) -> Routine:
    if verifying.get():
        verify_routine(routine)
    return routine


def _require_countable_arrays(program: Program) -> None:
    """An array that is never stored takes no memory, but its indices must not wrap around."""
    for equation in all_equations(program):
        for var in equation.outputs:
            if isinstance(size := var.type.size, int) and size > MOST_ELEMENTS:
                with at_source(equation.source):
                    require_countable(size, f"the array {var.type}")


@contextlib.contextmanager
def _compiling(program: Program) -> Iterator[None]:
    require_depth(program.depth - 1)  # it may have been traced on a thread with more stack
    try:
        with expression_pool():
            yield
    except RecursionError as error:
        explain_recursion(error)
        raise


def loop_ir_text(program: Program) -> str:
    with _compiling(program):
        routine = loop_ir(program)
        plan = plan_memory(routine)
        scratch = f"# scratch: {plan.shared_bytes} bytes, and {plan.thread_bytes} for each thread"
        return f"{format_routine(routine)}\n{scratch}"


def compile_to_llvm(program: Program, foresee: Foresight = lambda _: None) -> Compilation:
    with _compiling(program):
        program, emit = _simplified(program), functools.partial(_emitted, foresee=foresee)
        # To be verified, the passes have to run.
        return emit(program) if verifying.get() else cached(program, emit)


def _emitted(program: Program, foresee: Foresight) -> Compilation:
    routine = _scheduled(program, foresee)
    plan = plan_memory(routine)
    return Compilation(emit_routine(routine, plan), plan)
