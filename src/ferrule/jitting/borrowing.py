"""Passing a large NumPy array that a function closes over at each call, in place of comparing it.

That is right only if the trace did nothing with the array but hand it to operations: `w.sum()`
leaves a number in the program. So while such a function is traced, each instruction of the user's
that loads the array is followed to the expression that takes it. Any doubt counts as a read.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from itertools import islice
from types import FrameType, MethodType
from typing import NamedTuple, TypeAlias, TypeGuard

import numpy as np

from ferrule import ops
from ferrule.core.array import Array, HostArray, lending
from ferrule.core.source import is_ferrules
from ferrule.core.trace import active_trace
from ferrule.core.types import is_inexact
from ferrule.jitting.bytecode import Read, Step, summary_of
from ferrule.jitting.survey import MISSING, Survey, reader_of
from ferrule.transforms.stage import Borrowed, StagingTrace

# Comparing an array of this size takes about as long as the rest of a call.
_LEAST_LARGE_BYTES = 64 * 1024

_Tracing: TypeAlias = "Callable[[FrameType, str, object], _Tracing | None]"
_lenders: ContextVar[tuple[Lender, ...]] = ContextVar("lenders", default=())


def is_large(value: object) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray) and value.nbytes >= _LEAST_LARGE_BYTES


def note_read(arrays: Sequence[object]) -> None:
    for lender in _lenders.get():
        lender.read.update(map(id, arrays))


class _Use(NamedTuple):
    """A loaded `value` on its way to the consumer of `read`. Its `arrays` are not explained yet."""

    read: Read
    value: object
    arrays: set[int]


class Lender:
    """While it is entered, watches what the user's code does with some large arrays, by id."""

    def __init__(self, survey: Survey, arrays: Sequence[np.ndarray]) -> None:
        self.is_users = survey.is_users
        self.arrays = {
            id(x): x
            for x in arrays
            if type(x) is np.ndarray and x.flags.carray and x.dtype.isnative and is_inexact(x.dtype)
        }
        self.read: set[int] = set()
        self._lent: dict[int, Borrowed] = {}
        self._uses: dict[FrameType, list[_Use]] = {}
        self._leads_to: dict[int, set[int]] = {}  # the arrays that each object gives access to
        for key in self.arrays:
            pending = [key]
            while pending:
                if key not in (found := self._leads_to.setdefault(holder := pending.pop(), set())):
                    found.add(key)
                    pending += survey.holders.get(holder, ())

    def __enter__(self) -> Lender:
        self._hook = sys.gettrace()
        if self._hook not in (None, _on_call):  # a debugger or a coverage tool has it
            self.arrays = {}
        self._depth = active_trace.get().depth + 1
        self._tokens = _lenders.set((*_lenders.get(), self)), lending.set(_lend)
        if self.arrays:
            sys._getframe().f_trace_opcodes = True  # or Python 3.12 would report none
            sys.settrace(_on_call)
        return self

    def __exit__(self, *exception: object) -> None:
        _lenders.reset(self._tokens[0])
        lending.reset(self._tokens[1])
        if self.arrays and sys.gettrace() is _on_call:
            sys.settrace(self._hook)
        else:  # a debugger may have taken over midway
            self.read.update(self.arrays)

    def source_of(self, borrowed: Borrowed) -> Array | np.ndarray:
        """What each call passes for `borrowed`: the user's array, or the values that it had."""
        (key,) = (key for key, lent in self._lent.items() if lent is borrowed)
        if key in self.read or borrowed.was_read or not borrowed.matches(self.arrays[key]):
            return HostArray(borrowed.values)
        return self.arrays[key]

    def lend(self, key: int) -> Borrowed | None:
        trace = active_trace.get()
        while trace.depth > self._depth:
            trace = trace.parent
        if key in self.arrays and key not in self._lent and isinstance(trace, StagingTrace):
            self._lent[key] = Borrowed(self.arrays[key].copy(), trace)
        elif key not in self._lent or not self._lent[key].matches(self.arrays[key]):
            return None
        return self._lent[key]

    def loaded(self, frame: FrameType, read: Read, value: object) -> None:
        if (arrays := self._leads_to.get(id(value))) and read.use != "stored":
            self._uses.setdefault(frame, []).append(_Use(read, value, set(arrays)))

    def taken(self, frame: FrameType | None, values: Iterable[object]) -> None:
        """`values` have arrived from the innermost frame of the user's, `frame` or one outside."""
        while frame is not None and is_ferrules(frame):
            frame = frame.f_back
        if frame is None or frame not in self._uses:
            return
        here = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        keys = set(map(id, values))
        # In a loop, only the latest load by an instruction is on its way.
        for use in {use.read.offset: use for use in self._uses[frame]}.values():
            if use.read.consumer == here:
                use.arrays.difference_update(set(use.arrays) if id(use.value) in keys else keys)

    def left(self, frame: FrameType) -> None:
        for use in self._uses.pop(frame, ()):
            self.read |= use.arrays


def _lend(value: np.ndarray) -> Array | None:
    """What stands for `value` in an operation, if it is a watched array or its transpose."""
    if not is_large(value):
        return None
    base = value.base
    transposed = isinstance(base, np.ndarray) and (
        base.T.__array_interface__ == value.__array_interface__ and value.ndim > 1
    )
    array = base if transposed else value
    lenders = _lenders.get()
    if (borrowed := lenders[-1].lend(id(array))) is None:
        note_read([array])
        return None
    for lender in lenders:
        lender.taken(sys._getframe(), [array])
    return ops.transpose(borrowed, range(value.ndim)[::-1]) if transposed else borrowed


def _on_call(frame: FrameType, event: str, argument: object) -> _Tracing | None:
    """Python calls this at the start of every frame."""
    code, lenders = frame.f_code, _lenders.get()
    if is_ferrules(frame) or not lenders or not lenders[0].is_users(code.co_filename):
        return None
    for lender in lenders:
        lender.taken(frame.f_back, frame.f_locals.values())
    reads: dict[int, list[Read]] = {}
    for read in summary_of(code).reads:
        reads.setdefault(read.offset, []).append(read)

    def on_event(frame: FrameType, event: str, argument: object) -> _Tracing | None:
        for read in reads.get(frame.f_lasti, ()) if event == "opcode" else ():
            value, is_exact = _value_of(frame, read)
            for lender in lenders:
                lender.loaded(
                    frame, read if is_exact else read._replace(consumer=None, use="other"), value
                )
        for lender in lenders if event == "return" else ():
            lender.left(frame)
        return frame.f_trace

    frame.f_trace = on_event
    frame.f_trace_lines, frame.f_trace_opcodes = False, True
    return on_event


def _value_of(frame: FrameType, read: Read) -> tuple[object, bool]:
    """The last object that `read` surely reaches, and whether that is its value or its `self`."""
    value = frame.f_locals.get(read.name, frame.f_globals.get(read.name, MISSING))
    for step in read.steps:
        if is_large(value) and step == Step("attribute", "T"):
            if read.use == "stored":  # the new name holds a view, which is not watched
                return value, False
        elif (reader := reader_of(value, step)) is None:
            return value, False
        else:
            value = reader()
    return value.__self__ if isinstance(value, MethodType) else value, True
