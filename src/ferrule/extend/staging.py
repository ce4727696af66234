"""What a front end needs to turn another language's loops and branches into Ferrule's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ferrule.control.branches import cond
from ferrule.control.loops import fori_loop, while_loop
from ferrule.core.array import Array, as_array, with_weak
from ferrule.core.dims import Shape, describe_lengths
from ferrule.core.errors import ConcretizationError
from ferrule.core.evaluate import replay
from ferrule.core.flags import marked
from ferrule.core.primitive import Primitive
from ferrule.core.trace import EAGER, Tracer, active_trace, under
from ferrule.core.types import ShapedArray
from ferrule.primitives.value_checks import Raising, check_bounds, excepting, missed_handler
from ferrule.primitives.windows import slice as window
from ferrule.primitives.windows import update_slice as update_window
from ferrule.transforms.bounds import bounds_of
from ferrule.transforms.dead_code import dce, keep_inputs, without_unread_effects
from ferrule.transforms.origins import set_range
from ferrule.transforms.stage import StagingTrace, stage

__all__ = [
    "Block",
    "Raising",
    "assume_bounds",
    "bounds_of",
    "check_bounds",
    "cond",
    "constant",
    "excepting",
    "fori_loop",
    "is_eager",
    "is_ragged",
    "is_traced",
    "missed_handler",
    "placeholder",
    "update_window",
    "while_loop",
    "window",
    "with_weak",
]


class Block:
    """Operations that are recorded now, and whose results are chosen later."""

    def __init__(self, name: str) -> None:
        self._trace = StagingTrace(name)
        self._trace.may_capture = True

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Operations go into the block. It can be entered again until it is closed."""
        with under(self._trace):
            yield

    def before(self) -> contextlib.AbstractContextManager[object]:
        """Operations go where the block was made, and so come before it."""
        return under(self._trace.parent)

    def input(self, type: ShapedArray, weak: bool = False) -> Array:
        """A further argument of the function that `close` gives."""
        return self._trace.new_input(type, weak)

    def close(self, results: Sequence[Array]) -> Callable[..., list[Array]]:
        """A function of the inputs, which repeats the operations and gives `results`."""
        if self._trace.obligations:
            raise self._trace.obligations[0].unmet()
        program, captures = self._trace.finish(results)
        self._trace.ended = True
        weak = [x.weak for x in results]
        return lambda *inputs: list(map(with_weak, replay(program, [*captures, *inputs]), weak))


def assume_bounds(x: Array, low: int, high: int) -> None:
    """Promise that the integer scalar `x` lies from `low` to `high`, both included."""
    set_range(x, low, high)


def constant(function: Callable[[], Array]) -> np.ndarray | None:
    """The value of `function()`, if that needs no effect and nothing that is unknown yet.

    Only what it needs is computed, even of a loop's carry.
    """
    program, captures = stage(lambda: [function()], [], "a constant")
    program, used = dce(without_unread_effects(program))
    try:
        values = [as_array(np.asarray(x)) for x in marked(captures, used)]
    except ConcretizationError:
        return None
    with under(EAGER):
        return (
            None if program.effects else np.asarray(replay(keep_inputs(program, used), values)[0])
        )


def is_eager() -> bool:
    """Whether operations run at once, outside any transformation."""
    return active_trace.get() is EAGER


def is_traced(value: object) -> bool:
    """Whether `value` is an array that belongs to a transformation or a block."""
    return isinstance(value, Tracer)


def is_ragged(shape: Shape) -> bool:
    """Whether it has a length that depends on values, and cannot leave the block that made it."""
    return bool(describe_lengths(*shape))


_placeholder_p = Primitive("placeholder", effect=True)
_placeholder_p.def_abstract_eval(lambda *, type: type)


def placeholder(type: ShapedArray, weak: bool = False) -> Array:
    """An array of which nothing is known, for a block that will be thrown away."""
    (array,) = active_trace.get().process(_placeholder_p, [], {"type": type})
    return with_weak(as_array(array), weak)
