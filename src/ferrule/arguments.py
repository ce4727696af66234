"""Between the trees that users pass and return, and the flat lists that programs take and give."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ferrule.core.array import Array, as_array
from ferrule.core.dims import Dim, Size, as_size, upper_bound
from ferrule.core.source import located
from ferrule.core.trace import mark_arguments
from ferrule.tree_util import PyTreeDef, keystr, leaf_paths, tree_flatten, tree_leaves

P = ParamSpec("P")  # the parameters of a function, which its transformations keep
R = TypeVar("R")

_ARRAY_LIKE = (Array, np.ndarray, np.generic, int, float, complex, Dim)


def function_name(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def require_callable(transformation: str, function: object) -> None:
    if not callable(function):
        raise TypeError(
            located(
                f"{transformation} takes a function, not a value of type "
                f"{type(function).__name__}. Pass the function itself, without calling it."
            )
        )


def wraps(function: Callable[P, object]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """`functools.wraps` without the attributes, which would speak for the wrong function."""
    return functools.wraps(function, updated=())


def transformed(
    transformation: str, function: Callable[P, object]
) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """Decorates what a transformation makes of `function`, which must be callable."""
    require_callable(transformation, function)
    return wraps(function)


def unsupported(transformation: str, option: str, fix: str = "Leave it out.") -> Exception:
    return NotImplementedError(located(f"{transformation} does not support {option}. {fix}"))


def as_arrays(leaves: Sequence[Any], describe: Callable[[int], str], fix: str) -> list[Array]:
    """Each leaf as an array. For one that is none, the error has `describe(index)` and `fix`."""
    for index, leaf in enumerate(leaves):
        if not isinstance(leaf, _ARRAY_LIKE) and not hasattr(leaf, "__array__"):
            raise TypeError(
                located(
                    f"{describe(index)} is {leaf!r:.60} (of type {type(leaf).__name__}), which is "
                    f"not an array or a number. {fix}"
                )
            )
    return list(map(as_array, leaves))


def as_pair(returned: object, mistake: str) -> Sequence[Any]:
    """What a user's function returned, which must be a pair, or `mistake` is the error."""
    if not isinstance(returned, (tuple, list)) or len(returned) != 2:
        raise TypeError(located(mistake))
    return returned


def describe_leaf(whole: str, tree: PyTreeDef, index: int) -> str:
    """Such as "the carry", or "leaf ['v'] of the carry"."""
    path = keystr(leaf_paths(tree)[index])
    return f"leaf {path} of {whole}" if path else whole


def flatten_arrays(value: object, whole: str) -> tuple[list[Array], PyTreeDef]:
    """The leaves of a tree as arrays, and its structure. `whole` names the tree in errors."""
    leaves, tree = tree_flatten(value)
    fix = "Use arrays and numbers, in tuples, lists, dicts or classes registered with tree_util."
    return as_arrays(leaves, functools.partial(describe_leaf, whole, tree), fix), tree


def unflatten(tree: PyTreeDef, leaves: Iterable[object]) -> Any:
    """`tree.unflatten(leaves)`, whose type only the caller knows."""
    return tree.unflatten(leaves)


def parameter_name(function: Callable[..., Any], key: int | str) -> str | None:
    """That of a position, if it can be told; a keyword is its own."""
    if isinstance(key, str):
        return key
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    is_named = key < len(parameters) and parameters[key].kind < inspect.Parameter.VAR_POSITIONAL
    return parameters[key].name if is_named else None


def describe_argument(function: Callable[..., Any], key: int | str) -> str:
    """Such as "argument 2 (k) of step()", for a position or a keyword."""
    name = parameter_name(function, key)
    label = key if name in (key, None) else f"{key} ({name})"
    return f"argument {label} of {function_name(function)}()"


def describe_input(function: Callable[..., Any], tree: PyTreeDef, index: int) -> str:
    """Names leaf `index` of a call's arguments; `tree` is the structure of `(args, kwargs)`."""
    argument = describe_argument(function, tree.paths()[index][1])
    path = keystr(leaf_paths(tree)[index][2:])
    return f"leaf {path} of {argument}" if path else argument


def argument_positions(option: str, numbers: int | Iterable[int], count: int) -> tuple[int, ...]:
    """The value of an option such as `argnums`, as positions among `count` arguments."""
    try:
        listed = list(map(operator.index, numbers if isinstance(numbers, Iterable) else [numbers]))
    except TypeError:
        raise TypeError(
            located(f"{option} must be an integer or a tuple of integers, not {numbers!r}.")
        ) from None
    if not all(-count <= number < count for number in listed):
        raise TypeError(
            located(
                f"{option}={numbers!r} does not fit a call with {count} positional "
                f"argument{'s' * (count != 1)}. Count from 0, and pass those arguments by position."
            )
        )
    positions = tuple(number % count for number in listed)
    if len(set(positions)) != len(positions):
        raise ValueError(located(f"{option}={numbers!r} repeats an argument. Name each once."))
    return positions


def as_count(option: str, value: object) -> Size:
    """The value of an option such as `length`: an integer from 0 up, or a symbolic size."""
    if not isinstance(value, (int, np.integer, Array, np.ndarray, Dim)):
        raise TypeError(located(f"{option} must be an integer, not {value!r:.60}. Use int()."))
    count = as_size(value)
    if upper_bound(count) < 0:
        raise ValueError(located(f"{option} must not be negative, but is {count}."))
    return count


class FlatFunction:
    """One call of `function`, as a map from the leaves of its arguments to those of its result.

    The arguments at the positions and keywords in `static` have no leaves, and are passed as they
    are. Once the function has been called, `out_tree` and `out_weak` describe its result.
    """

    out_tree: PyTreeDef
    out_weak: list[bool]

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        static: Iterable[int | str] = (),
    ) -> None:
        self.function = function
        self.name = function_name(function)
        self.static = {key: args[key] if isinstance(key, int) else kwargs[key] for key in static}
        self.leaves, self.in_tree = tree_flatten(
            _replaced(args, kwargs, dict.fromkeys(self.static))
        )

    def describe_input(self, index: int) -> str:
        return describe_input(self.function, self.in_tree, index)

    def arrays(self, fix: str = "Close over it, or list it in static_argnums.") -> list[Array]:
        """The leaves of the arguments as arrays; Python scalars are weak."""
        return as_arrays(self.leaves, self.describe_input, fix)

    def arguments(self, leaves: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Those of this call, but with these leaves."""
        dynamic = unflatten(self.in_tree, leaves)
        return _replaced(dynamic[0], dynamic[1], self.static)

    def call(self, leaves: Iterable[Any]) -> Any:
        """What the function returns for arguments with these leaves."""
        mark_arguments(leaves := list(leaves))
        args, kwargs = self.arguments(leaves)
        return self.function(*args, **kwargs)

    def __call__(self, *leaves: Array) -> list[Array]:
        results, self.out_tree = flatten_arrays(self.call(leaves), f"the result of {self.name}()")
        self.out_weak = [result.weak for result in results]
        return results


def _replaced(
    args: Sequence[Any], kwargs: Mapping[str, Any], changes: Mapping[int | str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    positional = tuple(changes.get(position, value) for position, value in enumerate(args))
    return positional, {name: changes.get(name, value) for name, value in kwargs.items()}


def broadcast_prefix(prefix: Any, tree: Any) -> list[Any]:
    """For each leaf of `tree`, the leaf or None above it in `prefix`; ValueError if none is."""
    entries, outline = tree_flatten(prefix, is_leaf=lambda entry: entry is None)
    pairs = zip(entries, outline.flatten_up_to(tree), strict=True)
    return [entry for entry, subtree in pairs for _ in tree_leaves(subtree)]
