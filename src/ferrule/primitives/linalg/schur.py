"""The complex Schur form, which serves other algorithms and has no derivative of its own."""

from __future__ import annotations

from ferrule import primitives as prims
from ferrule.core.array import Array
from ferrule.core.types import ShapedArray, complex_dtype, real_dtype
from ferrule.primitives.linalg import stacks
from ferrule.primitives.linalg.routines import (
    STATUS,
    Updated,
    call,
    result,
    scratch,
    stride,
    workspace,
)
from ferrule.primitives.linalg.stacks import INT32, as_row, transposed

# --- schur(a) -> t, z with a = z t z^H and t upper triangular


def _schur_types(a: ShapedArray) -> list[ShapedArray]:
    return [ShapedArray(a.shape, complex_dtype(a.dtype))] * 2


schur = stacks.stack_primitive("schur", _schur_types, multiple_results=True)


@schur.def_lowering
def schur_factors(a: Array, as_complex: bool = True) -> list[Array]:
    """Unless `as_complex`, a real matrix has a block of two in `t` for each conjugate pair."""
    n, dtype, is_complex = a.shape[-1], a.dtype, a.dtype.kind == "c"
    finite, a = stacks.sanitized(a)
    unused = scratch(INT32, 1)  # These arguments serve only to sort the eigenvalues.
    problem = "V", "N", unused, n, Updated(transposed(a)), stride(n), unused
    values = [scratch(dtype, n)] * (1 if is_complex else 2)
    work = [workspace(dtype), scratch(real_dtype(dtype), n)][: 1 + is_complex]
    vectors = result(dtype, n, n), stride(n)
    t, z, status = call("gees", a, *problem, *values, *vectors, *work, unused, STATUS)
    t, z = transposed(t), transposed(z)
    factors = _triangular(t, z) if as_complex and not is_complex else [t, z]
    return stacks.nan_on_failure(finite, status, factors)


def _triangular(t: Array, z: Array) -> list[Array]:
    """From the real form, so that eigenvalues are exactly real or exactly conjugate.

    A pair comes from a block `[[p, b], [c, p]]`, as `p ± i sqrt(-b c)`.
    """
    last = t.ndim - 2  # the axis of rows, which is the last axis of a stack of vectors
    c = prims.select(prims.iota(t.shape, last) == prims.iota(t.shape, last + 1) + 1, t, 0).sum(-2)
    b = prims.select(prims.iota(t.shape, last) + 1 == prims.iota(t.shape, last + 1), t, 0).sum(-1)
    first = c != 0
    imaginary = prims.sqrt(abs(b)) * prims.sqrt(abs(c))
    cosine, sine = (prims.select(first, x / prims.hypot(b, imaginary), 0) for x in (b, imaginary))

    def later(x: Array) -> Array:
        return prims.shifted(x, x.ndim - 1, 1, False, fill=0)

    cosine = as_row(prims.select(first | later(first), cosine + later(cosine), 1))

    def turned(x: Array, unit: complex) -> Array:
        """Each pair of columns, times `[[cosine, unit * sine], [unit * sine, cosine]]`."""
        following = prims.shifted(x, x.ndim - 1, 1, True, fill=0)
        return x * cosine + unit * (following * as_row(sine) + later(x * as_row(sine)))

    values = prims.make_complex(stacks.diagonal_of(t), imaginary - later(imaginary))
    above = stacks.upper_part(transposed(turned(transposed(turned(t, 1j)), -1j)), strict=True)
    return [stacks.with_diagonal(above, values), turned(z, 1j)]


# --- reordered(t, z, leading): the same factorisation, with the marked eigenvalues first

reordered = stacks.stack_primitive("reorder_schur", lambda t, z, _: [t, z], multiple_results=True)


@reordered.def_lowering
def _reordered(t: Array, z: Array, leading: Array) -> list[Array]:
    n, unused = t.shape[-1], scratch(t.dtype, 1)
    factors = Updated(transposed(t)), stride(n), Updated(transposed(z)), stride(n)
    rest = scratch(t.dtype, n), unused, unused, unused, unused, 1, STATUS
    t, z, _ = call("trsen", t, "N", "V", prims.convert(leading, INT32), n, *factors, *rest)
    return [transposed(t), transposed(z)]


def sylvester(t: Array, values: Array, c: Array) -> Array:
    """The `x` for which `t @ x - x * values = c`. LAPACK puts a rounding error for a gap of 0."""
    n, diagonal = t.shape[-1], stacks.with_diagonal(prims.zeros_like(t), values)
    system = transposed(t), stride(n), diagonal, stride(n), Updated(transposed(c)), stride(n)
    x, scale, _ = call("trsyl", t, "N", "N", -1, n, n, *system, result(real_dtype(t.dtype)), STATUS)
    return transposed(x) / stacks.per_matrix(scale, t.shape)
