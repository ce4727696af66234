"""Libraries that are built on JAX, used on Ferrule's functions through `to_jax`."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from bridged import X
from flax import linen, struct

import ferrule.numpy as xp
from ferrule.bridges import to_jax


def test_optax_searches_along_lines():
    loss = to_jax(lambda parameters: xp.sum(xp.cosh(parameters["w"] - X)))
    optimizer = optax.lbfgs()

    def step(carry, _):
        parameters, state = carry
        value, gradient = optax.value_and_grad_from_state(loss)(parameters, state=state)
        updates, state = optimizer.update(
            gradient, state, parameters, value=value, grad=gradient, value_fn=loss
        )
        return (optax.apply_updates(parameters, updates), state), None

    start = {"w": jnp.zeros(3)}
    (found, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), length=8)
    np.testing.assert_allclose(found["w"], X, atol=2e-3)


@struct.dataclass
class Gain:
    factor: jax.Array


def test_flax_linen_passes_its_containers():
    layer = linen.Dense(3)
    parameters = layer.init(jax.random.key(0), X), Gain(jnp.arange(3.0))

    def gradient(activation):
        return jax.jit(jax.grad(lambda p: activation(layer.apply(p[0], X), p[1]).sum()))

    ours = gradient(to_jax(lambda x, gain: xp.tanh(x) * gain.factor))(parameters)
    theirs = gradient(lambda x, gain: jnp.tanh(x) * gain.factor)(parameters)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), ours, theirs)


def test_flax_nnx_passes_its_parameters():
    # It imports private names of JAX: Flax 0.12.12 finds them in JAX 0.12.1, but not in 0.12.2.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Layer(nnx.Module):
        def __init__(self):
            self.linear, self.gain = nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.Param(jnp.ones(3))

    def gradient(activation):
        return nnx.jit(nnx.grad(lambda layer: activation(layer.linear(X), layer.gain).sum()))

    ours = gradient(to_jax(lambda x, gain: xp.tanh(x) * gain))(Layer())
    theirs = gradient(lambda x, gain: jnp.tanh(x) * gain)(Layer())
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), ours, theirs)


def test_blackjax_samples_several_chains():
    nuts = blackjax.nuts(to_jax(lambda x: -xp.sum((x - X) ** 2) / 2), 0.5, jnp.ones(3))

    def chain(key):
        def step(state, key):
            return nuts.step(key, state)[0], state.position

        return jax.lax.scan(step, nuts.init(jnp.zeros(3)), jax.random.split(key, 1000))[1]

    draws = jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), 2)).reshape(-1, 3)
    np.testing.assert_allclose([draws.mean(0), draws.std(0)], [X, np.ones(3)], atol=0.15)
