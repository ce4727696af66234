"""The routines of flang's run-time library, as loops over the elements that descriptors describe.

Being loops, they take sections of any stride and of lengths that depend on values, and short ones
unroll like any other.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np

from ferrule.frontends.llvm import access, derived_types, library
from ferrule.frontends.llvm import integers as ints
from ferrule.frontends.llvm.arithmetic import call, number, quotient, test
from ferrule.frontends.llvm.descriptors import (
    ALLOCATABLE,
    ATTRIBUTE,
    AXES,
    AXIS,
    Described,
    Indices,
    all_of,
    assign_elements,
    chosen,
    constant,
    each,
    equal,
    is_true,
    new,
    of_integers,
    read,
    require_conforming,
    strides_of,
    write,
)
from ferrule.frontends.llvm.graph import INDEX, UnreadableError
from ferrule.frontends.llvm.integers import Comparison, Integer
from ferrule.frontends.llvm.library import Routine
from ferrule.frontends.llvm.machine import Machine
from ferrule.frontends.llvm.syntax import POINTER, Instruction
from ferrule.frontends.llvm.values import (
    NULL,
    Dtype,
    Pointer,
    Value,
)

_ROUTINES: list[tuple[re.Pattern[str], Routine]] = []
_KIND = r"(?:Real|Integer|Logical)?_?\d*"


def find(name: str) -> Routine | None:
    for pattern, routine in _ROUTINES:
        if found := pattern.fullmatch(name):
            return functools.partial(routine, *found.groups())
    return None


def _named(pattern: str) -> Callable[[Routine], Routine]:
    """The routine gets the groups of the pattern, then what those of `library` do."""

    def add(routine: Routine) -> Routine:
        _ROUTINES.append((re.compile("_FortranA" + pattern), routine))
        return routine

    return add


# --- Assignment and allocation


@_named("Assign(?:Temporary)?")
def _assign(m: Machine, _: Instruction, to: Value, origin: Value, *rest: Value) -> None:
    target, source = read(m, to), read(m, origin)
    fits: ints.Truth = True
    if access.load_scalar(m, to, access.BYTE, ATTRIBUTE) == ALLOCATABLE and source.extents:
        pairs = zip(target.extents, source.extents, strict=True)
        fits = all_of(m, [target.is_allocated, *(equal(m, *pair) for pair in pairs)])
    if fits is True:
        require_conforming(m, target.extents, source.extents)
        assign_elements(target, source)
    else:
        old, lower = target.base, chosen(m, fits, target.lower, source.lower)
        target = new(target, source.extents)._replace(lower=lower)
        assign_elements(target, source)
        library.free(m, None, old)
        write(to, target)
    derived_types.copy_components(target, derived_types.type_of(source, origin))


@_named("CopyInAssign")
def _copy_in(m: Machine, _: Instruction, temporary: Value, origin: Value, *rest: Value) -> None:
    source = read(m, origin)
    assign_elements(new(source, source.extents, temporary), source)


@_named("CopyOutAssign")
def _copy_out(m: Machine, _: Instruction, variable: Value, temporary: Value, *rest: Value) -> None:
    source = read(m, temporary)
    if variable != NULL:
        assign_elements(read(m, variable), source)
    library.free(m, None, source.base)


@_named("(?:Allocatable|Pointer)SetBounds")
def _set_bounds(
    m: Machine, _: Instruction, to: Value, axis: int, lower: Value, upper: Value
) -> None:
    extent = ints.maximum(m.g, number(upper) - number(lower) + 1, 0)
    for part, value in enumerate((lower, extent)):
        access.store_scalar(m, to, INDEX, value, AXES + AXIS * axis + 8 * part)


@_named("(?:Allocatable|Pointer)Allocate")
def _allocate(m: Machine, instruction: Instruction, to: Value, *rest: Value) -> int:
    array = read(m, to)
    write(to, new(array, array.extents)._replace(lower=array.lower))
    _initialise(m, instruction, to)
    return 0


@_named("(?:Allocatable|Pointer)AllocateSource")
def _allocate_as(
    m: Machine, instruction: Instruction, to: Value, origin: Value, *rest: Value
) -> int:
    _allocate(m, instruction, to)
    assign_elements(array := read(m, to), read(m, origin))
    derived_types.copy_components(array, derived_types.type_of(array, to))
    return 0


@_named("(?:Allocatable|Pointer)ApplyMold")
def _apply_mold(m: Machine, _: Instruction, to: Value, origin: Value, *rest: Value) -> None:
    target, mold = read(m, to), read(m, origin)
    write(to, (mold if mold.extents else target)._replace(base=NULL))


@_named("Initialize")
def _initialise(m: Machine, _: Instruction, descriptor: Value, *rest: Value) -> None:
    array = read(m, descriptor)
    derived_types.set_defaults(array, derived_types.type_of(array, descriptor))


_named("DestroyWithoutFinalization")(lambda *_: None)


@_named("Destroy")
def _destroy(m: Machine, _: Instruction, descriptor: Value, *rest: Value) -> None:
    derived_types.require_no_final(read(m, descriptor), descriptor)


@_named("(?:Allocatable|Pointer)Deallocate")
def _deallocate(m: Machine, _: Instruction, to: Value, *rest: Value) -> int:
    derived_types.require_no_final(read(m, to), to)
    library.free(m, None, access.load_scalar(m, to, POINTER))
    access.store_scalar(m, to, POINTER, NULL)
    return 0


_named("IsContiguous")(lambda m, _, x: read(m, x).is_contiguous)
_named("Size")(lambda m, _, x, *rest: read(m, x).size)
_named("SizeDim")(lambda m, _, x, dim, *rest: read(m, x).extents[constant(dim, "dim") - 1])
_named("LboundDim")(lambda m, _, x, dim, *rest: read(m, x).lower[constant(dim, "dim") - 1])


# --- Reductions


def _arithmetic(m: Machine, name: str, a: Value, b: Value) -> Value:
    if isinstance(a, (int, ints.Sum)):
        return a + b if name == "add" else ints.product(m.g, a, b)
    return call(m.g, name, a, b)


def _converted(m: Machine, x: Value, source: Dtype, dtype: Dtype) -> Value:
    if source.kind == "i":
        x = ints.signed(m.g, x, 8 * source.itemsize)
        return x if dtype.kind == "i" else m.g.convert(ints.term(m.g, x), dtype)
    return m.g.convert(x, dtype)


def _fold(
    m: Machine,
    dtypes: Sequence[Dtype],
    first: Sequence[Value],
    extents: Indices,
    step: Callable[..., Sequence[Value]],
) -> list[Value]:
    """The last of `totals = step(indices, *totals)`."""
    cell = library.allocate(m, 8 * len(first))

    def load() -> list[Value]:
        return [access.load_scalar(m, cell, dtype, 8 * n) for n, dtype in enumerate(dtypes)]

    def store(values: Sequence[Value]) -> None:
        for n, (dtype, value) in enumerate(zip(dtypes, values, strict=True)):
            is_float = dtype.kind == "f" and isinstance(value, (int, float))
            access.store_scalar(m, cell, dtype, dtype.type(value) if is_float else value, 8 * n)

    store(first)
    each(m, extents, lambda at: store(step(at, *load())))
    totals = load()
    library.free(m, None, cell)
    return totals


def _reduced(
    name: str, x: Described, mask: Described | None, backwards: bool = False
) -> list[Value]:
    """The value of a reduction. An extreme is followed by where it is, counted from 1."""
    m, g, dtype = x.m, x.m.g, x.dtype

    def masked(step: Callable[..., Sequence[Value]]) -> Callable[..., Sequence[Value]]:
        def guarded(at: Indices, *totals: Value) -> Sequence[Value]:
            return chosen(m, mask is None or is_true(mask, at), step(at, *totals), totals)

        return guarded

    if name in ("All", "Any", "Count"):
        (count,) = _fold(
            m, [INDEX], [0], x.extents, lambda at, n: [n + ints.from_truth(g, is_true(x, at))]
        )
        if name == "Count":
            return [count]
        return [equal(m, count, x.size) if name == "All" else ints.negation(g, equal(m, count, 0))]
    if name in ("Sum", "Product"):
        op = "add" if name == "Sum" else "multiply"
        step = masked(lambda at, total: [_arithmetic(m, op, total, x.get(at))])
        return _fold(m, [dtype], [int(name == "Product")], x.extents, step)
    if name == "Norm2":  # in units of the largest element, so that no square overflows

        def larger(at: Indices, top: Value) -> list[Value]:
            return [call(g, "fmax", top, call(g, "absolute", x.get(at)))]

        (top,) = _fold(m, [dtype], [0], x.extents, larger)
        unit = call(g, "ldexp", dtype.type(0.5), ints.term(g, library.split_float(g, top)[1]))

        def add_square(at: Indices, total: Value) -> list[Value]:
            scaled = call(g, "divide", x.get(at), unit)
            return [call(g, "add", total, call(g, "multiply", scaled, scaled))]

        (total,) = _fold(m, [dtype], [0], x.extents, add_square)
        is_zero = test(g, "equal", total, dtype.type(0))
        return [library.where(g, is_zero, total, call(g, "multiply", unit, call(g, "sqrt", total)))]

    relation = {"Max": ("gt", "ge"), "Min": ("lt", "le")}[name[:3]][backwards]

    def better(at: Indices, best: Value, *place: Value) -> Sequence[Value]:
        value = x.get(at)
        if dtype.kind == "i":
            wins = ints.compare(g, Comparison(relation, False, 8 * x.length, value, best))
        else:
            ends_nan = ints.conjunction(g, test(g, "isnan", best), test(g, "equal", value, value))
            wins = ints.disjunction(g, test(g, ints.NAMES[relation], value, best), ends_nan)
        wins = ints.disjunction(g, wins, equal(m, place[0], 0))
        return chosen(m, wins, [value, *(i + 1 for i in at)], [best, *place])

    limits, rank = (np.iinfo if dtype.kind == "i" else np.finfo)(dtype), len(x.extents)
    worst = limits.min if name.startswith("Max") else limits.max
    return _fold(m, [dtype, *[INDEX] * rank], [worst, *[0] * rank], x.extents, masked(better))


def _mask(m: Machine, descriptor: Value) -> Described | None:
    return None if descriptor == NULL else read(m, descriptor)


def _along(
    name: str,
    result: Value,
    like: Described,
    x: Described,
    dim: Value,
    mask: Described | None,
    backwards: bool = False,
) -> None:
    axis = constant(dim, "dim") - 1

    def line(array: Described, at: Indices) -> Described:
        if not array.extents:
            return array
        base = array.at([*at[:axis], 0, *at[axis:]])
        return array._replace(
            base=base, extents=[array.extents[axis]], strides=[array.strides[axis]]
        )

    def element(at: Indices) -> None:
        value = _reduced(name, line(x, at), mask and line(mask, at), backwards)["loc" in name]
        out.set(at, ints.from_truth(x.m.g, value) if name in ("All", "Any") else value)

    out = new(like, [*x.extents[:axis], *x.extents[axis + 1 :]], result)
    each(x.m, out.extents, element)


@_named(f"(Sum|Product|Maxval|Minval|Norm2|All|Any|Count){_KIND}")
def _reduce(name: str, m: Machine, _: Instruction, x: Value, *rest: Value) -> Value:
    return _reduced(name, read(m, x), _mask(m, rest[3]) if rest[3:] else None)[0]


@_named("(Sum|Product|Maxval|Minval|Norm2|All|Any|Count)Dim")
def _reduce_along(
    name: str, m: Machine, _: Instruction, result: Value, x: Value, dim: Value, *rest: Value
) -> None:
    array, has_mask = read(m, x), name in ("Sum", "Product", "Maxval", "Minval")
    like = of_integers(array, rest[0]) if name == "Count" else array
    _along(name, result, like, array, dim, _mask(m, rest[2]) if has_mask else None)


@_named(f"(Maxloc|Minloc)(Dim|{_KIND})")
def _locate(
    name: str,
    how: str,
    m: Machine,
    _: Instruction,
    result: Value,
    x: Value,
    kind: int,
    *rest: Value,
) -> None:
    array, mask, backwards = read(m, x), _mask(m, rest[-2]), bool(constant(rest[-1], "back"))
    if how == "Dim":
        _along(name, result, of_integers(array, kind), array, rest[0], mask, backwards)
        return
    out = new(of_integers(array, kind), [len(array.extents)], result)
    for axis, index in enumerate(_reduced(name, array, mask, backwards)[1:]):
        out.set([axis], index)


def _dot(x: Described, y: Described, dtype: Dtype) -> Value:
    m = x.m

    def add(at: Indices, total: Value) -> list[Value]:
        factors = (_converted(m, array.get(at), array.dtype, dtype) for array in (x, y))
        return [_arithmetic(m, "add", total, _arithmetic(m, "multiply", *factors))]

    require_conforming(m, x.extents, y.extents)
    return _fold(m, [dtype], [0], x.extents, add)[0]


@_named(r"DotProduct(?:Real|Integer)\d+")
def _dot_product(m: Machine, instruction: Instruction, x: Value, y: Value, *rest: Value) -> Value:
    return _dot(read(m, x), read(m, y), access.dtype_of(instruction.type))


@_named(r"Matmul(Transpose)?(?:(?:Real|Integer)\d+){0,2}")
def _multiply(
    transposes: str | None,
    m: Machine,
    _: Instruction,
    result: Value,
    x: Value,
    y: Value,
    *rest: Value,
) -> None:
    a, b = read(m, x), read(m, y)
    a = a if transposes else _transposed(a)  # so that both are summed over their first axis
    split = len(a.extents) - 1

    def column(array: Described, at: Indices) -> Described:
        return array._replace(base=array.at([0, *at]), extents=array.extents[:1])

    like = max(a, b, key=lambda array: (array.dtype.kind == "f", array.length))
    out = new(like, [*a.extents[1:], *b.extents[1:]], result)
    each(
        m,
        out.extents,
        lambda at: out.set(at, _dot(column(a, at[:split]), column(b, at[split:]), out.dtype)),
    )


# --- Rearranging


def _transposed(x: Described) -> Described:
    return x._replace(extents=x.extents[::-1], strides=x.strides[::-1])


@_named("Transpose")
def _transpose(m: Machine, _: Instruction, result: Value, x: Value, *rest: Value) -> None:
    source = _transposed(read(m, x))
    assign_elements(new(source, source.extents, result), source)


@_named("Spread")
def _spread(
    m: Machine, _: Instruction, result: Value, x: Value, dim: Value, copies: Value, *rest: Value
) -> None:
    source, axis = read(m, x), constant(dim, "dim") - 1
    extents = [*source.extents[:axis], ints.maximum(m.g, number(copies), 0), *source.extents[axis:]]
    source = source._replace(
        extents=extents, strides=[*source.strides[:axis], 0, *source.strides[axis:]]
    )
    assign_elements(new(source, extents, result), source)


@_named("Reshape")
def _reshape(
    m: Machine,
    _: Instruction,
    result: Value,
    x: Value,
    shape: Value,
    pad: Value,
    order: Value,
    *rest: Value,
) -> None:
    if pad != NULL:
        raise UnreadableError("reshape is not read with pad=. Fill the array first")
    source, sizes = read(m, x), read(m, shape)
    axes = list(range(constant(sizes.extents[0], "a rank")))
    out = new(source, [ints.signed(m.g, sizes.get([n]), 8 * sizes.length) for n in axes], result)
    if order != NULL:
        axes = [constant(read(m, order).get([n]), "order") - 1 for n in axes]
    flat = new(source, source.extents)
    assign_elements(flat, source)
    out = out._replace(
        extents=[out.extents[n] for n in axes], strides=[out.strides[n] for n in axes]
    )
    strides = strides_of(m, flat.length, out.extents)[:-1]
    assign_elements(out, flat._replace(extents=out.extents, strides=strides))
    library.free(m, None, flat.base)


@_named("Transfer")
def _transfer(
    m: Machine, _: Instruction, result: Value, x: Value, like: Value, *rest: Value
) -> None:
    source, mold = read(m, x), read(m, like)
    if mold.extents or source.extents or source.length < mold.length:
        raise UnreadableError("transfer is read only from a scalar to a scalar. Write a loop")
    access.copy(m, new(mold, [], result).base, source.base, mold.length)


@_named("(Cshift|Eoshift)(Vector)?")
def _shift(
    name: str,
    is_vector: str | None,
    m: Machine,
    _: Instruction,
    result: Value,
    x: Value,
    by: Value,
    *rest: Value,
) -> None:
    g, source, is_circular = m.g, read(m, x), name == "Cshift"
    axis = 0 if is_vector else constant(rest[not is_circular], "dim") - 1
    boundary = None if is_circular else _mask(m, rest[0])
    if not is_vector:
        shifts = read(m, by)
        if shifts.extents:
            raise UnreadableError(f"{name.lower()} is read only with one shift. Write a loop")
        by = ints.signed(g, shifts.get(), 8 * shifts.length)
    out, length = new(source, source.extents, result), source.extents[axis]
    by = _modulo(m, number(by), ints.maximum(g, length, 1)) if is_circular else number(by)

    def part(start: Integer, stop: Integer, offset: Integer | None) -> None:
        def element(at: Indices) -> None:
            to = [*at[:axis], at[axis] + start, *at[axis + 1 :]]
            if offset is not None:
                out.copy(to, source, [*to[:axis], to[axis] + offset, *to[axis + 1 :]])
            elif boundary is not None:
                out.copy(to, boundary, [*to[:axis], *to[axis + 1 :]])
            else:
                out.set(to, 0 if out.dtype.kind == "i" else out.dtype.type(0))

        each(m, [*out.extents[:axis], stop - start, *out.extents[axis + 1 :]], element)

    first, last = (ints.minimum(g, ints.maximum(g, end, 0), length) for end in (-by, length - by))
    part(0, first, None)
    part(first, last, by)
    part(last, length, by - length if is_circular else None)


# --- Scalars


def _modulo(m: Machine, a: Integer, b: Integer, bits: int = 64) -> Integer:
    g, remainder = m.g, quotient(m, "srem", a, b, bits)
    below, above = (ints.against_zero(g, x, remainder) for x in ("lt", "gt"))
    is_negative = ints.against_zero(g, "lt", b, bits)
    is_opposed = m.choose(is_negative, lambda: above, lambda: below)
    return m.choose(is_opposed, lambda: remainder + b, lambda: remainder)


@_named(r"(Mod|Modulo)Real\d")
def _real_remainder(
    name: str, m: Machine, _: Instruction, a: Value, b: Value, *rest: Value
) -> Value:
    return call(m.g, "fmod" if name == "Mod" else "remainder", number(a), number(b))


@_named(r"(Exponent|Fraction|Spacing)\d(?:_\d)?")
def _model(name: str, m: Machine, _: Instruction, x: Value) -> Value:
    g, x = m.g, number(x)
    fraction, exponent = library.split_float(g, x)
    if name != "Spacing":
        return fraction if name == "Fraction" else exponent
    limits = np.finfo(x.dtype)
    gap = call(g, "maximum", call(g, "ldexp", limits.epsneg, ints.term(g, exponent)), limits.tiny)
    return library.where(g, test(g, "equal", x, x.dtype.type(0)), limits.tiny, gap)


_named(r"Scale\d")(library.scaled)
_named(r"FPow\d+[ik]")(library.integer_power)
_named(r"[cz]pow[ik]")(functools.partial(library.of_complex, "power"))
_named(r"ErfcScaled\d")(
    lambda m, _, x: m.g.apply(library.special("erfcx"), number(x).dtype, number(x))
)


@_named("CharacterCompareScalar1")
def _compare_text(m: Machine, _: Instruction, a: Value, b: Value, *lengths: Value) -> int:
    counts = [constant(length, "the length of a text") for length in lengths]

    def text(pointer: Pointer, count: int) -> bytes:
        codes = (access.load_scalar(m, pointer, access.BYTE, n) for n in range(count))
        return bytes(constant(code, "a text") % 256 for code in codes).ljust(max(counts))

    first, second = map(text, (a, b), counts)
    return (first > second) - (first < second)
