"""The flux of a tracer between neighbouring cells, with Roe's superbee limiter.

The primitive needs no derivative rule, since Ferrule differentiates its general lowering. It is a
primitive at all so that a GPU can run a kernel in its place.
"""

from __future__ import annotations

import functools
import math
import numbers
from pathlib import Path

import ferrule
from ferrule import Array, Primitive, lax
from ferrule import numpy as xp
from ferrule.errors import ShapeError, located
from ferrule.extend import def_leading_batch
from ferrule.science.operands import broadcast, in_one_precision, threads
from ferrule.typing import ArrayLike


def superbee_flux(
    q: ArrayLike,
    velocity: ArrayLike,
    dx: ArrayLike,
    dt: ArrayLike,
    axis: int = -1,
    mask: ArrayLike | None = None,
) -> Array:
    """The flux of `q` from each cell `i` along `axis` into cell `i + 1`, over a step of `dt`.

    `velocity`, `dx` and `mask` are given at those faces, or broadcast. `mask` multiplies the
    differences of `q` across faces. The first entry and the last two have no full stencil, and
    are 0.
    """
    given = {"velocity": velocity, "dx": dx, "dt": dt}
    q, *arrays = in_one_precision("superbee_flux", q=q, **given)
    # A mask holds zeros and ones, so its dtype says nothing about precision.
    at_faces = dict(zip(given, arrays, strict=True))
    at_faces["mask"] = xp.asarray(1 if mask is None else mask).astype(q.dtype)
    if not isinstance(axis, numbers.Integral) or not -q.ndim <= axis < q.ndim:
        raise ShapeError(
            located(f"superbee_flux has no axis {axis} in q of shape {q.shape}. Name one it has.")
        )
    faces = (broadcast("superbee_flux", name, x, q.shape, "face") for name, x in at_faces.items())
    # Counted from the end, the axis keeps its number when a batch is put in front.
    return superbee_p(q, *faces, axis=int(axis) % q.ndim - q.ndim)


superbee_p = Primitive("superbee_flux")
superbee_p.def_abstract_eval(lambda q, *faces, axis: q)
def_leading_batch(superbee_p)


@superbee_p.def_lowering
def _flux(q: Array, velocity: Array, dx: Array, dt: Array, mask: Array, *, axis: int) -> Array:
    length = q.shape[axis]

    def shifted(x: Array, by: int) -> Array:
        """`x[i + by]` at `i`, and 0 beyond the ends."""
        widths = [(0, 0, 0)] * x.ndim
        widths[axis] = (-by, by, 0)
        return lax.pad(x, xp.zeros((), x.dtype), widths)

    def jump(face: int) -> Array:
        return (shifted(q, face + 1) - shifted(q, face)) * shifted(mask, face)

    here = jump(0)
    limited = _limited(xp.where(velocity > 0, jump(-1), jump(1)), here)
    # With `limited` at 0 this is the upwind flux, and at `here` that of Lax and Wendroff.
    smoothing = here - (1 - abs(velocity * dt / dx)) * limited
    flux = 0.5 * (velocity * (q + shifted(q, 1)) - abs(velocity) * smoothing)
    cell = lax.broadcasted_iota(int, q.shape, axis + q.ndim)
    return xp.where((cell >= 1) & (cell < length - 2), flux, 0)


def _limited(upwind: Array, here: Array) -> Array:
    """`superbee(upwind / here) * here`, multiplied out, so that nothing is divided by zero."""
    sign = xp.where(here < 0, -1, 1).astype(here.dtype)
    a, b = sign * upwind, sign * here
    return xp.where(a <= 0, 0, sign * xp.maximum(xp.minimum(2 * a, b), xp.minimum(a, 2 * b)))


@functools.cache
def cuda_kernel() -> Primitive:
    return ferrule.foreign.cuda(
        Path(__file__).with_suffix(".cu"),
        {"float32": "superbee_f32", "float64": "superbee_f64"},
        "(n,m),(n,m),(n,m),(n,m),(n,m)->(n,m)",
        zeroed=False,
        launch=lambda batch, n, m: threads(batch * n * m),
    )


@superbee_p.def_lowering(platform="cuda")
def _on_cuda(q: Array, *faces: Array, axis: int) -> Array:
    if 0 in q.shape:
        return q
    before, (length, *after) = q.shape[:axis], q.shape[axis:]
    shape = math.prod(before), length, math.prod(after)
    return cuda_kernel()(*(x.reshape(shape) for x in (q, *faces))).reshape(q.shape)
