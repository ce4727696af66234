"""Annotations for functions that take arrays and dtypes."""

from numpy.typing import DTypeLike

from ferrule.core.array import ArrayLike

__all__ = ["ArrayLike", "DTypeLike"]
