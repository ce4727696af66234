"""A static analysis of what a function may read from outside itself, so that `jit` can guard it.

The survey follows each variable of the function's code through the attributes and constant
subscripts after it, and so into the functions that it calls. Where it loses track of a value, that
value *escapes*: any item of it may be read, and any attribute that surveyed code names on an
unknown object. So it may find more than a trace reads, which costs a needless trace.

An `Observer` of the trace narrows it, to the reads that ran and the objects that they met. Code
that did not run, such as a rule that a later transformation will use, is still surveyed in full.
"""

from __future__ import annotations

import collections
import functools
import importlib.util
import inspect
import operator
import os
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from ferrule.core.array import Array
from ferrule.core.primitive import Primitive
from ferrule.jitting.bytecode import Read, Step, attribute_names, summary_of
from ferrule.jitting.hints import Hints
from ferrule.jitting.keys import attributes, instance_dict
from ferrule.jitting.observer import Observer, Run
from ferrule.jitting.readers import (
    ATOMS,
    CONTAINERS,
    MISSING,
    SCALARS,
    Reader,
    getter_of,
    is_fixed,
    is_ours,
    library_state,
    reader_of,
    target_reader,
)
from ferrule.tree_util import is_container

# Code that uses one of these may read any attribute.
_REFLECTION = {
    *("getattr", "hasattr", "vars", "attrgetter", "methodcaller"),
    *("asdict", "astuple", "replace", "copy", "deepcopy"),
}
_ONLY_WRITING = {"append", "appendleft", "extend", "add", "insert", "clear"}
_ONLY_CONSTRUCTING = {"__init__", "__new__", "__post_init__", "__setattr__", "__repr__", "__del__"}


class Survey:
    """What was found. Objects are named by id.

    `references` has a reader and its value for each name, attribute and item that may be read.
    `contents` has the containers and arrays of which any part may be; the `unobserved` ones by code
    that no observer saw. `holders` says which of the `objects` lead to each. `names` has what
    the user calls a variable, by the key of its reference, and a static argument.
    """

    def __init__(
        self,
        function: Callable[..., object],
        static: Mapping[int | str, object],
        others: Iterable[object],
        hints: Hints,
        observer: Observer | None = None,
    ) -> None:
        """`static` holds the arguments that are known, and `others` what else it is given."""
        self.references: dict[tuple[int, Hashable], tuple[Reader, object]] = {}
        self.contents: dict[int, Collection[object]] = {}
        self.names: dict[Hashable, str] = {}
        self.unobserved: set[int] = set()
        self.objects: dict[int, object] = {}
        self.holders: dict[int, set[int]] = collections.defaultdict(set)
        self.reads: dict[CodeType, set[Read]] = collections.defaultdict(set)
        self.has_lost_track = False  # of a dict, a list or an instance of the user's
        self._hints, self._observer = hints, observer
        self._pending: list[Callable[[], None]] = []
        self._not_run: list[Callable[[], None]] = []
        self._visited: dict[Hashable, object] = {}  # the values keep the ids in the keys unique
        self._open: list[tuple[object, set[str]]] = []  # escaped, with attributes not yet followed
        self._names: set[str] = set()  # attributes that are read from unknown objects
        self._reflective = False
        self._followed: set[int] = set()
        self._needed_whole: set[int] = set()
        self._call(function, static)
        for value in others:
            self._escape(value)
        if observer is not None:
            self._take_in(observer)
            self._finish()
            self._observer, self._visited, self._pending = None, {}, self._not_run
            for value in observer.kept.values() if self._not_run else ():
                self._escape(value)
        self._finish()

    @property
    def read_in_part(self) -> set[int]:
        """The objects of which nothing counts but their references."""
        return self._followed - self._needed_whole

    def _take_in(self, observer: Observer) -> None:
        self._needed_whole.update(observer.kept)
        for code, run in observer.runs.items():
            for namespace in run.namespaces.values():
                self._run(code, namespace, {})
            for read, values in run.held.items():
                for value in values.values():
                    self._follow(value, read.steps, read, run)

    def _finish(self) -> None:
        while True:
            while self._pending:
                self._pending.pop()()
            reflective = self._reflective or "__dict__" in self._names
            for owner, names in self._open:
                for name in names & self._names:
                    names.remove(name)
                    self._later(self._follow_attribute, owner, name)
                if reflective and self._is_new((id(owner), "reflected"), owner):
                    self._reflect(owner, names)
            if not self._pending:
                return

    def _reflect(self, owner: object, names: set[str]) -> None:
        """Any of `names` may be read from `owner`, and it may gain more."""
        self._watch(owner, "attributes", instance_dict(owner).__len__)
        # All the attributes of a library's module or object would lead through the whole library.
        is_librarys = self._hints.is_librarys(owner)
        held = instance_dict(owner)
        for name in list(names):
            if not is_librarys or isinstance(held.get(name), (*SCALARS, np.ndarray, Array)):
                names.remove(name)
                self._later(self._follow_attribute, owner, name)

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

    def _watch_attribute(self, owner: object, name: str) -> object:
        return self._watch(owner, name, functools.partial(getattr, owner, name, MISSING))

    def _watch_contents(self, container: Any) -> None:
        self.contents[id(container)] = container
        if self._observer is None:
            self.unobserved.add(id(container))

    # --- Code

    def _run_of(self, code: CodeType) -> Run | None:
        return self._observer.runs.get(code) if self._observer else None

    def _call(self, function: object, known: Mapping[int | str, object]) -> None:
        """Survey a call of `function`, some of whose arguments are `known`."""
        if not isinstance(function, FunctionType) or not self._hints.is_users_function(function):
            for value in (function, *known.values()):
                self._escape(value)
            return
        if not self._is_new((function, *((key, id(x)) for key, x in known.items())), known):
            return
        code, run = function.__code__, self._run_of(function.__code__)
        if self._observer and run is None:
            self._not_run.append(functools.partial(self._call, function, known))
            return
        self._watch_attribute(function, "__code__")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._escape(self._watch_attribute(function, name))
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        scope: dict[str, object] = dict(
            zip(code.co_freevars, function.__closure__ or (), strict=True)
        )
        for key, value in known.items():
            name = parameters[key] if isinstance(key, int) and key < code.co_argcount else str(key)
            self._meet(value)
            self._needed_whole.add(id(value))
            if name in parameters:
                scope[name] = value
                self.names.setdefault(id(value), name)
            # super() takes `self` with no load.
            is_followed = name in parameters and "__class__" not in code.co_freevars
            if not is_followed or (run and id(value) not in run.received):
                self._escape(value)
        self._later(self._run, code, function.__globals__, scope)

    def _run(self, code: CodeType, namespace: dict[str, object], scope: dict[str, object]) -> None:
        """`scope` has the cell or the value of each local or free variable that is known."""
        summary, run = summary_of(code), self._run_of(code)
        reads = list(run.reads) if run else [r for each in summary.reads.values() for r in each]
        self.reads[code].update(reads)
        self._names |= summary.attributes
        for read in reads:
            value = self._variable(read, namespace, scope)
            names = attribute_names(read.steps)
            is_unknown = value is MISSING or read.name in summary.assigned
            if read in run.met_others if run else is_unknown:
                self._names |= names
            self._reflective |= bool(_REFLECTION & (names if is_fixed(value) else {read.name}))
            if value is os.getenv or (value is os and names & {"environ", "getenv"}):
                self._escape(os.environ)
            if value is MISSING and (read.name == "globals" or (read.name == "eval" and not run)):
                self._escape(namespace)
            self._follow(value, read.steps, read, run)
        for name in summary.imports:
            absolute = importlib.util.resolve_name(name, str(namespace.get("__package__")))
            self._escape(sys.modules.get(absolute))
            self._escape(sys.modules.get(absolute.partition(".")[0]))
        called = {read.name for read in reads if read.use == "called"}
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._run_nested(inner, namespace, scope, inner.co_name in called)

    def _variable(
        self, read: Read, namespace: dict[str, object], scope: dict[str, object]
    ) -> object:
        if read.is_global:
            reader = functools.partial(namespace.get, read.name, MISSING)
            self.names[id(namespace), read.name] = f"the global {read.name}"
            return self._watch(namespace, read.name, reader)
        value = scope.get(read.name, MISSING)
        if not isinstance(value, CellType):
            return value
        self.names[id(value), "cell_contents"] = f"the closed-over {read.name}"
        return MISSING if _is_empty(value) else self._watch_attribute(value, "cell_contents")

    def _run_nested(
        self, code: CodeType, namespace: dict[str, object], outer: dict[str, object], called: bool
    ) -> None:
        scope = {name: outer[name] for name in code.co_freevars if name in outer}
        run = functools.partial(self._run, code, namespace, scope)
        if self._run_of(code):
            self._pending.append(run)
        elif called or id(code) not in self._hints.run_time:
            (self._not_run if self._observer else self._pending).append(run)

    # --- Values

    def _meet(self, value: object, holder: object = None) -> bool:
        """Record `value` as reached from `holder`, if anything in it can change; say whether so."""
        if value is MISSING or isinstance(value, ATOMS) or is_fixed(value):
            return False
        self.objects[id(value)] = value
        if holder is not None:
            self.holders[id(value)].add(id(holder))
        return True

    def _follow(
        self, value: object, steps: Sequence[Step], read: Read | None = None, run: Run | None = None
    ) -> None:
        """Watch each of `steps` from `value`. They belong to `read`, whose code had this `run`."""
        self._meet(value)
        for place, step in enumerate(steps):
            if value is MISSING:
                return
            reader = reader_of(value, step) if _can_be_followed(value) else None
            if reader is None:
                return self._lose_track(value, steps[place:], read)
            self._followed.add(id(value))
            owner, value = value, self._watch(value, step, reader)
            self._meet(value, owner)
        if read is not None and self._is_for_later(value, read):
            self._needed_whole.add(id(value))
        elif read is None or run is None or run.reads[read] or _is_function(value):
            self._escape(value)
        else:  # it was only passed to code that was watched
            self._followed.add(id(value))
            if callable(value):
                self._follow_attribute(value, "__call__")
        return None

    def _lose_track(self, value: object, steps: Sequence[Step], read: Read | None) -> None:
        """Handle `steps` that cannot be followed, because the first would run code of `value`."""
        first = steps[0]
        if type(value) in CONTAINERS and first.kind == "attribute" and first.key in _ONLY_WRITING:
            is_done = read is not None and read.use == "called"  # or else a callback keeps it
            (self._followed if is_done else self._needed_whole).add(id(value))
        elif self._hints.is_users_function(getter := getter_of(value, first)):
            self._watch_attribute(type(value), str(first.key))
            self._call(getter, {0: value})
            self._names |= attribute_names(steps[1:])
        else:
            self._names |= attribute_names(steps) if self._meet(value) else set()
            self._escape(value)

    def _follow_attribute(self, owner: object, name: str) -> None:
        self._follow(owner, [Step("attribute", name)])
        members = [vars(cls)[name] for cls in self._hints.users_classes(owner) if name in vars(cls)]
        is_method = members and isinstance(members[0], (FunctionType, property))
        # A method has been entered with its `self`, but super() reaches the others.
        for member in members[1:] if is_method and not isinstance(owner, type) else members:
            self._escape(member)

    def _is_for_later(self, value: object, read: Read) -> bool:
        """Whether `read` only hands `value` to a callback, which reads it again at every call."""
        value = value.__func__ if isinstance(value, MethodType) else value
        code = value.__code__ if isinstance(value, FunctionType) else value
        lines = self._hints.run_time.get(id(code), ())
        if callable(value):
            has_run = isinstance(code, CodeType) and self._run_of(code)
            return bool(lines) and read.use != "called" and not has_run
        return read.consumer is not None and read.consumer.lineno in lines

    def _escape(self, value: object, holder: object = None) -> None:
        """Assume that any part of `value` may be read."""
        self._needed_whole.add(id(value))
        if self._meet(value, holder) and self._is_new(id(value), value):
            self._later(self._open_up, value)

    def _open_up(self, value: object) -> None:
        parts: Iterable[object] = ()
        if isinstance(value, FunctionType):
            if vars(value):
                self._open.append((value, set(vars(value)) - {"__wrapped__"}))
            if self._hints.is_users_function(value):
                return self._call(value, {})
            cells = [cell.cell_contents for cell in value.__closure__ or () if not _is_empty(cell)]
            parts = _callables([*cells, *vars(value).values()])
        elif isinstance(value, MethodType):
            self._meet(value.__self__, value)
            self._call(value.__func__, {0: value.__self__})
        elif isinstance(value, BuiltinMethodType):
            parts = () if value.__name__ in _ONLY_WRITING else [value.__self__]
        elif isinstance(value, functools.partial):
            self._watch_contents(value.keywords)
            known: dict[int | str, object] = dict([*enumerate(value.args), *value.keywords.items()])
            for part in known.values():
                self._meet(part, value)
            self._call(value.func, known)
        elif isinstance(value, (property, staticmethod, classmethod)):
            parts = [value.fget if isinstance(value, property) else value.__func__]
        elif isinstance(value, Primitive):
            self._watch_contents(value.rules)
            self._watch_contents(value.lowerings)
            rules = [rule for kind, rule in value.rules.items() if kind != "impl"]
            parts = (*rules, *value.lowerings.values())
        elif isinstance(value, (operator.attrgetter, operator.methodcaller)):
            self._reflective = True
        elif reader := target_reader(value):
            parts = [self._watch(value, "target", reader)]
        else:
            if isinstance(value, (np.ndarray, *CONTAINERS)):
                self._watch_contents(value)
                self.has_lost_track |= isinstance(value, (dict, list))
                parts = _items_of(value)
            if type(value) not in (np.ndarray, *CONTAINERS):
                self._open_object(value)
        for part in parts:
            if not isinstance(part, SCALARS):
                self._escape(part, value)
        return None

    def _open_object(self, value: object) -> None:
        """An instance, a class or a module."""
        is_class, classes = isinstance(value, type), self._hints.users_classes(value)
        held = {} if is_class else attributes(value)
        names = set() if is_ours(value) else set(held)
        certain = set(held) if is_container(value) else set()
        if not is_class and not isinstance(value, ModuleType):
            self.has_lost_track |= bool(classes) or isinstance(value, SimpleNamespace)
            self._open_library_object(value, held, classes)
        for name, member in (item for cls in classes for item in vars(cls).items()):
            if not name.startswith("__"):
                names.add(name)
            elif callable(member) and (is_class or name not in _ONLY_CONSTRUCTING):
                # Python calls these without their being named.
                is_watched = self._observer and Hints().is_users_function(member)
                if not is_watched or self._run_of(member.__code__):
                    certain.add(name)
        for name in certain:
            self._later(self._follow_attribute, value, name)
        self._open.append((value, {name for name in names - certain if not name.startswith("__")}))

    def _open_library_object(
        self, value: object, held: Mapping[str, object], users_classes: Sequence[type]
    ) -> None:
        """Watch what the code of `value`'s other classes may read, since that is not surveyed."""
        if not users_classes:
            for name, part in held.items():
                if isinstance(part, np.ndarray) or (callable(part) and not isinstance(part, type)):
                    self._escape(self._watch_attribute(value, name), value)
            for part in _callables(held.values()):
                self._escape(part, value)
        if not _holds_data(value, users_classes):
            return
        # PyTorch counts a tensor's changes in place.
        if inspect.getattr_static(type(value), "_version", None):
            self._watch_attribute(value, "_version")
        for link in library_state(value, self._ends_library_state):
            self._watch(link.owner, link.key, link.reader)
            self._meet(link.part, link.owner)
            self._needed_whole.add(id(link.part))
            if self._ends_library_state(link.part):
                self._escape(link.part)
            for container in (link.owner, link.part):
                if isinstance(container, (dict, list)):
                    self._watch(container, Step("length"), container.__len__)

    def _ends_library_state(self, value: object) -> bool:
        if isinstance(value, (type, ModuleType)):
            return False
        # A library's own method is only a link: as a callback, it may lead to a whole application.
        if isinstance(value, MethodType) and not self._hints.is_users_function(value.__func__):
            return False
        is_data = isinstance(value, (np.ndarray, Array))
        return is_data or _is_function(value) or bool(self._hints.users_classes(value))


def _holds_data(value: object, users_classes: Sequence[type]) -> bool:
    """Whether a library's object may hold inputs. In the standard library only collections do."""
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__[:-1]}
    if users_classes:
        return isinstance(value, (collections.UserDict, collections.UserList))
    is_pythons = packages <= sys.stdlib_module_names
    return "ferrule" not in packages and (not is_pythons or isinstance(value, Collection))


def _can_be_followed(value: object) -> bool:
    return isinstance(value, Array) or not (is_fixed(value) or is_ours(value))


def _is_function(value: object) -> bool:
    return isinstance(value, (FunctionType, MethodType, functools.partial))


def _is_empty(cell: CellType) -> bool:
    return cell == CellType()


def _items_of(container: Any) -> Iterable[object]:
    if isinstance(container, np.ndarray):
        return container.flat if container.dtype == object else ()
    return (*container, *container.values()) if isinstance(container, Mapping) else container


def _callables(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        is_table = type(value) in (dict, list, tuple)
        yield from filter(callable, _items_of(value) if is_table else [value])
