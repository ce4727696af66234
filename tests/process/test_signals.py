"""Signals reach Python from any long computation. Each of these would run for hours."""

import contextlib
import functools
import signal
import sys
import threading

import numpy as np
import pytest
from process.support import run_python

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu.runtime import executable
from ferrule.backends.llvm.target import host, targeting
from ferrule.extend import llvm
from ferrule.primitives.native import NativeFunction, native_effect_p

LONG = 10**15
VECTOR, MATRIX = np.linspace(0, 1, 2_000_000), np.eye(600)


@functools.cache
def sleeper():
    """A native function that takes 20 ms."""
    f = llvm.Module().function("nap", "i32", [], internal=False)
    name, time = ("Sleep", 20) if sys.platform == "win32" else ("usleep", 20_000)
    f.call(name, None, llvm.constant(time, llvm.I32))
    f.ret(llvm.constant(0, llvm.I32))
    library = llvm.load(f.module, ["nap"])
    return NativeFunction("nap", library.address("nap"), OSError, library)


def endless(step, x):
    return lax.while_loop(lambda c: c[0] >= 0, lambda c: (c[0] + 1, step(c[1])), (0, x))[1]


def sleeps(count, parallel=False):
    """Foreign calls, whose cost the compiler cannot know."""
    options = {"results": (), "scratch": (), "aliases": (), "parallel": parallel}
    native_effect_p(function=sleeper(), batch=(count,), values=(), **options)


COMPUTATIONS = {
    "while": (lambda x: endless(xp.sin, x), 1.0),
    "nested loops": (
        lambda x: lax.fori_loop(
            0, 10**8, lambda _, x: lax.fori_loop(0, 10**8, lambda j, x: x / 2 + j, x), x
        ),
        1.0,
    ),
    "scan in tiles": (lambda x: lax.fori_loop(0, LONG, lambda _, x: xp.sin(x), x), VECTOR),
    "batched while": (ferrule.vmap(lambda x: endless(xp.sin, x)), VECTOR[:50_000]),
    "one fused loop": (lambda x: xp.sin(xp.arange(LONG) * x).sum(), 1.0),
    "a few long rows": (lambda x: xp.sin(x[:, None] * xp.arange(LONG)).sum(1), VECTOR[:3]),
    "all pairs": (lambda x: xp.sin(xp.exp(x[:, None] * x)).sum(0), VECTOR),
    "all triples": (lambda x: xp.sin(x[:, None, None] * x[:, None] + x).max(), VECTOR[:100_000]),
    "scatter": (lambda x: xp.zeros(7).at[xp.arange(LONG) % 7].add(x), 1.0),
    "callbacks": (lambda x: endless(lambda y: xp.sort(-1j * y).imag, x), VECTOR[:50]),
    "products": (lambda x: endless(lambda y: y @ x, x), MATRIX),
    "one long product": (
        lambda x: xp.broadcast_to(x[:, None], (600, 10**9)) @ xp.broadcast_to(x, (10**9, 600)),
        VECTOR[:600],
    ),
    "foreign batch": (lambda x: sleeps(10**6), 1.0),
    "foreign batch on the pool": (lambda x: sleeps(10**6, parallel=True), 1.0),
    "foreign loop": (lambda x: endless(lambda y: sleeps(1) or y, x), 1.0),
}


@contextlib.contextmanager
def signalled(monkeypatch, number, handler):
    """The signal comes soon after compiled code has started."""
    call = executable.Executable.__call__

    def call_with_timer(*arguments):
        monkeypatch.undo()
        threading.Timer(0.03, signal.raise_signal, [number]).start()
        return call(*arguments)

    monkeypatch.setattr(executable.Executable, "__call__", call_with_timer)
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [(name, None) for name in COMPUTATIONS]
    + [(name, ("n",)) for name in ("scan in tiles", "all pairs", "all triples")],
)
def test_ctrl_c_stops_it(name, shapes, monkeypatch):
    function, x = COMPUTATIONS[name]

    def total(x):
        return sum(map(xp.sum, ferrule.tree.leaves(function(x))), 0.0)

    shapes = shapes and (*shapes, None)
    maybe = ferrule.jit(lambda x, go: lax.cond(go, total, lambda x: 7.0, x), shapes=shapes)
    assert maybe(x, False) == 7
    with (
        signalled(monkeypatch, signal.SIGINT, signal.default_int_handler),
        pytest.raises(KeyboardInterrupt),
    ):
        maybe(x, True)
    assert maybe(x, False) == 7


@pytest.mark.parametrize("name", ["while", "callbacks", "all pairs"])
def test_a_handler_raises_what_it_likes_and_may_call_compiled_code(name, monkeypatch, capfd):
    function, x = COMPUTATIONS[name]
    total = ferrule.jit(lambda x: xp.sin(x).sum())
    expected = float(total(VECTOR))

    def handler(*_):
        raise TimeoutError(float(total(VECTOR)))

    with signalled(monkeypatch, signal.SIGTERM, handler), pytest.raises(TimeoutError) as raised:
        ferrule.jit(function)(x)
    assert raised.value.args == (expected,)
    assert capfd.readouterr().err == ""


def test_a_handler_that_returns_lets_the_computation_go_on(monkeypatch):
    seen = []
    with signalled(monkeypatch, signal.SIGINT, lambda *_: seen.append("signal")):
        assert ferrule.jit(lambda x: sleeps(15) or x + 1)(1.0) == 2
    assert seen == ["signal"]


@pytest.mark.posix
def test_the_caller_sees_signals_while_it_waits_for_a_worker():
    """Only the worker's items sleep, and the caller runs out of others to take."""
    code = r"""
        source = '''#include <pthread.h>
        #include <unistd.h>
        int k(double *x, double *y, unsigned long caller) {
            static volatile int met;
            if (pthread_self() != caller) { met = 1; usleep(20000); }
            while (!met) usleep(100);
            return *y = 0;
        }'''
        k = ferrule.foreign.c(
            source, "k", "()->()", dtype="float64", parallel=True, params={"caller": "uint64"}
        )
        f = ferrule.jit(lambda x: k(x, caller=threading.get_ident()), shapes=("n",))
        f(np.ones(4))  # which compiles one function for every size
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            f(np.ones(4_000_000))
        except KeyboardInterrupt:
            print("stopped")
    """
    assert run_python(code, FERRULE_NUM_THREADS=2) == "stopped\n"


@pytest.mark.posix
def test_a_blocked_signal_stays_pending_rather_than_going_to_the_pool():
    code = """
        ferrule.jit(xp.sin)(np.ones(10**6))
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        print(signal.sigwait([signal.SIGTERM]).name)
    """
    assert run_python(code, FERRULE_NUM_THREADS=3, OPENBLAS_NUM_THREADS=1) == "SIGTERM\n"


@pytest.mark.parametrize("shapes", [None, ("n, m",)])
def test_cutting_loops_into_strips_changes_no_bit(shapes):
    def function(x):
        padded = xp.pad(x, 3)
        return x.sum(), x.max(0), (padded[2:] * padded[:-2]).sum(1), x[:, :40].T @ x[:, 9:30], x + 1

    x = np.random.default_rng(0).normal(size=(67, 131))
    whole = ferrule.jit(function, shapes=shapes)(x)
    for work in (1, 50, 3000):
        with targeting(host()._replace(poll_work=work)):
            in_strips = ferrule.jit(function, shapes=shapes)(x)
        for found, wanted in zip(in_strips, whole, strict=True):
            np.testing.assert_array_equal(found, wanted)
