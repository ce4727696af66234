"""The examples in the README and the manual run, and the demo learns."""

import doctest
import functools
import re
import subprocess
import sys

import pytest
from manual import PAGES, ROOT, examples, run_examples

import ferrule


def name(page):
    return page.name


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


WITH_EXAMPLES = """
    Array checkpoint custom_jvp custom_vjp debug.print disable_jit eval_shape explain grad hessian
    imperative interpreters.find_by_value jacfwd jacrev jit jvp lax.cond lax.fori_loop lax.map
    lax.scan lax.switch lax.while_loop make_program pure_callback random.key tree.map value_and_grad
    vjp vmap
""".split()  # noqa: SIM905
WITH_SLOW_EXAMPLES = """
    bridges.accelerate bridges.from_jax foreign.c scipy.integrate.solve_ivp scipy.optimize.minimize
""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    "path", [*WITH_EXAMPLES, *(pytest.param(x, marks=pytest.mark.slow) for x in WITH_SLOW_EXAMPLES)]
)
def test_a_docstrings_example_runs(path):
    text = functools.reduce(getattr, path.split("."), ferrule).__doc__
    test = doctest.DocTestParser().get_doctest(text, {"__name__": "example"}, path, None, 0)
    report = []
    failed, tried = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert tried and not failed, "".join(report)


def test_no_docstrings_example_is_left_out():
    texts = (path.read_text() for path in (ROOT / "src").rglob("*.py"))
    count = sum(len(re.findall(r"\n\n +>>> ", text)) for text in texts)
    assert count == len(WITH_EXAMPLES) + len(WITH_SLOW_EXAMPLES)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


@pytest.mark.slow
def test_the_demo_learns(tmp_path):
    command = [sys.executable, ROOT / "examples" / "spiking_digits.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    label, accuracy = done.stdout.splitlines()[-1].split(": ")
    assert label == "held-out accuracy"
    assert float(accuracy) >= 0.95
    assert (tmp_path / "out" / "spiking_digits.png").read_bytes().startswith(b"\x89PNG")
