"""`to_jax`: between JAX's trees and dtypes and Ferrule's. `jax_primitive` does the rest."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

from ferrule.bridges.jax_primitive import call
from ferrule.extend import function_name, require_callable
from ferrule.extend.embedding import Bridge, Operand, UnsupportedTensorError, treat_as_library
from ferrule.tree_util import register_pytree_node, tree_map

treat_as_library(jax)


def to_jax(f: Callable[..., object]) -> Callable[..., Any]:
    require_callable("to_jax", f)

    @functools.wraps(f, updated=())
    def inner(*args: object, **kwargs: object) -> object:
        return _opened(f(*_closed(args), **_closed(kwargs)))

    inner.__name__ = function_name(f)
    by_x64 = [_JaxBridge(inner) for _ in range(2)]

    @functools.wraps(f, updated=())
    def bridged(*args: object, **kwargs: object) -> object:
        x64 = _held_as(np.float64) == np.float64
        piece, arrays, out_tree = by_x64[x64].trace(_opened(args), _opened(kwargs))
        return _closed(out_tree.unflatten(call(piece, arrays, x64)))

    return bridged


def _held_as(dtype: DTypeLike) -> np.dtype:
    """Without x64, JAX has no dtypes of 64 bits."""
    return jax.dtypes.canonicalize_dtype(dtype)


class _JaxBridge(Bridge[jax.Array]):
    name = "to_jax"
    tensor_types = (jax.Array, jax.core.Tracer)
    dtype_advice = "Convert it with .astype()"

    def describe(self, leaf: object) -> Operand[jax.Array] | None:
        if isinstance(leaf, (int, float, complex)) and not isinstance(leaf, np.generic):
            leaf = jax.numpy.asarray(leaf)
        if not isinstance(leaf, jax.Array):
            return None
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            raise UnsupportedTensorError(
                "is a key of JAX's, which Ferrule's generator does not take. Pass a seed, such as "
                "jax.random.bits(key), and make a key of that with ferrule.random.key."
            )
        if any(map(jax.export.is_symbolic_dim, leaf.shape)):
            raise UnsupportedTensorError(
                "has a symbolic shape, but to_jax compiles for this process and known sizes."
            )
        array = leaf
        if isinstance(leaf.dtype, np.dtype) and leaf.dtype != _held_as(leaf.dtype):
            array = leaf.astype(_held_as(leaf.dtype))
        return Operand(array, array.shape, array.dtype, jax.typeof(array).weak_type)

    def from_numpy(self, values: np.ndarray) -> jax.Array:
        return jax.numpy.asarray(values)

    def constant(self, tensor: jax.Array) -> np.ndarray:
        if isinstance(tensor, jax.core.Tracer):
            raise self.closed_over("a value that JAX is tracing")
        return np.asarray(tensor)

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        """What JAX computes from constants stays constant, even inside `jax.jit`."""
        return jax.ensure_compile_time_eval()

    def result_dtype(self, dtype: np.dtype) -> np.dtype:
        return _held_as(dtype)


class _Foreign(NamedTuple):
    """An instance of a class that is a container to JAX alone, as those of Flax are."""

    leaves: list[object]
    structure: jax.tree_util.PyTreeDef


register_pytree_node(_Foreign, tuple, lambda structure, leaves: _Foreign(list(leaves), structure))


def _opened(tree: object) -> Any:
    def opened(leaf: object) -> object:
        return leaf if jax.tree_util.all_leaves([leaf]) else _Foreign(*jax.tree.flatten(leaf))

    return tree_map(opened, tree)


def _closed(tree: object) -> Any:
    def closed(node: object) -> object:
        return node.structure.unflatten(node.leaves) if isinstance(node, _Foreign) else node

    return tree_map(closed, tree, is_leaf=lambda node: isinstance(node, _Foreign))
