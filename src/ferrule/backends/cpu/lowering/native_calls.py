"""Calls to machine code, which read their operands where they lie if each item is contiguous."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Indices
from ferrule.backends.cpu.ir.statements import NativeCall, Place
from ferrule.backends.cpu.lowering.tensors import Tensor, Writer, in_memory
from ferrule.core.dims import Shape, product
from ferrule.core.source import current_source
from ferrule.core.types import ShapedArray
from ferrule.primitives.native import NativeFunction


def native_call(
    out: Writer,
    types: Sequence[ShapedArray],
    *operands: Tensor,
    function: NativeFunction,
    batch: Shape,
    results: Any,
    scratch: Sequence[ShapedArray],
    values: tuple[Any, ...],
    aliases: Sequence[tuple[int, int]],
    parallel: bool,
) -> list[Tensor]:
    counters = tuple(map(ex.counter, batch))
    aliased = dict(aliases)
    buffers = [
        out.copy_of(operands[aliased[n]]) if n in aliased else Buffer(type.shape, type.dtype)
        for n, type in enumerate(types)
    ]
    written = [_item_of(buffer, counters) for buffer in buffers]
    in_place = {operand: written[result] for result, operand in aliases}
    read = [
        in_place.get(n) or _lying(x, counters) or _stored(out, x, counters)
        for n, x in enumerate(operands)
    ]
    work = [_item_of(Buffer(type.shape, type.dtype), ()) for type in scratch]
    places = tuple(read), tuple(written), tuple(work)
    out.add(NativeCall(function, counters, *places, values, parallel, current_source()))
    return list(map(in_memory, buffers))


def _item_of(buffer: Buffer, counters: Indices) -> Place:
    buffer.keep_row_major()
    return Place(buffer, ex.affine(zip(counters, buffer.strides, strict=False)))


def _stored(out: Writer, x: Tensor, counters: Indices) -> Place:
    """An item that the whole batch shares is stored once."""
    core, first = x.shape[len(counters) :], (ex.size(0),) * len(counters)
    if counters and x.at((*counters, *map(ex.counter, core))).counters.isdisjoint(counters):
        return _item_of(out.buffer_of(Tensor(core, x.dtype, lambda at: x.at(first + at), [x])), ())
    return _item_of(out.buffer_of(x), counters)


def _lying(x: Tensor, counters: Indices) -> Place | None:
    core = x.shape[len(counters) :]
    probes = tuple(ex.size(0) if size == 1 else ex.counter(size) for size in core)
    element = x.at(counters + probes)
    if element.op != "load" or element.args[0] is not ex.true():
        return None
    element.payload.keep_row_major()
    within = [(probe, -product(core[axis + 1 :])) for axis, probe in enumerate(probes)]
    offset = ex.affine([(ex.address(element.payload, element.args[1:]), 1), *within])
    linear = all(atom.op == "counter" for atom in ex.linear_parts(offset)[0])
    return Place(element.payload, offset) if linear and offset.counters.isdisjoint(probes) else None
