"""Exported libraries, called from C, from Fortran and through ctypes."""

import ctypes
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import export, lax
from ferrule.export import processors

N = 48
WEIGHTS = np.random.default_rng(0).normal(size=10_000)  # large enough to be passed at each call


def energy(x):
    """It holds a loop, a solve, a transform, a product and work for threads."""
    x = lax.fori_loop(0, 5, lambda _, x: x + 0.1 * xp.sin(xp.roll(x, 1)), x)
    matrix = xp.outer(x, x)
    solved = xp.linalg.solve(4 * xp.eye(3) + matrix[:3, :3], x[:3])
    spread = xp.sum(xp.cos(x[:, None] * WEIGHTS)) / WEIGHTS.size
    return xp.sum(abs(xp.fft.rfft(x)) ** 2) + solved.sum() + xp.tanh(matrix @ matrix).sum() + spread


def pick(state, place):
    return {"row": state["a"][place] * state["z"], "steps": xp.diff(state["a"], axis=0).max(0)}


X = np.sin(np.arange(N)) / 4
GRADIENT = ferrule.jit(ferrule.value_and_grad(energy))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    state = {"a": np.ones((4, 3)), "z": np.complex128(1)}
    shapes = ({"a": "rows, m", "z": None}, None)
    functions = {
        "energy": GRADIENT.lower(X),
        "pick": ferrule.jit(pick, shapes=shapes).lower(state, 0),
        "square": ferrule.jit(lambda x: x * x, shapes=("n",)).lower(X),
        "positive": ferrule.jit(lambda x: x[x > 0]).lower(X),
    }
    path = export.library(tmp_path_factory.mktemp("a folder") / "new", "model", functions)
    assert path.name == "libmodel.so"
    return path.parent


def call(folder, name, *arguments):
    loaded = ctypes.CDLL(folder / "libmodel.so")
    loaded.model_error.restype = ctypes.c_char_p
    words = (
        ctypes.c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else ctypes.c_int64(x)
        for x in arguments
    )
    status = getattr(loaded, f"model_{name}")(*words)
    return status and loaded.model_error(status).decode()


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_is_the_gradient(text):
    value, gradient = GRADIENT(X)
    np.testing.assert_allclose(np.array(text.split(), float), [value, *gradient], rtol=1e-11)


C_PROGRAM = """
#include <math.h>
#include <stdio.h>
#include "model.h"

int main(void) {
    double x[48], value, gradient[48];
    for (int i = 0; i < 48; i++) x[i] = sin(i) / 4;
    for (int threads = 3; threads > 0; threads -= 1)
        if (model_set_threads(threads + 1) || model_energy(x, &value, gradient)) return 1;
    printf("%.17g", value);
    for (int i = 0; i < 48; i++) printf(" %.17g", gradient[i]);
    return 0;
}
"""
FORTRAN_PROGRAM = """
program main
  use model
  implicit none
  real(c_double) :: x(48), value, gradient(48)
  integer :: i
  x = [(sin(real(i, c_double)) / 4, i = 0, 47)]
  if (model_energy(x, value, gradient) /= 0) error stop
  if (index(model_error(model_square(x, gradient, -1_c_int64_t)), "negative") == 0) error stop
  print "(es26.17)", value, gradient
end program
"""


def built_in_c(folder):
    (folder / "main.c").write_text(C_PROGRAM)
    run(folder, "cc", "-Wall", "-Werror", "main.c", "libmodel.a", "-lm", "-pthread", "-o", "from_c")
    return "./from_c"


def test_a_c_program_links_the_archive(folder):
    assert_is_the_gradient(run(folder, built_in_c(folder)))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs Valgrind")
def test_valgrind_finds_no_error_or_leak(folder):
    options = "--error-exitcode=1", "--leak-check=full", "--errors-for-leak-kinds=all"
    assert_is_the_gradient(run(folder, "valgrind", *options, built_in_c(folder)))


@pytest.mark.skipif(not shutil.which("gfortran"), reason="needs gfortran")
def test_a_fortran_program_links_the_shared_library(folder):
    (folder / "main.f90").write_text(FORTRAN_PROGRAM)
    flags = "-std=f2018", "-L.", "-lmodel", "-Wl,-rpath,.", "-o", "from_fortran"
    run(folder, "gfortran", "model.f90", "main.f90", *flags)
    assert_is_the_gradient(run(folder, "./from_fortran"))


def test_only_the_public_names_are_exported(folder):
    lines = run(folder, "nm", "-D", "--defined-only", "libmodel.so").splitlines()
    names = "energy", "pick", "square", "positive", "error", "set_threads"
    assert {line.split()[-1] for line in lines} == {f"model_{name}" for name in names}


def test_trees_sizes_and_statuses(folder):
    a, z = np.arange(35.0).reshape(7, 5) ** 2, np.array(2j)
    row, steps = np.empty(5, complex), np.empty(5)
    assert not call(folder, "pick", a, z, np.array(-2), row, steps, 7, 5)
    np.testing.assert_array_equal(row, a[-2] * z)
    np.testing.assert_array_equal(steps, np.diff(a, axis=0).max(0))
    message = call(folder, "pick", a, z, np.array(7), row, steps, 7, 5)
    assert "test_library.py" in message
    assert "out of range for axis 0" in message
    assert "max" in call(folder, "pick", a, z, np.array(0), row, steps, 1, 5)
    assert "too large" in call(folder, "pick", a, z, np.array(0), row, steps, 2**40, 2**40)
    assert "overlaps" in call(folder, "square", steps, steps, 5)
    assert "null" in call(folder, "square", 0, steps, 5)
    assert not call(folder, "square", 0, 0, 0)
    assert "threads" in call(folder, "set_threads", 0)


def test_a_length_that_depends_on_values_is_a_further_result(folder):
    found, length = np.empty(N), np.array(0)
    assert not call(folder, "positive", X, found, length)
    np.testing.assert_array_equal(found[:length], X[X > 0])


def test_calls_from_several_threads(folder):
    def square(n):
        x, found = np.arange(float(n)), np.empty(n)
        assert not call(folder, "set_threads", 1 + n % 4)
        assert not call(folder, "square", x, found, n)
        np.testing.assert_array_equal(found, x * x)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(square, range(200_000, 200_040)))


def test_it_loads_back_as_a_kernel(folder):
    square = ferrule.foreign.library(folder / "libmodel.so", "model_square", "(n)->(n)")
    np.testing.assert_array_equal(ferrule.vmap(square)(X.reshape(6, 8)), X.reshape(6, 8) ** 2)


@pytest.mark.slow
def test_large_factorisations_call_the_systems_lapack(tmp_path):
    if subprocess.run(["cc", "-shared", "-llapack", "-o", tmp_path / "probe"]).returncode:
        pytest.skip("needs the system's LAPACK")
    a, b = np.random.default_rng(0).normal(size=(2, 100, 100))
    lowered = ferrule.jit(xp.linalg.solve).lower(a, b)
    export.library(tmp_path, "model", {"solve": lowered}, processor="native")
    assert "dgetrf_" in run(tmp_path, "nm", "-D", "libmodel.so")
    found = np.empty_like(b)
    assert not call(tmp_path, "solve", a, b, found)
    np.testing.assert_allclose(a @ found, b, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["x86-64", "x86-64-v2", "x86-64-v4"])
def test_other_processors_run_or_give_a_status(tmp_path, level):
    if processors.choose("native").name == "generic":
        pytest.skip("needs an x86 processor")
    export.library(tmp_path, "model", {"energy": GRADIENT.lower(X)}, processor=level)
    value, gradient = np.empty(()), np.empty(N)
    message = call(tmp_path, "energy", X, value, gradient)
    if level > processors.choose("native").name:
        assert "lacks instructions" in message
    else:
        np.testing.assert_allclose(gradient, GRADIENT(X)[1], rtol=1e-11)


def with_a_callback(x):
    return ferrule.pure_callback(np.sin, x, x)


@pytest.mark.parametrize(
    ("name", "key", "function", "message"),
    [
        ("model", "f", with_a_callback, r"in Python, at test_library.py:\d+"),
        ("model; rm", "f", xp.sin, "not a name"),
        ("model", "f\n", xp.sin, "not a name"),
        ("model", "Error", xp.sin, "is taken"),
        ("m" * 60, "f", xp.sin, "longer than Fortran"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, name, key, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        export.library(tmp_path, name, {key: ferrule.jit(function).lower(X)})
    assert not list(tmp_path.iterdir())


def test_a_failed_build_keeps_the_earlier_files(tmp_path, monkeypatch):
    (tmp_path / "model.h").write_text("earlier")
    monkeypatch.setenv("CC", "false")
    with pytest.raises(RuntimeError, match="could not build"):
        export.library(tmp_path, "model", {"f": ferrule.jit(xp.sin).lower(X)})
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("model.h", "earlier")]


def test_a_key_of_a_tree_stays_text(tmp_path):
    lowered = ferrule.jit(lambda tree: sum(tree.values())).lower({"*/ #error \\\n&": X})
    export.library(tmp_path, "model", {"f": lowered})
    found = np.empty(N)
    assert not call(tmp_path, "f", X, found)
    np.testing.assert_array_equal(found, X)
