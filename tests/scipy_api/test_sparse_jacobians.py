"""Sparse derivatives against dense ones. A pattern may hold too much, and never too little."""

import itertools

import numpy as np
import pytest
import scipy.sparse

import ferrule
import ferrule.numpy as xp
from ferrule import lax
from ferrule.scipy.sparse import csr_array, detection, diags_array, jacobians
from ferrule.scipy.sparse.linalg import cg, spsolve
from ferrule.testing import check_grads

N = 12
RNG = np.random.default_rng(0)
X = RNG.uniform(0.5, 1.5, N)
TABLE = RNG.integers(0, N, (2, 40))
BAND = np.eye(N) + np.eye(N, k=2)
CONSTANT = scipy.sparse.csr_array(BAND)


@ferrule.custom_jvp
def straight_through(x):
    return xp.round(x)


straight_through.defjvps(lambda t, y, x: t[::-1])


@ferrule.custom_vjp
def shifted(x):
    return xp.roll(x, 1)


shifted.defvjp(lambda x: (shifted(x), None), lambda _, g: (xp.roll(g, -1),))

pairs = ferrule.primitive("(n)->(n)")(lambda x: x[::-1] * 2)
pairs.def_transpose(lambda g, x: (pairs(g),))


def upwind(x):
    def step(i, y):
        return lax.cond(x[i] > 1, lambda: y.at[i].set(x[i - 1]), lambda: y.at[i].set(x[i + 1]))

    return lax.fori_loop(1, N - 1, step, xp.zeros(N))


def over_edges(x):
    def step(y, edge):
        return y.at[edge[0]].add(x[edge[1]] ** 2), None

    return lax.scan(step, xp.zeros(N), TABLE.T)[0]


def triangle(x):
    def row(i, y):
        return lax.fori_loop(0, i, lambda j, y: y.at[i].add(x[j]), y)

    return lax.fori_loop(0, N, row, xp.zeros(N))


def smooth(x):
    return x + 0.1 * xp.roll(x, 1) ** 2


def counted(step, count, start):
    return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, step(*s)), (0, start))[1]


# Each with the number of entries that should be found, or None for just those that are not zero.
FUNCTIONS = {
    "stencil": (lambda x: xp.diff(xp.pad(x, 1), 2) + xp.exp(x), None),
    "moves": (lambda x: xp.tile(x.reshape(3, 4).T[::-1, ::2], 2), None),
    "indices": (lambda x: xp.zeros(N).at[TABLE[0]].add(x[TABLE[1]] ** 2), None),
    "overwriting": (lambda x: x.at[TABLE[0]].set(x[TABLE[1]]).at[2:4].set(0), None),
    "out of range": (lambda x: x.at[np.array([1, 99])].add(x[4:6], mode="drop"), None),
    "masks": (lambda x: xp.where(xp.arange(N) < 4, x, x[::-1]) * (np.arange(N) % 3), None),
    "where": (lambda x: xp.where(x > 1, x, x[::-1]), 2 * N),
    "sums": (lambda x: x.reshape(3, 4).sum(0) + x.reshape(4, 3).prod(1), None),
    "running": (lambda x: xp.cumsum(x[:6]) + lax.cumprod(x[6:], reverse=True), None),
    "constant matrix": (lambda x: BAND @ xp.sin(x) + x @ BAND, None),
    "products": (lambda x: xp.einsum("bij,bjk->bki", *[x.reshape(3, 2, 2)] * 2), None),
    "sparse": (lambda x: CONSTANT @ x + diags_array(x[1:], offsets=-1) @ x, None),
    "convolution": (lambda x: xp.convolve(x, np.array([1.0, 2.0, 3.0]), "same"), None),
    "strided convolution": (
        lambda x: lax.conv_general_dilated(
            x[:8].reshape(1, 2, 4), x[8:].reshape(2, 1, 2), (2,), [(2, 1)], (2,), (3,), None, 2
        ),
        22,  # the kernel's derivative counts the padding
    ),
    "fourier": (lambda x: abs(xp.fft.fft(x.reshape(4, 3))), None),
    "sorted": (lambda x: xp.sort(x.reshape(3, 4)), 4 * N),
    "traced index": (lambda x: x.reshape(3, 4)[:, xp.argmax(x[:4])], N),
    "traced update": (lambda x: x.at[xp.argmax(x)].set(x[0] ** 2), 2 * N - 1),
    "traced scatter": (lambda x: x.at[xp.argsort(x)[:2]].add(x[:2]), 3 * N - 2),
    "custom_jvp": (straight_through, None),
    "custom_vjp": (shifted, None),
    "stopped": (lambda x: x * lax.stop_gradient(x.sum()), None),
    "kernel": (lambda x: pairs(x.reshape(6, 2)), 2 * N),
    "calls": (ferrule.jit(ferrule.checkpoint(smooth)), None),
    "solves": (lambda x: xp.linalg.solve(x.reshape(3, 2, 2) + np.eye(2), np.ones(2)), None),
    "direct solve": (lambda x: spsolve(CONSTANT, x), N * N),
    "element loop": (upwind, 2 * (N - 2)),
    "edges": (over_edges, None),
    "triangle": (triangle, None),
    "three steps": (lambda x: lax.fori_loop(0, 3, lambda _, y: smooth(y), x), None),
    "neighbours": (lambda x: lax.scan(lambda c, y: (y, c * y), 1.0, x, reverse=True)[1], None),
    "map": (lambda x: lax.map(smooth, x.reshape(3, 4)), None),
    "while": (
        lambda x: lax.while_loop(lambda y: y.sum() < 15, ferrule.vmap(smooth), x.reshape(3, 4)),
        4 * N,
    ),
    "no steps": (lambda x: lax.while_loop(lambda y: y[0] > 9, lambda y: y[::-1], x), 2 * N),
    "gradient of a while": (
        ferrule.grad(lambda x: counted(lambda _, y: y * xp.roll(y, 1), 2, x).sum()),
        None,
    ),
    "computed mask": (ferrule.jit(lambda x: xp.where(xp.cos(xp.arange(N)) > 0, x, x[::-1])), None),
    "constant": (lambda x: xp.ones(3), None),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jacobians(name):
    f, entries = FUNCTIONS[name]
    with ferrule.disable_jit():  # which is quicker, and changes no pattern
        found = ferrule.sparse_jacobian(f)(X)
    expected = np.reshape(ferrule.jacfwd(f)(X), (-1, N))
    np.testing.assert_allclose(found.toarray(), expected, atol=1e-12)
    assert found.nnz == (entries or np.count_nonzero(expected))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["element loop", "neighbours", "triangle"])
def test_a_loop_too_long_to_follow_holds_more(name, monkeypatch):
    monkeypatch.setattr(detection, "_MOST_WORK", 20)
    found = ferrule.sparse_jacobian(f := FUNCTIONS[name][0])(X)
    np.testing.assert_allclose(found.toarray(), ferrule.jacfwd(f)(X))
    assert found.nnz > N * N / 2


def pattern_of(f, x):
    found = ferrule.eval_shape(ferrule.sparse_jacobian(f), x)
    return scipy.sparse.csr_array((np.ones(found.nnz), found.indices, found.indptr), found.shape)


def row_by_row(u):
    """With a scratch array, a running position, a carried value and a branch."""
    u, n = u.reshape(3, 4), 4

    def row(i, state):
        def flux(j, scratch):
            return scratch.at[j].set(lax.cond(u[i, j] > 1, lambda: u[i, j], lambda: u[i - 1, j]))

        def cell(j, state):
            out, left, k = state
            return out.at[k].add(scratch[j] * left), scratch[j], k + 1

        scratch = lax.fori_loop(0, n, flux, state[1])
        return lax.fori_loop(0, n, cell, (state[0], 1.0, i * n))[0], scratch

    return lax.fori_loop(0, 3, row, (xp.zeros(N), xp.zeros(n)))[0]


def moving_target(x):
    return lax.fori_loop(0, 3, lambda i, y: y.at[xp.argmax(x * i)].add(x[i]), xp.zeros(N))


LOOPS = {name: FUNCTIONS[name][0] for name in ("element loop", "edges", "triangle", "neighbours")}
LOOPS |= {"rows": row_by_row, "target": moving_target, "map": FUNCTIONS["map"][0]}
LOOPS["gradient"] = ferrule.grad(lambda x: (upwind(x) * over_edges(x)).sum())


@pytest.mark.slow
@pytest.mark.parametrize(("unshared", "elements"), [(1000, 1000), (20, 1000), (20, 40)])
@pytest.mark.parametrize("name", LOOPS)
def test_steps_as_a_batch_give_the_pattern_of_single_steps(name, unshared, elements, monkeypatch):
    expected = pattern_of(LOOPS[name], X).toarray()
    for setting, value in ("_SHORT_LOOP", 1), ("_LITTLE_WORK", 0), ("_MOST_UNSHARED", unshared):
        monkeypatch.setattr(detection, setting, value)
    monkeypatch.setattr(detection, "_MOST_ELEMENTS", elements)
    found = pattern_of(LOOPS[name], X).toarray()
    assert (found >= expected).all()
    assert (found == expected).all() or (name, unshared) == ("rows", 20)  # its scratch is shared


def test_loops_over_a_large_grid_take_few_operations(monkeypatch):
    def residual(u):
        def cell(i, j, out):
            out = out.at[i, j].set(u[i, j - 1] * u[i, j + 1])
            upstream = lambda k: lambda: out.at[i, j].add(u[k, j])  # noqa: E731
            return lax.cond(u[i, j] > 0, upstream(i - 1), upstream(i + 1))

        def row(i, out):
            return lax.fori_loop(1, 299, lambda j, out: cell(i, j, out), out)

        return lax.fori_loop(1, 299, row, u)

    apply, counter = detection.Detector._apply, itertools.count()
    monkeypatch.setattr(detection.Detector, "_apply", lambda *a: (next(counter), apply(*a))[1])
    assert pattern_of(residual, np.ones((300, 300))).nnz == 300**2 + 4 * 298**2
    assert next(counter) < 5000


def test_a_long_while_loop_is_counted_and_not_followed(monkeypatch):
    def f(x):
        return counted(lambda i, y: y.at[i].set(x[i] * x[i + 1]), len(x) - 1, xp.zeros_like(x))

    monkeypatch.setattr(detection, "_LITTLE_WORK", 500)
    apply, counter = detection.Detector._apply, itertools.count()
    monkeypatch.setattr(detection.Detector, "_apply", lambda *a: (next(counter), apply(*a))[1])
    assert pattern_of(f, np.ones(20_000)).nnz == 2 * 19_999
    assert next(counter) < 1000


def test_an_index_that_rounding_decides():
    """Compiled `exp` and `log` round otherwise than NumPy's, so some indices differ by one."""

    def pick(x, k):
        return x[xp.exp(xp.log(k)).astype(int)]

    k, x = np.arange(1.0, 99), RNG.random(100)
    found = ferrule.sparse_jacobian(lambda x: pick(x, xp.asarray(k)))(x)
    assert found.nnz == len(k) and np.array_equal(found @ x, pick(x, k))
    found = ferrule.sparse_jacobian(lambda x: lax.map(lambda k: pick(x, k), k))(x)
    np.testing.assert_array_equal(found.sum(1), 1)


def test_a_stencil_gets_as_few_colours_as_it_has_points():
    def f(u):
        v = xp.pad(u * u, 1)
        return v[2:, 1:-1] + 2 * v[:-2, 1:-1] + 3 * v[1:-1, 2:] + 4 * v[1:-1, :-2] + u

    found = ferrule.sparse_jacobian(f)(u := RNG.random((9, 11)))
    np.testing.assert_allclose(found.toarray(), ferrule.jacfwd(f)(u).reshape(99, 99))
    assert jacobians._plan(found._pattern, True).columns.max() + 1 == 5


def test_many_steps_of_a_small_state_are_not_followed():
    def f(x):
        return lax.fori_loop(0, 10**9, lambda _, y: ferrule.vmap(smooth)(y), x.reshape(3, 4))

    assert ferrule.eval_shape(ferrule.sparse_jacobian(f), X).nnz == 4 * N


@pytest.mark.slow
def test_an_iterative_solve():
    def f(x):
        return cg(CONSTANT.T @ CONSTANT, x, tol=1e-13)[0]

    found = ferrule.sparse_jacobian(f)(X).toarray()
    np.testing.assert_allclose(found, np.linalg.inv(BAND.T @ BAND), atol=1e-10)


def chain(x):
    return xp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def looped_chain(x):
    return lax.fori_loop(1, len(x), lambda i, total: total + (x[i] * x[i - 1]) ** 2, 0.0)


def hierarchy(x):
    return xp.sum((x[1:] - x[0]) ** 4)


@pytest.mark.parametrize(
    "f", [chain, hierarchy, pytest.param(looped_chain, marks=pytest.mark.slow)]
)
def test_hessians(f):
    x = RNG.normal(size=40)
    found = ferrule.sparse_hessian(f)(x)
    np.testing.assert_allclose(found.toarray(), ferrule.hessian(f)(x), atol=1e-10)
    assert found.nnz == 3 * len(x) - 2


@pytest.mark.parametrize(
    ("f", "pushes", "pulls"),
    [
        (ferrule.grad(chain), 3, 0),
        (ferrule.grad(hierarchy), 2, 1),
        (lambda x: x.reshape(4, 50).prod(1), 0, 1),
    ],
)
def test_full_rows_are_left_to_reverse_mode(f, pushes, pulls):
    found = ferrule.sparse_jacobian(f)(x := RNG.uniform(0.5, 1.5, 200))
    np.testing.assert_allclose(found.toarray(), ferrule.jacfwd(f)(x), atol=1e-10)
    plan = jacobians._plan(found._pattern, True)
    assert (plan.columns.max() + 1, plan.rows.max() + 1) == (pushes, pulls)


def test_trees_other_arguments_and_aux():
    def f(scale, u, order, *, how):
        return {"a": scale * u["p"][order], "b": getattr(xp, how)(u["q"])}, scale + 1

    derivative = ferrule.sparse_jacobian(f, argnums=1, has_aux=True)
    for scale, order in (0.0, [1, 0]), (2.0, [0, 0]):
        found, aux = derivative(scale, {"p": X[:2], "q": 0.0}, np.array(order), how="exp")
        expected = np.diag([scale, scale, 1])[[*order, 2]]
        assert isinstance(found, csr_array) and found.nnz == 3 and aux == scale + 1
        np.testing.assert_array_equal(found.toarray(), expected)


def test_constants_stay_known_under_jit_and_changes_are_seen():
    table = np.arange(20_000)[::-1].copy()  # large enough for `jit` to pass it as an argument

    @ferrule.jit
    def derivative(x):
        computed = xp.roll(xp.asarray(table), 1)
        return ferrule.sparse_jacobian(lambda x: x[table] * x[computed])(x)

    assert derivative(x := np.ones(20_000)).nnz == 40_000
    table[0] = table[1]
    assert derivative(x).nnz == 39_999


def test_a_change_to_a_mask_is_seen():
    mask = np.array([1.0, 0.0, 0.0])
    derivative = ferrule.sparse_jacobian(lambda x: mask * x)
    for mask[1] in 0.0, 2.0:
        np.testing.assert_array_equal(derivative(X[:3]).toarray(), np.diag(mask))


@pytest.mark.slow
def test_it_batches_and_differentiates():
    def data(x, p):
        return ferrule.sparse_jacobian(lambda x: smooth(p * x))(x).data

    batch = ferrule.vmap(data, (None, 0))(X, np.array([0.0, 2.0]))
    np.testing.assert_allclose(batch, [np.zeros(2 * N), data(X, 2.0)])
    check_grads(data, (X, 0.0), order=1, modes=["rev"])


def test_bad_input(monkeypatch):
    with pytest.raises(TypeError, match="Pass floats"):
        ferrule.sparse_jacobian(smooth)(np.arange(3))
    with pytest.raises(TypeError, match="argnums=1 does not fit"):
        ferrule.sparse_jacobian(smooth, 1)(X)
    with pytest.raises(TypeError, match="returns a scalar"):
        ferrule.sparse_hessian(smooth)(X)
    monkeypatch.setattr(jacobians, "_MOST_ENTRIES", 100)
    with pytest.raises(MemoryError, match=r"test_sparse_jacobians.*over 100 entries"):
        ferrule.sparse_jacobian(lambda x: x / x.sum())(X)
