"""Sparse Jacobians and Hessians: find the pattern, colour it, and differentiate once a colour.

Columns that share no row have one colour, and one JVP gives them all. A full row would give every
column a colour of its own, so the fullest rows are left to reverse mode, and coloured in turn.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec

import numpy as np

import ferrule.numpy as xp
from ferrule import Array, ShapedArray, eval_program, grad, jit, jvp, vjp, vmap
from ferrule.errors import ShapeError, located
from ferrule.extend import function_name, require_callable, stage
from ferrule.scipy.sparse.arrays import csr_array
from ferrule.scipy.sparse.colouring import colours_of
from ferrule.scipy.sparse.constants import fold_inexact
from ferrule.scipy.sparse.dependence import Graph
from ferrule.scipy.sparse.detection import Detector
from ferrule.scipy.sparse.patterns import Pattern, expanded
from ferrule.scipy.sparse.products import known
from ferrule.scipy.sparse.propagation import Nodes
from ferrule.tree_util import tree_flatten, tree_leaves

P = ParamSpec("P")
# A function of the leaves that vary, which gives the leaves of its result and its aux.
_Flat = Callable[..., tuple[list[Array], object]]

_MOST_ENTRIES = 50_000_000
_COST_OF_A_PULLBACK = 2  # in JVPs
_FEW_COLOURS = 16  # which do not repay compiling reverse mode too


def sparse_jacobian(
    fun: Callable[P, object],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
) -> Callable[P, Any]:
    """The Jacobian of `fun` as a `csr_array`, whose pattern is found from the code of `fun`.

    Its rows are the elements of the result and its columns those of the arguments at `argnums`,
    both flattened, leaf after leaf. The pattern holds for all values of the floating arguments.
    """
    require_callable("sparse_jacobian", fun)
    positions = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)

    def compute(varied: object, floats: list[object], others: tuple[object, ...], tree: Any) -> Any:
        leaves, structure = tree_flatten(varied)
        others = tuple(x.array() if isinstance(x, _Table) else x for x in others)
        rest = [x if other is None else other for x, other in zip(floats, others, strict=True)]

        def flat(*xs: Array) -> tuple[list[Array], object]:
            args, kwargs = tree.unflatten(rest)
            args = list(args)
            for position, value in zip(positions, structure.unflatten(xs), strict=True):
                args[position] = value
            out: Any = fun(*args, **kwargs)
            if has_aux and not (isinstance(out, (tuple, list)) and len(out) == 2):
                raise TypeError(
                    located(f"with has_aux, {function_name(fun)}() must return a pair.")
                )
            out, aux = out if has_aux else (out, None)
            return list(map(xp.asarray, tree_leaves(out))), aux

        matrix, aux = _jacobian(flat, _checked(leaves, holomorphic), function_name(fun))
        return (matrix, aux) if has_aux else matrix

    def call(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inside = {n % len(args) for n in positions if -len(args) <= n < len(args)}
        if len(inside) != len(positions):
            raise TypeError(
                located(
                    f"argnums={argnums!r} does not fit a call with {len(args)} positional "
                    "arguments. Count from 0, name each once, and pass them by position."
                )
            )
        fixed = tuple(None if n in inside else x for n, x in enumerate(args))
        leaves, tree = tree_flatten((fixed, kwargs))
        others = tuple(map(_static, leaves))
        floats = [x if other is None else None for x, other in zip(leaves, others, strict=True)]
        run = run if all(isinstance(x, Hashable) for x in others) else compute
        return run([args[n] for n in positions], floats, others, tree)

    # Compiled, so that a second call does not look for the pattern again.
    with_constants = jit(compute, static_argnums=(2, 3))
    of_floats = jit(lambda *args: call(compute, args, {}))  # which is quicker to call

    @functools.wraps(fun, updated=())
    def derivative(*args: Any, **kwargs: Any) -> Any:
        is_plain = all(isinstance(x, (Array, np.ndarray)) and x.dtype.kind == "f" for x in args)
        return of_floats(*args) if is_plain and not kwargs else call(with_constants, args, kwargs)

    return derivative


def sparse_hessian(
    fun: Callable[P, object], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[P, Any]:
    """The second derivatives of `fun`, which returns a real scalar, as `sparse_jacobian` gives."""
    require_callable("sparse_hessian", fun)
    return sparse_jacobian(grad(fun, argnums, has_aux), argnums, has_aux)


class _Table(NamedTuple):
    """An array, in a form that can be a static argument."""

    contents: bytes
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def array(self) -> Array:
        return xp.asarray(np.frombuffer(self.contents, self.dtype).reshape(self.shape))


def _static(leaf: object) -> object:
    """What the pattern may depend on, such as indices and masks; None for what is to be traced."""
    if not isinstance(leaf, (Array, np.ndarray, np.generic)):
        return None if isinstance(leaf, (float, complex)) else leaf
    if leaf.dtype.kind in "fc" or (values := known(leaf)) is None:
        return None
    return _Table(values.tobytes(), values.dtype, values.shape) if values.shape else values.item()


def _checked(leaves: Sequence[Array], holomorphic: bool) -> list[Array]:
    if not leaves or any(x.dtype.kind != "fc"[holomorphic] for x in leaves):
        raise TypeError(
            located(
                f"a sparse derivative cannot be taken by ({', '.join(str(x.type) for x in leaves)})"
                ". Pass floats (2.0, not 2), or complex values with holomorphic=True."
            )
        )
    return list(map(xp.asarray, leaves))


def _traced_once(function: _Flat, primals: list[Array], name: str) -> _Flat:
    """`function` as one program, so that the pattern and the derivatives see the same constants."""
    trees: list[Any] = []

    def flat(*xs: Array) -> list[Array]:
        leaves, tree = tree_flatten(function(*xs))
        trees.append(tree)
        return list(map(xp.asarray, leaves))

    def folded(*xs: Array) -> list[Array]:
        operands = [*((x, known(x)) for x in captures), *((x, None) for x in xs)]
        with np.errstate(all="ignore"):
            return [array for array, _ in fold_inexact(program, operands)]

    program, captures = stage(flat, types := [x.type for x in primals], name)
    if not all(isinstance(x.size, int) for x in (*program.input_types, *program.output_types)):
        raise ShapeError(located("a sparse derivative needs fixed sizes. Leave out jit's shapes=."))
    final, fixed = stage(folded, types, name)
    return lambda *xs: trees[0].unflatten(eval_program(final, *fixed, *xs))


def _jacobian(function: _Flat, primals: list[Array], name: str) -> tuple[csr_array, object]:
    function = _traced_once(function, primals, name)

    def push(*tangents: Array) -> tuple[list[Array], object]:
        return jvp(function, primals, tangents, has_aux=True)[1:]

    pattern, results = _pattern(function, primals, name)
    is_real = not any(x.dtype.kind == "c" for x in results)
    plan = _plan(pattern, may_reverse=is_real or all(x.dtype.kind == "c" for x in primals))
    blocks, aux = [], None
    if plan.columns.max(initial=-1) >= 0 or plan.rows.max(initial=-1) < 0:
        pushed, aux = vmap(push, out_axes=(0, None))(*_seeds(plan.columns, primals))
        blocks.append(_joined(pushed))
    if plan.rows.max(initial=-1) >= 0:
        _, pull, aux = vjp(function, *primals, has_aux=True)
        blocks.append(_joined(vmap(pull)(_seeds(plan.rows, results))))
    every = xp.concatenate(blocks)
    sources = plan.sources.astype(np.uint32 if every.size < 2**32 else np.int64)
    return csr_array._of(pattern, every.at[sources].get(mode="clip")), aux


def _pattern(function: _Flat, primals: list[Array], name: str) -> tuple[Pattern, list[ShapedArray]]:
    """That of the Jacobian, and the types of the results."""
    count = len(primals)
    program, captures = stage(
        lambda *xs: jvp(function, xs[:count], xs[count:], has_aux=True)[1],
        [x.type for x in primals] * 2,
        name,
    )
    if any(effect.effect == "linear" for effect in program.effects):
        raise NotImplementedError(
            located(
                f"{name}() sends messages, so no one process can know its Jacobian's pattern. "
                "Exchange values first, and differentiate the local part."
            )
        )
    width = sum(int(x.size) for x in primals)
    graph, ids = Graph(width), _split(np.arange(1, width + 1), primals)
    with np.errstate(all="ignore"):
        results = Detector(graph).run(
            program, [*map(known, captures), *[None] * count, *map(Nodes, ids)]
        )
    nodes = [
        x.ids.ravel() if isinstance(x, Nodes) else np.zeros(like.size, int)
        for x, like in zip(results, program.output_types, strict=True)
    ]
    found = graph.inputs_of(np.concatenate([np.zeros(0, int), *nodes]), _MOST_ENTRIES)
    if found is None:
        raise MemoryError(
            located(
                f"the Jacobian of {name}() may have over {_MOST_ENTRIES:,} entries. A sum over a "
                "whole array, a solve, a long loop or an index that is traced can fill it. Keep "
                "indices constant, or use jvp as an operator."
            )
        )
    columns, indptr = found
    rows = expanded(indptr)
    columns = np.sort(rows * width + columns) - rows * width
    return Pattern((len(indptr) - 1, width), rows, columns), program.output_types


class _Plan(NamedTuple):
    """The colours, with -1 for none; and where each entry is in the JVPs and then the pullbacks."""

    columns: np.ndarray
    rows: np.ndarray
    sources: np.ndarray


def _plan(pattern: Pattern, may_reverse: bool) -> _Plan:
    (height, width), rows, columns = pattern.shape, pattern.rows, pattern.columns
    counts = np.bincount(rows, minlength=height)
    fullest, backwards = np.argsort(-counts, kind="stable"), np.zeros(height, bool)
    if may_reverse and counts.max(initial=0) > _FEW_COLOURS:
        # A row needs as many colours as it has entries. Rows need no more than there are of them,
        # and about as many as the fullest column has entries.
        pullbacks = np.minimum(np.arange(height + 1), np.bincount(columns).max())
        costs = np.append(counts[fullest], 0) + _COST_OF_A_PULLBACK * pullbacks
        backwards[fullest[: np.argmin(costs)]] = True
    pulled = backwards[rows]
    of_columns = colours_of(Pattern((width, height), columns[~pulled], rows[~pulled]))
    of_rows = colours_of(Pattern((height, width), rows[pulled], columns[pulled]))
    pushed = (of_columns.max(initial=-1) + 1) * height
    sources = np.where(
        pulled, pushed + of_rows[rows] * width + columns, of_columns[columns] * height + rows
    )
    return _Plan(of_columns, of_rows, sources)


def _split(flat: np.ndarray, like: Sequence[Array | ShapedArray]) -> list[np.ndarray]:
    ends = np.cumsum([x.size for x in like])
    return [part.reshape(x.shape) for part, x in zip(np.split(flat, ends), like, strict=False)]


def _seeds(colours: np.ndarray, like: Sequence[Array | ShapedArray]) -> list[Array]:
    """For each leaf, a batch with an example for each colour: ones where that colour is."""
    every = xp.arange(max(colours.max(initial=0) + 1, 1), dtype=np.int32)
    return [
        (every.reshape(-1, *[1] * part.ndim) == part).astype(x.dtype)
        for part, x in zip(_split(colours.astype(np.int32), like), like, strict=True)
    ]


def _joined(batches: Sequence[Array]) -> Array:
    """Each example's leaves end to end, and then the examples."""
    return xp.concatenate([x.reshape(len(x), math.prod(x.shape[1:])) for x in batches], 1).ravel()
