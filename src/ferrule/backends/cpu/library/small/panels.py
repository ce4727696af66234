"""Real matrices of up to a few hundred rows, with neighbouring entries of one matrix in the lanes.

At these sizes LAPACK's threads gain little, and they spin on the cores that ours then need.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from ferrule.backends.cpu.library.small.elimination import given, oriented, right_sides
from ferrule.backends.cpu.library.small.numbers import larger, normaliser
from ferrule.backends.cpu.library.small.writing import Index, Line, Routine, Variable
from ferrule.backends.cpu.math.lanes import Lanes, multiply_add, where
from ferrule.backends.llvm.builder import PTR, Type

# An entry fills two registers, so this many rows make eight sums that do not wait for each other.
REGISTERS, _ROWS = 2, 4


def _substitute(
    r: Routine,
    rows: Sequence[Line],
    x: Line,
    first: Lanes,
    divided: Callable[[Lanes, Line, Lanes], Lanes],
) -> None:
    """Solves for an entry of `x` with each of `rows`, given the entries before `first`."""
    rests = [Variable(x.get(first + n).re) for n in range(len(rows))]

    def subtract(k: Lanes, solved: Lanes, start: int) -> None:
        for row, rest in zip(rows[start:], rests[start:], strict=True):
            rest.value = multiply_add(-solved, row.get(k).re, rest.value)

    for k in r.range(0, first):
        subtract(k, x.get(k).re, 0)
    for n, (row, rest) in enumerate(zip(rows, rests, strict=True)):
        x.set(first + n, solved := divided(rest.value, row, first + n))
        subtract(first + n, solved, n + 1)


def triangular_solve(r: Routine) -> None:
    n, width, *flags = r.sizes
    lower, transpose, unit = (flag.differs(0) for flag in flags)
    triangle, whole = given(r, r.stacks[0], n, n, 1), n & -_ROWS

    def divided(rest: Lanes, row: Line, i: Lanes) -> Lanes:
        return rest / where(unit, 1, row.get(i).re)

    for piece in right_sides(r, n, width):
        a, x = oriented(r, triangle, piece, transpose, lower.equals(transpose))
        for start, stop, count in (0, whole, _ROWS), (whole, n, 1):
            for i in r.range(start, stop, count):
                _substitute(r, [a.row(i + k) for k in range(count)], x.column(0), i, divided)


def cholesky(r: Routine) -> None:
    """Each lane of a panel is a row of the factor, found by substitution with the rows above."""
    (n,), (scalar, lanes) = r.sizes, r.type
    a, result = (given(r, stack, n, n, 1) for stack in r.stacks)
    panels, verdict = r.matrix(_blocks(r, n), _blocks(r, n) * lanes), Variable(r.real(1))

    def row_at(i: Lanes) -> Line:
        start = r.f.offset(panels.row(_block_of(r, i)).start, scalar, (i & lanes - 1).value)
        return Line(r, start, lanes, Type(scalar), 1)

    def divided(first: Lanes, rest: Lanes, row: Line, i: Lanes) -> Lanes:
        quotient = Variable(rest / row.get(i).re)
        with r.when_any(i >= first):  # this row is in the panel itself, and has no root yet
            square = _spread(r, _lane(rest, i - first))
            is_sound = (square > 0) & (square < math.inf)
            verdict.value *= where(i < n, where(is_sound, r.real(1), math.nan), 1)
            root, is_own = square.sqrt(), r.lane_numbers().equals(r.spread(i - first))
            quotient.value = where(is_own, root, rest / root)
        return quotient.value

    for first in r.range(0, n, lanes):
        x = panels.row(_block_of(r, first))
        for k in r.range(first, first + lanes):
            x.set(k, r.real(0))
        for i in r.range(first, first + lanes):
            last = i.intrinsic("smin", n - 1)  # lanes past the end repeat the last row
            source, row = a.row(last), row_at(i)
            for k in r.range(0, last + 1):
                row.set(k, _lane(source.get(k).re, 0))
        for i in r.range(0, first + lanes, _ROWS):
            _substitute(r, [row_at(i + k) for k in range(_ROWS)], x, i, partial(divided, first))

    for i in r.range(0, n):
        row, target = row_at(i), result.row(i)
        for k in r.range(0, i + 1):
            target.set(k, _lane(row.get(k).re, 0) * _lane(verdict.value, 0))
        for k in r.range(i + 1, n):
            target.set(k, _lane(r.real(0), 0))


def reflectors(r: Routine) -> None:
    """LAPACK's `geqrf`, for a tall matrix that is given by columns."""
    (m, n), lanes = r.sizes, r.type.lanes
    source, result, taus = (given(r, stack, n, m, 1) for stack in r.stacks)
    blocks, length = _blocks(r, m), (m * (r.type.bits // 8)).value
    a, numbers = r.matrix(n, blocks), r.lane_numbers()
    for j in r.range(0, n):
        a.row(j).set(blocks - 1, r.real(0))
        r.f.call("memcpy", PTR, a.row(j).start, source.row(j).start, length)
    for k in r.range(0, n):
        v, first, place = a.row(k), _block_of(r, k), k & lanes - 1
        top, is_head = v.get(first).re, numbers.equals(r.spread(place))
        head, is_below = _spread(r, _lane(top, place)), numbers > r.spread(place)
        v.set(first, where(is_below, top, 0))
        bits = r.largest(v, first, blocks).as_bits()
        tail = _across(bits, lambda x, y: x.intrinsic("smax", y)).as_float()
        tau, left = Variable(r.real(0)), Variable(head)
        with r.when_any(tail.differs(0)):
            scale = normaliser(larger(tail, abs(head)))
            r.scale(v, first, blocks, scale)
            square = multiply_add(head * scale, head * scale, _dot(r, v, v, first, blocks))
            norm = -square.sqrt().with_sign_of(head)
            gap = head * scale - norm
            tau.value, left.value = -gap / norm, norm / scale
            r.scale(v, first, blocks, 1 / gap)
            v.set(first, where(is_head, 1, v.get(first).re))
            for j in r.range(k + 1, n):
                x = a.row(j)
                along = -_dot(r, x, v, first, blocks) * tau.value
                for i in r.range(first, blocks):
                    x.set(i, multiply_add(along, v.get(i).re, x.get(i).re))
        v.set(first, where(is_below, v.get(first).re, where(is_head, left.value, top)))
        taus.top.set(k, _lane(tau.value, 0))
        r.f.call("memcpy", PTR, result.row(k).start, v.start, length)


def _blocks(r: Routine, count: Lanes) -> Lanes:
    """The entries that hold so many numbers."""
    return _block_of(r, count + (r.type.lanes - 1))


def _block_of(r: Routine, i: Lanes) -> Lanes:
    return i >> r.type.lanes.bit_length() - 1


def _lane(x: Lanes, number: Index) -> Lanes:
    return x.wrap(x.function.extract(x.value, number if isinstance(number, int) else number.value))


def _spread(r: Routine, x: Lanes) -> Lanes:
    return x.wrap(r.f.splat(x.value, r.type.lanes))


def _across(x: Lanes, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
    """All the lanes combined, in every lane."""
    lanes = range(x.type.lanes)
    for bit in range(len(lanes).bit_length() - 1):
        x = combine(x, x.wrap(x.function.shuffle(x.value, None, (n ^ 1 << bit for n in lanes))))
    return x


def _dot(r: Routine, x: Line, y: Line, start: Lanes, stop: Lanes) -> Lanes:
    total = Variable(r.real(0))
    for i in r.range(start, stop):
        total.value = multiply_add(x.get(i).re, y.get(i).re, total.value)
    return _across(total.value, operator.add)
