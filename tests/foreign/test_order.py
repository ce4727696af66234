"""Routines as they are found: any order of arguments, by value or by reference, in Fortran too."""

import inspect
import shutil
import subprocess

import numpy as np
import pytest
from foreign.support import assert_close, normal

from ferrule import KernelError, foreign, jit
from ferrule.foreign.building import FORTRAN, find_llvm_compiler

X, A = normal(4, 3), normal(2, 3, seed=1)
C = """
void eos(double rho, double t, const double *c, double *p, double *e, int *status) {
    *p = rho * t * c[0], *e = c[1] * t + c[2];
    if (rho < 0) *status = 7;
}
void axpy(int *n, double *a, double *x, short stride, double *y) {
    for (int i = 0; i < *n; i++) y[i] += *a * x[i * stride];
}
float weigh(unsigned char k, float x, const float *eps) { return k * x + *eps; }
int count(const double *x, unsigned n) { int k = 0; while (n--) k += x[n] > 0; return k; }
double square(double x) { return x * x; }
long long wide(const double *x, double *y) { return 1LL << 32; }
void tiny(const double *x, double *y, signed char n) { *y = n; }
"""


@pytest.mark.parametrize("language", ["c", pytest.param("cpp", marks=pytest.mark.slow)])
def test_c_routines(language):
    def define(*arguments, **options):
        source = f'extern "C" {{{C}}}' if language == "cpp" else C
        return getattr(foreign, language)(source, *arguments, **options)

    eos = define("eos", "(),(),(3)->(),()", order="in0, in1, in2, out0, out1, status")
    axpy = define("axpy", "(),(n),(n)->(n)", order="n, in0, in1, 1, in2", aliases={0: 2})
    weigh = define(
        "weigh", "(),()->()", order="in1, in0, eps", dtype="f4,u1->f4", params={"eps": "f4"}
    )
    count = define("count", "(n)->()", order="in0, n", dtype="f8->i4")

    def everything(x):
        weighed = weigh(x[0, 0].astype("f4"), np.uint8(200), eps=0.5)
        return *eos(abs(x[:, 0]), 2.0, x), axpy(2.0, x, x[0]), weighed, count(x)

    expected = (
        2 * abs(X[:, 0]) * X[:, 0],
        2 * X[:, 1] + X[:, 2],
        2 * X + X[0],
        np.float32(200) * np.float32(X[0, 0]) + np.float32(0.5),
        np.sum(X > 0, axis=1, dtype="i4"),
    )
    assert_close(jit(everything)(X), expected, rtol=1e-6)
    with pytest.raises(KernelError) as raised:
        eos(-1.0, 1.0, X[0])
    assert raised.value.status == 7


def test_results_statuses_and_sizes_at_their_limits():
    assert foreign.c(C, "square", "()->()")(3.0) == 9
    with pytest.raises(KernelError):
        foreign.c(C, "wide", "()->()")(1.0)
    tiny = foreign.c(C, "tiny", "(n)->()")
    assert tiny(np.ones(127)) == 127
    with pytest.raises(OverflowError, match="n as int8, in which 128"):
        tiny(np.ones(128))
    with pytest.raises(ValueError, match="int8, in which n does not fit"):
        jit(tiny, shapes=("n",))(np.ones(128))


def test_several_sources_and_a_library(tmp_path):
    (tmp_path / "half.h").write_text("double half(double);")
    (tmp_path / "half.c").write_text("double half(double x) { return x / 2; }")
    main = '#include "half.h"\nvoid f(double *y, double *x, int *s) { *y = half(*x); *s = *x < 0; }'
    order = "out0, in0, status"
    assert foreign.c([main, tmp_path / "half.c"], "f", "()->()", order=order)(3.0) == 1.5
    (tmp_path / "main.c").write_text(main)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "main.c", "half.c", "-o", "f.so"], cwd=tmp_path, check=True
    )
    f = foreign.library(tmp_path / "f.so", "f", "()->()", order=order)
    assert f(3.0) == 1.5
    with pytest.raises(KernelError):
        f(-1.0)


@pytest.mark.parametrize(
    ("order", "error", "message"),
    [
        ("in0, in1, in2, out0, out1, info", ValueError, "has 'info'.* in0, in1, in2, out0, out1 a"),
        ("in0, in2, out0, out1, status", ValueError, "leaves out in1"),
        ("in0, in1, in2, out0, out0, status", ValueError, "out0 twice"),
        (["in0"], ValueError, "is not text"),
        ("in2, in1, in0, out0, out1, status", TypeError, "operand2 is declared as double\\."),
        ("in0, in1, in2, out0, status, out1", TypeError, "status is declared as double \\*"),
        ("in0, in1, in2, out0, out1", TypeError, "takes 6 arguments, and is given 5"),
        ("in0, in1, in2, out0, in2, status", TypeError, "result1 is not among the arguments"),
    ],
)
def test_a_wrong_order(order, error, message):
    with pytest.raises(error, match=message):
        foreign.c(C, "eos", "(),(),(3)->(),()", order=order)


@pytest.mark.parametrize("define", [foreign.c, foreign.cpp, foreign.fortran, foreign.library])
def test_the_options_are_in_the_signature(define):
    parameters = inspect.signature(define).parameters
    assert {"order", "derivatives", "dtype", "params", "scratch", "aliases"} <= parameters.keys()
    options = [x for x in parameters.values() if x.kind == x.KEYWORD_ONLY and x.name != "platform"]
    assert all(f"`{x.name}`" in foreign.c.__doc__ for x in options)


FIXED = """\
C     Y = A X, OR ITS NEGATIVE
      SUBROUTINE MATVEC(SIGN, M, N, A, X, Y,
     &                  INFO)
      IMPLICIT DOUBLE PRECISION (A-H,O-Z)
      CHARACTER SIGN
      DIMENSION A(N,*), X(1), Y(M)
      IF (X(1) .GT. 100) INFO = 3
      DO 10 I = 1, M
      DO 10 J = 1, N
   10 Y(I) = Y(I) + A(J,I) * X(J)
      IF (SIGN .EQ. 'N') Y = -Y
      X(1) = 0
      END
"""
KINDS = "module kinds\n integer, parameter :: dp = kind(1d0)\nend module\n"
FREE = """
module shapes
  use kinds
contains
  function row_sums(a, scale, twice, unused) result(total)
    real(dp), intent(in) :: a(:, :)
    real(dp), value :: scale
    logical, intent(in) :: twice
    integer, optional :: unused
    real(dp) :: total(size(a, 2))
    total = scale * sum(a, 1) * merge(2, 1, twice)
  end function
  subroutine fixed(a, y)
    real(dp) :: a(3, 2), y
    y = a(3, 1)
  end subroutine
end module
real function half(x) bind(c, name="Half")
  real, value :: x
  half = x / 2
end function
"""


@pytest.mark.parametrize("compiler", ["gfortran", pytest.param("flang", marks=pytest.mark.slow)])
def test_fortran_routines(compiler, monkeypatch, tmp_path):
    found = find_llvm_compiler(FORTRAN) if compiler == "flang" else [shutil.which(compiler)]
    monkeypatch.setenv("FC", (found and found[0]) or compiler)
    monkeypatch.chdir(tmp_path)
    order = "'N', m, n, in0, in1, out0, status"
    matvec = foreign.fortran(FIXED, "MATVEC", "(m,n),(n)->(m)", order=order)
    # The routine overwrites its operand, which the other items of the batch share.
    assert_close(jit(matvec)(np.stack([A, A]), X[0]), -np.stack([A @ X[0]] * 2))
    with pytest.raises(KernelError, match="status 3"):
        matvec(A, np.full(3, 101.0))
    options = {"order": "in0, in1, twice", "params": {"twice": "bool"}}
    sums = foreign.fortran([FREE, KINDS], "row_sums", "(m,n),()->(m)", **options)
    assert_close(jit(lambda x: sums(x, 3.0, twice=True), shapes=("m, n",))(X), 6 * X.sum(1))
    assert foreign.fortran(KINDS + FREE, "Half", "()->()", dtype="f4")(3.0) == 1.5
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("symbol", "signature", "error", "message"),
    [
        ("half", "()->()", TypeError, r"declares: real\(4\) function half\(real\(4\) x\)"),
        ("fixed", "(3,2)->()", TypeError, r"operand0 is declared as real\(8\) a\(3,2\)"),
        ("fixed", "(2,3)->(2)", TypeError, r"result0 is declared as real\(8\) y\."),
        ("absent", "->()", LookupError, "shapes.fixed"),
    ],
)
def test_a_fortran_interface_is_checked(symbol, signature, error, message):
    with pytest.raises(error, match=message):
        foreign.fortran(KINDS + FREE, symbol, signature)


def test_fortran_that_does_not_compile_is_reported_in_its_own_form():
    with pytest.raises(RuntimeError, match=r"kernel\.f:11"):
        foreign.fortran(FIXED.replace("-Y", "-"), "matvec", "->()")


def test_an_operand_in_a_namelist_is_copied_before_it_is_written():
    source = """
    subroutine f(x, y)
      real(8) :: x(2), y
      namelist /settings/ x
      x = 2 * x
      y = sum(x)
    end subroutine
    """
    x = np.array([1.0, 2.0])
    f = foreign.fortran(source, "f", "(2)->()")
    assert jit(lambda x: f(x) + f(x + 0) + x.sum())(x) == 15
    assert x.tolist() == [1, 2]
