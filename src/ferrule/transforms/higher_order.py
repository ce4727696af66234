"""Primitives that hold programs, whose rules need more than the public signatures give."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, cast

from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.core.primitive import Axes, Builtin, Operands, Params, Tangents
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.types import Linear, ShapedArray
from ferrule.transforms.flags import Flags

if TYPE_CHECKING:
    from ferrule.transforms.batch import Lanes
    from ferrule.transforms.cotangents import Cotangents
    from ferrule.transforms.jvp import JVPTrace
    from ferrule.transforms.split import SplitTrace

Pass = TypeVar("Pass", bound=Callable[..., Any])
Paired: TypeAlias = tuple[Operands, Tangents]
Batched: TypeAlias = tuple[Operands, Axes]
LinearOperands: TypeAlias = Sequence[Array | Linear]


class Pruned(NamedTuple):
    """An equation's new parameters, and which of its operands and results it keeps."""

    params: Params
    operands: Flags
    results: Flags


class HigherOrder(Builtin):
    """A primitive with programs among its parameters. Its rules run under the trace's parent."""

    # The parameters that count groups of operands, from the first operand on.
    operand_groups: tuple[str, ...] = ()
    has_own_derivative = False  # rather than that of its regions

    def __init__(self, name: str) -> None:
        super().__init__(name, multiple_results=True)
        self.def_abstract_eval(lambda *operands, **params: self.types(operands, params))

    def types(self, operands: Sequence[ShapedArray], params: Params) -> list[ShapedArray]:
        """The types of the results; raises if the operands do not fit."""
        raise NotImplementedError

    def most_runs(self, params: Params) -> Size | float:
        """How often one call may run each of its regions; infinity if there is no bound."""
        return 1

    def jvp(self, trace: JVPTrace, primals: Operands, tangents: Tangents, params: Params) -> Paired:
        """The results and their tangents, None being zero."""
        raise NotImplementedError

    def batch(self, lanes: Lanes, operands: Operands, axes: Axes, params: Params) -> Batched:
        """The results and their batch axes. Perhaps no operand is batched."""
        raise NotImplementedError

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        """A cotangent or None for each operand of an equation that `split` found unknown."""
        raise NotImplementedError

    def split(
        self, trace: SplitTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        """Compute now what the known operands decide, and record the rest in `trace`."""
        return trace.record(self, operands, params)

    def prune(self, num_operands: int, used: Flags, params: Params) -> Pruned:
        """Drop what the `used` results and the effects do not need."""
        return Pruned(params, [True] * num_operands, [True] * len(used))

    def zero_results(self, zero: Flags, params: Params) -> Flags | None:
        """Which results are surely zero if the marked operands are; None if none is known to be."""
        return None


def require_types(what: str, found: Sequence[ShapedArray], expected: Sequence[ShapedArray]) -> None:
    if list(found) != list(expected):
        raise TypeError(
            located(
                f"{what} must be ({', '.join(map(str, expected))}), "
                f"not ({', '.join(map(str, found))})."
            )
        )


def cached_on_program(derive: Pass) -> Pass:
    """Remember `derive(program, *options)`, so that a call is transformed and compiled once."""

    @functools.wraps(derive)
    def cached(program: Program, *options: Any) -> Any:
        key = (derive, *(tuple(x) if isinstance(x, list) else x for x in options))
        if key not in program.derived:
            program.derived[key] = derive(program, *options)
        return program.derived[key]

    return cast(Pass, cached)
