"""Partial evaluation: running what known values decide, and recording what depends on the others.

Under a JVP the primals are known and the tangents are not, so the unknown half is the linear
map that reverse mode transposes. The known values that it reads are its residuals.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ferrule.core.array import Array
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags, either, marked, unmarked
from ferrule.core.primitive import Operands, Params, Primitive
from ferrule.core.program import Atom, Program, Var, cached_on_program
from ferrule.core.trace import EAGER, PythonCall, active_trace, under
from ferrule.transforms.dead_code import dce
from ferrule.transforms.higher_order import HigherOrder, OpenCall
from ferrule.transforms.stage import StagedTracer, StagingTrace


class PartialEvalTrace(StagingTrace):
    """Records the operations on its tracers, which are unknown, and lets the others run."""

    passes_calls_on = may_capture = True

    def __init__(self, name: str) -> None:
        super().__init__(name, lambda _: "a tangent, in which a derivative rule must be linear")

    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        unknown = list(map(self.owns, operands))
        token = active_trace.set(self.parent)
        try:
            if True not in unknown:
                return self.parent.process(primitive, operands, params)
            if isinstance(primitive, HigherOrder):
                return primitive.partial_eval(self, operands, unknown, params)
            return self.record(primitive, operands, params)
        finally:
            active_trace.reset(token)

    def process_call(self, call: PythonCall, operands: Operands) -> list[Array]:
        if any(map(self.owns, operands)):
            assert isinstance(call, OpenCall)
            return call.partial_eval(self, operands)
        with under(self.parent):
            return self.parent.process_call(call, operands)


class Halves(NamedTuple):
    """A program in two. The `residuals` are variables of `known` and the first inputs of `unknown`.

    Each half takes its own inputs and gives its own outputs, in their old order.
    """

    known: Program
    unknown: Program
    residuals: Sequence[Var]
    unknown_outputs: Flags

    def saving(self, extra: Iterable[Var]) -> Program:
        """The known half, giving `extra` after its own outputs."""
        return dce(self.known.with_outputs([*self.known.outputs, *extra]))[0]

    @property
    def unknown_inputs(self) -> Sequence[Var]:
        return self.unknown.inputs[len(self.residuals) :]


class _UnknownHalf(PartialEvalTrace):
    def atom(self, array: Array) -> Atom:
        """A residual keeps the variable that it has in the known half."""
        if isinstance(array, StagedTracer) and array.owner is self.parent:
            self.captures[array.variable] = array
            return array.variable
        return super().atom(array)


@cached_on_program
def partial_eval(program: Program, unknown: Flags, force: Flags | None = None) -> Halves:
    """The halves of `program`, given its `unknown` inputs. Outputs in `force` count as unknown."""
    with StagingTrace("a known half") as now, _UnknownHalf("an unknown half") as later:
        types = zip(program.input_types, unknown, strict=True)
        outputs = replay(program, [(later if flag else now).new_input(t) for t, flag in types])
    unknown_outputs = list(map(later.owns, outputs))
    if force is not None:
        unknown_outputs = either(unknown_outputs, force)
    known, _ = now.finish(unmarked(outputs, unknown_outputs))
    rest, used = dce(later.finish(marked(outputs, unknown_outputs))[0])
    residuals = marked(later.captures, used[: len(later.captures)])
    return Halves(known, rest.with_inputs([*residuals, *later.inputs]), residuals, unknown_outputs)


def is_staging() -> bool:
    """Whether values are out of reach. Partial evaluation still computes those that it knows."""
    trace = active_trace.get()
    while trace is not EAGER:
        if isinstance(trace, StagingTrace) and not isinstance(trace, PartialEvalTrace):
            return True
        trace = trace.parent
    return False
