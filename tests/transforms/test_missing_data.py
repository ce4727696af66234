"""What an index or a mask leaves out takes no gradient, and nor does a score of -inf."""

import functools
import itertools

import numpy as np
import pytest
from compiler.structure import Structure
from scipy import special
from transforms.support import assert_close, compiled, eager, equations, numerical_jacobian

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jacfwd, jacrev, jit, lax, nn, vmap
from ferrule.backends.cpu.ir import statements as st

INF = np.inf
KEPT = np.array([True, True, True, False])
CLEAN = np.random.default_rng(0).normal(size=(4, 3))
ROWS = np.where(KEPT[:, None], CLEAN, np.nan)
W = np.array([0.3, -0.2, 0.5])


def on_xla(f):
    pytest.importorskip("jax")
    return jit(f, backend="xla")


def layers(w, x):
    hidden = xp.tanh(nn.relu(x @ xp.outer(w, w + 1) + w) @ xp.outer(w + 1, w))
    return nn.log_softmax(hidden @ xp.diag(w))[:, 0]


def attention(w, x):
    scores = xp.where(KEPT, xp.einsum("id,jd->ij", x * w, x * w), -INF)
    return nn.softmax(scores)[:, 0]


# Each gives a value for each row of `x`.
MODELS = {
    "elementwise": lambda w, x: xp.square(x - w).sum(1),
    "product": lambda w, x: xp.sin(x @ w),
    "from the left": lambda w, x: xp.sin(w @ x.T),
    "batch axes": lambda w, x: xp.einsum(
        "abc,bac->ab", (x * w).reshape(2, 2, 3), (x + w).reshape(2, 2, 3).swapaxes(0, 1)
    ).ravel(),
    "layers": layers,
    "attention": attention,
    "under vmap": lambda w, x: vmap(lambda row: xp.sin(row @ w))(x),
    "running sum": lambda w, x: xp.cumsum(x @ w) ** 2,
    "segments": lambda w, x: xp.zeros(4).at[np.array([1, 0, 1, 3])].add(xp.sin(x @ w)),
    "written": lambda w, x: xp.zeros(4).at[1:].set(xp.sin(x[1:] @ w)),
    "norm": lambda w, x: xp.linalg.norm(x - w, axis=1),
    "indexed under a ReLU": lambda w, x: nn.relu((x @ w)[np.arange(4)] + 9),
    "solve": lambda w, x: xp.linalg.solve(xp.outer(w, w) + np.eye(3), x.T)[0],
    "stack of solves": lambda w, x: xp.linalg.solve(x[:, None] * w + 9 * np.eye(3), w)[:, 0],
    "Fourier": lambda w, x: xp.fft.rfft(x * w)[:, 1].imag,
}
# Each sums the values that are kept.
DROPS = {
    "where": lambda y: xp.where(KEPT, y, 0).sum(),
    "nansum": lambda y: xp.nansum(y * np.where(KEPT, 1, np.nan)),
    "boolean index": lambda y: y[KEPT].sum(),
    "gather": lambda y: y[np.array([2, 0, 1])].sum(),
    "slice": lambda y: y[:3].sum(),
    "strides": lambda y: y[::2].sum() + y[1],
    "one by one": lambda y: y[0] + y[2] + y[1],
    "traced window": lambda y: lax.dynamic_slice(y, [xp.argmax(KEPT)], [3]).sum(),
    "overwritten": lambda y: y.at[3].set(0).sum(),
    "scattered over": lambda y: y.at[np.array([3, 3])].set(0).sum(),
    "in a call": jit(lambda y: y[:3].sum()),
    "in a loop": lambda y: lax.fori_loop(0, 3, lambda i, total: total + y[i], 0.0),
}


def check_against_clean_data(run, model, drop):
    def loss(w, x):
        return DROPS[drop](MODELS[model](w, x))

    expected = numerical_jacobian(lambda w: loss(w, CLEAN), W)
    assert_close(run(grad(loss))(W, ROWS), expected, 1e-7)
    return loss


@pytest.mark.parametrize("drop", DROPS)
@pytest.mark.parametrize("model", MODELS)
def test_missing_rows_do_not_poison(model, drop):
    check_against_clean_data(eager, model, drop)


@pytest.mark.parametrize("model, drop", list(zip(MODELS, itertools.cycle(DROPS))))
def test_missing_rows_when_compiled_and_at_second_order(model, drop):
    loss = check_against_clean_data(compiled, model, drop)
    expected = numerical_jacobian(lambda w: grad(loss)(w, CLEAN), W)
    for second in (jacfwd(grad(loss)), jacrev(grad(loss)), jacrev(jacfwd(loss))):
        assert_close(second(W, ROWS), expected, 1e-7)


@pytest.mark.parametrize("drop", ["gather", "scattered over", "in a loop"])
def test_missing_rows_on_xla(drop):
    check_against_clean_data(on_xla, "layers", drop)


def test_each_example_leaves_out_its_own_rows():
    def loss(w, x, kept):
        return xp.sin(x @ w)[kept].sum()

    x, kept = np.stack([ROWS, ROWS[::-1]]), np.array([[0, 1, 2], [1, 2, 3]])
    expected = np.cos(CLEAN[:3] @ W) @ CLEAN[:3]
    assert_close(vmap(grad(loss), (None, 0, 0))(W, x, kept), np.stack([expected] * 2))
    assert_close(grad(lambda w: vmap(loss, (None, 0, 0))(w, x, kept).sum())(W), 2 * expected)


def test_a_missing_row_that_is_kept_still_shows():
    assert np.isnan(grad(lambda w: (ROWS @ w)[1:].sum())(W)).all()
    assert np.isnan(grad(lambda w: ((ROWS @ w) * KEPT).sum())(W)).all()


def test_slices_that_cover_an_array_need_no_mask():
    def f(x):
        y = xp.exp(x)
        return (y[1:] * y[:-1]).sum() + y[0, 1]

    assert not equations(ferrule.make_program(grad(f))(CLEAN), "select")


def test_a_loop_over_elements_makes_no_pass_over_its_masks():
    def f(x):
        def step(i, state):
            total, z = state
            return total + y[i], z.at[i].set(xp.sin(z[i - 1])).at[i + 1].set(xp.cos(z[i]))

        y = xp.exp(x)
        total, z = lax.fori_loop(1, 50, step, (0.0, x))
        return total + z.sum()

    assert not Structure(grad(f), np.ones(1000)).inside(st.Loop)


# --- Scores of -inf

SCORES = np.array([-INF, -INF, 0.5, -INF, 2.0])
TOTALS = {
    "logsumexp": nn.logsumexp,
    "nested": lambda a: nn.logsumexp(xp.stack([nn.logsumexp(a[:2]), nn.logsumexp(a[2:])])),
    "weighted": lambda a: nn.logsumexp(nn.logsumexp(a[:, None], 1, b=np.array([0.25, 0.75]))),
    "logaddexp": lambda a: xp.logaddexp(xp.logaddexp(a[0], a[1]), nn.logsumexp(a[2:])),
    "logaddexp2": lambda a: functools.reduce(xp.logaddexp2, a / np.log(2)) * np.log(2),
    "running": lambda a: lax.cumlogsumexp(a)[-1],
    "scan": lambda a: lax.scan(lambda total, x: (xp.logaddexp(total, x), None), -INF, a)[0],
    "log_softmax": lambda a: a[4] - nn.log_softmax(xp.stack([a, a - INF]))[0, 4],
    "softmax": lambda a: a[4] - xp.log(nn.softmax(xp.stack([a, a - INF])).sum(0)[4]),
}


@pytest.mark.parametrize("name", TOTALS)
def test_impossible_terms_take_no_gradient(name):
    total, p = TOTALS[name], special.softmax(SCORES)
    assert_close(total(xp.asarray(SCORES)), special.logsumexp(SCORES))
    for first in (grad(total), jacfwd(total), jit(grad(total))):
        assert_close(first(SCORES), p)
    for outer in (jacfwd, jacrev):
        assert_close(outer(grad(total))(SCORES), np.diag(p) - np.outer(p, p))


@pytest.mark.parametrize("name", TOTALS)
def test_a_temperature_of_impossible_terms(name):
    def f(temperature):
        return TOTALS[name](SCORES / temperature)

    possible = SCORES[[2, 4]]
    expected = -special.softmax(possible) @ possible
    assert_close([grad(f)(1.0), jacfwd(f)(1.0)], [expected] * 2)


@pytest.mark.parametrize("run", [eager, compiled, on_xla])
def test_a_chain_with_unreachable_states(run):
    moves = np.where(np.eye(3) + np.eye(3, k=1) > 0, 0.0, -INF)

    def total(gain):
        def step(alpha, _):
            return nn.logsumexp(alpha[:, None] + moves, axis=0) + gain, None

        return nn.logsumexp(lax.scan(step, xp.asarray([0.0, -INF, -INF]) + gain, length=2)[0])

    assert_close(run(grad(total))(0.5), 3.0)


def test_weights_may_have_more_axes_than_scores():
    weights = np.array([[1.0, 1, 0, 1, 2], [1, 1, 3, 0, 0]])
    assert_close(nn.logsumexp(SCORES, 1, weights), special.logsumexp(SCORES, 1, weights))


def test_nothing_but_impossible_terms():
    none = np.full(2, -INF)
    assert_close(
        [nn.softmax(none), nn.log_softmax(none), nn.logsumexp(none)], [np.zeros(2), none, -INF]
    )
    assert_close(grad(nn.logsumexp)(none), np.zeros(2))
    assert np.isnan(grad(nn.logsumexp)(np.array([np.nan, 0]))).all()


def test_a_scalar_choice_of_a_factorisation():
    def chosen(a):
        return xp.where(a[0, 0] > 0, xp.linalg.cholesky(a), 0).sum()

    a = np.diag([1.0, 4.0, 16.0])
    assert np.allclose(np.diag(ferrule.jit(ferrule.grad(chosen))(a)), [1 / 2, 1 / 4, 1 / 8])
