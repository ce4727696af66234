"""What a Python callback promises to return, and holding it to that promise."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ferrule.core.array import Array
from ferrule.core.source import located
from ferrule.core.types import ShapedArray
from ferrule.transforms.arguments import conform, describe_leaf
from ferrule.tree_util import PyTreeDef, format_structure, tree_flatten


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
