"""Operations that still hold users' Python functions, which may close over any tracer.

They stay Python for as long as the traces in force allow, so that outside `jit` a derivative rule
can branch on values. Any other trace has them staged, with what they captured as operands.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from ferrule.core.array import Array
from ferrule.core.primitive import Operands
from ferrule.core.trace import active_trace
from ferrule.transforms.stage import StagingTrace
from ferrule.transforms.tangents import TangentTrace

# Every function that an open call holds maps arrays to a list of them, with None for a zero.
ArrayFunction: TypeAlias = Callable[..., list[Any]]


class OpenCall:
    """A `PythonCall` with a say in how the traces of differentiation treat it."""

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
