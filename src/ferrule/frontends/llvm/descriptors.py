"""Fortran's arrays as flang describes them, by a `CFI_cdesc_t` in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ferrule.frontends.llvm import access, library
from ferrule.frontends.llvm import integers as ints
from ferrule.frontends.llvm.arithmetic import number
from ferrule.frontends.llvm.graph import INDEX, NeedsValuesError, UnreadableError
from ferrule.frontends.llvm.integers import Comparison, Integer, Truth
from ferrule.frontends.llvm.loops import repeat
from ferrule.frontends.llvm.machine import Machine
from ferrule.frontends.llvm.syntax import POINTER
from ferrule.frontends.llvm.values import (
    NULL,
    Aggregate,
    Choice,
    Dtype,
    Pointer,
    Value,
    moved,
    options_of,
)

Indices: TypeAlias = Sequence[Integer]
# Offsets in a descriptor. Each axis has its lower bound, its extent and its stride in bytes.
_LENGTH, _RANK, _TYPE, ATTRIBUTE, AXES, AXIS = 8, 20, 21, 22, 24, 24
ALLOCATABLE = 2
REALS, _LAST_INTEGER, _BOOL = (27, 28), 24, 39


class Described(NamedTuple):
    """A descriptor's fields. `length` is the bytes of an element, and `code` tells its type."""

    m: Machine
    base: Value
    length: int
    code: int
    lower: Indices
    extents: Indices
    strides: Indices

    @property
    def dtype(self) -> Dtype:
        if self.code in REALS or self.code <= _LAST_INTEGER or self.code == _BOOL:
            return np.dtype(f"{'f' if self.code in REALS else 'i'}{self.length}")
        raise UnreadableError(
            "this intrinsic is read only for arrays of reals, integers and logicals. Write a loop"
        )

    def at(self, indices: Indices) -> Value:
        """The address of an element, counted from 0. A scalar stands for every element."""
        pairs = zip(indices, self.strides, strict=False)
        return moved(self.base, sum(ints.product(self.m.g, *pair) for pair in pairs))

    def get(self, indices: Indices = ()) -> Value:
        return number(access.load_scalar(self.m, self.at(indices), self.dtype))

    def set(self, indices: Indices, value: Value) -> None:
        access.store_scalar(self.m, self.at(indices), self.dtype, value)

    def copy(self, indices: Indices, source: Described, origin: Indices) -> None:
        if self.code > max(REALS) and self.code != _BOOL:
            access.copy(self.m, self.at(indices), source.at(origin), self.length)
        else:
            self.set(indices, access.load_scalar(self.m, source.at(origin), self.dtype))

    @property
    def size(self) -> Integer:
        return strides_of(self.m, 1, self.extents)[-1]

    @property
    def is_allocated(self) -> Truth:
        is_null = next((test for test, x in options_of(self.base) if x.block is None), False)
        return ints.negation(self.m.g, is_null)

    @property
    def is_contiguous(self) -> Truth:
        wanted = strides_of(self.m, self.length, self.extents)
        return all_of(self.m, [equal(self.m, *x) for x in zip(self.strides, wanted, strict=False)])


def read(m: Machine, descriptor: Value) -> Described:
    def field(offset: int, dtype: Dtype = INDEX) -> Integer:
        return ints.signed(m.g, number(access.load_scalar(m, descriptor, dtype, offset)), 64)

    length, rank, code = field(_LENGTH), field(_RANK, access.BYTE), field(_TYPE, access.BYTE)
    if not (isinstance(length, int) and isinstance(rank, int) and isinstance(code, int)):
        raise NeedsValuesError("the type of an array depends on values. Use one for each type")
    axes = ([field(AXES + AXIS * n + 8 * part) for n in range(rank)] for part in range(3))
    base = access.load_scalar(m, descriptor, POINTER)
    return Described(
        m,
        base if isinstance(base, (Pointer, Choice)) else NULL if base is None else number(base),
        length,
        code,
        *axes,
    )


def write(descriptor: Value, array: Described) -> None:
    m = array.m
    access.store_scalar(m, descriptor, POINTER, array.base)
    access.store_scalar(m, descriptor, INDEX, array.length, _LENGTH)
    access.store_scalar(m, descriptor, access.BYTE, len(array.extents), _RANK)
    access.store_scalar(m, descriptor, access.BYTE, array.code, _TYPE)
    for n, axis in enumerate(zip(array.lower, array.extents, array.strides, strict=True)):
        for part, value in enumerate(axis):
            access.store_scalar(m, descriptor, INDEX, value, AXES + AXIS * n + 8 * part)


def strides_of(m: Machine, length: int, extents: Indices) -> list[Integer]:
    """Of a contiguous array, and then its size."""
    strides: list[Integer] = [length]
    for extent in extents:
        strides.append(ints.product(m.g, strides[-1], extent))
    return strides


def new(like: Described, extents: Indices, descriptor: Value = None) -> Described:
    *strides, size = strides_of(like.m, like.length, extents)
    base = library.allocate(like.m, size)
    array = like._replace(base=base, lower=[1] * len(extents), extents=extents, strides=strides)
    if descriptor is not None:
        write(descriptor, array)
    return array


def of_integers(like: Described, kind: int) -> Described:
    return like._replace(length=kind, code=6 + kind.bit_length())


def each(
    m: Machine, extents: Indices, body: Callable[[Indices], object], outer: Indices = ()
) -> None:
    if extents:
        repeat(m, extents[-1], lambda i: each(m, extents[:-1], body, (i, *outer)))
    else:
        body(outer)


def equal(m: Machine, a: Integer, b: Integer) -> Truth:
    return ints.compare(m.g, Comparison("eq", False, 64, a, b))


def all_of(m: Machine, tests: Sequence[Truth]) -> Truth:
    return functools.reduce(functools.partial(ints.conjunction, m.g), [True, *tests])


def chosen(m: Machine, test: Truth, a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
    both = m.choose(test, lambda: Aggregate(enumerate(a)), lambda: Aggregate(enumerate(b)))
    return [both[n] for n in range(len(a))]


def is_true(array: Described, indices: Indices) -> Truth:
    return ints.against_zero(array.m.g, "ne", array.get(indices), 8 * array.length)


def require_conforming(m: Machine, a: Indices, b: Indices) -> None:
    error = m.failure(IndexError, "the shapes of two arrays do not agree")
    m.require(all_of(m, [equal(m, *pair) for pair in zip(a, b, strict=False)]), error)


def constant(x: Value, what: str) -> int:
    if not isinstance(x := number(x), int):
        raise NeedsValuesError(f"{what} depends on values. Make it a constant")
    return x


def assign_elements(target: Described, source: Described) -> None:
    m = target.m
    if target.length != source.length:
        raise UnreadableError("text is padded or cut. Keep it out of the routine")
    is_whole = len(source.extents) == len(target.extents) and isinstance(target.size, int)
    if is_whole and target.is_contiguous is True and source.is_contiguous is True:
        access.copy(m, target.base, source.base, target.size * target.length)
        return
    blocks = [{x.block for _, x in options_of(array.base)} for array in (target, source)]
    spare = new(source, source.extents) if blocks[0] & blocks[1] else None
    if spare is not None:
        assign_elements(spare, source)
    each(m, target.extents, lambda at: target.copy(at, spare or source, at))
    library.free(m, None, spare and spare.base)
