"""A program that was compiled before skips the loop passes, and no other program does."""

import ctypes
import gc
import os
import sys

import numpy as np
import pytest
import scipy.linalg
from process.support import run_python

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.backends.cpu import caching, compiler
from ferrule.backends.cpu.ir.verify import verifying
from ferrule.backends.llvm.target import target, targeting
from ferrule.core.primitive import Builtin
from ferrule.errors import require
from ferrule.primitives.native import NativeFunction, native_call_p
from ferrule.system import sources

X = np.linspace(1, 2, 6)
LARGE = np.arange(10_000.0)


@pytest.fixture
def lowered(monkeypatch, tmp_path):
    """The programs that have gone through the passes."""
    programs, lower = [], compiler.lower
    monkeypatch.setattr(compiler, "lower", lambda p: programs.append(p) or lower(p))
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sources, "IMPORTED_AT", 2**63)  # however lately the source was edited
    sources.source_stamp.cache_clear()
    token = verifying.set(False)
    yield programs
    verifying.reset(token)
    sources.source_stamp.cache_clear()


def called_back(k, x):
    return ferrule.pure_callback(lambda v: v * k, x, x)


def own_lowering(k, x):
    scale = ferrule.Primitive("scale")
    scale.def_abstract_eval(lambda x: x)
    scale.def_lowering(lambda x: x * k)
    return scale(x)


def solved(k, x):
    return xp.linalg.solve(xp.eye(48) * k + x[0], xp.tile(x, 8))


def in_a_loop(k, x):
    return lax.fori_loop(0, 3, lambda i, y: y * np.arange(k, k + 6.0), x)


# name: (function of a setting and `x`, whether both settings have one code)
SETTINGS = {
    "a number": (lambda k, x: x * k, False),
    "the sign of zero": (lambda k, x: 1 / (x * [0.0, -0.0][k - 2]), False),
    "an axis": (lambda k, x: xp.sum(xp.outer(x, x * x), k - 2), False),
    "an operation": (lambda k, x: [xp.sin, xp.cos][k - 2](x), False),
    "an order": (lambda k, x: xp.subtract(*[x, x * x][:: 5 - 2 * k]), False),
    "a small array": (lambda k, x: xp.asarray(X * k)[2:] * x[2:], False),
    "an array in a loop": (in_a_loop, False),
    "a lowering": (own_lowering, False),
    "a range": (lambda k, x: xp.tile(x, 5000)[np.arange(10_000) * k], False),
    "bounds of indices": (lambda k, x: x[np.arange(10_000) % (k + 1)], False),
    "the order of indices": (lambda k, x: x[(np.arange(10_000) + k) % 6], True),
    "a large array": (lambda k, x: (xp.asarray(LARGE * k) + x[0])[7], True),
    "a transposed array": (lambda k, x: xp.asarray(LARGE * k).reshape(100, 100).T * x[0], True),
    "a callback": (called_back, True),
    "a complex callback": (lambda k, x: called_back(k, x * 1j), True),
    "LAPACK": (solved, False),
    "an FFT": (lambda k, x: xp.fft.fft(xp.tile(x, 10)) * k, False),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_an_entry_serves_only_programs_with_its_code(name, lowered):
    function, is_shared = SETTINGS[name]
    for k in (2, 3, 2, 3):
        found = ferrule.jit(lambda x, k=k: function(k, x))(X)
        np.testing.assert_allclose(found, function(k, xp.asarray(X)), 1e-10, 1e-10)
    assert len(lowered) == 2 - is_shared


@pytest.mark.parametrize("integer", [int, np.uint64])
def test_a_hit_calls_the_kernel_at_hand(integer, lowered):
    def writing(number):
        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_double))
        def kernel(x, out):
            out[0] = number
            return 0

        address = integer(ctypes.cast(kernel, ctypes.c_void_p).value)
        params = dict.fromkeys(("batch", "scratch", "values", "aliases"), ())
        params |= {"results": (ferrule.ShapedArray((), float),), "parallel": False}
        function = NativeFunction("kernel", address, RuntimeError, kernel)
        return ferrule.jit(lambda x: native_call_p(x, function=function, **params)[0])

    assert [f(0.0) for f in [writing(2), writing(3)]] == [2, 3]
    assert len(lowered) == 1


def test_a_damaged_entry_is_made_again(lowered, tmp_path):
    for count, damage in enumerate([lambda x: x[:-9], lambda x: x[:-1] + b"?", bytes], 1):
        assert ferrule.jit(lambda x: x * 7)(2.0) == 14
        assert len(lowered) == count
        for entry in (tmp_path / "cache").glob("*.code"):
            entry.write_bytes(damage(entry.read_bytes()))


def test_a_program_of_the_greatest_depth_has_a_key():
    def nested(x, depth):
        return lax.cond(x > 0, lambda x: nested(x, depth - 1), xp.sin, x) if depth else x

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(50_000)
    try:
        assert caching._Key(ferrule.make_program(lambda x: nested(x, 450))(1.0)).is_complete
    finally:
        sys.setrecursionlimit(limit)


def test_a_builtin_is_known_by_its_name():
    builtins = (x for x in gc.get_objects() if issubclass(type(x), Builtin))  # never a proxy
    names = [x.name for x in builtins if x.name != "constant"]
    assert len(names) == len(set(names)) > 100


def test_errors_name_the_lines_and_words_of_the_program_at_hand(lowered):
    text = "lambda x, i: require(x, x > 0, {!r})[\n  i] + xp.sum(\n  x[i + 1])"
    for blank, message in [(0, "first"), (7, "second")]:
        code = compile("\n" * blank + text.format(message), f"{message}.py", "eval")
        f = ferrule.jit(eval(code, {"require": require, "xp": xp}))
        with pytest.raises(ValueError, match=rf"^{message}.py:{blank + 1}: {message}"):
            f(-X, 0)
        with pytest.raises(IndexError, match=rf"^{message}.py:{blank + 3}: index 6"):
            f(X, 5)
    assert len(lowered) == 1


def test_the_target_and_the_source_are_in_the_key(lowered, monkeypatch, tmp_path):
    def count():
        assert ferrule.jit(lambda x: x + 1)(1.0) == 2
        return len(lowered)

    def with_source(text):
        (tmp_path / "backends" / "cpu" / "module.py").write_text(text)
        sources.source_stamp.cache_clear()

    assert (count(), count()) == (1, 1)
    with targeting(target()._replace(hot_work=1)):
        assert count() == 2
    for name in (*caching._LAYERS, "backends/cpu"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(sources, "PACKAGE_FOLDER", f"{tmp_path}{os.sep}")
    with_source("a = 1")
    assert (count(), count()) == (3, 3)
    with_source("a = 10")
    assert (count(), count()) == (4, 4)
    # Edited since the import, the files say nothing of the code that runs.
    monkeypatch.setattr(sources, "IMPORTED_AT", os.stat(tmp_path).st_ctime_ns)
    with_source("a = 100")
    assert (count(), count()) == (5, 6)


@pytest.mark.slow
def test_a_second_process_runs_no_loop_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path / "cache"))
    code = """
        from ferrule.backends.cpu import compiler
        from ferrule.system import sources
        sources.IMPORTED_AT, lowered = 2**63, []
        compiler.lower = lambda p, lower=compiler.lower: lowered.append(p) or lower(p)
        xp = ferrule.numpy

        def f(a, x):
            y = ferrule.lax.fori_loop(0, 3, lambda i, y: xp.tanh(y @ a), x)
            return xp.linalg.det(a) * xp.sort(y, axis=None)[1:].sum()

        g = ferrule.jit(ferrule.value_and_grad(f), shapes=(None, "n, 60"))
        print(*(g(np.eye(60) * 1.01, np.ones((n, 60)))[0] for n in (9, 70)))
        print(len(lowered))
    """
    one = np.tanh(1.01 * np.tanh(1.01 * np.tanh(1.01))) * scipy.linalg.det(np.eye(60) * 1.01)
    for count in (1, 0):
        *values, found = run_python(code).split()
        np.testing.assert_allclose(list(map(float, values)), [539 * one, 4199 * one])
        assert int(found) == count
