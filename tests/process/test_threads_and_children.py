"""Threads, forked and spawned children, and the end of the process."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from process.support import run_python

import ferrule
import ferrule.numpy as xp
from ferrule.jitting.runner import executable_of

pytestmark = pytest.mark.slow

# Each is the first use of other lazily loaded modules.
JOBS = """
        x = np.linspace(1, 2, 200_000)
        a = np.eye(40) * 4
        jobs = [
            lambda: ferrule.jit(lambda x: xp.exp(x).sum())(x) / np.exp(x).sum(),
            lambda: ferrule.lax.fori_loop(0, 3000, lambda i, c: c + 1, 0) / 3000,
            lambda: ferrule.jit(xp.linalg.inv)(a)[3, 3] * 4,
            lambda: ferrule.vmap(ferrule.nn.relu)(x)[0],
            lambda: ferrule.random.uniform(ferrule.random.key(0)) < 1,
            lambda: ferrule.scipy.special.gammaln(2.0) + 1,
            lambda: ferrule.jit(ferrule.primitive("()->()")(np.cos))(0.0),
            lambda: ferrule.hessian(ferrule.checkpoint(lambda v: v * v / 2))(3.0),
            lambda: ferrule.interpreters.rewrite(xp.cos, {})(0.0),
            lambda: ferrule.jit(lambda x: xp.sort(x)[0], shapes=("n",))(x),
        ]
"""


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


def test_threads_may_share_one_function():
    function = ferrule.jit(lambda x: xp.roll(xp.exp(x), 1) / xp.exp(x).sum())
    inputs = [np.random.default_rng(seed).normal(size=200_000) for seed in range(24)]
    with ThreadPoolExecutor(4) as threads:
        for x, found in zip(inputs, threads.map(function, inputs), strict=True):
            np.testing.assert_allclose(found, np.roll(np.exp(x), 1) / np.exp(x).sum())


def test_threads_load_trace_compile_and_call_at_once():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        barrier = threading.Barrier(2 * len(jobs))
        with ThreadPoolExecutor(barrier.parties) as threads:
            found = list(threads.map(lambda job: (barrier.wait(), float(job()))[1], 2 * jobs))
        np.testing.assert_allclose(found, 1)
    """
    run_python(JOBS + code, FERRULE_NUM_THREADS=3)


@pytest.mark.posix
def test_a_child_works_whatever_another_thread_was_doing():
    """The other thread is in turn importing, tracing, compiling and calling."""
    code = """
        progress = []
        def work():
            while len(children) < 7:
                for job in jobs:
                    progress.append(job)
                    job()
        children = []
        threading.Thread(target=work).start()
        for count in (1, 2, 3, 7, 11, 12, 13):
            while len(progress) < count:
                time.sleep(0.002)
            if not (child := os.fork()):
                signal.alarm(200)
                os._exit(not np.allclose([float(job()) for job in jobs[:3]], 1))
            children.append(child)
        print(*(os.waitpid(child, 0)[1] for child in children))
    """
    # OpenBLAS's own threads do not survive a fork that comes in the middle of a call.
    output = run_python(JOBS + code, FERRULE_NUM_THREADS=3, OPENBLAS_NUM_THREADS=1)
    assert set(output.split()) == {"0"}


@pytest.mark.posix
def test_a_child_can_flatten_while_its_parent_was_flattening():
    code = """
        children = []
        def work():
            while len(children) < 30:
                ferrule.tree.leaves([np.ones(2)] * 50)
        for _ in range(2):
            threading.Thread(target=work).start()
        for _ in range(30):
            time.sleep(0.003)
            if not (child := os.fork()):
                signal.alarm(60)
                ferrule.tree.leaves(type("New", (), {})())  # optree locks its table to add a type
                os._exit(0)
            children.append(child)
        print(*(os.waitpid(child, 0)[1] for child in children))
    """
    assert set(run_python(code).split()) == {"0"}


@pytest.mark.posix
def test_what_is_loaded_late_takes_no_lock_around_a_fork():
    """If it were loaded while a fork waits, it would release the lock without having taken it."""
    code = """
        os.register_at_fork = lambda **hooks: "before" in hooks and print(hooks)
        for job in jobs:
            job()
    """
    assert run_python(JOBS + code) == ""


@pytest.mark.posix
def test_a_child_can_trace_while_its_parent_was_inside_a_derivative_rule():
    code = """
        def scaled(pause):
            f = ferrule.custom_jvp(lambda x: 2 * x)
            f.defjvp(lambda x, t: (pause(), (f(*x), 2 * t[0]))[1])
            return ferrule.grad(ferrule.grad(ferrule.jit(lambda x: f(x) * x)))(1.0)
        inside, calls = threading.Event(), iter(range(9))
        def pause():
            if next(calls):
                inside.set()
                threading.Event().wait()
        threading.Thread(target=scaled, args=[pause], daemon=True).start()
        inside.wait()
        if not os.fork():
            signal.alarm(100)
            os._exit(int(scaled(lambda: None)))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code) == "4\n"


def test_children_of_multiprocessing_use_threads_after_the_parent_has():
    code = """
        import multiprocessing
        f, x = ferrule.jit(xp.sin), np.ones(10**6)
        expected = f(x)
        for method in {"fork", "spawn"} & {*multiprocessing.get_all_start_methods()}:
            with multiprocessing.get_context(method).Pool(1) as children:
                assert (children.apply(f, [x]) == expected).all()
                # A thread that has compiled may take a moment to end.
                tasks = (children.apply(os.listdir, ["/proc/self/task"]) for _ in range(10_000))
                assert sys.platform != "linux" or 3 in map(len, tasks)
    """
    run_python(code, FERRULE_NUM_THREADS=3, OPENBLAS_NUM_THREADS=1)


def test_python_exits_cleanly_with_daemon_threads_in_compiled_code():
    code = """
        from ferrule import lax
        def endless(step):
            return ferrule.jit(lambda x, n: lax.fori_loop(0, n, lambda i, x: step(x), x))
        x, short = np.ones(10**6), ferrule.jit(xp.sin)
        loops = [endless(xp.sin), endless(lambda x: xp.sin(x) / x.sum())]
        loops.append(endless(lambda x: xp.sort(1j * x).imag))  # which calls back into Python
        def call_often():
            while True:
                short(x)
        def compile_often():
            for n in range(10**6):
                ferrule.jit(lambda x: xp.tanh(x) + n)(x[:99])
        for loop in loops:
            loop(x, 1)
            threading.Thread(target=loop, args=(x, 10**15), daemon=True).start()
        for target in (call_often, compile_often):
            threading.Thread(target=target, daemon=True).start()
        time.sleep(0.2)
    """
    run_python(code, FERRULE_NUM_THREADS=3)


@pytest.mark.parametrize(
    "job", ["pair(x)", "ferrule.tree.map(xp.sin, [x, x])", "derivatives({0: x})"]
)
def test_python_exits_cleanly_with_daemon_threads_among_trees(job):
    code = f"""
        x, pair = np.ones(4), ferrule.jit(lambda x: (x, -x) * 20)
        derivatives = ferrule.grad(lambda tree: tree[0].sum())
        pair(x)
        started = threading.Semaphore(0)
        def work(count):
            for _ in range(count):
                {job}
                started.release()
        for count in (10**12, 10**12, 10**12, 1):
            thread = threading.Thread(target=work, args=[count], daemon=True)
            thread.start()
        thread.join()  # a daemon may also end in the usual way
        for _ in range(50):
            started.acquire()
    """
    run_python(code)


@pytest.mark.posix
def test_idle_workers_sleep():
    code = """
        sine = ferrule.jit(xp.sin).lower(np.ones(10**6)).compile()
        before = set(os.listdir("/proc/self/task"))
        sine(np.ones(10**6))
        workers = set(os.listdir("/proc/self/task")) - before
        def statuses():
            time.sleep(0.1)
            lines = (line for w in workers for line in open(f"/proc/self/task/{w}/status"))
            return str([line for line in lines if "State" in line or "ctxt_switches" in line])
        # They are asleep, and not even woken to look around.
        pairs = ((statuses(), statuses()) for _ in range(50))
        assert any(earlier == later and "running" not in later for earlier, later in pairs)
        print(len(workers))
    """
    assert run_python(code, FERRULE_NUM_THREADS=4) == "3\n"


@pytest.mark.parametrize("index", [2, 99])
def test_the_native_entry_needs_no_python(index):
    x, result = np.linspace(0, 1, 50), np.zeros(())
    program = ferrule.make_program(lambda x, i: xp.cumsum(x * np.arange(50))[i])(x, index)
    entry = executable_of(program).native()
    memory = np.zeros(entry.arena_bytes + 64, np.uint8)
    arena = memory[-memory.ctypes.data % 64 :]
    arrays = [x, np.array(index), result, *entry.fixed, arena]
    addresses = np.array([array.ctypes.data for array in arrays], np.uintp)
    status = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(entry.address)(addresses.ctypes.data)
    if index == 2:
        assert (status, result) == (0, x[1] + 2 * x[2])
    else:
        assert "index 99 is out of range" in str(entry.error(status, *arena[:16].view(np.int64)))


def test_python_exits_quietly_with_code_that_nothing_has_waited_for(tmp_path):
    code = "ferrule.jit(xp.linalg.eigh).lower(np.ones((64, 3, 3))).as_text()"
    run_python(code, FERRULE_NUM_THREADS=2, FERRULE_CACHE_DIR=tmp_path)


@pytest.mark.posix
def test_a_fork_waits_for_the_code_that_other_threads_are_compiling(tmp_path):
    code = """
        stack = np.broadcast_to(np.diag([3.0, 2.0, 1.0]), (64, 3, 3))
        f = ferrule.jit(lambda a: xp.linalg.svdvals(a).sum())
        f.lower(stack).as_text()  # which starts on the routine for the SVD, and does not wait
        if os.fork() == 0:
            os._exit(int(f(stack) != 384))
        print(os.waitstatus_to_exitcode(os.wait()[1]), f(stack))
    """
    assert run_python(code, FERRULE_NUM_THREADS=2, FERRULE_CACHE_DIR=tmp_path) == "0 384.0\n"
