"""XLA's compiler for NVIDIA GPUs turns our modules into machine code. That needs no GPU.

It is given the description of one, and refuses a custom call whose handler it does not know.
"""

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
from xla.running import on_xla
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
def compiled():
    """Gives the program that XLA would run for a function, after all of its passes."""
    jax.config.update("jax_platforms", "cpu")  # or the plugin would look for a driver
    (gpu,) = topologies.get_topology_desc("", "cuda", target_config=H100, topology="1x1x1").devices
    assert runtime.platform(gpu) == "cuda"
    for target in handlers.TARGETS["cuda"]:
        runtime.register_target(target, handlers.address(target), "cuda")

    def compile(function, *arguments):
        text = on_xla(function).lower(*arguments).as_text(platform="cuda")
        options = runtime.compile_options(text, gpu, xla_gpu_autotune_level=0)
        with mlir.make_ir_context():
            executable = gpu.client.compile(ir.Module.parse(text), DeviceList((gpu,)), options)
        program = executable.hlo_modules()[0].to_string()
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
