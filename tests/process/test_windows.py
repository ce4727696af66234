"""What only Windows has: lists of access, and DLLs that are locked while they are loaded."""

import ctypes
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from export.calling import call, run
from process.support import run_python

import ferrule
from ferrule import foreign
from ferrule.system import windows
from ferrule.system.disk_cache import cached

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def set_access(path, entries):
    """`entries` are in the language of security descriptors, and follow the user's own."""
    text, parsed = f"D:P(A;;FA;;;{windows._user()}){entries}", ctypes.c_void_p()
    security = ctypes.CDLL("advapi32")
    parse = security.ConvertStringSecurityDescriptorToSecurityDescriptorW
    assert parse(text, 1, ctypes.byref(parsed), None)
    assert security.SetFileSecurityW(str(path), 4, parsed)


@pytest.mark.parametrize("place", ["folder", "entry"])
@pytest.mark.parametrize(("everyone", "found"), [("FR", b"first"), ("FA", b"second")])
def test_code_that_others_can_write_is_not_used(place, everyone, found, tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(folder := tmp_path / "cache"))
    cached("key", lambda: b"first")
    (entry,) = folder.glob("*.code")
    set_access(folder if place == "folder" else entry, f"(A;;{everyone};;;WD)")
    assert cached("key", lambda: b"second") == found


def test_an_entry_that_is_open_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(folder := tmp_path / "cache"))
    cached("key", lambda: b"first")
    (entry,) = folder.glob("*.code")
    entry.write_bytes(b"damaged")
    with entry.open("rb"):
        assert cached("key", lambda: b"line\r\n\x1a") == b"line\r\n\x1a"
    assert list(folder.glob("*.code*")) == [entry]
    cached("key", lambda: b"line\r\n\x1a")
    assert cached("key", lambda: b"again") == b"line\r\n\x1a"


def build(path, source, *flags):
    command = ["gcc", "-shared", *flags, "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)


def test_a_library_that_is_renamed_and_built_again(tmp_path):
    kernels = []
    for number in range(2):
        build(path := tmp_path / "k.dll", f"int f(double *y) {{ *y = {number}; return 0; }}")
        kernels.append(foreign.library(path, "f", "->()"))
        path.rename(tmp_path / f"old{number}.dll")
    assert [ferrule.jit(kernel)() for kernel in kernels] == [0, 1]


def test_what_a_kernel_links_to_is_looked_for_on_the_path(tmp_path, monkeypatch):
    build(tmp_path / "helper.dll", "double k(void) { return 5; }")
    source = "double k(void); int f(double *y) { *y = k(); return 0; }"
    with pytest.raises(OSError, match="Add the folder of that DLL to PATH"):
        foreign.c(source, "f", "->()", flags=[tmp_path / "helper.dll"])
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert foreign.c(source, "f", "->()", flags=[tmp_path / "helper.dll"])() == 5


def test_copies_of_kernels_do_not_pile_up():
    code = """ferrule.foreign.c("int f(double *y) { return 0; }", "f", "->()")"""
    with tempfile.TemporaryDirectory(prefix="é ") as folder:
        Path(folder, "ferrule-library-old.dll").touch()
        run_python(code, TMP=folder, TEMP=folder)
        (copy,) = Path(folder).iterdir()
    assert copy.name != "ferrule-library-old.dll"


def test_microsofts_compiler_is_refused(tmp_path, monkeypatch):
    (tmp_path / "clang.bat").write_text("@echo x86_64-pc-windows-msvc")
    monkeypatch.setenv("CC", str(tmp_path / "clang.bat"))
    with pytest.raises(NotImplementedError, match=r"clang\.bat builds with Microsoft's .* MinGW"):
        foreign.c("int f(double *y) { return 0; }", "f", "->()")


def test_mpi_says_that_it_needs_posix():
    with pytest.raises(ImportError, match=r"ferrule\.mpi does not run on Windows"):
        import ferrule.mpi as _  # noqa: F401


def test_an_exported_dll_needs_only_the_system_and_is_locked_once_loaded(tmp_path):
    functions = {"f": ferrule.jit(lambda x, n: x[n]).lower(np.ones(2), 0)}
    path = ferrule.export.library(tmp_path, "m", functions)
    needed = re.findall(r"DLL Name: (\S+)", run(tmp_path, "objdump", "-p", path).lower(), re.I)
    assert {x for x in needed if not x.startswith("api-ms-")} <= {"kernel32.dll", "msvcrt.dll"}
    assert "index 7 is" in call(path, "f", np.ones(2), np.array(7), np.ones(1))
    with pytest.raises(PermissionError, match="End the programs that have loaded it"):
        ferrule.export.library(tmp_path, "m", functions)
