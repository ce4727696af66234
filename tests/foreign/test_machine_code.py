"""C, C++ and Fortran kernels: every option, the build cache, and what goes wrong."""

import ctypes
import gc
import os
import shutil
import subprocess

import numpy as np
import pytest
from foreign.support import assert_close, eager_and_compiled, normal

import ferrule
import ferrule.numpy as fnp
from ferrule import KernelError, foreign, grad, jit, lax, vmap

X = normal(3, 4)
SOURCE = r"""
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#define EACH(i, n) for (int64_t i = 0; i < n; i++)

int root(const double *x, double *y, int64_t n) {
    EACH(i, n) { if (x[i] < 0) return -7; y[i] = sqrt(x[i]); }
    return 0;
}
int take(const int32_t *at, const double *x, double *y, int64_t *sum, int64_t m, int64_t n) {
    *sum = n;
    EACH(i, m) { y[i] = x[at[i]]; *sum += at[i]; }
    return 0;
}
int f32(const float *x, const float *a, float *y) { *y = *x * *a + 32; return 0; }
int f64(const double *x, const double *a, double *y) { *y = *x * *a + 64; return 0; }
int resize(const double *x, double *half, double *cycled, int64_t n, int64_t m) {
    EACH(i, n / 2 + 1) half[i] = x[i];
    EACH(i, m) cycled[i] = x[i % n];
    return 0;
}
int echo(double *y, double a, float b, int8_t c, uint64_t d, bool e, uint32_t f) {
    y[0] = a; y[1] = b; y[2] = c; y[3] = d; y[4] = e; y[5] = f;
    return 0;
}
int mirror(const double *x, double *y, double *once, double *twice, int64_t n) {
    EACH(i, n) once[i] = x[i];
    EACH(i, 2 * n) twice[i] = once[i % n];
    EACH(i, n) y[i] = twice[2 * n - 1 - i];
    return 0;
}
int bump(const double *x, double *y, int64_t n) { y[0] += 1; return x != y; }
int conjugate(const double *x, double *y, int64_t n) {
    EACH(i, 2 * n) y[i] = i % 2 ? -x[i] : x[i];
    return 0;
}
int counted(const void *x, void *y, int64_t n, int8_t k) { return 0; }
int untyped(const void *x, void *y) { return 0; }

int plans;
double *make_plan(void) { double *plan = malloc(8); *plan = 2.5; plans++; return plan; }
void free_plan(double *plan) { plans -= *plan == 2.5; free(plan); }
int planned(const double *x, double *y, const double *plan) { *y = *x * *plan; return 0; }
int tally(const double *x, double *y, double *total) { *y = *total += *x; return 0; }
"""


def kernel(symbol, signature="(n)->(n)", **options):
    return foreign.c(SOURCE, symbol, signature, **options)


@eager_and_compiled
def test_types_sizes_and_parameters(run):
    take = kernel("take", "(m),(n)->(m),()", dtype="int32,float64->float64,int64")
    either = kernel({"float32": "f32", "float64": "f64"}, "(),()->()")
    resize = kernel("resize", "(n)->(n//2+1),(m)")
    kinds = ["float64", "float32", "int8", "uint64", "bool", "uint32"]
    echo = kernel("echo", "->(6)", params=dict(zip("abcdef", kinds, strict=True)))
    conjugate = kernel("conjugate", dtype="complex128")

    def everything(x):
        return [
            take(np.array([3, 1], np.int16), x),
            [either(x.astype("f4"), 2.0), either(x, np.float32(2)), either(1.0, 2)],
            resize(x, m=5),
            echo(f=2**32 - 1, e=True, d=2**63, c=-3, b=0.5, a=1),
            conjugate(x * (1 + 2j)),
        ]

    expected = [
        (X[:, [3, 1]], np.full(3, 8)),
        [X.astype("f4") * 2 + 32, X * 2 + 64, 66.0],
        (X[:, :3], X[:, [0, 1, 2, 3, 0]]),
        np.array([1, 0.5, -3, 2**63, 1, 2**32 - 1]),
        X * (1 - 2j),
    ]
    assert_close(run(everything)(X), expected, 1e-6)


@eager_and_compiled
@pytest.mark.parametrize("parallel", [False, True])
def test_scratch_aliases_and_batches(run, parallel):
    mirror = kernel("mirror", scratch="(n),(2*n)", parallel=parallel)
    bump = kernel("bump", aliases={0: 0}, parallel=parallel)
    x = normal(5000, 7)

    def everything(x):
        return mirror(x), vmap(mirror, 1)(x[:3]), lax.fori_loop(0, 3, lambda i, c: bump(c), x), x

    assert_close(run(everything)(x), (x[:, ::-1], x[2::-1].T, x + 3 * (np.arange(7) == 0), x))


@eager_and_compiled
def test_arrays_as_people_pass_them(run):
    x, root = abs(X), run(lambda x: kernel("root")(x))
    for given in (np.asfortranarray(x), x.astype(">f8"), x[::-1, ::2], x[:0], x[:, :0], [1, 4]):
        assert_close(root(given), np.sqrt(np.asarray(given, float)))


def test_symbolic_sizes():
    resize = kernel("resize", "(n)->(n//2+1),(m)")
    function = jit(lambda x: resize(x, m=2 * x.shape[1]), shapes=("b, n",))
    for x in (X, X.T):
        assert_close(function(x), (x[:, : x.shape[1] // 2 + 1], np.tile(x, 2)))


@eager_and_compiled
def test_a_status_raises_except_in_an_example_that_is_off(run):
    root = kernel("root")
    function = run(lambda x: lax.fori_loop(0, 3, lambda i, c: root(c) - 0.5, x))
    with pytest.raises(KernelError, match=r"test_machine_code.py:\d+.*root.*status -7") as raised:
        function(np.array([0.1]))
    assert raised.value.status == -7
    assert_close(function(np.array([2.25])), np.sqrt([0.5]) - 0.5)
    root.def_jvp(lambda xs, ts: (root(*xs), ts[0] / (2 * root(*xs))))
    guarded = vmap(lambda x: lax.cond(x[0] > 0, root, lambda x: x, x))
    found = run(grad(lambda x: guarded(x).sum()))(np.array([[4.0], [-1.0]]))
    assert_close(found, np.array([[0.25], [1.0]]))


def test_a_handle_lives_as_long_as_a_program_uses_it():
    planned = kernel("planned", "()->()", params={"plan": "pointer"})
    library = planned.library
    library.make_plan.restype = ctypes.c_void_p
    plans = ctypes.c_int.in_dll(library, "plans")
    function = jit(
        lambda x: planned(x, plan=foreign.Handle(library.make_plan(), library.free_plan))
    )
    for _ in range(2):
        assert_close(function(X), 2.5 * X)
        gc.collect()
        assert plans.value == 1
    del function
    gc.collect()
    assert plans.value == 0


def test_effects_run_though_their_results_are_unused():
    total, options = ctypes.c_double(), {"signature": "()->()", "params": {"total": "pointer"}}
    wrapper = ferrule.Primitive("wrapper", effect=True)
    wrapper.def_abstract_eval(lambda x, total: x)
    wrapper.def_lowering(kernel("tally", **options))
    handle = foreign.Handle(ctypes.pointer(total))
    for p in (wrapper, kernel("tally", effect=True, **options), kernel("tally", **options)):
        jit(lambda x, p=p: lax.fori_loop(0, 5, lambda i, c: (p(c, total=handle), c)[1], x))(1.0)
    assert total.value == 10


def test_lowerings_by_platform():
    p = ferrule.Primitive("root")
    p.def_abstract_eval(lambda x: x)
    p.def_lowering(lambda x: x * np.nan, platform="cuda")
    p.def_lowering(lambda x: -fnp.sqrt(x))
    assert_close([p(abs(X)), jit(p)(abs(X))], [-np.sqrt(abs(X))] * 2)
    p.def_lowering(kernel("root"), platform="cpu")
    assert_close([p(abs(X)), jit(p)(abs(X))], [np.sqrt(abs(X))] * 2)


@eager_and_compiled
def test_cpp_and_its_exceptions(run):
    source = """
    #include <algorithm>
    #include <cstdint>
    #include <stdexcept>
    extern "C" int sorted(const double *x, double *y, int64_t n, float limit) {
        if (x[0] > limit) throw std::range_error("too large");
        std::partial_sort_copy(x, x + n, y, y + n);
        return 0;
    }"""
    p = foreign.cpp(source, "sorted", "(n)->(n)", params={"limit": "float32"})
    function = run(lambda x: p(x, limit=10))
    with pytest.raises(KernelError, match="sorted threw"):
        function(X + 100)
    assert_close(function(X), np.sort(X))


FORTRAN = """
integer(c_int) function thomas(a, b, c, d, x, w, n) bind(c)
  use iso_c_binding
  integer(c_int64_t), value :: n
  real(c_double) :: a(n), b(n), c(n), d(n), x(n), w(n), pivot
  thomas = 1
  do i = 1, n
    pivot = b(i)
    x(i) = d(i)
    if (i > 1) then
      pivot = pivot - a(i) * w(i - 1)
      x(i) = x(i) - a(i) * x(i - 1)
    end if
    if (pivot == 0) return
    w(i) = c(i) / pivot
    x(i) = x(i) / pivot
  end do
  do i = n - 1, 1, -1
    x(i) = x(i) - w(i) * x(i + 1)
  end do
  thomas = 0
end function
"""


@pytest.mark.skipif(
    not shutil.which("gfortran") and os.environ.get("CI") != "true", reason="needs gfortran"
)
def test_fortran_through_a_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "thomas.f90").write_text(FORTRAN)
    subprocess.run(["gfortran", "-shared", "-fPIC", "thomas.f90", "-o", "thomas.so"], check=True)
    thomas = foreign.library("thomas.so", "thomas", "(n),(n),(n),(n)->(n)", scratch="(n)")
    a, b, c = X[0], X[1] + 5, X[2]
    matrix = np.diag(a[1:], -1) + np.diag(b) + np.diag(c[:-1], 1)
    for run in (thomas, jit(thomas)):
        assert_close(run(a, b, c, X), np.linalg.solve(matrix, X.T).T)
        with pytest.raises(KernelError):
            run(a, 0 * b, c, X)


@pytest.mark.posix
def test_builds_are_cached_by_source_flags_and_headers(tmp_path, monkeypatch):
    folder, log, compiler = tmp_path / "a $b; c", tmp_path / "log", tmp_path / "cc"
    folder.mkdir()
    compiler.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec cc "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", f"{compiler} -DC=100")
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    (folder / "k.c").write_text('#include "k.h"\nint f(double *y) { *y = A + B + C; return 0; }')

    def value_and_builds(a, b):
        (folder / "k.h").write_text(f"#define A {a}")
        value = foreign.c(folder / "k.c", "f", "->()", flags=[f"-DB={b}"])()
        return value.item(), log.read_text().count(f" -c {folder}")

    found = [value_and_builds(*pair) for pair in [(1, 10), (1, 10), (2, 10), (1, 20), (2, 10)]]
    assert found == [(111, 1), (111, 1), (112, 2), (121, 3), (112, 3)]
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(entry.read_bytes()[:500])
    assert value_and_builds(1, 10) == (111, 4)
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(log / "not a folder"))
    assert value_and_builds(1, 10) == (111, 5)


def with_count():
    return kernel("counted", params={"k": "int8"})


MISTAKES = [
    (lambda: foreign.c("int f( {", "f", "->()"), RuntimeError, r"kernel.c:1:\d+: error"),
    (lambda: foreign.c("int g(); int f() { return g(); }", "f", "->()"), OSError, "symbol: g"),
    (lambda: foreign.c("k.c", "f", "->()"), TypeError, "pathlib.Path"),
    (lambda: foreign.cpp("int f() { return 0; }", "f", "->()"), LookupError, 'extern "C"'),
    (lambda: foreign.library("/no/such.so", "f", "->()"), FileNotFoundError, "/no/such.so"),
    (lambda: foreign.library("x", "f", "->()", platform="tpu"), NotImplementedError, "tpu"),
    (lambda: kernel("absent"), LookupError, "no symbol 'absent'"),
    (lambda: kernel("root", flags="-O2"), TypeError, "flags must be a list"),
    (lambda: kernel("root", paralel=True), TypeError, "unexpected keyword .*paralel"),
    (lambda: kernel("root", "(n)->()", aliases={0: 0}), ValueError, "aliases"),
    (lambda: kernel("root", params={"n": "int64"}), ValueError, "both a size"),
    (lambda: kernel("untyped", "()->()", dtype="f4")(X), TypeError, r"float32.*float64.*safely"),
    (lambda: kernel("untyped", "()->()", dtype="int8")(300), OverflowError, "300"),
    (lambda: kernel("root")(X, eps=1), TypeError, r"given \(eps\)"),
    (lambda: with_count()(X), TypeError, r"takes the keywords \(k\)"),
    (lambda: with_count()(X, k=1.5), TypeError, "k of counted is int8"),
    (lambda: with_count()(X, k=300), OverflowError, "300 does not fit"),
    (lambda: jit(lambda k: with_count()(X, k=k))(1), TypeError, "keywords are static"),
    (lambda: kernel("planned", "()->()", params={"p": "pointer"})(X, p=5), TypeError, "Handle"),
    (lambda: foreign.Handle("address"), TypeError, "not an address"),
    (lambda: grad(lambda x: kernel("root")(x)[0])(abs(X[0])), NotImplementedError, "root.*def_vjp"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_missing_compiler_says_so(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(FileNotFoundError, match=r"no-such-compiler.*CXX"):
        foreign.cpp("", "f", "->()")
