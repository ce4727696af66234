"""What the tests of transformations and of control flow share."""

import numpy as np
import pytest

import ferrule
from ferrule.core.program import regions
from ferrule.core.verify import verify


def eager(f):
    return f


def replayed(f):
    """`f` staged, verified and then interpreted."""

    def run(*args):
        program, shapes = ferrule.make_program(f, return_shape=True)(*args)
        verify(program)
        results = ferrule.eval_program(program, *ferrule.tree.leaves(args))
        return ferrule.tree.unflatten(ferrule.tree.structure(shapes), results)

    return run


def compiled(f):
    return ferrule.jit(f)


every_mode = pytest.mark.parametrize("run", [eager, replayed, compiled])
inside_jit_or_not = pytest.mark.parametrize("wrap", [eager, compiled])


def assert_close(got, expected, tolerance=1e-9):
    """The same leaves, of the same shapes; NaN equals nothing."""
    got, expected = ferrule.tree.leaves(got), ferrule.tree.leaves(expected)
    for ours, theirs in zip(got, expected, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(np.asarray(ours), theirs, tolerance, tolerance, equal_nan=False)


def numerical_jacobian(f, x, step=1e-5):
    """Central differences, of shape `f(x).shape + x.shape`."""
    basis = step * np.eye(x.size).reshape(x.size, *x.shape)
    columns = [(np.asarray(f(x + e)) - np.asarray(f(x - e))) / (2 * step) for e in basis]
    return np.stack(columns, -1).reshape(columns[0].shape + x.shape)


def equations(program, name=None):
    """The equations of a program at every depth; with `name`, those of that primitive."""
    found = []
    for equation in program.equations:
        if name in (None, equation.primitive.name):
            found.append(equation)
        for inner in regions(equation.params):
            found += equations(inner, name)
    return found


class Recorder:
    """An effect that logs its operand and returns it, and whose derivative is 1."""

    def __init__(self):
        self.log = []
        self.primitive = ferrule.Primitive("record", effect=True)
        self.primitive.def_impl(lambda x: self.log.append(x.tolist()) or x)
        self.primitive.def_abstract_eval(lambda x: x)
        self.primitive.def_jvp(lambda primals, tangents: (self(*primals), tangents[0]))

    def __call__(self, x):
        return self.primitive.bind(x)
