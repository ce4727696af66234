"""The steps of a fast Fourier transform, as machine code that serves every length.

A step reads one block of complex numbers and writes another, with the real and imaginary parts
apart. It takes `(source re, source im, target re, target im, table, count, stride)`. Since no step
works in place, the last vector of a loop may overlap the one before, and there are no remainders.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import I32, I64, PTR, Module, Type, Value, constant

# A plan is an array of words: the number of steps, the bytes from one quarter of the scratch to
# the next, and then for each step its address, table, count and stride.
_HEADER_WORDS, _STEP_WORDS = 2, 4


def roots_of_unity(powers: np.ndarray, n: int) -> np.ndarray:
    """`exp(-2j * pi * powers / n)`. Quarter turns are taken exactly, so the angle left is small."""
    quarters = (8 * powers + n) // (2 * n)
    rest = np.exp((4 * powers - quarters * n) * (-0.5j * np.pi / n))
    return rest * np.array([1, -1j, -1, 1j])[quarters % 4]


class _Complex(NamedTuple):
    re: Value
    im: Value


class _Step:
    """A step being written, which computes on vectors of `type`."""

    def __init__(self, module: Module, type: Type) -> None:
        self.f = module.function("step", "void", [PTR] * 5 + [I64] * 2, internal=False)
        self.type = type
        self.source, self.target = (_Complex(*self.f.parameters[n : n + 2]) for n in (0, 2))
        self.table, self.count, self.stride = self.f.parameters[4:]

    def index(self, a: Value, b: Value | int, plus: Value | int = 0) -> Value:
        """`a * b + plus`."""
        b, plus = (x if isinstance(x, Value) else constant(x, I64) for x in (b, plus))
        return self.f.binary("add", self.f.binary("mul", a, b), plus)

    @contextlib.contextmanager
    def vectors(self, start: int, stop: Value) -> Iterator[Value]:
        """Loop over a range that is at least one vector long."""
        last = self.index(stop, 1, -self.type.lanes)
        with self.f.count(start, stop, self.type.lanes) as position:
            yield self.f.intrinsic("smin", position, last)

    def moved(self, block: _Complex, by: Value | int) -> _Complex:
        return _Complex(*(self.f.offset(part, self.type.scalar, by) for part in block))

    def load(self, block: _Complex, at: Value | int, lanes: int | None = None) -> _Complex:
        type = Type(self.type.scalar, lanes or self.type.lanes)
        return _Complex(*(self.f.load(part, type) for part in self.moved(block, at)))

    def store(self, z: _Complex, block: _Complex, at: Value | int) -> None:
        for value, part in zip(z, self.moved(block, at), strict=True):
            self.f.store(value, part)

    def table_row(self, number: int) -> _Complex:
        """A row has `count` real parts, and then as many imaginary ones."""
        starts = (self.index(self.count, 2 * number + part) for part in (0, 1))
        return _Complex(*(self.f.offset(self.table, self.type.scalar, at) for at in starts))

    def store_interleaved(self, vectors: Sequence[Value], start: Value) -> None:
        """Store the first lane of every vector, then the second of each, and so on."""
        f, count, lanes = self.f, len(vectors), self.type.lanes
        if count & (count - 1) == 0 and lanes > 1:
            # Each round of perfect shuffles moves one bit of a vector's number into its lanes'.
            zipped = [lane + side * lanes for lane in range(lanes) for side in (0, 1)]
            halves = zipped[:lanes], zipped[lanes:]
            for _ in range(count.bit_length() - 1):
                pairs = zip(vectors[: count // 2], vectors[count // 2 :], strict=True)
                vectors = [f.shuffle(a, b, half) for a, b in pairs for half in halves]
        else:
            vectors = [f.extract(vector, lane) for lane in range(lanes) for vector in vectors]
        for n, vector in enumerate(vectors):
            f.store(vector, f.offset(start, self.type.scalar, n * vector.type.lanes))

    # Arithmetic

    def add(self, a: _Complex, b: _Complex) -> _Complex:
        return _Complex(self.f.binary("fadd", a.re, b.re), self.f.binary("fadd", a.im, b.im))

    def sub(self, a: _Complex, b: _Complex) -> _Complex:
        return _Complex(self.f.binary("fsub", a.re, b.re), self.f.binary("fsub", a.im, b.im))

    def conjugate(self, z: _Complex) -> _Complex:
        return _Complex(z.re, self.f.emit(f"fneg {z.im}", z.im.type))

    def times_minus_i(self, z: _Complex) -> _Complex:
        return self.conjugate(_Complex(z.im, z.re))

    def scaled(self, z: _Complex, factor: float, plus: _Complex | None = None) -> _Complex:
        by = constant(factor, self.type)
        if plus is None:
            return _Complex(*(self.f.binary("fmul", part, by) for part in z))
        pairs = zip(z, plus, strict=True)
        return _Complex(*(self.f.intrinsic("fmuladd", part, by, rest) for part, rest in pairs))

    def mul(self, a: _Complex, b: _Complex) -> _Complex:
        f = self.f
        re = f.intrinsic("fmuladd", self.conjugate(a).im, b.im, f.binary("fmul", a.re, b.re))
        return _Complex(re, f.intrinsic("fmuladd", a.im, b.re, f.binary("fmul", a.re, b.im)))

    def butterfly(self, x: Sequence[_Complex]) -> list[_Complex]:
        """The transform of a few points, in straight-line code."""
        n = len(x)
        if n % 2:
            return self._odd_butterfly(x)
        evens, odds = self.butterfly(x[::2]), self.butterfly(x[1::2])
        for k, root in enumerate(roots_of_unity(np.arange(n // 2), n)):
            if 4 * k == n:
                odds[k] = self.times_minus_i(odds[k])
            elif k:
                parts = (constant(part, self.type) for part in (root.real, root.imag))
                odds[k] = self.mul(odds[k], _Complex(*parts))
        return [*map(self.add, evens, odds), *map(self.sub, evens, odds)]

    def _odd_butterfly(self, x: Sequence[_Complex]) -> list[_Complex]:
        """Points `j` and `n - j` share their cosines and sines, and so do results."""
        n, half = len(x), range(1, len(x) // 2 + 1)
        sums, differences = ([op(x[j], x[n - j]) for j in half] for op in (self.add, self.sub))
        results = [functools.reduce(self.add, sums, x[0])] * n
        for k in half:
            cosines, sines = x[0], None
            for j, root in enumerate(roots_of_unity(k * np.array(half), n)):
                cosines = self.scaled(sums[j], root.real, cosines)
                sines = self.scaled(differences[j], -root.imag, sines)
            assert sines is not None
            turned = self.times_minus_i(sines)
            results[k], results[n - k] = self.add(cosines, turned), self.sub(cosines, turned)
        return results


# --- The steps.


def strided_pass(step: _Step, radix: int) -> None:
    """One pass of Stockham's algorithm, with vectors along the last axis.

    It transforms the first axis of `[radix, count, stride]`, multiplies by the table's factors,
    and writes `[count, radix, stride]`. So the results end in order, with no reversal of bits.
    """
    f, count, stride = step.f, step.count, step.stride
    rows = [step.table_row(k) for k in range(radix - 1)]
    apart = step.index(count, stride)
    with f.count(0, count) as p:
        factors = [
            _Complex(*(f.splat(part, step.type.lanes) for part in step.load(row, p, lanes=1)))
            for row in rows
        ]
        start = step.index(p, stride)
        source = step.moved(step.source, start)
        target = step.moved(step.target, step.index(start, radix))
        with step.vectors(0, stride) as q:
            y = step.butterfly([step.load(source, step.index(apart, j, q)) for j in range(radix)])
            for k, z in enumerate([y[0], *map(step.mul, y[1:], factors)]):
                step.store(z, target, step.index(stride, k, q))


def last_pass(step: _Step, radix: int) -> None:
    """The pass whose `count` is 1, where every factor is 1."""
    with step.vectors(0, step.stride) as q:
        places = [step.index(step.stride, j, q) for j in range(radix)]
        y = step.butterfly([step.load(step.source, at) for at in places])
        for z, at in zip(y, places, strict=True):
            step.store(z, step.target, at)


def first_pass(step: _Step, radix: int) -> None:
    """The pass whose `stride` is 1, with vectors along `count`."""
    rows = [step.table_row(k) for k in range(radix - 1)]
    with step.vectors(0, step.count) as p:
        x = [step.load(step.source, step.index(step.count, j, p)) for j in range(radix)]
        y = step.butterfly(x)
        y[1:] = [step.mul(z, step.load(row, p)) for z, row in zip(y[1:], rows, strict=True)]
        for part, start in enumerate(step.moved(step.target, step.index(p, radix))):
            step.store_interleaved([z[part] for z in y], start)


def pair_up(step: _Step, real_part: int) -> None:
    """Take `count` pairs of real numbers as complex ones. `real_part` is 1 to exchange parts."""
    f, (scalar, lanes) = step.f, step.type
    with step.vectors(0, step.count) as k:
        both = f.load(f.offset(step.source.re, scalar, step.index(k, 2)), Type(scalar, 2 * lanes))
        parts = (
            f.shuffle(both, None, range(part, 2 * lanes, 2)) for part in (real_part, 1 - real_part)
        )
        step.store(_Complex(*parts), step.target, k)


def unpair(step: _Step, real_part: int) -> None:
    """The inverse of `pair_up`, times the table's only number."""
    f, (scalar, lanes) = step.f, step.type
    factor = f.splat(f.load(step.table, Type(scalar)), lanes)
    with step.vectors(0, step.count) as k:
        z = step.load(step.source, k)
        parts = [f.binary("fmul", z[part], factor) for part in (real_part, 1 - real_part)]
        step.store_interleaved(parts, step.moved(step.target, step.index(k, 2)).re)


def untangle(step: _Step) -> None:
    """From the transform of paired-up real numbers to their own, of `count + 1` frequencies."""
    f, first = step.f, step.load(step.source, 0, lanes=1)
    zero = constant(0, first.re.type)
    step.store(_Complex(f.binary("fadd", *first), zero), step.target, 0)
    step.store(_Complex(f.binary("fsub", *first), zero), step.target, step.count)
    with step.vectors(1, step.count) as k:
        step.store(step.scaled(_with_mirror(step, k), 0.5), step.target, k)


def tangle(step: _Step) -> None:
    """The inverse of `untangle`, doubled. It exchanges the parts, so that passes run backwards."""
    f, target = step.f, _Complex(step.target.im, step.target.re)
    ends = [step.load(step.source, at, lanes=1).re for at in (constant(0, I64), step.count)]
    step.store(_Complex(f.binary("fadd", *ends), f.binary("fsub", *ends)), target, 0)
    with step.vectors(1, step.count) as k:
        step.store(_with_mirror(step, k), target, k)


def _with_mirror(step: _Step, k: Value) -> _Complex:
    """`(a + b) + table[k] * (a - b)`, where `a` is `source[k]` and `b` is `source[count - k]*`."""
    lanes = step.type.lanes
    mirror = step.load(step.source, step.index(k, -1, step.index(step.count, 1, 1 - lanes)))
    turned = (step.f.shuffle(part, None, reversed(range(lanes))) for part in mirror)
    a, b = step.load(step.source, k), step.conjugate(_Complex(*turned))
    return step.add(step.add(a, b), step.mul(step.sub(a, b), step.load(step.table_row(0), k)))


@functools.cache
def compiled_step(
    write: Callable[..., None], type: Type, *details: int
) -> Callable[[], link.Library]:
    """A library that exports the step as `step`."""
    module = Module()
    write(_Step(module, type), *details)
    return link.load_later(module.text(), {}, ["step"])


@functools.cache
def compiled_driver(operands: int, results: int) -> Callable[[], link.Library]:
    """`run(*operands, *results, scratch, plan)`, where a real block has one part and not two.

    Between the first step and the last, the numbers go to and fro between halves of the scratch.
    """
    module = Module()
    f = module.function("run", "i32", [PTR] * (operands + results + 2), internal=False)
    *parts, scratch, plan = f.parameters
    given, wanted = (parts[0], parts[operands - 1]), (parts[operands], parts[-1])
    steps, quarter = (f.load(f.offset(plan, "i64", n), I64) for n in range(_HEADER_WORDS))
    zero, one = constant(0, I64), constant(1, I64)

    def block(number: Value, is_end: Value, end: Sequence[Value]) -> list[Value]:
        first = f.binary("and", number, one)
        quarters = first, f.binary("add", first, constant(2, I64))
        halves = (f.offset(scratch, "i8", f.binary("mul", n, quarter)) for n in quarters)
        return [f.select(is_end, *choices) for choices in zip(end, halves, strict=True)]

    with f.count(0, steps) as number:
        following = f.binary("add", number, one)
        source = block(number, f.compare("icmp eq", number, zero), given)
        target = block(following, f.compare("icmp eq", following, steps), wanted)
        entry = f.offset(plan, "i64", f.binary("mul", number, constant(_STEP_WORDS, I64)))
        address, *arguments = (
            f.load(f.offset(entry, "i64", _HEADER_WORDS + n), type)
            for n, type in enumerate([PTR, PTR, I64, I64])
        )
        f.call(address, None, *source, *target, *arguments)
    f.ret(constant(0, I32))
    return link.load_later(module.text(), {}, ["run"])
