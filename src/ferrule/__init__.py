"""Ferrule: differentiable array programs in which your own kernels are first-class.

Importing it loads arrays and `ferrule.numpy`. All else is loaded when it is first asked for.
"""

# ruff: noqa: F401

import os as _os
import sys as _sys
from typing import TYPE_CHECKING
from typing import Any as _Any

from ferrule import numpy
from ferrule.core import hooks as _hooks
from ferrule.core.array import Array, _unpickle_array
from ferrule.core.evaluate import eval_program
from ferrule.core.loading import load as _load
from ferrule.core.primitive import Primitive
from ferrule.core.source import named_scope
from ferrule.core.types import Linear, ShapedArray
from ferrule.core.version import VERSION as __version__
from ferrule.jitting import runner as _runner

if TYPE_CHECKING:
    from ferrule import flatten_util, lax, nn, random, tree, tree_util, typing
    from ferrule.conveniences import custom_gradient, devices, named_call
    from ferrule.effects import io_callback
    from ferrule.foreign import KernelError, primitive, pure_callback
    from ferrule.jitting.explanation import explain
    from ferrule.jitting.function import disable_jit, jit
    from ferrule.jitting.transfer import block_until_ready, device_get, device_put
    from ferrule.numpy.lenient import lenient_indexing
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

_MODULES = """
    bridges config custom_derivatives debug errors flatten_util foreign interpreters lax mpi nn
    random science scipy testing tree tree_util typing
""".split()  # noqa: SIM905
_NAMES_BY_HOME = {
    "conveniences": "custom_gradient default_backend device_count devices local_device_count "
    "local_devices named_call",
    "effects": "io_callback",
    "foreign": "KernelError primitive pure_callback",
    "jitting.explanation": "explain",
    "jitting.function": "disable_jit jit",
    "jitting.transfer": "block_until_ready device_get device_put",
    "numpy.lenient": "lenient_indexing",
    "transforms.checkpoint": "checkpoint",
    "transforms.custom": "custom_jvp custom_vjp",
    "transforms.derivatives": "grad jvp linear_transpose linearize value_and_grad vjp",
    "transforms.inspection": "ShapeDtypeStruct eval_shape make_program",
    "transforms.jacobians": "hessian jacfwd jacrev",
    "transforms.vmap": "vmap",
}
_HOMES = {name: home for home, names in _NAMES_BY_HOME.items() for name in names.split()}

__all__ = ["Array", "Linear", "Primitive", "ShapedArray", "eval_program", "named_scope", "numpy"]
# `mpi` needs an extra, so a star import must not ask for it.
__all__ += [name for name in (*_HOMES, *_MODULES) if name != "mpi"]


def __getattr__(name: str) -> _Any:
    if name in _MODULES:
        return _load(f"ferrule.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'ferrule' has no attribute {name!r}")
    value = globals()[name] = getattr(_load(f"ferrule.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_hooks.map_lanes = lambda *operation: _load("ferrule.control.example_loop").map_lanes(*operation)


def _end_job_before_first_use(*exception: _Any, report: _Any = _sys.excepthook) -> None:
    """A rank may fail before it has asked for `mpi`, while the others already wait for it."""
    _sys.excepthook = report
    if "mpi4py.MPI" in _sys.modules:
        _load("ferrule.mpi")  # which wraps the hook, to end the whole job
    _sys.excepthook(*exception)


if "PMI_RANK" in _os.environ or "PMIX_RANK" in _os.environ:  # set by MPI's launchers
    _sys.excepthook = _end_job_before_first_use
