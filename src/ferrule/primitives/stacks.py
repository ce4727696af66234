"""Stacks of arrays that grow without bound, for a loop whose number of steps is not known.

A stack is an opaque scalar: a chain of cells that never change, or 0 if it is empty. Popping the
empty stack gives zeros. So stacks are a vector space, `push` and `pop` are linear, and each is the
transpose of the other: they differentiate to any order. Compiled code takes its cells from an
*arena*, and `backends/stacks.py` has its side of the layout.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np

from ferrule.core.array import Array, HostArray
from ferrule.core.primitive import Operands, Primitive, Tangents
from ferrule.core.types import INDEX, OPAQUE, Linear, ShapedArray, is_inexact
from ferrule.primitives.creation import instantiate
from ferrule.primitives.opaque import Stack, as_opaque

STACK = ShapedArray((), OPAQUE)
# An arena is two words: its latest block of cells, and the function that frees all its blocks.
LATEST, RELEASE = range(2)

arena_p = Primitive("arena")
push_p = Primitive("push")
pop_p = Primitive("pop", multiple_results=True)
arena_p.def_abstract_eval(lambda: STACK)
push_p.def_abstract_eval(lambda arena, stack, row: stack)
pop_p.def_abstract_eval(lambda arena, stack, *, type: [stack, type])


def pop(arena: Array, stack: Array, type: ShapedArray) -> list[Array]:
    """The stack as it was before the last push, and the row that was pushed."""
    return pop_p(arena, stack, type=type)


@arena_p.def_impl
def _new_arena() -> Array:
    words = np.zeros(2, INDEX)
    arena = _Arena()
    weakref.finalize(arena, _release, words).atexit = False
    return as_opaque(Stack(words.ctypes.data, arena))


class _Arena:
    """Its cells are freed with it."""


def _release(arena: np.ndarray) -> None:
    if arena[LATEST]:
        ctypes.CFUNCTYPE(None, ctypes.c_int64)(int(arena[RELEASE]))(int(arena[LATEST]))


@push_p.def_impl
def _push(arena: np.ndarray, stack: np.ndarray, row: np.ndarray) -> Array:
    return as_opaque(Stack.pushed(stack.item(), row))


@pop_p.def_impl
def _pop(arena: np.ndarray, stack: np.ndarray, *, type: ShapedArray) -> list[Array]:
    shape = tuple(map(int, type.shape))
    rest, row = stack.item().popped() if stack.item() else (0, np.zeros(shape, type.dtype))
    return [as_opaque(rest), HostArray(row.reshape(shape))]


@push_p.def_jvp(symbolic_zeros=True)
def _push_jvp(primals: Operands, tangents: Tangents) -> tuple[Array, Array | None]:
    arena, stack, row = primals
    if not is_inexact(row.dtype):
        return push_p(*primals), None
    return push_p(*primals), push_p(arena, *map(instantiate, tangents[1:], (stack, row)))


@pop_p.def_jvp(symbolic_zeros=True)
def _pop_jvp(
    primals: Operands, tangents: Tangents, *, type: ShapedArray
) -> tuple[Operands, Tangents]:
    if tangents[1] is None or not is_inexact(type.dtype):
        return pop_p(*primals, type=type), [None, None]
    return pop_p(*primals, type=type), pop(primals[0], tangents[1], type)


@push_p.def_transpose(linear=(1, 2))
def _push_transpose(
    cotangent: Array, arena: Array, stack: Array | Linear, row: Array | Linear
) -> Tangents:
    return [None, *pop(arena, cotangent, ShapedArray(row.shape, row.dtype))]


@pop_p.def_transpose(linear=(1,))
def _pop_transpose(
    cotangents: Sequence[Array], arena: Array, stack: Linear, *, type: ShapedArray
) -> Tangents:
    return [None, push_p(arena, *cotangents)]
