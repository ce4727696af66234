"""Loading DLLs. Windows locks the file of one that is loaded, so its code cannot change."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import tempfile
import threading
from pathlib import Path

from ferrule.system.windows import dll

_PREFIX = "ferrule-library-"
_WITH_ALTERED_SEARCH_PATH = 8
_NOT_FOUND = "it, or a DLL that it needs, is neither beside it nor on PATH"

_lock = threading.RLock()
_versions: dict[int, tuple[int, int]] = {}  # by handle
# By digest. Kernels from one build share a library, and so its static variables.
_copies: dict[bytes, ctypes.CDLL] = {}


def load_file(name: str) -> ctypes.CDLL:
    """A loaded file can still be renamed. A new one at its path is then loaded from a copy."""
    with _lock:
        library = _open(name)
        if not os.path.isfile(name):
            return library
        status = os.stat(name)
        version = status.st_size, status.st_mtime_ns
        if _versions.setdefault(library._handle, version) == version:
            return library
        return load_code(Path(name).read_bytes())


def load_code(code: bytes) -> ctypes.CDLL:
    digest = hashlib.sha256(code).digest()
    with _lock:
        if not _copies:
            _remove_old_copies()
        if digest not in _copies:
            descriptor, path = tempfile.mkstemp(".dll", _PREFIX)
            with open(descriptor, "wb") as writer:
                writer.write(code)
                # The loader refuses a file that is open to write, and a closed one may be removed.
                reader = open(path, "rb")  # noqa: SIM115
            with reader:
                _copies[digest] = _open(path)
        return _copies[digest]


def _remove_old_copies() -> None:
    """A process cannot remove its own. Those that another still uses refuse to go."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*.dll"):
        with contextlib.suppress(OSError):
            path.unlink()


def _open(name: str) -> ctypes.CDLL:
    """Load it, but undo what -ffast-math does on loading: flush all of our subnormals to zero."""
    environment = ctypes.create_string_buffer(256)
    dll("ucrtbase").fegetenv(environment)
    try:
        with contextlib.suppress(FileNotFoundError):
            return ctypes.CDLL(name)
        # Python does not look on PATH, which is where a compiler's own DLLs are.
        return ctypes.CDLL(name, winmode=_WITH_ALTERED_SEARCH_PATH * os.path.isabs(name))
    except FileNotFoundError:
        raise OSError(_NOT_FOUND) from None
    finally:
        dll("ucrtbase").fesetenv(environment)
