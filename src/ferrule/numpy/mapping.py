"""Applying a function of scalars or of lines to a whole array. It is traced once, by `vmap`."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from numpy.typing import DTypeLike

from ferrule import primitives as prims
from ferrule.core.array import Array, ArrayLike
from ferrule.core.dims import Shape, Size
from ferrule.core.primitive import Operands
from ferrule.core.source import located
from ferrule.core.types import BOOL, as_dtype
from ferrule.numpy.arguments import Ints, as_axis, as_tuple, numpy_function
from ferrule.numpy.conversion import cast, to_array
from ferrule.numpy.logic import where
from ferrule.numpy.promotion import common_shape, stretch
from ferrule.numpy.shapes import expand_dims, moveaxis
from ferrule.primitives.checks import shape_error
from ferrule.system.loading import load

Piece: TypeAlias = Callable[..., ArrayLike] | ArrayLike

_CORE = r"\((?:\w+(?:,\w+)*)?\)"
_SIGNATURE = re.compile(rf"{_CORE}(?:,{_CORE})*->{_CORE}(?:,{_CORE})*")


def _parse(signature: str) -> list[list[list[str]]]:
    """The names of the core axes of each argument, and of each result."""
    if not _SIGNATURE.fullmatch(text := signature.replace(" ", "")):
        raise ValueError(
            located(f'{signature!r} is not a signature. Write one like "(m,n),(n)->(m)".')
        )
    return [[re.findall(r"\w+", core) for core in side.split("),")] for side in text.split("->")]


def _check_cores(
    what: str, shapes: Sequence[Shape], cores: Sequence[list[str]], sizes: dict[str, Size]
) -> None:
    fits = len(shapes) == len(cores)
    for shape, names in zip(shapes, cores, strict=False):
        fits &= len(shape) == len(names)
        for name, size in zip(names, shape, strict=False):
            fits &= size == (int(name) if name.isdigit() else sizes.setdefault(name, size))
    if not fits:
        wanted = ", ".join(f"({','.join(names)})" for names in cores)
        raise shape_error(
            f"the {what} of a vectorized function end in shapes {list(shapes)}, but its signature "
            f"says {wanted}. Make the two agree."
        )


def vectorize(
    pyfunc: Callable[..., Any] | None = None,
    *,
    otypes: Iterable[DTypeLike] | None = None,
    excluded: Iterable[int | str] | None = None,
    signature: str | None = None,
) -> Any:
    """`pyfunc`, which takes scalars or the core shapes of `signature`, made to broadcast.

    Arguments whose positions or names are `excluded`, and any that is None, are passed as they are.
    """
    if pyfunc is None:
        return functools.partial(vectorize, otypes=otypes, excluded=excluded, signature=signature)
    fixed = frozenset(excluded or ())
    in_cores, out_cores = (None, None) if signature is None else _parse(signature)

    @functools.wraps(pyfunc, updated=())
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        mapped = {
            key: to_array(x) for key, x in given.items() if key not in fixed and x is not None
        }
        arrays, sizes = list(mapped.values()), dict[str, Size]()
        cores = in_cores or [[]] * len(arrays)
        ranks = [len(names) for names in cores] + [0] * len(arrays)
        ends = [x.shape[max(x.ndim - rank, 0) :] for x, rank in zip(arrays, ranks, strict=False)]
        _check_cores("arguments", ends, cores, sizes)

        def one(*items: Array) -> Any:
            values = given | dict(zip(mapped, items, strict=True))
            returned = pyfunc(
                *(values[n] for n in range(len(args))), **{k: values[k] for k in kwargs}
            )
            results = list(map(to_array, returned if isinstance(returned, tuple) else [returned]))
            _check_cores(
                "results", [x.shape for x in results], out_cores or [[]] * len(results), sizes
            )
            if otypes is not None:
                results = [cast(x, as_dtype(t)) for x, t in zip(results, otypes, strict=True)]
            return tuple(results) if isinstance(returned, tuple) else results[0]

        return _over_leading_axes(one, arrays, ends)

    return vectorized


def _over_leading_axes(
    function: Callable[..., Any], arrays: Operands, ends: Sequence[Shape]
) -> Any:
    """`function` mapped over the axes before `ends`. What would broadcast is shared, not copied."""
    leading = [x.shape[: x.ndim - len(end)] for x, end in zip(arrays, ends, strict=True)]
    shape = common_shape(*leading)
    leading = [(1,) * (len(shape) - len(own)) + own for own in leading]
    for axis in reversed(range(len(shape))):
        function = load("ferrule.transforms.vmap").vmap(
            function, tuple(0 if own[axis] == shape[axis] else None for own in leading)
        )
    kept = ([n for n, full in zip(own, shape, strict=True) if n == full] for own in leading)
    return function(
        *(prims.reshape(x, (*own, *end)) for x, own, end in zip(arrays, kept, ends, strict=True))
    )


@numpy_function
def apply_over_axes(func: Callable[..., Any], a: ArrayLike, axes: Ints) -> Array:
    """`func(a, axis)` for each of `axes` in turn, each axis being kept."""
    x = to_array(a)
    for axis in (as_axis(each, x.ndim) for each in as_tuple(axes)):
        result = to_array(func(x, axis))
        if result.ndim not in (x.ndim, x.ndim - 1):
            raise shape_error(f"func turned shape {x.shape} into {result.shape}. Reduce one axis.")
        x = result if result.ndim == x.ndim else expand_dims(result, axis)
    return x


def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any
) -> Array:
    """`func1d` of each line along `axis`, whose place the axes of its result take."""
    x = to_array(arr)
    axis = as_axis(axis, x.ndim)
    lines = [moveaxis(x, axis, -1)]
    result = _over_leading_axes(
        lambda line: to_array(func1d(line, *args, **kwargs)), lines, [(x.shape[axis],)]
    )
    added = range(x.ndim - 1, result.ndim)
    return moveaxis(result, added, range(axis, axis + len(added)))


def piecewise(
    x: ArrayLike, condlist: ArrayLike, funclist: Sequence[Piece], *args: Any, **kw: Any
) -> Array:
    """Each elementwise function or constant where its condition holds; one more for elsewhere."""
    x = to_array(x)
    if not isinstance(condlist, (list, tuple)):
        stacked = to_array(condlist)
        condlist = [stacked] if stacked.ndim <= x.ndim else list(stacked)
    conditions = [cast(each, BOOL) for each in condlist]
    if len(funclist) - len(conditions) not in (0, 1):
        raise ValueError(
            located(
                f"piecewise has {len(conditions)} conditions and {len(funclist)} functions. "
                "Give a function for each, and at most one more."
            )
        )

    def value(piece: Piece) -> Array:
        return stretch(cast(piece(x, *args, **kw) if callable(piece) else piece, x.dtype), x.shape)

    result = value(funclist[-1] if len(funclist) > len(conditions) else 0)
    for condition, piece in zip(conditions, funclist, strict=False):
        result = where(condition, value(piece), result)
    return result
