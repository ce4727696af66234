"""Matrix products and general contractions."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import TypeAlias

from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.types import as_dtype
from ferrule.lax.elementwise import of_one_dtype
from ferrule.numpy.arguments import check_precision
from ferrule.numpy.conversion import as_operand, cast, to_array
from ferrule.numpy.promotion import common_dtype
from ferrule.primitives.checks import shape_error


class Precision(enum.Enum):
    """How precise a product must be. All but `HIGHEST` let a GPU or a TPU round float32."""

    DEFAULT = "default"
    HIGH = "high"
    HIGHEST = "highest"


# One for both operands, or one for each.
PrecisionLike: TypeAlias = Precision | str | tuple[Precision | str, Precision | str] | None


def factors(
    name: str, lhs: ArrayLike, rhs: ArrayLike, result_dtype: DTypeLike | None
) -> list[Array]:
    """The operands of a product, widened to a `result_dtype` but never narrowed to one."""
    if result_dtype is None:
        return of_one_dtype(name, lhs, rhs)
    dtype = common_dtype(as_operand(lhs), as_operand(rhs), prims.scalar(0, as_dtype(result_dtype)))
    return [cast(lhs, dtype), cast(rhs, dtype)]


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: Sequence[Sequence[Sequence[int]]],
    precision: PrecisionLike | None = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """A product over `((lhs_summed, rhs_summed), (lhs_batch, rhs_batch))`.

    The result has the batch axes, then the free axes of `lhs`, then those of `rhs`. It has the
    full precision of its dtype, unless `precision` allows a GPU or a TPU less.
    """
    level = check_precision("dot_general", precision)
    left, right = factors("dot_general", lhs, rhs, preferred_element_type)
    summed, batch = dimension_numbers
    product = prims.dot_general(left, right, summed, batch, level)
    return product if preferred_element_type is None else product.astype(preferred_element_type)


def dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    precision: PrecisionLike | None = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    dimension_numbers: Sequence[Sequence[Sequence[int]]] | None = None,
) -> Array:
    """A product of vectors or matrices; with `dimension_numbers`, any `dot_general`."""
    if dimension_numbers is None:
        ranks = to_array(lhs).ndim, to_array(rhs).ndim
        if not set(ranks) <= {1, 2}:
            raise shape_error(f"dot takes vectors and matrices, not ranks {ranks}. Use matmul.")
        dimension_numbers = ((ranks[0] - 1,), (0,)), ((), ())
    return dot_general(lhs, rhs, dimension_numbers, precision, preferred_element_type)


def batch_matmul(lhs: ArrayLike, rhs: ArrayLike, precision: PrecisionLike | None = None) -> Array:
    """The products of two stacks of matrices."""
    rank = to_array(lhs).ndim
    batch = range(rank - 2)
    return dot_general(lhs, rhs, (((rank - 1,), (rank - 2,)), (batch, batch)), precision)
