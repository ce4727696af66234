"""`ferrule.extend.embedding`, used as a bridge to a new framework would use it."""

import subprocess
import sys

import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule.errors import ShapeError
from ferrule.extend.embedding import Bridge, NotPortableError, Operand, Piece, StableHloModule

X, Y = np.array([1.0, 2.0, 3.0]), np.array([4.0, 5.0, 6.0])


class OpenRows(Bridge):
    """NumPy as a framework that does not say how many rows an array has."""

    name = "to_open_rows"
    tensor_types = ()

    def describe(self, leaf):
        if isinstance(leaf, np.ndarray):
            return Operand(leaf, [None, *leaf.shape[1:]][: leaf.ndim], leaf.dtype)

    from_numpy = constant = staticmethod(np.asarray)


def traced(function, *args):
    return OpenRows(function).trace(args, {})[0]


def run(piece, operands):
    return piece.run(operands)


def product():
    types = [ferrule.ShapedArray((3,), float)] * 2
    return Piece.trace("product", lambda x, y: [x * y, x > 1], types)


def test_none_is_a_zero_in_every_derivative():
    piece, t = product(), np.array([7.0, 8.0, 9.0])
    np.testing.assert_equal(piece.jvp(run, [X, Y], [None, t]), [X * t, None])
    np.testing.assert_equal(piece.vjp(run, [X, Y], [t, None], [True, False]), [Y * t, None])
    linear = Piece.trace("linear", lambda x, y: [x * y, -y], piece.input_types)
    np.testing.assert_equal(linear.transpose(run, [X, None], [t, None]), [None, X * t])


def test_results_are_written_where_they_are_wanted():
    out = [np.empty(3), np.empty(3, bool)]
    product().run([X[::-1], Y], out)
    np.testing.assert_equal(out, [X[::-1] * Y, X[::-1] > 1])


@pytest.mark.parametrize("operands", [[X], [X, Y, Y], [X, Y[:2]], [X, Y.astype("f")], [X, Y[None]]])
def test_operands_of_other_types_are_refused(operands):
    for piece in (product(), traced(xp.multiply, X, Y)):
        with pytest.raises(ShapeError, match=r"test_embedding.py:\d+: the operands of"):
            piece.run(operands)


@pytest.mark.parametrize("first", [np.empty(2), np.empty(6)[::2], np.frombuffer(bytes(24))])
def test_results_that_cannot_be_written_are_refused(first):
    with pytest.raises(ValueError, match="the results of product"):
        product().run([X, Y], [first, np.empty(3, bool)])


def test_one_piece_serves_all_sizes():
    piece = traced(lambda a, b, c: (a + c, b.sum()), X, X, X)
    assert piece.equal_sizes == [[(0, 0), (2, 0)]]
    np.testing.assert_equal(piece.run([X[:2], Y, Y[:2]]), [X[:2] + Y[:2], 15])


@pytest.mark.parametrize("rows", range(8))
def test_the_assertions_of_a_module_compute_its_sizes(rows):
    module = StableHloModule(traced(lambda x: x[3::2].max(), X))
    assertions = module.preconditions(lambda operand, axis: rows)
    assert all(holds for holds, _ in assertions) == (len(range(rows)[3::2]) > 0)


def test_a_callback_is_not_portable():
    with pytest.raises(NotPortableError, match="runs on the host"):
        StableHloModule(traced(lambda x: ferrule.pure_callback(np.sin, x, x), np.array(1.0)))


def test_the_rest_of_extend_loads_no_compiler():
    code = (
        "import sys, ferrule.bridges; assert 'ferrule.embedding' not in sys.modules; "
        "ferrule.extend.embedding.Piece; assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
