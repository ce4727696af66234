"""Calling a routine of LAPACK or BLAS once for each matrix of a stack.

A call is written as Fortran's own argument list. Eager code follows that list with ctypes, and
the CPU back end follows it with machine code, so both run the same routine in the same way.
Fortran's matrices are column-major: it sees the transpose of each matrix that it is given.
"""

from __future__ import annotations

import ctypes
import functools
import math
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ferrule.core import dims
from ferrule.core.array import Array
from ferrule.core.dims import Shape, Size
from ferrule.core.errors import ShapeError
from ferrule.core.primitive import Builtin
from ferrule.core.source import located
from ferrule.core.types import ShapedArray
from ferrule.primitives.linalg.stacks import INT32
from ferrule.system.loading import load

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}

# Prototypes of our own: those of `ctypes.pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Argument(NamedTuple):
    """What to pass, and its `detail`.

    | `role` | `detail` | The routine gets |
    |---|---|---|
    | letter, integer | the value | an option, a size |
    | one | a dtype | the number 1 |
    | read | | the next operand |
    | updated | | a copy of the next operand, which becomes a result |
    | result, scratch | a `ShapedArray` | uninitialised memory |
    | workspace | a dtype | two arguments: as much memory as it asks for, and that length |
    """

    role: Literal["letter", "integer", "one", "read", "updated", "result", "scratch", "workspace"]
    detail: Any = None


@dataclass(frozen=True, eq=False)
class Updated:
    array: Array


def result(dtype: np.dtype[Any], *shape: Size) -> Argument:
    return Argument("result", ShapedArray(shape, dtype))


def scratch(dtype: np.dtype[Any], *shape: Size) -> Argument:
    return Argument("scratch", ShapedArray(shape, dtype))


def workspace(dtype: np.dtype[Any]) -> Argument:
    return Argument("workspace", dtype)


def stride(size: Size) -> Size:
    """A leading dimension, which must be positive even for an empty matrix."""
    return dims.maximum(size, 1)


def within_32_bits(size: Size, routine: str, needed: Size | None = None) -> Size:
    """`size`, provided that an int32 holds what is `needed` for it, which by default is itself."""
    slack = 2**31 - 1 - (size if needed is None else needed)
    if isinstance(slack, int) and slack >= 0:
        return size
    complaint = located(
        f"this matrix is too large for {routine}, since BLAS and LAPACK count sizes and workspace "
        "in 32 bits. Work on blocks of it."
    )
    if isinstance(slack, int):
        raise ShapeError(complaint)
    return size + dims.condition(slack, complaint)


STATUS = result(INT32)

lapack_p = Builtin("lapack", multiple_results=True)


def call(name: str, like: Array, *given: str | Size | Array | Updated | Argument) -> list[Array]:
    """The results, in order, of the routine for the dtype and the stack of matrices `like`."""
    operands, arguments = [], []
    for x in given:
        if isinstance(x, (Array, Updated)):
            operands.append(x if isinstance(x, Array) else x.array)
            arguments.append(Argument("read" if isinstance(x, Array) else "updated"))
        elif isinstance(x, Argument):
            arguments.append(x)
        elif isinstance(x, str):
            arguments.append(Argument("letter", x))
        else:
            arguments.append(Argument("integer", within_32_bits(x, name)))
    routine = _PREFIXES[like.dtype.char] + name
    return lapack_p(*operands, routine=routine, batch=like.shape[:-2], arguments=tuple(arguments))


@functools.cache
def routine_address(routine: str) -> int:
    """SciPy publishes these for Cython's use."""
    blas, lapack = load("scipy.linalg.cython_blas"), load("scipy.linalg.cython_lapack")
    capsule = lapack.__pyx_capi__.get(routine) or blas.__pyx_capi__[routine]
    prototype = _capsule_name(capsule)
    # Every routine takes a size, which a build with 64-bit integers declares as `int64_t *`.
    if not re.search(rb"[( ]int \*", prototype):
        raise RuntimeError(
            located(
                f"this SciPy's {routine} does not take 32-bit integers, which Ferrule passes to "
                "BLAS and LAPACK. Install SciPy's wheel from PyPI, or build it with "
                "-Dcython-blas-abi=lp64."
            )
        )
    return _capsule_pointer(capsule, prototype)


@lapack_p.def_abstract_eval
def _lapack_types(
    *operands: ShapedArray, routine: str, batch: Shape, arguments: tuple[Argument, ...]
) -> list[ShapedArray]:
    remaining, types = iter(operands), []
    for role, detail in arguments:
        if role == "read":
            next(remaining)
        elif role == "updated":
            types.append(next(remaining))
        elif role == "result":
            types.append(ShapedArray((*batch, *detail.shape), detail.dtype))
    return types


@functools.cache
def _function(routine: str, count: int) -> Any:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * count)(routine_address(routine))


@lapack_p.def_impl
def _lapack(
    *operands: np.ndarray, routine: str, batch: tuple[int, ...], arguments: tuple[Argument, ...]
) -> list[np.ndarray]:
    remaining, count = iter(operands), math.prod(batch)
    blocks: list[np.ndarray] = []
    results, stacked, workspaces = [], [], []
    for role, detail in arguments:
        if role == "letter":
            blocks.append(np.array(ord(detail), np.uint8))
        elif role == "integer":
            blocks.append(np.array(detail, INT32))
        elif role == "one":
            blocks.append(np.ones((), detail))
        elif role == "scratch":
            blocks.append(np.empty(detail.shape, detail.dtype))
        elif role == "workspace":
            workspaces.append(len(blocks))
            blocks += [np.zeros(1, detail), np.array(-1, INT32)]
        else:
            stacked.append(len(blocks))
            if role == "read":
                blocks.append(np.require(next(remaining), requirements=["C", "A"]))
                continue
            if role == "updated":
                results.append(np.array(next(remaining), order="C"))
            else:
                results.append(np.empty(batch + detail.shape, detail.dtype))
            blocks.append(results[-1])
    if count == 0:
        return results
    function = _function(routine, len(blocks))
    pointers = [block.ctypes.data for block in blocks]
    if workspaces:
        function(*pointers)  # With lengths of -1, it only says how much it wants.
        for n in workspaces:
            length = int(blocks[n][0].real)
            length += _workspace_margin(length)
            blocks[n], blocks[n + 1][...] = np.empty(length, blocks[n].dtype), length
            pointers[n] = blocks[n].ctypes.data
    steps = [(n, blocks[n].nbytes // count) for n in stacked]
    for _ in range(count):
        function(*pointers)
        for n, step in steps:
            pointers[n] += step
    return results


# A length comes back as a float, which single precision may have rounded down.
MARGIN_SHIFT = 20


def _workspace_margin(length: int) -> int:
    return (length >> MARGIN_SHIFT) + 1
