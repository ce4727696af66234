"""Cholesky's factorisation, LU with partial pivoting, and substitution."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator

from ferrule.backends.cpu.library.small.numbers import (
    Number,
    choose,
    larger,
    least_normal,
    one_or_nan,
    power_below,
    precision,
    smaller,
)
from ferrule.backends.cpu.library.small.writing import Index, Line, Matrix, Routine, Stack, Variable
from ferrule.backends.cpu.math.lanes import Lanes, where
from ferrule.backends.llvm.builder import I32, Type
from ferrule.primitives.linalg.scaling import ordinary_reach


def plus_products(
    r: Routine, start: Number, x: Line, y: Line, first: Index, stop: Index, conjugate: bool = False
) -> Number:
    """`start + x @ y` over a range of indices, perhaps with the `conjugate` of `y`."""
    total = [Variable(part) for part in start.parts]
    for k in r.range(first, stop):
        so_far, factor = Number(*(part.value for part in total)), y.get(k)
        parts = so_far.plus(x.get(k), factor.conj() if conjugate else factor).parts
        for variable, part in zip(total, parts, strict=True):
            variable.value = part
    return Number(*(part.value for part in total))


def cholesky(r: Routine) -> None:
    (source, result), (n,) = r.stacks, r.sizes
    a, verdict = r.read(source, n, n), Variable(r.real(1))
    for j in r.range(0, n):
        above = a.row(j)
        for i in r.range(j, n):
            row = a.row(i)
            row.set(j, -plus_products(r, -row.get(j), row, above, 0, j, conjugate=True))
        square = above.get(j).re
        verdict.value = where((square > 0) & (square < math.inf), verdict.value, math.nan)
        root, column = square.sqrt(), a.column(j)
        above.set(j, root)
        for i in r.range(j + 1, n):
            column.set(i, column.get(i) / root)
    r.keep_triangle(a, True, verdict.value)
    r.write(result, a)


def lu(r: Routine) -> None:
    """If it has a third result, that is for the scales of the rows."""
    (source, factors, pivots, *scaled), (m, n) = r.stacks, r.sizes
    a, verdict = r.read(source, m, n), Variable(r.real(1))
    scales = r.matrix(1, m, parts=1) if scaled else None
    for i in r.range(0, m):
        row = a.row(i)
        largest = r.largest(row, 0, n)
        verdict.value *= one_or_nan(largest)
        if scales:
            scales.top.set(i, _scale_row(r, row, n, largest))
    for k in r.range(0, m.intrinsic("smin", n)):
        chosen = _largest_below(r, a.column(k), k, m)
        for lane in r.range(0, r.items):
            pivot = lane.wrap(r.f.extract(chosen.value, lane.value))
            place = r.f.offset(r.item(pivots, lane), "i32", k.value)
            r.f.store(pivot.cast("trunc", "i32").value, place)
            r.exchange_rows(a, k, pivot.cast("sext", "i64"), lane)
        top = a.row(k)
        # Under a zero pivot there are only zeros, and nothing to eliminate.
        divisor = choose(top.get(k).size().differs(0), top.get(k), 1)
        for i in r.range(k + 1, m):
            row = a.row(i)
            multiplier = row.get(k) / divisor
            row.set(k, multiplier)
            for j in r.range(k + 1, n):
                row.set(j, row.get(j).plus(-multiplier, top.get(j)))
    r.write(factors, a, verdict.value)
    if scales:
        r.write(scaled[0], scales, verdict.value)


def _largest_below(r: Routine, column: Line, k: Lanes, stop: Lanes) -> Lanes:
    """The first of the largest entries from `k` on, as LAPACK measures them."""
    position, largest = Variable(r.spread(k)), Variable(r.real(0))
    for i in r.range(k, stop):
        size = functools.reduce(operator.add, map(abs, column.get(i).parts))
        position.value = where(size > largest.value, r.spread(i), position.value)
        largest.value = larger(size, largest.value)
    return position.value


def _scale_row(r: Routine, row: Line, n: Lanes, largest: Lanes) -> Lanes:
    """Multiplies a row by the power of 2 that `scaling.row_scales` describes, and gives that."""
    reach, scale = 2.0 ** ordinary_reach(largest.format.max_exponent + 1), Variable(r.real(1))
    with r.when_any((largest >= 2 * reach) | (largest < 1 / reach), rare=True):
        smallest, tiny = Variable(largest), least_normal(largest)
        for j in r.range(0, n):
            size = row.get(j).size()
            smallest.value = where(size > 0, smaller(size, smallest.value), smallest.value)
        power = power_below(largest).at_least(tiny)
        room = (tiny / precision(largest) / power_below(smallest.value)).at_most(1)
        scale.value = larger(power.at_least(1 / reach).at_most(reach) / power, room)
        r.scale(row, 0, n, scale.value)
    return scale.value


# --- Solving. The lanes hold different matrices, or else different columns beside one matrix.


def given(r: Routine, stack: Stack, height: Lanes, width: Index, parts: int) -> Matrix:
    if r.items > 1:
        return r.read(stack, height, width, parts)
    return Matrix(
        Line(r, stack.start, 1, Type(r.type.scalar), parts), width, height, r.index(width)
    )


def right_sides(r: Routine, n: Lanes, width: Lanes) -> Iterator[Matrix]:
    """A loop over pieces of the last operand. What its body leaves of each goes to the result."""
    *_, source, result = r.stacks
    if r.items > 1:
        yield (x := r.read(source, n, width))
        r.write(result, x)
        return
    f, (scalar, lanes), parts, x = r.f, r.type, r.parts, r.matrix(n, 1)
    b, solution = (given(r, stack, n, width, parts) for stack in (source, result))
    for start in r.range(0, width, lanes):
        first = start.intrinsic("smin", width - lanes)  # The last piece overlaps the one before.
        for i in r.range(0, n):
            run = f.load(b.row(i).place(first), Type(scalar, parts * lanes))
            apart = (f.shuffle(run, None, range(k, parts * lanes, parts)) for k in range(parts))
            x.top.set(i, Number(*(Lanes(f, part) for part in apart)))
        yield x
        for i in r.range(0, n):
            z = x.top.get(i)
            order = (lane + k * lanes for lane in range(lanes) for k in range(parts))
            run = f.shuffle(z.re.value, z.im.value, order) if z.im else z.re.value
            f.store(run, solution.row(i).place(first))


def oriented(
    r: Routine, a: Matrix, x: Matrix, transpose: Lanes, backward: Lanes
) -> tuple[Matrix, Matrix]:
    """Transposing and reversing only change the steps, so one loop serves every triangle."""
    n = a.height
    first, sign = where(backward, n - 1, 0), where(backward, r.index(-1), 1)
    across, down = where(transpose, n, 1) * sign, where(transpose, 1, n) * sign
    a = Matrix(a.top._replace(start=a.row(first).place(first), step=across), down, n, n)
    return a, x._replace(top=x.row(first), down=x.width * sign)


def _substitute(
    r: Routine, a: Matrix, x: Matrix, transpose: Lanes, backward: Lanes, unit: Lanes
) -> None:
    a, x = oriented(r, a, x, transpose, backward)
    for i in r.range(0, a.height):
        row = a.row(i)
        for j in r.range(0, x.width):
            column = x.column(j)
            rest = -plus_products(r, -column.get(i), row, column, 0, i)
            column.set(i, rest)
            with r.when_any(~unit):
                column.set(i, rest / row.get(i))


def _swap(r: Routine, x: Matrix, pivots: Stack, count: Lanes, undo: Lanes) -> None:
    for lane in r.range(0, r.items):
        item = r.item(pivots, lane)
        for step in r.range(0, count):
            k = where(undo, count - 1 - step, step)
            pivot = Lanes(r.f, r.f.load(r.f.offset(item, "i32", k.value), I32)).cast("zext", "i64")
            r.exchange_rows(x, k, pivot.intrinsic("umin", x.height - 1), lane)


def triangular_solve(r: Routine) -> None:
    n, width, *flags = r.sizes
    lower, transpose, unit = (flag.differs(0) for flag in flags)
    a = given(r, r.stacks[0], n, n, r.parts)
    for x in right_sides(r, n, width):
        _substitute(r, a, x, transpose, lower.equals(transpose), unit)


def swap_rows(r: Routine) -> None:
    n, width, count, undo = r.sizes
    for x in right_sides(r, n, width):
        _swap(r, x, r.stacks[0], count, undo.differs(0))


def solve(r: Routine, transpose: bool) -> None:
    """From the results of `lu`."""
    (factors, pivots, row_scales, *_), (n, width) = r.stacks, r.sizes
    a, scales = given(r, factors, n, n, r.parts), given(r, row_scales, n, 1, 1).top
    flipped = r.index(transpose).differs(0)

    def scale(x: Matrix) -> None:
        for i in r.range(0, n):
            r.scale(x.row(i), 0, x.width, scales.get(i).re)

    for x in right_sides(r, n, width):
        if not transpose:
            scale(x)
            _swap(r, x, pivots, n, flipped)
        for stage in r.range(0, 2):
            _substitute(r, a, x, flipped, stage.differs(0), stage.equals(transpose))
        if transpose:
            _swap(r, x, pivots, n, flipped)
            scale(x)
