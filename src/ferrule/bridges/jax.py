"""`to_jax`: between JAX's trees and dtypes and Ferrule's. `jax_primitive` does the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ferrule import primitives as prims
from ferrule.arguments import flatten_arrays, function_name, require_callable, wraps
from ferrule.bridges.calls import Bridged, Framework, Operand, Unfit, closed_over, lacking
from ferrule.bridges.jax_primitive import call
from ferrule.core.array import is_python_scalar
from ferrule.core.guests import admitting
from ferrule.core.source import treat_as_library
from ferrule.core.types import ShapedArray, as_dtype
from ferrule.tree_util import register_pytree_node, tree_map

treat_as_library(jax)


def to_jax(f: Callable[..., Any]) -> Callable[..., Any]:
    require_callable("to_jax", f)

    @wraps(f)
    def inner(*args: Any, **kwargs: Any) -> Any:
        out = _opened(f(*_closed(args), **_closed(kwargs)))
        results, tree = flatten_arrays(out, f"the result of {function_name(f)}()")
        return tree.unflatten(prims.convert(x, _held_as(x.dtype)) for x in results)

    inner.__name__ = function_name(f)
    framework = Framework("to_jax", _describe, jax.numpy.asarray, _tracing)
    by_x64 = [Bridged(framework, inner) for _ in range(2)]

    @wraps(f)
    def bridged(*args: Any, **kwargs: Any) -> Any:
        x64 = _held_as(np.float64) == np.float64
        piece, arrays, out_tree = by_x64[x64].call(_opened(args), _opened(kwargs))
        return _closed(out_tree.unflatten(call(piece, arrays, x64)))

    return bridged


def _held_as(dtype: Any) -> Any:
    """Without x64, JAX has no dtypes of 64 bits."""
    return jax.dtypes.canonicalize_dtype(dtype)


def _describe(leaf: Any) -> Operand | None:
    if is_python_scalar(leaf):
        leaf = jax.numpy.asarray(leaf)
    if not isinstance(leaf, jax.Array):
        return None
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        raise Unfit(
            "is a key of JAX's, which Ferrule's generator does not take. Pass a seed, such as "
            "jax.random.bits(key), and make a key of that with ferrule.random.key."
        )
    try:
        as_dtype(leaf.dtype)
    except TypeError:
        raise lacking(leaf.dtype, ".astype()") from None
    if any(map(jax.export.is_symbolic_dim, leaf.shape)):
        raise Unfit("has a symbolic shape, but to_jax compiles for this process and known sizes.")
    if leaf.dtype != _held_as(leaf.dtype):
        leaf = leaf.astype(_held_as(leaf.dtype))
    return Operand(leaf, ShapedArray(leaf.shape, leaf.dtype), jax.typeof(leaf).weak_type)


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """What JAX computes from constants stays constant, even inside `jax.jit`."""
    with jax.ensure_compile_time_eval(), admitting((jax.Array, jax.core.Tracer), _constant):
        yield


def _constant(array: Any) -> np.ndarray:
    if isinstance(array, jax.core.Tracer):
        raise closed_over("to_jax", "a value that JAX is tracing")
    return np.asarray(array)


class _Foreign(NamedTuple):
    """An instance of a class that is a container to JAX alone, as those of Flax are."""

    leaves: list[Any]
    structure: Any


register_pytree_node(_Foreign, tuple, lambda structure, leaves: _Foreign(list(leaves), structure))


def _opened(tree: Any) -> Any:
    def opened(leaf: Any) -> Any:
        return leaf if jax.tree_util.all_leaves([leaf]) else _Foreign(*jax.tree.flatten(leaf))

    return tree_map(opened, tree)


def _closed(tree: Any) -> Any:
    def closed(node: Any) -> Any:
        return node.structure.unflatten(node.leaves) if isinstance(node, _Foreign) else node

    return tree_map(closed, tree, is_leaf=lambda node: isinstance(node, _Foreign))
