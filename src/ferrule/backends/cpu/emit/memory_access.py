"""Vector loads and stores, in the cheapest form that the distance between lanes allows."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.backends.cpu.passes.vectorize import LARGEST_SHUFFLED_STRIDE
from ferrule.backends.llvm.builder import (
    I32,
    PTR,
    Function,
    Type,
    Value,
    constant,
    in_powers_of_two,
)
from ferrule.backends.llvm.target import target

# The widest vector is four registers of sixteen lanes.
_MOST_WORDS_READ = 64 * LARGEST_SHUFFLED_STRIDE


def _everywhere(lanes: int) -> Value:
    return constant(True, Type("i1", lanes))


def _alignment(type: Type) -> Value:
    return constant(type.bits // 8, I32)


def _reversed(f: Function, vector: Value) -> Value:
    return f.shuffle(vector, None, reversed(range(vector.type.lanes)))


def _known_run(mask: Value) -> list[range]:
    """If `mask` is a constant run of lanes, that run in powers of two; otherwise nothing.

    Before AVX-512, a masked store costs as much as a dozen plain ones on some processors.
    """
    if not mask.text.startswith("<") or "avx512f" in target().processor.features:
        return []
    lanes = [lane for lane, text in enumerate(mask.text.split(",")) if "true" in text]
    if not lanes or lanes[-1] - lanes[0] >= len(lanes):
        return []
    return [
        range(lanes[0] + start, lanes[0] + start + n) for start, n in in_powers_of_two(len(lanes))
    ]


def zeros(f: Function) -> Value:
    """Where a read that is out of range goes instead, which saves a branch or a mask."""
    f.module.declare(f"@zeros = internal constant [{_MOST_WORDS_READ} x i64] zeroinitializer")
    return Value("@zeros", PTR)


def load_run(f: Function, pointer: Value, type: Type, step: int, mask: Value | None) -> Value:
    """Lanes that are `step` elements apart, the first at `pointer`. Masked-off lanes are zero."""
    if step == -1:
        last = f.offset(pointer, type.scalar, 1 - type.lanes)
        return _reversed(f, load_run(f, last, type, 1, mask and _reversed(f, mask)))
    if step == 1:
        if mask is None:
            return f.load(pointer, type)
        name = f"llvm.masked.load.{type.suffix}.p0"
        return f.call(name, type, pointer, _alignment(type), mask, constant(0, type))
    if mask is None and 0 < step <= LARGEST_SHUFFLED_STRIDE:
        # Pieces are loaded whole, the last one ending at the last lane so as not to overrun.
        span = step * (type.lanes - 1) + 1
        result, taken = f.load(pointer, type), [step * lane for lane in range(type.lanes)]
        for start in range(type.lanes, span, type.lanes):
            first = min(start, span - type.lanes)
            piece = f.load(f.offset(pointer, type.scalar, first), type)
            wanted = [step * lane for lane in range(type.lanes)]
            picks = [
                t if w < start else type.lanes + min(w - first, type.lanes - 1)
                for t, w in zip(taken, wanted, strict=True)
            ]
            result, taken = f.shuffle(result, piece, picks), list(range(type.lanes))
        return result
    if mask is not None and has_gathers(type):
        return gather(f, _spaced(f, pointer, type, step), type, mask)
    places = [f.offset(pointer, type.scalar, step * lane) for lane in range(type.lanes)]
    return load_each(f, _diverted(f, places, mask, zeros(f)), type)


def has_gathers(type: Type) -> bool:
    """Whether the processor's own gathers and scatters are worth using.

    Elsewhere LLVM would branch on each lane's mask, which is slow to compile and to run.
    """
    return type.bits >= 32 and "avx512f" in target().processor.features


def _lanes_of(f: Function, vector: Value) -> list[Value]:
    return [f.extract(vector, lane) for lane in range(vector.type.lanes)]


def _diverted(f: Function, places: list[Value], mask: Value | None, other: Value) -> list[Value]:
    if mask is None:
        return places
    return [f.select(*pair, other) for pair in zip(_lanes_of(f, mask), places, strict=True)]


def places_of(f: Function, pointers: Value, mask: Value | None, other: Value) -> list[Value]:
    others = f.splat(other, pointers.type.lanes)
    return _lanes_of(f, pointers if mask is None else f.select(mask, pointers, others))


def load_each(f: Function, places: Sequence[Value], type: Type) -> Value:
    vector = Value("poison", type)
    for lane, place in enumerate(places):
        vector = f.insert(vector, f.load(place, Type(type.scalar)), lane)
    return vector


def _store_each(f: Function, value: Value, places: Sequence[Value]) -> None:
    for element, place in zip(_lanes_of(f, value), places, strict=True):
        f.store(element, place)


def gather(f: Function, pointers: Value, type: Type, mask: Value | None) -> Value:
    if not has_gathers(type):
        return load_each(f, places_of(f, pointers, mask, zeros(f)), type)
    name = f"llvm.masked.gather.{type.suffix}.{pointers.type.suffix}"
    mask = mask or _everywhere(type.lanes)
    return f.call(name, type, pointers, _alignment(type), mask, constant(0, type))


def store_run(f: Function, value: Value, pointer: Value, step: int, mask: Value | None) -> None:
    type = value.type
    if step == -1:
        last = f.offset(pointer, type.scalar, 1 - type.lanes)
        store_run(f, _reversed(f, value), last, 1, mask and _reversed(f, mask))
    elif step != 1 and not has_gathers(type):
        each = [f.offset(pointer, type.scalar, step * lane) for lane in range(type.lanes)]
        _store_each(f, value, _diverted(f, each, mask, f.spare(1)))
    elif mask is None and 1 < step <= LARGEST_SHUFFLED_STRIDE:
        for start in range(0, step * type.lanes, type.lanes):
            places = range(start, start + type.lanes)
            used = constant([place % step == 0 for place in places], Type("i1", type.lanes))
            piece = f.shuffle(value, None, [place // step for place in places])
            store_run(f, piece, f.offset(pointer, type.scalar, start), 1, used)
    elif step != 1:
        scatter(f, value, _spaced(f, pointer, type, step), mask)
    elif mask is None:
        f.store(value, pointer)
    elif pieces := _known_run(mask):
        for lanes in pieces:
            f.store(f.shuffle(value, None, lanes), f.offset(pointer, type.scalar, lanes.start))
    else:
        f.call(f"llvm.masked.store.{type.suffix}.p0", None, value, pointer, _alignment(type), mask)


def scatter(f: Function, value: Value, pointers: Value, mask: Value | None) -> None:
    if not has_gathers(value.type):
        _store_each(f, value, places_of(f, pointers, mask, f.spare(1)))
        return
    name = f"llvm.masked.scatter.{value.type.suffix}.{pointers.type.suffix}"
    f.call(
        name, None, value, pointers, _alignment(value.type), mask or _everywhere(value.type.lanes)
    )


def store_interleaved(f: Function, parts: Sequence[Value], pointer: Value) -> None:
    """Store the first lane of every part, then the second of each, and so on."""
    lanes, scalar = parts[0].type.lanes, parts[0].type.scalar
    for start in range(0, lanes * len(parts), lanes):
        origins = [divmod(position, len(parts)) for position in range(start, start + lanes)]
        piece, taken = parts[0], [lane for lane, _ in origins]
        for number in range(1, len(parts)):
            picks = [
                lanes + lane if part == number else t
                for t, (lane, part) in zip(taken, origins, strict=True)
            ]
            piece, taken = f.shuffle(piece, parts[number], picks), list(range(lanes))
        f.store(piece, f.offset(pointer, scalar, start))


def _spaced(f: Function, pointer: Value, type: Type, step: int) -> Value:
    distances = constant([step * lane for lane in range(type.lanes)], Type("i64", type.lanes))
    return f.offset(pointer, type.scalar, distances)
