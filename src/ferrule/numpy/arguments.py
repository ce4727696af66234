"""NumPy's conventions for arguments: axes, shapes, and the keywords that we must turn down."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, SupportsIndex, TypeAlias, TypeGuard, TypeVar, cast

import numpy as np

from ferrule.core.array import Array, with_weak
from ferrule.core.dims import Dim, Shape, Size
from ferrule.core.errors import ConcretizationError
from ferrule.core.source import located
from ferrule.core.updates import mark_view
from ferrule.numpy.computed_sizes import computed_size
from ferrule.primitives.checks import shape_error
from ferrule.primitives.products import Rounding
from ferrule.ragged.lengths import GIVE_A_BOUND, bounded_size

Function = TypeVar("Function", bound=Callable[..., Any])

# Arguments as users give them. `as_length`, `as_shape` and `as_axes` check and convert them.
SizeLike: TypeAlias = SupportsIndex | Dim
ShapeLike: TypeAlias = SizeLike | Sequence[SizeLike]
Ints: TypeAlias = int | Sequence[int]  # one axis or several, or a number for each axis
Axis: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | None  # None is every axis
PrecisionLike: TypeAlias = str | Enum | Sequence[str | Enum] | None  # or one for each operand

# Values of unsupported keywords that ask for nothing but what happens anyway.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "out": (None,),
    "where": (True,),
    "order": (None, "C", "K"),
    "subok": (False,),
    "device": (None, "cpu"),
    "like": (None,),
    "overwrite_input": (False, True),  # a permission, which we never use
}
_REMEDIES = {
    "out": "Arrays are immutable: use the result, as in y = y + x for y += x.",
    "where": "Choose afterwards, with where(condition, result, otherwise).",
    "order": "Arrays have no memory order to choose: leave it out.",
    "device": "Arrays are made on the CPU: leave it out, and move them with ferrule.device_put.",
    "casting": "Convert the operands with astype() first.",
}


_GIVING_VIEWS = """
    array_split dsplit expand_dims flip fliplr flipud hsplit imag matrix_transpose moveaxis ravel
    real reshape split squeeze swapaxes transpose unstack vsplit
""".split()  # noqa: SIM905


def _parameter_names(function: Callable[..., object]) -> list[str]:
    """For hundreds of functions, `inspect.signature` would take a third of the import's time."""
    if hasattr(function, "__wrapped__") or not hasattr(function, "__code__") or vars(function):
        return list(inspect.signature(function).parameters)
    code = function.__code__
    return list(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def numpy_function(function: Function, with_keywords: Callable[..., Any] | None = None) -> Function:
    """Make `function` public: its result is strong, and keywords that it lacks are refused.

    If there is a function `with_keywords`, a call that has any goes there instead.
    """
    parameters = _parameter_names(with_keywords or function)
    supported = frozenset(parameters) - {"out", "device"}
    out_position = parameters.index("out") if "out" in parameters else None
    gives_views = function.__name__ in _GIVING_VIEWS

    @functools.wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        if keywords and not supported.issuperset(keywords):
            for keyword in keywords.keys() - supported:
                refuse(checked.__name__, keyword, keywords.pop(keyword))
        if out_position is not None and len(args) > out_position:
            refuse(checked.__name__, "out", args[out_position])
        result = (with_keywords or function)(*args, **keywords) if keywords else function(*args)
        if gives_views and args and isinstance(args[0], Array):
            for view in [result] if isinstance(result, Array) else result:
                mark_view(view, args[0])
        return with_weak(result, False) if isinstance(result, Array) and result.weak else result

    return cast(Function, checked)


def refuse(name: str, keyword: str, value: object) -> None:
    """Raise, unless `value` is what the unsupported `keyword` means when it is left out."""
    if keyword == "device":
        value = getattr(value, "platform", value)
    if isinstance(value, (str, bool, type(None))) and value in _HARMLESS.get(keyword, ()):
        return
    remedy = _REMEDIES.get(keyword, "Leave it out, or check its spelling.")
    raise TypeError(located(f"{name} does not support this use of {keyword}=. {remedy}"))


def require_choice(name: str, keyword: str, value: object, choices: Sequence[str | None]) -> None:
    if not isinstance(value, (str, type(None))) or value not in choices:
        raise ValueError(
            located(
                f"{name} does not support {keyword}={value!r:.40}. "
                f"Use one of {', '.join(map(repr, choices))}."
            )
        )


_PRECISIONS: dict[str | None, Rounding] = {
    None: None,
    "default": "default",
    "high": "high",
    "highest": None,
    "fastest": "default",
    "bfloat16": "default",
    "tensorfloat32": "high",
    "float32": None,
}


def check_precision(name: str, precision: PrecisionLike) -> Rounding:
    """The rounding that JAX's `precision=` allows. Of a pair, the more precise holds."""
    if precision is None:
        return None
    levels: set[Rounding] = set()
    for each in as_tuple(precision):
        floor = getattr(each, "name", each)
        floor = floor.lower() if isinstance(floor, str) else floor
        require_choice(name, "precision", floor, list(_PRECISIONS))
        levels.add(_PRECISIONS[floor])
    if None in levels or not levels:
        return None
    return "high" if "high" in levels else "default"


def as_integer(value: object, what: str) -> int:
    """`value` as a Python integer; `what` names it in the error."""
    if not hasattr(value, "__index__") or (isinstance(value, np.ndarray) and value.ndim):
        raise TypeError(
            located(f"{what} must be an integer, not {value!r:.40}. Convert it with int().")
        )
    return operator.index(value)


def as_length(value: object, what: str = "a size") -> Size:
    """As `as_integer`, letting symbolic sizes through."""
    try:
        return value if isinstance(value, Dim) else as_integer(value, what)
    except ConcretizationError:
        if not isinstance(value, Array) or (size := computed_size(value)) is None:
            raise
        return size


def is_sequence(value: object) -> TypeGuard[list[Any] | tuple[Any, ...] | range | Array]:
    return isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0


def as_tuple(value: object) -> tuple[Any, ...]:
    """The items of an argument that may be one thing or several."""
    return tuple(value) if is_sequence(value) else (value,)


def as_pair(value: object, what: str) -> tuple[Any, ...]:
    if len(items := as_tuple(value)) != 2:
        raise ValueError(located(f"{what} is {value!r:.40}, which is not a pair. Give two items."))
    return items


def as_shape(shape: ShapeLike) -> Shape:
    return tuple(map(_as_size, as_tuple(shape)))


def _as_size(value: object) -> Size:
    """As `as_length`, letting through a traced integer that has a known bound."""
    try:
        return as_length(value)
    except ConcretizationError as error:
        if not isinstance(value, Array):
            raise
        if (size := bounded_size(value)) is None:
            raise ConcretizationError(f"{error} {GIVE_A_BOUND}") from None
        return size


def as_axis(axis: SupportsIndex, rank: int) -> int:
    """`axis` counted from the first of `rank` axes."""
    axis = as_integer(axis, "an axis")
    if not -rank <= axis < rank:
        remedy = f"Choose from {-rank} to {rank - 1}." if rank else "Give it one with x[None]."
        raise np.exceptions.AxisError(
            located(f"there is no axis {axis} in an array of {rank} dimensions. {remedy}")
        )
    return axis % rank


def as_axes(axis: Axis, rank: int) -> tuple[int, ...]:
    """Distinct axes, in the order given; None is all of them."""
    if axis is None:
        return tuple(range(rank))
    axes = tuple(as_axis(each, rank) for each in as_tuple(axis))
    if len(set(axes)) < len(axes):
        raise shape_error(f"the axes {axis} repeat one. Name each axis at most once.")
    return axes


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """`shape` with `sizes` in place of the size of `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
