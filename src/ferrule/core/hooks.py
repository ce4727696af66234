"""What lower layers need from higher ones, filled in when `ferrule` is imported.

The operators of `Array` come the same way, through `array.register_methods`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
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

# Gives `operate(name, x, a, reflected)`, for an operator between a tracer and SciPy's sparse array.
sparse_operators: Callable[[], Callable[..., Any]]

# Settings that change what a function traces to. `jit` keeps a program for each of their values.
trace_settings: list[ContextVar[Any]] = []
