from pathlib import Path

from mpi_jobs.test_jobs import launch
from xla.running import QUICKLY


def test_every_operation_on_two_ranks(monkeypatch):
    flags = QUICKLY | {"xla_force_host_platform_device_count": 2}
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setenv("XLA_FLAGS", " ".join(f"--{k}={v}".lower() for k, v in flags.items()))
    job = launch(2, Path(__file__).with_name("messages_on_every_rank.py"), seconds=300)
    assert job.stdout.count("passed") == 2, job.stdout + job.stderr
    assert job.returncode == 0
