"""A program compiled for one XLA device, and the Python side of running it."""

from __future__ import annotations

import functools
import itertools
import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule.backends.xla import runtime
from ferrule.backends.xla.arrays import CheckTable, DeviceArray, Status, Unchecked, buffer_of
from ferrule.backends.xla.emit import Emitter
from ferrule.backends.xla.runtime import Buffer, Device
from ferrule.backends.xla.status import STATUS, first_failure, must_stop
from ferrule.core import early_exits
from ferrule.core.array import Array, HostArray, as_array
from ferrule.core.memory import array_bytes, require_countable, require_memory
from ferrule.core.program import Equation, Program, Var, all_equations, regions
from ferrule.core.source import Source, at_source, located
from ferrule.core.types import INDEX, OPAQUE
from ferrule.primitives.opaque import Lifetime, has_opaque, word_type
from ferrule.transforms.stage import stage_closed

# A status keeps the checks of each executable that led to it. Past this many, it is read instead.
_MOST_TABLES = 64
_check_numbers = itertools.count(1)


class Executable:
    """A call returns before the device has finished, unless the program makes custom calls.

    A program that makes checks takes the status of its operands, and gives that of its results.
    Any other does so only with `takes_status`; if not, its results share their operands' status.
    """

    def __init__(
        self, program: Program, device: Device, name: str = "program", takes_status: bool = False
    ) -> None:
        self.device, self._types, self._name = device, program.output_types, name
        self._operand_types, self._words = program.input_types, list(map(word_type, self._types))
        emitter = Emitter(runtime.platform(device), passes_constants=True)
        emitter.simplify(program, _check_numbers)
        takes_status |= bool(emitter.checks)
        results = emitter.write_simplified(takes_status)
        self._tables = frozenset([CheckTable(emitter.checks)] if emitter.checks else [])
        self._fine = runtime.put(np.zeros(2, INDEX), device) if takes_status else None
        self._waits = emitter.custom_calls.needs_the_host
        # Most such programs never meet a status, so the form that takes one is compiled if needed.
        stops = not takes_status and not self._waits and must_stop(emitter.program)
        self._stoppable = emitter.program if stops else None
        self._calls = emitter.custom_calls or None
        self._has_objects = self._waits or has_opaque([*self._operand_types, *self._types])
        size, self._largest = _largest_result(emitter.program)
        with at_source(self._largest):
            require_countable(8 * size, "the array made here")  # XLA counts bits, and would abort
        if self._calls:
            results.append(as_array(True))  # something to wait for, if only effects are wanted
            self._calls.prepare(device.local_hardware_id or 0)
        try:
            loaded = runtime.compile(emitter.module_text(name, results), device)
        except runtime.XlaError as error:
            culprit = _first_refused(emitter.program, device)
            raise self._explain(error, "compile", culprit) from None
        if runtime.platform(device) == "cpu":
            with at_source(self._largest):
                needed = runtime.bytes_needed(loaded)
                require_memory(needed, "this function, whose largest array is made here,")
        self._constants = [buffer_of(x.block_until_ready(), device) for x, _ in emitter.constants]
        self._execute = runtime.runner(loaded, [x.type for x in results], device)
        self._run_numbers: dict[int, Buffer] | None = None if emitter.run_number is None else {}

    def __call__(self, buffers: list[Buffer | Unchecked], on_words: bool = False) -> list[Array]:
        """The results, for what `buffer_of` gives for operands of the right types."""
        if self._has_objects and not on_words:
            return self._with_objects(buffers)
        status = None
        try:
            if Unchecked in map(type, buffers):
                if self._stoppable is not None:
                    return self._with_status(buffers, on_words)
                status = self._status_of([x.status for x in buffers if type(x) is Unchecked])
                buffers = [x.buffer if type(x) is Unchecked else x for x in buffers]
            if self._fine is not None:
                earlier = status and status.buffer
                buffers = [*buffers, self._fine if earlier is None else earlier]
            if self._calls is None:
                results = self._execute(buffers + self._constants)
            else:
                results = self._calls.run(lambda number: self._execute_as(number, buffers))
            if self._fine is not None:
                tables = self._tables | status.tables if status else self._tables
                status = Status(results[len(self._types)], tables)
                if self._waits:  # Effects were skipped, and there may be no result to read.
                    status.require_fine()
        except BaseException as error:
            if self._waits:
                early_exits.note()
            if isinstance(error, runtime.XlaError):
                raise self._explain(error) from None
            raise
        device, explain = self.device, self._explain
        return [DeviceArray(x, t, device, explain, status) for x, t in zip(results, self._words)]  # noqa: B905

    def _with_objects(self, buffers: list[Any]) -> list[Array]:
        """Opaque values stay on the host, and the device gets their words."""
        with Lifetime() as lifetime:
            words = lifetime.words(buffers, self._operand_types)
            pairs = zip(words, self._operand_types, strict=True)
            sent = [runtime.put(x, self.device) if t.dtype is OPAQUE else x for x, t in pairs]
            return [
                HostArray(lifetime.objects([np.asarray(x)], [t])[0]) if t.dtype is OPAQUE else x
                for x, t in zip(self(sent, on_words=True), self._types, strict=True)
            ]

    @functools.cached_property
    def _with_status(self) -> Executable:
        assert self._stoppable is not None
        return Executable(self._stoppable, self.device, self._name, takes_status=True)

    def _status_of(self, statuses: list[Status]) -> Status:
        """One status for all the operands, in which the earliest call's failure comes first."""
        status, *later = sorted(set(statuses), key=operator.attrgetter("call_number"))
        for other in later:
            first, second = status.buffer, other.buffer  # another thread may read them meanwhile
            if first is None:
                status = other
            elif second is not None:
                (both,) = _first_failure_on(self.device)._execute([first, second])
                status = Status(both, status.tables | other.tables)
        if self._waits or len(status.tables) > _MOST_TABLES:
            status.require_fine()
            return Status(None, frozenset())
        return status

    def _execute_as(self, number: int, buffers: list[Buffer]) -> Sequence[Buffer]:
        if (sent := self._run_numbers) is None:
            return self._execute(buffers + self._constants)
        if number not in sent:
            sent[number] = runtime.put(np.array(number, INDEX), self.device)
        return self._execute([*buffers, sent[number], *self._constants])

    def _explain(self, error: Exception, verb: str = "run", at: Source | None = None) -> Exception:
        kind: type[Exception] = RuntimeError
        advice = "Try backend=\"cpu\" to see whether the fault is the program's or XLA's."
        if re.search("RESOURCE_EXHAUSTED|out of memory", str(error), re.IGNORECASE):
            kind, at = MemoryError, self._largest
            advice = "Its largest array is made at this line. Work on pieces with lax.map."
        with at_source(at):
            return kind(located(f"XLA could not {verb} this. {advice} XLA says: {error}"))


def device_for(operands: Sequence[Array]) -> Device:
    """A program runs where its first operand that is on a device is."""
    places = (x.place for x in operands if type(x) is DeviceArray)
    return next(places, None) or runtime.default_device()


@functools.cache
def _first_failure_on(device: Device) -> Executable:
    program = stage_closed(lambda *pair: [first_failure(*pair)], [STATUS] * 2, "first_failure")
    return Executable(program, device, "first_failure")


def _largest_result(program: Program) -> tuple[int, Source | None]:
    """Its bytes, and the line that makes it."""
    results = [(array_bytes(x.type), e.source) for e in all_equations(program) for x in e.outputs]
    return max(results, key=lambda result: result[0], default=(0, None))


def _first_refused(program: Program, device: Device) -> Source | None:
    """XLA's message seldom names a line, so it is given the equations by halves to find one."""

    def is_refused(equations: Sequence[Equation]) -> bool:
        apart = [
            Equation(e.primitive, [Var(x.type) for x in e.inputs], e.outputs, e.params, e.source)
            for e in equations
        ]
        inputs = [x for e in apart for x in e.inputs if isinstance(x, Var)]
        emitter = Emitter(runtime.platform(device), passes_constants=True)
        results = emitter.write(Program(inputs, apart, [x for e in apart for x in e.outputs]))
        try:
            runtime.compile(emitter.module_text("part", results), device)
        except runtime.XlaError:
            return True
        return False

    # A loop is refused for what its body holds, so it is the last suspect.
    suspects = sorted(all_equations(program), key=lambda e: any(regions(e.params)))
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        suspects = first if is_refused(first) else second
    return suspects[0].source if suspects and is_refused(suspects) else None
