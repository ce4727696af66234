"""With the extra `clang`, C is built and read on a machine that has no compiler."""

import shutil

from foreign.routines import ROUTINES
from foreign.support import assert_close

from ferrule import jit
from ferrule.testing import check_grads


def test_the_wheel_alone_builds_and_reads(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert shutil.which("cc") is None
    routine = ROUTINES["thomas"]
    f, operands = routine.define("thomas", derivatives="source"), routine.sample(30)
    assert_close(jit(f)(*operands), f(*operands))
    check_grads(f, operands, order=1, modes=["rev"])
