"""The operations that a routine is found to do, before they become Ferrule's.

Reading tries a loop several ways, and unoptimised code computes much that it never uses. Nodes are
cheap to make and to drop, and only those that a result needs are ever traced.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule import Array
from ferrule import numpy as xp
from ferrule.extend import Size, staging
from ferrule.frontends.cells import Builder

BOOL, INDEX = np.dtype(np.bool_), np.dtype(np.int64)
# The most steps of a loop that is not counted.
ENDLESS = 2**62
_numbers = itertools.count()


class UnreadableError(Exception):
    """Something that has no faithful translation. The reader adds the `site` where it is."""

    site: tuple[Any, ...] = ()


class NeedsValuesError(UnreadableError):
    """Code that cannot be translated as it is, but may be once a loop around it is unrolled."""


class Operation(NamedTuple):
    """`fold` computes it from constants. One that `may_raise` runs only where the source has it."""

    trace: Callable[..., Array]
    fold: Callable[..., Any] | None = None
    may_raise: bool = False


def numpy(name: str) -> Operation:
    return Operation(getattr(xp, name), getattr(np, name))


WHERE, CONVERT = numpy("where"), Operation(xp.astype, lambda x, dtype: np.asarray(x).astype(dtype))
ZEROS = Operation(xp.zeros)


class Node:
    """`op(*args)`. With no `op` its value comes from outside, or from a branch or a loop."""

    # Of an integer: its least and greatest value; for a counter, a formula for the greatest; the
    # symbolic size that it is; the boolean of which it is the number.
    bounds = (-(2**63), 2**63 - 1)
    limit: Any = None
    size: Size | None = None
    truth: Node | None = None
    # Of a boolean: comparisons of integers that hold if it is false, and if it is true.
    implies: tuple[tuple[Any, ...], tuple[Any, ...]] = ((), ())
    # Of a comparison of floats by order: the two of which it asks whether the first is less.
    split: tuple[Any, Any] | None = None
    # The error to raise if a result needs it, for a variable that was never set.
    unset: Callable[[], Exception] | None = None

    def __init__(
        self,
        scope: Scope,
        op: Operation | None,
        args: Sequence[Any],
        dtype: np.dtype[Any],
        shape: tuple[Size, ...] = (),
    ) -> None:
        self.scope, self.op, self.args, self.dtype, self.shape = scope, op, args, dtype, shape
        self.number = next(_numbers)


class Branch(Node):
    """Its `args` are the test. Those of each of its `results` are itself and a value a side."""

    arms: Sequence[Scope]
    results: list[Node]


class Loop(Node):
    """Its `args` are the most steps, and whether to go on after one.

    A carry is a node in the `body`, whose `args` are its first and next value, and one after it.
    """

    body: Scope
    counter: Node
    carries: list[tuple[Node, Node]]


class Scope:
    """The routine, a side of a branch or the body of a loop, with what is known inside it.

    `highest` bounds sums of integers, and `assumed` has comparisons with their answers.
    """

    def __init__(self, parent: Scope | None = None, is_loop: bool = False) -> None:
        self.is_loop = is_loop
        self.chain: tuple[Scope, ...] = (*parent.chain, self) if parent else (self,)
        self.nodes: list[Node] = []
        self.shared: dict[Hashable, Node] = {}
        self.highest: dict[Hashable, int] = parent.highest if parent else {}
        self.assumed: dict[Hashable, bool] = parent.assumed if parent else {}
        # Of a side of a branch: the branch's test.
        self.test: Node | None = None

    def sees(self, node: Node) -> bool:
        depth = len(node.scope.chain)
        return depth <= len(self.chain) and self.chain[depth - 1] is node.scope

    def weight(self, start: int = 0) -> int:
        """About how many operations it holds, from the node at `start` on."""
        return sum(map(_weight, self.nodes[start:]))

    def truncate(self, count: int) -> None:
        dropped = set(self.nodes[count:])
        del self.nodes[count:]
        self.shared = {key: node for key, node in self.shared.items() if node not in dropped}


# Compiling a loop or a branch takes about as long as this many operations.
_REGION_WEIGHT = 40


def _weight(node: Node) -> int:
    if isinstance(node, Loop):
        return 2 * _REGION_WEIGHT + node.body.weight()
    if isinstance(node, Branch):
        return _REGION_WEIGHT + sum(arm.weight() for arm in node.arms)
    return 4 if node.shape else 1


# A node, or a NumPy scalar or array.
Term: TypeAlias = Any


class Graph:
    """Nodes are added to the current `scope`."""

    def __init__(self) -> None:
        self.root = self.scope = Scope()

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    def apply(
        self, op: Operation, dtype: np.dtype[Any], *args: object, shape: tuple[Size, ...] = ()
    ) -> Term:
        """Arguments that are not nodes are constants."""
        nodes = [x for x in args if isinstance(x, Node)]
        if op.fold is not None and not nodes:
            with np.errstate(all="ignore"):
                return np.asarray(op.fold(*args), dtype)[()]
        key = op, *map(_identity, args)
        for scope in reversed(self.scope.chain):
            if key in scope.shared:
                return scope.shared[key]
        # An integer that a loop does not change moves out of it, where it can bound the loop.
        scope = self.scope
        if dtype.kind in "iub" and not op.may_raise:
            while scope.is_loop and all(x.scope is not scope for x in nodes):
                scope = scope.chain[-2]
        node = scope.shared[key] = Node(scope, op, args, dtype, shape)
        scope.nodes.append(node)
        return node

    def convert(self, x: Term, dtype: np.dtype[Any]) -> Term:
        return x if x.dtype == dtype else self.apply(CONVERT, dtype, x, dtype, shape=x.shape)


def _identity(x: object) -> Hashable:
    if isinstance(x, Node):
        return x
    if isinstance(x, np.ndarray):
        return id(x)  # the node keeps it alive
    return type(x), x.tobytes() if isinstance(x, np.generic) else x


class Routine:
    """A function from arrays for the nodes `inputs` to those for the `outputs`."""

    def __init__(self, graph: Graph, inputs: Sequence[Node], outputs: Sequence[Term]) -> None:
        self._root, self.inputs, self._outputs = graph.root, inputs, outputs
        self.needed: set[Node] = set()
        pending = list(outputs)
        while pending:
            if isinstance(node := pending.pop(), Node) and node not in self.needed:
                if node.unset is not None:
                    raise node.unset()
                self.needed.add(node)
                pending += node.args
        self.may_raise = any(node.op and node.op.may_raise for node in self.needed)

    def __call__(self, *arrays: Array, known: Mapping[Node, object] = {}) -> list[Array]:
        """Nodes that are `known` have those values, in place of their own."""
        values: dict[Node, Any] = dict(zip(self.inputs, arrays, strict=True))
        builder = Builder()

        def value(x: object) -> Any:
            return values[x] if isinstance(x, Node) else x

        def run(scope: Scope) -> None:
            for node in filter(self.needed.__contains__, scope.nodes):
                if isinstance(node, Branch):
                    branch(node)
                elif isinstance(node, Loop):
                    loop(node)
                elif node in known:
                    values[node] = known[node]
                elif node.op is not None:
                    values[node] = node.op.trace(*map(value, node.args))

        def branch(node: Branch) -> None:
            cells = {x: builder.cell() for x in node.results if x in self.needed}

            def side(number: int) -> None:
                run(node.arms[number])
                for result, cell in cells.items():
                    cell.value = value(result.args[1 + number])

            builder.branch(value(node.args[0]), lambda: side(0), lambda: side(1))
            values.update((result, cell.value) for result, cell in cells.items())

        def loop(node: Loop) -> None:
            carries = [
                (inner, outer, builder.cell(value(inner.args[0])))
                for inner, outer in node.carries
                if inner in self.needed
            ]
            steps, goes_on = node.args

            def body(counter: Array) -> None:
                values[node.counter] = staging.with_weak(counter, False)
                values.update((inner, cell.value) for inner, _, cell in carries)
                run(node.body)
                for inner, _, cell in carries:
                    cell.value = value(inner.args[1])

            until = None if goes_on is None else lambda: xp.logical_not(value(goes_on))
            builder.for_loop(0, value(steps), body, until=until)
            values.update((outer, cell.value) for _, outer, cell in carries)

        run(self._root)
        return [xp.asarray(value(x)) for x in self._outputs]
