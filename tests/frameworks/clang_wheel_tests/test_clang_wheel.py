"""With the extra `clang`, C and C++ are built and read on a machine that has no compiler."""

import shutil

import pytest
from foreign.routines import ROUTINES
from foreign.support import assert_close

from ferrule import jit
from ferrule.testing import check_grads


@pytest.mark.parametrize(
    "name", ["thomas", "peng_robinson", "neo_hookean", "softmax", "reflectance"]
)
def test_the_wheel_alone_builds_and_reads(name, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    assert shutil.which("cc") is None
    f, operands = ROUTINES[name].define(name, derivatives="source"), ROUTINES[name].sample(30)
    assert_close(jit(f)(*operands), f(*operands))
    check_grads(f, operands, order=1, modes=["rev"])
