"""A type checker sees a function's signature through each transformation, and knows arrays."""

import re

from mypy import api

# A line that ends in a comment has a mistake of that kind. The others are right.
SCRIPT = """
from typing import assert_type

import numpy as np

import ferrule as fr
import ferrule.numpy as xp
from ferrule import Array, lax, ops


def loss(x: Array, scale: float = 1.0) -> Array:
    return x * scale


def step(total: Array, row: Array) -> tuple[Array, str]:
    raise NotImplementedError


def add(index: Array, total: Array) -> Array:
    return total + index


def use(x: Array) -> None:
    assert_type(fr.jit(loss)(x), Array)
    fr.jit(loss)()  # call-arg
    fr.jit(static_argnums=1)(loss)(x, "2")  # arg-type
    fr.jit(loss, static_argnum=1)  # call-overload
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


def arrays(x: Array, matrix: Array) -> None:
    assert_type(xp.linspace(0, 1, 3), Array)
    assert_type(xp.finfo(x).eps, float)
    assert_type(xp.sin([1.0, 2.0]) + xp.cos(np.ones(2)) * xp.exp(np.float32(1)), Array)
    assert_type(xp.add(x, 1j, dtype=complex), Array)
    assert_type(xp.maximum.accumulate(range(3)), Array)
    assert_type(xp.power.outer(x, (1, 2)), Array)
    assert_type(xp.sum([[1, 2], [3, 4]], axis=(0, np.int64(1)), dtype="int32"), Array)
    assert_type(xp.transpose(matrix, np.argsort([1, 0])), Array)
    assert_type(xp.zeros((x.shape[0], 2), np.float32), Array)
    assert_type(xp.reshape(matrix, [-1]), Array)
    assert_type(xp.arange(x.size), Array)
    assert_type(xp.float32(1), Array)
    assert_type(xp.where(x > 0, x, 0), Array)
    assert_type(xp.where(x > 0)[0], Array)
    assert_type(xp.concatenate([x, np.ones(2), [1.0]]), Array)
    assert_type(xp.stack(matrix), Array)
    assert_type(xp.einsum("ij,j->i", matrix, x), Array)
    assert_type(xp.pad(matrix, ((1, 2), (0, 1)), constant_values=1), Array)
    assert_type(xp.unique(x), Array)
    assert_type(xp.atleast_2d(x), Array)
    assert_type(xp.average(x, weights=[1, 2, 3]), Array)
    assert_type(xp.linspace(0, 1, retstep=True)[1], Array)
    assert_type(xp.histogram(x, bins="auto")[0], Array)
    assert_type(xp.r_[0:3, x, 1], Array)
    assert_type(xp.linalg.svd(matrix).S, Array)
    assert_type(xp.linalg.qr(matrix)[0], Array)
    assert_type(xp.linalg.norm(matrix, "fro"), Array)
    assert_type(xp.fft.rfft(x, n=4), Array)
    assert_type(ops.segment_sum(x, [0, 0, 1], 2), Array)


def mistakes(x: Array) -> int:
    xp.sum(x, axis="0")  # arg-type
    x.sum(axis=0.5)  # arg-type
    xp.sum(x, axes=0)  # call-arg
    xp.sin(x, x, x)  # call-arg
    xp.sin("x")  # arg-type
    xp.add(x)  # call-arg
    xp.sin.reduce(x)  # attr-defined
    xp.zeros(3).no_such_method()  # attr-defined
    xp.zeros(2.5)  # arg-type
    xp.zeros(2, 3)  # arg-type
    xp.where(x, x)  # call-overload
    xp.linalg.svd(x).no_such_factor  # attr-defined
    ops.segment_sum(x)  # call-arg
    return xp.mean(x)  # return-value
"""


def test_a_type_checker_finds_the_mistakes_and_no_others(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    report, _, _ = api.run([str(script), "--follow-imports=silent", "--ignore-missing-imports"])
    found = re.findall(r"script\.py:(\d+): error: .*\[([a-z-]+)\]$", report, re.MULTILINE)
    lines = enumerate(SCRIPT.splitlines(), start=1)
    assert set(found) == {(str(n), line.split("# ")[1]) for n, line in lines if "# " in line}
