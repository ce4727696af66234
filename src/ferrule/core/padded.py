"""The tracer of an array whose length depends on values. The package `ragged` operates on it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NoReturn, TypeVar

from ferrule.core.array import Array
from ferrule.core.dims import describe_lengths
from ferrule.core.errors import ConcretizationError
from ferrule.core.source import located
from ferrule.core.trace import Trace, Tracer, escaped
from ferrule.core.types import ShapedArray

T = TypeVar("T")


class PaddedTracer(Tracer):
    """The start of each axis of `padded`. The rest of that is padding, which may hold anything."""

    __slots__ = ("padded",)

    def __init__(self, trace: Trace, padded: Array, type: ShapedArray) -> None:
        self.owner, self.padded, self.type, self.weak = trace, padded, type, False

    def _concrete(self, purpose: str) -> NoReturn:
        if self.owner.ended:
            raise escaped(self)
        raise ConcretizationError(
            located(
                f"{purpose} needs the values of a traced {self.type}, which are not known yet. "
                f"{describe_lengths(*self.shape)}Use ferrule.numpy, or return the array from jit."
            )
        )


def padded(x: T) -> T | Array:
    """`x`, or if its length depends on values, all its capacity. The padding may hold anything."""
    return x.padded if isinstance(x, PaddedTracer) else x


def require_fixed_shapes(results: Iterable[object], trace: Trace) -> None:
    """Raise if one of `results` has a length that `trace` computed, and so ends with it."""
    for x in results:
        if type(x) is PaddedTracer and x.owner is trace:
            raise ConcretizationError(
                located(
                    f"{trace.name} returns a {x.type}, but only jit can return an array whose "
                    f"length depends on values. {describe_lengths(*x.shape)}Reduce the array "
                    "first, or keep a fixed shape with where(mask, x, 0) or with size=."
                )
            )
