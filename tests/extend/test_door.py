"""Ferrule's own extensions import nothing that others could not, and the manual covers the door.

The import linter holds them to public modules. A private name in a public module is caught here.
"""

import ast
import re
from pathlib import Path

import public_api
import pytest
from manual import ROOT

import ferrule
from ferrule import extend


def imported_names(package):
    for path in (Path(ferrule.__file__).parent / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "package", ["bridges", "foreign", "frontends", "interpreters", "mpi", "science"]
)
def test_an_extension_imports_only_public_names(package):
    names = {name for name in imported_names(package) if name.startswith("ferrule.")}
    outside = {name for name in names if not name.startswith(f"ferrule.{package}.")}
    # The reader of LLVM IR has no user but `foreign`, and is itself held to the door.
    outside = {name for name in outside if not name.startswith("ferrule.frontends.llvm.routines.")}
    assert "ferrule.Array" in outside
    public = public_api.pinned().keys()
    assert outside - public - {name.rpartition(".")[0] for name in public} == set()


@pytest.mark.parametrize(
    "module",
    [extend, extend.embedding, extend.llvm, extend.native, extend.staging],
    ids=lambda x: x.__name__,
)
def test_the_manual_describes_every_name(module):
    prose = re.sub(r"```.*?```", "", (ROOT / "docs" / "extending.md").read_text(), flags=re.DOTALL)
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]*`", prose))))
    assert set(module.__all__) - shown == set()
