"""Annotations for functions that take arrays and dtypes."""

from typing import TypeAlias

import numpy as np
import numpy.typing

from ferrule.core.array import Array

# An array or a number. Functions take nested lists too, but a list is better known as a tree.
ArrayLike: TypeAlias = Array | np.ndarray | np.generic | bool | int | float | complex

# A dtype, or what names one: `np.float32`, `float` or "float32".
DTypeLike: TypeAlias = numpy.typing.DTypeLike

__all__ = ["ArrayLike", "DTypeLike"]
