"""Linear systems and inverses. A singular matrix gives NaN or infinities, not an exception."""

from __future__ import annotations

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import product
from ferrule.core.source import located
from ferrule.numpy.arguments import Axis, as_axes, as_integer, numpy_function
from ferrule.numpy.conversion import to_array
from ferrule.numpy.linalg.operands import as_matrices, solve_with
from ferrule.numpy.shapes import moveaxis, ravel
from ferrule.primitives import linalg
from ferrule.primitives.checks import shape_error
from ferrule.primitives.linalg import stacks


def inverse_of(a: linalg.Factored) -> Array:
    return linalg.solve(a, stacks.identity(a.matrix.shape, a.matrix.dtype))


def solve_by_lu(a: Array, b: Array) -> Array:
    """Each matrix is factorised once, however often it is broadcast."""
    return linalg.solve(linalg.factor(a).broadcast(b.shape[b.ndim - a.ndim : -2]), b)


@numpy_function
def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """The `x` for which `a @ x = b`. `b` is one vector, or else a stack of matrices."""
    b = to_array(b)
    return solve_with("solve", solve_by_lu, a, b, vectors=b.ndim == 1)


@numpy_function
def inv(a: ArrayLike) -> Array:
    """The inverse of each matrix. To multiply by it, `solve` is quicker and more accurate."""
    return inverse_of(linalg.factor(as_matrices("inv", a, square=True)))


@numpy_function
def matrix_power(a: ArrayLike, n: int) -> Array:
    """Each matrix multiplied by itself `n` times; its inverse, if `n` is negative."""
    x, n = to_array(a), as_integer(n, "the exponent")
    stacks.require_matrices("matrix_power", x, square=True)
    if n == 0:
        return stacks.identity(x.shape, x.dtype)
    result = x = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ x if bit == "1" else result @ result
    return result


@numpy_function
def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Axis = None) -> Array:
    """The `x` for which `tensordot(a, x, x.ndim) = b`, once `axes` of `a` are moved to its end."""
    a, b = to_array(a), to_array(b)
    if axes is not None:
        moved = as_axes(axes, a.ndim)
        a = moveaxis(a, moved, range(a.ndim - len(moved), a.ndim))
    shape = a.shape[b.ndim :]
    if product(shape) != b.size or a.size != b.size * b.size:
        raise shape_error(
            f"tensorsolve has shapes {a.shape} and {b.shape}, which make no square system. "
            "Give as many unknowns as equations."
        )
    return prims.reshape(solve(prims.reshape(a, (b.size, b.size)), ravel(b)), shape)


@numpy_function
def tensorinv(a: ArrayLike, ind: int = 2) -> Array:
    """The inverse of `a` under `tensordot` over `ind` axes."""
    a, ind = to_array(a), as_integer(ind, "ind")
    if ind < 1:
        raise ValueError(located(f"tensorinv was given ind={ind}. Give a positive number of axes."))
    first, rest = a.shape[:ind], a.shape[ind:]
    square = as_matrices(
        "tensorinv", prims.reshape(a, (product(first), product(rest))), square=True
    )
    return prims.reshape(inv(square), rest + first)
