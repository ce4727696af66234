"""What all interpolants share: being a tree, checking their data, and finding a point's piece."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import ClassVar, Self

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import ferrule.numpy as xp
from ferrule import Array
from ferrule.errors import ShapeError, located, require
from ferrule.tree_util import GetAttrKey, register_pytree_with_keys
from ferrule.typing import ArrayLike


class Interpolant:
    """A tree, in which the attributes that `_arrays` names are children and the others static."""

    _arrays: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        def flatten(self: Interpolant) -> tuple[list[tuple[GetAttrKey, object]], object]:
            static = sorted(item for item in vars(self).items() if item[0] not in cls._arrays)
            return [(GetAttrKey(name), getattr(self, name)) for name in cls._arrays], tuple(static)

        def unflatten(static: Iterable[tuple[str, object]], arrays: Iterable[object]) -> object:
            return cls._of(**dict(static), **dict(zip(cls._arrays, arrays, strict=True)))

        register_pytree_with_keys(cls, flatten, unflatten)

    @classmethod
    def _of(cls, **attributes: object) -> Self:
        new = object.__new__(cls)
        vars(new).update(attributes)
        return new


def as_floats(x: ArrayLike, like: Array | float = 1.0) -> Array:
    """`x` with at least the precision of `like`, which is all that a Python number gets."""
    return xp.asarray(
        x, xp.result_type(x if isinstance(x, Array | int | float) else xp.asarray(x), like)
    )


def samples(
    name: str, x: ArrayLike, y: ArrayLike, axis: int, least: int = 2
) -> tuple[Array, Array, int]:
    """The knots; the values, with `axis` first; and that axis, counted from the start."""
    x, y = as_floats(x), as_floats(y)
    if x.dtype.kind == "c":
        raise TypeError(located(f"{name} needs real knots, not {x.dtype}. Take x.real."))
    if x.ndim != 1 or not -y.ndim <= axis < y.ndim or y.shape[axis] != x.size or x.size < least:
        raise ShapeError(
            located(
                f"{name} cannot take x of shape {x.shape} with y of shape {y.shape} and axis={axis}"
                f". Give a vector of at least {least} knots, and as many values along that axis."
            )
        )
    return x, xp.moveaxis(y, axis, 0), normalize_axis_index(axis, y.ndim)


def rising(name: str, x: Array, strictly: bool = True) -> Array:
    """`x`, provided that it is finite and in order."""
    widths = xp.diff(x)
    fine = xp.append(
        xp.isfinite(x[0]), (widths > 0 if strictly else widths >= 0) & (widths < np.inf)
    )
    return require(x, fine, _Disorder(name, strictly), detail=xp.argmin(fine))


@dataclasses.dataclass(frozen=True)
class _Disorder:
    name: str
    strictly: bool

    def __call__(self, place: int) -> str:
        return (
            f"the knots of {self.name} must be finite and {'strictly ' * self.strictly}increasing, "
            f"but x[{place}] is not. Sort them{' and drop repeats' * self.strictly}."
        )


def piece_of(knots: Array, x: Array) -> Array:
    """The interval that holds each of `x`, with its left end; outside, the nearest one."""
    return xp.searchsorted(knots[1:-1], x, "right")


def padded(x: Array, ndim: int) -> Array:
    """`x` with axes of size 1 at its end, to broadcast against values that have `ndim` axes."""
    return x[(..., *[None] * (ndim - x.ndim))]


def placed(values: Array, rank: int, axis: int) -> Array:
    """`values`, whose first `rank` axes are those of the points, with these moved to `axis`."""
    return xp.moveaxis(values, range(rank), range(axis, axis + rank)) if axis else values
