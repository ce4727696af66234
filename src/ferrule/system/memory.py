"""How much memory this process may use, and how much of it a core keeps in cache.

Linux may promise more than it has, and promises take no notice of a container's limit.
"""

from __future__ import annotations

import functools
import math
import os
import re
import sys
from pathlib import Path

from ferrule.system import windows
from ferrule.system.cgroups import folders, limit, text_of


@functools.cache
def memory_limit(root: Path = Path("/")) -> float:
    """The bytes of memory and swap that the machine has, or that this process's cgroups allow."""
    if sys.platform == "win32":
        return windows.commit_limit()
    memory: float = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    swap: float = 0
    both = math.inf
    if found := re.search(r"^SwapTotal:\s*(\d+) kB", text_of(root / "proc/meminfo"), re.MULTILINE):
        swap = 1024 * int(found[1])
    for group in folders(root, "memory"):
        memory = min(memory, limit(group / "memory.max"), limit(group / "memory.limit_in_bytes"))
        swap = min(swap, limit(group / "memory.swap.max"))
        both = min(both, limit(group / "memory.memsw.limit_in_bytes"))
    return min(memory + swap, both)


def cache_sizes() -> dict[int, int]:
    """The bytes of the first core's data caches, by level, on a system that lists them."""
    return {
        int((cache / "level").read_text()): 1024 * int(size.read_text().rstrip("K\n"))
        for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        if ((cache := size.parent) / "type").read_text() != "Instruction\n"
    }
