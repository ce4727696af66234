"""Small functions that programs written for JAX import from the top level."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ferrule.core.array import Array, as_array
from ferrule.core.source import located, named_scope
from ferrule.jitting.transfer import devices
from ferrule.transforms.arguments import flatten_arrays, function_name, require_callable
from ferrule.transforms.closures import as_closure
from ferrule.transforms.custom import custom_vjp
from ferrule.transforms.stage import stage
from ferrule.tree_util import tree_flatten, tree_structure


def custom_gradient(fun: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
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


def named_call(fun: Callable[..., Any], *, name: str | None = None) -> Callable[..., Any]:
    """`fun`, run inside a `named_scope` of its own name or of `name`."""
    require_callable("named_call", fun)

    @functools.wraps(fun)
    def labelled(*args: Any, **keywords: Any) -> Any:
        with named_scope(function_name(fun) if name is None else name):
            return fun(*args, **keywords)

    return labelled


def device_count(backend: str | None = None) -> int:
    """The length of `devices(backend)`."""
    return len(devices(backend))


def default_backend() -> str:
    """The platform on which code runs, unless it is given to XLA."""
    return devices()[0].platform


local_devices, local_device_count = devices, device_count
