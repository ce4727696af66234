"""What a piece of Python code reads, according to its bytecode: `dt`, `self.grid.dx`, `p["nu"]`."""

from __future__ import annotations

import dis
import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Literal, NamedTuple, TypeAlias

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS = (*_GLOBAL_LOADS, "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_CALLS = ("PRECALL", "CALL")
# After these, the depth of the stack no longer tells where a value is.
_REARRANGING = ("COPY", "SWAP", "UNPACK", "JUMP", "POP_JUMP", "FOR_ITER")

# "called": the value is the function of a call. "named": it is only given another local name, or
# compared with None.
Use: TypeAlias = Literal["called", "named", "other"]


class Step(NamedTuple):
    """`.key`, `[key]`, `.get(key)`, `len(...)` or the layout that `zeros_like(...)` takes."""

    kind: Literal["attribute", "item", "get", "length", "layout"]
    key: Hashable = None


@dataclass(frozen=True, eq=False)
class Read:
    """A variable and the fixed steps that follow it, loaded by the instruction at `offset`.

    `consumer` is the expression that takes the value, or a tuple or list made of it, if that is
    clear.
    """

    offset: int
    name: str
    is_global: bool
    steps: tuple[Step, ...]
    consumer: dis.Positions | None
    use: Use


class Summary(NamedTuple):
    """`attributes` are those read from the results of other expressions."""

    reads: dict[int, list[Read]]  # by offset
    attributes: set[str]
    assigned: set[str]
    imports: list[str]


_summaries: weakref.WeakKeyDictionary[CodeType, Summary] = weakref.WeakKeyDictionary()


def summary_of(code: CodeType) -> Summary:
    if (summary := _summaries.get(code)) is None:
        summary = _summaries[code] = _summarise(code)
    return summary


def attribute_names(steps: Sequence[Step]) -> set[str]:
    named = [step for step in steps if step.kind in ("attribute", "get")]
    return {"get" if step.kind == "get" else str(step.key) for step in named}


def _summarise(code: CodeType) -> Summary:
    summary = Summary({}, set(), set(), [])
    instructions = _instructions(code)
    cells = {*code.co_cellvars, *code.co_freevars}
    counters = _counters(instructions)
    position = 0
    while position < len(instructions):
        first, here = position, instructions[position]
        position += 1
        # From Python 3.13, one instruction may handle two local variables.
        names = list(here.argval) if type(here.argval) is tuple else [here.argval]
        if here.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            summary.assigned.update(names.pop(0) for _ in range(here.opname.count("STORE")))
        if here.opname in (*_ATTRIBUTES, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            summary.attributes.add(here.argval)
        elif here.opname == "MATCH_CLASS":
            summary.attributes.add("__dict__")
        elif here.opname == "IMPORT_NAME":
            summary.imports.append("." * instructions[first - 2].argval + here.argval)
        elif here.opname in _LOADS or "LOAD_FAST" in here.opname:
            if "LOAD_FAST" in here.opname:  # of a cell, it only makes a closure
                names = [name for name in names if name not in cells]
            if here.opname.startswith("LOAD") and _start(here) in counters:
                names = names[1:]
            for above, name in zip(reversed(range(len(names))), names, strict=True):
                steps, position = ([], position) if above else _steps(instructions, position)
                consumer, use = _consumer(instructions, first, position, above)
                if len(names) == 1 and (step := _builtin_step(instructions, first, position)):
                    steps, consumer, use = [*steps, step], None, "other"
                    if step.kind == "attribute":  # so this `getattr` does not read just anything
                        summary.reads.pop(instructions[first - 1].offset, None)
                is_global = here.opname in _GLOBAL_LOADS
                read = Read(here.offset, name, is_global, tuple(steps), consumer, use)
                summary.reads.setdefault(here.offset, []).append(read)
    return summary


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """The instructions, each at the offset that Python reports: that of any `EXTENDED_ARG`."""
    kept, prefix = [], None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":
            prefix = prefix or instruction
            continue
        kept.append(instruction._replace(offset=prefix.offset) if prefix else instruction)
        prefix = None
    return kept


def _start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    span = instruction.positions
    return None if span is None or span.col_offset is None else (span.lineno, span.col_offset)


def _counters(instructions: Sequence[dis.Instruction]) -> Collection[object]:
    """Where statements such as `self.calls += 1` start. What they read reaches no result."""
    return {
        _start(here)
        for before, here, after in zip(
            instructions, instructions[1:], instructions[2:], strict=False
        )
        if here.opname == "BINARY_OP"
        and here.argrepr == "+="
        and before.opname in _CONSTANTS
        and not after.opname.startswith(("STORE_FAST", "STORE_NAME"))
    } - {None}


def _steps(instructions: Sequence[dis.Instruction], position: int) -> tuple[list[Step], int]:
    """The steps from `position` on, and the position after them."""
    steps: list[Step] = []
    while not (here := instructions[position]).is_jump_target:
        if here.opname in _ATTRIBUTES and here.argval == "get":
            constants, after = _constant_arguments(instructions, position + 1, 0)
            if constants:
                return [*steps, Step("get", constants[0])], after
        if here.opname in _ATTRIBUTES:
            steps.append(Step("attribute", here.argval))
            position += 1
        elif here.opname in _CONSTANTS and _is_subscript(instructions[position + 1]):
            steps.append(Step("item", here.argval))
            position += 2
        else:
            break
    return steps, position


def _is_subscript(instruction: dis.Instruction) -> bool:
    subscripts = instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
    return subscripts and not instruction.is_jump_target


def _constant_arguments(
    instructions: Sequence[dis.Instruction], position: int, earlier: int
) -> tuple[list[Hashable] | None, int]:
    """Those that end a call with `earlier` other arguments, and the position after that call."""
    constants = []
    while (here := instructions[position]).opname in _CONSTANTS:
        constants.append(here.argval)
        position += 1
    if here.opname not in _CALLS or here.arg != earlier + len(constants) or here.is_jump_target:
        return None, position
    return constants, position + 1 + (here.opname == "PRECALL")


def _builtin_step(instructions: Sequence[dis.Instruction], first: int, after: int) -> Step | None:
    """For `len(x)`, `getattr(x, "name", None)`, `hasattr(x, "name")` and `xp.zeros_like(x)`."""
    before = instructions[first - 1 - (instructions[first - 1].opname == "PUSH_NULL")]
    constants, _ = _constant_arguments(instructions, after, 1)
    if constants is None or instructions[first].is_jump_target:
        return None
    if before.opname in _ATTRIBUTES and before.argval in ("zeros_like", "ones_like", "empty_like"):
        return Step("layout")
    if before.opname == "LOAD_GLOBAL" and before.argval in ("getattr", "hasattr") and constants:
        return Step("attribute", constants[0])
    return Step("length") if (before.opname, before.argval) == ("LOAD_GLOBAL", "len") else None


def _consumer(
    instructions: Sequence[dis.Instruction], first: int, after: int, above: int
) -> tuple[dis.Positions | None, Use]:
    """Follows the value down the stack, which has `above` other values on top of it."""
    start, packed = _start(instructions[first]), False
    for position in range(after, len(instructions)):
        here = instructions[position]
        if not above and (here.opname.startswith("STORE_FAST") or here.opname.endswith("_NONE")):
            return None, "other" if packed else "named"
        if start is None or here.opname.startswith(_REARRANGING):
            break
        above += dis.stack_effect(here.opcode, here.arg)
        if above > 0 or here.opname == "NOP":
            continue
        if here.opname in ("BUILD_TUPLE", "BUILD_LIST"):
            above, packed = 0, True
            continue
        is_called = "CALL" in here.opname and _start(here) == start
        return here.positions, "called" if is_called else "other"
    return None, "other"
