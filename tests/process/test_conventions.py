"""Calls as each platform makes them, and code for Windows and macOS where that can be checked."""

import ctypes
import functools
import struct
import subprocess

import numpy as np
import pytest
from processors import PROCESSORS

import ferrule
import ferrule.numpy as xp
from ferrule import foreign
from ferrule.backends.cpu.compiler import compile_to_llvm
from ferrule.backends.cpu.runtime import pool
from ferrule.backends.llvm import link
from ferrule.backends.llvm.target import Processor, Target, host, targeting
from ferrule.extend import entry, native
from ferrule.foreign.building import C, find_llvm_compiler
from ferrule.system import windows_posix

APPLE = Target(Processor("arm64-apple-macosx14.0.0", "apple-m1", frozenset()))
WINDOWS = Target(PROCESSORS["avx2"]._replace(triple="x86_64-pc-windows-msvc"))
# More than fit in registers, on any platform.
NUMBERS = [("int8", -3), ("uint8", 200), ("bool", True), ("int16", -300), ("uint16", 60_000)] * 3
PARAMS = {f"p{n}": dtype for n, (dtype, _) in enumerate(NUMBERS)}
VALUES = {f"p{n}": number for n, (_, number) in enumerate(NUMBERS)}


def source(wide):
    types = {"bool": "unsigned char", "int8": "signed char", "uint8": "unsigned char"}
    types |= {"int16": "short", "uint16": "unsigned short"}
    declared = ", ".join(f"{'int' if wide else types[x]} {name}" for name, x in PARAMS.items())
    stores = "".join(f"y[{n}] = {name};" for n, name in enumerate(PARAMS))
    return f"int f(double *y, {declared}) {{ {stores} return 0; }}"


@pytest.mark.parametrize("wide", [False, True])
def test_narrow_numbers_arrive(wide):
    f = foreign.c(source(wide), "f", "->(15)", params=PARAMS, zeroed=False)
    for run in (lambda: f(**VALUES), ferrule.jit(lambda: f(**VALUES))):
        assert run().tolist() == [*VALUES.values()]


@pytest.fixture
def mach_o(monkeypatch):
    """Linux on Arm runs Apple's object code, once its symbols are known by their underscores."""
    if not host().processor.is_arm or host().processor.packs_arguments:
        pytest.skip("needs Linux on Arm")
    pool.imports()  # which stays this system's own
    load, process = link.load, ctypes.CDLL(None)
    libc = {x: native.address_of(process, x) for x in ("memset", "memcpy", "bzero", "sin")}

    def load_mach_o(code, imports, exports):
        assert (code if isinstance(code, bytes) else code[0]).startswith(b"\xcf\xfa\xed\xfe")
        imports = {f"_{name}": address for name, address in {**libc, **imports}.items()}
        library = load(code, imports, [f"_{name}" for name in exports])
        library._addresses = {name: library.address(f"_{name}") for name in exports}
        return library

    monkeypatch.setattr(link, "load", load_mach_o)
    monkeypatch.setattr(entry, "_entry", functools.cache(entry._entry.__wrapped__))
    with targeting(APPLE):
        yield


@pytest.mark.parametrize("wide", [False, True])
def test_narrow_numbers_arrive_in_apples_code(wide, mach_o, monkeypatch, tmp_path):
    triple, path = f"--target={APPLE.processor.triple}", tmp_path / "f.o"
    command = [*find_llvm_compiler(C), triple, "-O1", "-c", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source(wide), text=True, check=True)
    library = link.load(path.read_bytes(), {}, ["f"])
    monkeypatch.setattr(native, "address_of", lambda *_: library.address("f"))
    f = foreign.c(source(wide), "f", "->(15)", params=PARAMS, zeroed=False)
    assert ferrule.jit(lambda: f(**VALUES))().tolist() == [*VALUES.values()]


def test_apples_code_runs(mach_o):
    x = np.linspace(0, 1e12, 100_000)
    np.testing.assert_allclose(ferrule.jit(xp.sin)(x), np.sin(x), atol=1e-15)


def relocations(elf):
    start, count = struct.unpack_from("<Q12xH", elf, 40)
    for header in range(start, start + 64 * count, 64):
        kind, offset, size = struct.unpack_from("<4xI16xQQ", elf, header)
        if kind == 4:  # SHT_RELA
            yield from (x for (x,) in struct.iter_unpack("<8xI12x", elf[offset : offset + size]))


@pytest.mark.skipif(host().processor.is_arm, reason="needs x86-64")
def test_code_for_windows_may_lie_any_distance_from_its_data():
    with targeting(WINDOWS):
        program = ferrule.make_program(lambda x: xp.sin(x).sum())(np.ones(10**5))
        for text in (
            compile_to_llvm(program).emitted.text,
            pool.module_text(4),
            windows_posix.TEXT,
        ):
            assert set(relocations(link.compile_object(text))) == {1}  # R_X86_64_64
