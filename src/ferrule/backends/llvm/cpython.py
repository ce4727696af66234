"""All that machine code has to do with Python: being called, calling back, and seeing signals.

A compiled routine is `i32 run(ptr addresses)`, and the last address is that of its arena. It
reaches Python only through the functions here, and they only through the thread state in the
arena's header. So a caller that is not Python zeroes the header, and needs no lock.

    i64 ferrule_poll(ptr header, ptr pace)
    void ferrule_call_python(ptr header, ptr function, ptr record, i64 bytes)

If Python raises in either, the exception stays pending and the header's `STATUS` becomes `RAISED`.
Any status but 0 there tells every thread to stop.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.backends.llvm import clocks, link
from ferrule.backends.llvm.builder import I32, I64, PTR, Function, Module, Value, constant
from ferrule.system.loading import after_fork

# Words of the header, after the two that a failed statement fills.
THREAD_STATE, STATUS = 2, 3
RAISED = 1
# The work between two polls, in vector instructions. It grows while polls come in quick succession,
# and starts again when they do not, since the cost of a foreign call cannot be known.
LEAST_ALLOWANCE = 2**18
_MOST_ALLOWANCE = 2**24
_QUICK_NANOSECONDS = 10_000_000
# Taking the lock from a busy Python thread takes 5 ms, so it is not done often.
_NANOSECONDS_BETWEEN_CHECKS = 100_000_000

# Where a tuple's items start in its object, and where a NumPy array keeps its data pointer.
_TUPLE_ITEMS, _ARRAY_DATA = tuple.__basicsize__, object.__basicsize__
_ONE_ARGUMENT = 8  # METH_O
_SERVICES = ("ferrule_poll", "ferrule_call_python")
_MAIN_THREAD, _LAST_CHECK = Value("@main_thread", PTR), Value("@last_check", PTR)
_ZERO, _NULL = constant(0, I64), constant(0, PTR)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def as_builtin(library: link.Library, name: str, unlocks: bool) -> Callable[[Any], int]:
    """A routine as a built-in function, which Python calls far more quickly than one of ctypes.

    It takes a tuple of arrays, and after them one that has room for their addresses.
    """
    definition = _MethodDefinition(b"compiled", _library().address("enter"), _ONE_ARGUMENT, None)
    details = np.array([library.address(name), unlocks], np.uint64)
    # Its `self` keeps the code and the definition for as long as the function lives.
    return _new_function(ctypes.addressof(definition), (details, library, definition), None)


def imports() -> dict[str, int]:
    """The symbols that `link.load` needs for code that polls or calls back."""
    return {name: _library().address(name) for name in _SERVICES}


def status_in(f: Function, header: Value) -> Value:
    return f.emit(f"load atomic i64, {f.offset(header, 'i64', STATUS)} monotonic, align 8", I64)


def has_stopped(f: Function, header: Value) -> Value:
    return f.compare("icmp ne", status_in(f, header), _ZERO)


def module_text() -> str:
    module = Module()
    module.declare(f"{_MAIN_THREAD.text} = global i64 0")
    module.declare(f"{_LAST_CHECK.text} = internal global i64 0")
    _define_enter(module)
    _define_poll(module)
    _define_call_python(module)
    return module.text()


@link.once
def _library() -> link.Library:
    code = link.compile_object(module_text())
    library = link.load(code, {}, ["enter", "main_thread", *_SERVICES])
    main_thread = ctypes.c_uint64.from_address(library.address("main_thread"))
    main_thread.value = threading.main_thread().ident or 0
    after_fork(lambda: setattr(main_thread, "value", threading.get_ident()))
    return library


def _define_enter(module: Module) -> None:
    f = module.function("enter", "ptr", [PTR, PTR], internal=False)
    own, arrays = f.parameters

    def data(items: Value, number: Value | int) -> Value:
        array = f.load(f.offset(f.offset(items, "i8", _TUPLE_ITEMS), "ptr", number), PTR)
        return f.load(f.offset(array, "i8", _ARRAY_DATA), PTR)

    count = f.binary("sub", f.call("PyTuple_Size", I64, arrays), constant(1, I64))
    addresses, details = data(arrays, count), data(own, 0)
    with f.count(0, count) as number:
        f.store(data(arrays, number), f.offset(addresses, "ptr", number))
    header = data(arrays, f.binary("sub", count, constant(1, I64)))
    state = f.offset(header, "i64", THREAD_STATE)
    f.store(_NULL, state)
    unlocks = f.compare("icmp ne", f.load(f.offset(details, "i64", 1), I64), _ZERO)
    with f.when(unlocks):
        f.store(f.call("PyEval_SaveThread", PTR), state)
    status = f.call(f.load(details, PTR), I32, addresses)
    with f.when(unlocks):
        f.call("PyEval_RestoreThread", None, f.load(state, PTR))
    with f.when(f.compare("icmp eq", status_in(f, header), constant(RAISED, I64)), rare=True):
        f.ret(_NULL)
    f.ret(f.call("PyLong_FromLongLong", PTR, f.cast("sext", status, "i64")))


def _define_poll(module: Module) -> None:
    """Gives the work to do before the next poll, or -1 to stop.

    `pace` is two words of the caller's, at first zeros: when it last polled, and the answer.
    """
    f = module.function("ferrule_poll", "i64", [PTR, PTR], internal=False)
    header, last_poll = f.parameters
    now, checked = clocks.nanoseconds(f, clocks.COARSE), f.new_label()

    def is_within(nanoseconds: int, earlier: Value) -> Value:
        passed = f.binary("sub", now, f.load(earlier, I64))
        return f.compare("icmp slt", passed, constant(nanoseconds, I64))

    # Only the main thread runs handlers. Any other might be ended by asking for the lock, as
    # Python exits, while the pool still reads its stack.
    thread = f.call("pthread_self", I64)
    f.leave_if(f.compare("icmp ne", thread, f.load(_MAIN_THREAD, I64)), checked)
    state = f.load(f.offset(header, "i64", THREAD_STATE), PTR)
    f.leave_if(f.compare("icmp eq", state, _NULL), checked)
    f.leave_if(has_stopped(f, header), checked)
    f.leave_if(is_within(_NANOSECONDS_BETWEEN_CHECKS, _LAST_CHECK), checked)
    f.store(now, _LAST_CHECK)
    f.call("PyEval_RestoreThread", None, state)
    _leave_python(
        f, header, f.compare("icmp ne", f.call("PyErr_CheckSignals", I32), constant(0, I32))
    )

    f.start(checked)
    last_allowance = f.offset(last_poll, "i64", 1)
    grown = f.binary("mul", f.load(last_allowance, I64), constant(4, I64))
    grown = f.select(is_within(_QUICK_NANOSECONDS, last_poll), grown, _ZERO)
    allowance = f.intrinsic("smax", grown, constant(LEAST_ALLOWANCE, I64))
    allowance = f.intrinsic("smin", allowance, constant(_MOST_ALLOWANCE, I64))
    f.store(now, last_poll)
    f.store(allowance, last_allowance)
    f.ret(f.select(has_stopped(f, header), constant(-1, I64), allowance))


def _define_call_python(module: Module) -> None:
    """Calls `function` with a copy of the record, as `bytes`."""
    f = module.function("ferrule_call_python", "void", [PTR, PTR, PTR, I64], internal=False)
    header, function, record, size = f.parameters
    f.call("PyEval_RestoreThread", None, f.load(f.offset(header, "i64", THREAD_STATE), PTR))
    argument = f.call("PyBytes_FromStringAndSize", PTR, record, size)
    with f.when(f.compare("icmp ne", argument, _NULL)):
        f.call("Py_DecRef", None, f.call("PyObject_CallOneArg", PTR, function, argument))
        f.call("Py_DecRef", None, argument)
    _leave_python(f, header, f.compare("icmp ne", f.call("PyErr_Occurred", PTR), _NULL))


def _leave_python(f: Function, header: Value, raised: Value) -> None:
    with f.when(raised, rare=True):
        f.do(f"store atomic i64 {RAISED}, {f.offset(header, 'i64', STATUS)} monotonic, align 8")
    f.call("PyEval_SaveThread", PTR)
