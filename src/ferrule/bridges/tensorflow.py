"""`to_tensorflow`: a piece with a custom gradient. Eagerly, Ferrule's own compiler runs it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ferrule.bridges.tensorflow_graph import add_to_graph
from ferrule.extend import at_source, current_source
from ferrule.extend.embedding import (
    Bridge,
    Operand,
    Piece,
    UnsupportedTensorError,
    private_function,
    treat_as_library,
)

treat_as_library(tf)

# AutoGraph would rewrite the Python of `f`, and all of Ferrule's.
_unconverted = tf.autograph.experimental.do_not_convert
_is_any_watched = private_function(
    "tensorflow.python.eager.record:should_record_backprop", otherwise=False
)


def to_tensorflow(f: Callable[..., object]) -> Callable[..., Any]:
    by_mode = [_TensorFlowBridge(f) for _ in range(2)]

    @_unconverted
    @functools.wraps(f, updated=())
    def bridged(*args: object, **kwargs: object) -> object:
        bridge = by_mode[tf.executing_eagerly()]
        piece, tensors, out_tree = bridge.trace(_plain(args), _plain(kwargs))
        return out_tree.unflatten(_apply(piece, tensors))

    return bridged


def _plain(tree: object) -> Any:
    """A `tf.Module` wraps the lists, tuples and dicts that are its attributes."""
    if not tf.nest.is_nested(tree):
        return tree
    if isinstance(tree, Mapping):
        return {key: _plain(value) for key, value in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return tree.__class__(*map(_plain, tree))
    if isinstance(tree, (tuple, list)):
        return (tuple if isinstance(tree, tuple) else list)(map(_plain, tree))
    return tree


class _TensorFlowBridge(Bridge[tf.Tensor]):
    name = "to_tensorflow"
    tensor_types = (tf.Tensor, tf.Variable)
    dtype_advice = "Convert it with tf.cast"
    size_advice = "Fix it with tf.ensure_shape."

    def describe(self, leaf: object) -> Operand[tf.Tensor] | None:
        if isinstance(leaf, (tf.SparseTensor, tf.RaggedTensor)):
            raise UnsupportedTensorError(
                "is sparse or ragged, but to_tensorflow takes dense tensors. Make it dense."
            )
        if not tf.is_tensor(leaf) and not hasattr(leaf, "__tf_tensor__"):
            return None
        tensor = tf.convert_to_tensor(leaf)
        if tensor.shape.rank is None:
            raise UnsupportedTensorError(
                "has an unknown number of axes. Say how many with tf.ensure_shape."
            )
        return Operand(tensor, tensor.shape.as_list(), tensor.dtype.name)

    def from_numpy(self, values: np.ndarray) -> tf.Tensor:
        return tf.constant(values)

    def constant(self, tensor: tf.Tensor) -> np.ndarray:
        if isinstance(tensor, tf.Variable) or _is_any_watched([tensor]):
            raise self.closed_over("a variable, or a tensor that a tape is watching")
        if (values := tf.get_static_value(tensor)) is None:
            raise self.closed_over("a tensor of a graph")
        return np.asarray(values)

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        """A tape is on, so that `constant` notices a tensor computed from a variable."""
        return tf.GradientTape()


def _apply(piece: Piece, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    floating = piece.floating
    if not any(floating) or not any(piece.differentiable):
        return list(map(tf.stop_gradient, _run(piece, tensors)))
    # Nothing says whether a gradient will be taken, so values are saved only if they must be.
    forward, source = piece.saving(floating) if piece.effects else piece, current_source()
    watched = [_is_any_watched([x]) for x in tensors]
    if not tf.executing_eagerly():
        # The gradient of a branch or a loop can read only tensors of its own graph.
        tensors = list(map(tf.identity, tensors))

    @tf.custom_gradient
    def node(*operands: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., object]]:
        results = _run(forward, operands)
        context = [*operands, *map(tf.stop_gradient, forward.saved(results))]

        @_unconverted
        def backward(*gradients: tf.Tensor | None) -> list[tf.Tensor | None]:
            with at_source(source):
                return _gradients(
                    forward, watched, context, [*gradients, *[None] * forward.num_saved]
                )

        return results[: len(piece.output_types)], backward

    return list(node(*tensors))


def _run(piece: Piece, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    if tf.executing_eagerly():
        return list(map(tf.constant, piece.run(list(map(np.asarray, tensors)))))
    return add_to_graph(piece, tensors)


def _gradients(
    piece: Piece,
    watched: Sequence[bool],
    context: Sequence[tf.Tensor],
    gradients: Sequence[tf.Tensor | None],
) -> list[tf.Tensor | None]:
    """TensorFlow asks for the gradient by every operand, but a kernel may have it only by some.

    A missing derivative raises if a tape was watching its operand, or if there is none at all.
    Otherwise it is NaN: a graph's gradient is built before anyone says which parts are wanted, and
    None would mean zero.
    """
    # TensorFlow's gradients are the conjugates of Ferrule's cotangents.
    given = [
        tf.math.conj(tf.convert_to_tensor(gradient)) if gradient is not None and flag else None
        for gradient, flag in zip(gradients, piece.differentiable, strict=True)
    ]
    floating, possible = piece.floating, piece.with_derivative(given)
    varying = [p or (w and f) for p, w, f in zip(possible, watched, floating, strict=True)]
    cotangents = piece.vjp(_apply, context, given, varying if any(possible) else floating)
    return [
        tf.math.conj(cotangent) if cotangent is not None else _unknown(x) if flag else None
        for x, cotangent, flag in zip(context, cotangents, floating, strict=False)
    ]


def _unknown(like: tf.Tensor) -> tf.Tensor:
    return tf.zeros_like(like) * np.nan
