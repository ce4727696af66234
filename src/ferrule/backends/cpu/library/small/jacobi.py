"""Hermitian eigenvalues, and singular values of square matrices, by Jacobi's rotations.

Each step makes a 2 by 2 block diagonal, with the larger value first, so the values end in order
with no sort. A lane that needs no rotation gets the identity, which changes only the signs of
zeros, so no result may depend on those. The SVD turns the matrix from both sides, as Kogbetliantz
did, and so has orthonormal vectors whatever its rank.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ferrule.backends.cpu.library.small.numbers import (
    Number,
    choose,
    larger,
    least_normal,
    normaliser,
    one_or_nan,
    precision,
    smaller,
)
from ferrule.backends.cpu.library.small.writing import Line, Routine, Variable
from ferrule.backends.cpu.math.lanes import Lanes, multiply_add, where

_MOST_SWEEPS = 60


class _Rotation(NamedTuple):
    """The unitary matrix whose first column this is, once it has length 1."""

    x: Number
    y: Number

    def normalised(self) -> _Rotation:
        # A rounded reciprocal would make small rotations shrink the vectors, sweep after sweep.
        length = (self.x.square() + self.y.square()).sqrt()
        return _Rotation(self.x / length, self.y / length)

    def conj(self) -> _Rotation:
        return _Rotation(self.x.conj(), self.y.conj())

    def first(self, p: Number, q: Number) -> Number:
        return (p * self.x).plus(q, self.y)

    def turn(self, first: Line, second: Line, k: Lanes) -> tuple[Number, Number]:
        p, q = first.get(k), second.get(k)
        p, q = self.first(p, q), (q * self.x.conj()).plus(-p, self.y.conj())
        first.set(k, p)
        second.set(k, q)
        return p, q


def _principal(half_gap: Lanes, coupling: Number, coupled: Lanes) -> tuple[_Rotation, Lanes]:
    """The larger value's vector of `[[half_gap, coupling], [conj(coupling), -half_gap]]`.

    Also its larger entry, which is found with no cancellation.
    """
    radius = multiply_add(half_gap, half_gap, coupling.square()).sqrt()
    large = Number(where(coupled, radius + abs(half_gap), 1))
    small, rises = choose(coupled, coupling, 0), half_gap < 0
    return _Rotation(choose(rises, small, large), choose(rises, large, small.conj())), large.re


def _sweep(r: Routine, n: Lanes, step: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
    """Takes `step(p, q)` until it changes no lane. Gives 1, or NaN if it never converges."""
    verdict = Variable(r.real(1))
    finished = r.f.new_label()
    for _ in r.range(0, _MOST_SWEEPS):
        verdict.value = r.real(1)
        for p in r.range(0, n - 1):
            for q in r.range(p + 1, n):
                verdict.value = where(step(p, q), math.nan, verdict.value)
        r.f.leave_if((~p.wrap(r.f.any_lane(verdict.value.is_nan().value))).value, finished)
    r.f.start(finished)
    return verdict.value


def eigh(r: Routine) -> None:
    """If it has a second result, that is for the vectors."""
    (source, values, *vectors), (n,) = r.stacks, r.sizes
    a, zero, eps = r.read(source, n, n), r.real(0), precision(r.real(0))
    for i in r.range(0, n):
        row, column = a.row(i), a.column(i)
        for j in r.range(0, i):
            column.set(j, row.get(j).conj())
    largest = r.largest(a.top, 0, n * n)
    scale = -normaliser(largest) * one_or_nan(largest)  # negative, so that the values rise
    r.scale(a.top, 0, n * n, scale)
    v = r.identity(n, n) if vectors else None

    def step(p: Lanes, q: Lanes) -> Lanes:
        upper, lower = a.row(p), a.row(q)
        first, second, entry = upper.get(p).re, lower.get(q).re, upper.get(q)
        unit = normaliser(larger(larger(abs(first), abs(second)), entry.size()))
        left, right, coupling = first * unit, second * unit, entry * unit
        # Relative to both values, which keeps the small ones of a definite matrix accurate.
        coupled = coupling.square() > multiply_add(abs(left * right), eps**2 / 4, eps**4)
        coupled &= entry.size() > least_normal(zero)
        moves = coupled | (first < second)
        with r.when_any(moves):
            half_gap = where(coupled, (left - right) * 0.5, first - second)
            vector, large = _principal(half_gap, coupling, coupled)
            rotation, columns = vector.normalised(), (a.column(p), a.column(q))
            shift = where(coupled, (entry * coupling.conj()).re / large, 0)
            turned = (v.column(p), v.column(q)) if v else None
            for k in r.range(0, n):
                x, y = rotation.turn(*columns, k)
                upper.set(k, x.conj())
                lower.set(k, y.conj())
                if turned:
                    rotation.turn(*turned, k)
            upper.set(p, larger(first, second) + shift)
            lower.set(q, smaller(first, second) - shift)
        upper.set(q, zero)
        lower.set(p, zero)
        return moves

    verdict, w = _sweep(r, n, step) * one_or_nan(largest), r.matrix(1, n, parts=1)
    for i in r.range(0, n):
        w.top.set(i, a.row(i).get(i).re / scale)
    r.write(values, w, verdict, zero=0)
    if v:
        r.write(vectors[0], v, verdict, zero=0)


def svd(r: Routine) -> None:
    """If it has three results, the last two are for `u` and `vh`."""
    (source, values, *vectors), (n,) = r.stacks, r.sizes
    a, zero, eps = r.read(source, n, n), r.real(0), precision(r.real(0))
    largest = r.largest(a.top, 0, n * n)
    scale = normaliser(largest) * one_or_nan(largest)
    r.scale(a.top, 0, n * n, scale)
    sides = [r.identity(n, n) for _ in vectors]

    def step(p: Lanes, q: Lanes) -> Lanes:
        upper, lower = a.row(p), a.row(q)
        block = [row.get(k) for row in (upper, lower) for k in (p, q)]
        beside = larger(block[1].size(), block[2].size())
        unit = normaliser(functools.reduce(larger, [block[0].size(), block[3].size(), beside]))
        b00, b01, b10, b11 = (entry * unit for entry in block)
        first, second = b00.square(), b11.square()
        coupled = (beside * unit > eps) & (beside > least_normal(zero))
        moves = coupled | (first < second)
        with r.when_any(moves):
            # One rotation makes the block's columns orthogonal, and another lines them up.
            gap = (first - second) + where(coupled, b10.square() - b01.square(), 0)
            inner = (b00.conj() * b01).plus(b10.conj(), b11)
            right, _ = _principal(gap * 0.5, inner, coupled & (inner.square() > eps**4))
            longer = right.first(b00, b01), right.first(b10, b11)
            left = _Rotation(*(choose(coupled, x, y) for x, y in zip(longer, right, strict=True)))
            left, right = left.normalised(), right.normalised()
            columns = [(x.column(p), x.column(q)) for x in (a, *sides[:1])]
            rows = [(x.row(p), x.row(q)) for x in (a, *sides[1:])]
            for pairs, rotations in (columns, (right, left)), (rows, (left.conj(), right.conj())):
                for k in r.range(0, n):
                    for pair, rotation in zip(pairs, rotations, strict=False):
                        rotation.turn(*pair, k)
        upper.set(q, zero)
        lower.set(p, zero)
        return moves

    verdict, s = _sweep(r, n, step) * one_or_nan(largest), r.matrix(1, n, parts=1)
    for i in r.range(0, n):
        entry = a.row(i).get(i)
        if entry.im is None:
            size, phase = abs(entry.re), Number(where(entry.re < 0, r.real(-1), 1))
        else:
            unit = normaliser(entry.size())
            length = (entry * unit).square().sqrt()
            size, phase = length / unit, choose(length > 0, entry * unit / length, 1)
        s.top.set(i, size / scale)
        if sides:
            row = sides[1].row(i)
            for j in r.range(0, n):
                row.set(j, row.get(j) * phase)
    for stack, matrix in zip([values, *vectors], [s, *sides], strict=True):
        r.write(stack, matrix, verdict, zero=0)
