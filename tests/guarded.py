"""A mode in which compiled code cannot leave a buffer, or read one too early, unnoticed.

    with guarded("end"):    # or "start"; `pytest --guard=end` does so for every test
        ferrule.jit(f)(x)

For a function compiled inside, every operand, result, constant and scratch buffer, each thread's
and the smallest included, gets pages of its own between pages that cannot be touched. It lies flush
against one of those, and a step past it ends the process with SIGSEGV. So does a write to an
operand or a constant. Results and scratch start as poison, which is NaN in a float. The rest of
each buffer's pages must still hold poison after the call.
"""

import contextlib
import ctypes
import mmap
import sys
from unittest import mock

import numpy as np

from ferrule.backends.cpu import compiler
from ferrule.backends.cpu.ir.buffers import Role
from ferrule.backends.cpu.ir.statements import Tiles, statements_in
from ferrule.backends.cpu.passes.memory import ALIGNMENT, MemoryPlan
from ferrule.backends.cpu.runtime import executable
from ferrule.core.dims import substitute
from ferrule.system.threads import thread_count

SIDES = "end", "start"
_PAGE = mmap.PAGESIZE
_GUARD = 16 * _PAGE
_IS_WINDOWS = sys.platform == "win32"
_NOTHING, _READ, _WRITE = (1, 2, 4) if _IS_WINDOWS else (0, 1, 3)


@contextlib.contextmanager
def guarded(side):
    """`side` is the one of each buffer that touches a guard page."""
    assert side in SIDES
    with (
        mock.patch.object(compiler, "plan_memory", lambda routine: _spaced_plan(routine, side)),
        mock.patch.object(executable, "Executable", _executable_class(side)),
    ):
        yield


def _whole_pages(size):
    return (size + _PAGE - 1) // _PAGE * _PAGE


def _lay_out(sizes, side):
    """Where each buffer starts, and the bytes of all. Each comes after a guard."""
    starts, total = [], 0
    for size in sizes:
        starts.append(total + _GUARD + (_whole_pages(size) - size if side == "end" else 0))
        total += _GUARD + _whole_pages(size)
    return starts, total


def _spaced_plan(routine, side):
    """Nothing is on the stack, and no two buffers share memory."""
    statements = list(statements_in(routine.body))
    touched = dict.fromkeys(b for s in statements for b in (*s.own_writes, *s.own_reads))
    private = {buffer for s in statements if isinstance(s, Tiles) for buffer in s.private}
    plan = MemoryPlan()
    plan.shared = [b for b in touched if b.role is Role.SCRATCH and b not in private]
    plan.private = [b for b in touched if b in private]
    for part, buffers in (("shared_bytes", plan.shared), ("thread_bytes", plan.private)):
        starts, total = _lay_out([buffer.bytes for buffer in buffers], side)
        plan.offsets.update(zip(buffers, starts, strict=True))
        setattr(plan, part, total)
    return plan


def _poison(dtype):
    return 0xFF if dtype.kind in "fc" else 0xA5  # -1 would pass for an index


class _Pages:
    """Memory of which only what is opened can be touched."""

    def __init__(self, size):
        private = {} if _IS_WINDOWS else {"flags": mmap.MAP_PRIVATE}
        self.memory = np.frombuffer(mmap.mmap(-1, size + _GUARD, **private), np.uint8)
        self.margins = []
        self.protect(0, len(self.memory), _NOTHING)

    def protect(self, start, size, access):
        first = start // _PAGE * _PAGE
        if not (length := start + size - first):
            return
        pages = ctypes.c_void_p(self.memory.ctypes.data + first), ctypes.c_size_t(length), access
        if _IS_WINDOWS:
            assert ctypes.CDLL("kernel32").VirtualProtect(*pages, ctypes.byref(ctypes.c_uint32()))
        else:
            assert ctypes.CDLL(None).mprotect(*pages) == 0

    def open(self, start, size, dtype):
        """These bytes, and the rest of their pages, full of poison."""
        first, stop = start // _PAGE * _PAGE, _whole_pages(start + size)
        self.protect(first, stop - first, _WRITE)
        self.memory[first:stop] = poison = _poison(dtype)
        self.margins += [(first, start, poison), (start + size, stop, poison)]
        return self.memory[start : start + size]

    def check_margins(self):
        for start, stop, poison in self.margins:
            assert (self.memory[start:stop] == poison).all(), "a write left its buffer"


def _guarded_arena(plan, sizes, threads):
    """The header ends a page of its own, so that the plan's offsets count from the next."""
    shared, each = (int(substitute(n, sizes)) for n in (plan.shared_bytes, plan.thread_bytes))
    pages = _Pages(_PAGE + shared + threads * each)
    pages.open(_PAGE - ALIGNMENT, ALIGNMENT, np.dtype(np.int64))
    parts = [(0, plan.shared), *((shared + n * each, plan.private) for n in range(threads))]
    for base, buffers in parts:
        for buffer in buffers:
            start, size = (int(substitute(n, sizes)) for n in (plan.offsets[buffer], buffer.bytes))
            pages.open(_PAGE + base + start, size, buffer.dtype)
    return pages, pages.memory[_PAGE - ALIGNMENT :]


def _executable_class(side, plain=executable.Executable):
    class Guarded(plain):
        def __init__(self, program, compilation=None):
            compilation = compilation or compiler.compile_to_llvm(program)
            super().__init__(program, compilation)
            if not hasattr(compilation.plan, "private"):  # as `explain` makes its own plan
                return
            self._plan, self._bare_entry = compilation.plan, self._entry
            self._results = range(len(program.inputs), len(program.inputs) + len(program.outputs))
            self._entry = self._guarded_entry

        def _guarded_entry(self, arrays):
            *given, arena, addresses = arrays
            sizes = next(
                i.sizes for i in list(self._instances.values()) if i.fixed[-1] is given[-1]
            )
            starts, total = _lay_out([array.nbytes for array in given], side)
            pages, copies = _Pages(total), []
            for number, (array, start) in enumerate(zip(given, starts, strict=True)):
                copies.append(pages.open(start, array.nbytes, array.dtype))
                if number not in self._results:
                    copies[-1][:] = array.reshape(-1).view(np.uint8)
                    pages.protect(start, array.nbytes, _READ)
            scratch, own_arena = _guarded_arena(self._plan, sizes, thread_count())
            status = self._bare_entry((*copies, own_arena, addresses))
            pages.check_margins()
            scratch.check_margins()
            arena[:ALIGNMENT] = own_arena[:ALIGNMENT]
            for number in self._results:  # which may be read-only to Python
                copy = copies[number]
                ctypes.memmove(given[number].ctypes.data, copy.ctypes.data, copy.nbytes)
            return status

    return Guarded
