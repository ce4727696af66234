"""Ferrule: differentiable array programs in which your own kernels are first-class."""

import importlib as _importlib

from ferrule import flatten_util, lax, nn, numpy, random, tree, tree_util, typing
from ferrule.core.array import Array
from ferrule.core.array import _unpickle_array as _unpickle_array
from ferrule.core.evaluate import eval_program
from ferrule.core.primitive import Primitive
from ferrule.core.source import named_scope
from ferrule.core.types import Linear, ShapedArray
from ferrule.core.version import VERSION as __version__  # noqa: F401
from ferrule.jitting.function import disable_jit, jit
from ferrule.jitting.transfer import block_until_ready, device_get, device_put
from ferrule.transforms.checkpoint import checkpoint
from ferrule.transforms.custom import custom_jvp, custom_vjp
from ferrule.transforms.derivatives import (
    grad,
    jvp,
    linear_transpose,
    linearize,
    value_and_grad,
    vjp,
)
from ferrule.transforms.inspection import ShapeDtypeStruct, eval_shape, make_program
from ferrule.transforms.jacobians import hessian, jacfwd, jacrev
from ferrule.transforms.vmap import vmap

__all__ = [
    "Array",
    "Linear",
    "Primitive",
    "ShapeDtypeStruct",
    "ShapedArray",
    "block_until_ready",
    "checkpoint",
    "custom_jvp",
    "custom_vjp",
    "device_get",
    "device_put",
    "disable_jit",
    "eval_program",
    "eval_shape",
    "flatten_util",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "lax",
    "linear_transpose",
    "linearize",
    "make_program",
    "named_scope",
    "nn",
    "numpy",
    "random",
    "tree",
    "tree_util",
    "typing",
    "value_and_grad",
    "vjp",
    "vmap",
]

# What most programs never use is imported when it is first asked for.
_LAZY_MODULES = ("config", "debug", "foreign", "interpreters", "mpi", "scipy", "testing")
_LAZY_NAMES = {
    "io_callback": "effects",
    "explain": "jitting.explanation",
    "KernelError": "foreign",
    "primitive": "foreign",
    "pure_callback": "foreign",
    "lenient_indexing": "numpy.lenient",
    "custom_gradient": "conveniences",
    "named_call": "conveniences",
    "devices": "conveniences",
}


def __getattr__(name: str) -> object:
    if name in _LAZY_MODULES:
        return _importlib.import_module(f"ferrule.{name}")
    if name in _LAZY_NAMES:
        return getattr(_importlib.import_module(f"ferrule.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
