"""Checks that many operations share: of types, while tracing, and of values, when they run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ferrule import primitives as prims
from ferrule.core.array import Array, HostArray, concrete, with_weak
from ferrule.core.errors import ShapeError
from ferrule.core.source import located
from ferrule.core.trace import EAGER, under
from ferrule.core.types import INDEX, ShapedArray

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


def checked(
    holds: Callable[..., Array],
    message: str,
    x: Array,
    *others: Array,
    error: type[Exception] = ValueError,
) -> Array:
    """`x`, provided that all of `holds(x, *others)` is true; otherwise `error(message)` is raised.

    Compiled code makes the check too, on any back end, if it uses the result or its derivative.
    """
    if all(isinstance(each, HostArray) for each in (x, *others)):
        with under(EAGER):
            if concrete(holds(x, *others), "a check").all():
                return x
    fails = prims.bitwise_not(holds(x, *others))
    failed = prims.convert(prims.reduce_max(fails, range(fails.ndim)), INDEX)
    zero = prims.check_bounds(failed, 1, _Complaint(message, error))
    return with_weak(prims.select(prims.eq(zero, 0), x, prims.scalar(0, x.dtype)), x.weak)


@dataclass(frozen=True)
class _Complaint:
    message: str
    error: type[Exception]

    def __call__(self, index: int) -> Exception:
        return self.error(located(self.message))
