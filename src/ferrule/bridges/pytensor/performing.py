"""Running one node with PyTensor's own Python code, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.scalar import ScalarType

from ferrule.bridges.pytensor.generators import is_generator, unpack


def is_numeric(variable: Variable) -> bool:
    """Whether it is a tensor or a scalar, and not a generator, a slice or None."""
    return hasattr(variable.type, "dtype")


def performer(node: Apply) -> Callable[..., list[Any]]:
    # A copy, since a thunk leaves things on its node that would stop the function being pickled.
    inputs = [variable.type() for variable in node.inputs]
    outputs = [variable.type() for variable in node.outputs]
    storage: dict[Variable, list[Any]] = {variable: [None] for variable in inputs + outputs}
    computed = {variable: [True] for variable in storage}
    thunk = node.op.make_thunk(Apply(node.op, inputs, outputs), storage, computed, [], impl="py")

    def perform(*operands: np.ndarray) -> list[Any]:
        for variable, operand in zip(inputs, operands, strict=True):
            storage[variable][0] = _as_pytensor_has_it(variable, operand)
        try:
            thunk()
            return [storage[variable][0] for variable in outputs]
        finally:
            for cell in storage.values():
                cell[0] = None

    return perform


def _as_pytensor_has_it(variable: Variable, value: np.ndarray) -> object:
    if is_generator(variable):
        return unpack(value)
    if not is_numeric(variable):
        return value
    copy = np.array(value)  # The operation may work in place.
    return copy[()] if isinstance(variable.type, ScalarType) else copy
