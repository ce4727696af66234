"""The operators, methods and properties of `Array`, which are the namespace's functions."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule import numpy as xp
from ferrule.core.array import Array, copied, is_weak, register_methods, with_weak
from ferrule.core.dims import Dim
from ferrule.core.guests import is_guest
from ferrule.core.source import is_ferrules, located
from ferrule.core.trace import EAGER, active_trace
from ferrule.core.types import BOOL, INDEX
from ferrule.core.updates import detach_history, note_uses, record_update
from ferrule.numpy import dispatch, standard
from ferrule.numpy.bits import view
from ferrule.numpy.indexing import At, get_item
from ferrule.numpy.python_integers import as_python
from ferrule.numpy.ufunc_methods import give_methods

# Anything else is given the chance to handle the operator itself.
_OPERAND_TYPES = (Array, float, int, np.ndarray, np.generic, complex, Dim, list, tuple)

_UNARY = {"neg": xp.negative, "pos": xp.positive, "abs": xp.absolute, "invert": xp.invert}
_COMPARISONS = {
    "eq": xp.equal,
    "ne": xp.not_equal,
    "lt": xp.less,
    "le": xp.less_equal,
    "gt": xp.greater,
    "ge": xp.greater_equal,
}
_BINARY: dict[str, Callable[..., Any]] = {
    "add": xp.add,
    "sub": xp.subtract,
    "mul": xp.multiply,
    "truediv": xp.divide,
    "floordiv": xp.floor_divide,
    "mod": xp.remainder,
    "pow": xp.power,
    "matmul": xp.matmul,
    "and": xp.bitwise_and,
    "or": xp.bitwise_or,
    "xor": xp.bitwise_xor,
    "lshift": xp.left_shift,
    "rshift": xp.right_shift,
}
_SYMBOLS = dict(zip(_BINARY, "+ - * / // % ** @ & | ^ << >>".split(), strict=True))  # noqa: SIM905
_METHODS = """
    all any argmax argmin argpartition argsort astype choose clip conj conjugate copy cumprod cumsum
    diagonal dot max mean min nonzero prod ptp ravel repeat round searchsorted squeeze std sum
    swapaxes take trace var
""".split()  # noqa: SIM905


def _unary(name: str, function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda self: as_python(name, function, self) if self.weak else function(self)


def _is_foreign_array(value: Any) -> bool:
    """One of the array API standard, such as JAX's, or a tensor inside a bridged function."""
    return hasattr(type(value), "__array_namespace__") or is_guest(value)


def _binary(
    name: str, function: Callable[..., Array], reflected: bool = False
) -> Callable[..., Any]:
    def operator(self: Array, other: Any) -> Any:
        if not isinstance(other, _OPERAND_TYPES) and not _is_foreign_array(other):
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
    return with_weak(xp.round(self, ndigits), _is_python_integer(self))


def _reshape(self: Array, *shape: Any, **options: Any) -> Array:
    """The same elements in another shape, given as a tuple or as separate sizes."""
    return xp.reshape(self, shape[0] if len(shape) == 1 else shape, **options)


def _transpose(self: Array, *axes: Any) -> Array:
    """The axes reversed, or in an order given as a tuple or as separate numbers."""
    return xp.transpose(self, axes[0] if len(axes) == 1 else axes or None)


def _sort(self: Array, *args: Any, **options: Any) -> Array:
    raise TypeError(located("arrays are immutable, so x.sort() cannot work. Write x = sort(x)."))


def _compress(self: Array, condition: Any, *args: Any, **options: Any) -> Array:
    """The slices along an axis at which `condition` holds."""
    return xp.compress(condition, self, *args, **options)


def _contains(self: Array, value: Any) -> bool:
    return bool(xp.any(xp.equal(self, value)))


register_methods(
    {
        **{f"__{name}__": _unary(name, function) for name, function in _UNARY.items()},
        **{f"__{name}__": _binary(name, f) for name, f in (_BINARY | _COMPARISONS).items()},
        **{f"__r{name}__": _binary(name, f, reflected=True) for name, f in _BINARY.items()},
        **{f"__i{name}__": _augmented(name) for name in _BINARY},
        **{name: getattr(xp, name) for name in _METHODS},
        "__divmod__": lambda self, other: (self // other, self % other),
        "__rdivmod__": lambda self, other: (other // self, other % self),
        "__round__": _round,
        "__contains__": _contains,
        "__getitem__": get_item,
        "__array_ufunc__": dispatch.array_ufunc,
        "__array_function__": dispatch.array_function,
        "__array_namespace__": standard.array_namespace,
        "to_device": standard.to_device,
        "view": view,
        "compress": _compress,
        "reshape": _reshape,
        "transpose": _transpose,
        "flatten": lambda a, order="C": copied(xp.ravel(a, order)),
        "sort": _sort,
        "at": property(At, doc="Updates by index, as in `x.at[i].set(y)`."),
        "T": property(xp.transpose),
        "mT": property(xp.matrix_transpose),
        "real": property(lambda self: self if _is_python_integer(self) else xp.real(self)),
        "imag": property(xp.imag),
        "itemsize": property(lambda self: self.dtype.itemsize),
        "nbytes": property(lambda self: self.size * self.dtype.itemsize),
    }
)

for _name in dir(xp):
    _ufunc = getattr(np, _name, None)
    if isinstance(_ufunc, np.ufunc) and (_ufunc.nin, _ufunc.nout, _ufunc.signature) == (2, 1, None):
        give_methods(getattr(xp, _name))
