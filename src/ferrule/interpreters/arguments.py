"""What the tools do with a call's arguments: name them, trace them, and explain a misfit."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ferrule import Array, ShapedArray, tree_util
from ferrule.errors import located

T = TypeVar("T")


def call(
    f: Callable[..., Any], what: str, given: Mapping[str, object], keywords: Mapping[str, object]
) -> Any:
    """Call a user's function with the values `given`. If it cannot take them, say what it must."""
    try:
        return f(*given.values(), **keywords)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise  # from inside the function
        parameters = ", ".join([*given, *(["*", *keywords] if keywords else [])])
        raise TypeError(located(f"{what} must take ({parameters}), but {error}.")) from None


def with_most_traced(describe: Callable[[dict[int, Any]], T], leaves: Sequence[object]) -> T:
    """`describe(traced)`, where `traced` has the arrays and numbers among `leaves`, by position.

    A function that needs a number where it is given an array raises `TypeError`. It is then tried
    without the integers, and at last without any number; that attempt's error is the user's own.
    """
    kinds = (np.ndarray, Array, ShapedArray), (float, complex, np.inexact), (int, np.integer)

    def traced(count: int) -> dict[int, Any]:
        chosen = {n: x for n, x in enumerate(leaves) if isinstance(x, kinds[:count])}
        return {n: x for n, x in chosen.items() if not isinstance(x, bool)}

    for count in (3, 2):
        if len(traced(count)) > len(traced(count - 1)):
            with contextlib.suppress(TypeError):
                return describe(traced(count))
    return describe(traced(1))


def leaf_names(
    f: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
) -> list[str]:
    """A name such as `x` or `layer.w` for each leaf of `(args, kwargs)`."""
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "arg")
    names += [f"{rest}{number}" for number in range(len(args) - len(names))]

    def name(path: Sequence[Any]) -> str:
        by_position = path[0].idx == 0
        argument = names[path[1].idx] if by_position else path[1].key
        return ".".join([argument, *(tree_util.keystr((key,), simple=True) for key in path[2:])])

    return [name(path) for path, _ in tree_util.tree_leaves_with_path((tuple(args), dict(kwargs)))]
