"""The prototypes that CUDA source may declare, and the files on which its build depends."""

import pytest

from ferrule import foreign


def define(source, symbol="f", **options):
    return foreign.cuda(source, symbol, "()->()", launch=lambda batch: (batch, 1), **options)


@pytest.mark.parametrize(
    ("arguments", "dtype", "complaint"),
    [
        ("size_t batch, const void *x, double *__restrict__ y", "float64", None),
        ("long batch, const float2 *x, float (*y)[2]", "complex64", None),
        ("long batch, const float *x, double *y", "float64", r"operand0 .* const float \*\."),
        ("long batch, const double *x, float2 *y", "float64", r"result0 .* float \*\."),
        ("const double *x, double *y, long batch", "float64", "batch is declared as const double"),
    ],
)
def test_declarations(arguments, dtype, complaint):
    source = f'extern "C" __global__ void f({arguments}) {{}}'
    if complaint is None:
        assert define(source, dtype=dtype).cubin()
        return
    with pytest.raises(TypeError, match=rf"(?s)calls: +void f\(int64_t.*declares: .*{complaint}"):
        define(source, dtype=dtype)


def test_a_template_and_a_kernel_in_a_namespace():
    source = """template <class T> __global__ void f(long batch, const T *x, T *y) {}
    namespace hidden { extern "C" __global__ void g(BATCH batch, const double *x, double *y) {} }"""
    assert define(source, "g", flags=["-DBATCH=long"]).cubin()
    for symbol in ("f<float>", "g"):
        with pytest.raises(TypeError, match="does not fit"):
            define(source, symbol, flags=["-DBATCH=int"])


@pytest.mark.parametrize(
    "line",
    [
        '\ufeff#include "k.h"\r\n',
        '/* first */ # /* second */ include \\\n "k.h"\n',
        '#if __has_include("k.h")\n#define K 2\n#endif\n',
    ],
)
def test_a_header_is_seen_however_it_is_named(tmp_path, line):
    file, (first, second) = tmp_path / "k.cu", (tmp_path / "k.h", tmp_path / "other" / "k.h")
    kernel = 'extern "C" __global__ void f(long batch, const double *x, double *y) { *y = K; }'
    file.write_bytes(f"{line}#ifndef K\n#define K 1\n#endif\n{kernel}".encode())
    second.parent.mkdir()
    if "__has" not in line:
        second.write_text("#define K 1")
    before = define(file, flags=[f"-I{second.parent}"]).cubin()
    first.write_text("#define K 2")
    assert define(file, flags=[f"-I{second.parent}"]).cubin() != before
