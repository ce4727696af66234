"""Running a row of the sweep, and judging each result against the problem's conditioning.

A result `g`, which is a value or a derivative, may be off by a tolerance times
`abs(g) + sum(abs(x * dg/dx))` over the arguments `x`. The manual states the tolerances.
"""

import functools
import itertools
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import mpmath
import numpy as np
from mpmath import mp, mpf

import ferrule

# For values, first derivatives and second derivatives
TOLERANCES = {"float64": (1e-11, 1e-10, 1e-8), "float32": (1e-5, 1e-5, 1e-5)}
# Below this, digits may have been lost to underflow.
LEAST = {"float64": 1e-290, "float32": 1e-36}
_PROBABILITIES = ("cdf", "sf", "gammainc", "gammaincc", "betainc")
# These rows are slow to run, and in float32 they are the same programs between two conversions.
WIDENED = {
    *("gammainc", "betainc", "gammaincinv", "betaincinv", "zeta", "polygamma", "truncnorm"),
    *("gamma", "chi2", "invgamma", "beta", "poisson", "binom", "nbinom", "betabinom", "dirichlet"),
    *("gamma with loc and scale", "gamma quantiles", "chi2 quantiles", "beta quantiles"),
}
_DIGITS, _STEP, _RESOLVED = 170, 1e-25, 1e-70


@dataclass(frozen=True)
class Row:
    """`exact(*arguments)` gives the value of each of the `functions`, by name."""

    name: str
    functions: dict[str, Callable]
    exact: Callable
    draw: Callable
    fixed: tuple[int, ...] = ()  # the arguments that are not differentiated by
    units: Callable = lambda *point: point  # the size in which each argument is uncertain
    fraction: float = 1  # of the points, for a row whose exact values are slow


def points_of(row, count, seed):
    """Every other point is in float32, where it serves both precisions."""
    rng, points = np.random.default_rng([seed, zlib.crc32(row.name.encode())]), []
    while len(points) < max(4, count * row.fraction):
        with np.errstate(all="ignore"):
            point = row.draw(rng, np.float32 if len(points) % 2 else np.float64)
        if point is not None and np.isfinite(point).all():
            points.append(point)
    return np.array(points, float)


def _counts(positions, length):
    return tuple(positions.count(i) for i in range(length))


def _derivatives(row, point):
    """For each function, its derivatives to third order, by the positions of the arguments."""
    size, units = len(point), row.units(*point)
    moved = [i for i in range(size) if units[i]]
    orders = [c for n in range(4) for c in itertools.combinations_with_replacement(moved, n)]
    with mp.workdps(_DIGITS):
        steps = [abs(mpf(unit)) * _STEP for unit in units]
        values = {}
        for counts in (_counts(by, size) for by in orders):
            values[counts] = row.exact(
                *(x + n * h for x, n, h in zip(point, counts, steps, strict=True))
            )

    def difference(name, by, at=()):
        if not by:
            return values[_counts(at, size)][name]
        return (difference(name, by[1:], (*at, by[0])) - difference(name, by[1:], at)) / steps[
            by[0]
        ]

    with mp.workdps(3 * _DIGITS):  # a probability near 1 has that many
        return {name: {by: difference(name, by) for by in orders} for name in row.functions}


def _expected(name, table, by, units):
    """The exact result, and the size beside which its error is judged; and the resolution."""
    exact, value = table[by], table[()]
    scale = abs(exact) + sum(
        abs(unit * table[tuple(sorted((*by, i)))]) for i, unit in enumerate(units) if unit
    )
    if len(set(by)) == 2:
        scale += mpmath.sqrt(abs(table[by[:1] * 2] * table[by[1:] * 2]))
    size = min(abs(value), abs(1 - value)) if name in _PROBABILITIES else abs(value)
    resolution = _RESOLVED * size / math.prod(abs(mpf(units[i])) for i in by)
    if len(by) == 2 and value and scale < resolution / _STEP:  # the function is linear
        scale += abs(table[by[:1]] * table[by[1:]] / value) * 1e-3
    return exact, scale, resolution


# --- The ways to run a function. Each gives its results by the positions differentiated by.


def _along(mode, function, position):
    def derivative(*arguments):
        def of_one(x):
            return function(*arguments[:position], x, *arguments[position + 1 :])

        x = arguments[position]
        if mode == "reverse":
            return ferrule.grad(lambda x: of_one(x).sum())(x)
        return ferrule.jvp(of_one, (x,), (np.ones(x.shape, x.dtype),))[1]

    return derivative


def _eagerly(mode, functions, varied, arguments):
    orders = [c for n in range(3) for c in itertools.product(varied, repeat=n)]
    return {
        name: {
            by: functools.reduce(functools.partial(_along, mode), by, function)(*arguments)
            for by in orders
        }
        for name, function in functions.items()
    }


def _as_a_whole(run, functions, varied, arguments):
    """One program gives the values, gradients and Hessians of all the functions."""

    def at_point(*point):
        def value(function, vector):
            chosen = dict(zip(varied, vector, strict=True))
            return function(*(chosen.get(i, x) for i, x in enumerate(point)))

        def gradients(vector):
            pairs = {n: ferrule.value_and_grad(value, 1)(f, vector) for n, f in functions.items()}
            return {name: pair[1] for name, pair in pairs.items()}, pairs

        vector = ferrule.numpy.stack([point[i] for i in varied])
        return ferrule.jacfwd(gradients, has_aux=True)(vector)

    hessians, pairs = run(ferrule.vmap(at_point))(*arguments)
    results = {}
    for name in functions:
        value, gradient, hessian = map(np.asarray, (*pairs[name], hessians[name]))
        results[name] = {(): value} | {(by,): gradient[:, i] for i, by in enumerate(varied)}
        for (i, first), (j, second) in itertools.product(enumerate(varied), repeat=2):
            results[name][first, second] = hessian[:, i, j]
    return results


def _on_xla(function):
    """In plain StableHLO, as on a GPU, unless that needs the host."""
    from xla.running import on_xla, portably

    from ferrule.backends.xla.emit import NeedsHostError

    def run(*arguments):
        try:
            return portably(function)(*arguments)
        except NeedsHostError:
            return on_xla(function)(*arguments)

    return run


WAYS = {
    "reverse": functools.partial(_eagerly, "reverse"),
    "forward": functools.partial(_eagerly, "forward"),
    "compiled": functools.partial(_as_a_whole, ferrule.jit),
    "xla": functools.partial(_as_a_whole, _on_xla),
}


@dataclass
class Verdict:
    judged: int
    out_of_reach: int
    worst: float  # as a fraction of what is allowed
    failures: list[str]


def _excess(found, exact, allowed, most):
    """The error, as a fraction of what is allowed. Near the end of the range, overflow is."""
    if abs(exact) + allowed > most and found * exact == math.inf:
        return 0
    return math.inf if math.isnan(found) else float(abs(found - exact) / allowed)


def _overflows(table, order, most):
    return any(not abs(value) < most for by, value in table.items() if len(by) == order)


def check(row, count, seed, runs):
    """`runs` are pairs of a way and a dtype."""
    points = points_of(row, count, seed)
    tables = [_derivatives(row, point) for point in points]
    varied = [i for i in range(points.shape[1]) if i not in row.fixed]
    verdict = Verdict(0, 0, 0, [])

    @functools.cache
    def expected(index, name, by):
        return _expected(name, tables[index][name], by, row.units(*points[index]))

    for way, dtype in runs:
        chosen = np.arange(len(points))[slice(1, None, 2) if dtype == "float32" else slice(None)]
        most = float(np.finfo(dtype).max) / 1e3
        results = WAYS[way](row.functions, varied, list(points[chosen].T.astype(dtype)))
        for name, by in itertools.product(results, next(iter(results.values()))):
            assert results[name][by].dtype == dtype, name
            for index, found in zip(chosen, np.asarray(results[name][by]).tolist(), strict=True):
                table, point = tables[index][name], points[index].tolist()
                lower = [by[:n] for n in range(len(by))] + [(i,) for i in by if len(by) > 1]
                if any(not abs(table[each]) < most for each in lower):
                    continue  # the derivative of what has overflowed
                exact, scale, resolution = expected(index, name, tuple(sorted(by)))
                if math.isnan(found) and by and _overflows(table, len(by), most):
                    verdict.out_of_reach += 1
                    continue
                least = LEAST[dtype] / math.prod(min(abs(mpf(point[i])) or 1, 1) for i in by)
                allowed = TOLERANCES[dtype][len(by)] * scale + resolution + least
                excess = 0 if found == exact else _excess(found, exact, allowed, most)
                verdict.judged += 1
                verdict.worst = max(verdict.worst, excess)
                if not excess <= 1:
                    verdict.failures.append(
                        f"{row.name} {name}{tuple(point)} by {by}, {way} {dtype}: {found:.15g}, "
                        f"not {mpmath.nstr(exact, 15)} ({excess:.2g} times the tolerance)"
                    )
    return verdict
