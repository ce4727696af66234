"""What Windows answers through its own API, where other systems have files or POSIX."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint32, c_void_p

_THIS_PROCESS, _ITS_TOKEN = c_void_p(-1), c_void_p(-4)
_FILE_OBJECT, _OWNER_AND_DACL, _TOKEN_USER = 1, 5, 1
_DENYING_ACES, _PLAIN_ALLOWING_ACE, _INHERIT_ONLY = (1, 6, 10, 12), 0, 8
# Writing, appending, deleting, changing the access or the owner, GENERIC_ALL and GENERIC_WRITE.
_CHANGES = 0x2 | 0x4 | 0x40 | 0x1_0000 | 0x4_0000 | 0x8_0000 | 0x1000_0000 | 0x4000_0000
# The system and the administrators, who are as root is; and whoever owns the file.
_TRUSTED = {"S-1-5-18", "S-1-5-32-544", "S-1-3-4"}


@functools.cache
def dll(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name)


def affinity() -> set[int]:
    """Empty if this process has threads in several groups of processors."""
    own, whole = c_size_t(), c_size_t()
    dll("kernel32").GetProcessAffinityMask(_THIS_PROCESS, byref(own), byref(whole))
    return {core for core in range(64) if own.value >> core & 1}


def commit_limit() -> int:
    """The bytes of memory and page file, or what a job allows this process if that is less."""
    status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its size
    dll("kernel32").GlobalMemoryStatusEx(status)
    return status[3]


def stack_bytes() -> int:
    low, high = c_size_t(), c_size_t()
    dll("kernel32").GetCurrentThreadStackLimits(byref(low), byref(high))
    return high.value - low.value


def is_private(file: str | int) -> bool:
    """Whether only this user can change what is at a path, or is open under a descriptor."""
    security = dll("advapi32")
    owner, access, whole = c_void_p(), c_void_p(), c_void_p()
    wanted = _FILE_OBJECT, _OWNER_AND_DACL, byref(owner), None, byref(access), None, byref(whole)
    if isinstance(file, str):
        error = security.GetNamedSecurityInfoW(file, *wanted)
    else:
        error = security.GetSecurityInfo(_handle(file), *wanted)
    try:
        if error or not owner or not access:  # with no list of access, anyone may write
            return False
        return {_name(owner), *_writers(access)} <= {_user(), *_TRUSTED}
    finally:
        dll("kernel32").LocalFree(whole)


def _handle(descriptor: int) -> c_void_p:
    if sys.platform != "win32":
        raise NotImplementedError("only Windows has handles")
    import msvcrt

    return c_void_p(msvcrt.get_osfhandle(descriptor))


def _writers(access: c_void_p) -> Iterator[str]:
    entry, number = c_void_p(), 0
    while dll("advapi32").GetAce(access, number, byref(entry)):
        number, start = number + 1, entry.value or 0
        kind, flags = ctypes.string_at(start, 2)
        rights = c_uint32.from_address(start + 4).value
        if kind not in _DENYING_ACES and not flags & _INHERIT_ONLY and rights & _CHANGES:
            yield _name(c_void_p(start + 8)) if kind == _PLAIN_ALLOWING_ACE else "unknown"


@functools.cache
def _user() -> str:
    found, size = (c_void_p * 32)(), c_uint32()  # a TOKEN_USER, which starts with its SID's address
    ask = dll("advapi32").GetTokenInformation
    ask(_ITS_TOKEN, _TOKEN_USER, found, ctypes.sizeof(found), byref(size))
    return _name(c_void_p(found[0])) if found[0] else "nobody"


def _name(identifier: c_void_p) -> str:
    text = ctypes.c_wchar_p()
    dll("advapi32").ConvertSidToStringSidW(identifier, byref(text))
    name = text.value or "unknown"
    dll("kernel32").LocalFree(text)
    return name
