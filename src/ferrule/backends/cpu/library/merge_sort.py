"""A stable merge sort of 64-bit keys, in machine code.

It moves entries, each a key and its first position. A processor cannot predict comparisons of
unsorted data, so in merging they only feed arithmetic.
"""

from __future__ import annotations

from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import I32, I64, PTR, Function, Module, Type, Value, constant

_ENTRY = Type("i64", 2)
# Up to here, comparing every key with every other, a vector at a time, is faster than merging.
_LONGEST_RANKED = 32
_KEYS = Type("i64", 8)
_ZERO, _ONE = constant(0, I64), constant(1, I64)


@link.once
def compiled_argsort() -> link.Library:
    """`argsort(keys, order, entries, spare, n)`. The two scratch arrays hold `n` entries each."""
    module = Module()
    _write_sort(module.function("sort_run", "void", [PTR, PTR, PTR, I64, I64]))
    f = module.function("argsort", "i32", [PTR] * 4 + [I64], internal=False)
    keys, order, entries, spare, n = f.parameters
    with f.when(f.compare("icmp sgt", n, constant(_LONGEST_RANKED, I64))):
        least, span = _extent(f, keys, n)
        with f.when(f.compare("icmp ult", span, f.binary("add", n, n))):
            _counting_sort(f, keys, order, spare, n, least, f.binary("add", span, _ONE))
            f.ret(constant(0, I32))
    f.call("sort_run", None, keys, entries, spare, _ZERO, n)
    _write_positions(f, entries, order, n)
    f.ret(constant(0, I32))
    return link.load(link.compile_object(module.text()), {}, ["argsort"])


@link.once
def compiled_stages() -> link.Library:
    """The stages of one long sort, each of which threads can take in pieces.

    - `sort_piece(keys, start, entries, spare, n)`, where `*start` is the first key's position
    - `merge_halves(entries, merged, n)`
    - `argsort(keys, entries, order, merged, n, padded)` merges the last halves, and reads no key
    """
    module = Module()
    _write_sort(module.function("sort_run", "void", [PTR, PTR, PTR, I64, I64]))
    f = module.function("sort_piece", "i32", [PTR] * 4 + [I64], internal=False)
    keys, place, entries, spare, n = f.parameters
    start = f.load(place, I64)
    back = f.binary("sub", _ZERO, start)
    wholes = f.offset(keys, "i64", back), _entry(f, entries, back), _entry(f, spare, back)
    f.call("sort_run", None, *wholes, start, f.binary("add", start, n))
    f.ret(constant(0, I32))
    f = module.function("merge_halves", "i32", [PTR, PTR, I64], internal=False)
    entries, merged, n = f.parameters
    _merge(f, entries, merged, _ZERO, f.binary("lshr", n, _ONE), n)
    f.ret(constant(0, I32))
    f = module.function("argsort", "i32", [PTR] * 4 + [I64] * 2, internal=False)
    _, entries, order, merged, n, padded = f.parameters
    f.call("merge_halves", I32, entries, merged, padded)
    _write_positions(f, merged, order, n)
    f.ret(constant(0, I32))
    exports = ["sort_piece", "merge_halves", "argsort"]
    return link.load(link.compile_object(module.text()), {}, exports)


def _write_positions(f: Function, entries: Value, order: Value, n: Value) -> None:
    with f.count(0, n) as i:
        f.store(_word(f, _entry(f, entries, i), 1), f.offset(order, "i64", i))


@link.once
def compiled_least() -> link.Library:
    """`least(keys, order, kept, places, entries, spare, n, k)`: the first `k` of `argsort`.

    Keys below the `k`th least so far are kept as candidates. Whenever there are `2 * k`, which is
    the length of each scratch array and at most `n`, they are sorted and half are dropped.
    """
    module = Module()
    _write_sort(module.function("sort_run", "void", [PTR, PTR, PTR, I64, I64]))
    _write_shortlist(module.function("shortlist", "i64", [PTR] * 4 + [I64] * 2))
    f = module.function("least", "i32", [PTR] * 6 + [I64] * 2, internal=False)
    keys, order, kept, places, entries, spare, n, k = f.parameters
    count, bar, most = f.alloca(I64), f.alloca(I64), f.binary("add", k, k)

    def keep(i: Value) -> None:
        place = _add_to(f, count, 0, _ONE)
        f.store(_word(f, keys, i), f.offset(kept, "i64", place))
        f.store(i, f.offset(places, "i64", place))

    def shortlist() -> None:
        f.store(f.call("shortlist", I64, kept, places, entries, spare, f.load(count, I64), k), bar)
        f.store(k, count)

    f.store(_ZERO, count)
    with f.count(0, most) as i:
        keep(i)
    shortlist()
    with f.count(most, n) as i:
        is_candidate = f.compare("icmp slt", _word(f, keys, i), f.load(bar, I64))
        with f.when(is_candidate, rare=True):
            keep(i)
            with f.when(f.compare("icmp eq", f.load(count, I64), most)):
                shortlist()
    shortlist()
    with f.count(0, k) as i:
        f.store(_word(f, places, i), f.offset(order, "i64", i))
    f.ret(constant(0, I32))
    return link.load(link.compile_object(module.text()), {}, ["least"])


def _write_shortlist(f: Function) -> None:
    """Put the least `k` candidates first, in order, and give the last of them."""
    kept, places, entries, spare, count, k = f.parameters
    f.call("sort_run", None, kept, entries, spare, _ZERO, count)
    with f.count(0, k) as i:
        f.store(_word(f, places, _word(f, _entry(f, entries, i), 1)), f.offset(spare, "i64", i))
    with f.count(0, k) as i:
        f.store(_word(f, _entry(f, entries, i), 0), f.offset(kept, "i64", i))
        f.store(_word(f, spare, i), f.offset(places, "i64", i))
    f.ret(_word(f, kept, f.binary("sub", k, _ONE)))


def _word(f: Function, words: Value, index: Value | int) -> Value:
    return f.load(f.offset(words, "i64", index), I64)


def _entry(f: Function, entries: Value, index: Value) -> Value:
    return f.offset(entries, str(_ENTRY), index)


def _put(f: Function, entries: Value, place: Value, key: Value, position: Value) -> None:
    entry = _entry(f, entries, place)
    f.store(key, entry)
    f.store(position, f.offset(entry, "i64", 1))


def _add_to(f: Function, words: Value, index: Value | int, amount: Value) -> Value:
    """Gives what the word was before."""
    before = _word(f, words, index)
    f.store(f.binary("add", before, amount), f.offset(words, "i64", index))
    return before


def _extent(f: Function, keys: Value, n: Value) -> tuple[Value, Value]:
    """The least key, and how far above it the greatest lies, as an unsigned number."""
    extremes = {"smin": f.alloca(I64), "smax": f.alloca(I64)}
    for extreme in extremes.values():
        f.store(_word(f, keys, 0), extreme)
    with f.count(1, n) as i:
        for name, extreme in extremes.items():
            f.store(f.intrinsic(name, f.load(extreme, I64), _word(f, keys, i)), extreme)
    least, greatest = (f.load(extreme, I64) for extreme in extremes.values())
    return least, f.binary("sub", greatest, least)


def _counting_sort(
    f: Function, keys: Value, order: Value, counts: Value, n: Value, least: Value, values: Value
) -> None:
    """Keys from a narrow range, such as labels, are counted and need no comparing."""
    total = f.alloca(I64)
    f.store(_ZERO, total)
    with f.count(0, values) as value:
        f.store(_ZERO, f.offset(counts, "i64", value))
    with f.count(0, n) as i:
        _add_to(f, counts, f.binary("sub", _word(f, keys, i), least), _ONE)
    with f.count(0, values) as value:
        f.store(_add_to(f, total, 0, _word(f, counts, value)), f.offset(counts, "i64", value))
    with f.count(0, n) as i:
        place = _add_to(f, counts, f.binary("sub", _word(f, keys, i), least), _ONE)
        f.store(i, f.offset(order, "i64", place))


def _write_sort(f: Function) -> None:
    """Sort the keys from `start` to `stop` into the same places of `target`."""
    keys, target, spare, start, stop = f.parameters
    n = f.binary("sub", stop, start)
    with f.when(f.compare("icmp sle", n, constant(_LONGEST_RANKED, I64))):
        _sort_by_rank(f, f.offset(keys, "i64", start), _entry(f, target, start), start, n)
        f.ret()
    for falling in (False, True):
        _return_if_monotonic(f, keys, target, start, stop, falling)
    middle = f.binary("add", start, f.binary("lshr", n, _ONE))
    for half in ((start, middle), (middle, stop)):
        f.call(f.name, None, keys, spare, target, *half)
    _merge(f, spare, target, start, middle, stop)


def _return_if_monotonic(
    f: Function, keys: Value, target: Value, start: Value, stop: Value, falling: bool
) -> None:
    """A run that never falls is in order, and one that always falls has only to be reversed."""
    broken, last = f.new_label(), f.binary("sub", stop, _ONE)
    with f.count(start, last) as i:
        pair = _word(f, keys, i), _word(f, keys, f.binary("add", i, _ONE))
        f.leave_if(f.compare("icmp sle" if falling else "icmp sgt", *pair), broken)
    with f.count(start, stop) as i:
        place = f.binary("sub", f.binary("add", start, last), i) if falling else i
        _put(f, target, place, _word(f, keys, i), i)
    f.ret()
    f.start(broken)


def _sort_by_rank(f: Function, keys: Value, target: Value, start: Value, n: Value) -> None:
    """A key goes after all that are smaller, and after the equal ones that were placed before."""
    padded, ranks, placed = (f.alloca(I64, _LONGEST_RANKED) for _ in range(3))
    with f.count(0, n) as i:
        f.store(_word(f, keys, i), f.offset(padded, "i64", i))
        f.store(_ZERO, f.offset(placed, "i64", i))
    smaller = f.alloca(_KEYS)
    with f.count(0, n, _KEYS.lanes) as i:
        own = f.load(f.offset(padded, "i64", i), _KEYS)
        f.store(constant(0, _KEYS), smaller)
        with f.count(0, n) as j:
            is_smaller = f.compare("icmp slt", f.splat(_word(f, keys, j), _KEYS.lanes), own)
            count = f.binary("sub", f.load(smaller, _KEYS), f.cast("sext", is_smaller, "i64"))
            f.store(count, smaller)
        f.store(f.load(smaller, _KEYS), f.offset(ranks, "i64", i))
    with f.count(0, n) as i:
        rank = _word(f, ranks, i)
        place = f.binary("add", rank, _add_to(f, placed, rank, _ONE))
        _put(f, target, place, _word(f, keys, i), f.binary("add", start, i))


def _merge(
    f: Function, source: Value, target: Value, start: Value, middle: Value, stop: Value
) -> None:
    """Merge from both ends at once, which gives the processor two independent chains of work.

    Each end takes as many entries as the left run has, so neither can run out of a run. The right
    run may be one longer, and then one entry is left over, for the middle.
    """
    left_last, right_last = (f.binary("sub", end, _ONE) for end in (middle, stop))

    def is_before(a: Value, b: Value) -> Value:
        return f.compare("icmp slt", *(f.load(_entry(f, source, i), I64) for i in (a, b)))

    def move(origin: Value, place: Value) -> None:
        f.store(f.load(_entry(f, source, origin), _ENTRY), _entry(f, target, place))

    def take(usual: Value, other: Value, is_other: Value, place: Value, onward: str) -> None:
        """Move the entry that one of two cursors points at, and advance that cursor."""
        a, b, taken = f.load(usual, I64), f.load(other, I64), f.cast("zext", is_other, "i64")
        move(f.emit(f"select {is_other}, {b}, {a}, !unpredictable !{{}}", I64), place)
        f.store(f.binary(onward, a, f.binary("xor", taken, _ONE)), usual)
        f.store(f.binary(onward, b, taken), other)

    left, right, left_end, right_end = cursors = [f.alloca(I64) for _ in range(4)]
    for cursor, position in zip(cursors, (start, middle, left_last, right_last), strict=True):
        f.store(position, cursor)
    with f.count(0, f.binary("sub", middle, start)) as i:
        crossed = is_before(f.load(right, I64), f.load(left, I64))
        take(left, right, crossed, f.binary("add", start, i), "add")
        crossed = is_before(f.load(right_end, I64), f.load(left_end, I64))
        take(right_end, left_end, crossed, f.binary("sub", right_last, i), "sub")
    with f.when(f.cast("trunc", f.binary("sub", stop, start), "i1")):
        in_left = f.compare("icmp sle", f.load(left, I64), f.load(left_end, I64))
        move(f.select(in_left, f.load(left, I64), f.load(right, I64)), middle)
