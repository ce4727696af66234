"""`Noted`: an array with an interpreter's own value beside it.

A note has two parts. Ferrule arrays in it are data, and travel through loops and branches with
the array. The rest, its outline, is known when the function is traced, and is joined there.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ferrule.core.array import Array
from ferrule.tree_util import register_pytree_node, tree_flatten, tree_leaves


@dataclass(frozen=True, eq=False)
class Noted:
    """An array and its note. As a tree, its leaves are the array and the arrays in the note."""

    array: Any
    note: Any


# What `apply` takes and gives: `Noted` if the interpreter keeps notes, and otherwise arrays.
Value: TypeAlias = Array | Noted


def plain(value: Value) -> Array:
    return value.array if isinstance(value, Noted) else value


def note_arrays(value: Value) -> list[Array]:
    leaves = tree_leaves(value.note) if isinstance(value, Noted) else []
    return [leaf for leaf in leaves if isinstance(leaf, Array)]


class Outline:
    """A note with `...` in place of each Ferrule array."""

    def __init__(self, note: object) -> None:
        leaves, self.tree = tree_flatten(note)
        self.leaves = [... if isinstance(leaf, Array) else leaf for leaf in leaves]
        self.num_arrays = sum(leaf is ... for leaf in self.leaves)

    @property
    def note(self) -> Any:
        return self.tree.unflatten(self.leaves)

    def filled(self, arrays: Iterable[object]) -> Any:
        remaining = iter(arrays)
        return self.tree.unflatten([next(remaining) if x is ... else x for x in self.leaves])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Outline):
            return NotImplemented
        return self.tree == other.tree and all(map(_same, self.leaves, other.leaves))

    def __hash__(self) -> int:
        return hash(self.tree)


def _same(first: object, second: object) -> bool:
    """Equality that also serves NumPy arrays, and under which NaN equals NaN."""
    if first is second:
        return True
    numeric = (float, np.floating, np.ndarray)
    if isinstance(first, numeric) and isinstance(second, numeric):
        return np.array_equal(first, second, equal_nan=np.result_type(first, second).kind in "fc")
    return bool(np.all(first == second))


def _unflatten(outline: Outline, children: Sequence[object]) -> Noted:
    return Noted(children[0], outline.filled(children[1:]))


register_pytree_node(Noted, lambda x: ((x.array, *note_arrays(x)), Outline(x.note)), _unflatten)
