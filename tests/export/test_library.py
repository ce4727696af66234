"""Exported libraries, called from C, from Fortran and through ctypes."""

import runpy
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from export.calling import SHARED, call, public_symbols, run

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
    assert path.name == SHARED
    return path.parent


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
    flags = "-std=f2008", "-L.", "-lmodel", "-Wl,-rpath,.", "-o", "from_fortran"
    run(folder, "gfortran", "model.f90", "main.f90", *flags)
    assert_is_the_gradient(run(folder, "./from_fortran"))


def test_only_the_public_names_are_exported(folder):
    names = "energy", "pick", "square", "positive", "error", "set_threads"
    assert public_symbols(folder / SHARED) == {f"model_{name}" for name in names}


def test_trees_sizes_and_statuses(folder):
    a, z = np.arange(35.0).reshape(7, 5) ** 2, np.array(2j)
    row, steps = np.empty(5, complex), np.empty(5)
    assert not call(folder / SHARED, "pick", a, z, np.array(-2), row, steps, 7, 5)
    np.testing.assert_array_equal(row, a[-2] * z)
    np.testing.assert_array_equal(steps, np.diff(a, axis=0).max(0))
    message = call(folder / SHARED, "pick", a, z, np.array(7), row, steps, 7, 5)
    assert "test_library.py" in message
    assert "index 7 is out of range for axis 0, which has size rows" in message
    assert "max" in call(folder / SHARED, "pick", a, z, np.array(0), row, steps, 1, 5)
    assert "too large" in call(folder / SHARED, "pick", a, z, np.array(0), row, steps, 2**40, 2**40)
    assert "overlaps" in call(folder / SHARED, "square", steps, steps, 5)
    assert "null" in call(folder / SHARED, "square", 0, steps, 5)
    assert not call(folder / SHARED, "square", 0, 0, 0)
    assert "threads" in call(folder / SHARED, "set_threads", 0)


def test_a_length_that_depends_on_values_is_a_further_result(folder):
    found, length = np.empty(N), np.array(0)
    assert not call(folder / SHARED, "positive", X, found, length)
    np.testing.assert_array_equal(found[:length], X[X > 0])


def test_calls_from_several_threads(folder):
    def square(n):
        x, found = np.arange(float(n)), np.empty(n)
        assert not call(folder / SHARED, "set_threads", 1 + n % 4)
        assert not call(folder / SHARED, "square", x, found, n)
        np.testing.assert_array_equal(found, x * x)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(square, range(200_000, 200_040)))


def test_it_loads_back_as_a_kernel(folder):
    square = ferrule.foreign.library(folder / SHARED, "model_square", "(n)->(n)")
    np.testing.assert_array_equal(ferrule.vmap(square)(X.reshape(6, 8)), X.reshape(6, 8) ** 2)


@pytest.mark.slow
@pytest.mark.posix
def test_large_factorisations_call_the_systems_lapack(tmp_path):
    if subprocess.run(["cc", "-shared", "-llapack", "-o", tmp_path / "probe"]).returncode:
        pytest.skip("needs the system's LAPACK")
    a, b = np.random.default_rng(0).normal(size=(2, 100, 100))
    lowered = ferrule.jit(xp.linalg.solve).lower(a, b)
    export.library(tmp_path, "model", {"solve": lowered}, processor="native")
    assert "dgetrf_" in run(tmp_path, "nm", "-D", "libmodel.so")
    found = np.empty_like(b)
    assert not call(tmp_path / SHARED, "solve", a, b, found)
    np.testing.assert_allclose(a @ found, b, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["x86-64", "nehalem", "skylake-avx512"])
def test_other_processors_run_or_give_a_status(tmp_path, level):
    if processors.choose("native").level == "generic":
        pytest.skip("needs an x86 processor")
    export.library(tmp_path, "model", {"energy": GRADIENT.lower(X)}, processor=level)
    value, gradient = np.empty(()), np.empty(N)
    message = call(tmp_path / SHARED, "energy", X, value, gradient)
    if processors.choose(level).level > processors.choose("native").level:
        assert "lacks instructions" in message
    else:
        np.testing.assert_allclose(gradient, GRADIENT(X)[1], rtol=1e-11)
    code = run(tmp_path, "objdump", "-d", SHARED)
    assert ("%ymm" in code, "%zmm" in code) == (level == "skylake-avx512",) * 2
    # What planning has loaded is still fit for this machine.
    rows = np.outer(X, X)
    np.testing.assert_allclose(ferrule.jit(xp.fft.rfft)(rows[0]), np.fft.rfft(rows[0]), atol=1e-13)


def with_a_callback(x):
    return ferrule.pure_callback(np.sin, x, x)


@pytest.mark.parametrize(
    ("name", "key", "function", "message"),
    [
        ("model", "f", with_a_callback, r"in Python, at test_library.py:\d+"),
        ("model; rm", "f", xp.sin, "not a name"),
        ("model", "f\n", xp.sin, "not a name"),
        ("model", "Error", xp.sin, "is taken"),
        ("m" * 60, "f", xp.sin, "longer than the 63"),
        ("reset", "pool", xp.sin, "is taken"),
        pytest.param("clock", "gettime", xp.sin, "is taken", marks=pytest.mark.posix),
        ("static", "cast", xp.sin, "is taken"),
        ("c", "double", xp.sin, "is taken"),
        ("model", "f", lambda x: ferrule.debug.print("{}", x), r"in Python, at test_library.py"),
        ("model", "f", ferrule.scipy.special.dawsn, "runs dawsn in Python"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, name, key, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        export.library(tmp_path / "new" / "folder", name, {key: ferrule.jit(function).lower(X)})
    assert not list(tmp_path.iterdir())


@pytest.mark.posix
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
    assert not call(tmp_path / SHARED, "f", X, found)
    np.testing.assert_array_equal(found, X)


def test_other_bad_input(tmp_path):
    scale = np.ones(N)
    lowered = ferrule.jit(lambda x: x * scale).lower(X)
    for functions, options, message in [
        ({"f": lowered, "F": lowered}, {}, "ignores case"),
        ({"f": ferrule.jit(xp.sin)}, {}, "no types"),
        ([lowered], {}, "must be a dict"),
        ({"f": lowered}, {"processor": "-o x"}, "no processor called"),
        ({"f": lowered}, {"processor": "zen"}, "no processor called"),
    ]:
        with pytest.raises((TypeError, ValueError), match=rf"test_library.py:\d+: .*{message}"):
            export.library(tmp_path, "model", functions, **options)
    scale[0] = 2
    with pytest.raises(TypeError, match="changed since it was lowered"):
        export.library(tmp_path, "model", {"f": lowered})
    assert not list(tmp_path.iterdir())


def test_the_header_has_the_functions_own_names(folder):
    header = (folder / "model.h").read_text()
    assert "int model_square(const double *x, double *out, int64_t n);" in header
    assert "int model_positive(const double *x, double *out, int64_t *out_length);" in header
    assert " * state_a: float64[rows, m], state['a']\n" in header
    assert " * out_row: complex128[m], the result['row']\n" in header


@pytest.mark.slow
@pytest.mark.parametrize("name", ["status", "n"])
def test_every_language_takes_any_arguments_names(tmp_path, name):
    def f(double, I, n, N, status, c_double, out, é, *rest, new):  # noqa: E741
        return {"x" * 70: n, "X" * 71: N}

    shapes = "n", "N", "or", "real", *[None] * 5
    lowered = ferrule.jit(f, shapes=shapes).lower(*[X] * 8, [1.0] * 300, new=True)
    export.library(tmp_path, name, {"f" * (62 - len(name)): lowered, "end": lowered})
    (tmp_path / "main.c").write_text(f'#include <complex.h>\n#include "{name}.h"\n')
    strict = "-fsyntax-only", "-Wall", "-pedantic", "-Werror"
    run(tmp_path, "cc", *strict, "main.c")
    run(tmp_path, "c++", *strict, "-x", "c++", f"{name}.h")
    for compiler in filter(shutil.which, ["gfortran"]):
        run(tmp_path, compiler, *strict, "-std=f2003", f"{name}.f90")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gfortran"), reason="needs gfortran")
def test_the_gallerys_newton_solver_converges_quadratically(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fortran_newton.py"))
    peaks, rates, iterations = example["solve_in_fortran"](tmp_path)
    np.testing.assert_allclose(rates, example["exact_rate"](peaks), rtol=1e-4)
    assert rates.max() == pytest.approx(3.5138, abs=1e-3)  # the fold
    assert iterations.max() <= 5
