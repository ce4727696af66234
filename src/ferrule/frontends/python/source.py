"""Finding the syntax tree that a function was compiled from."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import pickle
import tokenize
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import TypeAlias

from ferrule.frontends.python.state import refusal

Definition: TypeAlias = ast.FunctionDef | ast.Lambda

_WITH_MEANING = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare}
_WITH_MEANING |= {dis.opmap.get(name, -1) for name in ("BINARY_OP", "LOAD_SMALL_INT")}


def definition_of(function: FunctionType) -> tuple[Definition, str | None]:
    """A copy of the function's tree, and the name of the innermost class around it."""
    code = function.__code__
    for _ in range(2):
        text = "".join(linecache.getlines(code.co_filename, function.__globals__))
        if found := _find(code, text) or _find(code, _statement_at(text, code.co_firstlineno)):
            return pickle.loads(pickle.dumps(found))  # several times as quick as deepcopy
        linecache.checkcache(code.co_filename)  # the module may have been reloaded
    name = code.co_qualname
    if not text:
        raise refusal(
            f"{name}() has no source to convert. Define it in a file or in a notebook's cell."
        )
    raise refusal(
        f"{name}() is not what {code.co_filename} now has at line {code.co_firstlineno}. If the "
        "file was edited, reload it."
    )


def _statement_at(text: str, line: int) -> str:
    """Only the top-level statement there, for a file that is not all Python, such as Markdown."""
    lines = text.splitlines(keepends=True)
    starts = (n for n in range(min(line, len(lines)))[::-1] if lines[n][0] not in " \t\n#)")
    first = next(starts, 0)
    try:
        return "\n" * first + "".join(inspect.getblock(lines[first:]))
    except (SyntaxError, tokenize.TokenError):
        return ""


def _find(code: CodeType, text: str) -> tuple[Definition, str | None] | None:
    try:
        tree, module = _parsed(text)
    except SyntaxError:
        return None
    # pytest compiles other code than the source says, for its asserts.
    is_rewritten = any("@pytest_ar" in each.co_names for each in nested_codes(code))
    twins = (c for c in nested_codes(module) if c.co_firstlineno == code.co_firstlineno)
    if not is_rewritten and _meaning(code) not in map(_meaning, twins):
        return None
    found = [pair for pair in _definitions(tree, code.co_firstlineno) if _made(pair[0], code)]
    return found[-1] if found else None  # of lambdas inside each other, the innermost


@functools.lru_cache(32)
def _parsed(text: str) -> tuple[ast.Module, CodeType]:
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return tree, compile(tree, "", "exec", flags, dont_inherit=True)


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of all the functions and classes inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


def _meaning(code: CodeType) -> list[object]:
    """The names, constants and operators, which do not depend on the code around a function."""
    values = (i.argval for i in dis.get_instructions(code) if i.opcode in _WITH_MEANING)
    return [x.co_name if isinstance(x, CodeType) else _comparable(x) for x in values]


def _comparable(value: object) -> object:
    return value if isinstance(value, frozenset) else repr(value)


def _definitions(
    node: ast.AST, line: int, owner: str | None = None
) -> Iterator[tuple[Definition, str | None]]:
    """Those that may start at `line`."""
    if isinstance(node, (ast.FunctionDef, ast.Lambda)):
        yield node, owner
    owner = node.name if isinstance(node, ast.ClassDef) else owner
    for child in ast.iter_child_nodes(node):
        first = min(getattr(x, "lineno", 0) for x in (child, *getattr(child, "decorator_list", ())))
        if first <= line <= getattr(child, "end_lineno", line):
            yield from _definitions(child, line, owner)


def _made(node: Definition, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if (code.co_name, code.co_firstlineno) != ("<lambda>", node.lineno):
        return False
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [
        ((at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset))
        for instruction in dis.get_instructions(code)
        if instruction.opname != "RETURN_VALUE"
        and (at := instruction.positions)
        and at.end_col_offset
    ]
    return all(start <= first and last <= end for first, last in spans)
