"""What a piece of Python code reads, according to its bytecode: `dt`, `self.grid.dx`, `p["nu"]`."""

from __future__ import annotations

import dis
import weakref
from collections.abc import Hashable, Sequence
from types import CodeType
from typing import Literal, NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_IDLE = ("NOP", "EXTENDED_ARG")
# After these, the depth of the stack no longer tells where a value is.
_REARRANGING = ("COPY", "SWAP", "UNPACK", "JUMP", "POP_JUMP", "FOR_ITER")


class Step(NamedTuple):
    """`.key`, `[key]` or `len(...)`."""

    kind: Literal["attribute", "item", "length"]
    key: Hashable = None


class Read(NamedTuple):
    """A variable and the fixed steps that follow it, loaded by the instruction at `offset`.

    `consumer` is the expression that takes the value, or a tuple or list made of it, if that is
    clear. The `use` is "called" if it is the function of that call, and "stored" if it is only
    given another local name.
    """

    offset: int
    name: str
    steps: tuple[Step, ...]
    consumer: dis.Positions | None
    use: Literal["called", "stored", "other"]


class Summary(NamedTuple):
    """`attributes` are those read from the results of other expressions."""

    reads: list[Read]
    attributes: set[str]
    assigned: set[str]
    imports: list[str]
    nested: list[CodeType]


_summaries: weakref.WeakKeyDictionary[CodeType, Summary] = weakref.WeakKeyDictionary()


def summary_of(code: CodeType) -> Summary:
    if code not in _summaries:
        _summaries[code] = _summarise(code)
    return _summaries[code]


def _summarise(code: CodeType) -> Summary:
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    summary = Summary([], set(), set(), [], nested)
    instructions = _instructions(code)
    cells = {*code.co_cellvars, *code.co_freevars}
    position = 0
    while position < len(instructions):
        here = instructions[position]
        position += 1
        # From Python 3.13, one instruction may handle two local variables.
        names = list(here.argval) if type(here.argval) is tuple else [here.argval]
        if here.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            summary.assigned.update(names.pop(0) for _ in range(here.opname.count("STORE")))
        if here.opname in (*_ATTRIBUTES, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            summary.attributes.add(here.argval)
        elif here.opname == "IMPORT_NAME":
            summary.imports.append("." * instructions[position - 3].argval + here.argval)
        elif here.opname.startswith(_LOADS) or "LOAD_FAST" in here.opname:
            if "LOAD_FAST" in here.opname:  # of a cell, it only makes a closure
                names = [name for name in names if name not in cells]
            for above, name in zip(reversed(range(len(names))), names, strict=True):
                first = position - 1
                steps, position = ([], position) if above else _steps(instructions, position)
                consumer, use = _consumer(instructions, first, position, above)
                if not above and _is_length(instructions, first, position):
                    steps.append(Step("length"))
                summary.reads.append(Read(here.offset, name, tuple(steps), consumer, use))
    return summary


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Each at the offset of its first prefix, which is where Python reports that it runs."""
    kept, prefix = [], None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":
            prefix = prefix or instruction
            continue
        kept.append(instruction._replace(offset=prefix.offset) if prefix else instruction)
        prefix = None
    return kept


def _steps(instructions: Sequence[dis.Instruction], position: int) -> tuple[list[Step], int]:
    """The steps from `position` on, and the position after them."""
    steps = []
    while not (here := instructions[position]).is_jump_target:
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


def _is_length(instructions: Sequence[dis.Instruction], first: int, after: int) -> bool:
    before, call = instructions[first - 1], instructions[after]
    is_len = before.opname == "LOAD_GLOBAL" and before.argval == "len"
    return is_len and call.opname in ("PRECALL", "CALL") and call.arg == 1


def _consumer(
    instructions: Sequence[dis.Instruction], first: int, after: int, above: int
) -> tuple[dis.Positions | None, Literal["called", "stored", "other"]]:
    """Follows the value down the stack, which has `above` other values on top of it."""
    start, packed = instructions[first].positions, False
    for position in range(after, len(instructions)):
        here = instructions[position]
        if here.opname.startswith(_REARRANGING):
            break
        if here.opname.startswith("STORE_FAST") and not above:
            return here.positions, "other" if packed else "stored"
        above += dis.stack_effect(here.opcode, here.arg)
        if above > 0 or here.opname in _IDLE:
            continue
        if here.opname in ("BUILD_TUPLE", "BUILD_LIST"):
            above, packed = 0, True
            continue
        span = here.positions
        starts_there = start and span and (start[0], start[2]) == (span[0], span[2])
        return span, "called" if "CALL" in here.opname and starts_there else "other"
    return None, "other"
