"""Which matrices go to Ferrule's own routines, which beat LAPACK's at small sizes.

The CPU back end writes those, in `library/small`, and eager code calls the same machine code.
"""

from __future__ import annotations

from typing import Any

from ferrule.core import hooks
from ferrule.core.array import Array
from ferrule.core.dims import Size, product
from ferrule.core.primitive import Builtin
from ferrule.core.types import ShapedArray

# The largest side at which each beats LAPACK: for a few matrices, and for a stack of `_MANY`.
# A few matrices leave `eigh` and `svd` to LAPACK, so that their vectors have NumPy's signs.
_LARGEST = {
    "cholesky": (12, 64),
    "lu": (24, 64),
    "solve": (32, 64),
    "qr": (16, 48),
    "eigh": (0, 16),
    "svd": (0, 24),
}
_MANY = 16
MOST_ENTRIES = 4096
# Larger real matrices go through panels of this many columns, for as long as they stay in cache.
PANEL_WIDTH = 16
_LARGEST_IN_PANELS = 256


def suits(kind: str, a: Array, *others: Size) -> bool:
    """For these matrices; `others` are any further sizes, which must be known and not 0."""
    *batch, m, n = a.shape
    if not all(isinstance(size, int) and size > 0 for size in (m, n, *others)):
        return False
    count, m, n = product(batch), int(m), int(n)
    side = _LARGEST[kind][not isinstance(count, int) or count >= _MANY]
    return min(m, n) <= side and m * n <= MOST_ENTRIES


def suits_panels(a: Array, most_columns: int = _LARGEST_IN_PANELS) -> bool:
    m, n = a.shape[-2:]
    if a.dtype.kind != "f" or not (isinstance(m, int) and isinstance(n, int)):
        return False
    return 0 < n <= min(m, most_columns) and m * n <= _LARGEST_IN_PANELS**2


def suits_columns(b: Array) -> bool:
    """Whether a solve has so many right-hand sides that they fill the lanes, as a stack would."""
    n, width = b.shape[-2:]
    is_known = isinstance(n, int) and isinstance(width, int)
    return is_known and 0 < n * n <= MOST_ENTRIES and width >= 2 * PANEL_WIDTH


small_p = Builtin("small_factorisation", multiple_results=True)
small_p.def_lowering(lambda *operands, **params: hooks.lower_small(*operands, **params), "cpu")


@small_p.def_abstract_eval
def _small_types(
    *operands: ShapedArray, results: tuple[ShapedArray, ...], **others: Any
) -> list[ShapedArray]:
    return [ShapedArray(operands[-1].shape[:-2] + item.shape, item.dtype) for item in results]


def call(
    routine: str, operands: list[Array], results: list[ShapedArray], *sizes: Size
) -> list[Array]:
    """The last of `operands` is a stack of matrices, and `results` are as many as it has."""
    items = tuple(ShapedArray(x.shape[operands[-1].ndim - 2 :], x.dtype) for x in results)
    return small_p(*operands, routine=routine, sizes=tuple(map(int, sizes)), results=items)
