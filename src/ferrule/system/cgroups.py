"""The limits that Linux's control groups put on this process, in either version of them."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def folders(root: Path, controller: str) -> Iterator[Path]:
    """Of this process's groups and of all above them.

    A container sees its own group at the top, so some of these may not exist.
    """
    for line in text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            # Controllers that share a folder, as "cpu,cpuacct" do, each have a link to it.
            top = root / "sys/fs/cgroup" / (controllers and controller)
            yield from (top / g for g in (group, *group.parents))


def text_of(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""


def limit(path: Path, word: int = 0) -> float:
    """A number in a file. No limit is written as "max" or as -1."""
    text = "".join(text_of(path).split()[word : word + 1])
    return int(text) if text.isdecimal() else math.inf


def cpu_quota(root: Path) -> float:
    """How many cores' time this process's groups may use."""
    quota = math.inf
    for group in folders(root, "cpu"):
        for time, period in (
            (limit(group / "cpu.max"), limit(group / "cpu.max", 1)),
            (limit(group / "cpu.cfs_quota_us"), limit(group / "cpu.cfs_period_us")),
        ):
            if 0 < period < math.inf:
                quota = min(quota, time / period)
    return quota
