"""Random variables, drawn by NumPy from the generator's state, so the streams are PyTensor's."""

from __future__ import annotations

from typing import Any

import numpy as np
from pytensor.graph.basic import Apply

import ferrule
from ferrule.bridges.pytensor.generators import pack, unpack
from ferrule.bridges.pytensor.host import inferred_shapes, on_host
from ferrule.bridges.pytensor.rules import Translation, builder
from ferrule.bridges.pytensor.values import Value, known_shape

builder("DefaultGeneratorMakerOp")(lambda node: on_host(node, infer=False))


@builder("RandomVariable")
def _random_variable(node: Apply) -> Translation:
    dtype = node.outputs[1].dtype
    generator = None  # Making one takes longer than most draws.

    def translation(state: Value, given: Value | None, *parameters: Value) -> list[Value]:
        size = None if given is None else known_shape(given)
        given = None if size is None else np.array(size, np.int64)
        operands: list[Any] = [state, given, *parameters]
        shapes = inferred_shapes(node, operands)
        if shapes is None:
            return on_host(node, infer=False)(*operands)

        def draw(state: np.ndarray, *parameters: np.ndarray) -> list[np.ndarray]:
            nonlocal generator
            generator = unpack(state, generator)
            values = np.asarray(node.op.rng_fn(generator, *parameters, size), dtype)
            return [pack(generator, len(state)), values]

        types = [state, ferrule.ShapeDtypeStruct(shapes[0], dtype)]
        return ferrule.pure_callback(draw, types, state, *parameters)

    return translation
