"""The verifier of loop IR refuses each kind of malformed routine."""

import numpy as np
import pytest

import ferrule
from ferrule.backends.cpu.ir import expressions as ex
from ferrule.backends.cpu.ir import statements as st
from ferrule.backends.cpu.ir.buffers import Buffer, Role
from ferrule.backends.cpu.ir.verify import verify_routine
from ferrule.core.errors import InvalidProgramError

FLOAT = np.dtype(float)


def nest(i, target, index, value, **schedule):
    return st.Nest((i,), (st.Store(target, (index,), value, ex.true()),), **schedule)


FAULTS = {
    "an input or constant is written": lambda i, x, y: nest(i, x, i, ex.load(x, (i,))),
    "may leave its buffer": lambda i, x, y: nest(i, y, ex.scaled(i, 1, 1), ex.load(x, (i,))),
    "outside its loop": lambda i, x, y: nest(i, y, i, ex.load(x, (ex.counter(8),))),
    "wrong dtype": lambda i, x, y: nest(i, y, i, i),
    "share a counter": lambda i, x, y: st.Loop(i, (nest(i, y, i, ex.load(x, (i,))),)),
    "limit is not known": lambda i, x, y: st.Loop(ex.counter_below(i), ()),
    "a tile is lost": lambda i, x, y: nest(i, y, i, ex.load(x, (i,)), tiled=i),
    "different layouts": lambda i, x, y: st.Swap((y, Buffer((9,), FLOAT))),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_malformed_routine(fault):
    x, y = Buffer((8,), FLOAT, Role.INPUT), Buffer((8,), FLOAT, Role.OUTPUT)
    with ex.expression_pool():
        i = ex.counter(8)
        verify_routine(st.Routine((x,), (y,), (nest(i, y, i, ex.load(x, (i,))),)))
        with pytest.raises(InvalidProgramError, match=fault):
            verify_routine(st.Routine((x,), (y,), (FAULTS[fault](i, x, y),)))


def test_a_blocked_product_of_symbolic_rows_is_well_formed():
    a, b = np.arange(5 * 64.0).reshape(5, 64), np.ones((64, 33))
    assert np.array_equal(ferrule.jit(lambda a, b: a @ b, shapes=("n, _", None))(a, b), a @ b)
