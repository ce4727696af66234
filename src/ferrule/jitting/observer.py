"""Watching the user's code while it is traced, to tell what it did read from what it might.

Python reports each instruction of the user's frames. One that loads an outside object is followed
to the expression that takes it. If that is a call of another of the user's functions, or an
operation, the load is accounted for. Any doubt counts as a read of the whole object.
"""

from __future__ import annotations

import collections
import inspect
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from types import CodeType, FrameType, MethodType

import numpy as np

from ferrule.core.source import is_ferrules
from ferrule.core.trace import Tracer
from ferrule.jitting import events
from ferrule.jitting.bytecode import Read, Step, summary_of
from ferrule.jitting.hints import Hints
from ferrule.jitting.readers import ATOMS, CONTAINERS, MISSING, getter_of, reader_of

# Watching makes plain Python a hundred times slower, so it stops in a long loop without
# operations. It has a budget: each load costs 1, and each load of a tracer adds to the budget.
_FIRST_CREDIT, _CREDIT_OF_A_TRACER = 5_000, 30


@dataclass
class Run:
    """What the frames of one piece of code did."""

    namespaces: dict[int, dict[str, object]] = field(default_factory=dict)
    # For each read that ran, how many of its loads are not accounted for.
    reads: collections.Counter[Read] = field(default_factory=collections.Counter)
    # The outside objects that a read's local variable held, by id; and the reads that met others.
    held: dict[Read, dict[int, object]] = field(default_factory=dict)
    met_others: set[Read] = field(default_factory=set)
    # The ids of the outside objects that it had as parameters.
    received: set[int] = field(default_factory=set)


@dataclass
class _Load:
    """A `value` on its way to the consumer of `read`, and the large arrays that it leads to."""

    run: Run
    read: Read
    value: object
    arrays: set[int]


class Observer:
    """While it is entered, records what the user's code does with the `outside` objects.

    `leads_to` has the ids of the large arrays that each gives access to. Those that anything but an
    operation may have read end up in `arrays_read`.
    """

    def __init__(self, outside: Mapping[int, object], leads_to: Mapping[int, set[int]]) -> None:
        self.runs: dict[CodeType, Run] = collections.defaultdict(Run)
        # Parameters that a closure or a primitive may keep, for code that runs later.
        self.kept: dict[int, object] = {}
        self.arrays_read: set[int] = set()
        self.is_complete = False
        self._outside, self._leads_to = outside, leads_to
        self._credit = _FIRST_CREDIT
        self._records: dict[int, tuple[CodeType, tuple[Run, dict[int, list[Read]]]]] = {}
        self._loads: dict[FrameType, dict[Read, _Load]] = {}

    def __enter__(self) -> Observer:
        self._token = events.listeners.set((*events.listeners.get(), self))
        events.start(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self.is_complete = events.stop(self) and self._credit >= 0
        events.listeners.reset(self._token)
        for frame in list(self._loads):
            self.leave(frame)

    def include(self, reads: Mapping[CodeType, Iterable[Read]], arrays: Iterable[object]) -> None:
        """A compiled function is called, whose own trace made these reads."""
        self.arrays_read.update(map(id, arrays))
        for code, own in reads.items():
            self.runs[code].reads.update(own)
            self.runs[code].met_others.update(own)

    def lent(self, array: np.ndarray) -> None:
        """An operation takes this large array, and does not look at its values."""
        for load in self._arriving(sys._getframe()):
            load.arrays.discard(id(array))

    def _arriving(self, frame: FrameType | None) -> list[_Load]:
        """What the innermost frame outside Ferrule, from `frame` outwards, is passing on."""
        while frame is not None and is_ferrules(frame):
            frame = frame.f_back
        if frame is None or not (loads := self._loads.get(frame)):
            return []
        here = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        return [load for read, load in loads.items() if read.consumer == here]

    def enter(self, frame: FrameType) -> None:
        if self._credit >= 0:
            run, _ = self._record_of(frame.f_code)
            run.namespaces[id(frame.f_globals)] = frame.f_globals
            if _shows_its_reads(frame.f_code):
                self._receive(frame, run)

    def step(self, frame: FrameType) -> bool:
        run, reads = self._record_of(frame.f_code)
        if self._credit < 0 or frame.f_lasti not in reads:
            return False
        for read in reads[frame.f_lasti]:
            self._load(frame, run, read)
        self._credit -= 1
        if self._credit < 0:
            events.stop(self)
        return True

    def leave(self, frame: FrameType) -> None:
        for load in self._loads.pop(frame, {}).values():
            self.arrays_read |= load.arrays

    def _record_of(self, code: CodeType) -> tuple[Run, dict[int, list[Read]]]:
        if id(code) not in self._records:  # hashing code is slow
            self._records[id(code)] = code, (self.runs[code], summary_of(code).reads)
        return self._records[id(code)][1]

    def _receive(self, frame: FrameType, run: Run) -> None:
        code, caller = frame.f_code, frame.f_back
        arriving = self._arriving(caller)
        for name, value in frame.f_locals.items():
            if id(value) not in self._outside or name in code.co_freevars:
                continue
            run.received.add(id(value))
            if name in code.co_cellvars:
                self.kept[id(value)] = value
            if load := next((load for load in arriving if load.value is value), None):
                load.arrays, load.value = set(), MISSING
                if caller not in self._loads:  # Ferrule is in between
                    if isinstance(value, (np.ndarray, *CONTAINERS)):
                        continue  # and may have looked inside
                    self.kept[id(value)] = value
                load.run.reads[load.read] -= 1

    def _load(self, frame: FrameType, run: Run, read: Read) -> None:
        value = MISSING
        # Outside a function, as in `eval`, any name may turn out to be local.
        if not read.is_global or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            value = frame.f_locals.get(read.name, MISSING)
            if id(value) in self._outside:
                run.held.setdefault(read, {})[id(value)] = value
            elif not isinstance(value, ATOMS):
                run.met_others.add(read)
            elif isinstance(value, Tracer) and not read.steps:
                self._credit += _CREDIT_OF_A_TRACER
        if read.is_global and value is MISSING:
            value = frame.f_globals.get(read.name, MISSING)
        value, is_exact = _end_of(read, value) if id(value) in self._outside else (MISSING, False)
        if is_exact and read.use == "named" and id(value) in self._outside:
            run.reads[read] += 0
            return
        run.reads[read] += 1
        if id(value) in self._outside:
            arrays = set(self._leads_to.get(id(value), ()))
            loads = self._loads.setdefault(frame, {})
            if read in loads:  # from an earlier turn of a loop
                self.arrays_read |= loads.pop(read).arrays
            if is_exact:
                loads[read] = _Load(run, read, value, arrays)
            else:
                self.arrays_read |= arrays


def current_observer() -> Observer | None:
    return next((x for x in events.listeners.get()[-1:] if isinstance(x, Observer)), None)


def _shows_its_reads(code: CodeType) -> bool:
    """Whether a parameter is read only where this code loads it.

    `super()` and `locals()` take it unseen, and C code that calls a special method may read more.
    """
    is_special = code.co_name.startswith("__") and code.co_name != "__call__"
    return not (is_special or "__class__" in code.co_freevars or "locals" in code.co_names)


def _end_of(read: Read, value: object) -> tuple[object, bool]:
    """The last object that `read` surely reaches, and whether that is what its consumer gets."""
    for step in read.steps:
        if isinstance(value, np.ndarray) and step == Step("attribute", "T"):
            if read.use == "named":  # the new name holds a view, which is not watched
                return value, False
        elif reader := reader_of(value, step):
            value = reader()
        else:
            is_watched = Hints().is_users_function(getter_of(value, step))
            return MISSING if is_watched else value, False
    if isinstance(value, MethodType):
        return value.__self__, read.use != "named"
    return value, True
