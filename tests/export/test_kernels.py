"""Kernels that were built from source go inside the library."""

import ctypes
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from export.calling import IS_WINDOWS, call, outcome, public_symbols, run

import ferrule
from ferrule import export, foreign, lax

X = np.arange(1.0, 5)
SCALE = "double helper(double x) { return %d * x; }\nint kernel(double x, double *y) { %s }"
BODY = "*y = helper(x); return x < 0 ? (int)x : 0;"
CPP = """
#include <stdexcept>
#include <vector>
struct Base { virtual ~Base() {} virtual double factor() { return %d; } };
inline double &total() { static double kept = 0; return kept; }
extern "C" void kernel(const double *x, double *y, long n) {
    std::vector<double> copy(x, x + n);
    if (copy[0] < 0) throw std::runtime_error("negative");
    Base *volatile base = new Base;
    for (long i = 0; i < n; i++) y[i] = base->factor() * copy[n - 1 - i] + total();
    delete base;
}
"""
FORTRAN = """
module physics
  real(8) :: offset = 0.5d0
contains
  subroutine kernel(n, x, y)
    integer :: n
    real(8) :: x(n), y(n)
    character(30) :: text
    write (text, *) x(1)
    read (text, *) y(1)
    y(2:) = x(2:)
    y = y + offset
  end subroutine
end module
"""
MAIN = """
#include <stdio.h>
#include "model.h"
double helper(double x) { return 0; }
int kernel(void) { return 0; }
int main(void) {
    double x[] = {1, 2, 3, 4}, y[4];
    if (model_f(x, y)) return 1;
    for (int i = 0; i < 4; i++) printf("%.17g ", y[i]);
    x[0] = -3;
    puts(model_error(model_f(x, y)));
    return 0;
}
"""


def through_the_archive(folder, function):
    """The results for `X`, and the message for a negative number, linked as the header says."""
    path = export.library(folder, "model", {"f": ferrule.jit(function).lower(X)})
    (folder / "main.c").write_text(MAIN)
    flags = re.search(r"or with: (.*)", (folder / "model.h").read_text())[1].split()
    run(folder, "cc", "main.c", *flags, "-o", "main")
    *numbers, message = run(folder, "./main").split(maxsplit=4)
    np.testing.assert_array_equal(outcome(path, "f", function, X)[0], np.array(numbers, float))
    assert len(public_symbols(path)) == 3
    return np.array(numbers, float), message


def test_c_kernels_keep_their_own_symbols(tmp_path):
    double, triple = (foreign.c(SCALE % (n, BODY), "kernel", "()->()") for n in (2, 3))
    found, message = through_the_archive(tmp_path, lambda x: double(x) + 10 * triple(x))
    np.testing.assert_array_equal(found, 32 * X)
    assert re.match(r"model_f: test_kernels.py:\d+: .* returned the status -3\.", message)


@pytest.mark.slow
def test_cpp_kernels_keep_their_inline_functions_and_catch(tmp_path):
    first, second = (foreign.cpp(CPP % n, "kernel", "(n)->(n)") for n in (2, 3))
    found, message = through_the_archive(tmp_path, lambda x: second(first(x)))
    np.testing.assert_array_equal(found, 6 * X)
    assert "threw a C++ exception" in message


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gfortran", "flang-new-19"])
def test_a_fortran_kernel_brings_its_runtime(tmp_path, monkeypatch, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("FC", compiler)
    kernel = foreign.fortran(FORTRAN, "kernel", "(n)->(n)", order="n, in0, out0")
    np.testing.assert_array_equal(through_the_archive(tmp_path, kernel)[0], X + 0.5)


@pytest.mark.slow
@pytest.mark.posix
def test_a_kernels_files_may_be_gone_and_its_libraries_are_linked(tmp_path):
    (tmp_path / "far.c").write_text("double far(double x) { return x + 100; }")
    run(tmp_path, "cc", "-shared", "-fPIC", "far.c", "-o", "libfar.so")
    source = tmp_path / "near.c"
    source.write_text("double far(double); double kernel(double x) { return 2 * far(x); }")
    flags = ["-flto", f"-L{tmp_path}", "-lfar", f"-Wl,-rpath,{tmp_path}"]
    kernel = foreign.c(source, "kernel", "()->()", flags=flags)
    source.unlink()
    np.testing.assert_array_equal(through_the_archive(tmp_path / "out", kernel)[0], 2 * X + 200)


STATEFUL = """
static double kept;
double factor = 1, *place = &factor;
void kernel(double x, double *y) {
    kept = x;
    for (volatile int i = 0; i < 1000000; i++) {}
    *y = *(volatile double *)&kept * *place;
}
void tick(double x, double *y) { *y = x + 1; }
int planned(double x, double *y, void *plan) { return 0; }
"""


@pytest.mark.slow
def test_threads_take_turns_in_a_kernel_and_lost_state_is_refused(tmp_path):
    kernel = foreign.c(STATEFUL, "kernel", "()->()")
    functions = {"f": ferrule.jit(kernel).lower(1.0)}
    path, found = export.library(tmp_path, "model", functions), np.empty((24, 1))
    with ThreadPoolExecutor(4) as threads:
        assert not any(
            threads.map(lambda n: call(path, "f", np.array(1.0 * n), found[n]), range(24))
        )
    np.testing.assert_array_equal(found[:, 0], range(24))
    ctypes.c_double.in_dll(kernel.library, "factor").value = 2
    with pytest.raises(ValueError, match=r"the variable factor .* reset_kernels=True"):
        export.library(tmp_path / "new", "model", functions)
    assert not (tmp_path / "new").exists()
    path = export.library(tmp_path / "new", "reset", functions, reset_kernels=True)
    assert outcome(path, "f", kernel, 3.0) == [3]


def test_what_exists_only_in_this_process_is_refused(tmp_path):
    planned = foreign.c(STATEFUL + "int x;", "planned", "()->()", params={"plan": "pointer"})
    handle, sine = (
        foreign.Handle(X.ctypes.data),
        foreign.library("ucrtbase" if IS_WINDOWS else "libm.so.6", "sin", "()->()", order="in0"),
    )
    for function in (lambda x: planned(x, plan=handle), lambda x: sine(x)):
        with pytest.raises(TypeError, match=r"calls (planned|sin), at test_kernels.py:\d+"):
            export.library(tmp_path, "model", {"f": ferrule.jit(function).lower(X)})
    assert not list(tmp_path.iterdir())


def test_a_loops_stacks_grow_and_are_freed(tmp_path):
    tick = foreign.c(STATEFUL + "int y;", "tick", "()->()", effect=True)

    def product(x):
        def step(carry):
            n = tick(carry[0])  # an effect, so the loop cannot be run again
            return n, carry[1] * (1 + 1 / n)

        _, y = lax.while_loop(lambda carry: carry[0] < 9999, step, (0.0, x))
        return ferrule.errors.require(y, x > 0, "x must be positive.").sum() * y[0]

    gradient = ferrule.grad(lambda x: product(x) / 1e8)
    assert "push" in ferrule.jit(gradient).lower(X).as_text()
    found, message = through_the_archive(tmp_path, gradient)
    np.testing.assert_allclose(found, X[0] + X.sum() * (X[0] == X))
    assert "must be positive" in message


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs Valgrind")
def test_valgrind_finds_no_stack_left(tmp_path):
    test_a_loops_stacks_grow_and_are_freed(tmp_path)
    options = "--error-exitcode=1", "--leak-check=full", "--errors-for-leak-kinds=all"
    run(tmp_path, "valgrind", *options, "./main")


@pytest.mark.slow
@pytest.mark.posix
def test_lost_state_is_found_in_a_stripped_kernel(tmp_path):
    source = "double gain = 1; double kernel(double x) { return gain * x; }"
    kernel = foreign.c(source, "kernel", "()->()", flags=["-s"])
    functions = {"f": ferrule.jit(kernel).lower(1.0)}
    assert outcome(export.library(tmp_path, "model", functions), "f", kernel, 3.0) == [3]
    ctypes.c_double.in_dll(kernel.library, "gain").value = 2
    with pytest.raises(ValueError, match="the variable gain"):
        export.library(tmp_path, "model", functions)
