"""`science` is a model for extensions, so it imports nothing of Ferrule that they could not."""

import ast
from pathlib import Path

import public_api

from ferrule import science


def imported_names():
    for path in Path(science.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_science_imports_only_public_names():
    names = {name for name in imported_names() if name.startswith("ferrule.")}
    outside = {name for name in names if not name.startswith("ferrule.science.")}
    assert "ferrule.Primitive" in outside
    public = public_api.current().keys()
    assert outside - public - {name.rpartition(".")[0] for name in public} == set()
