"""`checkpoint`: saving a function's arguments for the backward pass, and recomputing the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ferrule.arguments import (
    FlatFunction,
    P,
    R,
    argument_positions,
    require_callable,
    unsupported,
    wraps,
)
from ferrule.core.array import Array, strong
from ferrule.core.flags import Flags, marked, merge, unmarked
from ferrule.core.primitive import Operands, Params
from ferrule.core.program import Program, cached_on_program
from ferrule.transforms.calls import Call, replay_program
from ferrule.transforms.dead_code import dce, keep_inputs, repeatable
from ferrule.transforms.partial_eval import partial_eval
from ferrule.transforms.stage import StagingTrace, stage


def checkpoint(
    fun: Callable[P, R],
    *,
    prevent_cse: bool = True,
    policy: None = None,
    static_argnums: int | Sequence[int] = (),
) -> Callable[P, R]:
    """`fun`, with its intermediate values recomputed in the backward pass instead of saved.

    An effect in `fun` still runs once: its results are saved. The recomputation is never merged
    with the forward pass, whatever `prevent_cse` says.
    """
    require_callable("checkpoint", fun)
    if policy is not None:
        raise unsupported("checkpoint", "policy", "Wrap only the parts that are to be recomputed.")

    @wraps(fun)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        static = argument_positions("static_argnums", static_argnums, len(args))
        flat = FlatFunction(fun, args, kwargs, static)
        arrays = flat.arrays()
        types, weak = [x.type for x in arrays], [x.weak for x in arrays]
        name = f"checkpoint({flat.name})"
        program, captures = stage(flat, types, name, weak, flat.describe_input)
        results = checkpoint_p.bind(
            *strong([*captures, *arrays]), program=program, recomputed=False
        )
        return flat.out_tree.unflatten(results)

    return checkpointed


remat = checkpoint


class _Passes(NamedTuple):
    """`forward` gives the known outputs, then the results of its effects.

    `backward` takes the `needed` ones of the known inputs, those results and the unknown inputs.
    """

    forward: Program
    backward: Program
    needed: Flags
    unknown_outputs: Flags


@cached_on_program
def _passes(program: Program, unknown: Flags) -> _Passes:
    halves = partial_eval(program, unknown)
    known, later = halves.known, halves.unknown
    again, saved = repeatable(Program(known.inputs, known.equations, halves.residuals))
    inputs, equations = [*again.inputs, *halves.unknown_inputs], again.equations + later.equations
    backward, needed = dce(Program(inputs, equations, later.outputs))
    return _Passes(
        halves.saving(saved), keep_inputs(backward, needed), needed, halves.unknown_outputs
    )


class _Checkpoint(Call):
    """`checkpoint(*operands; program, recomputed)`; `recomputed` marks the backward pass's copy."""

    def partial_eval(
        self, trace: StagingTrace, operands: Operands, unknown: Flags, params: Params
    ) -> list[Array]:
        forward, backward, needed, unknown_outputs = _passes(params["program"], unknown)
        known = unmarked(operands, unknown)
        results = self.run(forward, known, params)
        saved = results[list(unknown_outputs).count(False) :]
        inputs = marked([*known, *saved, *marked(operands, unknown)], needed)
        later = trace.record(self, inputs, {"program": backward, "recomputed": True})
        return merge(unknown_outputs, later, results)


checkpoint_p = _Checkpoint("checkpoint")
checkpoint_p.def_lowering(replay_program)
