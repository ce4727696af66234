"""A graph of sets, in which each node is the union of those that it links to.

Node 0 is the empty set, and nodes 1 to `n` each hold one input. Links may form cycles, which is how
a loop of unknown length is closed. No set is written out until the end, and then only for results.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ferrule.extend import llvm

MOST_LINKS = 50_000_000  # that one loop or one product may add


def compact(x: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """`x` with one element on each axis along which it, and any `others`, are a broadcast."""
    repeats = [not any(each.strides[n] for each in (x, *others)) for n in range(x.ndim)]
    return x[(*(slice(1 if flag else None) for flag in repeats), ...)]


class Graph:
    def __init__(self, inputs: int) -> None:
        self.inputs, self.nodes, self.links = inputs, inputs + 1, 0
        self._arrays: list[np.ndarray] = []  # each has a row of sources and a row of targets
        self._pairs: list[int] = []
        self.guesses = 0  # how often an index was not known, and so could be any

    def new(self, shape: Sequence[int]) -> np.ndarray:
        """An array of nodes with no links yet."""
        first = self.nodes
        self.nodes += math.prod(shape)
        return np.arange(first, self.nodes).reshape(shape)

    def link(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Add each of `targets` to the set in its place in `sources`; the two broadcast."""
        sources, targets = np.broadcast_arrays(sources, targets)
        sources, targets = compact(sources, targets), compact(targets, sources)
        needed = (targets != 0) & (targets != sources)
        self._arrays.append(np.array([sources[needed], targets[needed]]))
        self.links += self._arrays[-1].shape[1]

    def union(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Element by element, with new nodes only where both have something of their own."""
        if not a.ndim and not b.ndim:  # as in each step of a loop over elements
            first, second = int(a), int(b)
            if not first or not second or first == second:
                return a if first else b
            self._pairs += self.nodes, first, self.nodes, second
            self.nodes, self.links = self.nodes + 1, self.links + 2
            return np.array(self.nodes - 1)
        a, b = np.broadcast_arrays(a, b)
        result = np.where(a == 0, b, a)
        if (both := (result != b) & (b != 0)).any():
            result[both] = nodes = self.new([int(both.sum())])
            self.link(nodes, np.array([a[both], b[both]]))
        return result

    def union_over(self, x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        """The union along `axes`, which keep a size of 1."""
        if all(x.shape[axis] == 1 for axis in axes):
            return x
        distinct = compact(x)
        nodes = self.new([1 if n in axes else size for n, size in enumerate(distinct.shape)])
        self.link(nodes, distinct)
        return np.broadcast_to(nodes, [1 if n in axes else size for n, size in enumerate(x.shape)])

    def inputs_of(self, nodes: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The sets of a vector of nodes, as CSR's `indices` and `indptr`; None if over `limit`."""
        from scipy import sparse

        pairs = np.array(self._pairs, np.int64).reshape(-1, 2).T
        ends = tuple(np.concatenate([pairs, *self._arrays], axis=1))
        links = sparse.csr_array((np.ones(self.links, bool), ends), (self.nodes, self.nodes))
        starts, targets = (x.astype(np.int64) for x in (links.indptr, links.indices))
        marks, stack = np.full(self.nodes, -1), np.empty(self.nodes, np.int64)
        found, indptr = np.empty(0, np.int64), np.zeros(len(nodes) + 1, np.int64)
        nodes, done = np.ascontiguousarray(nodes, np.int64), 0
        while done < len(nodes):
            # The search stops before a row that might not fit.
            found = np.append(found, np.empty(max(len(found), 2 * self.inputs, 1), np.int64))
            arrays = starts, targets, nodes, marks, stack, found, indptr
            room = len(found) - self.inputs
            done = _search()(*(x.ctypes.data for x in arrays), self.inputs, done, len(nodes), room)
            if indptr[done] > limit:
                return None
        return found[: indptr[-1]], indptr


@functools.cache
def _search() -> Callable[..., int]:
    """A depth-first search from each of `nodes[first:stop]`. It returns where it stopped."""
    module = llvm.Module()
    f = module.function("search", "i64", [llvm.PTR] * 7 + [llvm.I64] * 4, internal=False)
    starts, targets, nodes, marks, stack, found, indptr, inputs, first, stop, room = f.parameters
    zero, one = (llvm.constant(n, llvm.I64) for n in (0, 1))
    depth, count = f.alloca(llvm.I64), f.alloca(llvm.I64)

    def item(array: llvm.Value, index: llvm.Value) -> llvm.Value:
        return f.load(f.offset(array, "i64", index), llvm.I64)

    def append(array: llvm.Value, length: llvm.Value, value: llvm.Value) -> None:
        f.store(value, f.offset(array, "i64", end := f.load(length, llvm.I64)))
        f.store(f.binary("add", end, one), length)

    def visit(node: llvm.Value, row: llvm.Value) -> None:
        with f.when(f.compare("icmp ne", item(marks, node), row)):
            f.store(row, f.offset(marks, "i64", node))
            append(stack, depth, node)

    with f.count(first, stop) as row:
        f.store(item(indptr, row), count)
        with f.when(f.compare("icmp sgt", f.load(count, llvm.I64), room)):
            f.ret(row)
        f.store(zero, depth)
        visit(item(nodes, row), row)
        f.start(again := f.new_label())
        with f.when(f.compare("icmp ne", f.load(depth, llvm.I64), zero)):
            f.store(top := f.binary("sub", f.load(depth, llvm.I64), one), depth)
            node = item(stack, top)
            with f.when(f.compare("icmp ult", number := f.binary("sub", node, one), inputs)):
                append(found, count, number)
            with f.count(item(starts, node), item(starts, f.binary("add", node, one))) as link:
                visit(item(targets, link), row)
            f.jump(again)
        f.store(f.load(count, llvm.I64), f.offset(indptr, "i64", f.binary("add", row, one)))
    f.ret(stop)
    code = llvm.load(module, ["search"])
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 7, *[ctypes.c_int64] * 4)
    search = prototype(code.address("search"))
    search.code = code  # type: ignore[attr-defined]  # which must stay loaded
    return search
