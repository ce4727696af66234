"""What the forward pass of a scan stacks for the backward pass, which decides its speed."""

import numpy as np
import pytest
from transforms.support import assert_close, equations, numerical_jacobian

import ferrule
import ferrule.numpy as fnp
from ferrule import grad, lax

W = np.linspace(-1, 1, 16).reshape(4, 4)
XS = np.linspace(0, 1, 24).reshape(6, 4)

# A step `(w, carry, x) -> (carry, y)`, and how many numbers it must stack besides `y`.
STEPS = {
    "linear": (lambda w, c, x: (c + x + w[0], None), 0),
    "rows of xs are at hand": (lambda w, c, x: (c + w[0] * x, None), 0),
    "constants are not stacked": (lambda w, c, x: (w @ c, None), 4),
    "nor are invariants": (lambda w, c, x: (fnp.exp(w.T) @ c, None), 4),
    "nor those inside jit": (ferrule.jit(lambda w, c, x: (fnp.exp(w.T) @ c, None)), 4),
    "nor those inside cond": (
        lambda w, c, x: (lax.cond(x[0] > 0.5, lambda: w @ c, lambda: c), None),
        5,
    ),
    "one value once": (lambda w, c, x: (c * w[0] + c * w[1] + c * c, None), 4),
    "ys are at hand": (lambda w, c, x: (fnp.exp(-c - w[0]),) * 2, 0),
    "a broadcast is redone": (lambda w, c, x: ((w * c[:, None]).sum(0), None), 4),
    "slices of what is saved": (lambda w, c, x: (c * c + (c[1:] * c[:-1]).sum() + w[0], None), 4),
    "overlapping slices": (lambda w, c, x: (c + (c[1:] * c[:-1]).sum() + w[0], None), 4),
    "a small slice alone": (lambda w, c, x: (c + c[0] * w[0], None), 1),
    "a row by its index": (lambda w, c, x: (c + w[c.argmax()] * w[1], None), 1),
}


@pytest.mark.parametrize("name", STEPS)
def test_what_is_stacked(name):
    step, expected = STEPS[name]

    def loss(w, xs):
        final, ys = lax.scan(lambda c, x: step(w, c, x), xs[1], xs)
        return final.sum() + (0 if ys is None else ys.sum())

    forward, _ = equations(ferrule.make_program(grad(loss, (0, 1)))(W, XS), "scan")
    num_ys = name == "ys are at hand"
    assert sum(var.type.size for var in forward.outputs[1 + num_ys :]) == expected * len(XS)
    numerical = numerical_jacobian(lambda w: loss(fnp.asarray(w), XS), W / 4)
    assert_close(grad(loss)(W / 4, XS), numerical, 1e-5)


def test_a_widened_value_is_stacked_narrow():
    def loss(w):
        return lax.scan(lambda c, x: (c + w * (c > x).astype(float), None), w, XS)[0].sum()

    forward, _ = equations(ferrule.make_program(grad(loss))(W[0]), "scan")
    assert [var.type.dtype for var in forward.outputs[1:]] == [np.bool_]


def test_a_carry_that_never_changes_is_not_stacked():
    def loss(w):
        return lax.fori_loop(0, 6, lambda i, c: (c[0], c[0] @ c[1]), (w, w[0]))[1].sum()

    forward, _ = equations(ferrule.make_program(grad(loss))(W), "scan")
    assert max(var.type.size for var in forward.outputs) == 6 * 4
    assert_close(grad(loss)(W), numerical_jacobian(lambda w: loss(fnp.asarray(w)), W), 1e-6)
