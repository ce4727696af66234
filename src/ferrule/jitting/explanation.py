"""`explain`: what the compiler made of a function, and where its time goes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ferrule.arguments import FlatFunction, require_callable
from ferrule.backends.cpu.runtime.profile import LoopReport, profile
from ferrule.core.source import located
from ferrule.core.trace import EAGER, active_trace
from ferrule.jitting.function import Jitted
from ferrule.jitting.runner import contiguous
from ferrule.ragged.results import ReturningLengths
from ferrule.transforms.stage import stage

_RUNS = 3


class Explanation:
    """Prints as a table. `loops` has a record for each row, in the order that they run."""

    def __init__(self, loops: Sequence[LoopReport]) -> None:
        self.loops = tuple(loops)

    def __repr__(self) -> str:
        if not self.loops:
            return "No loops: the whole function is scalar code."
        width = max(len(loop.description) for loop in self.loops)
        rows = [f"  time  lanes  threads      scratch  {'loop':{width}}  source"]
        rows += [
            f"{loop.share:6.1%}  {loop.vector_width:5}  {loop.threads:7}  {loop.scratch_bytes:11,}"
            f"  {loop.description:{width}}  {' '.join(loop.sources)}".rstrip()
            for loop in self.loops
        ]
        return "\n".join(rows)


def explain(fun: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Compile `fun` for these arguments, run it, and report on each loop.

    The function runs four times, its effects included; the first run is not timed.
    """
    require_callable("explain", fun)
    if active_trace.get() is not EAGER:
        raise TypeError(located("explain runs a function. Call it outside any transformation."))
    flat = (
        fun._flatten(args, kwargs)[0]
        if isinstance(fun, Jitted)
        else FlatFunction(fun, args, kwargs)
    )
    arrays = flat.arrays()
    types, weak = [x.type for x in arrays], [x.weak for x in arrays]
    name = f"explain({flat.name})"
    program, captures = stage(ReturningLengths(flat), types, name, weak, flat.describe_input)
    operands = [contiguous(np.asarray(x)) for x in captures + arrays]
    return Explanation(profile(program, operands, _RUNS))
