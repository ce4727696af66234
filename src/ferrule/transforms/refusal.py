"""Tangents that cannot be computed. That is an error only if something turns out to need them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NoReturn

from ferrule.core.array import Array
from ferrule.core.flags import without_none
from ferrule.core.primitive import Axes, Batched, Operands, Paired, Primitive, Tangents
from ferrule.core.types import ShapedArray
from ferrule.primitives import batch_size
from ferrule.transforms.batch import batched_type

Types = Sequence[ShapedArray]
MakeError = Callable[[], Exception]

refusal_p = Primitive("refusal", multiple_results=True)
refusal_p.def_abstract_eval(lambda *tangents, types, error: types)


def refused(tangents: Operands, types: Types, error: MakeError) -> list[Array]:
    """Stand-ins of these `types`, for what would be computed from `tangents`."""
    return refusal_p.bind(*tangents, types=tuple(types), error=error) if types else []


@refusal_p.def_impl
@refusal_p.def_transpose
def _refuse(*operands: object, types: Types, error: MakeError) -> NoReturn:
    raise error()


@refusal_p.def_jvp(symbolic_zeros=True)
def _jvp(primals: Operands, tangents: Tangents, *, types: Types, error: MakeError) -> Paired:
    return refused(primals, types, error), refused(without_none(tangents), types, error)


@refusal_p.def_batching
def _batch(operands: Operands, axes: Axes, *, types: Types, error: MakeError) -> Batched:
    batched = [batched_type(type, 0, batch_size(operands, axes)) for type in types]
    return refused(operands, batched, error), [0] * len(types)
