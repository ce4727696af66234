"""Checks that raise when a program runs: of indices, and of any condition on values."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NoReturn, TypeAlias

import numpy as np

from ferrule.core.array import Array, HostArray, concrete, with_weak
from ferrule.core.dims import Size
from ferrule.core.errors import ConcretizationError
from ferrule.core.primitive import Axes, Builtin, Operands
from ferrule.core.source import current_source, located, named_scope
from ferrule.core.trace import EAGER, under
from ferrule.core.types import BOOL, INDEX, ShapedArray
from ferrule.primitives.arithmetic import add, mul
from ferrule.primitives.broadcasting import batch_at, batch_size
from ferrule.primitives.checks import require_indices
from ferrule.primitives.conversion import convert
from ferrule.primitives.creation import iota
from ferrule.primitives.elementwise import common_shape, def_elementwise_batching, scalar
from ferrule.primitives.logic import bitwise_not, eq, select
from ferrule.primitives.reductions import reduce_max

# --- check_bounds(index, active): only where `active` is true can it raise

check_bounds_p = Builtin("check_bounds")
def_elementwise_batching(check_bounds_p)
_batch_elementwise = check_bounds_p.rules["batching"]

# The number of the axis that is indexed; or, for a check of something other than an index, a
# hashable function that makes the error from the offending value.
Subject: TypeAlias = int | Callable[[int], Exception]


def check_bounds(index: Array, size: Size, axis: Subject) -> Array:
    """`index` counted from the start of an axis of `size`; raises IndexError if it is outside."""
    return check_bounds_p(index, scalar(True, BOOL), size=size, axis=axis)


def index_error(lowest: int, highest: int, size: int, axis: Subject) -> Exception:
    """The error for indices from `lowest` to `highest`, not all of which are in range."""
    offender = highest if highest >= size else lowest
    if callable(axis):
        return axis(offender)
    return IndexError(
        located(
            f"index {offender} is out of range for axis {axis}, which has size {size}. To allow "
            'it, use .at[] with mode="clip", "fill" or "drop", or ferrule.lenient_indexing(f).'
        )
    )


@contextlib.contextmanager
def excepting(classes: Iterable[type]) -> Iterator[None]:
    """For a front end: a check in here that fails with one of these has missed its handler."""
    with contextlib.ExitStack() as scopes:
        for each in classes:
            scopes.enter_context(named_scope(f"except {each.__name__}"))
        yield


def missed_handler(error: BaseException) -> ConcretizationError:
    """The refusal that is raised for it, so that it is not taken for the program's own outcome."""
    return ConcretizationError(
        located(
            f"compiled code cannot pass this {type(error).__name__} to the `except` or `with` "
            f"around it. Test for the case with `if`. The error was: {error}"
        )
    )


def failed_check(lowest: int, highest: int, size: int, axis: Subject) -> Exception:
    """What `check_bounds` raises."""
    error, scopes = index_error(lowest, highest, size, axis), current_source().scopes
    is_handled = any(f"except {each.__name__}" in scopes for each in type(error).__mro__)
    is_refusal = isinstance(error, ConcretizationError)
    return missed_handler(error) if is_handled and not is_refusal else error


@check_bounds_p.def_impl
def _check_bounds(index: np.ndarray, active: np.ndarray, *, size: int, axis: Subject) -> np.ndarray:
    index, active = np.broadcast_arrays(index, active)
    checked = index[active]
    if checked.size and (checked.min() < -size or checked.max() >= size):
        raise failed_check(int(checked.min()), int(checked.max()), size, axis)
    return np.where(index < 0, index + size, index)


@check_bounds_p.def_abstract_eval
def _check_bounds_type(
    index: ShapedArray, active: ShapedArray, *, size: Size, axis: Subject
) -> ShapedArray:
    require_indices("check_bounds", [index])
    return ShapedArray(common_shape("check_bounds", (index, active)), INDEX)


# --- Other conditions, as a check that an index is 0


def checked(
    holds: Callable[..., Array],
    message: str,
    x: Array,
    *others: Array,
    error: type[Exception] = ValueError,
) -> Array:
    """`x`, provided that all of `holds(x, *others)` is true; otherwise `error(message)` is raised.

    Compiled code makes the check too, on any back end, if it uses the result or its derivative.
    """
    if all(isinstance(each, HostArray) for each in (x, *others)):
        with under(EAGER):
            if concrete(holds(x, *others), "a check").all():
                return x
    fails = bitwise_not(holds(x, *others))
    failed = convert(reduce_max(fails, range(fails.ndim)), INDEX)
    return provided_zero(x, failed, Complaint(message, error))


def provided_zero(x: Array, code: Array, complaint: Callable[[int], Exception]) -> Array:
    """`x`, provided that `code` is 0; otherwise `complaint(code)` is raised."""
    return with_weak(select(eq(check_code(code, complaint), 0), x, scalar(0, x.dtype)), x.weak)


def check_code(code: Array, complaint: Callable[[int], Exception]) -> Array:
    """Zeros, or `complaint(code)` for a `code` from 1 up to but not including `MOST_CODES`.

    Under `vmap` the error says which example failed.
    """
    return check_bounds(code, 1, ExampleComplaint(complaint))


@dataclass(frozen=True)
class Complaint:
    """`message` may be a function of the code less 1."""

    message: str | Callable[[int], str]
    error: type[Exception]

    def __call__(self, code: int) -> Exception:
        text = self.message if isinstance(self.message, str) else self.message(code - 1)
        return self.error(located(text))


@dataclass(frozen=True, eq=False)
class Raising:
    """A callback that does nothing but raise, so that code with no Python can give a status."""

    function: Callable[..., object]

    def __call__(self, *values: object) -> NoReturn:
        self.function(*values)
        raise AssertionError(f"{self.function} returned.")


MOST_CODES = 2**24


@dataclass(frozen=True)
class ExampleComplaint:
    """The offending value is a code, plus `MOST_CODES` times the example's flat index."""

    complaint: Callable[[int], Exception]
    batches: tuple[int, ...] = ()

    def __call__(self, value: int) -> Exception:
        if not self.batches:
            return self.complaint(value)
        example, code = divmod(value, MOST_CODES)
        place = tuple(map(int, np.unravel_index(example, self.batches)))
        error, which = self.complaint(code), place[0] if len(place) == 1 else place
        if error.args:  # a user's class may keep its message elsewhere
            error.args = (with_example(str(error.args[0]), which), *error.args[1:])
        return error


def with_example(message: str, example: object) -> str:
    stop = "" if message.endswith((".", "!", "?")) else "."
    return f"{message}{stop} This is example {example} of the batch."


@check_bounds_p.def_batching
def _batch_check(operands: Operands, axes: Axes, *, size: Size, axis: Subject) -> tuple[Array, int]:
    count = batch_size(operands, axes)
    if isinstance(axis, ExampleComplaint) and isinstance(count, int):
        code = batch_at(operands[0], axes[0], count)
        offset = mul(iota(code.shape, 0), MOST_CODES * math.prod(axis.batches))
        operands, axes = [select(eq(code, 0), code, add(code, offset)), operands[1]], [0, axes[1]]
        axis = replace(axis, batches=(count, *axis.batches))
    return _batch_elementwise(operands, axes, size=size, axis=axis)
