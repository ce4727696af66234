"""Telling one state of Ferrule's source from another, as a cache of its own work must."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterator

from ferrule.system import IMPORTED_AT, PACKAGE_FOLDER

_COARSEST_FILE_TIME = 2 * 10**9  # nanoseconds


@functools.cache
def source_stamp(*packages: str) -> str | None:
    """Of these packages of Ferrule's, by their files' sizes and times: reading them would be slow.

    None if the files may not be those that this process has imported, or cannot be listed.
    """
    try:
        files = sorted(file for name in packages for file in _files_in(PACKAGE_FOLDER + name))
    except OSError:
        return None
    if not files or max(changed for *_, changed in files) > IMPORTED_AT - _COARSEST_FILE_TIME:
        return None
    return hashlib.sha256(ascii(files).encode()).hexdigest()


def _files_in(folder: str) -> Iterator[tuple[str, int, int, int]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith((".py", ".pyc")):
                status = entry.stat()
                yield entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            elif entry.is_dir() and entry.name != "__pycache__":
                yield from _files_in(entry.path)
