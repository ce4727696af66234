"""Whose a function is, and calling those of the user in their converted form."""

from __future__ import annotations

import inspect
import os
import sys
import sysconfig
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard

import numpy as np

from ferrule.frontends.python.rewrite import converted
from ferrule.frontends.python.state import this_run

# Models read their data through these, which run as they are, on known values.
DATA_PACKAGES = {"pandas", "xarray", "polars"}
_LIBRARIES = {"ferrule", "numpy", "scipy", "numba", *DATA_PACKAGES}
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


def module_of(function: Any) -> str:
    """Where a callable's code is. A decorator's wrapper counts as the decorator's."""
    function = function.__func__ if isinstance(function, MethodType) else function
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__"))
    if isinstance(function, np.ufunc):
        return "numpy" if hasattr(np, function.__name__) else "scipy.special"
    owner = None if isinstance(function, type) else getattr(function, "__self__", None)
    if type(owner).__name__ == "SuperLU":  # which calls itself a builtin
        return "scipy.sparse.linalg"
    if isinstance(owner, ModuleType):
        return owner.__name__
    if owner is not None and hasattr(function, "__name__"):
        bases = (owner if isinstance(owner, type) else type(owner)).__mro__
        return next((c for c in bases if function.__name__ in vars(c)), type(owner)).__module__
    is_named = isinstance(function, type) or "function" in type(function).__name__.lower()
    is_named &= not type(function).__module__.startswith("ferrule")
    return str(function.__module__ if is_named else type(function).__module__)


def is_installed(function: FunctionType) -> bool:
    parts = function.__code__.co_filename.split(os.sep)
    return "site-packages" in parts or "dist-packages" in parts


def is_users(function: object) -> TypeGuard[FunctionType]:
    """Whether it is a Python function that is converted, and not known by its name."""
    if not isinstance(function, FunctionType):
        return False
    code = function.__code__
    if code.co_filename == "<string>" and code.co_name.startswith("__"):  # as a dataclass has
        return False
    if code.co_filename.startswith(_STANDARD) and not is_installed(function):
        return False
    return module_of(function).partition(".")[0] not in _LIBRARIES


def is_users_class(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    is_made = cls.__module__ == "types" and hasattr(cls, "__dataclass_fields__")
    return is_made or (package not in _LIBRARIES and package not in sys.stdlib_module_names)


def call_converted(function: FunctionType, /, *args: object, **kwargs: object) -> Any:
    run = this_run()
    if run.runtime is None:
        return function(*args, **kwargs)
    result = converted(function, run.runtime)(*args, **kwargs)
    return run.made(result) if inspect.isgeneratorfunction(function) else result


def call(function: Callable[..., object], /, *args: object, **kwargs: object) -> Any:
    """As converted code would call it."""
    runtime: Any = this_run().runtime
    return runtime.call(function, *args, **kwargs) if runtime else function(*args, **kwargs)


def special(value: object, name: str) -> FunctionType | None:
    """The user's own method by which Python would apply an operator to `value`."""
    method = getattr(type(value), name, None)
    return method if is_users(method) else None
