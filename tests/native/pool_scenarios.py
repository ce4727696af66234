"""Ways to use the pool. This is a script, because a process has one pool, of one size."""

import ctypes
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ferrule.backends.cpu.runtime import pool
from ferrule.backends.llvm import link
from ferrule.backends.llvm.builder import I64, PTR, Module
from ferrule.system.threads import thread_count

Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
Parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
HEADER = np.zeros(8, np.int64)


def parallel(task, frame, chunks):
    Parallel(pool.imports()["ferrule_parallel"])(task, frame, chunks, HEADER.ctypes.data)


def compile_tally():
    """A task that adds 1 to its chunk's element of the frame."""
    module = Module()
    f = module.function("tally", "void", [PTR, I64, I64], internal=False)
    frame, chunk, _ = f.parameters
    f.emit(f"atomicrmw add {f.offset(frame, 'i64', chunk)}, i64 1 monotonic", I64)
    return link.load(link.compile_object(module.text()), {}, ["tally"])


library = compile_tally()


def each_chunk_runs_once():
    for chunks in [0, 1, 2, 3, 5, 64, 1000] * 300:
        tallies = np.zeros(chunks + 1, np.int64)
        parallel(library.address("tally"), tallies.ctypes.data, chunks)
        assert tallies.tolist() == [1] * chunks + [0]


def every_thread_takes_part():
    count = thread_count()
    barrier, met = threading.Barrier(count, timeout=20), []

    def meet(frame, chunk, thread):
        barrier.wait()
        met.append((chunk, thread))

    parallel(Task(meet), None, count)
    assert sorted(met) == [(i, i) for i in range(count)]


def sleeping_workers_wake():
    for _ in range(3):
        time.sleep(0.05)
        every_thread_takes_part()


def a_call_wakes_only_its_team():
    def wakings():
        tasks = Path("/proc/self/task").glob("*/status")
        counts = (re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", t.read_text()) for t in tasks)
        return np.array([int(count[1]) for count in counts])

    if thread_count() > 2 and sys.platform == "linux":
        time.sleep(0.2)
        before, tallies = wakings(), np.zeros(2, np.int64)
        for _ in range(20):
            parallel(library.address("tally"), tallies.ctypes.data, 2)
            time.sleep(0.005)
        assert np.count_nonzero(wakings() - before > 5) <= 2  # this thread, and one worker


def the_share_of_a_stuck_thread_is_stolen():
    others, released = threading.Semaphore(0), []

    def task(frame, chunk, thread):
        if chunk == 0:
            released.extend(others.acquire(timeout=20) for _ in range(39))
        else:
            others.release()

    if thread_count() > 1:
        parallel(Task(task), None, 40)
        assert released == [True] * 39


def nested_calls_run_on_their_caller():
    threads = []
    inner = Task(lambda frame, chunk, thread: threads.append(thread))
    parallel(Task(lambda frame, chunk, thread: parallel(inner, None, 5)), None, 6)
    assert threads == [0] * 30


def python_threads_share_the_pool():
    with ThreadPoolExecutor(3) as threads:
        for future in [threads.submit(each_chunk_runs_once) for _ in range(3)]:
            future.result()


def a_forked_child_gets_workers():
    child = os.fork()
    if child == 0:
        status = 1
        try:
            every_thread_takes_part()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    assert thread_count() == int(sys.argv[1])
    each_chunk_runs_once()
    sleeping_workers_wake()
    a_call_wakes_only_its_team()
    the_share_of_a_stuck_thread_is_stolen()
    nested_calls_run_on_their_caller()
    python_threads_share_the_pool()
    if hasattr(os, "fork"):
        a_forked_child_gets_workers()
    each_chunk_runs_once()  # so that the process exits with its workers spinning
