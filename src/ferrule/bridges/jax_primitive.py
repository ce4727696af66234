"""The JAX primitive `ferrule_call(*operands; piece, x64)`, whose rules bind it to other pieces."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from ferrule import ShapedArray
from ferrule.extend.embedding import CustomCall, Piece

call_p = core.Primitive("ferrule_call")
call_p.multiple_results = True

_Context: TypeAlias = mlir.LoweringRuleContext
_Value: TypeAlias = mlir.ir.Value


def call(piece: Piece, operands: Sequence[jax.Array], x64: bool) -> list[jax.Array]:
    """Inside `shard_map`, the operands are first made to differ along the same axes of the mesh."""
    own = [_mesh_axes(jax.typeof(x)) for x in operands]
    if every := frozenset().union(*own):
        operands = [
            jax.lax.pcast(x, tuple(sorted(every - axes)), to="varying") if every - axes else x
            for x, axes in zip(operands, own, strict=True)
        ]
    return _bind(piece, operands, x64=x64)


def _bind(piece: Piece, operands: Sequence[jax.Array], *, x64: bool) -> list[jax.Array]:
    return call_p.bind(*operands, piece=piece, x64=x64)


def _mesh_axes(type: jax.core.ShapedArray) -> frozenset[str]:
    return type.manual_axis_type.varying


def _in_halves(type: ShapedArray, x64: bool) -> bool:
    """Without x64, JAX cannot hold a saved value of 64 bits. It gets the bytes, as uint32."""
    return not x64 and type.dtype.itemsize == (16 if type.dtype.kind == "c" else 8)


def _jax_type(type: ShapedArray, x64: bool) -> jax.core.ShapedArray:
    if _in_halves(type, x64):
        return jax.core.ShapedArray((*type.shape, type.dtype.itemsize // 4), np.dtype(np.uint32))
    return jax.core.ShapedArray(type.shape, type.dtype)


@call_p.def_effectful_abstract_eval
def _types(
    *operands: jax.core.ShapedArray, piece: Piece, x64: bool
) -> tuple[list[jax.core.ShapedArray], jax.core.Effects]:
    types = [_jax_type(type, x64) for type in piece.output_types]
    if local := next(filter(_mesh_axes, operands), None):
        unsharded = local.sharding.update(spec=jax.sharding.PartitionSpec())
        like = functools.partial(local.update, weak_type=False, sharding=unsharded)
        types = [like(shape=type.shape, dtype=type.dtype) for type in types]
    if not piece.effects:
        return types, core.no_effects
    return types, _ordered_effect(repeatable=piece.only_debugs)


@functools.cache
def _ordered_effect(repeatable: bool) -> jax.core.Effects:
    """That of one of JAX's own callbacks, since it has no public way to declare another."""
    if repeatable:
        return jax.make_jaxpr(lambda: jax.debug.callback(print, ordered=True))().effects
    return jax.make_jaxpr(lambda: io_callback(print, None, ordered=True))().effects


@call_p.def_impl
def _run(*operands: jax.Array, piece: Piece, x64: bool) -> list[jax.Array]:
    if "jax" not in piece.derived:
        # JAX keeps a trace for as long as the jitted function lives. A trace that held `piece`,
        # which holds that function, would never be freed.
        twin = Piece.of(piece.name, piece.program)
        piece.derived["jax"] = jax.jit(functools.partial(call_p.bind, piece=twin, x64=x64))
    with jax.disable_jit(False):
        return piece.derived["jax"](*operands)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, piece: Piece, x64: bool
) -> tuple[list[jax.Array], list[jax.Array | ad.Zero]]:
    given = [
        None if type(t) is ad.Zero or jax.typeof(t).dtype == jax.dtypes.float0 else t
        for t in tangents
    ]
    forward, bind = piece.saving([t is not None for t in given]), functools.partial(_bind, x64=x64)
    results = bind(forward, primals)
    result_tangents = forward.jvp(bind, [*primals, *forward.saved(results)], given)
    count = len(piece.output_types)
    return results[:count], [
        ad.Zero(jax.typeof(x).to_tangent_aval()) if tangent is None else tangent
        for x, tangent in zip(results[:count], result_tangents[:count], strict=True)
    ]


def _transpose(
    cotangents: Sequence[jax.Array], *operands: jax.Array, piece: Piece, x64: bool
) -> list[jax.Array | None]:
    return piece.transpose(
        functools.partial(_bind, x64=x64),
        [None if ad.is_undefined_primal(x) else x for x in operands],
        [None if type(cotangent) is ad.Zero else cotangent for cotangent in cotangents],
    )


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, piece: Piece, x64: bool
) -> tuple[list[jax.Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    operands, axes = list(operands), list(axes)
    for place, type in enumerate(piece.input_types):
        if axes[place] and _in_halves(type, x64):
            operands[place], axes[place] = jax.numpy.moveaxis(operands[place], axes[place], 0), 0
    results = call_p.bind(*operands, piece=piece.batched(axes, size), x64=x64)
    return results, [0] * len(results)


def _tokens(context: _Context) -> list[_Value]:
    """What orders this call after earlier effects: a token for each kind of them."""
    return [token for _, token in context.tokens_in.items()]


def _pass_on(context: _Context, tokens: Sequence[_Value]) -> None:
    after = mlir.TokenSet(dict(zip(context.tokens_in.effects(), tokens, strict=True)))
    context.set_tokens_out(context.tokens_in.update_tokens(after))


def lower_as_custom_call(
    context: _Context, operands: Sequence[_Value], piece: Piece, has_side_effect: bool
) -> Sequence[_Value]:
    """Write the call of `piece` on the CPU, in the order of the effects that `context` has."""
    if not (piece.output_types or has_side_effect):
        return []
    call, tokens = CustomCall.of(piece), _tokens(context)
    # The executable owns its callbacks, and so does each run of it that has yet to end.
    context.module_context.add_host_callback(call)
    first = jax.make_jaxpr(jax.lax.create_token)().out_avals * len(tokens) if tokens else []
    ordered = context.replace(
        avals_in=[*first, *context.avals_in], avals_out=[*first, *context.avals_out]
    )
    lower = jax.ffi.ffi_lowering(call.target, has_side_effect=has_side_effect)
    results = list(lower(ordered, *tokens, *operands, words=call.words))
    if tokens:
        _pass_on(context, results[: len(tokens)])
    return results[len(tokens) :]


def _lower_for_cpu(
    context: _Context, *operands: _Value, piece: Piece, x64: bool
) -> Sequence[_Value]:
    return lower_as_custom_call(context, operands, piece, has_side_effect=bool(_tokens(context)))


def _lower_as_callback(
    context: _Context, *operands: _Value, piece: Piece, x64: bool
) -> Sequence[_Value]:
    """On another device, JAX brings the operands to the host and takes the results back."""
    token, theirs = next(iter(_tokens(context)), None), context.avals_out
    compiled = piece.run  # now, so that an error shows while JAX lowers

    def run(*values: np.ndarray) -> tuple[np.ndarray, ...]:
        results = compiled(list(map(_same_bytes, values, piece.input_types)))
        return tuple(map(_same_bytes, results, theirs))

    results, after, _ = mlir.emit_python_callback(
        context, run, token, operands, context.avals_in, theirs, has_side_effect=token is not None
    )
    if token is not None:
        _pass_on(context, [after])
    return results


def _same_bytes(values: np.ndarray, type: ShapedArray | jax.core.ShapedArray) -> np.ndarray:
    return np.ascontiguousarray(values).reshape(-1).view(type.dtype).reshape(type.shape)


ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
batching.primitive_batchers[call_p] = _batch
mlir.register_lowering(call_p, _lower_for_cpu, platform="cpu")
mlir.register_lowering(call_p, _lower_as_callback, cacheable=False)
