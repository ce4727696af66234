"""What all wrapped kernels share: operands are cast and broadcast before any rule sees them.

Casting and broadcasting are ordinary operations, so their derivatives (the sum over a broadcast
axis, say) need nothing from the kernel's rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.control.eager import compile_and_run, jit_disabled
from ferrule.core.array import Array, HostArray, is_weak
from ferrule.core.dims import product
from ferrule.core.primitive import Axes, Operands, Params, Primitive, bind_all, lowering_an_effect
from ferrule.core.source import located
from ferrule.foreign.signatures import Dtypes, Signature
from ferrule.numpy.conversion import Operand, as_operand, cast, to_array
from ferrule.numpy.promotion import common_dtype
from ferrule.primitives.native import native_call_p, native_effect_p
from ferrule.transforms.weak import can_adopt

# A Python loop over about this many items takes as long as compiling a native one.
_MOST_ITEMS_IN_PYTHON = 4000


class Kernel(Primitive):
    """A primitive whose leading axes, if it has a `signature`, are a batch that broadcasts."""

    def __init__(self, name: str, signature: Signature | None, effect: bool) -> None:
        super().__init__(name, signature is not None and len(signature.results) != 1, effect)
        self.signature = signature
        if signature is not None and signature.operands:
            self.def_batching(self._batch_leading)

    def bind(self, /, *operands: Any, **params: Any) -> Any:
        params = self._static(params)
        results = bind_all(self, self._prepare(operands, params), params)
        return results if self.multiple_results else results[0]

    __call__ = bind

    def _cast(self, operands: Sequence[Operand]) -> list[Array]:
        raise NotImplementedError

    def _prepare(self, operands: Sequence[Any], params: Params) -> list[Array]:
        given = list(map(as_operand, operands))
        if self.signature is None:
            return self._cast(given)
        shapes = [x.shape if isinstance(x, Array) else () for x in given]
        batch, _ = self.signature.match(self.name, shapes, params)
        return [
            prims.broadcast_to(x, (*batch, *x.shape[x.ndim - len(core) :]))
            for x, core in zip(self._cast(given), self.signature.operands, strict=True)
        ]

    def _batch_leading(self, operands: Operands, axes: Axes, /, **params: Any) -> tuple[Any, Any]:
        size = prims.batch_size(operands, axes)
        leading = [prims.batch_at(x, axis, size) for x, axis in zip(operands, axes, strict=True)]
        results = bind_all(self, leading, params)
        return (results, [0] * len(results)) if self.multiple_results else (results[0], 0)

    def _evaluate(self, operands: Operands, params: Params) -> list[Array]:
        if self.signature is not None and self._runs_natively() and not jit_disabled.get():
            batch, _ = self.signature.match(self.name, [x.shape for x in operands], params)
            if product(batch) > _MOST_ITEMS_IN_PYTHON:
                return compile_and_run(self, operands, params)
        return super()._evaluate(operands, params)

    def _runs_natively(self) -> bool:
        """Whether eager code would call the same machine code as compiled code does."""
        raise NotImplementedError

    def _call_natively(self, operands: Operands, **call: Any) -> Any:
        primitive = native_effect_p if lowering_an_effect.get() else native_call_p
        results = bind_all(primitive, operands, call)
        return results if self.multiple_results else results[0]


def cast_safely(name: str, operands: Sequence[Operand], choices: Sequence[Dtypes]) -> list[Array]:
    """`operands` in the narrowest of the `choices` that loses nothing."""
    own = [common_dtype(x) for x in operands]
    weak = list(map(is_weak, operands))

    def fits(choice: Dtypes, weak: Sequence[bool]) -> bool:
        return len(choice.operands) == len(own) and all(
            can_adopt(found, wanted) if flag else np.can_cast(found, wanted)
            for found, wanted, flag in zip(own, choice.operands, weak, strict=True)
        )

    def cost(choice: Dtypes) -> tuple[bool, int, int]:
        # With no floating array to take their precision from, Python floats keep their own.
        sets_precision = any(d.kind in "fc" and not w for d, w in zip(own, weak, strict=True))
        kept = [
            w and (sets_precision or d.kind not in "fc") for d, w in zip(own, weak, strict=True)
        ]
        changes = sum(found != wanted for found, wanted in zip(own, choice.operands, strict=True))
        narrows = not fits(choice, [False] * len(own) if all(weak) else kept)
        return narrows, sum(dtype.itemsize for dtype in choice.operands), changes

    fitting = [choice for choice in choices if fits(choice, weak)]
    if not fitting:
        wanted = " or ".join(f"({', '.join(map(str, choice.operands))})" for choice in choices)
        raise TypeError(
            located(
                f"{name} takes {wanted}, and ({', '.join(map(str, own))}) cannot be cast to that "
                "safely. Convert the operands with astype()."
            )
        )
    return list(map(cast_one, operands, min(fitting, key=cost).operands))


def cast_one(x: Operand, dtype: np.dtype[Any]) -> Array:
    """A strong array in `dtype`. A known Python number must fit."""
    if isinstance(x, HostArray) and x.weak and not x.shape:
        x = x.item()
    return to_array(cast(x, dtype))
