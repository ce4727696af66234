"""Calling Python from a program, on trees of NumPy arrays: as an effect, or as a pure function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NoReturn, TypeAlias, get_args

import numpy as np

from ferrule import primitives as prims
from ferrule.arguments import (
    describe_leaf,
    flatten_arrays,
    function_name,
    require_callable,
    unsupported,
)
from ferrule.core.array import Array, as_array, strong
from ferrule.core.caching import cached_property
from ferrule.core.dims import Dim
from ferrule.core.flags import inexact, marked, merge, spread, unmarked, without_none
from ferrule.core.primitive import Axes, Batched, Operands, Paired, Primitive, Tangents
from ferrule.core.source import located
from ferrule.core.types import ShapedArray
from ferrule.transforms.batch import batched_type
from ferrule.transforms.refusal import refused
from ferrule.transforms.rule_results import conform
from ferrule.tree_util import PyTreeDef, format_structure, tree_flatten, tree_structure

_InALoop: TypeAlias = Literal[None, "sequential", "sequential_unrolled"]
_InOneCall: TypeAlias = Literal["expand_dims", "broadcast_all", "legacy_vectorized"]
Types: TypeAlias = Sequence[ShapedArray]


class PendingCall:
    """A call of `function` on `(args, kwargs)` that lacks only the values of its arrays."""

    def __init__(
        self,
        function: Callable[..., object],
        tree: PyTreeDef,
        is_array: Sequence[bool],
        other_leaves: Sequence[object] = (),
    ) -> None:
        self._function, self._tree = function, tree
        self._is_array, self._other_leaves = is_array, other_leaves

    @classmethod
    def of(
        cls, function: Callable[..., object], arguments: object, keep_numbers: bool = False
    ) -> tuple[PendingCall, list[Array]]:
        """The call, and its arrays. Text and other objects pass as they are."""
        leaves, tree = tree_flatten(arguments)
        numbers = () if keep_numbers else (int, float, complex, np.number, np.bool_)
        is_array = [
            isinstance(leaf, (Array, Dim, *numbers))
            or (type(leaf) is np.ndarray and leaf.dtype.kind in "biufc")
            for leaf in leaves
        ]
        call = cls(function, tree, is_array, unmarked(leaves, is_array))
        return call, strong(map(as_array, marked(leaves, is_array)))

    @cached_property
    def run(self) -> Callable[..., object]:
        """Takes the values. It is the function itself, if they are all its arguments."""
        flat = tree_structure(((0,) * len(self._is_array), {}))
        return self._function if not self._other_leaves and self._tree == flat else self._with_trees

    def _with_trees(self, *values: np.ndarray) -> object:
        arguments: Any = self._tree.unflatten(merge(self._is_array, values, self._other_leaves))
        return self._function(*arguments[0], **arguments[1])

    def __repr__(self) -> str:
        return function_name(self._function)


def io_callback(
    callback: Callable[..., object],
    result_shape_dtypes: object,
    *args: object,
    sharding: None = None,
    ordered: bool = False,
    **kwargs: object,
) -> Any:
    """`callback(*args, **kwargs)` on NumPy arrays, with results like `result_shape_dtypes`.

    It runs once each time the program reaches it, even if its results are unused, and in program
    order whatever `ordered` says. Under `vmap` it runs once for each example. Its results have no
    derivative by its arguments.
    """
    types, tree = _promised_types("io_callback", callback, result_shape_dtypes, sharding)
    call, operands = PendingCall.of(callback, (args, kwargs))
    return tree.unflatten(io_callback_p(*operands, call=call, types=types, tree=tree))


def pure_callback(
    callback: Callable[..., object],
    result_shape_dtypes: object,
    *args: object,
    sharding: None = None,
    vmap_method: _InALoop | _InOneCall = None,
    **kwargs: object,
) -> Any:
    """`callback(*args, **kwargs)` on NumPy arrays, with results like `result_shape_dtypes`.

    A call whose results are unused may be dropped. `vmap` calls it once an example, unless
    `vmap_method` says that it takes a leading batch axis: an unbatched argument is then repeated
    ("broadcast_all"), given an axis of 1 ("expand_dims") or left alone ("legacy_vectorized").

    >>> import numpy as np, scipy.special, ferrule
    >>> def airy(x):
    ...     return ferrule.pure_callback(lambda v: scipy.special.airy(v)[0], x, x)
    >>> print(ferrule.jit(airy)(np.zeros(1)).round(3))
    [0.355]
    """
    types, tree = _promised_types("pure_callback", callback, result_shape_dtypes, sharding)
    if vmap_method not in tuple(_PURE_CALLBACKS):
        choices = ", ".join(map(repr, _PURE_CALLBACKS))
        raise ValueError(located(f"vmap_method cannot be {vmap_method!r}. Use one of {choices}."))
    operands, in_tree = flatten_arrays((args, kwargs), "the arguments of pure_callback")
    call = PendingCall(callback, in_tree, [True] * len(operands))
    primitive = _PURE_CALLBACKS[vmap_method]
    return tree.unflatten(primitive(*strong(operands), call=call, types=types, tree=tree))


def _callback_primitive(name: str, effect: bool) -> Primitive:
    """`primitive(*operands; call, types, tree)`, where `tree` is the structure of the results."""
    primitive = Primitive(name, multiple_results=True, effect=effect)
    primitive.def_abstract_eval(lambda *operands, call, types, tree: list(types))

    @primitive.def_impl
    def run(*values: np.ndarray, call: PendingCall, types: Types, tree: PyTreeDef) -> object:
        returned = call.run(*values)
        if (
            (type(returned) is np.ndarray or isinstance(returned, np.generic))
            and tree.is_leaf()
            and returned.shape == types[0].shape
            and returned.dtype == types[0].dtype
        ):
            return [returned]
        return _checked_results(name, call, returned, types, tree)

    return primitive


io_callback_p = _callback_primitive("io_callback", effect=True)


@io_callback_p.def_jvp(symbolic_zeros=True)
def _io_jvp(
    primals: Operands, tangents: Tangents, *, call: PendingCall, types: Types, tree: PyTreeDef
) -> Paired:
    def error() -> Exception:
        return NotImplementedError(
            located(
                f"io_callback has no derivative, but that of {call}() is needed. Pass "
                "it lax.stop_gradient of its arguments, or wrap it in custom_jvp or custom_vjp."
            )
        )

    results, floating = io_callback_p(*primals, call=call, types=types, tree=tree), inexact(types)
    stand_ins = refused(without_none(tangents), marked(types, floating), error)
    return results, spread(stand_ins, floating)


@io_callback_p.def_transpose
def _io_transpose(*arguments: object, call: PendingCall, **others: object) -> NoReturn:
    raise TypeError(
        located(
            f"io_callback passes a tangent to {call}(), but reverse mode never computes tangents. "
            "Use forward mode, or call it on the cotangent in the backward rule of a custom_vjp."
        )
    )


def _pure_callback_primitive(vmap_method: str | None) -> Primitive:
    primitive = _callback_primitive("pure_callback", effect=False)

    @primitive.def_jvp(symbolic_zeros=True)
    def jvp(primals: Operands, tangents: Tangents, *, types: Types, **others: object) -> Paired:
        if not any(inexact(types)):
            return primitive(*primals, types=types, **others), [None] * len(types)
        raise NotImplementedError(
            located(
                f"differentiation (jvp or grad) needs a rule that pure_callback of "
                f"{others['call']} does not have. Wrap it in custom_jvp or custom_vjp, or make "
                "it a ferrule.primitive and give that one with def_jvp or def_vjp."
            )
        )

    def batch(operands: Operands, axes: Axes, *, types: Types, **others: object) -> Batched:
        size = prims.batch_size(operands, axes)
        repeats = 1 if vmap_method == "expand_dims" else size
        leading = [
            x
            if axis is None and vmap_method == "legacy_vectorized"
            else prims.batch_at(x, axis, repeats)
            for x, axis in zip(operands, axes, strict=True)
        ]
        batched = tuple(batched_type(type, 0, size) for type in types)
        return primitive(*leading, types=batched, **others), [0] * len(types)

    if vmap_method in get_args(_InOneCall):
        primitive.def_batching(batch)
    return primitive


_PURE_CALLBACKS = {
    method: _pure_callback_primitive(method) for method in get_args(_InALoop) + get_args(_InOneCall)
}


def _promised_types(
    caller: str, callback: object, result_shape_dtypes: object, sharding: None
) -> tuple[Types, PyTreeDef]:
    """The types and the structure of the results; raises if an argument is wrong."""
    require_callable(caller, callback)
    if sharding is not None:
        raise unsupported(caller, "sharding")
    likes, tree = tree_flatten(result_shape_dtypes)
    if not all(hasattr(like, "shape") and hasattr(like, "dtype") for like in likes):
        raise TypeError(
            located(
                f"{result_shape_dtypes!r:.60} does not describe the results of {caller}. Give "
                "a ferrule.ShapeDtypeStruct(shape, dtype) or an array for each, or None for none."
            )
        )
    return tuple(ShapedArray(like.shape, like.dtype) for like in likes), tree


def _checked_results(
    caller: str, callback: PendingCall, returned: Any, types: Types, tree: PyTreeDef
) -> list[Array]:
    """The leaves of what `callback` has `returned`, which must fit `types` and `tree`."""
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
