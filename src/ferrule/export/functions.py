"""One exported function: its arguments, and the C that runs its routine."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ferrule.backends.cpu.compiler import compile_to_llvm
from ferrule.backends.cpu.emit.routine import ENTRY, Emitted, Status
from ferrule.backends.cpu.ir.statements import Check, NativeCall
from ferrule.backends.cpu.library import product_driver
from ferrule.backends.cpu.passes.memory import ALIGNMENT
from ferrule.core.dims import Dim, Factor, Size
from ferrule.core.source import located
from ferrule.core.types import ShapedArray
from ferrule.export.objects import Objects
from ferrule.jitting.stages import Lowered
from ferrule.primitives.native import Pointer
from ferrule.primitives.opaque import has_opaque

# Longer names could be keywords, or differ only in case, which Fortran ignores.
_PLAIN_SIZE = re.compile(r"(?!if$|do$)[a-z][a-z0-9]?")


class Argument(NamedTuple):
    name: str
    type: ShapedArray | None  # None for a size
    meaning: str


class Function:
    """`messages` is the library's list of what each status means, which this adds to."""

    def __init__(self, name: str, lowered: Lowered, objects: Objects, messages: list[str]) -> None:
        self.name, self._objects, self._messages = name, objects, messages
        traced = lowered.traced
        if traced.closes_over_tracers:
            raise self._refusal(
                "closes over a traced value", "Export it outside any transformation"
            )
        if has_opaque([*traced.program.input_types, *traced.program.output_types]):
            raise self._refusal("takes or gives Python objects", "Use arrays alone")
        self._captures = [np.asarray(x) for x in traced.captures]
        inputs = traced.program.input_types[len(self._captures) :]
        self.inputs = [
            Argument(f"in{n}", type, lowered.describe_input(n)) for n, type in enumerate(inputs)
        ]
        results = traced.program.output_types
        meanings = [f"result {n}" for n in range(len(results))]
        for leaf, axis, place in getattr(traced.out_tree, "cuts", ()):
            meanings[place] = f"how much of axis {axis} of out{leaf} holds the result"
        self.outputs = [
            Argument(f"out{n}", *each) for n, each in enumerate(zip(results, meanings, strict=True))
        ]
        names = (name for type in inputs for size in type.shape for name in _names_in(size))
        self._sizes = {
            name: name if _PLAIN_SIZE.fullmatch(name) else f"size{n}"
            for n, name in enumerate(dict.fromkeys(names))
        }
        self.sizes = [Argument(ours, None, f"the size {x}") for x, ours in self._sizes.items()]
        self._emitted, self._plan = compile_to_llvm(traced.program)
        for call in self._emitted.calls:
            raise self._refusal(
                f"runs {call.primitive.name} in Python, at {call.source}",
                "Write that step with ferrule.numpy, or leave it to the caller",
            )

    @property
    def arguments(self) -> list[Argument]:
        return [*self.inputs, *self.outputs, *self.sizes]

    def _refusal(self, cause: str, fix: str) -> TypeError:
        return TypeError(located(f"{self.name} cannot be exported, since it {cause}. {fix}."))

    def source(self, prototype: str) -> str:
        """Its definition, in the terms of `runtime.c`."""
        emitted, objects = self._emitted, self._objects
        imports = {product_driver.symbol(p): product_driver.address(p) for p in emitted.products}
        routine = objects.module(emitted.text, imports)[ENTRY]
        addresses = self._addresses(emitted)
        captures = list(map(objects.array, self._captures))
        constants = [objects.array(np.asarray(buffer.values)) for buffer in emitted.constants]
        symbols = dict.fromkeys([*addresses.values(), *captures, *constants])
        first = len(self._messages) - Status.FIRST_FALLIBLE
        self._messages += map(self._message, emitted.fallible)
        table = [
            self._size(word) if isinstance(word, Dim) else f"(intptr_t){addresses[word]}"
            for word in emitted.table
        ]
        arrays = [*self.inputs, *self.outputs]
        lengths = [self._size(x.type.size * x.type.dtype.itemsize) for x in arrays if x.type]
        # A condition on the sizes may stand in an axis of an array that has no elements.
        axes = [self._size(size) for x in arrays if x.type for size in x.type.shape]
        given = [*captures, *(x.name for x in arrays), *constants, "table", "0"]
        thread_bytes = self._plan.thread_bytes if emitted.threaded else 0
        return "\n".join(
            [
                *(f"extern const char {symbol}[] HIDDEN;" for symbol in symbols),
                f"int {routine}(const void **addresses) HIDDEN;",
                f"{prototype} {{",
                "    int status = 0;",
                *(f"    if ({size.name} < 0) return BAD_SIZE;" for size in self.sizes),
                *(
                    f"    if ({x} < 0 && !status) status = BAD_SIZE;"
                    for x in dict.fromkeys(axes)
                    if not x.isdecimal()
                ),
                f"    int64_t table[] = {{{_listed(table)}}}, bytes[] = {{{_listed(lengths)}}};",
                f"    const void *addresses[] = {{{_listed(given)}}};",
                "    struct call call = {",
                f"        {routine}, addresses, {len(given)}, addresses + {len(captures)}, bytes,",
                f"        {len(self.inputs)}, {len(arrays)}, {first},",
                f"        {self._size(ALIGNMENT + self._plan.shared_bytes)},",
                f"        {self._size(thread_bytes)}}};",
                "    return status ? status : run(&call);",
                "}",
            ]
        )

    def _addresses(self, emitted: Emitted) -> dict[int, str]:
        symbols = {}
        for call in (each for each in emitted.fallible if isinstance(each, NativeCall)):
            pointers = [x for x in call.values if isinstance(x, Pointer)]
            try:
                for pointer in (Pointer(call.function.address), *pointers):
                    symbols[pointer.address] = self._objects.pointer(pointer)
            except LookupError:
                raise self._refusal(
                    f"calls {call.function.name}, at {call.source}, which Ferrule did not generate",
                    'Give a kernel derivatives="source", which makes it a part of the program',
                ) from None
        return symbols

    def _message(self, failed: Check | NativeCall) -> str:
        if isinstance(failed, NativeCall):
            cause = f"{failed.function.name} failed"
        elif not callable(failed.axis):
            cause = f"an index is out of range for axis {failed.axis}, which has size {failed.size}"
        elif isinstance(message := getattr(failed.axis, "message", None), str):
            cause = message
        else:
            cause = "a check of the values failed. Python names the cause, given the same arguments"
        return f"{self.name}: {failed.source}: {cause.rstrip('.')}."

    def _size(self, size: Size) -> str:
        """A C expression. One that overflows, or fails a condition, sets `status`."""
        if not isinstance(size, Dim):
            return str(size)
        total = ""
        for monomial, coefficient in size.terms:
            term = str(coefficient)
            for factor in map(self._factor, monomial):
                term = factor if term == "1" else f"times({term}, {factor}, &status)"
            total = f"plus({total}, {term}, &status)" if total else term
        return total

    def _factor(self, factor: Factor) -> str:
        if factor.kind == "name":
            return self._sizes[factor.text]
        operands = ", ".join(map(self._size, factor.operands))
        if factor.kind != "condition":
            return f"{factor.kind}({operands})"
        if (message := f"{self.name}: {factor.complaint}") not in self._messages:
            self._messages.append(message)
        return f"condition({operands}, {self._messages.index(message)}, &status)"


def _names_in(size: Size) -> list[str]:
    factors = [x for monomial, _ in size.terms for x in monomial] if isinstance(size, Dim) else []
    inner = (name for factor in factors for x in factor.operands for name in _names_in(x))
    return [*(factor.text for factor in factors if factor.kind == "name"), *inner]


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items) or "0"
