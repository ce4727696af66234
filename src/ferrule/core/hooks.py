"""What lower layers need from higher ones, filled in when `ferrule` is imported.

The operators of `Array` come the same way, through `array.register_methods`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

# Makes a weak integer scalar of a symbolic size, so that `x / x.shape[0]` works.
dimension_as_array: Callable[[Any], Any]

# By back end, `run(program, operands) -> results`: it compiles and runs a loop or a call
# that is met outside any trace.
program_runners: dict[str, Callable[..., Any]] = {}

# `map_examples(primitive, operands, axes, params, batch) -> (results, axes)` batches an operation
# by running it in a loop, once for each example that is on.
map_examples: Callable[..., Any]

# The lowering of `small_p`, which calls machine code that the CPU back end writes.
lower_small: Callable[..., Any]

# Gives the module for SciPy's sparse arrays as operands of tracers and as arguments of `jit`.
sparse_matrices: Callable[[], ModuleType]

# Gives a better message for a `ConcretizationError`, or None.
reword_error: Callable[[Any], str | None]

# Settings that change what a function traces to. `jit` keeps a program for each of their values.
trace_settings: list[ContextVar[Any]] = []


def is_scipy_sparse(value: object) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)
