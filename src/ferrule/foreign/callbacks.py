"""`pure_callback`: calling a Python function from a program, on trees of arrays, as in JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.core.primitive import Axes, Operands, Primitive, Tangents, checked_arrays
from ferrule.core.source import located
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.transforms.arguments import (
    flatten_arrays,
    function_name,
    require_callable,
    strong,
    unsupported,
)
from ferrule.transforms.batch import batched_type
from ferrule.tree_util import PyTreeDef, format_structure, tree_flatten, tree_structure

_IN_A_LOOP = (None, "sequential", "sequential_unrolled")
_IN_ONE_CALL = ("expand_dims", "broadcast_all", "legacy_vectorized")


def pure_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    sharding: None = None,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """`callback(*args, **kwargs)` on NumPy arrays, with results like `result_shape_dtypes`.

    A call whose results are unused may be dropped. `vmap` calls it once an example, unless
    `vmap_method` says that it takes a leading batch axis: an unbatched argument is then repeated
    ("broadcast_all"), given an axis of 1 ("expand_dims") or left alone ("legacy_vectorized").
    """
    require_callable("pure_callback", callback)
    if sharding is not None:
        raise unsupported("pure_callback", "sharding")
    if vmap_method not in _IN_A_LOOP + _IN_ONE_CALL:
        choices = ", ".join(map(repr, _IN_A_LOOP + _IN_ONE_CALL))
        raise ValueError(located(f"vmap_method cannot be {vmap_method!r}. Use one of {choices}."))
    operands, in_tree = flatten_arrays((args, kwargs), "the arguments of pure_callback")
    likes, out_tree = tree_flatten(result_shape_dtypes)
    if not all(hasattr(like, "shape") and hasattr(like, "dtype") for like in likes):
        raise TypeError(
            located(
                f"{result_shape_dtypes!r:.60} does not describe the results of a callback. "
                "Give a ferrule.ShapeDtypeStruct(shape, dtype) or an array for each."
            )
        )
    primitive = _looped_callback_p if vmap_method in _IN_A_LOOP else _batched_callback_p
    results = primitive(
        *strong(operands),
        callback=_FlatCallback(callback, in_tree, out_tree),
        types=tuple(ShapedArray(like.shape, like.dtype) for like in likes),
        vmap_method=vmap_method,
    )
    return out_tree.unflatten(results)


@dataclass(frozen=True, eq=False)
class _FlatCallback:
    function: Callable[..., Any]
    in_tree: PyTreeDef
    out_tree: PyTreeDef

    @cached_property
    def takes_leaves(self) -> bool:
        return self.in_tree == tree_structure(((0,) * self.in_tree.num_leaves, {}))

    @cached_property
    def gives_leaf(self) -> bool:
        return self.out_tree.is_leaf()

    def __repr__(self) -> str:
        return function_name(self.function)


class _Callback(Primitive):
    """`pure_callback(*operands; callback, types, vmap_method)`."""

    def __init__(self, callback: str | None = None) -> None:
        super().__init__("pure_callback", multiple_results=True)
        self._callback = callback
        self.def_impl(_call)
        self.def_abstract_eval(lambda *operands, types, **others: list(types))
        self.def_jvp(self._no_derivative, symbolic_zeros=True)

    def _describe(self, kind: str) -> str:
        return f"the callback {self._callback} of pure_callback"

    def _promise(self) -> str:
        return "result_shape_dtypes"

    def _no_derivative(self, primals: Operands, tangents: Tangents, **params: Any) -> Any:
        if not any(is_inexact(type.dtype) for type in params["types"]):
            return self(*primals, **params), [None] * len(params["types"])
        raise NotImplementedError(
            located(
                f"differentiation (jvp or grad) needs a rule that pure_callback of "
                f"{params['callback']} does not have. Wrap it in custom_jvp or custom_vjp, or make "
                "it a ferrule.primitive and give that one with def_jvp or def_vjp."
            )
        )


def _call(
    *operands: np.ndarray, callback: _FlatCallback, types: Sequence[ShapedArray], vmap_method: Any
) -> list[Any]:
    if callback.takes_leaves:
        returned = callback.function(*operands)
    else:
        arguments: Any = callback.in_tree.unflatten(operands)
        returned = callback.function(*arguments[0], **arguments[1])
    results = [returned] if callback.gives_leaf else _leaves(callback, returned)
    for position, result in enumerate(results):
        expected = types[position]
        plain = type(result) is np.ndarray or isinstance(result, np.generic)
        if not plain or result.shape != expected.shape or result.dtype != expected.dtype:
            return checked_arrays(_Callback(repr(callback)), "impl", results, types)
    return results


def _leaves(callback: _FlatCallback, returned: Any) -> list[Any]:
    try:
        return callback.out_tree.flatten_up_to(returned)
    except ValueError:
        # A list serves for a tuple, and a tuple for a list.
        leaves, _ = tree_flatten(returned)
        if isinstance(returned, (list, tuple)) and len(leaves) == callback.out_tree.num_leaves:
            return leaves
        raise TypeError(
            located(
                f"the callback {callback} of pure_callback returned "
                f"{format_structure(tree_structure(returned))} where result_shape_dtypes says "
                f"{format_structure(callback.out_tree)}. Make the two agree."
            )
        ) from None


_looped_callback_p = _Callback()
_batched_callback_p = _Callback()


@_batched_callback_p.def_batching
def _batch(
    operands: Operands, axes: Axes, *, types: Sequence[ShapedArray], **params: Any
) -> tuple[Any, list[int]]:
    size, method = ops.batch_size(operands, axes), params["vmap_method"]
    leading = [
        x
        if axis is None and method == "legacy_vectorized"
        else ops.batch_at(x, axis, 1 if axis is None and method == "expand_dims" else size)
        for x, axis in zip(operands, axes, strict=True)
    ]
    batched = tuple(batched_type(type, 0, size) for type in types)
    return _batched_callback_p(*leading, types=batched, **params), [0] * len(types)
