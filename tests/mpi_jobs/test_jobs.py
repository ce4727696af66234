"""Launching real MPI jobs, each with a time limit. The checks are in `check_*.py`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ferrule.system.threads import thread_count

SCRIPT = Path(__file__).with_name("on_every_rank.py")
CHECKS = "".join(path.read_text() for path in SCRIPT.parent.glob("check_*.py"))


def launch(ranks, *arguments, seconds=900):
    """Run Python on `ranks` processes; with None, without a launcher."""
    command = [sys.executable, *map(str, arguments)]
    if ranks is not None:
        folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        launcher = os.environ.get("MPIEXEC") or shutil.which("mpiexec", path=folders)
        command = [launcher, "-n", str(ranks), *command]
    environment = {key: value for key, value in os.environ.items() if "THREADS" not in key}
    environment |= {
        "MPIEXEC_TIMEOUT": str(seconds),  # the launcher ends its own ranks
        # There may be more ranks than cores: MPICH must sleep as it waits, and Open MPI allow it.
        "MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        # Open MPI keeps to shared memory, by the layer that overruns receives, and may run as root.
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=seconds + 60
    )


@pytest.mark.parametrize("ranks", [2, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 3))])
def test_every_check_passes(ranks):
    job = launch(ranks, SCRIPT, *["--all"] * (ranks == 3))
    assert job.returncode == 0, job.stdout + job.stderr
    count = CHECKS.count("\n@check\n") + (ranks == 3) * CHECKS.count("\n@slow_check\n")
    assert job.stdout.count("passed") == count > 0


def test_without_a_launcher_the_world_has_one_rank():
    job = launch(None, "-c", "import ferrule; print(ferrule.mpi.allgather(2.0))")
    assert job.stdout == "[2.]\n", job.stderr


@pytest.mark.parametrize("module", ["ferrule", "ferrule.mpi"])
def test_an_exception_on_one_rank_ends_the_job(module):
    program = (
        "from mpi4py import MPI\n"
        f"import {module}\n"
        "if MPI.COMM_WORLD.rank == 1:\n"
        "    raise KeyError('only here')\n"
        "ferrule.jit(lambda x: ferrule.mpi.recv(x, 1))(0.0)\n"
    )
    job = launch(2, "-c", program)
    assert job.returncode != 0
    assert "Traceback" in job.stderr and "KeyError: 'only here'" in job.stderr
    assert "timed out" not in (job.stdout + job.stderr).lower()


def test_an_allreduce_with_one_empty_rank_ends_the_job():
    program = (
        "from mpi4py import MPI\n"
        "from ferrule import mpi\n"
        "mpi.allreduce([1.0] * 3 * MPI.COMM_WORLD.rank, MPI.SUM)\n"
    )
    job = launch(2, "-c", program)
    assert job.returncode != 0
    assert "timed out" not in (job.stdout + job.stderr).lower()


@pytest.mark.slow
def test_requests_that_stay_open_do_not_hold_up_the_exit():
    program = (
        "import numpy as np\n"
        "from mpi4py import MPI\n"
        "from ferrule import mpi\n"
        "x, other = np.ones(10**6), 1 - MPI.COMM_WORLD.rank\n"
        "mpi.irecv(x, other, tag=1), mpi.isend(x, other, tag=2)\n"
    )
    job = launch(2, "-c", program, seconds=60)
    assert job.returncode == 0, job.stderr
    assert "irecv is never waited for" in job.stderr


ON_THREADS = """
import os, threading, time, mpi4py
os.environ["FERRULE_NUM_THREADS"] = "2"
mpi4py.rc.thread_level = {level!r}
from mpi4py import MPI
from ferrule import mpi

def attempt():
    try:
        print(mpi.allreduce(7.0, MPI.SUM))
    except RuntimeError as error:
        print(error)

attempt()
thread = threading.Thread(target=attempt)
thread.start()
thread.join()
"""
# Rank 0 stays in a barrier until its other thread has tried.
AT_ONCE = """
if MPI.COMM_WORLD.rank == 0:
    def attempt():
        for _ in range(6000):
            try:
                mpi.barrier(comm=MPI.COMM_SELF)
                time.sleep(0.01)
            except RuntimeError as error:
                print(error)
                break
        open({signal!r}, "w").close()
    threading.Timer(0.5, attempt).start()
else:
    while not os.path.exists({signal!r}):
        time.sleep(0.01)
mpi.barrier()
"""


@pytest.mark.slow
@pytest.mark.parametrize("level", ["single", "funneled"])
def test_a_call_from_a_thread_that_mpi_does_not_allow_raises(level):
    job = launch(None, "-c", ON_THREADS.format(level=level))
    first, second = job.stdout.splitlines()
    assert first == "7.0" and "allreduce runs on another thread" in second
    assert ("THREAD_SINGLE" in job.stderr) == (level == "single")


@pytest.mark.slow
def test_serialized_threads_must_take_turns(tmp_path):
    program = ON_THREADS.format(level="serialized") + AT_ONCE.format(signal=str(tmp_path / "tried"))
    job = launch(2, "-c", program, seconds=120)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("14.0") == 4 and "while another thread is in MPI" in job.stdout


PROFILER = """
int calls;
int (*barrier)(void *);
int MPI_Barrier(void *comm) { calls++; return barrier(comm); }
"""
PROFILED = """
import ctypes
from mpi4py import MPI
from ferrule import jit, mpi
profiler = ctypes.CDLL(None)
real = ctypes.cast(ctypes.CDLL(MPI.__file__).PMPI_Barrier, ctypes.c_void_p)
ctypes.c_void_p.in_dll(profiler, "barrier").value = real.value
mpi.barrier()
jit(lambda: mpi.barrier())()
print(ctypes.c_int.in_dll(profiler, "calls").value)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="LD_PRELOAD is Linux's")
def test_a_preloaded_profiler_sees_the_calls(tmp_path, monkeypatch):
    library = tmp_path / "profiler.so"
    command = ["cc", "-shared", "-fPIC", "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=PROFILER, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    job = launch(None, "-c", PROFILED)
    assert job.stdout == "2\n", job.stderr


def test_a_missing_extra_names_the_install_command():
    job = launch(None, "-c", "import sys; sys.modules['mpi4py'] = None; import ferrule.mpi")
    assert 'pip install "ferrule[mpi]"' in job.stderr


@pytest.mark.parametrize(
    ("setting", "own", "threads"),
    [
        ({}, 16, 16),
        ({"MPI_LOCALNRANKS": "4"}, 16, 4),
        ({"MPI_LOCALNRANKS": "4"}, 4, 4),  # the launcher has bound the rank already
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 1, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "40"}, 16, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": "2(x30),8"}, 16, 2),
        ({"MPI_LOCALNRANKS": "4", "FERRULE_NUM_THREADS": "7"}, 16, 7),
    ],
)
def test_ranks_divide_sixteen_cores(setting, own, threads, monkeypatch):
    monkeypatch.setattr(os, "environ", setting)
    monkeypatch.setattr("ferrule.system.cgroups.cpu_quota", lambda root: float("inf"))
    monkeypatch.setattr(
        os, "sched_getaffinity", lambda process: set(range(16 if process else own)), raising=False
    )
    assert thread_count.__wrapped__() == threads
