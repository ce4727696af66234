"""A function traced once with a symbolic size gives NumPy's answer at every size."""

import itertools

import numpy as np
import pytest
from numpy_api.comparison import assert_same

import ferrule
from ferrule import ShapedArray, eval_program
from ferrule import numpy as xp
from ferrule.core.dims import symbol
from ferrule.core.evaluate import specialize
from ferrule.core.verify import verify
from ferrule.transforms.stage import stage_closed

N = symbol("n")

AT_ANY_SIZE = """
    x * x[:, :1] + n; x.sum(0) / (n + 1); x.reshape(-1); x.reshape(3 * n)
    x[1:] - x[:-1]; x[2:] + x[1:-1] + x[:-2]; x[:n - 1] + x[1:]; x[::-1] + x; x[::2, 1]; x[n // 2:]
    x[:, [2, 0]]; x[::-2, [1]]; xp.zeros((n + 1, 2)); xp.ones_like(x); xp.arange(n)
    xp.arange(1, 2 * n, 3); xp.arange(n, 0, -1); xp.arange(n, dtype=float); xp.eye(n, 3)
    xp.linspace(0, 1, n); xp.concatenate([x, x[1:]]); xp.stack([x, x], 1); xp.tile(x, (2, 1))
    xp.repeat(x, 2, 0); xp.repeat(x, n, 1); xp.array_split(x, 3); xp.split(x, [2]); xp.diff(x, 2, 0)
    xp.roll(x, 1, 0); xp.roll(x, -1, 0); xp.roll(x, 2, 0); xp.roll(x, -4); xp.pad(x, 2); xp.tril(x)
    xp.pad(x[:, 0], (n, 0)); xp.diagonal(x); xp.diagonal(x.T, 1); xp.diag(x[:, 0], 1); x.T @ x
    xp.trace(x @ x.T); xp.einsum("ij,ik,k->j", x, x, x.sum(0)); xp.cross(x, x[::-1]); xp.kron(x, x)
    xp.outer(x, x); xp.cumsum(x, 0); xp.sort(x, 0); xp.linalg.norm(x); xp.where(x > 0, x, n)
    xp.meshgrid(x[:, 0], x[1:, 1]); xp.max(x, 0, initial=0); xp.arange(n) < n // 2
    xp.take_along_axis(x, xp.argsort(x), 1); xp.asarray([n, 2 * n]); xp.full(2, n)
    xp.searchsorted(xp.sort(x.ravel()), x[::-1] / 2); xp.isin(x, x[1:]); xp.nansum(x, 0)
    xp.hanning(n); xp.polyval(x[:, 0], 0.5); xp.vander(x[:, 0]); xp.trapezoid(x, x[:, 0], axis=0)
    xp.maximum.accumulate(x); xp.unwrap(5 * x, axis=0); xp.histogram(x, 3, (-1, 1)); xp.lexsort(x.T)
    xp.apply_along_axis(xp.cumsum, 0, x); xp.resize(x, 4); xp.insert(x, 0, 1, 0)
    xp.ones(xp.prod(xp.array(x.shape))); xp.zeros(xp.array(x.shape)[::-1] // 2 + 1); x * np.sqrt(n)
    xp.arange(xp.maximum(n, 2) ** 2); x[:xp.minimum(n, 2)]; xp.ones(np.int64(2) * np.minimum(n, 3))
    x.reshape(np.prod(x.shape)); xp.asarray(np.arange(3) * n)
    xp.ones(xp.cumsum(xp.array(x.shape))[1]); x[:1] * xp.ones((1, 3))
    x[:n >> 1]; xp.ones(n << 1); x * (n & 1) + (1 << n); x * 2**-n; x * (n + 1)**-1; x * 2**n
    xp.arange(0.5, n); xp.arange(n, -1.0, -0.75); xp.triu_indices(n, 1); xp.tril_indices(n, -2, 2)
    xp.tril_indices_from(x, 1); xp.triu_indices_from(x.T, -1)
"""
WHEN_NOT_EMPTY = """
    x.mean(0); xp.var(x); x.max(0); x.argmin(0); x[0]; x[-1]; x[n - 1]; x[n // 2]; x[[0, -1]]
    [xp.pad(x, 2, mode) for mode in ("edge", "wrap", "reflect", "symmetric")]; x.reshape(n, -1, 1)
    xp.diff(x, axis=0) + xp.ones((n - 1, 1)); xp.concatenate([xp.zeros((1, 3)), x[1:]]) + x
    x[1:].reshape(n - 1, 3, 1); xp.ones(n - 1) @ x[1:]; xp.stack([x[1:, 0], xp.ones(n - 1)])
    xp.median(x, 0); xp.quantile(x, [0.1, 1.0]); xp.interp(x, xp.sort(x[:, 0]), x[:, 1])
    [xp.convolve(x[:, 0], [1, 2, 3], mode) for mode in ("full", "same", "valid")]; xp.nanmax(x, 0)
    xp.correlate(x[:, 0], x[:, 1], "same"); xp.pad(x, 1, "mean"); xp.delete(x, 0, 0)
    xp.linspace(0, 1, n + 1, retstep=True); xp.fromfunction(xp.subtract, x.shape)
    xp.einsum("ij,i", x[1:], xp.ones(n - 1)); x - x[:1]; x[-1:] * xp.ones((4, 1))
    xp.histogram(x[1:, 0], [0, 1], weights=xp.ones(n - 1)); xp.arange(3) * (-1)**(n - 1)
"""
FROM_TWO_ROWS = """
    xp.gradient(x); xp.pad(x[1:-1], ((1, 1), (0, 0))) + x; xp.cov(x.T); xp.squeeze(x[:, :1])
    x[:1].squeeze(0); xp.cross(x.ravel()[:3], x)
    xp.zeros((n - 2, 3)) + x[2:]; xp.diag(x[:, 0]) + xp.diag(x[1:, 1], 1)
    xp.average(x[1:], 0, xp.arange(1, n)); xp.interp(x, xp.linspace(0, 1, n - 1), x[1:, 0])
"""
CASES = [
    (item.strip(), smallest)
    for smallest, text in enumerate([AT_ANY_SIZE, WHEN_NOT_EMPTY, FROM_TWO_ROWS])
    for line in text.strip().splitlines()
    for item in line.split(";")
]


def traced_once(function):
    program = stage_closed(function, [ShapedArray((N, 3), float)], "test")
    verify(program)
    return lambda x: eval_program(specialize(program, {"n": len(x)}), x)


def sample(rows):
    return np.random.default_rng(rows).normal(size=(rows, 3))


@pytest.mark.parametrize(("text", "smallest"), CASES, ids=[text for text, _ in CASES])
@pytest.mark.filterwarnings("error:.*vectorized")
def test_expression(text, smallest):
    def evaluate(namespace, x):
        result = eval(text, {"xp": namespace, "np": np, "x": x, "n": x.shape[0]})
        return result if isinstance(result, (list, tuple)) else [result]

    run = traced_once(lambda x: evaluate(xp, x))
    for rows in range(smallest, 6):
        assert_same(run(sample(rows)), evaluate(np, sample(rows)), f"n = {rows}")


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_every_slice(step):
    def slices(n):
        ends = [None, 0, 2, -1, -3, n, n - 1, n - 3, n // 2, -n]
        return [slice(start, stop, step) for start, stop in itertools.product(ends, repeat=2)]

    run = traced_once(lambda x: [x[each] for each in slices(N)])
    for rows in (0, 1, 2, 5):
        x = sample(rows)
        assert_same(run(x), [x[each] for each in slices(rows)], f"n = {rows}")


def test_updates_and_samples():
    def function(x):
        key = ferrule.random.key(0)
        return [
            x.at[1:-1].add(x[2:]),
            x.at[::2, [0, 0]].add(1),
            x.at[x > 0].set(0),
            x.at[3].get(mode="fill"),
            x.at[3].set(0, mode="drop"),
            ferrule.random.normal(key, x.shape),
            ferrule.random.permutation(key, x),
            ferrule.nn.softmax(x, axis=0),
        ]

    run = traced_once(function)
    for rows in (0, 1, 5):
        assert_same(run(sample(rows)), function(xp.asarray(sample(rows))))


def test_an_index_is_checked_once_the_size_is_known():
    run = traced_once(lambda x: [x[2]])
    with pytest.raises(IndexError, match="index 2 is out of range for axis 0, which has size 2"):
        run(sample(2))


def test_compiled_expressions():
    def evaluate(namespace, x):
        names = {"xp": namespace, "np": np, "x": x, "n": x.shape[0]}
        return [eval(text, names) for text, smallest in CASES if smallest]

    compiled = ferrule.jit(lambda x: evaluate(xp, x), shapes=("n, 3",))
    for rows in (2, 3, 21):
        assert_same(compiled(sample(rows)), evaluate(np, sample(rows)))


def test_one_trace_serves_every_size_of_a_gradient():
    traces = []

    def loss(x):
        traces.append(x.shape)
        steps = xp.concatenate([xp.zeros((1, 3)), x[1:] - x[:-1]]) + x
        _, path = ferrule.lax.scan(lambda c, row: (xp.tanh(c + row),) * 2, xp.zeros(3), x)
        lengths = ferrule.vmap(lambda row: row @ row)(steps)
        return xp.mean(path.reshape(-1)) + lengths.max() + xp.cumprod(x, 0).sum() + x.prod()

    def derivatives(x):
        return ferrule.jvp(ferrule.grad(loss), (x,), (xp.cos(x),))

    compiled = ferrule.jit(derivatives, shapes=("n, 3",))
    found = [compiled(sample(rows)) for rows in (1, 2, 17)]
    assert len(traces) == 1
    assert_same(found, [derivatives(xp.asarray(sample(rows))) for rows in (1, 2, 17)])


def test_running_products_have_exact_second_derivatives_at_zeros():
    x, expected = np.array([2.0, 0, 3, 0]), np.zeros((4, 4))
    expected[0, 1], expected[1, 2], expected[1, 3] = 4, 2, 6
    second = ferrule.jacrev(ferrule.grad(lambda x: xp.cumprod(x).sum()))
    for run in (second, ferrule.jit(second)):
        assert_same(run(x), expected + expected.T)


# An expression, sizes at which it works and at which it must raise, and the error's words.
CONDITIONS = [
    ("x.max(0)", 1, 0, "empty axis.*initial=.*n = 0"),
    ("(x > 0).min()", 1, 0, "empty axis"),
    ("x.argmax(0)", 1, 0, "empty axis"),
    ("xp.ones(n - 3).sum()", 3, 2, "n - 3 is negative"),
    ("xp.zeros(n - 3, bool).any()", 3, 2, "negative"),
    ("xp.eye(n - 1).sum()", 1, 0, "negative"),
    ("xp.linspace(0, 1, n - 1).sum()", 1, 0, "negative"),
    ("xp.pad(x, (n - 2, 0)).sum()", 2, 1, "negative"),
    ("x[::2] + x[1::2]", 4, 5, "must be equal"),
    ("xp.take(x, 4, 0, mode='clip')", 1, 0, "no nearest element"),
    ("x.squeeze()", 2, 1, "squeeze"),
    ("x.reshape(-1, 2)", 4, 3, "must be equal"),
    ("xp.split(x, 2)", 4, 3, "must be equal"),
    ("xp.pad(x[1:-1, 0], 1) * x[:, 0]", 2, 0, "must be equal"),
    ("xp.array_equal(x, xp.ones((2, 3)))", 3, 2, "different shapes"),
    ("x * 2 ** (n - 3)", 3, 2, "exponent n - 3 is negative"),
]


@pytest.mark.parametrize(("text", "good", "bad", "words"), CONDITIONS)
def test_a_size_that_does_not_suit_raises(text, good, bad, words):
    def evaluate(x, namespace=xp):
        result = eval(text, {"xp": namespace, "np": np, "x": x, "n": x.shape[0]})
        return np.bool_(result) if type(result) is bool else result

    compiled = ferrule.jit(evaluate, shapes=("n, 3",))
    assert_same(compiled(sample(good)), evaluate(sample(good), np))
    with pytest.raises(ValueError, match=words):
        compiled(sample(bad))


def test_a_condition_outlives_the_value_in_a_gradient():
    with pytest.raises(ValueError, match="empty axis"):
        ferrule.jit(ferrule.grad(xp.max), shapes=("n",))(np.zeros(0))


def test_a_slice_by_another_name_meets_that_size():
    def function(x, y):
        m = y.shape[0]
        return x[:m] + y, x.at[:m].set(y), y @ x[x.shape[0] - m :]

    compiled = ferrule.jit(function, shapes=("(n,)", "m"))
    for n, m in [(0, 0), (1, 1), (5, 2)]:
        x, y = xp.arange(n, dtype=float), xp.ones(m)
        assert_same(compiled(x, y), function(x, y))
    with pytest.raises(ValueError, match=r"must be equal.*n = 1, m = 2"):
        compiled(np.ones(1), np.ones(2))


def test_a_range_whose_length_depends_on_rounding_is_refused():
    with pytest.raises(TypeError, match="depends on rounding"):
        ferrule.jit(lambda x: xp.arange(0, x.shape[0], 0.1), shapes="n")(np.ones(1))


def test_patterns_with_arithmetic_and_other_axes():
    def total(edges, cells):
        return (xp.diff(edges) * cells).sum(-1)

    compiled = ferrule.jit(total, shapes=("n + 1", "..., n"))
    for n, batch in [(0, ()), (4, ()), (4, (2, 3))]:
        edges, cells = np.arange(n + 1.0) ** 2, np.ones((*batch, n))
        assert_same(compiled(edges, cells), np.full(batch, float(n * n)))
    nested = ferrule.jit(compiled, shapes=("m + 1", "n, m"))
    assert_same(nested(np.arange(3.0), np.ones((5, 2))), np.full(5, 2.0))


@pytest.mark.parametrize(
    ("shapes", "error", "words"),
    [
        (("n", "n"), ValueError, r"y.*has shape \(4,\), but shapes= says \(n\), n = 3"),
        (("n + 2", "n"), ValueError, r"says \(n \+ 2\), n = 4"),
        (("n + 1", "n, 3"), ValueError, r"says \(n, 3\)"),
        (("", None), ValueError, r"has shape \(3,\)"),
        (("2 * k", None), ValueError, "nothing in shapes= gives k"),
        (("n",), TypeError, "1 entries"),
        (("n / 2", None), ValueError, "is not a shape"),
        (("n,,", None), ValueError, "is not a shape"),
        (("..., ...", None), ValueError, "is not a shape"),
        ((3, None), ValueError, "is not a shape"),
    ],
)
def test_arguments_that_do_not_fit(shapes, error, words):
    with pytest.raises(error, match=words):
        ferrule.jit(lambda x, y: x, shapes=shapes)(np.ones(3), np.ones(4))


def test_a_comparison_of_sizes_is_not_guessed():
    with pytest.raises(TypeError, match=r"test_symbolic_sizes.py:\d+: whether n == 1 depends"):
        ferrule.jit(lambda x: x if x.shape == (1,) else -x, shapes="n")(np.ones(1))


def test_a_dynamic_window_must_fit_a_symbolic_axis():
    def read(x, i):
        return ferrule.lax.dynamic_slice(x, (i,), (3,))

    def write(x, i):
        return ferrule.lax.dynamic_update_slice(x, xp.ones(3), (i,))

    for function in (read, write):
        with pytest.raises(ValueError, match="n = 2"):
            ferrule.jit(function, shapes=("n", None))(np.ones(2), 0)
