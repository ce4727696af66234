"""A compiled function returns padded arrays and their lengths, and its caller trims them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from ferrule import primitives as prims
from ferrule.arguments import FlatFunction
from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.core.padded import PaddedTracer
from ferrule.core.trace import active_trace
from ferrule.core.types import INDEX
from ferrule.ragged.lengths import size_of
from ferrule.tree_util import PyTreeDef, tree_unflatten


class TrimmedTree(NamedTuple):
    """Stands in for `tree`, for a program that returns lengths after its leaves.

    `cuts` has a leaf, an axis of it and the position of a length for each axis to trim.
    """

    tree: PyTreeDef
    cuts: list[tuple[int, int, int]]

    def is_leaf(self) -> bool:
        return False

    def unflatten(self, outputs: Iterable[Any]) -> Any:
        arrays = list(outputs)
        sizes: dict[int, Size] = {}
        for leaf, axis, place in self.cuts:
            if place not in sizes:
                sizes[place] = size_of(arrays[place], arrays[leaf].shape[axis])
            arrays[leaf] = prims.slice_axis(arrays[leaf], axis, 0, sizes[place])
        return tree_unflatten(self.tree, arrays[: self.tree.num_leaves])


OutTree: TypeAlias = PyTreeDef | TrimmedTree


class ReturningLengths:
    """`flat` as `jit` stages it. Once that has been called, `out_tree` rebuilds its result."""

    out_tree: OutTree

    def __init__(self, flat: FlatFunction) -> None:
        self._flat = flat

    def __call__(self, *leaves: Array) -> list[Array]:
        results, trace = self._flat(*leaves), active_trace.get()
        places: dict[Size, int] = {}
        cuts = []
        for leaf, x in enumerate(results):
            if type(x) is PaddedTracer and x.owner is trace:
                results[leaf] = x.padded
                for axis, size in enumerate(x.shape):
                    if size != x.padded.shape[axis]:
                        place = places.setdefault(size, len(results) + len(places))
                        cuts.append((leaf, axis, place))
        self.out_tree = TrimmedTree(self._flat.out_tree, cuts) if cuts else self._flat.out_tree
        return [*results, *(prims.scalar(size, INDEX) for size in places)]
