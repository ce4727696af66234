"""Calling Python from a program for what it does: once each time it is reached, and in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ferrule.arguments import describe_leaf, function_name, require_callable, unsupported
from ferrule.core.array import Array, as_array, strong
from ferrule.core.dims import Dim
from ferrule.core.flags import marked, merge, spread, unmarked, without_none
from ferrule.core.primitive import Operands, Primitive, Tangents
from ferrule.core.source import located
from ferrule.core.types import ShapedArray, is_inexact
from ferrule.transforms.refusal import refused
from ferrule.transforms.rule_results import conform
from ferrule.tree_util import PyTreeDef, format_structure, tree_flatten


@dataclass(frozen=True, eq=False)
class PendingCall:
    """A call of `function` that lacks only the values of its arrays."""

    function: Callable[..., Any]
    tree: PyTreeDef
    is_array: Sequence[bool]
    other_leaves: Sequence[Any]

    @classmethod
    def of(
        cls, function: Callable[..., Any], arguments: Any, keep_numbers: bool = False
    ) -> tuple[PendingCall, list[Array]]:
        """The call on `(args, kwargs)`, and its arrays. Text and other objects pass as they are."""
        leaves, tree = tree_flatten(arguments)
        numbers = () if keep_numbers else (int, float, complex, np.number, np.bool_)
        is_array = [
            isinstance(leaf, (Array, Dim, *numbers))
            or (type(leaf) is np.ndarray and leaf.dtype.kind in "biufc")
            for leaf in leaves
        ]
        call = cls(function, tree, is_array, unmarked(leaves, is_array))
        return call, strong(map(as_array, marked(leaves, is_array)))

    def __call__(self, values: Sequence[np.ndarray]) -> Any:
        arguments: Any = self.tree.unflatten(merge(self.is_array, values, self.other_leaves))
        return self.function(*arguments[0], **arguments[1])

    def __repr__(self) -> str:
        return function_name(self.function)


def io_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    sharding: None = None,
    ordered: bool = False,
    **kwargs: Any,
) -> Any:
    """`callback(*args, **kwargs)` on NumPy arrays, with results like `result_shape_dtypes`.

    It runs once each time the program reaches it, even if its results are unused, and in program
    order whatever `ordered` says. Under `vmap` it runs once for each example. Its results have no
    derivative by its arguments.
    """
    require_callable("io_callback", callback)
    if sharding is not None:
        raise unsupported("io_callback", "sharding")
    types, out_tree = promised_types("io_callback", result_shape_dtypes)
    call, operands = PendingCall.of(callback, (args, kwargs))
    return out_tree.unflatten(io_callback_p(*operands, call=call, types=types, tree=out_tree))


io_callback_p = Primitive("io_callback", multiple_results=True, effect=True)
io_callback_p.def_abstract_eval(lambda *operands, call, types, tree: list(types))


@io_callback_p.def_impl
def _run(
    *values: np.ndarray, call: PendingCall, types: Sequence[ShapedArray], tree: PyTreeDef
) -> list[Array]:
    return checked_results("io_callback", call, call(values), types, tree)


def _jvp(primals: Operands, tangents: Tangents, **params: Any) -> tuple[Operands, Tangents]:
    def error() -> Exception:
        return NotImplementedError(
            located(
                f"io_callback has no derivative, but that of {params['call']}() is needed. Pass "
                "it lax.stop_gradient of its arguments, or wrap it in custom_jvp or custom_vjp."
            )
        )

    results = io_callback_p(*primals, **params)
    floating = [is_inexact(result.dtype) for result in results]
    slopes = refused(without_none(tangents), marked(params["types"], floating), error)
    return results, spread(slopes, floating)


io_callback_p.def_jvp(_jvp, symbolic_zeros=True)


@io_callback_p.def_transpose
def _transpose(cotangents: Tangents, *operands: Any, call: PendingCall, **others: Any) -> Tangents:
    raise TypeError(
        located(
            f"io_callback passes a tangent to {call}(), but reverse mode never computes tangents. "
            "Use forward mode, or call it on the cotangent in the backward rule of a custom_vjp."
        )
    )


def promised_types(
    caller: str, result_shape_dtypes: Any
) -> tuple[tuple[ShapedArray, ...], PyTreeDef]:
    likes, tree = tree_flatten(result_shape_dtypes)
    if not all(hasattr(like, "shape") and hasattr(like, "dtype") for like in likes):
        raise TypeError(
            located(
                f"{result_shape_dtypes!r:.60} does not describe the results of {caller}. Give "
                "a ferrule.ShapeDtypeStruct(shape, dtype) or an array for each, or None for none."
            )
        )
    return tuple(ShapedArray(like.shape, like.dtype) for like in likes), tree


def checked_results(
    caller: str, callback: object, returned: Any, types: Sequence[ShapedArray], tree: PyTreeDef
) -> list[Array]:
    """The leaves of what `callback` has `returned`, which must fit `promised_types`."""
    whole = f"what the callback {callback} of {caller} returned"
    try:
        results: list[Any] = tree.flatten_up_to(returned)
    except ValueError:
        results, found = tree_flatten(returned)
        # A list serves for a tuple, a tuple for a list, and None for either if it is empty.
        if len(results) != len(types) or (results and not isinstance(returned, (list, tuple))):
            raise TypeError(
                located(
                    f"{whole} is {format_structure(found)}, but result_shape_dtypes is "
                    f"{format_structure(tree)}. Make the two agree."
                )
            ) from None
    arrays = (np.asarray(x) if isinstance(x, (list, tuple)) else x for x in results)
    return [
        conform(x, types[index], partial(describe_leaf, whole, tree, index))
        for index, x in enumerate(arrays)
    ]
