"""Calls from compiled code back to a primitive's `impl`. They come on the calling thread."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.cpu.ir.buffers import Buffer
from ferrule.backends.cpu.ir.statements import HostCall
from ferrule.core.dims import substitute
from ferrule.core.evaluate import specialize
from ferrule.core.primitive import run_impl
from ferrule.core.source import at_source
from ferrule.core.trace import EAGER, under
from ferrule.core.types import ShapedArray


def with_host_calls(
    entry: Callable[[Any], int],
    arrays: tuple[np.ndarray, ...],
    calls: Sequence[HostCall],
    sizes: Mapping[str, int],
) -> int:
    """Run compiled code that may make `calls`, and raise what one of them raised."""
    outer, run = getattr(_thread, "run", None), _Run(calls, sizes, [])
    _thread.run = run
    try:
        status = entry(arrays)
    finally:
        _thread.run = outer
    if run.errors:
        raise run.errors.pop()
    return status


class _Run(NamedTuple):
    calls: Sequence[HostCall]
    sizes: Mapping[str, int]
    errors: list[BaseException]


_thread = threading.local()
_Words = ctypes.POINTER(ctypes.c_int64)


@ctypes.CFUNCTYPE(None, ctypes.c_int64, _Words, _Words)
def _host_call(number: int, pointers: Any, failed: Any) -> None:
    run: _Run = _thread.run
    try:
        _call_impl(run.calls[number], pointers, run.sizes)
        failed[0] = 0
    except BaseException as error:
        run.errors.append(error)


HOST_CALL_ADDRESS = ctypes.cast(_host_call, ctypes.c_void_p).value or 0


def _call_impl(call: HostCall, pointers: Any, sizes: Mapping[str, int]) -> None:
    def view(buffer: Buffer, address: int) -> np.ndarray:
        memory = (ctypes.c_char * int(substitute(buffer.bytes, sizes))).from_address(address)
        return np.ndarray(specialize(buffer.shape, sizes), buffer.dtype, memoryview(memory))

    views = [view(buffer, pointers[n]) for n, buffer in enumerate(call.operands + call.results)]
    # The impl gets copies, since it may keep them after this memory has been reused.
    operands, targets = [x.copy() for x in views[: len(call.operands)]], views[len(call.operands) :]
    for operand in operands:
        operand.setflags(write=False)
    params = specialize(call.params, sizes) if sizes else call.params
    expected = [ShapedArray(target.shape, target.dtype) for target in targets]
    with under(EAGER), at_source(call.source):
        results = run_impl(call.primitive, operands, params, expected)
    for target, result in zip(targets, results, strict=True):
        target[...] = result
