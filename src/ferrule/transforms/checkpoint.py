"""`checkpoint`: saving a function's arguments for the backward pass, and recomputing the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ferrule.arguments import FlatFunction, P, R, argument_positions, transformed, unsupported
from ferrule.core.array import Array, strong
from ferrule.transforms.calls import Call, replay_program
from ferrule.transforms.stage import stage, stage_call

# `checkpoint(*operands; program, recomputed)`; `recomputed` marks the backward pass's copy.
checkpoint_p = Call("checkpoint")
checkpoint_p.recomputes = True
checkpoint_p.def_lowering(replay_program)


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

    >>> import ferrule
    >>> layer = ferrule.checkpoint(lambda x: (x * x) ** 2)
    >>> print(ferrule.grad(lambda x: layer(layer(x)))(1.0))
    16.0
    """
    if policy is not None:
        raise unsupported("checkpoint", "policy", "Wrap only the parts that are to be recomputed.")

    @transformed("checkpoint", fun)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        static = argument_positions("static_argnums", static_argnums, len(args))
        flat = FlatFunction(fun, args, kwargs, static)
        arrays = flat.arrays()
        program, captures = stage_call(flat, arrays, f"checkpoint({flat.name})")
        results = checkpoint_p(*strong([*captures, *arrays]), program=program, recomputed=False)
        return flat.out_tree.unflatten(results)

    return checkpointed


remat = checkpoint


def recomputed(function: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
    """`function(*arrays)`, never merged with equal work before it, whose values can so be freed."""
    program, captures = stage(function, [x.type for x in arrays], "a recomputation")
    return checkpoint_p(*strong([*captures, *arrays]), program=program, recomputed=True)
