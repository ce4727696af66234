"""`custom_gradient`: a `custom_vjp` whose backward rule is a closure that the function returns."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ferrule.arguments import R, flatten_arrays, function_name, require_callable
from ferrule.core.array import Array, as_array
from ferrule.core.evaluate import replay
from ferrule.core.program import Program
from ferrule.core.source import located
from ferrule.transforms.custom.functions import custom_vjp
from ferrule.transforms.stage import stage
from ferrule.tree_util import Partial, PyTreeDef, tree_flatten, tree_leaves, tree_structure


def custom_gradient(fun: Callable[..., tuple[R, Callable[..., object]]]) -> Callable[..., R]:
    """Decorate a function that returns `(value, pullback)`; callers get only the value.

    `pullback(cotangent)` gives a cotangent for each argument, and may use the function's locals.
    """
    require_callable("custom_gradient", fun)
    name = function_name(fun)

    def evaluate(*args: Any) -> tuple[Any, Callable[..., Any]]:
        returned = fun(*args)
        if (
            not isinstance(returned, (tuple, list))
            or len(returned) != 2
            or not callable(returned[1])
        ):
            raise TypeError(
                located(f"{name}() has a custom_gradient, so it must return (value, pullback).")
            )
        return returned[0], returned[1]

    def forward(*args: Any) -> tuple[Any, Any]:
        # The pullback is recorded now, so that the values that it closes over become residuals.
        value, pullback = evaluate(*args)
        leaves, value_tree = tree_flatten(value)
        trees = []

        def pull_back(*cotangents: Array) -> list[Array]:
            cotangent = value_tree.unflatten(cotangents)
            several = type(value) is tuple and len(value) != 1 and not _takes_one(pullback)
            results = pullback(*cotangent) if several else pullback(cotangent)
            if len(args) == 1 and not _wraps_one(results, args[0]):
                results = (results,)
            arrays, tree = flatten_arrays(results, f"the result of the pullback of {name}()")
            trees.append(tree)
            return arrays

        types = [as_array(leaf).type for leaf in leaves]
        program, captures = stage(pull_back, types, f"the pullback of {name}()")
        return value, as_closure(program, captures, trees[0])

    function = custom_vjp(functools.wraps(fun)(lambda *args: evaluate(*args)[0]))
    function.defvjp(forward, lambda pullback, cotangent: pullback(cotangent))
    return function


def _takes_one(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True


def _wraps_one(results: Any, argument: Any) -> bool:
    """Whether the cotangent of a lone argument came in a tuple of one, rather than bare."""
    is_single = isinstance(results, (tuple, list)) and len(results) == 1
    return is_single and tree_structure(results) != tree_structure(argument)


def as_closure(program: Program, captures: Sequence[Array], out_tree: PyTreeDef) -> Partial:
    """`program` as a function of trees. The leaves of that function are the `captures`."""

    def call(captures: Sequence[Array], *args: Any) -> Any:
        return out_tree.unflatten(replay(program, [*captures, *tree_leaves(args)]))

    return Partial(call, captures)
