"""Factorisations on an NVIDIA GPU, by the custom calls to cuSOLVER that `jax.export` keeps stable.

JAX's CUDA plugin holds the handlers. Each takes a stack of any of the four dtypes, and otherwise
has the contract of LAPACK's routine of that name.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.backends.xla import syntax
from ferrule.backends.xla.builder import current_builder, operation
from ferrule.backends.xla.lowerings.factorising import is_tiny, rows_in_order
from ferrule.core.array import Array
from ferrule.core.primitive import Operands, Params
from ferrule.core.types import INDEX, ShapedArray, real_dtype
from ferrule.primitives.linalg import scaling, stacks
from ferrule.primitives.linalg.stacks import INT32, columns, rows, transposed

# Jacobi's SVD is the quicker one up to the first side. Up to the second it takes a whole stack at
# once, but only if it is asked for complete bases.
_LARGEST_BY_JACOBI, _LARGEST_STACKED = 1024, 32


def serves(name: str, operands: Operands, params: Params) -> bool:
    """Whether the rule here replaces the general one.

    The tiniest matrices are better unrolled, where they fuse, and cuSOLVER has no pivoted QR. The
    general rule for a scaled LU comes back here with the scaled matrix.
    """
    if name not in LOWERINGS or any(x.size == 0 for x in operands):
        return False
    if params.get("pivoting") or params.get("scaled"):
        return False
    return name in ("qr", "eigh", "svd") or not is_tiny(operands[-1], columns=name != "swap_rows")


def _custom_call(
    target: str, layouts: Sequence[Sequence[str]], aliases: Sequence[str], options: dict[str, str]
) -> dict[str, str]:
    return {
        "call_target_name": syntax.quoted(target),
        "api_version": "4 : i32",
        "backend_config": f"{{{', '.join(f'{key} = {x}' for key, x in options.items())}}}",
        "operand_layouts": f"[{', '.join(layouts[0])}]",
        "result_layouts": f"[{', '.join(layouts[1])}]",
        "output_operand_aliases": f"[{', '.join(aliases)}]",
    }


def _call(
    routine: str, operands: Operands, *results: ShapedArray, **options: str
) -> Sequence[Array]:
    """What is written over the first operand, and then `results`."""
    a = operands[0]

    def layout(x: Array | ShapedArray) -> str:
        axes = list(reversed(range(x.ndim)))
        return syntax.layout([*axes[1::-1], *axes[2:]] if x.ndim == a.ndim else axes)

    types = [a.type, *results]
    layouts = list(map(layout, operands)), list(map(layout, types))
    aliases = [syntax.alias(0, 0, len(types))]
    attributes = _custom_call(f"cusolver_{routine}_ffi", layouts, aliases, options)
    return current_builder().operation(
        "custom_call", operands, types, takes_token=False, gives_token=False, **attributes
    )


def _each(a: Array, dtype: np.dtype[Any], *sizes: int) -> ShapedArray:
    """The type of one array for each matrix of `a`."""
    return ShapedArray((*a.shape[:-2], *sizes), dtype)


def _sides(a: Array) -> tuple[int, int, int]:
    m, n = map(int, a.shape[-2:])
    return m, n, min(m, n)


def _excess(largest: Array) -> Array:
    """By how many powers of 2 these lie outside the range in which sums of squares are safe.

    LAPACK scales such a matrix itself. cuSOLVER does not promise to.
    """
    power, reach = scaling.exponent(largest), scaling.ordinary_reach(np.finfo(largest.dtype).maxexp)
    return power - prims.minimum(prims.maximum(power, -reach), reach)


def _moderated(a: Array) -> tuple[Array, Array, Array]:
    """Which matrices are finite, each divided by a power of 2, and its exponent."""
    finite, a = stacks.sanitized(a)
    power = _excess(stacks.largest_entry(a))
    return finite, scaling.ldexp(a, -power), power


def _cholesky(a: Array) -> Array:
    whole = stacks.hermitian_from_lower(a)
    factor, status = _call("potrf", [whole], _each(a, INT32), lower=syntax.boolean(True))
    finite = stacks.all_finite(stacks.lower_part(factor))  # A NaN need not set the status.
    return stacks.lower_part(stacks.nan_on_failure(finite, status, [factor])[0])


def _lu(a: Array, *, scaled: bool = False) -> list[Array]:
    finite, a = stacks.sanitized(a)
    # A status says only that a pivot is zero, and the factors are still right.
    factors, pivots, _ = _call("getrf", [a], _each(a, INT32, _sides(a)[2]), _each(a, INT32))
    return [stacks.nan_unless(finite, factors), prims.sub(pivots, 1)]


def _swap_rows(pivots: Array, b: Array, *, undo: bool, onward: bool) -> Array:
    shape, by_rows = b.shape[:-1], [syntax.layout(reversed(range(pivots.ndim)))]
    attributes = _custom_call("cu_lu_pivots_to_permutation", [by_rows] * 2, [], {})
    order = operation("custom_call", [pivots], ShapedArray(shape, INT32), **attributes)
    order = prims.convert(order, INDEX)
    if undo:
        *matrices, row = (prims.iota(shape, axis) for axis in range(len(shape)))
        order = prims.scatter(prims.zeros_like(row), row, [*matrices, order], "set", unique=True)
    return rows_in_order(b, order)


def _qr(a: Array, *, complete: bool, pivoting: bool) -> list[Array]:
    m, _, k = _sides(a)
    inner = m if complete else k
    finite, a = stacks.sanitized(a)
    # To scale a column scales that of `r`, and leaves `q` as it is.
    powers = stacks.as_row(_excess(prims.reduce_max(abs(a), [a.ndim - 2])))
    moderate = scaling.ldexp(a, stacks.spread(-powers, m))
    packed, scales = _call("geqrf", [moderate], _each(a, a.dtype, k))
    (q,) = _call("orgqr", [stacks.resized(columns(packed, 0, k), m, inner), scales])
    r = scaling.ldexp(rows(packed, 0, inner), stacks.spread(powers, inner))
    return [stacks.nan_unless(finite, q), stacks.upper_part(stacks.nan_unless(finite, r))]


def _eigh(a: Array, *, vectors: bool, smooth: bool) -> list[Array]:
    finite, a, power = _moderated(stacks.hermitian_from_lower(a))
    results = _each(a, real_dtype(a.dtype), _sides(a)[0]), _each(a, INT32)
    # The handler then chooses Jacobi's method or divide and conquer, by the size.
    v, w, status = _call("syevd", [a], *results, algorithm="0 : ui8", lower=syntax.boolean(True))
    return stacks.nan_on_failure(finite, status, [scaling.ldexp(w, power), v][: 1 + vectors])


def _svd(a: Array, *, vectors: str, smooth: bool) -> list[Array]:
    m, n, k = _sides(a)
    by_jacobi = max(m, n) <= _LARGEST_BY_JACOBI
    if m < n and not by_jacobi:  # `gesvd` takes no wide matrix
        s, *sides = _svd(transposed(a), vectors=vectors, smooth=smooth)
        return [s, *map(transposed, reversed(sides))]
    finite, a, power = _moderated(a)
    complete, wanted = vectors == "complete" or max(m, n) <= _LARGEST_STACKED, vectors != "none"
    options = {"full_matrices": syntax.boolean(complete), "compute_uv": syntax.boolean(wanted)}
    bases = [_each(a, a.dtype, side, side if complete else k) for side in (m, n)]
    if not by_jacobi:
        options["transposed"] = syntax.boolean(False)
        bases = bases if wanted else [ShapedArray((), a.dtype)] * 2
    results = _each(a, real_dtype(a.dtype), k), *bases, _each(a, INT32)
    _, s, u, v, status = _call("gesvdj" if by_jacobi else "gesvd", [a], *results, **options)
    found = [scaling.ldexp(s, power)]
    if wanted:
        vh = stacks.adjoint(v) if by_jacobi else v
        found += [u, vh] if vectors == "complete" else [columns(u, 0, k), rows(vh, 0, k)]
    return stacks.nan_on_failure(finite, status, found)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "cholesky": _cholesky,
    "lu": _lu,
    "swap_rows": _swap_rows,
    "qr": _qr,
    "eigh": _eigh,
    "svd": _svd,
}
