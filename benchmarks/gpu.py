"""The workloads on a GPU beside JAX on the same GPU, and what a kernel costs inside a loop.

    python benchmarks/gpu.py [--any-device] [WORKLOAD ...]

JAX runs each workload twice: with Ferrule's dtypes and precision, and at its own defaults, which
narrow float64 to float32 and round products to TF32. Arguments and results stay on the device. A
ratio above 1 means that Ferrule is ahead. Exits 1 where results differ, or where there is no GPU.
"""

import argparse
import os
import runpy
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np

os.environ["JAX_ENABLE_X64"] = "1"
# Ferrule's products keep the precision of their dtype, and JAX's must do the same work.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"

import jax
import jax.numpy as jnp
from compare import agree, convert, leaves

import ferrule
import ferrule.numpy as fnp

STEPS, WIDTH = 1000, 4096
CUDA = """
extern "C" __global__ void step(int64_t batch, const float *x, float *y) {
    int64_t i = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
    if (i < batch) y[i] = 0.5f * x[i] + 1;
}
"""
C = "int step(const float *x, float *y) { *y = 0.5f * *x + 1; return 0; }"


def race(*contestants, seconds=1.0):
    """The median time of each `(wait, function, arguments)`, taken in turns, and its results."""
    results = [leaves(function(*arguments)) for _, function, arguments in contestants]
    times, deadline = [[] for _ in contestants], time.perf_counter() + seconds
    while len(times[0]) < 5 or time.perf_counter() < deadline:
        for own, (wait, function, arguments) in zip(times, contestants, strict=True):
            start = time.perf_counter()
            wait(function(*arguments))
            own.append(time.perf_counter() - start)
    return list(map(statistics.median, times)), results


def ours(function, arguments):
    on_device = ferrule.jit(lambda *xs: xs, backend="xla")(*arguments)
    return ferrule.block_until_ready, ferrule.jit(function, backend="xla"), on_device


def theirs(function, arguments):
    return jax.block_until_ready, jax.jit(function), convert(arguments, jnp)


def theirs_by_default(build):
    """Compiled ahead of time, so that a call needs no change of settings."""
    with jax.enable_x64(False), jax.default_matmul_precision(None), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Explicitly requested dtype")
        wait, function, arguments = theirs(*build(jax, jnp, jax.lax))
        return wait, function.lower(*arguments).compile(), arguments


def compare_workloads(names):
    """Gives the names of those whose results differ."""
    workloads = {}
    for file in ("workloads.py", "dense.py", "convolutions.py"):
        workloads |= runpy.run_path(Path(__file__).with_name(file))["WORKLOADS"]
    ratios, wrong = [], []
    for name in names or workloads:
        build = workloads[name]
        (mine, *peers), results = race(
            ours(*build(ferrule, fnp, ferrule.lax)),
            theirs(*build(jax, jnp, jax.lax)),
            theirs_by_default(build),
        )
        ratios.append([peer / mine for peer in peers])
        wrong += [] if agree(*results[:2]) else [name]
        alike, default = (f"{peer * 1e3:8.3f} ms {peer / mine:5.2f}x" for peer in peers)
        times = f"ferrule {mine * 1e3:8.3f} ms | jax {alike} | at its defaults {default}"
        print(f"{name:22} | {times}", flush=True)
    alike, default = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"geometric mean: {alike:.2f}x, and {default:.2f}x beside JAX at its defaults")
    return wrong


def compare_calls(has_gpu):
    """Each kind of call beside the nearest thing that JAX has with no C++ to build."""

    def plain(x):
        return np.float32(0.5) * x + 1

    def callback(x):
        return jax.pure_callback(lambda y: plain(np.asarray(y)), x, x)

    def loop(lax, step):
        return lambda x: lax.fori_loop(0, STEPS, lambda _, y: step(y), x)

    calls = {
        "C kernel": (ferrule.foreign.c(C, "step", "()->()", dtype="float32"), callback),
        "Python kernel": (ferrule.primitive("()->()", vectorized=True)(plain), callback),
    }
    if has_gpu:
        kernel = ferrule.foreign.cuda(
            CUDA, "step", "()->()", dtype="float32", launch=lambda batch: (-(-batch // 256), 256)
        )
        calls["CUDA kernel"] = kernel, plain
    x, wrong = (np.linspace(0, 1, WIDTH, dtype=np.float32),), []
    for name, (step, peer_step) in calls.items():
        times, results = race(ours(loop(ferrule.lax, step), x), theirs(loop(jax.lax, peer_step), x))
        mine, peer = (seconds / STEPS * 1e6 for seconds in times)
        wrong += [] if agree(*results) else [name]
        times = f"jax ({peer_step.__name__}) {peer:.1f} us | ferrule {mine:.1f} us a step"
        print(f"{name:22} | {times} | {peer / mine:.2f}x", flush=True)
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--any-device", action="store_true", help="run even with no GPU")
    options = parser.parse_args()
    device = jax.devices()[0]
    if device.platform != "gpu" and not options.any_device:
        return (
            f'This needs an NVIDIA GPU, but the best device that XLA finds is "{device.platform}". '
            'Check that nvidia-smi lists one, and run pip install "ferrule[cuda]".'
        )
    print(f"{device.device_kind}, jax {jax.__version__}, ferrule {ferrule.__version__}")
    wrong = compare_workloads(options.names) + compare_calls(device.platform == "gpu")
    return f"results differ: {', '.join(wrong)}" if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
