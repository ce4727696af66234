"""Rules for calls, loops and branches.

JAX has differentiated a program before it is translated, so its custom rules are already applied,
and only the function's own body is left to run.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.bridges.jaxprs import private
from ferrule.bridges.jaxprs.values import Region, Rule, UntranslatableError
from ferrule.extend import recomputed

Platforms: TypeAlias = Sequence[Sequence[str] | None]

CALLS = """
    call closed_call composite custom_jvp_call custom_vjp_call eval_jaxpr jit remat2
    xla_metadata_call
""".split()  # noqa: SIM905


def _call(*operands: Array, **params: Any) -> list[Array]:
    return (params.get("call_jaxpr") or params["jaxpr"])(*operands)


def _checkpoint(
    *operands: Array, jaxpr: Region, differentiated: bool, prevent_cse: object, policy: object
) -> list[Array]:
    return recomputed(jaxpr, *operands) if differentiated and prevent_cse else jaxpr(*operands)


def _tangent_of_custom_vjp(*operands: Array, **params: object) -> NoReturn:
    raise UntranslatableError("JAX has no forward mode for a custom_vjp")


def _for_cpu(platforms: Platforms) -> int:
    """None stands for all other platforms, and comes last."""
    return next(n for n, names in enumerate(platforms) if names is None or "cpu" in names)


def _cond(
    index: Array,
    *operands: Array,
    branches: Sequence[Region],
    branches_platforms: Platforms | None = None,
) -> list[Array]:
    if branches_platforms is not None:
        return branches[_for_cpu(branches_platforms)](*operands)
    return lax.switch(index, branches, *operands)


def _scan(
    *operands: Array, jaxpr: Region, length: int, reverse: bool, **layout: object
) -> list[Array]:
    num_consts, num_carry = private.scan_counts(len(operands), layout)
    consts, rest = operands[:num_consts], list(operands[num_consts:])

    def step(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        results = jaxpr(*consts, *carry, *row)
        return results[:num_carry], results[num_carry:]

    carry, ys = lax.scan(step, rest[:num_carry], rest[num_carry:], length, reverse)
    return [*carry, *ys]


def _while(
    *operands: Array, cond_jaxpr: Any, body_jaxpr: Region, cond_nconsts: int, body_nconsts: int
) -> list[Array]:
    start = cond_nconsts + body_nconsts

    def test(carry: list[Array]) -> Array:
        return cond_jaxpr(*operands[:cond_nconsts], *carry)[0]

    def step(carry: list[Array]) -> list[Array]:
        return body_jaxpr(*operands[cond_nconsts:start], *carry)

    first = list(operands[start:])
    if not cond_jaxpr.out_avals[0].shape:
        return lax.while_loop(test, step, first)

    # `vmap` has batched the test. An example that has finished keeps its carry.
    def batched_step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        running, carry = state
        carry = [
            lax.select_p(lax.broadcast_in_dim(running, old.shape, range(running.ndim)), new, old)
            for new, old in zip(step(carry), carry, strict=True)
        ]
        return test(carry), carry

    return lax.while_loop(lambda state: state[0].any(), batched_step, (test(first), first))[1]


RULES: dict[str, Rule] = {
    **dict.fromkeys(CALLS, _call),
    "cond": _cond,
    "custom_lin": _tangent_of_custom_vjp,
    "platform_index": lambda *, platforms: xp.asarray(np.int32(_for_cpu(platforms))),
    "remat2": _checkpoint,
    "scan": _scan,
    "while": _while,
}
