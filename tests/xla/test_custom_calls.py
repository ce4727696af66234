"""Host code under XLA: on its CPU device, and with copies through the recording driver.

`tests/gpu/test_host_kernels.py` runs the same tests on a real GPU.
"""

import contextvars
import ctypes
import functools
import gc
import signal
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from foreign.support import assert_close, normal
from foreign.test_kept_objects import USES, A, B, Solver, dense, loss
from xla.recording_driver import recording_driver  # noqa: F401

import ferrule
import ferrule.numpy as fnp
from ferrule import foreign, grad, lax, vmap
from ferrule.backends.xla.custom_calls import failures, python_body

xla = functools.partial(ferrule.jit, backend="xla")

SOURCE = """
#include <stdbool.h>
#include <stdint.h>
#include <stdatomic.h>
#include <unistd.h>

int reverse(const double *x, double *y, double *work, int64_t n) {
    for (int64_t i = 0; i < n; i++) work[i] = x[i];
    for (int64_t i = 0; i < n; i++) y[i] = work[n - 1 - i];
    return 0;
}
int add_next(const double *x, const double *y, double *out, double *first, int64_t n) {
    *first = x[0];
    for (int64_t i = 0; i < n; i++) out[i] += y[(i + 1) % n];
    return x != out;
}
int root(const double *x, double *y) { *y = __builtin_sqrt(*x); return *x < 0 ? 7 : 0; }
int values(double *y, int8_t a, uint16_t b, int32_t c, uint64_t d, float e, double f, bool g,
           const double *h) {
    y[0] = a, y[1] = b, y[2] = c, y[3] = d, y[4] = e, y[5] = f, y[6] = g, y[7] = *h;
    return 0;
}
int is_subnormal(const double *x, double *y) {
    volatile double tiny = *x * 1e-300;
    volatile long double wide = *x;
    *y = tiny * 1e-10 > 0 && wide * wide > 0;
    return 0;
}
int slowly(const double *x, double *y) { *y = *x; return usleep(*x); }
int alone(const double *x, double *y) {
    static atomic_int inside;
    int others = inside++;
    usleep(2000);
    *y = *x, inside--;
    return others;
}
"""
X = normal(3, 2, 5)


def kernel(symbol, signature="()->()", **options):
    return foreign.c(SOURCE, symbol, signature, **options)


@pytest.fixture(autouse=True, params=["cpu", "recorded cuda"])
def device(request):
    if request.param != "cpu":
        request.getfixturevalue("recording_driver")


@pytest.mark.parametrize("parallel", [False, True])
def test_batches_and_scratch(parallel):
    reverse = kernel("reverse", "(n)->(n)", scratch="(n)", parallel=parallel)
    arrays = [X, X[0, 0], normal(3000, 40), X[:0], X[..., :0]]
    found = xla(lambda arrays: [reverse(x) for x in arrays])(arrays)
    assert_close(found, [x[..., ::-1] for x in arrays])


def test_a_parallel_batch_waits_for_its_slowest_item():
    microseconds = np.array([2e3, 2e4])
    assert_close(xla(kernel("slowly", parallel=True))(microseconds), microseconds)


def test_a_transposed_operand_arrives_row_major():
    reverse = kernel("reverse", "(n)->(n)", scratch="(n)")
    assert_close(xla(lambda x: reverse(x.T).T)(X), X[::-1])


def test_an_alias_changes_no_other_value():
    add_next = kernel("add_next", "(n),(n)->(n),()", aliases={0: 0})
    x = ferrule.device_put(X)
    twice = xla(lambda x: (add_next(x, x), add_next(2 * x, x[0])[0], x))
    expected = (X + np.roll(X, -1, -1), X[..., 0]), 2 * X + np.roll(X[0], -1, -1), X
    for _ in range(2):
        assert_close(twice(x), expected)
    doubled = xla(lambda x: add_next(*[2 * x] * 2)[0])
    assert_close(doubled(x), 2 * expected[0][0])


def test_parameters_by_value():
    types = ["int8", "uint16", "int32", "uint64", "float32", "float64", "bool", "pointer"]
    values = kernel("values", "->(8)", params=dict(zip("abcdefgh", types, strict=True)))
    given, last = [-3, 65535, -(2**31), 2**63 + 2**11, -0.5, -0.1, True], ctypes.c_double(9)
    keywords = dict(zip("abcdefgh", [*given, foreign.Handle(ctypes.pointer(last))], strict=True))
    assert_close(xla(lambda: values(**keywords))(), np.array([*given, 9], float))


@pytest.mark.parametrize("dtype", "? i1 u2 i4 u8 f2 f4 f8 c8 c16".split())  # noqa: SIM905
def test_every_dtype_reaches_python(dtype):
    flip = ferrule.primitive("(m,n)->(m,n)", vectorized=True)(lambda x: x[..., ::-1, :])
    x = abs(3 * X).astype(dtype)
    found = xla(lambda x: (flip(x), flip(x[:0])))(x)
    assert_close(found, (x[:, ::-1], x[:0]), rtol=0)


def test_lapack_and_numba():
    @ferrule.primitive("(n)->()")
    @numba.njit
    def spread(x):
        if x[0] > 9:
            raise ZeroDivisionError("too large")
        return x.max() - x.min()

    f = xla(lambda x, a: (spread(x), abs(fnp.linalg.eigvals(a)).sum(-1)))
    a = normal(2, 9, 9)
    assert_close(f(X, a), (np.ptp(X, axis=-1), abs(np.linalg.eigvals(a)).sum(-1)))
    with pytest.raises(ZeroDivisionError, match="too large"):
        f(X + 20, a)


def test_kernels_have_subnormal_numbers_and_long_doubles():
    assert xla(lambda x: kernel("is_subnormal")(x.sum()))(np.ones((300, 300)) / 9e4) == 1


def test_independent_kernels_never_run_at_once():
    alone = kernel("alone")
    f = xla(lambda x: [alone(fnp.sin(x + n).sum()) for n in range(12)])
    x = normal(100_000)
    assert_close(f(x), [np.sin(x + n).sum() for n in range(12)], rtol=1e-7)


def test_effects_run_once_and_in_order(capsys):
    seen = []

    def f(x):
        for n in range(6):
            ferrule.io_callback(lambda _, n=n: seen.append(n), None, fnp.sin(x[: 10 ** (5 - n)]))
        lax.fori_loop(6, 9, lambda i, _: ferrule.io_callback(seen.append, None, i), None)
        ferrule.debug.print("{}", x[0])

    xla(f)(np.ones(100_000))
    assert (seen, capsys.readouterr().out) == (list(range(9)), "1.0\n")


def test_examples_that_are_off_call_nothing():
    root, seen = kernel("root"), []

    def branch(x):
        ferrule.io_callback(seen.append, None, x)
        return root(x)

    found = xla(vmap(lambda x: lax.cond(x > 0, branch, lambda x: x, x)))(np.array([4.0, -1, 9]))
    assert_close(found, np.array([2.0, -1, 3]))
    assert seen == [4, 9]


def test_a_status_raises_at_the_kernels_line():
    root = kernel("root")
    f, line = xla(lambda x: root(x) + 1), sys._getframe().f_lineno
    with pytest.raises(ferrule.KernelError, match=f"custom_calls.py:{line}: .*root.*7") as caught:
        f(np.array([4.0, -1]))
    assert caught.value.status == 7
    assert_close(f(np.array([4.0, 9])), np.array([3.0, 4]))


@pytest.mark.parametrize("error", [KeyError("gone\0 \udc80"), SystemExit(3), KeyboardInterrupt()])
def test_an_exception_arrives_as_itself_and_ends_the_program(error):
    seen = []

    def step(i):
        if i == 2:
            raise error
        return i

    def body(i, _):
        ferrule.io_callback(seen.append, None, ferrule.pure_callback(step, i, i))

    with pytest.raises(type(error)) as caught:
        xla(lambda: lax.fori_loop(0, 5, body, None))()
    assert caught.value is error and error.__context__ is None
    assert seen == [0, 1]
    assert "pure_callback(step" in "".join(traceback.format_tb(error.__traceback__))


def test_ctrl_c_stops_the_callbacks(request):
    seen, before = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def step(i):
        seen.append(i)
        if len(seen) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.005)

    f = xla(lambda n: lax.fori_loop(0, n, lambda i, _: ferrule.io_callback(step, None, i), None))
    with pytest.raises(KeyboardInterrupt):
        f(2000)
    f(2)
    assert seen == [*range(len(seen) - 2), 0, 1] and len(seen) < 2000


def test_a_result_of_the_wrong_type_is_refused():
    with pytest.raises(TypeError, match=r"test_custom_calls.py:\d+: .*short.*float64\[4\]"):
        xla(ferrule.primitive("(n)->(n)")(short))(X[0, 0])
    with pytest.raises(TypeError, match=r"test_custom_calls.py:\d+: .*short"):
        xla(lambda x: ferrule.pure_callback(short, x, fnp.sin(x)))(normal(100_000))


def short(x):
    return x[1:]


def test_a_callback_may_use_xla_and_sees_the_callers_context():
    setting, inner = contextvars.ContextVar("setting"), xla(lambda x: fnp.tanh(x @ x))
    setting.set(2.0)
    x = normal(200, 200)
    outer = xla(lambda x: ferrule.pure_callback(lambda y: setting.get() * inner(y), x, x @ x))
    assert_close(outer(x), 2 * np.tanh(x @ x @ x @ x), rtol=1e-6)


def test_each_thread_has_its_own_context_and_exception():
    setting = contextvars.ContextVar("setting")

    def check(x):
        time.sleep(0.001)  # other threads begin their calls meanwhile
        if x % 2:
            raise ValueError(setting.get())
        return np.array(setting.get())

    f = xla(lambda x: ferrule.pure_callback(check, x, ferrule.pure_callback(check, x, x)))

    def outcome(n):
        setting.set(n)
        try:
            return int(f(n))
        except ValueError as error:
            return -error.args[0]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(outcome, range(60))) == [n * (-1) ** n for n in range(60)]


@pytest.mark.parametrize("use", ["grad", "jacrev", "grad of scan", "grad of vmap of cond"])
def test_a_pullbacks_object_is_kept_and_then_freed(use):
    (make, count), solver = USES[use], Solver()
    f = xla(make(solver.solve))
    assert_close(f(A), make(dense)(A))
    assert count in (None, solver.count) and not solver.alive


def test_an_object_lives_from_one_program_to_the_next():
    solver = Solver()
    _, pullback = ferrule.vjp(lambda b: xla(solver.solve)(A, b), B[0])
    gc.collect()
    assert_close(pullback(B[1]), (np.linalg.solve(A.T, B[1]),))
    assert (solver.count, len(solver.alive)) == (1, 1)
    del pullback
    gc.collect()
    assert not solver.alive


def test_a_loop_of_gradients_keeps_one_object():
    solver = Solver()
    xla(lambda a: lax.fori_loop(0, 9, lambda i, a: a - 0.1 * grad(loss(solver.solve))(a), a))(A)
    assert (solver.count, solver.most_alive) == (9, 1)


@pytest.mark.slow
def test_a_dropped_function_leaves_nothing():
    class Callback:
        def __call__(self, x):
            raise ValueError

    def tables():
        gc.collect()
        return len(failures._sites), len(python_body._calls)

    def use():
        callback, handle = Callback(), foreign.Handle(8, freed.append)
        source = "int f(const double *x, double *y, void *plan) { return 0; }"
        with_plan = foreign.c(source, "f", "()->()", params={"plan": "pointer"})
        f = xla(lambda x: ferrule.pure_callback(callback, x, with_plan(x, plan=handle)))
        with pytest.raises(ValueError):
            f(1.0)
        assert tables() == (before[0] + 2, before[1] + 1)
        return weakref.ref(callback)

    freed, before = [], tables()
    callback = use()
    assert (tables(), callback(), freed) == (before, None, [8])
