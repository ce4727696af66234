"""Finds BLAS routines in SciPy, which publishes their addresses for Cython's use."""

from __future__ import annotations

import ctypes

import numpy as np
from numpy.typing import DTypeLike

_GEMM_NAMES = {"float32": "sgemm", "float64": "dgemm"}

# Prototypes of our own: those of `ctypes.pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def gemm_address(dtype: DTypeLike) -> int:
    """The address of `gemm(transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)`.

    As in Fortran, matrices are column-major, integers have 32 bits, and every argument is a
    pointer.
    """
    from scipy.linalg import cython_blas

    name = np.dtype(dtype).name
    if name not in _GEMM_NAMES:
        raise TypeError(f"gemm needs float32 or float64, not {name}")
    capsule = cython_blas.__pyx_capi__[_GEMM_NAMES[name]]
    return _capsule_pointer(capsule, _capsule_name(capsule))
