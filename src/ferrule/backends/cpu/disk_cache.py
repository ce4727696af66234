"""Machine code kept on disk, so that another process need not have LLVM compile it again.

The cache is disposable: whatever goes wrong with it, the code is compiled anew. An entry is named
by a digest of all that it depends on, and starts with a digest of its own contents.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from ferrule.core.version import VERSION

_SUFFIX = ".code"
_MOST_BYTES = 256 * 2**20
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path | None:
    """The folder, made if need be; None if there is none that only this user can write to."""
    folder = Path(os.environ.get("FERRULE_CACHE_DIR") or platformdirs.user_cache_path("ferrule"))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    # Whoever can write here can run code in this process.
    return folder if status.st_uid == os.geteuid() and not status.st_mode & 0o022 else None


def cached(description: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, where `description` says everything that this depends on."""
    folder = cache_folder()
    if folder is None:
        return make()
    name = hashlib.sha256(f"{VERSION}\n{description}".encode()).hexdigest()
    path = folder / (name + _SUFFIX)
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == _seal(name, entry[_DIGEST_BYTES:]):
            return entry[_DIGEST_BYTES:]
    contents = make()
    with contextlib.suppress(OSError):
        _write(path, _seal(name, contents) + contents)
        if name.startswith("00"):  # one write in 256 pays for looking at every entry
            _trim(folder)
    return contents


def _seal(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _write(path: Path, entry: bytes) -> None:
    """Readers see the whole entry or none of it."""
    descriptor, partial = tempfile.mkstemp(_SUFFIX, "partial-", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(entry)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Remove the oldest entries, down to the limit."""
    entries = [(path.stat(), path) for path in folder.glob("*" + _SUFFIX)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)
