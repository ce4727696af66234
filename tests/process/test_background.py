"""Compiling on several threads at once."""

import threading

import numpy as np
import pytest
from process.support import run_python

import ferrule
import ferrule.numpy as xp
from ferrule.backends.cpu.compiler import compile_to_llvm
from ferrule.backends.llvm import link
from ferrule.system import background
from ferrule.system.background import Job


@pytest.fixture(autouse=True)
def three_threads_and_no_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(background, "thread_count", lambda: 3)
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(tmp_path))


def test_a_caller_does_the_jobs_that_no_thread_has_taken():
    entered, released = threading.Barrier(3), threading.Event()
    held = [Job(lambda: (entered.wait(30), released.wait(30))[1]) for _ in range(2)]
    for job in held:
        job.start()
    entered.wait(30)
    last = Job(lambda: (released.set(), threading.current_thread())[1])
    last.start()
    assert [job.result() for job in held] == [True, True]
    assert last.result() is threading.current_thread()


def test_no_thread_starts_once_python_has_stopped_waiting_for_them():
    code = """
        import atexit
        from ferrule.system.background import Job

        @atexit.register
        def last():
            (job := Job(threading.current_thread)).start()
            time.sleep(0.05)
            print(job.result() is threading.current_thread())
    """
    assert run_python(code, FERRULE_NUM_THREADS=3) == "True\n"


def test_llvmlite_lets_code_be_generated_outside_its_lock():
    text = "define i32 @f() { ret i32 7 }"
    emission = link._Emission(text, link.target().processor, True)
    assert emission.code() == link.compile_object(text)


def test_a_job_that_was_interrupted_is_done_again(monkeypatch):
    def interrupt(job):
        raise KeyboardInterrupt

    text = "define i32 @g() { ret i32 8 }"
    finish = link.begin(text)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Job, "result", interrupt)
        finish()
    assert link.load(finish(), {}, ["g"]).address("g")


def layers(xp, x, w):
    for _ in range(16):
        x = xp.tanh(x @ w)
    return x, xp.exp(x).sum(0), xp.sin(x.T).max(0)


def test_a_long_routine_is_compiled_in_pieces_and_equal_nests_once():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(300, 40)), rng.normal(size=(40, 40)) / 6
    program = ferrule.make_program(lambda *a: layers(xp, *a))(x, w)
    emitted = compile_to_llvm(program).emitted
    assert len(emitted.pieces) > 1
    assert 0 < emitted.text.count("fdiv") < 6  # one for each copy of tanh
    found = ferrule.jit(lambda *a: layers(xp, *a))(x, w)
    for ours, theirs in zip(found, layers(np, x, w), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-13)
