"""A linear effect is differentiated, transposed and batched even where it sees only constants."""

import numpy as np
import pytest
from transforms.support import assert_close, compiled, eager, every_mode

import ferrule
from ferrule import grad, lax, vmap


class Wire:
    """A message that logs which way it went and its shape, and is answered with twice itself."""

    def __init__(self):
        self.log = []
        self.primitive = p = ferrule.Primitive("wire", effect="linear")
        p.def_impl(lambda x, *, name: self.log.append((name, x.shape)) or 2 * x)
        p.def_abstract_eval(lambda x, *, name: x)
        p.def_transpose(lambda cotangent, x, *, name: (p(cotangent, name=name + "'"),))
        p.def_batching(lambda xs, axes, *, name: (p(*xs, name=name), axes[0]))

    def __call__(self, x, name):
        return self.primitive(x, name=name)


ENCLOSURES = {
    "nothing": eager,
    "jit": compiled,
    "checkpoint": ferrule.checkpoint,
    "scan": lambda f: lambda: lax.fori_loop(0, 1, lambda i, _: f(), None),
    "cond": lambda f: lambda: lax.cond(True, f, lambda: None),
}


@every_mode
@pytest.mark.parametrize("name", ENCLOSURES)
def test_a_constant_whose_result_is_ignored_takes_part(run, name):
    wire = Wire()

    @ENCLOSURES[name]
    def idle():
        wire(1.0, "a")
        wire(np.arange(2), "integers")
        wire(np.ones(4), "b")

    def f(x):
        idle()
        return wire(x, "c") ** 2

    assert_close(run(grad(f))(1.0), 8.0)
    assert [name for name, _ in wire.log] == ["a", "integers", "b", "c", "c'", "b'", "a'"]
    wire.log.clear()
    assert_close(run(vmap(f))(np.ones(3)), np.full(3, 4.0))
    assert [shape for _, shape in wire.log] == [(3,), (3, 2), (3, 4), (3,)]


@every_mode
def test_a_jacobian_batches_only_the_derivatives(run):
    wire = Wire()

    def f(x):
        return x * wire(1.0, "a")

    assert_close(run(ferrule.jacfwd(f))(np.ones(3)), 2 * np.eye(3))
    assert_close(run(ferrule.jacrev(f))(np.ones(3)), 2 * np.eye(3))
    assert wire.log == [("a", ()), ("a", (3,)), ("a", ()), ("a'", (3,))]


def test_a_floating_result_needs_a_floating_operand():
    receive = ferrule.Primitive("receive", effect="linear")
    receive.def_impl(lambda: np.ones(()))
    with pytest.raises(TypeError, match="needs a floating operand"):
        grad(lambda x: x * receive())(1.0)
