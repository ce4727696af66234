"""The operators, methods and properties of `Array`, which are the namespace's functions."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.core import hooks
from ferrule.core.array import Array, ArrayLike, copied, is_weak, register_methods, with_weak
from ferrule.core.dims import Dim
from ferrule.core.guests import is_guest
from ferrule.core.source import is_ferrules, located
from ferrule.core.trace import EAGER, Tracer, active_trace
from ferrule.core.types import BOOL, INDEX
from ferrule.core.updates import detach_history, note_uses, record_update
from ferrule.numpy import (
    arithmetic,
    bits,
    conversion,
    dispatch,
    indexing,
    joining,
    logic,
    matrices,
    occurrences,
    products,
    reductions,
    searching,
    shapes,
    sorting,
    standard,
)
from ferrule.numpy.python_integers import as_python
from ferrule.numpy.ufunc_methods import give_methods
from ferrule.numpy.ufuncs import binary_ufuncs

# Anything else is given the chance to handle the operator itself.
_OPERAND_TYPES = (Array, float, int, np.ndarray, np.generic, complex, Dim, list, tuple)

_UNARY = {
    "neg": arithmetic.negative,
    "pos": arithmetic.positive,
    "abs": arithmetic.absolute,
    "invert": logic.invert,
}
_COMPARISONS = {
    "eq": logic.equal,
    "ne": logic.not_equal,
    "lt": logic.less,
    "le": logic.less_equal,
    "gt": logic.greater,
    "ge": logic.greater_equal,
}
_BINARY: dict[str, Callable[..., Array]] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "truediv": arithmetic.divide,
    "floordiv": arithmetic.floor_divide,
    "mod": arithmetic.remainder,
    "pow": arithmetic.power,
    "matmul": products.matmul,
    "and": logic.bitwise_and,
    "or": logic.bitwise_or,
    "xor": logic.bitwise_xor,
    "lshift": logic.left_shift,
    "rshift": logic.right_shift,
}
_SYMBOLS = dict(zip(_BINARY, "+ - * / // % ** @ & | ^ << >>".split(), strict=True))  # noqa: SIM905
# The functions that are also methods, by the module that defines them.
_METHODS = {
    arithmetic: "clip conjugate round",
    conversion: "astype copy",
    indexing: "take",
    joining: "repeat",
    matrices: "diagonal trace",
    occurrences: "nonzero",
    products: "dot",
    reductions: "all any argmax argmin cumprod cumsum max mean min prod ptp std sum var",
    searching: "choose searchsorted",
    shapes: "ravel squeeze swapaxes",
    sorting: "argpartition argsort",
}


def _unary(name: str, function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda self: as_python(name, function, self) if self.weak else function(self)


def _is_foreign_array(value: object) -> bool:
    """One of the array API standard, such as JAX's, or a tensor inside a bridged function."""
    return hasattr(type(value), "__array_namespace__") or is_guest(value)


def _binary(
    name: str, function: Callable[..., Array], reflected: bool = False
) -> Callable[..., Any]:
    def operator(self: Array, other: Any) -> Any:
        if not isinstance(other, _OPERAND_TYPES) and not _is_foreign_array(other):
            if isinstance(self, Tracer) and hooks.is_scipy_sparse(other):
                return hooks.sparse_matrices().operate(name, self, other, reflected)
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        if not (self.weak and (is_weak(other) or isinstance(other, bool))):
            return function(a, b)
        # Arithmetic on Python numbers gives a Python number, and so does that on their stand-ins.
        if name in ("add", "sub") and self.dtype == BOOL:  # as in (i > 0) + (j > 0)
            return operator(with_weak(self.astype(INDEX), True), other)
        return as_python(name, function, a, b)

    return operator


def _augmented(name: str) -> Callable[..., Any]:
    """`x *= y`, which makes a new array, and raises later if the user meant an update in place."""
    plain = _binary(name, _BINARY[name])

    def operator(self: Array, other: Any) -> Any:
        caller = sys._getframe(1)
        if not self.type.shape or is_ferrules(caller):  # scalars are immutable in NumPy too
            return plain(self, other)
        history = detach_history(self)
        try:
            result = plain(self, other)
        finally:
            self._history = history
        if result is NotImplemented or not _fits_in_place(result, self):
            note_uses([self])
            return result
        result = copied(result) if result is self or result is other else result
        update = record_update(self, result, _SYMBOLS[name] + "=", caller)
        if update is not None and (trace := active_trace.get()) is not EAGER:
            trace.updates.append(update)
        return result

    return operator


def _fits_in_place(result: Array, target: Array) -> bool:
    """Whether NumPy could have written `result` into `target`."""
    return result.shape == target.shape and np.can_cast(result.dtype, target.dtype, "same_kind")


def _is_python_integer(x: Array) -> bool:
    return x.weak and x.dtype.kind in "iu"


def _round(self: Array, ndigits: int = 0) -> Array:
    return with_weak(arithmetic.round(self, ndigits), _is_python_integer(self))


def _reshape(self: Array, *shape: Any, **options: Any) -> Array:
    """The same elements in another shape, given as a tuple or as separate sizes."""
    return shapes.reshape(self, shape[0] if len(shape) == 1 else shape, **options)


def _transpose(self: Array, *axes: Any) -> Array:
    """The axes reversed, or in an order given as a tuple or as separate numbers."""
    return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)


def _sort(self: Array, *args: object, **options: object) -> Array:
    raise TypeError(located("arrays are immutable, so x.sort() cannot work. Write x = sort(x)."))


def _compress(self: Array, condition: ArrayLike, *args: Any, **options: Any) -> Array:
    """The slices along an axis at which `condition` holds."""
    return searching.compress(condition, self, *args, **options)


def _contains(self: Array, value: ArrayLike) -> bool:
    return bool(reductions.any(logic.equal(self, value)))


register_methods(
    {
        **{f"__{name}__": _unary(name, function) for name, function in _UNARY.items()},
        **{f"__{name}__": _binary(name, f) for name, f in (_BINARY | _COMPARISONS).items()},
        **{f"__r{name}__": _binary(name, f, reflected=True) for name, f in _BINARY.items()},
        **{f"__i{name}__": _augmented(name) for name in _BINARY},
        **{n: getattr(module, n) for module, names in _METHODS.items() for n in names.split()},
        "conj": arithmetic.conjugate,
        "__divmod__": lambda self, other: (self // other, self % other),
        "__rdivmod__": lambda self, other: (other // self, other % self),
        "__round__": _round,
        "__contains__": _contains,
        "__getitem__": indexing.get_item,
        "__array_ufunc__": dispatch.array_ufunc,
        "__array_function__": dispatch.array_function,
        "__array_namespace__": standard.array_namespace,
        "to_device": standard.to_device,
        "view": bits.view,
        "compress": _compress,
        "reshape": _reshape,
        "transpose": _transpose,
        "flatten": lambda a, order="C": copied(shapes.ravel(a, order)),
        "sort": _sort,
        "at": property(indexing.At, doc="Updates by index, as in `x.at[i].set(y)`."),
        "T": property(shapes.transpose),
        "mT": property(shapes.matrix_transpose),
        "real": property(lambda self: self if _is_python_integer(self) else arithmetic.real(self)),
        "imag": property(arithmetic.imag),
        "itemsize": property(lambda self: self.dtype.itemsize),
        "nbytes": property(lambda self: self.size * self.dtype.itemsize),
    }
)

Tracer.__array__ = dispatch.tracer_to_numpy  # type: ignore[method-assign, assignment]

for _ufunc in binary_ufuncs:
    give_methods(_ufunc)
