"""XLA's compiler for NVIDIA GPUs turns our modules into machine code. That needs no GPU.

It is given the description of one, and refuses a custom call whose handler it does not know.
"""

import functools
import re

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib.xla_client import DeviceList
from linalg.test_values import OURS, evaluate, operands
from primitives.table import ROWS
from science.definitions import CASES
from xla.test_cuda_forms import text_for_cuda
from xla.test_cuda_kernels import X, adding, running_sum
from xla.test_libraries import FACTORISATIONS, SPECIAL, WORKLOADS, draws, transforms
from xla.test_operations import cases_of, in_groups, on_every_case

import ferrule
from ferrule import lax, random
from ferrule import numpy as xp
from ferrule.backends.xla import runtime
from ferrule.backends.xla.custom_calls import handlers
from ferrule.scipy import special

H100 = """
platform_name: "CUDA" device_description_str: "H100" runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 22 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 85000000000 memory_bandwidth: 3350000000000
}
"""


@pytest.fixture(scope="module")
def build():
    """Gives the executable for the text of a module."""
    jax.config.update("jax_platforms", "cpu")  # or the plugin would look for a driver
    (gpu,) = topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x1").devices
    assert runtime.platform(gpu) == "cuda"
    for target in handlers.TARGETS["cuda"]:
        runtime.register_target(target, handlers.address(target), "cuda")

    def compile(text):
        options = runtime.compile_options(text, gpu, xla_gpu_autotune_level=0)
        with mlir.make_ir_context():
            return gpu.client.compile(ir.Module.parse(text), DeviceList((gpu,)), options)

    return compile


@pytest.fixture
def compiled(build):
    """Gives the program that XLA would run for a function, after all of its passes."""

    def compile(function, *arguments):
        program = build(text_for_cuda(function, *arguments)).hlo_modules()[0].to_string()
        assert "is_scheduled=true" in program
        return program

    return compile


def test_custom_calls_keep_their_order_layouts_and_aliases(compiled):
    running, add, k = running_sum(), adding(), np.arange(50, dtype=np.int32)
    sort = ferrule.primitive("(n)->(n)")(np.sort)

    def step(i, y):
        lax.cond(i == 1, lambda: ferrule.debug.print("{}", i), lambda: None)
        return sort(running(add(y, k, scale=0.5, shift=1).T, reverse=True).T)

    def f(x):
        for n in range(6):
            with ferrule.named_scope(f"effect{n}"):
                ferrule.io_callback(print, None, xp.sin(x[: 6 - n]).sum())
        return lax.fori_loop(0, 3, step, x), xp.linalg.eigvals(x[:, :7]), sort(x[:0])

    calls = [line for line in compiled(f, X).splitlines() if " custom-call(" in line]
    assert re.findall(r'op_name="effect(\d)/', "".join(calls)) == list("012345")
    in_place, transposed = (line for line in calls if handlers.ON_STREAM in line)
    assert "output_to_operand_aliasing" in in_place
    layouts = ", ".join(["f64[7,50,3]{2,1,0}"] * 3)  # zeros for its result and scratch come first
    assert f"operand_layout_constraints={{{layouts}}}" in transposed


def blank(dtype, *shape):
    return np.broadcast_to(np.zeros((), dtype), shape)


def few_writes(xp, lax, x, indices):
    return lax.scan(lambda x, i: (x.at[i].set(x[i] + 1), None), x, indices)[0]


def layer_gradient(xp, lax, x, kernel):
    grad = ferrule.grad if xp is ferrule.numpy else jax.grad
    return grad(lambda *given: xp.tanh(layer(xp, lax, *given)).sum(), (0, 1))(x, kernel)


def layer(xp, lax, x, kernel):
    return lax.conv(x, kernel, (1, 1), "SAME", precision="highest")


SQUARE, MANY = blank("f8", 2048, 2048), blank("c16", 10**6)
SCATTERED = MANY, blank("i8", 10**6), MANY
IMAGES = blank("f4", 64, 64, 128, 128), blank("f4", 64, 64, 3, 3)
HALVES, SINGLES = ([blank(dtype, 4096, 4096)] * 2 for dtype in ("f2", "f4"))
# Each has its operands, and what the optimised program must hold.
BESIDE_JAX = {
    "cholesky": (lambda xp, lax, a: xp.linalg.cholesky(a), [SQUARE], "cusolver_potrf"),
    "solve": (lambda xp, lax, a, b: xp.linalg.solve(a, b), [SQUARE, SQUARE[0]], "cusolver_getrf"),
    "qr": (lambda xp, lax, a: xp.linalg.qr(a), [SQUARE], "cusolver_orgqr"),
    "eigh": (lambda xp, lax, a: xp.linalg.eigh(a), [SQUARE[:1024, :1024]], "cusolver_syevd"),
    "svd": (lambda xp, lax, a: xp.linalg.svd(a), [SQUARE], "cusolver_gesvd_"),
    "svd of a stack": (
        lambda xp, lax, a: xp.linalg.svd(a),
        [blank("c8", 4096, 16, 16)],
        "cusolver_gesvdj",
    ),
    "complex scatter-add": (lambda xp, lax, x, i, y: x.at[i].add(y), SCATTERED, " scatter("),
    "few writes": (few_writes, [blank("f8", 10**8), blank("i8", 100, 4)], " scatter("),
    "float16 product": (lambda xp, lax, a, b: a @ b, HALVES, "gemm"),
    "float16 into float32": (
        lambda xp, lax, a, b: xp.matmul(a, b, preferred_element_type="f4"),
        HALVES,
        "gemm",
    ),
    "rounded product": (
        lambda xp, lax, a, b: xp.matmul(a, b, precision="default"),
        SINGLES,
        "gemm",
    ),
    "convolution": (layer, IMAGES, "__cudnn$conv"),
    "convolution's gradient": (layer_gradient, IMAGES, "__cudnn$conv"),
    "float16 convolution": (layer, [blank("f2", *x.shape) for x in IMAGES], "__cudnn$conv"),
    "top_k": (lambda xp, lax, x: lax.top_k(x, 8), [blank("f4", 64, 10**5)], " sort("),
    "top_k of float64": (lambda xp, lax, x: lax.top_k(x, 8), [blank("f8", 64, 10**5)], " sort("),
}
# Where JAX needs next to nothing. Each scalar of the checks' status takes 256 bytes. `top_k` keeps
# NumPy's order of NaN and zeros, which XLA's own kernel does not, for a twentieth of its operand.
ALLOWED_BYTES = {"few writes": 2048, "top_k": 64 * 10**5 * 4 // 20}


@pytest.mark.parametrize("name", BESIDE_JAX)
def test_loops_and_memory_beside_jax(build, name):
    function, arguments, expected = BESIDE_JAX[name]
    with jax.enable_x64(True):
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments]
        traced = jax.jit(functools.partial(function, jax.numpy, jax.lax)).trace(*types)
        peer = traced.lower(lowering_platforms=("cuda",)).as_text()
    built = build(text_for_cuda(functools.partial(function, xp, lax), *arguments)), build(peer)
    ours, theirs = (each.hlo_modules()[0].to_string() for each in built)
    needed, peers = (each.get_compiled_memory_stats().temp_size_in_bytes for each in built)
    loops, their_loops = ours.count(" while("), theirs.count(" while(")
    print(f"{name}: {loops} loops and {needed} bytes; JAX has {their_loops} and {peers}")
    assert expected in ours
    assert loops <= their_loops
    assert needed <= max(2 * peers, ALLOWED_BYTES.get(name, 0))
    if expected == "gemm":
        assert "highest" not in ours


def test_products_keep_full_precision_by_default(compiled):
    program = compiled(xp.matmul, *SINGLES)
    assert "highest" in program.lower()


@pytest.mark.parametrize("case", CASES)
def test_science_kernels(compiled, case):
    routine, _, arguments = CASES[case]
    assert handlers.ON_STREAM in compiled(routine, *arguments)


LIBRARIES = {
    "factorisations": (evaluate(FACTORISATIONS, OURS), operands(7, "c16", 0)),
    "Fourier transforms": (transforms, np.ones((3, 2, 5, 4))),
    "random numbers": (draws, random.key(0)),
    "special functions": (
        lambda points: [getattr(special, name)(*x) for name, x in points.items()],
        {name: [x[:4] for x in points] for name, points in SPECIAL.items()},
    ),
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_libraries_need_no_host(compiled, name):
    assert handlers.WITH_COPIES not in compiled(*LIBRARIES[name])


@pytest.mark.parametrize("rows", **in_groups(ROWS))
def test_operations(compiled, rows):
    compiled(on_every_case(rows), list(map(cases_of, rows)))


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads(compiled, name):
    function, arguments = WORKLOADS[name](ferrule, xp, lax)
    assert handlers.WITH_COPIES not in compiled(function, *arguments)
