"""Refusing what cannot fit in memory, before the system grants it and later kills the process.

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
from typing import Any

from ferrule.core.source import located
from ferrule.core.types import ShapedArray

# Indices are int64, with room for the sums that loops and strides make of them.
MOST_ELEMENTS = 2**62
# No limit is looked up for less than this, since Python itself takes as much.
NEGLIGIBLE_BYTES = 2**25


def array_bytes(type: ShapedArray) -> int:
    """Of a type with no symbolic size."""
    return math.prod(type.shape, start=type.dtype.itemsize)  # type: ignore[return-value]


def require_memory(size: int, what: str) -> None:
    """Raise `MemoryError` if `what` needs more bytes than this process could ever have."""
    if size > NEGLIGIBLE_BYTES and size > (limit := memory_limit()):
        raise MemoryError(
            located(
                f"{what} needs {_in_units(size)}, but this process may use only "
                f"{_in_units(limit)}. Work on pieces with lax.map, or use checkpoint for a "
                "gradient; jit stores no array that is only reduced."
            )
        )


def require_room_for(*arrays: Any) -> None:
    """For NumPy arrays that are about to be copied, or types with no symbolic size."""
    for x in arrays:
        if (size := math.prod(x.shape) * x.dtype.itemsize) > NEGLIGIBLE_BYTES:
            require_memory(size, f"the array {ShapedArray(x.shape, x.dtype)}")


def require_countable(elements: int, what: str) -> None:
    if elements > MOST_ELEMENTS:
        raise MemoryError(
            located(f"{what} is too large to index with int64. Check its shape, or work on pieces.")
        )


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


def _in_units(size: float) -> str:
    if size >= 2**70:
        return f"over 2**{int(size).bit_length() - 1} bytes"
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
