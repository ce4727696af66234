"""Numba's functions and classes, which are read from their Python source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import numpy as xp
from ferrule.frontends.python.arrays import Buffer, View
from ferrule.frontends.python.entry import pure, sealed
from ferrule.frontends.python.functions import call, is_users
from ferrule.frontends.python.native import Keywords, on_tracers
from ferrule.frontends.python.state import refusal, this_run
from ferrule.frontends.python.values import plain

_AS_IN_PYTHON = ("float64", "int64", "complex128", "bool")


def is_numbas(function: object) -> bool:
    return type(function).__module__.startswith("numba.")


def call_numba(function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    if getattr(function, "__name__", "") == "prange":
        return call(range, *args)
    if type(function).__module__.startswith("numba.core.types") and str(function) in np.sctypeDict:
        return call(np.sctypeDict[str(function)], *args)  # as in numba.int32(0)
    with this_run().setting("checks_domains", False):
        if hasattr(function, "py_func"):
            return call(function.py_func, *args, **kwargs)
        if hasattr(function, "class_type"):
            return call(_class_of(function), *args, **kwargs)
        if hasattr(function, "gufunc_builder") and not function.is_dynamic and not kwargs:
            return _guvectorized(function, args)
        if hasattr(function, "ufunc") and hasattr(function, "_dispatcher"):  # numba.vectorize
            return on_tracers(xp.vectorize(sealed(function._dispatcher.py_func)), args, kwargs)
    if any(map(is_users, args)) or getattr(function, "__name__", "") in ("jit", "njit"):
        return function(*args, **kwargs)
    raise refusal(f"Numba's {function!r:.60} cannot be read. Use a function with numba.njit.")


def _class_of(jitclass: Any) -> type:
    for name, kind in jitclass.class_type.struct.items():
        if hasattr(kind, "bitwidth") and str(kind) not in _AS_IN_PYTHON:
            raise refusal(f"Numba would round the field {name} to {kind}. Give it 64 bits.")
    return jitclass.__base__


def _guvectorized(function: Any, args: Sequence[Any]) -> Any:
    """The kernel writes to its last arguments, of which a number has one element."""
    ins, outs = function.gufunc_builder.sin, function.gufunc_builder.sout
    arrays = list(map(xp.asarray, plain(list(args), traced=True)))
    dtypes = function.ufunc.resolve_dtypes(
        (*(x.dtype for x in arrays[: len(ins)]), *[None] * len(outs))
    )

    def element(*inputs: Any) -> object:
        sizes = {
            n: size
            for names, x in zip(ins, inputs, strict=True)
            for n, size in zip(names, x.shape, strict=True)
        }
        pairs = zip(outs, dtypes[len(ins) :], strict=True)
        results = [
            View(Buffer(np.zeros([sizes[n] for n in names] or 1, t), True)) for names, t in pairs
        ]
        call(function.gufunc_builder.py_func, *inputs, *results)
        values = [x if names else x.indexed((0,)) for x, names in zip(results, outs, strict=True)]
        return tuple(values) if values[1:] else values[0]

    mapped = xp.vectorize(pure(element, this_run().runtime), signature=function.signature)
    results = on_tracers(mapped, list(map(xp.astype, arrays[: len(ins)], dtypes)), {})
    if not args[len(ins) :]:
        return results
    for target, result in zip(args[len(ins) :], results if outs[1:] else [results], strict=True):
        target[...] = result
    return tuple(args[len(ins) :]) if outs[1:] else args[-1]
