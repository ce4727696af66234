"""The JAX primitive `ferrule_call(*operands; piece, x64)`, whose rules bind it to other pieces."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from ferrule.backends.xla.custom_calls import handlers
from ferrule.bridges.from_xla import call_of
from ferrule.bridges.pieces import Piece
from ferrule.bridges.tickets import run_on_arrays
from ferrule.core.flags import marked, spread, unmarked
from ferrule.core.types import ShapedArray, real_dtype
from ferrule.debug import debug_callback_p
from ferrule.jitting.runner import contiguous, executable_of
from ferrule.primitives.opaque import word_type

call_p = core.Primitive("ferrule_call")
call_p.multiple_results = True


def call(piece: Piece, operands: Sequence[Any], x64: bool) -> list[Any]:
    """Inside `shard_map`, the operands are first made to differ along the same axes of the mesh."""
    own = [_mesh_axes(jax.typeof(x)) for x in operands]
    if every := frozenset().union(*own):
        operands = [
            jax.lax.pcast(x, tuple(sorted(every - axes)), to="varying") if every - axes else x
            for x, axes in zip(operands, own, strict=True)
        ]
    return call_p.bind(*operands, piece=piece, x64=x64)


def _mesh_axes(type: Any) -> frozenset[Any]:
    return type.manual_axis_type.varying


def _in_halves(type: ShapedArray, x64: bool) -> bool:
    """Without x64, JAX cannot hold a saved value of 64 bits. It gets the bytes, as uint32."""
    return not x64 and real_dtype(type.dtype).itemsize == 8


def _jax_type(type: ShapedArray, x64: bool) -> Any:
    if _in_halves(type := word_type(type), x64):
        return jax.core.ShapedArray((*type.shape, type.dtype.itemsize // 4), np.dtype(np.uint32))
    return jax.core.ShapedArray(type.shape, type.dtype)


@call_p.def_effectful_abstract_eval
def _types(*operands: Any, piece: Piece, x64: bool) -> tuple[list[Any], Any]:
    types = [_jax_type(type, x64) for type in piece.output_types]
    if local := next(filter(_mesh_axes, operands), None):
        unsharded = local.sharding.update(spec=jax.sharding.PartitionSpec())
        like = functools.partial(local.update, weak_type=False, sharding=unsharded)
        types = [like(shape=type.shape, dtype=type.dtype) for type in types]
    if not piece.effects:
        return types, core.no_effects
    return types, _ordered_effect(repeatable=piece.effects == {debug_callback_p})


@functools.cache
def _ordered_effect(repeatable: bool) -> Any:
    """That of one of JAX's own callbacks, since it has no public way to declare another."""
    if repeatable:
        return jax.make_jaxpr(lambda: jax.debug.callback(print, ordered=True))().effects
    return jax.make_jaxpr(lambda: io_callback(print, None, ordered=True))().effects


@call_p.def_impl
def _run(*operands: Any, piece: Piece, x64: bool) -> list[Any]:
    if "jax" not in piece.derived:
        # JAX keeps what it traced while the function lives, so that must not lead back to it.
        twin = Piece.of(piece.name, piece.program)
        piece.derived["jax"] = jax.jit(functools.partial(call_p.bind, piece=twin, x64=x64))
    with jax.disable_jit(False):
        return piece.derived["jax"](*operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, piece: Piece, x64: bool) -> Any:
    varying = [
        type(t) is not ad.Zero and jax.typeof(t).dtype != jax.dtypes.float0 for t in tangents
    ]
    forward = piece.saving(varying)
    results = call_p.bind(*primals, piece=forward, x64=x64)
    context = *primals, *forward.saved(results)
    slopes = call_p.bind(*context, *marked(tangents, varying), piece=forward.push(varying), x64=x64)
    results = results[: len(piece.output_types)]
    return results, [
        ad.Zero(jax.typeof(x).to_tangent_aval()) if slope is None else slope
        for x, slope in zip(results, spread(slopes, piece.differentiable), strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, piece: Piece, x64: bool) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, operands))
    given = [type(cotangent) is not ad.Zero for cotangent in cotangents]
    inputs = *unmarked(operands, linear), *marked(cotangents, given)
    return spread(call_p.bind(*inputs, piece=piece.transposed(linear, given), x64=x64), linear)


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, piece: Piece, x64: bool) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    operands, axes = list(operands), list(axes)
    for place, type in enumerate(piece.input_types):
        if axes[place] and _in_halves(type, x64):
            operands[place], axes[place] = jax.numpy.moveaxis(operands[place], axes[place], 0), 0
    results = call_p.bind(*operands, piece=piece.batched(axes, size), x64=x64)
    return results, [0] * len(results)


def _token(context: Any) -> Any:
    """What orders this call after earlier effects, or None if it has none."""
    return next((token for _, token in context.tokens_in.items()), None)


def _pass_on(context: Any, token: Any) -> None:
    after = mlir.TokenSet(dict.fromkeys(context.tokens_in.effects(), token))
    context.set_tokens_out(context.tokens_in.update_tokens(after))


def _lower_for_cpu(context: Any, *operands: Any, piece: Piece, x64: bool) -> Sequence[Any]:
    handlers.register("cpu")
    call = call_of(piece.program)
    # The executable owns its callbacks, and so does each run of it that has yet to end.
    context.module_context.add_host_callback(call)
    token, words = _token(context), call.words
    lower = jax.ffi.ffi_lowering(handlers.host_target("cpu"), has_side_effect=token is not None)
    if token is None:
        return lower(context, *operands, words=words) if piece.output_types else []
    (first,) = jax.make_jaxpr(jax.lax.create_token)().out_avals
    ordered = context.replace(
        avals_in=[first, *context.avals_in], avals_out=[first, *context.avals_out]
    )
    token, *results = lower(ordered, token, *operands, words=words)
    _pass_on(context, token)
    return results


def _lower_as_callback(context: Any, *operands: Any, piece: Piece, x64: bool) -> Sequence[Any]:
    """On another device, JAX brings the operands to the host and takes the results back."""
    token, theirs = _token(context), context.avals_out
    executable_of(piece.program)  # compiled now, so that a mistake shows while JAX lowers

    def run(*values: np.ndarray) -> tuple[np.ndarray, ...]:
        pairs = zip(values, map(word_type, piece.input_types), strict=True)
        results = run_on_arrays(
            piece.program, [_same_bytes(np.asarray(x), type) for x, type in pairs]
        )
        return tuple(map(_same_bytes, results, theirs))

    results, after, _ = mlir.emit_python_callback(
        context, run, token, operands, context.avals_in, theirs, has_side_effect=token is not None
    )
    if token is not None:
        _pass_on(context, after)
    return results


def _same_bytes(values: np.ndarray, type: Any) -> np.ndarray:
    return contiguous(values).reshape(-1).view(type.dtype).reshape(type.shape)


ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
batching.primitive_batchers[call_p] = _batch
mlir.register_lowering(call_p, _lower_for_cpu, platform="cpu")
mlir.register_lowering(call_p, _lower_as_callback, cacheable=False)
