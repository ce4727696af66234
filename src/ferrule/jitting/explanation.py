"""`explain`: what the compiler made of a function, and where its time goes."""

from __future__ import annotations

import collections
import html
import linecache
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ferrule.arguments import FlatFunction, require_callable
from ferrule.backends.cpu.runtime.profile import LoopReport, profile
from ferrule.core import hooks
from ferrule.core.source import located
from ferrule.core.trace import EAGER, active_trace
from ferrule.jitting.function import Jitted, with_sparse_trees
from ferrule.jitting.runner import contiguous
from ferrule.ragged.results import ReturningLengths
from ferrule.transforms.stage import stage

_RUNS = 3
_ROWS = 10
_CONTEXT = 2  # lines of source around each that took time
_LONGEST_CODE = 60
_LEFT = "text-align:left"


class LineReport(NamedTuple):
    """A line of the user's code, and the `loops` that it went into, the slowest first.

    A loop's time is divided equally among its lines. What belongs to none has the line 0.
    """

    file: str
    line: int
    seconds: float
    share: float
    loops: tuple[LoopReport, ...]

    @property
    def source(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.line else "(copies)"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class Explanation:
    """Prints as a table of the slowest `lines`, and in a notebook as the source with their shares.

    `lines` and `loops` are both sorted, the slowest first. `seconds` is the time of one call.
    """

    def __init__(
        self, name: str, loops: Sequence[LoopReport], seconds: float, compile_seconds: float
    ) -> None:
        self._name, self.seconds, self.compile_seconds = name, seconds, compile_seconds
        self.loops = tuple(sorted(loops, key=lambda loop: -loop.share))
        by_line = collections.defaultdict(list)
        for loop in self.loops:
            for place in loop.lines or [("", 0)]:
                by_line[place].append(loop)
        lines = []
        for place, own in by_line.items():
            share = sum(loop.share / (len(loop.lines) or 1) for loop in own)
            lines.append(LineReport(*place, share * seconds, share, tuple(own)))
        self.lines = tuple(sorted(lines, key=lambda line: -line.share))

    def _heading(self) -> str:
        return (
            f"{self._name}: {_milliseconds(self.seconds)} ms a call, "
            f"{self.compile_seconds * 1e3:,.0f} ms to compile"
        )

    def table(self, rows: int | None = _ROWS) -> str:
        """The slowest lines; with `rows=None`, all of them."""
        if not self.lines:
            return f"{self._heading()}\nNo loops: the whole function is scalar code."
        shown = self.lines[:rows]
        cells = [("ms", "share", "line", "code", "its slowest loop")]
        for line in shown:
            code = (
                line.code
                if len(line.code) <= _LONGEST_CODE
                else f"{line.code[: _LONGEST_CODE - 3]}..."
            )
            cells.append(
                (
                    _milliseconds(line.seconds),
                    f"{line.share:.1%}",
                    line.source,
                    code,
                    _slowest(line),
                )
            )
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        text = [self._heading()]
        for row in cells:
            columns = zip(row, ">><<<", widths, strict=True)
            text.append("  ".join(f"{x:{side}{width}}" for x, side, width in columns).rstrip())
        if rest := self.lines[len(shown) :]:
            share = sum(line.share for line in rest)
            text.append(f"and {len(rest)} more, with {share:.1%}: table(rows=None) has them all")
        return "\n".join(text)

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        rows = "".join(self._html_rows())
        return f"<p>{html.escape(self._heading())}</p><table>{rows}</table>"

    def _html_rows(self) -> Iterator[str]:
        for file in dict.fromkeys(line.file for line in self.lines):
            timed = {line.line: line for line in self.lines if line.file == file}
            title = html.escape(os.path.basename(file) or "(copies)")
            yield f'<tr><th>ms</th><th>share</th><th></th><th style="{_LEFT}">{title}</th></tr>'
            near = {n + step for n in timed for step in range(-_CONTEXT, _CONTEXT + 1)}
            numbers = sorted(n for n in near if n in timed or linecache.getline(file, n))
            for before, number in zip([numbers[0] - 1, *numbers], numbers, strict=False):
                if number > before + 1:
                    yield "<tr><td></td><td></td><td>&#8942;</td><td></td></tr>"
                yield _html_row(number, linecache.getline(file, number), timed.get(number))


def _html_row(number: int, code: str, line: LineReport | None) -> str:
    figures, shade, tip = "<td></td><td></td>", "", ""
    if line is not None:
        figures = f"<td>{_milliseconds(line.seconds)}</td><td>{line.share:.1%}</td>"
        shade = f";background:linear-gradient(to right,#f804 {line.share:.1%},transparent 0)"
        tip = f' title="{html.escape(_slowest(line))}"'
    style = f"{_LEFT};white-space:pre;font-family:monospace{shade}"
    # MathJax would take dollar signs in a cell for a formula, but leaves code alone.
    text = f"<code>{html.escape(code.rstrip())}</code>"
    return f'<tr{tip}>{figures}<td>{number or ""}</td><td style="{style}">{text}</td></tr>'


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f}"


def _slowest(line: LineReport) -> str:
    loop, others = line.loops[0], len(line.loops) - 1
    facts = [loop.description]
    facts += [f"{loop.vector_width} lanes"] * (loop.vector_width > 1)
    facts += [f"{loop.threads} threads"] * (loop.threads > 1)
    return ", ".join(facts) + (f" (and {others} more)" if others else "")


def explain(fun: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Compile `fun` for these arguments, run it, and report the time that each line takes.

    The function runs four times, its effects included; the first run is not timed.

    >>> import numpy as np, ferrule
    >>> report = ferrule.explain(lambda x: np.tanh(x).sum(), np.ones(1000))
    >>> report.lines[0].loops[0].description
    'loop 1000'
    """
    require_callable("explain", fun)
    if active_trace.get() is not EAGER:
        raise TypeError(located("explain runs a function. Call it outside any transformation."))
    if isinstance(fun, Jitted) and fun.backend != "cpu":
        raise TypeError(located('explain times only backend="cpu". For XLA, use JAX\'s profiler.'))
    flat = (
        fun._flatten(args, kwargs)[0]
        if isinstance(fun, Jitted)
        else FlatFunction(fun, args, kwargs)
    )
    if any(map(hooks.is_scipy_sparse, flat.leaves)):
        return with_sparse_trees(lambda *args, **kwargs: explain(fun, *args, **kwargs), flat)
    arrays = flat.arrays()
    types, weak = [x.type for x in arrays], [x.weak for x in arrays]
    name, start = f"explain({flat.name})", time.perf_counter()
    program, captures = stage(ReturningLengths(flat), types, name, weak, flat.describe_input)
    tracing = time.perf_counter() - start
    operands = [contiguous(np.asarray(x)) for x in captures + arrays]
    loops, seconds, compiling = profile(program, operands, _RUNS)
    return Explanation(flat.name, loops, seconds, tracing + compiling)
