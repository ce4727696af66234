"""What programs written for JAX import from the top level."""

import collections
import dataclasses

import numpy as np
import pytest

import ferrule
from ferrule import config
from ferrule import numpy as xp


def test_config_accepts_what_is_so_and_explains_the_rest():
    config.update("jax_enable_x64", True)
    assert ferrule.config.x64_enabled
    ferrule.config.update("jax_platform_name", "cpu")
    assert config.jax_enable_x64 is config.read("jax_enable_x64") is True
    assert not hasattr(config, "jax_missing")
    with pytest.raises(ValueError, match=r"test_conveniences.py.*dtype=float32"):
        config.update("jax_enable_x64", False)
    with pytest.raises(ValueError, match="no setting 'jax_missing'"):
        config.update("jax_missing", True)


@ferrule.custom_gradient
def product(x, y):
    scaled = 10 * y
    return x * y, lambda g: (g * scaled, g * x)


def test_custom_gradient_under_every_transformation():
    def looped(x, y):
        return ferrule.lax.scan(lambda c, _: (product(c, y), None), x, length=1)[0]

    assert product(2.0, 3.0) == 6
    for f in (product, ferrule.jit(product), looped, ferrule.checkpoint(product)):
        derivatives = ferrule.grad(f, (0, 1))
        assert derivatives(2.0, 3.0) == ferrule.jit(derivatives)(2.0, 3.0) == (30, 2)
    batched = ferrule.grad(lambda x: ferrule.vmap(product)(x, x).sum())
    assert batched(np.array([1.0, 2.0])).tolist() == [11, 22]
    assert ferrule.grad(ferrule.grad(product), 1)(2.0, 3.0) == 10


@pytest.mark.parametrize(
    "pullback",
    [lambda g: g[0] + 5 * g[1], lambda g: (g[0] + 5 * g[1],), lambda g, h: g + 5 * h],
)
def test_custom_gradient_with_one_argument_and_two_results(pullback):
    twice = ferrule.custom_gradient(lambda x: ((x, x), pullback))
    assert ferrule.grad(lambda x: twice(x)[0] + 2 * twice(x)[1])(1.0) == 11


def test_custom_gradient_needs_a_pullback():
    with pytest.raises(TypeError, match=r"must return \(value, pullback\)"):
        ferrule.custom_gradient(xp.sin)(1.0)


def test_named_call_labels_operations():
    wave = ferrule.named_call(xp.sin, name="wave")
    assert wave(0.0) == 0
    assert "wave" in str(ferrule.make_program(wave)(1.0))


def test_devices():
    assert [device.platform for device in ferrule.devices()] == ["cpu"]
    with pytest.raises(RuntimeError, match=r"no cuda device.*ferrule\[cuda\]"):
        ferrule.devices("gpu")


@pytest.mark.filterwarnings("error")
def test_registering_a_named_tuple_warns_of_nothing():
    pair = collections.namedtuple("pair", "value label")
    rules = lambda p: ((p.value,), p.label), lambda label, children: pair(*children, label)
    ferrule.tree_util.register_pytree_node(pair, *rules)
    assert ferrule.tree.leaves(pair(1.0, "one")) == [1.0]
    with pytest.raises(ValueError, match=r"test_conveniences.py.*only once"):
        ferrule.tree_util.register_pytree_node(pair, *rules)


def test_a_field_is_data_or_static_but_not_both():
    with pytest.raises(ValueError, match="one of the two"):
        ferrule.tree_util.register_dataclass(dataclasses.make_dataclass("A", "a"), ["a"], ["a"])
