"""Statements. Nests do all the arithmetic; the others say when, and touch only whole buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, TypeAlias, TypeGuard, TypeVar

from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.expressions import Expr, Indices
from ferrule.core.caching import cached_property
from ferrule.core.dims import Size
from ferrule.core.primitive import Params, Primitive
from ferrule.core.source import Source
from ferrule.primitives.native import LibraryFunction, NativeFunction

Block: TypeAlias = "tuple[Statement, ...]"
Renaming: TypeAlias = Mapping[Buffer, Buffer]
S = TypeVar("S", bound="Statement")


class Statement:
    """Statements are immutable: a pass builds new ones."""

    @property
    def blocks(self) -> tuple[Block, ...]:
        return ()

    def with_blocks(self, blocks: Sequence[Block]) -> Self:
        return self

    @property
    def own_reads(self) -> Sequence[Buffer]:
        """What it reads, apart from what its blocks do."""
        return ()

    @property
    def own_writes(self) -> Sequence[Buffer]:
        return ()

    def with_buffers(self, renaming: Renaming) -> Self:
        """With its own buffers renamed."""
        return self

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(self.own_reads).union(*(s.reads for b in self.blocks for s in b))

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(self.own_writes).union(*(s.writes for b in self.blocks for s in b))

    @cached_property
    def touches(self) -> frozenset[Buffer]:
        return self.reads | self.writes

    @cached_property
    def observable(self) -> bool:
        """Whether it may raise, run for ever or have an effect, and so must keep its place."""
        if isinstance(self, (Check, HostCall, NativeCall, While)):
            return True
        return any(statement.observable for block in self.blocks for statement in block)


class Footprint:
    """What some statements read and write, to tell which others must keep their order with them."""

    def __init__(self, *statements: Statement) -> None:
        self.reads: set[Buffer] = set()
        self.writes: set[Buffer] = set()
        self.observable = False
        self.phases: set[str | None] = set()
        for statement in statements:
            self.add(statement)

    def claimed(self, statement: Statement) -> frozenset[Buffer]:
        return statement.writes

    def add(self, statement: Statement) -> None:
        self.reads |= statement.reads
        self.writes |= self.claimed(statement)
        self.observable |= statement.observable
        self.phases.add(_phase(statement))

    def holds_back(self, statement: Statement) -> bool:
        """Whether `statement` cannot go before them. No work leaves a start and its wait."""
        return (
            "start" in self.phases
            or _phase(statement) == "wait"
            or not self.writes.isdisjoint(statement.touches)
            or not self.reads.isdisjoint(self.claimed(statement))
            or (self.observable and statement.observable)
        )


def _phase(statement: Statement) -> str | None:
    return statement.function.phase if isinstance(statement, NativeCall) else None


class Store(NamedTuple):
    """`buffer[indices] = value`, or `combine`d into it ("add", "mul", "min" or "max").

    A store that `initialises` takes the buffer to start at the identity: zero, for a sum.
    """

    buffer: Buffer
    indices: Indices
    value: Expr
    guard: Expr
    combine: str | None = None
    initialises: bool = False

    @property
    def counters(self) -> frozenset[Expr]:
        """Those that choose the element."""
        return frozenset().union(*(index.counters for index in self.indices))

    def mapped(self, results: Mapping[Expr, Expr]) -> Store:
        indices = tuple(results[index] for index in self.indices)
        return self._replace(indices=indices, value=results[self.value], guard=results[self.guard])


@dataclass(frozen=True, eq=False)
class Computation(Statement):
    """Stores for each value of some counters: a nest, or a contraction."""

    counters: tuple[Expr, ...]
    stores: tuple[Store, ...]
    sources: tuple[Source, ...] = ()
    # The counter that runs over the current tile only.
    tiled: Expr | None = None

    @cached_property
    def nodes(self) -> list[Expr]:
        return ex.walk(e for s in self.stores for e in (s.value, s.guard, *s.indices))

    @cached_property
    def loads(self) -> list[Expr]:
        return [expr for expr in self.nodes if expr.op == "load"]

    @cached_property
    def accesses(self) -> list[tuple[Buffer, Indices]]:
        """Its loads, then its stores."""
        stores = [(store.buffer, store.indices) for store in self.stores]
        return [(load.payload, load.args[1:]) for load in self.loads] + stores

    @property
    def own_reads(self) -> Sequence[Buffer]:
        return [load.payload for load in self.loads]

    @property
    def own_writes(self) -> Sequence[Buffer]:
        return [store.buffer for store in self.stores]

    def with_buffers(self, renaming: Renaming) -> Self:
        def visit(expr: Expr) -> Expr:
            if expr.op == "load" and expr.payload in renaming:
                return ex.guarded_load(renaming[expr.payload], expr.args[0], expr.args[1:])
            return expr

        stores = self.stores
        if not renaming.keys().isdisjoint(self.reads):
            results = ex.rewrite(self.nodes, {}, visit)
            stores = tuple(store.mapped(results) for store in stores)
        stores = tuple(s._replace(buffer=renaming.get(s.buffer, s.buffer)) for s in stores)
        return replace(self, stores=stores)


@dataclass(frozen=True, eq=False)
class Nest(Computation):
    """Loops, outermost first, around stores. In an iteration, all loads come before any store."""

    # Stores go where the data says, and may collide, so iterations keep their order.
    scatters: bool = False
    # (target, source), if it does nothing but copy one whole buffer to another.
    copies: tuple[Buffer, Buffer] | None = None
    # In a chain of stencils or a trimmed nest, a chunk's first tile starts this much later, and
    # all else moves by the second number. Both ends stay within the counter's range.
    halo: tuple[int, int] | None = None
    # The counter that advances `lanes` at a time.
    vector: Expr | None = None
    lanes: int = 1

    def with_buffers(self, renaming: Renaming) -> Self:
        nest = super().with_buffers(renaming)
        return replace(nest, copies=_all(renaming, self.copies)) if self.copies else nest


def _all(renaming: Renaming, buffers: Sequence[Buffer]) -> Any:
    return tuple(renaming.get(buffer, buffer) for buffer in buffers)


@dataclass(frozen=True, eq=False)
class Loop(Statement):
    """Runs `body` for each value of `counter`, in order; if `tiled`, for the current tile's."""

    counter: Expr
    body: Block
    tiled: bool = False

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)

    def with_blocks(self, blocks: Sequence[Block]) -> Self:
        return replace(self, body=blocks[0])


@dataclass(frozen=True, eq=False)
class While(Statement):
    """Runs `test`, which sets `flag`; and while that holds, `body` and `test` again."""

    test: Block
    flag: Buffer
    body: Block

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.test, self.body

    def with_blocks(self, blocks: Sequence[Block]) -> Self:
        return replace(self, test=blocks[0], body=blocks[1])

    @property
    def own_reads(self) -> Sequence[Buffer]:
        return (self.flag,)

    def with_buffers(self, renaming: Renaming) -> Self:
        return replace(self, flag=renaming.get(self.flag, self.flag))


@dataclass(frozen=True, eq=False)
class Branch(Statement):
    """Runs the case that `selector` numbers.

    With a `counter` it runs the first of two if `selector` lies in that counter's range, and the
    counter then stands for it. So data can enter the proofs that loops' indices do.
    """

    selector: Buffer
    cases: tuple[Block, ...]
    counter: Expr | None = None

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.cases

    def with_blocks(self, blocks: Sequence[Block]) -> Self:
        return replace(self, cases=tuple(blocks))

    @property
    def own_reads(self) -> Sequence[Buffer]:
        return (self.selector,)

    def with_buffers(self, renaming: Renaming) -> Self:
        return replace(self, selector=renaming.get(self.selector, self.selector))


@dataclass(frozen=True, eq=False)
class Check(Statement):
    """Raises IndexError unless `extremes`, the least and greatest index, lie in -size..size-1.

    The check of a single index also gives its `position`, counted from the start. Whatever reads
    that comes after the check, and so needs no guard.
    """

    extremes: tuple[Buffer, Buffer]
    size: Size
    axis: int
    source: Source
    position: Buffer | None = None

    @property
    def own_reads(self) -> Sequence[Buffer]:
        return self.extremes

    @property
    def own_writes(self) -> Sequence[Buffer]:
        return (self.position,) if self.position else ()

    def with_buffers(self, renaming: Renaming) -> Self:
        position = self.position and renaming.get(self.position, self.position)
        return replace(self, extremes=_all(renaming, self.extremes), position=position)


@dataclass(frozen=True, eq=False)
class HostCall(Statement):
    """Calls back into Python, to run a primitive's `impl`."""

    primitive: Primitive
    params: Params
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    source: Source

    @property
    def own_reads(self) -> Sequence[Buffer]:
        return self.operands

    @property
    def own_writes(self) -> Sequence[Buffer]:
        return self.results

    def with_buffers(self, renaming: Renaming) -> Self:
        return replace(
            self, operands=_all(renaming, self.operands), results=_all(renaming, self.results)
        )


class Place(NamedTuple):
    """Where a contiguous block starts in a buffer."""

    buffer: Buffer
    offset: Expr


@dataclass(frozen=True, eq=False)
class NativeCall(Statement):
    """Calls machine code for each value of `counters`. It is the statement of `native_call_p`."""

    function: NativeFunction
    counters: tuple[Expr, ...]
    operands: tuple[Place, ...]
    results: tuple[Place, ...]
    scratch: tuple[Place, ...]
    values: tuple[Any, ...]
    parallel: bool
    source: Source
    # The counter that runs over the current tile only.
    tiled: Expr | None = None

    @property
    def own_reads(self) -> Sequence[Buffer]:
        return [place.buffer for place in self.operands]

    @property
    def own_writes(self) -> Sequence[Buffer]:
        return [place.buffer for place in self.results + self.scratch]

    def with_buffers(self, renaming: Renaming) -> Self:
        operands, results = (
            tuple(Place(renaming.get(buffer, buffer), offset) for buffer, offset in places)
            for places in (self.operands, self.results)
        )
        return replace(self, operands=operands, results=results)


@dataclass(frozen=True, eq=False)
class Swap(Statement):
    """Exchanges the memory of two buffers: a copy, where the source is not needed again."""

    buffers: tuple[Buffer, Buffer]

    @property
    def own_reads(self) -> Sequence[Buffer]:
        return self.buffers

    @property
    def own_writes(self) -> Sequence[Buffer]:
        return self.buffers


@dataclass(frozen=True, eq=False)
class Tiles(Statement):
    """Cuts range(extent) into tiles of `size`, and deals runs of tiles into chunks.

    Chunks may run on different threads. Each runs `before`, then `body` for each of its tiles,
    then `after`. Every thread has its own copy of the `private` buffers.
    """

    extent: Size
    size: int
    chunk: Expr
    before: Block
    body: Block
    after: Block
    private: frozenset[Buffer]
    # Those of them that a tile leaves for the next.
    carried: frozenset[Buffer] = frozenset()

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.before, self.body, self.after

    def with_blocks(self, blocks: Sequence[Block]) -> Self:
        return replace(self, before=blocks[0], body=blocks[1], after=blocks[2])


@dataclass(frozen=True, eq=False)
class Routine:
    """A whole program as loop IR."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    body: Block


def statements_in(block: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement at any depth, in the order of the text."""
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from statements_in(inner)


def nests_in(block: Sequence[Statement]) -> Iterator[Nest]:
    return (statement for statement in statements_in(block) if isinstance(statement, Nest))


def computations_in(block: Sequence[Statement]) -> Iterator[Computation]:
    return (statement for statement in statements_in(block) if isinstance(statement, Computation))


def is_library_call(statement: Statement) -> TypeGuard[NativeCall]:
    """Whether it is a call whose work is known, and whose items tiles may divide as they like."""
    return isinstance(statement, NativeCall) and isinstance(statement.function, LibraryFunction)


def map_blocks(statement: Statement, change: Callable[[Block], Block]) -> Statement:
    blocks = statement.blocks
    return statement.with_blocks([change(block) for block in blocks]) if blocks else statement


def map_statements(
    block: Block, kind: type[S], change: Callable[[S], Sequence[Statement]]
) -> Block:
    """`block` with each statement of this kind replaced by any number of statements."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, kind):
            result += change(statement)
        else:
            result.append(map_blocks(statement, lambda inner: map_statements(inner, kind, change)))
    return tuple(result)


def map_nests(block: Block, change: Callable[[Nest], Sequence[Statement]]) -> Block:
    return map_statements(block, Nest, change)


def renamed(block: Block, renaming: Renaming) -> Block:
    return tuple(
        statement
        if renaming.keys().isdisjoint(statement.touches)
        else map_blocks(statement.with_buffers(renaming), lambda inner: renamed(inner, renaming))
        for statement in block
    )
