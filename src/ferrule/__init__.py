"""Ferrule: differentiable array programs in which your own kernels are first-class.

Importing it loads arrays and `ferrule.numpy`. All else is loaded when it is first asked for,
so type checkers read `__init__.pyi`.
"""

# ruff: noqa: F401

import os as _os
import sys as _sys
from typing import Any as _Any

from ferrule import numpy
from ferrule.core import hooks as _hooks
from ferrule.core.array import Array, _unpickle_array
from ferrule.core.evaluate import eval_program
from ferrule.core.primitive import Primitive
from ferrule.core.source import named_scope
from ferrule.core.types import Linear, ShapedArray
from ferrule.jitting import runner as _runner
from ferrule.system import VERSION as __version__
from ferrule.system.loading import load as _load

_MODULES = """
    bridges config custom_derivatives debug errors export extend flatten_util foreign interpreters
    lax mpi nn ops random science scipy testing tree tree_util typing
""".split()  # noqa: SIM905
_NAMES_BY_HOME = {
    "callbacks": "io_callback pure_callback",
    "foreign": "KernelError primitive",
    "frontends.python": "imperative",
    "jitting.explanation": "explain",
    "jitting.function": "disable_jit jit",
    "jitting.transfer": "block_until_ready default_backend device_count device_get device_put "
    "devices local_device_count local_devices",
    "numpy.lenient": "lenient_indexing",
    "scipy.sparse.jacobians": "sparse_hessian sparse_jacobian",
    "transforms.checkpoint": "checkpoint remat",
    "transforms.custom.functions": "custom_gradient custom_jvp custom_vjp",
    "transforms.derivatives": "grad jvp linear_transpose linearize value_and_grad vjp",
    "transforms.inspection": "ShapeDtypeStruct eval_shape make_program named_call",
    "transforms.jacobians": "hessian jacfwd jacobian jacrev",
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


_hooks.map_examples = lambda *operation: _load("ferrule.control.example_loop").map_examples(
    *operation
)
_hooks.lower_small = lambda *operands, **params: _load(
    "ferrule.backends.cpu.library.small.calls"
).lower_small(*operands, **params)
_hooks.reword_error = lambda error: _load("ferrule.numpy.advice").reworded(error)
_hooks.sparse_matrices = lambda: _load("ferrule.scipy.sparse.matrices")


def _end_job_before_first_use(*exception: _Any, report: _Any = _sys.excepthook) -> None:
    """A rank may fail before it has asked for `mpi`, while the others already wait for it."""
    _sys.excepthook = report
    if "mpi4py.MPI" in _sys.modules:
        _load("ferrule.mpi")  # which wraps the hook, to end the whole job
    _sys.excepthook(*exception)


if "PMI_RANK" in _os.environ or "PMIX_RANK" in _os.environ:  # set by MPI's launchers
    _sys.excepthook = _end_job_before_first_use
