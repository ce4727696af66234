"""One step of each method: SciPy's explicit pairs, and a Rosenbrock method for stiff problems.

The state is one vector. Times and steps are float64 whatever its dtype, and steps are signed.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.polynomial import polynomial

import ferrule
from ferrule import Array, lax
from ferrule import numpy as xp
from ferrule.scipy.optimize.jacobians import finite_part, jacobian, plus_diagonal, solver_for
from ferrule.tree_util import tree_map

Field: TypeAlias = Callable[[Array, Array], Array]
# At the fraction `x` of a step, the solution is `c[0] + x * (c[1] + (1 - x) * (c[2] + x * ...))`.
Curve: TypeAlias = tuple[Array, ...]


class Attempt(NamedTuple):
    """The state and the field after a step, estimates of its error, and the curve through it."""

    after: Array
    slope: Array
    errors: tuple[Array, ...]
    curve: Curve


class Method(Protocol):
    is_stiff: bool
    error_order: int  # the estimate shrinks as this power of the step
    evaluations: int  # of the field, in each step
    curve_terms: int
    compact: Method  # the same, in the form that is quickest to compile

    def attempt(self, field: Field, y: Array, slope: Array, t: Array, step: Array) -> Attempt:
        """A step from `y`, where the field is `slope`."""

    def error(self, sizes: Sequence[Array]) -> Array:
        """The error of a step, from the size of each of its estimates."""


def like(x: Array, y: Array) -> Array:
    """The real number `x` in the precision of `y`."""
    return x.astype(xp.finfo(y.dtype).dtype)


def on_curve(curve: Curve, fraction: Array) -> Array:
    x, value = like(fraction, curve[0]), curve[-1]
    for place in reversed(range(len(curve) - 1)):
        value = curve[place] + (1 - x if place % 2 else x) * value
    return value


def _combined(weights: np.ndarray, stages: Sequence[Array]) -> Array:
    terms = (w * stage for w, stage in zip(weights.tolist(), stages, strict=False) if w)
    return functools.reduce(operator.add, terms)


class _ExplicitPair:
    """A Runge-Kutta pair whose last stage is the next step's first, with SciPy's coefficients."""

    is_stiff = False

    def __init__(self, name: str) -> None:
        import scipy.integrate

        pair = getattr(scipy.integrate, name)
        self._end, self.error_order = pair.n_stages, pair.error_estimator_order + 1
        self._rows = [*zip(pair.C[1:].tolist(), pair.A[1:], strict=True), (1.0, pair.B)]
        if name == "DOP853":
            self._rows += zip(pair.C_EXTRA.tolist(), pair.A_EXTRA, strict=True)
            self._estimates, self._beyond_cubic = [pair.E5, pair.E3], pair.D
        else:
            self._estimates, self._beyond_cubic = [pair.E], pair.P.T[3:]
        self.evaluations, self.curve_terms = len(self._rows), 4 + len(self._beyond_cubic)
        self.compact: Method = self

    def attempt(self, field: Field, y: Array, slope: Array, t: Array, step: Array) -> Attempt:
        h, stages, changes = like(step, y), [slope], []
        for node, weights in self._rows:
            changes.append(h * _combined(weights, stages))
            stages.append(field(y + changes[-1], t + node * step))
        change, last = changes[self._end - 1], stages[self._end]
        bend = h * slope - change
        higher = (h * _combined(weights, stages) for weights in self._beyond_cubic)
        errors = tuple(h * _combined(weights, stages) for weights in self._estimates)
        curve = y, change, bend, change - h * last - bend, *higher
        return Attempt(y + change, last, errors, curve)

    def error(self, sizes: Sequence[Array]) -> Array:
        if len(sizes) == 1:
            return sizes[0]
        fifth, third = sizes  # Hairer's blend, which shrinks as an estimate of order 7 would
        return xp.where(fifth == 0, 0, fifth * (fifth / xp.hypot(fifth, third / 10)))


# --- Steinebach's Rodas5P (2023), in Hairer and Wanner's variables

_GAMMA = 0.21193756319429014
# fmt: off
_NODES = (0, 0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664,
          1, 1, 1)
_BY_TIME = (_GAMMA, -0.42387512638858027, -0.3384627126235924, 1.8046452872882734,
            2.325825639765069)
_SIXTH = (-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
          0.030198172008377946)
_POINTS = (
    (),
    (3.0,),
    (2.849394379747939, 0.45842242204463923),
    (-6.954028509809101, 2.489845061869568, -10.358996098473584),
    (2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641),
    _SIXTH,
    (*_SIXTH, 1),
    (*_SIXTH, 1, 1),
)
_COUPLINGS = (
    (),
    (-14.155112264123755,),
    (-17.97296035885952, -2.859693295451294),
    (147.12150275711716, -1.41221402718213, 71.68940251302358),
    (165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306),
    (24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125,
     -0.6610691825249471),
    (30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783,
     -19.097331116725623, -28.087943162872662),
    (37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047,
     -40.06618937091002, -54.66780262877968, -9.48861652309627),
)
_DENSE = (
    (25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204,
     0.524948541321073, 1.1241088310450404, 0.4272876194431874, -0.17202221070155493),
    (-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796,
     20.176138334709044, 15.98066361424651, -6.789040303419874, -6.710236069923372),
    (11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643,
     -52.072871366152654, -59.78993625266729, -0.15582684282751913, 4.883087185713722),
)
# fmt: on
# The fraction of a step at which the curve is checked, away from the method's own nodes.
_CHECKED = 0.3
# Up to this many equations, a loop over the stages would spend most of its time moving them.
_MOST_UNROLLED = 4


class _Rosenbrock:
    """Of order 5 and L-stable. Each stage is a linear solve with one matrix, so none iterates.

    Its own estimate sees only the end of a step, which in a stiff problem can be accurate while the
    curve is not. So a ninth stage solves for the curve's error, from its defect at one point.
    """

    is_stiff, error_order, evaluations, curve_terms = True, 5, 10, 5

    def __init__(self, may_unroll: bool = True) -> None:
        def table(rows: Sequence[Any]) -> np.ndarray:
            return np.array([np.pad(row, (0, 9 - len(row))) for row in rows])

        change, first, second, third = table([(*_SIXTH, 1, 1, 1), *_DENSE])
        self._curve = change, first, second + third, -third
        powers = np.array([0 * change, change + first, second - first, third - second, -third])
        point, slope = (
            polynomial.polyval(_CHECKED, c) for c in (powers, polynomial.polyder(powers))
        )
        # A stage's weights for those before it are stored from the latest back.
        both: list[list[Any]] = [[*_POINTS, point], [*_COUPLINGS, -slope]]
        points, couplings = (
            table([row[:i][::-1] for i, row in enumerate(rows)])[:, :8] for rows in both
        )
        nodes, by_time = table([(*_NODES, _CHECKED), _BY_TIME])
        self._rows = nodes, points, np.column_stack([by_time, couplings])
        self._may_unroll = may_unroll
        self.compact: Method = _Rosenbrock(may_unroll=False) if may_unroll else self

    def attempt(self, field: Field, y: Array, slope: Array, t: Array, step: Array) -> Attempt:
        if y.dtype.kind == "c":  # a field need not be analytic, so its Jacobian is taken in reals
            parts = self.attempt(
                lambda v, t: _apart(field(_joined(v), t)), _apart(y), slope, t, step
            )
            return tree_map(_joined, parts)
        h = like(step, y)
        matrix = finite_part(jacobian(lambda y: field(y, t), y))
        solve = solver_for(plus_diagonal(matrix * (-_GAMMA * h), xp.ones_like(y)))
        drift = h * h * finite_part(ferrule.jvp(lambda t: field(y, t), (t,), (xp.ones_like(t),))[1])

        def stage(latest: Curve, row: Sequence[Any]) -> tuple[Curve, None]:
            node, points, couplings = row
            rate = field(_added(y, points, latest), t + node * step)
            side = _added(h * rate, couplings, (drift, *latest))
            return (solve(_GAMMA * side), *latest[:-1]), None

        latest: Curve = (xp.zeros_like(y),) * 9
        if self._may_unroll and isinstance(y.size, int) and y.size <= _MOST_UNROLLED:
            for row in zip(*(table.tolist() for table in self._rows), strict=True):
                latest, _ = stage(latest, row)
        else:
            latest, _ = lax.scan(stage, latest, self._rows)
        stages = latest[::-1]
        change, *higher = (_combined(weights, stages) for weights in self._curve)
        last = field(y + change, t + step)
        # A step that leaves the field's domain is refused, since no other could follow it.
        errors = xp.where(xp.isfinite(last), stages[7], xp.nan), stages[8]
        return Attempt(y + change, last, errors, (y, change, *higher))

    def error(self, sizes: Sequence[Array]) -> Array:
        return xp.maximum(*sizes)


def _added(start: Array, weights: Array | list[float], arrays: Sequence[Array]) -> Array:
    """`start` plus a weighted sum, with no term for a weight that is known to be 0."""
    if isinstance(weights, Array):
        return sum(map(operator.mul, like(weights, start), arrays), start)
    return sum((w * x for w, x in zip(weights, arrays, strict=False) if w), start)


def _apart(z: Array) -> Array:
    return xp.concatenate([z.real, z.imag])


def _joined(parts: Array) -> Array:
    return lax.complex(*parts.reshape(2, parts.size // 2))


EXPLICIT, STIFF = ("RK45", "RK23", "DOP853"), ("Radau", "BDF", "LSODA", "Rodas5P")


@functools.cache
def method_called(name: str) -> Method:
    return _ExplicitPair(name) if name in EXPLICIT else _Rosenbrock()
