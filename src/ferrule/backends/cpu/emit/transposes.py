"""A nest that only transposes is emitted in square blocks, turned over in registers."""

from __future__ import annotations

import contextlib

from ferrule.backends.cpu.emit import memory_access as memory
from ferrule.backends.cpu.emit.frame import Frame, stored_type
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Expr
from ferrule.backends.cpu.ir.statements import Nest
from ferrule.backends.cpu.passes.vectorize import BLOCK_SIDE
from ferrule.backends.llvm.builder import I64, Type, Value, constant


def emit_transpose(frame: Frame, nest: Nest, across: Expr) -> None:
    """The source is contiguous along `across`, and the target along the vector counter."""
    f, (store,), down = frame.function, nest.stores, nest.vector
    assert down is not None
    source = store.value.payload, ex.address(store.value.payload, store.value.args[1:]), down
    target = store.buffer, ex.address(store.buffer, store.indices), across
    type = Type(stored_type(store.buffer.dtype), BLOCK_SIDE)
    left: dict[Expr, Value] = {}

    def lines(
        side: tuple[Buffer, Expr, Expr], along: Expr, whole: bool
    ) -> list[tuple[Value, Value | None]]:
        """Where each line of the block starts, and which of its lanes exist."""
        buffer, address, stepping = side
        start = f.offset(frame.pointer(buffer), type.scalar, frame.index(address))
        step = ex.linear_parts(address)[0][stepping]
        starts = [f.offset(start, type.scalar, frame.size(n * step)) for n in range(BLOCK_SIDE)]
        if whole:
            return [(pointer, None) for pointer in starts]
        lanes = constant(range(BLOCK_SIDE), Type("i64", BLOCK_SIDE))
        exists = (
            f.compare("icmp sgt", left[stepping], constant(n, I64)) for n in range(BLOCK_SIDE)
        )
        counts = (f.select(line, left[along], constant(0, I64)) for line in exists)
        masks = [f.compare("icmp slt", lanes, f.splat(count, BLOCK_SIDE)) for count in counts]
        return list(zip(starts, masks, strict=True))

    def has_whole_blocks(counter: Expr) -> bool:
        """Outside tiles, the last block is moved back to overlap the one before."""
        if counter is not nest.tiled or not frame.tile:
            return isinstance(counter.extent, int)
        return not nest.halo and counter.extent % BLOCK_SIDE == frame.tile_size % BLOCK_SIDE == 0

    are_whole = has_whole_blocks(down) and has_whole_blocks(across)
    side = constant(BLOCK_SIDE, I64)
    with contextlib.ExitStack() as loops:
        for counter in (*(c for c in nest.counters if c not in (down, across)), down, across):
            start, stop = frame.range_of(counter, nest.tiled)
            step = BLOCK_SIDE if counter in (down, across) else 1
            index = loops.enter_context(f.count(start, stop, step))
            if are_whole and counter.extent % step != 0:
                index = f.intrinsic("smin", index, f.binary("sub", stop, side))
            frame.counters[counter], left[counter] = index, f.binary("sub", stop, index)
        shorter = f.intrinsic("smin", left[down], left[across])
        for whole, test in ((True, "icmp sge"), (False, "icmp slt"))[: 2 - are_whole]:
            with contextlib.nullcontext() if are_whole else f.when(f.compare(test, shorter, side)):
                rows = [memory.load_run(f, p, type, 1, m) for p, m in lines(source, across, whole)]
                for column, (p, m) in zip(
                    f.transposed(rows), lines(target, down, whole), strict=True
                ):
                    memory.store_run(f, column, p, 1, m)
    for counter in nest.counters:
        del frame.counters[counter]
