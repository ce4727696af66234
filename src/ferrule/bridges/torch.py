"""`to_torch`: a piece as one node of PyTorch's autograd, with its rules for `torch.func`."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ferrule.arguments import wraps
from ferrule.bridges import torch_tracing
from ferrule.bridges.calls import Bridged, Framework, Operand, Unfit, closed_over, lacking
from ferrule.bridges.pieces import Piece
from ferrule.bridges.private import private
from ferrule.bridges.torch_operator import NUMPY_DTYPES, run
from ferrule.core.flags import marked, merge, present, spread, unmarked, without_none
from ferrule.core.guests import admitting
from ferrule.core.source import treat_as_library
from ferrule.core.types import ShapedArray

treat_as_library(torch)

_is_old_batch = private("torch._C:_functorch.is_legacy_batchedtensor", otherwise=False)
_is_under_torch_func = private("torch._C:_are_functorch_transforms_active", otherwise=True)


def to_torch(f: Callable[..., Any]) -> Callable[..., Any]:
    framework = Framework("to_torch", _describe, torch.from_numpy, _tracing)
    call = functools.partial(_call, Bridged(framework, f))
    key = torch_tracing.register_function(call)

    @wraps(f)
    def bridged(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch_tracing.record_call(key, args, kwargs)
        return torch_tracing.unseen(call, args, kwargs)

    # Dynamo allows each code object only a few compilations.
    bridged.__code__ = bridged.__code__.replace()
    return bridged


def _call(staged: Bridged, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    piece, tensors, out_tree = staged.call(args, kwargs)
    return out_tree.unflatten(_apply(piece, tensors))


def _describe(leaf: Any) -> Operand | None:
    if not isinstance(leaf, torch.Tensor):
        return None
    if leaf.device.type != "cpu":
        raise Unfit(f"is on the device {leaf.device}, but to_torch runs on the CPU. Call .cpu().")
    if leaf.layout is not torch.strided or leaf.is_nested:
        raise Unfit("is sparse or nested, but to_torch takes dense tensors. Call .to_dense().")
    if leaf.dtype not in NUMPY_DTYPES:
        raise lacking(leaf.dtype, ".to()")
    # Under torch.compile, int() of a symbolic size has the graph specialised to it.
    return Operand(leaf, ShapedArray(map(int, leaf.shape), NUMPY_DTYPES[leaf.dtype]))


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """The trace serves later calls too, so what comes from a parameter must show it even now."""
    with torch.inference_mode(False), torch.enable_grad(), admitting((torch.Tensor,), _constant):
        yield


def _constant(tensor: torch.Tensor) -> np.ndarray:
    if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
        raise closed_over("to_torch", "a parameter, or a tensor that requires a gradient")
    if (
        type(tensor) is not torch.Tensor
        or torch.func.debug_unwrap(tensor) is not tensor
        or forward_ad.unpack_dual(tensor).tangent is not None
    ):
        raise closed_over("to_torch", "a tensor that PyTorch is transforming")
    # Under a transformation, `numpy()` would first make it one of those.
    return np.from_dlpack(tensor)


def _apply(piece: Piece, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The results of `piece`, recorded for whichever derivatives are being taken."""
    if any(map(_is_old_batch, tensors)):
        return _apply_to_old_batch(piece, tensors)
    varying = [x.requires_grad and torch.is_grad_enabled() for x in tensors]
    if not any(varying) and not _is_transformed():
        return run(piece, tensors)  # a node costs more than a small piece does
    if not any(varying) and piece.effects:
        varying = [forward_ad.unpack_dual(x).tangent is not None for x in tensors]
    forward = piece.saving(varying) if any(varying) else piece
    return _Node.apply(forward, *tensors)[: len(piece.output_types)]


def _is_transformed() -> bool:
    in_forward_mode = getattr(forward_ad, "_current_level", 0) >= 0
    return in_forward_mode or _is_under_torch_func() or torch.jit.is_tracing()


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(piece: Piece, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(run(piece, tensors))

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        piece, *tensors = inputs
        context.piece = piece
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*unmarked(output, piece.differentiable))
        # Saved this way, an operand that is changed in place makes the backward pass raise.
        context.save_for_backward(*tensors, *piece.saved(output))
        context.save_for_forward(*tensors, *piece.saved(output))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        piece, varying = context.piece, context.needs_input_grad[1:]
        given = [g is not None and d for g, d in zip(gradients, piece.differentiable, strict=True)]
        # PyTorch's gradients are the conjugates of Ferrule's cotangents.
        cotangents = [g.conj() for g in without_none(marked(gradients, given))]
        operands = [*context.saved_tensors, *cotangents]
        shares = torch_tracing.unseen(lambda: _apply(piece.pull(varying, given), operands))
        return None, *spread((share.conj().resolve_conj() for share in shares), varying)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        piece = context.piece
        tangents = tuple(spread(marked(tangents, piece.floating), piece.floating))
        operands = [*context.saved_tensors, *without_none(tangents)]
        return tuple(spread(_apply(piece.push(present(tangents)), operands), piece.differentiable))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], piece: Piece, *tensors: torch.Tensor) -> Any:
        results = _apply(piece.batched(tuple(axes[1:]), int(info.batch_size)), tensors)
        return tuple(results), (0,) * len(results)


def _apply_to_old_batch(piece: Piece, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """`vectorize=True` and `is_grads_batched=True` use an older vmap, which calls no rule."""
    # A tensor that is batched at a level ignores the size that it is told.
    for level in itertools.count(1):
        opened = [torch._remove_batch_dim(x, level, 0, 0) for x in tensors]
        batched = [
            len(x) == len(torch._remove_batch_dim(tensor, level, 1, 0))
            for x, tensor in zip(opened, tensors, strict=True)
        ]
        if any(batched):
            break
    inner = merge(batched, marked(opened, batched), unmarked(tensors, batched))
    axes, size = [0 if flag else None for flag in batched], len(marked(opened, batched)[0])
    return [torch._add_batch_dim(x, 0, level) for x in _apply(piece.batched(axes, size), inner)]
