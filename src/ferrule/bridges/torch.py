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
from torch.autograd.function import FunctionCtx

from ferrule.bridges import torch_tracing
from ferrule.bridges.torch_operator import NUMPY_DTYPES, run
from ferrule.extend.embedding import (
    Bridge,
    Operand,
    Piece,
    UnsupportedTensorError,
    private_function,
    treat_as_library,
)

treat_as_library(torch)

_is_old_batch = private_function("torch._C:_functorch.is_legacy_batchedtensor", otherwise=False)
_is_under_torch_func = private_function("torch._C:_are_functorch_transforms_active", otherwise=True)


def to_torch(f: Callable[..., object]) -> Callable[..., Any]:
    call = functools.partial(_call, _TorchBridge(f))
    key = torch_tracing.register_function(call)

    def bridged(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_dynamo_compiling():
            return torch_tracing.record_call(key, args, kwargs)
        return torch_tracing.without_dynamo(call, args, kwargs)

    # Dynamo allows each code object only a few compilations.
    bridged.__code__ = bridged.__code__.replace()
    return functools.update_wrapper(bridged, f, updated=())


def _call(bridge: _TorchBridge, args: Sequence[object], kwargs: dict[str, object]) -> object:
    piece, tensors, out_tree = bridge.trace(args, kwargs)
    return out_tree.unflatten(_apply(piece, tensors))


class _TorchBridge(Bridge[torch.Tensor]):
    name = "to_torch"
    tensor_types = (torch.Tensor,)
    dtype_advice = "Convert it with .to()"

    def describe(self, leaf: object) -> Operand[torch.Tensor] | None:
        if not isinstance(leaf, torch.Tensor):
            return None
        if leaf.device.type != "cpu":
            raise UnsupportedTensorError(
                f"is on the device {leaf.device}, but to_torch runs on the CPU. Call .cpu()."
            )
        if leaf.layout is not torch.strided or leaf.is_nested:
            raise UnsupportedTensorError(
                "is sparse or nested, but to_torch takes dense tensors. Call .to_dense()."
            )
        dtype = NUMPY_DTYPES[leaf.dtype] if leaf.dtype in NUMPY_DTYPES else str(leaf.dtype)
        # Under torch.compile, int() of a symbolic size has the graph specialised to it.
        return Operand(leaf, list(map(int, leaf.shape)), dtype)

    def from_numpy(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values)

    def constant(self, tensor: torch.Tensor) -> np.ndarray:
        if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            raise self.closed_over("a parameter, or a tensor that requires a gradient")
        if (
            type(tensor) is not torch.Tensor
            or torch.func.debug_unwrap(tensor) is not tensor
            or forward_ad.unpack_dual(tensor).tangent is not None
        ):
            raise self.closed_over("a tensor that PyTorch is transforming")
        # Under a transformation, `numpy()` would first wrap the tensor, and then fail.
        return np.from_dlpack(tensor)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Gradients are on, so that `constant` notices a tensor computed from a parameter."""
        with torch.inference_mode(False), torch.enable_grad():
            yield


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
    def setup_context(
        context: FunctionCtx,
        inputs: tuple[Piece, *tuple[torch.Tensor, ...]],
        output: Sequence[torch.Tensor],
    ) -> None:
        piece, *tensors = inputs
        context.piece = piece
        context.set_materialize_grads(False)
        context.mark_non_differentiable(
            *(x for x, flag in zip(output, piece.differentiable, strict=True) if not flag)
        )
        # Saved this way, an operand that is changed in place makes the backward pass raise.
        context.save_for_backward(*tensors, *piece.saved(output))
        context.save_for_forward(*tensors, *piece.saved(output))

    @staticmethod
    def backward(
        context: FunctionCtx, *gradients: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        # PyTorch's gradients are the conjugates of Ferrule's cotangents.
        given = [None if gradient is None else gradient.conj() for gradient in gradients]
        cotangents = torch_tracing.without_dynamo(
            context.piece.vjp, _apply, context.saved_tensors, given, context.needs_input_grad[1:]
        )
        return None, *(None if x is None else x.conj().resolve_conj() for x in cotangents)

    @staticmethod
    def jvp(
        context: FunctionCtx, _: None, *tangents: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, ...]:
        return tuple(context.piece.jvp(_apply, context.saved_tensors, tangents))

    @staticmethod
    def vmap(
        info: Any, axes: Sequence[int | None], piece: Piece, *tensors: torch.Tensor
    ) -> tuple[tuple[torch.Tensor, ...], tuple[int, ...]]:
        results = _apply(piece.batched(tuple(axes[1:]), int(info.batch_size)), tensors)
        return tuple(results), (0,) * len(results)


def _apply_to_old_batch(piece: Piece, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """`vectorize=True` and `is_grads_batched=True` use an older vmap, which calls no rule."""
    # This finds the level of the batch. `_remove_batch_dim` ignores its argument for the size only
    # if the tensor is batched at that level.
    for level in itertools.count(1):
        opened = [torch._remove_batch_dim(x, level, 0, 0) for x in tensors]
        batched = [
            len(x) == len(torch._remove_batch_dim(tensor, level, 1, 0))
            for x, tensor in zip(opened, tensors, strict=True)
        ]
        if any(batched):
            break
    inner = [x if flag else y for x, y, flag in zip(opened, tensors, batched, strict=True)]
    axes, size = [0 if flag else None for flag in batched], len(opened[batched.index(True)])
    return [torch._add_batch_dim(x, 0, level) for x in _apply(piece.batched(axes, size), inner)]
