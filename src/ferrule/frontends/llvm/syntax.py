"""LLVM IR as objects: types with their layout, constants, instructions and their source lines.

The text is what llvmlite prints, so one version of the syntax serves for every compiler. A function
is parsed when it is first called. An instruction that is not understood raises only if it is run.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ferrule.extend import Source

# What stands for a pointer where a dtype is asked for. Integers are all kept as signed.
POINTER = np.dtype(np.uint64)


@dataclass(frozen=True, eq=False)
class Type:
    """A scalar has a `dtype`, an array `count` of its one member, and a struct `offsets`."""

    name: str
    size: int = 0
    alignment: int = 1
    dtype: np.dtype[Any] | None = None
    members: tuple[Type, ...] = ()
    offsets: tuple[int, ...] = ()
    count: int | None = None

    @functools.cached_property
    def bits(self) -> int:
        return 1 if self.name == "i1" else 8 * self.size

    def member(self, index: int) -> tuple[int, Type]:
        """Its offset and its type."""
        if self.count is None:
            return self.offsets[index], self.members[index]
        return index * self.members[0].size, self.members[0]

    def scalars(self, start: int = 0) -> Iterator[tuple[int, Type]]:
        """Every scalar inside, with its offset."""
        if not self.members and self.size:
            yield start, self
        for index in range(len(self.members) if self.count is None else self.count):
            offset, member = self.member(index)
            yield from member.scalars(start + offset)


VOID = Type("void")
_SCALARS = {
    name: Type(name, dtype.itemsize, dtype.itemsize, dtype)
    for name, dtype in {
        "i1": np.dtype(np.int8),
        **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
        "half": np.dtype(np.float16),
        "float": np.dtype(np.float32),
        "double": np.dtype(np.float64),
        "ptr": POINTER,
    }.items()
} | {name: Type("long double", 16, 16) for name in ("x86_fp80", "fp128", "ppc_fp128")}


class Global(NamedTuple):
    name: str


class Zeros:
    """`zeroinitializer`."""


class Operand(NamedTuple):
    """`value` is the name of a register, a number, a `Global`, `Zeros`, None if it is undefined, a
    list of the members of an aggregate, or an `Instruction` on constants.
    """

    type: Type
    value: Any


@dataclass(eq=False)
class Instruction:
    """`detail` is a predicate, the type that is indexed or allocated, or indices of a member.

    Of a call, it has the type of each argument that is copied, by position.
    """

    op: str
    type: Type = VOID
    operands: list[Operand] = field(default_factory=list)
    detail: Any = None
    labels: list[str] = field(default_factory=list)
    name: str | None = None
    location: str | None = None

    @property
    def callee(self) -> str | None:
        is_direct = self.op == "call" and isinstance(self.operands[0].value, Global)
        return self.operands[0].value.name if is_direct else None


class Function(NamedTuple):
    """`catches` says whether it may stop an exception. `booleans` are among its parameters."""

    name: str
    parameters: list[str]
    blocks: dict[str, list[Instruction]]
    catches: bool
    booleans: list[str]


class Variable(NamedTuple):
    """One that `is_external` gets its value elsewhere, as a common block may."""

    initial: Operand
    is_constant: bool
    is_external: bool


_NAME = r'(?:"[^"]*"|[-\w$.]+)'
_TOKEN = re.compile(rf'[%@]{_NAME}|c?"[^"]*"|[-+\w$.#!]+|\S')
CASTS = {"trunc", "zext", "sext", "fptrunc", "fpext", "fptoui", "fptosi", "uitofp", "sitofp"}
CASTS |= {"ptrtoint", "inttoptr", "bitcast"}
BINARY = {"add", "sub", "mul", "sdiv", "udiv", "srem", "urem", "shl", "lshr", "ashr", "and", "or"}
BINARY |= {"xor", "fadd", "fsub", "fmul", "fdiv", "frem"}
_LISTED = {"select", "fneg", "freeze", "extractelement", "insertelement"}
_WORDS = {"true": True, "false": False, "undef": None, "poison": None}
_WORDS |= {"null": Zeros, "zeroinitializer": Zeros}  # type: ignore[dict-item]
_IS_TYPE = re.compile(r"[%{\[<]|(i\d+|half|bfloat|float|double|ptr|void|\w+_fp\d+|fp128)$")
_IS_VALUE = re.compile(r'[-+\d%@{\[<]|c"')
_WITHOUT_MEANING = re.compile(r"\s*#dbg_|.*@llvm\.(dbg|lifetime|experimental\.noalias|assume)")
Tokens: TypeAlias = list[str]  # in reverse, so that the next one is popped


class Module:
    def __init__(self, text: str) -> None:
        def table(pattern: str) -> dict[str, str]:
            return {k.strip('"'): v for k, v in re.findall(pattern, text, re.MULTILINE)}

        self._type_texts = table(rf"^%({_NAME}) = type (.*)")
        self._metadata = table(r"^(!\d+) = (.*)")
        self.variable_texts = table(rf"^@({_NAME}) = (.*)")
        self.function_texts = table(rf"^define [^@\n]*@({_NAME})(\(.*\n(?:[^}}].*\n|\n)*)")
        self._types: dict[str, Type] = {}
        self._functions: dict[str, Function] = {}

    def function(self, name: str) -> Function | None:
        """None unless the module defines it."""
        if alias := re.search(rf"\balias .*@({_NAME})", self.variable_texts.get(name, "")):
            return self.function(alias[1].strip('"'))
        if name not in self._functions and name in self.function_texts:
            self._functions[name] = self._function(name, self.function_texts[name])
        return self._functions.get(name)

    def variable(self, name: str) -> Variable | None:
        found = re.match(r"(.*?)\b(global|constant) (.*)", self.variable_texts.get(name, ""))
        if found is None:
            return None
        tokens, is_declared = _tokens(found[3]), "extern" in found[1]
        initial = Operand(self._type(tokens), None) if is_declared else self._operand(tokens)
        is_blank = "common" in found[1].split()
        return Variable(initial, found[2] == "constant", is_declared or is_blank)

    def source(self, instruction: Instruction) -> Source | None:
        def item(node: str | None, key: str) -> str | None:
            found = re.search(rf'\b{key}: ("[^"]*"|[!\w]+)', self._metadata.get(node or "", ""))
            return found[1] if found else None

        line = int(item(instruction.location, "line") or 0)
        file = item(item(instruction.location, "scope"), "file")
        parts = [_unescaped(item(file, key) or '""') for key in ("directory", "filename")]
        return Source(os.fsdecode(os.path.join(*parts)), line) if line and file else None

    def _function(self, name: str, text: str) -> Function:
        heading, *lines = re.sub(r"\n\s+to label", " to label", text).splitlines()
        parameters = _parameters(heading)
        # An entry block with no label has the number that follows those of the parameters.
        label = str(sum(x[1:].isdigit() for x in parameters))
        blocks: dict[str, list[Instruction]] = {}
        for line in lines:
            if found := re.match(rf"({_NAME}):", line):
                label = found[1]
            elif line.strip() and not _WITHOUT_MEANING.match(line):
                blocks.setdefault(f"%{label}", []).append(self._line(line))
        catches = "@__cxa_end_catch" in text and "@__cxa_rethrow" not in text
        return Function(
            name, parameters, blocks, catches, re.findall(r"\bi1 [^,%]*(%[\w.]+)", heading)
        )

    def _line(self, line: str) -> Instruction:
        tokens = _tokens(line)
        name = tokens[-1] if tokens[-2:-1] == ["="] else None
        del tokens[len(tokens) - 2 * bool(name) :]
        if tokens[-1] in ("tail", "musttail", "notail"):
            tokens.pop()
        op = tokens.pop()
        try:
            instruction = self._instruction(op, tokens)
        except (IndexError, KeyError, ValueError):
            instruction = Instruction("unknown", detail=op)
        location = re.search(r"!dbg (!\d+)", line)
        instruction.name, instruction.location = name, location[1] if location else None
        return instruction

    def _instruction(self, op: str, tokens: Tokens) -> Instruction:
        if op in ("call", "invoke"):
            return self._call(tokens)
        if op == "unreachable":
            return Instruction(op)
        if op == "br":
            labels = [x for x, before in itertools.pairwise(tokens) if before == "label"]
            tests = [self._operand(tokens)] if len(labels) > 1 else []
            return Instruction(op, VOID, tests, labels=labels[::-1])
        flags = []
        while not _IS_TYPE.match(tokens[-1]):
            flags.append(tokens.pop())
        if op == "ret":
            return Instruction(op, VOID, [] if tokens[-1] == "void" else [self._operand(tokens)])
        if op in ("alloca", "load", "getelementptr"):
            type = self._type(tokens)
            result = type if op == "load" else _SCALARS["ptr"]
            return Instruction(op, result, self._further(tokens), type)
        if op == "phi":
            phi = Instruction(op, self._type(tokens))
            while tokens and tokens.pop() == "[":
                phi.operands.append(Operand(phi.type, self._value(tokens, phi.type)))
                phi.labels.append(tokens[-2])
                del tokens[-4:]
            return phi
        first = self._operand(tokens)
        if op in CASTS:
            tokens.pop()
            return Instruction(op, self._type(tokens), [first])
        if op in BINARY or op in ("icmp", "fcmp"):
            tokens.pop()
            type = self._type(tokens) if "(" in flags else first.type  # a constant repeats it
            second = Operand(type, self._value(tokens, type))
            if op in BINARY:
                return Instruction(op, first.type, [first, second])
            return Instruction(op, _SCALARS["i1"], [first, second], flags[-1])
        operands = [first, *self._further(tokens)]
        if op in ("extractvalue", "insertvalue"):
            offset, member = 0, first.type
            while tokens[-1:] == [","] and tokens[-2].isdigit():
                start, member = member.member(int(tokens[-2]))
                offset += start
                del tokens[-2:]
            return Instruction(op, first.type if operands[1:] else member, operands, offset)
        if op in _LISTED or op == "store":
            return Instruction(op, operands[op == "select"].type, operands)
        raise ValueError(op)

    def _call(self, tokens: Tokens) -> Instruction:
        labels = [x for x, before in itertools.pairwise(tokens) if before == "label"]
        while not _IS_TYPE.match(tokens[-1]):
            _skip_attribute(tokens)
        call = Instruction("call", self._type(tokens), detail={}, labels=labels[-1:])
        if tokens[-1] == "(":  # the types of the parameters
            _skip_brackets(tokens)
        if tokens[-1] == "asm":
            return Instruction("unknown", detail="asm")
        call.operands.append(Operand(_SCALARS["ptr"], self._value(tokens, _SCALARS["ptr"])))
        while tokens.pop() != ")" and tokens[-1] != ")":
            type = self._type(tokens)
            while not _starts_value(tokens[-1]):
                if tokens[-1] == "byval":
                    call.detail[len(call.operands) - 1] = self._type(tokens[:-2])
                _skip_attribute(tokens)
            call.operands.append(Operand(type, self._value(tokens, type)))
        return call

    def _further(self, tokens: Tokens) -> list[Operand]:
        operands = []
        while tokens[-1:] == [","] and _IS_TYPE.match(tokens[-2]):
            tokens.pop()
            operands.append(self._operand(tokens))
        return operands

    def _operand(self, tokens: Tokens) -> Operand:
        type = self._type(tokens)
        return Operand(type, self._value(tokens, type))

    def _value(self, tokens: Tokens, type: Type) -> object:
        token = tokens.pop()
        if token[0] in "%@":
            return token if token[0] == "%" else Global(token[1:].strip('"'))
        if token in _WORDS:
            return _WORDS[token]
        if token.startswith('c"'):
            return [Operand(_SCALARS["i8"], x - 256 * (x > 127)) for x in _unescaped(token[1:])]
        if token in "{[<":
            if is_packed := token == "<" and tokens[-1] == "{":
                tokens.pop()
            members = [] if tokens[-1] in "}]" else [self._operand(tokens), *self._further(tokens)]
            del tokens[-1 - is_packed :]
            return members
        if token == "splat":
            tokens.pop()
            member = self._operand(tokens)
            tokens.pop()
            return [member] * (type.count or 0)
        if token[0].isalpha():
            if token == "getelementptr":
                while tokens[-1] != "(":
                    _skip_attribute(tokens, tokens[-1] == "inrange")
            expression = self._instruction(token, tokens)
            tokens.pop()
            return expression
        if type.dtype is None:
            return None
        if type.dtype.kind != "f":
            return int(token)
        if token.startswith("0xH"):
            return np.uint16(int(token[3:], 16)).view(np.float16)
        is_hex = token.startswith("0x")
        return type.dtype.type(
            struct.unpack(">d", int(token, 16).to_bytes(8))[0] if is_hex else float(token)
        )

    def _type(self, tokens: Tokens) -> Type:
        token = tokens.pop()
        if token[0] == "%":
            name = token[1:].strip('"')
            if name not in self._types:
                self._types[name] = self._type(_tokens(self._type_texts[name]))
            return self._types[name]
        if token == "{" or (token == "<" and tokens[-1] == "{"):
            del tokens[len(tokens) - (token == "<") :]
            members = []
            while tokens[-1] != "}":
                members.append(self._type(tokens))
                del tokens[len(tokens) - (tokens[-1] == ",") :]
            del tokens[-1 - (token == "<") :]
            return _struct(tuple(members), is_packed=token == "<")
        if token in "[<":
            count, _ = int(tokens.pop()), tokens.pop()
            member = self._type(tokens)
            tokens.pop()
            alignment = member.alignment if token == "[" else count * member.size
            return Type("an array", count * member.size, alignment, None, (member,), (), count)
        if token in ("void", "opaque"):
            return VOID
        return _SCALARS.get(token) or Type(token, 16, 16)


@functools.lru_cache(256)
def _struct(members: tuple[Type, ...], is_packed: bool) -> Type:
    offsets, size = [], 0
    for member in members:
        offsets.append(size if is_packed else size + -size % member.alignment)
        size = offsets[-1] + member.size
    alignment = 1 if is_packed else max((x.alignment for x in members), default=1)
    return Type("a struct", size + -size % alignment, alignment, None, members, tuple(offsets))


def _tokens(text: str) -> Tokens:
    return _TOKEN.findall(text)[::-1]


def _parameters(heading: str) -> list[str]:
    tokens, names, depth = _TOKEN.findall(heading), [], 0
    for before, token in zip(["", *tokens], tokens, strict=False):
        if depth == 1 and token in (",", ")") and before[0] == "%":
            names.append(before)
        depth += (token in ("(", "{", "[", "<")) - (token in (")", "}", "]", ">"))
        if depth == 0:
            break
    return names


def _starts_value(token: str) -> bool:
    is_word = token in _WORDS or token in CASTS or token in BINARY
    return is_word or token in ("getelementptr", "splat") or bool(_IS_VALUE.match(token))


def _skip_attribute(tokens: Tokens, has_arguments: bool = True) -> None:
    if tokens.pop() == "align":
        tokens.pop()
    elif has_arguments and tokens[-1] == "(":
        _skip_brackets(tokens)


def _skip_brackets(tokens: Tokens) -> None:
    depth = 0
    while depth := depth + {"(": 1, ")": -1}.get(tokens.pop(), 0):
        pass


def _unescaped(quoted: str) -> bytes:
    def byte(escape: re.Match[bytes]) -> bytes:
        return escape[1] if escape[1] == b"\\" else bytes.fromhex(escape[1].decode())

    return re.sub(rb"\\(\\|\w\w)", byte, quoted[1:-1].encode())
