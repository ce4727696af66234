"""A branch that `where` did not take cannot poison a gradient; a numeric zero cancels nothing."""

import numpy as np
import pytest
from transforms.support import assert_close, equations, every_mode

import ferrule
import ferrule.numpy as fnp
from ferrule import grad, lax
from ferrule.numpy import sqrt, where

X = np.array([-1.0, 0.0, 4.0, 9.0])
DERIVATIVES = np.array([0, 0, 1 / 4, 1 / 6])


@ferrule.custom_jvp
def custom_sqrt(x):
    return sqrt(x)


custom_sqrt.defjvps(lambda t, out, x: t * 0.5 / out)


def sum_of_steps(x, y):
    return lax.fori_loop(0, 4, lambda i, c: c + where((x > 0) & (x == x[i]), y, 0), fnp.zeros(4))


# Each is sqrt(x) where x > 0, and flat elsewhere.
GUARDED = {
    "plain": lambda x: where(x > 0, sqrt(x), 0),
    "false side": lambda x: where(x <= 0, 1, sqrt(x)),
    "chain": lambda x: where(x > 0, fnp.exp(fnp.log(x) / 2), 0),
    "nested": lambda x: where(x > -0.5, where(x != 0, sqrt(x), 0), 0),
    "same mask twice": lambda x: where(x > 0, (y := sqrt(x)) * 3 - y * 2, 0),
    "two masks": lambda x: where(x > 5, y := sqrt(x), 0) + where((x > 0) & (x < 5), y, 0),
    "both sides": lambda x: where(x > 0, where(x > 5, y := sqrt(x), 2 * y - y), 0),
    "reshape": lambda x: where((x > 0).reshape(2, 2).T, sqrt(x).reshape(2, 2).T, 0),
    "flip": lambda x: where(x[::-1] > 0, sqrt(x)[::-1], 0),
    "slice": lambda x: where(x[1:] > 0, sqrt(x)[1:], 0),
    "concatenate": lambda x: where(x > 0, fnp.concatenate([sqrt(x[:1]), sqrt(x[1:])]), 0),
    "broadcast": lambda x: where(x > 0, sqrt(x) * fnp.ones((2, 1)), 0) / 2,
    "sum": lambda x: where(x > 0, sqrt(fnp.stack([x, x])).sum(0), 0) / 2,
    "scalars": lambda x: sum(where(v > 0, sqrt(v), 0) for v in x),
    "complex": lambda x: where(x > 0, (sqrt(x) * (1 + 1j)).real, 0),
    "into jit": lambda x: where(x > 0, ferrule.jit(sqrt)(x), 0),
    "out of jit": lambda x: ferrule.jit(where)(x > 0, sqrt(x), 0),
    "into checkpoint": lambda x: where(x > 0, ferrule.checkpoint(sqrt)(x), 0),
    "out of checkpoint": lambda x: ferrule.checkpoint(where)(x > 0, sqrt(x), 0),
    "custom_jvp": lambda x: where(x > 0, custom_sqrt(x), 0),
    "into cond": lambda x: where(x > 0, lax.cond(x[2] > 0, sqrt, fnp.sin, x), 0),
    "out of cond": lambda x: lax.cond(x[2] > 0, lambda y: where(x > 0, y, 0), fnp.sin, sqrt(x)),
    "unread by cond": lambda x: sum(lax.cond(v > 0, abs, lambda y: 0.0, sqrt(v)) for v in x),
    "in a scan": lambda x: lax.map(lambda v: where(v > 0, sqrt(v), 0), x),
    "into a scan": lambda x: where(x > 0, lax.map(sqrt, x), 0),
    "out of a scan": lambda x: lax.map(lambda r: where(r[0] > 0, r[1], 0), (x, sqrt(x)[:, None])),
    "a constant of a scan": lambda x: sum_of_steps(x, sqrt(x)),
    "under vmap": ferrule.vmap(lambda v: where(v > 0, sqrt(v), 0)),
}


@every_mode
@pytest.mark.parametrize("name", GUARDED)
def test_a_branch_not_taken_does_not_poison(run, name):
    assert_close(run(grad(lambda x: GUARDED[name](x).sum()))(X), DERIVATIVES)


@pytest.mark.parametrize("outer", [ferrule.jacfwd, ferrule.jacrev])
@pytest.mark.parametrize("name", GUARDED)
def test_second_derivatives_are_not_poisoned(outer, name):
    hessian = outer(grad(lambda x: GUARDED[name](x).sum()))(X)
    assert_close(hessian, np.diag([0, 0, -1 / 32, -1 / 108]))


@every_mode
def test_a_shared_scalar_is_masked_before_its_sum(run):
    @ferrule.custom_jvp
    def scaled(a, x):
        return a * sqrt(x)

    scaled.defjvps(lambda t, out, a, x: t * sqrt(x), None)
    for f in (scaled, lambda a, x: a * sqrt(x)):
        assert run(grad(lambda a, x, f=f: where(x > 0, f(a, x), 0).sum()))(2.0, X) == 5.0


@every_mode
def test_a_numeric_zero_does_not_cancel_an_infinity(run):
    assert np.isnan(run(grad(lambda x: fnp.cos(sqrt(x))))(0.0))
    assert np.isnan(run(grad(lambda x: where(x >= 0, fnp.cos(sqrt(x)), 0)))(0.0))
    assert np.isnan(run(grad(lambda x: where(x > 0, y := sqrt(x), 0) + y))(-1.0))


@every_mode
def test_a_carry_that_the_loss_ignores_does_not_poison(run):
    def f(xs):
        return lax.scan(lambda c, x: ((c[0] + x, c[1] + sqrt(x)), None), (0.0, 0.0), xs)[0][0]

    assert_close(run(grad(f))(X), np.ones(4))


def test_a_mask_is_applied_once():
    program = ferrule.make_program(grad(lambda x: where(x > 0, -fnp.sin(fnp.exp(x)), 0).sum()))(X)
    assert len(equations(program, "select")) == 2  # one of them in the forward pass


def test_a_long_chain_of_masks():
    def f(x):
        y = sqrt(x)
        return sum(where(x > n % 2, y, 0) for n in range(1200)).sum()

    assert_close(grad(f)(X), 1200 * DERIVATIVES)
