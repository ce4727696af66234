"""What a traced program shows of the code that made it: whose it is, and what runs only later."""

from __future__ import annotations

import collections
import functools
import os
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import NamedTuple

from ferrule.core.primitive import Builtin
from ferrule.core.program import Program, all_equations
from ferrule.jitting.keys import attributes, instance_dict
from ferrule.jitting.readers import ATOMS, is_fixed, is_ours
from ferrule.system import PACKAGE_FOLDER

_NOT_USERS = (PACKAGE_FOLDER, sysconfig.get_path("stdlib") + os.sep, "<frozen ")


class Hints(NamedTuple):
    # Installed packages that made operations, and so count as the user's code.
    packages: Collection[str] = ()
    # By id, what a callback is given to use when the program runs, and the lines that give it.
    run_time: Mapping[int, Collection[int]] = MappingProxyType({})

    @classmethod
    def of(cls, program: Program) -> Hints:
        files, run_time = set(), collections.defaultdict(set)
        for equation in all_equations(program):
            files.add(equation.source.file)
            if not isinstance(equation.primitive, Builtin):
                for value in equation.params.values():
                    for part in _held_for_later(value, bool(equation.primitive.effect)):
                        run_time[id(part)].add(equation.source.line)
        return cls({package for file in files if (package := _installed_package(file))}, run_time)

    def is_users(self, file: str) -> bool:
        if not file.startswith(PACKAGE_FOLDER) and (package := _installed_package(file)):
            return package in self.packages
        return not file.startswith(_NOT_USERS)

    def is_users_function(self, value: object) -> bool:
        return isinstance(value, FunctionType) and self.is_users(value.__code__.co_filename)

    def is_librarys(self, value: object) -> bool:
        """Whether a module, class or instance is of an installed package that is not surveyed."""
        if not isinstance(value, ModuleType):
            if self.users_classes(value):
                return False
            value = sys.modules.get((value if isinstance(value, type) else type(value)).__module__)
        package = _installed_package(str(instance_dict(value).get("__file__")))
        return package is not None and package not in self.packages

    def users_classes(self, value: object) -> list[type]:
        """The user's among the bases of a class, or of an instance's class."""
        classes = []
        for cls in (value if isinstance(value, type) else type(value)).__mro__:
            module = sys.modules.get(cls.__module__)
            file = getattr(module, "__file__", None)
            # Before Python 3.12, `make_dataclass` gives its classes the module `types`.
            made = cls.__module__ == "types" and "__dataclass_fields__" in vars(cls)
            if made or (self.is_users(file) if file else not is_fixed(module)):
                classes.append(cls)
        return classes


def _held_for_later(
    value: object, later: bool, enclosing: tuple[int, ...] = ()
) -> Iterator[object]:
    """The parts of a parameter that only running the program uses; `later` if all of it is."""
    parts: Iterable[object] = ()
    if is_ours(value) and not isinstance(value, ATOMS):
        parts, later = attributes(value).values(), True
    elif isinstance(value, functools.partial):
        parts = (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, (list, tuple)):
        parts = value
    elif isinstance(value, MethodType):
        parts = [value.__func__]
    if later and id(value) not in enclosing:
        yield value.__code__ if isinstance(value, FunctionType) else value
        for part in parts:
            yield from _held_for_later(part, True, (*enclosing, id(value)))


def _installed_package(file: str) -> str | None:
    _, found, rest = file.rpartition(f"-packages{os.sep}")
    return rest.split(os.sep)[0].removesuffix(".py") if found else None
