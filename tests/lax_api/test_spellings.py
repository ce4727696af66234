"""Names and arguments that programs written for JAX use beside the usual ones."""

import ast
from pathlib import Path

import numpy as np
import pytest

import ferrule
from ferrule import grad, jit, lax, vmap

X = np.array([0.5, -2.0])


def test_jacobian_and_remat():
    np.testing.assert_allclose(ferrule.jacobian(lambda x: x**2)(X), np.diag(2 * X))
    assert grad(ferrule.remat(lambda x: x**3))(2.0) == 12.0


@pytest.mark.parametrize("inline", [False, True])
def test_jit_takes_inline(inline):
    assert jit(lambda x: x + 1, inline=inline)(1.0) == jit(inline=inline)(lambda x: x + 1)(1.0) == 2


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint32"])
def test_select_on_integers(dtype):
    assert jit(lax.select)(np.array([2, 0], dtype), X, -X).tolist() == [0.5, 2.0]


def test_select_clamps_an_integer_as_select_n_does():
    which = np.array([-1, 3])
    assert lax.select(which, X, -X).tolist() == lax.select_n(which, -X, X).tolist() == [-0.5, -2.0]


def test_select_refuses_floats():
    with pytest.raises(TypeError, match="float64"):
        lax.select(X, X, -X)


def test_cond_with_an_operand_for_each_branch():
    def f(x):
        return lax.cond(x > 0, (x, 3.0), lambda pair: pair[0] * pair[1], x, lambda y: y * y)

    assert vmap(f)(X).tolist() == [1.5, 4.0]
    assert jit(vmap(grad(f)))(X).tolist() == [3.0, -4.0]


def test_a_type_checker_sees_every_name():
    stub = ast.parse(Path(ferrule.__file__).with_suffix(".pyi").read_text())
    imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
    assert {name.name for node in imports for name in node.names} == {*ferrule.__all__, "mpi"}
