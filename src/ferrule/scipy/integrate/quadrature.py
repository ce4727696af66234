"""`quad`: a Gauss-Kronrod rule, on intervals of which the worst is halved until all is accurate.

At a singular end, each halving changes the total by about a fixed fraction of the last change, and
Wynn's epsilon algorithm sums what is left of that series. A derivative is another such integral,
taken with the function itself, so its intervals are as fine as either of them needs.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.polynomial import legendre

import ferrule.numpy as xp
from ferrule import Array, custom_jvp, jacfwd, jacrev, lax, vmap
from ferrule.errors import ShapeError, located, require
from ferrule.extend import Closure, close_over, jit_solver, require_callable
from ferrule.tree_util import tree_flatten
from ferrule.typing import ArrayLike

# A real vector, as a function of parameters and of the variable of integration.
_Integrand: TypeAlias = Callable[[Sequence[Array], Array], Array]

_GAUSS_POINTS = 10
_CHANGES_KEPT = 12
_SLOWEST_DECAY = 0.999  # of the changes at an end; with less, the integral may diverge
_MORE_FOR_A_DERIVATIVE = 8  # times `limit`, since differentiating turns kinks into jumps


class _Options(NamedTuple):
    limit: int
    throw: bool
    subject: str = "quad"


def quad(
    func: Callable[..., ArrayLike],
    a: ArrayLike,
    b: ArrayLike,
    args: object = (),
    full_output: int = 0,
    epsabs: ArrayLike = 1.49e-8,
    epsrel: ArrayLike = 1.49e-8,
    limit: int = 50,
    points: ArrayLike | None = None,
    weight: None = None,
    wvar: None = None,
    wopts: None = None,
    maxp1: int = 50,
    limlst: int = 50,
    complex_func: bool = False,
    *,
    throw: bool = True,
) -> tuple[Array, Array]:
    """The integral of `func(x, *args)` from `a` to `b`, which may be infinite, and its error.

    `points` are where `func` jumps or is singular. If `limit` halvings do not reach the tolerance,
    it raises RuntimeError; with `throw=False` it gives NaN.
    """
    require_callable("quad", func)
    if full_output or any(option is not None for option in (weight, wvar, wopts)):
        raise NotImplementedError(
            located("quad has no full_output or weight. Multiply func by the weight instead.")
        )
    if operator.index(limit) < 1:
        raise ValueError(located(f"limit cannot be {limit}. Give a number from 1 up."))
    if points is None and all(isinstance(x, float) and math.isinf(x) for x in (a, b)):
        points = [0.0]
    inner = xp.zeros(0, np.float32) if points is None else xp.ravel(points)
    dtype = xp.result_type(a, b, 1.0)
    if xp.ndim(a) or xp.ndim(b) or dtype.kind == "c":
        raise ShapeError(located("quad needs one real number for each end. For several, use vmap."))

    def integrand(x: Array) -> Array:
        y = xp.asarray(func(x, *(args if isinstance(args, tuple) else (args,))))
        if y.size != 1 or (y.dtype.kind == "c" and not complex_func):
            raise TypeError(
                located(
                    f"quad needs a function that gives one real number, not {y.type}. Use vmap "
                    "for several, and complex_func=True for a complex one."
                )
            )
        parts = [y.real, y.imag] if complex_func else [y]
        return xp.stack(parts).ravel().astype(xp.result_type(y.real, 1.0))

    a, b = xp.asarray(a, dtype), xp.asarray(b, dtype)
    tolerances = lax.stop_gradient(xp.asarray([epsabs, epsrel], dtype))
    closure = close_over(integrand, a, name="the function of quad")
    both = _quad(
        closure, a, inner.astype(dtype), b, tolerances, options=_Options(int(limit), throw)
    )
    value, error = (lax.complex(*x) if complex_func else x[0] for x in both)
    return value, error


@jit_solver
def _quad(
    closure: Closure, a: Array, points: Array, b: Array, tolerances: Array, *, options: _Options
) -> tuple[Array, Array]:
    leaves, tree = tree_flatten(closure)
    is_complex = [x.dtype.kind == "c" for x in leaves]

    def integrand(parameters: Sequence[Array], x: Array) -> Array:
        pairs = zip(parameters, is_complex, strict=True)
        given: Any = tree.unflatten([lax.complex(*p) if flag else p for p, flag in pairs])
        return given(x)

    parameters = [xp.stack([x.real, x.imag]) if x.dtype.kind == "c" else x for x in leaves]
    low, high, direction = xp.minimum(a, b), xp.maximum(a, b), xp.where(a <= b, 1, -1)
    points = xp.where(points <= low, low, xp.where(points >= high, high, points))
    edges = [a, *xp.where(direction > 0, xp.sort(points), xp.sort(points)[::-1]), b]
    return _integral(integrand, options, parameters, edges, tolerances)


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _integral(
    f: _Integrand, options: _Options, parameters: list[Array], edges: list[Array], tolerances: Array
) -> tuple[Array, Array]:
    value, error, converged = _adapt(
        functools.partial(f, parameters), xp.stack(edges), tolerances, options.limit
    )
    if not options.throw:
        return xp.where(converged, value, np.nan), error
    failure = _Failure(options.subject, options.limit)
    return require(value, converged, failure, RuntimeError, detail=xp.isfinite(value).all()), error


@dataclasses.dataclass(frozen=True)
class _Failure:
    subject: str
    limit: int

    def __call__(self, is_finite: int) -> str:
        if is_finite:
            return (
                f"{self.subject} did not reach its tolerance in {self.limit} halvings. Check that "
                "the integral converges; list jumps and singularities in points, or raise limit."
            )
        return (
            f"{self.subject} met a value that is not finite. Check the function and the ends, "
            "and list its singularities in points."
        )


def _leibniz(
    f: _Integrand, options: _Options, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    parameters, edges, _ = primals
    value, error = _integral(f, options, *primals)
    change = xp.zeros_like(value)
    varying = [n for n, t in enumerate(tangents[0]) if isinstance(t, Array) and t.dtype.kind == "f"]
    if varying:
        direction = xp.concatenate([tangents[0][n].ravel() for n in varying])

        def with_derivatives(given: Sequence[Array], x: Array) -> Array:
            *given, negligible = given
            jacobian, y = jacfwd if direction.size <= value.size else jacrev, f(given, x)
            blocks = jacobian(lambda *ps: f(ps, x), varying)(*given)
            rows = xp.concatenate([block.reshape(value.size, -1) for block in blocks], 1)
            # Far in a tail, as of 1 / (exp(x / T) + 1), an overflow leaves 0, with a NaN tangent.
            is_lost = xp.isnan(rows) & (abs(y) < negligible)[:, None]
            return xp.concatenate([y, xp.where(is_lost, 0, rows).ravel()])

        if options.subject == "quad":
            limit = _MORE_FOR_A_DERIVATIVE * options.limit
            options = _Options(limit, options.throw, "a derivative of quad")
        negligible = abs(lax.stop_gradient(value)) * xp.finfo(value.dtype).eps ** 4
        both, _ = _integral(with_derivatives, options, [*parameters, negligible], *primals[1:])
        change += (both[value.size :].reshape(value.size, -1) @ direction).astype(value.dtype)
    for n, shift in enumerate(tangents[1]):
        for other, sign in (n - 1, 1), (n + 1, -1):
            if isinstance(shift, Array) and 0 <= other < len(edges):
                change += sign * _just_inside(f, parameters, edges[n], edges[other]) * shift
    return (value, error), (change, xp.zeros_like(error))


_integral.defjvp(_leibniz, symbolic_zeros=True)


def _just_inside(f: _Integrand, parameters: list[Array], edge: Array, other: Array) -> Array:
    """`f` at `edge`, on the side of `other`, since it may jump there; 0 at an infinity."""
    is_finite = xp.isfinite(edge)
    edge = xp.where(is_finite, edge, xp.where(xp.isfinite(other), other, 0))
    fixed, other = lax.stop_gradient((edge, other))
    return xp.where(is_finite, f(parameters, edge + (xp.nextafter(fixed, other) - fixed)), 0)


@functools.cache
def _rule() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Kronrod's nodes on (-1, 1), his weights, and the weights of the Gauss rule among them."""
    n = _GAUSS_POINTS
    gauss, gauss_weights = legendre.leggauss(n)
    # The new nodes are the roots of Stieltjes's polynomial, of degree n + 1, which under the
    # weight of Legendre's of degree n is orthogonal to all lower degrees.
    x, w = legendre.leggauss(2 * n)
    basis = legendre.legvander(x, n + 1)
    products = (basis[:, :-1].T * w * basis[:, n]) @ basis
    stieltjes = np.append(np.linalg.solve(products[:, :-1], -products[:, -1]), 1)
    nodes = np.append(gauss, legendre.legroots(stieltjes).real)
    nodes[n + n // 2] = 0
    weights = np.linalg.solve(legendre.legvander(nodes, 2 * n).T, 2 * np.eye(2 * n + 1)[0])
    return nodes, weights, np.append(gauss_weights, np.zeros(n + 1))


def _estimate(f: Callable[[Array], Array], start: Array, stop: Array) -> tuple[Array, Array]:
    """The integral over one interval, and QUADPACK's estimate of its error."""
    nodes, kronrod, gauss = _rule()
    half = (stop - start) / 2
    y = vmap(f)(start + half + half * nodes.astype(start.dtype))
    y = xp.where(half == 0, 0, y * half)
    kronrod, gauss = (weights.astype(y.dtype)[:, None] for weights in (kronrod, gauss))
    value = (kronrod * y).sum(0)
    spread = (kronrod * abs(y - value / 2)).sum(0)
    ratio = xp.minimum(200 * abs(value - (gauss * y).sum(0)) / xp.where(spread == 0, 1, spread), 1)
    return value, xp.maximum(spread * ratio * xp.sqrt(ratio), _rounding(value) / 2)


def _rounding(value: Array) -> Array:
    return 20 * xp.finfo(value.dtype).eps * abs(value)


def _remainder(changes: Array) -> tuple[Array, Array]:
    """The sum of the terms that would follow `changes`, and its error, or an infinite one."""
    sums = -xp.flip(xp.cumulative_sum(xp.flip(changes, 0), axis=0, include_initial=True), 0)

    def next_column(before: Array, column: Array) -> Array:
        # The columns grow shorter from their first rows, which NaN fills.
        shifted = [xp.concatenate([xp.full_like(x[:1], np.nan), x[:-1]]) for x in (before, column)]
        return shifted[0] + 1 / (column - shifted[1])

    def two_columns(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        odd, even, best, least = carry
        odd = next_column(odd, even)
        even = next_column(even, odd)
        error = abs(even[-1] - even[-2]) + abs(even[-1] - even[-3])
        return odd, even, xp.where(error < least, even[-1], best), xp.fmin(error, least)

    start: tuple[Array, ...] = xp.zeros_like(sums), sums, sums[-1], xp.full_like(sums[-1], np.inf)
    *_, best, error = lax.fori_loop(0, _CHANGES_KEPT // 2 - 1, two_columns, start)
    decays = (abs(changes[-2:]) < _SLOWEST_DECAY * abs(changes[-3:-1])).all(0)
    return best, xp.where(decays, error + _rounding(best), np.inf)


class _Intervals(NamedTuple):
    """Only the first rows are `used`. The ends of the first intervals are numbered in order."""

    used: Array
    bounds: Array
    ends: Array  # for each bound, the number of the end that it is, or -1
    values: Array
    errors: Array
    changes: Array  # for each end, what the latest halvings there added
    remainders: Array  # and what all later ones would


def _adapt(
    f: Callable[[Array], Array], edges: Array, tolerances: Array, limit: int
) -> tuple[Array, Array, Array]:
    """The integral of each element of `f`, the errors, and whether all are small enough."""
    # An infinite range is taken to (-1, 1), with a finite edge at 0.
    is_finite = xp.isfinite(edges)
    is_plain, origin = is_finite.all(), xp.where(is_finite.any(), edges[xp.argmax(is_finite)], 0)
    mapped = xp.where(is_finite, (edges - origin) / (1 + abs(edges - origin)), xp.sign(edges))
    edges = xp.where(is_plain, edges, mapped)

    def integrand(u: Array) -> Array:
        stretch = xp.where(is_plain, 1, 1 / (1 - abs(u)))
        return f(xp.where(is_plain, u, origin + u * stretch)) * stretch * stretch

    def estimates(bounds: Array) -> tuple[Array, Array]:
        return vmap(functools.partial(_estimate, integrand))(bounds[:, 0], bounds[:, 1])

    def total(state: _Intervals) -> tuple[Array, Array, Array]:
        value = state.values.sum(0) + state.remainders.sum(0)
        asked = xp.maximum(tolerances[0], tolerances[1] * abs(value))
        return value, state.errors.sum(0), xp.maximum(asked, _rounding(state.values).sum(0))

    def going(state: _Intervals) -> Array:
        value, error, allowed = total(state)
        return (error > allowed).any() & xp.isfinite(value).all() & (state.used < len(state.ends))

    def halve(state: _Intervals) -> _Intervals:
        tiny = xp.finfo(state.errors.dtype).tiny
        worst = xp.argmax((state.errors / xp.maximum(total(state)[2], tiny)).max(1))
        (start, stop), (first, last) = state.bounds[worst], state.ends[worst]
        middle = start + (stop - start) / 2
        bounds = xp.array([[start, middle], [middle, stop]])
        values, errors = estimates(bounds)
        changes, remainders = state.changes, state.remainders

        def at_an_end() -> tuple[Array, Array, Array]:
            end, side = xp.maximum(first, last), xp.where(first < 0, 1, 0)
            latest = xp.concatenate([changes[end, 1:], (values.sum(0) - state.values[worst])[None]])
            remainder, error = _remainder(latest)
            is_better = error < errors[side]
            return (
                errors.at[side].min(error),
                changes.at[end].set(latest),
                remainders.at[end].set(xp.where(is_better, remainder, 0)),
            )

        errors, changes, remainders = lax.cond(
            (first < 0) != (last < 0), at_an_end, lambda: (errors, changes, remainders)
        )
        rows = xp.stack([worst, state.used])
        new = bounds, xp.array([[first, -1], [-1, last]]), values, errors
        bounds, ends, values, errors = (
            x.at[rows].set(y, mode="drop") for x, y in zip(state[1:], new, strict=False)
        )
        return _Intervals(state.used + 1, bounds, ends, values, errors, changes, remainders)

    bounds = xp.stack([edges[:-1], edges[1:]], 1)
    ends = xp.arange(bounds.size).reshape(bounds.shape)
    spare = functools.partial(xp.pad, pad_width=((0, limit), (0, 0)))
    values, errors = map(spare, estimates(bounds))
    nothing = xp.zeros((ends.size, values.shape[1]), values.dtype)
    unknown = xp.repeat(nothing[:, None] + np.nan, _CHANGES_KEPT, 1)
    used = xp.asarray(len(bounds))
    start = _Intervals(used, spare(bounds), spare(ends), values, errors, unknown, nothing)
    value, error, allowed = total(lax.while_loop(going, halve, start))
    return value, error, ((error <= allowed) & xp.isfinite(value)).all()
