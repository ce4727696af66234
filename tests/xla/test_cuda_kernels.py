"""What CUDA kernels compute, here through the recording driver.

`tests/gpu/test_kernels.py` runs the same tests on a real GPU.
"""

import ctypes
import functools
import subprocess

import numpy as np
import pytest
from foreign.support import assert_close, normal
from xla.recording_driver import recording_driver  # noqa: F401

import ferrule
import ferrule.numpy as fnp
from ferrule import foreign, grad, lax, vmap
from ferrule.backends.xla.custom_calls import driver

xla = functools.partial(ferrule.jit, backend="xla")

SOURCE = """
#include <stdint.h>
#define ITEM (blockIdx.x * (int64_t)blockDim.x + threadIdx.x)

template <class T>
__global__ void running(int64_t batch, const T *x, T *y, T *work, int64_t n, bool reverse) {
    if (ITEM >= batch) return;
    x += ITEM * n, y += ITEM * n, work += ITEM * n;
    for (int64_t i = 0; i < n; i++) work[i] = x[reverse ? n - 1 - i : i] + (i ? work[i - 1] : 0);
    for (int64_t i = 0; i < n; i++) y[reverse ? n - 1 - i : i] = work[i];
}

extern "C" __global__ void add_to(int64_t batch, const double *x, const int32_t *k, double *y,
                                  int64_t n, float scale, int8_t shift) {
    int64_t i = blockIdx.y * (int64_t)blockDim.y + threadIdx.y;
    if (i < n) y[blockIdx.x * n + i] += scale * k[blockIdx.x] + shift;
}

// Each thread takes long enough that work on another stream would overtake it.
extern "C" __global__ void slow_square(int64_t batch, const double *x, double *y, int64_t spins) {
    if (ITEM >= batch) return;
    volatile double value = x[ITEM];
    for (int64_t i = 0; i < spins; i++) value = value * 1.0;
    y[ITEM] = value * value;
}
"""
LAUNCHER = """
#include <stddef.h>
#include <stdint.h>
int copy(void *stream, int64_t batch, const float *x, float *y, int64_t n,
         int (*copy_on)(void *, const void *, size_t, void *)) {
    return n == 3 ? 33 : copy_on(y, x, batch * n * sizeof *x, stream);
}
"""
X = normal(3, 50, 7)


@pytest.fixture(autouse=True)
def spins(request):
    """How long the slow kernel takes."""
    request.getfixturevalue("recording_driver")
    return 10


def a_thread_an_item(batch, **sizes):
    return -(-batch // 64), 64


def running_sum():
    symbols = {"float32": "running<float>", "float64": "running<double>"}
    options = {"scratch": "(n)", "params": {"reverse": "bool"}, "launch": a_thread_an_item}
    p = foreign.cuda(SOURCE, symbols, "(n)->(n)", **options)
    p.def_transpose(lambda g, x, reverse: (p(g, reverse=not reverse),))
    return p


def adding(**options):
    options = {
        "launch": lambda batch, n: ((batch, -(-n // 4)), (1, 4)),
        "aliases": {0: 0},
    } | options
    types = {"dtype": "float64,int32->float64", "params": {"scale": "float32", "shift": "int8"}}
    return foreign.cuda(SOURCE, "add_to", "(n),()->(n)", **types, **options)


def slow_square():
    p = foreign.cuda(
        SOURCE, "slow_square", "()->()", params={"spins": "int64"}, launch=a_thread_an_item
    )
    p.def_vjp(lambda x, spins: (p(x, spins=spins), lambda g: (2 * x * g,)))
    return p


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_values_in_each_precision(dtype, tolerance):
    running, x = running_sum(), abs(X).astype(dtype)
    arrays = [x, x[0, 0], x[:0], x[..., :0]]
    found = xla(lambda arrays: [running(x, reverse=False) for x in arrays])(arrays)
    assert_close(found, [x.cumsum(-1) for x in arrays], tolerance)


def test_derivatives_and_batches_inside_and_outside_jit():
    running = running_sum()

    def loss(cumsum):
        return lambda x: fnp.sin(cumsum(fnp.tanh(x).T)).sum()

    f, expected = loss(lambda x: running(x, reverse=False)), loss(lambda x: fnp.cumsum(x, -1))
    for ours in (xla(vmap(grad(f))), vmap(grad(xla(f)))):
        assert_close(ours(X), vmap(grad(expected))(X))
    assert_close(xla(ferrule.hessian(f))(X[0, :2]), ferrule.hessian(expected)(X[0, :2]))


def test_aliases_parameters_and_a_grid_of_two_axes():
    add, k = adding(), np.arange(50, dtype=np.int32)

    def f(x):
        return x, lax.fori_loop(0, 3, lambda i, y: add(y, k, scale=0.5, shift=-2), x)

    assert_close(xla(f)(X), (X, X + 3 * (0.5 * k[:, None] - 2)))


def test_a_kernel_that_adds_to_its_results_and_clears_an_operand():
    source = """extern "C" __global__ void total(long batch, double *x, double *y,
                                                 double *work, long n) {
        double *own = x + blockIdx.x * n + threadIdx.x, *spare = work + (own - x);
        atomicAdd(y + blockIdx.x, *spare += *own);
        *own = 0;
    }"""
    total = foreign.cuda(source, "total", "(n)->()", scratch="(n)", launch=lambda b, n: (b, n))

    def f(x):
        return lax.fori_loop(0, 3, lambda _, y: total(x) + total(x * y[..., None]), total(x)), x

    s = X.sum(-1)
    assert_close(xla(f)(X), (s + s**2 + s**3 + s**4, X))


def test_each_size_gets_its_own_launch():
    running = running_sum()
    f = xla(lambda x: running(x, reverse=True), shapes=("b, n",))
    for x in (normal(2, 3), normal(200, 5)):
        assert_close(f(x), x[:, ::-1].cumsum(-1)[:, ::-1])


@pytest.mark.parametrize("waits", [False, True])
def test_kernels_keep_their_place_in_the_stream(spins, waits):
    """On any other stream, a kernel would read too early and be read too early."""
    square = slow_square()

    def loss(square):
        def step(x, _):
            y = square(fnp.tanh(x @ x / len(x)) + 0.5)
            return fnp.sin(y.block_until_ready() if waits else y), None

        return lambda x: lax.scan(step, x, None, length=4)[0].sum()

    f = xla(ferrule.value_and_grad(loss(lambda x: square(x, spins=spins))))
    inputs = [normal(64, 64, seed=seed) for seed in range(5)]
    results = list(map(f, inputs))  # none is read until all are under way
    assert_close(results, list(map(ferrule.value_and_grad(loss(fnp.square)), inputs)), 1e-7)


def test_a_host_kernel_waits_for_a_cuda_kernel(spins):
    square, halve = slow_square(), ferrule.primitive("()->()", vectorized=True)(lambda x: x / 2)
    f = xla(lambda x: square(halve(square(x, spins=spins)), spins=spins))
    assert_close(f(X), X**4 / 4)


def test_one_primitive_with_c_and_cuda(spins):
    host = foreign.c("int f(const double *x, double *y) { *y = *x * *x; return 0; }", "f", "()->()")
    square, p = slow_square(), ferrule.Primitive("square")
    p.def_abstract_eval(lambda x: x)
    p.def_lowering(host, platform="cpu")
    p.def_lowering(lambda x: square(x, spins=spins), platform="cuda")
    assert_close([p(X), ferrule.jit(p)(X), xla(p)(X)], [X**2] * 3)
    assert "slow_square" in xla(p).lower(X).as_text()
    ferrule.testing.check_primitive(p, X[0, 0])
    p.def_lowering(lambda x: square(2 * x, spins=spins), platform="cuda")
    with pytest.raises(AssertionError, match="def_lowering rule for cuda"):
        ferrule.testing.check_primitive(p, X[0, 0])


def test_a_launcher_gets_the_stream(tmp_path):
    path = tmp_path / "launcher.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=LAUNCHER, text=True, check=True)
    options = {"dtype": "float32", "params": {"copy_on": "pointer"}, "platform": "cuda"}
    copy = foreign.library(path, "copy", "(n)->(n)", **options)
    function = driver.current().library["cuMemcpyDtoDAsync_v2"]
    handle = foreign.Handle(ctypes.cast(function, ctypes.c_void_p))
    f, x = xla(lambda x: copy(2 * x, copy_on=handle) + 1), X.astype(np.float32)
    assert_close(f(x), 2 * x + 1, 1e-6)
    with pytest.raises(ferrule.KernelError, match=r"test_cuda_kernels.py:\d+: .*copy.*33"):
        f(x[..., :3])
