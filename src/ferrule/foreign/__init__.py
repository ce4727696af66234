"""Primitives made in one step from code that you already have: Python, Numba, C, C++, CUDA."""

from ferrule import pure_callback
from ferrule.foreign.cuda_kernels import cuda
from ferrule.foreign.machine_code import KernelError, c, cpp, library
from ferrule.foreign.parameters import Handle
from ferrule.foreign.python_kernels import primitive

__all__ = ["Handle", "KernelError", "c", "cpp", "cuda", "library", "primitive", "pure_callback"]
