"""`to_tensorflow`: a piece with a custom gradient. Eagerly, Ferrule's own compiler runs it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ferrule.arguments import wraps
from ferrule.bridges.calls import Framework, Operand, Unfit, closed_over, lacking
from ferrule.bridges.pieces import Piece
from ferrule.bridges.private import private
from ferrule.bridges.tensorflow_graph import add_to_graph, run_on_host
from ferrule.bridges.unknown_sizes import UNKNOWN, BridgedWithUnknowns
from ferrule.core.flags import Flags, marked, spread
from ferrule.core.guests import admitting
from ferrule.core.source import at_source, current_source, treat_as_library
from ferrule.core.types import ShapedArray, as_dtype

treat_as_library(tf)

# AutoGraph would rewrite the Python of `f`, and all of Ferrule's.
_unconverted = tf.autograph.experimental.do_not_convert
_is_any_watched = private("tensorflow.python.eager.record:should_record_backprop", otherwise=False)


def to_tensorflow(f: Callable[..., Any]) -> Callable[..., Any]:
    framework = Framework("to_tensorflow", _describe, tf.constant, _tracing)
    by_mode = [BridgedWithUnknowns(framework, f) for _ in range(2)]

    @_unconverted
    @wraps(f)
    def bridged(*args: Any, **kwargs: Any) -> Any:
        staged = by_mode[tf.executing_eagerly()]
        piece, tensors, out_tree = staged.call(_plain(args), _plain(kwargs))
        return out_tree.unflatten(_apply(piece, tensors))

    return bridged


def _plain(tree: Any) -> Any:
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


def _describe(leaf: Any) -> Operand | None:
    if isinstance(leaf, (tf.SparseTensor, tf.RaggedTensor)):
        raise Unfit("is sparse or ragged, but to_tensorflow takes dense tensors. Make it dense.")
    if not tf.is_tensor(leaf) and not hasattr(leaf, "__tf_tensor__"):
        return None
    tensor = tf.convert_to_tensor(leaf)
    try:
        dtype = as_dtype(tensor.dtype.as_numpy_dtype)
    except TypeError:
        raise lacking(tensor.dtype.name, "tf.cast") from None
    if tensor.shape.rank is None:
        raise Unfit("has an unknown number of axes. Say how many with tf.ensure_shape.")
    return Operand(tensor, ShapedArray([UNKNOWN if n is None else n for n in tensor.shape], dtype))


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """The trace serves later calls too, so what comes from a variable must show it even now."""
    with tf.GradientTape(), admitting((tf.Tensor, tf.Variable), _constant):
        yield


def _constant(tensor: Any) -> np.ndarray:
    if isinstance(tensor, tf.Variable) or _is_any_watched([tensor]):
        raise closed_over("to_tensorflow", "a variable, or a tensor that a tape is watching")
    if (values := tf.get_static_value(tensor)) is None:
        raise closed_over("to_tensorflow", "a tensor of a graph")
    return np.asarray(values)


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
    def node(*operands: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        results = _run(forward, operands)
        context = [*operands, *map(tf.stop_gradient, forward.saved(results))]

        @_unconverted
        def backward(*gradients: Any) -> list[tf.Tensor | None]:
            with at_source(source):
                return _pull(forward, watched, context, [*gradients, *[None] * forward.num_saved])

        return results[: len(piece.output_types)], backward

    return list(node(*tensors))


def _run(piece: Piece, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    if tf.executing_eagerly():
        return list(map(tf.constant, run_on_host(piece, *tensors)))
    return add_to_graph(piece, tensors)


def _pull(
    piece: Piece, watched: Flags, context: Sequence[tf.Tensor], gradients: Sequence[Any]
) -> list[tf.Tensor | None]:
    """A missing derivative raises if a tape was watching its operand. If not, it is NaN, since
    a graph's gradient is built before anyone says which parts are wanted, and None would be zero.
    """
    floating = piece.floating
    given = [g is not None and d for g, d in zip(gradients, piece.differentiable, strict=True)]
    possible = _with_derivative(piece, given)
    varying = [p or (w and f) for p, w, f in zip(possible, watched, floating, strict=True)]
    # TensorFlow's gradients are the conjugates of Ferrule's cotangents.
    cotangents = [tf.math.conj(tf.convert_to_tensor(g)) for g in marked(gradients, given)]
    shares = map(tf.math.conj, _apply(piece.pull(varying, given), [*context, *cotangents]))
    return [
        tf.zeros_like(x) * np.nan if share is None and wanted else share
        for x, share, wanted in zip(context, spread(shares, varying), floating, strict=False)
    ]


def _with_derivative(piece: Piece, given: Flags) -> Flags:
    """TensorFlow asks for the gradient by every operand, but a kernel may have it only by some."""

    def has_derivative(varying: Flags) -> bool:
        try:
            return piece.pull(varying, given).program is not None
        except NotImplementedError:
            return False

    key, floating = ("with derivative", *given), piece.floating
    if key not in piece.derived:
        varying = floating
        if not has_derivative(floating):
            every = range(len(floating))
            varying = [floating[n] and has_derivative([m == n for m in every]) for n in every]
        piece.derived[key] = varying if any(varying) else floating
    return piece.derived[key]
