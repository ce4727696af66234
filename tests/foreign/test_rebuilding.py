"""A kernel runs the code that is on disk when it is defined, and keeps running that code."""

import ctypes
import shutil
import subprocess

import pytest

from ferrule import foreign, jit

pytestmark = pytest.mark.posix
CALLS_K = "double k(void); int f(double *y) { *y = k(); return 0; }"
GIVES_K = "int f(double *y) { *y = K; return 0; }"
INCLUDES_K = "#include <k.h>\n" + GIVES_K


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "é $a; b").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def write(folder):
    def write(name, text):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
        return folder / name

    return write


def cc(source, *flags, language="c"):
    command = ["cc", "-fPIC", "-x", language, "-", "-x", "none", *map(str, flags)]
    subprocess.run(command, input=source, text=True, check=True)


def value(source, *flags):
    return foreign.c(source, "f", "->()", flags=flags)()


def k_is(number):
    return f"double k(void) {{ return {number}; }}"


def test_headers_of_every_source(write):
    main = write("main.c", '#include "a.h"\n' + CALLS_K.replace("k();", "A + B + k();"))
    write("help.c", '#include "c.h"\n' + k_is("C"))
    for a, b, c in [(1, 10, 100), (2, 10, 100), (2, 20, 100), (2, 20, 200)]:
        for name, number in zip("ABC", (a, b, c), strict=True):
            write(f"{name.lower()}.h", f"#define {name} {number}")
        assert value(main, "-include", "b.h", "help.c") == a + b + c


def test_a_header_that_newly_shadows_another(write, monkeypatch):
    places = ["system", "by_variable", "second", "first"]
    monkeypatch.setenv("CPATH", "by_variable")
    for number, place in enumerate(places * 2):
        write(f"{place}/k.h", f"#define K {number}")
        expected = number if number < 4 or place == "first" else 3
        assert value(INCLUDES_K, "-Ifirst", "-Isecond", "-isystem", "system") == expected


def test_a_header_that_is_only_asked_about(write):
    source = '#if __has_include("k.h")\n#define K 2\n#else\n#define K 1\n#endif\n' + GIVES_K
    assert value(main := write("main.c", source)) == 1
    write("k.h", "")
    assert value(main) == 2


def test_what_the_compiler_is_a_wrapper_of(write, monkeypatch):
    write("wrapper", '#!/bin/sh\nexec cc $HIDDEN "$@"\n').chmod(0o700)
    monkeypatch.setenv("CC", "./wrapper")
    for flag, expected in [("-fsigned-char", -1), ("-funsigned-char", 255)]:
        monkeypatch.setenv("HIDDEN", flag)
        assert value(GIVES_K, "-DK=(char)-1") == expected


def test_a_header_that_is_saved_during_a_build(write, monkeypatch):
    script = 'case "$*" in *" -c "*) [ -e next.h ] && mv next.h k.h;; esac\nexec cc "$@"'
    write("wrapper", f"#!/bin/sh\n{script}\n").chmod(0o700)
    monkeypatch.setenv("CC", "./wrapper")
    write("next.h", "#define K 2")
    for expected in (2, 1):
        write("k.h", "#define K 1")
        assert value(INCLUDES_K, "-I.") == expected


@pytest.mark.parametrize(
    "flags", [["k.o"], ["-L.", "-lk"], ["-Wl,libk.a"], ["@options"], ["-x", "c", "k.txt"]]
)
def test_whatever_is_linked(write, flags):
    write("options", "k.c")
    for number in (2, 3):
        write("k.c", k_is(number)), write("k.txt", k_is(number))
        cc(k_is(number), "-c", "-o", "k.o")
        subprocess.run(["ar", "rcs", "libk.a", "k.o"], check=True)
        assert value(CALLS_K, *flags) == number


def test_data_that_the_assembler_reads(write):
    source = 'asm(".data; letter: .incbin \\"data\\"; .text"); extern char letter;' + GIVES_K
    for text in "ab":
        write("data", text)
        assert value(source, "-DK=letter") == ord(text)


def test_kernels_from_one_source_share_its_variables(monkeypatch, write):
    monkeypatch.setenv("FERRULE_CACHE_DIR", str(write("not a folder", "")))
    source = "const char *about = __FILE__ __TIME__; int calls;" + GIVES_K
    assert [value(source, "-DK=++calls") for _ in range(2)] == [1, 2]


INLINE_VARIABLE = """inline double &k() { static double x = K; return x; }
extern "C" int f(double *y) { *y = k(); return 0; }"""


def test_an_inline_variable_of_an_earlier_build():
    assert [foreign.cpp(INLINE_VARIABLE, "f", "->()", flags=[f"-DK={k}"])() for k in (2, 3)] == [
        2,
        3,
    ]


@pytest.mark.parametrize("install", [shutil.move, shutil.copyfile])
def test_a_library_rebuilt_at_the_same_path(install):
    kernels = []
    for number in (2, 3, 4, 2):
        cc(INLINE_VARIABLE, "-shared", f"-DK={number}", "-o", "built.so", language="c++")
        install("built.so", "k.so")
        kernels.append(foreign.library("k.so", "f", "->()"))
    assert [(f(), jit(f)()) for f in kernels] == [(2, 2), (3, 3), (4, 4), (2, 2)]


def test_a_library_is_the_one_that_ctypes_opens_until_it_is_rebuilt(folder):
    source = "int k = K; int f(double *y) { *y = k; return 0; }"
    cc(source, "-shared", "-DK=2", "-o", "ours.so")
    kernel = foreign.library("ours.so", "f", "->()")
    ctypes.c_int.in_dll(ctypes.CDLL(folder / "ours.so"), "k").value = 7
    assert kernel() == foreign.library("ours.so", "f", "->()")() == 7
    cc(source, "-shared", "-DK=2", "-o", "theirs.so")
    ctypes.CDLL(folder / "theirs.so")
    cc(source, "-shared", "-DK=3", "-o", "theirs.so")
    assert foreign.library("theirs.so", "f", "->()")() == 3


def test_a_rebuilt_library_finds_its_neighbours(folder):
    cc(k_is(5), "-shared", "-o", "libneighbour.so")
    for factor in (2, 3):
        source = CALLS_K.replace("k();", f"{factor} * k();")
        cc(source, "-shared", "-o", "k.so", "-L.", "-lneighbour", "-Wl,-rpath,$ORIGIN")
        assert foreign.library("k.so", "f", "->()")() == 5 * factor
    assert sorted(x.name for x in folder.iterdir()) == ["k.so", "libneighbour.so"]


def test_a_changed_library_that_the_user_had_loaded_is_refused(folder):
    flags = ["-shared", "-Wl,-soname,libpreloaded.so", "-o", "libpreloaded.so"]
    cc(k_is(2), *flags)
    ctypes.CDLL(folder / "libpreloaded.so")
    assert value(CALLS_K, "-L.", "-lpreloaded") == 2
    cc(k_is(3), *flags)
    with pytest.raises(OSError, match="another build of libpreloaded"):
        value(CALLS_K, "-L.", "-lpreloaded")


@pytest.mark.parametrize("install", [shutil.move, shutil.copyfile])
def test_a_changed_library_that_a_kernel_links_to_is_refused(install, tmp_path):
    name = f"libneeded_{install.__name__}.so"
    flags = [f"-L{tmp_path}", f"-l:{name}", f"-Wl,-rpath,{tmp_path}"]
    cc(k_is(2), "-shared", "-o", tmp_path / name)
    cc(CALLS_K, "-shared", "-o", "k.so", *flags)
    old = foreign.c(CALLS_K, "f", "->()", flags=flags)
    cc(k_is(3), "-shared", "-o", name)
    refusal = pytest.raises(OSError, match=rf"test_rebuilding.py:\d+: .*another build of {name}")
    with refusal:
        value(CALLS_K, "-L.", f"-l:{name}", "-Wl,-rpath,.")
    install(name, tmp_path / name)
    with refusal:
        value(CALLS_K, *flags)
    with refusal:
        foreign.library("k.so", "f", "->()")
    assert old() == 2
