"""The product of a sparse array and a dense one.

On the CPU, threads take blocks of the entries, and run one of the `kernels` on each. Any other back
end gets a gather and a scatter.
"""

from __future__ import annotations

import functools
import math

import numpy as np

import ferrule.numpy as xp
from ferrule import Array, Linear, Primitive, ShapedArray, lax, vmap
from ferrule.errors import ConcretizationError, located
from ferrule.extend import Axes, Operands, Tangents, native
from ferrule.scipy.sparse import kernels
from ferrule.scipy.sparse.patterns import Pattern
from ferrule.typing import ArrayLike

# A smaller product is better fused with the work around it.
_LEAST_ENTRIES = 128
_TERMS_IN_A_BLOCK, _MOST_BLOCKS, _MOST_PARTIAL_SUMS = 16_384, 64, 8
_ENTRIES_IN_A_LINE = 8

# `product_p(data, x, pattern=)` maps `(*batch, entries)` and `(*batch, n, k)` to `(*batch, m, k)`.
product_p = Primitive("sparse_product")


def product(pattern: Pattern, data: Array, x: Array) -> Array:
    """`A @ x` for a vector, a matrix or a stack of matrices."""
    if x.ndim > 2:
        return vmap(lambda each: product(pattern, data, each))(x)
    dtype = xp.result_type(data, x)
    if dtype.kind == "c":  # as real products, with the two parts of `x` side by side
        if xp.iscomplexobj(data):
            return _complex(*(product(pattern, part, x) for part in (data.real, data.imag)))
        both = vmap(lambda part: product(pattern, data, part))(xp.stack([x.real, x.imag]))
        return _complex(both[0], both[1])
    columns = x[:, None] if x.ndim == 1 else x
    y = product_p(xp.asarray(data, dtype), xp.asarray(columns, dtype), pattern=pattern)
    return y[:, 0] if x.ndim == 1 else y


def _complex(real: Array, imaginary: Array) -> Array:
    """`real + 1j * imaginary`, in which an infinity makes no NaN."""
    return lax.complex(real.real - imaginary.imag, real.imag + imaginary.real)


@product_p.def_abstract_eval
def _type(data: ShapedArray, x: ShapedArray, *, pattern: Pattern) -> ShapedArray:
    return ShapedArray((*x.shape[:-2], pattern.shape[0], x.shape[-1]), x.dtype)


@product_p.def_impl
def _impl(data: np.ndarray, x: np.ndarray, *, pattern: Pattern) -> np.ndarray:
    y = np.empty((*x.shape[:-2], pattern.shape[0], x.shape[-1]), x.dtype)
    dtype = np.float32 if x.dtype == np.float16 else x.dtype  # which SciPy lacks
    for item in np.ndindex(x.shape[:-2]):
        y[item] = pattern.filled(data[item].astype(dtype, copy=False)) @ x[item]
    return y


@product_p.def_jvp(symbolic_zeros=True)
def _jvp(primals: Operands, tangents: Tangents, *, pattern: Pattern) -> tuple[Array, Array]:
    pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
    terms = [product_p(a, b, pattern=pattern) for a, b in pairs if a is not None and b is not None]
    return product_p(*primals, pattern=pattern), functools.reduce(xp.add, terms)


@product_p.def_transpose
def _transpose(
    cotangent: Array, data: Array | Linear, x: Array | Linear, *, pattern: Pattern
) -> tuple[Array | None, Array | None]:
    if not isinstance(data, Linear):
        return None, product_p(data, cotangent, pattern=pattern.transposed)
    if isinstance(x, Linear):
        raise TypeError(located("a sparse product is not linear in both factors. Use vjp."))
    return (_rows(cotangent, pattern.rows) * _rows(x, pattern.columns)).sum(-1), None


@product_p.def_batching
def _batch(operands: Operands, axes: Axes, *, pattern: Pattern) -> tuple[Array, int]:
    (data, x), (data_axis, x_axis) = operands, axes
    if data_axis is None:  # more columns for the same matrix
        assert x_axis is not None
        x = xp.moveaxis(x, x_axis, -1)
        y = product_p(data, x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1]), pattern=pattern)
        return y.reshape(*y.shape[:-1], *x.shape[-2:]), y.ndim
    data = xp.moveaxis(data, data_axis, 0)
    x = (
        xp.broadcast_to(x, (data.shape[0], *x.shape))
        if x_axis is None
        else xp.moveaxis(x, x_axis, 0)
    )
    return product_p(data, x, pattern=pattern), 0


def _rows(x: Array, chosen: np.ndarray) -> Array:
    return x[..., chosen.astype(np.int64), :]


@product_p.def_lowering
def _by_scatter(data: Array, x: Array, *, pattern: Pattern) -> Array:
    zeros = xp.zeros(_type(data.type, x.type, pattern=pattern).shape, x.dtype)
    terms = data[..., None] * _rows(x, pattern.columns)
    return zeros.at[..., pattern.rows.astype(np.int64), :].add(terms)


@product_p.def_lowering(platform="cpu")
def _on_cpu(data: Array, x: Array, *, pattern: Pattern) -> Array:
    width, order = x.shape[-1], pattern.compressed.order
    is_usual = x.dtype.name in kernels.SCALARS and isinstance(width, int) and width
    if not is_usual or len(pattern) < _LEAST_ENTRIES:
        return _by_scatter(data, x, pattern=pattern)
    blocks = min(max(len(pattern) * int(width) // _TERMS_IN_A_BLOCK, 1), _MOST_BLOCKS)
    if order is None:
        return _by_rows(data, x, pattern, blocks)
    if (values := known(data)) is not None:
        return _by_rows(xp.asarray(values[..., order]), x, pattern, blocks)
    if _is_local(order):
        return _by_rows(data, x, pattern, blocks, order)
    return _by_entries(data, x, pattern, blocks)


def _is_local(order: np.ndarray) -> bool:
    """Whether reading data in this order uses each cache line again soon, as in a banded matrix."""
    sample = order[len(order) // 2 :][:_TERMS_IN_A_BLOCK]
    return 2 * len(np.unique(sample // _ENTRIES_IN_A_LINE)) <= len(sample)


def _by_rows(data: Array, x: Array, pattern: Pattern, blocks: int, *order: np.ndarray) -> Array:
    (*batch, _, width), height = x.shape, pattern.shape[0]
    indices, indptr, _ = pattern.compressed
    # If the blocks divide the rows, the result needs no trimming.
    blocks = next((n for n in range(blocks, blocks // 2, -1) if height % n == 0), blocks)
    rows = math.ceil(height / min(blocks, height))
    bounds = np.arange(0, height, rows)[:, None] + np.arange(rows + 1)
    commonest = int(np.bincount(np.diff(indptr)).argmax())
    kernel = kernels.by_rows(x.dtype.name, indices.itemsize, width, commonest, bool(order))
    y = _in_blocks(kernel, indptr[np.minimum(bounds, height)], rows, x, data, indices, *order)
    return y.reshape(*batch, len(bounds) * rows, width)[..., :height, :]


def _by_entries(data: Array, x: Array, pattern: Pattern, blocks: int) -> Array:
    """For entries that do not come row by row. Each block sums into a whole result of its own."""
    height = pattern.shape[0]
    blocks = max(min(blocks, len(pattern) // (2 * height), _MOST_PARTIAL_SUMS), 1)
    ends = np.linspace(0, len(pattern), blocks + 1).astype(pattern.rows.dtype)
    kernel = kernels.by_entries(x.dtype.name, ends.itemsize, x.shape[-1])
    bounds = np.column_stack([ends[:-1], ends[1:]])
    return _in_blocks(kernel, bounds, height, x, data, pattern.columns, pattern.rows).sum(-3)


def _in_blocks(
    kernel: native.NativeFunction, bounds: np.ndarray, rows: int, x: Array, *vectors: ArrayLike
) -> Array:
    """A result of so many `rows` for each row of `bounds`, which says where its entries are."""
    batch = *x.shape[:-2], len(bounds)

    def for_each_block(operand: Array, rank: int) -> Array:
        return xp.broadcast_to(xp.expand_dims(operand, -rank - 1), batch + operand.shape[-rank:])

    operands = [xp.broadcast_to(bounds, batch + bounds.shape[1:]), for_each_block(x, 2)]
    operands += [for_each_block(xp.asarray(vector), 1) for vector in vectors]
    terms = operands[2].size * x.shape[-1] // len(bounds)
    return native.call(
        kernel,
        operands,
        [ShapedArray((rows, x.shape[-1]), x.dtype)],
        [(np.int64, rows)],
        batch=batch,
        zeroed=False,
        parallel=not isinstance(terms, int) or terms >= 2 * _TERMS_IN_A_BLOCK,
    )[0]


def known(x: object) -> np.ndarray | None:
    """The values of `x`, unless they are traced or carry a derivative."""
    try:
        return np.asarray(x)
    except ConcretizationError:
        return None
