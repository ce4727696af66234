"""Every tool, inside and outside every transformation, against a twin written by hand."""

import itertools
import re

import numpy as np
import pytest
from interpreters.support import CONTEXTS, X, assert_close

import ferrule
import ferrule.numpy as fnp
from ferrule import lax, nn
from ferrule.interpreters import (
    FoundValue,
    Interpreter,
    Noted,
    find_by_value,
    harvest,
    intercept,
    plant,
    reap,
    rewrite,
    sow,
    tex_var,
    to_dot,
    to_latex,
)

W = np.array([2.0, 0.5, -1.0])


def double_floor(primitive, operands, params):
    result = primitive.bind(*operands, **params)
    return 2 * result if primitive is lax.floor_p else result


class Depth(Interpreter):
    """Notes and state at once, and the usual results."""

    def note(self, array):
        return {"depth": 0, "copy": array}

    def join(self, first, second):
        return max(first, second, key=lambda note: note["depth"])

    def apply(self, primitive, operands, params):
        self.state["count"] = self.state.get("count", 0) + 1
        depth = min(9, 1 + max((x.note["depth"] for x in operands), default=0))
        results = super().apply(primitive, operands, params)
        return [Noted(x, {"depth": depth, "copy": x}) for x in results]


def with_weights(f):
    return lambda x: nn.parametrized(f).apply({"w": W}, x)


def scaled(scale):
    """Tools change only `scale`, which has no derivative, so both orders have one right answer."""
    return lambda x: fnp.sin(x) * scale(lax.stop_gradient(x) * 3)


def sown(x):
    return sow(x, tag="t", name="w", mode="clobber")


# name: (tool, the scale that it is applied to, the twin's scale)
TOOLS = {
    "Interpreter": (Interpreter(), fnp.floor, fnp.floor),
    "notes": (lambda f: lambda x: Depth()(f)(x).array, fnp.floor, fnp.floor),
    "intercept": (lambda f: intercept(f, double_floor), fnp.floor, lambda x: 2 * fnp.floor(x)),
    "rewrite": (lambda f: rewrite(f, {lax.floor_p: fnp.ceil}), fnp.floor, fnp.ceil),
    "find_by_value": (lambda f: find_by_value(f, [np.nan]), fnp.floor, fnp.floor),
    "plant": (lambda f: lambda x: plant(f, tag="t")({"w": W}, x), sown, lambda x: W),
    "harvest": (lambda f: lambda x: harvest(f, tag="t")({}, x)[0], sown, lambda x: x),
    "tex_var": (lambda f: f, lambda x: tex_var(x, "h"), lambda x: x),
    "parametrized": (
        with_weights,
        lambda x: nn.parameter("w", 3, nn.initializers.zeros),
        lambda x: W,
    ),
}


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("tool", TOOLS)
def test_inside_and_outside(tool, context):
    (transform, scale, twin), nest = TOOLS[tool], CONTEXTS[context]
    expected = nest(scaled(twin))(X)

    def both(x):
        return [transform(nest(scaled(scale)))(x), nest(transform(scaled(scale)))(x)]

    assert_close(both(X), [expected] * 2)
    if context in ("scan", "custom_vjp"):
        assert_close(ferrule.jit(both)(X), [expected] * 2)


PAIRS = list(itertools.product(["grad", "vmap"], CONTEXTS))


@pytest.mark.parametrize("outer, inner", PAIRS)
@pytest.mark.parametrize("tool", ["notes", "rewrite", "plant", "harvest", "parametrized"])
def test_between_and_around_two(tool, outer, inner):
    transform, scale, twin = TOOLS[tool]
    outside, inside = CONTEXTS[outer], CONTEXTS[inner]
    expected = outside(inside(scaled(twin)))(X)
    assert_close(outside(transform(inside(scaled(scale))))(X), expected)
    assert_close(transform(outside(inside(scaled(scale))))(X), expected)


@pytest.mark.parametrize("tool", ["Interpreter", "intercept", "find_by_value"])
def test_the_other_tools_meet_the_gradient_of_a_while_loop(tool):
    test_between_and_around_two(tool, "grad", "while")


STACKED = ["rewrite", "plant", "parametrized"]


@pytest.mark.parametrize("order", list(itertools.permutations([*STACKED, "notes"]))[::3])
def test_tools_stack_in_any_order(order):
    def nested(column):
        scale = scaled(lambda x: sum(TOOLS[name][column](x) for name in STACKED))
        return CONTEXTS["scan"](CONTEXTS["custom_jvp"](scale))

    f = nested(1)
    for name in order:
        f = TOOLS[name][0](f)
    assert_close(CONTEXTS["grad"](f)(X), CONTEXTS["grad"](nested(2))(X))


@pytest.mark.parametrize("context", CONTEXTS)
def test_a_nan_is_found(context):
    def f(x):
        return x * fnp.sqrt(x - 5)

    nest = CONTEXTS[context]
    for search in (find_by_value(nest(f), [np.nan]), nest(find_by_value(f, [np.nan]))):
        for run in (search, ferrule.jit(search)):
            with pytest.raises(FoundValue) as found:
                run(X)
            assert found.value.primitive is lax.sqrt_p
            assert found.value.source.line == f.__code__.co_firstlineno + 1


@pytest.mark.parametrize("context", CONTEXTS)
def test_reap(context):
    def f(x):
        return fnp.cos(sow(fnp.exp(x), tag="t", name="e", mode="clobber"))

    nest = CONTEXTS[context]
    last_input = {
        "vmap": np.stack([X, -2 * X]),
        "scan": X + X[0] * np.cos(np.exp(X)),
        "while": np.cos(np.exp(X)),
    }.get(context, X)
    for run in (lambda f: f, ferrule.jit):
        assert_close(run(reap(nest(f), tag="t"))(X), {"e": np.exp(last_input)})
    assert_close(nest(lambda x: reap(f, tag="t")(x)["e"])(X), nest(fnp.exp)(X))


@pytest.mark.parametrize("context", CONTEXTS)
def test_latex_and_pictures(context):
    nest, found = CONTEXTS[context], []

    def f(x):
        return fnp.cos(tex_var(fnp.exp(x), "h"))

    def describing(x):
        found.append((to_latex(f, x), to_dot(f, x)))
        return x

    assert re.search(r"^h[^&]* &= e\^", to_latex(nest(f), X), re.MULTILINE)
    assert '"exp' in to_dot(nest(f), X)
    nest(describing)(X)
    assert set(found) == {(to_latex(f, X), to_dot(f, X))}


def loops(f, *args):
    """The compiled code, without source lines and with names numbered as they appear."""
    text, names = re.sub(r" *#.*", "", ferrule.jit(f).lower(*args).as_text()), {}
    return re.sub(r"\b[a-z_]+\d+\b", lambda m: f"v{names.setdefault(m[0], len(names))}", text)


def recurrence(activation, mark=lambda h: h, keep=False):
    def run(w, xs):
        def step(h, x):
            h = mark(activation(h * w + x))
            return h, h if keep else None

        return lax.scan(step, fnp.zeros(100), xs)

    return run


def test_the_same_loops_as_by_hand():
    args = np.ones(100), np.ones((20, 100))
    rewritten = rewrite(recurrence(fnp.sin), {lax.sin_p: fnp.tanh})
    assert "tanh" in loops(rewritten, *args)
    assert loops(rewritten, *args) == loops(recurrence(fnp.tanh), *args)

    sowing = recurrence(fnp.tanh, lambda h: sow(h, tag="t", name="h", mode="append"))
    assert loops(sowing, *args) == loops(recurrence(fnp.tanh), *args)
    harvested = loops(lambda *args: harvest(sowing, tag="t")({}, *args), *args)
    assert harvested == loops(recurrence(fnp.tanh, keep=True), *args)

    def energy(x):
        return fnp.sum(sow(x * x, tag="t", name="e") + 1)

    harvested = loops(lambda x: harvest(energy, tag="t")({}, x), args[1])
    assert harvested == loops(lambda x: (fnp.sum((e := x * x) + 1), e), args[1])
