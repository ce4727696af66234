"""All that a function may read from outside itself, found without running it.

The survey follows each variable of the function's code through the attributes and constant
subscripts after it, and so into the functions that it calls. Where it loses track of a value, that
value *escapes*: any item of it may be read, and any attribute that surveyed code names on an
unknown object. So it may find more than a trace reads, which costs at most a needless trace.
"""

from __future__ import annotations

import collections
import functools
import gc
import importlib.util
import inspect
import operator
import os
import sys
import sysconfig
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sized
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from ferrule.core.array import Array
from ferrule.core.primitive import Builtin, Primitive
from ferrule.core.program import Program, inner_programs
from ferrule.core.source import PACKAGE_FOLDER
from ferrule.jitting.bytecode import Read, Step, summary_of
from ferrule.jitting.keys import attributes
from ferrule.tree_util import is_container

Reader = Callable[[], object]

MISSING = object()
_CONTAINERS = (dict, MappingProxyType, list, tuple, set, frozenset, collections.deque, bytearray)
_SIZED = (*_CONTAINERS, np.ndarray)
_ATOMS = (int, float, complex, str, bytes, type(None), np.generic, Array, Builtin, Program)
_FIXED_PACKAGES = {"ferrule", "numpy", "scipy", *sys.stdlib_module_names}
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
# Code that uses one of these may read any attribute.
_REFLECTION = {
    *("getattr", "hasattr", "vars", "attrgetter", "methodcaller"),
    *("asdict", "astuple", "replace", "copy", "deepcopy"),
}
_ONLY_WRITING = {"append", "appendleft", "extend", "add", "insert", "clear"}
_ONLY_CONSTRUCTING = {"__init__", "__new__", "__post_init__", "__setattr__", "__repr__", "__del__"}
_ARRAY_LAYOUT = {"shape", "ndim", "size", "dtype", "itemsize", "nbytes"}
_MOST_LEVELS = 6  # from a data frame to its columns
_BINDING = (FunctionType, staticmethod, classmethod, MemberDescriptorType)


class Hints(NamedTuple):
    """What a traced program shows of the code that made it."""

    # Installed packages that made operations, and so count as the user's code.
    packages: Collection[str] = ()
    # By id, what a callback is given to use when the program runs, and the lines that give it.
    run_time: Mapping[int, Collection[int]] = MappingProxyType({})

    @classmethod
    def of(cls, program: Program) -> Hints:
        files, run_time = set(), collections.defaultdict(set)
        pending, seen = [program], {program}
        while pending:
            for equation in pending.pop().equations:
                files.add(equation.source.file)
                if not isinstance(equation.primitive, Builtin):
                    for value in equation.params.values():
                        for part in _held_for_later(value, bool(equation.primitive.effect)):
                            run_time[id(part)].add(equation.source.line)
                elif equation.params:
                    pending += (inner := set(inner_programs(equation.params)) - seen)
                    seen |= inner
        return cls({package for file in files if (package := _installed_package(file))}, run_time)


def _held_for_later(value: object, later: bool) -> Iterator[object]:
    """The parts of a parameter that only running the program uses; `later` if all of it is."""
    parts: Iterable[object] = ()
    if _is_ours(type(value)) and not isinstance(value, _ATOMS):
        parts, later = attributes(value).values(), True
    elif isinstance(value, functools.partial):
        parts = (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, (list, tuple)):
        parts = value
    elif isinstance(value, MethodType):
        parts = [value.__func__]
    if later:
        yield value.__code__ if isinstance(value, FunctionType) else value
        for part in parts:
            yield from _held_for_later(part, True)


def _installed_package(file: str) -> str | None:
    _, found, rest = file.rpartition(f"-packages{os.sep}")
    return rest.split(os.sep)[0].removesuffix(".py") if found else None


def _is_ours(cls: type) -> bool:
    return str(cls.__module__).startswith("ferrule.")


def reader_of(owner: object, step: Step) -> Reader | None:
    """What takes `step` from `owner`; None if that would run code, or cannot be told."""
    kind: Any = type(owner)
    if step.kind == "length":
        return owner.__len__ if isinstance(owner, Sized) and kind in _SIZED else None
    if step.kind == "item":
        if isinstance(owner, dict) and kind.__getitem__ is dict.__getitem__:
            return functools.partial(owner.get, step.key, MISSING) if step.key in owner else None
        if isinstance(owner, (list, tuple)) and kind in (list, tuple) and type(step.key) is int:
            fits = -len(owner) <= step.key < len(owner)
            return functools.partial(operator.getitem, owner, step.key) if fits else None
        return None
    name = str(step.key)
    found = inspect.getattr_static(owner, name, MISSING)
    is_held = kind.__dictoffset__ and not isinstance(owner, type) and name in vars(owner)
    is_plain = found is not MISSING and (is_held or not hasattr(type(found), "__get__"))
    is_field = isinstance(owner, tuple) and name in getattr(kind, "_fields", ())
    is_layout = isinstance(owner, np.ndarray) and name in _ARRAY_LAYOUT
    if is_plain or is_field or is_layout or isinstance(found, _BINDING):
        return functools.partial(getattr, owner, name, MISSING)
    return None


class Survey:
    """`references` has a reader and its value for each name, attribute and item that may be read.

    `contents` has the containers and arrays of which any part may be, and `holders` says, by id,
    which objects lead to each.
    """

    def __init__(
        self,
        function: Callable[..., object],
        static: Mapping[int | str, object],
        others: Iterable[object],
        hints: Hints,
    ) -> None:
        """`static` holds the arguments that are known, and `others` what else it is given."""
        self.references: dict[Hashable, tuple[Reader, object]] = {}
        self.contents: dict[int, Collection[object]] = {}
        self.holders: dict[int, set[int]] = collections.defaultdict(set)
        self.hints = hints
        self._pending: list[Callable[[], None]] = []
        self._visited: dict[Hashable, object] = {}  # the values keep the ids in the keys unique
        self._open: list[tuple[object, set[str]]] = []  # escaped, with attributes not yet followed
        self._names: set[str] = set()  # attributes that are read from unknown objects
        self._reflective = False
        if isinstance(function, FunctionType) and self.is_users(function.__code__.co_filename):
            self._enter(function, static)
        else:
            others = (*others, function, *static.values())
        for value in others:
            self._escape(value)
        while self._pending:
            while self._pending:
                self._pending.pop()()
            reflective = self._reflective or "__dict__" in self._names
            for owner, names in self._open:
                for name in set(names) if reflective else names & self._names:
                    names.remove(name)
                    self._later(self._follow_attribute, owner, name)

    def is_users(self, file: str) -> bool:
        if file.startswith(PACKAGE_FOLDER):
            return False
        if package := _installed_package(file):
            return package in self.hints.packages
        return not file.startswith(_STANDARD_LIBRARY)

    def _later(self, action: Callable[..., None], *arguments: object) -> None:
        self._pending.append(functools.partial(action, *arguments))

    def _is_new(self, key: Hashable, value: object) -> bool:
        new = key not in self._visited
        self._visited[key] = value
        return new

    def _watch(self, owner: object, key: Hashable, reader: Reader) -> object:
        value = reader()
        self.references[id(owner), key] = reader, value
        return value

    # --- Code

    def _enter(self, function: FunctionType, known: Mapping[int | str, object]) -> None:
        """Survey a call of the user's `function`, some of whose arguments are `known`."""
        if not self._is_new((function, *((key, id(x)) for key, x in known.items())), known):
            return
        code = function.__code__
        self._watch(function, "code", functools.partial(getattr, function, "__code__"))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._escape(
                    self._watch(function, name, functools.partial(getattr, function, name))
                )
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        scope: dict[str, object] = dict(
            zip(code.co_freevars, function.__closure__ or (), strict=True)
        )
        for key, value in known.items():
            name = parameters[key] if isinstance(key, int) and key < code.co_argcount else str(key)
            if name in parameters:
                scope[name] = value
            if name not in parameters or "__class__" in code.co_freevars:  # super() takes `self`
                self._escape(value)
        self._later(self._run, code, function.__globals__, scope)

    def _run(self, code: CodeType, namespace: dict[str, object], scope: dict[str, object]) -> None:
        """`scope` has the cell or the value of each local or free variable that is known."""
        summary = summary_of(code)
        self._names |= summary.attributes
        local = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        for read in summary.reads:
            value = scope.get(read.name, MISSING)
            if read.name not in local:
                reader = functools.partial(namespace.get, read.name, MISSING)
                value = self._watch(namespace, read.name, reader)
            elif isinstance(value, CellType):
                reader = functools.partial(getattr, value, "cell_contents")
                value = MISSING if value == CellType() else self._watch(value, None, reader)
            names = {str(step.key) for step in read.steps if step.kind == "attribute"}
            if read.name in summary.assigned:  # it may come to hold anything else
                self._names |= names
            self._reflective |= bool(_REFLECTION & (names if _is_fixed(value) else {read.name}))
            self._follow(value, read.steps, read)
        for name in summary.imports:
            absolute = importlib.util.resolve_name(name, str(namespace.get("__package__")))
            self._escape(sys.modules.get(absolute))
            self._escape(sys.modules.get(absolute.partition(".")[0]))
        called = {read.name for read in summary.reads if read.use == "called"}
        for inner in summary.nested:
            if id(inner) not in self.hints.run_time or inner.co_name in called:
                shared = {name: scope[name] for name in inner.co_freevars if name in scope}
                self._later(self._run, inner, namespace, shared)

    # --- Values

    def _follow(self, value: object, steps: Iterable[Step], read: Read | None = None) -> None:
        steps = list(steps)
        while steps and value is not MISSING and not isinstance(value, _ATOMS):
            step = steps[0]
            if _is_fixed(value) or (type(value) in _CONTAINERS and step.key in _ONLY_WRITING):
                return
            if _is_ours(type(value)):
                break
            if (reader := reader_of(value, step)) is None:
                if step.kind == "attribute" and self._is_property(value, str(step.key)):
                    value = MISSING
                break
            owner, value = value, self._watch(value, steps.pop(0), reader)
            self.holders[id(value)].add(id(owner))
        self._names.update(str(step.key) for step in steps if step.kind == "attribute")
        if read is None or steps or not self._is_for_later(value, read):
            self._escape(value)

    def _follow_attribute(self, owner: object, name: str) -> None:
        self._follow(owner, [Step("attribute", name)])
        members = [vars(cls)[name] for cls in self._users_classes(owner) if name in vars(cls)]
        if (
            members
            and isinstance(members[0], (FunctionType, property))
            and not isinstance(owner, type)
        ):
            del members[0]  # it has been entered with its `self`; super() reaches the others
        for member in members:
            self._escape(member)

    def _is_property(self, owner: object, name: str) -> bool:
        """Whether this attribute is computed by the user's code, which is then surveyed."""
        found = inspect.getattr_static(type(owner), name, None)
        getter = found.fget if isinstance(found, property) else None
        if isinstance(found, functools.cached_property):
            getter = found.func
        if not isinstance(getter, FunctionType) or not self.is_users(getter.__code__.co_filename):
            return False
        self._watch(type(owner), name, functools.partial(getattr, type(owner), name, MISSING))
        self._enter(getter, {0: owner})
        return True

    def _is_for_later(self, value: object, read: Read) -> bool:
        """Whether `read` only hands `value` to a callback, which sees it afresh at every call."""
        value = value.__func__ if isinstance(value, MethodType) else value
        lines = self.hints.run_time.get(id(getattr(value, "__code__", value)), ())
        if callable(value):
            return bool(lines) and read.use != "called"
        return read.consumer is not None and read.consumer.lineno in lines

    def _escape(self, value: object, holder: object = None) -> None:
        if value is MISSING or isinstance(value, _ATOMS) or _is_fixed(value):
            return
        if holder is not None:
            self.holders[id(value)].add(id(holder))
        if self._is_new(id(value), value):
            self._later(self._open_up, value)

    def _open_up(self, value: object) -> None:
        parts: Iterable[object] = ()
        if isinstance(value, FunctionType):
            if self.is_users(value.__code__.co_filename):
                return self._enter(value, {})
            cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
            parts = _callables([*cells, *vars(value).values()])
        elif isinstance(value, MethodType):
            method = value.__func__
            if isinstance(method, FunctionType) and self.is_users(method.__code__.co_filename):
                return self._enter(method, {0: value.__self__})
            parts = (method, value.__self__)
        elif isinstance(value, BuiltinMethodType):
            parts = () if value.__name__ in _ONLY_WRITING else [value.__self__]
        elif isinstance(value, functools.partial):
            parts = (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, (property, staticmethod, classmethod)):
            parts = [value.fget if isinstance(value, property) else value.__func__]
        elif isinstance(value, Primitive):
            self.contents |= {id(table): table for table in (value.rules, value.lowerings)}
            rules = [rule for kind, rule in value.rules.items() if kind != "impl"]
            parts = (*rules, *value.lowerings.values())
        elif isinstance(value, np.ndarray):
            self.contents[id(value)] = value
            parts = value.flat if value.dtype == object else ()
        else:
            if isinstance(value, _CONTAINERS):
                self.contents[id(value)] = value
                parts = (*value, *value.values()) if isinstance(value, Mapping) else value
            if type(value) not in _CONTAINERS:
                self._open_object(value)
        for part in parts:
            self._escape(part, value)

    def _open_object(self, value: object) -> None:
        """An instance, a class or a module."""
        is_class, classes = isinstance(value, type), self._users_classes(value)
        held = {} if is_class else attributes(value)
        names = set() if _is_ours(type(value)) else set(held)
        certain = set(held) if is_container(value) else set()
        if not classes and not isinstance(value, ModuleType):
            # A library's own code is not surveyed, but may call these, and read these arrays.
            for name, part in held.items():
                if isinstance(part, np.ndarray) or (callable(part) and not isinstance(part, type)):
                    self._watch(value, name, functools.partial(getattr, value, name, MISSING))
                    self._escape(part, value)
            for part in _callables(held.values()):
                self._escape(part, value)
            if hasattr(type(value), "__array__") and not is_class:
                self._escape(self._watch(value, "state", functools.partial(_state_of, value)))
        for name, member in (item for cls in classes for item in vars(cls).items()):
            if not name.startswith("__"):
                names.add(name)
            elif callable(member) and (is_class or name not in _ONLY_CONSTRUCTING):
                certain.add(name)  # Python calls these without their being named
        for name in certain:
            self._later(self._follow_attribute, value, name)
        self._open.append((value, {name for name in names - certain if not name.startswith("__")}))

    def _users_classes(self, value: object) -> list[type]:
        """The user's among the bases of a class, or of an instance's class."""
        classes = []
        for cls in (value if isinstance(value, type) else type(value)).__mro__:
            module = sys.modules.get(cls.__module__)
            file = getattr(module, "__file__", None)
            if self.is_users(file) if file else not _is_fixed(module):
                classes.append(cls)
        return classes


def _state_of(array_like: object) -> tuple[object, ...]:
    """What holds the values of a library's array, such as a data frame or a tensor."""
    level = [array_like]
    found: list[object] = [getattr(array_like, "_version", None)]  # PyTorch's count of changes
    for _ in range(_MOST_LEVELS):
        level = [x for x in gc.get_referents(*level) if not callable(x) and not inspect.ismodule(x)]
        found += [x for x in level if isinstance(x, np.ndarray) and x.flags.writeable]
    return tuple(found)


def _is_fixed(value: object) -> bool:
    """Whether it is a module whose attributes nobody rebinds."""
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _FIXED_PACKAGES


def _callables(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield from filter(callable, value if isinstance(value, (list, tuple)) else [value])
