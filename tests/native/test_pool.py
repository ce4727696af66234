import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ferrule.system import cgroups
from ferrule.system.threads import thread_count

read_thread_count = thread_count.__wrapped__


@pytest.mark.parametrize("threads", ["1", "2", "5"])
def test_scenarios(threads):
    script = Path(__file__).with_name("pool_scenarios.py")
    environment = {**os.environ, "FERRULE_NUM_THREADS": threads}
    subprocess.run([sys.executable, script, threads], env=environment, check=True, timeout=120)


@pytest.mark.parametrize("setting", ["0", "-2", "1.5", "many", ""])
def test_a_bad_thread_count_is_explained(setting, monkeypatch):
    monkeypatch.setenv("FERRULE_NUM_THREADS", setting)
    with pytest.raises(ValueError, match="FERRULE_NUM_THREADS must be a positive integer"):
        read_thread_count()


def test_the_default_is_the_available_cores(monkeypatch):
    for name in ("FERRULE_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cgroups, "cpu_quota", lambda root: math.inf)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 2, 4}, raising=False)
    assert read_thread_count() == 3
