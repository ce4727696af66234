"""Calls from compiled code back to a primitive's `impl`. They come on the calling thread.

A call in a loop comes many times with the same buffers, so all that can be is worked out at the
first: what is left is to copy the operands, call, compare types and copy the results.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ferrule.backends.cpu.ir.statements import HostCall
from ferrule.core.evaluate import specialize
from ferrule.core.memory import array_at
from ferrule.core.primitive import Builtin, Params, impl_results
from ferrule.core.source import at_source, replayed_source
from ferrule.core.trace import EAGER, active_trace
from ferrule.core.types import ShapedArray


def with_host_calls(
    entry: Callable[[Any], int],
    arrays: tuple[np.ndarray, ...],
    calls: Sequence[HostCall],
    sizes: Mapping[str, int],
) -> int:
    """Run compiled code that may make `calls`. What one of them raises passes through it."""
    tokens = _current_run.set(_Run(calls, sizes)), active_trace.set(EAGER)
    try:
        return entry(arrays)
    finally:
        _current_run.reset(tokens[0])
        active_trace.reset(tokens[1])


class _Run(dict[bytes, "_Site"]):
    """The sites that one run of compiled code has reached, by the bytes of their numbers."""

    def __init__(self, calls: Sequence[HostCall], sizes: Mapping[str, int]) -> None:
        self.calls, self.sizes = calls, sizes

    def __missing__(self, number: bytes) -> _Site:
        site = self[number] = _Site(self.calls[int.from_bytes(number, sys.byteorder)], self.sizes)
        return site


class _Site:
    """One call statement, with NumPy views of the buffers that it was last given."""

    def __init__(self, call: HostCall, sizes: Mapping[str, int]) -> None:
        self.primitive, self.source = call.primitive, call.source
        self.params = specialize(call.params, sizes) if sizes else call.params
        self.types = [
            ShapedArray(specialize(buffer.shape, sizes) if sizes else buffer.shape, buffer.dtype)
            for buffer in call.operands + call.results
        ]
        self.num_operands = len(call.operands)
        self.trusted = isinstance(call.primitive, Builtin)
        self.impl = call.primitive.rules["impl"]
        self.record = b""
        self.views: dict[tuple[int, int], np.ndarray] = {}

    def point_at(self, record: bytes) -> None:
        addresses = memoryview(record).cast("P")[1:]
        if len(self.views) > _MOST_VIEWS:
            self.views.clear()
        views = [self._view(*place) for place in enumerate(addresses)]
        self.operands, self.targets = views[: self.num_operands], views[self.num_operands :]
        self.record = record

    def _view(self, position: int, address: int) -> np.ndarray:
        view = self.views.get((position, address))
        if view is None:
            view = self.views[position, address] = array_at(address, self.types[position])
        return view

    def run(self, record: bytes) -> None:
        if record != self.record:
            self.point_at(record)
        primitive, targets = self.primitive, self.targets
        if self.trusted:
            token = replayed_source.set(self.source)  # `at_source` would cost more than many impls
            try:
                returned = _quietly(self.impl, self.operands, self.params)
            finally:
                replayed_source.reset(token)
            results = returned if primitive.multiple_results else [returned]
        else:
            # The impl gets copies, since it may write to them, or keep them after this call.
            returned = self.impl(*map(_copy, self.operands), **self.params)
            if not primitive.multiple_results and type(returned) is np.ndarray:
                target = targets[0]  # the commonest case, with no loop
                if returned.shape == target.shape and returned.dtype is target.dtype:
                    target[...] = returned
                    return
            results = returned if primitive.multiple_results else [returned]
            if not _plainly_fit(results, targets):
                with at_source(self.source):
                    results = impl_results(primitive, returned, self.types[self.num_operands :])
        for position, target in enumerate(targets):
            target[...] = results[position]


# A loop's carry alternates between two buffers, so a few views for each operand are plenty.
_MOST_VIEWS = 256
_copy = np.ndarray.copy


@np.errstate(all="ignore")
def _quietly(impl: Callable[..., Any], operands: Sequence[np.ndarray], params: Params) -> Any:
    """Compiled code cannot warn of overflow or NaN, so built-in operations never do."""
    return impl(*map(_copy, operands), **params)


def _plainly_fit(results: Any, targets: Sequence[np.ndarray]) -> bool:
    """A quick test that passes the usual results; whatever fails it gets the full check."""
    if type(results) not in (list, tuple) or len(results) != len(targets):
        return False
    for position, target in enumerate(targets):
        result = results[position]
        if type(result) is np.ndarray:
            if result.shape != target.shape or result.dtype != target.dtype:
                return False
        elif target.ndim or not (
            type(result) is target.dtype.type or (type(result) is float and target.dtype == float)
        ):
            return False
    return True


_current_run: ContextVar[_Run] = ContextVar("current_run")


def host_function(record: bytes) -> None:
    """`record` has a word for the number of the call, and one for the address of each buffer."""
    _current_run.get()[record[:8]].run(record)
