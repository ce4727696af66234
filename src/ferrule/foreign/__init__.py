"""Primitives made in one step from code that you already have: Python, C, C++, Fortran, CUDA."""

from ferrule import pure_callback
from ferrule.foreign.cuda_kernels import cuda
from ferrule.foreign.machine_code import KernelError
from ferrule.foreign.parameters import Handle
from ferrule.foreign.python_kernels import primitive
from ferrule.foreign.routines import c, cpp, fortran, library

__all__ = [
    "Handle",
    "KernelError",
    "c",
    "cpp",
    "cuda",
    "fortran",
    "library",
    "primitive",
    "pure_callback",
]
