"""The body that runs a primitive's `impl`, on whichever thread XLA calls it from."""

from __future__ import annotations

import ast
import ctypes
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import I32, I64, Function, constant
from ferrule.backends.xla.custom_calls.frames import variable
from ferrule.backends.xla.custom_calls.native_bodies import Body, load_body
from ferrule.backends.xla.custom_calls.runs import Runs
from ferrule.core.memory import array_at
from ferrule.core.primitive import Builtin, Params, Primitive, impl_results, run_impl
from ferrule.core.source import Source, at_source, current_source, replayed_source
from ferrule.core.trace import EAGER, active_trace
from ferrule.core.types import ShapedArray

# The status stays this if Ctrl-C stops the callback before it has its guard up.
_INTERRUPTED = 1

_numbers = itertools.count()
_calls: weakref.WeakValueDictionary[int, PythonCall] = weakref.WeakValueDictionary()
_thread = threading.local()
_keep_thread_state = ctypes.PYFUNCTYPE(ctypes.c_int)(("PyGILState_Ensure", ctypes.pythonapi))
_inside: ContextVar[bool] = ContextVar("inside_a_custom_call", default=False)


def inside_a_call() -> bool:
    """Whether XLA is waiting for this code. Another XLA program would then wait for ever."""
    return _inside.get()


class PythonCall:
    """One equation. XLA can reach it for as long as its owner holds it.

    Its buffers are the number of the run, the equation's operands, and the results.
    """

    def __init__(
        self,
        primitive: Primitive,
        params: Params,
        operands: Sequence[ShapedArray],
        results: Sequence[ShapedArray],
        runs: Runs,
    ) -> None:
        self._primitive, self._params, self._runs = primitive, params, runs
        self._types, self._num_operands = [*operands, *results], len(operands)
        self._source = current_source()
        self._call = _caller_at(self._source)
        self._errors: dict[int, BaseException] = {}
        self._statuses = itertools.cycle(range(_INTERRUPTED + 1, 2**15))
        number = next(_numbers)
        _calls[number] = self
        self.body = Body(_trampoline().address("body"), [number])

    def error(self, status: int) -> BaseException:
        return self._errors.pop(status) if status in self._errors else KeyboardInterrupt()

    def __call__(self, pointers: Any) -> int:
        """Gives 0, or the status under which an exception waits."""
        number, *addresses = pointers[: 1 + len(self._types)]
        if (context := self._runs.active.get(ctypes.c_int64.from_address(number).value)) is None:
            return _INTERRUPTED  # Its caller has left, and XLA stops only at a call that fails.
        try:
            context.copy().run(self._run, addresses)
        except BaseException as error:
            status = next(self._statuses)
            self._errors[status] = error
            return status
        return 0

    def _run(self, addresses: list[int]) -> None:
        _inside.set(True)
        active_trace.set(EAGER)
        replayed_source.set(None)
        primitive, count = self._primitive, self._num_operands
        # Copies, since the impl may write to them or keep them, and a traceback keeps its locals.
        operands = [array_at(*pair).copy() for pair in zip(addresses[:count], self._types)]  # noqa: B905
        if isinstance(primitive, Builtin):
            with at_source(self._source):
                results = run_impl(primitive, operands, self._params, None)
        else:
            returned = self._call(primitive.rules["impl"], operands, self._params)
            results = returned if primitive.multiple_results else [returned]
            if not _plainly_fit(results, self._types[count:]):
                with at_source(self._source):
                    results = impl_results(primitive, returned, self._types[count:])
        for address, type, result in zip(
            addresses[count:], self._types[count:], results, strict=True
        ):
            array_at(address, type)[...] = result


def _caller_at(source: Source) -> Callable[..., Any]:
    """A function that calls another from the user's line, for tracebacks and `located` to find.

    XLA's threads have none of the user's frames on their stacks.
    """
    tree = ast.parse("lambda f, operands, params: f(*operands, **params)", mode="eval")
    line = max(source.line or 0, 1)
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    return eval(compile(tree, source.file, "eval"), {})


def _plainly_fit(results: Any, types: Sequence[ShapedArray]) -> bool:
    """A quick test that passes the usual results; whatever fails it gets the full check."""
    return (
        type(results) in (list, tuple)
        and len(results) == len(types)
        and all(
            type(x) in (np.ndarray, wanted.dtype.type)
            and (x.shape, x.dtype) == (wanted.shape, wanted.dtype)
            for x, wanted in zip(results, types, strict=True)
        )
    )


@ctypes.CFUNCTYPE(
    None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64), ctypes.POINTER(ctypes.c_int32)
)
def _call_python(number: int, pointers: Any, status: Any) -> None:
    if not hasattr(_thread, "known"):
        # Python would otherwise make and destroy its state for XLA's thread at every call.
        _thread.known = _keep_thread_state()
    if (call := _calls.get(number)) is not None:
        status[0] = call(pointers)


@functools.cache
def _trampoline() -> link.Library:
    """What a ctypes callback returns is undefined if it dies, so it writes its status instead."""

    def write(f: Function) -> None:
        buffers, words, _ = f.parameters
        status = variable(f, constant(_INTERRUPTED, I32))
        f.call("ferrule_call_python", None, f.load(words, I64), buffers, status)
        f.ret(f.load(status, I32))

    address = ctypes.cast(_call_python, ctypes.c_void_p).value or 0
    return load_body(write, {"ferrule_call_python": address})
