"""Machine code kept on disk, so that another process need not compile it again.

The cache is disposable: whatever goes wrong with it, the code is compiled again. An entry is named
by a digest of all that it depends on, and starts with a digest of its own contents.

Whoever can write an entry can run code in this process. So the folder and the entry are checked
after they are opened, and used only through those descriptors: a rename cannot swap either.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path

import platformdirs

from ferrule.system import VERSION

_MOST_BYTES = 256 * 2**20
_BLOCK_BYTES = 4096  # a file takes up whole blocks
_DIGEST_BYTES = hashlib.sha256().digest_size
# An entry, or what a killed writer left of one. The folder may hold the user's own files too.
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.code(\.[0-9a-f]{16})?")
# Every process adds a byte to this file for each block that it writes. When they add up to the
# headroom, one of them pays for looking at every entry, and makes that much room again.
_LEDGER = "ferrule.ledger"
_HEADROOM = 1 / 16


def cache_folder() -> Path | None:
    """The folder, made if need be; None if there is none that only this user can write to."""
    try:
        chosen = os.environ.get("FERRULE_CACHE_DIR")
        folder = Path(chosen or platformdirs.user_cache_path("ferrule")).expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if _is_private(folder.stat()) else None
    except (OSError, RuntimeError):  # the latter if this user has no home
        return None


def cached(
    description: str, make: Callable[[], bytes], keep: Callable[[bytes], bool] = bool
) -> bytes:
    """What `make` gives, where `description` says everything that this depends on.

    It is stored only if `keep` says so of it, and by default unless it is empty.
    """
    folder = _open_folder()
    if folder is None:
        return make()
    try:
        key = f"{VERSION}\n{description}".encode(errors="surrogatepass")
        name = hashlib.sha256(key).hexdigest() + ".code"
        with contextlib.suppress(OSError):
            entry = _read(folder, name)
            if entry[:_DIGEST_BYTES] == _seal(name, entry[_DIGEST_BYTES:]):
                return entry[_DIGEST_BYTES:]
        contents = make()
        if len(contents) <= _MOST_BYTES // 4 and keep(contents):
            with contextlib.suppress(OSError):
                _make_room(folder, _DIGEST_BYTES + len(contents))
                _write(folder, name, _seal(name, contents) + contents)
        return contents
    finally:
        os.close(folder)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _open_folder() -> int | None:
    if (path := cache_folder()) is not None:
        with contextlib.suppress(OSError):
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            if _is_private(os.fstat(folder)):
                return folder
            os.close(folder)
    return None


def _open(folder: int, name: str, flags: int) -> int:
    """It follows no link, and waits for no pipe."""
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)


def _seal(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _read(folder: int, name: str) -> bytes:
    with open(name, "rb", opener=lambda name, flags: _open(folder, name, flags)) as file:
        status = os.fstat(file.fileno())
        is_sound = stat.S_ISREG(status.st_mode) and status.st_size <= _MOST_BYTES
        return file.read() if is_sound and _is_private(status) else b""


def _write(folder: int, name: str, entry: bytes) -> None:
    """Readers see the whole entry or none of it."""
    partial = f"{name}.{os.urandom(8).hex()}"
    try:
        with open(_open(folder, partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
            file.write(entry)
        os.replace(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        _remove(folder, partial)


def _remove(folder: int, name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(name, dir_fd=folder)


def _blocks(size: int) -> int:
    return max(1, -(-size // _BLOCK_BYTES))


def _make_room(folder: int, size: int) -> None:
    most, needed = _blocks(_MOST_BYTES), _blocks(size)
    headroom = int(most * _HEADROOM)
    with open(_open(folder, _LEDGER, os.O_WRONLY | os.O_CREAT | os.O_APPEND), "ab", 0) as ledger:
        ledger.write(bytes(needed))
        if ledger.tell() > headroom:
            ledger.truncate(0)
            _trim(folder, most - headroom - needed)


def _trim(folder: int, most_blocks: int) -> None:
    """Remove the entries that have gone unused for longest."""
    files = []
    for name in filter(_OUR_FILE.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):  # another process may be trimming too
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            files.append((max(status.st_atime, status.st_mtime), _blocks(status.st_size), name))
    for _, blocks, name in sorted(files, reverse=True):
        most_blocks -= blocks
        if most_blocks < 0:
            _remove(folder, name)
