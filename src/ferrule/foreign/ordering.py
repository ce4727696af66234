"""Calling a routine as it was written: in its own `order=`, by value or by reference.

A small adapter in LLVM IR takes Ferrule's own order of arguments, and makes the routine's call.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule.errors import located
from ferrule.extend import llvm
from ferrule.foreign import recipes
from ferrule.foreign.building import CPP, build
from ferrule.foreign.prototypes import Declared, Passed, c_type

# The status that stands for a C++ exception.
THREW = -(2**31)
_INT = np.dtype(np.int32)
_PREFIXES = {"operand": "in", "result": "out", "scratch": "work"}


class Order(NamedTuple):
    """What a routine is `passed`, and the result that it returns as its value, if any."""

    passed: list[Passed]
    returned: Passed | None = None


def label(x: Passed) -> str:
    """Its name in `order=`."""
    return x.name.replace(x.role, _PREFIXES[x.role]) if x.is_array else x.name


def parse_order(order: str | None, own: Sequence[Passed], aliases: Mapping[int, int]) -> Order:
    """`own` are the arguments in Ferrule's order, which is the default."""
    if order is None:
        return Order(list(own))
    named = {"status": Passed("status", "status", _INT)}
    named |= {label(x): x for x in own}

    def refuse(reason: str) -> ValueError:
        return ValueError(
            located(
                f"order={order!r:.120} {reason}. List the routine's arguments, with commas between "
                f"them, from {', '.join([*named][1:])} and status."
            )
        )

    if not isinstance(order, str):
        raise refuse("is not text")
    passed = []
    for word in map(str.strip, order.split(",") if order.strip() else ()):
        if re.fullmatch(r"-?\d{1,9}", word, re.ASCII):
            passed.append(Passed("constant", word, _INT))
        elif re.fullmatch(r"'[\w ]+'", word, re.ASCII):
            passed.append(Passed("constant", word, np.dtype("S1")))
        elif word not in named:
            raise refuse(f"has {word!r:.40}, which is nothing of this kernel's")
        elif named[word] in passed and named[word].role in ("result", "scratch", "status"):
            raise refuse(f"has {word} twice")
        else:
            passed.append(named[word])
    # A result that starts as an operand is the same memory, so either name stands for both.
    pairs = [{f"out{result}", f"in{operand}"} for result, operand in aliases.items()]
    given = {name for name, x in named.items() if x in passed}
    given = given.union(*(pair for pair in pairs if pair & given))
    missing = {
        k: x for k, x in named.items() if k not in given and x.role not in ("size", "status")
    }
    returned = next((k for k, x in missing.items() if x.role == "result"), None)
    if others := [name for name in missing if name != returned]:
        raise refuse(f"leaves out {others[0]}")
    return Order(passed, missing[returned] if returned else None)


def with_last_result_returned(order: Order) -> Order:
    """Ferrule's own order, for a function that has an argument too few and returns a number."""
    results = [x for x in order.passed if x.role == "result"]
    return Order([x for x in order.passed if x != results[-1]], results[-1]) if results else order


class Argument(NamedTuple):
    """A number of this `dtype`, by value or `by_reference`; with no dtype, a pointer as it is."""

    passed: Passed
    dtype: np.dtype[Any] | None
    by_reference: bool = False


class Convention(NamedTuple):
    """How a routine is called. It `returns` a number, which is a result or else a status."""

    arguments: tuple[Argument, ...]
    returns: np.dtype[Any] | None = _INT
    returned: Passed | None = None


def assumed(order: Order) -> Convention:
    """For a routine whose prototype is not known."""
    arguments = tuple(
        Argument(x, None if x.is_array else x.dtype, x.role == "status") for x in order.passed
    )
    if order.returned and (order.returned.shape or order.returned.dtype.kind == "c"):  # type: ignore
        raise ValueError(located(f"order= leaves out {order.returned.name}, which is no scalar."))
    if any(x.dtype is not None and x.dtype.kind == "S" for x in order.passed):
        raise ValueError(located("only foreign.fortran takes text in order=."))
    if order.returned:
        return Convention(arguments, order.returned.dtype, order.returned)
    return Convention(arguments, None if any(x.by_reference for x in arguments) else _INT)


def as_declared(order: Order, declared: Sequence[Declared]) -> Convention:
    """For a prototype that fits, which starts with the result."""

    def argument(x: Passed, found: Declared) -> Argument:
        if x.dtype is None or (x.is_array and found.pointer):
            return Argument(x, None)
        is_widened = found.kind == "i" and found.size > x.dtype.itemsize
        is_own = x.role in ("operand", "value") and not is_widened
        return Argument(x, x.dtype if is_own else np.dtype(f"i{found.size}"), found.pointer)

    result = declared[0]
    status = np.dtype(f"i{result.size}") if result.kind == "i" else None
    return Convention(
        tuple(map(argument, order.passed, declared[1:])),
        order.returned.dtype if order.returned else status,
        order.returned,
    )


def needs_adapter(convention: Convention, own: Sequence[Passed]) -> bool:
    def outline(convention: Convention) -> list[object]:
        # By name, since NumPy compares None equal to float64.
        each = [(x.passed.position, str(x.dtype), x.by_reference) for x in convention.arguments]
        return [*each, str(convention.returns), convention.returned is None]

    return outline(convention) != outline(assumed(Order(list(own))))


def _type(dtype: np.dtype[Any] | None) -> llvm.Type:
    if dtype is None:
        return llvm.PTR
    return llvm.Type(c_type(dtype) if dtype.kind == "f" else f"i{8 * dtype.itemsize}")


def _promoted(dtype: np.dtype[Any] | None) -> np.dtype[Any] | None:
    """Anything narrower than an int is widened to one, before it is passed."""
    return _INT if dtype is not None and dtype.itemsize < _INT.itemsize else dtype


def adapter(convention: Convention, own: Sequence[Passed], catches: bool) -> llvm.Library:
    """Its `entry` takes the `own` arguments and then the routine's address, and gives a status."""
    types = [llvm.PTR if x.is_array else _type(x.dtype) for x in own]
    f = llvm.Module().function("entry", "i32", [*types, llvm.PTR], False)

    def converted(x: llvm.Value, dtype: np.dtype[Any] | None, signed: bool = True) -> llvm.Value:
        how = "trunc" if x.type.bits > _type(dtype).bits else "sext" if signed else "zext"
        return f.cast(how, x, _type(dtype).scalar)

    values, statuses, c_types = [], [], []
    for passed, dtype, by_reference in convention.arguments:
        if passed.role in ("status", "constant"):
            value = llvm.constant(0 if passed.role == "status" else int(passed.name), _type(dtype))
        elif passed.is_array and dtype is not None:
            value = f.load(f.parameters[passed.position], _type(dtype))
        else:
            value = f.parameters[passed.position]
        signed = passed.dtype is None or passed.dtype.kind == "i"
        value = converted(value, dtype if by_reference else _promoted(dtype), signed)
        if by_reference:
            f.store(value, cell := f.alloca(value.type))
            statuses += [(cell, value.type)] * (passed.role == "status")
            value = cell
        elif dtype is not None:
            value = f.as_argument(value, dtype)
        values.append(value)
        c_types.append(_c_type(value.type, signed))

    returns = None if convention.returns is None else _type(convention.returns)
    imports = {}
    if catches:
        imports["guard"] = _guard(tuple(c_types), _c_type(returns) if returns else "void")
        f.store(llvm.constant(0, llvm.I32), threw := f.alloca(llvm.I32))
        statuses.insert(0, (threw, llvm.I32))
        value = f.call("guard", returns, *values, f.parameters[-1], threw)
    else:
        value = f.call(f.parameters[-1], returns, *values)
    found = [f.load(*status) for status in statuses]
    if convention.returned is not None:
        f.store(value, f.parameters[convention.returned.position])
    elif returns is not None:
        found.append(value)
    for status in found:
        with f.when(f.compare("icmp ne", status, llvm.constant(0, status.type))):
            # A wider status must not become 0 on the way.
            narrow = converted(status, _INT)
            is_lost = f.compare("icmp eq", narrow, llvm.constant(0, llvm.I32))
            f.ret(f.select(is_lost, llvm.constant(-1, llvm.I32), narrow))
    f.ret(llvm.constant(0, llvm.I32))
    return llvm.load(f.module, ["entry"], imports)


def _c_type(type: llvm.Type, signed: bool = True) -> str:
    names = {"ptr": "void *", "float": "float", "double": "double"}
    return names.get(type.scalar) or f"{'' if signed else 'u'}int{type.bits}_t"


@functools.cache
def _guard(types: tuple[str, ...], result: str) -> int:
    """C++ that makes the call and catches: an exception cannot unwind through compiled code."""
    declared = "".join(f"{type} a{n}, " for n, type in enumerate(types))
    passed = ", ".join(f"a{n}" for n in range(len(types)))
    source = (
        f'#include <stdint.h>\nextern "C" {result} guard({declared}'
        f"{result} (*f)({', '.join(types)}), int *status) {{ try {{ return f({passed}); }}"
        f" catch (...) {{ *status = {THREW}; return {result}(); }} }}"
    )
    address = recipes.address_of(build(CPP, source, ()).library, "guard")
    assert address is not None
    return address
