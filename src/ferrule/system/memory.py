"""How much memory this process may use, and how much of it a core keeps in cache.

Linux may promise more than it has, and promises take no notice of a container's limit.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path


@functools.cache
def memory_limit(root: Path = Path("/")) -> float:
    """The bytes of memory and swap that the machine has, or that this process's cgroups allow."""
    memory: float = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    swap: float = 0
    both = math.inf
    if found := re.search(r"^SwapTotal:\s*(\d+) kB", _text(root / "proc/meminfo"), re.MULTILINE):
        swap = 1024 * int(found[1])
    for group in _cgroups(root):
        memory = min(memory, _limit(group / "memory.max"), _limit(group / "memory.limit_in_bytes"))
        swap = min(swap, _limit(group / "memory.swap.max"))
        both = min(both, _limit(group / "memory.memsw.limit_in_bytes"))
    return min(memory + swap, both)


def _cgroups(root: Path) -> Iterator[Path]:
    """The folders of this process's groups and of all above them, in either version of cgroups.

    A container sees its own group at the top, so some of these may not exist.
    """
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / g for g in (group, *group.parents))


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""


def _limit(path: Path) -> float:
    text = _text(path).strip()
    return int(text) if text.isdecimal() else math.inf


def cache_sizes() -> dict[int, int]:
    """The bytes of the first core's data caches, by level, on a system that lists them."""
    return {
        int((cache / "level").read_text()): 1024 * int(size.read_text().rstrip("K\n"))
        for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        if ((cache := size.parent) / "type").read_text() != "Instruction\n"
    }
