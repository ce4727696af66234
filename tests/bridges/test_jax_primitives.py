"""Every translated primitive against `jax.jit`, on edge values, with x64 on and off."""

# ruff: noqa: B008

import itertools
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.experimental import sparse
from jax.extend import core
from jax.scipy import linalg, ndimage, signal, special, stats

from ferrule.bridges import accelerate
from ferrule.bridges.jaxprs import private
from ferrule.bridges.jaxprs.translate import RULES

pytestmark = pytest.mark.filterwarnings("error:accelerate left", "ignore:Explicitly requested")

RNG = np.random.default_rng(0)
F = np.array([np.nan, -np.inf, -1e20, -3, -2.5, -1, -0.5, -0.0, 0, 0.3, 0.5, 1, 1.5, 7, np.inf])
MILD = np.array([-2.25, -0.7, 0.1, 0.9, 3.5])
POSITIVE = np.array([0.2, 1.0, 2.5, 9.0])
Z = np.array([1 + 2j, 1 - 1j, -0.5 + 0.25j, 3j, 2])
B = np.array([False, True])


def edges(dtype):
    limits = np.iinfo(dtype)
    values = [limits.min, -7, -1, 0, 1, 2, 7, limits.bits - 1, limits.bits, 100, limits.max]
    return np.array([v for v in values if v >= limits.min], dtype)


def normal(*shape):
    return RNG.normal(size=shape)


INTEGERS = [edges(dtype) for dtype in ("i1", "u2", "i4", "u4", "i8", "u8")]
X, A, STACK, IMAGE = normal(4, 5, 3), normal(6, 6), normal(3, 4, 4), normal(2, 3, 7, 6)
TALL, SPD, TIED = normal(7, 3), A @ A.T + np.eye(6), np.round(normal(4, 9))
AT = np.array([-9, -1, 0, 2, 2, 3, 4, 11], np.int32)
KEY = np.array([12345, 678], np.uint32)
ROWS = {}


def row(name, f, *arguments, exact=False):
    ROWS[name] = f, arguments, exact


def each(names, arity, *inputs, exact=False, home=lax):
    """A row for each function, on every combination of the values of each input."""
    grids = [[axis.ravel() for axis in np.meshgrid(*[values] * arity)] for values in inputs]
    for name in names.split():
        if f := getattr(home, name, None):
            row(name, lambda grids, f=f: [f(*grid) for grid in grids], grids, exact=exact)


each("abs neg sign square", 1, F, Z, edges("i4"))
each("acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p logistic", 1, F, Z)
each("rsqrt sin sinh sqrt tan tanh conj", 1, F, Z)
each("cbrt exp2 log2 erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e", 1, F)
each("one_minus_square sinpi cospi exp2m1 log2p1", 1, MILD)
each("ceil floor is_finite round", 1, F, exact=True)
each("real imag", 1, Z, exact=True)
each("bitwise_not", 1, B, *INTEGERS)
each("population_count clz", 1, *INTEGERS)
each("add sub mul div", 2, F, Z, *INTEGERS)
each("rem", 2, F, *INTEGERS)
each("atan2 pow", 2, F)
each("complex", 2, MILD)
each("nextafter", 2, F[F != 0], exact=True)
each("max min", 2, F[F != 0], Z, B, *INTEGERS)
each("eq ne", 2, F, Z, B, edges("u8"))
each("lt le gt ge", 2, F, B, edges("u8"), edges("i4"))
each("bitwise_and bitwise_or bitwise_xor", 2, B, edges("i4"), edges("u8"))
each("shift_left shift_right_arithmetic shift_right_logical mulhi", 2, *INTEGERS)
each("igamma igammac", 2, np.array([0, 0.2, 1, 9, np.nan]))
each("clamp", 3, F[F != 0], edges("i4"))
each("fmuladd", 3, MILD)
each("fma", 3, np.float32([1 + 2**-12, -1, 3.3, 2**-40, np.inf]), exact=True)
each("ndtr ndtri log_ndtr expit logit entr", 1, F[F != -1e20], home=special)
each("xlogy betaln", 2, POSITIVE, home=special)
row("betainc", lambda a, x: lax.betainc(a, a + 1, x), POSITIVE, POSITIVE / 9)
row("zeta", lambda x: [lax.zeta(x + 1, x), special.polygamma(2, x)], POSITIVE)
row("round to even", jnp.round, F, exact=True)
row("integer_pow", lambda x, n: [[x**p for p in (-3, -1, 0, 2, 5)], n**3], F, edges("i4"))
row("pow of integers", lax.pow, MILD, np.arange(-2, 3))
row("stretched axes", lambda x: x[:1] * x[:, :1] + x[..., :1], X)
row("float16", lambda x: [x * x + 1, x.sum(), jnp.tanh(x)], np.float16([0.5, -2, 3]))
row("select_n", lambda n, x: lax.select_n(n, x, -x, 2 * x), np.int32([0, 1, 2, 1, 0]), MILD)
DTYPES = ["?", "i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8"]
WIDE = np.concatenate([F, [127.9, 128, 255.5, 256, -129, 2.0**31, 2.0**32, 2.0**63, 2.0**64]])
for values in (WIDE, np.float16([np.nan, -300, 1.5, 6e4]), edges("i4"), edges("u8"), B):
    row(f"from {values.dtype}", lambda x: [x.astype(d) for d in DTYPES], values, exact=True)
row(
    "bitcast",
    lambda x, n: [
        *(lax.bitcast_convert_type(x, d) for d in ("i4", "u1", "i2")),
        lax.bitcast_convert_type(n, "f4"),
    ],
    np.float32(MILD),
    np.uint8([[1, 2, 3, 64], [255, 0, 9, 191]]),
    exact=True,
)
row(
    "reduce_precision",
    lambda x: [lax.reduce_precision(x, *bits) for bits in [(5, 10), (8, 7), (3, 1), (11, 52)]],
    np.concatenate([F, [1e-7, 65520, 1 + 2**-11, 0.24]]),
    exact=True,
)

# --- Shapes and indices

row("reshape", lambda x: [x.reshape(10, 6), lax.reshape(x, (60,), (2, 0, 1)), x[None].squeeze()], X)
row("transpose", lambda x: [x.T, x[::-1, :, ::-1], x[1:, ::2], x[:0], jnp.copy(x)], X)
row("join", lambda x: [jnp.concatenate([x, x[:1]]), jnp.stack([x, -x], 2), jnp.tile(x, (2, 1))], X)
row("split", lambda x: [jnp.split(x, [1, 3], 1), jnp.unstack(x, axis=2), jnp.roll(x, 2, 1)], X)
row("pad", lambda x: lax.pad(x, 7.0, [(1, -2, 1), (-1, 2, 0), (0, 0, 2)]), X)
row("iota", lambda x: [jnp.eye(3), jnp.arange(5.0), jnp.tril(x), jnp.empty(3).shape], A)
row("empty", lambda x: lax.empty((6, 6), x.dtype).at[:].set(x), A)
row("barrier", lambda x: [lax.optimization_barrier((x, -x)), jax.device_put(x)], A)
row("stop_gradient", jax.grad(lambda x: (x * lax.stop_gradient(x) + x).sum()), A)
row("float0", jax.grad(lambda n, x: (n * x).sum(), (0, 1), allow_int=True), AT, normal(8))
row(
    "dynamic_slice",
    lambda x, at: [lax.dynamic_slice(x, (i, i), (2, 3)) for i in (*at, at[-1].astype("u1"))],
    A,
    AT,
)
row(
    "unwrapped starts",
    lambda x, at: [lax.dynamic_slice(x, (i, i), (2, 3), allow_negative_indices=False) for i in at],
    A,
    AT[:2],
)
row(
    "dynamic_update_slice",
    lambda x, at: [lax.dynamic_update_slice(x, -x[:2, :3], (i, i)) for i in at],
    A,
    AT,
)
for mode in ("promise_in_bounds", "clip", "fill"):
    row(
        f"gather {mode}",
        lambda x, at, mode=mode: [
            x.at[index].get(mode=mode)
            for index in (at, (slice(1, 3), at), (at, slice(None), at), at[-1:], at[:0])
        ],
        X,
        AT,
    )
    row(
        f"windows {mode}",
        lambda x, at, mode=mode: [
            (
                (
                    read := lax.gather(
                        x, s, lax.GatherDimensionNumbers((1, 2), (), (0,)), (3, 6), mode=mode
                    )
                ),
                *(
                    scatter(
                        x,
                        s,
                        jnp.nan_to_num(read) + 1,
                        lax.ScatterDimensionNumbers((1, 2), (), (0,)),
                        mode=mode,
                    )
                    for scatter in (lax.scatter, lax.scatter_add)
                ),
            )
            for s in (at[:, None], at[1:2, None], at[3:4, None], at[6:7, None])
        ],
        A,
        AT,
    )
for method in ("set", "add", "subtract", "multiply", "min", "max"):
    row(
        f"scatter {method}",
        lambda x, at, method=method: [
            getattr(x.at[index], method)(0.5, mode=mode)
            for index in (at, (slice(1, 3), at), at[-1], (slice(1, 3), slice(2, 4)))
            for mode in ("drop", "clip")
        ],
        X,
        AT,
    )
row("batched indices", jax.vmap(lambda x, i: [x[i], x.at[i].add(1), x.at[i, 1].set(0)]), X, AT[:4])
row("take_along_axis", lambda x: jnp.take_along_axis(x, x.astype(int) * 7, 1), TIED)
row("gradient of indexing", jax.grad(lambda x, at: (x[at] ** 2).sum() + x[1:, ::2].sum()), X, AT)
row("bins", lambda x: [jnp.bincount(x.astype(int) + 3, length=5), jnp.unique(x, size=4)], TIED[0])
row("nonzero", lambda x: jnp.nonzero(x, size=30), TIED)

# --- Reductions and order

for name in ("sum", "prod", "max", "min", "argmax", "argmin", "any", "all", "cumsum", "cumprod"):
    row(
        f"reduce {name}",
        lambda *xs, name=name: [getattr(jnp, name)(x, axis=-1) for x in xs],
        *(TIED, F.reshape(3, 5), edges("i4"), TIED > 0),
    )
for name in ("cummax", "cummin", "cumlogsumexp"):
    row(name, lambda x, f=getattr(lax, name): [f(x, 1), f(x, 0, reverse=True)], TIED)
row("bits", lambda n: [f(n, (0,)) for f in (lax.reduce_xor, lax.reduce_and, lax.reduce_or)], AT)
row(
    "reduce",
    lambda x: lax.reduce((x, x), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), (0, 2)),
    X,
)
row("sort", lambda x, z: [jnp.sort(x), jnp.argsort(x, descending=True), jnp.sort(z)], F[::-1], Z)
row("sort by keys", lambda x: lax.sort((x[0], x[1], x[2]), num_keys=2), TIED, exact=True)
row("top_k", lambda x, y: [lax.top_k(x, 4), lax.top_k(y, 12)], TIED, F, exact=True)
row("searchsorted", lambda x: [jnp.searchsorted(x[1:], x, side=s) for s in ("left", "right")], F)
row(
    "named axes",
    jax.vmap(lambda x: [f(x, "i") for f in (lax.psum, lax.pmax, lax.pmin)], axis_name="i"),
    A,
)
row("statistics", lambda x: [jnp.median(x, 1), x.std(0), jnp.interp(x, MILD, MILD**2)], A)
WINDOW = (1, 1, 3, 2), (1, 1, 2, 1), ((0, 0), (0, 0), (1, 2), (0, 1))
for name, start in (("add", 0.0), ("max", -np.inf), ("min", np.inf), ("mul", 1.0)):

    def pool(x, *dilations, f=getattr(lax, name), start=start):
        return lax.reduce_window(x, start, f, *WINDOW, *dilations)

    row(f"pool {name}", lambda x, f=pool: [f(x), f(x, (1, 1, 2, 1), (1, 1, 1, 2))], IMAGE)
    if name != "mul":
        row(f"pool {name} vjp", jax.grad(lambda x, f=pool: (f(x) ** 2).sum()), np.round(IMAGE))

# --- Products and linear algebra

row("dot", lambda x, n: [jnp.einsum("abc,adc->cbd", x, x), n @ n, x[0] @ x[0, 0]], X, AT)
row("wider dot", partial(lax.dot, preferred_element_type="i4"), *[edges("i1")] * 2)
row(
    "convolution",
    jax.value_and_grad(
        lambda x, w: (
            lax.conv_general_dilated(x, w, (2, 1), "SAME", None, (1, 2), feature_group_count=3) ** 2
        ).sum(),
        (0, 1),
    ),
    IMAGE,
    normal(6, 1, 3, 2),
)
row("signal", lambda x: [signal.convolve2d(x, x[:2, :3]), jnp.convolve(x[0], x[1, :3])], A)
row("resize", lambda x: [jax.image.resize(x, (9, 4), m) for m in ("nearest", "cubic")], A)
row("map_coordinates", lambda x: ndimage.map_coordinates(x, [3 * x, 2 * x.T], 1), A)
row("fft", lambda x: [jnp.fft.fft2(x), jnp.fft.ifft(x), jnp.fft.irfftn(jnp.fft.rfftn(x))], X)
row("cholesky", lambda a: [jnp.linalg.cholesky(x) for x in (a, -a, a[:2, :2], -a[:2, :2])], SPD)
row("lu", lambda a, b: [lax.linalg.lu(x) for x in (a, b, b[:3], 0 * b)], STACK, TALL)
row("solve", lambda a: [jnp.linalg.solve(a, a[0]), jnp.linalg.inv(a), jnp.linalg.slogdet(a)], SPD)
row("det", jax.value_and_grad(jnp.linalg.det), SPD)
row(
    "triangular_solve",
    lambda a, b: [
        lax.linalg.triangular_solve(a, b, left_side=p, lower=q, transpose_a=r, conjugate_a=p == r)
        for p, q, r in itertools.product(B.tolist(), repeat=3)
    ],
    SPD + 0.1j * A,
    A + 1j,
)
row("qr", lambda a: [jnp.linalg.qr(a), jnp.linalg.qr(a.T), linalg.qr(a, pivoting=True)], TALL)
row(
    "reflectors",
    lambda a: lax.linalg.householder_product(*(lambda h, t: (h.mT, t))(*jnp.linalg.qr(a, "raw"))),
    TALL,
)
row("qr_multiply", lambda a: linalg.qr_multiply(a, a[:, 0]), TALL)
row("eigh", lambda a, b: [jnp.linalg.eigh(a), jnp.linalg.eigh(b)], SPD, STACK)
row(
    "stacks",
    lambda a: [f(a) for f in (jnp.linalg.eigh, jnp.linalg.svd, jnp.linalg.qr)],
    normal(2, 9, 5, 5),
)
row(
    "reduced forms",
    lambda a: [linalg.schur(a), linalg.hessenberg(a, calc_q=True), lax.linalg.tridiagonal(a + 1j)],
    A,
)
row("eig", jnp.linalg.eig, A)
row("svd", lambda a: [jnp.linalg.svd(a), jnp.linalg.svdvals(a), jnp.linalg.pinv(a)], TALL)
row("expm", linalg.expm, A / 4)
row(
    "tridiagonal_solve",
    lambda d, b: [lax.linalg.tridiagonal_solve(*x, b) for x in (d, d.at[:, 1].set(0))],
    normal(3, 4, 5),
    X,
)
row("cg", lambda a: jax.scipy.sparse.linalg.cg(a, a[0], tol=1e-12, maxiter=30)[0], SPD)
row("sparse", lambda a: sparse.BCOO.fromdense(a, nse=30) @ a[0], TIED)

# --- Random streams and layers


def streams(words):
    key = random.wrap_key_data(words)
    keys = random.split(random.fold_in(key, 7), (2, 3))
    bits = [random.bits(key, (3, 3), dtype) for dtype in ("u1", "u2", "u4", jnp.uint)]
    moved = [keys.T, keys[words[1] % 2], keys[jnp.array([1, 0])], jnp.where(True, key, keys[0, 0])]
    return keys, bits, moved, jax.vmap(random.bits)(keys[0]), random.PRNGKey(words[0]), keys == key


def old_streams(words):
    with jax.threefry_partitionable(False):
        return streams(words)


row("streams", streams, KEY, exact=True)
row("old streams", old_streams, KEY, exact=True)
row(
    "closed key",
    lambda x, key=random.key(3): random.uniform(random.clone(key), x.shape),
    A,
    exact=True,
)
row(
    "draws",
    lambda k: [random.randint(k, (40,), -5, 77), random.permutation(k, 20), random.bernoulli(k)],
    KEY,
    exact=True,
)
row("normal", lambda k: [random.normal(k, (50,)), random.categorical(k, MILD, shape=(9,))], KEY)
row("gamma", jax.value_and_grad(lambda a, k: random.gamma(k, a).sum()), POSITIVE, KEY)
row("poisson", random.poisson, KEY, POSITIVE * 5)
row("densities", lambda x: [stats.norm.logcdf(x), stats.t.logpdf(x, 3), special.logsumexp(x)], A)
for name in ("relu", "gelu", "softplus", "softmax", "log_sigmoid"):
    row(name, jax.value_and_grad(lambda x, f=getattr(jax.nn, name): (f(x) * x).sum()), MILD)

# --- Control flow


def halved(x):
    return lax.while_loop(lambda c: abs(c[0]) > 0.2, lambda c: (c[0] / 2, c[1] + 1), (x, 0))


def scanned(x, **options):
    return lax.scan(lambda c, row: (jnp.sin(c * x[0]) + row, c.sum()), x[1], x, **options)


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))

row("while", lambda x: [halved(x[0]), jax.vmap(halved)(x)], MILD)
row("scan", lambda x: [scanned(x), scanned(x, reverse=True, unroll=4)], A)
row("empty scan", lambda x: lax.scan(lambda c, y: (c + y, c), x[0], x[:0]), A)
row("scan vjp", jax.grad(lambda x: jax.checkpoint(scanned)(x)[1].sum()), A)
row("fori_loop", lambda x, n: lax.fori_loop(n[1], n[3], lambda i, c: c.at[i].add(i), x), MILD, AT)
row("switch", lambda x, n: [lax.switch(i, [jnp.sin, jnp.cos, jnp.exp], x) for i in n], MILD, AT)
row("platform", lambda x: lax.platform_dependent(x, cuda=jnp.cos, default=jnp.sin), MILD)
row("custom_vjp", lambda x: [clipped(x), jax.grad(lambda x: (clipped(x) ** 2).sum())(x)], MILD)
row("custom_jvp", jax.nn.relu, MILD)
row("associative_scan", partial(lax.associative_scan, jnp.matmul), STACK)
row(
    "custom_root",
    jax.grad(
        lambda a: lax.custom_root(
            lambda x: x * x - a, a, lambda f, x: jnp.sqrt(x), lambda g, y: y / g(1.0)
        )
    ),
    np.float64(2),
)


def assert_same(ours, theirs, exact):
    for found, wanted in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype == jax.dtypes.float0:
            continue
        assert jax.typeof(found) == jax.typeof(wanted)
        if jnp.issubdtype(wanted.dtype, jax.dtypes.prng_key):
            found, wanted = random.key_data(found), random.key_data(wanted)
        found, wanted = np.asarray(found), np.asarray(wanted)
        if exact or wanted.dtype.kind not in "fc":
            np.testing.assert_array_equal(found, wanted)
        else:
            tolerance = {16: 2e-3, 32: 2e-5, 64: 1e-11}[np.finfo(wanted.dtype).bits]
            np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)
        if exact and wanted.dtype.kind == "f":
            assert (np.signbit(found) == np.signbit(wanted))[wanted == 0].all()


def speed_of(number, x64):
    return () if number % 16 == 7 * x64 else pytest.mark.slow


@lru_cache(maxsize=1)
def forget_the_other_precision(x64):
    """JAX 0.10 remembers a NumPy constant in the precision that it first met, and then fails."""
    jax.clear_caches()


@pytest.mark.parametrize(
    ("name", "x64"),
    [
        pytest.param(name, x64, marks=speed_of(number, x64))
        for x64 in (False, True)
        for number, name in enumerate(ROWS)
    ],
)
def test_a_row_agrees_with_jax(name, x64):
    f, arguments, exact = ROWS[name]
    forget_the_other_precision(x64)
    with jax.enable_x64(x64):
        wanted = jax.jit(f, compiler_options={"xla_backend_optimization_level": 0})(*arguments)
        assert_same(accelerate(f)(*arguments), wanted, exact)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (jnp.cumsum, np.full(100_000, 0.1, np.float32)),
        (jnp.cumsum, np.ones(5000, np.float16)),
        (lambda x: [(x > 0) * x, jax.nn.one_hot(x.argmax() + 9, 15) * x, (x[:1] > 0) * x], F),
        (lambda x: jnp.argsort(lax.complex(x, x[::-1])), F),
        (lambda x: jnp.linalg.eigh(x, "U", symmetrize_input=False), A + 1j * A.T),
        (lambda at: jnp.take(random.wrap_key_data(KEY[None]), at), AT),
    ],
    ids=["long sum", "sum of float16", "masks", "complex NaN", "upper triangle", "missing key"],
)
def test_jaxs_meaning_holds_where_numpys_differs(f, x):
    assert_same(accelerate(f)(x), jax.jit(f)(x), exact=False)


def primitives_in(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        inner = list(core.jaxprs_in_params(equation.params))
        if equation.primitive.name not in RULES:
            inner = [private.expansion(equation).jaxpr]
        for each in inner:
            yield from primitives_in(each)


@pytest.mark.slow
def test_the_rows_cover_the_rules():
    # These pass values on, or run the jaxpr that they hold, or are not in every release.
    others = """
        call closed_call composite create_linear custom_lin custom_vjp_call dce_sink empty2 eq_to
        eval_jaxpr fma fmuladd layout_constraint log2 name pvary reshard sharding_constraint stage
        stop_gradient tie xla_metadata_call
    """
    jaxprs = [jax.make_jaxpr(f)(*arguments) for f, arguments, _ in ROWS.values()]
    seen = {name for x in jaxprs for name in primitives_in(private.ready_to_lower(x).jaxpr)}
    assert RULES.keys() - seen - set(others.split()) == set()
