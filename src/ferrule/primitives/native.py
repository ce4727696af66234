"""Calling a machine-code function by its address, once for each item of a batch.

This is what a lowering binds to have compiled code call C, Fortran or LAPACK with no Python in
between. The function takes a pointer for each operand, result and scratch array, each one
contiguous block, and then the `values`. It returns an `int`, and any other than 0 is an error.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from ferrule.core.dims import Shape
from ferrule.core.primitive import Builtin
from ferrule.core.types import ShapedArray
from ferrule.primitives.checks import shape_error


@dataclass(frozen=True, eq=False)
class NativeFunction:
    """`error(status)` gives the exception to raise. `owner` keeps the code at `address` loaded."""

    name: str
    address: int
    error: Callable[[int], BaseException]
    owner: object = None
    # It ends and succeeds on any input, so its calls may be shared, and hoisted out of loops.
    harmless: bool = False
    # As an effect, it starts something that goes on in the background, or waits for that. The work
    # that is written between two such calls stays there.
    phase: Literal["start", "wait"] | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return self.name


class LibraryFunction(NativeFunction):
    """One of Ferrule's own, which never fails and does about `work` instructions for an item.

    With several `lanes`, a call takes up to that many items of a batch that has one axis. After the
    `values` it gets their number, and the bytes from one to the next in each operand and result.
    """

    work: int
    lanes: int
    _find: Callable[[], int]

    def __init__(self, name: str, find: Callable[[], int], work: int, lanes: int = 1) -> None:
        """`find` gives the address, and may have to wait for the code to be compiled."""
        fields = {"error": AssertionError, "harmless": True, "work": work, "lanes": lanes}
        vars(self).update(fields, name=name, _find=find)

    @functools.cached_property
    def address(self) -> int:
        return self._find()


def lanes_of(function: NativeFunction) -> int:
    return function.lanes if isinstance(function, LibraryFunction) else 1


class Pointer(NamedTuple):
    """An address to pass by value. `owner` keeps it valid for as long as a program holds this."""

    address: int
    owner: object = None


class Table:
    """Words for machine code to read, some of which are addresses."""

    def __init__(self, words: Sequence[int | Pointer]) -> None:
        self.words = words
        self._array = np.array(
            [x.address if isinstance(x, Pointer) else x for x in words], np.int64
        )

    @property
    def pointer(self) -> Pointer:
        return Pointer(self._array.ctypes.data, self)


def _native_primitive(name: str, effect: bool) -> Builtin:
    """`primitive(*operands; function, batch, results, scratch, values, aliases, parallel)`.

    Every operand starts with the axes `batch`, and so will every result; `results` and `scratch`
    are the types of one item. Each of `values` is a `Pointer`, or `(dtype, number or size)`. For
    each `(result, operand)` in `aliases`, both pointers are to one copy of the operand. With
    `parallel`, items may run on several threads.
    """
    primitive = Builtin(name, multiple_results=True)
    primitive.effect = effect
    primitive.def_impl(_call)
    primitive.def_abstract_eval(call_types)
    return primitive


def call_types(
    *operands: ShapedArray,
    function: NativeFunction,
    batch: Shape,
    results: tuple[ShapedArray, ...],
    aliases: tuple[tuple[int, int], ...],
    **others: Any,
) -> list[ShapedArray]:
    types = [ShapedArray((*batch, *item.shape), item.dtype) for item in results]
    batched = all(x.shape[: len(batch)] == batch for x in operands)
    if not batched or any(types[result] != operands[operand] for result, operand in aliases):
        raise shape_error(
            f"{function.name} was given {', '.join(map(str, operands))} for a batch of {batch}. "
            "Each operand must start with those axes, and an aliased result must have its type."
        )
    return types


def _call(
    *operands: np.ndarray,
    function: NativeFunction,
    batch: tuple[int, ...],
    results: tuple[Any, ...],
    scratch: tuple[Any, ...],
    values: tuple[Any, ...],
    aliases: tuple[tuple[int, int], ...],
    parallel: bool,
) -> list[np.ndarray]:
    arrays = list(operands)
    outputs = [np.empty(batch + item.shape, item.dtype) for item in results]
    for result, operand in aliases:
        outputs[result][...] = operands[operand]
        arrays[operand] = outputs[result]
    work = [np.empty(item.shape, item.dtype) for item in scratch]
    by_value = [
        ctypes.c_void_p(value.address)
        if isinstance(value, Pointer)
        else np.ctypeslib.as_ctypes_type(value[0])(value[1])
        for value in values
    ]
    pointers = [ctypes.c_void_p] * (len(arrays) + len(outputs) + len(work))
    arrays = [_with_contiguous_items(x, len(batch)) for x in arrays] + outputs
    lanes, count, taken = lanes_of(function), math.prod(batch), ctypes.c_int64()
    if lanes > 1:
        by_value += [taken, *(ctypes.c_int64(x.strides[0]) for x in arrays)]
    call = ctypes.CFUNCTYPE(ctypes.c_int, *pointers, *map(type, by_value))(function.address)
    fixed = [*(block.ctypes.data for block in work), *by_value]
    addresses = [_item_addresses(x, batch) for x in arrays]
    for item in range(0, count, lanes):
        taken.value = min(lanes, count - item)
        if status := call(*[column[item] for column in addresses], *fixed):
            raise function.error(status)
    return outputs


def _with_contiguous_items(x: np.ndarray, batch_rank: int) -> np.ndarray:
    """`x` or a copy. An operand that is broadcast over the batch stays so."""
    first: Any = (*[0] * batch_rank, ...)
    if x.size == 0 or (x.flags.aligned and x[first].flags.c_contiguous):
        return x
    return np.array(x, order="C")


def _item_addresses(x: np.ndarray, batch: tuple[int, ...]) -> list[int]:
    addresses = [x.ctypes.data]
    for size, stride in zip(batch, x.strides, strict=False):
        addresses = [start + stride * index for start in addresses for index in range(size)]
    return addresses


native_call_p = _native_primitive("native_call", effect=False)
native_effect_p = _native_primitive("native_effect", effect=True)
