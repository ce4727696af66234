"""What NumPy's own functions do with an `Array`.

Given a traced value, one that `ferrule.numpy` also has is traced. Otherwise NumPy is handed the
values, and gives its usual result.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.core.trace import Tracer
from ferrule.system.loading import load

# NumPy calls these for `ndarray * x`, which should be an `Array` just as `x * ndarray` is.
_OPERATORS = frozenset(
    """
    add subtract multiply divide floor_divide remainder divmod power matmul bitwise_and bitwise_or
    bitwise_xor left_shift right_shift equal not_equal less less_equal greater greater_equal
    """.split()  # noqa: SIM905
)
HOW_TO_WRITE = (
    "Make the array with ferrule.numpy, and write y = y.at[i].set(x) for y[i] = x, and y = y + x "
    "for y += x; or leave the code as it is, and wrap the function in ferrule.imperative."
)


def _leaves(value: object) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _any_traced(args: Sequence[object], keywords: dict[str, Any]) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in _leaves([args, list(keywords.values())]))


def _counterpart(module: str | None, name: str) -> Callable[..., Any] | None:
    if module not in ("numpy", "numpy.linalg", "numpy.fft"):
        return None
    namespace = load(f"ferrule.{module}")
    return getattr(namespace, name) if name in namespace.__all__ else None


def _in_numpy(
    function: Callable[..., Any], name: str, args: Sequence[object], keywords: dict[str, Any]
) -> Any:
    purpose = name if name.startswith("scipy.") else f"{name}, which ferrule.numpy does not have,"

    def values(x: object) -> Any:
        if isinstance(x, Array):
            return x._constant(purpose).view()
        if isinstance(x, (list, tuple)) and any(isinstance(leaf, Array) for leaf in _leaves(x)):
            return (list if isinstance(x, list) else tuple)(map(values, x))
        return x

    return function(*values(args), **{keyword: values(x) for keyword, x in keywords.items()})


def array_ufunc(self: Array, ufunc: np.ufunc, method: str, *inputs: object, **keywords: Any) -> Any:
    written = [*keywords.get("out", ()), *(inputs[:1] if method == "at" else ())]
    if any(isinstance(x, Array) for x in written):
        raise TypeError(
            located("arrays are immutable, so NumPy cannot write to one. Use the result, or .at[].")
        )
    name = ufunc.__name__
    is_numpys = getattr(np, name, None) is ufunc
    if is_numpys and any(x is not None for x in written) and _any_traced(inputs, {}):
        raise TypeError(
            located(f"{name} cannot write a traced value into a NumPy array. {HOW_TO_WRITE}")
        )
    if is_numpys and method == "__call__" and (function := _counterpart("numpy", name)):
        first = inputs[0]
        on_the_left = isinstance(first, (np.ndarray, np.generic)) and first.dtype.kind in "biufc"
        if _any_traced(inputs, keywords) or (on_the_left and name in _OPERATORS and not keywords):
            return function(*inputs, **keywords)
    ours = getattr(_counterpart("numpy", name), method, None) if is_numpys else None
    if ours is not None and _any_traced(inputs, keywords):
        return ours(*inputs, **keywords)
    called = name if method == "__call__" else f"{name}.{method}"
    if not is_numpys and getattr(sys.modules.get("scipy.special"), name, None) is ufunc:
        called = f"scipy.special.{name}"
    return _in_numpy(getattr(ufunc, method), called, inputs, keywords)


def array_function(
    self: Array,
    function: Callable[..., Any],
    types: Iterable[type],
    args: Sequence[object],
    keywords: dict[str, Any],
) -> Any:
    ours = _counterpart(function.__module__, function.__name__)
    if ours is not None and _any_traced(args, keywords):
        return ours(*args, **keywords)
    # The undecorated function does not dispatch again on an Array that is held in some other way.
    plain = getattr(function, "_implementation", function)
    return _in_numpy(plain, f"{function.__module__}.{function.__name__}", args, keywords)


def tracer_to_numpy(
    self: Tracer, dtype: DTypeLike | None = None, copy: bool | None = None
) -> np.ndarray:
    """`__array__`, which lets an operator of SciPy's sparse arrays give way to the tracer's own.

    Those ignore `__array_priority__`. They give way only to what converts to one Python object.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__package__") == "scipy.sparse":
        if frame.f_code.co_name in ("__matmul__", "__mul__", "__truediv__"):
            return np.array(None, object)
        frame = frame.f_back
    return Array.__array__(self, dtype, copy)
