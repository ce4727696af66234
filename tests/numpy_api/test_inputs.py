"""Arrays as people really pass them, and input that must be turned down with a clear error."""

import array

import numpy as np
import pytest
from numpy_api.comparison import assert_same

import ferrule
from ferrule import lax
from ferrule import numpy as xp

CLEAN = np.arange(1.0, 7.0).reshape(2, 3)


def read_only(x):
    x.setflags(write=False)
    return x


def unaligned(x):
    moved = np.frombuffer(bytearray(x.nbytes + 1), x.dtype, offset=1).reshape(x.shape)
    moved[...] = x
    return moved


FORMS = {
    "list": lambda x: x.tolist(),
    "tuple of rows": tuple,
    "Fortran order": np.asfortranarray,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "strided view": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "reversed view": lambda x: x[::-1].copy()[::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "subclass": lambda x: x.view(np.recarray),
}


def program(x, index):
    v = xp.asarray(x)
    return [
        xp.sin(x) + x,
        xp.matmul(x, v.T),
        xp.concatenate([x, x]),
        xp.zeros_like(x),
        xp.mean(x, 0),
        v.ravel()[xp.asarray(index)],
        xp.take(x, index),
        v.at[:].add(x),
    ]


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_result_of_a_clean_array(form):
    index = np.array([[0, -1, 2], [5, 5, 1]])
    given = FORMS[form](CLEAN.copy()), FORMS[form](index.copy())
    for run in (program, ferrule.jit(program)):
        assert_same(run(*given), program(CLEAN, index))
    np.testing.assert_array_equal(given[0], CLEAN)
    np.testing.assert_array_equal(given[1], index)


def test_buffers_and_ranges_are_arrays():
    assert_same(xp.add(array.array("d", [1, 2]), range(2)), np.array([1.0, 3.0]))


def test_an_array_of_objects_converts_when_given_a_dtype():
    assert_same(xp.asarray(CLEAN.astype(object), float), CLEAN)


@pytest.mark.parametrize(
    "function",
    [
        xp.asarray,
        xp.array,
        xp.copy,
        xp.ravel,
        xp.transpose,
        xp.positive,
        xp.real,
        xp.from_dlpack,
        lambda x: xp.asarray(x, x.dtype),
        lambda x: xp.asarray([x]),
        lambda x: xp.broadcast_to(x, (2, 2, 3)),
        lambda x: xp.full((2, 3), x),
        lambda x: xp.zeros((2, 3)).at[:].set(x),
        lambda x: lax.stop_gradient(x),
    ],
)
def test_a_result_never_shares_the_users_memory(function):
    x = CLEAN.copy()
    result = function(x)
    assert x.flags.writeable
    assert not np.shares_memory(np.asarray(result), x)


def traced(function, *arguments):
    return ferrule.make_program(function)(*arguments)


V, M = xp.arange(3.0), xp.ones((2, 3))
AxisError = np.exceptions.AxisError

# What is done, what it raises, and words that give the cause and the fix.
BAD_INPUTS = [
    (lambda: M + V[:2], ValueError, r"\(2, 3\) and \(2,\) do not broadcast.*None"),
    (lambda: M @ M, ValueError, "rows of 3 meet columns of 2. Transpose"),
    (lambda: M @ 2, ValueError, r"Use \*"),
    (lambda: xp.dot(M, M), ValueError, "cannot be multiplied"),
    (lambda: xp.cross(V[:2], V[:2]), ValueError, "3 components"),
    (lambda: M.reshape(4, -1), ValueError, "cannot be reshaped"),
    (lambda: M.reshape(-1, -1), ValueError, "Use -1 once"),
    (lambda: M.reshape(-2, -3), ValueError, "negative size"),
    (lambda: M.squeeze(0), ValueError, "cannot be squeezed"),
    (lambda: M.sum(2), AxisError, "no axis 2.*from -2 to 1"),
    (lambda: M.sum((0, -2)), ValueError, "at most once"),
    (lambda: M.sum(1.0), TypeError, "an axis must be an integer"),
    (lambda: M.sum(where=V), TypeError, "takes booleans"),
    (lambda: M[:0].max(0), ValueError, "empty axis.*initial="),
    (lambda: M[:0].argmax(), ValueError, "empty axis"),
    (lambda: M.max(where=V > 0), ValueError, "initial="),
    (lambda: xp.broadcast_to(M, (3,)), ValueError, "fewer axes"),
    (lambda: xp.stack([M, V]), ValueError, "one shape"),
    (lambda: xp.concatenate([]), ValueError, "no arrays"),
    (lambda: xp.concatenate([M, V]), ValueError, "cannot be joined"),
    (lambda: xp.split(V, 2), ValueError, "array_split"),
    (lambda: xp.repeat(V, [1, 2]), ValueError, "one for each element"),
    (lambda: xp.zeros(2.5), TypeError, "a size must be an integer"),
    (lambda: xp.zeros(-1), ValueError, "negative size"),
    (lambda: xp.zeros(2, str), TypeError, "not supported"),
    (lambda: xp.arange(0, 1, 0), ZeroDivisionError, "step"),
    (lambda: xp.arange(np.inf), ValueError, "no end"),
    (lambda: xp.arange(), TypeError, "is not an array or a number"),
    (lambda: xp.asarray([[1], [2, 3]]), ValueError, "rows of one shape"),
    (lambda: traced(lambda x: xp.asarray([x, 1]), V), ValueError, "rows of one shape"),
    (lambda: xp.asarray(["1"], float), TypeError, "not an array or a number"),
    (lambda: xp.asarray([1.0, None], float), TypeError, "None"),
    (lambda: xp.asarray(np.ma.array([1])), TypeError, "mask"),
    (lambda: xp.asarray([np.ma.array([1])]), TypeError, "mask"),
    (lambda: xp.asarray(np.ones(1), copy=False), ValueError, "needs a copy"),
    (lambda: xp.sin(None), TypeError, "is not an array or a number"),
    (lambda: xp.ones(1, "uint8") + 300, OverflowError, "300 does not fit in uint8"),
    (lambda: (V > 0) - (V > 1), TypeError, "subtract is not defined for bool and bool"),
    (lambda: V & V, TypeError, "not defined for float64"),
    (lambda: xp.arange(2) ** -1, ValueError, "negative power"),
    (lambda: xp.where(V > 0, V), ValueError, "both, or neither"),
    (lambda: xp.pad(V, -1), ValueError, "negative"),
    (lambda: xp.pad(V, 1, "mode"), ValueError, "does not support mode='mode'"),
    (lambda: xp.pad(V, 1, "edge", constant_values=1), ValueError, "no use"),
    (lambda: xp.pad(M, (1, 2, 3)), ValueError, "pair for each axis"),
    (lambda: xp.einsum("ij,j", V, V), ValueError, "one letter for each"),
    (lambda: xp.einsum("i->j", V), ValueError, "letters that an operand has"),
    (lambda: xp.einsum("ij,i", M, V), ValueError, "sizes 2 and 3 for i"),
    (lambda: xp.einsum("i,i,i", V, V, V, optimize=[(0, 1)]), ValueError, "leaves out an operand"),
    (lambda: xp.rot90(M, 1, (0,)), ValueError, "not a pair"),
    (lambda: xp.einsum(V, [99]), ValueError, "from 0 to 51"),
    (lambda: xp.sin(V, out=np.zeros(3)), TypeError, "sin does not support.*out=.*immutable"),
    (lambda: xp.sum(M, 0, None, np.zeros(3)), TypeError, "out="),
    (lambda: xp.add(V, V, dtype=int), TypeError, "cannot give dtype=int64"),
    (lambda: xp.zeros(3, order="F"), TypeError, "order="),
    (lambda: V.astype(int, casting="same_kind"), TypeError, "casting="),
    (lambda: xp.pad(V, 1, "wrap", reflect_type="odd"), ValueError, "no use for reflect_type"),
    (lambda: xp.sort(V, order="name"), TypeError, "order="),
    (lambda: V.sort(), TypeError, "immutable"),
    (lambda: V[3], IndexError, "out of range"),
    (lambda: V[1.0], IndexError, "cannot be an index"),
    (lambda: V[V], IndexError, r"astype\(int\)"),
    (lambda: V["a"], IndexError, "cannot be an index"),
    (lambda: V[[2**70]], IndexError, "cannot be an index"),
    (lambda: V[0, 0], IndexError, "2 indices"),
    (lambda: V[..., ...], IndexError, "two ellipses"),
    (lambda: V[np.ones(2, bool)], IndexError, "a mask of shape"),
    (lambda: M[[0, 1], [0, 1, 2]], IndexError, "index arrays"),
    (lambda: V[::0], ValueError, "step"),
    (lambda: V[:1.5], TypeError, "must be an integer"),
    (lambda: V.at[0].get(mode="wrap"), ValueError, "mode='wrap'"),
    (lambda: V.at[0].get(fill_value=0), ValueError, 'mode="fill"'),
    (lambda: V.at[0].set(1, wrap=True), TypeError, "wrap="),
    (lambda: V.at[:2].set(V), ValueError, "cannot be broadcast"),
    (lambda: V.at[0].set(1j), TypeError, "would lose"),
    (lambda: xp.arange(2).at[0].add(0.5), TypeError, "would lose"),
    (lambda: xp.arange(2).at[0].divide(2), TypeError, "astype"),
    (lambda: traced(lambda x, i: x[i : i + 4], V, 0), IndexError, "4 elements does not fit"),
    (lambda: traced(lambda k: xp.bincount(k), V > 0), TypeError, "length of bincount.*length="),
    (lambda: xp.bincount([1, -2]), ValueError, "cannot count -2"),
    (lambda: xp.nanargmax([np.nan]), ValueError, "every element is NaN"),
    (lambda: xp.quantile(V, 50), ValueError, r"in \[0, 1\]"),
    (lambda: xp.histogram([np.nan]), ValueError, "finite"),
    (lambda: xp.histogram(V, [2, 1]), ValueError, "rising"),
    (lambda: xp.digitize(V, [0, 2, 1]), ValueError, "neither rise nor fall"),
    (lambda: xp.interp(V, V, V[:2]), ValueError, "one length"),
    (lambda: xp.gradient(V[:1]), ValueError, "needs 2 points"),
    (lambda: xp.convolve(V, []), ValueError, "empty vector"),
    (lambda: xp.unravel_index(-1, (2, 3)), ValueError, "outside a size of 6"),
    (lambda: xp.choose([-1], [1, 2]), IndexError, "out of range"),
    (lambda: xp.insert(V, -4, 0), IndexError, "out of range"),
    (lambda: xp.block([[V], V]), ValueError, "differ in depth"),
    (lambda: xp.fill_diagonal(M, 0), ValueError, "inplace=False"),
    (lambda: xp.vectorize(xp.dot, signature="(n),(n)->()")(M, M.T), ValueError, "signature"),
    (lambda: xp.dot(V, V, precision="exact"), ValueError, "precision='exact'"),
    (lambda: xp.zeros(1, device="gpu"), TypeError, "device="),
    (lambda: traced(lambda n: xp.arange(n), 3), TypeError, "length of arange.*static_argnums"),
    (lambda: traced(lambda n: xp.zeros(n), 3), TypeError, "a size.*static_argnums"),
    (lambda: lax.select(True, V, V.astype("float32")), TypeError, "one dtype"),
    (lambda: lax.dynamic_slice(V, (0,), (4,)), TypeError, "no larger than"),
    (lambda: lax.dynamic_slice(V, (0.5,), (1,)), TypeError, "integer scalars"),
]


@pytest.mark.parametrize(("action", "error", "words"), BAD_INPUTS, ids=[b[2] for b in BAD_INPUTS])
def test_bad_input(action, error, words):
    with pytest.raises(
        error, match=rf"^test_inputs.py:{action.__code__.co_firstlineno}: .*{words}"
    ):
        action()


def test_keywords_that_ask_for_nothing_are_accepted():
    assert_same(xp.sin(V, out=None, where=True), np.sin(np.arange(3.0)))
    assert_same(xp.zeros(1, order="C", device="cpu"), np.zeros(1))


def test_to_device_takes_the_devices_of_device_put():
    assert_same(V.to_device(V.device), np.arange(3.0))
    assert_same(V.to_device(ferrule.devices()[0]), np.arange(3.0))
    with pytest.raises(ValueError, match=r'ferrule.devices\("xla"\)'):
        V.to_device("abacus")


def test_operators_leave_strangers_to_python():
    assert (V == "text") is False
    with pytest.raises(TypeError, match="unsupported operand"):
        V + None
