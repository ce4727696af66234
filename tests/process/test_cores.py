"""How many threads a process takes, on machines that are described by files and variables."""

import os

import pytest

from ferrule.system.cores import given_cores

MPICH, OPEN_MPI = {"MPI_LOCALNRANKS": "4"}, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}
SRUN = {"SLURM_STEP_TASKS_PER_NODE": "8(x2),3", "SLURM_CPUS_ON_NODE": "64", "SLURM_NODEID": "1"}
V1, V2 = "4:cpu,cpuacct:/jobs/7\n3:cpuset:/\n0::/", "0::/jobs/7"


@pytest.fixture
def cores(tmp_path, monkeypatch):
    def count(variables=None, own=64, wrappers=0, launcher=64, files=None):
        """Process 10 is the launcher, and the wrappers follow it."""
        variables, files = variables or {}, dict(files or {})
        for process in range(11, 11 + wrappers):
            files[f"proc/{process}/environ"] = "".join(f"{k}={v}\0" for k, v in variables.items())
            files[f"proc/{process}/status"] = f"Name:\tbash\nPPid:\t{process - 1}\n"
        files["proc/10/environ"], files["proc/10/status"] = "HOME=/\0", "PPid:\t1\n"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, newline="")

        def affinity(process):
            return set(range({1: 128, 10: launcher}.get(process, own)))

        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            patch.setattr(os, "getppid", lambda: 10 + wrappers)
            patch.setattr(os, "sched_getaffinity", affinity, raising=False)
            return given_cores(tmp_path)

    return count


@pytest.mark.parametrize("wrappers", [0, 2])
@pytest.mark.parametrize(
    ("variables", "own", "launcher", "threads"),
    [
        (MPICH, 64, 64, 16),
        (OPEN_MPI, 16, 64, 16),  # bound to its share
        (OPEN_MPI, 32, 64, 16),  # bound to a socket, with another rank
        (MPICH, 8, 8, 2),  # the whole job is bound
        (MPICH | SRUN, 8, 8, 2),
        (SRUN, 8, 64, 8),
        (SRUN, 64, 128, 8),  # Slurm's daemon is outside the job's cores
        (SRUN, 8, 2, 8),  # or is kept on a few
        (SRUN | {"SLURM_NODEID": "2", "SLURM_CPUS_ON_NODE": "24"}, 8, 64, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x2),3"}, 8, 64, 8),
        (MPICH | {"OMP_NUM_THREADS": "20"}, 64, 64, 20),
    ],
)
def test_ranks_divide_the_cores_once(cores, variables, own, launcher, threads, wrappers):
    assert cores(variables, own, wrappers, launcher) == threads


@pytest.mark.parametrize(
    ("setting", "threads"), [("3", 3), (" 4,2", 4), ("99", 64), ("", 64), ("0", 64), ("all", 64)]
)
def test_openmps_setting(cores, setting, threads):
    assert cores({"OMP_NUM_THREADS": setting}) == threads


def quota(time, group="cpu/jobs/7"):
    return {f"{group}/cpu.cfs_quota_us": f"{time}\n", f"{group}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "variables", "threads"),
    [
        (V2, {"jobs/7/cpu.max": "200000 100000\n"}, {}, 2),
        (V2, {"jobs/7/cpu.max": "max 100000\n"}, {}, 64),
        (V2, {"jobs/7/cpu.max": "900000 100000\n", "jobs/cpu.max": "125000 50000\n"}, {}, 3),
        (V2, {"cpu.max": "10000 100000\n"}, {}, 1),  # as a container sees it
        (V2, {"cpu.max": "800000 100000\n"}, MPICH, 2),
        (V2, {"cpu.max": "800000 100000\n"}, {"OMP_NUM_THREADS": "32"}, 8),
        (V2, {"cpu.max": "\n"}, {}, 64),
        (V1, quota(400_000), {}, 4),
        (V1, quota(-1), {}, 64),
        (V1, quota(-1) | quota(600_000, "cpu"), {}, 6),
    ],
)
def test_a_quota(cores, groups, files, variables, threads):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert cores(variables, files=files | {"proc/self/cgroup": groups}) == threads
