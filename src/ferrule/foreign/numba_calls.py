"""Calling a `numba.njit` function natively, through an adapter with the C convention.

The adapter wraps pointers as arrays, calls the function, and copies its results out. If anything is
amiss (an exception, or a result of the wrong type) it has that item run again from Python, which
raises exactly what eager code would.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numba
import numpy as np
from numba.core.base import BaseContext
from numba.core.dispatcher import Dispatcher
from numba.extending import intrinsic

from ferrule import ShapedArray
from ferrule.errors import located
from ferrule.extend import Dim, Params
from ferrule.extend.native import Argument, NativeFunction, array_at

_FLOAT, _INTEGER = np.dtype(np.float64), np.dtype(np.int64)
# `run_item(operands, params, result_types)` calls the function from Python, and checks its results.
RunItem: TypeAlias = Callable[
    [Sequence[np.ndarray], Params, Sequence[ShapedArray]], Sequence[np.ndarray]
]


class _Block(NamedTuple):
    """What an adapter must know of an operand or a result. Sizes are passed when it is called."""

    rank: int
    dtype: np.dtype[Any]


class _Layout(NamedTuple):
    """An adapter's arguments: a pointer for each block, their sizes, then the numbers."""

    operands: tuple[_Block, ...]
    results: tuple[_Block, ...]
    several: bool
    numbers: tuple[tuple[str, np.dtype[Any]], ...]
    constants: tuple[tuple[str, object], ...]


class Adapters:
    """The adapters of one function, compiled as they are needed."""

    def __init__(self, function: Dispatcher, name: str, run_item: RunItem) -> None:
        self._function, self._name, self._run_item = function, name, run_item
        self._compiled: dict[Hashable, NativeFunction] = {}
        self._errors: dict[int, BaseException] = {}
        self._statuses = itertools.cycle(range(2, 2**15))

    def find(
        self,
        operands: Sequence[ShapedArray],
        results: Sequence[ShapedArray],
        several: bool,
        params: Params,
    ) -> tuple[NativeFunction, list[Argument]]:
        """The function to call for one item of these types, and what to pass it by value."""
        numbers = {
            name: _FLOAT if type(value) is float else _INTEGER
            for name, value in params.items()
            if type(value) in (float, Dim) or (type(value) is int and abs(value) < 2**63)
        }
        layout = _Layout(
            tuple(_Block(x.ndim, x.dtype) for x in operands),
            tuple(_Block(x.ndim, x.dtype) for x in results),
            several,
            tuple(numbers.items()),
            tuple((name, value) for name, value in params.items() if name not in numbers),
        )
        # The adapter keeps its constants alive, so no other object can take their ids.
        key = *layout[:-1], *((name, id(value)) for name, value in layout.constants)
        if key not in self._compiled:
            self._compiled[key] = self._compile(layout)
        sizes = [(_INTEGER, size) for x in (*operands, *results) for size in x.shape]
        return self._compiled[key], [*sizes, *((d, params[name]) for name, d in numbers.items())]

    def _compile(self, layout: _Layout) -> NativeFunction:
        blocks = layout.operands + layout.results
        by_value = [_INTEGER] * sum(block.rank for block in blocks) + [d for _, d in layout.numbers]
        in_python = ctypes.CFUNCTYPE(
            ctypes.c_int32,
            *[ctypes.c_void_p] * len(blocks),
            *map(np.ctypeslib.as_ctypes_type, by_value),
        )(lambda *arguments: self._from_python(layout, arguments))
        returned, copies = self._return_type(layout)
        scope: dict[str, Any] = {
            "function": self._function,
            "in_python": in_python,
            "carray": numba.carray,
            "private": np.copy if copies else _read_only,
            **{f"dtype{n}": block.dtype.type for n, block in enumerate(blocks)},
            **{f"constant{n}": value for n, (_, value) in enumerate(layout.constants)},
        }
        exec(_adapter_source(layout, _fits(returned, layout)), scope)
        types = [numba.types.voidptr] * len(blocks) + list(map(numba.from_dtype, by_value))
        adapter = numba.cfunc(numba.int32(*types))(scope["adapter"])
        return NativeFunction(self._name, adapter.address or 0, self._error, (adapter, scope))

    def _return_type(self, layout: _Layout) -> tuple[numba.types.Type, bool]:
        """What the function returns, and whether it needs operands that it can write to."""
        keywords = {name: numba.from_dtype(dtype) for name, dtype in layout.numbers}
        keywords |= {name: numba.typeof(value) for name, value in layout.constants}

        def resolve(readonly: bool) -> numba.types.Type:
            operands = [
                numba.types.Array(numba.from_dtype(dtype), rank, "C", readonly)
                if rank
                else numba.from_dtype(dtype)
                for rank, dtype in layout.operands
            ]
            context = self._function.typingctx
            call = numba.typeof(self._function).get_call_type(context, operands, keywords)
            if call is None:
                raise TypeError(
                    located(
                        f"{self._name} has no Numba signature for {tuple(operands)}. "
                        "Convert the operands with astype(), or name their types with dtype=."
                    )
                )
            return call.return_type

        try:
            return resolve(readonly=True), False
        except Exception:  # Numba's compiler refuses a write in many ways; other faults show again
            return resolve(readonly=False), True

    def _from_python(self, layout: _Layout, arguments: Sequence[Any]) -> int:
        """Run one item; gives 0, or the status under which its exception is kept."""
        try:
            blocks = layout.operands + layout.results
            values = iter(arguments[len(blocks) :])
            views = [
                array_at(address, ShapedArray(tuple(itertools.islice(values, rank)), dtype))
                for address, (rank, dtype) in zip(arguments, blocks, strict=False)
            ]
            operands, targets = views[: len(layout.operands)], views[len(layout.operands) :]
            params = {name: next(values) for name, _ in layout.numbers} | dict(layout.constants)
            types = [ShapedArray(target.shape, target.dtype) for target in targets]
            results = self._run_item([x.copy()[()] for x in operands], params, types)
            for target, result in zip(targets, results, strict=True):
                target[...] = result
        except BaseException as error:
            status = next(self._statuses)
            self._errors[status] = error
            return status
        return 0

    def _error(self, status: int) -> BaseException:
        return self._errors.pop(status, None) or KeyboardInterrupt()


@intrinsic
def _read_only(context: object, array: numba.types.Array) -> object:
    def generate(
        context: BaseContext, builder: object, signature: object, arguments: Sequence[object]
    ) -> object:
        context.nrt.incref(builder, array, arguments[0])
        return arguments[0]

    return array.copy(readonly=True)(array), generate


def _fits(returned: numba.types.Type, layout: _Layout) -> bool:
    """Whether results of this Numba type are sure to pass eager code's checks, but for sizes."""

    def fits(type: numba.types.Type, block: _Block) -> bool:
        if isinstance(type, numba.types.Array):
            return type.ndim == block.rank and type.dtype == numba.from_dtype(block.dtype)
        if block.rank or not isinstance(type, (numba.types.Number, numba.types.Boolean)):
            return False
        # A scalar reaches Python as a Python number, which takes the result's precision.
        found = np.dtype(str(numba.types.unliteral(type)))
        return (
            found == block.dtype
            or (block.dtype.kind in "fc" and found.kind in "biuf")
            or (found.kind == block.dtype.kind == "c")
        )

    if not layout.several:
        return fits(returned, layout.results[0])
    if returned == numba.types.none:
        return not layout.results
    return (
        isinstance(returned, numba.types.BaseTuple)
        and len(returned) == len(layout.results)
        and all(map(fits, cast(Any, returned), layout.results))
    )


def _adapter_source(layout: _Layout, fits: bool) -> str:
    blocks, count = layout.operands + layout.results, len(layout.operands)
    sizes = [[f"size{n}_{axis}" for axis in range(block.rank)] for n, block in enumerate(blocks)]
    arguments = [f"pointer{n}" for n in range(len(blocks))] + list(itertools.chain(*sizes))
    arguments += [f"number{n}" for n in range(len(layout.numbers))]
    shapes = ["(" + "".join(f"{size}, " for size in names) + ")" for names in sizes]
    views = [f"carray(pointer{n}, {shape}, dtype{n})" for n, shape in enumerate(shapes)]

    passed = [f"private({v})" if b.rank else f"{v}[()]" for v, b in zip(views, layout.operands)]  # noqa: B905
    # Numba has matched these keywords to the function's parameters, so they are identifiers.
    passed += [f"{name}=number{n}" for n, (name, _) in enumerate(layout.numbers)]
    passed += [f"{name}=constant{n}" for n, (name, _) in enumerate(layout.constants)]
    results = [f"results[{n}]" if layout.several else "results" for n in range(len(layout.results))]
    ranked = [n for n, block in enumerate(layout.results) if block.rank]
    tests = [f"{results[n]}.shape == {shapes[count + n]}" for n in ranked]
    stores = [
        f"{views[count + n]}[{'...' if n in ranked else '()'}] = {result}"
        for n, result in enumerate(results)
    ]
    natively = [
        "try:",
        f"    results = function({', '.join(passed)})",
        f"    if {' and '.join(tests) or 'True'}:",
        *(f"        {line}" for line in [*stores, "return 0"]),
        "except Exception:",
        "    pass",
    ]
    body = [*(natively if fits else []), f"return in_python({', '.join(arguments)})"]
    return "\n    ".join([f"def adapter({', '.join(arguments)}):", *body])
