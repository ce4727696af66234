"""`derivatives="source"`: programs equal the routines as compiled, and have their derivatives."""

import ctypes
import functools
import os

import numpy as np
import pytest
from foreign.routines import ROUTINES
from foreign.support import assert_close, eager_and_compiled, normal
from fuzz import c_routines

import ferrule
from ferrule import KernelError, foreign, grad, hessian, jacfwd, jit, vmap
from ferrule.foreign import reading
from ferrule.testing import check_grads, check_primitive

QUICK = ("peng_robinson", "searho")
each_routine = pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in ROUTINES]
)
HEADERS = "".join(f"#include <{x}.h>\n" for x in ("assert", "math", "stdio", "stdlib", "string"))


def partly_slow(rows, quick):
    marks = [()] * quick + [pytest.mark.slow] * (len(rows) - quick)
    return [pytest.param(*row, marks=marks[n], id=str(n)) for n, row in enumerate(rows)]


@functools.cache
def kernel(name):
    routine = ROUTINES[name]
    return functools.partial(routine.define(name, derivatives="source"), **routine.params)


def c(text, signature="()->()", **options):
    """The text starts at line 6."""
    return foreign.c(HEADERS + text, "f", signature, derivatives="source", **options)


@each_routine
def test_the_program_equals_the_routine(name):
    # Short loops are unrolled, and long ones stay loops.
    for n in (4, 30) if "n" in ROUTINES[name].signature else (4,):
        operands = ROUTINES[name].sample(n)
        assert_close(jit(kernel(name))(*operands), kernel(name)(*operands))


@each_routine
def test_derivatives_to_second_order(name):
    n = 40 if name in ("thomas", "limited_flux", "rates") else 3
    modes = ("fwd", "rev") if name in (*QUICK, "thomas", "kepler") else ("rev",)
    check_grads(kernel(name), ROUTINES[name].sample(n), order=2, modes=modes)


@pytest.mark.parametrize("name", ["peng_robinson", pytest.param("kepler", marks=pytest.mark.slow)])
def test_batches_and_xla(name):
    f = kernel(name)
    operands = list(
        map(np.stack, zip(*(ROUTINES[name].sample(0, k) for k in range(5)), strict=True))
    )
    assert_close(jit(vmap(f))(*operands), f(*operands))
    assert_close(jit(f, backend="xla")(*operands), f(*operands))


@pytest.mark.slow
def test_the_checker_compares_the_routine_with_its_program():
    source = "double f(double x) {\n#ifdef __clang__\nx += SLIP;\n#endif\nreturn x * x; }"
    check_primitive(c(source, flags=["-DSLIP=0"]), 1.5)
    if "clang" not in os.environ.get("CC", ""):
        with pytest.raises(AssertionError, match="def_lowering"):
            check_primitive(c(source, flags=["-DSLIP=1"]), 1.5)


@pytest.mark.parametrize(
    ("name", "n", "scans", "whiles"),
    [("limited_flux", 100, 1, 0), ("heat_stencil", 100, 2, 0), ("mass_action", 0, 0, 0)],
)
def test_loops_are_counted_and_their_indices_need_no_check(name, n, scans, whiles):
    lowering = functools.partial(kernel(name).func.lowerings[None], **ROUTINES[name].params)
    text = str(ferrule.make_program(lowering)(*ROUTINES[name].sample(n)))
    assert [text.count(f"= {x}(") for x in ("scan", "while", "cond", "check_bounds")] == [
        scans,
        whiles,
        0,
        0,
    ]


@pytest.mark.slow
def test_sizes_that_are_known_only_at_the_call():
    f = jit(grad(lambda u: kernel("heat_stencil")(u).sum()), shapes=("m, n",))
    for u in (normal(4, 5), normal(6, 3)):
        assert_close(f(u), grad(lambda u: kernel("heat_stencil")(u).sum())(u))


# Each has its value and its first two derivatives at a point.
EXACT = [
    # The shortcut has no slope, and the general path has.
    ("double f(double x) { return x == 2 ? 8 : x * x * x; }", 2.0, (8, 12, 12)),
    # The side that is not taken is NaN, and so are its derivatives.
    ("double f(double x) { return x > 0 ? sqrt(x) * log(x) : x * x; }", -3.0, (9, -6, 2)),
    ("double f(double x) { return fmax(x * x, NAN) + (x != x) + !(x < NAN); }", 3.0, (10, 6, 2)),
    (
        "double f(double x) { return x * (-7 / (int)x) + -7 % (int)x + signbit(x); }",
        2.5,
        (-8.5, -3, 0),
    ),
    (
        "double f(double x) { int e; double m = frexp(x, &e); return ldexp(m * m, e); }",
        6.0,
        (4.5, 1.5, 0.25),
    ),
    ("double f(double x) { static double w[2]; w[1] = x; return w[1] * x; }", 3.0, (9, 6, 2)),
    (
        "typedef struct { float v; int k; } S; static S g(S s) { s.v *= s.k; return s; }\n"
        "double f(double x) { return g((S){x, 3}).v * x; }",
        2.0,
        (12, 12, 6),
    ),
    (
        "double f(double x) { struct { int n; double v[3]; int k; } s = {2, {1, x, x * x}, 7};\n"
        "return s.v[(int)x] * s.n + s.k; }",
        2.5,
        (19.5, 10, 4),
    ),
    (
        "static double cube(double x) { return x * x * x; }\n"
        "double f(double x) { double (*g)(double) = x > 0 ? cube : exp; return g(x); }",
        2.0,
        (8, 12, 12),
    ),
]


@pytest.mark.parametrize(("source", "x", "expected"), partly_slow(EXACT, 2))
def test_the_languages_meaning(source, x, expected):
    f = c(source)
    assert_close(jit(lambda x: (f(x), grad(f)(x), hessian(f)(x)))(x), tuple(map(float, expected)))


NAN = np.nan
TIES = [
    ("return x == 0 ? 1 : sin(x) / x;", (1, 0, NAN)),
    ("return x == 0 ? 1 : expm1(x) / x;", (1, NAN, NAN)),
    ("return fabs(x) > 0 ? 3 * x : 0;", (0, NAN, NAN)),
    ("return x < 0 ? 2 * x : x > 0 ? 2 * x : 0;", (0, NAN, NAN)),
    ("return fabs(x) > 0 ? sin(x) / x : 1;", (1, 0, NAN)),
    ("return x * x + sin(x) * sin(x) > 0 ? x : 0;", (0, NAN, NAN)),
    ("return x * x == 0 ? 0 : x;", (0, NAN, NAN)),
    ("return x == 0 ? 5 : x;", (5, NAN, NAN)),
    ("return x > 0 ? x * x : 0;", (0, 0, 0)),
    ("double s = 1, t = x + 1, o; int k = 1;"
     "do { o = s; s += t; t *= (x + 1) / ++k; } while (s != o); return s;", (np.e,) * 3),
    ("double r = 1, o; do { o = r; r = (r + (x + 4) / r) / 2; } while (r != o); return r;",
     (2, 1 / 4, -1 / 32)),
]  # fmt: skip


@pytest.mark.parametrize(("body", "expected"), partly_slow(TIES, 2))
def test_an_equality_gives_the_true_derivative_or_nan(body, expected):
    f = c(f"double f(double x) {{ {body} }}")
    found = jit(lambda x: (f(x), grad(f)(x), hessian(f)(x), jacfwd(f)(x)))(0.0)
    np.testing.assert_allclose(found, (*expected, expected[1]), rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("n", [3, 40])
def test_the_shortcuts_of_blas(n):
    source = """void f(double a, const double *x, double *y, int n) {
        if (n <= 0 || a == 0) return;
        for (int i = 0; i < n; i++) if (x[i] != 0) y[i] += a * x[i];
    }"""
    f, x = c(source, "(),(n)->(n)"), np.arange(1.0, n + 1)

    def total(a, x):
        return f(a, x).sum()

    a = np.array([0.0, 2.0])
    both = jit(vmap(grad(total, (0, 1)), (0, None)))(a, x)
    assert_close(both, (np.full(2, x.sum()), np.outer(a, np.ones(n))))
    assert_close(jacfwd(grad(total), 1)(0.0, x), np.ones(n))
    assert np.isnan(jacfwd(grad(total, 1))(0.0, x)).all()
    x[1] = 0
    by_a, by_x = grad(total, (0, 1))(2.0, x)
    assert by_a == jacfwd(total)(2.0, x) == x.sum()
    np.testing.assert_array_equal(by_x, np.where(x == 0, NAN, 2))


@pytest.mark.slow
def test_a_switch_keeps_its_own_slopes_where_both_paths_agree():
    f = c("double f(double k, double x) { return k == 1 ? x : x * x; }", "(),()->()")
    assert grad(f, 1)(1.0, 3.0) == grad(f, 1)(1.0, 1.0) == 1
    assert_close(grad(f, (0, 1))(1.0, 1.0), (0.0, 1.0))
    np.testing.assert_array_equal(grad(f, (0, 1))(1.0, 3.0), (NAN, 1))


def test_a_global_that_was_read_cannot_be_changed():
    source = "double k = 2; double f(double x) { return k * x; }"
    read, compiled = c(source), foreign.c(HEADERS + source, "f", "()->()")
    ctypes.c_double.in_dll(compiled.library, "k").value = 5
    assert (compiled(1.0), read(1.0)) == (5, 2)
    with pytest.raises(AttributeError, match="the global k is read as a constant"):
        _ = read.library


@pytest.mark.slow
def test_rows_of_pointers_and_other_dtypes():
    source = """
    void f(const double _Complex *z, const unsigned char *k, _Bool *big, double *y, int n) {
        double **rows = malloc(n * sizeof *rows);
        for (int i = 0; i < n; i++) rows[i] = (double *)(z + i);
        for (int i = 0; i < n; i++) y[i] = rows[i][1] * k[i], big[i] = k[i] > 127;
        free(rows);
    }"""
    f = c(source, "(n),(n)->(n),(n)", dtype="c16,u1->bool,f8")
    z, k = normal(30) * (1 + 2j), np.arange(113, 143, dtype=np.uint8)
    assert_close(jit(f)(z, k), [k > 127, z.imag * k])


REFUSED = [
    ("double g(double);\ndouble f(double x) { return g(x); }", "7: the external function g"),
    ("double f(double x) {\nreturn x < 1 ? x : f(x / 2); }", "7: f calls itself"),
    ('double f(double x) {\nprintf("%g", x); return x; }', "7: input and output.*printf"),
    ("double f(double x) { static double s;\nreturn s += x; }", "7: s keeps state"),
    ("double k = 1; void set(double *p) { *p = 2; } void init(void) { set(&k); }\n"
     "double f(double x) { return k * x; }", "7: k keeps state"),
    ("double f(double x) { union { double d; long i; } u = {x};\nu.i += 1; return u.d; }",
     "7: a cast or a union"),
    ("double f(double x) { if (x > 1) goto in;\nwhile (x < 9) { x *= 2; in: x += 1; } return x; }",
     "7: a goto leads into"),
    ("double f(double x) {\nreturn (long double)x * x; }", "7: .*long double"),
    ("double f(double x) { double y;\nreturn x * y; }", "7: a variable is used before"),
    ("double f(double x) { int n = x;\ndouble w[n]; w[0] = x; return w[0]; }",
     "7: the size of an array"),
]  # fmt: skip


@pytest.mark.parametrize(("source", "message"), partly_slow(REFUSED, 4))
def test_what_cannot_be_read_is_named_with_its_line(source, message):
    with pytest.raises(NotImplementedError, match=rf"test_source.py:\d+: kernel\.c:{message}"):
        c(source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("print *, x\ny = x", "3: input and output"),
        ("real(8) :: last = 0\ny = last; last = x", "4: last keeps state"),
        ("real(8) :: g\ncommon /c/ g\ny = g * x", "5: c keeps state"),
        ("y = transfer(transfer(x, 1_8) + 1, y)", "3: a cast or a union"),
    ],
)
def test_fortran_that_cannot_be_read(statements, message):
    source = f"subroutine f(x, y)\nreal(8) :: x, y\n{statements}\nend"
    with pytest.raises(NotImplementedError, match=rf"kernel\.f90:{message}"):
        foreign.fortran(source, "f", "()->()", derivatives="source")


@eager_and_compiled
def test_failures_raise_and_never_crash(run):
    source = """int f(const double *x, const int *k, double *y, double *w, int n) {
        assert(*x != 9);
        if (*x < 0) return -3;
        w[k[1]] = 1;
        *y = x[k[0]] * (6 / k[2]);
        return 0;
    }"""
    f = c(source, "(n),(3)->()", dtype="f8,i4->f8", scratch="(n)")
    for g in (run(f), run(grad(f))):
        g(np.ones(4), np.int32([3, 3, 1]))
        for first, k, error, message in [
            (1, [4, 0, 1], IndexError, r"kernel\.c:10: element 4, .* in0, which holds 4"),
            (1, [-1, 0, 1], IndexError, "element -1"),
            (1, [0, 10**9, 1], IndexError, r"kernel\.c:9: .* work0"),
            (1, [0, 0, 0], ZeroDivisionError, r"kernel\.c:10"),
            (-1, [99, 99, 0], KernelError, "status -3"),
            (9, [0, 0, 1], KernelError, r"stopped the program at kernel\.c:7"),
        ]:
            with pytest.raises(error, match=message):
                g(np.full(4, first, float), np.int32(k))


@pytest.mark.parametrize("n", [3, 50])
def test_a_loop_that_runs_past_the_end(n):
    source = (
        "void f(const double *x, double *y, int n) { for (int i = 0; i <= n; i++) *y += x[i]; }"
    )
    with pytest.raises(IndexError, match=f"element {n}, "):
        c(source, "(n)->()")(np.ones(n))


@pytest.mark.slow
def test_what_was_read_is_cached_until_a_header_changes(tmp_path, monkeypatch):
    readings = []
    monkeypatch.setattr(
        reading.llvm, "joined", lambda x, f=reading.llvm.joined: readings.append(1) or f(x)
    )
    for factor in (2, 2, 3):
        (tmp_path / "k.h").write_text(f"#define K {factor}")
        f = c('#include "k.h"\ndouble f(double x) { return K * x; }', flags=["-I", tmp_path])
        assert grad(f)(1.0) == factor
    assert len(readings) == 2


def test_a_missing_reader_names_the_install_command(monkeypatch):
    monkeypatch.setattr(reading, "find_llvm_compiler", lambda language: None)
    monkeypatch.setenv("CC", "cc")
    with pytest.raises(FileNotFoundError, match=r"apt install clang.*extra `clang`"):
        c("double f(double x) { return x; }")


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 24), marks=pytest.mark.slow)])
def test_random_routines(seeds):
    assert list(c_routines.mismatches(seeds)) == []


DERIVED_TYPES = """
module types
  type :: field
    real(8), allocatable :: u(:), unused(:)
  end type
  type :: state
    type(field) :: inner
  end type
  type :: particle
    real(8) :: mass = 2, speed
  end type
contains
  subroutine copied(x, y)
    real(8) :: x(3), y
    type(state) :: a, b
    a%inner%u = x
    b = a
    b%inner%u(1) = 10
    y = sum(a%inner%u) + sum(b%inner%u)
  end subroutine
  subroutine defaults(x, y)
    real(8) :: x(3), y
    type(particle), allocatable :: p(:)
    allocate(p(3))
    p%speed = x
    y = p(int(x(2)))%mass * p(3)%speed
  end subroutine
end module
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value", "gradient"), [("copied", 21, [1, 2, 2]), ("defaults", 6, [0, 0, 2])]
)
def test_derived_types_are_copied_deeply_and_allocated_with_defaults(name, value, gradient):
    f = foreign.fortran(DERIVED_TYPES, name, "(3)->()", derivatives="source")
    found = jit(ferrule.value_and_grad(f))(np.array([1.0, 2.0, 3.0]))
    assert (found[0], found[1].tolist()) == (value, gradient)


FINAL = """
module guards
  real(8) :: total
  type :: guard
    real(8) :: amount
  contains
    final :: settle
  end type
contains
  subroutine settle(g)
    type(guard), intent(inout) :: g
    total = total + g%amount
  end subroutine
  subroutine scoped(x)
    real(8) :: x
    type(guard) :: g
    g%amount = x
  end subroutine
  subroutine settled(x, y)
    real(8) :: x, y
    total = 0
    call scoped(x)
    y = total
  end subroutine
end module
"""


@pytest.mark.slow
def test_a_final_procedure_is_not_passed_over():
    with pytest.raises(NotImplementedError, match="final procedure"):
        grad(foreign.fortran(FINAL, "settled", "()->()", derivatives="source"))(1.0)
