"""The first stage: a program with calls inlined, constants folded and equal operations shared.

It is a staging trace that looks at each operation before recording it. A loop's body gets a trace
of its own, which hands whatever does not change from step to step up to its parent.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ferrule import control, ops
from ferrule.backends.cpu.product_kinds import packed_p, with_packed_operand
from ferrule.backends.cpu.recompute import with_fewer_stacks
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import Dim
from ferrule.core.evaluate import replay
from ferrule.core.primitive import (
    Builtin,
    Operands,
    Params,
    Primitive,
    bind_all,
    cpu_lowering,
    result_types,
    run_lowering,
)
from ferrule.core.program import Program, Var, effects_of, inner_programs
from ferrule.core.trace import EAGER, under
from ferrule.core.types import ShapedArray
from ferrule.ops.native import native_call_p
from ferrule.transforms.checkpoint import checkpoint_p
from ferrule.transforms.prune import prune
from ferrule.transforms.stage import StagedTracer, StagingTrace, stage_closed

# Larger constants are cheaper to compute inside a loop than to read.
_LARGEST_FOLDED = 64


def simplify(program: Program) -> Program:
    # What is never used must not be what others are recomputed from.
    program, _ = prune(program)
    with _Simplifier() as trace:
        simpler, _ = trace.finish(replay(program, list(map(trace.new_input, program.input_types))))
    return prune(simpler)[0]


class _Simplifier(StagingTrace):
    def __init__(self, repeats: bool = False) -> None:
        super().__init__("the compiler")
        self._repeats = repeats
        self._shared: dict[Hashable, list[Array]] = {}
        self.origins: dict[Any, tuple[Primitive, Operands, Params]] = {}

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        # Their tracers refer back to this trace, and the cycle would keep users' objects alive.
        self._shared, self.origins = {}, {}

    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        if primitive is control.call_p:
            return replay(params["program"], operands)
        if primitive is checkpoint_p and params["recomputed"]:
            # Sharing with the forward pass would keep what the checkpoint is there to drop.
            outside, self._shared = self._shared, {}
            results = replay(params["program"], operands)
            self._shared = outside
            return results
        if primitive in _HOLDERS:
            return _HOLDERS[primitive](self, operands, **params)
        if (lowering := cpu_lowering(primitive)) is not None:
            types = result_types(primitive, [x.type for x in operands], params)
            return run_lowering(primitive, lowering, operands, params, types)
        if primitive in _REWRITES or isinstance(primitive, ops.Elementwise):
            rewrite = _REWRITES.get(primitive)
            result = rewrite(*operands, **params) if rewrite else None
            if result is None and isinstance(primitive, ops.Elementwise):
                result = _before_broadcasting(primitive, operands, params)
            if result is not None:
                return [result]
        return self.record(primitive, operands, params)

    def record(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        is_kernel = primitive is native_call_p and not params["function"].harmless
        foreign = is_kernel or not isinstance(primitive, Builtin)
        if foreign or effects_of(primitive, params):
            return super().process(primitive, operands, params)
        if (folded := _folded(primitive, operands, params)) is not None:
            return folded
        # What can raise or hang stays in a loop, which may run no steps.
        harmless = primitive is not ops.check_bounds_p and not any(inner_programs(params))
        if self._repeats and harmless and not any(map(self._owns, operands)):
            with under(self.parent):
                return bind_all(primitive, operands, params)
        key = (primitive, *map(self._identity, operands), *params.items())
        if key not in self._shared:
            results = self._shared[key] = super().process(primitive, operands, params)
            for result in results:
                self.origins[self.atom(result)] = primitive, operands, params
        return self._shared[key]

    def _owns(self, x: Array) -> bool:
        return isinstance(x, StagedTracer) and x.owner is self

    def _identity(self, x: Array) -> Hashable:
        if isinstance(x, HostArray) and x.values.size <= _LARGEST_FOLDED:
            return x.type, x.values.tobytes()
        return self.atom(x)


def _folded(primitive: Primitive, operands: Operands, params: Params) -> list[Array] | None:
    if not all(isinstance(x, HostArray) for x in operands) or primitive.multiple_results:
        return None
    if primitive in (ops.broadcast_in_dim_p, packed_p) or any(
        isinstance(v, Dim) for v in params.values()
    ):
        return None
    (result,) = result_types(primitive, [x.type for x in operands], params)
    if isinstance(result.size, Dim) or result.size > _LARGEST_FOLDED:
        return None
    try:
        with under(EAGER):
            return bind_all(primitive, operands, params)
    except (IndexError, TypeError):
        return None  # An index out of range raises only if it is reached; a window may be symbolic.


def _origin(x: Array, primitive: Primitive) -> tuple[Operands, Params] | None:
    """The operands and parameters of the operation that made `x`, if that was `primitive`."""
    if isinstance(x, StagedTracer) and isinstance(x.owner, _Simplifier):
        made_by = x.owner.origins.get(x.variable)
        if made_by is not None and made_by[0] is primitive:
            return made_by[1:]
    return None


# --- Rewrites. Each gives a simpler result, or None.


def _before_broadcasting(primitive: Primitive, operands: Operands, params: Params) -> Array | None:
    """An operation on broadcasts is done once for each value, and then broadcast."""
    origins = [_origin(x, ops.broadcast_in_dim_p) for x in operands]
    if not any(origins):
        return None
    shape = max((x.shape for x in operands), key=len)
    small = [origin[0][0] if origin else x for origin, x in zip(origins, operands, strict=True)]
    patterns = {
        (x.shape, origin[1]["broadcast_dimensions"]) if origin else None
        for origin, x in zip(origins, small, strict=True)
        if x.shape
    }
    if len(patterns) <= 1 and None not in patterns:
        pattern = patterns.pop() if patterns else None
        return ops.broadcast_in_dim(
            primitive(*small, **params), shape, pattern[1] if pattern else ()
        )
    return None


def _is_zero(x: Array) -> bool:
    origin = _origin(x, ops.broadcast_in_dim_p)
    x = origin[0][0] if origin else x
    return isinstance(x, HostArray) and x.values.size <= _LARGEST_FOLDED and not x.values.any()


def _additions_to_zero(x: Array) -> list[tuple[Primitive, Operands, Params]] | None:
    """If `x` is zero but for some windows and scatters, the updates that add them."""
    updates: list[tuple[Primitive, Operands, Params]] = []
    while not _is_zero(x):
        primitive = ops.update_slice_p if _origin(x, ops.update_slice_p) else ops.scatter_p
        origin = _origin(x, primitive)
        if origin is None:
            return None
        (x, *rest), params = origin
        sets_zeros = primitive is ops.update_slice_p and _is_zero(x)
        if params["combine"] != "add" and not sets_zeros:
            return None
        updates.append((primitive, rest, {**params, "combine": "add"}))
    return updates[::-1]


def _add_in_place(x: Array, y: Array) -> Array | None:
    """The cotangent of a slice is added to its window, not padded with zeros first."""
    if x.shape != y.shape:
        return None
    for total, sparse in ((x, y), (y, x)):
        if (updates := _additions_to_zero(sparse)) is not None:
            for primitive, operands, params in updates:
                total = primitive(total, *operands, **params)
            return total
    return None


def _one_reshape(x: Array, *, shape: Any) -> Array | None:
    if (origin := _origin(x, ops.reshape_p)) is not None:
        return ops.reshape(origin[0][0], shape)
    if (origin := _origin(x, ops.broadcast_in_dim_p)) is not None and not origin[0][0].shape:
        return ops.broadcast_to(origin[0][0], shape)
    return None


def _packed_product(left: Array, right: Array, *, dimension_numbers: Any) -> Array | None:
    is_packed = [_origin(x, packed_p) is not None for x in (left, right)]
    return with_packed_operand(left, right, dimension_numbers, is_packed)


def _as_scan(operation: ops.Elementwise, start: float) -> Callable[..., Array]:
    def rewrite(x: Array, *, axis: int, reverse: bool) -> Array:
        rows = ops.moveaxis(x, axis, 0)
        row = ShapedArray(rows.shape[1:], x.dtype)
        body = stage_closed(lambda total, new: [operation(total, new)] * 2, [row, row], "a scan")
        first = ops.full(row.shape, np.array(start).astype(x.dtype), x.dtype)
        _, totals = control.scan_p(
            first, rows, body=body, length=x.shape[axis], reverse=reverse, num_consts=0, num_carry=1
        )
        return ops.moveaxis(totals, 0, axis)

    return rewrite


_REWRITES: dict[Primitive, Callable[..., Array | None]] = {
    ops.stop_gradient: lambda x: x,
    ops.add_any: _add_in_place,
    ops.reshape_p: _one_reshape,
    ops.dot_general_p: _packed_product,
    ops.cumsum_p: _as_scan(ops.add, -0.0),
    ops.cumprod_p: _as_scan(ops.mul, 1),
}


# --- Loops and branches. Their fixed operands are passed in as they are, and captured if needed.


def _inner(
    programs: Sequence[Program], fixed: Operands, repeats: bool
) -> tuple[list[Program], list[Array]]:
    """The programs simplified, given their first operands; and the operands that they now take."""
    staged = []
    for program in programs:
        with _Simplifier(repeats) as trace:
            varying = map(trace.new_input, program.input_types[len(fixed) :])
            staged.append(trace.finish(replay(program, [*fixed, *varying])))
    captures = {id(x): x for _, captured in staged for x in captured}
    closed = []
    for program, captured in staged:
        own = dict(zip(map(id, captured), program.inputs, strict=False))
        inputs = [own.get(key) or Var(x.type) for key, x in captures.items()]
        inputs += program.inputs[len(captured) :]
        closed.append(Program(inputs, program.equations, program.outputs))
    return closed, list(captures.values())


def _scan(
    trace: _Simplifier, operands: Operands, *, body: Program, num_consts: int, **params: Any
) -> list[Array]:
    (body,), consts = _inner([body], operands[:num_consts], repeats=True)
    operands = [*consts, *operands[num_consts:]]

    def scan(body: Program) -> list[Array]:
        updated = {"body": body, "num_consts": len(consts), **params}
        return trace.record(control.scan_p, operands, updated)

    return with_fewer_stacks(
        body, operands, len(consts), params["num_carry"], params["length"], scan
    )


def _while(
    trace: _Simplifier, operands: Operands, *, cond: Program, body: Program, num_consts: int
) -> list[Array]:
    (cond, body), consts = _inner([cond, body], operands[:num_consts], repeats=True)
    updated = {"cond": cond, "body": body, "num_consts": len(consts)}
    return trace.record(control.while_p, [*consts, *operands[num_consts:]], updated)


def _cond(trace: _Simplifier, operands: Operands, *, branches: Sequence[Program]) -> list[Array]:
    index, *rest = operands
    if isinstance(index, HostArray):
        return replay(branches[max(0, min(int(index), len(branches) - 1))], rest)
    simpler, captures = _inner(branches, rest, repeats=False)
    return trace.record(control.cond_p, [index, *captures], {"branches": tuple(simpler)})


_HOLDERS: dict[Primitive, Callable[..., list[Array]]] = {
    control.scan_p: _scan,
    control.while_p: _while,
    control.cond_p: _cond,
}
