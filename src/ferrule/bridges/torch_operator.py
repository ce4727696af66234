"""Running a piece on tensors: directly, or as the operator that PyTorch's tracers record."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from ferrule.extend.embedding import Piece, private_function

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_TORCH_DTYPES = {
    np.dtype(name): getattr(torch, name) for name in (*_NAMES.split(), "complex64", "complex128")
}
NUMPY_DTYPES = {theirs: ours for ours, theirs in _TORCH_DTYPES.items()}

_is_intercepted = private_function("torch._C:_len_torch_dispatch_stack", otherwise=True)

# A compiled graph names its pieces by key, and may outlive everything else that holds them.
_pieces: dict[str, Piece] = {}
_numbers = itertools.count()


def run(piece: Piece, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)
    if plain and not _is_intercepted():
        return _compute(piece, tensors)
    return (_effect if piece.effects else _call)(list(tensors), _key(piece))


def _compute(piece: Piece, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    results = _empty_results(piece)
    views = [x.numpy() for x in results]
    piece.run.unchecked([x.numpy(force=True) for x in tensors], views)
    # A Python object that is kept for the backward pass lives as long as the view of its handle.
    for place in piece.saved(range(len(views))):
        results[place] = torch.from_numpy(views[place])
    return results


def _empty_results(piece: Piece) -> list[torch.Tensor]:
    types = piece.output_types
    return [torch.empty(t.shape, dtype=_TORCH_DTYPES[t.dtype], device="cpu") for t in types]


def _key(piece: Piece) -> str:
    """It holds the types, since PyTorch caches compiled graphs on disk by their text."""
    if "torch key" not in piece.derived:
        key = f"{next(_numbers)}: {', '.join(map(str, piece.output_types))}"
        piece.derived["torch key"], _pieces[key] = key, piece
    return piece.derived["torch key"]


def _define_operator(name: str) -> torch.library.CustomOpDef:
    def compute(tensors: list[torch.Tensor], key: str) -> list[torch.Tensor]:
        return _compute(_pieces[key], tensors)

    operator = torch.library.custom_op(f"ferrule::{name}", compute, mutates_args=())
    operator.register_fake(lambda tensors, key: _empty_results(_pieces[key]))
    return operator


_call, _effect = _define_operator("call"), _define_operator("effect")
_effect.register_effect(torch.library.EffectType.ORDERED)
