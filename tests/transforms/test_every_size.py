"""A function with `shapes=` is traced and compiled once, also when it is transformed."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ferrule
import ferrule.numpy as xp
from ferrule import grad, jit, lax, vmap
from ferrule.backends.cpu.runtime import executable
from ferrule.tree_util import tree_leaves


def energy(x):
    _, running = lax.scan(lambda total, y: (total * 0.5 + y, total), 0.0, x)
    return xp.sum((x[1:] - x[:-1]) ** 2) + xp.mean(xp.sin(running) * x)


def batch_of(x):
    return np.outer(np.arange(1.0, len(x)), x)


def in_a_rule(f):
    wrapped = ferrule.custom_jvp(f)
    wrapped.defjvp(lambda primals, tangents: ferrule.jvp(f, primals, tangents))
    return wrapped


TRANSFORMED = {
    "grad": lambda f, x: grad(f)(x),
    "value_and_grad": lambda f, x: ferrule.value_and_grad(f)(x),
    "jvp": lambda f, x: ferrule.jvp(f, (x,), (np.cos(x),)),
    "vjp": lambda f, x: ferrule.vjp(f, x)[1](2.0),
    "linearize": lambda f, x: ferrule.linearize(f, x)[1](np.cos(x)),
    "vmap": lambda f, x: vmap(f)(batch_of(x)),
    "vmap twice": lambda f, x: vmap(vmap(f), 2)(np.stack([batch_of(x)] * (len(x) + 1), 2)),
    "vmap of grad": lambda f, x: vmap(grad(f))(batch_of(x)),
    "grad of vmap": lambda f, x: grad(lambda xs: vmap(f)(xs).sum())(batch_of(x)),
    "hessian": lambda f, x: ferrule.hessian(f)(x),
    "in a rule": lambda f, x: grad(in_a_rule(f))(x),
}


@pytest.fixture
def compiled(monkeypatch):
    """The programs that reach the CPU compiler."""
    programs, compile = [], executable.compile_to_llvm
    monkeypatch.setattr(
        executable, "compile_to_llvm", lambda p, *rest: programs.append(p) or compile(p, *rest)
    )
    return programs


def assert_same(got, expected):
    for a, b in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        assert_allclose(a, b, 1e-12, 1e-12, strict=True)


@pytest.mark.parametrize("name", TRANSFORMED)
def test_one_compilation_serves_every_size(name, compiled):
    traced, counts = [], []
    g = jit(lambda x: traced.append(x.shape) or energy(x), shapes=("n",))
    for n in (4, 2, 7):
        x = np.linspace(0.5, 2, n)
        assert_same(TRANSFORMED[name](g, x), TRANSFORMED[name](energy, x))
        counts.append(len(compiled))
    assert len(traced) == 1
    assert 0 < counts[0] == counts[-1]


def test_what_a_where_leaves_out_stays_out(compiled):
    root = jit(xp.sqrt, shapes=("n",))
    for n in (3, 5):
        x = np.arange(n) - 1.0
        derivatives = grad(lambda x: xp.where(x > 0, root(x), 0).sum())(x)
        assert_allclose(derivatives, [0, 0, *(0.5 / np.sqrt(x[2:]))])
    assert len(compiled) == 2


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_pullback_keeps_its_sizes_inside_a_jit_that_has_the_same_names(backend):
    x = np.linspace(0.5, 2, 5)
    _, pullback = ferrule.vjp(jit(energy, shapes=("n",)), x)
    outer = jit(lambda ys: vmap(pullback)(ys)[0], shapes=("n",), backend=backend)
    for n in (2, 3):
        assert_allclose(outer(np.arange(1.0 * n)), np.outer(np.arange(n), grad(energy)(x)))


@pytest.mark.parametrize("rule", ["batching", "lowering"])
def test_a_rule_that_needs_integers_is_given_them(rule):
    double = ferrule.Primitive("double")
    double.def_abstract_eval(lambda x: x)

    def by_rows(x):
        return xp.stack([2 * row for row in x]) if x.ndim > 1 else 2 * x

    double.def_lowering(by_rows)
    batched = by_rows if rule == "batching" else double
    double.def_batching(lambda xs, axes: (batched(xs[0]), axes[0]))
    xs = batch_of(np.arange(4.0))
    assert_allclose(vmap(jit(double, shapes=("n",)))(xs), 2 * xs)


@pytest.mark.parametrize("transform", [grad, lambda f: lambda x: vmap(f)(x[None])])
def test_conditions_are_still_checked(transform):
    spread = transform(jit(lambda x: x.max() - x.min(), shapes=("n",)))
    with pytest.raises(ValueError, match=r"test_every_size.py:\d+: .*empty axis.*n = 0"):
        spread(np.zeros(0))


def test_the_derived_programs_go_with_the_function(compiled):
    g = jit(energy, shapes=("n",))
    grad(g)(np.ones(3))
    programs = list(map(weakref.ref, compiled))
    compiled.clear()
    del g
    gc.collect()
    assert programs and not any(program() for program in programs)
