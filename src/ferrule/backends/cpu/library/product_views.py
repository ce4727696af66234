"""How the driver of contractions and its kernels see arrays, and the arithmetic that both use.

An operand is a *view*: a base address and two tables of byte offsets, one for its *lines* (rows or
columns) and one for the *steps* of the sum. So any number of axes, in any order, can make up a
side of the product, and the windows of a convolution are read where they lie. A table is padded to
whole panels by repeating its last entry, so a kernel computes edges like the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ferrule.backends.llvm.builder import I64, Function, Value, constant


class View(NamedTuple):
    base: Value
    lines: Value
    steps: Value


class Block(NamedTuple):
    """The words that a kernel is given: three views, and the sides of their product."""

    left: Value
    left_lines: Value
    left_steps: Value
    right: Value
    right_lines: Value
    right_steps: Value
    result: Value
    result_rows: Value
    result_columns: Value
    rows: Value
    depth: Value
    columns: Value
    run: Value  # of steps that lie evenly apart in both operands, if the kernel `has_runs`
    adds: Value  # whether to add to what the result holds
    looks_ahead: Value  # whether the result and the left operand come from beyond the caches


def fields_of(f: Function, record: Value, names: Sequence[str]) -> list[Value]:
    return [f.offset(record, "i64", n) for n in range(len(names))]


def integer(number: int) -> Value:
    return constant(number, I64)


def scaled(f: Function, value: Value, factor: int) -> Value:
    return f.binary("mul", value, integer(factor))


def moved(f: Function, base: Value, offset: Value) -> Value:
    return f.offset(base, "i8", offset)


def entry(f: Function, table: Value, position: Value | int) -> Value:
    return f.load(f.offset(table, "i64", position), I64)


def add_to(f: Function, cell: Value, amount: Value) -> None:
    f.store(f.binary("add", f.load(cell, I64), amount), cell)


def is_set(f: Function, value: Value) -> Value:
    return f.compare("icmp ne", value, integer(0))


def taken(f: Function, start: Value, stop: Value, most: Value) -> Value:
    return f.intrinsic("smin", f.binary("sub", stop, start), most)


def rounded_down(f: Function, value: Value, multiple: Value) -> Value:
    return f.binary("sub", value, f.binary("urem", value, multiple))
