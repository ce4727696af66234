"""What guards against rare arguments costs ordinary programs little."""

import numpy as np
import pytest
from compiler.structure import Structure, array

import ferrule.numpy as xp
from ferrule import grad, jit, nn
from ferrule import primitives as prims
from ferrule.backends.cpu.emit.bodies import flattened
from ferrule.backends.cpu.ir.expressions import expression_pool


def careful_root(x):
    return prims.except_where(x < 0, xp.sqrt(x), lambda: xp.exp(x))


@pytest.mark.parametrize("size", [1, 5, 3001])
def test_a_rare_choice_changes_only_its_own_elements(size):
    x = np.where(np.arange(size) % 1000 == 0, -1.0, np.arange(size))
    expected = np.where(x < 0, np.exp(-1), np.sqrt(abs(x)))
    np.testing.assert_allclose(jit(careful_root)(x), expected, 1e-15)


def test_a_rare_choice_is_left_out_of_the_loop():
    (nest,) = Structure(careful_root, array(3000)).loops
    with expression_pool():
        body = flattened(nest)
    assert [expr.op for expr in body.nodes if expr not in body.usual] == ["exp"]


UNMASKED = {
    "ReLU": lambda w, x: nn.relu(nn.relu(x @ w) @ w).sum(),
    "maximum": lambda w, x: xp.maximum(xp.tanh(x @ w) @ w, 0).sum(),
    "trace": lambda w, x: xp.trace(xp.tanh(x @ w) @ w),
}


@pytest.mark.parametrize("name", UNMASKED)
def test_a_mask_that_drops_no_data_stops_at_a_product(name):
    structure = Structure(grad(UNMASKED[name]), array(32, 32), array(32, 32))
    stores = [store for nest in structure.loops for store in nest.stores]
    assert not [store for store in stores if store.buffer.dtype == bool and store.combine]
