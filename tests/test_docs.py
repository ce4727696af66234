"""The examples in the README and the manual run, and the demo learns."""

import re
import subprocess
import sys

import pytest
from manual import PAGES, ROOT, examples, run_examples


def name(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == ["index.md"]


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    command = [sys.executable, ROOT / "examples" / "spiking_digits.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    label, accuracy = done.stdout.splitlines()[-1].split(": ")
    assert label == "held-out accuracy"
    assert float(accuracy) >= 0.95
    assert (tmp_path / "out" / "spiking_digits.png").read_bytes().startswith(b"\x89PNG")
