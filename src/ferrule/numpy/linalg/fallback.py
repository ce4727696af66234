"""A slow and careful method that runs only if some matrix of a stack needs it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ferrule import primitives as prims
from ferrule.control import branches
from ferrule.core.array import Array, HostArray
from ferrule.core.types import ShapedArray
from ferrule.primitives.linalg import stacks

Method: TypeAlias = Callable[..., Sequence[Array]]


def _types(trusted: ShapedArray, *rest: ShapedArray, count: int, method: Method) -> Any:
    return rest[:count]


# A primitive, since `vmap` would turn a `cond` into both of its branches.
fallback_p = stacks.stack_primitive("fallback", _types, multiple_results=True)


def unless_trusted(
    trusted: Array, results: Sequence[Array], method: Method, *operands: Array
) -> list[Array]:
    """`results` for the matrices that are `trusted`, and `method(*operands)` for the others.

    It has no derivatives.
    """
    return fallback_p(trusted, *results, *operands, count=len(results), method=method)


@fallback_p.def_lowering
def _fallback(trusted: Array, *rest: Array, count: int, method: Method) -> list[Array]:
    results, operands = list(rest[:count]), rest[count:]

    def mended() -> list[Array]:
        pairs = zip(results, method(*operands), strict=True)
        return [prims.select(stacks.per_matrix(trusted, x.shape), x, y) for x, y in pairs]

    everywhere = prims.reduce_min(trusted, range(trusted.ndim))
    if isinstance(everywhere, HostArray):
        return results if everywhere else mended()
    return branches.cond(everywhere, lambda: results, mended)
