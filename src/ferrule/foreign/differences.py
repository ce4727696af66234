"""`derivatives="differences"`: finite differences for whatever a kernel's own rules do not give.

A derivative is one linear primitive: the product of a function's Jacobian with vectors. It uses the
kernel's rules if they can be traced, and differences if not. Its own derivative is found in the
same way, with a longer step if its values are differences already, since those are noisier.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

import ferrule
from ferrule import Array, Primitive, ShapedArray
from ferrule import numpy as xp
from ferrule.errors import located
from ferrule.extend import Kernel, Operands, Tangents, def_leading_batch, staging

Rule = TypeVar("Rule", bound=Callable[..., Any])

# Forward mode steps along each element of an operand up to this size, and else along the tangent.
_MOST_ELEMENTS = 8
# Below this, a step in proportion to a number may be lost in the rounding of the results.
_SMALL = 1e-2


def check_derivatives(derivatives: object, effect: bool, has_source: bool) -> None:
    choices = ("source", "differences") if has_source else ("differences",)
    if derivatives is not None and derivatives not in choices:
        needs = " Only foreign.c, cpp and fortran have source." if derivatives == "source" else ""
        listed = ", ".join(f'"{choice}"' for choice in choices)
        raise ValueError(located(f"derivatives={derivatives!r} is not {listed} or None.{needs}"))
    if derivatives and effect:
        raise ValueError(
            located(
                f'derivatives="{derivatives}" would repeat or drop the calls of a kernel with '
                "effect=True. Give it a rule with def_jvp or def_vjp instead."
            )
        )


class DifferencedKernel(Kernel):
    """After `use_differences`, the user's derivative rules are kept aside, and tried first."""

    _given: dict[str, Callable[..., Any]] | None = None

    def use_differences(self) -> None:
        self.def_jvp(self._jvp, symbolic_zeros=True)
        self._given = {}

    def _define(self, kind: str, rule: Rule) -> Rule:
        if self._given is None or kind not in ("jvp", "vjp"):
            return super()._define(kind, rule)
        self._require_function(kind, rule)
        self._given[kind] = rule
        if kind == "jvp":
            self._given_zeros, self.symbolic_zeros = self.symbolic_zeros, True
        return rule

    def _jvp(self, primals: Operands, tangents: Tangents, /, **params: object) -> tuple[Any, Any]:
        assert self._given is not None
        plain = copy.copy(self)
        plain.rules = {k: rule for k, rule in self.rules.items() if k != "jvp"} | self._given
        plain.symbolic_zeros = "jvp" in self._given and self._given_zeros

        def listed(out: Any) -> list[Array]:
            return list(out) if self.multiple_results else [out]

        def floating(*operands: Array) -> list[Array]:
            return list(filter(_is_floating, listed(plain(*operands, **params))))

        out = self(*primals, **params)
        cores = self.signature.operands if self.signature else [x.shape for x in primals]
        epsilons = [np.finfo(x.dtype).eps for x in (*primals, *listed(out)) if _is_floating(x)]
        has_rules = bool(self._given or "transpose" in self.rules or None in self.lowerings)
        function = _Function(self.name, floating, list(map(len, cores)), max(epsilons), has_rules)
        derived = iter(_tangents(function, primals, tangents))
        results = [next(derived) if _is_floating(y) else None for y in listed(out)]
        return out, results if self.multiple_results else results[0]


def _is_floating(x: Array) -> bool:
    return x.dtype.kind in "fc"


@dataclass(eq=False, repr=False)
class _Function:
    """`call` maps one item, of operands of these `ranks`, to floating results.

    `noise` is the relative error of those.
    """

    name: str
    call: Callable[..., list[Array]]
    ranks: list[int]
    noise: float
    has_rules: bool
    products: dict[object, _Function] = field(default_factory=dict)

    def __repr__(self) -> str:
        return self.name


class _Jacobian(NamedTuple):
    """Of `function`, by the operands that are `perturbed`."""

    function: _Function
    perturbed: tuple[int, ...]
    transposed: bool

    def product(self, operands: Sequence[Array | ShapedArray]) -> _Function:
        """As a function of the primals and then the vectors, which are the `operands`."""
        function = self.function
        batch = len(operands[0].shape) - function.ranks[0]
        items = tuple(ShapedArray(x.shape[batch:], x.dtype) for x in operands)
        key = self.perturbed, self.transposed, items
        if key not in function.products:
            is_exact = function.has_rules and self._has_rules(items)
            function.products[key] = _Function(
                function.name,
                self._by_rules if is_exact else self._by_differences,
                [len(x.shape) for x in items],
                function.noise if is_exact else function.noise ** (2 / 3),
                is_exact,
            )
        return function.products[key]

    def _has_rules(self, types: Sequence[ShapedArray]) -> bool:
        try:
            program = ferrule.make_program(self._by_rules)(*types)
        except NotImplementedError:
            return False
        # Forward mode would transpose a backward rule later, and only then find that it cannot.
        return all(equation.primitive.name != "pullback" for equation in program.equations)

    def _split(self, operands: Operands) -> tuple[Callable[..., list[Array]], Operands, Operands]:
        """The function of the perturbed operands alone, those, and the vectors."""
        primals = operands[: len(self.function.ranks)]

        def call(*changed: Array) -> list[Array]:
            given = dict(zip(self.perturbed, changed, strict=True))
            return self.function.call(*(given.get(n, x) for n, x in enumerate(primals)))

        return call, [primals[n] for n in self.perturbed], operands[len(primals) :]

    def _by_rules(self, *operands: Array) -> list[Array]:
        call, points, vectors = self._split(operands)
        if self.transposed:
            return list(ferrule.vjp(call, *points)[1](list(vectors)))
        return ferrule.jvp(call, tuple(points), tuple(vectors))[1]

    def _by_differences(self, *operands: Array) -> list[Array]:
        call, points, vectors = self._split(operands)
        if any(x.dtype.kind == "c" for x in points):
            raise NotImplementedError(
                located(
                    f"differences cannot be taken by a complex operand of {self.function}. "
                    "Pass its real and imaginary parts apart."
                )
            )
        values = call(*points)
        results = [] if self.transposed else list(map(xp.zeros_like, values))
        for n, x in enumerate(points):

            def alone(moved: Array, n: int = n) -> list[Array]:
                return call(*points[:n], moved, *points[n + 1 :])

            along = functools.partial(_derivative, alone, x, values, self.function.noise)
            if self.transposed:
                results.append(_pull_back(along, x, vectors))
            else:
                results = _push_forward(along, x, vectors[n], results)
        return results


def _tangents(function: _Function, primals: Operands, tangents: Tangents) -> list[Array]:
    given = {n: t for n, t in enumerate(tangents) if t is not None}
    return _product_p(*primals, *given.values(), jacobian=_Jacobian(function, tuple(given), False))


_product_p = Primitive("jacobian_product", multiple_results=True)
def_leading_batch(_product_p)


@_product_p.def_lowering
def _product(*operands: Array, jacobian: _Jacobian) -> list[Array]:
    call = jacobian.product(operands).call
    for _ in range(operands[0].ndim - jacobian.function.ranks[0]):
        call = ferrule.vmap(call)
    return call(*operands)


@_product_p.def_abstract_eval
def _product_types(*operands: ShapedArray, jacobian: _Jacobian) -> list[ShapedArray]:
    if jacobian.transposed:
        return [operands[n] for n in jacobian.perturbed]
    ranks = jacobian.function.ranks
    batch = operands[0].shape[: len(operands[0].shape) - ranks[0]]
    items = [ShapedArray(x.shape[len(batch) :], x.dtype) for x in operands[: len(ranks)]]
    results = ferrule.eval_shape(jacobian.function.call, *items)
    return [ShapedArray((*batch, *y.shape), y.dtype) for y in results]


@_product_p.def_jvp(symbolic_zeros=True)
def _product_jvp(
    primals: Operands, tangents: Tangents, *, jacobian: _Jacobian
) -> tuple[list[Array], list[Array]]:
    derived = _tangents(jacobian.product(primals), primals, tangents)
    return _product_p(*primals, jacobian=jacobian), derived


@_product_p.def_transpose
def _product_transpose(
    cotangents: Tangents, *operands: Any, jacobian: _Jacobian
) -> list[Array | None]:
    count = len(jacobian.function.ranks)
    types = _product_types(*(ShapedArray(x.shape, x.dtype) for x in operands), jacobian=jacobian)
    pairs = zip(cotangents, types, strict=True)
    vectors = [xp.zeros(type.shape, type.dtype) if g is None else g for g, type in pairs]
    flipped = jacobian._replace(transposed=not jacobian.transposed)
    results = zip(
        _product_p(*operands[:count], *vectors, jacobian=flipped), operands[count:], strict=True
    )
    return [*[None] * count, *(g if isinstance(x, ferrule.Linear) else None for g, x in results)]


# --- Differences. `along(direction)` gives the derivative of every result.


def _element(x: Array, index: Array) -> Array:
    """The direction of one element of `x`, away from zero."""
    is_it = xp.arange(x.size).reshape(x.shape) == index
    return xp.where(is_it, _outward(x), 0)


def _outward(x: Array) -> Array:
    """The sign that leads away from zero, where many functions have the edge of their domain."""
    return xp.where(x < 0, -1, 1).astype(x.dtype)


def _times(weight: Array, derivative: Array) -> Array:
    """The product, which is 0 for a zero weight even if the derivative is NaN."""
    return xp.where(weight == 0, 0, weight * derivative)


def _pull_back(along: Callable[[Array], list[Array]], x: Array, cotangents: Operands) -> Array:
    def set_entry(index: Array, entries: Array) -> Array:
        terms = map(_times, cotangents, along(_element(x, index)))
        total = sum((xp.sum(term.real) for term in terms), xp.zeros((), x.dtype))
        return entries.at[index].set(total.astype(x.dtype))

    if isinstance(x.size, int) and not x.size:
        return x
    entries = staging.fori_loop(0, x.size, set_entry, xp.zeros(x.size, x.dtype))
    return entries.reshape(x.shape) * _outward(x)


def _push_forward(
    along: Callable[[Array], list[Array]], x: Array, tangent: Array, totals: list[Array]
) -> list[Array]:
    def add(totals: list[Array], weight: Array, direction: Array) -> list[Array]:
        pairs = zip(totals, along(direction), strict=True)
        return [(total + _times(weight, d)).astype(total.dtype) for total, d in pairs]

    def add_element(index: Array, totals: list[Array]) -> list[Array]:
        return add(totals, outward.reshape(-1)[index], _element(x, index))

    def add_group(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        """One step suits only elements of similar size, which the tangent moves the same way."""
        rest, totals = state
        is_large = (rest != 0) & ~(abs(x) < _SMALL * xp.max(xp.where(rest != 0, abs(x), 0)))
        is_inward = xp.any(is_large & (rest < 0))
        is_taken = is_large & ((rest < 0) == is_inward)
        part = xp.where(is_taken, rest, 0)
        weight = xp.where(is_inward, xp.min(part), xp.max(part))
        return xp.where(is_taken, 0, rest), add(totals, weight, part / weight * _outward(x))

    outward = tangent * _outward(x)
    if isinstance(x.size, int) and x.size <= _MOST_ELEMENTS:
        return staging.fori_loop(0, x.size, add_element, totals) if x.size else totals
    return staging.while_loop(lambda state: xp.any(state[0] != 0), add_group, (outward, totals))[1]


def _derivative(
    f: Callable[[Array], list[Array]], x: Array, values: Operands, noise: float, direction: Array
) -> list[Array]:
    """Of `f`, which has these `values` at `x`, in a `direction` that leads away from zero.

    The step is in proportion to `x`. If that is small it may be a small number on a scale of its
    own, or a number near zero on the scale of 1, so a longer step is tried too, on one side.
    """
    step = float(noise) ** (1 / 3)

    def longest(scale: Array) -> Array:
        ratio = xp.max(xp.where(direction == 0, 0, abs(direction) / scale))
        return step / xp.where(ratio == 0, 1, ratio)

    def moved(h: Array) -> list[Array]:
        return f(xp.where(direction == 0, x, x + h * direction))

    short, long = longest(abs(x)), longest(xp.maximum(abs(x), 1))
    pairs = zip(moved(short), moved(-short), values, strict=True)
    central = [((a - b) / xp.where(short == 0, 1, 2 * short)).astype(y.dtype) for a, b, y in pairs]

    def better(central: Array, y: Array, near: Array, far: Array) -> Array:
        first, second = near - y, (far - near) - (near - y)
        one_sided = ((first - second / 2) / long).astype(y.dtype)
        within_rounding = abs(one_sided - central) * short <= 4 * noise * abs(y)
        # The error of the long step is about bend**2. If f is smooth over a length of long / bend,
        # the short step loses noise * length / short, even where f's own terms cancel.
        bend = abs(second) / xp.where(first == 0, 1, abs(first))
        is_smooth = (bend < 1e-2) & (bend**3 * short < noise * long) & (first != 0)
        return xp.where((short == 0) | within_rounding | is_smooth, one_sided, central)

    return staging.cond(
        short < _SMALL * long,
        lambda: list(map(better, central, values, moved(long), moved(2 * long))),
        lambda: central,
    )
