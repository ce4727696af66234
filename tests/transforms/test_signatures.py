"""A type checker sees a function's signature through each transformation and loop."""

import re

import pytest

# A line that ends in a comment has a mistake of that kind. The others are right.
SCRIPT = """
from typing import assert_type

import ferrule as fr
from ferrule import Array, lax


def loss(x: Array, scale: float = 1.0) -> Array:
    return x * scale


def step(total: Array, row: Array) -> tuple[Array, str]:
    raise NotImplementedError


def add(index: Array, total: Array) -> Array:
    return total + index


def use(x: Array) -> None:
    fr.grad(loss)(x, scale=2.0)
    fr.grad(loss)()  # call-arg
    fr.grad(loss)(x, "2")  # arg-type
    fr.jacfwd(loss)(x, 1.0, 2.0)  # call-arg
    fr.jacrev(loss)(x, size=2.0)  # call-arg
    fr.jacobian(loss)("x")  # arg-type
    fr.hessian(loss)()  # call-arg
    assert_type(fr.value_and_grad(loss)(x)[0], Array)
    for transformed in fr.vmap(loss), fr.checkpoint(loss), fr.remat(loss):
        assert_type(transformed(x), Array)
        transformed()  # call-arg
    assert_type(fr.custom_jvp(loss)(x), Array)
    fr.custom_jvp(loss)()  # call-arg
    fr.custom_vjp(loss)(x, "2")  # arg-type

    assert_type(lax.scan(step, x, x), tuple[Array, str])
    assert_type(lax.scan(step, 0.0, x)[0], Array)
    lax.scan(loss, x, x)  # arg-type
    assert_type(lax.fori_loop(0, 3, add, 0.0), Array)
    assert_type(lax.fori_loop(0, 3, lambda i, total: total + x[i], x), Array)
    lax.fori_loop(0, 3, lambda i, total: total + x[i], 0.0).sum()
    assert_type(lax.while_loop(lambda c: c[0] < 3, lambda c: c, (x, x)), tuple[Array, Array])
    assert_type(lax.map(loss, x), Array)
    assert_type(lax.cond(x > 0, loss, loss, x), Array)
    assert_type(lax.cond(x > 0, lambda: x, lambda: -x), Array)
    lax.cond(x > 0, loss, x, x)  # arg-type
    assert_type(lax.switch(x, [add, add], x, x), Array)
"""


def test_a_type_checker_finds_the_mistakes_and_no_others(tmp_path):
    api = pytest.importorskip("mypy.api")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    report, _, _ = api.run([str(script), "--follow-imports=silent", "--ignore-missing-imports"])
    found = re.findall(r"script\.py:(\d+): error: .*\[([a-z-]+)\]$", report, re.MULTILINE)
    lines = enumerate(SCRIPT.splitlines(), start=1)
    assert found == [(str(n), line.split("# ")[1]) for n, line in lines if "# " in line], report
