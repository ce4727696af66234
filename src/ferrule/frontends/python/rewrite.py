"""Rewriting a function so that its statements and operators call those of `runtime`.

    if x > 0:           def then():
        y = a[i]            nonlocal y
                            y = runtime.item(a, i)
                        runtime.branch(runtime.compare(("gt",), x, 0), then, ..., lambda: (y,))

Variables stay Python's own, as closure cells. The code keeps the user's file and lines. Functions
that are defined inside are left alone, and are rewritten in their turn when they are called.
"""

from __future__ import annotations
import __future__

import ast
import copy
import inspect
import itertools
import weakref
from collections.abc import Iterable, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

from ferrule.frontends.python.source import definition_of, nested_codes
from ferrule.frontends.python.state import refusal
from ferrule.frontends.python.syntax import (
    RESULT,
    RETURNED,
    SCOPES,
    Jumps,
    Liveness,
    assigned,
    assignment,
    name,
    never_ends,
    place_all,
    placed,
    walk_scope,
)

_RUNTIME, _CONVERTED = "_ferrule", "_ferrule_converted"
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitXor: "xor"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.LShift: "lshift", ast.RShift: "rshift"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
    **{ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"},
}
# These take all of a generator at once, so it may as well be a list, which is one compiled loop.
_EXHAUSTING = {"sum", "min", "max", "list", "tuple", "fsum", "prod", "fromiter"}

# Equal code objects may come from different files.
_codes: weakref.WeakKeyDictionary[CodeType, dict[str, CodeType]] = weakref.WeakKeyDictionary()


def converted(function: FunctionType, runtime: object) -> FunctionType:
    """`function` rewritten, with the same globals, closure and defaults."""
    old = function.__code__
    by_file = _codes.setdefault(old, {})
    if old.co_filename not in by_file:
        by_file[old.co_filename] = _compiled(function)
    code = by_file[old.co_filename]
    cells = dict(zip(old.co_freevars, function.__closure__ or (), strict=True))
    cells[_RUNTIME] = CellType(runtime)
    closure = tuple(cells[each] for each in code.co_freevars)
    new = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def _compiled(function: FunctionType) -> CodeType:
    old = function.__code__
    node, owner = definition_of(function)
    body = node.body if isinstance(node, ast.FunctionDef) else [ast.Return(node.body)]
    arguments = node.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    parameters = [each for each in ast.walk(arguments) if isinstance(each, ast.arg)]
    for parameter in parameters:
        parameter.annotation = None
    try:
        body = _Rewriter(old, owner).function([placed(s, node) for s in body], parameters)
    except SyntaxError as error:
        raise refusal(f"{old.co_qualname}() {error.msg}. Move that out of the block.") from None
    scope: list[ast.stmt] = [placed(_definition(_CONVERTED, arguments, body), node)]
    if owner:  # for private names, and for super()
        holder: Any = ast.parse(f"class {owner}: pass").body[0]
        holder.body = scope
        scope = [holder] if owner in old.co_freevars else [ast.Global([owner]), holder]
    outer = _definition("_ferrule_outer", _parameters([_RUNTIME, *old.co_freevars]), scope)
    place_all(module := ast.Module([outer], []), node)
    flags = old.co_flags & __future__.annotations.compiler_flag
    codes = nested_codes(compile(module, old.co_filename, "exec", flags, dont_inherit=True))
    code = next(each for each in codes if each.co_name == _CONVERTED)
    return code.replace(co_name=old.co_name, co_qualname=old.co_qualname)


def _parameters(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(each) for each in names], None, [], [], None, [])


def _definition(title: str, arguments: ast.arguments, body: Sequence[ast.stmt]) -> ast.FunctionDef:
    fields: dict[str, Any] = {"name": title, "args": arguments, "decorator_list": []}
    fields |= {"type_params": []} if "type_params" in ast.FunctionDef._fields else {}
    return ast.FunctionDef(body=list(body), **fields)


def _hook(function: str, *arguments: ast.expr | str | int | None) -> ast.Call:
    values = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in arguments]
    return ast.Call(ast.Attribute(name(_RUNTIME), function, ast.Load()), values, [])


def _lambda(body: ast.expr, *parameters: str) -> ast.expr:
    return ast.Lambda(_parameters(parameters), body)


def _variables(names: Iterable[str]) -> ast.expr:
    """A function whose closure has the cells of these variables."""
    return _lambda(ast.Tuple([name(each) for each in sorted(names)], ast.Load()))


def _with(manager: ast.expr, body: list[ast.stmt], place: ast.AST) -> ast.stmt:
    return placed(ast.With([ast.withitem(manager)], body), place)


def _contains(node: ast.AST, *kinds: type) -> bool:
    return any(isinstance(each, kinds) for each in ast.walk(node))


_BOUND_TO_SCOPE = ast.NamedExpr, ast.Yield, ast.YieldFrom


class _Rewriter(ast.NodeTransformer):
    def __init__(self, code: CodeType, owner: str | None) -> None:
        self._code, self._owner = code, owner
        # A generator's statements cannot move into functions, so Python runs them as they are.
        self._is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        self._numbers, self._jumps = itertools.count(), Jumps()

    def function(self, body: list[ast.stmt], parameters: Sequence[ast.arg]) -> list[ast.stmt]:
        nodes, first = list(walk_scope(body)), body[0]
        self._globals = {x for n in nodes if isinstance(n, ast.Global) for x in n.names}
        self._is_plain = not any(isinstance(node, _BOUND_TO_SCOPE) for node in nodes)
        outer = {x for n in nodes if isinstance(n, ast.Nonlocal) for x in n.names}
        returns_none = not never_ends(body) or any(
            isinstance(node, ast.Return) and not node.value for node in nodes
        )
        end = []
        if not self._is_generator:
            start = placed(assignment([RETURNED], ast.Constant(False)), first)
            body = [start, *self._jumps.block(body)]
            end = [ast.Return(_hook("returned", _variables([RESULT]), returns_none))]
        names = assigned(body)
        own = (names | {RESULT} | {each.arg for each in parameters}) - self._globals - outer
        self._locals = own | set(self._code.co_freevars)
        self._live = Liveness(body, self._jumps.stops, outer).live
        return [
            *self._declarations(outer | self._globals),
            # This makes them local, though only inner functions assign some.
            ast.If(ast.Constant(False), [assignment(sorted(own), ast.Constant(None))], []),
            ast.Expr(_hook("enter", _variables(own), _variables(outer & names))),
            *self._block(body),
            *end,
        ]

    def _can_be_delayed(self, node: ast.AST) -> bool:
        """Whether it means the same inside a lambda."""
        return self._is_plain or not _contains(node, *_BOUND_TO_SCOPE)

    def _declarations(self, names: set[str]) -> list[ast.stmt]:
        groups = {ast.Global: names & self._globals, ast.Nonlocal: names - self._globals}
        return [kind(sorted(group)) for kind, group in groups.items() if group]

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.pattern):
            return node
        may_write = self._globals and isinstance(node, ast.stmt)
        written = self._globals & assigned([node]) if may_write else None
        if written and not isinstance(node, (ast.If, ast.While, ast.Try, ast.With)):
            return placed(ast.Expr(_hook("assign_global", min(written))), node)
        new = node if isinstance(node, SCOPES) else super().visit(node)
        if not hasattr(node, "lineno"):
            return new
        if isinstance(new, ast.expr):
            return ast.copy_location(new, node)
        return [placed(each, node) for each in new] if isinstance(new, list) else placed(new, node)

    def _block(self, statements: Sequence[ast.stmt]) -> list[ast.stmt]:
        rewritten = map(self.visit, statements)
        return [s for each in rewritten for s in (each if isinstance(each, list) else [each])]

    # --- Control flow

    def _body(
        self, title: str, names: set[str], statements: Sequence[ast.stmt], *parameters: str
    ) -> ast.FunctionDef:
        body = [*self._declarations(names | self._globals), *statements, ast.Pass()]
        return _definition(f"_{title}_{next(self._numbers)}", _parameters(parameters), body)

    def _changes(self, node: ast.stmt, names: set[str]) -> list[ast.expr]:
        """Of the variables that `node` assigns, those that are read later, and the others."""
        names = names - self._globals
        return [_variables(names & self._live[node]), _variables(names - self._live[node])]

    def visit_If(self, node: ast.If) -> object:
        if self._is_generator:
            return self._in_python(node)
        names = assigned([*node.body, *node.orelse])
        then = self._body("if", names, self._block(node.body))
        otherwise = self._body("else", names, self._block(node.orelse))
        sides = name(then.name), name(otherwise.name)
        call = _hook("branch", self._test(node.test), *sides, *self._changes(node, names))
        return [then, otherwise, ast.Expr(call)]

    def visit_While(self, node: ast.While) -> object:
        if self._is_generator:
            return self._in_python(node)
        names = assigned([node])
        test = self._body("test", names, [ast.Return(self._test(node.test))])
        body = self._body("while", names, self._block(node.body))
        call = _hook("while_loop", name(test.name), name(body.name), *self._changes(node, names))
        return [test, body, ast.Expr(call)]

    def visit_For(self, node: ast.For) -> object:
        if self._is_generator:
            node = self._in_python(node)
            node.iter = _hook("unpacked", node.iter)
            return node
        names, stop = assigned([node.target, *node.body]), self._jumps.stops.get(node)
        is_innermost = not any(_contains(each, ast.For, ast.While) for each in node.body)
        first = placed(ast.Assign([node.target], name("_ferrule_item")), node)
        body = self._body("for", names, self._block([first, *node.body]), "_ferrule_item")
        until = _lambda(name(stop)) if stop else None
        arguments = self._iterable(node.iter), name(body.name), until, *self._changes(node, names)
        return [body, ast.Expr(_hook("for_loop", *arguments, is_innermost))]

    def _in_python(self, node: Any) -> Any:
        node = self.generic_visit(node)
        if hasattr(node, "test"):
            node.test = _hook("truth", node.test)
        return node

    def _iterable(self, node: ast.expr) -> ast.expr:
        """In a loop's header, `zip` and its kin give what a compiled loop can index."""
        if not isinstance(node, ast.Call):
            return self.visit(node)
        arguments = [self.visit(node.func), *map(self._iterable, node.args)]
        return ast.Call(_hook("iterable").func, arguments, list(map(self.visit, node.keywords)))

    def _test(self, node: ast.expr) -> ast.expr:
        """The truth of `node`, for which `a and b` need not choose between values of two types."""
        if isinstance(node, ast.BoolOp) and self._can_be_delayed(node):
            return self._short_circuit(node, map(self._test, node.values))
        if isinstance(node, ast.BoolOp):  # as in `while not stopped and (x := f()) > 0`
            return ast.BoolOp(node.op, list(map(self._test, node.values)))
        return _hook("truth", self._optional(node))

    def _optional(self, node: ast.expr) -> ast.expr:
        """`node` rewritten, for a use that can take what is None on some paths."""
        if isinstance(node, ast.Tuple):
            node.elts = list(map(self._optional, node.elts))
            return node
        new = self.visit(node)
        if isinstance(new, ast.Call) and getattr(new.func, "attr", "") in ("load", "attribute"):
            new.args.append(ast.Constant(True))
        return new

    def _short_circuit(self, node: ast.BoolOp, operands: Iterable[ast.expr]) -> ast.expr:
        return _hook("short_circuit", isinstance(node.op, ast.Or), *map(_lambda, operands))

    def visit_BoolOp(self, node: ast.BoolOp) -> object:
        if not self._can_be_delayed(node):
            return self.generic_visit(node)
        return _hook("load", self._short_circuit(node, map(self._optional, node.values)))

    def visit_IfExp(self, node: ast.IfExp) -> object:
        if not self._can_be_delayed(node.body) or not self._can_be_delayed(node.orelse):
            return self._in_python(node)
        sides = [_lambda(self._optional(side)) for side in (node.body, node.orelse)]
        return _hook("load", _hook("choose", self._test(node.test), *sides))

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> object:
        if not self._can_be_delayed(node) or _contains(node.elt, ast.Lambda, ast.GeneratorExp):
            return self._made(node)  # a closure would see each item in a variable of its own
        out, item = (f"_ferrule_{each}{next(self._numbers)}" for each in ("list", "item"))
        inner = _hook("call", ast.Attribute(name(out), "append", ast.Load()), self.visit(node.elt))
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                inner = _hook("branch", self._test(test), _lambda(inner))
            once = ast.comprehension(clause.target, ast.Tuple([name(item)], ast.Load()), [], 0)
            step = _lambda(ast.ListComp(inner, [once]), item)
            inner = _hook("for_each", self._iterable(clause.iter), step)
        return _hook("collected", _lambda(inner, out))

    def visit_comprehension(self, node: ast.comprehension) -> object:
        node.iter = _hook("unpacked", self.visit(node.iter))
        node.ifs = list(map(self._test, node.ifs))
        return node

    def visit_Assert(self, node: ast.Assert) -> object:
        message = [self.visit(node.msg)] if node.msg else []
        fail = _lambda(_hook("throw", _hook("assertion_error", *message)))
        check = _hook("branch", _hook("negated", self._test(node.test)), fail)
        return ast.If(name("__debug__"), [ast.Expr(check)], [])

    def visit_Raise(self, node: ast.Raise) -> object:
        node = self._in_python(node)
        node.exc = node.exc and _hook("thrown", node.exc)
        return node

    def visit_Try(self, node: ast.Try | ast.TryStar) -> object:
        names = assigned([node])
        types = [copy.deepcopy(each.type) or name("BaseException") for each in node.handlers]
        clauses = _lambda(ast.Tuple(list(map(self.visit, types)), ast.Load()))
        node = self._in_python(node)
        for handler in node.handlers:
            handler.body.insert(0, placed(ast.Expr(_hook("screen_exception")), handler))
        if self._is_generator or isinstance(node, ast.TryStar):
            node.body = [_with(_hook("handling", _hook("classes_of", clauses)), node.body, node)]
            return node
        statements, last = node.body, node.finalbody
        if node.handlers:
            again = ast.Try([ast.Raise(name("_ferrule_error"))], node.handlers, [], [])
            body = self._body("try", names, node.body)
            handle = self._body("except", names, [placed(again, node)], "_ferrule_error")
            rest = self._body("else", names, node.orelse)
            call = _hook("attempt", name(body.name), clauses, name(handle.name), name(rest.name))
            statements = [body, handle, rest, ast.Expr(call)]
        if not last:
            return statements
        return ast.Try(
            [_with(_hook("handling", ast.Tuple([], ast.Load())), statements, node)], [], [], last
        )

    visit_TryStar = visit_Try

    def visit_withitem(self, node: ast.withitem) -> object:
        node = self._in_python(node)
        node.context_expr = placed(_hook("Managed", node.context_expr), node.context_expr)
        return node

    def visit_Match(self, node: ast.Match) -> object:
        node = self._in_python(node)
        node.subject = _hook("matched", node.subject)
        return node

    # --- Assignment

    def visit_Global(self, node: ast.stmt) -> object:
        return ast.Pass()

    visit_Nonlocal = visit_Global

    def visit_Assign(self, node: ast.Assign) -> object:
        is_named = not any(_contains(target, ast.Subscript) for target in node.targets)
        node.value = self._optional(node.value) if is_named else self.visit(node.value)
        node.targets = list(map(self.visit, node.targets))
        if any(isinstance(target, (ast.Tuple, ast.List)) for target in node.targets):
            node.value = _hook("unpacked", node.value)
        return node

    def visit_Expr(self, node: ast.Expr) -> object:
        node.value = self._optional(node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> object:
        return (
            self.visit_Assign(ast.Assign([node.target], node.value)) if node.value else ast.Pass()
        )

    def visit_AugAssign(self, node: ast.AugAssign) -> object:
        operator, target, value = _OPERATORS[type(node.op)], node.target, self.visit(node.value)
        if isinstance(target, ast.Name):
            old = _hook("load", name(target.id))
            return ast.Assign([target], _hook("in_place", operator, old, value))
        update = _hook("updater", *self._place(target))
        return ast.Expr(ast.Call(update, [ast.Constant(operator), value], []))

    def _place(self, node: ast.Attribute | ast.Subscript) -> tuple[ast.expr, ast.expr]:
        """What is written to, and the key of the part."""
        if isinstance(node, ast.Subscript):
            return _hook("Items", self.visit(node.value)), self.visit(node.slice)
        return _hook("Attributes", self.visit(node.value)), ast.Constant(self._private(node.attr))

    def _private(self, attribute: str) -> str:
        is_private = attribute.startswith("__") and not attribute.endswith("__")
        return f"_{self._owner.lstrip('_')}{attribute}" if is_private and self._owner else attribute

    # --- Expressions

    def visit_Name(self, node: ast.Name) -> object:
        is_variable = isinstance(node.ctx, ast.Load) and node.id in self._locals
        return _hook("load", node) if is_variable else node

    def visit_Attribute(self, node: ast.Attribute) -> object:
        if isinstance(node.ctx, ast.Load):
            return _hook("attribute", self.visit(node.value), self._private(node.attr))
        return ast.Subscript(*self._place(node), node.ctx)

    def visit_Subscript(self, node: ast.Subscript) -> object:
        if isinstance(node.ctx, ast.Load):
            return _hook("item", self.visit(node.value), self.visit(node.slice))
        return ast.Subscript(*self._place(node), node.ctx)

    def visit_Slice(self, node: ast.Slice) -> object:
        parts = (node.lower, node.upper, node.step)
        return _hook("slice", *(part and self.visit(part) for part in parts))

    def visit_Call(self, node: ast.Call) -> object:
        title = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        if title == "super" and not node.args and "__class__" in self._code.co_freevars:
            node.args = [placed(name(x), node) for x in ("__class__", self._code.co_varnames[0])]
        if title in _EXHAUSTING and node.args and isinstance(node.args[0], ast.GeneratorExp):
            listed = ast.ListComp(node.args[0].elt, node.args[0].generators)
            node.args[0] = ast.copy_location(listed, node.args[0])
        node = self._in_python(node)
        call = ast.Call(_hook("call").func, [node.func, *node.args], node.keywords)
        return _hook("load", call)

    def visit_Starred(self, node: ast.Starred) -> object:
        node = self._in_python(node)
        if isinstance(node.ctx, ast.Load):
            node.value = _hook("unpacked", node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> object:
        operands = self.visit(node.left), self.visit(node.right)
        return _hook("binary", _OPERATORS[type(node.op)], *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> object:
        if isinstance(node.op, ast.Not):
            return _hook("negated", self._test(node.operand))
        return _hook("unary", _OPERATORS[type(node.op)], self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> object:
        if len(node.ops) > 1 and not self._can_be_delayed(node):
            return self.generic_visit(node)
        is_identity = isinstance(node.ops[0], (ast.Is, ast.IsNot))
        left = self._optional(node.left) if is_identity else self.visit(node.left)
        right, *others = map(self.visit, node.comparators)
        names = ast.Constant(tuple(_OPERATORS[type(each)] for each in node.ops))  # type: ignore[arg-type]
        return _hook("compare", names, left, right, *map(_lambda, others))

    def _made(self, node: ast.expr) -> object:
        """A new container, which the function may write to."""
        is_target = not isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        return self.generic_visit(node) if is_target else _hook("made", self._in_python(node))

    visit_List = visit_Dict = visit_Set = visit_DictComp = visit_SetComp = _made
    visit_GeneratorExp = _made

    def visit_JoinedStr(self, node: ast.JoinedStr) -> object:
        return _hook("joined", *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> object:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return _hook("formatted", self.visit(node.value), node.conversion, spec)
