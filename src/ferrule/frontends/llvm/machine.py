"""The state of a routine that is being read, and its branches.

Running a piece of code gives an `Outcome`: the places that control may go to next, each with its
test. That is how `break`, `return`, `goto` and `&&` become nested two-way branches, with no code
repeated. The registers and the memory are then those of whichever way was taken.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule.errors import located
from ferrule.frontends.llvm import integers as ints
from ferrule.frontends.llvm import ties
from ferrule.frontends.llvm.flow import RETURN, RETURNED, Target
from ferrule.frontends.llvm.graph import (
    BOOL,
    INDEX,
    WHERE,
    Branch,
    Graph,
    NeedsValuesError,
    Node,
    Scope,
    Term,
    UnreadableError,
    numpy,
)
from ferrule.frontends.llvm.integers import Integer, Sum, Truth
from ferrule.frontends.llvm.memory import CHECK, Memory, Place
from ferrule.frontends.llvm.syntax import POINTER
from ferrule.frontends.llvm.values import (
    EMPTY,
    Block,
    Contents,
    Dtype,
    Pointer,
    Poison,
    Value,
    assembled,
    leaf_at,
    leaves,
    same,
)

# The name of a register, or a place in memory.
Key: TypeAlias = str | Place
# Up to this many operations, both sides of a branch run and a result is chosen. That vectorises.
_MOST_SPECULATED = 200
# An array whose size depends on values gets the largest that it can have, up to this.
_MOST_BYTES = 2**27


class Way(NamedTuple):
    """When control goes to a target, and `facts`: simpler values that some keys then have."""

    test: Truth = True
    facts: Mapping[Key, Value] = {}


Outcome: TypeAlias = dict[Target, Way]


class State(NamedTuple):
    registers: dict[str, Value]
    contents: dict[Block, Contents]

    def copy(self) -> State:
        return State(dict(self.registers), dict(self.contents))


class Side:
    """The end of one path."""

    def __init__(self, scope: Scope, state: State, outcome: Outcome) -> None:
        self.scope, self.state, self.outcome = scope, state, outcome


class Machine:
    """`site()` is the instruction that is being read, after the calls that led to it.

    `describe(site)` gives its file and line. `notes` are kept across the drafts of loops.
    """

    def __init__(self, site: Callable[[], Any], describe: Callable[[Any], str]) -> None:
        self.g, self.site, self._describe = Graph(), site, describe
        self.notes: dict[object, Any] = {}
        self.memory = Memory(self.g, self._index_error, self.unset, self.must_run)
        self.registers: dict[str, Value] = {}
        # Whether the checks so far have passed. The results depend on it, which keeps them alive.
        self.passed = Place(Block("the checks", 1, 1, initial=EMPTY), BOOL, 0)
        self.memory.put(self.passed, True)
        self.ties = Place(Block("the ties", 8, 8, initial=EMPTY), ties.SUM, 0)
        self.memory.put(self.ties, ties.SUM.type(0))

    @property
    def state(self) -> State:
        return State(self.registers, self.memory.contents)

    @state.setter
    def state(self, state: State) -> None:
        self.registers, self.memory.contents = state

    @contextlib.contextmanager
    def at(self, side: Side) -> Iterator[None]:
        outer, self.state = self.state, side.state
        try:
            with self.g.inside(side.scope):
                yield
                side.state = self.state
        finally:
            self.state = outer

    def get(self, key: Key) -> Value:
        """None if it does not matter on this path."""
        if isinstance(key, str):
            return self.registers.get(key)
        return self.memory.get(key) if self.has(key.block) else None

    def put(self, key: Key, value: Value) -> None:
        if isinstance(key, str):
            self.registers[key] = value
        else:
            self.memory.put(key, value)

    def has(self, block: Block) -> bool:
        return block in self.memory.contents or block.initial is not None

    # Blocks and checks

    def allocate(self, name: str, size: Integer, may_be_unset: bool = True) -> Block:
        if (capacity := ints.as_size(size)) is None:
            size = capacity = ints.highest(self.g, size)
            if size > _MOST_BYTES and not self.memory.is_draft:
                raise NeedsValuesError(
                    "the size of an array depends on values, with no bound. Give it one, or pass "
                    "the array as scratch"
                )
        if isinstance(size, int):
            size = capacity = max(size, 0)
        block = Block(name, size, capacity, self.g.scope, may_be_unset=may_be_unset)
        self.memory.contents[block] = EMPTY
        return block

    def require(self, holds: Truth, error: Callable[[int], Exception], detail: Integer = 1) -> None:
        """Unless it `holds`, the program raises `error(detail)`. That number must be positive."""
        if holds is not True:
            g, zero = self.g, np.int64(0)
            code = g.apply(WHERE, INDEX, ints.truth_term(holds), zero, ints.term(g, detail))
            self.must_run(g.apply(CHECK, INDEX, code, 1, error))

    def must_run(self, check: Node) -> None:
        is_valid = self.g.apply(numpy("greater_equal"), BOOL, check, np.int64(0))
        self.put(self.passed, ints.conjunction(self.g, self.get(self.passed), is_valid))

    def tie(self, a: Term, b: Term, test: Truth) -> None:
        """Note a `test` that tells `a == b` from both `a < b` and `a > b`."""
        if isinstance(a, Node) and a.op == numpy("absolute") and not isinstance(b, Node) and b == 0:
            a = a.args[0]
        if ties.is_isolated(a, b):
            tie = self.g.apply(ties.TIE, ties.SUM, a, b, test)
            self.put(self.ties, self.g.apply(numpy("add"), ties.SUM, self.get(self.ties), tie))

    def failure(self, kind: type[Exception], message: str) -> Callable[..., Exception]:
        site, describe = self.site(), self._describe
        return lambda *_: kind(located(f"{describe(site)}: {message}."))

    def _index_error(self, block: Block, dtype: Dtype) -> Callable[[int], Exception]:
        site, describe = self.site(), self._describe
        name, count = block.name, block.capacity // dtype.itemsize
        return lambda index: IndexError(
            located(
                f"{describe(site)}: element {index}, counting from 0, is outside {name}, which "
                f"holds {count} of {dtype}. Check the index, and the signature's sizes."
            )
        )

    def unset(self, block: Block | None, dtype: Dtype) -> Value:
        message = (
            "a variable is used before it is set. Set it first: state that is kept between calls "
            "must be an operand"
        )
        if dtype == POINTER:
            return None
        node = Node(self.g.root, None, (), INDEX if dtype.kind == "i" else dtype)
        node.unset = self.failure(NotImplementedError, message)
        return Sum(((node, 1),)) if dtype.kind == "i" else node

    # Branches

    def branch(
        self, test: Truth, then: Callable[[], Outcome], otherwise: Callable[[], Outcome]
    ) -> Outcome:
        if isinstance(test, bool):
            return then() if test else otherwise()
        sides = []
        for answer, function in ((True, then), (False, otherwise)):
            sides.append(side := Side(Scope(self.g.scope), self.state.copy(), {}))
            side.scope.test = test
            with self.at(side):
                ints.assume(self.g, test, answer)
                side.outcome = function()
        return _Join(self, test, sides).outcome()

    def choose(
        self, test: Truth, then: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        """`then() if test else otherwise()`, in the middle of a basic block."""
        if isinstance(test, bool):
            return then() if test else otherwise()

        def giving(function: Callable[[], Value]) -> Outcome:
            value = function()
            self.registers = {RETURNED: value}
            return {RETURN: Way()}

        registers, self.registers = self.registers, {}
        self.branch(test, lambda: giving(then), lambda: giving(otherwise))
        value, self.registers = self.registers.get(RETURNED), registers
        return value

    def enter(self, outcome: Outcome, target: Target, run: Callable[[], Outcome]) -> Outcome:
        """Go on from `outcome` by calling `run` if control is at `target`."""

        def taken() -> Outcome:
            self.arrive(outcome[target])
            return run()

        others = {other: way for other, way in outcome.items() if other is not target}
        return self.branch(
            outcome[target].test if others else True, taken, lambda: self.only(others)
        )

    def only(self, outcome: Outcome) -> Outcome:
        """`outcome`, now that its ways are known to be all that there are."""
        if len(outcome) != 1:
            return outcome
        ((target, way),) = outcome.items()
        self.arrive(way)
        return {target: Way()}

    def arrive(self, way: Way) -> None:
        for key, value in way.facts.items():
            if isinstance(key, str):
                self.registers[key] = value
            elif self.has(key.block):
                slot = self.memory.of(key.block).slots.get(key.offset)  # type: ignore[arg-type]
                if slot is not None and slot.dtype == key.dtype:
                    self.memory.put(key, value)

    def differences(self, sides: Sequence[Side], has_new_blocks: bool = True) -> list[Key]:
        """What two paths may differ in, once their slots can be used in the current scope."""
        a, b = (side.state for side in sides)
        live = set().union(*(target.live for side in sides for target in side.outcome))
        keys: list[Key] = [
            x for x in sorted(live) if not same(a.registers.get(x), b.registers.get(x))
        ]
        for block in {**a.contents, **b.contents}:
            first, second = (state.contents.get(block, block.initial) for state in (a, b))
            if first is second or ((first is None or second is None) and not has_new_blocks):
                continue
            while dtypes := self._to_flush(block, first or EMPTY, second or EMPTY):
                for side in sides:
                    with self.at(side):
                        for dtype in dtypes if self.has(block) else ():
                            self.memory.flush(block, dtype)
                first, second = (x.state.contents.get(block, block.initial) for x in sides)
            keys += _changed(block, first or EMPTY, second or EMPTY)
        return keys

    def _to_flush(self, block: Block, a: Contents, b: Contents) -> list[Dtype]:
        memory, slots = self.memory, [*a.slots.items(), *b.slots.items()]
        dtypes = {x.dtype for x in _changed(block, a._replace(slots={}), b._replace(slots={}))}
        for at, (dtype, _) in slots:
            if isinstance(at, Sum) or isinstance(block.size, Sum):
                is_kept = ints.is_visible(at, self.g.scope) and memory.is_inside(
                    block, at, dtype.itemsize
                )
                is_kept = is_kept and not any(
                    memory.may_overlap(at, dtype.itemsize, other, slot.dtype.itemsize)
                    for other, slot in slots
                    if other != at or slot.dtype != dtype
                )
                dtypes |= set() if is_kept else {dtype}
        return sorted(dtypes & {slot.dtype for _, slot in slots}, key=str)


def _changed(block: Block, a: Contents, b: Contents) -> list[Place]:
    places = [
        Place(block, dtype, None)
        for dtype in {**a.arrays, **b.arrays}
        if not same(a.arrays.get(dtype), b.arrays.get(dtype))
    ]
    for at, slot in {**a.slots, **b.slots}.items():
        x, y = a.slots.get(at), b.slots.get(at)
        if x is not y and not (x and y and x.dtype == y.dtype and same(x.value, y.value)):
            places.append(Place(block, slot.dtype, at))
    return places


def is_integer(leaf: Value) -> bool:
    return type(leaf) is int or isinstance(leaf, Sum)


def as_term(g: Graph, leaf: Value) -> Term:
    return ints.term(g, leaf) if is_integer(leaf) else ints.truth_term(leaf)


def is_fact(value: Value, scope: Scope) -> bool:
    """Whether it is a scalar that can be used in `scope`."""
    if isinstance(value, Pointer):
        return ints.is_visible(value.offset, scope)
    is_scalar = isinstance(value, (int, Sum)) or (
        isinstance(value, (Node, np.generic)) and not value.shape
    )
    return is_scalar and ints.is_visible(value, scope)


class _Join:
    """Where the two `sides` of a branch meet."""

    def __init__(self, machine: Machine, test: Node, sides: Sequence[Side]) -> None:
        self.m, self.g, self.test, self.sides = machine, machine.g, test, sides
        self.branch = Branch(self.g.scope, None, [test], BOOL)
        self.branch.arms, self.branch.results = [side.scope for side in sides], []
        self._results: dict[object, Node] = {}

    def outcome(self) -> Outcome:
        m, (first, second) = self.m, self.sides
        values: dict[Key, list[Value]] = {key: [] for key in m.differences(self.sides)}
        for side in self.sides:
            with m.at(side):
                for key, pair in values.items():
                    pair.append(m.get(key))
        outcome = {
            target: self._way(target, values) for target in {**first.outcome, **second.outcome}
        }
        merged = {key: self._merged(*pair) for key, pair in values.items()}
        self._finish()
        m.state = State(first.state.registers, second.state.contents | first.state.contents)
        for key, value in merged.items():
            m.put(key, value)
        return m.only(outcome)

    def _way(self, target: Target, values: Mapping[Key, Sequence[Value]]) -> Way:
        ways = [side.outcome.get(target) for side in self.sides]
        if all(side.outcome.keys() == {target} for side in self.sides):
            return Way()
        facts = {}
        for key in {**values, **{k: None for way in ways if way for k in way.facts}}:
            given = values.get(key, (None, None))
            found = [way.facts.get(key, x) for way, x in zip(ways, given, strict=True) if way]
            if is_fact(found[0], self.g.scope) and same(found[0], found[-1]):
                facts[key] = found[0]
        return Way(self._leaf(*(way.test if way else False for way in ways)), facts)

    def _merged(self, a: Value, b: Value) -> Value:
        try:
            x, y = leaves(a), leaves(b)
            return assembled(
                {path: self._leaf(leaf_at(x, path), leaf_at(y, path)) for path in x | y}
            )
        except UnreadableError as error:
            return Poison.of(error)

    def _leaf(self, a: Value, b: Value) -> Value:
        g, given = self.g, [x for x in (a, b) if x is not None]
        if same(given[0], given[-1]) and ints.is_visible(given[0], g.scope):
            return given[0]
        if a is True and b is False:
            return self.test
        if a is False and b is True:
            return ints.negation(g, self.test)
        if is_integer(given[0]) != is_integer(given[-1]):
            raise UnreadableError("a variable holds both a pointer and a number. Use one for each")
        if not is_integer(given[0]):
            node = self._result(*(None if x is None else ints.truth_term(x) for x in (a, b)))
            if node.dtype == BOOL:
                node.implies = self._implied(a, b, False), self._implied(a, b, True)
            return node
        # The values keep what they have in common, by which an offset is known to be aligned.
        start = ints.constant_of(given[0])
        stride = math.gcd(*map(ints.stride_of, given), ints.constant_of(given[-1]) - start) or 1
        start %= stride
        terms: list[Term] = []
        ends: list[int] = []
        for side, x in zip(self.sides, (a, b), strict=True):
            with g.inside(side.scope):
                part = None if x is None else ints.exact_quotient(x - start, stride)
                terms.append(None if part is None else ints.term(g, part))
                ends += [] if part is None else ints.bounds(g, part)
        node = self._result(*terms)
        node.truth = self._leaf(a == 1, b == 1) if {a, b} == {0, 1} else None
        return ints.unknown(g, node, min(ends), max(ends)) * stride + start

    def _implied(self, a: Value, b: Value, answer: bool) -> tuple[ints.Known, ...]:
        """What holds if the result has this answer, which only one side can give."""
        for own, other, was_true in ((a, b, True), (b, a, False)):
            if other is (not answer):
                known = self.test.implies[was_true] + (
                    own.implies[answer] if isinstance(own, Node) else ()
                )
                return tuple(x for x in known if ints.is_visible(x.difference, self.g.scope))
        return ()

    def _result(self, a: Term, b: Term) -> Node:
        like = b if a is None else a
        if not like.shape:
            a, b = (like.dtype.type(0) if x is None else x for x in (a, b))
        key = tuple(
            x.tobytes() + x.dtype.char.encode() if isinstance(x, np.generic) else id(x)
            for x in (a, b)
        )
        if key not in self._results:
            self._results[key] = Node(
                self.g.scope, None, [self.branch, a, b], like.dtype, like.shape
            )
        return self._results[key]

    def _finish(self) -> None:
        scope, results = self.g.scope, list(self._results.values())
        inside = [node for side in self.sides for node in side.scope.nodes]
        is_plain = all(node.op and not node.op.may_raise for node in inside)
        if (
            is_plain
            and len(inside) <= _MOST_SPECULATED
            and not any(x.shape for x in inside + results)
        ):
            for node in inside:
                node.scope = scope
            for node in results:
                node.op, node.args = WHERE, [self.test, *node.args[1:]]
            scope.nodes += inside + results
        else:
            self.branch.results = results
            scope.nodes.append(self.branch)
