"""Whole Jacobians and Hessians: a JVP or a pullback, batched over a basis."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ferrule import primitives as prims
from ferrule.arguments import P, transformed
from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.core.primitive import Operands
from ferrule.transforms.batch import run_batched
from ferrule.transforms.derivatives import Differentiated
from ferrule.transforms.higher_order import Batch


def jacfwd(
    fun: Callable[P, object],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[P, Any]:
    """The Jacobian of `fun`, a column at a time, which suits few inputs and many outputs.

    Each leaf of the result becomes a tree like the arguments, of shapes `out.shape + arg.shape`.

    >>> import numpy as np, ferrule
    >>> ferrule.jacfwd(lambda x: x * x[0])(np.array([2.0, 3.0])).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """

    @transformed("jacfwd", fun)
    def derivative(*args: Any, **kwargs: Any) -> Any:
        call = Differentiated("jacfwd", fun, args, has_aux, kwargs, argnums)
        call.require_inputs(holomorphic, forward=True)

        def column(*tangents: Array) -> list[Array]:
            results, derived = call.jvp(tangents, reverse_mode=False)
            call.require_results(results, holomorphic, forward=True)
            return list(map(prims.instantiate, derived, results))

        rows = []
        for columns in _over_basis(column, call.primals, call.name, forward=True):
            last = prims.moveaxis(columns, 0, columns.ndim - 1)
            rows.append(call.by_argument(_blocks(last, last.ndim - 1, call.primals)))
        result = call.out_tree.unflatten(rows)
        return (result, call.aux) if has_aux else result

    return derivative


def jacrev(
    fun: Callable[P, object],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[P, Any]:
    """As `jacfwd`, a row at a time, which suits many inputs and few outputs.

    >>> import numpy as np, ferrule
    >>> ferrule.jacrev(lambda x: x * x[0])(np.array([2.0, 3.0])).tolist()
    [[4.0, 0.0], [3.0, 2.0]]
    """

    @transformed("jacrev", fun)
    def derivative(*args: Any, **kwargs: Any) -> Any:
        call = Differentiated("jacrev", fun, args, has_aux, kwargs, argnums)
        call.require_inputs(holomorphic, forward=False, allow_int=allow_int)
        results, linear, residuals = call.linearize(reverse_mode=True)
        call.require_results(results, holomorphic, forward=False)
        stacked = _over_basis(lambda *row: linear.pull(residuals, row), results, call.name)
        blocks = [_blocks(rows, 0, results) for rows in stacked]
        result = call.out_tree.unflatten(
            call.by_argument([by_result[index] for by_result in blocks])
            for index in range(len(results))
        )
        return (result, call.aux) if has_aux else result

    return derivative


jacobian = jacrev


def hessian(
    fun: Callable[P, object],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[P, Any]:
    """The second derivatives of `fun`, by forward mode over reverse mode.

    >>> import numpy as np, ferrule
    >>> ferrule.hessian(lambda x: x[0] ** 2 * x[1])(np.array([2.0, 3.0])).tolist()
    [[6.0, 4.0], [4.0, 0.0]]
    """
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)


def _offsets(leaves: Operands) -> list[Size]:
    return list(itertools.accumulate((leaf.size for leaf in leaves), initial=0))


def _over_basis(
    function: Callable[..., Operands], leaves: Operands, name: str, forward: bool = False
) -> list[Array]:
    """`function` of each unit vector of the space of `leaves`, stacked along axis 0."""
    *starts, total = _offsets(leaves)
    basis = []
    for leaf, start in zip(leaves, starts, strict=True):
        shape = (total, leaf.size)
        ones = prims.eq(prims.iota(shape, 0), prims.add(prims.iota(shape, 1), start))
        basis.append(prims.reshape(prims.convert(ones, leaf.dtype), (total, *leaf.shape)))
    batch = Batch(total, columns=True, shares_messages=forward)
    return batch.at_front(*run_batched(function, basis, [0] * len(basis), batch, name))


def _blocks(x: Array, axis: int, leaves: Operands) -> list[Array]:
    """`x` cut along `axis` into a block for each leaf, in which that axis has the leaf's shape."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    return [
        prims.reshape(prims.slice_axis(x, axis, start, leaf.size), (*before, *leaf.shape, *after))
        for leaf, start in zip(leaves, _offsets(leaves), strict=False)
    ]
