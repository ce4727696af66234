"""Questions about a function's statements, and the rewriting of its jumps as flags.

`break`, `continue` and `return` cannot leave a traced body. Each sets flags instead, and what
follows it runs only if they are clear. That leaves nothing but `if`, `while` and `for`.
"""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

Node = TypeVar("Node", bound=ast.AST)

RESULT, RETURNED = "_ferrule_result", "_ferrule_returned"
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


def placed(new: Node, old: ast.AST) -> Node:
    """`new`, at the start of `old` unless it has a place in the source already."""
    if "lineno" in new._attributes and not hasattr(new, "lineno"):
        line, column = vars(old)["lineno"], vars(old)["col_offset"]
        vars(new).update(lineno=line, end_lineno=line, col_offset=column, end_col_offset=column)
    return new


def place_all(node: ast.AST, around: ast.AST) -> None:
    """Give each new part of `node` the place of the nearest one around it."""
    around = node if hasattr(placed(node, around), "lineno") else around
    for child in ast.iter_child_nodes(node):
        place_all(child, around)


def name(identifier: str) -> ast.Name:
    return ast.Name(identifier, ast.Load())


def assignment(names: Iterable[str], value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(each, ast.Store()) for each in names], value)


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """As `ast.walk`, without entering functions and classes, or the targets of comprehensions."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += node.iter, *node.ifs
        elif not isinstance(node, (ast.Name, ast.Constant, *SCOPES)):
            pending += ast.iter_child_nodes(node)


def assigned(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that these may bind or delete."""
    names = set()
    for node in walk_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif bound := getattr(node, "name", None) or getattr(node, "rest", None):
            names.add(bound)  # by a definition, a handler or a pattern
    return names


def _read(node: ast.AST) -> set[str]:
    names = set()
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Store):
            names.add(each.id)
        elif isinstance(each, ast.AugAssign) and isinstance(each.target, ast.Name):
            names.add(each.target.id)
        elif isinstance(each, ast.Nonlocal):
            names.update(each.names)
    return names


def _blocks(statement: ast.stmt) -> Iterator[tuple[ast.AST, str]]:
    """The lists of statements that one holds, each as its owner and the field's name."""
    parts = (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ()))
    for owner in () if isinstance(statement, SCOPES) else (statement, *parts):
        yield from ((owner, f) for f in ("body", "orelse", "finalbody") if getattr(owner, f, None))


def _jumps(statement: ast.stmt) -> set[type]:
    """The kinds of jump that may leave `statement`."""
    if isinstance(statement, (ast.Break, ast.Continue, ast.Return)):
        return {type(statement)}
    kinds: set[type] = set()
    for owner, field in _blocks(statement):
        inner = _jumps_in(getattr(owner, field))
        is_loop = isinstance(owner, (ast.For, ast.While)) and field == "body"
        kinds |= inner & {ast.Return} if is_loop else inner
    return kinds


def _jumps_in(statements: Sequence[ast.stmt]) -> set[type]:
    return set().union(*map(_jumps, statements))


def never_ends(statements: Sequence[ast.stmt]) -> bool:
    """Whether no way through these reaches their end."""
    return any(map(_never_ends, statements))


def _never_ends(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return never_ends(statement.body) and never_ends(statement.orelse)
    if isinstance(statement, ast.Try):
        blocks = [statement.body + statement.orelse, *(each.body for each in statement.handlers)]
        return all(map(never_ends, blocks))
    if isinstance(statement, ast.While) and isinstance(statement.test, ast.Constant):
        return bool(statement.test.value) and ast.Break not in _jumps_in(statement.body)
    return isinstance(statement, (ast.Break, ast.Continue, ast.Return, ast.Raise))


class _Flags(NamedTuple):
    """Those of a loop: whether to leave it, and whether to leave this step."""

    stop: str
    skip: str


class Jumps:
    """Rewrites jumps. `stops` then has the flag that ends each `for` loop that has one."""

    def __init__(self) -> None:
        self.stops: dict[ast.For, str] = {}
        self._numbers = itertools.count()

    def block(self, statements: Sequence[ast.stmt], loops: Sequence[_Flags] = ()) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for place, statement in enumerate(statements):
            rest, jumps = list(statements[place + 1 :]), _jumps(statement)
            if _never_ends(statement):
                rest = []
            elif jumps and isinstance(statement, ast.If):
                # After `if x: return`, the rest is the other branch, and needs no flag.
                if never_ends(statement.body):
                    statement.orelse, rest = statement.orelse + rest, []
                elif never_ends(statement.orelse):
                    statement.body, rest = statement.body + rest, []
            done += (placed(new, statement) for new in self._statement(statement, loops))
            if jumps or not rest:
                return done + self._guarded(_leaving(loops), rest, loops)
        return done

    def _guarded(
        self, flag: str, statements: Sequence[ast.stmt], loops: Sequence[_Flags]
    ) -> list[ast.stmt]:
        if not statements:
            return []
        guard = ast.If(ast.UnaryOp(ast.Not(), name(flag)), self.block(statements, loops), [])
        return [placed(guard, statements[0])]

    def _statement(self, node: ast.stmt, loops: Sequence[_Flags]) -> list[ast.stmt]:
        true = ast.Constant(True)
        if isinstance(node, ast.Break):
            return [assignment(loops[-1], true)]
        if isinstance(node, ast.Continue):
            return [assignment([loops[-1].skip], true)]
        if isinstance(node, ast.Return):
            result = [assignment([RESULT], node.value)] if node.value else []
            return [*result, assignment([RETURNED, *itertools.chain(*loops)], true)]
        if isinstance(node, (ast.For, ast.While)):
            return self._loop(node, loops)
        may_leave_try = isinstance(node, (ast.Try, ast.TryStar)) and _jumps_in(node.body)
        for owner, field in list(_blocks(node)):
            statements = getattr(owner, field)
            if field == "orelse" and may_leave_try:
                setattr(owner, field, self._guarded(_leaving(loops), statements, loops))
            elif field == "finalbody":
                setattr(owner, field, self._finally(statements, loops))
            else:
                setattr(owner, field, self.block(statements, loops))
        return [node]

    def _finally(self, statements: Sequence[ast.stmt], loops: Sequence[_Flags]) -> list[ast.stmt]:
        if _jumps_in(statements):  # which would cancel another jump, or an exception
            raise SyntaxError("leaves a `finally` block by a jump")
        return self.block(statements, loops)

    def _loop(self, node: ast.For | ast.While, loops: Sequence[_Flags]) -> list[ast.stmt]:
        number, jumps, otherwise = next(self._numbers), _jumps_in(node.body), node.orelse
        flags = _Flags(f"_ferrule_stop{number}", f"_ferrule_skip{number}")
        node.body, node.orelse = self.block(node.body, [*loops, flags]), []
        if jumps:
            # A step starts only if no flag is set. Saying so keeps them out of the carry.
            cleared = [RETURNED, *itertools.chain(*loops)] if ast.Return in jumps else []
            node.body.insert(0, placed(assignment([*flags, *cleared], ast.Constant(False)), node))
        if jumps <= {ast.Continue}:
            return [node, *self.block(otherwise, loops)]
        if isinstance(node, ast.For):
            self.stops[node] = flags.stop
        else:
            goes_on = ast.UnaryOp(ast.Not(), name(flags.stop))
            node.test = placed(ast.BoolOp(ast.And(), [goes_on, node.test]), node)
        start = assignment([flags.stop], ast.Constant(False))
        return [start, node, *self._guarded(flags.stop, otherwise, loops)]


def _leaving(loops: Sequence[_Flags]) -> str:
    return loops[-1].skip if loops else RETURNED


class Liveness:
    """`live` has the names that may yet be read: after each `if`, and at the top of each loop."""

    def __init__(self, body: Sequence[ast.stmt], stops: dict[ast.For, str], outer: set[str]):
        self.live: dict[ast.stmt, set[str]] = {}
        self._stops, self._read = stops, functools.cache(_read)
        later = (n for n in walk_scope(body) if isinstance(n, (*SCOPES, ast.GeneratorExp)))
        self._record(body, {RESULT}, outer.union(*map(_read, later)))

    def _record(self, statements: Sequence[ast.stmt], after: set[str], always: set[str]) -> None:
        for node in reversed(statements):
            before = self._before([node], after)
            inside = after if isinstance(node, ast.If) else before
            self.live[node] = inside | always
            # An exception may leave a `try` anywhere.
            kept = always if isinstance(node, (ast.If, ast.For, ast.While)) else always | before
            for owner, field in _blocks(node):
                self._record(getattr(owner, field), inside, kept)
            after = before

    def _before(self, statements: Sequence[ast.stmt], live: set[str]) -> set[str]:
        for node in reversed(statements):
            if isinstance(node, ast.If):
                sides = self._before(node.body, live) | self._before(node.orelse, live)
                live = self._read(node.test) | sides
            elif isinstance(node, ast.While):
                live = live | self._read(node.test) | self._before(node.body, set())
            elif isinstance(node, ast.For):
                body = self._before(node.body, set()) - assigned([node.target])
                live = live | body | self._read(node.iter) | self._read(node.target)
                live |= {self._stops[node]} if node in self._stops else set()
            elif isinstance(node, (ast.Assign, ast.FunctionDef)):
                live = live - assigned(getattr(node, "targets", [node])) | self._read(node)
            else:
                live = live | self._read(node)
        return live
