"""`vmap`: the batch trace on trees of arrays, with the axes that the user chose."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from ferrule import primitives as prims
from ferrule.arguments import (
    FlatFunction,
    P,
    R,
    as_arrays,
    as_count,
    broadcast_prefix,
    describe_leaf,
    transformed,
    unsupported,
)
from ferrule.core import hooks
from ferrule.core.array import Array
from ferrule.core.dims import Size
from ferrule.core.errors import ConcretizationError, ShapeError
from ferrule.core.evaluate import replay
from ferrule.core.flags import marked, merge, present, unmarked
from ferrule.core.padded import require_fixed_shapes
from ferrule.core.source import located
from ferrule.core.trace import EAGER, Tracer, active_trace, escaped
from ferrule.primitives.size_checks import conformed
from ferrule.transforms.batch import BatchTrace
from ferrule.transforms.higher_order import Batch
from ferrule.transforms.stage import stage
from ferrule.tree_util import PyTreeDef, format_structure, tree_leaves

# Takes a function of one example, its operands with the batch along axis 0, and their number.
Mapper: TypeAlias = Callable[[Callable[..., list[Array]], list[Array], Any], list[Array]]
_mapper: ContextVar[Mapper | None] = ContextVar("running vmap as a loop", default=None)


@contextlib.contextmanager
def mapping_by(mapper: Mapper) -> Iterator[None]:
    """Have `mapper` stand in for each `vmap` of a user's function, for a tool that debugs it."""
    if _mapper not in hooks.trace_settings:  # not sooner, since each costs every compiled call
        hooks.trace_settings.append(_mapper)
    token = _mapper.set(mapper)
    try:
        yield
    finally:
        _mapper.reset(token)


def vmap(
    fun: Callable[P, R],
    in_axes: object = 0,
    out_axes: object = 0,
    axis_name: None = None,
    axis_size: Size | None = None,
    spmd_axis_name: None = None,
) -> Callable[P, R]:
    """`fun` mapped over an axis of its arguments, with each operation applied to the whole batch.

    `in_axes` gives the axis of each positional argument, or None for one that all examples share;
    one entry stands for the whole tree below it. Keyword arguments are mapped over axis 0.
    `out_axes` says likewise where the batch goes in the result.

    >>> import numpy as np, ferrule
    >>> rows, weights = np.arange(6.0).reshape(3, 2), np.array([1.0, 10.0])
    >>> print(ferrule.vmap(np.dot, in_axes=(0, None))(rows, weights))
    [10. 32. 54.]
    """
    if axis_name is not None or spmd_axis_name is not None:
        raise unsupported("vmap", "named axes", "Reduce over the axis outside the mapped function.")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    for option, axes in (("in_axes", in_axes), ("out_axes", out_axes)):
        if not all(type(a) is int or isinstance(a, np.integer) for a in tree_leaves(axes)):
            raise TypeError(located(f"{option} must hold only integers and None, not {axes!r}."))

    @transformed("vmap", fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        flat = FlatFunction(fun, args, kwargs)
        requested = _axis_of_each_leaf("in_axes", in_axes, flat.in_tree.child(0), "the arguments")
        requested += [0] * (len(flat.leaves) - len(requested))
        is_mapped = present(requested)
        names = [partial(flat.describe_input, n) for n in marked(range(len(requested)), is_mapped)]
        leaves, shared = marked(flat.leaves, is_mapped), unmarked(flat.leaves, is_mapped)
        arrays = as_arrays(leaves, lambda i: names[i](), "Give it the axis None in in_axes.")
        for x in arrays:
            if isinstance(x, Tracer) and x.owner.ended and active_trace.get() is EAGER:
                raise escaped(x)
        axes = list(map(_mapped_axis, arrays, marked(requested, is_mapped), names))
        for n, (x, axis) in enumerate(zip(arrays, axes, strict=True)):
            # Symbolic sizes may be written differently and meant alike.
            shape = (*x.shape[:axis], arrays[0].shape[axes[0]], *x.shape[axis + 1 :])
            arrays[n] = x if shape == x.shape else conformed(x, shape)
        size = _batch_size(arrays, axes, axis_size, names)

        def run(*operands: Array) -> list[Array]:
            with BatchTrace(f"vmap({flat.name})", Batch(size)) as trace:
                results = flat(*merge(is_mapped, trace.pack(operands, axes), shared))
            require_fixed_shapes(results, trace)
            results, found = trace.unpack(results)
            wanted = _axis_of_each_leaf("out_axes", out_axes, flat.out_tree, "the result")
            return [
                _placed(results[index], found[index], axis, size, flat.out_tree, index)
                for index, axis in enumerate(wanted)
            ]

        def run_by(mapper: Mapper) -> list[Array]:
            rows = [prims.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
            results = mapper(lambda *row: flat(*merge(is_mapped, row, shared)), rows, size)
            wanted = _axis_of_each_leaf("out_axes", out_axes, flat.out_tree, "the result")
            return [
                x[0] if axis is None else _placed(x, 0, axis, size, flat.out_tree, index)
                for index, (x, axis) in enumerate(zip(results, wanted, strict=True))
            ]

        if size == 0:
            results = _on_no_examples(run, arrays)
        elif (mapper := _mapper.get()) and _is_users(fun):
            results = run_by(mapper)
        else:
            results = run(*arrays)
        return flat.out_tree.unflatten(results)

    return mapped


def _is_users(function: object) -> bool:
    while isinstance(function, partial):
        function = function.func
    module = getattr(function, "__module__", None)
    return not str(module).startswith("ferrule.")


def _on_no_examples(run: Callable[..., list[Array]], arrays: list[Array]) -> list[Array]:
    """Eager code reads the length of `x[i:i + 3]` off values. With none, it takes a program."""
    try:
        return run(*arrays)
    except ConcretizationError:
        pass
    program, captures = stage(run, [x.type for x in arrays], "vmap of no examples")
    return replay(program, [*captures, *arrays])


def _axis_of_each_leaf(option: str, axes: object, tree: PyTreeDef, whole: str) -> list[Any]:
    if axes is None or isinstance(axes, int):
        return [axes] * tree.num_leaves
    try:
        return broadcast_prefix(axes, tree.unflatten(range(tree.num_leaves)))
    except ValueError:
        raise ValueError(
            located(
                f"{option}={axes!r} does not match {whole}, of structure {format_structure(tree)}. "
                "Give one axis for all, or the same containers with an entry for each part."
            )
        ) from None


def _mapped_axis(x: Array, axis: int, name: Callable[[], str]) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(
            located(
                f"vmap cannot map over axis {axis} of {name()}, which has shape {x.shape}. "
                "If all examples share it, give it the axis None in in_axes."
            )
        )
    return int(axis) % x.ndim


def _batch_size(
    arrays: list[Array], axes: list[int], axis_size: Size | None, names: Sequence[Callable[[], str]]
) -> Size:
    sizes = [(x.shape[axis], name) for x, axis, name in zip(arrays, axes, names, strict=True)]
    if axis_size is not None:
        sizes.insert(0, (as_count("axis_size", axis_size), lambda: "axis_size"))
    if not sizes:
        fix = "Give one an axis in in_axes, or pass axis_size."
        raise ValueError(located(f"vmap has no array to map over. {fix}"))
    size, first = sizes[0]
    for other, name in sizes:
        if other != size:
            raise ShapeError(
                located(
                    f"vmap needs one batch size, but {first()} has {size} and {name()} has "
                    f"{other}. Check in_axes, where None marks what all examples share."
                )
            )
    return size


def _placed(
    x: Array, found: int | None, wanted: int | None, size: Size, tree: PyTreeDef, index: int
) -> Array:
    """Leaf `index` of the result, with its batch axis moved from `found` to `wanted`."""
    if wanted is None and found is None:
        return x
    rank = x.ndim + (found is None)
    if wanted is not None and -rank <= wanted < rank:
        return prims.batch_at(x, found, size, int(wanted) % rank)
    problem = "differs between examples" if wanted is None else f"has {rank} axes with the batch"
    raise ValueError(
        located(
            f"out_axes is {wanted} for {describe_leaf('the result', tree, index)}, which "
            f"{problem}. Give it an axis from 0 to {rank - 1}."
        )
    )
