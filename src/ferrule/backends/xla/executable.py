"""A program compiled for one XLA device, and the Python side of running it."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from ferrule.backends.xla import runtime
from ferrule.backends.xla.arrays import DeviceArray, buffer_of
from ferrule.backends.xla.emit import Emitter
from ferrule.backends.xla.runtime import Buffer, Device
from ferrule.core.array import Array, as_array
from ferrule.core.memory import array_bytes, require_countable, require_memory
from ferrule.core.program import Equation, Program, Var, inner_programs
from ferrule.core.source import Source, at_source, located
from ferrule.core.types import INDEX


class Executable:
    """A call returns before the device has finished, unless the program makes custom calls."""

    def __init__(self, program: Program, device: Device, name: str = "program") -> None:
        self.device, self._types = device, program.output_types
        emitter = Emitter(runtime.platform(device), passes_constants=True)
        results = emitter.write(program)
        self._calls = emitter.custom_calls or None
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
        self._constants = [buffer_of(x, device) for x, _ in emitter.constants]
        self._execute = runtime.runner(loaded, [x.type for x in results], device)
        self._run_numbers: dict[int, Buffer] | None = None if emitter.run_number is None else {}

    def __call__(self, buffers: list[Buffer]) -> list[Array]:
        """The results, for operands that are on the device and of the right types."""
        try:
            if self._calls is None:
                results = self._execute(buffers + self._constants)
            else:
                results = self._calls.run(lambda number: self._execute_as(number, buffers))
        except runtime.XlaError as error:
            raise self._explain(error) from None
        device, explain = self.device, self._explain
        return [DeviceArray(x, t, device, explain) for x, t in zip(results, self._types)]  # noqa: B905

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


def _equations(program: Program) -> list[Equation]:
    """Those in loops and branches too, each before the equation that holds it."""
    found = []
    for equation in program.equations:
        for inner in inner_programs(equation.params):
            found += _equations(inner)
        found.append(equation)
    return found


def _largest_result(program: Program) -> tuple[int, Source | None]:
    """Its bytes, and the line that makes it."""
    results = [(array_bytes(x.type), e.source) for e in _equations(program) for x in e.outputs]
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

    suspects = _equations(program)
    while len(suspects) > 1:
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        suspects = first if is_refused(first) else second
    return suspects[0].source if suspects and is_refused(suspects) else None
