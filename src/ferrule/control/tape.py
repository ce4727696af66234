"""A tape: where a loop of unknown length leaves what it must not compute twice.

Each recorded value has a chain of cells, which never change. A program holds the `head` of a chain,
a number; 0 is the empty chain, from which zeros are read. Heads are floats so that they have
tangents, the heads of the tangents' chains. Pushing and popping are then linear, and each is the
other's transpose. The cells belong to a kept object, and go when its `ticket` does.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule import ops
from ferrule.core.array import Array
from ferrule.core.primitive import Operands, Primitive, Tangents
from ferrule.core.source import located
from ferrule.core.types import INDEX, ShapedArray, is_inexact
from ferrule.transforms import kept_objects
from ferrule.transforms.flags import either, halve, inexact, marked, present, spread
from ferrule.transforms.users_vjp import HostPass

HEAD = ShapedArray((), np.float64)
# So large that the sum of two heads is not a head.
_FIRST_HEAD = 2.0**51
_appending = threading.Lock()


class _Cell(NamedTuple):
    rest: float
    value: np.ndarray
    kept: list[object]  # the pullbacks and inner tapes whose tickets are in `value`


_new_p = HostPass(Primitive("tape"), "new", lambda types: [kept_objects.keep([])], Exception())
_new_p.effect = True  # recomputing it would give an empty tape
# `push(ticket, *heads, *values)` gives the new heads, and `pop(ticket, *heads; types)` undoes it.
push_p = Primitive("tape_push", multiple_results=True)
pop_p = Primitive("tape_pop", multiple_results=True)
push_p.def_abstract_eval(lambda ticket, *pairs: [HEAD] * (len(pairs) // 2))
pop_p.def_abstract_eval(lambda ticket, *heads, types: [*heads, *types])


def new_tape() -> Array:
    """The ticket of an empty tape."""
    return _new_p(types=[ShapedArray((), INDEX)])[0]


def push(ticket: Array, heads: Operands, values: Operands) -> list[Array]:
    return push_p(ticket, *heads, *values) if heads else []


def pop(ticket: Array, heads: Operands, types: Sequence[ShapedArray]) -> list[Array]:
    """The heads as they were before the last push, and then the values that it was given."""
    return pop_p(ticket, *heads, types=tuple(types)) if heads else []


def _cells(ticket: np.ndarray) -> list[_Cell]:
    cells = kept_objects.fetch(int(ticket), _new_p)
    if cells is None:
        raise RuntimeError(
            located(
                "what a while_loop recorded for its derivative is gone, and its effects cannot be "
                "run again. Keep the pullback that vjp returned instead of a copy of it, or put "
                "jit around the whole derivative."
            )
        )
    return cells


@push_p.def_impl
def _push(ticket: np.ndarray, *pairs: np.ndarray) -> list[np.float64]:
    cells, heads = _cells(ticket), []
    for rest, value in zip(*halve(pairs), strict=True):
        cell = _Cell(float(rest), value, kept_objects.holders(value))
        with _appending:
            heads.append(np.float64(_FIRST_HEAD + len(cells)))
            cells.append(cell)
    return heads


@pop_p.def_impl
def _pop(ticket: np.ndarray, *heads: np.ndarray, types: Sequence[Any]) -> list[Any]:
    cells, found = _cells(ticket), []
    for head, type in zip(map(float, heads), types, strict=True):
        if head == 0:
            found.append(_Cell(0.0, np.zeros(type.shape, type.dtype), []))
        elif 0 <= head - _FIRST_HEAD < len(cells):
            found.append(cells[int(head - _FIRST_HEAD)])
        else:
            raise NotImplementedError(
                located(
                    "reverse mode cannot differentiate several uses of one derivative of a "
                    "while_loop whose effects return values. Take the outer derivative in forward "
                    "mode, or call vjp or linearize anew for each use."
                )
            )
    return [*(np.float64(cell.rest) for cell in found), *(cell.value for cell in found)]


@push_p.def_jvp(symbolic_zeros=True)
def _push_jvp(primals: Operands, tangents: Tangents) -> tuple[Operands, Tangents]:
    floating = inexact(halve(primals[1:])[1])
    given = either(*map(present, halve(tangents[1:])))
    nonzero = [a and b for a, b in zip(given, floating, strict=True)]
    pairs = marked(zip(tangents[1:], primals[1:], strict=True), nonzero * 2)
    heads, values = halve([ops.instantiate(*pair) for pair in pairs])
    return push_p(*primals), spread(push(primals[0], heads, values), nonzero)


@pop_p.def_jvp(symbolic_zeros=True)
def _pop_jvp(
    primals: Operands, tangents: Tangents, *, types: Sequence[ShapedArray]
) -> tuple[Operands, Tangents]:
    pairs = zip(tangents[1:], types, strict=True)
    nonzero = [head is not None and is_inexact(type.dtype) for head, type in pairs]
    heads: Any = marked(tangents[1:], nonzero)
    slopes = pop(primals[0], heads, marked(types, nonzero))
    return pop_p(*primals, types=types), spread(slopes, nonzero * 2)


@push_p.def_transpose
def _push_transpose(cotangents: Operands, ticket: Array, *pairs: Any) -> Tangents:
    types = [ShapedArray(value.shape, value.dtype) for value in halve(pairs)[1]]
    return [None, *pop(ticket, cotangents, types)]


@pop_p.def_transpose
def _pop_transpose(cotangents: Operands, ticket: Array, *heads: Any, types: Any) -> Tangents:
    return [None, *push(ticket, *halve(cotangents))]
