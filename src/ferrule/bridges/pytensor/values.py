"""While a graph is traced, each of its values is known (NumPy's) or traced (Ferrule's).

Shapes and constants are known. A rule that needs a traced value to settle a shape asks for it with
`known`. The first time, that ends the trace; `specialising` finds the answer and traces again.
A trace that `pads` keeps a `length` traced instead, and asks only for a capacity that holds it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

import ferrule
from ferrule import lax
from ferrule import numpy as xp
from ferrule.extend import Size

# What a tensor or a scalar is during a trace. Other variables are None, or slices of these.
Value: TypeAlias = ferrule.Array | np.ndarray

# No shape has more axes than this in practice, so a longer array is data.
_LONGEST_SHAPE = 8
_CAPACITIES = 2 ** np.arange(6, 28)


class Unknown(Exception):
    """A shape depends on `value`, which is traced.

    As this leaves a graph, `sources` becomes those inputs of the graph that `value` comes from.
    With `by_sources`, the program may be specialised on those inputs instead, if they are sizes.
    """

    def __init__(self, value: Value | None = None, by_sources: bool = False) -> None:
        self.value, self.sources, self.by_sources = value, [value], by_sources

    def sizes_among(self, values: Iterable[Value | None]) -> set[int]:
        """The positions of the sources; none unless they are all there, and all like sizes."""
        positions = {id(value): position for position, value in enumerate(values)}
        if all(x is not None and id(x) in positions and _is_like_size(x) for x in self.sources):
            return {positions[id(x)] for x in self.sources}
        return set()


def _is_like_size(x: Value) -> bool:
    return x.dtype.kind in "biu" and x.ndim <= 1 and x.size <= _LONGEST_SHAPE


class WrongGuess(Exception):
    """A compiled program met values for which a shape that it guessed is wrong."""


@dataclass
class Trace:
    """One pass over a function's graph."""

    answers: Iterator[np.ndarray]
    may_guess: bool
    pads: bool
    # By identity; the value is kept so that no other takes its place.
    answered: dict[int, tuple[Any, np.ndarray]] = field(default_factory=dict)
    lengths: dict[int, tuple[Any, Size]] = field(default_factory=dict)
    depth: int = 0
    is_probe: bool = False


current_trace: ContextVar[Trace] = ContextVar("current_trace")


def is_known(value: object) -> bool:
    if isinstance(value, slice):
        return all(map(is_known, (value.start, value.stop, value.step)))
    return not isinstance(value, ferrule.Array)


def known(value: Value, by_sources: bool = True) -> np.ndarray:
    """`value` as NumPy's, at the price of a compilation for each one that it takes."""
    if not isinstance(value, ferrule.Array):
        return value
    trace = current_trace.get()
    if id(value) not in trace.answered:
        answer = None if trace.depth else next(trace.answers, None)
        if answer is None:
            raise Unknown(value, by_sources)
        trace.answered[id(value)] = value, answer
    return trace.answered[id(value)][1]


def measured(value: Value) -> np.ndarray:
    """`known`, for a count or a length. It changes less often than the inputs it is made from."""
    return known(value, by_sources=False)


def pads() -> bool:
    """Whether a length may stay traced here."""
    trace = current_trace.get()
    return trace.pads and not trace.depth


def length(value: Value, by_sources: bool = True) -> Size:
    """The integer scalar `value` as the size of an axis."""
    if is_known(value) or not pads():
        return int(known(value, by_sources))
    lengths = current_trace.get().lengths
    if id(value) not in lengths:
        capacity = int(measured(xp.asarray(_CAPACITIES)[xp.sum(xp.less(_CAPACITIES, value))]))
        lengths[id(value)] = value, xp.zeros(xp.minimum(cast(value, np.int64), capacity)).shape[0]
    return lengths[id(value)][1]


def value_of_size(size: Size) -> Value:
    """The inverse of `length`."""
    if isinstance(size, int):
        return np.array(size, np.int64)
    value = cast(xp.asarray(size), np.int64)
    current_trace.get().lengths[id(value)] = value, size
    return value


def known_shape(sizes: Value | tuple[Value, ...]) -> tuple[int, ...]:
    """From a vector, or a tuple of scalars."""
    return tuple(int(known(size)) for size in (sizes if isinstance(sizes, tuple) else known(sizes)))


@contextlib.contextmanager
def enclosed() -> Iterator[None]:
    """Around a loop, a branch or a batch, inside which a value has no single answer."""
    trace = current_trace.get()
    trace.depth += 1
    try:
        yield
    finally:
        trace.depth -= 1


def cast(value: Value, dtype: DTypeLike) -> Value:
    """`value` in `dtype`, and still known if it was."""
    if not isinstance(value, ferrule.Array):
        return np.asarray(value).astype(dtype, copy=False)
    return value if value.dtype == dtype and not value.weak else xp.astype(value, dtype)


def require(condition: Value | bool, error: Callable[[], Exception]) -> None:
    """Raise `error()` unless `condition` holds: now if it is known, or else when it is reached."""

    def fail() -> None:
        raise error()

    if not is_known(condition):
        lax.cond(xp.all(condition), lambda: None, lambda: ferrule.io_callback(fail, None))
    elif not np.all(condition):
        fail()
