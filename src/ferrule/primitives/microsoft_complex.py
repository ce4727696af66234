"""Eager complex functions on Windows, where NumPy's are those of Microsoft's C library.

Those overflow on the way, mistake infinities and subnormals, and lose the real part of a logarithm
near the unit circle. Such elements are computed again, by the formulas that compiled code uses.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import numpy as np

from ferrule.core.array import HostArray
from ferrule.core.trace import EAGER, active_trace
from ferrule.primitives import transcendental
from ferrule.primitives.arithmetic import sqrt
from ferrule.primitives.complex_functions import on_arrays

_NAMES = "exp log log2 log10 sin cos tan sinh cosh tanh acosh"
_LEAST_USUAL, _MOST_USUAL = 1e-11, 40

Function = Callable[[np.ndarray], np.ndarray]


def mended(name: str, numpys: Function) -> Function:
    def function(z: np.ndarray) -> np.ndarray:
        if z.dtype.kind != "c":
            return numpys(z)
        result, is_usual = np.array(numpys(z)), np.ones(z.shape, bool)
        for size in (abs(z.real), abs(z.imag)):
            is_usual &= (size < _MOST_USUAL) & ((size > _LEAST_USUAL) | (size == 0))
        if name.startswith("log"):
            is_usual &= abs(result.real) > 1
        if not is_usual.all():
            token = active_trace.set(EAGER)  # a trace may be folding constants
            try:
                result[~is_usual] = np.asarray(on_arrays(name)(HostArray(z[~is_usual])))
            finally:
                active_trace.reset(token)
        return result

    return function


if sys.platform == "win32":
    for _each in (sqrt, *(getattr(transcendental, name) for name in _NAMES.split())):
        _each.def_impl(mended(_each.name, _each.rules["impl"]))
