"""Checking the shapes, indices and tuples that the constructors of sparse arrays are given."""

from __future__ import annotations

from typing import Any

import numpy as np

import ferrule.numpy as xp
from ferrule import Array
from ferrule.errors import ConcretizationError, ShapeError, located
from ferrule.scipy.sparse.patterns import Pattern, expanded
from ferrule.scipy.sparse.products import known


def as_shape(shape: object) -> tuple[int, int]:
    sizes = as_indices("the shape", shape)
    if sizes.shape != (2,) or sizes.min() < 0:
        raise ValueError(located(f"a sparse array cannot have the shape {shape}. Give two sizes."))
    return int(sizes[0]), int(sizes[1])


def as_indices(what: str, x: object, kinds: str = "iu") -> np.ndarray:
    values = known(x)
    if values is None:
        raise ConcretizationError(
            located(
                f"{what} of a sparse array cannot be traced, as its values can. Close over the "
                "indices, or build the array outside jit and pass it whole."
            )
        )
    if values.size and values.dtype.kind not in kinds:
        raise TypeError(located(f"{what} of a sparse array must be integers, not {values.dtype}."))
    return values if values.dtype.kind == "b" else values.astype(np.int64)


def listed_entries(
    format: str, given: tuple[Any, ...], shape: tuple[int, int] | None
) -> tuple[Pattern, Array]:
    if len(given) == 2 and all(isinstance(size, (int, np.integer)) for size in given):
        nothing = np.zeros(0, int)
        return Pattern(as_shape(given), nothing, nothing), xp.zeros(0)
    lines = None
    if len(given) == 3 and format != "coo":
        indices, indptr = as_indices("indices", given[1]), as_indices("indptr", given[2])
        is_vector = indptr.ndim == 1 and indptr.size > 0
        if not is_vector or indptr[0] or indptr[-1] != indices.size or (np.diff(indptr) < 0).any():
            raise ValueError(
                located(f"indptr must be a vector that rises from 0 to {indices.size} entries.")
            )
        lines, axis = len(indptr) - 1, int(format == "csc")
        coords = [indices, expanded(indptr)] if axis else [expanded(indptr), indices]
    elif len(given) == 2 and hasattr(given[1], "__len__") and len(given[1]) == 2:
        coords = [as_indices("the rows and columns", each) for each in given[1]]
    else:
        raise TypeError(
            located(
                f"{format}_array cannot take this tuple. Give (data, (rows, columns)), a shape or, "
                "for CSR and CSC, (data, indices, indptr)."
            )
        )
    data = xp.asarray(given[0])
    if data.ndim != 1 or any(each.shape != data.shape for each in coords):
        raise ShapeError(
            located(
                f"a sparse array cannot have data of shape {data.shape} at positions of shapes "
                f"{coords[0].shape} and {coords[1].shape}. Give vectors of one length."
            )
        )
    needed = [int(each.max(initial=-1)) + 1 for each in coords]
    if lines is not None:
        needed[axis] = lines
        if shape is not None and shape[axis] != lines:
            raise ValueError(located(f"for the shape {shape}, give {shape[axis] + 1} in indptr."))
    shape = as_shape(needed if shape is None else shape)
    for each, size in zip(coords, shape, strict=True):
        if (outside := each[(each < 0) | (each >= size)]).size:
            raise ValueError(
                located(
                    f"index {outside[0]} is outside a sparse array of shape {shape}. Count from "
                    "0, or give a larger shape."
                )
            )
    return Pattern(shape, *coords), data
