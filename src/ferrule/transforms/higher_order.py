"""Operations that hold programs or functions, whose rules need more than the public ones get."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.core.flags import Flags
from ferrule.core.primitive import (
    Axes,
    Batched,
    Builtin,
    LinearOperands,
    Operands,
    Paired,
    Params,
    Primitive,
    Tangents,
)
from ferrule.core.program import Equation, Program
from ferrule.core.source import located
from ferrule.core.trace import active_trace
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.primitives.cotangents import Cotangents
from ferrule.transforms.stage import StagingTrace
from ferrule.transforms.tangents import TangentTrace


class Batch(NamedTuple):
    """A batch of `size` examples, of which those in `mask` are on; with no mask, all are.

    Examples that are the `columns` of one Jacobian share a single run of each unbatched effect. A
    message is batched whatever its operands are, since its peer's may be, unless the examples
    `shares_messages`: in `jacfwd` the primal ones are batched on no process, and tangents on all.
    """

    size: Size
    mask: Array | None = None
    columns: bool = False
    shares_messages: bool = False

    @property
    def operands(self) -> list[Array]:
        """What a program batched for these examples takes before its own inputs."""
        return [] if self.mask is None else [self.mask]

    def any_on(self) -> Array:
        assert self.mask is not None
        return prims.reduce_max(self.mask, [0])

    def at_front(self, arrays: Operands, axes: Axes, chosen: Flags | None = None) -> list[Array]:
        """`arrays`, with the batch along axis 0 in the `chosen` ones; by default, in all."""
        triples = zip(arrays, axes, chosen or [True] * len(arrays), strict=True)
        return [prims.batch_at(x, axis, self.size) if flag else x for x, axis, flag in triples]

    def guard(self, x: Array, axis: int | None, any_dtype: bool = False) -> Array:
        """`x` with zeros in the examples that are off, which also masks its cotangent."""
        if self.mask is None or axis is None or not (any_dtype or is_inexact(x.dtype)):
            return x
        on = prims.broadcast_in_dim(self.mask, x.shape, (axis,))
        return prims.select(on, x, 0 if is_inexact(x.dtype) else prims.scalar(0, x.dtype))


class Kept(NamedTuple):
    """An equation's new parameters, and which of its operands and results it keeps."""

    params: Params
    operands: Flags
    results: Flags


class Wiring(NamedTuple):
    """How operands reach the `regions` that give the results: a loop's body, or each branch.

    From the `first` on, the operands are a region's inputs. In a loop, the inputs at the positions
    of `carry` only start as those; each step gives their next values as its first outputs.
    """

    regions: Sequence[Program]
    first: int = 0
    carry: range | None = None
    test: Program | None = None  # of a `while`, with the inputs of the body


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

    def wiring(self, params: Params) -> Wiring | None:
        """None unless passes may look inside, as they do in a loop, a branch or a plain call."""
        return None

    def jvp(
        self, trace: TangentTrace, primals: Operands, tangents: Tangents, params: Params
    ) -> Paired:
        """The results and their tangents, None being zero."""
        raise NotImplementedError

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        """The results and their batch axes. Perhaps no operand is batched."""
        raise NotImplementedError

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        """A cotangent or None for each operand of an equation that `partial_eval` found unknown."""
        raise NotImplementedError

    def partial_eval(
        self, trace: StagingTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        """Compute now what the known operands decide, and record the rest in `trace`."""
        return trace.record(self, operands, params)

    def dce(self, num_operands: int, used: Flags, params: Params) -> Kept:
        """Drop what the `used` results and the effects do not need."""
        return Kept(params, [True] * num_operands, [True] * len(used))

    def zero_results(self, zero: Flags, params: Params) -> Flags | None:
        """Which results are surely zero if the marked operands are; None if none is known to be."""
        return None


def wiring_of(equation: Equation) -> Wiring | None:
    primitive = equation.primitive
    return primitive.wiring(equation.params) if isinstance(primitive, HigherOrder) else None


class Solver(Primitive):
    """Finds the arrays that a linear map takes to its last operands; the others are captures.

    Each of its regions takes operands like its own. `product` names the one that is the map, and
    `solution` the one that gives the results. Any others serve only its derivatives.
    """

    def __init__(self, name: str, product: str, solution: str) -> None:
        super().__init__(name, multiple_results=True)
        self.product, self.solution = product, solution


# Every function that an open call holds maps arrays to a list of them, with None for a zero.
ArrayFunction: TypeAlias = Callable[..., list[Any]]


class OpenCall:
    """An operation that still holds a user's Python functions, which may close over any tracer.

    They stay Python for as long as the traces in force allow, so that outside `jit` a derivative
    rule can branch on values. Any other trace has them staged, with their captures as operands.
    """

    def bind(self, operands: Operands) -> list[Array]:
        return active_trace.get().process_call(self, operands)

    def stage(self, operands: Operands) -> list[Array]:
        raise NotImplementedError

    def wrapped(self, wrap: Callable[[ArrayFunction], ArrayFunction]) -> OpenCall:
        """The same call with `wrap` applied to each of its functions."""
        raise NotImplementedError

    def run(self, operands: Operands) -> list[Array]:
        return self.stage(operands)

    def jvp(self, trace: TangentTrace, operands: Operands) -> list[Array]:
        return self.stage(operands)

    def partial_eval(self, trace: StagingTrace, operands: Operands) -> list[Array]:
        return self.stage(operands)


def require_types(what: str, found: Sequence[ShapedArray], expected: Sequence[ShapedArray]) -> None:
    if list(found) != list(expected):
        raise TypeError(
            located(
                f"{what} must be ({', '.join(map(str, expected))}), "
                f"not ({', '.join(map(str, found))})."
            )
        )
