"""A convolution as products of overlapping views of its padded input, for both back ends."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ferrule import primitives as prims
from ferrule.backends.simplify import origin_of
from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size
from ferrule.core.types import INDEX
from ferrule.primitives.complex_functions import Parts, product_of
from ferrule.primitives.convolution import Sliding
from ferrule.primitives.shapes import inverse_permutation

# For each axis of a view: its length, the axis of the array that it moves along, and the step.
Moves: TypeAlias = tuple[tuple[Size, int, int], ...]
# `view(x, origin=, moves=)`, where `origin` is the position in `x` of the first element.
View: TypeAlias = Callable[..., Array]

_MOST_TERMS = 49  # of a stencil, which keeps the program short


class _Phases(NamedTuple):
    """Some of the positions between two elements of a spread input, which meet equally many taps.

    They act as further outputs of a smaller kernel, so no gap is multiplied.
    """

    number: int
    taps: Size
    first_tap: Size
    first_element: Size


class _Axis(NamedTuple):
    config: tuple[Size, Size, int]  # the padding, as `prims.pad` takes it
    places: Size
    stride: int
    dilation: int
    period: int
    phases: list[_Phases]
    skipped: Size  # results before the first one that is wanted


def by_parts(x: Array, kernel: Array, sliding: Sliding) -> Array:
    """A complex convolution as four real ones."""
    a, b = (Parts(prims.real(z), prims.imag(z)) for z in (x, kernel))
    return prims.make_complex(*product_of(prims.conv, a, b, sliding=sliding))


def as_products(view: View, x: Array, kernel: Array, sliding: Sliding) -> Array:
    """What `conv` gives."""
    window, rank, dtype = kernel.shape[:-3], kernel.ndim - 3, x.dtype
    batch, (features, groups, outputs) = x.shape[0], kernel.shape[-3:]
    shape = (batch, *sliding.places, groups, outputs)
    if 0 in (*shape, *x.shape, *window):
        return prims.full(shape, 0, dtype)
    terms = dims.product(window)
    is_stencil = features == outputs == 1 and isinstance(terms, int) and terms <= _MOST_TERMS
    axes = [
        _axis(not is_stencil, *each)
        for each in zip(x.shape[1:-2], window, sliding.reach(window), *sliding, strict=True)
    ]
    # Padding comes before any transposition, so that the kernel's gradient finds the same copy.
    order: Sequence[int] = range(x.ndim)
    if origin := origin_of(x, prims.transpose_p):
        (x,), order = origin[0], origin[1]["permutation"]
    config = [(0, 0, 0), *(axis.config for axis in axes), (0, 0, 0), (0, 0, 0)]
    x = prims.pad(x, prims.scalar(0, dtype), [config[a] for a in inverse_permutation(order)])
    if is_stencil:
        return _stencil(prims.transpose(x, order), kernel, sliding)

    # The result keeps the input's order of these, which spares a kernel's gradient a transposition.
    rows = [(batch, order[0], 1), *((a.places, order[n + 1], a.stride) for n, a in enumerate(axes))]
    row_order = sorted(range(rank + 1), key=lambda n: rows[n][1])

    def product(chosen: Sequence[_Phases]) -> Array:
        """As (group, *rows, *phases, out)."""
        if len(chosen) < rank:
            parts = [product([*chosen, phases]) for phases in axes[len(chosen)].phases]
            return prims.concatenate(parts, 2 + rank + len(chosen)) if parts[1:] else parts[0]
        if any(phases.taps == 0 for phases in chosen):
            sizes = (groups, *(rows[n][0] for n in row_order), *(p.number for p in chosen), outputs)
            return prims.full(sizes, 0, dtype)
        each = list(zip(range(rank), axes, chosen, strict=True))
        starts = [0, *(phases.first_element for phases in chosen), 0, 0]
        windows = view(
            x,
            origin=tuple(starts[a] for a in inverse_permutation(order)),
            moves=(
                (groups, order[-2], 1),
                *((p.taps, order[n + 1], axis.dilation) for n, axis, p in each),
                (features, order[-1], 1),
                *(rows[n] for n in row_order),
            ),
        )
        taps = view(
            kernel,
            origin=(*(phases.first_tap for phases in chosen), 0, 0, 0),
            moves=(
                (groups, rank + 1, 1),
                *((p.taps, n, axis.period) for n, axis, p in each),
                (features, rank, 1),
                *((p.number, n, -1) for n, _, p in each),
                (outputs, rank + 2, 1),
            ),
        )
        return prims.dot_general(windows, taps, [range(1, rank + 2)] * 2, [[0], [0]])

    of_batch, *of_places = (1 + n for n in inverse_permutation(row_order))
    interleaved = (a for n, place in enumerate(of_places) for a in (place, 2 + rank + n))
    result = prims.transpose(product([]), (of_batch, *interleaved, 0, 2 * rank + 2))
    result = prims.reshape(result, (batch, *(a.places * a.period for a in axes), groups, outputs))
    return prims.slice(result, (0, *(axis.skipped for axis in axes), 0, 0), shape)


def _axis(
    skips_gaps: bool,
    length: Size,
    taps: Size,
    reach: Size,
    places: Size,
    stride: int,
    dilation: int,
    spread: int,
    before: Size,
) -> _Axis:
    is_plain = stride == dilation == 1 and isinstance(taps, int) and isinstance(before, int)
    if not (skips_gaps and is_plain and spread > 1):
        after = reach - before - length - dims.maximum(length - 1, 0) * (spread - 1)
        phases = [_Phases(1, taps, 0, 0)]
        return _Axis((before, after, spread - 1), places, stride, dilation, 1, phases, 0)
    # Position `spread * t + phase` of the full convolution has the terms
    # x[t - u] * kernel[taps - 1 - phase - spread * u].
    (first, skipped), (fewest, longer) = divmod(taps - 1 - before, spread), divmod(taps, spread)
    count, most = (skipped + places + spread - 1) // spread, fewest + (longer > 0)
    phases = [
        _Phases(int(stop - start), used, taps - 1 - start - spread * (used - 1), most - used)
        for start, stop, used in ((0, longer, fewest + 1), (longer, spread, fewest))
        if start != stop
    ]
    return _Axis(
        (most - 1 - first, count + first - length, 0), count, 1, 1, spread, phases, skipped
    )


def _stencil(padded: Array, kernel: Array, sliding: Sliding) -> Array:
    """Where features do not mix, a sum of shifted copies fuses into one loop, with its padding."""
    window, groups = kernel.shape[:-3], kernel.shape[-2]
    shape = (padded.shape[0], *sliding.places, groups, 1)

    def term(tap: Shape) -> Array:
        start = (0, *(q * d for q, d in zip(tap, sliding.dilations, strict=True)), 0, 0)
        weights = prims.slice(kernel, (*tap, 0, 0, 0), (*[1] * len(tap), 1, groups, 1))
        weights = prims.broadcast_to(prims.reshape(weights, (groups, 1)), shape)
        return prims.mul(prims.slice(padded, start, shape, (1, *sliding.strides, 1, 1)), weights)

    terms = map(term, itertools.product(*map(range, map(int, window))))
    return functools.reduce(prims.add, terms, prims.full(shape, 0, padded.dtype))  # never -0


def gathered(x: Array, *, origin: Shape, moves: Moves) -> Array:
    """A `View` as a gather, which takes memory for every element of the view."""
    shape = tuple(length for length, _, _ in moves)
    indices = [prims.full(shape, 0, INDEX) + start for start in origin]
    for position, (_, axis, step) in enumerate(moves):
        indices[axis] = indices[axis] + prims.iota(shape, position) * step
    return prims.gather(x, indices)
