"""Rules for factorisations and solves. As in JAX, a failure gives NaN and raises nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.bridges.jaxprs.values import Rule, UntranslatableError


def _one_by_one(factorise: Callable[[Array], Sequence[Array]], x: Array) -> Sequence[Array]:
    """Alone, a matrix goes to LAPACK, as in JAX. In a stack its vectors may have other signs."""
    if x.ndim == 2 or not x.size:
        return factorise(x)
    stacked = lax.map(factorise, x.reshape(-1, *x.shape[-2:]))
    return [each.reshape(*x.shape[:-2], *each.shape[1:]) for each in stacked]


def _eigh(x: Array, *, lower: bool, algorithm: object = None, **options: Any) -> Sequence[Array]:
    def of_lower(a: Array) -> Sequence[Array]:
        return lax.linalg.eigh(a, symmetrize_input=False, **options)

    def of_upper(a: Array) -> Sequence[Array]:
        """LAPACK reduces this triangle from the last row up, which decides the vectors' signs."""
        packed, d, e, taus = lax.linalg.tridiagonal(xp.flip(a))
        vectors, values = of_lower(xp.diag(d[::-1]) + xp.diag(e[::-1], -1))
        q = xp.flip(lax.linalg.householder_product(packed[1:, :-1], taus))
        return xp.concatenate([q @ vectors[:-1], vectors[-1:]]), values

    return _one_by_one(of_lower if lower or x.shape[-1] < 2 else of_upper, x)


def _svd(x: Array, *, algorithm: object = None, **options: Any) -> Sequence[Array]:
    if not options["compute_uv"]:
        return [lax.linalg.svd(x, **options)]
    u, s, vh = _one_by_one(lambda a: lax.linalg.svd(a, **options), x)
    return s, u, vh


def _schur(
    x: Array, *, compute_schur_vectors: bool, sort_eig_vals: bool, select_callable: object
) -> Sequence[Array]:
    if sort_eig_vals:
        raise UntranslatableError("Ferrule does not sort a Schur form")
    return lax.linalg.schur(x, compute_schur_vectors=compute_schur_vectors)


def _tridiagonal_solve(
    dl: Array, d: Array, du: Array, b: Array, *, perturb_singular: bool = False
) -> Array:
    """Elimination with row exchanges, as LAPACK's `gtsv`. Ferrule's own may raise instead."""
    if perturb_singular:
        return lax.linalg.tridiagonal_solve(dl, d, du, b, perturb_singular=True)
    du = xp.where(xp.arange(du.shape[-1]) < du.shape[-1] - 1, du, 0)
    dl, d, du = (xp.moveaxis(x, -1, 0)[..., None] for x in (dl, d, du))
    b, zero = xp.moveaxis(b, -2, 0), xp.zeros_like(d[0])

    def size(x: Array) -> Array:
        return abs(x.real) + abs(x.imag) if x.dtype.kind == "c" else abs(x)

    def eliminate(row: list[Array], below: list[Array]) -> tuple[list[Array], list[Array]]:
        pairs = list(zip([row[0], row[1], zero, row[2]], below, strict=True))
        stays = size(row[0]) >= size(below[0])
        pivot = [xp.where(stays, x, y) for x, y in pairs]
        first, *other = (xp.where(stays, y, x) for x, y in pairs)
        return [x - first / pivot[0] * y for x, y in zip(other, pivot[1:], strict=True)], pivot

    def substitute(later: list[Array], row: list[Array]) -> tuple[list[Array], Array]:
        x = (row[3] - row[1] * later[0] - row[2] * later[1]) / row[0]
        return [x, later[0]], x

    last, rows = lax.scan(eliminate, [d[0], du[0], b[0]], [x[1:] for x in (dl, d, du, b)])
    end = last[2] / last[0]
    _, x = lax.scan(substitute, [end, xp.zeros_like(end)], rows, reverse=True)
    is_singular = (last[0] == 0) | (rows[0] == 0).any(0)
    return xp.moveaxis(xp.where(is_singular, np.nan, xp.concatenate([x, end[None]])), 0, -2)


RULES: dict[str, Rule] = {
    "cholesky": lambda x: lax.linalg.cholesky(x, symmetrize_input=False),
    "eig": lambda x, *, implementation=None, **options: lax.linalg.eig(x, **options),
    "eigh": _eigh,
    "geqrf": lax.linalg.geqrf,
    "hessenberg": lax.linalg.hessenberg,
    "householder_product": lax.linalg.householder_product,
    "lu": lax.linalg.lu,
    "qr": lambda x, *, use_magma, **options: lax.linalg.qr(x, **options),
    "schur": _schur,
    "svd": _svd,
    "triangular_solve": lax.linalg.triangular_solve,
    "tridiagonal": lax.linalg.tridiagonal,
    "tridiagonal_solve": _tridiagonal_solve,
}
