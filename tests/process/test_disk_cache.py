"""Whatever happens to the disk cache, the worst is that code is compiled again."""

import os
import signal
import stat
import tempfile
from pathlib import Path

import pytest
from process.support import run_python

from ferrule.system import disk_cache
from ferrule.system.disk_cache import cached

NOBODY = 65534
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def folder(monkeypatch):
    """Unlike `tmp_path`, it lies where another user can reach it."""
    with tempfile.TemporaryDirectory() as parent:
        Path(parent).chmod(0o755)
        monkeypatch.setenv("FERRULE_CACHE_DIR", str(path := Path(parent, "cache")))
        yield path


def start_child(action):
    if child := os.fork():
        return child
    status = 1
    try:
        action()
        status = 0
    finally:
        os._exit(status)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def is_kept(description="key"):
    assert cached(description, lambda: b"first") == b"first"
    return cached(description, lambda: b"second") == b"first"


def bytes_on_disk(folder):
    return sum(-(-path.stat().st_size // 4096) * 4096 for path in folder.glob("*.code*"))


def test_a_second_process_compiles_nothing_unless_entries_are_damaged(folder):
    code = """
        from ferrule.backends.llvm import link
        from ferrule.foreign import building
        compiled = []
        for module, name in (link, "_parsed"), (building, "_compile"):
            counted = lambda *given, f=getattr(module, name): compiled.append(1) or f(*given)
            setattr(module, name, counted)
        source = "int twice(double *x, double *y) { *y = 2 * *x; return 0; }"
        twice = ferrule.foreign.c(source, "twice", "()->()", dtype="float64")
        assert ferrule.jit(lambda x: twice(x**3))(np.full(500_000, 2.0))[7] == 16
        print(len(compiled))
    """
    first = int(run_python(code))
    assert first == len(list(folder.glob("*.code"))) - 2 > 2  # less the prototype and the loops
    assert int(run_python(code)) == 0
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert int(run_python(code)) == first


def replaced_by(make):
    return lambda entry: (entry.unlink(), make(entry))


def link_to_a_copy(entry):
    entry.symlink_to(entry.rename(entry.with_name("copy")))


DAMAGE = {
    "empty": lambda entry: entry.write_bytes(b""),
    "one bit": lambda entry: entry.write_bytes(entry.read_bytes()[:-1] + b"u"),
    "longer": lambda entry: entry.write_bytes(entry.read_bytes() + b"\0"),
    "huge": lambda entry: os.truncate(entry, 2**40 if os.name == "posix" else 2**29),
    "a folder": replaced_by(Path.mkdir),
}
if os.name == "posix":
    DAMAGE |= {
        "a pipe": replaced_by(os.mkfifo),
        "a link": link_to_a_copy,
        "writable by the group": lambda entry: entry.chmod(0o620),
        "writable by all": lambda entry: entry.chmod(0o602),
    }


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_exposed_entry_is_not_used(damage, folder):
    assert is_kept()
    DAMAGE[damage](*folder.glob("*.code"))
    assert cached("key", lambda: b"fresh") == b"fresh"
    assert cached("key", lambda: b"again") == (b"again" if damage == "a folder" else b"fresh")


def test_an_entry_serves_only_its_own_key_and_version(folder, monkeypatch):
    assert is_kept("a\udc80")
    (first,) = folder.glob("*.code")
    assert is_kept("b")
    first.replace(*set(folder.glob("*.code")) - {first})
    assert cached("b", lambda: b"fresh") == b"fresh"
    monkeypatch.setattr(disk_cache, "VERSION", "another")
    assert is_kept("b")


@pytest.mark.posix
def test_it_is_private_whatever_the_umask(folder):
    assert status_of(start_child(lambda: (os.umask(0), is_kept()))) == 0
    modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
    assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
@pytest.mark.posix
def test_a_folder_that_others_can_write_is_not_used(mode, folder):
    assert is_kept()
    folder.chmod(mode)
    assert cached("key", lambda: b"fresh") == b"fresh"


@pytest.mark.posix
def test_what_another_user_owns_is_not_used(folder, monkeypatch):
    assert is_kept()
    if os.geteuid() == 0:
        os.chown(*folder.glob("*.code"), NOBODY, NOBODY)
        assert cached("key", lambda: b"fresh") == b"fresh"
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert cached("key", lambda: b"again") == b"again"


def test_a_folder_that_cannot_be_made(folder):
    folder.touch()
    assert not is_kept()


@pytest.mark.posix
def test_a_read_only_folder_is_still_read(folder):
    def as_a_user():
        if os.geteuid() == 0:  # whom no mode stops
            os.chown(folder, NOBODY, NOBODY)
            os.setuid(NOBODY)
        assert is_kept("old")
        folder.chmod(0o500)
        assert cached("old", lambda: b"fresh") == b"first" and not is_kept("new")

    folder.mkdir(0o700)
    assert status_of(start_child(as_a_user)) == 0


@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "killed"])
@pytest.mark.posix
def test_a_write_that_stops_half_way(killed, folder):
    import resource

    def write():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        assert cached("key", lambda: bytes(100_000)) == bytes(100_000)

    assert status_of(start_child(write)) == (-signal.SIGXFSZ if killed else 0)
    assert [path.stat().st_size for path in folder.glob("*.code*")] == [50_000] * killed
    assert is_kept()


@pytest.mark.posix
def test_several_writers_stay_right_and_within_the_bound(folder, monkeypatch):
    def write():
        for number in [*range(150)] * 2:
            contents = bytes([number]) * 200 * number
            assert cached(str(number), lambda contents=contents: contents) == contents

    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 2**20)
    assert is_kept()
    (own := folder / "notes.code").write_text("the user's")
    (abandoned := folder / f"{'0' * 64}.code.{'0' * 16}").touch()
    assert [status_of(child) for child in [start_child(write) for _ in range(4)]] == [0] * 4
    assert own.exists() and not abandoned.exists()
    # Each of the others may have had one entry on its way during the last trimming.
    assert 2**19 < bytes_on_disk(folder) <= 2**20 + 3 * 2**15


def test_large_entries_never_pass_the_bound(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", 2**20)
    for size in [*range(200_000, 200_020), 2**21]:
        assert len(cached(str(size), lambda size=size: bytes(size))) == size
        assert 0 < bytes_on_disk(folder) <= 2**20
