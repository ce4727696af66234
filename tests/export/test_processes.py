"""Exported libraries in a process with no Python: threads, forks, limits and cores."""

import os
import sys
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
from export.calling import run

import ferrule
import ferrule.numpy as xp
from ferrule import export
from ferrule.system import cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def of_any_length(function):
        return ferrule.jit(function, shapes=("n",)).lower(np.ones(4))

    folder = tmp_path_factory.mktemp("libraries")
    functions = {
        "total": of_any_length(lambda x: xp.exp(x).sum()),
        "table": of_any_length(lambda x: xp.sort(xp.outer(x, x).ravel()).sum()),
        "pick": ferrule.jit(lambda x, n: x[n]).lower(np.ones(4), 0),
        "root": ferrule.jit(lambda x: xp.fmax(xp.sqrt(x), 0)).lower(1.0),
    }
    export.library(folder, "first", functions)
    export.library(folder, "second", {"total": of_any_length(lambda x: xp.sin(x).sum())})
    source = Path(__file__).with_name("callers.c")
    run(folder, "cc", source, "-I.", "libfirst.a", "libsecond.a", "-lm", "-pthread", "-ldl")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["threads", "fork", "memory", "traps", "unloading"])
def test_a_process(folder, scenario):
    run(folder, "./a.out", scenario, float(np.sqrt(1e-310)).hex())


@pytest.mark.slow
def test_the_environment_says_how_many_threads_start(folder, monkeypatch):
    monkeypatch.delenv("FERRULE_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert run(folder, "./a.out", "count") == "1"
    monkeypatch.setenv("FERRULE_NUM_THREADS", "3")
    assert run(folder, "./a.out", "count") == "3"


# The rank has 16 cores, and the launcher, which is process 5, has 48.
CORES = """
#define _GNU_SOURCE
#include <sched.h>
#include <unistd.h>
static int affinity(int process, size_t size, cpu_set_t *cores) {
    CPU_ZERO(cores);
    for (int n = 0; n < (process == 5 ? 48 : 16); n++) CPU_SET(n, cores);
    return 0;
}
#define sched_getaffinity affinity
#define getppid() 7
#define ROOT "."
#include "cores.c"
int main(void) { return printf("%ld", usual_threads()) < 0; }
"""
WRAPPER = {"proc/7/environ": "A=1\0MPI_LOCALNRANKS=4\0", "proc/7/status": "Pid:\t7\nPPid:\t5\n"}
UNIFIED = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
    "sys/fs/cgroup/job/cpu.max": "550000 100000\n",
}
LEGACY = {
    "proc/self/cgroup": "3:cpuset:/other\n2:cpuacct,cpu:/docker/unseen\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}
SLURM = {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_CPUS_ON_NODE": "32"}
MACHINES = [
    ({}, {}, 16),
    ({"OMP_NUM_THREADS": "5,2"}, {}, 5),
    ({"OMP_NUM_THREADS": "99"}, {}, 16),
    ({"OMP_NUM_THREADS": "3x"}, {}, 16),
    *(({"OMP_NUM_THREADS": x}, {}, 16) for x in ("", "0", "-2", "+3", "3 4", "2.5", "9" * 30)),
    ({"OMP_NUM_THREADS": " 3 , 2"}, {}, 3),
    ({}, UNIFIED, 6),
    ({"OMP_NUM_THREADS": "8"}, LEGACY, 3),
    ({"MPI_LOCALNRANKS": "4"}, {}, 4),
    ({"MPI_LOCALNRANKS": "4"}, WRAPPER, 12),
    ({"MPI_LOCALNRANKS": "4"}, WRAPPER | UNIFIED, 1),
    (SLURM, {}, 4),
    (SLURM | {"SLURM_NODEID": "1"}, {}, 4),
    (SLURM | {"SLURM_NODEID": "2"}, {}, 8),
]


def test_cores_are_counted_as_python_counts_them(tmp_path, monkeypatch):
    (tmp_path / "main.c").write_text(CORES)
    run(tmp_path, "cc", "-Wall", "-Werror", "main.c", f"-I{resources.files(export)}")
    for number, (environment, files, expected) in enumerate(MACHINES):
        (root := tmp_path / str(number)).mkdir()
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        settings = (f"{name}={value}" for name, value in environment.items())
        assert int(run(root, "env", "-i", *settings, "../a.out")) == expected, environment
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            patch.setattr(os, "getppid", lambda: 7)
            patch.setattr(os, "sched_getaffinity", lambda n: range(48 if n == 5 else 16))
            assert cores.given_cores(root) == expected, environment
