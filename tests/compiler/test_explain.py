"""`explain` runs a function and reports on its loops."""

import html

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp


def test_the_time_of_another_back_end_is_not_given_as_xlas():
    function = ferrule.jit(xp.sin)
    function.backend = "xla"  # which spares the test JAX
    with pytest.raises(TypeError, match=r'test_explain.py:\d+: .*only backend="cpu"'):
        ferrule.explain(function, 1.0)


def test_explain_accounts_for_the_time():
    def function(a, x):
        return xp.sin(a @ x).sum(), xp.cumsum(x)

    report = ferrule.explain(function, np.ones((900, 700)), np.ones(700))
    assert sum(loop.share for loop in report.loops) == pytest.approx(1)
    (product,) = (loop for loop in report.loops if loop.description == "loop 900 x 700")
    assert product.vector_width > 1
    assert product.sources[0].startswith("test_explain.py:")
    assert "scalar code in 700 steps" in [loop.description for loop in report.loops]
    assert sum(loop.seconds for loop in report.loops) == pytest.approx(report.seconds)
    assert report.compile_seconds > 0


def test_the_slowest_lines_come_first(tmp_path):
    steps = [f"    totals.append(xp.tanh(x[: {n} * 100]).sum())" for n in range(1, 13)]
    slow = "    totals.append(xp.sin(x).sum())  # <script>alert('&')</script>"
    source = "\n".join(["def f(x):", "    totals = []", *steps, slow, "    return totals"])
    (path := tmp_path / "<b>.py").write_text(source)
    exec(compile(source, str(path), "exec"), namespace := {"xp": xp})
    report = ferrule.explain(namespace["f"], np.ones(2_000_000))
    for records in (report.lines, report.loops):
        shares = [record.share for record in records]
        assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)
    assert {line.line for line in report.lines} - {0} == set(range(3, 16))
    heading, _, *rows, rest = str(report).splitlines()
    assert "ms a call" in heading and "ms to compile" in heading
    assert len(rows) == 10 and rest.startswith(f"and {len(report.lines) - 10} more")
    assert f"<b>.py:{report.lines[0].line} " in rows[0] and report.lines[0].code[:50] in rows[0]
    assert len(report.table(rows=None).splitlines()) == 2 + len(report.lines)
    page = report._repr_html_()
    assert html.escape(slow) in page and "totals = []" in page
    assert "<script" not in page and "<b>" not in page
