"""What a kernel may declare, and the memory that it then gets."""

import functools
import subprocess

import numpy as np
import pytest
from foreign.support import assert_close, normal

import ferrule
from ferrule import foreign, grad, jit, lax, vmap
from ferrule.extend import entry

pytestmark = pytest.mark.slow

X = normal(3, 4)
TYPES = """
#include <stddef.h>
#include <stdint.h>
typedef float real;
typedef double row[2];
struct pair { double first, second; };
struct narrow { float first, second; };
struct plan;
"""
COMPLEX, HANDLE = {"dtype": "complex128"}, {"params": {"p": "pointer"}}
# The declarations are for "(n)->(n)". With each that does not fit comes what the error says.
DECLARATIONS = [
    ("int F(double *x, double *__restrict y, const long n)", {}, None),
    ("unsigned F(const void *x, char *F, size_t n)", {}, None),
    ("long F(const double x[][2], row *y, long long n __attribute__((unused)))", {}, None),
    ("int F(const struct pair *x, double (*y)[2], int64_t n)", COMPLEX, None),
    ("int F(const uint16_t *x, void *y, long n)", {"dtype": "float16"}, None),
    ("int F(const size_t *x, unsigned char *y, long n)", {"dtype": "int64->bool"}, None),
    ("int F(const void *x, void *y, long n, struct plan *p)", HANDLE, None),
    ("int F(const void *x, void *y, long n, int (*p)(int, int))", HANDLE, None),
    ("int F(const void *x, void *y, long n, int k)", {"params": {"k": "bool"}}, None),
    ("int F(const real *x, double *y, long n)", {}, r"operand0 is declared as const float \*\."),
    ("int F(const double *x, float y[][2], long n)", {}, "result0 is declared as float"),
    ("int F(const int64_t *x, double *y, long n)", {}, "operand0 is declared as const int64_t"),
    ("int F(const struct narrow *x, double *y, long n)", {}, "operand0 .* struct"),
    ("int F(double **x, double *y, long n)", {}, "operand0"),
    ("int F(double x, double *y, long n)", {}, r"operand0 is declared as double\."),
    ("int F(const double *x, double *y, int n)", {}, None),
    ("int F(const double *x, double *y, long *n)", {}, None),
    ("int F(const double *x, double *y, double n)", {}, "n is declared as double"),
    ("int F(long n, const double *x, double *y)", {}, "operand0 is declared as int(32|64)_t"),
    ("int F(const double *x, double *y)", {}, "takes 2 arguments, and is given 3"),
    ("int F(const void *x, void *y, long n, float k)", {"params": {"k": "f8"}}, "k .* float"),
    ("int F(const void *x, void *y, long n, int p)", HANDLE, "p is declared as int32_t"),
    ("void F(const double *x, double *y, long n)", {}, None),
    ("float F(const double *x, double *y, long n)", {}, "must return nothing"),
    ("char F(const double *x, double *y, long n)", {}, "must return nothing"),
]
ONLY_IN_C = [
    ("int F(const double _Complex x[static 1], double *restrict y, long n)", COMPLEX, None),
    ("int F(const float _Complex *x, double *y, long n)", COMPLEX, "operand0"),
    ("int F(x, y, n) const double *x; double *y; long n;", {}, None),
    ("int F(x, y, n) const float *x; double *y; long n;", {}, "operand0"),
]
ONLY_IN_CPP = [
    ("auto F(const float *x, double *y, long n)", {}, "operand0"),
    ("int F(const Two<double, 2> *, double &y, long = 1) noexcept", COMPLEX, None),
    ("int F(const Two<float, 2> *x, double *, long)", COMPLEX, "operand0 is declared as const f"),
]
CPP_TYPES = "template <class T, int n> struct Two { typedef T value_type; T parts[n]; };"


@functools.cache
def source_of(language):
    rows = DECLARATIONS + (ONLY_IN_CPP if language == "cpp" else ONLY_IN_C)
    functions = "\n".join(
        f"#define F f{n}\n{text} {{ return {'' if text.startswith('void') else 0}; }}\n#undef F"
        for n, (text, _, _) in enumerate(rows)
    )
    return TYPES + (
        f'{CPP_TYPES}extern "C" {{\n{functions}\n}}' if language == "cpp" else functions
    )


@pytest.mark.parametrize(
    ("language", "number", "text", "options", "complaint"),
    [("c", n, *row) for n, row in enumerate(DECLARATIONS + ONLY_IN_C)]
    + [("cpp", n, *row) for n, row in enumerate(DECLARATIONS + ONLY_IN_CPP)],
)
def test_declarations(language, number, text, options, complaint):
    def define(signature):
        return getattr(foreign, language)(source_of(language), f"f{number}", signature, **options)

    if complaint is None:
        assert define("(n)->(n)").name == f"f{number}"
        return
    both = rf"(?s)test_prototypes.py:\d+: .*calls: +int f{number}\(const .*{complaint}"
    with pytest.raises(TypeError, match=both) as raised:
        define("(n)->(n)")
    assert f"declares: {text.replace('F', f'f{number}')}" in str(raised.value)


def test_the_function_is_told_from_its_namesakes():
    source = r"""
    const char *text = R"x(extern "C" int f(char) { )x", brace = '{';
    struct Solver { int f(int x) { return x; } };
    namespace inner { template <class T> int f(const T *x, T *y) { *y = *x; return 0; } }
    static int f(int x) { return 1'000 * x; }
    namespace outer { extern "C" int f(const float *x, float *y); }
    int outer::f(const float *x, float *y) { return inner::f(x, y); }
    """
    assert foreign.cpp(source, "f", "()->()", dtype="float32")(2.0) == 2
    with pytest.raises(TypeError, match=r"int f\(const float \*x, float \*y\)"):
        foreign.cpp(source, "f", "()->()")


@pytest.mark.parametrize("flags", [["-std=c89", "-Wall", "-Werror"], ["-w", "-flto", "-g", "-s"]])
def test_a_function_in_a_second_source_under_any_flags(tmp_path, flags):
    other = tmp_path / "other.c"
    other.write_bytes(b"\xef\xbb\xbf/* \xe9 */ int f(\r\nfloat *y\r\n) { *y = 1; return 0; }\r\n")
    with pytest.raises(TypeError, match="result0 is declared as float"):
        foreign.c("int f(float *);\n", "f", "->()", flags=[*flags, other])


ACCUMULATING = """
int square(const double *x, double *y, long n) { while (n--) y[n] += x[n] * x[n]; return 0; }
int adjoint(double *x, double *g, double *dx, double *work, long n) {
    while (n--) { work[n] += 2 * g[n]; dx[n] += work[n] * x[n]; SPEND; }
    return 0;
}
"""
RUNS = {"eager": lambda f: f, "compiled": jit, "xla": functools.partial(jit, backend="xla")}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("parallel", [False, True])
def test_an_adjoint_that_adds_to_its_results_and_clears_its_cotangent(run, parallel):
    options = {"flags": ["-DSPEND=g[n] = 0"], "parallel": parallel}
    square = foreign.c(ACCUMULATING, "square", "(n)->(n)", **options)
    adjoint = foreign.c(ACCUMULATING, "adjoint", "(n),(n)->(n)", scratch="(n)", **options)
    square.def_vjp(lambda x: (square(x), lambda g: (adjoint(x, g),)))

    @RUNS[run]
    def everything(x):
        looped = lax.fori_loop(0, 3, lambda _, y: adjoint(y, x[0]), x)
        return vmap(grad(lambda x: square(x).sum()))(x), looped, x

    for x in (X, X, normal(40, 33)):
        assert_close(everything(x), (2 * x, x * (2 * x[0]) ** 3, x.copy()))


def test_sizes_that_are_known_only_at_the_call():
    adjoint = foreign.c(
        ACCUMULATING, "adjoint", "(n),(n)->(n)", scratch="(n)", flags=["-DSPEND=g[n] = 0"]
    )
    f = jit(lambda x: adjoint(x, x[0]), shapes=("b, n",))
    for x in (X, X, normal(2, 50), X[:, :0]):
        assert_close(f(x), 2 * x * x[0])


def test_a_built_library_gets_zeros_too(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-DSPEND=", "-x", "c", "-", "-o", tmp_path / "k.so"]
    subprocess.run(command, input=ACCUMULATING, text=True, check=True)
    square = foreign.library(tmp_path / "k.so", "square", "(n)->(n)")
    assert_close(jit(lambda x: lax.fori_loop(0, 3, lambda _, y: square(y), x))(X), X**8)


def test_a_numba_function_that_adds_into_its_operand():
    import numba

    @ferrule.primitive("(n),(n)->(n)")
    @numba.njit
    def added(total, x):
        for i in range(len(x)):
            total[i] += x[i]
        return total

    assert_close(jit(lambda x: added(np.zeros(4), x))(X), X)


@pytest.mark.parametrize(
    ("language", "statement", "is_copied"),
    [
        ("c", "*y = *x", False),
        ("cpp", "*y = *x", False),
        ("c", "double *alias = x; *alias = 0", True),
        ("c", "*(char *)x = 0", True),
        ("cpp", "double &alias = *x; alias = 0", True),
    ],
)
def test_only_an_operand_that_may_be_written_is_copied(language, statement, is_copied, monkeypatch):
    source = (
        "int f(double *x, double *y, long long *at, long n)"
        f"{{ {statement}; *at = (long long)x; return 0; }}"
    )
    source = 'extern "C" ' * (language == "cpp") + source
    options = {"dtype": "f8->f8,i8", "zeroed": False, "flags": ["-w"]}
    if not is_copied:
        monkeypatch.setattr(entry, "_entry", None)  # with nothing to prepare, the call is direct
    _, addresses = getattr(foreign, language)(source, "f", "(n)->(),()", **options)(X)
    assert np.diff(addresses).tolist() == [0 if is_copied else X[0].nbytes] * 2


def test_scratch_is_as_wide_as_it_is_declared():
    source = """int f(const float *x, float *y, double *a, double *b, long n) {
        for (long i = 0; i < n; i++) a[i] = x[i], b[i] = 1;
        for (long i = 0; i < n; i++) y[i] = a[i] + b[i];
        return 0;
    }"""
    f, x = (
        foreign.c(source, "f", "(n)->(n)", dtype="f4", scratch="(n),(n)"),
        normal(999).astype("f4"),
    )
    assert_close([f(x), jit(f)(x)], [x + 1] * 2)


def test_old_cpp_is_checked():
    source = 'extern "C" int f(const float *x, float *y) { *y = *x; return 0; }'
    with pytest.raises(TypeError, match="does not fit"):
        foreign.cpp(source, "f", "()->()", flags=["-std=c++98"])


def test_a_prototype_that_cannot_be_told_is_refused():
    with pytest.raises(TypeError, match="could not tell the types"):
        foreign.c("struct s; int f(struct s *x, double *y) { return 0; }", "f", "()->()")
