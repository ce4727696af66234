"""Marking the body of a scan whose gradient recomputes steps instead of stacking residuals.

The mark is a call around the body, so every transformation and interpreter passes it on, and the
loop stays an ordinary `scan` to all but its split.
"""

from __future__ import annotations

from ferrule.core.array import Array
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Operands, Params
from ferrule.core.program import Program
from ferrule.core.trace import under
from ferrule.transforms.calls import Call, replay_program
from ferrule.transforms.flags import Flags
from ferrule.transforms.split import SplitTrace
from ferrule.transforms.stage import stage_closed


class _CheckpointedStep(Call):
    def split(
        self, trace: SplitTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        with under(trace):
            return replay(params["program"], operands)


checkpointed_step_p = _CheckpointedStep("checkpointed_step")
checkpointed_step_p.def_lowering(replay_program)


def checkpointed(body: Program) -> Program:
    return stage_closed(
        lambda *inputs: checkpointed_step_p.run(body, inputs, {}), body.input_types, "a loop"
    )


def is_checkpointed(body: Program) -> bool:
    return any(equation.primitive is checkpointed_step_p for equation in body.equations)
