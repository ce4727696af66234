"""The CUDA kernels compile, and their source, run on the host, gives the right numbers.

The stand-in driver builds each kernel as C++ and runs its threads one after another, so these
tests also cover the layouts and the launch sizes. tests/gpu/test_science.py does it on a GPU.
"""

import pytest
from science import on_cuda
from science.definitions import FULLEST
from xla.recording_driver import recording_driver  # noqa: F401

from ferrule.lax import tridiagonal
from ferrule.science import advection, spiking

KERNELS = {
    "lif_forward": spiking.forward_kernel,
    "lif_tangent": spiking.tangent_kernel,
    "lif_backward": spiking.backward_kernel,
    "superbee": advection.cuda_kernel,
    "tridiagonal": tridiagonal.cuda_kernel,
}


@pytest.fixture
def launched(recording_driver):  # noqa: F811
    return lambda: {launch.symbol for launch in recording_driver.launches}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_compiles(name):
    cubin = KERNELS[name]().cubin("sm_90")
    assert cubin.startswith(b"\x7fELF")
    assert f"{name}_f32".encode() in cubin and f"{name}_f64".encode() in cubin


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", FULLEST)
def test_kernels_match_the_definitions(case, dtype, launched):
    on_cuda.check_case(case, dtype, ["jvp", "grad"])
    assert launched() == {f"{k}_f{dtype[-2:]}" for k in KERNELS if k.startswith(case.split()[0])}


@pytest.mark.parametrize("check", on_cuda.CHECKS)
@pytest.mark.slow
def test_kernels_on_hard_input(check, launched):
    check()
    assert launched()
