"""CUDA kernels and launchers on a real stream, with their gradients under jit."""

import functools

import numpy as np
import pytest
from foreign.support import assert_close, normal
from xla.test_cuda_kernels import *  # noqa: F403

import ferrule

ROW_SUMS = """
extern "C" __global__ void row_sums(int64_t batch, const double *x, double *y, int64_t n) {
    extern __shared__ double parts[];
    double part = 0;
    for (int64_t i = threadIdx.x; i < n; i += blockDim.x) part += x[blockIdx.x * n + i];
    parts[threadIdx.x] = part;
    for (unsigned half = blockDim.x / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) parts[threadIdx.x] += parts[threadIdx.x + half];
    }
    if (threadIdx.x == 0) y[blockIdx.x] = parts[0];
}
"""
on_gpu = functools.partial(ferrule.jit, backend="xla")


@pytest.fixture(autouse=True)
def spins():
    """In place of the recording driver, the real one, and a kernel of some milliseconds."""
    return 200_000


def test_barriers_and_dynamic_shared_memory():
    row_sums = ferrule.foreign.cuda(
        ROW_SUMS, "row_sums", "(n)->()", launch=lambda batch, n: (batch, 128, 128 * 8)
    )
    x = normal(300, 1000)
    found = on_gpu(row_sums)(x)
    assert found.device.startswith("cuda")
    assert_close(found, x.sum(-1), 1e-8)


def test_arrays_stay_on_the_device_between_calls():
    step, x = on_gpu(lambda x: x + 1), np.zeros(1000)
    for _ in range(5):
        x = step(x)
        assert x.__dlpack_device__()[0] == 2  # kDLCUDA
    assert_close(x, np.full(1000, 5.0))
