"""`from_jax` under Ferrule's transformations, against JAX's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ferrule
import ferrule.numpy as xp
from ferrule.bridges import from_jax

X = np.linspace(-2, 2, 6).reshape(2, 3)


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


@jax.custom_vjp
def clipped(x):
    return x


rounded.defjvp(lambda xs, ts: (rounded(xs[0]), ts[0]))
clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


def straight_through(x):
    return jax.lax.fori_loop(0, 2, lambda _, y: jnp.sin(y) * rounded(3 * x), x).sum()


def with_a_backward_rule(x):
    return (clipped(x) ** 3 * jax.random.normal(jax.random.key(0), x.shape)).sum()


def until_small(x):
    return jax.lax.while_loop(lambda y: abs(y).max() > 0.1, lambda y: y * x / 3, x).sum()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("f", "transform"),
    [
        (straight_through, lambda m, f: f),
        (straight_through, lambda m, f: m.grad(f)),
        slow(straight_through, lambda m, f: m.jit(m.hessian(f))),
        slow(straight_through, lambda m, f: m.jit(m.grad(lambda x: m.vmap(f, 1)(x).sum()))),
        (with_a_backward_rule, lambda m, f: m.jit(m.vmap(m.grad(f)))),
        slow(with_a_backward_rule, lambda m, f: m.jit(m.jacrev(m.grad(f)))),
        (until_small, lambda m, f: m.jit(m.jacfwd(f))),
        slow(
            straight_through,
            lambda m, f: m.grad(lambda x: m.lax.scan(lambda c, y: (f(c * y), None), x[0, 0], x)[0]),
        ),
    ],
)
def test_transformations_keep_jaxs_rules(f, transform):
    found = transform(ferrule, from_jax(f))(X)
    with jax.enable_x64(True):
        wanted = jax.jit(transform(jax, f))(X)
    assert isinstance(found, ferrule.Array) and found.dtype == np.float64
    np.testing.assert_allclose(found, wanted, rtol=1e-11, atol=1e-12)


def test_trees_options_and_dtypes_pass():
    @from_jax
    def f(tree, count, scale, *, how):
        key = jax.random.split(tree["key"])[0]
        return {"y": getattr(jnp, how)(tree["x"][:count]) * scale, "key": key, "rest": (count, how)}

    key = jax.random.key(4)
    found = f({"x": np.float32(X), "key": key}, 1, 0.5, how="sum")
    assert found["y"].dtype == np.float32 and found["rest"] == (1, "sum")
    np.testing.assert_allclose(found["y"], X[0].sum() / 2, rtol=1e-6)
    np.testing.assert_array_equal(found["key"], jax.random.key_data(jax.random.split(key)[0]))


def test_no_derivative_is_taken_by_another_argument():
    gradient = ferrule.jit(ferrule.grad(from_jax(lambda scale, x: scale * until_small(x))))
    np.testing.assert_allclose(gradient(2.0, X), from_jax(until_small)(X), rtol=1e-14)


def test_no_derivative_is_taken_of_an_unused_result():
    f = from_jax(lambda x: (jnp.sin(x).sum(), jnp.sqrt(x), until_small(x)))
    np.testing.assert_allclose(ferrule.grad(lambda x: f(x)[0])(X), np.cos(X), rtol=1e-14)


def test_a_result_that_is_constant_passes_no_tangent_on():
    f, g = from_jax(lambda x: (2 * x, jax.lax.stop_gradient(x))), from_jax(clipped)
    _, tangent = ferrule.jvp(lambda x: f(x)[0] * g(f(x)[1]), (X,), (X,))
    np.testing.assert_allclose(tangent, 2 * X * X, rtol=1e-14)


def test_it_can_be_linearized_and_transposed():
    _, linear = ferrule.linearize(from_jax(jnp.sin), X)
    for found in (linear(X), *ferrule.linear_transpose(linear, X)(X)):
        np.testing.assert_allclose(found, np.cos(X) * X, rtol=1e-14)


def test_effects_run_though_nothing_reads_them(capsys):
    show = from_jax(lambda x: jax.debug.print("{}", x))
    ferrule.jit(lambda x: [show(x), show(x + 1), x][2])(np.int32(3))
    assert capsys.readouterr().out == "3\n4\n"


def test_what_cannot_be_kept_raises():
    with pytest.raises(ValueError, match="Reverse-mode differentiation"):
        ferrule.grad(from_jax(until_small))(X)
    with pytest.raises((TypeError, NotImplementedError), match="custom_vjp"):
        ferrule.jvp(from_jax(clipped), (X,), (X,))
    with pytest.raises(NotImplementedError, match=r"test_from_jax.py:\d+: .*bfloat16"):
        from_jax(lambda x: x.astype(jnp.bfloat16).astype(x.dtype))(X)
    with pytest.raises(NotImplementedError, match="known sizes"):
        ferrule.jit(from_jax(jnp.sin), shapes=("n",))(xp.ones(3))
