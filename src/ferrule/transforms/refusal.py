"""Tangents that cannot be computed. That is an error only if something turns out to need them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ferrule.core.array import Array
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
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.primitives.cotangents import Cotangents
from ferrule.transforms.batch import batched_type
from ferrule.transforms.higher_order import Batch, HigherOrder
from ferrule.transforms.tangents import TangentTrace


class _Refusal(HigherOrder):
    """`refusal(*tangents; types, error)` raises `error()` if it is run or transposed."""

    def types(self, operands: Sequence[ShapedArray], params: Params) -> list[ShapedArray]:
        return list(params["types"])

    def jvp(
        self, trace: TangentTrace, primals: Operands, tangents: Tangents, params: Params
    ) -> Paired:
        given = [tangent for tangent in tangents if tangent is not None]
        results, slopes = bind_all(self, primals, params), bind_all(self, given, params)
        return results, [slope if is_inexact(slope.dtype) else None for slope in slopes]

    def batch(self, batch: Batch, operands: Operands, axes: Axes, params: Params) -> Batched:
        types = tuple(batched_type(type, 0, batch.size) for type in params["types"])
        return bind_all(self, operands, params | {"types": types}), [0] * len(types)

    def transpose(
        self, cotangents: Cotangents, operands: LinearOperands, params: Params
    ) -> Cotangents:
        raise params["error"]()


refusal_p = _Refusal("refusal")


@refusal_p.def_impl
def _refuse(*tangents: Any, types: Any, error: Callable[[], Exception]) -> NoReturn:
    raise error()


def refused(
    tangents: Operands, types: Sequence[ShapedArray], error: Callable[[], Exception]
) -> list[Array]:
    """Stand-ins of these `types`, for what would be computed from `tangents`."""
    return bind_all(refusal_p, tangents, {"types": tuple(types), "error": error}) if types else []
