"""The builder, the linker and the way to BLAS, tested by running what they make."""

import ctypes
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import (
    I64,
    PTR,
    Module,
    Type,
    constant,
    constant_number,
    scalar_type,
)


def written_by(body, dtype, size, imports=None):
    """The array that `body(function, pointer)` fills."""
    module = Module()
    f = module.function("fill", "void", [PTR], internal=False)
    body(f, *f.parameters)
    library = link.load(link.compile_object(module.text()), imports or {}, ["fill"])
    result = np.zeros(size, dtype)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("fill"))(result.ctypes.data)
    return result


@pytest.mark.parametrize(
    "numbers",
    [
        *[np.array([0.1, -0.0, math.inf, math.nan], dtype) for dtype in ("f2", "f4", "f8")],
        np.array([5e-324, -math.inf]),
        np.array([1e-45], "f4"),
        np.array([0, 2**64 - 1], "u8"),
        np.array([-128, 127], "i1"),
    ],
    ids=repr,
)
def test_constants_are_exact(numbers):
    type = Type(scalar_type(numbers.dtype), numbers.size)
    value = constant(numbers.tolist(), type)
    stored = written_by(lambda f, out: f.store(value, out), numbers.dtype, numbers.size)
    assert stored.tobytes() == numbers.tobytes()


@pytest.mark.parametrize("scalar", ["i8", "i64", "half", "float", "double"])
def test_uniform_constants_can_be_read_back(scalar):
    assert constant_number(constant(-3, Type(scalar))) == -3
    assert constant_number(constant(-3, Type(scalar, 4))) == -3
    assert constant_number(constant([1, 2], Type(scalar, 2))) is None


@pytest.mark.parametrize("bounds", [(0, 10, 1), (2, 11, 3), (4, 4, 1), (5, 0, 1), (9, -1, -1)])
def test_a_branch_inside_a_loop(bounds):
    def sum_odd_indices(f, out):
        with f.count(*bounds) as i, f.when(f.cast("trunc", i, "i1")):
            f.store(f.binary("add", f.load(out, I64), i), out)

    assert written_by(sum_odd_indices, "i8", 1) == sum(i for i in range(*bounds) if i % 2)


def test_shuffles_treat_a_scalar_as_one_lane():
    def body(f, out):
        pair = f.shuffle(constant(1, I64), constant(2, I64), [1, 0])
        first = f.splat(f.shuffle(pair, None, [0]), 2)
        f.store(f.shuffle(pair, first, [3, 1, 0, 1]), out)

    assert written_by(body, "i8", 4).tolist() == [2, 1, 2, 1]


def test_imports_are_bound_when_loading():
    def body(f, out):
        f.module.declare("declare i64 @answer() nounwind")
        f.store(f.call("answer", I64), out)

    answer = ctypes.CFUNCTYPE(ctypes.c_int64)(lambda: 42)
    assert written_by(body, "i8", 1, {"answer": ctypes.cast(answer, ctypes.c_void_p).value}) == 42
    with pytest.raises(RuntimeError):
        written_by(body, "i8", 1)


def test_invalid_code_raises():
    with pytest.raises(RuntimeError):
        written_by(lambda f, out: f.jump("entry"), "i8", 1)


def test_threads_may_compile_at_once():
    def through_native_code(n):
        return written_by(lambda f, out: f.store(constant(n, I64), out), "i8", 1)[0]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(through_native_code, range(20))) == list(range(20))


def test_importing_loads_neither_llvm_nor_scipy():
    script = (
        "import sys; from ferrule.backends.llvm import link\n"
        "from ferrule.backends.cpu.math import operations\n"
        "from ferrule.backends.cpu.runtime import pool\n"
        "assert not {'llvmlite', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
