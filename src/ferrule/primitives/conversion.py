"""Changes of dtype, and the parts of complex numbers. `elementwise` has the two that it binds.

Transposes pair a cotangent with a tangent by `real(g * t)`, with no conjugate, as JAX's do.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.core.types import complex_dtype, real_dtype
from ferrule.primitives.arithmetic import neg
from ferrule.primitives.checks import FLOAT, REAL
from ferrule.primitives.elementwise import Elementwise, convert_element_type_p, real
from ferrule.primitives.logic import ne


def convert(x: Array, dtype: np.dtype[Any]) -> Array:
    """`x.astype(dtype)`. A real dtype keeps only the real part."""
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = ne(x, 0) if dtype.kind == "b" else real(x)
    return x if x.dtype == dtype else convert_element_type_p(x, new_dtype=dtype)


def bitcast(x: Array, dtype: np.dtype[Any]) -> Array:
    """The bits of `x`, read as another real dtype of the same width."""
    return x if x.dtype == dtype else bitcast_convert_type_p(x, new_dtype=dtype)


def _bitcast_dtype(dtype: np.dtype[Any], *, new_dtype: np.dtype[Any]) -> np.dtype[Any]:
    if new_dtype.itemsize != dtype.itemsize or new_dtype.kind not in REAL:
        raise TypeError(
            located(f"{dtype} cannot be read as {new_dtype}. Choose a real dtype of its width.")
        )
    return new_dtype


bitcast_convert_type_p = Elementwise(
    "bitcast", lambda x, *, new_dtype: x.view(new_dtype), REAL, None, result=_bitcast_dtype
)


def _make_complex(re: np.ndarray, im: np.ndarray) -> np.ndarray:
    result = np.empty(re.shape or im.shape, complex_dtype(re.dtype))
    result.real, result.imag = re, im
    return result


imag: Elementwise = Elementwise(
    "imag", np.imag, "c", lambda t, z, x: imag(t), result=real_dtype
).linear(lambda g, x: make_complex(0, neg(g)))

conj: Elementwise = Elementwise("conj", np.conj, "c", lambda t, z, x: conj(t)).linear(
    lambda g, x: conj(g)
)

make_complex: Elementwise = Elementwise(
    "complex",
    _make_complex,
    FLOAT,
    lambda t, z, re, im: make_complex(t, 0),
    lambda t, z, re, im: make_complex(0, t),
    result=complex_dtype,
).linear(lambda g, re, im: convert(g, re.dtype), lambda g, re, im: convert(neg(imag(g)), im.dtype))
