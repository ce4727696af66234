"""Norms keep their range, and their second derivatives at the origin are true or NaN."""

import numpy as np
import pytest
from transforms.support import assert_close, compiled, eager, numerical_jacobian

import ferrule
import ferrule.numpy as xp
from ferrule import grad, hessian, jacfwd, jacrev, jit, lax, vmap
from ferrule.numpy.linalg import norm

A = np.array([[1.0, 2], [3, 4], [0, -1], [2, 0]])
GRAM, ORIGIN, AWAY = 2 * A.T @ A, np.zeros(2), np.array([0.03, -0.02])
ORDERS = [
    hessian,
    lambda f: jacfwd(jacfwd(f)),
    lambda f: jacrev(jacfwd(f)),
    lambda f: jacrev(jacrev(f)),
]


def as_complex(r):
    return r[:2] + 1j * r[2:]


def huber_by_parts(r, inner):
    size = abs(r)
    return (inner(size) ** 2 + 2 * (size - inner(size))).sum()


# Near 0, each is `sum(r * r)`.
SQUARES = {
    "power": lambda r: norm(r) ** 2,
    "float power": lambda r: norm(r) ** 2.0,
    "array power": lambda r: xp.power(norm(r), xp.sqrt(4.0)),
    "square": lambda r: xp.square(norm(r)),
    "product": lambda r: (n := norm(r)) * n,
    "two calls": lambda r: norm(r) * norm(r),
    "scaled product": lambda r: 0.5 * (n := norm(r)) * n * 2,
    "negated product": lambda r: -(-(n := norm(r)) * n),
    "quotient": lambda r: 9 * (norm(r) / 3) ** 2,
    "weights": lambda r: (np.array([0.25, 0.75]) * (n := norm(r)) * n).sum(),
    "axis": lambda r: (norm(r.reshape(2, 2), axis=0) ** 2).sum(),
    "keepdims": lambda r: (norm(r.reshape(2, 2), axis=1, keepdims=True).T ** 2).sum(),
    "indexed": lambda r: (n := norm(r.reshape(2, 2), axis=1))[0] ** 2 + (n[[1]] ** 2).sum(),
    "stacked": lambda r: (xp.stack([norm(r[:3]), abs(r[3])]) ** 2).sum(),
    "batched": lambda r: (vmap(norm, 1)(r.reshape(2, 2)) ** 2).sum(),
    "Frobenius": lambda r: norm(r.reshape(2, 2), "fro") ** 2,
    "a column's 2-norm": lambda r: norm(r[:, None], 2) ** 2,
    "hypot": lambda r: (xp.hypot(r[:2], r[2:]) ** 2).sum(),
    "nested": lambda r: xp.hypot(xp.hypot(r[0], r[1]), norm(abs(r[2:]))) ** 2,
    "abs": lambda r: (abs(r) ** 2).sum(),
    "abs times abs": lambda r: (abs(r) * abs(r)).sum(),
    "abs of a square": lambda r: abs(r**2).sum(),
    "abs of a sum of squares": lambda r: abs((r[:2] ** 2).sum() + 2 * xp.square(r[2:]).mean()),
    "abs of an inner product": lambda r: abs(xp.vdot(z := as_complex(r), z)),
    "abs of a squared norm": lambda r: abs(norm(r) ** 2),
    "inner product of sizes": lambda r: abs(r) @ abs(r),
    "complex abs": lambda r: (abs(as_complex(r)) ** 2).sum(),
    "complex norm": lambda r: norm(as_complex(r)) ** 2,
    "abs of a conjugate product": lambda r: abs((z := as_complex(r)) * z.conj()).sum(),
    "in a loop": lambda r: lax.map(lambda row: norm(row) ** 2, r.reshape(2, 2)).sum(),
    "Huber by where": lambda r: xp.where(abs(r) < 1, abs(r) ** 2, 2 * abs(r) - 1).sum(),
    "chosen": lambda r: (xp.where(abs(r) < 1, abs(r), 1) ** 2).sum(),
    "clipped": lambda r: (xp.clip(abs(r), 0, 1) ** 2).sum(),
}


@pytest.mark.parametrize("name", SQUARES)
def test_a_square_has_its_hessian_at_the_origin(name):
    def f(x):
        return SQUARES[name](A @ x)

    for order in ORDERS:
        assert_close(order(f)(ORIGIN), GRAM)
    assert_close(vmap(hessian(f))(np.stack([ORIGIN, AWAY])), np.stack([GRAM, GRAM]))
    assert_close([grad(f)(ORIGIN), grad(f)(AWAY)], [ORIGIN, GRAM @ AWAY])


@pytest.mark.parametrize("name", ["power", "scaled product", "complex abs", "batched"])
def test_a_square_is_found_in_a_staged_program(name):
    def f(x):
        return SQUARES[name](A @ x)

    assert_close([hessian(jit(f))(ORIGIN), jit(ORDERS[3](f))(ORIGIN)], [GRAM, GRAM])


@pytest.mark.parametrize("inner", [lambda a: xp.minimum(a, 1), lambda a: xp.clip(a, 0, 1)])
def test_hubers_loss_as_a_square_and_a_remainder(inner):
    x = np.array([0, 0.5, -1, 3])
    assert_close(grad(huber_by_parts)(x, inner), [np.array([0, 1, -2, 2])])
    assert_close(hessian(huber_by_parts)(x[[0, 1, 3]], inner), np.diag([2, 2, 0]))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("power", [2.5, 3, 4])
def test_higher_powers_are_flat_at_the_origin(order, power):
    assert_close(order(lambda x: norm(x) ** power + (abs(x) ** power).sum())(ORIGIN), 0 * GRAM)


def test_a_fourth_derivative_and_one_by_the_exponent():
    assert grad(grad(grad(grad(lambda x: abs(x) ** 4))))(0.0) == 24
    x, p = np.array([0, -2.0, 2.0]), np.array([1.5, 1.5, 3])
    by_x, by_p = grad(lambda x, p: (abs(x) ** p).sum(), (0, 1))(x, p)
    assert_close(by_x, p * np.sign(x) * abs(x) ** (p - 1))
    assert_close(by_p, abs(x) ** p * np.log(2))


# A smooth function, and its Hessian at 0 as a multiple of the identity.
SMOOTH = {
    "cos": (lambda x: xp.cos(norm(x)), -1),
    "cos of abs": (lambda x: xp.cos(abs(x)).sum(), -1),
    "cos of a modulus": (lambda x: xp.cos(abs(x[0] + 1j * x[1])), -1),
    "root": (lambda x: xp.sqrt(1 + norm(x) ** 2), 1),
    "Matern": (lambda x: (1 + norm(x)) * xp.exp(-norm(x)), -1),
    "sinc": (lambda x: xp.sinc(norm(x) / np.pi), -1 / 3),
    "opposite": (lambda x: (abs(x) * abs(0 - x)).sum(), 2),
    "across a call": (lambda x: jit(norm)(x) ** 2, 2),
    "copysign": (lambda x: (xp.copysign(x, 1) ** 2).sum(), 2),
    "order 3": (lambda x: (norm(x[:, None], 3, axis=1) ** 2).sum(), 2),
    "softplus": (lambda x: (xp.maximum(x, 0) + xp.log1p(xp.exp(-abs(x)))).sum(), 0.25),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_function_has_its_hessian_or_nan(name):
    f, curvature = SMOOTH[name]
    for order in ORDERS:
        found = np.asarray(order(f)(ORIGIN))
        assert (np.isnan(found) | np.isclose(found, curvature * np.eye(2))).all()
        assert_close(order(f)(AWAY), numerical_jacobian(grad(f), AWAY), 1e-6)


@pytest.mark.parametrize("run", [eager, compiled])
def test_a_nan_lasts_through_higher_derivatives(run):
    assert np.isnan(run(grad(grad(grad(grad(lambda x: xp.cos(abs(x)))))))(0.0))
    assert np.isnan(run(jacfwd(jacfwd(jacfwd(jacfwd(lambda x: xp.cos(abs(x)))))))(0.0))


@pytest.mark.parametrize("order", ORDERS)
def test_a_length_that_stays_at_the_origin_is_harmless(order):
    def kernel(scales):
        return xp.exp(-norm((A[:, None] - A) / scales, axis=-1)).sum()

    scales = np.array([2.0, 3.0])
    assert_close(order(kernel)(scales), numerical_jacobian(grad(kernel), scales), 1e-7)


def test_a_penalty_adds_no_curvature():
    assert_close(hessian(lambda x: x @ x + 3 * abs(x).sum() + norm(x))(ORIGIN), 2 * np.eye(2))


def test_a_long_chain_of_lengths():
    def f(x):
        for _ in range(1500):
            x = -abs(x)
        return x * x

    assert grad(f)(3.0) == 6


def on_xla(f):
    pytest.importorskip("jax")
    return jit(f, backend="xla")


@pytest.mark.parametrize("run", [eager, compiled, on_xla])
@pytest.mark.parametrize("dtype", ["e", "f", "d"])
def test_lengths_and_their_gradients_at_any_scale(run, dtype):
    limits = np.finfo(dtype)
    powers = np.array([limits.minexp + 10, limits.minexp * 0.6, 0, limits.maxexp * 0.6], int)
    scales = 2.0 ** np.append(powers, limits.maxexp - 4)
    x = np.outer(scales, [3, -4]).astype(dtype)
    functions = {
        2: [norm, lambda v: xp.hypot(*v), lambda v: norm(v[None], "fro")],
        **{p: [lambda v, p=p: norm(v, p)] for p in (3, 100, -2, 0.5)},
    }
    if dtype != "e":
        functions[2] += [lambda v: abs(lax.complex(*v)), lambda v: norm(lax.complex(*v)[None])]
    found = run(
        lambda x: {
            p: [vmap(ferrule.value_and_grad(f))(x) for f in fs] for p, fs in functions.items()
        }
    )(x)
    for p, results in found.items():
        length = (3.0**p + 4.0**p) ** (1 / p)
        direction = np.array([1, -1]) * (np.array([3, 4]) / length) ** (p - 1)
        for value, gradient in results:
            assert value.dtype == gradient.dtype == dtype
            np.testing.assert_allclose(value, length * scales, 8 * limits.eps)
            np.testing.assert_allclose(
                gradient, [direction] * len(x), 0, max(8 * limits.eps, 1e-12)
            )


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("scale", [1e-280, 1e-160, 1e140, 1e200, 1e280])
def test_the_curvature_of_a_length_at_any_scale(order, scale):
    for f in (norm, lambda v: xp.hypot(*v)):
        assert_close(
            order(f)(np.array([3, 4]) * scale) * scale * 125, np.array([[16, -12], [-12, 9]])
        )


@pytest.mark.parametrize("run", [eager, compiled])
def test_the_direction_of_a_length_out_of_range(run):
    x = np.array([[1.5e308, 1.5e308], [5e-324, 5e-324], [1e200, 1e-100], [0, 0]])
    expected = [[0.5**0.5] * 2, [0.5**0.5] * 2, [1, 1e-300], [0, 0]]
    for f in (norm, lambda v: xp.hypot(*v)):
        np.testing.assert_allclose(run(vmap(grad(f)))(x), expected, 1e-15)
    assert_close(run(grad(xp.hypot, (0, 1)))(-np.inf, 1.0), [-1, 0])
    odd = np.array([[np.inf, 1], [np.nan, 1], [np.nan, np.inf], [0, 0]])
    for p in (2, 3):
        found = run(lambda x, p=p: norm(x, p, axis=1))(odd)
        np.testing.assert_array_equal(found, [np.inf, np.nan, np.nan, 0])
