"""A piece in a TensorFlow graph: portable StableHLO if it can be, or else a call to Python."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import tensorflow as tf

from ferrule import ShapedArray
from ferrule.errors import located
from ferrule.extend.embedding import (
    Assertion,
    NotPortableError,
    Piece,
    StableHloModule,
    private_function,
)

# The oldest forms that do all we need, so that as many versions as possible load a saved model.
_CALL_MODULE_VERSION, _STABLEHLO_VERSION = 9, "1.4.0"

# These serve only to refuse in our words what TensorFlow would refuse in its own.
_is_for_xla = private_function(
    "tensorflow.python.ops.control_flow_util:GraphOrParentsInXlaContext", False
)
_is_being_saved = private_function(
    "tensorflow.python.saved_model.save_context:in_save_context", False
)


def add_to_graph(piece: Piece, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    if "stablehlo" not in piece.derived:
        piece.derived["stablehlo"] = _module_or_obstacle(piece)
    module = piece.derived["stablehlo"]
    with tf.name_scope("ferrule"):
        assertions = [_equal_sizes(piece, tensors, places) for places in piece.equal_sizes]
        if isinstance(module, str):
            return _call_python(piece, _after(assertions, tensors), module)
        assertions += module.preconditions(functools.partial(_size, tensors))
        return _call_module(module, _after(assertions, tensors), len(piece.output_types))


def _module_or_obstacle(piece: Piece) -> StableHloModule | str:
    try:
        _private_modules()
    except ImportError as error:
        return f"TensorFlow {tf.__version__} lacks a module that embeds StableHLO ({error})."
    try:
        return StableHloModule(piece)
    except NotPortableError as error:
        return str(error)


def _private_modules() -> tuple[ModuleType, ModuleType]:
    from tensorflow.compiler.mlir.stablehlo import stablehlo
    from tensorflow.compiler.tf2xla.python import xla

    return stablehlo, xla


def _after(assertions: Sequence[Assertion], tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """`tensors`, which can be read only once the assertions have held."""
    with tf.control_dependencies([tf.Assert(holds, message) for holds, message in assertions]):
        return list(map(tf.identity, tensors))


def _size(tensors: Sequence[tf.Tensor], number: int, axis: int) -> tf.Tensor:
    return tf.shape(tensors[number], tf.int64)[axis]


def _equal_sizes(
    piece: Piece, tensors: Sequence[tf.Tensor], places: Sequence[tuple[int, int]]
) -> Assertion:
    sizes = tf.stack([_size(tensors, *place) for place in places])
    text = located(f"{piece.name} needs these sizes of its arguments to be equal:")
    return Assertion(tf.reduce_all(sizes == sizes[0]), [text, sizes])


def _shape(type: ShapedArray) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in type.shape]


def _call_module(
    module: StableHloModule, tensors: Sequence[tf.Tensor], count: int
) -> list[tf.Tensor]:
    stablehlo, xla = _private_modules()
    results = xla.call_module(
        tensors,
        version=_CALL_MODULE_VERSION,
        module=stablehlo.serialize_portable_artifact_str(module.text, _STABLEHLO_VERSION),
        Tout=[tf.as_dtype(type.dtype) for type in module.output_types],
        Sout=list(map(_shape, module.output_types)),
        platforms=["CPU"],
        disabled_checks=[xla.call_module_disable_check_platform()],
    )
    assertions = module.postconditions(results, functools.partial(_size, tensors))
    return _after(assertions, results[:count])


def _call_python(piece: Piece, tensors: Sequence[tf.Tensor], obstacle: str) -> list[tf.Tensor]:
    graph = tf.compat.v1.get_default_graph()
    if _is_for_xla(graph):
        raise NotImplementedError(located(f"jit_compile=True cannot compile this: {obstacle}"))
    refusal = located(f"this function cannot be saved: {obstacle}")
    if _is_being_saved():  # saving traces the gradient, and does not look at its mark
        raise ValueError(refusal)
    if hasattr(graph, "mark_as_unsaveable"):
        graph.mark_as_unsaveable(refusal)
    dtypes = [tf.as_dtype(type.dtype) for type in piece.output_types]
    results = tf.numpy_function(
        lambda *values: list(map(np.array, piece.run(list(map(np.asarray, values))))) or None,
        tensors,
        dtypes,
    )
    return [tf.ensure_shape(results[n], _shape(type)) for n, type in enumerate(piece.output_types)]
