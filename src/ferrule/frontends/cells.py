"""Building a functional program from imperative code: mutable cells, branches and loops.

A cell holds an immutable array or a Python number. A body is a Python callable that reads and
writes cells, and the builder finds which of them each branch gives and each loop carries:

    builder = Builder()
    total, y = builder.cell(0.0), builder.cell(xp.zeros_like(x))

    def step(i):
        def add():
            total.value += x[i]

        builder.branch(x[i] > 0, add)
        y.value = y.value.at[i].set(total.value)

    builder.for_loop(0, len(x), step)

- A loop's body is traced until its changes settle, usually twice, so it must change nothing but
  cells. A branch is traced once. A test whose value is known picks its branch in Python.
- A cell that is made inside a body belongs to it, and is never carried. Make temporaries there.
- A cell keeps its shape. A Python number takes the dtype of what it meets on another path, and
  other dtypes are promoted. A cell that holds None on one path gets zeros there.

A front end with other kinds of value subclasses `Cell` and `Join`.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule import Array, ShapedArray
from ferrule import numpy as xp
from ferrule.errors import ConcretizationError, located
from ferrule.extend import Size, staging
from ferrule.typing import ArrayLike

_clock = itertools.count()


def now() -> int:
    """A time that is later than every earlier one, by which cells and bodies are ordered."""
    return next(_clock)


class Cell:
    """A place that holds a value. One whose value lives elsewhere overrides `load` and `store`."""

    def __init__(self, builder: Builder, value: object = None, born: int | None = None) -> None:
        self.builder, self._value = builder, value
        self.number = now()
        self.born = self.number if born is None else born

    @property
    def value(self) -> Any:
        return self.load()

    @value.setter
    def value(self, value: object) -> None:
        self.touch()
        self.store(value)

    def touch(self) -> None:
        """Say that the value is about to change."""
        if self.builder.is_older(self.born) and self not in (old := self.builder.bodies[-1].old):
            old[self] = self.load()

    def load(self) -> Any:
        return self._value

    def store(self, value: Any) -> None:
        self._value = value


# The values that some cells have at the end of one way through a branch or a loop.
Path: TypeAlias = Mapping[Cell, Any]


class Slot(NamedTuple):
    """The type of an array that a branch gives or a loop carries."""

    type: ShapedArray
    weak: bool

    @staticmethod
    def of(value: ArrayLike) -> Slot:
        if isinstance(value, Array):
            return Slot(value.type, value.weak)
        if isinstance(value, (np.ndarray, np.generic)):
            return Slot(ShapedArray(value.shape, value.dtype), False)
        return Slot(
            ShapedArray((), np.result_type(type(value)) if _is_number(value) else int), True
        )

    @staticmethod
    def common(slots: Sequence[Slot]) -> Slot:
        """That which holds each of `slots`, which have one shape."""
        likes = [slot.type.dtype.type(0).item() if slot.weak else slot.type.dtype for slot in slots]
        dtype = np.result_type(*likes)
        return Slot(ShapedArray(slots[0].type.shape, dtype), all(slot.weak for slot in slots))

    def fit(self, value: ArrayLike | None) -> Array:
        """`value` with this type; zeros for None."""
        shape, dtype = self.type.shape, self.type.dtype
        array = xp.zeros(shape, dtype) if value is None else xp.asarray(value, dtype)
        return staging.with_weak(array, self.weak)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, complex))


class Trips(NamedTuple):
    """How often a loop's body runs: whether at least once, and at most how often, if known."""

    at_least_once: bool
    most: int | None
    is_exact: bool = False
    may_stop: bool = False
    # The final values that a join `wanted`, as far as they follow from constants.
    found: Mapping[Hashable, np.ndarray] = MappingProxyType({})


class Join:
    """How the values that cells have on several `paths` pass through arrays of the types `slots`.

    A branch has two paths. A loop has three: before it, at the top of its body and at
    the bottom. It has settled when the `key` of their join is the one that the body was traced for.
    """

    # Slots, by any names, whose values after a counted loop would let it be traced better.
    wanted: Mapping[Hashable, int] = MappingProxyType({})

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self.slots: list[Slot] = []
        self._cells = [c for c in paths[0] if any(path[c] is not c.value for path in paths)]
        for cell in self._cells:
            slots = [Slot.of(path[cell]) for path in paths if path[cell] is not None] or [_FLAG]
            if any(slot.type.shape != slots[0].type.shape for slot in slots):
                found = " and ".join(str(slot.type) for slot in slots)
                raise TypeError(located(f"a cell holds {found} in turn. Keep its shape."))
            self.slots.append(Slot.common(slots))
        self.key: Hashable = tuple(zip(self._cells, self.slots, strict=True))

    def pack(self, path: int) -> list[Array]:
        """The arrays for the values of one path."""
        values = self.paths[path]
        return [slot.fit(values[c]) for c, slot in zip(self._cells, self.slots, strict=True)]

    def unpack(self, arrays: Sequence[Array], is_after: bool) -> Path:
        """The values that `arrays` stand for, after the branch or loop or at the top of a body."""
        return dict(zip(self._cells, arrays, strict=True))


@dataclass
class _Body:
    """One trace of a body: what the cells that are older than `start` held before it."""

    start: int
    # A loop's first trace serves to find its changes. Inner loops then need not settle, which
    # would take a time exponential in their depth; if they do not, this trace is not exact.
    is_draft: bool = False
    is_exact: bool = True
    counted: tuple[staging.Block, int] | None = None  # a counted loop's block, and its most steps
    old: dict[Cell, Any] = field(default_factory=dict)
    new: dict[Cell, Any] = field(default_factory=dict)


_MOST_TRACES, _MOST_COUNTED = 12, 2**26
_INDEX = Slot(ShapedArray((), np.int64), True)
_FLAG = Slot(ShapedArray((), np.bool_), False)
_LARGEST = 2**63 - 1


def known(test: ArrayLike) -> bool | None:
    """Whether the scalar `test` is true, if that can be told while tracing."""
    try:
        return bool(test)
    except ConcretizationError:
        return None


class Builder:
    """Makes the cells of one function, and its branches and loops, in the current trace."""

    def __init__(self) -> None:
        self.bodies: list[_Body] = []  # those being traced, from the outside in

    def cell(self, value: ArrayLike | None = None) -> Cell:
        return Cell(self, value)

    def join(self, paths: Sequence[Path], start: int, trips: Trips | None) -> Join:
        """For a branch, or a loop of these `trips`, whose tracing began at the time `start`."""
        return Join(paths)

    def is_older(self, born: int) -> bool:
        """Whether something was made before the innermost body that is being traced."""
        return bool(self.bodies) and born < self.bodies[-1].start

    def loops_that_keep(self, cells: Sequence[Cell]) -> list[tuple[staging.Block, int]]:
        """The counted loops right around here that change none of `cells`, from the inside out."""
        loops = []
        for body in reversed(self.bodies):
            is_kept = all(cell.born < body.start and cell not in body.old for cell in cells)
            if not (body.counted and is_kept) or body.is_draft:
                break
            loops.append(body.counted)
        return loops

    def branch(
        self,
        test: ArrayLike,
        then: Callable[[], object],
        otherwise: Callable[[], object] = lambda: None,
    ) -> None:
        """`then() if test else otherwise()`."""
        if (answer := known(test)) is not None:
            (then if answer else otherwise)()
            return
        start = now()
        with self._side(start) as first:
            then()
        with self._side(start) as second:
            otherwise()
        self._choose(test, first, second)

    @contextlib.contextmanager
    def unless(self, test: ArrayLike, instead: Callable[[], object]) -> Iterator[None]:
        """What is inside runs unless the traced `test` holds. `instead` is traced after it."""
        start = now()
        with self._side(start) as second:
            yield
        with self._side(start) as first:
            instead()
        self._choose(test, first, second)

    @contextlib.contextmanager
    def _side(self, start: int) -> Iterator[tuple[staging.Block, _Body]]:
        block = staging.Block("a branch")
        with block.recording(), self._tracing(_Body(start)) as body:
            yield block, body

    def _choose(self, test: ArrayLike, *sides: tuple[staging.Block, _Body]) -> None:
        join = self.join(_paths(*(body.new for _, body in sides)), sides[0][1].start, None)
        functions = []
        for number, (block, _) in enumerate(sides):
            with block.recording():
                functions.append(block.close(join.pack(number)))
        self._finish(join, staging.cond(test, functions[0], functions[1]))

    def while_loop(self, test: Callable[[], ArrayLike], body: Callable[[], object]) -> None:
        """`while test(): body()`. The test may change cells too."""
        first = test()
        if (runs := known(first)) is False:
            return

        def step(_: Array) -> ArrayLike:
            body()
            return test()

        if not (settled := self._settle(step, (0, _LARGEST - 1), Trips(bool(runs), None))):
            return
        join, run, _ = settled
        # A loop such as `while t < 10` is a counted one, if its test needs only constants.
        trips = (
            staging.constant(lambda: _while(join, run, True, 0, _MOST_COUNTED)[0]) if runs else None
        )
        if trips is not None and trips < _MOST_COUNTED:
            self.for_loop(0, int(trips), step)
        else:
            self._finish(join, _while(join, run, True if runs else first, 0, None)[1:])

    def for_loop(
        self,
        start: Size | Array,
        stop: Size | Array,
        body: Callable[[Array], object],
        step: int | Array = 1,
        until: Callable[[], ArrayLike] | None = None,
    ) -> None:
        """`for i in range(start, stop, step): body(i)`, where any of the three may be traced.

        `i` is a weak int64. After each step the loop ends early if `until()` is true; without that
        it is a counted loop, which compiles and differentiates best. `step` must not be 0.
        """
        start, stop, step = map(_as_index, (start, stop, step))
        (low, high), trips = _extent(start, stop, step)
        if trips.most == 0:
            return
        is_plain = isinstance(step, int) and step == 1
        first, last = (start, stop) if is_plain else (0, _count(start, stop, step))

        def numbered(counter: Array) -> ArrayLike:
            index = counter
            if not is_plain:
                index = staging.with_weak(xp.add(xp.multiply(counter, step), start), True)
                staging.assume_bounds(index, low, high)
            body(index)
            return True if until is None else _negated(until())

        bounds = (low, high) if is_plain else (0, (trips.most or _LARGEST) - 1)
        trips = trips._replace(is_exact=trips.is_exact and not until, may_stop=bool(until))
        if not (settled := self._settle(numbered, bounds, trips)):
            return
        join, run, may_stop = settled
        if may_stop:
            return self._finish(join, _while(join, run, xp.less(first, last), first, last)[1:])

        def counted() -> list[Array]:
            return staging.fori_loop(first, last, lambda i, x: run(i, *x)[1:], join.pack(0))

        ahead = {k: staging.constant(lambda n=n: counted()[n]) for k, n in join.wanted.items()}  # type: ignore[misc]
        if found := {name: value for name, value in ahead.items() if value is not None}:
            if not (settled := self._settle(numbered, bounds, trips._replace(found=found))):
                return None
            join, run, _ = settled
        return self._finish(join, counted())

    def _settle(
        self, step: Callable[[Array], ArrayLike], bounds: tuple[int, int], trips: Trips
    ) -> tuple[Join, Callable[..., list[Array]], bool] | None:
        """Trace `step`, which takes a counter and says whether to go on, until its changes settle.

        Gives the join, a function from the counter and the carry to that answer and the carry, and
        whether the answer may be no. In a draft it may instead finish the loop, and give None.
        """
        start = now()
        join = self.join([{}, {}, {}], start, trips)
        for number in range(_MOST_TRACES):
            block = staging.Block("the body of a loop")
            with block.recording():
                counter = block.input(*_INDEX)
                staging.assume_bounds(counter, *bounds)
                carry = [block.input(*slot) for slot in join.slots]
                counted = (block, trips.most) if trips.most and not trips.may_stop else None
                with self._tracing(_Body(start, number == 0, counted=counted)) as body:
                    _assign(join.unpack(carry, False))
                    goes_on = step(counter)
                # A second copy, since the body may have changed objects that the first one made.
                paths = _paths({}, join.unpack(carry, False), body.new)
                traced_for, join = join, self.join(paths, start, trips)
                if body.is_exact and join.key == traced_for.key:
                    may_stop = known(goes_on) is not True
                    return join, block.close([_FLAG.fit(goes_on), *join.pack(2)]), may_stop
            if drafts := [outer for outer in self.bodies if outer.is_draft]:
                drafts[-1].is_exact = False
                self._finish(join, [staging.placeholder(*slot) for slot in join.slots])
                return None
        raise TypeError(
            located(
                "the types of the values that this loop changes do not settle. Give each its "
                "final shape and dtype before the loop."
            )
        )

    @contextlib.contextmanager
    def tentatively(self, keep: bool) -> Iterator[None]:
        """Changes to cells are undone if this ends with an exception, or unless `keep`."""
        with self._tracing(_Body(now())) as body:
            yield
        _assign(body.new if keep else {})

    @contextlib.contextmanager
    def _tracing(self, body: _Body) -> Iterator[_Body]:
        """Afterwards the cells are as they were, and `body.new` has what they had become."""
        self.bodies.append(body)
        try:
            yield body
        finally:
            self.bodies.pop()
            for cell, value in body.old.items():
                body.new[cell] = cell.load()
                cell.store(value)

    def _finish(self, join: Join, arrays: Sequence[Array]) -> None:
        arrays = list(map(staging.with_weak, arrays, (slot.weak for slot in join.slots)))
        _assign(join.unpack(arrays, True))


def _while(
    join: Join,
    run: Callable[..., list[Array]],
    runs: ArrayLike,
    first: Size | Array,
    last: Size | Array | None,
) -> list[Array]:
    """The counter and the carry, once `run` says to stop or the counter has reached `last`."""

    def step(state: list[Array]) -> list[Array]:
        goes_on, *carry = run(*state[1:])
        counter = xp.add(state[1], 1)
        return [goes_on if last is None else goes_on & (counter < last), counter, *carry]

    state = [_FLAG.fit(runs), xp.asarray(first, np.int64), *join.pack(0)]
    return staging.while_loop(operator.itemgetter(0), step, state)[1:]


def _assign(values: Path) -> None:
    for cell, value in values.items():
        cell.value = value


def _paths(*changes: Path) -> list[Path]:
    """Each with the present value of every cell that only another changed, oldest cell first."""
    cells = sorted({cell for each in changes for cell in each}, key=lambda cell: cell.number)
    present = {cell: cell.load() for cell in cells}
    return [present | dict(each) for each in changes]


def _negated(test: ArrayLike) -> ArrayLike:
    return xp.logical_not(test) if isinstance(test, Array) else not test


def _as_index(value: Size | Array) -> Any:
    """A Python integer if `value` is known, and otherwise a symbolic size or a weak int64."""
    try:
        return operator.index(value)
    except ConcretizationError:
        return _INDEX.fit(value) if isinstance(value, Array) else value


def _bounds(value: Size | Array) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else staging.bounds_of(xp.asarray(value))


def _extent(
    start: Size | Array, stop: Size | Array, step: int | Array
) -> tuple[tuple[int, int], Trips]:
    """The least and the greatest index that a loop over this range can have, and its trips."""
    first, last = _bounds(start), _bounds(stop)
    if not isinstance(step, int):
        return (min(first[0], last[0]), max(first[1], last[1])), Trips(False, None)
    near, far = (0, 1) if step > 0 else (1, 0)
    most = max(-((first[near] - last[far]) // step), 0)
    least = max(-((first[far] - last[near]) // step), 0)
    end = first[near] + (most - 1) * step if first[0] == first[1] else last[far] - (far or -1)
    low, high = sorted((first[near], end))
    return (low, high), Trips(least > 0, most if most < 2**31 else None, least == most)


def _count(start: Size | Array, stop: Size | Array, step: int | Array) -> Size | Array:
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        return len(range(start, stop, step))
    if isinstance(step, int) and step == -1:
        return xp.subtract(start, stop)
    return xp.negative(xp.floor_divide(xp.subtract(start, stop), step))
