"""Progress bars for compiled loops.

A call with the parameter `progress` asks for a bar on each outermost loop in it. The compiler adds
them, after all transformations, so they change no derivative and a batch has one. A loop counts its
steps, and calls Python only at the step that Python last asked for, a few times a second.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from ferrule import primitives as prims
from ferrule.arguments import flatten_arrays, unflatten
from ferrule.control.call import call_p
from ferrule.control.cond import cond_p
from ferrule.control.eager import work
from ferrule.control.loop_rules import Loop
from ferrule.control.remat_loop import Remat
from ferrule.control.scan import scan_p
from ferrule.control.while_loop import remat_loop_p, steps_between_ends, while_p
from ferrule.core.array import Array, strong
from ferrule.core.dims import Size
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Operands, Params, Primitive
from ferrule.core.program import Program
from ferrule.core.source import current_source, located
from ferrule.core.types import INDEX, ShapedArray
from ferrule.transforms.batch import example_type
from ferrule.transforms.carries import count_of
from ferrule.transforms.stage import stage, stage_closed

T = TypeVar("T")

LOOPS = (scan_p, while_p, remat_loop_p)
_PERIOD = 0.2  # seconds from one drawing to the next
_WIDTH = 20
_LEAST_CHUNKS = 100
_MOST_REPEATED = 100  # equations in a body that is compiled twice, to spare it a test at each step


@dataclass(frozen=True)
class Bar:
    """By default the `label` is the loop's line. `reverse` is the direction that the user chose."""

    label: str = ""
    reverse: bool = False
    delay: float = 0.0  # a loop that ends sooner shows nothing


# The bar for a loop that the compiler meets now.
wanted: ContextVar[Bar | None] = ContextVar("wanted", default=None)


@contextlib.contextmanager
def wanting(bar: Bar | None) -> Iterator[None]:
    token = wanted.set(bar)
    try:
        yield
    finally:
        wanted.reset(token)


def bar_for(progress: object, reverse: bool = False) -> Bar:
    """For a true value of the option `progress`."""
    if not isinstance(progress, (bool, np.bool_, str)):
        raise TypeError(located(f"progress must be True, False or a label, not {progress!r:.60}."))
    return Bar(progress if isinstance(progress, str) else "", reverse)


def with_progress(bar: Bar, run_loop: Callable[[], T]) -> T:
    trees = []

    def flat() -> list[Array]:
        leaves, tree = flatten_arrays(run_loop(), "the result of a loop")
        trees.append(tree)
        return leaves

    program, captures = stage(flat, [], "a loop")
    params = {"program": program, "name": "loop", "backend": "cpu", "progress": bar}
    return unflatten(trees[0], call_p.bind(*strong(captures), **params))


def for_long_loops(bar: Bar, program: Program, name: str, backend: str) -> Program:
    """`program`, with a bar for each outermost loop that lasts long enough to want one."""
    params = {"program": program, "name": name, "backend": backend}
    params["progress"] = replace(bar, delay=_PERIOD)
    return stage_closed(lambda *xs: call_p.bind(*xs, **params), program.input_types, name)


def run_with_bar(primitive: Primitive, operands: Operands, params: Params, bar: Bar) -> list[Array]:
    """One of the `LOOPS`, with a meter after its carry."""
    is_backward = primitive is remat_loop_p or params.get("reverse", bar.reverse) != bar.reverse
    bar = replace(bar, label=f"{bar.label or current_source()}{' backward' * is_backward}")
    with wanting(None):
        if primitive is scan_p:
            return _scan(Loop(**params), operands, bar)
        if primitive is while_p:
            total = steps_between_ends(operands, params) if count_of(while_p.wiring(params)) else -1
            meter = _start(bar, total)
            params = params | _metered_while(params["cond"], params["body"], meter, bar)
        else:
            loop, meter = Remat(**params).consumer, _start(bar, operands[0])
            params = params | {"body": _metered(loop.body, loop.carry, meter, bar)}
        results = primitive.bind(*operands, *meter, **params)
        _show(bar, results[-len(meter) :], is_last=True)
        return results[: -len(meter)]


def _metered_while(cond: Program, body: Program, meter: Operands, bar: Bar) -> Params:
    """If its test may be repeated, an inner loop runs up to the next showing.

    A call in the loop itself, however seldom it is made, would keep the carry out of registers.
    """
    types = [body.input_types, [x.type for x in meter]]
    num_consts = len(body.inputs) - len(body.outputs)
    if cond.effects:
        test = stage_closed(lambda own, meter: replay(cond, own), types, "a loop")
        return {"cond": test, "body": _metered(body, range(num_consts, len(types[0])), meter, bar)}

    def is_early(own: Operands, meter: Operands) -> list[Array]:
        return [prims.bitwise_and(replay(cond, own)[0], prims.lt(meter[0], meter[-1]))]

    def step(own: Operands, meter: Operands) -> list[Array]:
        return [*replay(body, own), prims.add(meter[0], 1), *meter[1:]]

    def stretch(own: Operands, meter: Operands) -> list[Array]:
        early, inner = (stage_closed(function, types, "a loop") for function in (is_early, step))
        after = while_p.run(early, inner, own[:num_consts], [*own[num_consts:], *meter])
        has_ended = prims.lt(after[-len(meter)], after[-1])
        return [*after[:-1], prims.select(has_ended, -1, _show(bar, after[-len(meter) :])[-1])]

    # A second copy of the user's test might round differently, and so never let the loop end.
    test = stage_closed(lambda own, meter: [prims.ge(meter[-1], 0)], types, "a loop")
    return {"cond": test, "body": stage_closed(stretch, types, "a loop")}


def _scan(loop: Loop, operands: Operands, bar: Bar) -> list[Array]:
    """In chunks if it can be, whose steps the compiler may still share out or put in vectors."""
    consts, carry, xs = loop.inputs(operands)
    length, size, meter = loop.length, _chunk_size(loop.length), _start(bar, loop.length)
    is_bare = not xs and len(loop.body.outputs) == len(carry) and work(loop.body) <= _MOST_REPEATED
    if size == 1 and is_bare and isinstance(length, int) and length > _LEAST_CHUNKS**2:
        size = length // _LEAST_CHUNKS
        carry, _ = scan_p.run(loop._replace(length=length % size), loop.body, consts, carry, [])
        meter[0] = prims.scalar(length % size, INDEX)
    if size > 1:
        chunk = loop._replace(length=size).params
        xs = [prims.reshape(x, (length // size, size, *x.shape[1:])) for x in xs]
        types = [x.type for x in (*consts, *carry)] + [example_type(x, 0) for x in xs]
        body = stage_closed(lambda *inputs: scan_p.bind(*inputs, **chunk), types, "a loop")
        loop = loop._replace(body=body, length=length // size)
    body = _metered(loop.body, loop.carry, meter, bar, size)
    final, ys = scan_p.run(loop, body, consts, [*carry, *meter], xs)
    _show(bar, final[len(carry) :], is_last=True)
    ys = [prims.reshape(y, (length, *y.shape[2:])) for y in ys] if size > 1 else ys
    return [*final[: len(carry)], *ys]


def _chunk_size(length: Size) -> int:
    """The largest divisor that leaves enough chunks, or 1."""
    if not isinstance(length, int):
        return 1
    counts = range(_LEAST_CHUNKS, min(length, _LEAST_CHUNKS**2))
    return next((length // count for count in counts if length % count == 0), 1)


# --- A meter is the steps done, their total or -1, when the loop began, and the step to show next.


def _start(bar: Bar, total: Array | Size) -> list[Array]:
    zero = prims.scalar(0, INDEX)
    total = total if isinstance(total, Array) else prims.scalar(total, INDEX)
    return [zero, total, *_show(bar, [zero, total, prims.scalar(0, _TIME.dtype)])]


def _metered(body: Program, carry: range, meter: Operands, bar: Bar, steps: int = 1) -> Program:
    """`body`, which takes so many `steps`, with the meter after its `carry`."""
    idle = stage_closed(lambda *own: own[-1:], meter, "a loop")
    show = stage_closed(lambda *own: _show(bar, own)[-1:], meter, "a loop")

    def step(before: Operands, own: Operands, rows: Operands) -> list[Array]:
        results, done = replay(body, [*before, *rows]), prims.add(own[0], steps)
        is_due = prims.convert(prims.ge(done, own[-1]), INDEX)
        (due,) = cond_p.run(is_due, [done, *own[1:]], (idle, show))
        return [*results[: len(carry)], done, *own[1:-1], due, *results[len(carry) :]]

    types = body.input_types
    return stage_closed(step, [types[: carry.stop], meter, types[carry.stop :]], "a loop")


def _show(bar: Bar, meter: Operands, is_last: bool = False) -> list[Array]:
    """Gives the last two parts of the meter."""
    return _progress_p.bind(*meter[:3], bar=bar, is_last=is_last)


_TIME = ShapedArray((), float)
_progress_p = Primitive("progress", multiple_results=True, effect=True)
_progress_p.def_abstract_eval(lambda *operands, **params: [_TIME, ShapedArray((), INDEX)])


@_progress_p.def_impl
def _draw(
    steps: np.ndarray, total: np.ndarray, began: np.ndarray, *, bar: Bar, is_last: bool
) -> list[np.ndarray]:
    now, done = time.perf_counter(), int(steps)
    seconds = now - float(began) if done else 0.0
    if seconds >= bar.delay and (is_last or not done or seconds >= _PERIOD / 2):
        line = _line(bar.label, done, done if is_last else int(total), seconds)
        print(f"\r{line:79}", end="\n" * is_last, file=sys.stderr, flush=True)
    # The first steps say little of the pace, so the gap grows with the count.
    gap = done * min(_PERIOD / max(seconds, 1e-9), 4)
    return [np.array(now - seconds), np.array(done + max(1, int(gap)))]


def _line(label: str, done: int, total: int, seconds: float) -> str:
    if total < done:
        return f"{label}: {done:,} steps, {seconds:.1f} s"
    part = done / total if total else 1
    left = f", {seconds / part - seconds:.1f} s left" if 0 < part < 1 else ""
    bar = f"[{'#' * int(part * _WIDTH):{_WIDTH}}]"
    return f"{label}: {int(100 * part):3}% {bar} {done:,}/{total:,} steps, {seconds:.1f} s{left}"
