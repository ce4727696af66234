"""How the mask of a cotangent passes back through each built-in operation, and where one starts.

A mask may always hold in more places than it must: that only gives up protection from NaN.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule.core.array import Array
from ferrule.core.dims import Dim, Shape
from ferrule.core.primitive import Builtin, LinearOperands, Params, Primitive
from ferrule.core.trace import Tracer
from ferrule.core.types import BOOL, INDEX, Linear
from ferrule.primitives.broadcasting import (
    broadcast_in_dim,
    broadcast_in_dim_p,
    broadcast_to,
    reduce_sum,
    repeated_axes,
)
from ferrule.primitives.conversion import convert
from ferrule.primitives.convolution import conv_p
from ferrule.primitives.cotangents import (
    Choice,
    Cotangent,
    Cotangents,
    Mask,
    Windows,
    can_be_static,
    plain,
    unmasked,
)
from ferrule.primitives.creation import full
from ferrule.primitives.elementwise import not_linear
from ferrule.primitives.fourier import fft_p
from ferrule.primitives.indexing import gather_p, scatter_p
from ferrule.primitives.linalg.functions import frechet, lyapunov
from ferrule.primitives.linalg.lu import solve_p
from ferrule.primitives.linalg.triangular import triangular_solve_p
from ferrule.primitives.logic import gt, select
from ferrule.primitives.products import dot_general_p, free_axes
from ferrule.primitives.reductions import reduce_max
from ferrule.primitives.sequences import cumsum_p
from ferrule.primitives.shapes import reshape, transpose
from ferrule.primitives.windows import slice_p, update_slice_p

_COUNT = np.dtype(np.float32)  # which every device convolves


def transpose_builtin(
    primitive: Builtin, cotangent: Cotangent, operands: LinearOperands, params: Params
) -> Cotangents:
    """The primitive's transpose rule, with a mask for each cotangent that can have one."""
    if primitive in _MAKING:
        return _MAKING[primitive](primitive, cotangent, operands, params)
    through = _PASSING.get(primitive.flow or primitive) if cotangent.mask else None
    return (through or without_masks)(primitive, cotangent, operands, params)


def without_masks(
    primitive: Builtin, cotangent: Cotangent, operands: LinearOperands, params: Params
) -> Cotangents:
    return list(map(unmasked, primitive.rules["transpose"](plain(cotangent), *operands, **params)))


# --- Operations that leave elements out


def _select(
    primitive: Builtin, cotangent: Cotangent, operands: LinearOperands, params: Params
) -> Cotangents:
    predicate, *sides = operands
    assert isinstance(predicate, Array)
    results: list[Cotangent | None] = [None]
    for operand, side in zip(sides, (True, False), strict=True):
        mask = Choice(cotangent.mask, predicate, side, params.get("local", False))
        chosen = Cotangent(cotangent.value, mask, applied=False)
        results.append(_for_operand(chosen, operand) if isinstance(operand, Linear) else None)
    return results


def _read(
    primitive: Builtin, cotangent: Cotangent, operands: LinearOperands, params: Params
) -> Cotangents:
    """A slice or a gather. Masking its transpose would touch the whole array, so it comes first."""
    rule, shape = primitive.rules["transpose"], operands[0].shape
    value, *others = rule(plain(cotangent), *operands, **params)

    def mask_from(source: Mask | None) -> Mask:
        is_window = primitive is slice_p and source is None
        window = Windows.of_slice(shape, **params) if is_window else None
        return window or _moved(rule, cotangent._replace(mask=source), operands, params, 0)

    return [Cotangent(value, mask_from(cotangent.mask).coarsely(mask_from(None))), *others]


def _update(
    primitive: Builtin, cotangent: Cotangent, operands: LinearOperands, params: Params
) -> Cotangents:
    """An update of a window, or a scatter. What it overwrites is left out."""
    if params["combine"] not in ("set", "add"):
        return without_masks(primitive, cotangent, operands, params)
    rule = primitive.rules["transpose"]
    whole, part, *others = rule(plain(cotangent), *operands, **params)
    kept, read = cotangent.mask, None
    if params["combine"] == "set":
        unwritten = _moved(rule, Cotangent(cotangent.value), operands, params, 0)
        kept = _moved(rule, cotangent, operands, params, 0).coarsely(unwritten)
    if cotangent.mask is not None:
        read = _moved(rule, cotangent, operands, params, 1)
    pairs = (whole, kept), (part, read)
    return [*(None if x is None else Cotangent(x, mask) for x, mask in pairs), *others]


def _moved(
    rule: Callable[..., Any],
    cotangent: Cotangent,
    operands: LinearOperands,
    params: Params,
    position: int,
) -> Mask:
    """The mask for the operand at `position`, by a transpose rule that works on booleans too."""
    shape = cotangent.value.shape
    # Of the other floating operands a rule needs only the shapes, and their values can be freed.
    booleans = [Linear(x.shape, BOOL) if x.dtype.kind in "fc" else x for x in operands]

    def compute(*mask: Array) -> Array:
        whole = broadcast_to(mask[0], shape) if mask else full(shape, True, BOOL)
        return rule(whole, *booleans, **params)[position]

    sources = [] if cotangent.mask is None else [cotangent.mask]
    places = [*params.get("starts", ()), *(size for x in operands for size in x.shape)]
    static = can_be_static(shape, operands[position].shape) and not any(
        isinstance(x, (Tracer, Dim)) for x in (*booleans, *places)
    )
    return Mask(compute, *sources, scalar=not operands[position].shape, static=static)


# --- Operations that pass a mask on


def _elementwise(
    primitive: Builtin, cotangent: Cotangent, operands: LinearOperands, params: Params
) -> Cotangents:
    value, mask, applied = cotangent
    # A scalar operand is shown at full size, so that the mask can be applied before the sum.
    widened = [Linear(value.shape, x.dtype) if isinstance(x, Linear) else x for x in operands]
    keeps_zeros = all(isinstance(x, Linear) for x in operands)
    results = primitive.rules["transpose"](value, *widened, **params)
    return [
        None
        if result is None
        else _for_operand(Cotangent(result, mask, applied and (keeps_zeros or result is value)), x)
        for result, x in zip(results, operands, strict=True)
    ]


def _for_operand(cotangent: Cotangent, operand: Array | Linear) -> Cotangent:
    return cotangent if operand.shape else _summed(cotangent, range(cotangent.value.ndim), ())


def _summed(cotangent: Cotangent, axes: Sequence[int], shape: Shape) -> Cotangent:
    """The sum over `axes`, in `shape`, which counts wherever any of its terms does."""
    mask = cotangent.mask
    if mask is not None and not mask.scalar:
        cotangent = cotangent.apply() if axes else cotangent
        mask = Mask(lambda m: reshape(reduce_max(m, axes), shape), mask, scalar=not shape)
        mask = mask.unless_full() if axes else mask
    value = reshape(reduce_sum(cotangent.value, axes), shape)
    return Cotangent(value, mask, cotangent.applied)


def _broadcast(
    primitive: Builtin, cotangent: Cotangent, operands: LinearOperands, params: Params
) -> Cotangents:
    shape = operands[0].shape
    return [_summed(cotangent, repeated_axes(shape, **params), shape)]


def _rearranging(
    primitive: Builtin, cotangent: Cotangent, operands: LinearOperands, params: Params
) -> Cotangents:
    rule, (value, mask, applied) = primitive.rules["transpose"], cotangent
    assert mask is not None
    return [
        None
        if result is None
        else Cotangent(
            result, mask if mask.scalar else _moved(rule, cotangent, operands, params, n), applied
        )
        for n, result in enumerate(rule(value, *operands, **params))
    ]


def _running_sum(
    primitive: Builtin, cotangent: Cotangent, operands: LinearOperands, params: Params
) -> Cotangents:
    rule, mask = primitive.rules["transpose"], cotangent.mask
    assert mask is not None

    def reached(m: Array) -> Array:
        return gt(rule(convert(m, INDEX), *operands, **params)[0], 0)

    (value,) = rule(plain(cotangent), *operands, **params)
    return [Cotangent(value, mask if mask.scalar else Mask(reached, mask, scalar=False))]


def _product(
    primitive: Builtin, cotangent: Cotangent, operands: LinearOperands, params: Params
) -> Cotangents:
    """A row of the known operand that reaches no result in the mask is replaced by zeros.

    If a row reaches some, a NaN in it has spoilt those results already.
    """
    rule, mask = primitive.rules["transpose"], cotangent.mask
    assert mask is not None
    if not mask.scalar and (mask := mask.coarse) is None:
        return without_masks(primitive, cotangent, operands, params)
    if mask.scalar:
        value = cotangent.value if mask is cotangent.mask else plain(cotangent)
        results = rule(value, *operands, **params)
        return [None if x is None else Cotangent(x, mask, applied=False) for x in results]
    side = int(isinstance(operands[0], Linear))
    known = operands[side]
    if not isinstance(known, Array):
        raise not_linear("a product")
    shapes, reaching = (
        [x.shape for x in operands],
        _rows if primitive is dot_general_p else _windows,
    )

    def rows_used(side: int) -> Mask | None:
        shape = shapes[side]
        compute = functools.partial(reaching, shapes, side, params)
        return Mask(compute, mask, scalar=not shape, static=can_be_static(shape)).unless_full()

    cleared, passed = list(operands), rows_used(1 - side)
    if used := rows_used(side):
        cleared[side] = select(used.array, known, 0)
    results = rule(plain(cotangent), *cleared, **params)
    return [None if x is None else Cotangent(x, passed) for x in results]


def _rows(shapes: Sequence[Shape], side: int, params: Params, mask: Array) -> Array:
    """Which elements of one operand of `dot_general` reach a result in `mask`."""
    numbers = params["dimension_numbers"]
    batch, free = numbers[1], [free_axes(len(shape), n, numbers) for n, shape in enumerate(shapes)]
    first_column = len(batch[0]) + len(free[0])
    in_result = range(len(batch[0]), first_column), range(first_column, mask.ndim)
    axes = [*batch[side], *free[side]]
    order = sorted(range(len(axes)), key=axes.__getitem__)
    used = transpose(reduce_max(mask, in_result[1 - side]), order)
    return broadcast_in_dim(used, shapes[side], sorted(axes))


def _windows(shapes: Sequence[Shape], side: int, params: Params, mask: Array) -> Array:
    """The same for `conv`."""
    if side == 1:
        return broadcast_to(reduce_max(mask, range(mask.ndim - 2)), shapes[1])
    places = convert(reshape(reduce_max(mask, [mask.ndim - 1]), (*mask.shape[:-1], 1)), _COUNT)
    ones = full((*shapes[1][:-3], 1, mask.shape[-2], 1), 1, _COUNT)
    x = Linear((*shapes[0][:-1], 1), _COUNT)
    return broadcast_to(gt(conv_p.rules["transpose"](places, x, ones, **params)[0], 0), shapes[0])


def _mixing(axes_of: Callable[[int, Params], Sequence[int]]) -> Through:
    """For an operation that mixes its linear operand along some axes, as a solve does."""

    def through(
        primitive: Builtin, cotangent: Cotangent, operands: LinearOperands, params: Params
    ) -> Cotangents:
        assert cotangent.mask is not None
        coarse, rank = cotangent.mask.coarse, cotangent.value.ndim
        mixed = axes_of(rank, params)

        def masked(value: Array) -> Cotangent:
            shape, kept = value.shape, [axis for axis in range(rank) if axis not in mixed]

            def compute(m: Array) -> Array:
                return broadcast_in_dim(reduce_max(m, mixed), shape, kept)

            mask = coarse
            if mask is not None and not mask.scalar:
                mask = Mask(compute, mask, scalar=False).unless_full()
            return Cotangent(value, mask, applied=mask is None)

        results = without_masks(primitive, cotangent, operands, params)
        return [result and masked(result.value) for result in results]

    return through


Through = Callable[[Builtin, Cotangent, LinearOperands, Params], Cotangents]
_MAKING: dict[Primitive, Through] = {
    select: _select,
    slice_p: _read,
    gather_p: _read,
    update_slice_p: _update,
    scatter_p: _update,
}
# By a primitive's `flow`, or else by itself.
_PASSING: dict[str | Primitive, Through] = {
    "elementwise": _elementwise,
    "rearranging": _rearranging,
    broadcast_in_dim_p: _broadcast,
    cumsum_p: _running_sum,
    dot_general_p: _product,
    conv_p: _product,
    **dict.fromkeys([solve_p, triangular_solve_p], _mixing(lambda rank, _: [rank - 2])),
    **dict.fromkeys([frechet, lyapunov], _mixing(lambda rank, _: [rank - 2, rank - 1])),
    fft_p: _mixing(lambda _, params: params["axes"]),
}
