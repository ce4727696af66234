"""Compiled code calls LAPACK and BLAS with no Python in between.

Fortran takes every argument by pointer, with 32-bit integers, and wants to be asked how much
workspace it needs. So each kind of call gets a small adapter from the convention of `native_call`,
compiled when it is first needed.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import (
    I8,
    I32,
    I64,
    PTR,
    Function,
    Module,
    Type,
    Value,
    constant,
    scalar_type,
)
from ferrule.core.array import Array
from ferrule.core.dims import Shape
from ferrule.core.source import located
from ferrule.core.types import INDEX, ShapedArray, real_dtype
from ferrule.primitives.linalg.routines import MARGIN_SHIFT, Argument, routine_address
from ferrule.primitives.native import NativeFunction, native_call_p

# Up to this size LAPACK uses one thread, so ours can divide a stack without competing with it.
_LARGEST_PARALLEL = 32
IMPORT_PREFIX = "ferrule_lapack_"
# These details are given when the adapter is called, so one adapter serves every size.
_SIZED = ("integer", "result", "scratch")


def lower_lapack(
    *operands: Array, routine: str, batch: Shape, arguments: tuple[Argument, ...]
) -> list[Array]:
    remaining = iter(enumerate(operands))
    results: list[ShapedArray] = []
    aliases = []
    for role, detail in arguments:
        if role in ("read", "updated"):
            position, x = next(remaining)
            if role == "updated":
                aliases.append((len(results), position))
                results.append(ShapedArray(x.shape[len(batch) :], x.dtype))
        elif role == "result":
            results.append(detail)
    sizes = [detail for role, detail in arguments if role == "integer"]
    pattern = tuple(Argument(x.role) if x.role in _SIZED else x for x in arguments)
    return native_call_p(
        *operands,
        function=_adapter(routine, pattern),
        batch=batch,
        results=tuple(results),
        scratch=tuple(detail for role, detail in arguments if role == "scratch"),
        values=tuple((INDEX, size) for size in sizes),
        aliases=tuple(aliases),
        parallel=all(isinstance(size, int) and size <= _LARGEST_PARALLEL for size in sizes),
    )


@functools.cache
def _adapter(routine: str, arguments: tuple[Argument, ...]) -> NativeFunction:
    module = Module()
    symbol = IMPORT_PREFIX + routine
    _write_adapter(module, symbol, arguments)
    code = link.compile_object(module.text(), optimize=False)
    library = link.load(code, {symbol: routine_address(routine)}, ["adapter"])

    def error(status: int) -> MemoryError:
        message = f"there is no memory for the workspace of {routine}. Use smaller matrices."
        return MemoryError(located(message))

    return NativeFunction(routine, library.address("adapter"), error, library, harmless=True)


def _write_adapter(module: Module, symbol: str, arguments: Sequence[Argument]) -> None:
    groups = ("read", "updated"), ("updated", "result"), ("scratch",), ("integer",)
    counts = [sum(role in group for role, _ in arguments) for group in groups]
    types = [PTR] * sum(counts[:-1]) + [I64] * counts[-1]
    f = module.function("adapter", "i32", types, internal=False)
    parameters = iter(f.parameters)
    operands, results, scratch, sizes = (iter([next(parameters) for _ in range(n)]) for n in counts)

    pointers, workspaces = [], {}
    for role, detail in arguments:
        if role == "letter":
            pointers.append(_on_stack(f, constant(ord(detail), I8)))
        elif role == "integer":
            pointers.append(_on_stack(f, f.cast("trunc", next(sizes), "i32")))
        elif role == "one":
            pointers.append(_number_on_stack(f, 1, detail))
        elif role == "workspace":
            workspaces[len(pointers)] = detail
            pointers += [_number_on_stack(f, 0, detail), _on_stack(f, constant(-1, I32))]
        else:
            if role == "updated":
                next(operands)  # It is the same memory as the result.
            pointers.append(next({"read": operands, "scratch": scratch}.get(role, results)))

    failed = constant(False, Type("i1"))
    if workspaces:
        f.call(symbol, None, *pointers)  # It only says how much it wants.
    for n, dtype in workspaces.items():
        pointers[n] = _allocate(f, pointers[n], pointers[n + 1], dtype)
        failed = f.binary("or", failed, f.compare("icmp eq", pointers[n], constant(0, PTR)))
    with f.when(f.binary("xor", failed, constant(True, failed.type))):
        f.call(symbol, None, *pointers)
    for n in workspaces:
        f.call("free", None, pointers[n])
    f.ret(f.cast("zext", failed, "i32"))


def _on_stack(f: Function, *values: Value) -> Value:
    start = f.alloca(values[0].type, len(values))
    for position, value in enumerate(values):
        f.store(value, f.offset(start, value.type.scalar, position))
    return start


def _part_type(dtype: np.dtype[Any]) -> Type:
    return Type(scalar_type(real_dtype(dtype)))


def _number_on_stack(f: Function, number: int, dtype: np.dtype[Any]) -> Value:
    """It is followed by a zero, which is its imaginary part if it has one."""
    return _on_stack(f, constant(number, _part_type(dtype)), constant(0, _part_type(dtype)))


def _allocate(f: Function, answer: Value, length_argument: Value, dtype: np.dtype[Any]) -> Value:
    """The workspace that the routine asked for in `answer`, or null."""
    wanted = f.load(answer, _part_type(dtype))
    length = f.cast("sext" if dtype.kind == "i" else "fptosi", wanted, "i64")
    margin = f.binary(
        "add", f.binary("ashr", length, constant(MARGIN_SHIFT, I64)), constant(1, I64)
    )
    length = f.binary("add", length, margin)
    f.store(f.cast("trunc", length, "i32"), length_argument)
    return f.call("malloc", PTR, f.binary("mul", length, constant(dtype.itemsize, I64)))
