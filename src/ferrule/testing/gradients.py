"""`check_grads`: a function's derivatives, to any order, against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ferrule.arguments import FlatFunction, require_callable
from ferrule.core.array import Array, ArrayLike, as_array
from ferrule.core.flags import marked, merge, unmarked
from ferrule.core.source import located
from ferrule.core.types import is_inexact
from ferrule.testing import numerics
from ferrule.transforms.derivatives import jvp, vjp

_MODES = {"fwd": "forward mode (jvp)", "rev": "reverse mode (vjp)"}
FlatMap = Callable[..., Sequence[Array]]


def check_grads(
    f: Callable[..., object],
    args: Sequence[object],
    order: int = 2,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Raise `AssertionError` unless the derivatives of `f` at `args` are right, up to `order`.

    Every nesting of the `modes` is tried. Tolerances default to what the dtypes allow, and `eps`
    is the largest finite-difference step, relative to the size of each argument.
    """
    require_callable("check_grads", f)
    if not isinstance(args, (tuple, list)):
        raise TypeError(located("check_grads takes its arguments in a tuple. Pass (x,), not x."))
    if not isinstance(order, int) or order < 1 or not modes or not set(modes) <= set(_MODES):
        raise ValueError(
            located(
                f"order={order!r} with modes={modes!r} checks nothing. "
                'Give an order from 1 up, and a list of "fwd", "rev" or both.'
            )
        )
    flat = FlatFunction(f, args, {})
    leaves = [np.asarray(x) for x in flat.arrays("Close over it.")]
    floating = [is_inexact(x.dtype) for x in leaves]
    if not any(floating):
        raise TypeError(located("check_grads needs a floating-point argument. Pass 2.0, not 2."))
    fixed, point = unmarked(flat.leaves, floating), marked(leaves, floating)
    random = np.random.default_rng(0)

    def function(*xs: ArrayLike) -> list[Array]:
        results = flat(*merge(floating, map(as_array, xs), fixed))
        return [y for y in results if is_inexact(y.dtype)]

    def check(function: FlatMap, inner: tuple[str, ...]) -> list[tuple[FlatMap, tuple[str, ...]]]:
        """Check the first derivatives of `function`, and give them as functions."""
        results = function(*point)
        tangents = [numerics.direction(random, x) for x in point]
        cotangents = [numerics.random_like(random, y) for y in results]
        derivatives = numerics.finite_differences(function, point, tangents, eps)
        relative = numerics.tolerance([*point, *results]) if rtol is None else rtol
        derived: dict[str, FlatMap] = {
            "fwd": lambda *xs: jvp(function, xs, tangents)[1],
            "rev": lambda *xs: list(vjp(function, *xs)[1](cotangents)),
        }
        for mode in modes:
            found = derived[mode](*point)
            if mode == "rev":
                faults = [
                    numerics.adjoint_mismatch(
                        cotangents, derivatives, found, tangents, relative, atol or 0
                    )
                ]
            else:
                labels = "derivative", "finite differences"
                faults = [
                    numerics.mismatch(t, s._replace(error=s.error + (atol or 0)), relative, labels)
                    for t, s in zip(found, derivatives, strict=True)
                ]
            if fault := next(filter(None, faults), None):
                nesting = " of ".join(_MODES[each] for each in (mode, *inner))
                raise AssertionError(
                    located(
                        f"the derivative of order {len(inner) + 1} of {flat.name}, by {nesting}, "
                        f"disagrees with finite differences:\n{fault}"
                    )
                )
        return [(derived[mode], (mode, *inner)) for mode in modes]

    # Order by order, so that a fault is reported at the lowest order that shows it.
    pending: list[tuple[FlatMap, tuple[str, ...]]] = [(function, ())]
    for _ in range(order):
        pending = [derivative for entry in pending for derivative in check(*entry)]
