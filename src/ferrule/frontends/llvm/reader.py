"""Running a function of LLVM IR on what is known of its arguments, to find the operations it does.

Sizes and parameters are numbers here, so most of the integer arithmetic and many branches vanish.
Calls are followed. A function's blocks are visited along its tree of dominators, each just once.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from ferrule.errors import located
from ferrule.frontends.llvm import access, arithmetic, escapes, flow, fortran_runtime, library
from ferrule.frontends.llvm import integers as ints
from ferrule.frontends.llvm.arithmetic import number
from ferrule.frontends.llvm.flow import RETURN, RETURNED, Target
from ferrule.frontends.llvm.graph import UnreadableError
from ferrule.frontends.llvm.loops import run_loop
from ferrule.frontends.llvm.machine import Machine, Outcome, Way
from ferrule.frontends.llvm.syntax import (
    BINARY,
    CASTS,
    POINTER,
    Function,
    Global,
    Instruction,
    Module,
    Operand,
    Type,
    Zeros,
)
from ferrule.frontends.llvm.values import (
    EMPTY,
    NULL,
    Aggregate,
    Block,
    Contents,
    Pointer,
    Poison,
    Slot,
    Span,
    Value,
    as_numpy,
)

Site: TypeAlias = tuple[Instruction, ...]
# From what a routine did, and whether that was to throw, to the error that a call of it raises.
Stopped: TypeAlias = Callable[[str, bool], Exception]
_NOT_THE_USERS = re.compile(r"^/usr/(include|lib)/|/ziglang/lib/|/include/c\+\+/|ferrule_entry")
_INPUT_OR_OUTPUT = re.compile(
    r"_FortranAio|_ZNS[oi]|_ZSt(ls|rs|4endl)|(__isoc\d+_|__)?"
    r"(v?[fs]?n?(printf|scanf)|f?(put|get)(s|c|char)|f(open|close|read|write|flush)|perror)(_chk)?$"
)
_PURE: dict[str, Callable[..., Value]] = {
    **dict.fromkeys([*BINARY, "fneg"], arithmetic.binary),
    **dict.fromkeys(CASTS, arithmetic.cast),
    "icmp": arithmetic.compare_integers,
    "fcmp": arithmetic.compare_floats,
    "getelementptr": arithmetic.address,
    "freeze": lambda m, _, x: x,
}


@dataclass
class _Frame:
    """A call. `fixed` has its arguments and the registers of its entry block."""

    function: Function
    fixed: dict[str, Value]
    instruction: Instruction
    variables: list[Block] = field(default_factory=list)


class Source:
    """A module, with what has been found of its functions."""

    def __init__(self, text: str) -> None:
        self.module = Module(text)
        self._entries: dict[str, Target | None] = {}
        self.may_be_written = functools.cache(
            functools.partial(escapes.may_be_written, self.module)
        )

    def entry(self, name: str) -> Target | None:
        if name not in self._entries and (function := self.module.function(name)):
            self._entries[name] = None  # for a recursive call
            self._entries[name] = flow.entry_of(function, self._stop_in)
        return self._entries.get(name)

    def _stop_in(self, name: str) -> Instruction | None:
        return entry.stop if (entry := self.entry(name)) else None

    def variables(self) -> list[str]:
        """The globals that other code could change, and that are read as constants."""
        return [
            _plain_name(name)
            for name, text in self.module.variable_texts.items()
            if not re.search(
                r"\b(constant|internal|private|external|appending)\b", text.split(" global ")[0]
            )
            and not self.may_be_written(name)
        ]

    def describe(self, site: Site) -> str:
        """The innermost line of the user's own."""
        sources = [x for x in map(self.module.source, site[::-1]) if x]
        own = [x for x in sources if not _NOT_THE_USERS.search(x.file)]
        return str((own or sources)[0]) if sources else "the source"

    def undefined_call(self, names: Sequence[str]) -> Exception | None:
        """The error for a call of one of these functions, if the module has any."""
        for caller, text in self.module.function_texts.items():
            function = self.module.function(caller) if any(x in text for x in names) else None
            for block in function.blocks.values() if function else ():
                for x in (x for x in block if x.callee in names):
                    reason = _unknown_call(str(x.callee))
                    return NotImplementedError(located(f"{self.describe((x,))}: {reason}."))
        return None


def _plain_name(symbol: str) -> str:
    """As the source spells it."""
    if found := re.match(r"_Q.*?[EP]C?([a-z]\w*)$", symbol):
        return found[1]
    if found := re.match(r"_Z(?:Z.*E|L|N?K?(?:St)?)(\d+)(.*)", symbol):
        return found[2][: int(found[1])]
    return re.sub(r"^_FortranA|^llvm\.|^\w+\.(?=[A-Za-z_])|(?<=[^_])_$", "", symbol)


def _unknown_call(name: str) -> str:
    if _INPUT_OR_OUTPUT.match(name):
        what = "a Fortran statement" if name.startswith("_Fortran") else _plain_name(name)
        return f"input and output cannot be read, as by {what}. Remove it, or stop after it"
    if name.startswith(("_FortranA", "llvm.")):
        return f"the intrinsic {_plain_name(name)} cannot be read. Write it out in the source"
    return (
        f"the external function {_plain_name(name)} is called, whose source is not given. Add its "
        'source, or use derivatives="differences"'
    )


class Reader:
    def __init__(self, source: Source, stopped: Stopped) -> None:
        self._source, self._module, self._stopped = source, source.module, stopped
        self._frames: list[_Frame] = []
        self._globals: dict[str, Block] = {}
        frames = self._frames
        self.m = Machine(lambda: tuple(x.instruction for x in frames), source.describe)
        self._initialise()

    # Calls

    def call(self, name: str, arguments: Sequence[Value]) -> Value:
        m, function, entry = self.m, self._module.function(name), self._source.entry(name)
        assert function is not None and entry is not None
        if any(frame.function is function for frame in self._frames):
            raise UnreadableError(
                f"{_plain_name(name)} calls itself, and recursion cannot be read. Write a loop"
            )
        given = dict(zip(function.parameters, arguments, strict=False))
        frame, registers = _Frame(function, given, entry.instructions[0]), m.registers
        self._frames.append(frame)
        try:
            if entry.stop is not None:
                raise self._stop(entry.stop)(1)
            m.registers = frame.fixed
            self._run(entry, None)
        except UnreadableError as error:
            error.site = error.site or m.site()
            raise
        finally:
            self._frames.pop()
        for block in frame.variables:
            m.memory.contents.pop(block, None)
        value, m.registers = m.registers.get(RETURNED), registers
        return value

    def _call(self, instruction: Instruction, callee: Value, *given: Value) -> Value:
        m, arguments = self.m, list(given)
        for position, type in instruction.detail.items():
            arguments[position] = self._variable(type, 1)
            access.copy(m, arguments[position], given[position], type.size)

        def run(block: Block, _: object) -> Value:
            name = block.function or ""
            if function := self._module.function(name):
                if len(arguments) < len(function.parameters):
                    raise UnreadableError(f"{_plain_name(name)} is given too few arguments")
                return self.call(name, arguments)
            if routine := library.find(name) or fortran_runtime.find(name):
                for operand in instruction.operands:
                    if not operand.type.members:
                        access.dtype_of(operand.type)
                return routine(m, instruction, *arguments)
            raise UnreadableError(_unknown_call(name))

        return access.through(m, callee, run)

    def _stop(self, stop: Instruction) -> Callable[[int], Exception]:
        """The error for a path that ends the program, or throws."""
        name, stopped = stop.callee or "", self._stopped
        site, describe = (*self.m.site()[:-1], stop), self._source.describe
        while (entry := self._source.entry(name)) and entry.stop:
            name = entry.stop.callee or ""
        throws = "throw" in name
        if throws and any(frame.function.catches for frame in self._frames):
            self._frames[-1].instruction = stop
            raise UnreadableError("an exception that may be caught cannot be read. Test a status")
        what = "threw a C++ exception" if throws else "stopped the program"
        return lambda _: stopped(f"{what} at {describe(site)}", throws)

    # Blocks

    def _run(self, root: Target, loop: Target | None) -> Outcome:
        """Run the blocks that `root` dominates, within the `loop` that it is in."""
        m, outcome = self.m, self._start(root, loop)
        while pending := [x for x in outcome if x is not root and self._is_next(root, x, loop)]:
            target = min(pending, key=lambda x: x.number)
            if len(outcome) == 1:
                outcome = self._start(target, loop)
            else:
                outcome = m.enter(outcome, target, functools.partial(self._run, target, loop))
        return outcome

    @staticmethod
    def _is_next(root: Target, target: Target, loop: Target | None) -> bool:
        is_inside = loop is None or (target in loop.body and target is not loop)
        return target is not RETURN and is_inside and root.dominates(target)

    def _start(self, block: Target, loop: Target | None) -> Outcome:
        """Run one block, or the whole loop of which it is the header."""
        m, frame = self.m, self._frames[-1]
        if block.body and block is not loop:
            frame.instruction = block.instructions[-1]
            return run_loop(m, block, block, functools.partial(self._run, block, block))
        for instruction in block.instructions:
            frame.instruction = instruction
            if instruction.op not in ("br", "ret"):
                value = self._execute(instruction)
                if instruction.name is not None:
                    m.registers[instruction.name] = value
        if block.dominator is None:
            frame.fixed = m.registers
        if instruction.op == "ret":
            m.registers = {RETURNED: next(map(self._value, instruction.operands), None)}
            return {RETURN: Way()}
        if len(block.successors) == 1:
            return self._jump(block, block.successors[0])
        test, (then, otherwise) = number(self._value(instruction.operands[0])), block.successors
        if stop := then.stop or otherwise.stop:
            goes_on = ints.negation(m.g, test) if then.stop else test
            if goes_on is False and m.g.scope is m.g.root:
                raise self._stop(stop)(1)
            if goes_on is not True:
                m.require(goes_on, self._stop(stop))
            test = not then.stop
        if isinstance(test, bool):
            return self._jump(block, then if test else otherwise)

        def side(target: Target) -> Outcome:
            frame.instruction, outcome = instruction, self._jump(block, target)
            is_own = (
                target.ways_in == 1 and self._is_next(block, target, loop) and target is not block
            )
            return self._run(target, loop) if is_own else outcome

        return m.branch(test, lambda: side(then), lambda: side(otherwise))

    def _jump(self, block: Target, target: Target) -> Outcome:
        if target.number <= block.number and not target.dominates(block):
            raise UnreadableError(
                "a goto leads into the middle of a loop, which then cannot be structured. Enter "
                "each loop at one place"
            )
        registers = self.m.registers
        phis = {
            str(x.name): self._value(x.operands[x.labels.index(block.label)]) for x in target.phis
        }
        self.m.registers = {name: registers.get(name) for name in target.live} | phis
        return {target: Way()}

    # Instructions

    def _execute(self, instruction: Instruction) -> Value:
        m, op, type = self.m, instruction.op, instruction.type
        values = list(map(self._value, instruction.operands))
        if op == "load":
            return access.load(m, values[0], type)
        if op == "store":
            return access.store(m, values[1], type, values[0])
        if op in _PURE:
            return _PURE[op](m, instruction, *values)
        if op == "call":
            return self._call(instruction, *values)
        if op == "alloca":
            count = (
                ints.signed(m.g, number(values[0]), instruction.operands[0].type.bits)
                if values
                else 1
            )
            return self._variable(instruction.detail, count)
        if op == "select":
            return m.choose(number(values[0]), lambda: values[1], lambda: values[2])
        if op == "unknown":
            what = "assembly" if instruction.detail == "asm" else f"LLVM's {instruction.detail}"
            raise UnreadableError(f"{what} cannot be read. Write it in plain code")
        if isinstance(values[0], Poison):
            return values[0]
        whole, offset, member = values[0] or {}, instruction.detail, instruction.operands[-1].type
        if op.endswith("element"):
            if not isinstance(values[-1], int):
                number(whole)
            offset, member = instruction.operands[0].type.member(values[-1])
        if op.startswith("insert"):
            parts = (values[1] or {}) if member.members else {0: values[1]}
            return Aggregate(whole | {offset + at: parts.get(at) for at, _ in member.scalars()})
        if op == "extractvalue" and type.members:
            return Aggregate((at, whole.get(offset + at)) for at, _ in type.scalars())
        return whole.get(offset)

    def _variable(self, type: Type, count: ints.Integer) -> Pointer:
        block = self.m.allocate("a local array", count * type.size)
        block.runs = access.runs_of(type) if count == 1 else []
        while type.count is not None:
            type = type.members[0]
        if type.dtype is not None and type.dtype not in (POINTER, access.BYTE):
            block.dtypes.add(type.dtype)
        self._frames[-1].variables.append(block)
        return Pointer(block)

    def _value(self, operand: Operand) -> Value:
        type, value = operand
        if isinstance(value, str):
            registers = self.m.registers
            return registers[value] if value in registers else self._frames[-1].fixed.get(value)
        if isinstance(value, Global):
            return Pointer(self._global(value.name))
        if isinstance(value, Instruction):
            return self._execute(value)
        if isinstance(value, list):
            whole = Aggregate()
            for index, member in enumerate(value):
                start, part = type.member(index)[0], self._value(member)
                parts = (part or {}).items() if member.type.members else [(0, part)]
                whole.update((start + at, x) for at, x in parts if member.type.size)
            return whole
        if value is Zeros:
            return (
                Aggregate((at, _zero(x)) for at, x in type.scalars())
                if type.members
                else _zero(type)
            )
        if value is None and type.dtype is not None:
            return self.m.unset(None, type.dtype)
        if value is None and type.size and not type.members:
            access.dtype_of(type)
        return value

    # Globals

    def _global(self, name: str) -> Block:
        if name in self._globals:
            return self._globals[name]
        variable = self._module.variable(name)
        block = self._globals[name] = Block(_plain_name(name), initial=EMPTY, is_read_only=True)
        if variable is None:
            block.function = name
            return block
        block.size = block.capacity = size = variable.initial.type.size
        block.runs = access.runs_of(variable.initial.type)
        if variable.is_external or not (
            variable.is_constant or not self._source.may_be_written(name)
        ):
            self._make_stale(block)
        elif variable.initial.value is not Zeros:
            type, value = variable.initial.type, self._value(variable.initial)
            values = value or {} if type.members else {0: value}
            slots: dict[ints.Integer, Slot]
            slots = {at: Slot(access.dtype_of(x), values.get(at)) for at, x in type.scalars()}
            slots = {
                at: x for at, x in slots.items() if isinstance(x.value, (int, np.generic, Pointer))
            }
            block.initial = _packed(block, slots) if size > 8 else Contents(slots, {})
        return block

    @staticmethod
    def _make_stale(block: Block) -> None:
        size = ints.constant_of(block.size)
        ones = Contents({}, {access.BYTE: np.ones(size, access.BYTE)})
        block.stale = Block(block.name, size, size, initial=ones, dtypes={access.BYTE})
        block.initial, block.is_read_only = EMPTY, False

    def _initialise(self) -> None:
        """Run what gives C++'s globals their first values."""
        for name, text in self._module.function_texts.items():
            if escapes.INITIALISER.match(name):
                names = re.findall(r"@([\w$.]+)", text)
                variables = [(x, self._module.variable(x)) for x in names]
                blocks = [
                    self._global(x)
                    for x, v in variables
                    if v and not (v.is_constant or v.is_external)
                ]
                blocks = [block for block in blocks if block.stale is None]
                for block in blocks:
                    block.is_read_only = False
                try:
                    self.call(name, ())
                except UnreadableError:
                    for block in blocks:
                        self._make_stale(block)
                for block in blocks:
                    block.is_read_only = block.stale is None


def _zero(type: Type) -> Value:
    dtype = access.dtype_of(type)
    return (
        NULL if dtype == POINTER else dtype.type(0) if dtype.kind == "f" else type.bits != 1 and 0
    )


def _packed(block: Block, slots: dict[ints.Integer, Slot]) -> Contents:
    """A table of one dtype is an array from the start."""
    dtype, *others = {slot.dtype for slot in slots.values()} or [POINTER]
    if others or dtype == POINTER or len(slots) * dtype.itemsize != block.size:
        return Contents(slots, {})
    block.dtypes.add(dtype)
    block.spans.add(Span(dtype, 0, len(slots) * dtype.itemsize - dtype.itemsize, dtype.itemsize))
    return Contents({}, {dtype: np.array([as_numpy(x.value, dtype) for x in slots.values()])})
