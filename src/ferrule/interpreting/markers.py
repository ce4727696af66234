"""`Marker`: how code speaks to an interpreter that runs it, as `sow` and `parameter` do.

A marker is in a program only while an interpreter listens for it, so otherwise it costs nothing.
It is then an effect: no transformation in between may drop it, repeat it or move it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from ferrule import primitives as prims
from ferrule.core import hooks
from ferrule.core.array import Array, ArrayLike, as_array, strong, with_weak
from ferrule.core.primitive import (
    Axes,
    Batched,
    LinearOperands,
    Operands,
    Paired,
    Params,
    Tangents,
    bind_all,
)
from ferrule.core.types import BOOL, ShapedArray
from ferrule.primitives.cotangents import Cotangents
from ferrule.transforms.higher_order import Batch, HigherOrder
from ferrule.transforms.tangents import TangentTrace

listened: ContextVar[frozenset[Marker]] = ContextVar("listened", default=frozenset())
hooks.trace_settings.append(listened)


@contextlib.contextmanager
def listening_for(markers: frozenset[Marker]) -> Iterator[None]:
    token = listened.set(markers)
    try:
        yield
    finally:
        listened.reset(token)


class Marker(HigherOrder):
    """A primitive that returns its arrays, for the interpreters that list it in their `markers`.

    Derivatives pass through. With `derivative`, that of the first array is marked in turn, with
    the parameters `derivative(params, backward)`. `vmap` puts the batch axis first; with
    `per_example`, even on arrays that all the examples share.

    `apply` gets the arrays and one last operand, and gives as many results as there are arrays.
    If `params["masked"]`, that operand says which examples of the batch have reached the marker.
    """

    def __init__(
        self,
        name: str,
        per_example: bool = False,
        derivative: Callable[[Params, bool], Params] | None = None,
    ) -> None:
        super().__init__(name)
        self.effect, self.builtin = True, False
        self._per_example, self._derivative = per_example, derivative
        self.def_impl(lambda *operands, **params: operands[:-1])
        self.def_lowering(lambda *operands, **params: operands[:-1])

    @property
    def heard(self) -> bool:
        """Whether an interpreter is listening. `jit` keeps a separate trace for each answer."""
        return self in listened.get()

    def mark(self, *arrays: ArrayLike, **params: object) -> list[Any]:
        """`arrays`, or what an interpreter puts in their place."""
        if not self.heard:
            return list(arrays)
        given = list(map(as_array, arrays))
        results = self._emit(strong(given), params)
        return [with_weak(x, like.weak) for x, like in zip(results, given, strict=True)]

    def bind(self, /, *operands: Any, **params: object) -> list[Array]:
        """Pass a marker on to the interpreters further out, if any of them listens."""
        return super().bind(*operands, **params) if self.heard else list(operands[:-1])

    __call__ = bind

    def _emit(self, arrays: Operands, params: Params) -> list[Array]:
        return bind_all(self, [*arrays, prims.scalar(True, BOOL)], params | {"masked": False})

    def types(self, operands: Sequence[ShapedArray], params: Params) -> list[ShapedArray]:
        return list(operands[:-1])

    def jvp(
        self, trace: TangentTrace, primals: Operands, tangents: Tangents, params: Params
    ) -> Paired:
        results, derivatives = bind_all(self, primals, params), list(tangents[:-1])
        if self._derivative is not None and derivatives[0] is not None:
            # Reverse mode never runs this marker: `transpose` derives its parameters from these.
            own = params if trace.reverse_mode else self._derivative(params, False)
            derivatives[:1] = self._emit([derivatives[0]], own)
        return results, derivatives

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        pulled = [*cotangents, None]
        if self._derivative is not None and pulled[0] is not None:
            cotangent = pulled[0].apply()
            (value,) = self._emit([cotangent.value], self._derivative(params, True))
            pulled[0] = cotangent._replace(value=value)
        return pulled

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        every = self._per_example and not batch.columns
        batched = [every or axis is not None for axis in axes]
        moved = [
            prims.batch_at(x, axis, batch.size) if flag else x
            for x, axis, flag in zip(operands, axes, batched, strict=True)
        ]
        if every and batch.mask is not None:
            mask = prims.broadcast_in_dim(batch.mask, moved[-1].shape, (0,))
            moved[-1], params = prims.bitwise_and(moved[-1], mask), params | {"masked": True}
        return bind_all(self, moved, params), [0 if flag else None for flag in batched[:-1]]

    def zero_results(self, zero: Sequence[bool], params: Params) -> Sequence[bool]:
        return zero[:-1]
