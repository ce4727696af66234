"""Copying a buffer into another layout, where a nest would otherwise gather it lane by lane.

The copy pays if its elements are read many times, or if it can be made by transposing whole blocks
in registers. Tiling then usually shrinks it to a piece that stays in cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ferrule.backends.cpu.ir import building
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Expr
from ferrule.backends.cpu.ir.statements import Block, Loop, Nest, Routine, Statement, map_blocks
from ferrule.backends.cpu.passes.vectorize import (
    BLOCK_SIDE,
    LEAST_REUSE,
    is_worth_repacking,
    planned,
    transposed_counter,
)
from ferrule.core.dims import nominal, product

_Copies = dict[tuple[Buffer, int], Nest]


def repack(routine: Routine) -> Routine:
    return replace(routine, body=_block(routine.body))


def _block(block: Block) -> Block:
    result: list[Statement] = []
    for statement in block:
        copies: _Copies = {}
        statement = _reading_copies(statement, (), statement.writes, copies)
        result += [*copies.values(), map_blocks(statement, _block)]
    return tuple(result)


def _reading_copies(
    statement: Statement, loops: Sequence[Expr], changing: frozenset[Buffer], copies: _Copies
) -> Statement:
    """`statement` reading from `copies`, to which this adds, of buffers that stay as they are."""
    if isinstance(statement, Loop):
        inside = (*loops, statement.counter)
        return map_blocks(
            statement,
            lambda body: tuple(_reading_copies(s, inside, changing, copies) for s in body),
        )
    if not isinstance(statement, Nest) or statement.vector is None:
        return statement
    nest = statement
    if not loops and transposed_counter(nest):
        return nest

    def visit(expr: Expr) -> Expr:
        axis = _better_last_axis(expr, nest, loops) if expr.op == "load" else None
        if axis is None or expr.payload in changing:
            return expr
        if (expr.payload, axis) not in copies:
            copies[expr.payload, axis] = _copy(expr.payload, axis)
        return ex.guarded_load(
            copies[expr.payload, axis].stores[0].buffer, expr.args[0], expr.args[1:]
        )

    if all(_better_last_axis(load, nest, loops) is None for load in nest.loads):
        return nest
    results = ex.rewrite(nest.nodes, {}, visit)
    return replace(nest, stores=tuple(store.mapped(results) for store in nest.stores), copies=None)


def _better_last_axis(load: Expr, nest: Nest, loops: Sequence[Expr]) -> int | None:
    buffer, indices, vector = load.payload, load.args[1:], nest.vector
    assert vector is not None
    axes = [axis for axis, index in enumerate(indices) if vector in index.counters]
    if (
        len(axes) != 1
        or ex.step_along(indices[axes[0]], vector) != 1
        or buffer.strides[axes[0]] == 1
    ):
        return None
    elements = nominal(product(buffer.shape))
    siblings = sum(other.payload is buffer for other in nest.loads)
    reads = siblings * nominal(product(c.extent for c in (*loops, *nest.counters)))
    long_axes = [axis for axis in buffer.order if buffer.shape[axis] != 1] or buffer.order
    sides = [nominal(buffer.shape[axis]) for axis in (axes[0], long_axes[-1])]
    in_blocks = min(sides) >= BLOCK_SIDE and buffer.dtype.itemsize >= 4 and 2 * reads > elements
    worthwhile = is_worth_repacking(buffer) and (in_blocks or reads >= LEAST_REUSE * elements)
    return axes[0] if worthwhile else None


def _copy(source: Buffer, last_axis: int) -> Nest:
    assert source.order is not None
    order = (*(axis for axis in source.order if axis != last_axis), last_axis)
    target = Buffer(source.shape, source.dtype, order=order, bounds=source.bounds)
    return planned(building.fill(target, lambda at: ex.load(source, at)), None)
