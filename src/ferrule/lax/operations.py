"""Operations with JAX's signatures, which neither broadcast nor promote strong dtypes."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

from ferrule import primitives as prims
from ferrule.core import dims
from ferrule.core.array import Array, as_array, is_weak, with_weak
from ferrule.core.dims import Shape, Size
from ferrule.core.source import located
from ferrule.core.types import as_dtype
from ferrule.numpy.arguments import as_shape, as_tuple, check_precision
from ferrule.numpy.conversion import as_operand, cast, to_array
from ferrule.numpy.positions import position_of
from ferrule.numpy.promotion import common_dtype, promote
from ferrule.primitives.checks import require_same_dtype, shape_error
from ferrule.primitives.size_checks import requiring
from ferrule.tree_util import tree_map


def of_one_dtype(name: str, *values: Any) -> list[Array]:
    """`values` as arrays, of which only the weak may change their dtype."""
    operands = list(map(as_operand, values))
    strong = [to_array(x).type for x in operands if not is_weak(x)]
    require_same_dtype(name, strong)
    if strong and common_dtype(*operands) != strong[0].dtype:
        require_same_dtype(name, [to_array(x).type for x in operands])
    return [to_array(x) for x in promote(*operands)]


def select(pred: Any, on_true: Any, on_false: Any) -> Array:
    """`on_true` where `pred` is nonzero, else `on_false`. Each is a scalar or of one shape."""
    chosen = to_array(pred)
    chosen = prims.ne(chosen, 0) if chosen.dtype.kind in "iu" else chosen
    return prims.select(chosen, *of_one_dtype("select", on_true, on_false))


def stop_gradient(x: Any) -> Any:
    """The tree `x`, as a constant to every derivative."""

    def stopped(leaf: Any) -> Array:
        array = as_array(leaf)
        return with_weak(prims.stop_gradient(array), array.weak)

    return tree_map(stopped, x)


def _clamped_starts(name: str, starts: Any, sizes: Shape, shape: Shape) -> list[Size | Array]:
    starts = as_tuple(starts)
    fits = all(dims.upper_bound(n - size) >= 0 for n, size in zip(shape, sizes, strict=False))
    if not fits or not len(starts) == len(sizes) == len(shape):
        raise shape_error(
            f"{name} was given {len(starts)} starts and a window of shape {sizes} for an array of "
            f"shape {shape}. Give a start for each axis, and a window no larger than the array."
        )
    clamped: list[Size | Array] = []
    for axis, (start, size, length) in enumerate(zip(starts, sizes, shape, strict=True)):
        if not isinstance(start, (int, dims.Dim)):
            start = to_array(start)
            if start.shape or start.dtype.kind not in "iu":
                raise TypeError(
                    located(
                        f"{name} needs integer scalars as starts, not {start.type}. Use astype()."
                    )
                )
        if size == length:
            clamped.append(0)
            continue
        # A negative start counts from the end. The operation itself clamps a traced one.
        first = position_of(start, length, axis, "drop")
        clamped.append(first if isinstance(first, Array) else dims.minimum(first, length - size))
    return clamped


def dynamic_slice(operand: Any, start_indices: Sequence[Any], slice_sizes: Sequence[Any]) -> Array:
    """A window of fixed size whose starts may be traced. It is moved as needed to fit."""
    x, sizes = to_array(operand), as_shape(slice_sizes)
    starts = _clamped_starts("dynamic_slice", start_indices, sizes, x.shape)
    return if_it_fits(prims.slice(x, starts, sizes), sizes, x.shape)


def dynamic_update_slice(operand: Any, update: Any, start_indices: Sequence[Any]) -> Array:
    """`operand` with `update` written at starts that may be traced, moved as needed to fit."""
    x, update = of_one_dtype("dynamic_update_slice", operand, update)
    starts = _clamped_starts("dynamic_update_slice", start_indices, update.shape, x.shape)
    return prims.update_slice(x, if_it_fits(update, update.shape, x.shape), starts)


def if_it_fits(window: Array, sizes: Sequence[Any], shape: Sequence[Any]) -> Array:
    """`window`, on a condition that is checked once symbolic sizes are known."""
    for size, length in zip(sizes, shape, strict=True):
        complaint = f"a window of {size} does not fit an axis of {length}. Pass a longer array."
        window = requiring(window, length - size, complaint)
    return window


class Precision(enum.Enum):
    """How precise a product must be. Each is met, since products use their dtype in full."""

    DEFAULT = "default"
    HIGH = "high"
    HIGHEST = "highest"


def factors(name: str, lhs: Any, rhs: Any, precision: Any, result_dtype: Any) -> list[Array]:
    """The operands of a product, widened to a `result_dtype` but never narrowed to one."""
    check_precision(name, precision)
    if result_dtype is None:
        return of_one_dtype(name, lhs, rhs)
    dtype = common_dtype(as_operand(lhs), as_operand(rhs), prims.scalar(0, as_dtype(result_dtype)))
    return [cast(lhs, dtype), cast(rhs, dtype)]


def dot_general(
    lhs: Any,
    rhs: Any,
    dimension_numbers: Sequence[Sequence[Sequence[int]]],
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Array:
    """A product over `((lhs_summed, rhs_summed), (lhs_batch, rhs_batch))`.

    The result has the batch axes, then the free axes of `lhs`, then those of `rhs`. Products are
    always computed in the full precision of their dtype, which meets any `precision` asked for.
    """
    left, right = factors("dot_general", lhs, rhs, precision, preferred_element_type)
    product = prims.dot_general(left, right, *dimension_numbers)
    return product if preferred_element_type is None else product.astype(preferred_element_type)


def dot(
    lhs: Any,
    rhs: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    *,
    dimension_numbers: Sequence[Sequence[Sequence[int]]] | None = None,
) -> Array:
    """A product of vectors or matrices; with `dimension_numbers`, any `dot_general`."""
    if dimension_numbers is None:
        ranks = to_array(lhs).ndim, to_array(rhs).ndim
        if not set(ranks) <= {1, 2}:
            raise shape_error(f"dot takes vectors and matrices, not ranks {ranks}. Use matmul.")
        dimension_numbers = ((ranks[0] - 1,), (0,)), ((), ())
    return dot_general(lhs, rhs, dimension_numbers, precision, preferred_element_type)


def batch_matmul(lhs: Any, rhs: Any, precision: Any = None) -> Array:
    """The products of two stacks of matrices."""
    rank = to_array(lhs).ndim
    batch = range(rank - 2)
    return dot_general(lhs, rhs, (((rank - 1,), (rank - 2,)), (batch, batch)), precision)
