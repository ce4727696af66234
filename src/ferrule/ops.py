"""Reductions of rows into numbered groups, which JAX programs import from `ops`."""

from __future__ import annotations

from typing import Protocol, SupportsIndex

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, ArrayLike, as_array
from ferrule.core.dims import Dim
from ferrule.core.errors import ConcretizationError
from ferrule.core.source import located
from ferrule.core.types import INDEX
from ferrule.primitives.checks import INTEGER, ORDERED, require_kind, shape_error
from ferrule.primitives.indexing import Combine


def _count_segments(name: str, ids: Array) -> int:
    try:
        return int(ids._concrete(name).max(initial=-1)) + 1
    except ConcretizationError:
        raise ConcretizationError(
            located(f"{name} cannot count the segments of traced ids. Pass num_segments.")
        ) from None


class _SegmentReduction(Protocol):
    def __call__(
        self,
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: SupportsIndex | Dim | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        *,
        mode: str | None = None,
    ) -> Array: ...


def _segment_reduction(name: str, combine: Combine, result: str) -> _SegmentReduction:
    def reduction(
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: SupportsIndex | Dim | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        *,
        mode: str | None = None,
    ) -> Array:
        rows, ids = as_array(data), as_array(segment_ids)
        if ids.size != 0:  # an empty list reads as floats
            require_kind(f"{name}, as segment_ids,", ids.type, INTEGER)
        if combine in ("min", "max"):
            require_kind(name, rows.type, ORDERED)
        if rows.shape[: ids.ndim] != ids.shape:
            raise shape_error(
                f"{name} was given ids of shape {ids.shape} for data of shape {rows.shape}. "
                "Give one id for each row."
            )
        if mode not in (None, "drop", "fill", "clip", "promise_in_bounds"):
            raise ValueError(located(f'{name} has no mode={mode!r}. Use "drop" or "clip".'))
        ids = prims.convert(ids, INDEX)
        count = _count_segments(name, ids) if num_segments is None else dims.as_size(num_segments)
        if mode == "clip":
            ids = prims.minimum(prims.maximum(ids, 0), count - 1)
        if rows.dtype.kind == "b" and combine == "add":
            rows = prims.convert(rows, INDEX)
        shape = (count, *rows.shape[ids.ndim :])
        start = prims.full(shape, prims.identity(combine, rows.dtype), rows.dtype)
        return prims.scatter(start, rows, [ids], combine)

    reduction.__name__ = reduction.__qualname__ = name
    reduction.__doc__ = (
        f"Row `i` is the {result} of the rows of `data` whose id is `i`. Ids out of range, "
        "negative ones too, are dropped. Promises of sorted or unique ids change no result."
    )
    return reduction


segment_sum = _segment_reduction("segment_sum", "add", "sum")
segment_prod = _segment_reduction("segment_prod", "mul", "product")
segment_max = _segment_reduction("segment_max", "max", "maximum")
segment_min = _segment_reduction("segment_min", "min", "minimum")


__all__ = ["segment_max", "segment_min", "segment_prod", "segment_sum"]
