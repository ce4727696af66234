"""Code for other processors is generated, links, and runs where this one can run it."""

import contextlib
import ctypes
import struct
import sys

import numpy as np
import pytest
from compiler.test_results import WORKLOADS
from fuzz import comparisons, running
from processors import PROCESSORS, RUNNABLE, compiling_for

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule import primitives as prims
from ferrule.backends.cpu.compiler import compile_to_llvm
from ferrule.backends.cpu.library import product_driver
from ferrule.backends.cpu.runtime import pool
from ferrule.backends.llvm import cpython, link
from ferrule.backends.llvm.target import target

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads ELF, and asks glibc")
OTHERS = [name for name in PROCESSORS if name != "host"]
ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
SUPPLIED = {
    "ferrule_parallel",
    "ferrule_took",
    "ferrule_host_function",
    "ferrule_contract",
}
SUPPLIED |= {"_GLOBAL_OFFSET_TABLE_", *cpython._SERVICES}
DTYPES = ["bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "float64", "complex64"]


def assert_links(text):
    """LLVM calls its own runtime library for what a processor lacks, and we do not ship that."""
    elf = link.compile_object(text)
    assert (
        struct.unpack_from("<H", elf, 18)[0]
        == ELF_MACHINES[target().processor.triple.split("-")[0]]
    )
    c_library = ctypes.CDLL("libm.so.6")
    for name in set(link.undefined_symbols(elf)) - SUPPLIED:
        if name.startswith(("ferrule_kernel_", "ferrule_packer_")):
            continue  # which have a test of their own below
        assert hasattr(ctypes.pythonapi if name.startswith("Py") else c_library, name), name


def text_of(function, *arguments):
    return compile_to_llvm(ferrule.make_program(function)(*arguments)).emitted.text


def every_operation(x):
    results = [x.astype(dtype) for dtype in DTYPES if x.dtype.kind != "c"]
    for primitive in dict.fromkeys(
        p for p in vars(prims).values() if isinstance(p, prims.Elementwise)
    ):
        params = {"y": 3} if primitive.name == "integer_pow" else {}
        with contextlib.suppress(TypeError):  # if it does not take this dtype
            results.append(primitive(*[x, x[::-1], x][: primitive.arity], **params))
    assert len(results) > 10
    return results


@pytest.fixture(params=OTHERS)
def name(request):
    with compiling_for(request.param):
        yield request.param


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_the_kernels_of_products_link(name, dtype):
    a = np.ones((300, 300), dtype)
    program = ferrule.make_program(lambda a: (a.T @ a[:, 1:], a @ a[1:].T))(a)
    parts = compile_to_llvm(program).emitted.products
    assert len(parts) >= 4
    for part in parts:
        assert_links(product_driver.module_text(part))


def test_the_check_sees_a_missing_symbol():
    text = "define i128 @f(i128 %a, i128 %b) { %q = sdiv i128 %a, %b ret i128 %q }"
    with pytest.raises(AssertionError, match="__divti3"):
        assert_links(text)


def test_the_runtime_links(name):
    assert_links(pool.module_text(4))
    assert_links(cpython.module_text())


@pytest.mark.parametrize("name", ["sse2", "avx512", "aarch64"], indirect=True)
@pytest.mark.slow
def test_every_operation_links(name):
    for dtype in DTYPES:
        assert_links(text_of(every_operation, np.ones(5000, dtype)))


def test_workloads_link(name):
    for build in list(WORKLOADS.values())[OTHERS.index(name) :: 2 * len(OTHERS)]:
        function, arguments = build(ferrule, xp, lax)
        assert_links(text_of(function, *arguments))


def test_random_programs_link_and_run_if_they_can(name):
    seeds = [seed for seed in range(200) if running.comparison_for(seed) is comparisons.cpu]
    for seed in seeds[OTHERS.index(name) :: len(OTHERS)][:5]:
        case = running.case_for(seed)
        if name in RUNNABLE:
            running.check(case)
        assert_links(text_of(case.function(), *case.draw()))
