"""Sizes written as text, such as "2*n + 1", in `shapes=` and in kernels' signatures."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from ferrule.core.dims import Size, maximum, minimum, symbol

_OPERATORS: dict[type, Callable[[Any, Any], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS = {"min": minimum, "max": maximum}
_NAME = re.compile(r"\b[^\W\d]\w*\b(?!\s*\()")
_ALLOWED = re.compile(r"[\w\s()+\-*/%,.]*")
# Far above any real shape, and below what exhausts Python's parser.
_LONGEST = 400


def names_in(text: str) -> list[str]:
    """The names of sizes, in order of first appearance."""
    return list(dict.fromkeys(_NAME.findall(text)))


def split_sizes(text: str) -> list[str]:
    """The parts of `text` between commas that no parentheses enclose."""
    parts, depth = [""], 0
    for character in text.strip().removesuffix(","):
        depth += (character == "(") - (character == ")")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts] if text.strip() else []


def parse_size(text: str) -> Size:
    """Raises `ValueError` unless it has only names, integers, + - * // %, min and max."""
    if text.isidentifier():  # which may be one of Python's keywords, such as `in`
        return symbol(text)
    if len(text) > _LONGEST or not _ALLOWED.fullmatch(text) or re.search(r"\b\d+[^\W\d]", text):
        raise ValueError(text)
    try:
        return _size(ast.parse(f"({text})", mode="eval").body)
    except (SyntaxError, ZeroDivisionError, MemoryError, RecursionError):
        raise ValueError(text) from None


def _size(node: ast.expr) -> Size:
    match node:
        case ast.Constant(value) if type(value) is int:
            return value
        case ast.Name(name):
            return symbol(name)
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_size(left), _size(right))
        case ast.Call(ast.Name(name), [left, right], []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_size(left), _size(right))
    raise ValueError(ast.unparse(node))
