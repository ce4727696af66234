"""The plain functions of `lax`, and segment reductions, against NumPy."""

import numpy as np
import pytest
from numpy_api.comparison import assert_same
from scipy import special

import ferrule
from ferrule import lax

RNG = np.random.default_rng(0)
X, P = RNG.normal(size=(4, 7)), RNG.uniform(0.1, 0.9, (4, 7))
N = RNG.integers(-9, 9, (4, 7), dtype="int32")
IDS = np.array([2, 0, 2, -1])

UNARY = "abs acos asin asinh atan atanh cbrt ceil cos cosh exp exp2 expm1 floor log log1p log2"
UNARY += " sign sin sinh sqrt tan tanh square reciprocal real imag conj"
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "rem": np.fmod}
BINARY |= {"max": np.maximum, "min": np.minimum, "atan2": np.arctan2, "nextafter": np.nextafter}
BINARY |= {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
BINARY |= {"gt": np.greater, "ge": np.greater_equal, "complex": lambda x, y: x + 1j * y}
SPECIAL = {"erf": special.erf, "erfc": special.erfc, "erf_inv": special.erfinv}
SPECIAL |= {"lgamma": special.gammaln, "digamma": special.psi, "logistic": special.expit}
SPECIAL |= {"bessel_i0e": special.i0e, "bessel_i1e": special.i1e, "is_finite": np.isfinite}
SPECIAL |= {"neg": np.negative, "rsqrt": lambda p: p**-0.5}


def written(index, value):
    result = X.copy()
    result[index] = value
    return result


def rows(x, p, n, i):
    """Pairs of our result and NumPy's. `i` is 2."""
    yield from ((getattr(lax, name)(p), getattr(np, name)(P)) for name in UNARY.split())
    yield from ((getattr(lax, name)(x, p[:1]), f(X, P[:1])) for name, f in BINARY.items())
    yield from ((getattr(lax, name)(p), f(P)) for name, f in SPECIAL.items())
    yield lax.acosh(p + 1), np.arccosh(P + 1)
    yield [lax.igamma(p, 2), lax.igammac(p, 2)], [special.gammainc(P, 2), special.gammaincc(P, 2)]
    yield [lax.zeta(2, p), lax.polygamma(1, p)], [special.zeta(2, P)] * 2
    yield lax.betainc(2, 3, p), special.betainc(2, 3, P)
    yield [lax.pow(p, x), lax.pow(x, 2), lax.integer_pow(x, -3)], [P**X, X**2, X**-3]
    yield lax.div(n, -4), np.trunc(N / -4).astype("int32")
    yield (
        [lax.bitwise_and(n, 5), lax.bitwise_or(n, 5), lax.bitwise_xor(n, 5)],
        [N & 5, N | 5, N ^ 5],
    )
    yield [lax.bitwise_not(n), lax.shift_left(n, 2)], [~N, N << 2]
    yield lax.shift_right_arithmetic(n, 1), N >> 1
    yield lax.shift_right_logical(n, 1), (N.view("uint32") >> 1).view("int32")
    yield lax.round(n / 2), np.trunc(N / 2 + np.sign(N) / 2)
    yield lax.round(n / 2, lax.RoundingMethod.TO_NEAREST_EVEN), np.rint(N / 2)
    yield lax.clamp(-0.5, x, p), np.clip(X, -0.5, P)
    yield lax.select_n(n % 3, x, p, -x), np.choose(N % 3, [X, P, -X])
    yield lax.select_n(n > 0, x, p), np.where(N > 0, P, X)
    yield lax.convert_element_type(x, "float32"), X.astype("float32")
    yield lax.bitcast_convert_type(x, "int64"), X.view("int64")
    yield lax.dot(x, p.T, precision=lax.Precision.HIGHEST), X @ P.T
    yield lax.batch_matmul(x[None], p.T[None]), (X @ P.T)[None]

    yield [lax.full((2,), 3, "int8"), lax.full_like(n, 2)], [np.full(2, 3, "int8"), N * 0 + 2]
    yield lax.iota("int32", 3), np.arange(3, dtype="int32")
    yield lax.broadcasted_iota(int, (2, 3), 0), np.indices((2, 3))[0]
    yield lax.broadcast(x, (2,)), np.stack([X, X])
    yield lax.broadcast_in_dim(x[:, :1], (4, 2, 3), (0, 2)), np.tile(X[:, :1, None], (1, 2, 3))
    yield [lax.reshape(x, (28,), (1, 0)), lax.collapse(x, 0)], [X.T.ravel(), X.ravel()]
    yield lax.squeeze(lax.expand_dims(x, (0, 2)), (0,)), X[:, None]
    yield lax.rev(lax.transpose(x, (1, 0)), (0,)), X.T[::-1]
    yield lax.concatenate([x, p], 1), np.hstack([X, P])
    yield lax.split(x, [2, 0, 5], 1), np.split(X, [2, 2], 1)
    yield lax.pad(x[0, :3], 9, [(1, -1, 1)]), np.array([9, X[0, 0], 9, X[0, 1], 9])
    yield lax.pad(x, 0, [(-1, 0, 0), (0, 2, 0)]), np.pad(X[1:], [(0, 0), (0, 2)])
    yield lax.slice(x, (1, 0), (3, 7), (1, 3)), X[1:3, ::3]
    yield lax.slice_in_dim(x, -5, None, 2, axis=-1), X[:, -5::2]
    yield [lax.index_in_dim(x, -1, 1), lax.index_in_dim(x, 1, 0, False)], [X[:, -1:], X[1]]
    yield lax.dynamic_slice_in_dim(x, i + 9, 3, 1), X[:, 4:]
    yield lax.dynamic_index_in_dim(x, i, keepdims=False), X[2]
    yield lax.dynamic_update_slice_in_dim(x, p[:2], i, 0), written(np.s_[2:], P[:2])
    yield lax.dynamic_update_index_in_dim(x, p[:, 0], i, 1), written(np.s_[:, 2], P[:, 0])

    yield [lax.cumsum(n, 1), lax.cumprod(x)], [N.cumsum(1, "int32"), X.cumprod(0)]
    yield lax.cummax(n, 1), np.maximum.accumulate(N, 1)
    yield lax.cummin(x, reverse=True), np.minimum.accumulate(X[::-1])[::-1]
    yield lax.cumlogsumexp(x * 900, 1), np.logaddexp.accumulate(X * 900, 1)
    order = np.lexsort((X, N // 4))
    yield lax.sort((n // 4, x), num_keys=2), [np.take_along_axis(v, order, 1) for v in (N // 4, X)]
    yield lax.sort_key_val(-x[0], x[0])[1], np.sort(X[0])[::-1]
    yield (
        lax.top_k(n // 4, 3),
        [np.sort(N // 4)[:, :-4:-1], np.argsort(-(N // 4), stable=True)[:, :3]],
    )
    yield [lax.argmax(x, 0, int), lax.argmin(x, 1, int)], [X.argmax(0), X.argmin(1)]

    yield [lax.reduce_sum(n, [1]), lax.reduce_prod(x, [1, 0])], [N.sum(1, "int32"), X.prod()]
    yield [lax.reduce_max(x, [0]), lax.reduce_min(n, [1])], [X.max(0), N.min(1)]
    yield (
        [lax.reduce_and(n, [0]), lax.reduce_or(n > 5, [0])],
        [np.bitwise_and.reduce(N), N.max(0) > 5],
    )
    yield (
        lax.reduce(
            (x, p), (-np.inf, 0.0), lambda a, b: lax.cond(b[0] > a[0], lambda: b, lambda: a), [1]
        ),
        [X.max(1), P[range(4), X.argmax(1)]],
    )

    ids = IDS + 0 * i
    yield ferrule.ops.segment_sum(x, ids, 3), np.stack([X[1], 0 * X[0], X[0] + X[2]])
    yield ferrule.ops.segment_prod(x, ids, 2), np.stack([X[1], np.ones(7)])
    yield ferrule.ops.segment_max(x[:, 0], IDS), np.array([X[1, 0], -np.inf, X[::2, 0].max()])
    yield ferrule.ops.segment_min(n, ids, 1, mode="clip"), N.min(0, keepdims=True)


def test_values():
    expected = [wanted for _, wanted in rows(*map(ferrule.numpy.asarray, (X, P, N, 2)))]

    def ours(*args):
        return [found for found, _ in rows(*args)]

    args = [ferrule.numpy.asarray(each) for each in (X, P, N, 2)]
    batched = ferrule.vmap(ours)(*(each[None] for each in args))
    for results in (
        ours(*args),
        ferrule.jit(ours)(*args),
        ferrule.tree.map(lambda y: y[0], batched),
    ):
        for number, (found, wanted) in enumerate(zip(results, expected, strict=True)):
            assert_same(found, wanted, f"row {number}")


@pytest.mark.parametrize("length", [0, 1, 2, 5, 12])
@pytest.mark.parametrize("reverse", [False, True])
def test_associative_scan_keeps_the_order(length, reverse):
    matrices = np.random.default_rng(length).normal(size=(length, 2, 2))
    expected, step = matrices.copy(), -1 if reverse else 1
    for i in range(1, length):
        expected[::step][i] = expected[::step][i - 1] @ matrices[::step][i]

    def products(m):
        return lax.associative_scan(lambda a, b: {"m": a["m"] @ b["m"]}, {"m": m}, reverse)["m"]

    runs = [products, ferrule.jit(products)] + [ferrule.jit(products, shapes=("n, 2, 2",))] * bool(
        length
    )
    for run in runs:
        assert_same(run(matrices), expected)


DIFFERENTIABLE = [
    lambda x: lax.associative_scan(lax.mul, x, axis=-1),
    lambda x: lax.cummax(x, 1),
    lambda x: lax.cummin(x, 0, True),
    lambda x: lax.cumlogsumexp(lax.pad(x, -np.inf, [(2, 0, 0), (0, 0, 0)]))[2:],
    lambda x: lax.top_k(x, 2, axis=0)[0],
    lambda x: lax.pad(x, x[0, 0], [(1, -1, 2), (-2, 1, 0)]),
    lambda x: ferrule.ops.segment_max(x, IDS)[::2],
]


@pytest.mark.parametrize("f", DIFFERENTIABLE)
def test_derivatives(f):
    def loss(x):
        return lax.sin(f(x)).sum()

    expected = (loss(X + 1e-6 * P) - loss(X - 1e-6 * P)) / 2e-6
    for run in (ferrule.grad(loss), ferrule.jit(ferrule.grad(loss))):
        np.testing.assert_allclose((run(X) * P).sum(), expected, 1e-6)


def test_nan_is_the_largest():
    x = np.array([1, np.nan, 3])
    assert lax.top_k(x, 2)[1].tolist() == [1, 2]
    assert ferrule.grad(lambda x: lax.cummax(x).sum())(x).tolist() == [1, 2, 0]
    for run in (lax.cummax, ferrule.jit(lax.cummax)):
        np.testing.assert_array_equal(run(x), [1, np.nan, np.nan])


BAD_INPUTS = {
    "one dtype": lambda: lax.add(X, N),
    "cannot take 8 of 7": lambda: lax.top_k(X, 8),
    "does not fit": lambda: lax.slice_in_dim(X, 2, 9),
    "out of range": lambda: lax.index_in_dim(X, 4),
    "add up to 4": lambda: lax.split(X, [1, 1]),
    "between >= 0": lambda: lax.pad(X, 0, [(1, 1)]),
    "of one length": lambda: lax.associative_scan(lax.add, (X, X.T)),
    "Make them the same": lambda: lax.associative_scan(lambda a, b: a.sum(), X),
    "Pass num_segments": lambda: ferrule.jit(ferrule.ops.segment_sum)(X, IDS),
    "one id for each row": lambda: ferrule.ops.segment_sum(X.T, IDS),
    "takes integer": lambda: ferrule.ops.segment_sum(X, IDS / 2),
}


@pytest.mark.parametrize("words", BAD_INPUTS)
def test_bad_input(words):
    with pytest.raises((TypeError, IndexError), match=rf"test_lax.py.*{words}"):
        BAD_INPUTS[words]()


@pytest.mark.parametrize(
    "f",
    [
        lambda x: lax.top_k(x, 3)[0],
        lambda x: lax.slice_in_dim(x, 1, 4),
        lambda x: lax.slice_in_dim(x, -3, None),
        lambda x: lax.split(x, (3, x.shape[0] - 3))[0],
        lambda x: ferrule.random.choice(ferrule.random.key(0), x, (3,), replace=False),
        lambda x: ferrule.random.choice(ferrule.random.key(0), x[2:].size, (3,)),
    ],
)
def test_a_symbolic_size_that_turns_out_too_small(f):
    compiled, x = ferrule.jit(f, shapes=("n",)), np.arange(5.0)
    np.testing.assert_array_equal(compiled(x), f(x))
    with pytest.raises(ValueError, match="n = 2"):
        compiled(x[:2])
