"""Visiting the steps of a loop last to first, in a fixed amount of memory.

The steps are taken in blocks. The last block is run again from a checkpoint, saving a row for each
step, and its rows are visited backwards; then the block before it. Checkpoints are a stack of
fixed depth, placed by Griewank's binomial rule: with `s` of them, and no step run more than `r + 1`
times, C(s + r, r) blocks can be reversed. All of it is plain loops over arrays of fixed shape.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from ferrule import primitives as prims
from ferrule.arguments import flatten_arrays, unflatten
from ferrule.core import dims
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Size
from ferrule.core.primitive import Operands
from ferrule.core.program import Program
from ferrule.core.types import INDEX, OPAQUE, ShapedArray, real_dtype
from ferrule.transforms.stage import share_captures, stage
from ferrule.tree_util import tree_leaves

T = TypeVar("T")
# Binds a while loop: `run(cond, body, consts, carry)`.
RunWhile = Callable[[Program, Program, Operands, Operands], list[Array]]
Pair = tuple[list[Array], list[Array]]


class Budget(NamedTuple):
    """How many checkpoints there are, and the most rows in a block and bytes in them."""

    checkpoints: int
    rows: int
    row_bytes: int
    allocate: Callable[[ShapedArray], Array]


def _reserve(type: ShapedArray) -> Array:
    if type.dtype is OPAQUE:  # a stray word would be followed as an address
        return prims.zeros_like(type)
    part = ShapedArray(type.shape, real_dtype(type.dtype))
    room = prims.reserve_p(type=part)
    return room if part == type else prims.make_complex(room, prims.reserve_p(type=part))


TO_RUN = Budget(32, 4096, 2**20, _reserve)
# An interpreter may look at every value, so none is left unwritten.
TO_INTERPRET = TO_RUN._replace(rows=64, allocate=prims.zeros_like)
# A further derivative checkpoints this loop, whose state holds these checkpoints: so keep few.
TO_DIFFERENTIATE = Budget(12, 16, 2**16, prims.zeros_like)
_MOST_REPEATS = 40


class Steps(NamedTuple):
    """`length` times: `state, rows = source(state)`, then `carry = visit(carry, rows)`."""

    run: RunWhile
    length: Array
    source: Callable[[Operands], tuple[Operands, Operands]]
    state: list[Array]
    visit: Callable[[Operands, Operands], list[Array]]
    carry: list[Array]


def _while(run: RunWhile, test: Callable[[T], Array], step: Callable[[T], T], start: T) -> T:
    """A `while_loop` of strong arrays."""
    leaves, tree = flatten_arrays(start, "the carry")
    types = [x.type for x in leaves]
    cond = stage(lambda *xs: [test(unflatten(tree, xs))], types, "a loop")
    body = stage(lambda *xs: tree_leaves(step(unflatten(tree, xs))), types, "a loop")
    programs, consts = share_captures([cond, body])
    return unflatten(tree, run(programs[0], programs[1], consts, leaves))


def _repeat(run: RunWhile, count: Array, step: Callable[[Array, T], T], start: T) -> T:
    def counted(state: tuple[Array, T]) -> tuple[Array, T]:
        return prims.add(state[0], 1), step(*state)

    first = prims.scalar(0, INDEX), start
    return _while(run, lambda state: prims.lt(state[0], count), counted, first)[1]


def visit_in_order(steps: Steps) -> list[Array]:
    def step(index: Array, both: Pair) -> Pair:
        state, rows = steps.source(both[0])
        return list(state), steps.visit(both[1], rows)

    return _repeat(steps.run, steps.length, step, (steps.state, steps.carry))[1]


def visit_in_reverse(
    loop: Steps, row_types: Sequence[ShapedArray], most_steps: Size | float, budget: Budget
) -> list[Array]:
    """As `visit_in_order`, but `visit` gets the last rows first."""
    run, count, source, start, visit, carry = loop
    depth, block = _layout([x.type for x in start], row_types, most_steps, budget)
    block_steps, zero = prims.scalar(block, INDEX), prims.scalar(0, INDEX)

    def stack_of(type: ShapedArray, size: Size) -> Array:
        return budget.allocate(ShapedArray((size, *type.shape), type.dtype))

    def round_(progress: Any) -> Any:
        """From the top checkpoint, run on to a new one; or if one block is left, reverse that."""
        end, top, checkpoints, carry = progress
        first, *state = (read_row(stack, top) for stack in checkpoints)
        left = prims.sub(end, first)
        blocks = prims.add(prims.floor_div(prims.sub(left, 1), block_steps), 1)
        is_last = prims.eq(blocks, 1)
        onwards = prims.mul(_blocks_to_skip(blocks, prims.sub(depth, top), depth), block_steps)
        steps = prims.select(is_last, left, onwards)

        # One loop serves both purposes. Two might round differently, and so take different paths.
        def advance(index: Array, both: Pair) -> Pair:
            state, rows = source(both[0])
            return list(state), _write_rows(both[1], rows, prims.select(is_last, index, zero))

        empty = [stack_of(type, block) for type in row_types]
        state, saved = _repeat(run, steps, advance, (state, empty))

        def go_back(index: Array, carry: list[Array]) -> list[Array]:
            row = prims.sub(prims.sub(steps, 1), index)
            return visit(carry, [read_row(stack, row) for stack in saved])

        carry = _repeat(run, prims.select(is_last, steps, zero), go_back, carry)
        checkpoints = _write_rows(checkpoints, [prims.add(first, steps), *state], prims.add(top, 1))
        top = prims.select(is_last, prims.sub(top, 1), prims.add(top, 1))
        return prims.select(is_last, first, end), top, checkpoints, carry

    bottom = [zero, *start]
    checkpoints = _write_rows([stack_of(x.type, depth + 1) for x in bottom], bottom, zero)
    begin = count, zero, checkpoints, list(carry)
    return _while(run, lambda progress: prims.gt(progress[0], 0), round_, begin)[-1]


def _layout(
    state: Sequence[ShapedArray],
    rows: Sequence[ShapedArray],
    most_steps: Size | float,
    budget: Budget,
) -> tuple[int, Size]:
    """The number of checkpoints, and of steps in a block."""
    state_bytes, row_bytes = (sum(t.size * t.dtype.itemsize for t in ts) for ts in (state, rows))
    depth, most_rows = budget.checkpoints, budget.rows
    if isinstance(most_steps, int):
        root = math.isqrt(most_steps)
        depth, most_rows = min(depth, root + 1), min(most_rows, root)
    block = 1 + dims.minimum(most_rows, budget.row_bytes // (row_bytes + 1))
    # Where steps touch little of a large state, longer blocks pay for copying it.
    return depth, block + 2 * state_bytes // (row_bytes + 8)


def _blocks_to_skip(blocks: Array, free: Array, depth: int) -> Array:
    """Where the next checkpoint goes among `blocks`, with `free` of them, the top one included."""
    table = _reach(depth)
    reach, with_one_fewer = read_row(table, free), read_row(table, prims.sub(free, 1))
    too_few = prims.sub(prims.reduce_sum(prims.convert(prims.lt(reach, blocks), INDEX), [0]), 1)
    best = prims.minimum(
        read_row(reach, too_few), prims.sub(blocks, read_row(with_one_fewer, too_few))
    )
    return prims.select(prims.gt(free, 1), best, prims.sub(blocks, 1))


@functools.cache
def _reach(depth: int) -> Array:
    """How many blocks can be reversed, by the number of checkpoints and of repeats."""
    table = [
        [min(math.comb(free + repeats, repeats), 2**62) for repeats in range(_MOST_REPEATS)]
        for free in range(depth + 1)
    ]
    return HostArray(np.array(table, INDEX))


def read_row(stack: Array, index: Array | int) -> Array:
    return prims.reshape(prims.slice_axis(stack, 0, index, 1), stack.shape[1:])


def write_row(
    stack: Array, row: Array, index: Array, combine: Literal["set", "add"] = "set"
) -> Array:
    window = prims.reshape(row, (1, *row.shape))
    return prims.update_slice(stack, window, [index, *[0] * row.ndim], combine=combine)


def _write_rows(stacks: Operands, rows: Operands, index: Array) -> list[Array]:
    return [write_row(stack, row, index) for stack, row in zip(stacks, rows, strict=True)]
