"""Compiled code as a guest in a process: threads, signals, and the disk cache."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu import disk_cache


def run_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_thread_count_changes_no_bit():
    code = """
        import hashlib, numpy as np, ferrule, ferrule.numpy as xp
        x = np.random.default_rng(0).normal(size=(30_001, 40)).astype("float32")
        bins = np.random.default_rng(1).integers(0, 50, 30_001)
        def sums(x):
            y = xp.tanh(x)
            return y.sum(), y.sum(0), xp.zeros(50).at[bins].add(y.sum(1)), y[:, :9].T @ y[:, 9:20]
        assert ferrule.jit(sums).lower(x).as_text().count("parallel") > 0
        for total in ferrule.jit(sums)(x):
            print(hashlib.sha256(np.asarray(total).tobytes()).hexdigest())
    """
    assert len({run_python(code, FERRULE_NUM_THREADS=count) for count in (1, 2, 5)}) == 1


def test_threads_may_compile_and_call_at_once():
    function = ferrule.jit(lambda x: xp.roll(xp.exp(x), 1) / xp.exp(x).sum())
    inputs = [np.random.default_rng(seed).normal(size=200_000) for seed in range(24)]
    with ThreadPoolExecutor(4) as threads:
        for x, found in zip(inputs, threads.map(function, inputs), strict=True):
            np.testing.assert_allclose(found, np.roll(np.exp(x), 1) / np.exp(x).sum())


ENDLESS = [
    lambda n: lax.while_loop(lambda i: i != n, lambda i: i + 1, 0.0),
    lambda n: lax.cond(
        n % 1 == 0,
        lambda: n,
        lambda: lax.fori_loop(0, 10**12, lambda _, x: xp.sin(x) + n, xp.ones(4096)).sum(),
    ),
]


@pytest.mark.parametrize("function", ENDLESS, ids=["scalar", "tiled"])
def test_ctrl_c_stops_an_endless_loop(function):
    count_to = ferrule.jit(function)
    count_to(1.0)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            count_to(0.5)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert count_to(5.0) == 5


COUNT_COMPILATIONS = """
    import numpy as np, ferrule
    from ferrule.backends.cpu.native import link
    compiled, compile = [], link._compile
    link._compile = lambda *arguments: compiled.append(1) or compile(*arguments)
    assert ferrule.jit(ferrule.grad(lambda x: (x**3).sum()))(np.full(500_000, 2.0))[7] == 12
    print(len(compiled))
"""


def test_a_second_process_compiles_nothing_unless_an_entry_is_damaged(tmp_path):
    first = int(run_python(COUNT_COMPILATIONS, FERRULE_CACHE_DIR=tmp_path))
    assert first == len(list(tmp_path.iterdir())) > 0
    assert int(run_python(COUNT_COMPILATIONS, FERRULE_CACHE_DIR=tmp_path)) == 0
    entry = next(tmp_path.iterdir())
    entry.write_bytes(entry.read_bytes()[:-9])
    assert int(run_python(COUNT_COMPILATIONS, FERRULE_CACHE_DIR=tmp_path)) == 1


def test_the_cache_key_covers_the_version(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    assert disk_cache.cached("code", lambda: b"old") == b"old"
    assert disk_cache.cached("code", lambda: b"new") == b"old"
    monkeypatch.setattr(disk_cache, "VERSION", "another")
    assert disk_cache.cached("code", lambda: b"new") == b"new"


def test_an_unusable_or_shared_folder_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o777)
    for folder in ("file/below", "shared"):
        monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / folder))
        assert [disk_cache.cached("code", lambda c=code: c) for code in (b"a", b"b")] == [
            b"a",
            b"b",
        ]


def test_the_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 1000)
    for number in range(3000):
        disk_cache.cached(str(number), lambda: b"code")
    assert len(list(tmp_path.iterdir())) < 1500


def test_importing_loads_nothing_heavy():
    code = """
        import sys, ferrule
        assert ferrule.grad(ferrule.numpy.sin)(0.0) == 1
        print(*{"scipy", "llvmlite", "jax", "mpi4py", "numba"} & sys.modules.keys())
    """
    assert run_python(code).strip() == ""
