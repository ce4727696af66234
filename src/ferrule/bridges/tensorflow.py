"""`to_tensorflow`: a piece with a custom gradient. Eagerly, Ferrule's own compiler runs it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ferrule.backends.xla.emit import tracing_for_xla
from ferrule.bridges.calls import Operand, Unfit, lacking
from ferrule.bridges.pieces import Piece
from ferrule.bridges.tensorflow_graph import add_to_graph, run_on_host
from ferrule.bridges.unknown_sizes import UNKNOWN, BridgedWithUnknowns
from ferrule.core.source import at_source, current_source
from ferrule.core.types import ShapedArray, as_dtype, is_inexact
from ferrule.transforms.arguments import wraps
from ferrule.transforms.flags import Flags, marked, spread

_unconverted = tf.autograph.experimental.do_not_convert


def to_tensorflow(f: Callable[..., Any]) -> Callable[..., Any]:
    by_mode = [BridgedWithUnknowns("to_tensorflow", f, _describe, tf.constant) for _ in range(2)]

    @wraps(f)
    def bridged(*args: Any, **kwargs: Any) -> Any:
        with _tracing():
            staged = by_mode[tf.executing_eagerly()]
            piece, tensors, out_tree = staged.call(_plain(args), _plain(kwargs))
            return out_tree.unflatten(_apply(piece, tensors))

    # AutoGraph would rewrite the Python of `f`, and all of Ferrule's.
    bridged.autograph_info__ = None  # type: ignore[attr-defined]
    return bridged


def _tracing() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if tf.executing_eagerly() else tracing_for_xla()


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


def _apply(piece: Piece, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    floating = [is_inexact(type.dtype) for type in piece.input_types]
    if not any(floating) or not any(piece.differentiable):
        return list(map(tf.stop_gradient, _run(piece, tensors)))
    # Nothing says whether a gradient will be taken, so values are saved only if they must be.
    forward, source = piece.saving(floating) if piece.effects else piece, current_source()

    @tf.custom_gradient
    def node(*operands: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        results = _run(forward, operands)
        context = [*operands, *map(tf.stop_gradient, forward.saved(results))]

        @_unconverted
        def backward(*gradients: Any) -> list[tf.Tensor | None]:
            with _tracing(), at_source(source):
                return _pull(forward, floating, context, [*gradients, *[None] * forward.num_saved])

        return results[: len(piece.output_types)], backward

    return list(node(*tensors))


def _run(piece: Piece, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    if tf.executing_eagerly():
        return list(map(tf.constant, run_on_host(piece, *tensors)))
    return add_to_graph(piece, tensors)


def _pull(
    piece: Piece, floating: Flags, context: Sequence[tf.Tensor], gradients: Sequence[Any]
) -> list[tf.Tensor | None]:
    given = [g is not None and d for g, d in zip(gradients, piece.differentiable, strict=True)]
    varying = _with_derivative(piece, floating, given)
    # TensorFlow's gradients are the conjugates of Ferrule's cotangents.
    cotangents = [tf.math.conj(tf.convert_to_tensor(g)) for g in marked(gradients, given)]
    shares = map(tf.math.conj, _apply(piece.pull(varying, given), [*context, *cotangents]))
    return [
        tf.zeros_like(x) * np.nan if share is None and wanted else share
        for x, share, wanted in zip(context, spread(shares, varying), floating, strict=False)
    ]


def _with_derivative(piece: Piece, floating: Flags, given: Flags) -> Flags:
    """TensorFlow asks for the gradient by every operand, but a kernel may have it only by some."""

    def has_derivative(varying: Flags) -> bool:
        try:
            return piece.pull(varying, given).program is not None
        except NotImplementedError:
            return False

    key = ("with derivative", *given)
    if key not in piece.derived:
        varying = floating
        if not has_derivative(floating):
            every = range(len(floating))
            varying = [floating[n] and has_derivative([m == n for m in every]) for n in every]
        piece.derived[key] = varying if any(varying) else floating
    return piece.derived[key]
