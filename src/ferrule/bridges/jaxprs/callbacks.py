"""JAX's callbacks and prints, as native calls that enter Python only when they are reached.

Equinox puts one in a branch for each error that it might raise. A program with `pure_callback` in
it would have to be started from Python every time, which costs several times what `jax.jit` does.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ferrule import Array, Primitive, ShapedArray
from ferrule.bridges.jaxprs import private
from ferrule.bridges.jaxprs.values import UntranslatableError, is_key, type_of
from ferrule.extend import llvm, native

# The status stays `_INTERRUPTED` if Ctrl-C stops the callback before it enters its `try`.
_INTERRUPTED, _FAILED = 1, 2
_Entry = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_int32))


def callback(equation: core.JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    if any(is_key(atom.aval) for atom in (*equation.invars, *equation.outvars)):
        raise UntranslatableError("Ferrule passes no keys to or from a callback")
    return (_effect_p if equation.effects else _pure_p)(*operands, call=_Call(equation))


class _Call:
    def __init__(self, equation: core.JaxprEqn) -> None:
        self._name = equation.primitive.name
        self._impl = functools.partial(private.callback_impl(self._name), **equation.params)
        self._operands = [type_of(atom.aval) for atom in equation.invars]
        self.results = [type_of(var.aval) for var in equation.outvars]
        self._errors: dict[int, BaseException] = {}

    def __repr__(self) -> str:
        return self._name

    def lower(self, *operands: Array) -> list[Array]:
        entry = _Entry(self._run)
        address = _trampoline(len(operands) + len(self.results)).address("call")
        function = native.NativeFunction(self._name, address, self._error, entry)
        target = native.Pointer(ctypes.cast(entry, ctypes.c_void_p).value or 0, entry)
        return native.call(function, operands, self.results, [target], zeroed=False)

    def _run(self, addresses: Any, status: Any) -> None:
        try:
            count = len(self._operands)
            types = self._operands + self.results
            views = [native.array_at(addresses[n], type) for n, type in enumerate(types)]
            results = list(map(np.asarray, self._impl(*(x.copy() for x in views[:count]))))
            found = [(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in results]
            if found != (promised := [(type.shape, type.dtype) for type in self.results]):
                raise RuntimeError(f"{self._name} returned {found}, where it promised {promised}.")
            for target, result in zip(views[count:], results, strict=True):
                target[...] = result
            status[0] = 0
        except BaseException as error:
            self._errors[threading.get_ident()], status[0] = error, _FAILED

    def _error(self, status: int) -> BaseException:
        if status == _INTERRUPTED:
            return KeyboardInterrupt()
        return self._errors.pop(threading.get_ident(), None) or self._errors.popitem()[1]


@functools.cache
def _trampoline(count: int) -> llvm.Library:
    """Takes `count` pointers and an `_Entry`, which stores its status, as it may never return."""
    module = llvm.Module()
    f = module.function("call", "i32", [llvm.PTR] * (count + 1), internal=False)
    *pointers, entry = f.parameters
    addresses, status = f.alloca(llvm.PTR, count + 1), f.alloca(llvm.I32)
    for number, pointer in enumerate(pointers):
        f.store(pointer, f.offset(addresses, "ptr", number))
    f.store(llvm.constant(_INTERRUPTED, llvm.I32), status)
    f.call(entry, None, addresses, status)
    f.ret(f.load(status, llvm.I32))
    return llvm.load(module, ["call"])


def _types(*operands: ShapedArray, call: _Call) -> list[ShapedArray]:
    return call.results


def _primitive(effect: bool) -> Primitive:
    primitive = Primitive("jax_callback", multiple_results=True, effect=effect)
    primitive.def_abstract_eval(_types)
    primitive.def_lowering(lambda *operands, call: call.lower(*operands))
    return primitive


_pure_p, _effect_p = _primitive(effect=False), _primitive(effect=True)
