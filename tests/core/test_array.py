"""`Array` as a Python object: immutable, convertible, and able to leave the process."""

import copy
import operator
import pickle
from pathlib import Path

import numpy as np
import pytest

import ferrule
from ferrule import numpy as xp

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_assignment_names_the_line_and_the_fix():
    with pytest.raises(TypeError, match=r"test_array.py:\d+: .*immutable.*\.at\[i\]\.set"):
        xp.zeros(2)[0] = 1


def test_augmented_assignment_makes_a_new_array():
    x = alias = xp.zeros(2)
    x += 1
    assert (x.tolist(), alias.tolist()) == ([1, 1], [0, 0])


def test_changing_the_source_does_not_change_the_array():
    source = VALUES.copy()
    x = xp.asarray(source)
    source[:] = -1
    np.testing.assert_array_equal(x, VALUES)


@pytest.mark.parametrize(
    "make",
    [xp.asarray, lambda v: xp.sin(v).T, lambda v: xp.take(v, [[0]], 1), lambda v: xp.dot(v, v.T)],
)
def test_numpy_sees_it_read_only_and_uncopied(make):
    x = make(VALUES)
    view = np.asarray(x)
    assert np.shares_memory(view, np.asarray(x))
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 1
    assert np.array(x).flags.writeable


def test_python_conversions():
    half, two = xp.asarray(0.5), xp.asarray(2)
    assert (float(half), int(two), complex(half), bool(half), half.item()) == (0.5, 2, 0.5, 1, 0.5)
    assert (operator.index(two), "abc"[two], f"{half:.2f}", round(half * 3)) == (2, "c", "0.50", 2)
    x = xp.asarray(VALUES)
    assert (len(x), 4 in x, 9 in x) == (2, True, False)
    assert [row.tolist() for row in x] == x.tolist() == VALUES.tolist()
    assert copy.deepcopy(x) is x is x.block_until_ready()


def test_text():
    assert repr(xp.arange(2)) == "Array([0, 1], dtype=int64)"
    assert repr(xp.zeros((0, 2))) == "Array([], shape=(0, 2), dtype=float64)"
    assert str(xp.asarray(VALUES)) == str(VALUES)


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: bool(xp.ones(2)), r"\.any\(\)"),
        (lambda: len(xp.ones(())), "no length"),
        (lambda: list(xp.ones(())), "no length"),
        (lambda: range(xp.ones(())), "astype"),
        (lambda: hash(xp.ones(())), "unhashable"),
        (lambda: ferrule.Array(), "asarray"),
        (lambda: ferrule.make_program(pickle.dumps)(1.0), "no values to pickle"),
    ],
)
def test_refusals(action, words):
    with pytest.raises((TypeError, ValueError), match=words):
        action()


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_pickling(protocol):
    for x in (xp.asarray(VALUES).T, xp.zeros((0, 2), bool), xp.asarray(1j), xp.ones((2, 2))):
        loaded = pickle.loads(pickle.dumps(x, protocol))
        assert isinstance(loaded, ferrule.Array)
        np.testing.assert_array_equal(np.asarray(loaded), np.asarray(x), strict=True)


def test_a_stored_pickle_still_opens():
    """The file is never regenerated: it stands for those that users have kept."""
    loaded = pickle.loads((Path(__file__).parent / "array_format_1.pickle").read_bytes())
    assert isinstance(loaded, ferrule.Array)
    np.testing.assert_array_equal(np.asarray(loaded), VALUES, strict=True)


def test_a_pickle_from_the_future_says_so():
    with pytest.raises(ValueError, match="Upgrade Ferrule"):
        ferrule._unpickle_array(2, VALUES)


def test_dlpack_shares_memory_only_on_request():
    x = xp.asarray(VALUES)
    assert not np.shares_memory(np.from_dlpack(x), np.asarray(x))
    shared = np.from_dlpack(x, copy=False)
    assert np.shares_memory(shared, np.asarray(x))
    assert not shared.flags.writeable
    np.testing.assert_array_equal(np.from_dlpack(x[:, ::-1]), VALUES[:, ::-1])
    np.testing.assert_array_equal(xp.from_dlpack(VALUES), VALUES)


def test_dlpack_gives_an_old_consumer_a_copy():
    x = xp.asarray(VALUES)

    class BeforeVersionOne:
        def __dlpack__(self, **options):
            return x.__dlpack__()

    assert not np.shares_memory(np.from_dlpack(BeforeVersionOne()), np.asarray(x))


class Metres(np.ndarray):
    def __array_ufunc__(self, *arguments, **keywords):
        return NotImplemented


class Quantity:
    units = "m"

    def __array__(self, dtype=None, copy=None):
        return VALUES


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "use", [xp.asarray, xp.sin, ferrule.jit(xp.sin), ferrule.vmap(xp.sin), lambda x: xp.array([x])]
)
@pytest.mark.parametrize(
    "make", [np.matrix, np.ma.masked_array, lambda x: x.view(Metres), lambda x: Quantity()]
)
def test_an_array_with_arithmetic_of_its_own_is_refused(make, use):
    with pytest.raises(TypeError, match=r"test_array.py:\d+: a \w+ has arithmetic of its own"):
        use(make(VALUES))


def test_a_file_in_memory_is_an_ordinary_array(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    np.testing.assert_array_equal(ferrule.jit(lambda x: x + mapped)(mapped), 2 * VALUES)


def test_dlpack_does_not_strip_a_mask():
    with pytest.raises(TypeError, match="arithmetic of its own"):
        xp.from_dlpack(np.ma.masked_array(VALUES))
