"""Calling machine code from a lowering, with no Python in between, and loading that code."""

from __future__ import annotations

import ctypes
import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.dims import Dim, Shape, Size
from ferrule.core.memory import array_at
from ferrule.core.primitive import Operands, bind_all, lowering_an_effect
from ferrule.core.source import located
from ferrule.core.types import ShapedArray
from ferrule.extend.entry import ByValue, is_narrow, with_entry
from ferrule.primitives.cuda import CudaKernel, cuda_call_p, cuda_effect_p
from ferrule.primitives.native import NativeFunction, Pointer, native_call_p, native_effect_p
from ferrule.system import libraries
from ferrule.system.cores import ranks_on_this_machine
from ferrule.system.disk_cache import cached
from ferrule.system.libraries import address_of
from ferrule.system.threads import thread_count

__all__ = [
    "Argument",
    "CudaKernel",
    "NativeFunction",
    "Pointer",
    "address_of",
    "array_at",
    "cached",
    "call",
    "call_cuda",
    "load_library",
    "ranks_on_this_machine",
    "thread_count",
]

# What a function takes by value: an address, or a number or a size in a dtype.
Argument: TypeAlias = Pointer | tuple[DTypeLike, float | Dim]


def call(
    function: NativeFunction,
    operands: Operands,
    results: Sequence[ShapedArray],
    arguments: Sequence[Argument] = (),
    *,
    batch: Shape = (),
    scratch: Sequence[ShapedArray] = (),
    aliases: Mapping[int, int] | None = None,
    zeroed: bool = True,
    copied: Collection[int] = (),
    parallel: bool = False,
) -> list[Array]:
    """The results of calling `function` once for each item of a batch.

    It takes a pointer for each operand, result and scratch array, and then the `arguments`. It
    returns an `int`, and any but 0 is an error. Every operand starts with the axes `batch`, and
    `results` and `scratch` are the types of one item. In the lowering of an effect, the call
    is an effect too.

    - `aliases`: `{result: operand}`, for a result that starts as that operand.
    - `zeroed`: whether the other results and the scratch start as zeros.
    - `copied`: the operands that the function may write to, of which it gets copies.
    - `parallel`: whether the items may run on several threads.
    """
    aliases = aliases or {}
    _check_call(function, operands, results, batch, scratch, aliases, copied)
    values = _by_value(function.name, arguments)
    own = [*results, *scratch]
    zeros = [len(operands) + n for n in range(len(own)) if zeroed and n not in aliases]
    if zeros or copied or any(map(is_narrow, values)):
        items = _item_types(operands, batch)
        address, values = with_entry(function.address, items + own, values, zeros, copied)
        function = dataclasses.replace(function, address=address)
        scratch = [*scratch, *(items[n] for n in copied)]
    params = {
        "function": function,
        "batch": tuple(batch),
        "results": tuple(results),
        "scratch": tuple(scratch),
        "values": values,
        "aliases": tuple(aliases.items()),
        "parallel": parallel,
    }
    primitive = native_effect_p if lowering_an_effect.get() else native_call_p
    return bind_all(primitive, operands, params)


def call_cuda(
    function: CudaKernel | NativeFunction,
    operands: Operands,
    results: Sequence[ShapedArray],
    arguments: Sequence[Argument] = (),
    *,
    batch: Shape = (),
    scratch: Sequence[ShapedArray] = (),
    aliases: Mapping[int, int] | None = None,
    zeroed: bool = True,
    copied: Collection[int] = (),
    sizes: Mapping[str, Size] | None = None,
) -> list[Array]:
    """As `call`, but once for the whole batch, on the stream of XLA's GPU.

    The function takes the number of items first, and its pointers are to device memory for them
    all. A `NativeFunction` is a launcher, which runs on the host and takes the stream before that.
    `sizes` are for the launch rule of a `CudaKernel`.
    """
    aliases = aliases or {}
    _check_call(function, operands, results, batch, scratch, aliases, copied)
    # XLA prepares the memory: it is asked for results that start as zeros, or as copies.
    own, items = [*results, *scratch], _item_types(operands, batch)
    cleared = [n for n in range(len(own)) if zeroed and n not in aliases]
    zeros = [prims.full((*batch, *own[n].shape), 0, own[n].dtype) for n in cleared]
    starts = [(n, len(zeros) + x) for n, x in (*aliases.items(), *enumerate(copied, len(own)))]
    params = {
        "function": function,
        "batch": tuple(batch),
        "sizes": tuple((sizes or {}).items()),
        "results": (*own, *(items[n] for n in copied)),
        "values": _by_value(function.name, arguments),
        "aliases": (*zip(cleared, range(len(zeros)), strict=True), *starts),
        "passed": range(len(zeros), len(zeros) + len(operands) + len(own)),
        "written": tuple(n for n in range(len(results)) if n not in aliases),
    }
    primitive = cuda_effect_p if lowering_an_effect.get() else cuda_call_p
    return bind_all(primitive, [*zeros, *operands], params)[: len(results)]


def _check_call(
    function: CudaKernel | NativeFunction,
    operands: Operands,
    results: Sequence[ShapedArray],
    batch: Shape,
    scratch: Sequence[ShapedArray],
    aliases: Mapping[int, int],
    copied: Collection[int],
) -> None:
    """A mistake that got past here would show as a crash, far from its cause."""
    if not isinstance(function, (NativeFunction, CudaKernel)):
        raise TypeError(
            located(
                f"a native call cannot call {function!r:.40}. "
                "Wrap its address in NativeFunction(name, address, error, owner)."
            )
        )
    name = function.name
    if isinstance(function, NativeFunction) and not (
        isinstance(function.address, int) and function.address
    ):
        raise ValueError(
            located(
                f"{name} has the address {function.address!r:.40}. Give a positive integer; "
                "address_of() returns None for a symbol that the library lacks."
            )
        )
    for label, given, kind, items in (
        ("operands", operands, Array, "Ferrule arrays"),
        ("results", results, ShapedArray, "ShapedArray(shape, dtype)"),
        ("scratch", scratch, ShapedArray, "ShapedArray(shape, dtype)"),
        ("batch", batch, (int, np.integer, Dim), "sizes"),
    ):
        if not isinstance(given, Sequence) or not all(isinstance(x, kind) for x in given):
            raise TypeError(
                located(f"{name} was given {label}={given!r:.60}. Give a list of {items}.")
            )
    for label, positions, what, count in (
        ("aliases", aliases.keys(), "result", len(results)),
        ("aliases", aliases.values(), "operand", len(operands)),
        ("copied", copied, "operand", len(operands)),
    ):
        if wrong := [n for n in positions if n not in range(count)]:
            raise ValueError(
                located(
                    f"{label} names {what} {wrong[0]!r} of {name}, which has {count}. "
                    "Count them from 0."
                )
            )


def _item_types(operands: Operands, batch: Shape) -> list[ShapedArray]:
    return [ShapedArray(x.shape[len(batch) :], x.dtype) for x in operands]


def _by_value(name: str, arguments: Sequence[Argument]) -> tuple[ByValue, ...]:
    """Raises for a number that would arrive as another."""
    values: list[ByValue] = []
    for argument in arguments:
        if isinstance(argument, Pointer):
            values.append(argument)
            continue
        try:
            named, number = argument
            dtype = np.dtype(named)
        except (TypeError, ValueError):
            raise TypeError(
                located(
                    f"argument {len(values)} of {name} is {argument!r:.40}. "
                    "Give a Pointer, or a dtype and a number, as in (np.int64, 3)."
                )
            ) from None
        if not _fits(dtype, number):
            raise TypeError(
                located(
                    f"argument {len(values)} of {name} is {number!r:.40}, which cannot be passed "
                    f"by value as {dtype}. Give a Python number that fits in a bool, an integer, "
                    "float32 or float64."
                )
            )
        values.append((dtype, number))
    return tuple(values)


def _fits(dtype: np.dtype, number: object) -> bool:
    if dtype.kind == "f":
        return dtype.itemsize > 2 and isinstance(number, (int, float))
    if dtype.kind not in "biu" or not isinstance(number, int):
        return dtype.kind in "iu" and isinstance(number, Dim)
    count = 2 if dtype.kind == "b" else 1 << 8 * dtype.itemsize
    return 0 <= number + count // 2 * (dtype.kind == "i") < count


def load_library(library: str | os.PathLike[str] | bytes) -> ctypes.CDLL:
    """A shared library, from its path, its name or its contents.

    Unlike `ctypes.CDLL`, this gives the build that is on disk now, beside any older one.
    """
    source: str | bytes
    if isinstance(library, bytes):
        source, what = library, "the library was built, but"
        fix = 'Define what is missing, or link it with the flags "-lname", "-Wl,-rpath,folder".'
        fix = "Add the folder of that DLL to PATH." if os.name == "nt" else fix
    else:
        # The loader looks for a bare name only among the system's libraries.
        source = os.path.abspath(library) if os.path.isfile(library) else os.fspath(library)
        what = f"the library {source}"
        fix = "Give the path of a shared library built for this machine."
    try:
        return (
            libraries.load_code(source)
            if isinstance(source, bytes)
            else libraries.load_file(source)
        )
    except libraries.StaleLibraryError as error:
        raise OSError(located(f"{what} cannot be loaded: {error}")) from None
    except OSError as error:
        is_missing = isinstance(source, str) and not os.path.isfile(source)
        reason = str(error).removeprefix(f"{source}: ") if isinstance(source, str) else error
        kind = FileNotFoundError if is_missing else OSError
        raise kind(located(f"{what} cannot be loaded: {reason}. {fix}")) from None
