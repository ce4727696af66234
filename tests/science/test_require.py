"""`errors.require`, by which extensions report bad values."""

import numpy as np
import pytest

import ferrule
from ferrule.errors import require


def root(x):
    return require(x, x >= 0, "x is {negative}.", ArithmeticError) ** 0.5


@pytest.mark.parametrize("wrap", [lambda f: f, ferrule.jit, ferrule.vmap, ferrule.jacrev])
def test_it_passes_a_good_value_and_raises_for_a_bad_one(wrap):
    x = np.float32([1, 4])
    found, expected = wrap(root)(x), wrap(lambda x: x**0.5)(x)
    assert found.dtype == np.float32 and (found == expected).all()
    with pytest.raises(ArithmeticError, match=r"test_require.py:\d+: x is \{negative\}"):
        wrap(root)(np.float32([1, -4]))


@pytest.mark.parametrize("args", [(1, True, ""), (1.0, 1, ""), (1.0, True, "", ValueError())])
def test_bad_input(args):
    with pytest.raises(TypeError, match=r"test_require\.py"):
        require(*args)
