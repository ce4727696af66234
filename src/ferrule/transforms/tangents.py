"""A value paired with its tangent, and the JVP of a whole program. A tangent of None is zero."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ferrule import primitives as prims
from ferrule.core.array import Array, with_weak
from ferrule.core.caching import cached_property
from ferrule.core.errors import value_error
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, either, marked, present, spread, without_none
from ferrule.core.primitive import Operands, Params, Primitive, Tangents
from ferrule.core.program import Program, cached_on_program
from ferrule.core.trace import Trace, Tracer, escaped, under
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.transforms.messages import ANCHOR, communicates, keep_p, tie_p, tied_zeros
from ferrule.transforms.stage import stage_closed


class Derivation(NamedTuple):
    """The operation that made a value. If `is_length`, the value has `_components`."""

    primitive: Primitive
    operands: Operands
    params: Params
    is_length: bool
    steps: int


class JVPTracer(Tracer):
    """A value with a tangent that is not known to be zero."""

    __slots__ = ("derivation", "primal", "tangent")

    def __init__(self, trace: Trace, primal: Array, tangent: Array) -> None:
        self.owner, self.tangent, self.type, self.weak = trace, tangent, primal.type, primal.weak
        self.primal = with_weak(primal, False) if primal.weak else primal
        self.derivation: Derivation | None = None

    def _concrete(self, purpose: str) -> np.ndarray:
        if self.owner.ended:
            raise escaped(self)
        return self.primal._concrete(purpose)

    def _constant(self, purpose: str) -> np.ndarray:
        if self.owner.ended:
            raise escaped(self)
        raise value_error(
            purpose,
            f"would lose the derivative of a {self.type} that {self.owner.name} is differentiating",
            "Use ferrule.numpy instead, wrap the function in ferrule.imperative, or use "
            "lax.stop_gradient if the value is meant as a constant.",
        )

    def __repr__(self) -> str:
        return f"Traced<{self.primal!r} in {self.owner.name}>"


class Derivative(NamedTuple):
    """`program` takes the `captures`, the primal inputs and then their nonzero tangents.

    It gives the primal outputs, and then the tangents of those that are marked `nonzero`.
    """

    program: Program
    captures: list[Array]
    nonzero: Flags


class TangentTrace(Trace):
    """What JVP rules may ask of their trace. With `reverse_mode`, tangents will be transposed.

    `roots` are the tangents that it starts from, to which those of messages are tied.
    """

    passes_calls_on = True

    def __init__(self, name: str, reverse_mode: bool, roots: Operands) -> None:
        super().__init__(name)
        self.reverse_mode = reverse_mode
        self._roots = roots

    @cached_property
    def _anchor(self) -> Array:
        with under(self.parent):
            return tied_zeros(ANCHOR, self._roots)

    def derive(self, program: Program, nonzero: Flags, force: Flags | None = None) -> Derivative:
        """The JVP of `program` for these tangents. At least the outputs in `force` have one."""
        anchored = communicates(program.effects)
        derived, flags = _jvp_program(
            program, type(self), nonzero, self.reverse_mode, force, anchored
        )
        return Derivative(derived, [self._anchor] if anchored else [], flags)

    def anchored(self, primals: Operands, tangents: Tangents) -> list[Array | None]:
        """A tangent for each floating operand of a message, none of them a constant."""
        filled = real_zeros(tangents, primals)
        return [None if t is None else tie_p.bind(t, self._anchor) for t in filled]

    def keep(self, tangents: Tangents) -> None:
        """Have the backward pass reach whatever made these tangents, even if nothing uses them."""
        for tangent in without_none(tangents) if self.reverse_mode else ():
            keep_p.bind(tangent)

    def pack(self, primals: Operands, tangents: Tangents) -> list[Array]:
        pairs = zip(primals, tangents, strict=True)
        return [x if tangent is None else JVPTracer(self, x, tangent) for x, tangent in pairs]

    def unpack(self, arrays: Operands) -> tuple[list[Array], list[Array | None]]:
        """Strong primals, and tangents."""
        primals: list[Array] = []
        tangents: list[Array | None] = []
        for x in arrays:
            if type(x) is JVPTracer and x.owner is self:
                primals.append(x.primal)
                tangents.append(x.tangent)
            else:
                primals.append(with_weak(x, False) if x.weak else x)
                tangents.append(None)
        return primals, tangents

    def derivation_of(self, x: Array) -> Derivation | None:
        return x.derivation if type(x) is JVPTracer and x.owner is self else None

    def differentiate(
        self, function: Callable[..., Sequence[Array]], primals: Operands, tangents: Tangents
    ) -> tuple[list[Array], list[Array | None]]:
        """The results of `function`, and their tangents."""
        with under(self):
            return self.unpack(function(*self.pack(primals, tangents)))


def real_zeros(tangents: Tangents, primals: Sequence[Array | ShapedArray]) -> list[Array | None]:
    """The tangents, with None only for integers."""
    pairs = zip(tangents, primals, strict=True)
    return [prims.instantiate(t, x) if is_inexact(x.dtype) else None for t, x in pairs]


@cached_on_program
def _jvp_program(
    program: Program,
    kind: type[TangentTrace],
    nonzero: Flags,
    reverse_mode: bool,
    force: Flags | None,
    anchored: bool,
) -> tuple[Program, Flags]:
    has_tangent: list[bool] = []

    def both(roots: Operands, primals: Operands, given: Operands) -> list[Array]:
        with kind("jvp", reverse_mode, roots) as trace:
            results = replay(program, trace.pack(primals, spread(given, nonzero)))
        outputs, tangents = trace.unpack(results)
        has_tangent[:] = either(present(tangents), force) if force else present(tangents)
        pairs = marked(zip(tangents, outputs, strict=True), has_tangent)
        return [*outputs, *(prims.instantiate(*pair) for pair in pairs)]

    types = [ANCHOR] * anchored, program.input_types, marked(program.input_types, nonzero)
    return stage_closed(both, types, "jvp"), has_tangent
