"""Ferrule functions for use in JAX, PyTorch, TensorFlow and PyTensor, and JAX's for Ferrule.

No framework is imported until its bridge is called.
"""

from __future__ import annotations

from collections.abc import Callable as _Callable
from contextlib import AbstractContextManager as _ContextManager
from types import ModuleType as _ModuleType
from typing import Any as _Any

from ferrule.bridges.jaxprs.report import Report as _Report
from ferrule.extend import load_module as _load_module

__all__ = [
    "accelerate",
    "accelerated",
    "from_jax",
    "pytensor_mode",
    "to_jax",
    "to_tensorflow",
    "to_torch",
]


def accelerate(f: _Callable[..., object] | None = None, /, **options: object) -> _Any:
    """`jax.jit(f, **options)`, compiled by Ferrule. What cannot be is left to XLA, with a warning.

    Without `f` it gives a decorator.

    >>> import jax.numpy as jnp
    >>> from ferrule.bridges import accelerate
    >>> print(accelerate(lambda x: jnp.sum(x * x))(jnp.arange(4.0)))
    14.0
    """
    if f is None:
        return lambda f: accelerate(f, **options)
    return _bridge("accelerate", "jax", "JAX", "jaxprs.accelerating").accelerate(f, **options)


def accelerated() -> _ContextManager[_Report]:
    """Inside this `with`, Ferrule compiles every `jax.jit` that is not tiny, in libraries too.

    It gives a report: `compiled` lists names, and `left_to_xla` maps the others to a reason.
    """
    return _bridge("accelerated", "jax", "JAX", "jaxprs.accelerating").accelerated()


def from_jax(f: _Callable[..., object]) -> _Callable[..., _Any]:
    """The JAX function `f` as a Ferrule function, which keeps its custom derivative rules.

    >>> import jax.numpy as jnp, ferrule
    >>> print(ferrule.grad(ferrule.bridges.from_jax(jnp.square))(3.0))
    6.0
    """
    return _bridge("from_jax", "jax", "JAX", "jaxprs.importing").from_jax(f)


def to_jax(f: _Callable[..., object]) -> _Callable[..., _Any]:
    """`f` as a function of JAX arrays, which JAX can compile, differentiate and batch."""
    return _bridge("to_jax", "jax", "JAX").to_jax(f)


def to_torch(f: _Callable[..., object]) -> _Callable[..., _Any]:
    """`f` as a function of CPU tensors, for autograd, `torch.func` and `torch.compile`."""
    return _bridge("to_torch", "torch", "PyTorch").to_torch(f)


def to_tensorflow(f: _Callable[..., object]) -> _Callable[..., _Any]:
    """`f` as a function of tensors, for `tf.function`, `GradientTape` and SavedModels."""
    return _bridge("to_tensorflow", "tensorflow", "TensorFlow").to_tensorflow(f)


# Without this, inside a `tf.function` AutoGraph would rewrite it and all that it calls.
to_tensorflow.autograph_info__ = None  # type: ignore[attr-defined]


def pytensor_mode() -> _Any:
    """A mode for `pytensor.function(..., mode=...)` that compiles the graph with Ferrule."""
    return _bridge("pytensor_mode", "pytensor", "PyTensor").pytensor_mode()


def _bridge(function: str, package: str, framework: str, module: str = "") -> _ModuleType:
    """The bridge to `package`, which is also the name of its extra."""
    try:
        __import__(package)
    except ImportError as error:
        raise ImportError(
            f'ferrule.bridges.{function} needs {framework}. Run pip install "ferrule[{package}]".'
        ) from error
    return _load_module(f"ferrule.bridges.{module or package}")
