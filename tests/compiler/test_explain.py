"""`explain` runs a function and reports on its loops."""

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp


def test_explain_accounts_for_the_time():
    def function(a, x):
        return xp.sin(a @ x).sum(), xp.cumsum(x)

    report = ferrule.explain(function, np.ones((900, 700)), np.ones(700))
    assert sum(loop.share for loop in report.loops) == pytest.approx(1)
    (product,) = (loop for loop in report.loops if loop.description == "loop 900 x 700")
    assert product.vector_width > 1
    assert product.sources[0].startswith("test_explain.py:")
    assert "scalar code in 700 steps" in str(report)
