"""The examples in the manual on kernels and primitives run, in order."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["kernels.md", "primitives.md"])
def test_examples_run(page):
    blocks, namespace = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(compile(block, page, "exec"), namespace)
