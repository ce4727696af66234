"""Lists whose length or index is traced.

Such a list stays the same Python object. Its first item is `Rows`, which stands for any number of
items, and `append` puts others after that as it always does.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule import Array, ShapedArray
from ferrule import numpy as xp
from ferrule.errors import ConcretizationError, require
from ferrule.extend import Dim, staging
from ferrule.frontends.cells import Path, Slot, Trips
from ferrule.frontends.python import mixed
from ferrule.frontends.python.arrays import Buffer, View, fresh, lifted
from ferrule.frontends.python.state import (
    Items,
    LostItems,
    Unusable,
    refusal,
    this_run,
)
from ferrule.tree_util import PyTreeDef, tree_flatten

NUMBERS = (int, float, complex, np.number, np.bool_, Array, Dim)
_MOST_ELEMENTS = 2**25  # in the room for a list that may well end shorter
_READ_ONLY = (
    "this writes to an array in a list that a compiled loop builds or indexes. Keep the arrays as "
    "the rows of one array, or write to a copy."
)


class Form(NamedTuple):
    """What each item is like, and what is known of their number. `most` is None if unbounded."""

    tree: PyTreeDef
    slots: tuple[Slot, ...]
    least: int
    most: int | None
    capacity: int
    types: tuple[tuple[mixed.Type, ...], ...]  # that Python may have for each leaf

    @property
    def mixed(self) -> list[int]:
        """The leaves that need a tag beside each number, to tell its type."""
        return [number for number, types in enumerate(self.types) if types[1:]]


class Rows(Unusable):
    """`count` items, as the first rows of a column for each of their leaves."""

    reason = "a list that a compiled loop has built cannot be used so. Take np.array of it first."

    def __init__(
        self, form: Form, columns: Sequence[Buffer], count: int | Array, tags: dict[int, Array]
    ) -> None:
        self.form, self.columns, self.tags = form, columns, tags
        self.count = form.least if form.least == form.most else count

    def item(self, index: Any) -> object:
        place = self._place(index)
        return self._unflatten([column[place] for column in self._arrays()], place)

    def with_item(self, index: Any, value: object) -> Rows:
        """For lists of numbers only, since an array would be shared with its other names."""
        if not (self.form.tree.is_leaf() and is_scalar(value)) or self.form.slots[0].type.shape:
            raise refusal("a traced index can set only numbers in a list. Use an array for it.")
        types = mixed.in_order({*self.form.types[0], *mixed.cases_of(value)})
        slot, place = _common([self.form.slots[0], slot_of(value)], types), self._place(index)
        column, dtype = self._arrays()[0], slot.type.dtype
        column = mixed.held(column, dtype).astype(dtype).at[place].set(mixed.held(value, dtype))
        form = self.form._replace(slots=(slot,), types=(types,))
        tags = {
            n: self.tags_among(n, types).at[place].set(mixed.tag_of(value, types))
            for n in form.mixed
        }
        return Rows(form, [Buffer(column, True)], self.count, tags)

    def tags_among(self, number: int, types: Sequence[mixed.Type]) -> Array:
        """The tags of one column, as places in other `types`."""
        own = self.form.types[number]
        places = np.array([types.index(type) for type in own] or [0], np.int8)
        if number not in self.tags:
            return xp.full(len(View(self.columns[number])), places[0])
        return self.tags[number] if own == types else xp.asarray(places)[self.tags[number]]

    def part(self, span: slice) -> Rows:
        columns = [column[span] for column in self.trimmed()]
        count = columns[0].shape[0]
        form = self.form._replace(least=0, most=None)
        if isinstance(count, int):
            form = form._replace(least=count, most=count, capacity=count)
        else:
            room = [xp.zeros((form.capacity, *x.shape[1:]), x.dtype) for x in columns]
            columns = [x.at[:count].set(rows) for x, rows in zip(room, columns, strict=True)]
        buffers = [
            fresh(x, True, [View(c)]).buffer for x, c in zip(columns, self.columns, strict=True)
        ]
        tags = {
            n: xp.zeros(form.capacity, np.int8).at[:count].set(tags[: self.count][span])
            for n, tags in self.tags.items()
        }
        return Rows(form, buffers, count if isinstance(count, int) else xp.asarray(count), tags)

    def trimmed(self) -> list[Array]:
        return [column[: self.count] for column in self._arrays()]

    def as_array(self) -> Array:
        def stacked(part: Any) -> Array:
            if isinstance(part, dict):
                raise refusal("a list of dicts is no array. Keep a list for each key.")
            if isinstance(part, Array):
                return part
            return mixed.by_types(lambda *parts: xp.stack(parts, 1), list(map(stacked, part)))

        columns = self.trimmed()
        for n, tags in self.tags.items():
            columns[n] = mixed.all_tagged(columns[n], tags[: self.count], self.form.types[n])
        return stacked(self.form.tree.unflatten(columns))

    def items(self) -> list[object]:
        try:
            count = operator.index(self.count)
        except ConcretizationError:
            raise refusal(
                "Python needs the items of this list, but their number depends on traced values. "
                "Take np.array of it first."
            ) from None
        is_known = all(isinstance(c.value, np.ndarray) and c.value.ndim == 1 for c in self.columns)
        if is_known and not self.tags:
            pairs = zip(self.columns, self.form.slots, strict=True)
            columns = [c.value[:count].tolist() if s.weak else c.value[:count] for c, s in pairs]
            return list(map(self.form.tree.unflatten, zip(*columns, strict=True)))
        return [self.item(index) for index in range(count)]

    def _arrays(self) -> list[Array]:
        this_run().count_operation()
        return [View(column).read(True) for column in self.columns]

    def _place(self, index: Any) -> Any:
        if isinstance(self.count, int) and isinstance(index, int):
            return range(self.count)[index]
        if isinstance(self.count, int) and self.count == self.form.capacity:
            return index
        place = xp.where(index < 0, index + self.count, index)
        message = "the index is out of range for this list."
        return _checked(place, (place >= 0) & (place < self.count), message, IndexError)

    def _unflatten(self, rows: Sequence[Array], place: Any) -> object:
        leaves = []
        for row, slot, column in zip(rows, self.form.slots, self.columns, strict=True):
            leaves.append(fresh(staging.with_weak(row, slot.weak), False, [View(column)]))
            if row.shape:
                leaves[-1].read_only = _READ_ONLY
        for n, tags in self.tags.items():
            leaves[n] = mixed.tagged(leaves[n], tags[place], self.form.types[n])
        return self.form.tree.unflatten(leaves)


def _checked(count: Array, holds: Array, message: str, error: type[Exception]) -> Array:
    return require(count.astype(float), holds, message, error).astype(int)


def is_scalar(value: object) -> bool:
    return isinstance(value, NUMBERS) and not getattr(value, "shape", ())


def has_rows(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], (Rows, LostItems))


def _split(items: Sequence[Any]) -> tuple[Rows | None, Sequence[Any]]:
    if items and isinstance(items[0], LostItems):
        items[0].refuse()
    return (items[0], items[1:]) if items and isinstance(items[0], Rows) else (None, items)


def length_of(items: Sequence[object]) -> int | Array:
    rows, rest = _split(items)
    count = len(rest) if rows is None else rows.count + len(rest)
    return staging.with_weak(count, True) if isinstance(count, Array) else count


def expanded(items: Any) -> Any:
    """A list with plain items in place of any `Rows`; or else `items` itself."""
    if not has_rows(items):
        return items
    rows, rest = _split(items)
    assert rows is not None
    return [*rows.items(), *rest]


def expand(items: list[object]) -> None:
    if has_rows(items):
        this_run().contents(Items, items).value = expanded(items)


def _leaves(item: object) -> tuple[list[Any], PyTreeDef]:
    leaves, tree = tree_flatten(item, has_rows)
    return list(map(lifted, leaves)), tree


def form_of(lists: Sequence[Sequence[object]]) -> list[Form] | None:
    """The form of each, with the same slots; None unless all items are alike, and of numbers."""
    found: list[tuple[PyTreeDef, Sequence[Slot]]] = []
    kinds: list[Sequence[Iterable[mixed.Type]]] = []
    for rows, rest in map(_split, lists):
        found += [] if rows is None else [rows.form[:2]]
        kinds += [] if rows is None else [rows.form.types]
        for leaves, tree in map(_leaves, rest):
            if not leaves or not all(isinstance(x, (View, *NUMBERS)) for x in leaves):
                return None
            if any(staging.is_ragged(getattr(x, "shape", ())) for x in leaves):
                return None
            found.append((tree, list(map(slot_of, leaves))))
            kinds.append([() if isinstance(x, View) else mixed.cases_of(x) for x in leaves])
    if not found or any(tree != found[0][0] for tree, _ in found):
        return None
    columns = [list(set(column)) for column in zip(*(slots for _, slots in found), strict=True)]
    if any(len({s.type if s.type.shape else () for s in column}) > 1 for column in columns):
        return None
    types = tuple(mixed.in_order(set().union(*each)) for each in zip(*kinds, strict=True))
    tree, slots, forms = found[0][0], tuple(map(_common, columns, types)), []
    for rows, rest in map(_split, lists):
        least, most, room = (0, 0, 0) if rows is None else rows.form[2:5]
        most = None if most is None else most + len(rest)
        forms.append(Form(tree, slots, least + len(rest), most, max(room, most or 0), types))
    return forms


def _common(slots: Sequence[Slot], types: Sequence[mixed.Type]) -> Slot:
    """That which holds every number as it is."""
    slot = Slot.common(slots)
    dtype = np.result_type(slot.type.dtype, *(type.dtype for type in types))
    return Slot(ShapedArray(slot.type.shape, dtype), slot.weak)


def slot_of(value: Any) -> Slot:
    is_view = isinstance(value, View)
    return Slot(ShapedArray(value.shape, value.dtype), False) if is_view else Slot.of(value)


def sources_of(items: Sequence[object], column: int) -> Iterator[Buffer]:
    """The memory that the items have in one column."""
    rows, rest = _split(items)
    if rows is not None:
        yield rows.columns[column]
    leaves = (_leaves(item)[0][column] for item in rest)
    yield from (leaf.buffer for leaf in leaves if isinstance(leaf, View))


def packed(items: Sequence[object], form: Form, stored: Path) -> list[Array]:
    """The columns of `items` in this form, then their number, and then their tags.

    `stored` has the values of the buffers that do not hold theirs now.
    """
    rows, rest = _split(items)
    count: Any = 0 if rows is None else rows.count
    if rest and form.most is None and rows is not None:
        message = (
            f"a list has grown past the {form.capacity} items that a loop with no bound has room "
            "for. Loop with `for _ in range(bound)` and `break`."
        )
        count = _checked(xp.asarray(count), count + len(rest) <= form.capacity, message, IndexError)

    def extended(column: Array, values: list[Any]) -> Array:
        if len(values) < 2:
            return column.at[count].set(values[0]) if values else column
        return column.at[count : count + len(values)].set(xp.asarray(values, column.dtype))

    leaves, columns, all_tags = [_leaves(item)[0] for item in rest], [], []
    for number, (type, _) in enumerate(form.slots):
        column = xp.zeros((form.capacity, *type.shape), type.dtype)
        if rows is not None:
            buffer = rows.columns[number]
            old = buffer.traceable(stored.get(buffer, buffer.value))
            column = column.at[: len(old)].set(mixed.held(old, type.dtype))
        values = [x[number] for x in leaves]
        values = [
            mixed.settled(x.read(True, stored.get(x.buffer))) if isinstance(x, View) else x
            for x in values
        ]
        columns.append(extended(column, [mixed.held(x, type.dtype) for x in values]))
        if number in form.mixed:
            tags = xp.zeros(form.capacity, np.int8)
            if rows is not None:
                old = rows.tags_among(number, form.types[number])
                tags = tags.at[: len(old)].set(old)
            all_tags.append(extended(tags, [mixed.tag_of(x, form.types[number]) for x in values]))
    return [*columns, xp.asarray(count + len(rest), np.int64), *all_tags]


def rows_of(items: Sequence[object]) -> Rows:
    """All of `items`, as they are now."""
    rows, rest = _split(items)
    if rows is not None and not rest:
        return rows
    if (forms := form_of([items])) is None:
        raise refusal(
            "a traced index or length needs items that are all numbers, or all arrays of one shape "
            "and dtype. Loop over the items themselves, or keep their fields in arrays."
        )
    this_run().count_operation()
    sources = [list(map(View, sources_of(items, n))) for n in range(len(forms[0].slots))]
    arrays = packed(items, forms[0], {})
    columns, (count, *tags) = arrays[: len(sources)], arrays[len(sources) :]
    buffers = [fresh(x, True, views).buffer for x, views in zip(columns, sources, strict=True)]
    return Rows(forms[0], buffers, count, dict(zip(forms[0].mixed, tags, strict=True)))


def grown(
    forms: Sequence[Form], trips: Trips | None, is_one_object: bool, final: np.ndarray | None
) -> tuple[Form, Form]:
    """The form of a list at the top of a loop's body, and after the loop or branch."""
    least, room = min(form.least for form in forms), max(form.capacity for form in forms)
    bounds = [form.most for form in forms if form.most is not None]
    top = most = max(bounds) if len(bounds) == len(forms) else None
    surely = least
    if final is not None and most is not None:
        form = forms[0]._replace(capacity=max(room, int(final) + bounds[2] - bounds[1]))
        top = max(int(final), least + 1)
        return form._replace(least=least, most=top), form._replace(
            least=int(final), most=int(final)
        )
    if trips and most is not None:
        before, start, end = bounds
        if (growth := end - start) > 0:
            most = None if trips.most is None else before + trips.most * growth
            size = _item_size(forms[0])
            is_exact = trips.is_exact and forms[2].least - forms[1].least == growth
            most = None if most is None or (most * size > _MOST_ELEMENTS and not is_exact) else most
            top = None if most is None else most - growth
    if trips and is_one_object and (gain := forms[2].least - forms[1].least) > 0:
        surely += gain * (trips.most if trips.is_exact and trips.most else trips.at_least_once)
    room = max(room, _default_capacity(forms[0]) if most is None else most)
    form = forms[0]._replace(capacity=room)
    return form._replace(least=least, most=top), form._replace(least=surely, most=most)


def _item_size(form: Form) -> int:
    return sum(math.prod(n for n in slot.type.shape if isinstance(n, int)) for slot in form.slots)


def _default_capacity(form: Form) -> int:
    """The room for a list that grows in a loop with no bound: 16 MB of float64, within limits."""
    return min(max(2**21 // max(_item_size(form), 1), 2**10), 2**16)
