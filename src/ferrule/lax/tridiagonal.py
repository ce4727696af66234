"""Tridiagonal systems, solved many at a time, with row exchanges for those that need them.

Each step of the elimination treats a whole vector of systems. The primitive has the rows along
`axis`, counted from the end. On the other axes its diagonals broadcast against its right-hand
sides, so that a matrix is eliminated once for all of them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ferrule import numpy as xp
from ferrule.control.branches import cond
from ferrule.control.loops import scan
from ferrule.core.array import Array, ArrayLike
from ferrule.core.errors import ShapeError
from ferrule.core.primitive import Axes, Operands, Primitive, Tangents
from ferrule.core.source import Source, current_source, located
from ferrule.core.types import Linear, ShapedArray
from ferrule.errors import require
from ferrule.jitting.function import jit
from ferrule.lax.arranging import pad

_Row: TypeAlias = Sequence[Array]  # what a step of the elimination carries, reads or writes

_THREADS = 128
# Beyond this relative error, its first-order estimate fails and may even shrink again.
_DOUBTFUL = 1 / 16


def tridiagonal_solve(
    dl: ArrayLike, d: ArrayLike, du: ArrayLike, b: ArrayLike, *, perturb_singular: bool = False
) -> Array:
    """The `x` for which `dl[i] * x[i - 1] + d[i] * x[i] + du[i] * x[i + 1] = b[i]`.

    The diagonals have shape `(..., m)`; `dl[..., 0]` and `du[..., -1]` are not read. `b` holds
    matrices `(..., m, k)`, or vectors if it has no more axes than they do. A singular matrix raises
    LinAlgError, unless `perturb_singular` asks for its tiny pivots to be enlarged.
    """
    *diagonals, b = _in_one_dtype(dl, d, du, b)
    vectors = b.ndim <= max(x.ndim for x in diagonals)
    shapes = [*(x.shape for x in diagonals), b.shape if vectors else b.shape[:-1]]
    try:
        if not all(shapes) or any(shape[-1] != shapes[0][-1] for shape in shapes):
            raise ValueError
        xp.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(
            located(
                f"tridiagonal_solve cannot take diagonals of shapes {shapes[0]}, {shapes[1]} and "
                f"{shapes[2]} with b of shape {b.shape}. Give all three the shape (..., m), with a "
                "zero before dl and after du, and b the shape (..., m) or (..., m, k)."
            )
        ) from None
    if not vectors:
        diagonals = [x[..., None] for x in diagonals]
    return _solve(*diagonals, b, axis=-1 if vectors else -2, perturb=bool(perturb_singular))


def _solve(*operands: Array, axis: int, perturb: bool) -> Array:
    b = xp.broadcast_arrays(*operands)[-1]
    diagonals = (x[(None,) * (b.ndim - x.ndim)] for x in xp.broadcast_arrays(*operands[:-1]))
    return tridiagonal_solve_p(*diagonals, b, axis=axis, perturb=perturb)


def _in_one_dtype(*operands: ArrayLike) -> list[Array]:
    arrays = list(map(xp.asarray, operands))
    dtypes = {x.dtype.name for x in arrays if x.dtype.kind in "fc"} or {"float64"}
    if len(dtypes) > 1 or "float16" in dtypes:
        raise TypeError(
            located(
                "tridiagonal_solve needs operands of one dtype, of single or double precision, "
                f"not {', '.join(x.dtype.name for x in arrays)}. Convert them with astype()."
            )
        )
    return [x.astype(min(dtypes)) for x in arrays]


tridiagonal_solve_p = Primitive("tridiagonal_solve")


@tridiagonal_solve_p.def_abstract_eval
def _type(*operands: ShapedArray, axis: int, perturb: bool) -> ShapedArray:
    return operands[-1]


def _previous(x: Array, axis: int = 0) -> Array:
    """Row `i - 1` in row `i`."""
    return _shifted(x, axis, 1, 0)


def _next(x: Array, axis: int = 0, beyond: float = 0) -> Array:
    """Row `i + 1` in row `i`."""
    return _shifted(x, axis, -1, beyond)


def _shifted(x: Array, axis: int, by: int, fill: float) -> Array:
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = by, -by, 0
    return pad(x, xp.asarray(fill, x.dtype), widths)


@tridiagonal_solve_p.def_jvp(symbolic_zeros=True)
def _jvp(primals: Operands, tangents: Tangents, *, axis: int, perturb: bool) -> tuple[Array, Array]:
    x = tridiagonal_solve_p(*primals, axis=axis, perturb=perturb)
    lower, middle, upper, side = tangents
    # Shifting a corner out and back drops it, even if it is NaN.
    changes = [
        side,
        None if lower is None else -_previous(_next(lower, axis) * x, axis),
        None if middle is None else -middle * x,
        None if upper is None else -_next(_previous(upper, axis) * x, axis),
    ]
    change = functools.reduce(xp.add, (each for each in changes if each is not None))
    return x, tridiagonal_solve_p(*primals[:3], change, axis=axis, perturb=perturb)


@tridiagonal_solve_p.def_transpose(linear=(3,))
def _transpose(
    cotangent: Array, dl: Array, d: Array, du: Array, b: Linear, *, axis: int, perturb: bool
) -> tuple[Array | None, ...]:
    if any(isinstance(x, Linear) for x in (dl, d, du)):
        raise TypeError(located("tridiagonal_solve is linear only in b. Use vjp for the rest."))
    diagonals = _previous(du, axis), d, _next(dl, axis)
    return None, None, None, tridiagonal_solve_p(*diagonals, cotangent, axis=axis, perturb=perturb)


@tridiagonal_solve_p.def_batching
def _batch(operands: Operands, axes: Axes, *, axis: int, perturb: bool) -> tuple[Array, int]:
    pairs = zip(operands, axes, strict=True)
    leading = (x[None] if at is None else xp.moveaxis(x, at, 0) for x, at in pairs)
    return _solve(*leading, axis=axis, perturb=perturb), 0


def _unless_singular(x: Array, singular: Array) -> Array:
    return require(
        x,
        ~singular,
        "tridiagonal_solve met a pivot that is zero, or is lost in rounding error: a matrix is "
        "singular. Check its diagonals and its boundary rows, or use float64.",
        np.linalg.LinAlgError,
    )


@tridiagonal_solve_p.def_lowering
def _eliminate(*operands: Array, axis: int, perturb: bool) -> Array:
    if _is_empty(operands[-1]):
        return operands[-1]
    system = [xp.moveaxis(x, axis, 0) for x in operands]
    if perturb:
        return xp.moveaxis(_with_exchanges(*system, perturb=True), 0, axis)
    x, unsafe = _without_exchanges(*system)
    x = xp.moveaxis(x, 0, axis)

    def mended() -> Array:
        careful = xp.moveaxis(_with_exchanges(*system, perturb=False), 0, axis)
        return xp.where(xp.expand_dims(unsafe, axis), careful, x)

    return cond(unsafe.any(), mended, lambda: x)


def _is_empty(x: Array) -> bool:
    return any(isinstance(size, int) and size == 0 for size in x.shape)


def _without_exchanges(dl: Array, d: Array, du: Array, b: Array) -> tuple[Array, Array]:
    """The Thomas algorithm, which is faster; and the systems for which it is not safe."""
    most_roundings = float(xp.finfo(d.dtype).eps) ** -0.75

    def down(carry: _Row, row: _Row) -> tuple[_Row, _Row]:
        (ratio, y, roundings), (lower, middle, upper, side) = carry, row
        taken = lower * ratio
        pivot = middle - taken
        inverse = 1 / pivot
        # A pivot that outgrows its diagonal swamps it, and cancellations may leave it mere noise.
        roundings = abs(taken * inverse) * roundings + 1
        safe = (abs(pivot) <= 4 * abs(middle)) & (roundings < most_roundings)
        reduced = [upper * inverse, (side - lower * y) * inverse]
        return (*reduced, xp.where(safe, roundings, math.nan)), reduced

    def up(x: Array, row: _Row) -> tuple[Array, Array]:
        x = row[1] - row[0] * x
        return x, x

    zeros: _Row = tuple(xp.zeros(x.shape[1:], x.dtype) for x in (d, b, d.real))
    rows = _previous(_next(dl)), d, _next(_previous(du)), b
    (*_, roundings), reduced = scan(down, zeros, rows)
    return scan(up, zeros[1], reduced, reverse=True)[1], xp.isnan(roundings)


def _with_exchanges(dl: Array, d: Array, du: Array, b: Array, *, perturb: bool) -> Array:
    """Partial pivoting. tridiagonal.cu follows this step for step."""
    eps = float(xp.finfo(d.dtype).eps)

    def down(carry: _Row, row: _Row) -> tuple[_Row, _Row]:
        # What is left of one row is `p * x[i] + q * x[i + 1] = y`. Of that and the next row, the
        # one that starts with the larger number is finished, and clears the other's start.
        (p, q, y, error, drift, singular), (lower, middle, upper, side) = carry, row
        # A `p` that is all rounding error does no harm unless it is alone in its row or its column.
        singular |= (error >= 1) & ((lower == 0) | (q == 0))
        was_doubtful = error >= _DOUBTFUL
        swap = abs(lower) > abs(p)
        new, old = (lower, middle, upper, side), (p, q, xp.zeros_like(p), y)
        done = [xp.where(swap, *pair) for pair in zip(new, old, strict=True)]
        rest = [xp.where(swap, *pair) for pair in zip(old, new, strict=True)]
        factor = rest[0] / (xp.where(done[0] == 0, 1, done[0]) if perturb else done[0])
        p, q, y = (a - factor * b for a, b in zip(rest[1:], done[1:], strict=True))
        # The relative errors of `p` and of `p / q`, which cancellation magnifies, up to 1.
        kept, taken = abs(rest[1]), abs(factor * done[1])
        noises = [
            x * (drift + 2 * eps) for x in (xp.minimum(kept, taken), xp.where(swap, kept, taken))
        ]
        error, drift = (xp.where(noise >= abs(p), 1, noise / abs(p)) for noise in noises)
        # The determinant combines any two successive `p`, so it is mere noise if both are.
        singular |= was_doubtful & (error >= _DOUBTFUL)
        return (p, q, y, error, drift, singular), done

    def up(carry: _Row, row: _Row) -> tuple[_Row, Array]:
        (first, second), (pivot, near, far, y) = carry, row
        x = (y - near * first - far * second) / pivot
        return (x, first), x

    du = _next(_previous(du))
    p, q, y = (xp.take(x, 0, axis=0, mode="fill", fill_value=1) for x in (d, du, b))
    error = (p == 0).astype(p.real.dtype)
    start: _Row = p, q, y, error, error, xp.zeros(p.shape, bool)
    # A row of the identity comes last, to finish the one before it.
    rows = _next(dl), _next(d, beyond=1), _next(du), _next(b)
    (*_, singular), (pivots, *reduced) = scan(down, start, rows)
    if perturb:
        pivots = _enlarged(pivots, reduced[0], reduced[1], eps)
    beyond: _Row = (xp.zeros_like(y),) * 2
    _, x = scan(up, beyond, (pivots, *reduced), reverse=True)
    return x if perturb else _unless_singular(x, singular)


def _enlarged(pivots: Array, near: Array, far: Array, eps: float) -> Array:
    sizes = xp.maximum(abs(pivots), xp.maximum(abs(near), abs(far)))
    largest = xp.max(sizes, axis=0, initial=0)
    least = eps * xp.where(largest == 0, 1, largest)
    return xp.where(abs(pivots) < least, least * xp.where(pivots == 0, 1, xp.sign(pivots)), pivots)


@functools.lru_cache(maxsize=64)
def _compiled(line: Source) -> Callable[..., Array]:
    """One for each of the user's lines, since a program's errors name the line that traced it."""
    return jit(_eliminate, static_argnames=("axis", "perturb"))


# Eager code runs this too, and so compiles the loops once for each shape.
@tridiagonal_solve_p.def_lowering(platform="cpu")
def _on_cpu(*operands: Array, axis: int, perturb: bool) -> Array:
    return _compiled(current_source())(*operands, axis=axis, perturb=perturb)


@functools.cache
def cuda_kernel() -> Primitive:
    from ferrule.foreign.cuda_kernels import cuda  # slow to import, and only a GPU needs it

    return cuda(
        Path(__file__).with_suffix(".cu"),
        {"float32": "tridiagonal_f32", "float64": "tridiagonal_f64"},
        "(n,m),(n,m),(n,m),(n,m)->(n,m),(m)",
        scratch="(3,n,m)",
        zeroed=False,
        launch=lambda batch, n, m: (-(-batch * m // _THREADS), _THREADS),
    )


@tridiagonal_solve_p.def_lowering(platform="cuda")
def _on_cuda(*operands: Array, axis: int, perturb: bool) -> Array:
    b = operands[-1]
    if perturb or b.dtype.kind == "c" or _is_empty(b):
        return _eliminate(*operands, axis=axis, perturb=perturb)
    # Neighbouring threads take neighbouring systems, which should be neighbours in memory.
    system = [xp.moveaxis(xp.broadcast_to(x, b.shape), axis, 0) for x in operands]
    x, singular = cuda_kernel()(*(x.reshape(b.shape[axis], -1) for x in system))
    return xp.moveaxis(_unless_singular(x, singular != 0).reshape(system[0].shape), 0, axis)
