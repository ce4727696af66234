"""LLVM's instructions on numbers and pointers: arithmetic, comparisons, casts and addresses."""

from __future__ import annotations

import functools

import numpy as np

from ferrule.frontends.llvm import access, ties
from ferrule.frontends.llvm import integers as ints
from ferrule.frontends.llvm.graph import BOOL, INDEX, Graph, Node, Term, UnreadableError, numpy
from ferrule.frontends.llvm.integers import Comparison, Integer, Truth
from ferrule.frontends.llvm.machine import Machine
from ferrule.frontends.llvm.syntax import Instruction, Type
from ferrule.frontends.llvm.values import (
    HIDDEN_FLOAT,
    Aggregate,
    Bytes,
    Choice,
    Pointer,
    Poison,
    Slot,
    Value,
    moved,
    options_of,
    same,
)

_ON_FLOATS = {"fadd": "add", "fsub": "subtract", "fmul": "multiply", "fdiv": "divide"}
_ON_FLOATS |= {"frem": "fmod", "fneg": "negative"}
_UNORDERED = {"eq": "ne", "lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_ADDRESS = "an address is used as a number. Subtract two pointers into one array instead"


def number(value: Value) -> Value:
    """`value`, which arithmetic is about to use."""
    if isinstance(value, Bytes) and (value := value.constant()) is None:
        raise UnreadableError(HIDDEN_FLOAT)
    if isinstance(value, Poison):
        raise value.error()
    if isinstance(value, (Pointer, Choice)):
        raise UnreadableError(_ADDRESS)
    if isinstance(value, Aggregate):
        raise UnreadableError("SIMD vectors cannot be read. Write a loop over their elements")
    if value is None:
        raise UnreadableError("a variable is used before it is set. Set it first")
    return value


def call(g: Graph, name: str, *args: Term) -> Term:
    """NumPy's function of floats, whose result is like its first."""
    return g.apply(numpy(name), args[0].dtype, *args)


def test(g: Graph, name: str, *args: Term) -> Truth:
    return ints.as_truth(g.apply(numpy(name), BOOL, *args))


def binary(m: Machine, instruction: Instruction, *values: Value) -> Value:
    g, op, bits = m.g, instruction.op, instruction.type.bits
    if any(isinstance(x, (Pointer, Choice)) for x in values):
        return _on_addresses(m, op, *values)
    operands = list(map(number, values))
    if op in _ON_FLOATS:
        return call(g, _ON_FLOATS[op], *operands)
    a, b = operands
    if bits == 1:
        if op in ("and", "mul", "or"):
            return (ints.disjunction if op == "or" else ints.conjunction)(g, a, b)
        return _differ(g, a, b)
    if op in ("add", "sub", "mul"):
        result = a + b if op == "add" else a - b if op == "sub" else ints.product(g, a, b)
    elif op in ("and", "or", "xor"):
        result = ints.bitwise(g, op, a, b, bits)
    elif op in ("shl", "lshr", "ashr"):
        result = ints.shift(g, op, a, b, bits)
    else:
        result = quotient(m, op, a, b, bits)
    return ints.wrapped(result, bits) if isinstance(result, int) else result


def quotient(m: Machine, op: str, a: Integer, b: Integer, bits: int) -> Integer:
    is_nonzero = ints.against_zero(m.g, "ne", b, bits)
    if is_nonzero is not True:
        m.require(is_nonzero, m.failure(ZeroDivisionError, "an integer is divided by zero"))
    return ints.divide(m.g, op, a, b, bits)


def _differ(g: Graph, a: Truth, b: Truth) -> Truth:
    if isinstance(a, bool) or isinstance(b, bool):
        known, other = (a, b) if isinstance(a, bool) else (b, a)
        return ints.negation(g, other) if known else other
    return test(g, "not_equal", a, b)


def _on_addresses(m: Machine, op: str, a: Value, b: Value) -> Value:
    if op == "sub" and isinstance(a, Pointer) and isinstance(b, Pointer) and a.block is b.block:
        return a.offset - b.offset
    if op == "sub" and isinstance(a, Choice) and isinstance(b, (Pointer, Choice)):
        (is_first, first), *rest = a.options
        others = Choice(tuple(rest)) if rest[1:] else rest[0][1]

        def within(pointer: Pointer | Choice) -> Value:
            blocks = {x.block for _, x in options_of(pointer)}
            found = [x for x in options_of(b) if x[1].block in blocks]
            return _on_addresses(
                m, op, pointer, found[0][1] if len(found) == 1 else Choice(tuple(found))
            )

        return m.choose(is_first, lambda: within(first), lambda: within(others))
    if op == "add" and not isinstance(a, (Pointer, Choice)):
        a, b = b, a
    if op not in ("add", "sub") or not isinstance(a, (Pointer, Choice)):
        raise UnreadableError(_ADDRESS)
    return moved(a, number(b) * (1 if op == "add" else -1))


def compare_integers(m: Machine, instruction: Instruction, a: Value, b: Value) -> Truth:
    g, predicate, bits = m.g, instruction.detail, instruction.operands[0].type.bits
    relation = predicate[-2:]
    if isinstance(a, (Pointer, Choice)) or isinstance(b, (Pointer, Choice)):
        return _compare_pointers(g, relation, a, b)
    if isinstance(a, Bytes) and (predicate, b) in (("slt", 0), ("sgt", -1), ("sge", 0)):
        (_, (dtype, x)), *others = a.pieces or [(0, Slot(INDEX, 0))]
        if dtype.kind == "f" and dtype.itemsize == a.dtype.itemsize and not others:  # signbit
            return _differ(g, test(g, "signbit", x), predicate != "slt")
    a, b = number(a), number(b)
    if bits == 1 and relation in ("eq", "ne"):
        return _differ(g, _differ(g, a, b), relation == "eq")
    if bits == 1:
        a, b = (ints.from_truth(g, x) * (1 if predicate[0] == "u" else -1) for x in (a, b))
    return ints.compare(g, Comparison(relation, predicate[0] == "u", max(bits, 8), a, b))


def _compare_pointers(g: Graph, relation: str, a: Value, b: Value) -> Truth:
    a, b = (x if isinstance(x, (Pointer, Choice)) else Pointer(None, number(x)) for x in (a, b))

    def of_two(x: Pointer, y: Pointer) -> Truth:
        if x.block is y.block:
            return ints.compare(g, Comparison(relation, False, 64, x.offset, y.offset))
        # Any order of the blocks is as good as the compiler's.
        left, right = (-1 if z.block is None else z.block.number for z in (x, y))
        return ints.compare(g, Comparison(relation, False, 64, left, right))

    cases = (
        ints.conjunction(g, ints.conjunction(g, is_x, is_y), of_two(x, y))
        for is_x, x in options_of(a)
        for is_y, y in options_of(b)
    )
    return functools.reduce(functools.partial(ints.disjunction, g), cases)


def compare_floats(m: Machine, instruction: Instruction, a: Value, b: Value) -> Truth:
    predicate, a, b = instruction.detail, number(a), number(b)
    result = _compare_floats(m.g, predicate, a, b)
    if isinstance(result, Node):
        relation = predicate[1:]
        if relation in ("lt", "ge", "gt", "le"):
            result.split = (a, b) if relation in ("lt", "ge") else (b, a)
        if relation in ("eq", "ne") or (result.split and _singles_out(m.g, *result.split)):
            m.tie(a, b, result)
    return result


def _singles_out(g: Graph, low: Term, high: Term) -> bool:
    """Whether `low < high` tests for equality: as `0 < abs(x)`, or in a branch on `high < low`."""
    splits = (x.test.split for x in g.scope.chain if x.test is not None and x.test.split)
    return (not isinstance(low, Node) and low == 0 and ties.is_magnitude(high)) or any(
        same(left, high) and same(right, low) for left, right in splits
    )


def _compare_floats(g: Graph, predicate: str, a: Term, b: Term) -> Truth:
    if predicate in ("true", "false"):
        return predicate == "true"
    if predicate in ("ord", "uno"):
        has_nan = ints.disjunction(g, test(g, "isnan", a), test(g, "isnan", b))
        return _differ(g, has_nan, predicate == "ord")
    if predicate in ("one", "ueq"):
        differ = ints.disjunction(g, test(g, "less", a, b), test(g, "greater", a, b))
        return _differ(g, differ, predicate == "ueq")
    if predicate[0] == "o" or predicate == "une":
        return test(g, ints.NAMES[predicate[1:]], a, b)
    return ints.negation(g, test(g, ints.NAMES[_UNORDERED[predicate[1:]]], a, b))


def cast(m: Machine, instruction: Instruction, value: Value) -> Value:
    g, op, source, target = m.g, instruction.op, instruction.operands[0].type, instruction.type
    if op == "bitcast":
        return value if source is target else reinterpreted(m, value, source, target)
    if op == "ptrtoint":
        return value.offset if isinstance(value, Pointer) and value.block is None else value
    if op == "inttoptr":
        return value if isinstance(value, (Pointer, Choice)) else Pointer(None, number(value))
    access.dtype_of(source)
    dtype = access.dtype_of(target)
    if op == "trunc" and isinstance(value, Bytes):  # the first members of a struct
        return reinterpreted(m, value, source, target)
    x = number(value)
    if op in ("fpext", "fptrunc"):
        return g.convert(x, dtype)
    if op in ("fptosi", "fptoui"):
        return to_integer(g, x, target.bits, op == "fptoui")
    if op == "trunc":
        if target.bits == 1:
            low, high = ints.bounds(g, x)
            x = x if low >= 0 and high <= 1 else ints.bitwise(g, "and", x, 1, 64)
            return ints.against_zero(g, "ne", x)
        return ints.wrapped(x, target.bits) if isinstance(x, int) else x
    is_signed = op in ("sext", "sitofp")
    if source.bits == 1:
        whole: Integer | None = ints.from_truth(g, x) * (-1 if is_signed else 1)
    else:
        whole = (ints.signed if is_signed else ints.unsigned)(g, x, source.bits)
    if op in ("sext", "zext"):
        return whole
    if isinstance(whole, int):
        return dtype.type(whole)
    if whole is None:
        return g.convert(g.convert(ints.term(g, x), np.dtype(np.uint64)), dtype)
    return g.convert(ints.term(g, whole), dtype)


def to_integer(g: Graph, x: Term, bits: int, is_unsigned: bool = False) -> Integer:
    """A number that does not fit has no meaning in C or Fortran."""
    dtype = np.dtype(f"{'u' * is_unsigned}int{max(bits, 32)}")
    whole = ints.unknown(g, g.convert(x, dtype))
    return ints.wrapped(whole, bits) if isinstance(whole, int) else whole


def reinterpreted(m: Machine, value: Value, source: Type, target: Type) -> Value:
    block = m.allocate("a cast", source.size)
    access.store(m, Pointer(block), source, value)
    result = access.load(m, Pointer(block), target)
    del m.memory.contents[block]
    return result


def address(m: Machine, instruction: Instruction, pointer: Value, *indices: Value) -> Value:
    """`getelementptr`."""
    if not isinstance(pointer, (Pointer, Choice)):
        return pointer
    offset: Integer = 0
    type = instruction.detail
    for position, (index, operand) in enumerate(
        zip(indices, instruction.operands[1:], strict=True)
    ):
        index, bits = number(index), operand.type.bits
        index = (
            index if bits == 64 and not isinstance(index, int) else ints.signed(m.g, index, bits)
        )
        if position and type.count is None:
            start, type = type.member(index)
            offset += start
        else:
            type = type.members[0] if position else type
            offset += index * type.size
    return moved(pointer, offset)
