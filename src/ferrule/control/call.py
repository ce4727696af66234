"""`call`: a program that one back end compiles as a whole, which is what `jit` binds."""

from __future__ import annotations

import numpy as np

from ferrule.control.eager import compile_and_run, jit_disabled, run_compiled
from ferrule.core.array import Array, HostArray, strong
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Operands, Params, Primitive
from ferrule.core.program import Program
from ferrule.transforms.calls import Call
from ferrule.transforms.higher_order import Wiring
from ferrule.transforms.stage import StagingTrace


class _CompiledCall(Call):
    """`call(*operands; program, name, backend)`, and perhaps a bar for its loops' `progress`."""

    def wiring(self, params: Params) -> Wiring:
        return Wiring([params["program"]])

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        self.types([operand.type for operand in operands], params)
        if jit_disabled.get():
            return replay(params["program"], strong(operands))
        if "progress" in params and params["backend"] == "cpu":  # the compiler must see the call
            return compile_and_run(self, operands, params)
        return run_compiled(params["program"], operands, params["backend"])


call_p = _CompiledCall("call")


@call_p.def_impl
def _call_another_backend(
    *operands: np.ndarray, program: Program, backend: str, **others: object
) -> list[np.ndarray]:
    """What compiled code does with a call that it does not inline."""
    results = run_compiled(program, list(map(HostArray, operands)), backend)
    return list(map(np.asarray, results))


class _InliningTrace(StagingTrace):
    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        if primitive is call_p and params["backend"] == "cpu" and "progress" not in params:
            return replay(params["program"], operands)
        return super().process(primitive, operands, params)


def inline_calls(program: Program) -> Program:
    """`program` with its calls to the default back end replaced by their equations."""
    if not any(equation.primitive is call_p for equation in program.equations):
        return program
    with _InliningTrace("a call") as trace:
        return trace.finish(replay(program, list(map(trace.new_input, program.input_types))))[0]
