"""A compiled program, and the Python side of running it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.cpu.compiler import Compilation, compile_to_llvm
from ferrule.backends.cpu.emit.routine import ENTRY, Status
from ferrule.backends.cpu.host_calls import HOST_CALL_ADDRESS, with_host_calls
from ferrule.backends.cpu.ir.statements import Check
from ferrule.backends.cpu.native import link, pool
from ferrule.backends.cpu.native.python_function import as_builtin
from ferrule.backends.cpu.passes.memory import ALIGNMENT
from ferrule.core.dims import substitute
from ferrule.core.evaluate import specialize
from ferrule.core.program import Program
from ferrule.core.source import at_source
from ferrule.core.types import ShapedArray
from ferrule.ops.indexing import index_error
from ferrule.ops.linalg.routines import routine_address

# From this size, results start on a cache line, so that no vector straddles two.
_LEAST_ALIGNED_BYTES = 32 * 1024
_MOST_REMEMBERED_SIZES = 256


class _Instance(NamedTuple):
    """What follows from one choice of the symbolic sizes."""

    sizes: Mapping[str, int]
    outputs: list[ShapedArray]
    allocators: list[Callable[[], np.ndarray]]
    table: np.ndarray
    arena_bytes: int


class Executable:
    """May be called from several threads at once: each call gets an arena of its own."""

    def __init__(self, program: Program, compilation: Compilation | None = None) -> None:
        self._output_types = program.output_types
        emitted, plan = compilation or compile_to_llvm(program)
        self._constants = [buffer.values for buffer in emitted.constants]
        self._table, self._fallible, self._calls = emitted.table, emitted.fallible, emitted.calls
        self._arena_bytes = ALIGNMENT + plan.shared_bytes
        if emitted.threaded:
            self._arena_bytes += pool.thread_count() * plan.thread_bytes
        self._entry = _machine_code(emitted.text, emitted.threaded, frozenset(emitted.products))
        self._instances: dict[tuple[tuple[str, int], ...], _Instance] = {}
        self._arenas: list[np.ndarray] = []

    def __call__(
        self, operands: Sequence[np.ndarray], sizes: tuple[tuple[str, int], ...] = ()
    ) -> tuple[list[np.ndarray], list[ShapedArray]]:
        """The results and their types, for contiguous, aligned operands of the right types."""
        instance = self._instances.get(sizes) or self._instantiate(sizes)
        results = [allocate() for allocate in instance.allocators]
        try:
            arena = self._arenas.pop()
        except IndexError:
            arena = _new_arena(instance.arena_bytes)
        if len(arena) < instance.arena_bytes:
            arena = _new_arena(instance.arena_bytes)
        arrays: Any = (*operands, *results, *self._constants, instance.table, arena)
        try:
            if self._calls:
                status = with_host_calls(self._entry, arrays, self._calls, instance.sizes)
            else:
                status = self._entry(arrays)
            if status:
                raise self._error(status, arena, instance)
        finally:
            self._arenas.append(arena)
        return results, instance.outputs

    def _instantiate(self, key: tuple[tuple[str, int], ...]) -> _Instance:
        sizes = dict(key)
        table = np.array([substitute(word, sizes) for word in self._table], np.int64)
        outputs = specialize(self._output_types, sizes)
        if len(self._instances) >= _MOST_REMEMBERED_SIZES:
            self._instances.clear()
        arena_bytes = int(substitute(self._arena_bytes, sizes))
        instance = _Instance(sizes, outputs, list(map(_allocator, outputs)), table, arena_bytes)
        self._instances[key] = instance
        return instance

    def _error(self, status: int, arena: np.ndarray, instance: _Instance) -> BaseException:
        if status < Status.FIRST_FALLIBLE:
            return KeyboardInterrupt()  # only that can stop a callback before it has its guard up
        failed = self._fallible[status - Status.FIRST_FALLIBLE]
        first, second = arena[:16].view(np.int64).tolist()
        with at_source(failed.source):
            if isinstance(failed, Check):
                size = specialize(failed.size, instance.sizes)
                return index_error(first, second, size, failed.axis)
            return failed.function.error(first)


@functools.lru_cache(maxsize=64)
def _machine_code(text: str, threaded: bool, products: frozenset[str]) -> Callable[[Any], int]:
    """Arrays are not part of the text, so a loop traced anew over new data finds its code here."""
    imports = {f"ferrule_{routine}": routine_address(routine) for routine in products}
    imports |= {"ferrule_host_call": HOST_CALL_ADDRESS} | (pool.imports() if threaded else {})
    return as_builtin(link.load(link.compile_object(text), imports, [ENTRY]), ENTRY)


def _allocator(type: Any) -> Callable[[], np.ndarray]:
    size = type.size * type.dtype.itemsize
    if size < _LEAST_ALIGNED_BYTES:
        return functools.partial(np.empty, type.shape, type.dtype)

    def aligned() -> np.ndarray:
        memory = np.empty(size + ALIGNMENT, np.uint8)
        memory.setflags(write=False)  # to Python only, so that no view can be made writable
        return np.ndarray(type.shape, type.dtype, memory, -memory.ctypes.data % ALIGNMENT)

    return aligned


def _new_arena(size: int) -> np.ndarray:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :]
