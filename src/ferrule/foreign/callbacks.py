"""`pure_callback`: calling a Python function from a program, on trees of arrays, as in JAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule import primitives as prims
from ferrule.arguments import flatten_arrays, function_name, require_callable, unsupported
from ferrule.callbacks import checked_results, promised_types
from ferrule.core.array import strong
from ferrule.core.caching import cached_property
from ferrule.core.primitive import Axes, Operands, Primitive, Tangents
from ferrule.core.source import located
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.transforms.batch import batched_type
from ferrule.tree_util import PyTreeDef, tree_structure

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
    types, out_tree = promised_types("pure_callback", result_shape_dtypes)
    primitive = _looped_callback_p if vmap_method in _IN_A_LOOP else _batched_callback_p
    results = primitive(
        *strong(operands),
        callback=_FlatCallback(callback, in_tree, out_tree),
        types=types,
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

    def __init__(self) -> None:
        super().__init__("pure_callback", multiple_results=True)
        self.def_impl(_call)
        self.def_abstract_eval(lambda *operands, types, **others: list(types))
        self.def_jvp(self._no_derivative, symbolic_zeros=True)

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
    plain = callback.gives_leaf and (
        type(returned) is np.ndarray or isinstance(returned, np.generic)
    )
    if plain and returned.shape == types[0].shape and returned.dtype == types[0].dtype:
        return [returned]
    return checked_results("pure_callback", callback, returned, types, callback.out_tree)


_looped_callback_p = _Callback()
_batched_callback_p = _Callback()


@_batched_callback_p.def_batching
def _batch(
    operands: Operands, axes: Axes, *, types: Sequence[ShapedArray], **params: Any
) -> tuple[Any, list[int]]:
    size, method = prims.batch_size(operands, axes), params["vmap_method"]
    leading = [
        x
        if axis is None and method == "legacy_vectorized"
        else prims.batch_at(x, axis, 1 if axis is None and method == "expand_dims" else size)
        for x, axis in zip(operands, axes, strict=True)
    ]
    batched = tuple(batched_type(type, 0, size) for type in types)
    return _batched_callback_p(*leading, types=batched, **params), [0] * len(types)
