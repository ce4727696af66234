"""Machine code as a built-in function, which Python calls far more quickly than one of ctypes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from ferrule.backends.cpu.native.link import Library

_ONE_ARGUMENT = 8  # METH_O


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def as_builtin(library: Library, name: str) -> Callable[[Any], Any]:
    """The function `PyObject *name(PyObject *self, PyObject *argument)` of `library`."""
    definition = _MethodDefinition(b"compiled", library.address(name), _ONE_ARGUMENT, None)
    # Its `self` keeps the code and the definition for as long as the function lives.
    return _new_function(ctypes.addressof(definition), (library, definition), None)
