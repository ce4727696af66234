"""Running the examples of the README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# These live in environments of their own, where `make test-all` runs their examples.
FRAMEWORKS = {
    "torch": "torch",
    "tensorflow": "tensorflow",
    "pytensor": "pytensor|pymc",
    "fenics": "dolfinx",
}


def framework_of(code):
    for framework, modules in FRAMEWORKS.items():
        if re.search(rf"^(import|from) ({modules})\b", code, re.MULTILINE):
            return framework
    return None


def examples(page, framework=None):
    """The code of each example that needs `framework`, padded so that errors give its line."""
    text = page.read_text()
    return [
        "\n" * text.count("\n", 0, example.start(1)) + example[1]
        for example in EXAMPLE.finditer(text)
        if framework_of(example[1]) == framework
    ]


def run_examples(page, framework=None):
    """`page` is a path, or the name of a page in `docs`."""
    page, namespace = ROOT / "docs" / page, {"__name__": "example"}
    found = examples(page, framework)
    assert found
    for code in found:
        exec(compile(code, str(page), "exec"), namespace)
