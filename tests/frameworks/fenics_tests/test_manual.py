"""The manual's examples run, and the example program recovers its field."""

import re
import subprocess
import sys

import manual
import pytest


@pytest.mark.parametrize(
    "page", [page.name for page in manual.PAGES[1:] if manual.examples(page, "fenics")]
)
def test_examples_run(page):
    manual.run_examples(page, "fenics")


def test_the_conductivity_is_recovered(tmp_path):
    command = [sys.executable, manual.ROOT / "examples" / "conductivity.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(re.search(r"to ([\d.]+) times the noise", done.stdout)[1]) < 1.05
    assert float(re.search(r"error is ([\d.]+)%", done.stdout)[1]) < 30
    assert (tmp_path / "out" / "conductivity.png").read_bytes().startswith(b"\x89PNG")
