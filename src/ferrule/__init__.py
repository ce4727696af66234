"""Ferrule: differentiable array programs in which your own kernels are first-class."""

from ferrule import lax, nn, numpy, random, typing
from ferrule.core.array import Array
from ferrule.core.array import _unpickle_array as _unpickle_array
from ferrule.core.evaluate import eval_program
from ferrule.core.primitive import Primitive
from ferrule.core.source import named_scope
from ferrule.core.types import Linear, ShapedArray

__all__ = [
    "Array",
    "Linear",
    "Primitive",
    "ShapedArray",
    "eval_program",
    "lax",
    "named_scope",
    "nn",
    "numpy",
    "random",
    "typing",
]
