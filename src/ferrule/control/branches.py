"""`cond` and `switch`: running one of several functions, chosen by a value that may be traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule import primitives as prims
from ferrule.arguments import (
    FlatFunction,
    R,
    as_arrays,
    describe_leaf,
    flatten_arrays,
    require_callable,
)
from ferrule.control.cond import cond_p, followed_by
from ferrule.control.eager import runs_as_python
from ferrule.core.array import Array, ArrayLike, strong, with_weak
from ferrule.core.errors import ConcretizationError
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.core.types import INDEX, ShapedArray
from ferrule.primitives.size_checks import conformed, is_symbolic
from ferrule.transforms.stage import share_captures, stage_call
from ferrule.transforms.weak import adopt, can_adopt
from ferrule.tree_util import PyTreeDef, format_structure

_NOT_GIVEN = object()


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., R] | ArrayLike,
    false_fun: Callable[..., R],
    *operands: Any,
    operand: object = _NOT_GIVEN,
) -> R:
    """`true_fun(*operands) if pred else false_fun(*operands)`, for a scalar that may be traced.

    Both functions are traced, and must return the same structure, shapes and dtypes. As in JAX,
    `cond(pred, x, true_fun, y, false_fun)` gives each function an operand of its own.

    >>> from ferrule import jit, lax
    >>> print(jit(lambda x: lax.cond(x > 0, lambda: x * x, lambda: -x))(-3.0))
    3.0
    """
    if len(operands) == 2 and not callable(true_fun) and callable(operands[1]):
        x, on_true, y, on_false = true_fun, false_fun, *operands
        require_callable("cond", on_true)
        return cond(pred, lambda x, y: on_true(x), lambda x, y: on_false(y), x, y)
    chosen = _scalar(pred, "the predicate of cond", "Choose element by element with where().")
    chosen = chosen if chosen.dtype.kind == "b" else prims.ne(chosen, 0)
    branches: dict[str, Any] = {"false_fun": false_fun, "true_fun": true_fun}
    return _branch("cond", prims.convert(chosen, INDEX), branches, _operands(operands, operand))


def switch(
    index: ArrayLike,
    branches: Sequence[Callable[..., R]],
    *operands: object,
    operand: object = _NOT_GIVEN,
) -> R:
    """`branches[index](*operands)`, for an integer that may be traced and is clamped into range.

    >>> from ferrule import lax
    >>> print(lax.switch(1, [lambda x: x + 1, lambda x: x * 10], 3.0))
    30.0
    """
    number = _scalar(index, "the index of switch", "Map over an array of them with vmap.")
    if number.dtype.kind not in "iu":
        raise TypeError(
            located(f"the index of switch must be an integer, not {number.dtype}. Use astype(int).")
        )
    if not isinstance(branches, Iterable):
        raise TypeError(located("switch takes its branches in a list. Write switch(i, [f, g], x)."))
    named = {f"branch {position}": branch for position, branch in enumerate(branches)}
    if not named:
        raise ValueError(located("switch has no branch to run. Give it at least one."))
    if number.dtype == np.uint64:  # the upper half would convert to negative numbers
        number = prims.minimum(number, len(named))
    return _branch("switch", prims.convert(number, INDEX), named, _operands(operands, operand))


def _scalar(value: ArrayLike, what: str, fix: str) -> Array:
    (array,) = as_arrays([value], lambda _: what, "Pass a scalar.")
    if array.shape:
        raise TypeError(located(f"{what} must be a scalar, but has shape {array.shape}. {fix}"))
    return array


def _operands(operands: tuple[Any, ...], operand: object) -> tuple[Any, ...]:
    if operand is _NOT_GIVEN:
        return operands
    if operands:
        raise TypeError(located("operands were given both by position and as operand=. Use one."))
    return (operand,)


class _Branch(NamedTuple):
    label: str
    program: Program
    captures: list[Array]
    tree: PyTreeDef
    weak: list[bool]


def _branch(
    construct: str, index: Array, functions: dict[str, Callable[..., Any]], args: tuple[Any, ...]
) -> Any:
    for function in functions.values():
        require_callable(construct, function)
    if runs_as_python():
        position = None
        with contextlib.suppress(ConcretizationError):  # as when vmap has batched the index
            position = max(0, min(int(index), len(functions) - 1))
        if position is not None:
            out = list(functions.values())[position](*args)
            results, tree = flatten_arrays(out, f"the result of {construct}")
            return tree.unflatten(strong(results))

    flats = {label: FlatFunction(function, args, {}) for label, function in functions.items()}
    operands = next(iter(flats.values())).arrays("Close over it instead.")
    branches = [
        _Branch(label, *stage_call(f, operands, f"{label} of {construct}"), f.out_tree, f.out_weak)
        for label, f in flats.items()
    ]
    branches = [_sized_like(branch, branches[0]) for branch in branches]
    types = _common_types(construct, branches)

    def widened(branch: _Branch) -> Program:
        def finish(results: list[Array]) -> list[Array]:
            return list(map(adopt, map(with_weak, results, branch.weak), (t.dtype for t in types)))

        same = branch.program.output_types == types
        return branch.program if same else followed_by(branch.program, finish)

    programs, captures = share_captures([(widened(b), b.captures) for b in branches])
    results = cond_p.run(with_weak(index, False), [*captures, *strong(operands)], programs)
    return branches[0].tree.unflatten(results)


def _sized_like(branch: _Branch, first: _Branch) -> _Branch:
    """`branch`, with symbolic sizes that are meant alike written as `first` writes them."""
    own, shapes = ([t.shape for t in b.program.output_types] for b in (branch, first))
    if own == shapes or branch.tree != first.tree or not is_symbolic(*own, *shapes):
        return branch
    program = followed_by(branch.program, lambda results: list(map(conformed, results, shapes)))
    return branch._replace(program=program)


def _common_types(construct: str, branches: Sequence[_Branch]) -> list[ShapedArray]:
    """The types that every branch returns, once a Python scalar has taken its partner's dtype."""
    first = branches[0]
    for branch in branches:
        if branch.tree != first.tree:
            raise TypeError(
                located(
                    f"the branches of {construct} must return the same structure, but "
                    f"{first.label} gives {format_structure(first.tree)} and {branch.label} "
                    f"gives {format_structure(branch.tree)}. Make them match."
                )
            )
    types = []
    for index in range(first.tree.num_leaves):
        found = [(b.program.outputs[index].type, b.weak[index], b.label) for b in branches]
        common, _, leader = max(found, key=lambda f: (not f[1], "biufc".index(f[0].dtype.kind)))
        for type, weak, label in found:
            adopts = weak and can_adopt(type.dtype, common.dtype)
            if type.shape != common.shape or not (adopts or type.dtype == common.dtype):
                fix = "astype()" if type.shape == common.shape else "broadcast_to() or reshape()"
                raise TypeError(
                    located(
                        f"the branches of {construct} must return the same types, but "
                        f"{describe_leaf('the result', first.tree, index)} is {common} from "
                        f"{leader} and {type} from {label}. Make them match with {fix}."
                    )
                )
        types.append(common)
    return types
