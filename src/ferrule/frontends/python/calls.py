"""Deciding what a call means: convert the function, trace it, run it now, or refuse."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import logging
import sys
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any

from ferrule.frontends.python import lists, standard
from ferrule.frontends.python.arrays import View
from ferrule.frontends.python.callbacks import CALLING_BACK, call_back
from ferrule.frontends.python.draws import call_random
from ferrule.frontends.python.effects import load, text
from ferrule.frontends.python.entry import is_callback, unwrapped
from ferrule.frontends.python.functions import (
    DATA_PACKAGES,
    call_converted,
    is_installed,
    is_users,
    is_users_class,
    module_of,
    special,
)
from ferrule.frontends.python.libraries import call_scipy
from ferrule.frontends.python.native import Keywords, adopted, on_tracers, on_values
from ferrule.frontends.python.numba_calls import call_numba, is_numbas
from ferrule.frontends.python.numpy_calls import call_numpy
from ferrule.frontends.python.operators import key_of, unpacked
from ferrule.frontends.python.state import CONTAINERS, Fields, Items, refusal, this_run
from ferrule.frontends.python.values import is_traced, leaves, names_in

# The modules whose functions only move values about, and those that compute with no effect.
_CARRYING = names_in(
    "builtins collections itertools functools operator dataclasses types typing abc contextlib enum"
)
_COMPUTING = names_in(
    "fractions decimal re string bisect statistics numbers json posixpath ntpath textwrap struct"
)
_CHANGING = names_in(
    "append appendleft extend extendleft insert pop popleft popitem remove clear sort reverse "
    "rotate update setdefault add discard move_to_end subtract difference_update "
    "intersection_update symmetric_difference_update __setitem__ __delitem__ __init__"
)
# These keep their arguments as they are. The others iterate over theirs, or may.
_KEEPING = names_in(
    "append appendleft insert setdefault get add __setitem__ partial super id slice repeat"
)
_CALLING = names_in("map filter filterfalse reduce accumulate starmap takewhile dropwhile")
_LOGGING = names_in("debug info warning error critical log")


def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    function = unwrapped(function)
    if handler := standard.HANDLERS.get(id(function)):
        return handler(*args, **kwargs)
    if isinstance(function, functools.partial):
        return call(function.func, *function.args, *args, **function.keywords | kwargs)
    if isinstance(function, MethodType) and _is_convertible(unwrapped(function.__func__)):
        return call(function.__func__, function.__self__, *args, **kwargs)
    if is_users(function):
        return _call_users(function, args, kwargs)
    if is_numbas(function):
        return call_numba(function, args, kwargs)
    if isinstance(function, type) and is_users_class(function):
        return _instance(function, args, kwargs)
    if method := special(function, "__call__"):
        return call(method, function, *args, **kwargs)
    if not callable(function):
        return function()  # which raises
    return _call_library(function, module_of(function), args, kwargs)


def _is_convertible(function: object) -> bool:
    return is_users(function) or _is_dataclass_init(function) or _is_cached(function)


def _is_dataclass_init(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and (code.co_filename, code.co_name) == ("<string>", "__init__")


def _is_cached(function: object) -> bool:
    return hasattr(function, "cache_info") and is_users(getattr(function, "__wrapped__", None))


def _call_users(function: FunctionType, args: Sequence[Any], kwargs: Keywords) -> Any:
    """A package's function that cannot be converted may still be run now, on known values."""
    run = this_run()
    if not is_installed(function) or is_traced([args, dict(kwargs)]) or run.bodies:
        return call_converted(function, *args, **kwargs)
    try:
        with run.tentatively(keep=True):
            return call_converted(function, *args, **kwargs)
    except Exception:
        if any(_is_ours(x) for x in leaves([args, dict(kwargs)])):
            raise
        if (result := on_values(function, args, kwargs)) is None:  # so it has an effect
            raise
        return result


def _is_ours(value: object) -> bool:
    """Whether it is an object that may hold views."""
    return this_run().birth(value) is not None or is_users(value)


def _instance(cls: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    if issubclass(cls, (tuple, BaseException)) or type(cls).__call__ is not type.__call__:
        return adopted([cls(*args, **kwargs)])
    if cls.__module__.startswith("tqdm") and args:  # a compiled loop shows no progress
        return args[0]
    if is_users(cls.__new__):
        new = call(cls.__new__, cls, *args, **kwargs)
    elif (
        _is_convertible(cls.__init__)
        or cls.__new__ is object.__new__
        or issubclass(cls, CONTAINERS)
    ):
        new = this_run().made(cls.__new__(cls))
    else:
        return _call_library(cls, cls.__module__, args, kwargs)
    if isinstance(new, cls) and (cls.__init__ is not object.__init__ or not is_users(cls.__new__)):
        call(new.__init__, *args, **kwargs)
    return new


def _fill_dataclass(init: Any, new: Any, *args: Any, **kwargs: Any) -> None:
    """As its generated `__init__` does, which has no source and would run the user's code."""
    cls: Any = next(c for c in type(new).__mro__ if vars(c).get("__init__") is init)
    bound = inspect.signature(init).bind(new, *args, **kwargs)
    given, fields = dict(bound.arguments), dataclasses.fields(cls)
    this_run().contents(Fields, new).prepare_write()
    for field in fields:
        if field.name not in given and field.default_factory is not dataclasses.MISSING:
            given[field.name] = call(field.default_factory)
        if (value := given.get(field.name, field.default)) is not dataclasses.MISSING:
            object.__setattr__(new, field.name, value)
    if hasattr(cls, "__post_init__"):
        bound.apply_defaults()
        names = cls.__dataclass_fields__.keys() - {field.name for field in fields}
        call(new.__post_init__, *(x for name, x in bound.arguments.items() if name in names))


def _call_library(function: Any, module: str, args: Sequence[Any], kwargs: Keywords) -> Any:
    package, name = module.partition(".")[0].lstrip("_"), getattr(function, "__name__", "")
    if module.startswith(__package__ or ""):
        return function(*args, **kwargs)
    if any(function is each for each in CALLING_BACK):
        return call_back(function, args, kwargs)
    if package == "ferrule":
        has_callback = any(map(is_callback, leaves([args, dict(kwargs)])))
        return on_tracers(function, args, kwargs, once=has_callback or module == "ferrule.debug")
    if package == "numba" or hasattr(function, "py_func"):
        return call_numba(function, args, kwargs)
    if module.startswith("numpy.random"):
        return call_random(function, args, kwargs)
    if module.startswith("numpy.testing") and name.startswith("assert_"):
        return standard.show(function, *args, **kwargs)
    if package == "numpy":
        return call_numpy(function, args, kwargs)
    if package == "scipy":
        return call_scipy(function, module, args, kwargs)
    if package in ("math", "cmath"):
        return standard.call_math(function, args, dict(kwargs))
    if _is_dataclass_init(function):
        return _fill_dataclass(function, *args, **kwargs)
    if _is_cached(function):
        return _shared(call(function.__wrapped__, *args, **kwargs))
    if package == "contextlib" and is_users(inner := getattr(function, "__wrapped__", None)):
        return contextlib.contextmanager(functools.partial(call, inner))(*args, **kwargs)
    if package == "logging" and name in _LOGGING:
        return standard.show(function, *args, **kwargs)
    if package in _CARRYING or package.startswith("namedtuple_") or function is logging.getLogger:
        return _call_carrying(function, name, list(args), dict(kwargs))
    if package in _COMPUTING:
        return on_values(function, args, kwargs)
    if package in DATA_PACKAGES and (result := on_values(function, args, kwargs)) is not None:
        return result
    kind = (
        "may have an effect"
        if package in {*sys.stdlib_module_names, *DATA_PACKAGES}
        else "is compiled code"
    )
    raise refusal(
        f"{package}.{name or type(function).__name__} {kind}, so it cannot be converted. Call it "
        "outside the function, or through ferrule.io_callback or ferrule.foreign."
    )


def _shared(result: object) -> object:
    """A cache would give the same arrays to every caller."""
    for view in leaves(result):
        if isinstance(view, View):
            view.read_only = "this writes to the result of a cached function. Copy it first."
    this_run().disown(result)
    return result


def _call_carrying(function: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Views and traced numbers go in as they are. To ask for their values raises."""
    run, owner = this_run(), getattr(function, "__self__", None)
    if hasattr(function, "__objclass__") and owner is None and args:  # as in list.append(x, 1)
        return call(function.__get__(args[0]), *args[1:], **kwargs)
    if isinstance(owner, str):
        args = [list(unpacked(args[0]))] if name == "join" else args
        return adopted([text(lambda args, kwargs: function(*args, **kwargs), args, kwargs)])
    if name in ("__setattr__", "__delattr__") or function is delattr:
        run.contents(Fields, args[0] if function is delattr else owner).prepare_write()
    elif isinstance(owner, CONTAINERS):
        if name in _CHANGING:
            run.contents(Items, owner).prepare_write()
        if isinstance(owner, list) and name == "sort":
            owner[:] = call(sorted, owner, **kwargs)
            return None
        if isinstance(owner, list) and name not in ("append", "extend", "copy"):
            lists.expand(owner)
        if args and name in ("get", "pop", "setdefault", "add", "insert"):
            args[0] = key_of(args[0])
    elif name in ("send", "__next__"):
        unpacked(owner)
    elif isinstance(owner, bytearray):
        run.require_own(owner, f"{name}()", "Use an array.")
    is_record = isinstance(function, type) and (
        issubclass(function, BaseException) or hasattr(function, "_fields")
    )
    if name not in _KEEPING and not is_record and not name.startswith("__"):
        args = list(map(unpacked, args))
    if name in _CALLING or "key" in kwargs:
        args = [_converting(x) if name in _CALLING else x for x in args]
        kwargs = {key: _converting(x) if key in ("key", "func") else x for key, x in kwargs.items()}
    return load(adopted([function(*args, **kwargs)]))


def _converting(value: object) -> object:
    return functools.partial(call, value) if callable(value) else value
