"""How Python's values pass through a branch or a loop: as the arrays in which they differ.

The values that a cell has on each path are walked together. What is the same on all stays. Numbers
and arrays get a slot. Containers are rebuilt around their parts, and lists that differ in length
become `Rows`. Anything else is `Lost`, which is an error only if it is read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule import Array, ShapedArray
from ferrule import numpy as xp
from ferrule.extend import Size, current_source, staging
from ferrule.frontends.cells import Cell, Join, Path, Slot, Trips
from ferrule.frontends.python import lists, mixed
from ferrule.frontends.python.arrays import Buffer, View, lifted
from ferrule.frontends.python.lists import NUMBERS, Rows, has_rows, slot_of
from ferrule.frontends.python.state import (
    UNSET,
    Choice,
    Contents,
    Fields,
    Items,
    Lost,
    LostItems,
    Maybe,
    Mutable,
    Run,
    blank,
    is_plain_object,
    refusal,
)
from ferrule.frontends.python.syntax import RESULT
from ferrule.frontends.python.values import plain, tuple_like
from ferrule.tree_util import tree_leaves, tree_structure

_ABSENT = object()  # on a path where the variable that would hold it is not set
_CONSTANTS = (type(None), str, bytes, int, float, complex, np.generic, np.dtype, range)


class _Unpacking(NamedTuple):
    arrays: Sequence[Array]
    is_after: bool
    paths: Sequence[int]  # by which control can have come here
    made: dict[int, Any]  # each `_Memory`'s cell, by its number


_Build: TypeAlias = Callable[[_Unpacking], Any]


class _Memory(NamedTuple):
    """An array or an object that the join makes, and those that it is on each path."""

    sources: Sequence[Sequence[Mutable]]
    build: _Build


class JoiningRun(Run):
    def join(self, paths: Sequence[Path], start: int, trips: Trips | None) -> Join:
        return _Join(self, paths, start, trips)


class _Join(Join):
    def __init__(self, run: Run, paths: Sequence[Path], start: int, trips: Trips | None) -> None:
        self.paths, self.slots = paths, []
        self.wanted: dict[Hashable, int] = {}
        self._run, self._start, self._trips = run, start, trips
        self._key: list[Hashable] = []
        self._packers: list[Callable[[int], Sequence[Array]]] = []
        self._memories: dict[Hashable, _Memory] = {}
        self._lengths: dict[tuple[Size, ...], _Build] = {}
        self._builds: dict[Cell, _Build] = {}
        for cell in paths[0]:
            if build := self._cell(cell, [path[cell] for path in paths]):
                self._builds[cell] = build
                self._key.append(cell)
        older, pairs = self._aliases(range(len(paths)))
        self.key = (*self._key, *self.slots, *map(frozenset, older), *pairs)

    def pack(self, path: int) -> list[Array]:
        return [array for packer in self._packers for array in packer(path)]

    def unpack(self, arrays: Sequence[Array], is_after: bool) -> Path:
        has_run = is_after and self._trips is not None and self._trips.at_least_once
        state = _Unpacking(arrays, is_after, [2] if has_run else range(len(self.paths)), {})
        values = {cell: build(state) for cell, build in self._builds.items()}
        older, pairs = self._aliases(state.paths)
        for number, cell in state.made.items():
            cell.may_alias(older[number])
            cell.may_alias(state.made[b] for a, b in pairs if a == number and b in state.made)
        return values

    def _aliases(self, paths: Sequence[int]) -> tuple[list[set[Mutable]], list[tuple[int, int]]]:
        """The older memory that each new one may be, and the pairs that may be each other."""
        own = [[set(m.sources[path]) for path in paths] for m in self._memories.values()]
        reach = [[each.union(*(x.aliases for x in each)) for each in by_path] for by_path in own]
        older = [{x for each in by_path for x in each if x.born < self._start} for by_path in reach]
        pairs = [(a, b) for a in range(len(own)) for b in range(a)]
        return older, [(a, b) for a, b in pairs if any(map(set.intersection, reach[a], own[b]))]

    def _cell(self, cell: Cell, values: Sequence[Any]) -> _Build | None:
        """None if it does not change."""
        if isinstance(cell, Contents):
            is_kept = _same_contents([cell.value, *values])
            return None if is_kept else self._contents(cell, values, True)
        if _same(values):
            return None if _is_same(cell.value, values[0]) else self._constant(values[0])
        if not isinstance(cell, Buffer):
            name = getattr(cell, "name", "the value of this expression")
            return self._value(values, "the result" if name == RESULT else name)
        if lost := [value for value in values if isinstance(value, Lost)]:
            return self._constant(lost[0])
        return self._slot(
            Slot.of(values[0]), lambda path: mixed.settled(cell.traceable(values[path]))
        )

    def _constant(self, value: object) -> _Build:
        self._key.append("lost" if isinstance(value, Lost) else "kept")
        return lambda _: value

    def _slot(self, slot: Slot, value_on: Callable[[int], Any]) -> _Build:
        place = len(self.slots)
        self.slots.append(slot)
        self._key.append("slot")
        self._packers.append(lambda path: [slot.fit(value_on(path))])
        return lambda state: state.arrays[place]

    def _conflict(self, name: str, values: Sequence[object]) -> str:
        kinds = list(dict.fromkeys(map(_described, values)))
        what = f"{kinds[0]} and {kinds[-1]}" if kinds[1:] else f"one or another {kinds[0]}"
        where = "in turn in the loop" if self._trips else "on the two sides of the branch"
        reason = (
            f"{name} is {what} {where} at {current_source()}, but compiled code needs numbers, or "
            "arrays of one shape and dtype. Start it as it will be, and fill or mask it in place."
        )
        if self._trips and self._run.is_strict:
            raise refusal(reason)
        return reason

    def _value(self, values: Sequence[Any], name: str) -> _Build:
        values = list(map(lifted, values))
        present = [value for value in values if value is not _ABSENT]
        first = present[0]
        is_lasting = self._is_timeless(first) or self._is_older(first)
        if _same(present) and (len(present) == len(values) or is_lasting):
            return self._constant(first)
        if lost := [value for value in present if isinstance(value, Lost)]:
            return self._constant(lost[0])
        for otherwise in (UNSET, None):
            if any(x is otherwise or _is_maybe(x, otherwise) for x in present):
                if otherwise is None and self._run.is_strict:
                    self._conflict(name, present)  # since the first step may well replace it
                return self._maybe(values, name, otherwise)
        every = [y for x in present for y in (x.options if isinstance(x, Choice) else [x])]
        has_choice = Choice in map(type, present)
        if all(self._is_option(x) or (has_choice and self._is_older(x)) for x in every):
            return self._choice(values, every)
        build = None
        if all(isinstance(value, View) for value in present):
            build = self._array(values, present)
        elif all(isinstance(x, (*NUMBERS, View)) and not getattr(x, "shape", ()) for x in present):
            build = self._number(values, present, name)
        elif has_choice or any(type(value) is not type(first) for value in present):
            pass
        elif isinstance(first, tuple) and len(set(map(len, present))) == 1:
            parts = self._parts(values, dict.fromkeys(range(len(first)), name))
            build = lambda state: tuple_like(first, [part(state) for part in parts.values()])  # noqa: E731
        elif type(first).__module__.startswith("ferrule.scipy"):
            build = self._tree(values, present, name)
        elif type(first) in (list, dict) or is_plain_object(first):
            build = self._object(values, type(first))
        return build or self._constant(Lost(self._conflict(name, present)))

    def _is_timeless(self, value: object) -> bool:
        """Whether it cannot hold a value that was traced inside."""
        if isinstance(value, FunctionType):
            return not value.__closure__ and not value.__defaults__
        is_constant = isinstance(value, (*_CONSTANTS, type, ModuleType))
        return is_constant or value is UNSET

    def _parts(self, values: Sequence[Any], names: dict[Any, str]) -> dict[Any, _Build]:
        def part(whole: Any, key: object) -> object:
            if isinstance(whole, dict):
                return whole.get(key, UNSET)
            return whole if whole is _ABSENT else whole[key]

        self._key.append(tuple(names))
        return {k: self._value([part(x, k) for x in values], name) for k, name in names.items()}

    def _tree(self, values: Sequence[Any], present: Sequence[Any], name: str) -> _Build | None:
        """For a sparse array, a spline or a solver's result."""
        tree = tree_structure(present[0])
        if tree.is_leaf() or any(tree_structure(x) != tree for x in present):
            return None
        flat = [x if x is _ABSENT else tree_leaves(x) for x in values]
        parts = self._parts(flat, dict.fromkeys(range(tree.num_leaves), name))

        def build(state: _Unpacking) -> object:
            return tree.unflatten(plain([part(state) for part in parts.values()], traced=True))

        return build

    def _is_option(self, value: object) -> bool:
        is_named = isinstance(value, (Enum, np.ufunc, BuiltinFunctionType))
        is_named &= isinstance(getattr(value, "__self__", np), ModuleType)
        return is_named or (self._is_timeless(value) and not isinstance(value, NUMBERS))

    def _is_older(self, value: object) -> bool:
        return (born := self._run.birth(value)) is not None and born < self._start

    def _choice(self, values: Sequence[Any], every: Sequence[Any]) -> _Build:
        def key(option: Any) -> Hashable:
            return option if self._is_option(option) else id(option)

        by_key = {key(option): option for option in every}
        keys, options = tuple(by_key), tuple(by_key.values())
        self._key.append(keys)

        def index_on(path: int) -> object:
            if isinstance(value := values[path], Choice):
                return xp.asarray([keys.index(key(x)) for x in value.options])[value.index]
            return None if value is _ABSENT else keys.index(key(value))

        index = self._slot(Slot.of(np.int64(0)), index_on)
        return lambda state: Choice(options, index(state))

    def _maybe(self, values: Sequence[Any], name: str, otherwise: object) -> _Build:
        flags = [x.is_set if _is_maybe(x, otherwise) else x is not otherwise for x in values]
        held = [
            _ABSENT if x is otherwise else x.value if _is_maybe(x, otherwise) else x for x in values
        ]
        self._key.append(otherwise)
        is_set = self._slot(Slot.of(np.True_), flags.__getitem__)
        inner = self._value(held, name)

        def build(state: _Unpacking) -> object:
            value = inner(state)
            is_certain = isinstance(value, Lost) or all(flags[p] is True for p in state.paths)
            return value if is_certain else Maybe(name, value, is_set(state), otherwise)

        return build

    def _number(self, values: Sequence[Any], present: Sequence[Any], name: str) -> _Build:
        numbers = [
            _ABSENT if x is _ABSENT else xp.zeros((), x.dtype) if isinstance(x, View) else x
            for x in values
        ]
        present = [x for x in numbers if x is not _ABSENT]
        own, types = mixed.holder(present), mixed.possible(present, self._trips is not None)
        if values[0] is not _ABSENT and self._trips and self._run.is_strict:
            start = mixed.Type.of(numbers[0])
            # Without its first step, the loop has one dtype.
            if start.dtype != own.dtype and not start.weak:
                self._conflict(name, present)
            if own.dtype != functools.reduce(mixed.Type.promoted, types).dtype:
                self._conflict(name, present)

        def number_on(path: int) -> object:
            value = self._read(values[path], path)
            return None if value is None else mixed.held(value, own.dtype)

        number = self._slot(own.slot(), number_on)
        if len(types) == 1:
            return lambda state: mixed.with_cases(
                number(state), {next(iter(types)): mixed.Case(True)}
            )
        self._key += ((type, repr(constant)) for type, constant in types.items())

        def holds_on(type: mixed.Type, path: int) -> object:
            return numbers[path] is not _ABSENT and mixed.holds(numbers[path], type)

        flags = {t: self._slot(Slot.of(np.True_), functools.partial(holds_on, t)) for t in types}

        def build(state: _Unpacking) -> Array:
            reached = [numbers[path] for path in state.paths if numbers[path] is not _ABSENT]
            left = mixed.possible(reached or present, self._trips is not None).items()
            return mixed.with_cases(
                number(state), {t: mixed.Case(flags[t](state), c) for t, c in left}
            )

        return build

    def _read(self, value: Any, path: int) -> object:
        if isinstance(value, View):
            return mixed.settled(value.read(True, self.paths[path].get(value.buffer)))
        return None if value is _ABSENT else value

    def _lost_among(self, sources: Sequence[Sequence[Mutable]]) -> Lost | None:
        for path, buffers in zip(self.paths, sources, strict=True):
            for buffer in buffers:
                if isinstance(stored := path.get(buffer, buffer.value), Lost):
                    return stored
        return None

    def _memory(
        self, key: Hashable, sources: Sequence[Sequence[Mutable]], make: Callable[[], _Build]
    ) -> _Build:
        """What builds its cell, once however many names lead to it. `make` may come back here."""
        if key not in self._memories:
            number, makers = len(self._memories), list[_Build]()

            def build(state: _Unpacking) -> Mutable:
                if number not in state.made:
                    state.made[number] = makers[0](state)
                return state.made[number]

            self._memories[key] = _Memory(sources, build)
            makers.append(make())
        self._key.append(list(self._memories).index(key))
        return self._memories[key].build

    def _array(self, values: Sequence[Any], views: Sequence[View]) -> _Build | None:
        sources = [[] if view is _ABSENT else [view.buffer] for view in values]
        if (lost := self._lost_among(sources)) is not None:
            return self._constant(lost)
        first = views[0]
        if any(
            (x.ndim, x.shape[1:], x.dtype) != (first.ndim, first.shape[1:], first.dtype)
            for x in views
        ):
            return None
        lengths = [view.shape[:1] for view in views]
        is_partial = len(views) < len(values)
        is_padded = len(set(lengths)) > 1 or (is_partial and staging.is_ragged(lengths[0]))
        if first.dtype.kind not in "biufc" or (is_partial and staging.is_ragged(first.shape[1:])):
            return None
        if is_padded and self._capacity(views) is None:
            return None
        is_ordered = all(view.buffer.is_ordered and not view.steps for view in views)
        read_only = max(view.read_only for view in views)
        is_strided = any(view.steps or view.buffer.is_strided for view in views)
        self._key += is_ordered, is_strided, read_only

        def make() -> _Build:
            if is_padded:
                array = self._padded(values, views)
            else:
                array = self._slot(slot_of(first), lambda path: self._read(values[path], path))

            def build(state: _Unpacking) -> Buffer:
                buffer = Buffer(array(state), is_ordered)
                buffer.is_strided = is_strided
                return buffer

            return build

        key = tuple(id(x if x is _ABSENT or x.steps else x.buffer) for x in values)
        buffer = self._memory(key, sources, make)
        return lambda state: View(buffer(state), (), read_only)

    def _capacity(self, views: Sequence[View]) -> int | None:
        """Of the first axis, if its length depends on values."""
        lengths = [view.shape[0] for view in views]
        most = [x if isinstance(x, int) else self._run.capacities.get(x, math.inf) for x in lengths]
        return int(max(most)) if staging.is_ragged(tuple(lengths)) and max(most) < 2**31 else None

    def _padded(self, values: Sequence[Any], views: Sequence[View]) -> _Build:
        """As for `x = x[x > 0]`. Arrays whose lengths agree on every path share the new one."""
        shape, dtype = (self._capacity(views) or 0, *views[0].shape[1:]), views[0].dtype
        lengths = tuple(0 if view is _ABSENT else view.shape[0] for view in values)
        if lengths not in self._lengths:
            self._lengths[lengths] = self._slot(Slot.of(np.int64(0)), lengths.__getitem__)
        self._key.append(list(self._lengths).index(lengths))

        def padded(path: int) -> Array | None:
            rows: Any = self._read(values[path], path)
            return None if rows is None else xp.zeros(shape, dtype).at[: lengths[path]].set(rows)

        rows = self._slot(Slot(ShapedArray(shape, dtype), False), padded)
        length = self._lengths[lengths]
        return lambda state: rows(state)[: length(state)]

    def _object(self, values: Sequence[Any], cls: type) -> _Build:
        kind = Items if cls in (list, dict) else Fields
        cells = [None if x is _ABSENT else self._run.contents(kind, x) for x in values]

        def make() -> _Build:
            number = len(self._memories) - 1
            pairs = zip(self.paths, cells, strict=True)
            held = [path.get(cell, cell.value) if cell else _ABSENT for path, cell in pairs]
            contents = self._contents(next(filter(None, cells)), held, False)

            def build(state: _Unpacking) -> Contents:
                cell = state.made[number] = self._run.contents(kind, self._run.made(blank(cls)))
                cell.store(contents(state))
                return cell

            return build

        self._key.append(cls)
        cell = self._memory(tuple(map(id, values)), [[c] if c else [] for c in cells], make)
        return lambda state: cell(state).owner

    def _contents(self, cell: Contents, values: Sequence[Any], is_one_object: bool) -> _Build:
        present = [value for value in values if value is not _ABSENT]
        owner = type(cell.owner).__name__
        if isinstance(cell, Fields):
            names = {key: f"{owner}.{key}" for each in present for key in each}
        elif isinstance(cell.owner, dict) and all(x.keys() == present[0].keys() for x in present):
            names = {key: f"the item {key!r} of a {owner}" for key in present[0]}
        elif isinstance(cell.owner, list):
            if len(set(map(len, present))) > 1 or any(map(has_rows, present)):
                return self._rows(values, cell if is_one_object else None)
            names = dict.fromkeys(range(len(present[0])), "an item of a list")
        else:
            raise refusal(
                f"what a {owner} has in it changes in a compiled loop or branch. Use a list, or a "
                "dict that has all its keys beforehand."
            )
        parts = self._parts(values, names)
        if isinstance(present[0], list):
            return lambda state: [part(state) for part in parts.values()]
        return lambda state: {key: part(state) for key, part in parts.items()}

    def _rows(self, values: Sequence[Any], cell: Contents | None) -> _Build:
        """`cell` is the list's, if it is the same object on every path."""
        held: list[Any] = [[] if value is _ABSENT else value for value in values]
        lost: Lost | None = next((x[0] for x in held if x and isinstance(x[0], LostItems)), None)
        if lost is None and (forms := lists.form_of(held)) is None:
            reason = (
                f"a list changes its length in the compiled loop or branch at {current_source()}, "
                "so its items must all be numbers, or arrays of one shape and dtype, or tuples of "
                "those. Keep a list for each such field."
            )
            if self._trips:  # which may be unrolled instead
                raise refusal(reason)
            lost = LostItems(reason)
        if lost is None and forms:
            numbers = range(len(forms[0].slots))
            sources = [[list(lists.sources_of(x, number)) for x in held] for number in numbers]
            lost = next((x for x in map(self._lost_among, sources) if x is not None), None)
        if lost is not None:
            self._key.append("lost")
            return lambda _: [LostItems(lost.reason)]
        assert forms
        found = self._trips.found if self._trips else {}
        top, after = lists.grown(forms, self._trips, cell is not None, found.get(cell))
        first = len(self.slots)
        for type, _ in after.slots:
            self.slots.append(Slot(ShapedArray((after.capacity, *type.shape), type.dtype), False))
        self.slots.append(Slot.of(np.int64(0)))
        self._key += top, after
        tags = {n: len(self.slots) + k for k, n in enumerate(after.mixed)}
        self.slots += [Slot(ShapedArray((after.capacity,), np.int8), False) for _ in tags]
        if cell is not None:  # as for `if step % 10 == 0`, and for the rows of a sparse array
            self.wanted |= {cell: len(self.slots) - 1} if after.least != after.most else {}
            for number, (type, _) in enumerate(after.slots):
                if type.dtype.kind == "i" and not type.shape:
                    self.wanted[cell, number] = first + number

        def pack(path: int) -> list[Array]:
            for item in held[path]:
                if isinstance(item, (list, dict)):  # the rows are a copy of it
                    self._run.disown(item)
            return lists.packed(held[path], after, self.paths[path])

        def column(number: int) -> _Build:
            def make() -> _Build:
                return lambda state: Buffer(
                    np.resize(found[cell, number], after.capacity)
                    if state.is_after and (cell, number) in found
                    else state.arrays[first + number],
                    True,
                )

            return self._memory((first, number), sources[number], make)

        self._packers.append(pack)
        columns = list(map(column, numbers))

        def build(state: _Unpacking) -> list[Rows]:
            buffers, count = [each(state) for each in columns], state.arrays[first + len(columns)]
            form = after if state.is_after else top
            return [Rows(form, buffers, count, {n: state.arrays[at] for n, at in tags.items()})]

        return build


def _is_maybe(value: object, otherwise: object) -> bool:
    return isinstance(value, Maybe) and value.otherwise is otherwise


def _same(values: Sequence[Any]) -> bool:
    return all(_is_same(values[0], other) for other in values[1:])


def _is_same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, View):
        return a.buffer is b.buffer and not a.steps and not b.steps and a.read_only == b.read_only
    return isinstance(a, Lost) or (isinstance(a, _CONSTANTS) and repr(a) == repr(b))


def _same_contents(values: Sequence[Any]) -> bool:
    items = [[*x, *x.values()] if isinstance(x, dict) else x for x in values]
    return len(set(map(len, items))) == 1 and all(map(_same, zip(*items, strict=True)))


def _described(value: object) -> str:
    if isinstance(value, (View, *NUMBERS)):
        return str(slot_of(value).type)
    return "None" if value is None else type(value).__name__
