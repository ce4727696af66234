"""The workloads pass between guard pages, and faults that are planted there do not."""

import os
import signal

import numpy as np
import pytest
from compiler.test_results import WORKLOADS
from guarded import SIDES, guarded

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.emit.values import Values
from ferrule.backends.cpu.ir.buffers import Role
from ferrule.backends.llvm.builder import I8

pytestmark = [pytest.mark.posix, pytest.mark.filterwarnings("ignore:.*fork")]


@pytest.mark.parametrize("name", list(WORKLOADS)[::3])
def test_workloads(name):
    """A third of them, on one side each. `pytest tests/compiler --guard=SIDE` runs the rest."""
    function, arguments = WORKLOADS[name](ferrule, xp, lax)
    expected = ferrule.jit(function)(*arguments)
    with guarded(SIDES[list(WORKLOADS).index(name) % 2]):
        found = ferrule.jit(function)(*arguments)
    ferrule.tree.map(np.testing.assert_array_equal, found, expected)


def dies_of_a_stray_access(action):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # in place of pytest's report
            action()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


KINDS = {
    "operand": lambda buffer: buffer.role is Role.INPUT,
    "result": lambda buffer: buffer.role is Role.OUTPUT,
    "constant": lambda buffer: buffer.role is Role.CONSTANT,
    "scratch": lambda b: b.role is Role.SCRATCH and not b.on_stack and not b.window,
    "small scratch": lambda buffer: buffer.on_stack,
    "a thread's scratch": lambda buffer: buffer.window is not None,
    "none": lambda buffer: False,
}


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", KINDS)
def test_reading_one_byte_outside_is_caught(kind, side, monkeypatch):
    locate = Values._locate

    def straying(values, buffer, *rest):
        if KINDS[kind](buffer):
            f, frame, start = values.f, values.frame, values.frame.pointer(buffer)
            if buffer.window:
                stride = buffer.strides[buffer.window[0]] * buffer.dtype.itemsize
                start = f.offset(start, "i8", frame.linear([(frame.tile[0], stride)], 0))
            outside = f.offset(start, "i8", buffer.bytes if side == "end" else -1)
            f.emit(f"load volatile i8, {outside}", I8)
        return locate(values, buffer, *rest)

    def function(x):
        weights = xp.exp(x - x.max(1, keepdims=True))
        totals = xp.cumsum((weights / weights.sum(1, keepdims=True)) @ np.linspace(0, 1, 101))
        return totals[::-1] / totals.sum()

    monkeypatch.setattr(Values, "_locate", straying)
    with guarded(side):
        strayed = dies_of_a_stray_access(lambda: ferrule.jit(function)(np.ones((3001, 101))))
    assert strayed == (kind != "none")


def kernel(body):
    source = f"int k(const double *x, double *y, double *work, long n) {{ {body}; return 0; }}"
    return ferrule.foreign.c(source, "k", "(n)->(n)", scratch="(n)", zeroed=False)


@pytest.mark.parametrize("body", ["y[0] = 1, y[1] = work[1]", "y[0] = 1"])
def test_reading_what_was_never_written_is_caught(body):
    with guarded("end"):
        np.testing.assert_array_equal(ferrule.jit(kernel(body))(np.ones(2)), [1, np.nan])


def test_stray_writes_are_caught():
    with guarded("end"):
        writes_to_operand = ferrule.jit(kernel("*(double *)x = 0"))
        assert dies_of_a_stray_access(lambda: writes_to_operand(np.ones(2)))
        with pytest.raises(AssertionError, match="a write left its buffer"):
            ferrule.jit(kernel("work[-1] = 0"))(np.ones(2))
