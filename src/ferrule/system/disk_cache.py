"""Machine code kept on disk, so that another process need not compile it again.

The cache is disposable: whatever goes wrong with it, the code is compiled again. An entry is named
by a digest of all that it depends on, and starts with a digest of its own contents.

Whoever can write an entry can run code in this process. So the folder and the entry are checked
after they are opened, and used only through those descriptors: a rename cannot swap either.
Windows has no descriptors of folders, so there it is the check of the entry that counts.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import platformdirs

from ferrule.system import VERSION, windows

_MOST_BYTES = 256 * 2**20
_BLOCK_BYTES = 4096  # a file takes up whole blocks
_DIGEST_BYTES = hashlib.sha256().digest_size
# An entry, or what a killed writer left of one. The folder may hold the user's own files too.
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.code(\.[0-9a-f]{16})?")
# Every process adds a byte to this file for each block that it writes. When they add up to the
# headroom, one of them pays for looking at every entry, and makes that much room again.
_LEDGER = "ferrule.ledger"
_HEADROOM = 1 / 16
# Follow no link, and wait for no pipe.
_CAREFULLY = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class _Folder(NamedTuple):
    """A file in it is `prefix + name`, from the `descriptor` if there is one."""

    descriptor: int | None
    prefix: str = ""


def cache_folder() -> Path | None:
    """The folder, made if need be; None if there is none that only this user can write to."""
    try:
        chosen = os.environ.get("FERRULE_CACHE_DIR")
        folder = Path(chosen or platformdirs.user_cache_path("ferrule")).expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if _is_private(str(folder)) else None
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
        if folder.descriptor is not None:
            os.close(folder.descriptor)


def _is_private(file: str | int) -> bool:
    if sys.platform == "win32":
        return windows.is_private(file)
    status = os.stat(file)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _open_folder() -> _Folder | None:
    if (path := cache_folder()) is not None:
        if sys.platform == "win32":
            return _Folder(None, os.path.join(path, ""))
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            if _is_private(descriptor):
                return _Folder(descriptor)
            os.close(descriptor)
    return None


def _open(folder: _Folder, name: str, flags: int) -> int:
    return os.open(folder.prefix + name, flags | _CAREFULLY, 0o600, dir_fd=folder.descriptor)


def _seal(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _read(folder: _Folder, name: str) -> bytes:
    with open(name, "rb", opener=lambda name, flags: _open(folder, name, flags)) as file:
        status = os.fstat(file.fileno())
        is_sound = stat.S_ISREG(status.st_mode) and status.st_size <= _MOST_BYTES
        return file.read() if is_sound and _is_private(file.fileno()) else b""


def _write(folder: _Folder, name: str, entry: bytes) -> None:
    """Readers see the whole entry or none of it."""
    partial = f"{name}.{os.urandom(8).hex()}"
    try:
        with open(_open(folder, partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
            file.write(entry)
        start, prefix = folder
        os.replace(prefix + partial, prefix + name, src_dir_fd=start, dst_dir_fd=start)
    finally:
        _remove(folder, partial)


def _remove(folder: _Folder, name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(folder.prefix + name, dir_fd=folder.descriptor)


def _blocks(size: int) -> int:
    return max(1, -(-size // _BLOCK_BYTES))


def _make_room(folder: _Folder, size: int) -> None:
    most, needed = _blocks(_MOST_BYTES), _blocks(size)
    headroom = int(most * _HEADROOM)
    with open(_open(folder, _LEDGER, os.O_WRONLY | os.O_CREAT | os.O_APPEND), "ab", 0) as ledger:
        ledger.write(bytes(needed))
        if ledger.tell() > headroom:
            ledger.truncate(0)
            _trim(folder, most - headroom - needed)


def _trim(folder: _Folder, most_blocks: int) -> None:
    """Remove the entries that have gone unused for longest."""
    files = []
    for name in filter(_OUR_FILE.fullmatch, os.listdir(folder.prefix or folder.descriptor)):
        with contextlib.suppress(OSError):  # another process may be trimming too
            status = os.stat(folder.prefix + name, dir_fd=folder.descriptor, follow_symlinks=False)
            files.append((max(status.st_atime, status.st_mtime), _blocks(status.st_size), name))
    for _, blocks, name in sorted(files, reverse=True):
        most_blocks -= blocks
        if most_blocks < 0:
            _remove(folder, name)
