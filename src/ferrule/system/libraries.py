"""Loading shared libraries as they are on disk now.

The system's loader never reads a file twice: it answers with whatever it has loaded under that
name. So the version of each library is recorded. One that has changed is loaded from a copy, and
one that has changed since it was loaded is an error for new code that links to it.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import mmap
import os
import platform
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ferrule.system import windows, windows_libraries
from ferrule.system.disk_cache import cache_folder

# A larger library is known by its time stamps, and stays mapped from its file.
_MOST_BYTES_READ = 32 * 2**20
_SYSTEM_FOLDERS = ("/lib", "/usr/lib")
_C_LIBRARIES = ("libc.", "libm.", "libsystem.", "ucrtbase", "msvcrt")
_MAPS = Path("/proc/self/maps")
_REMAP_IN_PLACE_OF = 3  # MREMAP_MAYMOVE | MREMAP_FIXED


class _Loaded(NamedTuple):
    path: str
    version: object


_lock = threading.RLock()
_by_handle: dict[int, _Loaded] = {}
# By digest. Kernels from one build share a library, and so its static variables.
_copies: dict[bytes, ctypes.CDLL] = {}


class StaleLibraryError(OSError):
    """The loader would link new code to an old build of a library."""


@functools.cache
def c_library() -> ctypes.CDLL:
    """C's mathematical library, and through it the rest of C's."""
    if name := {"win32": "ucrtbase", "darwin": "/usr/lib/libSystem.B.dylib"}.get(sys.platform):
        return ctypes.CDLL(name)
    return ctypes.CDLL("libm.so.6" if platform.libc_ver()[0] == "glibc" else None)


def load_file(name: str) -> ctypes.CDLL:
    """The library at a path, or the one that the loader finds under a bare name."""
    if sys.platform == "win32":
        return windows_libraries.load_file(name)
    with _lock:
        path = name if os.sep in name else _found_by_loader(name)
        if not os.path.isfile(path):
            return _open(name)
        if _is_stale(path, path):
            # Beside the original, it finds what lies at `$ORIGIN`.
            return load_code(Path(path).read_bytes(), Path(path).parent)
        return _open_and_record(path, _current_dependencies(path) | {path: path})


def load_code(code: bytes, folder: Path | None = None) -> ctypes.CDLL:
    """Load a private copy, which no other process can change or trim while it is mapped."""
    if sys.platform == "win32":
        return windows_libraries.load_code(code)
    # A folder may be one to which nothing may be written, or from which nothing may run.
    usable = (x for x in (folder, Path(tempfile.gettempdir()), cache_folder()) if x and _can_run(x))
    digest = hashlib.sha256(code).digest()
    with _lock, tempfile.NamedTemporaryFile(prefix=".ferrule-", dir=next(usable, None)) as file:
        file.write(_without_unique_symbols(code))
        file.flush()
        dependencies = _current_dependencies(file.name)
        if digest not in _copies:
            try:
                _copies[digest] = _open_and_record(file.name, dependencies)
            except OSError as error:
                raise OSError(str(error).removeprefix(f"{file.name}: ")) from None
        return _copies[digest]


def address_of(library: ctypes.CDLL, symbol: str) -> int | None:
    """Of a function or a variable in `library`, or in one that it links to; None if there is none.

    C's own, such as `gamma` or `index`, count only if it is C's library that is asked.
    """
    address = _address(library, symbol)
    is_system = os.path.basename(library._name or "libc.").lower().startswith(_C_LIBRARIES)
    return address if is_system or address != _address(c_library(), symbol) else None


def address_on_windows(symbol: str) -> int | None:
    """Of a function of Python, C or the system. Other DLLs, such as msvcrt, have a `free` too."""
    every = ctypes.pythonapi, *map(windows.dll, ("ucrtbase", "kernel32", "ntdll"))
    return next(filter(None, (_address(library, symbol) for library in every)), None)


def _address(library: ctypes.CDLL, symbol: str) -> int | None:
    try:
        return ctypes.cast(library[symbol], ctypes.c_void_p).value
    except AttributeError:
        return None


def _can_run(folder: Path) -> bool:
    return os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & getattr(
        os, "ST_NOEXEC", 0
    )


def _open(name: str) -> ctypes.CDLL:
    """Load it, but undo what -ffast-math does on loading: flush all of our subnormals to zero."""
    environment = ctypes.create_string_buffer(256)  # room for any platform's fenv_t
    c_library().fegetenv(environment)
    try:
        return ctypes.CDLL(name)
    finally:
        c_library().fesetenv(environment)


def _open_and_record(path: str, libraries: dict[str, str]) -> ctypes.CDLL:
    new = [name for name in libraries if not _handle(name, libraries[name])]
    threads = _thread_count()
    library = _open(path)
    for name, file in libraries.items():
        if (handle := _handle(name, file)) and handle not in _by_handle:
            _by_handle[handle] = _Loaded(file, _version(file))
            # A thread that a library has started may be writing to its variables.
            if name in new and _thread_count() == threads:
                _detach(file)
    return library


def _handle(name: str, path: str) -> int:
    """Of the library that the loader would use again in place of this one, or else 0."""
    dlopen = _c_function("dlopen", ctypes.c_char_p, ctypes.c_int)
    mode = os.RTLD_NOLOAD | os.RTLD_LAZY
    return dlopen(os.fsencode(name), mode) or dlopen(os.fsencode(path), mode) or 0


def _is_stale(name: str, path: str) -> bool:
    if not (handle := _handle(name, path)):
        return False
    if (loaded := _by_handle.get(handle)) is None:  # someone else loaded it
        return any(x[-1] == f"{os.path.realpath(path)} (deleted)" for x in _mappings())
    # A name such as libgomp.so.1 promises that any file of that name will do.
    must_match = loaded.path == path or not re.search(r"\.so\.\d", name)
    return must_match and loaded.version != _version(path)


def _version(path: str) -> object:
    status = os.stat(path)
    if status.st_size > _MOST_BYTES_READ:
        return status.st_ino, status.st_size, status.st_mtime_ns
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _current_dependencies(path: str) -> dict[str, str]:
    """The file of each library that this one needs, by name, but for the system's own."""
    if (ldd := shutil.which("ldd")) is None:
        return {}
    listing = os.fsdecode(subprocess.run([ldd, path], capture_output=True).stdout)
    lines = re.findall(r"(?m)^\t(?:(.+) => )?(.*/.*) \(0x\w+\)$", listing)
    for name in re.findall(r"(?m)^\t(.+) => not found$", listing):
        if _handle(name, name):  # the user has loaded it by its path
            lines.append((name, _found_by_loader(name)))
    found = {
        name or file: os.path.abspath(file)
        for name, file in lines
        if os.path.isfile(file) and not file.startswith(_SYSTEM_FOLDERS)
    }
    for name, file in found.items():
        if _is_stale(name, file):
            raise StaleLibraryError(
                f"it links to {file}, but this process has loaded another build of {name}, which "
                "would run in its place. Restart Python, give the new build a name of its own, or "
                "link it statically."
            )
    return found


def _found_by_loader(name: str) -> str:
    library = _open(name)
    if not _MAPS.exists():
        return name
    link_map = ctypes.POINTER(ctypes.c_char_p)()  # its second word is the file's name
    c_library().dlinfo(ctypes.c_void_p(library._handle), 2, ctypes.byref(link_map))
    return os.fsdecode(link_map[1])


def _c_function(name: str, *arguments: type) -> Callable[..., Any]:
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *arguments)((name, ctypes.CDLL(None)))


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task")) if _MAPS.exists() else 0


def _mappings() -> list[list[str]]:
    """For each: its addresses, permissions, offset, device, inode and file."""
    text = os.fsdecode(_MAPS.read_bytes()) if _MAPS.exists() else ""
    return [line.split(maxsplit=5) for line in text.splitlines()]


def _detach(path: str) -> None:
    """Move a library that was just loaded into memory of its own, at the same addresses.

    Copying a new build over its file would otherwise change the running code. Loading a copy in
    the first place would give it other variables than other users of the file see.
    """
    path, size = os.path.realpath(path), os.path.getsize(path)
    if size > _MOST_BYTES_READ:
        return
    os.open(path, os.O_RDONLY)  # The loader knows it by its inode, which must not be used again.
    word = ctypes.c_size_t
    allocate = _c_function("mmap", *[word] * 6)
    for addresses, permissions, offset, *_, file in _mappings():
        if file != path or not permissions.startswith("r"):
            continue
        start, stop = (int(x, 16) for x in addresses.split("-"))
        length = min(stop - start, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE - int(offset, 16))
        access = sum(1 << n for n in range(3) if permissions[n] != "-")
        private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        copy = allocate(0, length, mmap.PROT_READ | mmap.PROT_WRITE, private, -1, 0)
        if copy == word(-1).value:
            raise MemoryError
        ctypes.memmove(copy, start, length)
        if c_library().mprotect(word(copy), word(length), access) == 0:
            _c_function("mremap", *[word] * 5)(copy, length, length, _REMAP_IN_PLACE_OF, start)


def _without_unique_symbols(code: bytes) -> bytes:
    """GCC marks C++'s inline variables as unique, so a new build would get the first one's values.

    This makes them weak, as other compilers do, in the dynamic symbols of a 64-bit ELF file.
    """
    if not code.startswith(b"\x7fELF\2\1") or len(code) < 64:
        return code
    image, (first, step, count) = bytearray(code), struct.unpack_from("<Q10xHH", code, 40)
    for header in range(first, min(first + step * count, len(code) - 39), step or 1):
        kind, start, size = struct.unpack_from("<4xI16xQQ", code, header)
        for info in range(start + 4, start + size, 24) if kind == 11 else ():  # SHT_DYNSYM
            if image[info] >> 4 == 10:  # STB_GNU_UNIQUE
                image[info] = 2 << 4 | image[info] & 15  # STB_WEAK
    return bytes(image)
