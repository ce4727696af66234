"""`float32` and its kin: NumPy's scalar types, except that calling one converts any array."""

from __future__ import annotations

import builtins
from typing import Any

import numpy as np

from ferrule.core.array import Array, ArrayLike
from ferrule.numpy.conversion import asarray


class _ScalarType(type):
    """Each instance extends one of NumPy's types, so NumPy takes it for a dtype, and equals it."""

    dtype: np.dtype[Any]

    def __call__(cls, value: ArrayLike | str = 0, /) -> Array:
        return asarray(cls.dtype.type(value) if isinstance(value, str) else value, cls.dtype)

    def __eq__(cls, other: object) -> builtins.bool:
        return cls is other or cls.dtype.type == other

    def __hash__(cls) -> int:
        return hash(cls.dtype.type)

    def __instancecheck__(cls, instance: object) -> builtins.bool:
        return isinstance(instance, cls.dtype.type)

    def __subclasscheck__(cls, subclass: type) -> builtins.bool:
        return issubclass(subclass, cls.dtype.type)


def _scalar_type(name: str) -> _ScalarType:
    dtype = np.dtype(name)
    return _ScalarType(name, (dtype.type,), {"dtype": dtype, "__module__": "ferrule.numpy"})


bool = _scalar_type("bool")
int8, int16, int32, int64 = (_scalar_type(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (_scalar_type(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (_scalar_type(f"float{bits}") for bits in (16, 32, 64))
complex64, complex128 = (_scalar_type(f"complex{bits}") for bits in (64, 128))
