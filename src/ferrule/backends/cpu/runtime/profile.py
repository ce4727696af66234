"""A program compiled with a clock around each of its loops."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ferrule.backends.cpu.caching import Compilation
from ferrule.backends.cpu.compiler import loop_ir
from ferrule.backends.cpu.emit.routine import emit_routine
from ferrule.backends.cpu.ir import statements as st
from ferrule.backends.cpu.ir.buffers import Role
from ferrule.backends.cpu.ir.contractions import Contraction
from ferrule.backends.cpu.ir.expressions import expression_pool
from ferrule.backends.cpu.passes.memory import plan_memory
from ferrule.backends.cpu.runtime.executable import Executable
from ferrule.core.program import Program
from ferrule.core.source import Source
from ferrule.system.threads import thread_count


class LoopReport(NamedTuple):
    """One loop. `scratch_bytes` is what it writes to the arena; `share`, its part of the time.

    `sources` are its `lines` as text.
    """

    description: str
    sources: tuple[str, ...]
    vector_width: int
    threads: int
    scratch_bytes: int
    share: float
    seconds: float
    lines: tuple[tuple[str, int], ...]


class _Site(NamedTuple):
    statement: st.Statement
    repeats: tuple[str, ...]
    tiles: st.Tiles | None


def profile(
    program: Program, operands: Sequence[np.ndarray], runs: int
) -> tuple[list[LoopReport], float, float]:
    """The loops, the seconds of one run, and those of compiling."""
    start = time.perf_counter()
    with expression_pool():
        routine = loop_ir(program)
        sites = list(_sites(routine.body, (), None))
        timed = dict.fromkeys(s for site in sites for s in (site.statement, site.tiles) if s)
        # A cache line for each clock, since several threads add to them.
        ticks = np.zeros((len(timed), 8), np.int64)
        clocks = {statement: row.ctypes.data for statement, row in zip(timed, ticks, strict=True)}
        plan = plan_memory(routine)
        executable = Executable(program, Compilation(emit_routine(routine, plan, clocks), plan))
    compiling = time.perf_counter() - start
    executable(operands)  # which only warms up
    ticks[:], start = 0, time.perf_counter()
    for _ in range(runs):
        executable(operands)
    seconds = (time.perf_counter() - start) / runs
    # The pieces of a contraction have no clock but that of their tiles.
    spent = dict(zip(timed, map(float, np.maximum(ticks[:, 0], 1)), strict=True))
    # Threads overlap, so loops that share tiles divide the time that passed among them.
    busy = dict.fromkeys(timed, 0.0)
    for site in sites:
        busy[site.tiles or site.statement] += spent[site.statement]
    times = [
        spent[s.statement] * spent[s.tiles or s.statement] / (busy[s.tiles or s.statement] or 1)
        for s in sites
    ]
    total = sum(times) or 1
    loops = [_report(site, own / total, seconds) for site, own in zip(sites, times, strict=True)]
    return loops, seconds, compiling


def _sites(block: st.Block, repeats: tuple[str, ...], tiles: st.Tiles | None) -> Iterator[_Site]:
    """What is worth a clock. A loop around scalar code is timed whole."""
    for statement in block:
        inside = [s for b in statement.blocks for s in st.statements_in(b) if _takes_time(s)]
        if not inside:
            if _takes_time(statement) or isinstance(statement, (st.Loop, st.While)):
                yield _Site(statement, repeats, tiles)
            continue
        looping = isinstance(statement, (st.Loop, st.While))
        further = (*repeats, _steps(statement)) if looping else repeats
        for inner in statement.blocks:
            yield from _sites(
                inner, further, statement if isinstance(statement, st.Tiles) else tiles
            )


def _takes_time(statement: st.Statement) -> bool:
    if isinstance(statement, st.Nest):
        return bool(statement.counters)
    return isinstance(statement, (Contraction, st.HostCall, st.NativeCall))


def _steps(loop: st.Statement) -> str:
    if not isinstance(loop, st.Loop):
        return "a while loop"
    return f"{'up to ' * bool(loop.counter.limit)}{loop.counter.extent} steps"


def _report(site: _Site, share: float, seconds: float) -> LoopReport:
    statement = site.statement
    sources: list[Source] = [s for nest in st.computations_in([statement]) for s in nest.sources]
    width = 1
    match statement:
        case st.Nest():
            kind = "scatter" if statement.scatters else "loop"
            text = f"{kind} {' x '.join(str(c.extent) for c in statement.counters)}"
            width = statement.lanes
        case Contraction(schedule=schedule) if schedule:
            text = f"product {' x '.join(str(c.extent) for c in statement.counters)}"
            width = schedule.kernel.width
        case st.HostCall():
            text, sources = f"Python {statement.primitive.name}", [statement.source]
        case st.NativeCall():
            text, sources = f"native {statement.function.name}", [statement.source]
        case _:
            text = f"scalar code in {_steps(statement)}"
    in_arena = (b for b in statement.writes if b.role is Role.SCRATCH and not b.on_stack)
    return LoopReport(
        description=" in ".join([text, *reversed(site.repeats)]),
        sources=tuple(dict.fromkeys(map(str, sorted(sources)))),
        vector_width=width,
        threads=min(thread_count(), int(site.tiles.chunk.extent)) if site.tiles else 1,
        scratch_bytes=sum(int(buffer.bytes) for buffer in in_arena),
        share=share,
        seconds=share * seconds,
        lines=tuple(sorted({source[:2] for source in sources})),
    )
