"""A compiled program, and the Python side of running it."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.cpu.caching import Compilation
from ferrule.backends.cpu.compiler import compile_to_llvm
from ferrule.backends.cpu.emit.routine import ENTRY, Status
from ferrule.backends.cpu.ir.statements import Check
from ferrule.backends.cpu.passes.memory import ALIGNMENT
from ferrule.backends.cpu.runtime import linking
from ferrule.backends.cpu.runtime.host_calls import with_host_calls
from ferrule.backends.llvm import cpython
from ferrule.core import early_exits
from ferrule.core.dims import Dim, substitute
from ferrule.core.evaluate import specialize
from ferrule.core.memory import array_bytes, require_countable, require_memory
from ferrule.core.program import Program
from ferrule.core.source import at_source
from ferrule.core.types import ShapedArray
from ferrule.primitives.opaque import Lifetime, has_opaque, word_type
from ferrule.primitives.value_checks import failed_check
from ferrule.system.threads import thread_count
from ferrule.transforms.sized import MOST_REMEMBERED_SIZES, Sizes

# From this size, results start on a cache line, so that no vector straddles two.
_LEAST_ALIGNED_BYTES = 32 * 1024

# The workspaces that no call is using, shared by all executables. Each is an arena, room for the
# addresses of a call's arrays, and a weak reference to the executable that it was made for.
# It is emptied when that is dropped.
_idle: list[list[Any]] = []


@dataclass(frozen=True, slots=True)
class _Instance:
    """What follows from one choice of the symbolic sizes."""

    sizes: Mapping[str, int]
    outputs: list[ShapedArray]
    allocators: list[Callable[[], np.ndarray]]
    fixed: list[np.ndarray]  # the constants, and the table of sizes
    arena_bytes: int


class NativeEntry(NamedTuple):
    """Compiled code for a caller that is not Python, on any thread and with no lock.

    At `address` is `int32 run(void **addresses)`: those of the operands, the results, the `fixed`
    arrays, and an arena of that call's own, which starts on a cache line and with 64 zero bytes.
    For a status other than 0, `error` takes it and the first two int64 of the arena.
    """

    address: int
    fixed: list[np.ndarray]
    arena_bytes: int
    error: Callable[[int, int, int], BaseException]
    owner: object  # keeps the code loaded


class Executable:
    """May be called from several threads at once: each call has an arena to itself."""

    def __init__(self, program: Program, compilation: Compilation | None = None) -> None:
        self._types = program.input_types, program.output_types
        self._output_types = list(map(word_type, program.output_types))
        emitted, plan = compilation or compile_to_llvm(program, linking.begin_libraries)
        self._constants = [np.ascontiguousarray(buffer.values) for buffer in emitted.constants]
        self._fallible, self._calls = emitted.fallible, emitted.calls
        self._has_objects = bool(self._calls) or any(map(has_opaque, self._types))
        self._arena_bytes = ALIGNMENT + plan.shared_bytes
        if emitted.threaded:
            self._arena_bytes += thread_count() * plan.thread_bytes
        self._library = linking.machine_code(emitted)
        self._table, self._has_effects = emitted.table, bool(program.effects)
        self._entry = cpython.as_builtin(self._library, ENTRY, emitted.unlocks)
        self._instances: dict[Sizes, _Instance] = {}
        self._num_arrays = len(program.inputs) + len(program.outputs) + len(self._constants) + 2

    def __call__(
        self,
        operands: Sequence[np.ndarray],
        sizes: Sizes = (),
        results: list[np.ndarray] | None = None,
        on_words: bool = False,
    ) -> tuple[list[np.ndarray], list[ShapedArray]]:
        """The results and their types, for contiguous, aligned arrays of the right types."""
        if self._has_objects and not on_words:
            return self._with_objects(operands, sizes, results)
        instance = self._instances.get(sizes) or self._instantiate(sizes)
        arena_bytes = instance.arena_bytes
        if results is None:
            results = []
            for allocate in instance.allocators:  # a comprehension would cost a call
                results.append(allocate())
        try:
            arena, addresses, _ = workspace = _idle.pop()
        except (IndexError, ValueError):
            arena, addresses, _ = workspace = self._new_workspace(arena_bytes, 0)
        if len(arena) < arena_bytes or len(addresses) < self._num_arrays:
            del arena, workspace[:]  # freed first, so that both never exist together
            arena, addresses, _ = workspace = self._new_workspace(arena_bytes, len(addresses))
        arrays: Any = (*operands, *results, *instance.fixed, arena, addresses)
        try:
            if self._calls:
                status = with_host_calls(self._entry, arrays, self._calls, instance.sizes)
            else:
                status = self._entry(arrays)
            if status:
                raise self._error(instance, status, *arena[:16].view(np.int64).tolist())
        except BaseException:
            self._note_exit()
            raise
        finally:
            _idle.append(workspace)
        return results, instance.outputs

    def _with_objects(
        self, operands: Sequence[np.ndarray], sizes: Sizes, results: list[np.ndarray] | None
    ) -> tuple[list[np.ndarray], list[ShapedArray]]:
        inputs, outputs = self._types
        with Lifetime() as lifetime:
            values, types = self(lifetime.words(operands, inputs), sizes, results, on_words=True)
            if not has_opaque(outputs):
                return values, types
            return lifetime.objects(values, outputs), specialize(outputs, dict(sizes))

    def native(self, sizes: Sizes = ()) -> NativeEntry | None:
        """None if the code calls back into Python, or takes or gives its objects."""
        if self._has_objects:
            return None
        instance = self._instantiate(sizes)
        address = self._library.address(ENTRY)

        def error(*status: int) -> BaseException:
            self._note_exit()
            return self._error(instance, *status)

        return NativeEntry(address, instance.fixed, instance.arena_bytes, error, self)

    def _instantiate(self, key: Sizes) -> _Instance:
        sizes = dict(key)
        words = [int(substitute(word, sizes)) for word in self._table]
        outputs = specialize(self._output_types, sizes)
        arena_bytes = int(substitute(self._arena_bytes, sizes))
        needed = arena_bytes + sum(map(array_bytes, outputs))
        require_memory(needed, "this compiled function, for its results and scratch space,")
        for word, value in zip(self._table, words, strict=True):
            if isinstance(word, Dim):
                require_countable(abs(value), "an array inside this compiled function")
        if len(self._instances) >= MOST_REMEMBERED_SIZES:
            self._instances.clear()
        fixed = [*self._constants, np.array(words, np.int64)]
        instance = _Instance(sizes, outputs, list(map(_allocator, outputs)), fixed, arena_bytes)
        self._instances[key] = instance
        return instance

    def _new_workspace(self, arena_bytes: int, num_addresses: int) -> list[Any]:
        memory = np.empty(arena_bytes + ALIGNMENT, np.uint8)
        addresses = np.empty(max(num_addresses, self._num_arrays), np.uintp)
        workspace: list[Any] = [memory[-memory.ctypes.data % ALIGNMENT :], addresses]
        workspace.append(weakref.ref(self, lambda _: workspace.clear()))
        return workspace

    def _note_exit(self) -> None:
        if self._has_effects:
            early_exits.note()

    def _error(self, instance: _Instance, status: int, first: int, second: int) -> BaseException:
        failed = self._fallible[status - Status.FIRST_FALLIBLE]
        with at_source(failed.source):
            if isinstance(failed, Check):
                size = specialize(failed.size, instance.sizes)
                return failed_check(first, second, size, failed.axis)
            return failed.function.error(first)


def _allocator(type: Any) -> Callable[[], np.ndarray]:
    size = array_bytes(type)
    if size < _LEAST_ALIGNED_BYTES:
        return functools.partial(np.empty, type.shape, type.dtype)

    def aligned() -> np.ndarray:
        memory = np.empty(size + ALIGNMENT, np.uint8)
        start = (
            -ctypes.addressof(ctypes.c_char.from_buffer(memory.data)) % ALIGNMENT
        )  # the quickest way
        memory.setflags(write=False)  # to Python only, so that no view can be made writable
        return np.ndarray(type.shape, type.dtype, memory, start)

    return aligned
