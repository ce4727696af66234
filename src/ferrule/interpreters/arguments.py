"""What the tools do with a call's arguments: name them, and pass options through untouched."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule import numpy as xp
from ferrule import tree_util


def with_arguments(
    f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[[], Any]:
    """The call, with NumPy's arrays as Ferrule's. Python numbers are often sizes, and stay."""

    def converted(leaf: Any) -> Any:
        numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"
        return xp.asarray(leaf) if numeric else leaf

    args, kwargs = tree_util.tree_map(converted, (args, kwargs))
    return functools.partial(f, *args, **kwargs)


def leaf_names(f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """A name such as `x` or `layer.w` for each leaf of `(args, kwargs)`."""
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "arg")
    names += [f"{rest}{number}" for number in range(len(args) - len(names))]

    def name(path: Any) -> str:
        by_position = path[0].idx == 0
        argument = names[path[1].idx] if by_position else path[1].key
        return ".".join([argument, *(tree_util.keystr((key,), simple=True) for key in path[2:])])

    return [name(path) for path, _ in tree_util.tree_leaves_with_path((tuple(args), dict(kwargs)))]
