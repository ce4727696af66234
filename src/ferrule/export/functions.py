"""One exported function: its arguments, and the C that runs its routine."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ferrule.backends.cpu.compiler import compile_to_llvm
from ferrule.backends.cpu.emit.calls import HOST_FUNCTION
from ferrule.backends.cpu.emit.routine import ENTRY, Status
from ferrule.backends.cpu.ir.statements import HostCall, NativeCall
from ferrule.backends.cpu.library import product_driver
from ferrule.backends.cpu.passes.memory import ALIGNMENT
from ferrule.backends.erasure import arena_word_p
from ferrule.core.dims import Dim, Factor, Size
from ferrule.core.source import located
from ferrule.core.types import ShapedArray
from ferrule.debug import debug_callback_p
from ferrule.export.names import Names, input_paths
from ferrule.export.objects import Objects, UnknownAddressError
from ferrule.export.statuses import Statuses
from ferrule.foreign import recipes
from ferrule.jitting.stages import Lowered
from ferrule.primitives.native import Pointer
from ferrule.primitives.opaque import has_opaque
from ferrule.primitives.value_checks import Raising
from ferrule.ragged.results import TrimmedTree
from ferrule.tree_util import keystr, leaf_paths

_OUTSIDE = (
    "Use ferrule.numpy or a kernel that foreign.c, cpp or fortran builds from source, with no "
    "Handle; or leave that step to the caller"
)


class Argument(NamedTuple):
    name: str
    type: ShapedArray | None  # None for a size
    meaning: str
    is_result: bool = False


class Function:
    """Its code goes to the library's `objects`, and its failures to the `statuses`."""

    def __init__(
        self, library: str, key: str, lowered: Lowered, objects: Objects, statuses: Statuses
    ) -> None:
        self.name, self._objects, self._statuses = f"{library}_{key}", objects, statuses
        program, captures, guards, *_ = traced = lowered.traced
        if traced.closes_over_tracers:
            raise self._refusal(
                "closes over a traced value", "Export it outside any transformation"
            )
        if has_opaque([*program.input_types, *program.output_types]):
            raise self._refusal("takes or gives Python objects", "Use arrays alone")
        if not guards.hold():
            cause = "reads a global or an array that has changed since it was lowered"
            raise self._refusal(cause, "Lower it again")
        self._captures = list(map(np.asarray, captures, (x.dtype for x in program.input_types)))
        inputs = program.input_types[len(captures) :]
        self._sizes = list(dict.fromkeys(_names_in(size for x in inputs for size in x.shape)))
        names = Names(library, self.name)
        sizes = [Argument(names.new(x), None, f"the size {x}") for x in self._sizes]
        paths = zip(input_paths(lowered), inputs, strict=True)
        self.arguments = [Argument(names.new(path), type, path) for path, type in paths]
        self.arguments += [*_results(lowered, names), *sizes]
        self._emitted, self._plan = compile_to_llvm(program)
        self._answers = np.array(list(map(self._answer, self._emitted.calls)), np.int64)

    def _answer(self, call: HostCall) -> int:
        """What `runtime.c` does in place of a call to Python: give an arena for 0, or else fail."""
        if call.primitive is arena_word_p:
            return 0
        if call.primitive is debug_callback_p and isinstance(
            run := call.params["call"].run, Raising
        ):
            return self._statuses.of_raising(self.name, call, run)
        raise self._refusal(f"runs {call.primitive.name} in Python, at {call.source}", _OUTSIDE)

    def _refusal(self, cause: str, fix: str) -> TypeError:
        return TypeError(located(f"{self.name} cannot be exported, since it {cause}. {fix}."))

    def source(self) -> str:
        """Its definition, in the terms of `runtime.c`."""
        emitted, objects = self._emitted, self._objects
        addresses, is_serial = self._addresses()
        parts = sorted(emitted.products, key=product_driver.symbol)
        imports = {product_driver.symbol(part): objects.product(part) for part in parts}
        imports[HOST_FUNCTION] = objects.constant(self._answers)
        routine = objects.module(emitted.text, imports)[ENTRY]
        captures = list(map(objects.constant, self._captures))
        constants = [objects.constant(np.asarray(buffer.values)) for buffer in emitted.constants]
        symbols = dict.fromkeys([*addresses.values(), *captures, *constants])
        first_statement = self._statuses.statements - Status.FIRST_FALLIBLE
        for statement in emitted.fallible:
            self._statuses.add(self.name, statement)
        table = [
            self._size(word) if isinstance(word, Dim) else f"(intptr_t){addresses[word]}"
            for word in emitted.table
        ]
        types = [x.type for x in self.arguments if x.type is not None]
        arrays = [f"array{n}" for n in range(len(types))]
        sizes = [f"size{n}" for n in range(len(self._sizes))]
        parameters = [*(f"void *{x}" for x in arrays), *(f"int64_t {x}" for x in sizes)]
        lengths = [self._size(type.size * type.dtype.itemsize) for type in types]
        # A condition on the sizes may stand in an axis of an array that has no elements.
        axes = [self._size(x) for type in types for x in type.shape if isinstance(x, Dim)]
        given = [*captures, *arrays, *constants, "table", "0"]
        fields = {
            "routine": routine,
            "addresses": "addresses",
            "count": len(given),
            "arrays": f"addresses + {len(captures)}",
            "bytes": "bytes",
            "num_inputs": len(types) - sum(x.is_result for x in self.arguments),
            "num_arrays": len(types),
            "first_statement": first_statement,
            "shared_bytes": self._size(ALIGNMENT + self._plan.shared_bytes),
            "thread_bytes": self._size(self._plan.thread_bytes if emitted.threaded else 0),
            "is_threaded": int(emitted.threaded),
            "is_serial": int(is_serial),
        }
        return "\n".join(
            [
                *(f"extern const char {symbol}[] HIDDEN;" for symbol in symbols),
                f"int {routine}(const void **addresses) HIDDEN;",
                f"int {self.name}({', '.join(parameters) or 'void'}) {{",
                "    int status = 0;",
                *(f"    if ({size} < 0) return BAD_SIZE;" for size in sizes),
                *(f"    if ({x} < 0 && !status) status = BAD_SIZE;" for x in dict.fromkeys(axes)),
                f"    int64_t table[] = {{{_listed(table)}}}, bytes[] = {{{_listed(lengths)}}};",
                f"    const void *addresses[] = {{{_listed(given)}}};",
                "    struct call call = {",
                *(f"        .{name} = {value}," for name, value in fields.items()),
                "    };",
                "    return status ? status : run(&call);",
                "}",
            ]
        )

    def _addresses(self) -> tuple[dict[int, str], bool]:
        """The symbol for each, and whether any is of a kernel that threads must not share."""
        symbols, is_serial = {}, False
        for call in (each for each in self._emitted.fallible if isinstance(each, NativeCall)):
            pointers = [x for x in call.values if isinstance(x, Pointer)]
            for pointer in (Pointer(call.function.address), *pointers):
                try:
                    symbols[pointer.address] = self._objects.pointer(pointer)
                except UnknownAddressError:
                    cause = (
                        f"calls {call.function.name}, at {call.source}, which needs this process"
                    )
                    raise self._refusal(cause, _OUTSIDE) from None
                is_serial |= not call.parallel and recipes.origin(pointer.address) is not None
        return symbols, is_serial

    def _size(self, size: Size) -> str:
        """A C expression. One that overflows, or fails a condition, sets `status`."""
        if not isinstance(size, Dim):
            return str(size)
        total = ""
        for monomial, coefficient in size.terms:
            term = str(coefficient)
            if abs(coefficient) >= 2**63:
                raise self._refusal(f"has the size {size}, past int64", "Use smaller arrays")
            for factor in map(self._factor, monomial):
                term = factor if term == "1" else f"times({term}, {factor}, &status)"
            total = f"plus({total}, {term}, &status)" if total else term
        return total

    def _factor(self, factor: Factor) -> str:
        if factor.kind == "name":
            return f"size{self._sizes.index(factor.text)}"
        operands = ", ".join(map(self._size, factor.operands))
        if factor.kind != "condition":
            return f"{factor.kind}({operands})"
        status = self._statuses.of_text(f"{self.name}: {factor.complaint}")
        return f"condition({operands}, {status}, &status)"


def _results(lowered: Lowered, names: Names) -> list[Argument]:
    """The leaves, and then the lengths of those that values decide."""
    tree, types = lowered.traced.out_tree, lowered.traced.program.output_types
    tree, cuts = tree if isinstance(tree, TrimmedTree) else (tree, [])
    paths = list(map(keystr, leaf_paths(tree)))
    found = [(names.new("out", path), f"the result{path}") for path in paths]
    for place in range(len(paths), len(types)):
        axes = [(found[leaf][0], axis) for leaf, axis, its_place in cuts if its_place == place]
        meaning = " and ".join(f"axis {axis} of {name}" for name, axis in axes)
        found.append((names.new(axes[0][0], "length"), f"the length in use of {meaning}"))
    return [Argument(x, type, text, True) for (x, text), type in zip(found, types, strict=True)]


def _names_in(sizes: Iterable[Size]) -> Iterable[str]:
    for size in sizes:
        for monomial, _ in size.terms if isinstance(size, Dim) else ():
            for factor in monomial:
                yield from [factor.text] if factor.kind == "name" else _names_in(factor.operands)


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items) or "0"
