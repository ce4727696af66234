"""Indexing against NumPy, on seeded random indices of every kind."""

import numpy as np
import pytest
from numpy_api.comparison import assert_same

import ferrule
from ferrule import lax
from ferrule import numpy as xp

UPDATES = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "min": np.minimum,
    "max": np.maximum,
}


def random_slice(rng, size):
    start, stop = (
        None if rng.random() < 0.4 else int(rng.integers(-size - 2, size + 3)) for _ in "ab"
    )
    return slice(start, stop, [None, None, 1, 2, -1, -2, 7][rng.integers(7)])


def random_entries(rng, shape):
    axis = 0
    while axis < len(shape) and rng.random() < 0.9:
        size = shape[axis]
        kinds = ["slice", "slice", "whole", "none", "ellipsis", "mask", "flag"]
        kind = rng.choice(kinds + ["int", "scalar", "array", "array", "list"] * (size > 0))
        taken = 1
        if kind in ("slice", "whole"):
            yield random_slice(rng, size) if kind == "slice" else slice(None)
        elif kind in ("none", "flag"):
            taken = 0
            yield None if kind == "none" else bool(rng.random() < 0.8)
        elif kind == "ellipsis":
            taken = rng.integers(len(shape) - axis + 1)
            yield ...
        elif kind == "mask":
            taken = rng.integers(1, 3)
            yield rng.random(shape[axis : axis + taken]) < 0.6
        elif kind == "array":
            block = [(2,), (1,), (3, 1), (3, 2), (0,)][rng.integers(5)]
            yield rng.integers(-size, size, block).astype(rng.choice(["int8", "int64"]))
        else:
            chosen = rng.integers(-size, size, 2)
            yield {"int": int(chosen[0]), "scalar": np.array(chosen[0]), "list": chosen.tolist()}[
                kind
            ]
        axis += taken


def random_cases(seed, count):
    """Arrays with valid indices, values to write there, and the name of an update."""
    rng = np.random.default_rng(seed)
    cases = []
    while len(cases) < count:
        x = rng.normal(size=rng.choice([0, 1, 2, 3, 3, 4, 4, 5], rng.integers(5)))
        index = tuple(random_entries(rng, x.shape))
        try:
            selected = np.shape(x[index])
        except IndexError:
            with pytest.raises(IndexError):
                xp.asarray(x)[index]
            continue
        values = rng.uniform(1, 2, selected[rng.integers(len(selected) + 1) :])
        cases.append((x, index, values, rng.choice(list(UPDATES))))
    return cases


def in_numpy(x, index, values, update):
    assigned, updated = x.flatten(), x.flatten()
    positions = np.arange(x.size).reshape(x.shape)[index]
    written = np.broadcast_to(values, np.shape(positions)).ravel()
    assigned[np.ravel(positions)] = written
    UPDATES[update].at(updated, np.ravel(positions), written)
    return x[index], assigned.reshape(x.shape), updated.reshape(x.shape)


def in_ferrule(x, index, values, update):
    x = xp.asarray(x)
    return x[index], x.at[index].set(values), getattr(x.at[index], update)(values)


@pytest.mark.parametrize("seed", range(4))
def test_eager(seed):
    for case in random_cases(seed, 500):
        assert_same(in_ferrule(*case), in_numpy(*case), f"{case[0].shape} {case[1]} {case[3]}")


def test_staged():
    """Eager reads and writes are mostly NumPy's own, so the general way is tried on as many."""
    for x, *rest in random_cases(5, 1000):
        program = ferrule.make_program(lambda x, rest=rest: in_ferrule(x, *rest))(x)
        assert_same(ferrule.eval_program(program, x), in_numpy(x, *rest), f"{x.shape} {rest[0]}")


@pytest.mark.parametrize("seed", range(10, 22))
def test_compiled_with_traced_indices(seed):
    cases = random_cases(seed, 12)

    def is_traced(entry):
        return isinstance(entry, np.ndarray) and entry.dtype != bool

    def run(arguments):
        return [
            in_ferrule(x, tuple(traced.get(n, e) for n, e in enumerate(index)), values, update)
            for (x, traced, values), (_, index, _, update) in zip(arguments, cases, strict=True)
        ]

    arguments = [(x, {n: e for n, e in enumerate(i) if is_traced(e)}, v) for x, i, v, _ in cases]
    for found, case in zip(ferrule.jit(run)(arguments), cases, strict=True):
        assert_same(found, in_numpy(*case), f"{case[0].shape} {case[1]} {case[3]}")


def test_gradient_of_a_read_counts_each_use():
    for x, index, _, _ in random_cases(30, 150):
        uses = np.bincount(np.ravel(np.arange(x.size).reshape(x.shape)[index]), minlength=x.size)
        found = ferrule.grad(lambda x, index=index: x[index].sum())(x)
        assert_same(found, uses.reshape(x.shape).astype(float), f"{x.shape} {index}")


def eager_and_compiled(function):
    return lambda *arguments: function(*map(xp.asarray, arguments)), ferrule.jit(function)


V, M = np.arange(1.0, 5.0), np.arange(12.0).reshape(3, 4)
STRAYS = np.array([-5, -1, 1, 4])


@pytest.mark.parametrize(
    "index",
    [
        np.array(4),
        np.array(-5),
        np.array([0, 4]),
        np.array([[-5]], np.int8),
        np.array(2**64 - 1, np.uint64),
        np.array([2**63], np.uint64),
        np.array(-(2**63)),
    ],
    ids=repr,
)
def test_out_of_range_raises(index):
    for function in (lambda x, i: x[:, i], lambda x, i: x.at[0, i].add(1)):
        for run in eager_and_compiled(function):
            with pytest.raises(IndexError, match=r"test_indexing.py:\d+: .*axis 1.*size 4.*clip"):
                run(M, index)


def test_an_axis_of_one_element_is_checked_too():
    for function in (lambda x, i: x[i], lambda x, i: x.at[i].set(0)):
        with pytest.raises(IndexError, match="size 1"):
            ferrule.jit(function)(M[:1], 1)


def test_concrete_indices_are_checked_while_tracing():
    for index in (4, -5, 2**80, [0, 4]):
        with pytest.raises(IndexError, match="out of range"):
            ferrule.make_program(lambda x, index=index: x[index])(V)
    program = ferrule.make_program(lambda x: x[np.array([0, -1])])(V)
    assert [equation.primitive.name for equation in program.equations] == ["gather"]


def test_an_empty_axis_can_be_indexed_in_a_loop_of_no_steps():
    def total(x):
        return lax.fori_loop(0, x.shape[0], lambda i, sum: sum + x[i], 0.0)

    assert ferrule.jit(total)(np.zeros(0)) == 0


def test_modes():
    def lenient(x, strays, huge):
        return [
            x.at[strays].get(mode="clip"),
            x.at[strays].get(mode="fill"),
            x.at[strays[3]].get(mode="fill", fill_value=-1),
            x.at[strays[0]].get(mode="clip"),
            x.at[huge].get(mode="clip"),
            x.at[2**80].get(mode="fill"),
            x.astype("int8").at[strays].get(mode="fill"),
            x.at[strays].set(0, mode="drop"),
            x.at[strays].add(10, mode="clip"),
            x.at[strays[3]].multiply(0, mode="drop"),
            x.at[huge].set(0, mode="drop"),
            xp.stack([x, -x]).at[::-1, strays[2:]].get(mode="fill", fill_value=0),
            xp.take(x, strays, mode="fill", fill_value=0),
            xp.take_along_axis(x, strays, 0, mode="clip"),
        ]

    expected = [
        np.array([1.0, 4, 2, 4]),
        np.array([np.nan, 4, 2, np.nan]),
        -1.0,
        1.0,
        4.0,
        np.nan,
        np.array([-128, 4, 2, -128], np.int8),
        np.array([1.0, 0, 3, 0]),
        np.array([11.0, 12, 3, 24]),
        V,
        V,
        np.array([[-2.0, 0], [2, 0]]),
        np.array([0.0, 4, 2, 0]),
        np.array([1.0, 4, 2, 4]),
    ]
    for run in eager_and_compiled(lenient):
        assert_same(run(V, STRAYS, np.uint64(2**64 - 1)), expected)


def test_writes_under_a_traced_mask():
    def write(x):
        return [
            x.at[x > 4].set(0),
            x.at[x[:, 0] > 0].add(V),
            x.at[1:, x[0] > 1].multiply(-1),
            x.at[0, x[0] > 1].max(2.5),
            x.at[x[0, 0] > 0].set(7),
        ]

    expected = [M.copy() for _ in range(5)]
    expected[0][M > 4] = 0
    expected[1][1:] += V
    expected[2][1:, 2:] *= -1
    expected[3][0, 2] = 2.5
    assert_same(ferrule.jit(write)(M), expected)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("mask", (1, 3, 3)),
        (":, mask", (3, 1, 3)),
        (":, :, mask", (3, 1)),
        ("0, :, mask", (3,)),
        (":, mask, None, 0", (1, 3, 1)),
        ("None, 0, mask, ::-1", (1, 3)),
        (":, mask[:, None] & mask", (3, 1)),
        (":, mask[0]", (3, 1, 1, 3)),
    ],
)
def test_values_may_vary_along_all_but_a_traced_mask(text, shape):
    rng = np.random.default_rng(0)
    x, values, mask = rng.normal(size=(3, 3, 3)), rng.normal(size=shape), np.arange(3) != 1

    def index(mask):
        return eval(f"np.s_[{text}]", {"np": np, "mask": mask})

    def write(x, mask):
        place = x.at[index(mask)]
        return place.set(values), place.divide(values)

    assert_same(ferrule.jit(write)(x, mask), in_numpy(x, index(mask), values, "divide")[1:])


def test_apply_runs_once_for_each_repeat():
    cases = [(x, index) for x, index, _, _ in random_cases(7, 40)]
    expected = []
    for x, index in cases:
        flat = x.flatten()
        np.cos.at(flat, np.ravel(np.arange(x.size).reshape(x.shape)[index]))
        expected.append(flat.reshape(x.shape))
    assert_same([xp.asarray(x).at[index].apply(xp.cos) for x, index in cases], expected)


@pytest.mark.parametrize("wrap", [lambda f: f, ferrule.jit])
def test_apply_with_traced_indices(wrap):
    x, i = xp.arange(1.0, 5), np.array([2, 0, 2, 9])

    def squares(x, i):
        return x.at[i].apply(xp.square, mode="drop")

    def f(x, i):
        return [
            ferrule.vmap(squares, (None, 0))(x, xp.stack([i, i - 1])),
            ferrule.grad(lambda x: squares(x, i).sum())(x),
            x.at[i].apply(lambda y: y + 1, mode="clip"),
            x.at[i[0]].apply(lambda y: lax.cond(y > 2, xp.negative, xp.sin, y)),
            x.at[x < 3].apply(lambda y: x[2 * y.astype(int) - 1]),  # out of range for the others
        ]

    expected = [[1, 2, 81, 4], [1, 16, 3, 16]], [2, 1, 108, 1], [2, 2, 5, 5], [1, 2, -3, 4]
    assert_same(wrap(f)(x, i), [np.array(each, float) for each in (*expected, [2, 4, 3, 4])])
    with pytest.raises(IndexError, match="index 9"):
        wrap(lambda x, i: x.at[i].apply(xp.sin))(x, i)


@pytest.mark.parametrize(
    "function, kind, words",
    [(2, TypeError, "a function"), (xp.sin, TypeError, "astype"), (xp.ravel, ValueError, "scalar")],
)
def test_apply_refuses_what_does_not_give_an_element(function, kind, words):
    with pytest.raises(kind, match=words):
        xp.arange(3).at[[0, 1]].apply(function)


def test_an_update_leaves_other_elements_alone():
    x = np.array([np.inf, 4, 9], complex)
    for index in (1, [1], x == 4):
        for run in eager_and_compiled(lambda x, i=index: (x.at[i].divide(2), x.at[i].power(0.5))):
            assert_same(run(x), [np.array([np.inf, 2, 9], complex)] * 2)


def test_repeated_and_dropped_divisions_have_derivatives():
    def total(x, divisors):
        return x.at[np.array([1, 9, 1])].divide(divisors, mode="drop").sum()

    for run in eager_and_compiled(ferrule.grad(total, (0, 1))):
        expected = np.array([1, 1 / 8, 1, 1]), np.array([-1 / 8, 0, -1 / 16])
        assert_same(run(V, np.array([2.0, 0, 4])), expected)


def test_a_wide_bound_does_not_wrap_around():
    def bounded(x, wide):
        return x.at[:].min(wide), x.at[[0, 1]].max(-wide)

    x = np.array([5, -5], np.int8)
    for run in eager_and_compiled(bounded):
        assert_same(run(x, np.array([256, 2**40])), (x, x))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda i: V[i], r"argument 0 \(i\).*asarray\(table\)\[i\]"),
        (lambda i: xp.asarray(V)[i / 2 : i / 2 + 2], r"astype\(int\)"),
        (lambda i: xp.arange(3).at[i].divide(2), r"divide would lose part of float64"),
    ],
)
def test_a_mistaken_index_or_update_names_its_fix(function, words):
    with pytest.raises(TypeError, match=words):
        ferrule.jit(function)(1)


def test_an_update_keeps_the_dtype_of_the_array():
    assert_same(xp.zeros(2, "float32").at[0].add(np.float64(1)), np.array([1, 0], np.float32))
    assert_same(xp.zeros(2, int).at[0].set(2.7), np.array([2, 0]))
    assert_same(xp.ones(2, "uint8").at[0].subtract(2), np.array([255, 1], np.uint8))
    assert_same(xp.zeros(2).at[:].set(np.ones((1, 1, 2))), np.ones(2))


@pytest.mark.parametrize("start", [-9, -2, 0, 1, 9])
def test_dynamic_windows_are_moved_to_fit(start):
    def windows(x, i):
        return lax.dynamic_slice(x, (1, i), (1, 2)), lax.dynamic_update_slice(x, -x[:, :2], (5, i))

    first = {-9: 0, -2: 2, 9: 2}.get(start, start)
    updated = M.copy()
    updated[:, first : first + 2] = -M[:, :2]
    for run in (windows, ferrule.jit(windows)):
        assert_same(run(M, start), (M[1:2, first : first + 2], updated))
