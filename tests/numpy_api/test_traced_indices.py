"""Windows at a traced place, lenient indexing, and results of a fixed size."""

import itertools

import numpy as np
import pytest
from numpy_api.comparison import assert_same

import ferrule
from ferrule import grad, jit, lax, lenient_indexing, vmap
from ferrule import numpy as xp
from ferrule.core.errors import ConcretizationError

X = np.arange(1.0, 10.0) ** 2

# A slice, and how many elements it has when it fits.
WINDOWS = {
    "i : i + 3": 3,
    "i - 1 : i + 2": 3,
    "i * 3 : (i + 1) * 3": 3,
    "2 * i : 2 + i + i": 2,
    "-i : 4 - i": 4,
    "i * i : (i + 1) * (i - 1) + 3": 2,
    "i // 2 : i // 2 + 1": 1,
    "i : i + 5 : 2": 3,
    "i : i + 6 : 2": 3,
    "i + 2 : i - 1 : -1": 3,
    "i : i - 4 : -3": 2,
    "i : i + 9": 9,
    "i : i": 0,
}


def window(text, i):
    return eval(f"np.s_[{text}]", {"np": np, "i": i})


def uses(text):
    def function(x, i):
        part = window(text, i)
        total = grad(lambda x: xp.sum(x[part] ** 2))(x)
        return x[part], x.at[part].set(-x[part][::-1]), x.at[part].add(1), total

    return function


def in_numpy(part):
    assigned, added, derivative = X.copy(), X.copy(), np.zeros_like(X)
    assigned[part], derivative[part] = -X[part][::-1], 2 * X[part]
    added[part] += 1
    return X[part], assigned, added, derivative


def fits(text, i):
    """NumPy shortens or moves a window that does not fit."""
    part = window(text, i)
    inside = -len(X) <= part.start < len(X) and (part.start < 0) == (part.stop < 0)
    return WINDOWS[text] == 0 or (inside and len(X[part]) == WINDOWS[text])


@pytest.mark.parametrize("text", WINDOWS)
def test_a_window_is_numpys_or_raises(text):
    compiled = jit(uses(text))
    for i in range(-14, 22):
        if not fits(text, i):
            with pytest.raises(IndexError, match=r"\.py:\d+: a window .* axis 0, which has size 9"):
                compiled(X, i)
        else:
            assert_same(compiled(X, i), in_numpy(window(text, i)), f"i = {i}")


@pytest.mark.parametrize("text", WINDOWS)
def test_windows_in_batches_and_loops(text):
    good = [i for i in range(-9, 9) if fits(text, i) and len(X[window(text, i)]) == WINDOWS[text]]
    places, x, function = np.array(good, np.int32), xp.asarray(X), uses(text)
    expected = [
        np.stack(each) for each in zip(*(in_numpy(window(text, i)) for i in good), strict=True)
    ]
    batched = vmap(function, (None, 0))
    assert_same(batched(x, places), expected)
    assert_same(jit(batched)(x, places), expected)
    assert_same(lax.map(lambda i: function(x, i), places), expected)


@pytest.mark.parametrize("text", ["i : i - 3", "i : i + 5 : -1", "-3 : i : -1", "2 : i"])
def test_slices_that_only_look_like_windows(text):
    """Ends in the wrong order may differ in sign, and examples may be equal by chance."""

    def total(x, i):
        return x[window(text, i)].sum()

    compiled, x = jit(total), xp.asarray(X)
    for i in (-4, -1, 1, 2, 20):
        assert compiled(x, i) == total(X, i)
        assert vmap(total, (None, 0))(x, np.array([i, i])).tolist() == [total(X, i)] * 2


@pytest.mark.parametrize("step", [1, 2, -1])
def test_ends_that_are_equally_far_apart_by_chance(step):
    total = vmap(lambda a, b: xp.asarray(X)[a:b:step].sum())
    for a, b in itertools.product((-20, -9, -2, 0, 7, 20), repeat=2):
        found = total(np.array([a, a + 1]), np.array([b, b + 1]))
        assert found.tolist() == [X[a:b:step].sum(), X[a + 1 : b + 1 : step].sum()]


def test_the_error_says_where_the_window_was():
    read = jit(lambda x, i: x[i : i + 3])
    for i, words in [(7, "3 elements from 7"), (-10, "from -10"), (-2, "from -2, whose ends")]:
        with pytest.raises(IndexError, match=words):
            read(X, i)


def test_windows_among_other_indices():
    t, corner = np.arange(120.0).reshape(4, 5, 6), np.array([1, 2])

    def function(t, c):
        return [
            t[c[0] : c[0] + 2, c[1] : c[1] + 3],
            t[[3, 0], None, c[1] - 1 : c[1] + 1, ::-2],
            t[c[0], ..., c[1] : c[1] + 2],
            t[c[0] : c[0] + 2, c, c],
        ]

    assert_same(jit(function)(t, corner), function(t, corner))


def test_blocks_of_a_symbolic_width_are_filled_in_a_loop():
    def repeated(x):
        n = x.shape[0]
        return lax.fori_loop(
            0, 3, lambda i, y: y.at[i * n : (i + 1) * n].set(i * x), xp.zeros(3 * n)
        )

    compiled = jit(repeated, shapes=("n",))
    for n in (0, 1, 4, 9):
        assert_same(compiled(X[:n]), np.concatenate([i * X[:n] for i in range(3)]))


def test_one_array_in_two_batches_is_two_unknowns():
    def pairs(x, v):
        return vmap(lambda i: vmap(lambda j: x[i : j + 2])(v))(v)

    for run in (pairs, jit(pairs)):
        with pytest.raises(ConcretizationError, match="length depends on values"):
            run(xp.asarray(X), xp.arange(2))


def test_an_example_that_is_off_may_have_a_window_that_does_not_fit():
    def guarded(x, i):
        return lax.cond(i < 7, lambda: x[i : i + 3].sum(), lambda: 0.0)

    assert_same(jit(vmap(guarded, (None, 0)))(X, np.array([0, 8])), np.array([14.0, 0]))


def test_a_mode_applies_to_each_element_of_a_window():
    def function(x, i):
        place = x.at[i - 1 : i + 2]
        return (
            place.get(mode="clip"),
            place.get(mode="fill", fill_value=0),
            place.set(0, mode="drop"),
        )

    assert_same(
        jit(function)(X[:3], 0), [np.array(x, float) for x in ([1, 1, 4], [0, 1, 4], [0, 0, 9])]
    )


def stray(x, i):
    return [
        x[i],
        x[20],
        x.at[i].add(1),
        x.at[i].get(fill_value=0),
        xp.take(x, i),
        xp.take_along_axis(x, i, 0),
        lax.map(lambda k: x[k], i),
    ]


@pytest.mark.parametrize(
    "wrap",
    [lenient_indexing, lambda f: jit(lenient_indexing(f)), lambda f: lenient_indexing(jit(f))],
)
def test_lenient_indexing(wrap):
    clamped, filled = np.array([4.0, 9, 1]), np.array([4, np.nan, np.nan])
    expected = [clamped, 9.0, np.array([1.0, 5, 9]), np.array([4.0, 0, 0]), filled, filled, clamped]
    assert_same(wrap(stray)(xp.asarray(X[:3]), xp.array([1, 3, -7])), expected)


def test_strict_and_lenient_traces_are_kept_apart():
    read = jit(lambda x, i: x[i])
    for _ in range(2):
        with pytest.raises(IndexError, match="lenient_indexing"):
            read(X, 9)
        assert lenient_indexing(read)(X, 9) == 81
    with pytest.raises(IndexError):
        lenient_indexing(lambda x: x.at[9].get(mode="raise"))(xp.asarray(X))
    with pytest.raises(IndexError):
        xp.asarray(X)[9]


def test_a_padded_neighbour_list_has_a_gradient():
    neighbours = np.array([[1, 3], [0, 2], [1, 3]])

    def energy(x):
        return xp.sum(xp.where(neighbours < 3, (x[neighbours] - x[:, None]) ** 2, 0))

    assert_same(jit(grad(lenient_indexing(energy)))(X[:3]), np.array([-12.0, -8, 20]))


FIXED_SIZES = {
    "xp.nonzero(k.reshape(2, 3) > 1, size=4, fill_value=(7, 8))": ([0, 0, 1, 7], [0, 2, 2, 8]),
    "xp.where(k > 1, size=2)": ([0, 2],),
    "xp.argwhere(k == 0, size=2, fill_value=-1)": [[4], [-1]],
    "xp.unique(k, True, True, True, size=5)": (
        [0, 1, 3, 4, 0],
        [4, 1, 0, 5, 4],
        [2, 1, 2, 1, 0, 3],
        [1, 2, 2, 1, 0],
    ),
    "xp.unique_values(k, size=2)": [0, 1],
    "xp.union1d(k, [2], size=6, fill_value=9)": [0, 1, 2, 3, 4, 9],
    "xp.intersect1d(k, [4, 1], size=3, fill_value=9)": [1, 4, 9],
    "xp.setdiff1d(k, [4, 1], size=2)": [0, 3],
    "xp.extract(k > 1, -k, size=4)": [-3, -3, -4, 0],
    "xp.bincount(k, length=4)": [1, 2, 0, 2],
    "xp.repeat(k[:3], k[3:], total_repeat_length=6)": [3, 3, 3, 3, 3, 3],
    "xp.repeat(xp.arange(3), k[2:5], total_repeat_length=4)": [0, 0, 0, 1],
    "xp.delete(k, k[:2], assume_unique_indices=True)": [3, 3, 0, 4],
    "xp.put(k, k[:2] + 5, [8, 9], 'wrap', inplace=False)": [9, 1, 8, 1, 0, 4],
    "xp.place(k, k > 0, [7, 8], inplace=False)": [7, 8, 7, 8, 0, 7],
    "xp.put_along_axis(k.reshape(2, 3), k[3:5, None], 9, 1, False)": [[3, 9, 3], [9, 0, 4]],
    "xp.fill_diagonal(k.reshape(3, 2), 9, inplace=False)": [[9, 1], [3, 9], [0, 4]],
    "xp.fill_diagonal(k.reshape(6, 1), 9, True, inplace=False).T": [[9, 1, 9, 1, 9, 4]],
    "xp.add.at(k, k[:4], 1, inplace=False)": [3, 3, 3, 3, 0, 4],
    "k.at[k[:4]].power(2) + k.at[0].power(2)": [12, 2, 6, 2, 0, 8],
    "xp.add(k, 1, where=k > 1)": [4, 0, 4, 0, 0, 5],
    "xp.einsum('i,i', k, k, precision='highest') + xp.dot(k, k, precision='high')": 72,
    "np.add.outer(k[:2], np.maximum.accumulate(k[3:])) + xp.zeros((), int)": [[4, 4, 7], [2, 2, 5]],
}


def test_functions_that_numpy_spells_otherwise():
    def function(k):
        return [eval(text, {"xp": xp, "np": np, "k": k}) for text in FIXED_SIZES]

    for run in (function, jit(function)):
        for found, (text, rows) in zip(
            run(xp.array([3, 1, 3, 1, 0, 4])), FIXED_SIZES.items(), strict=True
        ):
            assert_same(
                found, tuple(map(np.array, rows)) if type(rows) is tuple else np.array(rows), text
            )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "uint64"])
def test_a_weak_integer_must_fit_its_partner(dtype):
    x, limits = np.zeros(2, dtype), np.iinfo(dtype)
    for function in (
        lambda x, k: x + k,
        lambda x, k: xp.where(x > 0, x, k),
        lambda x, k: x.at[:].set(k),
    ):
        compiled = jit(function)
        for k in (limits.min, 1, min(limits.max, 2**63 - 1)):
            assert_same(compiled(x, k), x + k)
        for k in [limits.min - 1, -(2**63)] + [limits.max + 1] * (dtype != "uint64"):
            with pytest.raises(OverflowError, match=rf"\.py:\d+: {k} does not fit in {dtype}"):
                compiled(x, k)


def test_scalar_types_serve_as_numpys(tmp_path):
    assert xp.float32 == np.float32 and np.float32 == xp.float32 and xp.float32 != xp.float64
    assert np.zeros(1, xp.float32).dtype == xp.float32 and {np.int8: 1}[xp.int8] == 1
    assert isinstance(np.int8(1), xp.int8) and xp.issubdtype(xp.int8, xp.integer)
    assert ferrule.eval_shape(lambda x: x * xp.float32(2), np.float16(1)).dtype == np.float32
    xp.save(tmp_path / "x.npy", xp.float32([1, 2]))
    assert_same(xp.load(tmp_path / "x.npy"), np.array([1, 2], np.float32))


def test_a_window_keeps_its_length_in_a_batch_of_no_examples():
    def windows(x):
        return vmap(lambda i: x[i : i + 2])(np.zeros(0, int))

    assert windows(xp.ones(5)).shape == (0, 2)
    assert_same(grad(lambda x: windows(x).sum())(np.ones(5)), np.zeros(5))
    with pytest.raises(ConcretizationError, match="length depends on values"):
        vmap(lambda i: xp.ones(5)[:i])(np.zeros(0, int))
