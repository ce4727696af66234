"""Lengths that depend on values in loops, branches, calls and custom derivatives; and refusals."""

import numpy as np
import pytest
from numpy_api.comparison import assert_same
from ragged.support import MASKS, ROWS, WEIGHTS, expressions, interpreted, of_kept_rows, spoilt

import ferrule
from ferrule import lax, nn
from ferrule import numpy as xp
from ferrule.errors import ConcretizationError
from ferrule.interpreters import FoundValue, Interpreter, find_by_value

X = np.array([3.0, -1.0, 4.0, -1.5, 5.0])


@pytest.fixture(params=["cpu", "xla"])
def backend(request):
    if request.param == "xla":
        pytest.importorskip("jaxlib")
    return request.param


@ferrule.custom_vjp
def scaled(v, w):
    return xp.log(v) * w


scaled.defvjp(
    lambda v, w: (scaled(v, w), (v, w)), lambda vw, g: (g * vw[1] / vw[0], g @ xp.log(vw[0]))
)


@ferrule.custom_jvp
def normalised(v):
    return v / v.sum()


normalised.defjvps(lambda t, out, v: (t - out * t.sum()) / v.sum())


def while_closing_over(v, w):
    def step(state):
        return state[0] + 1, xp.sin(state[1] + xp.log(v) * w[0])

    return lax.while_loop(lambda state: state[0] < v.size, step, (0, 1 / v))[1]


USES = {
    "scan over it": lambda v, w: lax.scan(lambda c, x: (c * w[0] + xp.log(x),) * 2, 0.0, v)[1],
    "reverse scan": lambda v, w: lax.scan(lambda c, x: (c + w[0] / x, None), 0.0, v, reverse=True)[
        0
    ],
    "loop to its end": lambda v, w: lax.fori_loop(0, v.size, lambda i, c: c / v[i] + w[1], 1.0),
    "prefixes": lambda v, w: lax.fori_loop(0, v.size, lambda i, c: c + xp.log(v[:i]).sum(), w[0]),
    "as a carry": lambda v, w: lax.scan(lambda c, x: (c * x + xp.log(v), c.sum()), 1 / v, w)[0],
    "stacked": lambda v, w: lax.map(lambda x: x / v, w),
    "filtered in a loop": lambda v, w: lax.map(lambda x: xp.log(v[v > x]).sum() * x, w),
    "while": while_closing_over,
    "branch": lambda v, w: lax.cond(
        xp.greater(v.size, 2), lambda: v.at[2].get(mode="clip") / v, lambda: v * w[0]
    ),
    "filtered in a branch": lambda v, w: lax.cond(w[0] > 0, lambda u: u[u > 1].prod(), xp.sum, v),
    "inner jit": lambda v, w: ferrule.jit(lambda u: xp.log(u[u > 1]) * w[0])(v),
    "checkpoint": lambda v, w: ferrule.checkpoint(lambda u: xp.log(u) * w[0])(v),
    "custom_vjp": lambda v, w: scaled(v, w[0]),
    "custom_jvp": lambda v, w: normalised(w[2] / v),
    "activations": lambda v, w: nn.relu(xp.log(v) * w[0]) + nn.gelu(1 / v),
    "vmap over it": lambda v, w: ferrule.vmap(lambda x: (w[w > x] / x).sum())(v),
    "vmap sharing it": lambda v, w: ferrule.vmap(lambda x: x / v)(w),
    "running maximum": lambda v, w: lax.cummax(xp.log(v) * w[1]),
    "jacobians": lambda v, w: ferrule.jacfwd(lambda w: w[0] ** v)(w) @ ferrule.jacrev(xp.sin)(w),
    "tangent": lambda v, w: ferrule.jvp(lambda u: xp.log(u[u > 1]) * w[0], (v,), (v * v,))[1],
}


@pytest.mark.parametrize("name", USES)
def test_inside_other_constructs(name):
    def function(rows, mask, w):
        return USES[name](xp.asarray(rows)[mask, 0], xp.asarray(w))

    def loss(*args):
        return xp.sin(function(*args)).sum()

    like = ROWS, MASKS[0], WEIGHTS
    run, gradient = interpreted(function, *like), ferrule.grad(loss, (0, 2))
    gradients = interpreted(gradient, *like), ferrule.grad(interpreted(loss, *like), (0, 2))
    masks, losses = [MASKS[0], MASKS[1], MASKS[3]], []  # some rows, all of them, and one
    for mask in masks:
        args = spoilt(mask), mask, WEIGHTS
        with ferrule.disable_jit():  # or each length would be compiled
            values, (total, expected) = function(*args), ferrule.value_and_grad(loss, (0, 2))(*args)
        losses.append(total)
        assert_same(run(*args), values)
        for each in gradients:
            assert_same(each(*args), expected)
    rows = np.stack(list(map(spoilt, masks)))
    assert_same(ferrule.vmap(loss, (0, 0, None))(rows, np.stack(masks), WEIGHTS), np.array(losses))


DROPPING = """
    xp.sin(rows * w)[mask]; (rows @ w)[mask]; (rows @ w)[2:k]; xp.log(rows * w * w)[2:k]
    (xp.roll(rows, -2, 0) @ w)[:k - 2]; xp.exp(rows * w)[k - 1:1:-1]; xp.compress(mask, rows @ w)
    (rows @ w).at[k:].set(0).at[:k - 3].set(1); (rows @ w)[mask].at[:k - 4].set(0)[::-1]
    xp.zeros(6).at[:mask.sum()].set((rows @ w)[mask]); (rows @ w)[mask.sum():][:1]
"""


def test_what_is_dropped_stays_out_of_gradients():
    def loss(weights, rows, mask, k):
        names = {"xp": xp, "rows": rows, "mask": mask, "k": k}
        return sum(eval(each, names | {"w": w}).sum() for each, w in weights.items())

    weights = dict.fromkeys(expressions(DROPPING), WEIGHTS)
    mask = np.array([0, 0, 1, 1, 1, 0], bool)
    args = weights, xp.asarray(spoilt(mask)), mask, 5
    expected = ferrule.grad(loss)(weights, xp.asarray(ROWS), mask, 5)
    for gradient in ferrule.jit(ferrule.grad(loss)), ferrule.grad(ferrule.jit(loss)):
        for expression, found in gradient(*args).items():
            assert_same(found, expected[expression], expression)


def cholesky(a):
    def column(j, a):
        a = a.at[j, j].set(xp.sqrt(a[j, j] - a[j, :j] @ a[j, :j]))
        return a.at[j + 1 :, j].set((a[j + 1 :, j] - a[j + 1 :, :j] @ a[j, :j]) / a[j, j])

    return xp.tril(lax.fori_loop(0, a.shape[0], column, a))


def test_slices_up_to_a_loops_index(backend):
    a = ROWS @ ROWS.T + np.eye(6)
    assert_same(ferrule.jit(cholesky, backend=backend)(a), np.linalg.cholesky(a))


def test_gradient_through_slices_up_to_a_loops_index():
    found = ferrule.jit(ferrule.grad(lambda r: cholesky(r @ r.T + np.eye(6)).sum()))(ROWS)
    assert_same(found, ferrule.grad(lambda r: xp.linalg.cholesky(r @ r.T + np.eye(6)).sum())(ROWS))


def test_sizes_from_a_loops_index():
    def step(i, total):
        return total + xp.arange(i).sum() + xp.ones(2 * i + 1, int).sum() + xp.arange(i, 9, 2).sum()

    expected = sum(sum(range(i)) + 2 * i + 1 + sum(range(i, 9, 2)) for i in range(12))
    assert ferrule.jit(lambda: lax.fori_loop(0, 12, step, 0))() == expected


def test_sizes_from_the_index_of_a_loop_with_traced_ends():
    def triangle(start, stop):
        return lax.fori_loop(start, stop, lambda i, total: total + xp.arange(i).sum(), 0)

    def function(k, mask):
        return triangle(0, xp.minimum(k, 9)), triangle(xp.clip(k, 0, 2), mask.sum() + 1)

    ends, masks = np.array([-1, 1, 9, 99, 4]), np.stack(MASKS)
    expected = [
        [sum(sum(range(i)) for i in steps) for steps in loops]
        for k, n in zip(ends, masks.sum(1), strict=True)
        for loops in [(range(min(k, 9)), range(np.clip(k, 0, 2), n + 1))]
    ]
    run = ferrule.jit(function)
    assert [list(map(int, run(*args))) for args in zip(ends, masks, strict=True)] == expected
    assert np.transpose(ferrule.vmap(function)(ends, masks)).tolist() == expected


def test_transformations_of_a_function_that_returns_one(backend):
    squares = ferrule.jit(lambda x: {"kept": x[x > 0] ** 2, "all": x}, backend=backend)

    def total(x):
        return squares(x)["kept"].sum()

    assert squares(X)["kept"].tolist() == [9, 16, 25]
    assert squares.lower(X).compile()(-X)["kept"].tolist() == [1, 2.25]
    assert ferrule.grad(total)(X).tolist() == [6, 0, 8, 0, 10]
    if backend == "xla":
        return  # the rest is trimmed in the same way, and XLA is slow to compile it
    assert ferrule.jvp(squares, (X,), (np.ones(5),))[1]["kept"].tolist() == [6, 8, 10]
    assert ferrule.vmap(total)(np.stack([X, -X])).tolist() == [50, 3.25]


def test_vmap_returns_a_length_that_its_examples_share():
    shared = ferrule.jit(ferrule.vmap(lambda x, mask: x[mask], (0, None)))
    assert_same(shared(ROWS.T, MASKS[0]), ROWS.T[:, MASKS[0]])


def test_a_mask_that_is_used_twice_needs_no_check():
    program = ferrule.make_program(lambda x, i: x[:i] @ x[:i] + x[x > 0].size - x[x > 0].size)(X, 2)
    assert "size=1," not in str(program)


def test_an_interpreter_sees_no_padding():
    class Centring(Interpreter):
        def apply(self, primitive, operands, params):
            if primitive.name == "exp":
                return [operands[0] - operands[0].mean()]
            return super().apply(primitive, operands, params)

    assert ferrule.jit(Centring()(lambda x: xp.exp(x[x > 0])))(X).tolist() == [-1, 0, 1]


SEARCHED = {
    "jit": lambda f: ferrule.jit(f),
    "loop": lambda f: lambda x: lax.map(f, x[None])[0],
    "vmap": lambda f: lambda x: ferrule.vmap(f)(x[None])[0],
}


@pytest.mark.parametrize("name", SEARCHED)
def test_a_search_does_not_take_padding_for_data(name):
    function = SEARCHED[name](lambda x: (x[x > 0] / x[x > 0]).sum())
    assert function(X) == 3  # the search must not reuse this trace
    assert find_by_value(function, np.nan)(X) == 3
    with pytest.raises(NotImplementedError, match=r"find_by_value.* cannot take.*disable_jit"):
        find_by_value(function, np.nan, anywhere=True)(X)


@pytest.mark.parametrize("name", SEARCHED)
def test_an_interpreter_meets_padding_only_if_it_says_so(name):
    class Accepting(Interpreter):
        accepts_padding = True

    function = SEARCHED[name](lambda x: x[x > 0].mean())
    assert Accepting()(function)(X) == X[X > 0].mean()
    with pytest.raises(NotImplementedError, match=r"test_composition.py:\d+: .* length depends"):
        Interpreter()(function)(X)


def test_a_search_with_known_lengths():
    search = find_by_value(ferrule.jit(lambda x: xp.log(x[x != 3]).sum()), [np.nan, -np.inf])
    with ferrule.disable_jit():
        assert float(search(abs(X))) == pytest.approx(np.log(30))
        with pytest.raises(FoundValue, match=r"log made nan at index \[0\]"):
            search(X)


FAILING = {
    "v[3]": (IndexError, "index 3 is out of range"),
    "v[-4]": (IndexError, "index -4 is out of range"),
    "v.at[xp.array([0, 3])].set(1)": (IndexError, "index 3 is out of range"),
    "w[xp.flatnonzero(mask)]": (IndexError, "index 4 is out of range"),
    "v[v > 9][0]": (IndexError, "index 0 is out of range"),
    "v + rows[:, 0]": (ValueError, "must be equal"),
    "(v[v > 9] + v).sum()": (ValueError, "must be equal"),
    "v + v[v > 9]": (ValueError, "must be equal"),
    "v @ v[1:]": (ValueError, "must be equal"),
    "rows.at[mask, 0].set(w[:2])": (ValueError, "must be equal"),
    "rows.at[mask & False, 0].set(v)": (ValueError, "must be equal"),
    "v[v > 9].max()": (ValueError, "empty"),
    "v[v > 9].argmin()": (ValueError, "empty"),
    "v.reshape(-1, 2)": (ValueError, "must be equal"),
    "xp.zeros(n - 4).sum()": (ValueError, "negative"),
    "xp.zeros(mask.sum() - 4)": (ValueError, "negative"),
    "ferrule.lax.dynamic_slice(v, [0], [4])": (ValueError, ""),
}


@pytest.mark.parametrize(
    ("expression", "backend"),
    [
        *((each, "cpu") for each in FAILING),
        *((each, "xla") for each in ("v[-4]", "v + rows[:, 0]", "xp.zeros(mask.sum() - 4)")),
    ],
    indirect=["backend"],
)
def test_checks_when_the_program_runs(expression, backend):
    error, words = FAILING[expression]
    with pytest.raises(error, match=f"<string>:1: .*{words}"):
        np.asarray(ferrule.jit(of_kept_rows(expression), backend=backend)(ROWS, MASKS[0], WEIGHTS))


def test_padding_raises_nothing_and_is_not_read(backend):
    @ferrule.jit(backend=backend)
    def function(x, places):
        kept = x[x > 0]
        past = kept.at[3].get(mode="fill", fill_value=-7), kept.at[4].get(mode="clip")
        return x[places[places < 5] * 2 - 6], 2 ** (places[places > 2] - 3), *past

    found = function(X, np.array([3, 99, 4, 1]) % 10)
    assert [each.tolist() for each in found] == [[3, 4, -1], [1, 64, 2], -7, 5]


def test_effects_run_once_for_each_real_row():
    seen = []
    ferrule.jit(lambda x: lax.map(lambda y: ferrule.debug.callback(seen.append, y), x[x > 0]))(X)
    assert list(map(float, seen)) == [3, 4, 5]


RAGGED_RESULTS = """
    ferrule.vmap(lambda row: row[row > 1])(rows); ferrule.lax.map(lambda row: row[row > 1], rows)
    ferrule.vmap(ferrule.jit(lambda row: row[row > 1]))(rows)
    ferrule.lax.fori_loop(0, 2, lambda i, c: c[c > 1], w)
    ferrule.lax.scan(lambda c, _: (c[c > 1], 0), v, w)
    ferrule.lax.cond(w[0] > 0, lambda: w[w > 0], lambda: w)
    ferrule.make_program(lambda k: w[k:2 * k])(1); ferrule.make_program(xp.unique)(w)
    ferrule.make_program(xp.nonzero)(w); ferrule.eval_shape(lambda y: y[y > 0], w)
"""


@pytest.mark.parametrize("expression", expressions(RAGGED_RESULTS))
def test_a_length_cannot_leave_a_batch_a_loop_or_a_branch(expression):
    with pytest.raises(ConcretizationError, match=r"only jit can return.*<string>:1.*where"):
        ferrule.jit(of_kept_rows(expression))(ROWS, MASKS[0], WEIGHTS)


REFUSED = {
    "xp.zeros(w.astype(int)[0])": (ConcretizationError, "known bound"),
    "xp.arange(w.astype(np.int32)[0])": (ConcretizationError, "known bound"),
    "len(v)": (ConcretizationError, r"x.shape\[0\]"),
    "1 if n else 0": (ConcretizationError, "depends on values"),
    "n == 3": (ConcretizationError, "depends on values"),
    "np.asarray(v)": (ConcretizationError, "depends on values"),
    "xp.fft.fft(v)": (NotImplementedError, "fft cannot take"),
    "xp.convolve(v, w)": (NotImplementedError, "convolution cannot take"),
    "xp.linalg.cholesky(x @ x.T)": (NotImplementedError, "cannot take"),
    "ferrule.debug.print('{}', v)": (NotImplementedError, "cannot take"),
    "ferrule.pure_callback(np.sum, w[0], v)": (NotImplementedError, "cannot take"),
}


@pytest.mark.parametrize("expression", REFUSED)
def test_refusals(expression):
    error, words = REFUSED[expression]
    with pytest.raises(error, match=f"<string>:1: .*{words}"):
        ferrule.jit(of_kept_rows(expression))(ROWS, MASKS[0], WEIGHTS)
