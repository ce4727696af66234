"""Finding a function in preprocessed C or C++, and asking the compiler about it.

Each question is that text with a probe in it, just before the function.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ferrule.errors import located
from ferrule.extend.native import cached
from ferrule.foreign.building import Unit
from ferrule.foreign.prototypes import Declared, c_probe, cpp_probe, read_table

_DIRECTIVE = r"^[ \t]*#.*"
# In these, brackets mean nothing. A quote after a digit separates thousands.
_OPAQUE = (
    rf"""{_DIRECTIVE}|R"(?P<tag>[^(\s]*)\((?s:.*?)\)(?P=tag)"|"(?:\\.|[^"\\\n])*"|"""
    r"(?<![0-9a-fA-F])'(?:\\.|[^'\\\n])+'"
)
_SCOPE = re.compile(r'\s*(?:extern\s*"C(?:\+\+)?"\s*$|(?:inline\s+)?namespace\b)')
_RENAMED = "ferrule_function"
# The ways in which C lets a pointer to const be written through, by GCC's and Clang's names.
_AS_ERRORS = "\n#pragma GCC diagnostic push" + "".join(
    f'\n#pragma GCC diagnostic error "-W{warning}"\n'
    for warning in (
        "cast-qual",
        "discarded-qualifiers",
        "discarded-array-qualifiers",
        "incompatible-pointer-types",
        "implicit-function-declaration",
    )
)
_AS_BEFORE = "\n#pragma GCC diagnostic pop\n"
# Names alone in the brackets, and their declarations after them.
_OLD_STYLE = re.compile(r"\s*\w+\s*(?:,\s*\w+\s*)*\)\s*(?!__attribute|__asm|asm\b)\w")


class Prototype(NamedTuple):
    """`types` starts with the result. `written` has the places of operands that may change."""

    text: str
    types: list[Declared]
    written: list[int]


class _Function(NamedTuple):
    """`head` ends at the bracket after the name. `after` is all the text from `head` on."""

    before: str
    head: str
    parameters: str
    tail: str
    body: str | None
    after: str


def prototype(
    units: Sequence[Unit], symbol: str, operands: Sequence[int], handles: Sequence[int]
) -> Prototype | None:
    """None if no source defines it, as for a function in an archive.

    `operands` are the positions of those arguments. So are `handles`, but counted from the end.
    """
    for unit in units:
        if symbol in unit.text:
            description = f"{unit.description} {symbol} {operands} {handles}"
            answer = cached(description, partial(_ask, unit, symbol, operands, handles))
            if answer:
                text, types, written = json.loads(answer)
                return Prototype(text, [Declared(*x) for x in types], written)
    return None


def _ask(unit: Unit, symbol: str, operands: Sequence[int], handles: Sequence[int]) -> bytes:
    if (function := _find(unit, symbol)) is None:
        return b""
    before, head, parameters, tail, body, after = function
    names = _names(parameters)
    # Under another name it is not overloaded, nor hidden by a parameter.
    start = _RENAMED.join(head.rsplit(symbol, 1)) + parameters + tail
    if unit.is_cpp:  # a result that is `auto` has its type from the body
        probe = (body if body and re.search(r"\bauto\b", head) else ";") + cpp_probe(
            _RENAMED, False
        )
    else:
        probe = c_probe(_RENAMED, names, [len(names) + n for n in handles])
    text = " ".join(_plain(head + parameters + tail).split())
    if (types := read_table(unit.compile_probe(f"{before}{start}{probe}\n{after}"))) is None:
        raise TypeError(
            located(
                f"the compiler could not tell the types in `{text}`, so the call cannot be "
                "checked. Give each parameter a name and a complete type, or build a shared "
                "library and load it with foreign.library."
            )
        )

    def only_reads(numbers: Sequence[int]) -> bool:
        """Whether the body compiles with these pointers made const."""
        if body is None or "const_cast" in body or len(names) != len(types) - 1:
            return False
        outer = "".join(
            f"const __typeof__(*{names[n]}) *ferrule_{n} = {names[n]};" for n in numbers
        )
        inner = "".join(f"__typeof__(ferrule_{n}) {names[n]} = ferrule_{n};" for n in numbers)
        copy = f"{start}{{{outer}{{{inner}{_plain(body)}}}}}"
        return bool(unit.compile_probe(f"{before}{_AS_ERRORS}{copy}{_AS_BEFORE}{after}"))

    mutable = [n for n, x in enumerate(types[1:]) if n in operands and x.pointer and not x.const]
    written = (
        [n for n in mutable if not only_reads([n])] if mutable and not only_reads(mutable) else []
    )
    return json.dumps([text, types, written]).encode()


def _find(unit: Unit, symbol: str) -> _Function | None:
    """In C its definition, which names the parameters; in C++ where it is given C's linkage."""
    text, start = unit.text, 0
    blocks: list[str] = []  # what comes before each brace that is open
    for token in _tokens(text, rf"[{{}};]|\b{re.escape(symbol)}[\s)]*\(", 0):
        if token[0] in "{};":
            blocks = {"{": [*blocks, text[start : token.start()]], "}": blocks[:-1], ";": blocks}[
                token[0]
            ]
            start = token.end()
            continue
        head, scopes = text[start : token.end()], list(map(_plain, blocks))
        if not all(map(_SCOPE.match, scopes)) or re.search(r"\b(static|typedef)\b", _plain(head)):
            continue
        end = _closed(text, token.end(), "()")
        is_old_style = not unit.is_cpp and _OLD_STYLE.match(text, token.end())
        following = next(_tokens(text, "[{]" if is_old_style else "[{;]", end), None)
        if following is None:
            break
        at = following.start()
        body = text[at : _closed(text, at + 1, "{}")] if following[0] == "{" else None
        linkages = re.findall(r'extern\s*"(C|C\+\+)"', " ".join([*scopes, _plain(head)]))
        if linkages[-1:] == ["C"] if unit.is_cpp else body is not None:
            tail = re.sub(r"\btry\s*$", "", text[end - 1 : at])
            parameters = text[token.end() : end - 1]
            return _Function(text[:start], head, parameters, tail, body, text[start:])
    return None


def _tokens(text: str, pattern: str, start: int) -> Iterator[re.Match[str]]:
    every = re.compile(f"{_OPAQUE}|(?P<wanted>{pattern})", re.MULTILINE).finditer(text, start)
    return (token for token in every if token["wanted"])


def _closed(text: str, start: int, brackets: str) -> int:
    """The position after the bracket that closes one which ends at `start`."""
    depth = 1
    for token in _tokens(text, f"[{brackets}]", start):
        depth += 1 if token[0] == brackets[0] else -1
        if depth == 0:
            return token.end()
    return len(text)


def _plain(text: str) -> str:
    return re.sub(_DIRECTIVE, "", text, flags=re.MULTILINE)


def _names(parameters: str) -> list[str]:
    text, count = _plain(parameters), 1
    while count:  # from the inside out, keeping only what is in the brackets of `(*name)`
        text = re.sub(r"\(\s*\*([^()]*)\)", r" \1 ", text)
        text, count = re.subn(r"\([^()]*\)|\[[^][]*\]|<[^<>]*>", " ", text)
    words = (
        re.findall(r"\w+", x.replace("__attribute__", "").split("=")[0]) for x in text.split(",")
    )
    return [x[-1] for x in words if x and x != ["void"]]
