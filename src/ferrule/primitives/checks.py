"""Checks of the shapes and dtypes of operands, which many type rules have in common."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.core.errors import ShapeError
from ferrule.core.source import located
from ferrule.core.types import INDEX, ShapedArray

# Sets of dtype kinds, in NumPy's letters.
ANY = "biufcO"
NUMBER = "iufc"
ORDERED = "biuf"
REAL = "iuf"
INEXACT = "fc"
FLOAT = "f"
INTEGER = "iu"
BITS = "biu"

_KIND_NAMES = {"b": "boolean", "i": "integer", "u": "unsigned", "f": "real", "c": "complex"}


def shape_error(message: str) -> ShapeError:
    return ShapeError(located(message))


def require_kind(name: str, x: ShapedArray, kinds: str) -> None:
    if x.dtype.kind not in kinds:
        allowed = " or ".join(_KIND_NAMES[kind] for kind in kinds if kind in _KIND_NAMES)
        raise TypeError(
            located(f"{name} takes {allowed} values, not {x.dtype}. Convert them with astype().")
        )


def require_same_dtype(name: str, operands: Sequence[ShapedArray]) -> None:
    if any(x.dtype != operands[0].dtype for x in operands):
        found = " and ".join(str(x.dtype) for x in operands)
        raise TypeError(
            located(f"{name} needs operands of one dtype, not {found}. Convert with astype().")
        )


def require_axes(name: str, x: ShapedArray, axes: Sequence[int]) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < x.ndim for axis in axes):
        raise shape_error(
            f"{name} was given the axes {tuple(axes)} for an array of shape {x.shape}. "
            f"Name each axis at most once, from 0 up to but not including {x.ndim}."
        )


def require_indices(name: str, indices: Sequence[ShapedArray], scalars: bool = False) -> None:
    shape = () if scalars or not indices else indices[0].shape
    if any(index.dtype != INDEX or index.shape != shape for index in indices):
        raise shape_error(
            f"{name} needs int64 indices, each of shape {shape}, but was given "
            f"{', '.join(map(str, indices))}. Convert and broadcast them first."
        )
