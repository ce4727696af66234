"""A piece in a TensorFlow graph: portable StableHLO if it can be, or else a call to Python."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.mlir.stablehlo import stablehlo
from tensorflow.compiler.tf2xla.python import xla

from ferrule.backends.xla.emit import NeedsHostError
from ferrule.backends.xla.status import STATUS, Check
from ferrule.bridges.pieces import Piece
from ferrule.bridges.portable import Portable, portable
from ferrule.bridges.private import private
from ferrule.bridges.tickets import run_on_arrays
from ferrule.bridges.unknown_sizes import evaluate, places_of_names
from ferrule.core.dims import Factor
from ferrule.core.errors import UndecidedDimensionError
from ferrule.core.source import located
from ferrule.core.types import ShapedArray
from ferrule.jitting.runner import contiguous
from ferrule.primitives.opaque import word_type

# The oldest forms that do all we need, so that as many versions as possible load a saved model.
_CALL_MODULE_VERSION, _STABLEHLO_VERSION = 9, "1.4.0"
# Stand for the index and the size in a message, which is worded before they are known.
_SOME_INDEX, _SOME_SIZE = 2**56, 2**52
_NEAR = 2**48

# These serve only to refuse in our words what TensorFlow would refuse in its own.
_is_for_xla = private("tensorflow.python.ops.control_flow_util:GraphOrParentsInXlaContext", False)
_is_being_saved = private("tensorflow.python.saved_model.save_context:in_save_context", False)


def run_on_host(piece: Piece, *values: Any) -> list[np.ndarray]:
    operands = [contiguous(np.asarray(x)) for x in values]
    places = places_of_names(piece.input_types).items()
    sizes = tuple((name, operands[number].shape[axis]) for name, ((number, axis), *_) in places)
    return run_on_arrays(piece.program, operands, sizes)


def add_to_graph(piece: Piece, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    if "portable" not in piece.derived:
        piece.derived["portable"] = _portable_or_obstacle(piece)
    form = piece.derived["portable"]
    with tf.name_scope("ferrule"):
        conditions = () if isinstance(form, str) else form.conditions
        with tf.control_dependencies(_size_checks(piece, tensors, conditions)):
            tensors = list(map(tf.identity, tensors))
        if isinstance(form, str):
            return _call_python(piece, tensors, form)
        return _call_module(piece, tensors, form)


def _portable_or_obstacle(piece: Piece) -> Portable | str:
    program = piece.program
    try:
        return portable(program, piece.name)
    except NeedsHostError as error:
        return (
            f"{piece.name} needs {error.primitive.name}, a kernel or callback that runs on the "
            "host. Give that a lowering into Ferrule's operations, with def_lowering."
        )
    except UndecidedDimensionError as error:
        return f"{piece.name} has an operation whose size XLA must know, but it is None: {error}"


def _shape(type: ShapedArray) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in type.shape]


def _call_module(piece: Piece, tensors: Sequence[tf.Tensor], form: Portable) -> list[tf.Tensor]:
    types, count = [*piece.output_types, *[STATUS] * bool(form.checks)], len(piece.output_types)
    results = xla.call_module(
        tensors,
        version=_CALL_MODULE_VERSION,
        module=stablehlo.serialize_portable_artifact_str(form.text, _STABLEHLO_VERSION),
        Tout=[tf.as_dtype(type.dtype) for type in types],
        Sout=list(map(_shape, types)),
        platforms=["CPU"],
        disabled_checks=[xla.call_module_disable_check_platform()],
    )
    assertions = [
        tf.Assert(
            tf.not_equal(results[-1][0], number),
            _complaint(check, results[-1][1], _size(check.size, piece, tensors)),
        )
        for check, number in form.checks.items()
    ]
    with tf.control_dependencies(assertions):
        return list(map(tf.identity, results[:count]))


def _complaint(check: Check, index: tf.Tensor, size: Any) -> list[Any]:
    """XLA compiles no operation on strings, so the numbers follow the text."""
    error = check.error(_SOME_INDEX, size if isinstance(size, int) else _SOME_SIZE)
    text = f"{type(error).__name__}: {error}"
    numbers: list[Any] = []
    for stand_in, name, value in ((_SOME_INDEX, "i", index), (_SOME_SIZE, "n", size)):
        # A message may shift its number, and hold it more than once.
        for digits in re.findall(r"\d+", text):
            if abs(offset := int(digits) - stand_in) < _NEAR and digits in text:
                label = name + str(len(numbers) // 2 or "")
                text = text.replace(digits, label)
                numbers += [f"{label} is", value + offset]
    return [text, *numbers]


def _call_python(piece: Piece, tensors: Sequence[tf.Tensor], obstacle: str) -> list[tf.Tensor]:
    graph = tf.compat.v1.get_default_graph()
    if _is_for_xla(graph):
        raise NotImplementedError(located(f"jit_compile=True cannot compile this: {obstacle}"))
    refusal = located(f"this function cannot be saved: {obstacle}")
    if _is_being_saved():  # saving traces the gradient, and does not look at its mark
        raise ValueError(refusal)
    if hasattr(graph, "mark_as_unsaveable"):
        graph.mark_as_unsaveable(refusal)
    dtypes = [tf.as_dtype(word_type(type).dtype) for type in piece.output_types]
    results = tf.numpy_function(
        lambda *values: list(map(np.array, run_on_host(piece, *values))) or None, tensors, dtypes
    )
    return [tf.ensure_shape(results[n], _shape(type)) for n, type in enumerate(piece.output_types)]


def _size(size: Any, piece: Piece, tensors: Sequence[tf.Tensor]) -> Any:
    def value_of(factor: Factor) -> Any:
        if factor.kind == "name":
            number, axis = places_of_names(piece.input_types)[factor.text][0]
            return tf.shape(tensors[number], tf.int64)[axis]
        a, *b = (tf.cast(evaluate(x, value_of), tf.int64) for x in factor.operands)
        if factor.kind == "quotient":
            return a // tf.maximum(b[0], 1) * tf.sign(b[0])
        return tf.maximum(a, 0) if factor.kind == "positive" else 0

    return evaluate(size, value_of)


def _size_checks(
    piece: Piece, tensors: Sequence[tf.Tensor], conditions: Sequence[Factor]
) -> list[Any]:
    assertions = [
        tf.Assert(_size(condition.operands[0], piece, tensors) >= 0, [condition.complaint])
        for condition in conditions
    ]
    for places in places_of_names(piece.input_types).values():
        if len(places) > 1:
            sizes = tf.stack([tf.shape(tensors[number])[axis] for number, axis in places])
            text = located(f"{piece.name} needs these sizes of its arguments to be equal:")
            assertions.append(tf.Assert(tf.reduce_all(sizes == sizes[0]), [text, sizes]))
    return assertions
