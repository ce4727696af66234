"""Updates of only some examples of a batch, done in place.

Under `vmap`, a loop or a branch updates an array for every example and then selects, example by
example, between the new array and the old. That costs the whole array at each step, however little
changed. Here the examples that are off have their writes dropped instead.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from ferrule import primitives as prims
from ferrule.backends.llvm.target import target
from ferrule.backends.simplify import origin_of
from ferrule.core.array import Array, HostArray
from ferrule.core.dims import nominal, product
from ferrule.core.primitive import Operands, Params

_MOST_STEPS = 48  # that one search for an earlier version may take
_DEEPEST_MASK = 5

# The examples in which each of these masks has this value.
_Conditions: TypeAlias = tuple[tuple[Array, bool], ...]


class _Version(NamedTuple):
    """An array, and the scatters that lead from it to a later one."""

    array: Array
    updates: tuple[tuple[Operands, Params, _Conditions], ...]


def _per_example(mask: Array) -> Array | None:
    """What `mask` repeats, if it varies along its first axes alone."""
    if (origin := origin_of(mask, prims.broadcast_in_dim_p)) is None:
        return None
    (batch,), params = origin
    leads = tuple(params["broadcast_dimensions"]) == tuple(range(batch.ndim))
    return batch if batch.ndim and leads and batch.shape == mask.shape[: batch.ndim] else None


def _implies(conditions: _Conditions, batch: Array, value: bool, depth: int = 0) -> bool:
    if not conditions or depth > _DEEPEST_MASK:
        return False
    if any(given is batch and has == value for given, has in conditions):
        return True
    if origin := origin_of(batch, prims.bitwise_not):
        return _implies(conditions, origin[0][0], not value, depth + 1)
    if value and (origin := origin_of(batch, prims.bitwise_and)):
        return all(_implies(conditions, part, True, depth + 1) for part in origin[0])
    return False


class _Search:
    def __init__(self) -> None:
        self._steps_left = _MOST_STEPS

    def versions(self, x: Array, conditions: _Conditions) -> list[_Version]:
        """`x` and what it was before, latest first, in the examples that meet `conditions`."""
        found = [_Version(x, ())]
        while self._steps_left > 0 and (earlier := self._before(found[-1].array, conditions)):
            found.append(_Version(earlier.array, earlier.updates + found[-1].updates))
        return found

    def _before(self, x: Array, conditions: _Conditions) -> _Version | None:
        self._steps_left -= 1
        if origin := origin_of(x, prims.select):
            return self.before_select(origin[0], conditions)
        if origin := origin_of(x, prims.scatter_p):
            (earlier, *given), params = origin
            if all(batch.ndim < len(given) for batch, _ in conditions):
                return _Version(earlier, ((given, params, conditions),))
        return None

    def before_select(self, operands: Operands, conditions: _Conditions) -> _Version | None:
        mask, on_true, on_false = operands
        if (batch := _per_example(mask)) is None:
            return None
        choices = (on_true, True), (on_false, False)
        for x, value in choices:
            if _implies(conditions, batch, value):
                return _Version(x, ())
        ours, theirs = (self.versions(x, (*conditions, (batch, value))) for x, value in choices)
        common = ((a, b) for a in ours for b in theirs if a.array is b.array)
        return next((_Version(a.array, a.updates + b.updates) for a, b in common), None)


def masked_update(mask: Array, on_true: Array, on_false: Array) -> Array | None:
    """What `select` gives, if its two choices are a few scatters away from one array."""
    version = _Search().before_select((mask, on_true, on_false), ())
    if version is None or version.array.shape != mask.shape:
        return None
    written = [nominal(given[0].size) for given, _, _ in version.updates]
    if not written or sum(written) * target().move_work > nominal(mask.size):
        return None
    result = version.array
    for (update, *indices), params, conditions in version.updates:
        # The last index is put out of range. The first numbers the examples, and tiling needs it.
        last = indices[-1]
        for batch, value in conditions:
            is_set = prims.gather(batch, indices[: batch.ndim])
            last = prims.select(is_set, last, -1) if value else prims.select(is_set, -1, last)
        result = prims.scatter_p(result, update, *indices[:-1], last, **params)
    return result


def masked_read(x: Array, *indices: Array) -> Array | None:
    """What `gather` gives, if it reads a little of an array that is zeroed in some examples.

    The read is then seen to be of the array itself, and is done before that is overwritten.
    """
    if (origin := origin_of(x, prims.select)) is None:
        return None
    mask, source, fill = origin[0]
    batch = _per_example(mask)
    is_zero = isinstance(fill, HostArray) and not fill.shape and not any(fill.values.tobytes())
    if batch is None or not is_zero or batch.ndim > len(indices) or source.shape != x.shape:
        return None
    if nominal(indices[0].size) * target().move_work > nominal(product(x.shape[: len(indices)])):
        return None
    values, is_on = prims.gather(source, indices), prims.gather(batch, indices[: batch.ndim])
    return prims.select(
        prims.broadcast_in_dim(is_on, values.shape, range(is_on.ndim)), values, fill
    )
