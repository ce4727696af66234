"""The cores that this process is given: by its binding, by a quota, and as one of several ranks.

`export/cores.c` does the same for a process with no Python.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
from pathlib import Path

from ferrule.system import cgroups, windows

_SRUN = "SLURM_STEP_TASKS_PER_NODE"
# Under Slurm, an MPI launcher starts its own daemons with srun, so its count comes first.
# Beside each count is the variable that numbers the ranks on a machine.
_LOCAL_RANK_COUNTS = {
    "MPI_LOCALNRANKS": "MPI_LOCALRANKID",  # MPICH and Intel MPI
    "OMPI_COMM_WORLD_LOCAL_SIZE": "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_SIZE": "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_SIZE": "PALS_LOCAL_RANKID",
    _SRUN: "SLURM_LOCALID",
}


def given_cores(root: Path = Path("/")) -> int:
    """How many threads this process should keep busy."""
    own, quota = _cores_of(0), cgroups.cpu_quota(root)
    variable, ranks = _ranks()
    if asked := _number("OMP_NUM_THREADS"):
        return math.ceil(min(asked, len(own), quota))
    # This rank may be bound to its share already, so it is all the ranks' cores that are divided.
    shared = len(own)
    if ranks > 1:
        on_node = _number("SLURM_CPUS_ON_NODE") if variable == _SRUN else None
        shared = on_node or len(own | _cores_of(_launcher(root, variable)))
    return max(1, min(len(own), math.ceil(min(shared, quota)) // ranks))


def ranks_on_this_machine() -> int:
    """How many processes of an MPI job share these cores, as its launcher tells them."""
    return _ranks()[1]


def local_rank() -> int | None:
    """This process's number among those; None if no launcher started it."""
    variable, _ = _ranks()
    return _number(_LOCAL_RANK_COUNTS[variable]) if variable else None


def _ranks() -> tuple[str, int]:
    """The variable that counts them, and the count."""
    for name in _LOCAL_RANK_COUNTS:
        # Slurm lists every machine, as in "4(x2),3". If ours is not known, the fullest is taken.
        runs = re.findall(r"(?:^|,)(\d+)(?:\(x(\d{1,6})\))?", os.environ.get(name, ""))
        if counts := [int(count) for count, times in runs for _ in range(int(times or 1))]:
            node = _number("SLURM_NODEID") if name == _SRUN else None
            is_known = node is not None and node < len(counts)
            return name, max(1, counts[node or 0] if is_known else max(counts))
    return "", 1


def _number(variable: str) -> int | None:
    """Of a list, as OpenMP has for nested loops, the first."""
    text = os.environ.get(variable, "").partition(",")[0].strip()
    return int(text) if text.isdecimal() else None


def _launcher(root: Path, variable: str) -> int:
    """The nearest ancestor that was not given `variable`. Those below it are wrappers."""
    process = os.getppid()
    while f"\0{variable}=" in "\0" + cgroups.text_of(root / f"proc/{process}/environ"):
        status = cgroups.text_of(root / f"proc/{process}/status")
        if not (parent := re.search(r"^PPid:\s*([1-9]\d*)", status, re.MULTILINE)):
            break
        process = int(parent[1])
    return process


def _cores_of(process: int) -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        with contextlib.suppress(OSError):
            return set(os.sched_getaffinity(process))
    if sys.platform == "win32" and process == 0 and (cores := windows.affinity()):
        return cores
    return set(range(os.cpu_count() or 1))
