"""Operations on arrays whose lengths depend on values give what NumPy gives on the real ones."""

import itertools
import warnings

import numpy as np
import pytest
from numpy_api.comparison import assert_same
from numpy_api.test_symbolic_sizes import CASES
from ragged.support import (
    MASKS,
    ROWS,
    WEIGHTS,
    difference_quotient,
    expressions,
    interpreted,
    of_kept_rows,
    spoilt,
)

import ferrule
from ferrule import numpy as xp

MAKING = """
    x; rows.T[:, mask]; rows[mask, 1]; rows[rows > 1]; x[x > 1]; x[v > 1]; v[v > 1][::-1]
    rows[mask.any()]; xp.nonzero(x > 1); xp.argwhere(x > 1); xp.flatnonzero(mask); xp.where(mask)
    xp.compress(mask, rows, 0); xp.extract(x > 1, x); xp.delete(rows, ~mask, 0)
    xp.delete(x, xp.flatnonzero(v > 1), 0); xp.unique(xp.round(x), True, True, True)
    xp.unique(xp.round(x / 2), axis=0); xp.unique(rows); xp.union1d(v, w); xp.setdiff1d(x, v)
    xp.intersect1d(x, v, return_indices=True); xp.setxor1d(x, v); x[xp.ix_(v > 1, w > 0)]
    xp.arange(mask.sum()); xp.zeros((mask.sum(), 2)); xp.ones((v > 1).sum()); w[:n]; w[n:]
    xp.arange(2, xp.minimum(3 * mask.sum(), 11), 2); xp.arange(mask.sum(), -2, -3)
    rows[mask, 0] * rows[mask, 1]; rows[rows[:, 0] > 0, 1] + v; rows[mask, xp.argmax(x, 1)]
    x[v > 1].T @ x[~(v <= 1)]; xp.concatenate([x[v > 1], w[None], x[v <= 1], x])
    xp.outer(v, v[v > 1]).ravel(); x.T.reshape(-1, 3); xp.sort(x.T, None); xp.argsort(v > 1)
    xp.sort(xp.where(v > 1, np.nan, v)); xp.sort(v * 1j); (v > 1).all(); (v < 0).any(); v.prod()
    xp.array_equal(v, v[v > 1]); xp.array_equal(x, rows); xp.array_equal(v[:3], v[:2])
"""
SMOOTH = """
    xp.log(x) * w; w[0] / v; v ** w[1]; xp.log(x) @ w; w @ (1 / x).T; (1 / x).T @ xp.log(v)
    xp.einsum("ij,ij->i", 1 / x, x * w); xp.log(xp.cumsum(x * w * w, 0)); xp.cumprod(1 / x, 0)
    xp.cumsum(xp.log(v)[::-1]); xp.prod(1 / x, 0) * w; xp.linalg.norm(1 / x, axis=0) * w
    xp.max(xp.log(x) * w, 0, initial=-9); xp.sort(xp.log(x) * w, 0); xp.sqrt(v[1:] * v[:-1] * w[0])
    xp.log(xp.concatenate([v, w * w, v[::2]])); xp.sqrt((x * w * w).T.ravel()); xp.log(x[x > 1])
    xp.sqrt((w - 0.5 * xp.arange(3) + 2)[:n]); 1 / xp.pad(v, 1, constant_values=2) * w[0]
    xp.outer(1 / v, xp.log(v[v > 1])) * w[2]; 1 / xp.roll(v * w[0], 1); xp.tril(1 / x * w)
    1 / xp.take(w, xp.argmax(x, 1)); xp.log(v)[v > 1].sum() * v; xp.unique(x * w)
"""
# Whatever works on symbolic sizes, but for convolutions and sizes that have no known bound.
REFUSED = ("convolve", "correlate", "xp.array(x.shape)", "xp.maximum(n, 2) ** 2")
SYMBOLIC = [case for case in CASES if not any(part in case[0] for part in REFUSED)]


def in_numpy(expression, mask):
    with warnings.catch_warnings(action="ignore"):
        return of_kept_rows(expression, np)(spoilt(mask), mask, WEIGHTS)


@pytest.mark.parametrize(
    ("expression", "fewest"), [*((each, 0) for each in expressions(MAKING + SMOOTH)), *SYMBOLIC]
)
def test_values(expression, fewest):
    run = interpreted(of_kept_rows(expression), ROWS, MASKS[0], WEIGHTS)
    for mask in MASKS:
        if mask.sum() >= fewest:
            assert_same(run(spoilt(mask), mask, WEIGHTS), in_numpy(expression, mask), str(mask))


@pytest.mark.parametrize(
    ("options", "sample"),
    [
        ({}, slice(0, None, 3)),
        ({"backend": "xla"}, slice(1, None, 12)),
        ({"shapes": ("m, 3", "m", None)}, slice(5, None, 12)),
    ],
    ids=["cpu", "xla", "shapes"],
)
def test_compiled_values(options, sample):
    if "backend" in options:
        pytest.importorskip("jaxlib")
    together = f"[{', '.join(expressions(MAKING + SMOOTH)[sample])}]"
    run = ferrule.jit(of_kept_rows(together), **options)
    for mask in MASKS:
        assert_same(run(spoilt(mask), mask, WEIGHTS), in_numpy(together, mask), str(mask))


def loss_of(expression, module=xp):
    function = of_kept_rows(expression, module)
    return lambda *args: module.sin(function(*args)).sum()


@pytest.mark.parametrize("expression", expressions(SMOOTH))
def test_derivatives_of_padded_code_and_padded_derivatives(expression):
    loss, like = loss_of(expression), (ROWS, MASKS[0], WEIGHTS)
    padded = interpreted(loss, *like)
    gradients = interpreted(ferrule.grad(loss, (0, 2)), *like), ferrule.grad(padded, (0, 2))
    d_rows, d_w = np.cos(7 * ROWS), np.sin(WEIGHTS)
    for mask in MASKS:
        rows = spoilt(mask)
        expected = difference_quotient(
            loss_of(expression, np), (rows, mask, WEIGHTS), (d_rows, None, d_w)
        )
        for gradient in gradients:
            by_rows, by_w = map(np.asarray, gradient(rows, mask, WEIGHTS))
            assert not by_rows[~mask].any()
            assert np.vdot(by_rows, d_rows) + by_w @ d_w == pytest.approx(expected, 1e-4, 1e-6)
        _, tangent = ferrule.jvp(
            lambda rows, w, mask=mask: padded(rows, mask, w), (rows, WEIGHTS), (d_rows, d_w)
        )
        assert float(tangent) == pytest.approx(expected, 1e-4, 1e-6)


@pytest.mark.parametrize("expression", expressions(SMOOTH))
def test_second_derivatives(expression):
    loss, mask = loss_of(expression), MASKS[0]

    def curvature(f):
        return ferrule.grad(lambda *xs: ferrule.grad(f, 2)(*xs).sum(), (0, 2))(*args)

    args = spoilt(mask), mask, WEIGHTS
    for found, expected in zip(curvature(interpreted(loss, *args)), curvature(loss), strict=True):
        np.testing.assert_allclose(found, expected, 1e-8, 1e-10, equal_nan=False)


@pytest.mark.parametrize("expression", expressions(SMOOTH))
def test_vmap_against_a_python_loop(expression):
    loss, masks, rows = loss_of(expression), np.stack(MASKS), np.stack(list(map(spoilt, MASKS)))
    each = [ferrule.value_and_grad(loss, 2)(spoilt(mask), mask, WEIGHTS) for mask in MASKS]
    values, gradients = (np.stack(column) for column in zip(*each, strict=True))
    found = ferrule.vmap(ferrule.value_and_grad(loss, 2), (0, 0, None))(rows, masks, WEIGHTS)
    shared = ferrule.grad(lambda w: ferrule.vmap(loss, (0, 0, None))(rows, masks, w).sum())
    pairs = zip([*found, shared(WEIGHTS)], [values, gradients, gradients.sum(0)], strict=True)
    for result, expected in pairs:
        np.testing.assert_allclose(result, expected, 1e-9, 1e-11, equal_nan=False)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
@pytest.mark.parametrize("ends", ["ab", "a", "b"])
def test_slices_with_traced_ends(ends, step):
    def index(a, b):
        return slice(a if "a" in ends else None, b if "b" in ends else None, step)

    def function(x, a, b):
        part = x[1:, index(a, b)]
        return part, x.at[1:, index(a, b)].set(-part[:, ::-1]), x.at[0, index(a, b)].add(part[0])

    x = ROWS.T.copy()
    run = ferrule.jit(function)
    places = [-(2**63), -7, -6, -1, 0, 2, 5, 6, 2**63 - 1]
    for a, b in itertools.product(places, repeat=2):
        part, written, added = x[1:, index(a, b)], x.copy(), x.copy()
        written[1:, index(a, b)] = -part[:, ::-1]
        added[0, index(a, b)] += part[0]
        assert_same(run(x, a, b), (part, written, added), f"{a}:{b}")


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_updates_with_a_value_for_each_hit(backend):
    if backend == "xla":
        pytest.importorskip("jaxlib")

    @ferrule.jit(backend=backend)
    def update(rows, mask):
        x = rows[mask]
        return rows.at[mask].set(xp.cumsum(x, 0)), rows.at[mask].multiply(x), x.at[1:].add(x[:-1])

    for mask in MASKS:
        rows = spoilt(mask)
        running, squared, pairs = rows.copy(), rows.copy(), rows[mask]
        running[mask] = np.cumsum(rows[mask], 0)
        squared[mask] *= rows[mask]
        pairs[1:] += rows[mask][:-1]
        assert_same(update(rows, mask), (running, squared, pairs))


def test_padding_does_not_tie_with_an_infinite_extreme():
    largest = ferrule.jit(lambda x, mask: x[mask].max())
    found = ferrule.grad(largest)(np.array([-np.inf, 1, -np.inf]), np.array([True, False, True]))
    assert found.tolist() == [0.5, 0, 0.5]


STEPS = expressions("""
    v[v > xp.sum(v) / (v.size + 1) + 0.01]; v[xp.sin(9 * v) > -0.5]; v[1:]; v[:-1]; v[::2]; v[::-1]
    v[:4]; v[-3:]; v[(v > 1).sum():]; v[:(v < 1).sum()]; v[n // 2:]; xp.concatenate([v, w])
    xp.concatenate([v[::3], v + 0.1]); xp.sort(v); xp.cumsum(v) / 3; xp.log(v * v + 0.1) * w[0]
    1 / (abs(v) + 0.3); v * xp.arange(v.size); xp.roll(v, 2); xp.diff(v); xp.repeat(v[:3], 2)
    xp.outer(v[:3], w).T.ravel(); xp.cos(xp.outer(v, v)) @ v; v - v.sum() * w[1]; xp.pad(v, (1, 2))
    v[xp.argsort(-v)]; xp.stack([v, xp.sin(v)], 1)[::2].ravel()
""")


@pytest.mark.parametrize("seed", range(9))
def test_random_chains(seed):
    rng = np.random.default_rng(seed)
    steps = rng.choice(STEPS, rng.integers(3, 7)).tolist()

    def chain(rows, mask, w, module=xp):
        v = rows[mask, 0]
        for step in steps:
            v = eval(step, {"xp": module, "v": v, "w": w, "n": v.shape[0]})
        return v

    def loss(*args):
        return xp.sin(chain(*args)).sum()

    like = ROWS, MASKS[0], WEIGHTS
    prepare = interpreted if seed != 8 else lambda f, *_: ferrule.jit(f)
    run, gradient = prepare(chain, *like), ferrule.grad(prepare(loss, *like), (0, 2))
    for mask in MASKS[seed % 2 :: 2]:
        args = spoilt(mask), mask, WEIGHTS
        np.testing.assert_allclose(run(*args), chain(*args, np), 1e-9, 1e-9, err_msg=str(steps))
        for found, expected in zip(gradient(*args), ferrule.grad(loss, (0, 2))(*args), strict=True):
            np.testing.assert_allclose(found, expected, 1e-7, 1e-7, False, str(steps))
