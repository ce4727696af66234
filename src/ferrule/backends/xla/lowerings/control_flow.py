"""Loops and branches. One that holds effects carries the token, beside its arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.xla.builder import current_builder
from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.core.evaluate import replay
from ferrule.core.primitive import Builtin, Operands
from ferrule.core.program import Program
from ferrule.core.types import INDEX

# `barrier(*operands)` gives its operands, as values that XLA cannot see through.
barrier_p = Builtin("barrier", multiple_results=True)
barrier_p.def_abstract_eval(lambda *operands: list(operands))


def _barrier(*operands: Array) -> Sequence[Array]:
    return current_builder().operation("optimization_barrier", operands, [x.type for x in operands])


def _loop(
    test: Callable[..., Operands], step: Callable[..., Operands], start: Operands, ordered: bool
) -> Sequence[Array]:
    builder, types = current_builder(), [x.type for x in start]
    regions = (
        builder.region(types, test, takes_token=ordered),
        builder.region(types, step, takes_token=ordered, gives_token=ordered),
    )
    return builder.operation(
        "while", start, types, *regions, takes_token=ordered, gives_token=ordered
    )


def _while(*operands: Array, cond: Program, body: Program, num_consts: int) -> Sequence[Array]:
    consts, start = operands[:num_consts], operands[num_consts:]

    def test(*carry: Array) -> list[Array]:
        return replay(cond, [*consts, *carry])

    def step(*carry: Array) -> list[Array]:
        return replay(body, [*consts, *carry])

    if not current_builder().needs_token(cond):
        return _loop(test, step, start, current_builder().needs_token(body))

    # XLA's test cannot give a token back, so this one runs before the loop and after each step.
    def tested(carry: Operands) -> list[Array]:
        return [*test(*carry), *carry]

    return _loop(
        lambda going, *carry: [going],
        lambda going, *carry: tested(step(*carry)),
        tested(start),
        ordered=True,
    )[1:]


def _scan(
    *operands: Array, body: Program, length: Size, reverse: bool, num_consts: int, num_carry: int
) -> Sequence[Array]:
    consts, rest = operands[:num_consts], operands[num_consts:]
    start, xs = rest[:num_carry], rest[num_carry:]
    blanks = [prims.full((length, *y.shape), 0, y.dtype) for y in body.output_types[num_carry:]]
    if length == 0:
        return [*start, *blanks]

    def step(count: Array, *state: Array) -> list[Array]:
        row = prims.sub(length - 1, count) if reverse else count
        rows = [prims.reshape(prims.slice_axis(x, 0, row, 1), x.shape[1:]) for x in xs]
        results = replay(body, [*consts, *state[:num_carry], *rows])
        stacks = [
            prims.update_slice(stack, prims.reshape(y, (1, *y.shape)), [row, *[0] * y.ndim])
            for stack, y in zip(state[num_carry:], results[num_carry:], strict=True)
        ]
        return [prims.add(count, 1), *results[:num_carry], *stacks]

    def test(count: Array, *state: Array) -> list[Array]:
        return [prims.lt(count, length)]

    state = [prims.scalar(0, INDEX), *start, *blanks]
    return _loop(test, step, state, current_builder().needs_token(body))[1:]


def _cond(index: Array, *operands: Array, branches: Sequence[Program]) -> Sequence[Array]:
    builder = current_builder()
    ordered = any(map(builder.needs_token, branches))
    chosen = prims.convert(
        prims.maximum(prims.minimum(index, len(branches) - 1), 0), np.dtype(np.int32)
    )
    regions = [
        builder.region([], functools.partial(replay, branch, operands), gives_token=ordered)
        for branch in branches
    ]
    return builder.operation(
        "case", [chosen], branches[0].output_types, *regions, gives_token=ordered
    )


LOWERINGS: dict[str, Callable[..., Any]] = {
    "while": _while,
    "scan": _scan,
    "cond": _cond,
    "barrier": _barrier,
}
