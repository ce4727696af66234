"""Loops: unrolled while they are short, and otherwise found to be counted where they can be.

A loop is run in drafts until what it changes has settled. An integer that moves by a constant is
guessed to be `start + step * counter`, and the next run confirms that or makes it a carry. A
comparison of such integers that must hold for the loop to go on gives the number of steps. Nothing
is taken on trust from a draft: the last run is checked like any other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ferrule.frontends.llvm import integers as ints
from ferrule.frontends.llvm.flow import RETURN, Target
from ferrule.frontends.llvm.graph import (
    BOOL,
    ENDLESS,
    INDEX,
    Graph,
    Loop,
    NeedsValuesError,
    Node,
    Scope,
    Term,
    UnreadableError,
)
from ferrule.frontends.llvm.integers import Comparison, Integer, Sum
from ferrule.frontends.llvm.machine import (
    Key,
    Machine,
    Outcome,
    Side,
    Way,
    as_term,
    is_fact,
    is_integer,
)
from ferrule.frontends.llvm.memory import Place
from ferrule.frontends.llvm.values import (
    Block,
    Dtype,
    Path,
    Poison,
    Value,
    assembled,
    leaf_at,
    leaves,
    same,
)


class _Budget(NamedTuple):
    """Limits on unrolling: on all steps, on those that add nodes, and on those that may exit."""

    steps: int
    working_steps: int
    uncertain_steps: int
    weight: int


_SHORT = _Budget(256, 24, 5, 500)
# For a loop that has no other translation, as one over an array of pointers.
_LONG = _Budget(5000, 5000, 200, 20_000)
_DRAFT_STEPS = 2**30
_MOST_RUNS = 100


def run_loop(m: Machine, name: Hashable, header: Target, step: Callable[[], Outcome]) -> Outcome:
    """Repeat `step` for as long as its outcome is `header`."""
    # An outer loop's drafts meet this one again, and need not find again that it is long.
    site = m.site(), name
    budget = m.notes.get(site, _SHORT)
    if budget and (outcome := _unrolled(m, header, step, budget)) is not None:
        return outcome
    m.notes[site], restore = None, _checkpoint(m)
    try:
        return _Staged(m, header, step).run()
    except NeedsValuesError:
        restore()
        if budget is _LONG or (outcome := _unrolled(m, header, step, _LONG)) is None:
            raise
    m.notes[site] = _LONG
    return outcome


def repeat(m: Machine, count: Integer, body: Callable[[Integer], object]) -> None:
    """`body(i)` for `i` in `range(count)`, in the middle of a basic block."""
    header = Target(live={"i"})

    def step() -> Outcome:
        i = m.registers["i"]

        def work() -> Outcome:
            body(i)
            m.registers = {"i": i + 1}
            return {header: Way()}

        test = ints.compare(m.g, Comparison("lt", False, 64, i, count))
        return m.branch(test, work, lambda: {RETURN: Way()})

    registers, m.registers = m.registers, {"i": 0}
    run_loop(m, count if isinstance(count, int) else None, header, step)
    m.registers = registers


def _checkpoint(m: Machine) -> Callable[[], None]:
    state, count, flushed = m.state.copy(), len(m.g.scope.nodes), set(m.memory.flushed)

    def restore() -> None:
        m.state, m.memory.flushed = state, flushed
        m.g.scope.truncate(count)

    return restore


def _unrolled(
    m: Machine, header: Target, step: Callable[[], Outcome], budget: _Budget
) -> Outcome | None:
    """None, and nothing has changed, if the loop does not end within the budget."""
    scope, restore = m.g.scope, _checkpoint(m)
    outcome: Outcome = {header: Way()}
    weight = working = uncertain = 0
    for _ in range(budget.steps):
        count = len(scope.nodes)
        outcome = m.enter(outcome, header, step)
        if header not in outcome:
            return outcome
        weight += scope.weight(count)
        working += len(scope.nodes) > count
        uncertain += len(outcome) > 1
        if (
            weight > budget.weight
            or working > budget.working_steps
            or uncertain > budget.uncertain_steps
        ):
            break
    restore()
    return None


class _Bound(NamedTuple):
    """`comparison` holds for these `steps`, which are `excess` unless that is negative."""

    comparison: Comparison
    excess: Integer
    steps: Integer


@dataclass
class _Leaf:
    """A number or an array that the loop changes.

    On the way back to the header it moves by `step`, unless that is None. An integer differs from
    its first value by a multiple of `stride`. `like` has its type.
    """

    step: int | None
    stride: int
    like: Term
    was_guessed_again: bool = False

    def joined(self, step: int | None, stride: int) -> _Leaf:
        """A carry that moves by a constant is tried once more as an induction variable."""
        is_new = self.step is None and step is not None and not self.was_guessed_again
        step = step if is_new or step == self.step else None
        return _Leaf(
            step, math.gcd(stride, self.stride), self.like, self.was_guessed_again or is_new
        )


class _Staged:
    """One loop, which becomes a loop of the program."""

    def __init__(self, m: Machine, header: Target, step: Callable[[], Outcome]) -> None:
        self.m, self.g, self.header, self.step = m, m.g, header, step
        self.entry = Side(m.g.scope, m.state, {header: Way()})
        self.counter = Node(m.g.scope, None, (), INDEX)
        self.changed: dict[Key, dict[Path, _Leaf] | Poison] = {}
        self.flushed: set[tuple[Block, Dtype]] = set()
        self.bound: _Bound | None = None

    def run(self, may_count: bool = True, may_peel: bool = True) -> Outcome:
        m, memory = self.m, self.m.memory
        was_draft, outer_flushed, before = memory.is_draft, memory.flushed, m.state.copy()
        try:
            for number in range(_MOST_RUNS):
                memory.is_draft, memory.flushed = was_draft or number < 2, set()
                if number == 2 and may_count:
                    self.bound = self._find_bound()
                is_settled = self._run_once(_DRAFT_STEPS if number < 2 else ENDLESS)
                outer_flushed |= memory.flushed
                if (is_settled and number >= 2) or (
                    number == 0 and self._is_first_step_special(may_peel)
                ):
                    break
            else:
                raise UnreadableError("what this loop changes does not settle. Simplify it")
        finally:
            memory.is_draft, memory.flushed = was_draft, outer_flushed
        if number == 0:
            m.state = before
            return self._go_on(self.step(), may_count)
        outcome = self._finish()
        if self.header not in outcome:
            return outcome
        return self._go_on(m.enter(outcome, self.header, self._last_step), may_count=False)

    def _go_on(self, outcome: Outcome, may_count: bool) -> Outcome:
        if self.header not in outcome:
            return outcome
        m, header = self.m, self.header
        return m.enter(outcome, header, lambda: _Staged(m, header, self.step).run(may_count, False))

    def _is_first_step_special(self, may_peel: bool) -> bool:
        """Whether it is the last, or allocates what later steps use, as an assignment may."""
        before = self.entry.state.contents
        allocates = any(x.is_on_heap and x not in before for x in self.end.state.contents)
        return self.header not in self.end.outcome or (allocates and may_peel)

    # One run of the body

    def _run_once(self, most_steps: int) -> bool:
        """Whether it changed just what the earlier runs had found."""
        m, g, counter = self.m, self.g, self.counter
        with m.at(self.entry):
            self._flush()
            self.starts = {key: m.get(key) for key in self.changed}
        self.body = counter.scope = Scope(g.scope, is_loop=True)
        counter.bounds = 0, most_steps - 1
        if self.bound is not None:
            counter.bounds = 0, max(ints.highest(g, self.bound.steps) - 1, 0)
            counter.limit = self.bound.excess - 1
            _assume(self.body, self.bound.comparison, True)
        self.carries: dict[tuple[Key, Path], Node] = {}
        top = Side(self.body, self.entry.state.copy(), {self.header: Way()})
        with m.at(top):
            for key in self.changed:
                m.put(key, self._value(key, self._at_top))
        self.end = Side(self.body, top.state.copy(), {})
        with m.at(self.end):
            self.end.outcome = self.step()
            self._flush()
        keys = m.differences([top, self.end], has_new_blocks=False)
        flushed = {x for x in m.memory.flushed if m.has(x[0])} - self.flushed
        self.flushed |= flushed
        is_settled, self.ends = not flushed, {}
        for key in {**dict.fromkeys(keys), **self.changed}:
            if isinstance(key, Place) and key.offset is not None and key[:2] in self.flushed:
                self.changed.pop(key, None)
                continue
            with m.at(top):
                first = m.get(key)
            with m.at(self.end):
                self.ends[key] = m.get(key)
            is_settled &= self._observe(key, first)
        return is_settled

    def _flush(self) -> None:
        for block, dtype in sorted(self.flushed, key=lambda x: (x[0].number, str(x[1]))):
            self.m.memory.flush(block, dtype)

    def _value(self, key: Key, leaf: Callable[[Key, Path, _Leaf, Value], Value]) -> Value:
        """Of a key that changes, from `leaf(key, path, how it changes, its first value)`."""
        if isinstance(plan := self.changed[key], Poison):
            return plan
        try:
            starts = leaves(self.starts[key])
            return assembled(
                {path: leaf(key, path, x, leaf_at(starts, path)) for path, x in plan.items()}
            )
        except UnreadableError as error:
            return Poison.of(error)

    def _at_top(self, key: Key, path: Path, leaf: _Leaf, start: Value) -> Value:
        carry = self.carries[key, path] = Node(
            self.body, None, (), leaf.like.dtype, leaf.like.shape
        )
        if leaf.step is not None:
            return _after(start, leaf.step, Sum(((self.counter, 1),)))
        return _carried(carry, leaf, start)

    def _observe(self, key: Key, top: Value) -> bool:
        """Note how a step changed `key`, and say whether that was expected."""
        plan = self.changed.setdefault(key, {})
        if isinstance(plan, Poison):
            return True
        way = self.end.outcome.get(self.header, Way())
        try:
            starts, tops, ends = map(leaves, (self.starts.get(key, top), top, self.ends[key]))
            nexts = leaves(way.facts[key]) if key in way.facts else ends
            if any(isinstance(x, Block) and not self.m.has(x) for path in ends for x in path):
                raise NeedsValuesError(
                    "memory that one step of a loop allocates is used after that step. Allocate "
                    "it before the loop"
                )
            assembled(starts | ends)
        except UnreadableError as error:
            self.changed[key] = Poison.of(error)
            return False
        is_expected = True
        for path in {**starts, **ends, **plan}:
            start, before, after, end = (leaf_at(x, path) for x in (starts, tops, nexts, ends))
            like = next((x for x in (end, start) if x is not None), None)
            if like is None:
                continue
            step: Integer | None = 0 if same(before, after) or after is None else None
            stride = 0
            if is_integer(like):
                step = after - before if is_integer(before) and is_integer(after) else step
                gap = 0 if end is None else end - (start or 0)
                stride = math.gcd(ints.stride_of(gap), ints.constant_of(gap))
                # Only an offset needs to be seen as aligned.
                stride = stride if path[-1:] == ("at",) else 1
            step = step if isinstance(step, int) and start is not None else None
            typed = _INTEGER if is_integer(like) else ints.truth_term(like)
            old = plan.get(path)
            new = _Leaf(step, stride, typed) if old is None else old.joined(step, stride)
            is_expected &= old is not None and (new.step, new.stride) == (old.step, old.stride)
            plan[path] = new
        return is_expected

    # The number of steps

    def _find_bound(self) -> _Bound | None:
        test = self.end.outcome.get(self.header, Way()).test
        known = () if isinstance(test, bool) else test.implies[1]
        found = [x for comparison, _ in known if (x := _bound(self.g, comparison, self.counter))]
        return min(found, key=lambda x: ints.highest(self.g, x.steps), default=None)

    def _last_step(self) -> Outcome:
        """The run of the body in which the comparison fails."""
        assert self.bound is not None
        scope, (comparison, _, count) = self.g.scope, self.bound
        left, right = (_substituted(x, self.counter, count) for x in comparison[-2:])
        assumed = scope.assumed
        _assume(scope, comparison._replace(left=left, right=right), False)
        outcome = self.step()
        scope.assumed = assumed
        return outcome

    # The loop of the program

    def _finish(self) -> Outcome:
        m, g, header, ways = self.m, self.g, self.header, self.end.outcome
        if self.bound is None and ways.keys() == {header}:
            raise UnreadableError("a loop has no way out. Give it one that returns")
        steps = ENDLESS if self.bound is None else ints.as_size(self.bound.excess)
        steps = ints.term(g, self.bound.excess) if steps is None else steps  # type: ignore[union-attr]
        may_stop = ways.keys() != {header}
        goes_on = ints.truth_term(ways.get(header, Way(False)).test) if may_stop else None
        loop = Loop(g.scope, None, [steps, goes_on], BOOL)
        loop.body, loop.counter, loop.carries = self.body, self.counter, []

        def carried(inner: Node, first: Term, following: Term) -> Node:
            inner.args = [first, following, loop]
            loop.carries.append(
                (inner, outer := Node(g.scope, None, [inner], inner.dtype, inner.shape))
            )
            return outer

        def if_counted(key: Key, path: Path, leaf: _Leaf, start: Value) -> Value:
            if leaf.step is not None and self.bound is not None:
                return _after(start, leaf.step, self.bound.steps)
            return after[key, path]

        def at_end(key: Key, path: Path, leaf: _Leaf, start: Value) -> Value:
            inner, first, end = (
                self.carries[key, path],
                start,
                leaf_at(leaves(self.ends[key]), path),
            )
            if leaf.stride > 1:
                first, end = (
                    0,
                    None if end is None else ints.exact_quotient(end - (start or 0), leaf.stride),
                )
            if first is None:
                first = (
                    m.memory.zeros(inner.shape[0], inner.dtype)
                    if inner.shape
                    else inner.dtype.type(0)
                )
            with g.inside(self.body):
                following = inner if end is None else as_term(g, end)
            after[key, path] = _carried(carried(inner, as_term(g, first), following), leaf, start)
            return after[key, path] if may_stop else if_counted(key, path, leaf, start)

        after: dict[tuple[Key, Path], Value] = {}
        m.state = self.entry.state
        values = {key: self._value(key, at_end) for key in self.changed}
        outcome: Outcome = {}
        for target, way in ({header: Way(False)} | ways).items():
            facts = way.facts
            if target is header:
                facts = {key: self._value(key, if_counted) for key in self.changed}
            inner = Node(self.body, None, (), BOOL)
            test = carried(inner, np.bool_(target is header), ints.truth_term(way.test))
            if target is not header or self.bound is not None:
                outcome[target] = Way(test, {k: x for k, x in facts.items() if is_fact(x, g.scope)})
        g.scope.nodes.append(loop)
        for key, value in values.items():
            m.put(key, value)
        return m.only(outcome)


_INTEGER = np.int64(0)


def _after(start: Value, step: int, count: Integer) -> Value:
    return start + count * step if step else start


def _carried(node: Node, leaf: _Leaf, start: Value) -> Value:
    """The value that a carry stands for."""
    if leaf.like is not _INTEGER:
        return node
    carry = Sum(((node, 1),))
    return carry if leaf.stride == 1 else carry * leaf.stride + (start or 0)


def _assume(scope: Scope, comparison: Comparison, answer: bool) -> None:
    scope.assumed = scope.assumed | {comparison: answer, comparison.opposite: not answer}


def _substituted(x: Integer, counter: Node, value: Integer) -> Integer:
    return x + (value - Sum(((counter, 1),))) * dict(ints.terms_of(x)).get(counter, 0)


def _bound(g: Graph, comparison: Comparison, counter: Node) -> _Bound | None:
    """For how many steps a comparison holds, if its sides move steadily towards each other."""
    relation, is_unsigned, bits, *sides = comparison
    rates = [dict(ints.terms_of(x)).get(counter, 0) for x in sides]
    starts = [_substituted(x, counter, 0) for x in sides]
    if relation == "eq" or not all(ints.is_visible(x, g.scope) for x in starts):
        return None
    left, right = (comparison.in_range(g, x) for x in starts)
    if left is None or right is None or rates[0] == rates[1]:
        return None
    rises = rates[0] > rates[1] if relation == "ne" else relation in ("lt", "le")
    rate, gap = (
        (rates[0] - rates[1], right - left) if rises else (rates[1] - rates[0], left - right)
    )
    if rate < 0 or (
        relation == "ne" and (ints.exact_quotient(gap, rate) is None or ints.highest(g, -gap) > 0)
    ):
        return None
    gap += relation in ("le", "ge")
    if max(map(abs, ints.bounds(g, gap))) >= ENDLESS and ints.as_size(gap) is None:
        return None
    excess = ints.floor_quotient(g, gap + rate - 1, rate)
    count = ints.maximum(g, excess, 0)
    # A counter of a wide signed type may not overflow, by the rules of C and Fortran.
    stops_at_bound = 0 in rates and (relation == "ne" or (rate == 1 and relation in ("lt", "gt")))
    if (is_unsigned or bits < 32) and not stops_at_bound:
        least = 0 if is_unsigned else -(1 << bits - 1)
        for start, own in zip((left, right), rates, strict=True):
            low, high = ints.bounds(g, start + count * own)
            if low < least or high >= least + (1 << bits):
                return None
    return _Bound(comparison, excess, count)
