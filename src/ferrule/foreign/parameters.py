"""The static keywords of a machine-code kernel, which it receives by value."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from ferrule import Array
from ferrule.errors import located
from ferrule.extend import Dim, require_size
from ferrule.extend.native import Argument, Pointer
from ferrule.foreign.dtypes import parse_dtype
from ferrule.typing import DTypeLike


class Handle:
    """The address of something that a kernel needs, such as a plan, for a "pointer" parameter.

    `free(address)` is called once, when neither Python nor any program refers to the handle.
    """

    __slots__ = ("__weakref__", "_address")

    def __init__(
        self,
        address: int | np.integer | ctypes.c_void_p | ctypes._Pointer[Any],
        free: Callable[[Any], object] | None = None,
    ) -> None:
        if isinstance(address, (ctypes.c_void_p, ctypes._Pointer)):
            address = ctypes.cast(address, ctypes.c_void_p).value or 0
        if not isinstance(address, (int, np.integer)) or not 0 <= address < 2**63:
            raise TypeError(
                located(
                    f"{address!r:.60} is not an address. Pass an integer or a ctypes pointer; a "
                    "ctypes function that returns one needs restype = ctypes.c_void_p."
                )
            )
        if free is not None and not callable(free):
            raise TypeError(located(f"free must be a function or None, not {free!r:.60}."))
        self._address = int(address)
        if free is not None:
            weakref.finalize(self, free, _as_argument(self._address, free))

    @property
    def address(self) -> int:
        return self._address

    def __repr__(self) -> str:
        return f"Handle({self._address:#x})"

    def __copy__(self) -> Handle:
        return self

    def __deepcopy__(self, memo: object) -> Handle:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            located("a Handle means nothing in another process. Make a new one there instead.")
        )


def _as_argument(address: int, free: Callable[[Any], object]) -> object:
    if not isinstance(free, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return address
    if not free.argtypes:
        return ctypes.c_void_p(address)  # left to itself, ctypes would cut it down to a C int
    declared = free.argtypes[0]
    if issubclass(declared, (ctypes._Pointer, ctypes.c_char_p)):
        return ctypes.cast(address, declared)
    return address


def parse_parameters(params: Mapping[str, DTypeLike] | None) -> dict[str, np.dtype[Any] | None]:
    """The dtype of each parameter, in order; None for a pointer."""
    if params is not None and not isinstance(params, Mapping):
        raise TypeError(located(f'params must be a dict such as {{"eps": "float64"}}: {params!r}.'))
    parsed: dict[str, np.dtype[Any] | None] = {}
    for name, kind in (params or {}).items():
        parsed[name] = dtype = None if str(kind) == "pointer" else parse_dtype(kind)
        if dtype is not None and (dtype.kind == "c" or dtype == np.float16):
            raise TypeError(
                located(
                    f"the parameter {name} is {dtype}, which cannot be passed by value. Use "
                    'float32, float64, an integer, bool or "pointer", or make it an operand.'
                )
            )
    return parsed


def provided_it_fits(x: Array, kernel: str, name: str, dtype: np.dtype[Any], value: Dim) -> Array:
    """`x`, on the condition that a parameter which is a symbolic size turns out to fit."""
    if dtype == np.int64:
        return x
    limits = np.iinfo(dtype)
    complaint = f"the parameter {name} of {kernel} is {dtype}, in which {value} does not fit."
    x = require_size(x, value - int(limits.min), complaint)
    return require_size(x, min(int(limits.max), np.iinfo(np.int64).max) - value, complaint)


def by_value(kernel: str, name: str, dtype: np.dtype[Any] | None, value: object) -> Argument:
    """A parameter as a native call takes it; raises unless it converts without changing kind."""
    if dtype is None:
        if isinstance(value, Handle):
            return Pointer(value.address, value)
        raise TypeError(
            located(
                f"the parameter {name} of {kernel} is a pointer, but was given {value!r:.40}. "
                "Pass a ferrule.foreign.Handle(address, free)."
            )
        )
    if isinstance(value, Dim) and dtype.kind in "iu":
        return dtype, value
    if isinstance(value, (Array, np.ndarray, np.generic)) and not value.shape:
        value = value.item()
    if dtype.kind == "f" and isinstance(value, (int, float)):
        with np.errstate(over="ignore"):
            return dtype, float(dtype.type(value))
    if dtype.kind != "f" and isinstance(value, int):
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if low <= value <= high:
            return dtype, int(value)
        raise OverflowError(
            located(f"the parameter {name} of {kernel} is {dtype}, in which {value} does not fit.")
        )
    fix = (
        'A size that shapes= leaves open is an integer: declare the parameter "int64".'
        if isinstance(value, Dim)
        else "Pass a Python number of that kind."
    )
    raise TypeError(
        located(f"the parameter {name} of {kernel} is {dtype}, but was given {value!r:.40}. {fix}")
    )
