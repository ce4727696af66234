"""Batching: running a function written for one example on a batch of them.

Inside a `cond` or a `while_loop` whose predicate differs between examples, every example goes
through the motions, and a mask says which are on. One that is off raises nothing, has no effect,
and puts no NaN into the gradient of what the examples share.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn

from ferrule import primitives as prims
from ferrule.core import hooks
from ferrule.core.array import Array, as_array, strong
from ferrule.core.dims import Size
from ferrule.core.errors import value_error
from ferrule.core.evaluate import replay
from ferrule.core.flags import Flags
from ferrule.core.primitive import (
    Axes,
    Batched,
    Builtin,
    Operands,
    Params,
    Primitive,
    as_list,
    check_results,
    result_types,
    run_lowering,
)
from ferrule.core.program import Program, cached_on_program, effects_of
from ferrule.core.source import located
from ferrule.core.trace import Trace, Tracer, active_trace, escaped, under
from ferrule.core.types import BOOL, ShapedArray
from ferrule.transforms.higher_order import Batch, HigherOrder
from ferrule.transforms.messages import communicates, is_message
from ferrule.transforms.stage import stage_closed


def example_type(x: Array | ShapedArray, axis: int | None) -> ShapedArray:
    return ShapedArray([n for a, n in enumerate(x.shape) if a != axis], x.dtype)


def batched_type(type: ShapedArray, axis: int | None, size: Size) -> ShapedArray:
    if axis is None:
        return type
    return ShapedArray((*type.shape[:axis], size, *type.shape[axis:]), type.dtype)


def select_examples(chosen: Array, on_true: Operands, on_false: Operands) -> list[Array]:
    """Choose example by example between arrays that are batched along axis 0."""
    return [
        prims.select(prims.broadcast_in_dim(chosen, x.shape, (0,)), x, y)
        for x, y in zip(on_true, on_false, strict=True)
    ]


class BatchTracer(Tracer):
    """One example of `value`, whose examples lie along `axis`."""

    __slots__ = ("axis", "value")

    def __init__(self, trace: Trace, value: Array, axis: int) -> None:
        self.owner, self.value, self.axis = trace, value, axis
        self.type, self.weak = example_type(value, axis), False

    def _concrete(self, purpose: str) -> NoReturn:
        if self.owner.ended:
            raise escaped(self)
        raise value_error(
            purpose,
            f"needs one value, but this {self.type} has a value for each example in "
            f"{self.owner.name}",
            "Branch with where() or lax.cond, loop with lax.while_loop, wrap the function in "
            "ferrule.imperative, or give the argument the axis None in in_axes.",
        )


def whole_batch(x: Array) -> Array:
    """All the examples, under any number of `vmap`s, of which `x` is one."""
    return whole_batch(x.value) if isinstance(x, BatchTracer) else x


class BatchTrace(Trace):
    """Applies each operation to all the examples at once."""

    passes_calls_on = True

    def __init__(self, name: str, batch: Batch) -> None:
        super().__init__(name)
        self.batch = batch

    def pack(self, values: Operands, axes: Axes) -> list[Array]:
        pairs = zip(values, axes, strict=True)
        return [x if axis is None else BatchTracer(self, x, axis) for x, axis in pairs]

    def unpack(self, arrays: Operands) -> tuple[list[Array], list[int | None]]:
        values: list[Array] = []
        axes: list[int | None] = []
        for x in arrays:
            if type(x) is BatchTracer and x.owner is self:
                values.append(x.value)
                axes.append(x.axis)
            else:
                values.append(x._with_weak(False) if x.weak else x)
                axes.append(None)
        return values, axes

    def process(self, primitive: Primitive, operands: Operands, params: Params) -> list[Array]:
        values, axes = self.unpack(operands)
        token = active_trace.set(self.parent)
        try:
            if axes.count(None) == len(axes) and not self._sees_batch(primitive, params):
                return self.parent.process(primitive, values, params)
            if primitive.effect and is_message(primitive):
                return self.pack(*_batch_message(self.batch, primitive, values, axes, params))
            if isinstance(primitive, HigherOrder):
                return self.pack(*primitive.batch(self.batch, values, axes, params))
            if not isinstance(primitive, Builtin):
                return self.pack(*self._batch_users(primitive, values, axes, params))
            # Checked here, a mistake is reported in the shapes that the user's function sees.
            result_types(primitive, [operand.type for operand in operands], params)
            return self.pack(*_batch_builtin(self.batch, primitive, values, axes, params))
        finally:
            active_trace.reset(token)

    def _sees_batch(self, primitive: Primitive, params: Params) -> bool:
        """Whether the examples matter to an operation even if none of its operands is batched."""
        if isinstance(primitive, Builtin) and not isinstance(primitive, HigherOrder):
            return primitive is prims.check_bounds_p and self.batch.mask is not None
        if self.batch.mask is not None:
            return True
        effects = effects_of(primitive, params)
        if communicates(effects) and not self.batch.shares_messages:
            return True
        return not self.batch.columns and bool(effects)

    def _batch_users(
        self, primitive: Primitive, operands: Operands, axes: Axes, params: Params
    ) -> Batched:
        batch = self.batch
        if batch.mask is None and any(axis is not None for axis in axes):
            if "batching" in primitive.rules:
                return run_batching_rule(batch.size, primitive, operands, axes, params)
            # Batching the general lowering would pass over a platform's own.
            if primitive.lowerings.keys() == {None} and not primitive.effect:
                lowering, tracers = primitive.lowerings[None], self.pack(operands, axes)
                expected = _example_results(primitive, operands, axes, params)
                with under(self):
                    return self.unpack(run_lowering(primitive, lowering, tracers, params, expected))
        guarded = list(map(batch.guard, operands, axes))
        return hooks.map_examples(primitive, guarded, axes, params, batch)


def _batch_message(
    batch: Batch, primitive: Primitive, operands: Operands, axes: Axes, params: Params
) -> Batched:
    """One message for all the examples, if the primitive can take a batch."""
    if batch.mask is None and isinstance(primitive, HigherOrder):
        return primitive.batch(batch, operands, axes, params)
    if batch.mask is not None or not takes_batches(primitive):
        return hooks.map_examples(primitive, operands, axes, params, batch)
    whole = batch.at_front(operands, axes)
    return run_batching_rule(batch.size, primitive, whole, [0] * len(whole), params)


def takes_batches(primitive: Primitive) -> bool:
    return isinstance(primitive, HigherOrder) or "batching" in primitive.rules


def _batch_builtin(
    batch: Batch, primitive: Builtin, operands: Operands, axes: Axes, params: Params
) -> Batched:
    if batch.mask is not None:
        if primitive is prims.check_bounds_p:
            return _check_examples_that_are_on(batch, operands, axes, params)
        gathers = primitive is prims.slice_p and any(axis is not None for axis in axes[1:])
        if gathers or (primitive.flow is None and primitive is not prims.broadcast_in_dim_p):
            operands = list(map(batch.guard, operands, axes))  # this transpose drops masks
    results, result_axes = primitive.rules["batching"](operands, axes, **params)
    return (results, result_axes) if primitive.multiple_results else ([results], [result_axes])


def _check_examples_that_are_on(
    batch: Batch, operands: Operands, axes: Axes, params: Params
) -> Batched:
    assert batch.mask is not None
    if all(axis is None for axis in axes):
        index, active = operands
        active = prims.bitwise_and(active, batch.any_on())
        return [prims.check_bounds_p(index, active, **params)], [None]

    def check(index: Array, active: Array, on: Array) -> list[Array]:
        return [prims.check_bounds_p(index, prims.bitwise_and(active, on), **params)]

    return run_batched(check, [*operands, batch.mask], [*axes, 0], Batch(batch.size))


def _example_results(
    primitive: Primitive, operands: Operands, axes: Axes, params: Params
) -> list[ShapedArray] | None:
    if "abstract_eval" not in primitive.rules:
        return None
    return result_types(primitive, list(map(example_type, operands, axes)), params)


def run_batching_rule(
    size: Size, primitive: Primitive, operands: Operands, axes: Axes, params: Params
) -> Batched:
    expected = _example_results(primitive, operands, axes, params)
    returned = primitive.rules["batching"](tuple(operands), tuple(axes), **params)

    def mistake(what: str) -> TypeError:
        return TypeError(
            located(
                f"the def_batching rule of {primitive.name} {what}. Return (out, out_axis), where "
                f"out_axis is None or the axis of out that holds the batch of {size}."
            )
        )

    if not isinstance(returned, (tuple, list)) or len(returned) != 2:
        raise mistake("did not return a pair")
    results = strong(map(as_array, as_list(primitive, returned[0])))
    result_axes = as_list(primitive, returned[1])
    if len(results) != len(result_axes):
        raise mistake(f"gave {len(result_axes)} axes for {len(results)} results")
    for position, (x, axis) in enumerate(zip(results, result_axes, strict=True)):
        if axis is not None:
            if not isinstance(axis, int) or not -x.ndim <= axis < x.ndim or x.shape[axis] != size:
                raise mistake(f"gave the axis {axis!r} for a result of shape {x.shape}")
            result_axes[position] = axis % x.ndim
    if expected is not None:
        found = list(map(example_type, results, result_axes))
        check_results(primitive, "batching", found, expected)
    return results, result_axes


def run_batched(
    function: Callable[..., Sequence[Array]],
    operands: Operands,
    axes: Axes,
    batch: Batch,
    name: str = "vmap",
) -> tuple[list[Array], list[int | None]]:
    """The results of `function` in all the examples, and their batch axes."""
    with BatchTrace(name, batch) as trace:
        return trace.unpack(function(*trace.pack(operands, axes)))


def replay_batched(
    program: Program, operands: Operands, axes: Axes, batch: Batch
) -> tuple[list[Array], list[int | None]]:
    return run_batched(lambda *inputs: replay(program, inputs), operands, axes, batch)


def batch_program(
    program: Program, axes: Axes, batch: Batch, force: Flags | None = None
) -> tuple[Program, Axes]:
    """`program` for `batch.operands` and inputs batched along `axes`, and its outputs' axes.

    The outputs marked in `force` are batched along axis 0.
    """
    forced = list(force or [False] * len(program.outputs))
    masked = batch.mask is not None
    return _batch_program(program, list(axes), batch._replace(mask=None), masked, forced)


@cached_on_program
def _batch_program(
    program: Program, axes: Axes, batch: Batch, masked: bool, force: Flags
) -> tuple[Program, Axes]:
    result_axes: list[int | None] = []

    def batched(*inputs: Array) -> list[Array]:
        inner = batch._replace(mask=inputs[0]) if masked else batch
        results, found = replay_batched(program, inputs[masked:], axes, inner)
        result_axes[:] = [0 if flag else axis for axis, flag in zip(found, force, strict=True)]
        return batch.at_front(results, found, force)

    types = [batched_type(t, a, batch.size) for t, a in zip(program.input_types, axes, strict=True)]
    mask_types = [ShapedArray((batch.size,), BOOL)] * masked
    return stage_closed(batched, [*mask_types, *types], "vmap"), result_axes
