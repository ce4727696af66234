"""`lax.gather` and `lax.scatter`, against their definition written as a loop over elements."""

import operator

import numpy as np
import pytest
from numpy_api.comparison import assert_same

import ferrule
from ferrule import lax
from ferrule.testing import check_grads

RNG = np.random.default_rng(0)
COMBINE = {
    lax.scatter: lambda old, new: new,
    lax.scatter_add: operator.add,
    lax.scatter_mul: operator.mul,
    lax.scatter_min: min,
    lax.scatter_max: max,
}
# The operand's shape, that of the starts, the dimension numbers and the window's shape.
CASES = {
    "elements": ((5,), (7, 1), ((), (0,), (0,)), (1,)),
    "rows": ((5, 3), (2, 4, 1), ((2,), (0,), (0,)), (1, 3)),
    "columns": ((3, 5), (6, 1), ((0,), (1,), (1,)), (3, 1)),
    "patches": ((5, 6, 3), (4, 2), ((0, 2, 3), (), (1, 0)), (2, 3, 2)),
    "one window": ((5, 4), (1,), ((0,), (0,), (1,)), (1, 2)),
    "batched": ((2, 5, 3), (3, 4, 2, 1), ((1,), (), (1,), (0, 2), (2, 0)), (1, 2, 1)),
    "no windows": ((5, 3), (0, 1), ((1,), (0,), (0,)), (1, 3)),
    "a scalar": ((), (3, 0), ((), (), ()), ()),
}
ROWS = lax.GatherDimensionNumbers((1,), (0,), (0,))
ONTO_ROWS = lax.ScatterDimensionNumbers((1,), (0,), (0,))
X = RNG.normal(size=(5, 3))


def sources(shape, starts, numbers, sizes, mode):
    """A gather's shape, and pairs of places in it and in the operand, for the windows kept."""
    offsets, collapsed, started, batched, partners = lax.GatherDimensionNumbers(*numbers)
    window = [axis for axis in range(len(shape)) if axis not in collapsed + batched]

    def interleaved(row, within):
        result = list(row)
        for place, axis in zip(offsets, window, strict=True):
            result.insert(place, within[axis])
        return tuple(result)

    pairs = []
    for row in np.ndindex(starts.shape[:-1]):
        corner = np.zeros(len(shape), int)
        corner[list(started)] = starts[row]
        corner[list(batched)] = [row[axis] for axis in partners]
        moved = np.clip(corner, 0, np.subtract(shape, sizes))
        if mode == "clip" or (moved == corner).all():
            pairs += [(interleaved(row, i), tuple(moved + i)) for i in np.ndindex(sizes)]
    return interleaved(starts.shape[:-1], sizes), pairs


@pytest.mark.parametrize("mode", [None, "clip", lax.GatherScatterMode.FILL_OR_DROP])
@pytest.mark.parametrize("case", CASES)
def test_values(case, mode):
    shape, starts_shape, numbers, sizes = CASES[case]
    rng = np.random.default_rng(1)
    room = np.array([shape[axis] - sizes[axis] + 1 for axis in numbers[2]], int)
    margin = 0 if mode is None else 2
    starts = rng.integers(-margin, room + margin, starts_shape).astype("int32")
    result_shape, pairs = sources(shape, starts, numbers, sizes, mode)
    x, updates = rng.normal(size=shape), rng.normal(size=result_shape)
    expected = [np.full(updates.shape, np.nan), *(x.copy() for _ in COMBINE)]
    for at, source in pairs:
        expected[0][at] = x[source]
        for result, combine in zip(expected[1:], COMBINE.values(), strict=True):
            result[source] = combine(result[source], updates[at])

    def ours(x, starts):
        read = lax.gather(x, starts, lax.GatherDimensionNumbers(*numbers), sizes, mode=mode)
        onto = lax.ScatterDimensionNumbers(*numbers)
        return [read, *(scatter(x, starts, updates, onto, mode=mode) for scatter in COMBINE)]

    assert_same(ours(x, starts), expected)
    if mode != "clip":
        assert_same(ferrule.jit(ours)(x, starts), expected)
    batched = ferrule.vmap(ours)(np.stack([-x, x]), np.stack([0 * starts, starts]))
    assert_same([each[1] for each in batched], expected)


def test_derivatives():
    starts = np.array([[1], [9], [3], [1]])

    def f(x, updates):
        read = lax.gather(x, starts, ROWS, (1, 2), mode="fill", fill_value=2)
        return [scatter(x, starts, read * updates, ONTO_ROWS, mode="drop") for scatter in COMBINE]

    check_grads(f, (X, RNG.normal(size=(4, 2))), order=1)


def test_symbolic_sizes():
    def f(x, starts):
        return lax.scatter_add(x, starts, lax.gather(x, starts, ROWS, (1, 3)), ONTO_ROWS)

    compiled = ferrule.jit(f, shapes=("n, 3", "m, 1"))
    assert_same(compiled(X, np.array([[4], [4]])), X * [[1], [1], [1], [1], [3]])
    with pytest.raises(IndexError, match="starts at 4"):
        compiled(X[:4], np.array([[4]]))


@pytest.mark.parametrize("start", [np.int8(-1), np.int8(5), np.uint64(2**64 - 1)])
def test_a_window_out_of_range(start):
    starts = np.full((1, 1), start)

    def read(starts):
        return lax.gather(X, starts, ROWS, (1, 3))

    def write(starts):
        return lax.scatter(X, starts, X[:1], ONTO_ROWS)

    for f in (read, write, ferrule.jit(read), ferrule.jit(write)):
        with pytest.raises(IndexError, match=r"scatter.py:\d+: a window of 1 .* has size 5"):
            f(starts)
    assert_same(ferrule.lenient_indexing(read)(starts), X[:1] if start < 0 else X[4:])
    assert_same(ferrule.lenient_indexing(write)(starts), X)


STARTS = np.zeros((2, 1), int)


def gathered(*numbers, starts=STARTS, sizes=(1, 3), **options):
    return lambda: lax.gather(X, starts, lax.GatherDimensionNumbers(*numbers), sizes, **options)


@pytest.mark.parametrize(
    "mistake, kind, text",
    [
        (lambda: lax.gather(X, STARTS, tuple(ROWS), (1, 3)), TypeError, "GatherDimensionNumbers"),
        (gathered(*ROWS, starts=1.0 * STARTS), TypeError, "as its indices"),
        (gathered(*ROWS, starts=STARTS[:, 0]), ValueError, "a start for each axis"),
        (gathered(*ROWS, sizes=(2, 3)), ValueError, "1 for those that are collapsed"),
        (gathered(*ROWS, sizes=(1, 4)), ValueError, "window of 4 does not fit"),
        (gathered(*ROWS, sizes=(1, -1)), ValueError, "negative"),
        (gathered(*ROWS, mode="wrap"), ValueError, "mode='wrap'"),
        (gathered((), (0,), (0,)), ValueError, "List 1 axes in offset_dims"),
        (gathered((2, 1), (), (0,)), ValueError, "Sort offset_dims"),
        (gathered((1,), (2,), (0,)), ValueError, "no axis 2"),
        (gathered((1,), (), (0,), (0,), (0,)), ValueError, "nowhere else"),
        (gathered((1,), (), (0,), (1,), (0,)), ValueError, "equal sizes"),
        (lambda: lax.scatter(X, STARTS, X, ONTO_ROWS), ValueError, r"the shape \(2,\)"),
        (lambda: lax.scatter(X, STARTS, X[:2].astype("f4"), ONTO_ROWS), TypeError, "float32"),
    ],
)
def test_bad_input(mistake, kind, text):
    with pytest.raises(kind, match=rf"scatter.py:\d+: .*{text}"):
        mistake()
