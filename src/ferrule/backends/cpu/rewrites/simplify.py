"""What the CPU compiler adds to the simplifier: lowerings, packed products, running sums, sorts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from ferrule import control
from ferrule import primitives as prims
from ferrule.backends.cpu.ir.buffers import LEAST_VECTOR_ROW
from ferrule.backends.cpu.library.convolution import lower_conv
from ferrule.backends.cpu.library.lapack import lower_lapack
from ferrule.backends.cpu.library.product_kinds import packed_p, with_packed_operand
from ferrule.backends.cpu.library.small.calls import lower_small
from ferrule.backends.cpu.library.sort import argsort, selected
from ferrule.backends.cpu.math.operations import COST
from ferrule.backends.cpu.rewrites.flattening import unflattened, unflattened_sum
from ferrule.backends.cpu.rewrites.half_precision import in_single_precision
from ferrule.backends.cpu.rewrites.masked_updates import masked_read, masked_update
from ferrule.backends.cpu.rewrites.recompute import with_fewer_stacks
from ferrule.backends.selection import end_of_sorted
from ferrule.backends.simplify import (
    Simplifier,
    add_in_place,
    any_of_broadcast,
    one_reshape,
    origin_of,
    union_in_place,
)
from ferrule.core.array import Array
from ferrule.core.dims import nominal
from ferrule.core.primitive import Operands, Params, Primitive, cpu_lowering
from ferrule.core.program import Program
from ferrule.core.types import ShapedArray
from ferrule.primitives.linalg.routines import lapack_p
from ferrule.primitives.linalg.small import small_p
from ferrule.transforms.stage import StagedTracer, stage_closed


def simplify(program: Program) -> Program:
    return _CpuSimplifier().simplified(program)


def _product(left: Array, right: Array, *, dimension_numbers: Any) -> Array | None:
    if dimension_numbers[0][0] and (factors := unflattened(left, right)):
        axes = tuple(range(factors[0].ndim))
        return prims.dot_general(factors[0], factors[1], (axes, axes), ((), ()))
    if origin_of(right, packed_p):
        return None
    trace = left.owner if isinstance(left, StagedTracer) else None
    is_invariant = isinstance(trace, Simplifier) and trace.repeats and not trace.owns(right)
    return with_packed_operand(left, right, dimension_numbers, is_invariant)


def _softplus(x: Array) -> Array | None:
    """`log1p(exp(-|y|))`, as libraries write it, needs no reduction of the logarithm's argument."""
    power = origin_of(x, prims.exp)
    negation = power and origin_of(power[0][0], prims.neg)
    if power and negation and origin_of(negation[0][0], prims.absolute):
        return prims.logaddexp(0, power[0][0])
    return None


def _as_scan(operation: prims.Elementwise, start: float) -> Callable[..., Array]:
    def rewrite(x: Array, *, axis: int, reverse: bool) -> Array:
        if 0 < axis == x.ndim - 1 and nominal(x.shape[axis]) >= LEAST_VECTOR_ROW:
            # Row by row, since vectors across long rows would need them all transposed.
            part = ShapedArray(x.shape[1:], x.dtype)
            each = stage_closed(
                lambda row: [rewrite(row, axis=axis - 1, reverse=reverse)], [part], "a scan"
            )
            return control.scan_p(
                x, body=each, length=x.shape[0], reverse=False, num_consts=0, num_carry=0
            )[0]
        rows = prims.moveaxis(x, axis, 0)
        row = ShapedArray(rows.shape[1:], x.dtype)
        body = stage_closed(lambda total, new: [operation(total, new)] * 2, [row, row], "a scan")
        first = prims.full(row.shape, np.array(start).astype(x.dtype), x.dtype)
        _, totals = control.scan_p(
            first, rows, body=body, length=x.shape[axis], reverse=reverse, num_consts=0, num_carry=1
        )
        return prims.moveaxis(totals, 0, axis)

    return rewrite


class _CpuSimplifier(Simplifier):
    rewrites: ClassVar[dict[Primitive, Callable[..., Array | None]]] = {
        prims.stop_gradient: lambda x: x,
        prims.add_any: add_in_place,
        prims.bitwise_or: union_in_place,
        prims.reduce_max_p: any_of_broadcast,
        prims.reduce_sum_p: unflattened_sum,
        prims.reshape_p: one_reshape,
        prims.dot_general_p: _product,
        prims.argsort_p: argsort,
        prims.log1p: _softplus,
        prims.select: masked_update,
        prims.gather_p: masked_read,
        prims.slice_p: functools.partial(end_of_sorted, selected),
        prims.cumsum_p: _as_scan(prims.add, -0.0),
        prims.cumprod_p: _as_scan(prims.mul, 1),
    }
    never_folded = (*Simplifier.never_folded, packed_p)

    def lowering_of(self, primitive: Primitive) -> Callable[..., Any] | None:
        if primitive is prims.conv_p:
            return lower_conv
        if primitive is lapack_p:
            return lower_lapack
        if primitive is small_p:
            return lower_small
        is_native = isinstance(primitive, prims.Elementwise) and primitive.name in COST
        return None if is_native or primitive is prims.reserve_p else cpu_lowering(primitive)

    def inlines(self, backend: str) -> bool:
        return backend == "cpu"

    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        if "precision" in params and primitive in (prims.dot_general_p, prims.conv_p):
            params = {name: x for name, x in params.items() if name != "precision"}
        return super().process(primitive, operands, params)

    def record(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        if (result := in_single_precision(primitive, operands, params)) is not None:
            return [result]
        return super().record(primitive, operands, params)

    def record_scan(self, operands: Operands, params: Params) -> list[Array]:
        def scan(body: Program) -> list[Array]:
            return self.record(control.scan_p, operands, params | {"body": body})

        counts = params["num_consts"], params["num_carry"], params["length"]
        return with_fewer_stacks(params["body"], operands, *counts, scan)
