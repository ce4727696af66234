"""`checkpoint` saves less, and no transformation drops, repeats or reorders an effect."""

import numpy as np
import pytest
from transforms.support import Recorder, assert_close, compiled, eager, equations, every_mode

import ferrule
import ferrule.numpy as fnp
from ferrule import checkpoint, grad, lax

X = np.linspace(0.1, 1, 50)


def saved_elements(f, *args):
    _, pullback = ferrule.eval_shape(lambda *xs: ferrule.vjp(f, *xs), *args)
    return sum(leaf.size for leaf in ferrule.tree.leaves(pullback))


def layers(x):
    return fnp.sin(fnp.sin(fnp.sin(x)))


def steps(f, count):
    return lambda x: lax.fori_loop(0, count, lambda i, c: f(c), x)


@pytest.mark.parametrize(
    ("f", "copies"),
    [
        (layers, 3),
        (checkpoint(layers), 1),
        (compiled(checkpoint(layers)), 1),
        (steps(layers, 100), 300),
        (steps(checkpoint(layers), 100), 100),
        (checkpoint(steps(layers, 100)), 1),
        (steps(checkpoint(steps(layers, 10)), 10), 10),
    ],
)
def test_what_is_saved(f, copies):
    assert saved_elements(f, X) == copies * X.size


def test_the_forward_pass_stacks_nothing_and_the_backward_copy_is_marked():
    program = ferrule.make_program(grad(lambda x: checkpoint(steps(layers, 100))(x).sum()))(X)
    forward, backward = equations(program, "checkpoint")
    assert [forward.params["recomputed"], backward.params["recomputed"]] == [False, True]
    assert all(
        v.type.size <= X.size for e in equations(forward.params["program"]) for v in e.outputs
    )


def test_static_arguments_and_keywords():
    f = checkpoint(lambda name, x, *, scale: getattr(fnp, name)(x) * scale, static_argnums=0)
    assert_close(grad(lambda x: f("sin", x, scale=x))(1.0), np.cos(1.0) + np.sin(1.0))


ENCLOSURES = {
    "nothing": eager,
    "jit": compiled,
    "checkpoint": checkpoint,
    "two checkpoints": lambda f: checkpoint(lambda x: checkpoint(f)(x) * 1),
    "checkpoint of scan": lambda f: checkpoint(steps(f, 1)),
    "scan of checkpoint": lambda f: steps(checkpoint(f), 1),
    "checkpoint of cond": lambda f: checkpoint(lambda x: lax.cond(x > 0, f, lambda v: f(-v), x)),
}


@every_mode
@pytest.mark.parametrize("name", ENCLOSURES)
def test_effects_run_once_and_in_order(run, name):
    record = Recorder()

    @ENCLOSURES[name]
    def f(x):
        record(7.0)
        y = record(2 * x)
        record(y + 1)
        return y**3

    for transformed, expected in [(f, 8.0), (grad(f), 24.0), (grad(grad(f)), 48.0)]:
        record.log.clear()
        assert run(transformed)(1.0) == expected
        assert record.log == [7.0, 2.0, 3.0]


@pytest.mark.parametrize("jacobian", [ferrule.jacfwd, ferrule.jacrev, ferrule.hessian])
def test_a_jacobian_runs_an_effect_once(jacobian):
    record = Recorder()
    jacobian(steps(lambda x: record(x) ** 2, 1))(np.array([1.0, 2.0]))
    assert record.log == [[1.0, 2.0]]


@every_mode
def test_an_invariant_effect_stays_in_its_loop(run):
    record = Recorder()
    assert run(grad(lambda w: steps(lambda c: c * record(w), 3)(1.0)))(2.0) == 12.0
    assert record.log == [2.0] * 3
