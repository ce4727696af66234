"""Matrices that are built from blocks, or from a column and a row."""

from __future__ import annotations

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.numpy.arguments import SizeLike, as_length, numpy_function
from ferrule.numpy.conversion import to_array
from ferrule.numpy.creation import zeros_like
from ferrule.numpy.joining import concatenate
from ferrule.numpy.promotion import common_shape, promote
from ferrule.numpy.shapes import flip, moveaxis, with_rank
from ferrule.primitives.linalg import stacks
from ferrule.typing import ArrayLike


@numpy_function
def block_diag(*arrs: ArrayLike) -> Array:
    """A matrix with these blocks along its diagonal. A vector counts as a row."""
    blocks = [with_rank(x, 2) for x in promote(*map(to_array, arrs or [[]]))]
    batch = common_shape(*(x.shape[:-2] for x in blocks))
    height, width = (sum(x.shape[axis] for x in blocks) for axis in (-2, -1))
    result = prims.full((*batch, height, width), 0, blocks[0].dtype)
    row: Size = 0
    column: Size = 0
    for block in blocks:
        stack = prims.broadcast_to(block, batch + block.shape[-2:])
        result = prims.update_slice(result, stack, [*(0 for _ in batch), row, column])
        row, column = row + block.shape[-2], column + block.shape[-1]
    return result


def _vectors(*values: ArrayLike) -> list[Array]:
    arrays = [with_rank(x, 1) for x in promote(*map(to_array, values))]
    batch = common_shape(*(x.shape[:-1] for x in arrays))
    return [prims.broadcast_to(x, batch + x.shape[-1:]) for x in arrays]


def _by_antidiagonals(values: Array, shape: tuple[Size, Size]) -> Array:
    """The matrices whose entry `[i, j]` is `values[..., i + j]`."""
    positions = prims.add(prims.iota(shape, 0), prims.iota(shape, 1))
    return moveaxis(prims.gather(moveaxis(values, -1, 0), [positions]), (0, 1), (-2, -1))


@numpy_function
def hankel(c: ArrayLike, r: ArrayLike | None = None) -> Array:
    """Constant antidiagonals, with the first column `c` and the last row `r` (by default zeros)."""
    c, r = _vectors(c, zeros_like(c) if r is None else r)
    return _by_antidiagonals(concatenate([c, r[..., 1:]], -1), (c.shape[-1], r.shape[-1]))


@numpy_function
def toeplitz(c: ArrayLike, r: ArrayLike | None = None) -> Array:
    """Constant diagonals, with the first column `c` and the first row `r` (its conjugate)."""
    c, r = _vectors(c, stacks.conjugated(to_array(c)) if r is None else r)
    return flip(hankel(flip(c, -1), r), -2)


@numpy_function
def circulant(c: ArrayLike) -> Array:
    """Each column is the one before, rolled down by one; the first is `c`."""
    (c,) = _vectors(c)
    return toeplitz(c, concatenate([c[..., :1], c[..., :0:-1]], -1))


@numpy_function
def hilbert(n: SizeLike) -> Array:
    """The matrix of `1 / (i + j + 1)`."""
    shape = (as_length(n, "n"),) * 2
    return 1 / (prims.iota(shape, 0) + prims.iota(shape, 1) + 1)
