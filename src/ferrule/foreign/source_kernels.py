"""`derivatives="source"`: a kernel whose general lowering is its own source, read as a program.

So it has every derivative, and batches, fuses and runs on XLA as any other function does. The
routine as compiled stays its `impl`, which lets `check_primitive` compare the two.
"""

from __future__ import annotations

import ctypes
import functools
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

import ferrule
from ferrule import Array
from ferrule import numpy as xp
from ferrule.errors import located
from ferrule.extend import Dim, Dtypes, Size, load_module, require_size
from ferrule.foreign import ordering
from ferrule.foreign.host_kernels import HostKernel, failure, kernel_error
from ferrule.foreign.machine_code import KernelError
from ferrule.foreign.prototypes import Passed

if TYPE_CHECKING:
    from ferrule.frontends.llvm.routines import Buffer, Translation

# A Python loop over about this many items takes as long as compiling a native one.
_MOST_ITEMS_IN_PYTHON = 4000


class SourceKernel(HostKernel):
    def read(self, text: str) -> None:
        """Take the LLVM IR of the sources, in place of calls to the compiled routine."""
        if handles := [name for name, dtype in self._params.items() if dtype is None]:
            raise NotImplementedError(
                located(
                    f'derivatives="source" cannot see what the pointer {handles[0]} refers to. '
                    "Pass those numbers as operands."
                )
            )
        self._front_end = load_module("ferrule.frontends.llvm.routines")
        self._source = self._front_end.Source(text)
        self._translation = functools.lru_cache(64)(self._translate)
        del self.lowerings["cpu"]
        self.def_lowering(self._as_program)
        self.def_impl(self._as_compiled)

    @property
    def library(self) -> ctypes.CDLL:
        if names := self._source.variables():
            raise AttributeError(
                located(
                    f'with derivatives="source", {self.name} has no library: the global {names[0]} '
                    "is read as a constant, and a change to it would be lost. Make it an operand "
                    "or a parameter, or declare it const or static."
                )
            )
        return self._library

    def check_reading(self) -> None:
        """Raise now for what cannot be read, if no sizes or parameters are needed to tell."""
        for dtypes in () if self.signature.names or self._params else self.symbols:
            self._translation(dtypes, (), ())

    def undefined_call(self, error: OSError) -> Exception:
        """What to raise for a library that did not load."""
        return self._source.undefined_call(re.findall(r"symbol\W+(\w+)", str(error))) or error

    def runs_natively(self) -> bool:
        return False

    def _find(self, operands: list[Array], params: dict[str, object]) -> Translation:
        sizes = self.signature.match(self.name, [x.shape for x in operands], params).sizes
        values = tuple(value for _, value in self._by_value(params))
        # A symbolic size cannot be hashed, and -0.0 must not share a translation with 0.0.
        keys = [tuple(map(_Keyed, group)) for group in (sizes.values(), values)]
        return self._translation(self.dtypes_of(operands), *keys)

    def _as_compiled(self, /, *operands: np.ndarray, **params: object) -> object:
        arrays = list(map(xp.asarray, operands))
        # The program goes first, since the routine itself would crash or end the process.
        if self._find(arrays, params).may_raise:
            self._as_program(*arrays, **params)
        compiled = functools.partial(self._lower, **params)
        batch = self.signature.match(self.name, [x.shape for x in arrays], params).batch
        return (ferrule.jit(compiled) if math.prod(batch) > _MOST_ITEMS_IN_PYTHON else compiled)(
            *arrays
        )

    def _as_program(self, /, *operands: Array, **params: object) -> Array | list[Array]:
        match = self.signature.match(self.name, [x.shape for x in operands], params)
        run, arrays = self._find(list(operands), params).run, list(operands)
        counts = (math.prod(x.shape[len(match.batch) :]) for x in operands)
        for size in (x for x in (*counts, *params.values()) if isinstance(x, Dim) and arrays):
            message = f"{self.name} is read for symbolic sizes from 0 to 2**30, and {size} is not."
            for slack in (size, self._front_end.LARGEST_SYMBOLIC_SIZE - size):
                arrays[0] = require_size(arrays[0], slack, message)
        for _ in match.batch:
            run = ferrule.vmap(run)
        results = run(*arrays)
        return results if self.multiple_results else results[0]

    def _translate(
        self, dtypes: Dtypes, keyed_sizes: tuple[_Keyed, ...], keyed_values: tuple[_Keyed, ...]
    ) -> Translation:
        sizes = dict(zip(self.signature.names, (x.value for x in keyed_sizes), strict=True))
        shapes = [
            tuple(self.signature.evaluate(n, sizes) for n in x) for x in self.signature.results
        ]
        routine = self._routine(dtypes, sizes, [x.value for x in keyed_values])

        def run(*operands: Array) -> list[Array]:
            results = routine.run(*map(_flattened, operands))
            return list(map(_restored, results, shapes, dtypes.results))

        run.__name__ = run.__qualname__ = self.name
        is_symbolic = any(isinstance(x.value, Dim) for x in (*keyed_sizes, *keyed_values))
        return routine._replace(run=run if is_symbolic else ferrule.jit(run))

    def _routine(self, dtypes: Dtypes, sizes: Mapping[str, Size], values: list[Any]) -> Translation:
        symbol, entry, own = self.symbols[dtypes], self.entries[dtypes], self.passed(dtypes)
        call = self._front_end.Call(self._source, functools.partial(_stopped, symbol))
        first_result, given = len(dtypes.operands), [*sizes.values(), *values]
        buffers: list[Buffer] = []
        for x in (x for x in own if x.is_array):
            assert x.dtype is not None
            count = math.prod(self.signature.evaluate(n, sizes) for n in x.shape)
            count *= 2 if x.dtype.kind == "c" else 1
            if x.role == "result" and (n := x.position - first_result) in self._aliases:
                buffers.append(buffers[self._aliases[n]])
            else:
                buffers.append(call.buffer(ordering.label(x), _stored(x.dtype), count, x.role))

        def number(x: Passed, dtype: np.dtype[Any]) -> object:
            if x.is_array:
                return call.load(buffers[x.position])
            if x.role in ("status", "constant"):
                return 0 if x.role == "status" else int(x.name)
            value = given[x.position - len(buffers)]
            return dtype.type(value) if dtype.kind == "f" else call.size(value)

        arguments: list[Any] = []
        statuses: list[Buffer] = []
        for x, dtype, by_reference in entry.convention.arguments:
            value = buffers[x.position] if dtype is None else number(x, dtype)
            arguments.append(call.reference(value, _stored(dtype)) if by_reference else value)
            statuses += [arguments[-1]] * (x.role == "status")
        returned = call.run(
            entry.symbol, [*arguments, *map(call.size, self.extents(dtypes, sizes))]
        )
        error = functools.partial(failure, symbol)
        for status in statuses:
            call.require_success(call.load(status), 8 * status.dtype.itemsize, error)
        if entry.convention.returned is not None:
            call.store(buffers[entry.convention.returned.position], returned)
        elif entry.convention.returns is not None:
            call.require_success(returned, 8 * entry.convention.returns.itemsize, error)
        return call.finish(buffers[first_result:][: len(dtypes.results)])


class _Keyed:
    """A size or a parameter that compares by its text."""

    def __init__(self, value: Any) -> None:
        self.value, self._text = value, repr(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


def _stopped(symbol: str, what: str, threw: bool) -> KernelError:
    return kernel_error(symbol, what, ordering.THREW if threw else 1)


def _stored(dtype: Any) -> np.dtype[Any]:
    """The dtype as the routine sees it: integers have no sign, and a complex number two parts."""
    return np.finfo(dtype).dtype if dtype.kind in "fc" else np.dtype(f"i{dtype.itemsize}")


def _flattened(x: Array) -> Array:
    x = xp.stack([x.real, x.imag], axis=-1) if x.dtype.kind == "c" else x
    return x.astype(_stored(x.dtype)).reshape(math.prod(x.shape))


def _restored(x: Array, shape: tuple[Size, ...], dtype: np.dtype[Any]) -> Array:
    if dtype.kind != "c":
        return x.reshape(shape).astype(dtype)
    parts = x.reshape(*shape, 2)
    return ferrule.lax.complex(parts[..., 0], parts[..., 1])
