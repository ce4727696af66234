"""The examples in the manual on arrays run, in order."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "arrays.md"


def test_examples_run():
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(compile(block, str(PAGE), "exec"), namespace)
